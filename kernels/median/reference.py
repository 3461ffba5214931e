"""`median3x3_downsample` in plain PyTorch, for tests."""

import torch
from torch import Tensor


def median3x3_downsample(x: Tensor) -> Tensor:
    rows, columns = (torch.arange(-1, n + 1, device=x.device).clamp(0, n - 1) for n in x.shape[-2:])
    padded = x[..., rows, :][..., columns]
    return padded.unfold(-2, 3, 2).unfold(-2, 3, 2).flatten(-2).nanmedian(-1).values
