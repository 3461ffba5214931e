"""Fills in the settings whose defaults depend on the device. Imports PyTorch, so HTTP workers don't import it."""

from typing import Any

import torch

from crispseg.models.cpu_count import get_cpu_count
from crispseg.models.device import choose_device
from crispseg.models.errors import ModelError
from crispseg.models.imaging.baseline_jpeg import GpuDecodeError
from crispseg.models.inference.batching import get_default_max_batch_size, get_default_max_queue
from crispseg.models.inference.gpu_jpeg import check_decoder
from crispseg.models.inference.memory import get_default_max_job_bytes
from crispseg.service.settings import ResolvedSettings, Settings

MAX_DEFAULT_WORKERS = 12


def resolve_settings(settings: Settings) -> ResolvedSettings:
    """Return `settings` with the device selected, and with that device's default for each unset field.

    Raises `ModelError` if `settings.device`, or the JPEG decoder that `settings` require of it, isn't available.
    """
    device = choose_device(settings.device)
    resolved_values: dict[str, Any] = {
        "device": str(device),
        "workers": settings.workers or get_default_worker_count(device.type),
        "jpeg_decoder": _choose_jpeg_decoder(settings.jpeg_decoder, device),
        "max_batch": settings.max_batch or get_default_max_batch_size(device.type),
        "max_queue": settings.max_queue or get_default_max_queue(device.type),
        "max_job_bytes": settings.max_job_bytes or get_default_max_job_bytes(device, settings.device_memory_share),
    }
    return ResolvedSettings(**(dict(settings) | resolved_values))


def _choose_jpeg_decoder(requested_decoder: str, device: torch.device) -> str:
    if requested_decoder == "cpu" or device.type != "cuda":
        return "cpu"
    try:
        check_decoder(device)
    except GpuDecodeError as error:
        if requested_decoder == "gpu":
            raise ModelError(f"{device} has no usable JPEG decoder ({error}): set jpeg_decoder to auto") from None
        return "cpu"
    return "gpu"


def get_default_worker_count(device_type: str) -> int:
    """Return the default number of HTTP workers. On the CPU, the cores are left to the model."""
    if device_type == "cpu":
        return 1
    return max(1, min(MAX_DEFAULT_WORKERS, get_cpu_count() * 2 // 3))
