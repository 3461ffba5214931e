"""Mean field on (B, L, *S) tensors, as PyTorch operators with gradients."""

import math
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from crispseg.kernels.crf.kernel_gradient import GroupRecorder, compute_kernel_gradients
from crispseg.kernels.crf.mean_field import (
    get_storage_dtype,
    pad_matrices,
    run_mean_field,
    run_mean_field_backward,
)
from crispseg.kernels.crf.params import make_crf_terms, read_sigma_tensor
from crispseg.kernels.lattice.interface import LatticeTopology, build_topology
from crispseg.kernels.lattice.terms import Term
from crispseg.kernels.runtime.dispatch import get_accumulator_dtype, uses_triton
from crispseg.kernels.runtime.launch_plan import run_with_launch_plan
from crispseg.kernels.runtime.memory import advise_huge_pages
from crispseg.kernels.runtime.operators import get_version_counter, register_operator
from crispseg.kernels.scores import get_padded_label_count, pack, unpack

# In a CUDA graph, the lattice's buffers are sized for the noisiest guide and a range error can't be raised. So
# `torch.compile` keeps the operators out of its own graphs, and only a caller's explicit capture includes them.
OPERATOR_TAGS = (torch.Tag.cudagraph_unsafe,)

# With more scores, the GPU's work hides the host's, and a launch plan would only round up the memory.
MAX_PLANNED_SCORE_COUNT = 2**24
# A plan has a few graph nodes for each image and each iteration.
MAX_PLANNED_STEP_COUNT = 64

Fingerprint = tuple[int, int]

# Passes a lattice from the forward to the backward pass, keyed by the history's storage. As an operator's output, it
# would give a compiled graph data-dependent shapes.
_topology_cache: WeakKeyDictionary[torch.UntypedStorage, dict[Fingerprint, LatticeTopology]] = WeakKeyDictionary()


def _get_fingerprint(history: Tensor, guide: Tensor) -> Fingerprint:
    """Return a value that changes if a saved-tensor hook refills `history` with that of another call."""
    return get_version_counter(history), guide.data_ptr()


def _make_terms(
    guide: Tensor, sigma_tensor: Tensor | None, sigmas: list[float], weights: list[float], normalization: str
) -> list[Term]:
    batch_size = len(guide)
    axis_count = guide.ndim - 2
    if sigma_tensor is not None:
        sigmas = read_sigma_tensor(sigma_tensor, axis_count)
    return make_crf_terms(
        shapes=[tuple(guide.shape[2:])] * batch_size,
        guide=guide.movedim(1, -1).reshape(-1, guide.shape[1]),
        sigmas=[(sigmas[:axis_count], sigmas[axis_count:])] * batch_size,
        weights=[weights] * batch_size,
        normalization=normalization,
    )


def _allocate_history(
    logits: Tensor, matrices: Tensor | None, normalization: str, iterations: int, keep_history: bool
) -> Tensor:
    """Return an empty (iterations or 0, point_count, row_width) tensor. All rows of the call use its dtype."""
    dtype = get_storage_dtype(logits.dtype, logits.device, normalization)
    if keep_history and matrices is not None:
        # The matrices' gradient overflows float16, and reads the values before the blur, which float16 doesn't store.
        dtype = get_accumulator_dtype(dtype)
    point_count = logits.numel() // logits.shape[1]
    row_width = get_padded_label_count(logits.shape[1])
    return logits.new_empty((iterations if keep_history else 0, point_count, row_width), dtype=dtype)


def _fake_mean_field(
    logits: Tensor,
    guide: Tensor,
    matrices: Tensor | None,
    sigma_tensor: Tensor | None,
    sigmas: list[float],
    weights: list[float],
    normalization: str,
    iterations: int,
    keep_history: bool,
) -> tuple[Tensor, Tensor]:
    history = _allocate_history(logits, matrices, normalization, iterations, keep_history)
    return logits.new_empty(logits.shape), history


