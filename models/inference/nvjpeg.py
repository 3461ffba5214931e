"""A binding of nvJPEG's hardware decoder. This is the only module that calls that library.

The wrappers in torchcodec and torchvision can't turn on chroma interpolation, without which the pixels differ from
libjpeg's by tens of levels at color edges, where the CRF reads them.
"""

import ctypes
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from importlib.metadata import PackageNotFoundError, distribution
from itertools import accumulate
from queue import SimpleQueue

import torch
from torch import Tensor

from crispseg.models.imaging.baseline_jpeg import GpuDecodeError
from crispseg.models.inference.jobs import Size

# The number of batches that may be decoded at once. Each state keeps buffers for the largest batch that it has seen.
STATE_COUNT = 3
IMAGE_ALIGNMENT = 256

# From nvjpeg.h.
_BACKEND_HARDWARE = 3
_FLAG_UPSAMPLING_WITH_INTERPOLATION = 1 << 5
_OUTPUT_PLANAR_RGB = 3
_IMAGE_FIELD_COUNT = 8  # an nvjpegImage_t has four plane addresses, and then four pitches

# Takes files and their stored sizes, and returns an image (1, 3, H, W) for each.
DecodeFiles = Callable[[Sequence[bytes], Sequence[Size]], list[Tensor]]


@cache
def _load_library() -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(distribution("nvidia-nvjpeg").locate_file("nvidia/cu13/lib/libnvjpeg.so.13")))
    except (PackageNotFoundError, OSError) as error:
        raise GpuDecodeError(f"nvJPEG can't be loaded: {error}") from None


def _call_library(function_name: str, *arguments: object) -> None:
    status = getattr(_load_library(), function_name)(*arguments)
    if status != 0:
        raise GpuDecodeError(f"{function_name} failed with status {status}")


class _DecoderState:
    """Decodes one batch at a time, on a stream of its own."""

    def __init__(self, handle: ctypes.c_void_p, device: torch.device) -> None:
        self.stream = torch.cuda.Stream(device, priority=-1)
        self._handle = handle
        self._device = device
        self._state = ctypes.c_void_p()
        self._batch_size = 0  # that the state is initialized for
        _call_library("nvjpegJpegStateCreate", handle, ctypes.byref(self._state))

    def decode_files(self, files: Sequence[bytes], sizes: Sequence[Size]) -> list[Tensor]:
        count = len(files)
        byte_counts = (math.ceil(3 * height * width / IMAGE_ALIGNMENT) * IMAGE_ALIGNMENT for height, width in sizes)
        *offsets, total_bytes = accumulate(byte_counts, initial=0)
        buffer = torch.empty(total_bytes, dtype=torch.uint8, device=self._device)
        address = buffer.data_ptr()
        fields: list[int] = []
        for offset, (height, width) in zip(offsets, sizes, strict=True):
            red = address + offset
            fields += red, red + height * width, red + 2 * height * width, 0, width, width, width, 0
        if self._batch_size != count:
            _call_library("nvjpegDecodeBatchedInitialize", self._handle, self._state, count, 1, _OUTPUT_PLANAR_RGB)
        self._batch_size = 0  # a state must be initialized again after a failure
        _call_library(
            "nvjpegDecodeBatched",
            self._handle,
            self._state,
            (ctypes.c_char_p * count)(*files),
            (ctypes.c_size_t * count)(*map(len, files)),
            (ctypes.c_size_t * (count * _IMAGE_FIELD_COUNT))(*fields),
            ctypes.c_void_p(self.stream.cuda_stream),
        )
        self._batch_size = count
        return [
            buffer.as_strided((1, 3, height, width), (3 * height * width, height * width, width, 1), offset)
            for offset, (height, width) in zip(offsets, sizes, strict=True)
        ]


class HardwareDecoder:
    """A GPU's JPEG engines. Threads may share it. Creating it raises `GpuDecodeError` if `device` has none."""

    def __init__(self, device: torch.device) -> None:
        handle = ctypes.c_void_p()
        self._idle_states = SimpleQueue[_DecoderState]()
        with torch.cuda.device(device):
            flags = _FLAG_UPSAMPLING_WITH_INTERPOLATION
            _call_library("nvjpegCreateEx", _BACKEND_HARDWARE, None, None, flags, ctypes.byref(handle))
            for _ in range(STATE_COUNT):
                self._idle_states.put(_DecoderState(handle, device))

    @contextmanager
    def open_session(self) -> Iterator[DecodeFiles]:
        """Yield a function to call once, which raises `GpuDecodeError` if any file can't be decoded.

        The block runs on an idle stream, because the engines don't wait for a stream's earlier work. At its end, that
        stream's work has finished.
        """
        state = self._idle_states.get()
        try:
            with torch.cuda.stream(state.stream):
                yield state.decode_files
        finally:
            try:
                state.stream.synchronize()
            finally:
                self._idle_states.put(state)
