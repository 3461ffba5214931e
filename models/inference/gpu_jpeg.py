"""Decodes JPEG files on a GPU, into upright sRGB pixels."""

import io
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

import torch
from PIL import Image
from torch import Tensor

from crispseg.models.imaging.baseline_jpeg import MIN_SIDE, BaselineJpeg
from crispseg.models.imaging.orientation import TRANSPOSED_ORIENTATIONS
from crispseg.models.inference.jobs import Job, Size
from crispseg.models.inference.nvjpeg import HardwareDecoder

# For each EXIF orientation, the axes of a stored (1, 3, H, W) image that are reversed, before any transposition.
_FLIPPED_AXES = {2: [3], 3: [2, 3], 4: [2], 6: [2], 7: [2, 3], 8: [3]}


@dataclass(frozen=True)
class DecodedJpeg:
    """A job's image on the device, with the `shape` and `size` of its `BaselineJpeg`."""

    image: Tensor  # uint8 (1, 3, H, W)
    shape: tuple[int, int, int]
    size: int


@cache
def get_decoder(device: torch.device) -> HardwareDecoder:
    """Return the decoder of the GPU `device`. Raise `GpuDecodeError` if it has none."""
    return HardwareDecoder(device)


def check_decoder(device: torch.device) -> None:
    """Raise `GpuDecodeError` unless the GPU `device` decodes a small JPEG."""
    file = io.BytesIO()
    Image.new("RGB", (MIN_SIDE, MIN_SIDE)).save(file, "JPEG")
    decode_jpegs([BaselineJpeg(file.getvalue(), (MIN_SIDE, MIN_SIDE, 3))], device)


def decode_jpegs(jpegs: Sequence[BaselineJpeg], device: torch.device) -> list[Tensor]:
    """Return the finished pixels of each of `jpegs`, contiguous uint8 (1, 3, H, W).

    They belong to the decoder's stream, so keep them referenced until any other stream has finished with them.
    For a file that fails `check_scan`, they may include pixels of other images, and must be discarded.

    Raises:
        GpuDecodeError: If any of the files can't be decoded.
    """
    with get_decoder(device).open_session() as decode_files:
        images = decode_files([jpeg.data for jpeg in jpegs], [_get_stored_size(jpeg) for jpeg in jpegs])
        return [_render_image(image, jpeg) for image, jpeg in zip(images, jpegs, strict=True)]


def decode_job_images(jobs: Sequence[Job], device: torch.device) -> list[Job]:
    """Return `jobs` with a `DecodedJpeg` in place of each `BaselineJpeg`. Raises as `decode_jpegs`."""
    jpegs = {index: job.pixels for index, job in enumerate(jobs) if isinstance(job.pixels, BaselineJpeg)}
    decoded_jobs = list(jobs)
    if jpegs:
        for (index, jpeg), image in zip(jpegs.items(), decode_jpegs(list(jpegs.values()), device), strict=True):
            decoded_jobs[index] = replace(jobs[index], pixels=DecodedJpeg(image, jpeg.shape, jpeg.size))
    return decoded_jobs


def _get_stored_size(jpeg: BaselineJpeg) -> Size:
    height, width, _ = jpeg.shape
    return (width, height) if jpeg.orientation in TRANSPOSED_ORIENTATIONS else (height, width)


def _render_image(image: Tensor, jpeg: BaselineJpeg) -> Tensor:
    if jpeg.orientation in _FLIPPED_AXES:
        image = image.flip(_FLIPPED_AXES[jpeg.orientation])
    if jpeg.orientation in TRANSPOSED_ORIENTATIONS:
        image = image.mT.contiguous()
    if jpeg.primaries_matrix is not None:
        from crispseg.kernels.color.cuda_primaries import convert_primaries  # imports Triton

        convert_primaries(image, jpeg.primaries_matrix)
    return image