@register_operator("mean_field", _fake_mean_field, *OPERATOR_TAGS)
def mean_field(
    logits: Tensor,
    guide: Tensor,
    matrices: Tensor | None,
    sigma_tensor: Tensor | None,
    sigmas: list[float],
    weights: list[float],
    normalization: str,
    iterations: int,
    keep_history: bool,
) -> tuple[Tensor, Tensor]:
    """Build the lattice and run mean field. `run_crf` validates the arguments.

    Args:
        logits: (B, L, *S).
        guide: (B, C, *S).
        matrices: (2, L, L), the spatial and the bilateral term's, or None for the identity.
        sigma_tensor: The result of `CrfParams.get_sigma_tensor`, or None to use `sigmas`.
        sigmas: The two results of `CrfParams.get_sigmas`, concatenated.
        weights: The spatial and the bilateral weight.
        normalization: As in `CrfParams`.
        iterations: The number of updates.
        keep_history: Whether a backward pass may follow.

    Returns:
        The refined logits (B, L, *S), and the history: each iteration's softmax if `keep_history`, or else empty.
    """
    history = advise_huge_pages(_allocate_history(logits, matrices, normalization, iterations, keep_history))
    dtype = history.dtype
    row_width = history.shape[2]
    padded_matrices = None if matrices is None else pad_matrices(matrices, row_width, dtype)

    def refine(logits: Tensor, guide: Tensor) -> Tensor:
        scores = pack(logits, dtype)
        terms = _make_terms(guide, sigma_tensor, sigmas, weights, normalization)
        topology = build_topology(terms, guide.device, dtype, row_width)
        if keep_history:
            _topology_cache[history.untyped_storage()] = {_get_fingerprint(history, guide): topology}
        mean_field_filter = topology.create_filter(row_width, dtype)
        del terms, topology  # each `del` lowers the peak memory
        run_mean_field(mean_field_filter, scores, iterations, padded_matrices, history if keep_history else None)
        del mean_field_filter
        return unpack(scores, logits.shape, logits.dtype)

    is_small = history.shape[1] * row_width <= MAX_PLANNED_SCORE_COUNT
    is_short = len(logits) + iterations <= MAX_PLANNED_STEP_COUNT
    if keep_history or sigma_tensor is not None or not (is_small and is_short and uses_triton(logits.device)):
        return refine(logits, guide), history
    # A plan would omit PyTorch's copies, so choose layouts for which `pack` and `_make_terms` need none.
    if len(guide) > 1 or not guide.is_contiguous():
        guide = guide.movedim(1, -1).contiguous().movedim(-1, 1)
    logits = logits.contiguous()
    inputs = [logits, guide] if padded_matrices is None else [logits, guide, padded_matrices]
    key = *sigmas, *weights, normalization, iterations
    return run_with_launch_plan(partial(refine, logits, guide), key, inputs), history


