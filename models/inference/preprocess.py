"""The first stage: moves the jobs' images and arrays to the device, and applies their corrections to the images."""

import os
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import interpolate

from crispseg.kernels.color import adjust_hsv_in_yiq
from crispseg.kernels.downsample import downsample_forward
from crispseg.kernels.median import median3x3_downsample
from crispseg.models.imaging.decode import convert_to_rgb, read_image
from crispseg.models.inference.geometry import Grids
from crispseg.models.inference.gpu_jpeg import DecodedJpeg, decode_job_images
from crispseg.models.inference.jobs import IDENTITY_HSV, Job, RefineJob, Size

# Decoders return read-only arrays, and inference never writes to its inputs. PyTorch warns of such an array once per
# process, so that warning is triggered here. A global filter would be lost when the caller resets the filters.
with warnings.catch_warnings(action="ignore"):
    torch.from_numpy(np.frombuffer(bytes(1), np.uint8))

ImageLike = Image.Image | np.ndarray | Tensor | str | os.PathLike[str]


class DeviceInput(NamedTuple):
    """A job's data on the device."""

    grids: Grids
    image: Tensor  # uint8 (1, 3, *grids.image_size); channels-last if it was uploaded and not corrected, else planar
    prediction_values: Tensor | None  # of a `RefineJob`


def preprocess_batch(jobs: Sequence[Job], job_grids: Sequence[Grids], device: torch.device) -> list[DeviceInput]:
    """Decode or upload each job's image on the current stream, and apply its median filter and color adjustment.

    Raises:
        GpuDecodeError: If a `BaselineJpeg` can't be decoded.
    """
    inputs = []
    for job, decoded_job, grids in zip(jobs, decode_job_images(jobs, device), job_grids, strict=True):
        pixels = decoded_job.pixels
        if isinstance(pixels, DecodedJpeg):
            image = pixels.image
            if decoded_job is not job and image.is_cuda:  # no job references it, and a correction would free it
                image.record_stream(torch.cuda.current_stream(device))
        else:
            image = _upload_array(np.asarray(pixels)[None].transpose(0, 3, 1, 2), device)
        inputs.append(_complete_input(job, grids, image, device))
    return inputs


def preprocess_job(job: Job, grids: Grids, device: torch.device) -> DeviceInput:
    """Return `preprocess_batch` of one job."""
    return preprocess_batch([job], [grids], device)[0]


def _complete_input(job: Job, grids: Grids, image: Tensor, device: torch.device) -> DeviceInput:
    if isinstance(job, RefineJob):
        return DeviceInput(grids, image, _upload_array(job.prediction.values, device))
    if job.denoise:
        image = median3x3_downsample(image)
    if job.hsv != IDENTITY_HSV:
        image = adjust_hsv_in_yiq(image, *job.hsv)
    return DeviceInput(grids, image, None)


def _upload_array(array: np.ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy(array).to(device, non_blocking=True)


def resize_image(image: Tensor, size: Size) -> Tensor:
    """Resize `image` (1, 3, h, w) to float (1, 3, *size), with corners aligned."""
    reduced_size = min(size[0], image.shape[2]), min(size[1], image.shape[3])
    image = downsample_forward(image, *reduced_size)
    if reduced_size == size:
        return image
    return interpolate(image, size, mode="bilinear", align_corners=True)


def convert_to_pixels(image: ImageLike) -> np.ndarray:
    """Return `image` as a contiguous uint8 array (H, W, 3).

    Args:
        image: A path, a Pillow image, a uint8 array (H, W, 3), or a uint8 tensor (3, H, W).

    Raises:
        ValueError: If an array or a tensor has another dtype or shape.
    """
    if isinstance(image, str | os.PathLike):
        return read_image(image)
    if isinstance(image, Image.Image):
        return convert_to_rgb(image)
    pixels = image.movedim(0, -1).cpu().numpy() if isinstance(image, Tensor) else np.asarray(image)
    if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[2] != 3 or pixels.size == 0:
        shape = tuple(image.shape) if isinstance(image, Tensor) else pixels.shape
        raise ValueError(f"images must be uint8 RGB, (H, W, 3) arrays or (3, H, W) tensors, not {pixels.dtype} {shape}")
    # NumPy ignores the stride of an axis of length 1, but PyTorch rejects any negative stride.
    return np.ascontiguousarray(pixels) if min(pixels.strides) > 0 else pixels.copy()
