"""The CRF's gradient with respect to the features of its Gaussians, and through those to the guide and σ."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from crispseg.kernels.crf.mean_field import pad_matrices
from crispseg.kernels.lattice.interface import build_topology
from crispseg.kernels.lattice.linear import apply_filter, combine_moments, compute_moments, make_moment_basis
from crispseg.kernels.lattice.terms import Term
from crispseg.kernels.runtime.dispatch import get_accumulator_dtype
from crispseg.kernels.runtime.memory import allocate_tensor

# Each Q costs 2·(d + 1) filter passes, but Q changes slowly, so this many consecutive iterations share their mean Q.
# The gradient then has a cosine of about 0.99 with the one from every Q.
ITERATIONS_PER_GROUP = 5


class IterationGroup(NamedTuple):
    """The input and the output gradient of the filters, over consecutive iterations. Both are (N, row_width)."""

    mean_q: Tensor
    gradient_sum: Tensor


class GroupRecorder:
    """Collects the `IterationGroup`s during a backward pass. A repeated pass replaces what an earlier one recorded."""

    def __init__(self, history: Tensor) -> None:
        """`history` is (iterations, N, row_width), each iteration's Q."""
        self._history = history
        self._dtype = get_accumulator_dtype(history.dtype)
        self._running_sums: dict[int, Tensor] = {}  # by each group's first iteration

    def record(self, running_sum: Tensor, iteration: int) -> None:
        """Take the sum (N, row_width) of the gradients of z after `iteration` and after all later ones."""
        if iteration % ITERATIONS_PER_GROUP == 0:
            self._running_sums[iteration] = running_sum.to(self._dtype, copy=True)

    def scale_images(self, factors: Tensor) -> None:
        """Multiply each image's recorded gradients by its element of `factors` (B, 1)."""
        for running_sum in self._running_sums.values():
            running_sum.view(len(factors), -1).mul_(factors)

    def get_groups(self) -> list[IterationGroup]:
        """Return the groups of a finished pass."""
        groups = []
        for start, running_sum in self._running_sums.items():
            stop = start + ITERATIONS_PER_GROUP
            gradient_sum = running_sum - self._running_sums[stop] if stop in self._running_sums else running_sum
            groups.append(IterationGroup(self._history[start:stop].mean(0, dtype=self._dtype), gradient_sum))
        return groups


def _make_features(term: Term, first_feature: int, like: Tensor) -> Tensor:
    """Return (B, N, d - `first_feature`) in the dtype of `like`, for a `term` whose images have one shape and σ."""
    shape = term.shapes[0]
    batch_size = len(term.shapes)
    features = like.new_empty((term.dimension_count - first_feature, batch_size, *shape))
    for index, plane in enumerate(features, first_feature):
        if index < term.axis_count:
            coordinates = torch.arange(shape[-1 - index], device=like.device)
            plane.copy_(coordinates.view(-1, *[1] * index))
        else:
            assert term.channels is not None
            plane.copy_(term.channels[:, index - term.axis_count].view_as(plane))
        plane /= term.sigmas[0][index]
    return features.flatten(2).permute(1, 2, 0)


def _compute_term_gradients(
    term: Term, groups: Sequence[IterationGroup], matrix: Tensor | None, first_feature: int
) -> tuple[Tensor, Tensor]:
    """Backpropagate to the features of one `term`, from `first_feature` on.

    Args:
        term: A Gaussian whose images all have the same shape, σ and weight.
        groups: From a `GroupRecorder`.
        matrix: (row_width, row_width), the term's label matrix, or None for the identity.
        first_feature: 0 for all features, or `term.axis_count` for the channels alone.

    Returns:
        The gradient (C, N) of the term's channels, and the float64 gradient of those features' σ.
    """
    like = groups[0].mean_q
    unnormalized_term = replace(term, weights=[1.0] * len(term.shapes), normalization="none")
    topology = build_topology([unnormalized_term], like.device, like.dtype)
    basis = make_moment_basis(_make_features(term, first_feature, like))

    # The term is n^-b K n^-a, where n = K·1 is the density, which is 0 only at a point with a non-finite feature.
    density_moments = apply_filter(topology, basis.T, like.dtype, transposed=False).T
    inverse_density = density_moments[0].reciprocal().nan_to_num_(posinf=0)
    input_power, output_power = (power / 2 for power in term.normalization_powers)
    input_factors = inverse_density.pow(input_power)[:, None]
    output_factors = term.weights[0] * inverse_density.pow(output_power)[:, None]

    # A coordinate's moments matter only through their sum weighted by that coordinate, which is the same under K and
    # under Kᵀ. So they are computed once and doubled.
    first_channel_row = 1 + term.axis_count - first_feature
    channel_basis = torch.cat([basis[:1], basis[first_channel_row:]])
    moments = torch.zeros_like(basis)
    density_gradient = torch.zeros_like(inverse_density)
    left, right = allocate_tensor((2, *like.shape), like.dtype, like.device)
    for mean_q, gradient_sum in groups:
        torch.mul(mean_q, input_factors, out=right)
        message_gradient = gradient_sum if matrix is None else torch.mm(gradient_sum, matrix, out=left)
        torch.mul(message_gradient, output_factors, out=left)
        output_moments = compute_moments(topology, basis, left, right, transposed=False)
        input_moments = compute_moments(topology, channel_basis, right, left, transposed=True)
        moments += output_moments
        moments += torch.cat([input_moments[:1], output_moments[1:first_channel_row], input_moments[1:]])
        density_gradient -= inverse_density * (output_power * output_moments[0] + input_power * input_moments[0])

    # The density is one more filtered column, with left = `density_gradient` and right = 1.
    moments.addcmul_(density_moments, density_gradient)
    moments += apply_filter(topology, (basis * density_gradient).T, like.dtype, transposed=True).T

    sigmas = like.new_tensor(term.sigmas[0][first_feature:])
    value_gradient = combine_moments(moments, basis).div_(sigmas[:, None])
    sigma_gradient = -(value_gradient * basis[1:]).sum(1, dtype=torch.float64)
    return value_gradient[first_channel_row - 1 :], sigma_gradient


def compute_kernel_gradients(
    terms: Sequence[Term], groups: Sequence[IterationGroup], matrices: Tensor | None, needs_sigma_gradient: bool
) -> tuple[Tensor, Tensor]:
    """Backpropagate to the guide, and optionally to every σ.

    Args:
        terms: The spatial and the bilateral term, whose images all have the same shape, σ and weight.
        groups: From a `GroupRecorder`.
        matrices: (2, L, L), the terms' label matrices, or None for the identity.
        needs_sigma_gradient: Whether to compute the gradient of σ.

    Returns:
        The gradient (C, N) of the guide, and the float64 one of `CrfParams.get_sigma_tensor`, empty if not needed.
    """
    spatial, bilateral = terms
    like = groups[0].mean_q
    spatial_matrix = bilateral_matrix = None
    if matrices is not None:
        spatial_matrix, bilateral_matrix = pad_matrices(matrices, like.shape[1], like.dtype)
    if not needs_sigma_gradient:
        channel_gradient, _ = _compute_term_gradients(bilateral, groups, bilateral_matrix, bilateral.axis_count)
        return channel_gradient, like.new_empty(0, dtype=torch.float64)
    _, spatial_sigma_gradient = _compute_term_gradients(spatial, groups, spatial_matrix, 0)
    channel_gradient, bilateral_sigma_gradient = _compute_term_gradients(bilateral, groups, bilateral_matrix, 0)
    return channel_gradient, torch.cat([spatial_sigma_gradient, bilateral_sigma_gradient])
