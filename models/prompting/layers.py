"""The layers of the prompt network. Feature maps are channels-last: (..., height, width, channels)."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, pad, relu

# The output of a residual branch starts at this fraction of its usual scale, since no layer normalizes it.
RESIDUAL_INITIAL_SCALE = 0.3
# With another number of input channels, cuDNN may choose a kernel without tensor cores, which is ten times slower.
GPU_CHANNEL_MULTIPLE = 8


def _apply_channels_last(layer: Callable[[Tensor], Tensor], features: Tensor) -> Tensor:
    output = layer(features.flatten(0, -4).permute(0, 3, 1, 2))
    return output.permute(0, 2, 3, 1).unflatten(0, features.shape[:-3])


class Conv(nn.Module):
    """A 3×3 convolution, or a 4×4 one that halves the resolution with cell centers aligned."""

    def __init__(self, input_channels: int, output_channels: int, stride: int = 1, initial_scale: float = 1) -> None:
        super().__init__()
        self.layer = nn.Conv2d(input_channels, output_channels, 2 + stride, stride, padding=1)
        nn.init.normal_(self.layer.weight, std=initial_scale * self.layer.weight[0].numel() ** -0.5)

    def forward(self, features: Tensor) -> Tensor:
        layer = self.layer
        extra_channels = -layer.in_channels % GPU_CHANNEL_MULTIPLE if features.is_cuda else 0
        if extra_channels == 0:
            return _apply_channels_last(layer, features)
        weight = pad(layer.weight, (0, 0, 0, 0, 0, extra_channels))
        convolve = partial(conv2d, weight=weight, bias=layer.bias, stride=layer.stride, padding=layer.padding)
        return _apply_channels_last(convolve, pad(features, (0, extra_channels)))


class TransposedConv(nn.Module):
    """Doubles the resolution. It starts as a linear layer followed by nearest-neighbor interpolation."""

    def __init__(self, input_channels: int, output_channels: int) -> None:
        super().__init__()
        self.layer = nn.ConvTranspose2d(input_channels, output_channels, kernel_size=2, stride=2)
        self.layer.weight.data[:] = torch.randn(input_channels, output_channels, 1, 1) * input_channels**-0.5

    def forward(self, features: Tensor) -> Tensor:
        return _apply_channels_last(self.layer, features)


class ResidualBlock(nn.Module):
    """Two convolutions with a skip connection."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first = Conv(channels, channels)
        self.second = Conv(channels, channels, initial_scale=RESIDUAL_INITIAL_SCALE)

    def forward(self, features: Tensor) -> Tensor:
        return features + self.second(relu(self.first(relu(features))))


class CrossLabelBlock(ResidualBlock):
    """A residual block on each label's features, which also sees their maximum over the labels."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels)
        self.from_maximum = nn.Linear(channels, channels)

    def forward(self, features: Tensor, is_present: Tensor) -> Tensor:  # type: ignore[override]
        """Update `features` (B, L, h, w, C). Labels for which `is_present` (B, L, 1, 1) is false affect no other."""
        activations = relu(features) * is_present[..., None]
        maximum = activations.amax(1, keepdim=True)
        return features + self.second(relu(self.first(activations) + self.from_maximum(maximum)))


class WindowAttention(nn.Module):
    """Doubles the resolution of probabilities: a fine cell averages the coarse cells around its patch that match it."""

    def __init__(self, coarse_channels: int, fine_channels: int, cells_per_patch: int, margin: int) -> None:
        """Along each axis, a window has a patch's `cells_per_patch` coarse cells, and `margin` more on each side."""
        super().__init__()
        self.cells_per_patch = cells_per_patch
        self.margin = margin
        key_channels = min(32, fine_channels)
        self.to_keys = nn.Linear(coarse_channels, key_channels)
        self.to_queries = nn.Linear(fine_channels, key_channels)
        query_positions = (torch.arange(2 * cells_per_patch) - 0.5) / 2
        key_positions = torch.arange(-margin, cells_per_patch + margin).float()
        query_points = torch.cartesian_prod(query_positions, query_positions)
        key_points = torch.cartesian_prod(key_positions, key_positions)
        self.position_bias = nn.Parameter(-1.5 * torch.cdist(query_points, key_points))

    def _gather_windows(self, features: Tensor) -> Tensor:
        """Return (B, patch rows, patch columns, window cells, C) for `features` (B, h, w, C), padded with zeros."""
        window_side = self.cells_per_patch + 2 * self.margin
        padded = pad(features, (0, 0, *[self.margin] * 4))
        windows = padded.unfold(1, window_side, self.cells_per_patch).unfold(2, window_side, self.cells_per_patch)
        return windows.movedim(3, -1).flatten(3, 4)

    def forward(self, probabilities: Tensor, coarse_features: Tensor, fine_features: Tensor) -> Tensor:
        """Return (B, L, 2h, 2w) for `probabilities` (B, L, h, w), and features (B, h, w, C) and (B, 2h, 2w, C')."""
        side = 2 * self.cells_per_patch
        keys = self._gather_windows(self.to_keys(coarse_features))
        values = self._gather_windows(probabilities.movedim(1, 3).to(keys.dtype))
        queries = self.to_queries(fine_features).unflatten(2, (-1, side)).unflatten(1, (-1, side))
        queries = queries.transpose(2, 3).flatten(3, 4)
        weights = (queries @ keys.mT + self.position_bias.to(keys.dtype)).softmax(-1, dtype=keys.dtype)
        attended = (weights @ values).unflatten(3, (side, side))
        return attended.permute(0, 5, 1, 3, 2, 4).flatten(4, 5).flatten(2, 3)
