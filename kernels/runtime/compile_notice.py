"""Tells the user why a first call is slow."""

import logging
from typing import Literal

logger = logging.getLogger(__name__)

DeviceName = Literal["CPU", "GPU"]

_compiled_device_names: set[DeviceName] = set()


def log_first_compilation(device_name: DeviceName) -> None:
    """Log, once in a process, that kernels are being compiled. Python prints a warning even if logging isn't set up."""
    if device_name not in _compiled_device_names:
        _compiled_device_names.add(device_name)
        logger.warning(f"crispseg is compiling {device_name} kernels, which takes a while; later runs use the cache")


def has_compiled_kernels() -> bool:
    """Return whether this process has needed a kernel that wasn't in the cache."""
    return bool(_compiled_device_names)
