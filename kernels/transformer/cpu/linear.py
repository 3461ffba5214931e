"""A linear layer on panels, in int16, fused with the norm before it and the GELU or the residual addition after it.

x86 multiplies twice as many int16 values in an instruction as float32 values. Each token, and each output's weights,
are scaled to a fixed Euclidean norm and rounded. By the Cauchy-Schwarz inequality no sum can then overflow int32,
whatever the input, and the relative error is about that of float16.
"""

import math

import numpy as np
import torch
from torch import Tensor

from crispseg.kernels.runtime.numba_kernel import jit_inline
from crispseg.kernels.runtime.numba_parallel import ParallelKernel
from crispseg.kernels.runtime.numba_simd import Vector, exp, maximum, minimum, store
from crispseg.kernels.transformer.cpu.panel import (
    PANEL_WIDTH,
    TILE_ROWS,
    allocate_rows,
    fill_row,
    invert_square_root,
    load_row,
    multiply_tile,
    round_to_int16_pairs,
)

# The product of the two norms is below 2³¹, with a margin for the rounding.
TOKEN_NORM = 32700
MAX_WEIGHT_NORM = 65000
MIN_SQUARED_NORM = 1e-30  # keeps the scale of an all-zero vector finite

# A polynomial for the logarithm of the normal distribution's tail, log Φ(-x), on [0, _MAX_GELU_MAGNITUDE]. Highest
# power first. It gives GELU with an absolute error under 1e-5.
_MAX_GELU_MAGNITUDE = 5.5
_LOG_TAIL_COEFFICIENTS = tuple(
    np.polynomial.Chebyshev.interpolate(
        np.vectorize(lambda x: math.log(math.erfc(x / math.sqrt(2)) / 2)), 7, (0, _MAX_GELU_MAGNITUDE)
    )
    .convert(kind=np.polynomial.Polynomial)
    .coef[::-1]
)


def quantize_weight(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return the int16 pairs (outputs / TILE_ROWS, inputs / 2, TILE_ROWS) of `weight`, and each output's step."""
    max_int16 = torch.iinfo(torch.int16).max
    steps = torch.maximum(weight.norm(dim=1) / MAX_WEIGHT_NORM, weight.abs().amax(1) / max_int16)
    steps.clamp_(min=MIN_SQUARED_NORM)
    pairs = (weight / steps[:, None]).round_().to(torch.int16).view(torch.int32)
    return pairs.unflatten(0, (-1, TILE_ROWS)).mT.contiguous(), steps


@jit_inline
def _apply_gelu(x: Vector) -> Vector:
    """Return x·Φ(x), which is max(x, 0) - |x|·Φ(-|x|)."""
    magnitude = minimum(maximum(x, x * -1), _MAX_GELU_MAGNITUDE)
    log_tail = fill_row(_LOG_TAIL_COEFFICIENTS[0])
    for coefficient in _LOG_TAIL_COEFFICIENTS[1:]:
        log_tail = log_tail * magnitude + coefficient
    return maximum(x, 0) - magnitude * exp(log_tail)


@ParallelKernel
def linear_kernel(
    start: int,
    stop: int,
    panels: np.ndarray,  # (panel_count, input_count, PANEL_WIDTH)
    weight_pairs: np.ndarray,  # from `quantize_weight`
    weight_steps: np.ndarray,  # (output_count,)
    bias: np.ndarray,  # (output_count,)
    output: np.ndarray,  # (panel_count, output_count, PANEL_WIDTH)
    epsilon: float,
    is_residual: bool,  # add to `output`; otherwise RMS-normalize the tokens, with `epsilon`, and overwrite it
    has_gelu: bool,
) -> None:
    """A task is one tile of one panel's outputs."""
    tile_count, pair_count, _ = weight_pairs.shape
    input_count = 2 * pair_count
    token_pairs = allocate_rows(pair_count).view(np.int32)
    sums = allocate_rows(TILE_ROWS)
    token_steps = fill_row(0)
    for task in range(start, stop):
        tile = task % tile_count
        if task == start or tile == 0:
            panel_offset = task // tile_count * input_count * PANEL_WIDTH
            squared_norms = fill_row(MIN_SQUARED_NORM)
            for row in range(input_count):
                x = load_row(panels, panel_offset + row * PANEL_WIDTH)
                squared_norms = squared_norms + x * x
            inverse_norms = invert_square_root(squared_norms)
            scales = inverse_norms * TOKEN_NORM
            for pair in range(pair_count):
                low = load_row(panels, panel_offset + 2 * pair * PANEL_WIDTH) * scales
                high = load_row(panels, panel_offset + (2 * pair + 1) * PANEL_WIDTH) * scales
                store(token_pairs, pair * PANEL_WIDTH, round_to_int16_pairs(low, high))
            token_steps = squared_norms * inverse_norms * (1 / TOKEN_NORM)
            if not is_residual:
                token_steps = token_steps * invert_square_root(squared_norms * (1 / input_count) + epsilon)
        tile_weights = weight_pairs, tile * pair_count * TILE_ROWS
        multiply_tile((sums, 0), tile_weights, (1, TILE_ROWS), (token_pairs, 0), pair_count, False)
        for row in range(TILE_ROWS):
            feature = tile * TILE_ROWS + row
            offset = (task * TILE_ROWS + row) * PANEL_WIDTH
            y = load_row(sums, row * PANEL_WIDTH) * token_steps * weight_steps[feature] + bias[feature]
            if is_residual:
                y = y + load_row(output, offset)
            if has_gelu:
                y = _apply_gelu(y)
            store(output, offset, y)
