"""Self-attention on panels, in float32, with the online softmax of FlashAttention-2 (Dao 2023)."""

import numpy as np

from crispseg.kernels.runtime.numba_parallel import ParallelKernel
from crispseg.kernels.runtime.numba_simd import exp, maximum, store
from crispseg.kernels.transformer.cpu.panel import (
    PANEL_WIDTH,
    TILE_ROWS,
    allocate_rows,
    fill_row,
    invert_square_root,
    load_row,
    multiply_tile,
)
from crispseg.kernels.transformer.weights import HEAD_WIDTH


@ParallelKernel
def attention_kernel(
    start: int,
    stop: int,
    qkv: np.ndarray,  # (panel_count, 3·width, PANEL_WIDTH)
    output: np.ndarray,  # (panel_count, width, PANEL_WIDTH)
    token_count: int,
) -> None:
    """A task is one head of one panel of queries. It visits that head's keys a panel at a time."""
    panel_count, width, _ = output.shape
    panel_size = width * PANEL_WIDTH
    scores = allocate_rows(PANEL_WIDTH)  # a row for each key
    for task in range(start, stop):
        head_offset = task // panel_count * HEAD_WIDTH * PANEL_WIDTH
        query_panel = task % panel_count
        queries = qkv, 3 * query_panel * panel_size + head_offset
        output_offset = query_panel * panel_size + head_offset
        max_scores = fill_row(-np.inf)
        weight_sums = fill_row(0)
        for panel in range(panel_count):
            key_count = min(PANEL_WIDTH, token_count - panel * PANEL_WIDTH)
            key_offset = (3 * panel + 1) * panel_size + head_offset
            for key in range(0, key_count, TILE_ROWS):
                keys = qkv, key_offset + key
                multiply_tile((scores, key * PANEL_WIDTH), keys, (1, PANEL_WIDTH), queries, HEAD_WIDTH, False)

            previous_max_scores = max_scores
            for key in range(key_count):
                max_scores = maximum(max_scores, load_row(scores, key * PANEL_WIDTH))
            corrections = exp(previous_max_scores - max_scores)
            weight_sums = weight_sums * corrections
            for key in range(key_count):
                weights = exp(load_row(scores, key * PANEL_WIDTH) - max_scores)
                store(scores, key * PANEL_WIDTH, weights)
                weight_sums = weight_sums + weights

            for feature in range(0, HEAD_WIDTH, TILE_ROWS):
                tile_offset = output_offset + feature * PANEL_WIDTH
                if panel > 0:
                    for offset in range(tile_offset, tile_offset + TILE_ROWS * PANEL_WIDTH, PANEL_WIDTH):
                        store(output, offset, load_row(output, offset) * corrections)
                values = qkv, key_offset + panel_size + feature * PANEL_WIDTH
                multiply_tile((output, tile_offset), values, (PANEL_WIDTH, 1), (scores, 0), key_count, panel > 0)
        inverse_sums = invert_square_root(weight_sums * weight_sums)
        for offset in range(output_offset, output_offset + HEAD_WIDTH * PANEL_WIDTH, PANEL_WIDTH):
            store(output, offset, load_row(output, offset) * inverse_sums)
