"""The table of output formats. To add a format, add an entry here and its encoder to `results`.

The routes, the OpenAPI schema and the commands all read this table. `crispseg --help` does too, so encoders are
imported on first use.
"""

from __future__ import annotations

import importlib
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from crispseg.models.errors import InvalidInputError

if TYPE_CHECKING:
    import numpy as np

    from crispseg.models.imaging.georeference import Georeference
    from crispseg.models.inference.jobs import Result
    from crispseg.models.outputs.label_mapping import LabelMapping

ChecksumLocation = Literal["png_chunk", "jpeg_comment", "npy_header", "trailing_whitespace", "tiff_trailer"]


@dataclass(frozen=True, kw_only=True)
class OutputFormat:
    """One value of the `format` option.

    Attributes:
        encoder_name: a function in `crispseg.service.codecs.results` that takes an `EncoderInput`.
        checksum_location: where the file commands store the checksum that identifies a file as their output.
        needs_confidence: whether the encoder reads `Result.confidence`.
        needs_image: whether the encoder reads the image at the result's size.
        needs_alpha: whether the encoder reads the image's alpha channel.
        needs_probabilities: whether the encoder reads `Result.probabilities`, of the selected classes.
        needs_georeference: whether the encoder reads the image's georeferencing.
        needs_foreground: whether the encoder needs selected classes, or else a background class.
        max_gray_value: if it is set, the format stores a gray mask's values only from 0 to this.
    """

    name: str
    description: str
    media_type: str
    suffix: str
    encoder_name: str
    checksum_location: ChecksumLocation
    needs_confidence: bool = False
    needs_image: bool = False
    needs_alpha: bool = False
    needs_probabilities: bool = False
    needs_georeference: bool = False
    needs_foreground: bool = False
    max_gray_value: int | None = None

    def check_ids(self, label_mapping: LabelMapping) -> None:
        """Raise `InvalidInputError` if this format can't store the ids, or the selection, in `label_mapping`."""
        if self.needs_foreground:
            label_mapping.get_foreground_labels()
        if self.max_gray_value is None or label_mapping.mode != "gray" or label_mapping.values is None:
            return
        values = label_mapping.make_id_table()
        if values.min() < 0 or values.max() > self.max_gray_value:
            raise InvalidInputError(
                f"the mask's values range from {values.min()} to {values.max()}, but format={self.name} stores only 0 "
                f"to {self.max_gray_value}: set format to npy or json"
            )

    def encode(
        self,
        result: Result,
        label_mapping: LabelMapping,
        image: np.ndarray | None = None,
        georeference: Georeference | None = None,
        alpha: np.ndarray | None = None,
    ) -> bytes:
        """Return `result` as a file in this format.

        Args:
            image: (height, width, 3) uint8, at the size of `result.labels`. Required if `needs_image` is set.
            georeference: the image's, if it has one and `needs_georeference` is set.
            alpha: (height, width) uint8: the image's, if it has one and `needs_alpha` is set.

        Raises:
            InputError: if the format can't store the result.
        """
        self.check_ids(label_mapping)
        encoders = importlib.import_module("crispseg.service.codecs.results")
        encoder_input = encoders.EncoderInput(result, label_mapping, image, georeference, alpha)
        return getattr(encoders, self.encoder_name)(encoder_input)


OUTPUT_FORMATS = {
    output_format.name: output_format
    for output_format in [
        OutputFormat(
            name="png",
            description="a mask of class ids",
            media_type="image/png",
            suffix=".png",
            encoder_name="encode_as_png",
            checksum_location="png_chunk",
            max_gray_value=0xFFFF,
        ),
        OutputFormat(
            name="cutout",
            description="an RGBA PNG of the image, transparent outside the selected classes",
            media_type="image/png",
            suffix=".png",
            encoder_name="encode_as_cutout",
            checksum_location="png_chunk",
            needs_image=True,
            needs_alpha=True,
            needs_foreground=True,
        ),
        OutputFormat(
            name="overlay",
            description="a JPEG of the image, tinted with the class colors",
            media_type="image/jpeg",
            suffix=".jpg",
            encoder_name="encode_as_overlay",
            checksum_location="jpeg_comment",
            needs_image=True,
        ),
        OutputFormat(
            name="json",
            description="each class's area, confidence, bounding box and COCO RLE",
            media_type="application/json",
            suffix=".json",
            encoder_name="encode_as_json",
            checksum_location="trailing_whitespace",
            needs_confidence=True,
        ),
        OutputFormat(
            name="npy",
            description="a NumPy array of class ids",
            media_type="application/octet-stream",
            suffix=".npy",
            encoder_name="encode_as_npy",
            checksum_location="npy_header",
        ),
        OutputFormat(
            name="probabilities",
            description="a float16 NumPy array of probabilities, classes first",
            media_type="application/octet-stream",
            suffix=".npy",
            encoder_name="encode_as_probabilities",
            checksum_location="npy_header",
            needs_probabilities=True,
        ),
        OutputFormat(
            name="geojson",
            description="a polygon for each region, in map coordinates for a GeoTIFF",
            media_type="application/geo+json",
            suffix=".geojson",
            encoder_name="encode_as_geojson",
            checksum_location="trailing_whitespace",
            needs_confidence=True,
            needs_georeference=True,
        ),
        OutputFormat(
            name="tiff",
            description="a mask of class ids, with a GeoTIFF's georeferencing",
            media_type="image/tiff",
            suffix=".tif",
            encoder_name="encode_as_tiff",
            checksum_location="tiff_trailer",
            needs_georeference=True,
        ),
    ]
}

if TYPE_CHECKING:
    OutputFormatName = str
else:
    OutputFormatName = Literal[*OUTPUT_FORMATS]
