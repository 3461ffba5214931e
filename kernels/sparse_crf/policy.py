"""The thresholds of the approximation. `benchmarks/approximation.py` measures the error that they cause.

A pixel's *margin* is the gap between its two best scores. Mean field can close a gap of at most the CRF's *strength*,
which is the sum of its weights in the Potts model. So a pixel with at least that margin is *settled*, and keeps its
label.
"""

from typing import NamedTuple

import torch
from torch import Tensor

# A label is pruned if it trails the best one everywhere by this fraction of the strength. It could win only with the
# support of pixels that prefer it, and there are none.
PRUNED_GAP_FRACTION = 0.4
# A pruned label must also trail by this much after mean field, so that it doesn't affect the confidence.
MIN_FINAL_GAP = 7.5
# The distance between the samples of unsettled pixels, in multiples of the smallest σ_xy.
SAMPLE_SPACING_SIGMAS = 0.55
# Samples of settled pixels are this many times as far apart.
SETTLED_SPACING_FACTOR = 2.4
# An image is sampled more densely if its short side would have fewer samples of settled pixels than this.
MIN_SAMPLES_PER_SIDE = 8
# A pixel that differs from both sides by this multiple of σ_color is in a thin structure, and is always a sample.
THIN_CONTRAST_SIGMAS = 2.0
# A sample's probability is splatted again only once it has changed by this much.
MIN_PROBABILITY_CHANGE = 0.02
# The limits of the GPU's kernels. A sample holds its pixel's index and its spacing in 32 bits.
MAX_PIXEL_COUNT = 2**24
MAX_SPACING = 127
MAX_ROW_WIDTH = 1024


class Thresholds(NamedTuple):
    """The gaps between scores that decide what takes part in mean field."""

    settled_margin: float
    pruned_gap: float


def get_thresholds(strength: float) -> Thresholds:
    """Return the thresholds of a CRF whose messages change the gap between two labels by at most `strength`."""
    return Thresholds(strength, max(PRUNED_GAP_FRACTION * strength, MIN_FINAL_GAP - strength))


def compute_strength(matrices: Tensor) -> float:
    """Return the strength of a CRF with the label compatibility `matrices` (term count, L, L)."""
    return float((matrices.amax((1, 2)).clamp(min=0) - matrices.amin((1, 2)).clamp(max=0)).sum())


def can_prune_labels(matrices: Tensor) -> bool:
    """Return whether a label that no pixel prefers can't win under the label compatibility `matrices`.

    It can if a label's pixels support another label by the pruned gap more than their own, as with a negative weight.
    """
    excess_support = (matrices.amax(1) - matrices.diagonal(dim1=1, dim2=2)).amax(1).sum()
    return float(excess_support) < get_thresholds(compute_strength(matrices)).pruned_gap


def get_sample_spacings(size: tuple[int, int], sigma_xy: float) -> tuple[int, int]:
    """Return the distances, in pixels, between the samples of unsettled and of settled pixels.

    Args:
        size: The height and width of the CRF's grid.
        sigma_xy: The smallest σ_xy of its Gaussians.
    """
    max_spacing = min(max(1, min(size) // MIN_SAMPLES_PER_SIDE), MAX_SPACING)
    spacing = SAMPLE_SPACING_SIGMAS * sigma_xy
    settled_spacing = min(max(1, round(SETTLED_SPACING_FACTOR * spacing)), max_spacing)
    return min(max(1, round(spacing)), settled_spacing), settled_spacing


def select_labels(scores: Tensor, pruned_gap: float) -> Tensor:
    """Return the sorted labels that are within `pruned_gap` of the best somewhere in `scores` (..., L)."""
    rows = scores.flatten(0, -2)
    is_selected = (rows - rows.amax(1, keepdim=True)).nan_to_num_(-torch.inf).amax(0) > -pruned_gap
    is_selected[0] |= ~is_selected.any()  # scores that are all NaN get label 0
    return is_selected.nonzero()[:, 0]
