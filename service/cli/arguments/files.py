"""The arguments of the file commands, `crispseg segment`, `refine` and `propagate`."""

from pathlib import Path
from typing import Annotated

from pydantic import Field

from crispseg.service.cli.parser import Cli, CommandArguments
from crispseg.service.options import PropagateOptions, RefineOptions, SegmentOptions
from crispseg.service.settings import Settings

_SHARED_SETTINGS = ("device", "max_pixels", "max_image_side", "max_probabilities", "max_job_bytes")
_PredictionPath = Annotated[Path | None, Cli(metavar="PATH", exclusive=True)]


class FileArguments(CommandArguments):
    """The arguments that the file commands share."""

    images: Annotated[list[Path], Cli(positional=True)] = Field(description="image files, and directories to search")
    out: Annotated[Path, Cli(metavar="DIRECTORY")] = Field(description="output directory")
    overwrite: bool = Field(default=False, description="replace any file at an output's path, except an input")


class SegmentArguments(FileArguments):
    options: SegmentOptions
    settings: Annotated[Settings, Cli(include=("model", "crf_side", "max_windows", *_SHARED_SETTINGS))]


class RefineArguments(FileArguments):
    masks: _PredictionPath = Field(default=None, description="a directory of masks named as the images, or one mask")
    probabilities: _PredictionPath = Field(
        default=None, description="a directory of .npy files of probabilities named as the images, or one file"
    )
    logits: _PredictionPath = Field(
        default=None, description="a directory of .npy files of logits named as the images, or one file"
    )
    options: RefineOptions
    settings: Annotated[Settings, Cli(include=(*_SHARED_SETTINGS, "max_refine_pixels", "max_refine_scores"))]


class PropagateArguments(FileArguments):
    scribbles: Annotated[Path, Cli(metavar="PATH")] = Field(
        description="a directory of PNG files of strokes named as the images, or one file"
    )
    options: PropagateOptions
    settings: Annotated[Settings, Cli(include=(*_SHARED_SETTINGS, "max_refine_pixels", "max_refine_scores"))]
