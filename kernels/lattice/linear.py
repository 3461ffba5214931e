"""The linear filter of a one-term lattice, and its gradient with respect to the features.

For the Gaussian k_ij = exp(-|f_i - f_j|²/2), ∂k_ij/∂f_i = k_ij·(f_j - f_i). The gradient is therefore more filtering:
of the values, and of the values times each feature. Differentiating the barycentric weights instead would be cheaper,
but that gradient is constant within a simplex, and its cosine with the Gaussian's is only about 0.7.
"""

import torch
from torch import Tensor

from crispseg.kernels.lattice.interface import LatticeFilter, LatticeTopology
from crispseg.kernels.runtime.memory import allocate_tensor
from crispseg.kernels.scores import get_padded_label_count


def pad_rows(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a copy of `values` (N, C) in `dtype`, with zero columns up to a row width that filters accept."""
    rows = allocate_tensor((len(values), get_padded_label_count(values.shape[1])), dtype, values.device).zero_()
    rows[:, : values.shape[1]] = values
    return rows


def _filter_rows(linear_filter: LatticeFilter, rows: Tensor, out: Tensor) -> None:
    linear_filter.splat(rows)
    linear_filter.blur()
    linear_filter.slice(None, out)


def apply_filter(topology: LatticeTopology, values: Tensor, dtype: torch.dtype, transposed: bool) -> Tensor:
    """Return K·`values`, or Kᵀ·`values` if `transposed`, as (N, C) in `dtype`. The result may be strided."""
    rows = pad_rows(values, dtype)
    _filter_rows(topology.create_filter(rows.shape[1], dtype, transposed), rows, rows)
    return rows[:, : values.shape[1]]


def make_moment_basis(features: Tensor) -> Tensor:
    """Return (1 + d, B·N) for `features` (B, N, d): a row of ones, then a row for each feature.

    The gradient is a difference of moments, so each set's features are centered to keep it precise.
    """
    batch_size, point_count, dimension_count = features.shape
    basis = features.new_ones((1 + dimension_count, batch_size, point_count))
    centered = basis[1:].copy_(features.permute(2, 0, 1)).nan_to_num_(0, 0, 0)
    centered -= centered.mean(2, keepdim=True)
    return basis.flatten(1)


def compute_moments(topology: LatticeTopology, basis: Tensor, left: Tensor, right: Tensor, transposed: bool) -> Tensor:
    """Return (M, N), whose element (m, i) is Σ_j K_ij·basis_mj·(left_i · right_j), with Kᵀ if `transposed`.

    Args:
        topology: The lattice of K.
        basis: (M, N), whose first row is all ones.
        left: (N, row_width), contiguous.
        right: (N, row_width), contiguous.
        transposed: Whether to use the transpose of K.
    """
    linear_filter = topology.create_filter(right.shape[1], right.dtype, transposed)
    rows = allocate_tensor(tuple(right.shape), right.dtype, right.device)
    ones = rows.new_ones(rows.shape[1])
    moments = torch.empty_like(basis)
    for index, moment in enumerate(moments):
        _filter_rows(linear_filter, torch.mul(right, basis[index, :, None], out=rows) if index else right, rows)
        torch.mv(rows.mul_(left), ones, out=moment)  # faster than a sum over so short an axis
    return moments


def combine_moments(moments: Tensor, basis: Tensor) -> Tensor:
    """Return the gradient (d, N) of Σ_ij K_ij·(left_i · right_j) with respect to the features in `basis`.

    Args:
        moments: (1 + d, N): `compute_moments` of (left, right), plus the transposed one of (right, left).
        basis: (1 + d, N), from `make_moment_basis`.
    """
    return torch.addcmul(moments[1:], basis[1:], moments[:1], value=-1)
