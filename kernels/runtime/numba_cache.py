"""The disk cache of the CPU kernels' machine code: one file for each variant, which starts with a checksum."""

import hashlib
import logging
import pickle
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

logger = logging.getLogger(__name__)

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_COMPILER_FILE_NAMES = ("numba_internals.py", "numba_simd.py")


def read_cache_file(path: Path) -> bytes | None:
    """Return what `write_cache_file` saved at `path`, or None if the file is missing or corrupt."""
    try:
        content = path.read_bytes()
    except OSError:
        return None
    code = content[_CHECKSUM_BYTES:]
    if content[:_CHECKSUM_BYTES] != _compute_checksum(path, code):
        logger.warning("the kernel cache file %s is corrupt; recompiling", path)
        return None
    return code


def write_cache_file(path: Path, code: bytes) -> None:
    """Save `code` at `path`, atomically. On a full or read-only disk, the next process compiles it again."""
    temporary_path = path.with_suffix(f".{uuid.uuid4().hex}.tmp")
    try:
        temporary_path.write_bytes(_compute_checksum(path, code) + code)
        temporary_path.replace(path)
    except OSError:
        with suppress(OSError):
            temporary_path.unlink()


def _compute_checksum(path: Path, code: bytes) -> bytes:
    """The file's name is included, so that a file with another variant's code counts as corrupt."""
    return hashlib.sha256(path.name.encode() + code).digest()


def preload_sources(function: Callable[..., Any]) -> None:
    """Read the files of `hash_sources` at import time, since an upgrade may replace them before the first call."""
    hash_sources.__wrapped__(function)  # not cached: a helper that is defined after `function` is still missing


@cache
def hash_sources(function: Callable[..., Any]) -> str:
    """Return a hash that changes with `function`, the helpers and constants that it uses, and our compiler code."""
    compiler_sources = [_read_source(Path(__file__).with_name(name)) for name in _COMPILER_FILE_NAMES]
    return hashlib.sha256(b"".join([*compiler_sources, *_generate_dependencies(function)])).hexdigest()


def _generate_dependencies(function: Any) -> Iterator[bytes]:
    yield _read_source(Path(function.__code__.co_filename))
    for name in function.__code__.co_names:
        value = function.__globals__.get(name)
        if hasattr(value, "__wrapped__"):  # a compiled helper or an intrinsic
            yield from _generate_dependencies(value.__wrapped__)
        elif not (value is None or callable(value) or isinstance(value, ModuleType)):
            yield pickle.dumps(value, protocol=4)


@cache
def _read_source(path: Path) -> bytes:
    return path.read_bytes()
