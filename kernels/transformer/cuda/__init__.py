"""The transformer's kernels in Triton, for float16, and the encoder that is made of them and of cuBLAS's products.

cuBLAS can add a product to the residual stream in place, or add a bias to it, but PyTorch doesn't expose both at once.
So the stream omits the biases, and each norm adds the sum of those before it.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from crispseg.kernels.transformer import apply_linear_gelu
from crispseg.kernels.transformer.cuda.attention import compute_attention
from crispseg.kernels.transformer.cuda.norm import add_and_normalize, normalize_with_bias
from crispseg.kernels.transformer.cuda.patches import extract_patches
from crispseg.kernels.transformer.weights import HEAD_WIDTH, EncoderWeights, Layer, Linear

__all__ = ["DTYPE", "add_and_normalize", "compute_attention", "encode_images", "pack_layers", "pack_positions"]

DTYPE = torch.float16
PATCH_WIDTH_MULTIPLE = 16  # cuBLAS's fast kernels need aligned rows


def _convert_to_float16(layer: Linear) -> Linear:
    return Linear(layer.weight.to(DTYPE), layer.bias.to(DTYPE))


def pack_layers(patch_weight: Tensor, layers: Sequence[Layer[Linear]]) -> tuple[Linear, list[Layer[Linear]]]:
    """A layer that writes to the residual stream gets the sum of the biases up to its own."""
    bias_sum = patch_weight.new_zeros(len(patch_weight))
    embedding = Linear(pad(patch_weight, (0, -patch_weight.shape[1] % PATCH_WIDTH_MULTIPLE)), bias_sum)
    packed_layers = []
    for layer in layers:
        attention_output = Linear(layer.attention_output.weight, bias_sum + layer.attention_output.bias)
        bias_sum = attention_output.bias + layer.mlp_output.bias
        summed_layer = Layer(layer.qkv, attention_output, layer.mlp_input, Linear(layer.mlp_output.weight, bias_sum))
        packed_layers.append(summed_layer.convert(_convert_to_float16))
    return _convert_to_float16(embedding), packed_layers


def pack_positions(positions: Tensor) -> Tensor:
    return positions.to(DTYPE).contiguous()


def encode_images(images: Tensor, positions: Tensor, weights: EncoderWeights[Linear]) -> Tensor:
    batch_size = len(images)
    token_count, width = positions.shape
    tokens = positions.repeat(batch_size, 1)
    buffer = torch.empty_like(tokens)
    output = tokens.new_empty(len(tokens), len(weights.stages), width)

    def add_linear_and_normalize(x: Tensor, layer: Linear, destination: Tensor) -> Tensor:
        tokens.addmm_(x, layer.weight.T)
        return normalize_with_bias(tokens, layer.bias, destination, weights.epsilon)

    patches = extract_patches(images, weights.mean, weights.std, weights.patch_size, weights.embedding.weight.shape[1])
    normalized = add_linear_and_normalize(patches, weights.embedding, buffer)
    for stage, layer in enumerate(weights.layers, 1):
        qkv = linear(normalized, *layer.qkv).view(batch_size, token_count, 3, -1, HEAD_WIDTH)
        normalized = add_linear_and_normalize(compute_attention(qkv).flatten(0, 1), layer.attention_output, buffer)
        hidden = apply_linear_gelu(normalized, *layer.mlp_input)
        destination = output[:, weights.stages.index(stage)] if stage in weights.stages else buffer
        normalized = add_linear_and_normalize(hidden, layer.mlp_output, destination)
    return output.unflatten(0, (batch_size, token_count))
