"""Decodes large JPEGs on the GPU for the outputs that show the image, such as a cutout."""

from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch

from crispseg.models.imaging.baseline_jpeg import BaselineJpeg, GpuDecodeError
from crispseg.models.inference.gpu_jpeg import decode_jpegs
from crispseg.models.inference.streams import DeviceStreams


class ImageDecoder:
    """Decodes one image at a time, on a thread and a stream of its own, so that no batch waits for it."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._streams = DeviceStreams(device)
        self._executor = ThreadPoolExecutor(1)

    def submit(self, jpeg: BaselineJpeg) -> Future[np.ndarray]:
        """Return a future for the pixels of `jpeg`, uint8 (h, w, 3), or for a `GpuDecodeError`."""
        return self._executor.submit(self._decode_image, jpeg)

    def _decode_image(self, jpeg: BaselineJpeg) -> np.ndarray:
        try:
            pixels = np.empty(jpeg.shape, np.uint8)  # NumPy requests huge pages, which fault in several times as fast
            (image,) = decode_jpegs([jpeg], self._device)
            with self._streams.use_main_stream():
                torch.from_numpy(pixels).copy_(image[0].permute(1, 2, 0).contiguous())
        except (RuntimeError, MemoryError) as error:
            raise GpuDecodeError(str(error)) from None
        return pixels
