"""DINOv2 (Oquab et al. 2023), run from the files of its Hugging Face checkpoint.

The class in `transformers` gives the same features, but importing it can take longer than all the rest of a
server's start, and it can't fold the constants of a frozen model into its matrices.
"""

import json
import math
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.functional import conv2d, interpolate, layer_norm

from crispseg.kernels.transformer import add_and_normalize, apply_linear_gelu, compute_attention
from crispseg.models.networks.folded_linear import FoldedLinear

StateDict = dict[str, Tensor]


def _select_prefix(state: StateDict, prefix: str) -> StateDict:
    """Return the entries whose keys start with `prefix`, without that prefix, in float32."""
    return {key.removeprefix(prefix): value.float() for key, value in state.items() if key.startswith(prefix)}


def _get_weight_and_bias(state: StateDict, *layer_names: str) -> tuple[Tensor, Tensor]:
    """Return the parameters of the named layers, concatenated along their outputs."""
    weight = torch.cat([state[f"{name}.weight"] for name in layer_names])
    bias = torch.cat([state[f"{name}.bias"] for name in layer_names])
    return weight, bias


class _TransformerLayer(nn.Module):
    """The order of the four linear layers is the order of a saved model's LoRA adapters."""

    def __init__(self, state: StateDict, head_count: int, epsilon: float) -> None:
        super().__init__()
        self.head_count = head_count
        self.epsilon = epsilon
        projection_names = [f"attention.attention.{name}" for name in ("query", "key", "value")]
        self.qkv_projection = FoldedLinear(
            *_get_weight_and_bias(state, *projection_names), input_affine=_get_weight_and_bias(state, "norm1")
        )
        self.output_projection = FoldedLinear(
            *_get_weight_and_bias(state, "attention.output.dense"), output_scale=state["layer_scale1.lambda1"]
        )
        self.mlp_input = FoldedLinear(
            *_get_weight_and_bias(state, "mlp.fc1"), input_affine=_get_weight_and_bias(state, "norm2")
        )
        self.mlp_output = FoldedLinear(
            *_get_weight_and_bias(state, "mlp.fc2"), output_scale=state["layer_scale2.lambda1"]
        )

    def forward(self, tokens: Tensor, normalized: Tensor) -> tuple[Tensor, Tensor]:
        """Take `tokens` (B, N, C) and their layer norm without scale or shift, and return the next such pair."""
        qkv = self.qkv_projection(normalized).unflatten(2, (3, self.head_count, -1))
        attended = self.output_projection(compute_attention(qkv))
        tokens, normalized = add_and_normalize(tokens, attended, self.epsilon)
        hidden = apply_linear_gelu(normalized, self.mlp_input.get_weight(), self.mlp_input.bias)
        return add_and_normalize(tokens, self.mlp_output(hidden), self.epsilon)


class Dinov2(nn.Module):
    """Maps normalized images (B, 3, H, W) to one feature map (B, C, H/14, W/14) for each entry of `stages`."""

    patch_weight: Tensor
    patch_bias: Tensor
    norm_weight: Tensor
    norm_bias: Tensor
    position_embeddings: Tensor

    def __init__(self, directory: Path, stages: Sequence[int]) -> None:
        """Load the checkpoint in `directory`. `stages` are the layers to return, counted from 1."""
        super().__init__()
        config = json.loads((directory / "config.json").read_text())
        state = _select_prefix(load_file(directory / "model.safetensors"), "")
        self.patch_size = config["patch_size"]
        self.epsilon = config["layer_norm_eps"]
        self.stages = stages
        self.channels = [config["hidden_size"]] * len(stages)
        self.layers = nn.ModuleList(
            _TransformerLayer(
                _select_prefix(state, f"encoder.layer.{index}."), config["num_attention_heads"], self.epsilon
            )
            for index in range(max(stages))
        )
        self.register_buffer("patch_weight", state["embeddings.patch_embeddings.projection.weight"])
        self.register_buffer("patch_bias", state["embeddings.patch_embeddings.projection.bias"])
        self.register_buffer("norm_weight", state["layernorm.weight"])
        self.register_buffer("norm_bias", state["layernorm.bias"])
        self.register_buffer("position_embeddings", state["embeddings.position_embeddings"])
        self.position_embeddings[:, :1] += state["embeddings.cls_token"]
        self._position_cache: dict[tuple[object, ...], Tensor] = {}

    def list_linear_layers(self) -> list[list[FoldedLinear]]:
        """Return the four linear layers of each transformer layer, in the order that they run."""
        return [[child for child in layer.children() if isinstance(child, FoldedLinear)] for layer in self.layers]

    def interpolate_positions(self, grid_size: Sequence[int]) -> Tensor:
        """Return the class token and the position embeddings of a grid of patches, as float32 (1 + patches, C)."""
        embeddings = self.position_embeddings.float()
        patches = embeddings[:, 1:].mT
        patches = patches.unflatten(2, (math.isqrt(patches.shape[2]), -1))
        patches = interpolate(patches, grid_size, mode="bicubic")
        return torch.cat([embeddings[0, :1], patches[0].flatten(1).T])

    def _get_position_embeddings(self, grid_size: torch.Size) -> Tensor:
        """Cached, because on a GPU the interpolation takes longer than the rest of one image's pass."""
        key = grid_size, self.position_embeddings.dtype, self.position_embeddings.device
        if key not in self._position_cache:
            self._position_cache[key] = self.interpolate_positions(grid_size).to(self.position_embeddings.dtype)
        return self._position_cache[key]

    def forward(self, pixels: Tensor) -> list[Tensor]:
        patches = conv2d(pixels, self.patch_weight, self.patch_bias, self.patch_size)
        grid_size = patches.shape[2:]
        positions = self._get_position_embeddings(grid_size).expand(len(pixels), -1, -1)
        tokens = positions.clone(memory_format=torch.contiguous_format)
        tokens[:, 1:] += patches.flatten(2).mT
        normalized = layer_norm(tokens, tokens.shape[-1:], eps=self.epsilon)
        features = []
        for stage, layer in enumerate(self.layers, 1):
            tokens, normalized = layer(tokens, normalized)
            if stage in self.stages:
                features.append(torch.addcmul(self.norm_bias, normalized, self.norm_weight))
        return [feature[:, 1:].mT.unflatten(2, grid_size) for feature in features]
