"""The options of a request. They are both the routes' query parameters and the file commands' options."""

from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from crispseg.models.errors import InvalidInputError
from crispseg.models.inference.jobs import MASK_CONFIDENCE, Guide, NetworkSide, Size, parse_network_side
from crispseg.service.codecs.formats import OUTPUT_FORMATS, OutputFormat, OutputFormatName

# The maximum of an image's long side divided by a σ_xy, which keeps its features within the lattice's range.
MAX_SIGMAS_PER_SIDE = 250_000

_FORMAT_DESCRIPTIONS = "; ".join(f"{name}: {entry.description}" for name, entry in OUTPUT_FORMATS.items())


NetworkSideOption = Annotated[
    NetworkSide,
    BeforeValidator(parse_network_side),
    Field(
        description="long side, in pixels, at which the network sees the image; full for the image's own; "
        "or auto, which uses a finer scale only where that helps"
    ),
]


class Options(BaseModel):
    """The options that every type of job shares."""

    # A misspelled parameter would otherwise be ignored, and give a wrong result with no error.
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, frozen=True)

    format: OutputFormatName = Field(default="png", description=_FORMAT_DESCRIPTIONS)
    classes: str | None = Field(
        default=None,
        description="comma-separated names or ids of the classes to keep, such as person,dog; "
        "by default all, or for a cutout all but the background",
    )
    iterations: int | None = Field(default=None, ge=0, description="number of mean-field iterations; 0 skips the CRF")
    bilateral_weight: float | None = Field(
        default=None,
        ge=0,
        le=100,
        description="weight of the CRF's bilateral kernel, which links pixels of similar color",
    )
    bilateral_sigma_xy: float | None = Field(
        default=None, ge=0.1, le=1e6, description="standard deviation of the bilateral kernel, in pixels"
    )
    bilateral_sigma_color: float | None = Field(
        default=None, ge=0.5, le=1e6, description="standard deviation of the bilateral kernel, in 8-bit color levels"
    )
    spatial_weight: float | None = Field(
        default=None, ge=0, le=100, description="weight of the CRF's spatial kernel, which links pixels of any color"
    )
    spatial_sigma_xy: float | None = Field(
        default=None, ge=0.1, le=1e6, description="standard deviation of the spatial kernel, in pixels"
    )

    @property
    def output_format(self) -> OutputFormat:
        """The table's entry for `format`."""
        return OUTPUT_FORMATS[self.format]

    def get_crf_overrides(self, image_size: Size) -> dict[str, float]:
        """Return the fields of `CrfParams` that the request sets.

        Raises:
            InvalidInputError: If a σ_xy is too small for an image of `image_size`.
        """
        overrides = {
            name: value for name, value in self if name.startswith(("bilateral_", "spatial_")) and value is not None
        }
        long_side = max(image_size)
        min_sigma = long_side / MAX_SIGMAS_PER_SIDE
        for name, value in overrides.items():
            if name.endswith("sigma_xy") and value < min_sigma:
                raise InvalidInputError(
                    f"{name} must be at least {min_sigma:g} for a long side of {long_side:,} pixels"
                )
        return overrides


class SegmentOptions(Options):
    network_side: NetworkSideOption = "auto"
    denoise: bool = Field(default=False, description="first downsample the image by 2 with a 3×3 median filter")
    hue: float = Field(default=0, ge=-7, le=7, description="hue rotation, in radians")
    saturation: float = Field(default=1, ge=0, le=100, description="factor by which the saturation is multiplied")
    value: float = Field(default=1, ge=0, le=100, description="factor by which the brightness is multiplied")


class PredictionOptions(Options):
    """The options that refining and propagating share."""

    stretch: bool = Field(default=False, description="accept a prediction whose aspect ratio differs from the image's")
    max_side: int | None = Field(
        default=None, ge=1, le=1_000_000, description="maximum long side for the CRF; a larger image is downsampled"
    )


class RefineOptions(PredictionOptions):
    guide: Guide = Field(
        default="color",
        description="what edges follow: color, with the CRF alone; or features, which also uses DINOv2, "
        "and is slower and more accurate",
    )
    confidence: float = Field(
        default=MASK_CONFIDENCE,
        gt=0.5,
        lt=1,
        description="probability that a mask's label is correct; a lower value lets the CRF change more pixels",
    )
    ignore: int | None = Field(
        default=None, ge=-(2**31), lt=2**32, description="mask value of unlabeled pixels, which the CRF fills in"
    )


class PropagateOptions(PredictionOptions):
    ignore: int | None = Field(
        default=None, ge=-(2**31), lt=2**32, description="value of unmarked pixels, besides the transparent ones"
    )
