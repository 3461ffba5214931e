"""Steps of a frozen vision transformer. They have fused kernels in float16 on a GPU, and otherwise run on PyTorch's.

`encoder` runs a whole transformer in fewer kernels, for inference.
"""

from functools import cache
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import gelu, layer_norm, linear, scaled_dot_product_attention

from crispseg.kernels.runtime.dispatch import uses_triton
from crispseg.kernels.runtime.operators import addmm_gelu

# For older GPUs, such as the T4, Triton compiles the attention kernel without tensor cores, and with 5 KB of register
# spills a thread.
MIN_PRODUCT_CAPABILITY = (8, 0)


class _Backend(Protocol):
    """The functions below, for contiguous float16 tensors and without gradients."""

    def add_and_normalize(self, x: Tensor, residual: Tensor, epsilon: float) -> tuple[Tensor, Tensor]: ...

    def compute_attention(self, qkv: Tensor) -> Tensor: ...


@cache
def _import_triton_backend() -> _Backend:
    from crispseg.kernels.transformer import cuda

    return cuda


def _can_use_triton(x: Tensor) -> bool:
    return x.dtype == torch.float16 and uses_triton(x.device) and not x.requires_grad


@cache
def supports_triton_products(device_index: int) -> bool:
    """Return whether Triton's matrix products are fast on a GPU. A negative index is Triton's interpreter."""
    return device_index < 0 or torch.cuda.get_device_capability(device_index) >= MIN_PRODUCT_CAPABILITY


def add_and_normalize(x: Tensor, residual: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """Return `x` + `residual`, and that sum's layer norm over the last axis, without weight or bias.

    Args:
        x: Contiguous, (..., width).
        residual: Contiguous, with the shape of `x`.
        epsilon: Added to the variance.
    """
    if _can_use_triton(x) and _can_use_triton(residual):
        return _import_triton_backend().add_and_normalize(x, residual, epsilon)
    total = x + residual
    return total, layer_norm(total, total.shape[-1:], eps=epsilon)


def compute_attention(qkv: Tensor) -> Tensor:
    """Return the self-attention (B, tokens, heads·64) of the contiguous `qkv` (B, tokens, 3, heads, 64)."""
    if _can_use_triton(qkv) and supports_triton_products(qkv.get_device()):
        return _import_triton_backend().compute_attention(qkv)
    query, key, value = qkv.permute(2, 0, 3, 1, 4)
    return scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)


def apply_linear_gelu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Return GELU(`x` @ `weight`ᵀ + `bias`), of shape (..., N), for `x` (..., K), `weight` (N, K) and `bias` (N,).

    In float16 on a GPU, without gradients, GELU is the tanh approximation, fused into the matrix product.
    """
    if x.is_cuda and x.dtype == torch.float16 and not (x.requires_grad or weight.requires_grad or bias.requires_grad):
        return addmm_gelu(bias, x.flatten(0, -2), weight.T).view(*x.shape[:-1], -1)
    return gelu(linear(x, weight, bias))
