"""Mean field in plain PyTorch, as a reference for tests."""

from collections.abc import Callable

import torch
from torch import Tensor

from crispseg.kernels.crf.params import CrfParams
from crispseg.kernels.lattice.reference import lattice_filter

Filter = Callable[[Tensor, Tensor], Tensor]


def _apply_normalized_filter(apply_filter: Filter, features: Tensor, q: Tensor, normalization: str) -> Tensor:
    density = apply_filter(features, torch.ones_like(q[:, :1]))
    if normalization == "after":
        return apply_filter(features, q) / density
    return apply_filter(features, q * density.rsqrt()) * density.rsqrt()


def dense_crf(
    logits: Tensor,
    guide: Tensor,
    params: CrfParams[float | Tensor],
    iterations: int,
    matrices: Tensor | None = None,
    apply_filter: Filter = lattice_filter,
) -> Tensor:
    """Compute `run_crf` on CPU tensors, for floating-point logits with at least two labels.

    `apply_filter` is one of the two in `lattice.reference`.
    """
    shape = logits.shape[2:]
    if matrices is None:
        identity = torch.eye(logits.shape[1], dtype=logits.dtype)
        matrices = torch.stack([params.spatial_weight * identity, params.bilateral_weight * identity])
    spatial_matrix, bilateral_matrix = matrices
    sigmas = params.get_sigma_tensor(len(shape), guide.shape[1], guide.dtype).to(logits.dtype)
    coordinates = torch.cartesian_prod(*map(torch.arange, shape)).flip(1).to(logits.dtype)
    spatial_features = coordinates / sigmas[: len(shape)]
    results = []
    for unary, channels in zip(logits.flatten(2).mT, guide.flatten(2).mT, strict=True):
        bilateral_features = torch.cat([coordinates, channels.to(logits.dtype)], 1) / sigmas[len(shape) :]
        z = unary
        for _ in range(iterations):
            q = z.softmax(1)
            spatial_message = _apply_normalized_filter(apply_filter, spatial_features, q, params.normalization)
            bilateral_message = _apply_normalized_filter(apply_filter, bilateral_features, q, params.normalization)
            z = unary + (spatial_message @ spatial_matrix.T + bilateral_message @ bilateral_matrix.T)
        results.append(z.T.unflatten(1, shape))
    return torch.stack(results)
