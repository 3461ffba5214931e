"""The networks that `crispseg train` trains: a pretrained backbone from the Hugging Face hub, and a small head.

The heads' attribute names are keys of saved models, so they must not change.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from crispseg.kernels.transformer.encoder import is_encoder_supported
from crispseg.models.errors import ModelError
from crispseg.models.inference.jobs import NOMINAL_SIDE, Size
from crispseg.models.networks.base import IMAGENET_MEAN, IMAGENET_STD, Network
from crispseg.models.networks.dinov2 import Dinov2
from crispseg.models.networks.fused import FusedPatchNetwork
from crispseg.models.networks.hub import HubBackbone, download_backbone


def _make_conv_block(input_channels: int, output_channels: int, kernel_size: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(input_channels, output_channels, kernel_size, padding=kernel_size // 2, bias=False),
        nn.BatchNorm2d(output_channels),
        nn.ReLU(),
    )


class PatchHead(nn.Module):
    """Combines the feature maps of a transformer's last layers, and gives logits at twice their resolution."""

    def __init__(self, channels: Sequence[int], class_count: int) -> None:
        super().__init__()
        self.mix = _make_conv_block(sum(channels), 256, 1)
        self.refine = _make_conv_block(256, 128, 3)
        self.score = nn.Sequential(nn.Dropout2d(0.1), nn.Conv2d(128, class_count, 1))

    def forward(self, features: Sequence[Tensor]) -> Tensor:
        # The maps are stored channels-last, which a concatenation along the last axis preserves.
        stacked = torch.cat([feature.movedim(1, 3) for feature in features], 3).movedim(3, 1)
        upsampled = interpolate(self.mix(stacked), scale_factor=2, mode="bilinear")
        return self.score(self.refine(upsampled))


class SkipHead(nn.Module):
    """FCN-8s: starts from the feature map at stride 32, and adds those at strides 16 and 8 as it upsamples."""

    def __init__(self, channels: Sequence[int], class_count: int) -> None:
        super().__init__()
        self.skips = nn.ModuleList(_make_conv_block(count, 144, 1) for count in reversed(channels))
        self.stages = nn.ModuleList(_make_conv_block(144, 144, 3) for _ in channels[1:])
        self.context = nn.Conv2d(channels[-1], 144, 1)
        self.score = nn.Sequential(nn.Dropout2d(0.1), nn.Conv2d(144, class_count, 1))

    def forward(self, features: Sequence[Tensor]) -> Tensor:
        coarsest, *finer = (skip(feature) for skip, feature in zip(self.skips, reversed(features), strict=True))
        hidden = coarsest + self.context(features[-1].mean((2, 3), keepdim=True))
        for stage, skip in zip(self.stages, finer, strict=True):
            hidden = stage(interpolate(hidden, skip.shape[2:], mode="bilinear") + skip)
        return self.score(hidden)


@dataclass(frozen=True)
class Architecture:
    """A backbone and a head. Saved models name an architecture, so a changed design needs a new name."""

    repository: str
    revision: str
    backbone: Callable[[Path, Sequence[int]], Dinov2 | HubBackbone]
    stages: tuple[int, ...]  # the backbone's layers that feed the head
    head: Callable[[Sequence[int], int], nn.Module]
    stride: int  # an input's height and width are multiples of it
    shapes: tuple[Size, ...]  # input sizes, for an image whose long side is NOMINAL_SIDE

    @property
    def supports_lora(self) -> bool:
        return self.backbone is Dinov2

    def round_to_stride(self, length: float) -> int:
        """Return the multiple of `stride` nearest to `length`, and at least two strides."""
        return max(2, round(length / self.stride)) * self.stride


_DINOV2_SHAPES = ((364, 504), (504, 364), (434, 434), (280, 644), (644, 280))

ARCHITECTURES = {
    "dinov2s-fcn": Architecture(
        repository="facebook/dinov2-small",
        revision="ed25f3a31f01632728cabb09d1542f84ab7b0056",
        backbone=Dinov2,
        stages=(9, 10, 11, 12),
        head=PatchHead,
        stride=14,
        shapes=_DINOV2_SHAPES,
    ),
    "dinov2b-fcn": Architecture(
        repository="facebook/dinov2-base",
        revision="f9e44c814b77203eaa57a6bdbbd535f21ede1415",
        backbone=Dinov2,
        stages=(9, 10, 11, 12),
        head=PatchHead,
        stride=14,
        shapes=_DINOV2_SHAPES,
    ),
    "resnet50-fcn8s": Architecture(
        repository="microsoft/resnet-50",
        revision="34c2154c194f829b11125337b98c8f5f9965ff19",
        backbone=HubBackbone,
        stages=(2, 3, 4),
        head=SkipHead,
        stride=32,
        shapes=((384, 512), (512, 384), (448, 448), (288, 672), (672, 288)),
    ),
}


def get_architecture(name: str) -> Architecture:
    """Return the architecture called `name`, or raise `ModelError`."""
    if name not in ARCHITECTURES:
        raise ModelError(f"unknown architecture {name!r}: choose from {', '.join(ARCHITECTURES)}")
    return ARCHITECTURES[name]


class Fcn(Network):
    """A fully convolutional network: a pretrained backbone, which stays in evaluation mode, and a head."""

    capturable = True

    def __init__(self, architecture: Architecture, class_count: int, input_side: int = NOMINAL_SIDE) -> None:
        """Download the backbone if necessary. The input shapes suit an image whose long side is `input_side`."""
        zoom = input_side / NOMINAL_SIDE
        shapes = [
            (architecture.round_to_stride(height * zoom), architecture.round_to_stride(width * zoom))
            for height, width in architecture.shapes
        ]
        super().__init__(shapes, IMAGENET_MEAN, IMAGENET_STD)
        self.input_side = input_side
        self._architecture = architecture
        directory = download_backbone(architecture.repository, architecture.revision)
        self.backbone = architecture.backbone(directory, architecture.stages)
        self.head = architecture.head(self.backbone.channels, class_count)
        self._fused: FusedPatchNetwork | None = None

    def get_reduced_shape(self, size: Size, side: int) -> Size:
        height, width = self.get_input_shape(size)
        zoom = side / self.input_side
        return self._architecture.round_to_stride(height * zoom), self._architecture.round_to_stride(width * zoom)

    def train(self, mode: bool = True) -> "Fcn":
        super().train(mode)
        self.backbone.eval()
        return self

    def prepare_for_inference(self, device: torch.device) -> None:
        self.to(device)
        self._fused = None
        if isinstance(self.backbone, Dinov2) and isinstance(self.head, PatchHead) and is_encoder_supported(device):
            self._fused = FusedPatchNetwork(self.backbone, self.head, self.mean, self.std)
        super().prepare_for_inference(device)

    def compute_score_rows(self, images: Tensor, dtype: torch.dtype) -> Tensor:
        if self._fused is None:
            return super().compute_score_rows(images, dtype)
        return self._fused.compute_score_rows(images).to(dtype)

    def extract_features(self, images: Tensor) -> Sequence[Tensor]:
        """Return the backbone's feature maps for `images` (B, 3, H, W) of 0-255."""
        dtype = next(self.head.parameters()).dtype
        return self.backbone(self.normalize(images).to(dtype, memory_format=torch.channels_last))

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.extract_features(images))
