"""The dense CRF of Krähenbühl and Koltun (2011), by mean-field inference."""

from numbers import Integral

import torch
from torch import Tensor

from crispseg.kernels.crf.ops import mean_field
from crispseg.kernels.crf.params import SIGMA_NAMES, WEIGHT_NAMES, CrfParams
from crispseg.kernels.runtime.dispatch import get_accumulator_dtype
from crispseg.kernels.runtime.validation import PIXEL_DTYPES, check_same_device, check_tensor

__all__ = ["CrfParams", "dense_crf"]

MAX_GUIDE_CHANNELS = 16
INT16_DTYPES = (torch.int16, torch.uint16)
DEFAULT_PARAMS: CrfParams = CrfParams()

AnyCrfParams = CrfParams[float | Tensor]


def dense_crf(logits: Tensor, guide: Tensor, params: AnyCrfParams = DEFAULT_PARAMS, iterations: int = 5) -> Tensor:
    """Refine `logits` along the edges of `guide`, for images or volumes.

    Gradients flow to `logits`, to `guide`, and to the tensors in `params`.

    Args:
        logits: (B, L, H, W) or (B, L, D, H, W). L = 1 means two classes, as under a sigmoid.
        guide: (B, C, H, W) or (B, C, D, H, W), with C from 1 to 16. uint8, int16, uint16 or floating-point.
        params: The weights and σ of the two Gaussians.
        iterations: The number of mean-field updates, 0 or more.

    Returns:
        Contiguous logits with the shape and dtype of `logits`, or float32 for uint8.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: The shapes or devices disagree, `iterations` is negative, a guide that is not uint8 has no
            `bilateral_sigma_color`, a σ is too small for the input, or there are too many points.
    """
    return run_crf(logits, guide, params, iterations, None)


def check_iterations(iterations: int) -> None:
    """Raise `TypeError` if `iterations` is not an integer, and `ValueError` if it is negative."""
    if isinstance(iterations, bool) or not isinstance(iterations, Integral | torch.SymInt):
        raise TypeError(f"iterations must be an integer, not {type(iterations).__name__}")
    if iterations < 0:
        raise ValueError(f"iterations must be 0 or more, not {iterations}")


def check_params(params: AnyCrfParams) -> None:
    """Raise `TypeError` if `params` is not a `CrfParams`."""
    if not isinstance(params, CrfParams):
        raise TypeError(f"params must be a CrfParams, not {type(params).__name__}")


def check_logits_and_guide(logits: Tensor, guide: Tensor) -> None:
    """Raise `TypeError` or `ValueError` unless `dense_crf` accepts the dtypes, devices and shapes of both tensors."""
    check_tensor("logits", logits)
    check_tensor("guide", guide, PIXEL_DTYPES + INT16_DTYPES)
    check_same_device(logits=logits, guide=guide)
    if logits.ndim not in (4, 5) or logits.shape[1] < 1:
        raise ValueError(f"logits must be (B, L, H, W) or (B, L, D, H, W), not {tuple(logits.shape)}")
    if guide.ndim != logits.ndim or guide.shape[0] != logits.shape[0] or guide.shape[2:] != logits.shape[2:]:
        raise ValueError(
            f"logits {tuple(logits.shape)} and guide {tuple(guide.shape)} must agree in all but axis 1, their channels"
        )
    if not 1 <= guide.shape[1] <= MAX_GUIDE_CHANNELS:
        raise ValueError(f"guide must have 1 to {MAX_GUIDE_CHANNELS} channels, not {guide.shape[1]}")


def _make_potts_matrices(params: AnyCrfParams, logits: Tensor) -> Tensor:
    """Return (2, L, L): the spatial and the bilateral weight times the identity, which carries their gradients."""
    identity = torch.eye(logits.shape[1], dtype=get_accumulator_dtype(logits.dtype), device=logits.device)
    weights = [params.spatial_weight, params.bilateral_weight]
    return torch.stack(
        [identity * (weight.to(identity) if isinstance(weight, Tensor) else weight) for weight in weights]
    )


def run_crf(logits: Tensor, guide: Tensor, params: AnyCrfParams, iterations: int, matrices: Tensor | None) -> Tensor:
    """Run `dense_crf`. `matrices` (2, L, L), if given, replace the spatial and the bilateral weight of `params`."""
    check_logits_and_guide(logits, guide)
    check_iterations(iterations)
    check_params(params)
    tensor_fields = params.get_tensors()
    sigmas: list[float] = []
    sigma_tensor = None
    if any(name in tensor_fields for name in SIGMA_NAMES):
        sigma_tensor = params.get_sigma_tensor(guide.ndim - 2, guide.shape[1], guide.dtype)
    else:
        spatial_sigmas, bilateral_sigmas = params.get_sigmas(guide.ndim - 2, guide.shape[1], guide.dtype)
        sigmas = spatial_sigmas + bilateral_sigmas
    if not logits.is_floating_point():
        logits = logits.float()
    if iterations == 0 or logits.numel() == 0:
        return logits.clone(memory_format=torch.contiguous_format)
    if guide.dtype in INT16_DTYPES:
        guide = guide.float()
    is_binary = logits.shape[1] == 1
    if is_binary:
        logits = torch.cat([torch.zeros_like(logits), logits], 1)
    if matrices is None and any(name in tensor_fields for name in WEIGHT_NAMES):
        matrices = _make_potts_matrices(params, logits)
    weights = [params.spatial_weight, params.bilateral_weight] if matrices is None else [1.0, 1.0]
    inputs = logits, guide, matrices, sigma_tensor
    keep_history = torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in inputs)
    refined, _ = mean_field(*inputs, sigmas, weights, params.normalization, iterations, keep_history)
    return refined[:, 1:] - refined[:, :1] if is_binary else refined
