"""The messages between an HTTP worker and the runner. Each request gets exactly one response."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from crispseg.models.errors import CrispsegError
from crispseg.models.imaging.baseline_jpeg import BaselineJpeg
from crispseg.models.inference.jobs import Colors, Job, Result
from crispseg.service.errors import ModelNotFoundError


@dataclass(frozen=True)
class ModelInfoRequest:
    """Requests each model's `ModelInfo`. The runner answers without queueing it, so it is also a readiness probe."""


@dataclass(frozen=True)
class ModelInfo:
    """A description of a served model."""

    name: str
    classes: list[str]
    device: str
    iterations: int
    colors: Colors | None = None  # None for PASCAL VOC's palette
    pixel_scale: float | None = None  # see `Network.pixel_scale`


def find_model(models: Sequence[ModelInfo], name: str | None) -> ModelInfo:
    """Return the model called `name`, or the first for None. Raise `ModelNotFoundError`, which lists the names."""
    for model in models:
        if name is None or model.name == name:
            return model
    raise ModelNotFoundError(f"no such model: this server has {', '.join(repr(model.name) for model in models)}")


Request = ModelInfoRequest | Job | BaselineJpeg  # a `BaselineJpeg` requests its pixels
Response = list[ModelInfo] | Result | np.ndarray | CrispsegError
