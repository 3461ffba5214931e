"""The encoder of each output format, and the JSON format's schema. `formats` maps each format to its encoder."""

from typing import NamedTuple

import numpy as np
from pycocotools import mask as coco
from pydantic import BaseModel, Field

from crispseg.kernels.host.runs import Runs, find_column_major_runs, find_runs, sum_runs
from crispseg.models.imaging.georeference import Georeference
from crispseg.models.inference.jobs import Result
from crispseg.models.outputs.cutout import encode_cutout
from crispseg.models.outputs.geojson import encode_geojson
from crispseg.models.outputs.label_mapping import LabelMapping
from crispseg.models.outputs.masks import encode_mask_png, encode_mask_tiff, encode_npy
from crispseg.models.outputs.overlay import encode_overlay


class EncoderInput(NamedTuple):
    """The arguments of `OutputFormat.encode`."""

    result: Result
    label_mapping: LabelMapping
    image: np.ndarray | None
    georeference: Georeference | None
    alpha: np.ndarray | None


class Rle(BaseModel):
    """COCO's compressed run-length encoding."""

    size: tuple[int, int] = Field(description="height, width")
    counts: str


class Segment(BaseModel):
    id: int
    name: str
    area: int = Field(description="in pixels")
    confidence: float = Field(description="the class's mean probability over its pixels")
    box: tuple[int, int, int, int] = Field(description="x, y, width, height")
    rle: Rle


class Segmentation(BaseModel):
    width: int
    height: int
    network_side: int | None = Field(
        default=None, description="the long side that the network saw the image at; absent after refining"
    )
    classes: list[Segment] = Field(description="the classes that are present, sorted by id")


def encode_as_png(source: EncoderInput) -> bytes:
    return encode_mask_png(source.result.labels, source.label_mapping)


def encode_as_tiff(source: EncoderInput) -> bytes:
    return encode_mask_tiff(source.result.labels, source.label_mapping, source.georeference)


def encode_as_npy(source: EncoderInput) -> bytes:
    return encode_npy(source.label_mapping.get_ids(source.result.labels))


def encode_as_probabilities(source: EncoderInput) -> bytes:
    assert source.result.probabilities is not None
    return encode_npy(source.result.probabilities)


def encode_as_overlay(source: EncoderInput) -> bytes:
    assert source.image is not None
    return encode_overlay(source.image, source.result.labels, source.label_mapping)


def encode_as_cutout(source: EncoderInput) -> bytes:
    assert source.image is not None
    return encode_cutout(source.image, source.result, source.label_mapping, source.alpha)


def encode_as_geojson(source: EncoderInput) -> bytes:
    assert source.result.confidence is not None
    return encode_geojson(source.result.labels, source.result.confidence, source.label_mapping, source.georeference)


def encode_as_json(source: EncoderInput) -> bytes:
    return make_segmentation(source.result, source.label_mapping).model_dump_json(exclude_none=True).encode()


def compute_label_statistics(result: Result, runs: Runs | None = None) -> dict[int, tuple[int, float]]:
    """Return the area in pixels and the mean probability of each label in `result`, which must have `confidence`.

    `runs` are those of the result's labels, if the caller has them.
    """
    assert result.confidence is not None
    runs = runs or find_runs(result.labels)
    areas = np.bincount(runs.labels, runs.stops - runs.starts)
    confidence_sums = np.bincount(runs.labels, sum_runs(runs, result.confidence))
    return {
        int(label): (int(areas[label]), round(confidence_sums[label] / areas[label] / 255, 4))
        for label in np.flatnonzero(areas)
    }


def make_segmentation(result: Result, label_mapping: LabelMapping) -> Segmentation:
    """Return a `Segment` for each selected label in `result`, which must have `confidence`."""
    height, width = result.labels.shape
    runs = find_runs(result.labels)
    run_starts, run_labels = find_column_major_runs(runs)
    run_bounds = np.append(run_starts, height * width)
    segments = []
    for label, (area, confidence) in compute_label_statistics(result, runs).items():
        if label_mapping.selection is not None and label not in label_mapping.selection:
            continue
        run_indices = np.flatnonzero(run_labels == label)
        label_bounds = np.stack([run_bounds[run_indices], run_bounds[run_indices + 1]], 1).ravel()
        run_lengths = np.trim_zeros(np.diff(label_bounds, prepend=0, append=height * width), "b")
        rle = coco.frPyObjects({"size": [height, width], "counts": run_lengths.tolist()}, height, width)
        segment = Segment(
            id=label_mapping.get_id(label),
            name=label_mapping.get_name(label),
            area=area,
            confidence=confidence,
            box=tuple(coco.toBbox(rle)),
            rle=Rle(size=(height, width), counts=rle["counts"]),
        )
        segments.append(segment)
    return Segmentation(width=width, height=height, network_side=result.network_side, classes=segments)
