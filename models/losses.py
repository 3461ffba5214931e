"""Losses for training on sparse labels, such as scribbles."""

import torch
from torch import Tensor, nn

from crispseg.kernels.crf import AnyCrfParams, CrfParams, check_logits_and_guide
from crispseg.kernels.crf.params import Sigma
from crispseg.kernels.lattice import Lattice
from crispseg.kernels.runtime.dispatch import get_accumulator_dtype
from crispseg.kernels.runtime.validation import check_same_device, check_tensor


def _make_features(guide: Tensor, params: AnyCrfParams, dtype: torch.dtype) -> Tensor:
    """Return (B, N, axes + C): each pixel's coordinates, x first, and channels, divided by the bilateral σ."""
    shape = guide.shape[2:]
    sigmas = params.get_sigma_tensor(len(shape), guide.shape[1], guide.dtype)[len(shape) :]
    grids = torch.meshgrid([torch.arange(length, dtype=dtype, device=guide.device) for length in shape], indexing="ij")
    coordinates = torch.stack(grids[::-1], -1).expand(len(guide), *shape, len(shape))
    features = torch.cat([coordinates, guide.movedim(1, -1).to(dtype)], -1).flatten(1, -2)
    return features / sigmas.to(guide.device, dtype, non_blocking=True)


class DenseCrfLoss(nn.Module):
    """The dense CRF loss of Tang et al., "On Regularized Losses for Weakly-supervised CNN Segmentation" (2018).

    With S = softmax(logits) and the bilateral Gaussian W, an image's loss is Σ_ij W_ij·(1 - S_i·S_j) / Σ_ij W_ij: the
    probability that two nearby pixels of similar color get different labels. The numerator is the paper's loss. The
    division keeps the value between 0 and 1 for any image size and σ.

    Args:
        sigma_xy: In pixels: one number, or one per axis in the tensor's order.
        sigma_color: In the guide's units: one number, or one per channel. The default is 8 for a uint8 guide, and any
            other guide requires a value.

    Raises:
        TypeError: A σ is not a number.
        ValueError: A σ is not positive and finite.
    """

    def __init__(self, sigma_xy: Sigma = 40, sigma_color: Sigma | None = None) -> None:
        super().__init__()
        self.params: CrfParams = CrfParams(bilateral_sigma_xy=sigma_xy, bilateral_sigma_color=sigma_color)

    def forward(self, logits: Tensor, guide: Tensor, mask: Tensor | None = None) -> Tensor:
        """Return the mean of the images' losses: a float32 scalar, or float64 for float64 `logits`.

        Args:
            logits: (B, L, *S), for images or volumes. L = 1 means two classes, as under a sigmoid.
            guide: (B, C, *S), as for `dense_crf`.
            mask: (B, *S) bool, False at pixels that take no part, such as padding. An image with none has a loss of 0.

        Raises:
            TypeError: An argument has the wrong type or dtype.
            ValueError: The shapes or devices disagree, or a σ is missing or doesn't suit `guide`.
        """
        check_logits_and_guide(logits, guide)
        dtype = get_accumulator_dtype(logits.dtype)
        scores = logits.flatten(2).mT.to(dtype)
        if mask is not None:
            check_tensor("mask", mask, (torch.bool,))
            check_same_device(logits=logits, mask=mask)
            if mask.shape != (len(logits), *logits.shape[2:]):
                raise ValueError(f"mask {tuple(mask.shape)} must be logits {tuple(logits.shape)} without axis 1")
            mask = mask.flatten(1)[..., None]
            scores = scores.where(mask, 0)  # before the softmax, so that a masked NaN doesn't reach the gradient
        if logits.shape[1] == 1:
            scores = torch.cat([torch.zeros_like(scores), scores], 2)
        probabilities = scores.softmax(2) if mask is None else scores.softmax(2) * mask
        filtered = Lattice(_make_features(guide, self.params, dtype)).filter(probabilities)
        total_affinity = (filtered.sum(2) * probabilities.sum(2)).sum(1)
        same_label_affinity = (filtered * probabilities).sum((1, 2))
        return ((total_affinity - same_label_affinity) / total_affinity.where(total_affinity > 0, 1)).mean()

    def extra_repr(self) -> str:
        return f"sigma_xy={self.params.bilateral_sigma_xy}, sigma_color={self.params.bilateral_sigma_color}"
