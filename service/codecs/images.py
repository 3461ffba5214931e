"""Decodes images for the server and the file commands, within the limits of their settings."""

import logging
import warnings

import numpy as np
from PIL import Image

from crispseg.models.imaging.baseline_jpeg import BaselineJpeg, parse_baseline_jpeg
from crispseg.models.imaging.decode import read_reduced_image
from crispseg.models.imaging.limits import ImageLimits, ReservePixels
from crispseg.models.imaging.readers import open_image
from crispseg.models.inference.jobs import Size
from crispseg.service.settings import Settings

# A JPEG is reduced while it is decoded only if that leaves this many times the side that the CRF needs.
MIN_OVERSAMPLING = 1.5

# `ImageLimits` replaces Pillow's limit.
Image.MAX_IMAGE_PIXELS = None
# A file's malformed metadata doesn't belong in the log.
warnings.filterwarnings("ignore", module=r"(PIL|tifffile)\.")
for _library in ("PIL", "tifffile", "imagecodecs"):
    logging.getLogger(_library).setLevel(logging.CRITICAL)


def get_image_limits(settings: Settings) -> ImageLimits:
    """Return the limits that `settings` put on an image or a mask."""
    return ImageLimits(settings.max_pixels, settings.max_image_side)


def read_stored_size(data: bytes, limits: ImageLimits) -> Size:
    """Return the (height, width) in the header of the image file `data`. The upright image may have them swapped.

    Raises an `InputError` if the header is unreadable or exceeds `limits`.
    """
    with open_image(data, limits) as reader:
        return reader.height, reader.width


def read_job_image(
    data: bytes, settings: Settings, reserve: ReservePixels, side: int | None = None
) -> tuple[np.ndarray | BaselineJpeg, Size]:
    """Return a job's `pixels` and `size` as `decode_image` does, but leave a JPEG undecoded if the GPU decodes it."""
    limits = get_image_limits(settings)
    jpeg = parse_baseline_jpeg(data, limits) if settings.jpeg_decoder == "gpu" else None
    if jpeg is None:
        return decode_image(data, limits, reserve, side)
    height, width, _ = jpeg.shape
    reserve(height * width)
    return jpeg, (height, width)


def decode_image(
    data: bytes, limits: ImageLimits, reserve: ReservePixels, side: int | None = None
) -> tuple[np.ndarray, Size]:
    """Return the upright pixels of the image file `data`, (h, w, 3) uint8, and its full upright (height, width).

    `reserve` is called before the pixels are decoded. A JPEG whose long side is at least three times `side` is
    reduced. Raises an `InputError` if the file is unreadable or exceeds `limits`.
    """
    min_long_side = MIN_OVERSAMPLING * side if side else None
    return read_reduced_image(data, min_long_side, limits, reserve)
