"""The interface between a network and the inference pipeline."""

import math
from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor, nn

from crispseg.kernels.scores import pack
from crispseg.models.inference.jobs import Size

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


@lru_cache(maxsize=4096)
def _find_nearest_shape(shapes: tuple[Size, ...], size: Size) -> Size:
    def compute_distortion(shape: Size) -> float:
        return abs(math.log(shape[0] * size[1] / (shape[1] * size[0])))

    return min(shapes, key=compute_distortion)


class Network(nn.Module):
    """Maps RGB values of 0-255, (B, 3, H, W) with (H, W) in `shapes`, to center-aligned logits at any stride."""

    mean: Tensor
    std: Tensor
    # Whether the network is known to be correct in float16 and inside a CUDA graph.
    capturable = False
    # Network pixels per image pixel, for a network trained on windows of large images at a fixed resolution.
    pixel_scale: float | None = None

    def __init__(self, shapes: Sequence[Size], mean: Sequence[float], std: Sequence[float]) -> None:
        """`shapes` are the input sizes that the network accepts. `mean` and `std` are for values of 0-1."""
        super().__init__()
        self.shapes = tuple(shapes)
        self.input_side = max(self.get_input_shape((3, 4)))  # the long side that one pass sees a 4:3 image at
        self.register_buffer("mean", 255 * torch.tensor(mean).view(-1, 1, 1), persistent=False)
        self.register_buffer("std", 255 * torch.tensor(std).view(-1, 1, 1), persistent=False)

    def get_input_shape(self, size: Size) -> Size:
        """Return the entry of `shapes` that distorts an image of `size` least."""
        return _find_nearest_shape(self.shapes, size)

    def get_reduced_shape(self, size: Size, side: int) -> Size | None:
        """Return the input shape for a long side of `side` < `input_side`, or None if only `shapes` are accepted."""
        return None

    def get_window(self, size: Size, input_shape: Size) -> Size:
        """Return the size of the top-left part of the input that the image fills. The rest has the mean color."""
        return input_shape

    def make_guide(self, pixels: Tensor) -> Tensor:
        """Return the CRF's guide for uint8 RGB `pixels` (N, 3)."""
        return pixels

    def prepare_for_inference(self, device: torch.device) -> None:
        """Freeze the network and move it to `device`, in place. On a GPU, a capturable one is converted to float16."""
        self.eval().requires_grad_(False).to(device)
        if device.type == "cuda" and self.capturable:
            for child in self.children():  # the network's own buffers, mean and std, stay float32
                child.to(torch.float16, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def compute_score_rows(self, images: Tensor, dtype: torch.dtype) -> Tensor:
        """Return the logits as rows of `dtype`, (B, h, w, padded label count). Call `prepare_for_inference` first."""
        logits = self(images)
        return pack(logits, dtype).view(len(images), *logits.shape[2:], -1)

    def normalize(self, images: Tensor) -> Tensor:
        """Return `images` (B, 3, H, W) minus the mean, divided by the standard deviation."""
        return (images - self.mean) / self.std
