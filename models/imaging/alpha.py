"""Reads an image's alpha channel, which `decode` discards."""

import numpy as np
from PIL import Image

from crispseg.models.imaging.limits import ImageLimits
from crispseg.models.imaging.orientation import orient_array
from crispseg.models.imaging.raster import Raster
from crispseg.models.imaging.readers import ImageSource, open_image


def read_alpha(source: ImageSource, limits: ImageLimits | None = None) -> np.ndarray | None:
    """Return `extract_alpha` of an image file. The arguments and errors are those of `open_image`."""
    with open_image(source, limits) as reader:
        return extract_alpha(reader.decode()) if reader.may_have_alpha else None


def extract_alpha(image: Image.Image | Raster) -> np.ndarray | None:
    """Return the upright alpha channel of `image`, (H, W) uint8, or None if it has none."""
    if isinstance(image, Image.Image):
        if not image.has_transparency_data:
            return None
        image.load()
        image = Raster.from_pillow(image)
    return None if image.alpha is None else orient_array(image.alpha, image.orientation)
