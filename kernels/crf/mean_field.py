"""Mean-field inference on rows of scores, and its gradient (Zheng et al. 2015, algorithm 1)."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from crispseg.kernels.lattice.interface import LatticeTopology, MeanFieldFilter
from crispseg.kernels.runtime.dispatch import get_accumulator_dtype, uses_triton


def get_storage_dtype(logits_dtype: torch.dtype, device: torch.device, normalization: str) -> torch.dtype:
    """Return the dtype of the rows during mean field.

    float16 is kept only on the GPU, and only under "symmetric", which keeps the lattice's sums within its range.
    """
    if logits_dtype == torch.float16 and uses_triton(device) and normalization == "symmetric":
        return torch.float16
    return get_accumulator_dtype(logits_dtype)


def pad_matrices(matrices: Tensor, row_width: int, dtype: torch.dtype) -> Tensor:
    """Return `matrices` (term_count, L, L) in `dtype`, zero-padded to (term_count, row_width, row_width)."""
    padding = row_width - matrices.shape[-1]
    return torch.nn.functional.pad(matrices.to(dtype), (0, padding, 0, padding))


def run_mean_field(
    mean_field_filter: MeanFieldFilter,
    scores: Tensor,
    iterations: int,
    matrices: Tensor | None = None,
    history: Tensor | None = None,
    on_iteration: Callable[[], object] | None = None,
) -> None:
    """Repeat z = U + Σ_terms M·K̃ softmax(z), starting from z = U.

    Args:
        mean_field_filter: The normalized filters K̃.
        scores: (point_count, row_width). Holds the unary logits U, and is overwritten with z at the end.
        iterations: The number of updates.
        matrices: (term_count, row_width, row_width), each term's M from `pad_matrices`. The default is the identity.
        history: (iterations, point_count, row_width). Receives each iteration's softmax, for the backward pass.
        on_iteration: Called after each iteration; on the GPU, once it is enqueued. An exception from it cancels the
            inference and propagates, leaving `scores` unchanged.
    """
    transposed_matrices = None if matrices is None else matrices.mT.unbind()
    for iteration in range(iterations):
        q_out = None if history is None else history[iteration]
        mean_field_filter.slice_softmax_splat(scores, skip_slice=iteration == 0, q_out=q_out)
        mean_field_filter.blur()
        if transposed_matrices is not None:
            mean_field_filter.apply_matrices(transposed_matrices)
        if on_iteration is not None:
            on_iteration()
    if iterations:
        mean_field_filter.slice(scores, scores)


def run_mean_field_backward(
    topology: LatticeTopology,
    gradient: Tensor,
    history: Tensor,
    matrices: Tensor | None,
    needs_matrix_gradient: bool,
    on_iteration: Callable[[int], object] | None = None,
) -> Tensor | None:
    """Backpropagate through `run_mean_field`.

    Args:
        topology: The lattice of the forward pass.
        gradient: (point_count, row_width). Holds the gradient of z, and is overwritten with that of U.
        history: (iterations, point_count, row_width), from the forward pass.
        matrices: (term_count, row_width, row_width), as in the forward pass.
        needs_matrix_gradient: Whether to compute the gradient of `matrices`.
        on_iteration: Called with each iteration's index, from the last to the first, while `gradient` holds the sum of
            the gradients of z after that iteration and after all later ones.

    Returns:
        The gradient of `matrices`, or None if it is not needed.
    """
    row_width = gradient.shape[1]
    transposed_filter = topology.create_filter(row_width, gradient.dtype, transposed=True)
    forward_filter = topology.create_filter(row_width, gradient.dtype) if needs_matrix_gradient else None
    matrix_gradients = gradient.new_zeros(len(topology.terms), row_width, row_width)
    term_matrices: Sequence[Tensor] | None = None if matrices is None else matrices.unbind()
    transposed_filter.splat(gradient)
    for iteration in reversed(range(len(history))):
        if on_iteration is not None:
            on_iteration(iteration)
        transposed_filter.blur()
        if forward_filter is not None:
            forward_filter.splat(history[iteration])
            for matrix_gradient, term_slice in zip(matrix_gradients, forward_filter.term_slices, strict=True):
                matrix_gradient.addmm_(transposed_filter.values[term_slice].T, forward_filter.values[term_slice])
        if term_matrices is not None:
            transposed_filter.apply_matrices(term_matrices)
        transposed_filter.slice_softmax_splat_backward(history[iteration], gradient, skip_splat=iteration == 0)
    return matrix_gradients if needs_matrix_gradient else None
