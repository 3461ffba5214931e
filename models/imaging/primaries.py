"""Expresses a color profile that differs from sRGB only in its primaries, such as Display P3, as a matrix."""

import io
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms

from crispseg.models.imaging.srgb import convert_to_srgb

Matrix = tuple[float, ...]  # 3×3, row-major

# LittleCMS computes in fixed point.
MAX_LEVEL_ERROR = 1
_TEST_COLORS = np.indices((16, 16, 16), np.uint8).reshape(3, 1, -1).transpose(1, 2, 0) * 17
_GRAY_LEVELS = np.arange(256, dtype=np.uint8)[None]


class UnsupportedProfileError(Exception):
    """No matrix has the effect of a color profile."""


@lru_cache(maxsize=16)
def find_primaries_matrix(icc_profile: bytes | None, mode: str) -> Matrix | None:
    """Return the matrix on linear colors that acts as `convert_to_srgb` does, or None if that changes no color.

    Args:
        icc_profile: The image's profile.
        mode: "RGB" or "L".

    Raises:
        UnsupportedProfileError: If there is no such matrix.
    """
    if icc_profile is None:
        return None
    image = Image.fromarray(_TEST_COLORS if mode == "RGB" else _GRAY_LEVELS)
    expected = np.asarray(convert_to_srgb(image, icc_profile))
    if np.array_equal(expected, np.asarray(image.convert("RGB"))):
        return None
    source = ImageCms.ImageCmsProfile(io.BytesIO(icc_profile)).profile
    if mode != "RGB" or not source.is_matrix_shaper:
        raise UnsupportedProfileError
    matrix = np.linalg.solve(_get_colorants(ImageCms.createProfile("sRGB")), _get_colorants(source))
    if np.abs(_apply_matrix(matrix, _TEST_COLORS) - expected).max() > MAX_LEVEL_ERROR:
        raise UnsupportedProfileError
    return tuple(matrix.ravel().tolist())


def _get_colorants(profile: ImageCms.core.CmsProfile) -> np.ndarray:
    """Return the matrix from a profile's linear colors to XYZ."""
    colorants = profile.red_colorant, profile.green_colorant, profile.blue_colorant
    return np.array([colorant[0] for colorant in colorants if colorant is not None]).T


def _apply_matrix(matrix: np.ndarray, colors: np.ndarray) -> np.ndarray:
    """Return the levels of uint8 `colors` (..., 3) after `matrix`, with sRGB's transfer function on both sides."""
    encoded = colors / 255
    linear = np.where(encoded <= 0.04045, encoded / 12.92, ((encoded + 0.055) / 1.055) ** 2.4)
    linear = (linear @ matrix.T).clip(0, 1)
    return np.rint(255 * np.where(linear <= 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055))
