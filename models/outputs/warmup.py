"""Compiles or loads the encoders' kernels, so that no request waits for them."""

import numpy as np

from crispseg.kernels.host.runs import find_column_major_runs, find_runs
from crispseg.models.inference.jobs import Result
from crispseg.models.outputs.cutout import encode_cutout
from crispseg.models.outputs.geojson import encode_geojson
from crispseg.models.outputs.label_mapping import LabelMapping
from crispseg.models.outputs.overlay import encode_overlay


def warm_up_encoders() -> None:
    """Run every kernel of `crispseg.kernels.host` on a small mask."""
    labels = np.tri(8, dtype=np.uint8)
    image = np.zeros((8, 8, 3), np.uint8)
    label_mapping = LabelMapping.from_label_count(2)
    encode_cutout(image, Result(labels, None), label_mapping)
    encode_overlay(image, labels, label_mapping)
    encode_geojson(labels, labels, label_mapping, None)
    find_column_major_runs(find_runs(labels))
