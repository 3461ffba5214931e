"""Converts a result to Label Studio's prediction with brush labels.

A brush label's `rle` is a list of bytes that holds an RGBA image, as a stream of bits. The header has the number of
samples (32 bits), the bits in a sample minus 1 (5 bits), and four choices of the bits in a run's length, each minus 1
(4 bits each). A run of equal samples is a 1 bit, its choice (2 bits), its length minus 1, and the sample.
"""

import secrets
from typing import Any

import numpy as np

from crispseg.kernels.host.runs import Runs, find_runs, sum_runs
from crispseg.models.inference.jobs import Result
from crispseg.service.integrations.label_studio.label_config import BrushControl

CHANNEL_COUNT = 4
SAMPLE_BITS = 8
LENGTH_BITS = 16  # for all four choices
RUN_BITS = 1 + 2 + LENGTH_BITS + SAMPLE_BITS
MAX_RUN_LENGTH = 1 << LENGTH_BITS


def create_prediction(result: Result, control: BrushControl, model_version: str) -> dict[str, Any]:
    """Return a prediction with a region for each label of `control` that is in `result`, which has `confidence`.

    A region's score is its mean probability. The prediction's score is that of the whole image.
    """
    assert result.confidence is not None
    height, width = result.labels.shape
    runs = find_runs(result.labels)
    run_lengths = runs.stops - runs.starts
    probability_sums = sum_runs(runs, result.confidence) / 255
    regions = []
    for label, class_ids in control.class_ids_by_label.items():
        is_painted = np.isin(runs.labels, class_ids)
        if not is_painted.any():
            continue
        region = {
            "id": secrets.token_hex(5),
            "type": "brushlabels",
            "from_name": control.name,
            "to_name": control.image_name,
            "original_width": width,
            "original_height": height,
            "image_rotation": 0,
            "score": round(float(probability_sums[is_painted].sum() / run_lengths[is_painted].sum()), 4),
            "value": {"format": "rle", "rle": encode_brush_mask(runs, is_painted), "brushlabels": [label]},
        }
        regions.append(region)
    score = round(float(probability_sums.sum() / result.labels.size), 4)
    return {"model_version": model_version, "score": score, "result": regions}


def encode_brush_mask(runs: Runs, is_painted: np.ndarray) -> list[int]:
    """Return the `rle` of the mask that is 255 in every channel for the `runs` where `is_painted`, and 0 elsewhere."""
    sample_stops = (runs.stops - runs.starts).cumsum(dtype=np.int64) * CHANNEL_COUNT
    sample_count = int(sample_stops[-1])
    # The encoded runs end where `is_painted` changes, and at each multiple of the maximum length.
    change_stops = sample_stops[np.diff(is_painted, append=~is_painted[-1])]
    stops = np.union1d(change_stops, np.arange(MAX_RUN_LENGTH, sample_count, MAX_RUN_LENGTH))
    lengths = np.diff(stops, prepend=0)
    samples = is_painted[sample_stops.searchsorted(stops)] * 255
    fields = [
        _convert_to_bits([sample_count], 32),
        _convert_to_bits([SAMPLE_BITS - 1], 5),
        _convert_to_bits([LENGTH_BITS - 1] * 4, 4),
        _convert_to_bits((1 << (RUN_BITS - 1)) | ((lengths - 1) << SAMPLE_BITS) | samples, RUN_BITS),
    ]
    return np.packbits(np.concatenate(fields)).tolist()


def _convert_to_bits(values: np.ndarray | list[int], bit_count: int) -> np.ndarray:
    """Return the low `bit_count` bits of each of `values`, the most significant first, as one array."""
    bits = np.unpackbits(np.array(values, ">u4").view(np.uint8))
    return bits.reshape(-1, 32)[:, -bit_count:].ravel()