def _fake_mean_field_backward(
    gradient: Tensor,
    history: Tensor,
    guide: Tensor,
    matrices: Tensor | None,
    sigma_tensor: Tensor | None,
    sigmas: list[float],
    weights: list[float],
    normalization: str,
    needs_guide_gradient: bool,
    needs_matrix_gradient: bool,
    needs_sigma_gradient: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    label_count = gradient.shape[1]
    matrix_gradient = history.new_empty((2, label_count, label_count) if needs_matrix_gradient else 0)
    guide_gradient = guide.new_empty(guide.shape if needs_guide_gradient else 0)
    sigma_gradient = history.new_empty(
        2 * (guide.ndim - 2) + guide.shape[1] if needs_sigma_gradient else 0, dtype=torch.float64
    )
    return gradient.new_empty(gradient.shape), guide_gradient, matrix_gradient, sigma_gradient


@register_operator("mean_field_backward", _fake_mean_field_backward, *OPERATOR_TAGS)
def mean_field_backward(
    gradient: Tensor,
    history: Tensor,
    guide: Tensor,
    matrices: Tensor | None,
    sigma_tensor: Tensor | None,
    sigmas: list[float],
    weights: list[float],
    normalization: str,
    needs_guide_gradient: bool,
    needs_matrix_gradient: bool,
    needs_sigma_gradient: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Backpropagate `gradient` (B, L, *S) through the call of `mean_field` that returned `history`.

    The first backward pass takes the forward pass's lattice from the cache. A later one rebuilds it, as does one
    whose `history` is a copy.

    Returns:
        The gradients of the logits, `guide`, `matrices` and `sigma_tensor`. One that is not needed is empty.
    """
    label_count = gradient.shape[1]
    row_width = history.shape[2]
    terms = _make_terms(guide, sigma_tensor, sigmas, weights, normalization)
    recorder = GroupRecorder(history) if needs_guide_gradient or needs_sigma_gradient else None

    def backpropagate(rows: Tensor, q_history: Tensor) -> Tensor | None:
        padded_matrices = None if matrices is None else pad_matrices(matrices, row_width, rows.dtype)
        topology = _topology_cache.pop(q_history.untyped_storage(), {}).get(_get_fingerprint(q_history, guide))
        if topology is None:
            topology = build_topology(terms, guide.device, rows.dtype, row_width)
        on_iteration = None if recorder is None else partial(recorder.record, rows)
        return run_mean_field_backward(topology, rows, q_history, padded_matrices, needs_matrix_gradient, on_iteration)

    rows = pack(gradient, history.dtype, 0.0)
    if rows.dtype != torch.float16:
        padded_matrix_gradient = backpropagate(rows, history)
    else:
        # The gradient of a mean loss underflows float16's sums. The pass is linear, so scale each image's to 1.
        image_rows = rows.view(len(gradient), -1)
        max_magnitudes = torch.linalg.vector_norm(image_rows, math.inf, 1, keepdim=True).clamp_(min=2**-24)
        image_rows.div_(max_magnitudes)
        padded_matrix_gradient = backpropagate(rows, history)
        image_rows.mul_(max_magnitudes)
        if recorder is not None:
            recorder.scale_images(max_magnitudes)
        # Where labels are tied, each iteration multiplies the gradient by about half the weights, which can overflow.
        if not math.isfinite(image_rows.sum(dtype=torch.float32)):
            rows = pack(gradient, torch.float32, 0.0)
            backpropagate(rows, history.float())
    if padded_matrix_gradient is None:
        matrix_gradient = history.new_empty(0)
    else:
        matrix_gradient = padded_matrix_gradient[:, :label_count, :label_count].contiguous()
    logits_gradient = unpack(rows, gradient.shape, gradient.dtype)
    del rows
    guide_gradient = guide.new_empty(guide.shape if needs_guide_gradient else 0)
    sigma_gradient = history.new_empty(0, dtype=torch.float64)
    if recorder is not None:
        channel_gradient, sigma_gradient = compute_kernel_gradients(
            terms, recorder.get_groups(), matrices, needs_sigma_gradient
        )
        if needs_guide_gradient:
            guide_gradient.copy_(channel_gradient.view(-1, len(guide), *guide.shape[2:]).movedim(0, 1))
    return logits_gradient, guide_gradient, matrix_gradient, sigma_gradient


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    _, guide, matrices, sigma_tensor, sigmas, weights, normalization, _, keep_history = inputs
    _, history = output
    if not keep_history:
        raise ValueError("mean_field needs keep_history=True to give gradients")
    ctx.constants = sigmas, weights, normalization
    ctx.save_for_backward(history, guide, matrices, sigma_tensor)
    ctx.mark_non_differentiable(history)
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, gradient: Tensor | None, _history_gradient: None) -> tuple[Tensor | None, ...]:
    if gradient is None:
        return (None,) * 9
    history, *inputs = ctx.saved_tensors
    needs_gradients = ctx.needs_input_grad[1:4]
    logits_gradient, *gradients = mean_field_backward(gradient, history, *inputs, *ctx.constants, *needs_gradients)
    input_gradients = [
        input_gradient.to(tensor) if is_needed else None
        for tensor, input_gradient, is_needed in zip(inputs, gradients, needs_gradients, strict=True)
    ]
    return logits_gradient, *input_gradients, None, None, None, None, None


def _reject_second_derivative(ctx: Any, *gradients: Tensor) -> None:
    raise RuntimeError("the CRF has no second derivative")


torch.library.register_autograd(mean_field, _backward, setup_context=_setup_context)
torch.library.register_autograd(mean_field_backward, _reject_second_derivative)
