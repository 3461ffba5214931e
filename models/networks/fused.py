"""DINOv2 and its head for inference: their constants are folded into the weights, and they run on fused kernels."""

import math
from copy import deepcopy
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad
from torch.nn.utils import fuse_conv_bn_eval

from crispseg.kernels.scores import get_padded_label_count
from crispseg.kernels.transformer.encoder import Encoder
from crispseg.kernels.transformer.weights import Layer, Linear
from crispseg.kernels.upsample import get_tap_matrix, sum_upsampled_taps
from crispseg.models.inference.jobs import Size
from crispseg.models.networks.dinov2 import Dinov2
from crispseg.models.networks.folded_linear import FoldedLinear

if TYPE_CHECKING:
    from crispseg.models.networks.fcn import PatchHead


def _get_linear(layer: FoldedLinear) -> Linear:
    return Linear(layer.get_weight().detach().float(), layer.bias.float())


class FusedDinov2:
    """A copy of a `Dinov2`, without gradients. `is_encoder_supported` must be true for the device that it is on."""

    def __init__(self, backbone: Dinov2, mean: Tensor, std: Tensor) -> None:
        """`mean` and `std`, each (3, 1, 1), normalize the images."""
        self._backbone = backbone
        layers = [Layer(*map(_get_linear, linears)) for linears in backbone.list_linear_layers()]
        self._encoder = Encoder(mean, std, backbone.patch_weight.float(), layers, backbone.stages, backbone.epsilon)
        self.dtype = self._encoder.dtype
        self._positions: dict[Size, Tensor] = {}

    def get_grid_size(self, images: Tensor) -> Size:
        """Return the number of patches along the height and the width of `images` (B, 3, H, W)."""
        return images.shape[2] // self._backbone.patch_size, images.shape[3] // self._backbone.patch_size

    def compute_tokens(self, images: Tensor) -> Tensor:
        """Return the tokens (B, 1 + patches, stages, C) in `dtype` for `images` (B, 3, H, W) of 0-255.

        The class token is first. The backbone's `norm_weight` and `norm_bias` are not applied.
        """
        grid_size = self.get_grid_size(images)
        if grid_size not in self._positions:
            positions = self._backbone.interpolate_positions(grid_size)
            positions[1:] += self._backbone.patch_bias
            self._positions[grid_size] = self._encoder.pack_positions(positions)
        with torch.autocast(images.device.type, enabled=False):
            return self._encoder.encode_images(images.float(), self._positions[grid_size])


def _fold_batch_norm(block: nn.Sequential) -> tuple[Tensor, Tensor]:
    """Return the float32 weight and bias of a convolution that is followed by a batch norm."""
    convolution, norm, _ = cast(tuple[nn.Conv2d, nn.BatchNorm2d, nn.ReLU], deepcopy(block).float().eval())
    folded = fuse_conv_bn_eval(convolution, norm)
    return folded.weight.detach(), cast(Tensor, folded.bias).detach()


class FusedPatchNetwork:
    """A copy of a `Dinov2` and a `PatchHead`, which computes padded rows of scores without gradients."""

    @torch.no_grad()
    def __init__(self, backbone: Dinov2, head: "PatchHead", mean: Tensor, std: Tensor) -> None:
        """The arguments are on one device, for which `is_encoder_supported` is true."""
        self._backbone = FusedDinov2(backbone, mean, std)
        dtype = self._backbone.dtype
        stage_count = len(backbone.stages)
        norm_affine = backbone.norm_weight.float().repeat(stage_count), backbone.norm_bias.float().repeat(stage_count)
        mix_weight, mix_bias = _fold_batch_norm(head.mix)
        self._mix = FoldedLinear(mix_weight.flatten(1), mix_bias, input_affine=norm_affine).to(dtype)
        refine_weight, self._refine_bias = _fold_batch_norm(head.refine)
        self._tap_matrix = get_tap_matrix(refine_weight).to(dtype).contiguous()
        score = cast(nn.Conv2d, head.score[-1])
        padding = get_padded_label_count(score.out_channels) - score.out_channels
        self._score_weight = pad(score.weight.flatten(1), (0, 0, 0, padding)).to(dtype)
        self._score_bias = pad(cast(Tensor, score.bias), (0, padding), value=-math.inf).to(dtype)

    def compute_score_rows(self, images: Tensor) -> Tensor:
        """Return the scores (B, H/7, W/7, padded label count) for `images` (B, 3, H, W) of 0-255."""
        with torch.autocast(images.device.type, enabled=False):
            mixed = self._mix(self._backbone.compute_tokens(images).flatten(2)).relu_()
            taps = linear(mixed, self._tap_matrix)[:, 1:].unflatten(1, self._backbone.get_grid_size(images))
            return linear(sum_upsampled_taps(taps, self._refine_bias), self._score_weight, self._score_bias)
