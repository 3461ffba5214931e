"""The position of a GeoTIFF's pixels on a map (OGC GeoTIFF 1.1)."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from crispseg.models.errors import InvalidInputError
from crispseg.models.imaging.orientation import UPRIGHT

PIXEL_SCALE_TAG = 33550
TIEPOINT_TAG = 33922
TRANSFORMATION_TAG = 34264
KEY_DIRECTORY_TAG = 34735
# The others hold the keys' floating-point and text values, and rational polynomial coefficients.
GEOREFERENCE_TAGS = (PIXEL_SCALE_TAG, TIEPOINT_TAG, TRANSFORMATION_TAG, KEY_DIRECTORY_TAG, 34736, 34737, 50844)

_MODEL_TYPE_KEY = 1024
_RASTER_TYPE_KEY = 1025
_GEODETIC_CRS_KEY = 2048
_PROJECTED_CRS_KEY = 3072
_PROJECTED_MODEL_TYPE = 1
_PIXEL_IS_POINT = 2
_USER_DEFINED = 32767
# The error, in pixels, up to which control points count as an affine transform.
_MAX_CONTROL_POINT_ERROR = 0.5


class TiffTag(NamedTuple):
    """A tag's TIFF data type, and its value: a flat tuple of numbers, or the bytes of a text."""

    data_type: int
    value: Any


@dataclass(frozen=True)
class Georeference:
    """A TIFF's georeferencing. It applies to the pixels as they are stored, before `orientation`.

    Attributes:
        tags: Those of `GEOREFERENCE_TAGS` that the file has, by code.
        orientation: The EXIF orientation.
    """

    tags: Mapping[int, TiffTag]
    orientation: int = UPRIGHT

    def compute_transform(self) -> np.ndarray | None:
        """Return the matrix (2, 3) from a pixel's top-left corner (x, y, 1) to the map, or None if there is none.

        Raises:
            InvalidInputError: If the tags give no invertible affine transform.
        """
        scale = self._get_numbers(PIXEL_SCALE_TAG)
        tiepoints = self._get_numbers(TIEPOINT_TAG)
        matrix = self._get_numbers(TRANSFORMATION_TAG)
        if len(scale) >= 2 and scale[:2].all() and len(tiepoints) >= 6:
            steps = np.diag([scale[0], -abs(scale[1])])  # GDAL, too, ignores the sign that some writers give it
            transform = np.column_stack([steps, tiepoints[3:5] - steps @ tiepoints[:2]])
        elif len(matrix) == 16:
            transform = matrix.reshape(4, 4)[:2, [0, 1, 3]]
        elif len(tiepoints) >= 6:
            transform = _fit_control_points(tiepoints[: len(tiepoints) // 6 * 6].reshape(-1, 6))
        else:
            return None
        if not _is_invertible(transform):
            raise InvalidInputError("the image's georeferencing maps it to a line, or isn't finite: correct its tags")
        if self._get_key(_RASTER_TYPE_KEY) == _PIXEL_IS_POINT:
            transform[:, 2] -= transform[:, :2].sum(1) / 2
        return transform

    def find_epsg_code(self) -> int | None:
        """Return the EPSG code of the map's coordinate reference system, or None if it has none."""
        code = self._get_key(_PROJECTED_CRS_KEY)
        if code is None and self._get_key(_MODEL_TYPE_KEY) not in (_PROJECTED_MODEL_TYPE, _USER_DEFINED):
            code = self._get_key(_GEODETIC_CRS_KEY)
        return code if code is not None and 0 < code < _USER_DEFINED else None

    def _get_numbers(self, code: int) -> np.ndarray:
        value = self.tags[code].value if code in self.tags else ()
        return np.array(value if isinstance(value, tuple) else (), np.float64)

    def _get_key(self, key: int) -> int | None:
        """Return the value of a GeoKey that is stored in the key directory itself."""
        entries = self._get_numbers(KEY_DIRECTORY_TAG)[4:]
        for entry_key, location, _, value in entries[: len(entries) // 4 * 4].reshape(-1, 4).tolist():
            if entry_key == key and location == 0:
                return int(value)
        return None


def _is_invertible(transform: np.ndarray) -> bool:
    return bool(np.isfinite(transform).all() and np.linalg.det(transform[:, :2]) != 0)


def _fit_control_points(tiepoints: np.ndarray) -> np.ndarray:
    """Return the affine transform that `tiepoints` (N, 6) follow, each a raster (x, y, z) and a map (x, y, z)."""
    raster_points = np.column_stack([tiepoints[:, :2], np.ones(len(tiepoints))])
    map_points = tiepoints[:, 3:5]
    if np.isfinite(tiepoints).all():
        solution, _, rank, _ = np.linalg.lstsq(raster_points, map_points)
        transform = solution.T
        if rank == 3 and _is_invertible(transform):
            pixel_errors = np.linalg.solve(transform[:, :2], (raster_points @ solution - map_points).T)
            if np.abs(pixel_errors).max() <= _MAX_CONTROL_POINT_ERROR:
                return transform
    raise InvalidInputError(
        "the image is georeferenced by control points that define no affine transform: "
        "rectify it first, as with gdalwarp, or set format to tiff, which keeps them"
    )
