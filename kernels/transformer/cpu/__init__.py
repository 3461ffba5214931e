"""The fused encoder on the CPU. Tokens stay in panels from the patch embedding to the last layer.

Each norm is folded into the matrix product after it. Subtracting a token's mean is linear, so the layers that write to
the residual stream have their outputs centered in advance. What remains of the norm is one factor for each token.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import layer_norm, pad

from crispseg.kernels.runtime.memory import allocate_tensor
from crispseg.kernels.transformer.cpu.attention import attention_kernel
from crispseg.kernels.transformer.cpu.linear import linear_kernel, quantize_weight
from crispseg.kernels.transformer.cpu.panel import PANEL_WIDTH
from crispseg.kernels.transformer.weights import HEAD_WIDTH, EncoderWeights, Layer, Linear

DTYPE = torch.float32


class QuantizedLinear(NamedTuple):
    """The results of `quantize_weight`, and the bias."""

    weight_pairs: Tensor
    weight_steps: Tensor
    bias: Tensor


def _quantize_linear(linear: Linear) -> QuantizedLinear:
    return QuantizedLinear(*quantize_weight(linear.weight), linear.bias.contiguous())


def _center_outputs(linear: Linear) -> Linear:
    return Linear(linear.weight - linear.weight.mean(0), linear.bias - linear.bias.mean())


def _fold_constants(layer: Layer[Linear]) -> Layer[Linear]:
    """Scale the queries by 1 / √HEAD_WIDTH, and center what is added to the residual stream."""
    scales = torch.ones_like(layer.qkv.bias)
    scales[: len(scales) // 3] = HEAD_WIDTH**-0.5
    qkv = Linear(layer.qkv.weight * scales[:, None], layer.qkv.bias * scales)
    return Layer(qkv, _center_outputs(layer.attention_output), layer.mlp_input, _center_outputs(layer.mlp_output))


def pack_layers(
    patch_weight: Tensor, layers: Sequence[Layer[Linear]]
) -> tuple[QuantizedLinear, list[Layer[QuantizedLinear]]]:
    embedding = _center_outputs(Linear(patch_weight, patch_weight.new_zeros(len(patch_weight))))
    return _quantize_linear(embedding), [_fold_constants(layer).convert(_quantize_linear) for layer in layers]


def pack_positions(positions: Tensor) -> Tensor:
    return _split_into_panels(positions - positions.mean(1, keepdim=True))


def _split_into_panels(tokens: Tensor, leading_zero_count: int = 0) -> Tensor:
    """Return `tokens` (count, width), after `leading_zero_count` tokens of zeros, as panels padded with zeros."""
    padded = pad(tokens, (0, 0, leading_zero_count, -(leading_zero_count + len(tokens)) % PANEL_WIDTH))
    return padded.unflatten(0, (-1, PANEL_WIDTH)).mT.contiguous()


def _add_linear(panels: Tensor, linear: QuantizedLinear, tokens: Tensor) -> None:
    linear_kernel(len(panels) * len(linear.weight_pairs), panels, *linear, tokens, 0.0, True, False)


def _apply_normalized_linear(
    tokens: Tensor, linear: QuantizedLinear, output: Tensor, epsilon: float, has_gelu: bool
) -> None:
    linear_kernel(len(tokens) * len(linear.weight_pairs), tokens, *linear, output, epsilon, False, has_gelu)


def encode_images(images: Tensor, positions: Tensor, weights: EncoderWeights[QuantizedLinear]) -> Tensor:
    """The images run one at a time, so that the intermediate results stay in the caches."""
    panel_count, width, _ = positions.shape
    patch_size = weights.patch_size
    token_count = 1 + (images.shape[2] // patch_size) * (images.shape[3] // patch_size)
    qkv = allocate_tensor((panel_count, 3 * width, PANEL_WIDTH), DTYPE)
    attended = allocate_tensor((panel_count, width, PANEL_WIDTH), DTYPE)
    hidden = allocate_tensor((panel_count, len(weights.layers[0].mlp_input.bias), PANEL_WIDTH), DTYPE)
    output = allocate_tensor((len(images), token_count, len(weights.stages), width), DTYPE)
    for image, image_output in zip(images, output, strict=True):
        pixels = (image - weights.mean).div_(weights.std)
        patches = pixels.unfold(1, patch_size, patch_size).unfold(2, patch_size, patch_size).movedim(0, 2)
        tokens = positions.clone()
        _add_linear(_split_into_panels(patches.reshape(token_count - 1, -1), 1), weights.embedding, tokens)
        for stage, layer in enumerate(weights.layers, 1):
            _apply_normalized_linear(tokens, layer.qkv, qkv, weights.epsilon, has_gelu=False)
            attention_kernel(panel_count * width // HEAD_WIDTH, qkv, attended, token_count)
            _add_linear(attended, layer.attention_output, tokens)
            _apply_normalized_linear(tokens, layer.mlp_input, hidden, weights.epsilon, has_gelu=True)
            _add_linear(hidden, layer.mlp_output, tokens)
            if stage in weights.stages:
                rows = tokens.mT.flatten(0, 1)[:token_count]
                image_output[:, weights.stages.index(stage)] = layer_norm(rows, [width], eps=weights.epsilon)
    return output
