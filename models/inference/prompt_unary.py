"""The unary of a job whose guide is "features": the prompt network's output for the job's prediction."""

import math

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, interpolate, max_pool2d

from crispseg.kernels.scores import AxisMapping, pack, resample
from crispseg.models.inference.geometry import Grids, map_image_to_prediction_scores
from crispseg.models.inference.jobs import RefineJob, Size
from crispseg.models.inference.preprocess import resize_image
from crispseg.models.inference.prompt_executor import PromptExecutor
from crispseg.models.inference.unary import (
    Unary,
    compute_logit,
    convert_to_logits,
    get_prediction_scores_size,
    subsample_mask,
)
from crispseg.models.prompting.network import get_prompt_size

# No label scores lower, so that interpolation puts an edge between two cells where their probabilities cross.
MIN_LOG_PROBABILITY = -8.0
# A cell's given label gains this factor times the logit of `mask_confidence` above that of the neutral confidence. The
# default confidence is slightly higher than neutral, which protects correct masks.
NEUTRAL_CONFIDENCE = 0.84
CONFIDENCE_GAIN = 2
# The network has changed a cell if it moves more than this share of its probability to other labels.
MAX_UNCHANGED_SHARE = 0.55


def compute_prompt_unary(
    executor: PromptExecutor, job: RefineJob, image: Tensor, values: Tensor, grids: Grids, dtype: torch.dtype
) -> Unary:
    """Return the job's unary in `dtype`, given its `image` and its prediction's `values` on the device."""
    input_shape = executor.network.get_input_shape(job.size)
    prompt_size = get_prompt_size(input_shape)
    network_input = resize_image(image, input_shape)
    if job.prediction.kind != "mask":
        logits = convert_to_logits(values, job.prediction.kind == "probabilities")
        scores = _refine_logits(executor, network_input, logits, prompt_size)
        return _make_unary(scores, grids, dtype)

    prompt = _convert_mask_to_prompt(values, job.prediction.label_count, prompt_size)
    scores = executor.compute_log_probabilities(network_input, prompt).clamp_(min=MIN_LOG_PROBABILITY)
    scores.add_(
        prompt, alpha=CONFIDENCE_GAIN * (compute_logit(job.mask_confidence) - compute_logit(NEUTRAL_CONFIDENCE))
    )
    unary = _make_unary(scores, grids, dtype)
    if job.is_scribbles or math.prod(get_prediction_scores_size(job, grids)) <= math.prod(prompt_size):
        return unary
    changes = (prompt - scores.softmax(1)).clamp_(min=0).sum(1, keepdim=True)
    is_unchanged = max_pool2d(changes, kernel_size=3, stride=1, padding=1) <= MAX_UNCHANGED_SHARE
    return _restore_mask_detail(unary, is_unchanged, job, values, grids)


def _make_unary(scores: Tensor, grids: Grids, dtype: torch.dtype) -> Unary:
    size = scores.shape[2], scores.shape[3]
    return Unary(pack(scores, dtype).view(*size, -1), map_image_to_prediction_scores(grids.image_size, size, size))


def _convert_mask_to_prompt(labels: Tensor, label_count: int, size: Size) -> Tensor:
    """Return each label's share of the known pixels in each cell, as (1, `label_count`, *`size`), from 2×2 samples."""
    samples = interpolate(labels[None, None].float(), (2 * size[0], 2 * size[1]), mode="nearest-exact")
    label_values = torch.arange(label_count, device=labels.device, dtype=torch.float32).view(-1, 1, 1)
    shares = avg_pool2d((samples == label_values).float(), 2)
    return shares.div_(shares.sum(1, keepdim=True).clamp_(min=0.25))


def _refine_logits(executor: PromptExecutor, network_input: Tensor, logits: Tensor, size: Size) -> Tensor:
    """Return scores (1, L, *`size`) for `logits` (L, h, w). Only the labels that win somewhere reach the network."""
    logits = interpolate(logits[None], size, mode="bilinear")
    is_winner = torch.zeros(logits.shape[1], dtype=torch.bool, device=logits.device)
    is_winner.index_fill_(0, logits.max(1).indices.flatten(), True)
    winners = is_winner.nonzero()[:, 0]  # waits for the device, but the decoder's time is proportional to its labels
    winner_scores = executor.compute_log_probabilities(network_input, logits[:, winners].softmax(1))
    scores = torch.full_like(logits, 2 * MIN_LOG_PROBABILITY)
    return scores.index_copy_(1, winners, winner_scores.clamp_(min=MIN_LOG_PROBABILITY))


def _restore_mask_detail(unary: Unary, is_unchanged: Tensor, job: RefineJob, values: Tensor, grids: Grids) -> Unary:
    """Return `unary` at the mask's resolution, with each pixel's own label first wherever `is_unchanged` (1, 1, h, w).

    This keeps the exact edges and the thin lines that the network's cells are too large to hold.
    """
    size = get_prediction_scores_size(job, grids)
    label_count = job.prediction.label_count
    scores = unary.scores.new_empty(*size, unary.scores.shape[2])
    y, x = map(AxisMapping.align_centers, size, unary.scores.shape[:2])
    resample(unary.scores, y, x, scores)
    labels = subsample_mask(values.int(), size)[..., None]
    is_kept = interpolate(is_unchanged.byte(), size, mode="nearest-exact").view_as(labels) & (labels < label_count)
    own_scores = torch.where(is_kept.bool(), compute_logit(job.mask_confidence), -math.inf).to(scores.dtype)
    scores.scatter_reduce_(2, labels.clamp(max=label_count - 1).long(), own_scores, "amax")
    mask_size = values.shape[0], values.shape[1]
    return Unary(scores, map_image_to_prediction_scores(grids.image_size, mask_size, size))
