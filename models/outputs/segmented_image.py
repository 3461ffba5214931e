"""The library's result for one image."""

import json
import os
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageFile

from crispseg.models.atomic_write import write_file_atomically
from crispseg.models.imaging.alpha import extract_alpha, read_alpha
from crispseg.models.imaging.georeference import Georeference
from crispseg.models.imaging.readers.tiff_georeference import read_georeference
from crispseg.models.inference.jobs import Result
from crispseg.models.outputs.cutout import make_cutout
from crispseg.models.outputs.geojson import encode_geojson
from crispseg.models.outputs.label_mapping import LabelMapping
from crispseg.models.outputs.masks import encode_mask_tiff


class SegmentedImage:
    """An image with its segmentation, as `Segmenter.predict` returns it. Its outputs keep the selected classes."""

    def __init__(self, source: object, pixels: np.ndarray, result: Result, label_mapping: LabelMapping) -> None:
        """Wrap the `result` for `pixels`, which were read from `source`: a path, a Pillow image or an array."""
        self._path = _find_path(source)
        self._alpha = None
        if self._path is not None:
            self._alpha = read_alpha(self._path)
        elif isinstance(source, ImageFile.ImageFile) and source.tile and source.fp is not None:
            self._alpha = read_alpha(source.fp)  # as `convert_to_rgb` read its pixels
        elif isinstance(source, Image.Image):
            self._alpha = extract_alpha(source)
        self._pixels = pixels
        self._result = result
        self._label_mapping = label_mapping

    @cached_property
    def mask(self) -> np.ndarray:
        """The class ids (H, W)."""
        return np.array(self._label_mapping.get_ids(self._result.labels))

    @property
    def probabilities(self) -> np.ndarray:
        """The classes' probabilities, float16 (classes, H, W). Raises `ValueError` if they weren't requested."""
        if self._result.probabilities is None:
            raise ValueError("probabilities weren't computed: pass probabilities=True to predict")
        return self._result.probabilities

    def to_cutout(self) -> Image.Image:
        """Return an RGBA image of the selected classes, by default all but the background.

        Raises:
            ValueError: If no classes were selected, and the model has no background class.
        """
        return Image.fromarray(make_cutout(self._pixels, self._result, self._label_mapping, self._alpha))

    def to_geojson(self) -> dict[str, Any]:
        """Return a FeatureCollection with a polygon for each region, in map coordinates if the file is a GeoTIFF.

        Raises:
            ValueError: If there are too many polygons, or the georeferencing is no affine transform.
        """
        assert self._result.confidence is not None
        labels = self._result.labels
        return json.loads(encode_geojson(labels, self._result.confidence, self._label_mapping, self._georeference))

    def save_tiff(self, path: str | os.PathLike[str]) -> None:
        """Write the mask to `path` as a TIFF, with the georeferencing of the image's file if that is a GeoTIFF."""
        content = encode_mask_tiff(self._result.labels, self._label_mapping, self._georeference)
        write_file_atomically(Path(path), content)

    @cached_property
    def _georeference(self) -> Georeference | None:
        return read_georeference(self._path) if self._path else None


def _find_path(source: object) -> Path | None:
    """Return the absolute path of the regular file that has exactly the pixels of `source`, or None."""
    # A loaded image may have been resized in place, as by `thumbnail`.
    if isinstance(source, ImageFile.ImageFile) and source.tile and source.tell() == 0:
        source = source.filename
    return Path(source).absolute() if isinstance(source, str | os.PathLike) and os.path.isfile(source) else None
