"""The permutohedral lattice: a Gaussian filter whose time is linear in the number of points.

See Adams, Baek and Davis, "Fast High-Dimensional Filtering Using the Permutohedral Lattice" (2010), and
docs/lattice.md for how it is implemented here.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from crispseg.kernels.lattice.interface import LatticeTopology, build_topology
from crispseg.kernels.lattice.linear import apply_filter, combine_moments, compute_moments, make_moment_basis, pad_rows
from crispseg.kernels.lattice.terms import Term
from crispseg.kernels.runtime.dispatch import get_accumulator_dtype
from crispseg.kernels.runtime.operators import register_operator
from crispseg.kernels.runtime.validation import PIXEL_DTYPES, check_same_device, check_tensor

MAX_DIMENSIONS = 32

# A PyTorch operator takes only tensors and numbers, so each `Lattice` caches its topology here, keyed by its private
# copy of the features.
_topology_cache = WeakTensorKeyDictionary()


class Lattice:
    """An unnormalized Gaussian filter on N points: out_i ≈ c·Σ_j exp(-|f_i - f_j|²/2)·v_j.

    A point with a NaN or infinite feature contributes nothing, and its output is zero.

    Args:
        features: (N, d), already divided by σ, with d from 1 to 32; or (B, N, d) for B independent sets of points.

    Raises:
        TypeError: `features` is not a uint8 or floating-point tensor.
        ValueError: `features` has the wrong shape, or a finite value of magnitude above 2^18.
    """

    def __init__(self, features: Tensor) -> None:
        check_tensor("features", features)
        if features.ndim not in (2, 3) or not 1 <= features.shape[-1] <= MAX_DIMENSIONS:
            raise ValueError(
                f"features must be (N, d) or (B, N, d) with d from 1 to {MAX_DIMENSIONS}, not {tuple(features.shape)}"
            )
        self._features = features.to(get_accumulator_dtype(features.dtype), copy=True)
        if not torch.compiler.is_compiling() and features.numel():
            _topology_cache[self._features] = _build_from_features(self._features, self._features.dtype)

    def filter(self, values: Tensor) -> Tensor:
        """Filter `values`, and propagate gradients to them and to the features.

        Args:
            values: (N, C) or (B, N, C), on the device of the features.

        Returns:
            A tensor with the shape and dtype of `values`, or float32 for uint8.

        Raises:
            TypeError: `values` is not a uint8 or floating-point tensor.
            ValueError: `values` has the wrong shape or device.
        """
        check_tensor("values", values, PIXEL_DTYPES)
        check_same_device(features=self._features, values=values)
        if values.shape[:-1] != self._features.shape[:-1]:
            expected_shape = "(N, C)" if self._features.ndim == 2 else "(B, N, C)"
            feature_shape = tuple(self._features.shape)
            raise ValueError(
                f"values must be {expected_shape} for features of {feature_shape}, not {tuple(values.shape)}"
            )
        if not values.is_floating_point():
            values = values.float()
        return lattice_filter(self._features, values, False)


def _build_from_features(features: Tensor, dtype: torch.dtype) -> LatticeTopology:
    point_count, dimension_count = features.shape[-2:]
    set_count = features.shape[:-2].numel()
    term = Term(
        shapes=[(point_count,)] * set_count,
        axis_count=0,
        channels=features.detach().flatten(0, -2),  # an alias: a reference to `features` would keep its cache entry
        sigmas=[[1.0] * dimension_count] * set_count,
        weights=[1.0] * set_count,
    )
    return build_topology([term], features.device, dtype)


def _get_topology(features: Tensor, values: Tensor) -> tuple[LatticeTopology, torch.dtype]:
    """Return the lattice of `features`, from the cache if possible, and the dtype in which it filters `values`."""
    dtype = get_accumulator_dtype(torch.promote_types(features.dtype, values.dtype))
    topology = _topology_cache.get(features) if dtype == features.dtype else None
    return topology or _build_from_features(features, dtype), dtype


def _fake_lattice_filter(features: Tensor, values: Tensor, transposed: bool) -> Tensor:
    return values.new_empty(values.shape)


@register_operator("lattice_filter", _fake_lattice_filter, torch.Tag.cudagraph_unsafe)
def lattice_filter(features: Tensor, values: Tensor, transposed: bool) -> Tensor:
    """Apply the filter for `features` (..., N, d), or its transpose, to `values` (..., N, C). Return (..., N, C)."""
    output = values.new_empty(values.shape)
    if values.numel():
        topology, dtype = _get_topology(features, values)
        output.flatten(0, -2).copy_(apply_filter(topology, values.flatten(0, -2), dtype, transposed))
    return output


def _fake_lattice_feature_gradient(features: Tensor, left: Tensor, right: Tensor) -> Tensor:
    return features.new_empty(features.shape)


@register_operator("lattice_feature_gradient", _fake_lattice_feature_gradient, torch.Tag.cudagraph_unsafe)
def lattice_feature_gradient(features: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """Return the gradient of Σ `left`·(K `right`), both (..., N, C), with respect to `features` (..., N, d)."""
    gradient = features.new_zeros(features.shape)
    if left.numel():
        topology, dtype = _get_topology(features, left)
        basis = make_moment_basis(features.to(dtype).reshape(-1, *features.shape[-2:]))
        left_rows = pad_rows(left.flatten(0, -2), dtype)
        right_rows = pad_rows(right.flatten(0, -2), dtype)
        moments = compute_moments(topology, basis, left_rows, right_rows, transposed=False)
        moments += compute_moments(topology, basis, right_rows, left_rows, transposed=True)
        gradient.flatten(0, -2).copy_(combine_moments(moments, basis).T)
    return gradient


def _setup_context(ctx: Any, inputs: tuple[Tensor, Tensor, bool], output: Tensor) -> None:
    features, values, transposed = inputs
    ctx.transposed = transposed
    ctx.save_for_backward(features, values if features.requires_grad else None)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
    features, values = ctx.saved_tensors
    feature_gradient = value_gradient = None
    if ctx.needs_input_grad[0]:
        left, right = (values, gradient) if ctx.transposed else (gradient, values)
        feature_gradient = lattice_feature_gradient(features, left, right)
    if ctx.needs_input_grad[1]:
        value_gradient = lattice_filter(features, gradient, not ctx.transposed)
    return feature_gradient, value_gradient, None


def _reject_second_derivative(ctx: Any, gradient: Tensor) -> None:
    raise RuntimeError("the gradient of a Lattice's features has no second derivative")


torch.library.register_autograd(lattice_filter, _backward, setup_context=_setup_context)
torch.library.register_autograd(lattice_feature_gradient, _reject_second_derivative)
