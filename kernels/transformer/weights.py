"""The weights of a vision transformer, in the form that the fused encoder takes."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

HEAD_WIDTH = 64


class Linear(NamedTuple):
    """A linear layer: `weight` (outputs, inputs) and `bias` (outputs,)."""

    weight: Tensor
    bias: Tensor


class Layer[LinearType](NamedTuple):
    """A pre-norm transformer layer with heads of `HEAD_WIDTH` and a GELU. Its norms have no weight or bias."""

    qkv: LinearType
    attention_output: LinearType
    mlp_input: LinearType
    mlp_output: LinearType

    def convert[NewType](self, convert_linear: Callable[[LinearType], NewType]) -> "Layer[NewType]":
        """Return this layer with `convert_linear` applied to each of its linear layers."""
        return Layer(*map(convert_linear, self))


class EncoderWeights[LinearType](NamedTuple):
    """A transformer's constants, with its linear layers in a back end's format."""

    mean: Tensor  # (3, 1, 1), subtracted from the pixels
    std: Tensor  # (3, 1, 1), which then divides them
    patch_size: int
    embedding: LinearType
    layers: list[Layer[LinearType]]
    stages: tuple[int, ...]  # the layers whose outputs are returned, counted from 1, in ascending order
    epsilon: float
