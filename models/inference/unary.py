"""The unary stage's result, and its computation from a prediction. `executor.py` computes it with a network."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import max_pool2d

from crispseg.kernels.downsample import downsample_forward
from crispseg.kernels.scores import get_padded_label_count, pack
from crispseg.models.inference.geometry import GridMapping, Grids, map_image_to_prediction_scores
from crispseg.models.inference.jobs import RefineJob, Size

MIN_PROBABILITY = 1e-6
# A logit is clamped to this distance below its pixel's largest.
MAX_LOGIT_GAP = 1e4
# A mask is divided into this many square cells along its long side.
CELLS_PER_SIDE = 16


class Unary(NamedTuple):
    """One job's scores before the CRF."""

    scores: Tensor  # (h, w, padded label count), at any resolution
    image_to_scores: GridMapping


def get_prediction_scores_size(job: RefineJob, grids: Grids) -> Size:
    """Return the size of the job's unary: that of its prediction, reduced to the CRF's grid where it is larger."""
    height, width = job.prediction.values.shape[-2:]
    return min(height, grids.crf_size[0]), min(width, grids.crf_size[1])


def compute_prediction_unary(job: RefineJob, values: Tensor, grids: Grids, dtype: torch.dtype) -> Unary:
    """Return the unary of the job's prediction in `dtype`, given the prediction's `values` on the device."""
    prediction = job.prediction
    scores_size = get_prediction_scores_size(job, grids)
    if prediction.kind == "mask":
        labels = subsample_mask(values.int(), scores_size)
        scores = _convert_mask_to_scores(labels, prediction.label_count, job.mask_confidence, dtype)
    else:
        logits = convert_to_logits(values, prediction.kind == "probabilities")
        if logits.shape[1:] != scores_size:
            logits = downsample_forward(logits, *scores_size)
        scores = pack(logits[None], dtype).view(*scores_size, -1)
    prediction_size = values.shape[-2], values.shape[-1]
    return Unary(scores, map_image_to_prediction_scores(grids.image_size, prediction_size, scores_size))


def compute_logit(probability: float) -> float:
    """Return the log-odds of `probability`."""
    return math.log(probability / (1 - probability))


def convert_to_logits(values: Tensor, are_probabilities: bool) -> Tensor:
    """Return finite float32 logits (label count, h, w), whose maximum at each pixel is 0."""
    logits = values.float()
    is_binary = len(logits) == 1
    if are_probabilities:
        logits = logits.logit(MIN_PROBABILITY) if is_binary else logits.clamp(min=MIN_PROBABILITY).log_()
    logits = logits.nan_to_num()
    if is_binary:
        logits = torch.cat([torch.zeros_like(logits), logits])
    return logits.sub_(logits.amax(0)).clamp_(min=-MAX_LOGIT_GAP)


def subsample_mask(labels: Tensor, size: Size) -> Tensor:
    """Return `labels` (h, w) reduced to at most `size` by nearest-neighbor sampling, with corners aligned."""
    for axis, length in enumerate(size):
        if length < labels.shape[axis]:
            nearest_indices = torch.linspace(0, labels.shape[axis] - 1, length, device=labels.device).round().int()
            labels = labels.index_select(axis, nearest_indices)
    return labels


def _convert_mask_to_scores(labels: Tensor, label_count: int, confidence: float, dtype: torch.dtype) -> Tensor:
    """Return scores (h, w, padded label count) for a mask (h, w) in which `label_count` marks unknown pixels.

    A pixel's own label scores logit(`confidence`). A label that occurs in its cell or an adjacent cell scores 0.
    Any other label scores -log(`label_count` - 1), so that together they weigh at most as much as one nearby label.

    Dividing 1 - `confidence` evenly among all labels would make a mask with many labels too certain to change. Scoring
    every other label 0 would make the softmax too flat for the CRF's messages to have an effect.
    """
    height, width = labels.shape
    device = labels.device
    cell_count = CELLS_PER_SIDE**2
    cell_side = math.ceil(max(height, width) / CELLS_PER_SIDE)
    cell_rows = torch.arange(height, device=device, dtype=torch.int32) // cell_side
    cell_columns = torch.arange(width, device=device, dtype=torch.int32) // cell_side
    cells = cell_rows[:, None] * CELLS_PER_SIDE + cell_columns

    is_present = torch.zeros((label_count + 1) * cell_count, device=device)
    is_present.index_fill_(0, (labels * cell_count + cells).flatten().long(), 1)
    is_present = is_present.view(-1, CELLS_PER_SIDE, CELLS_PER_SIDE)[:label_count]
    is_nearby = max_pool2d(is_present, kernel_size=3, stride=1, padding=1).flatten(1).T

    # One row for each cell, and a last, uniform row for unknown pixels.
    cell_scores = torch.zeros(cell_count + 1, get_padded_label_count(label_count), device=device, dtype=dtype)
    cell_scores[:-1, :label_count] = (is_nearby - 1) * math.log(max(label_count - 1, 1))
    cell_scores[:, label_count:] = -math.inf

    is_unknown = labels == label_count
    scores = cell_scores.index_select(0, cells.masked_fill_(is_unknown, cell_count).flatten())
    own_scores = (~is_unknown).to(dtype) * compute_logit(confidence)
    own_columns = labels.clamp(max=label_count - 1).view(-1, 1).long()
    return scores.scatter_(1, own_columns, own_scores.view(-1, 1)).view(height, width, -1)
