"""Self-attention in Triton, for float16.

A program holds one block of one head's queries, and visits the keys a block at a time, as in FlashAttention-2 (Dao
2023, algorithm 1). For each query it keeps the sum of exp(score - shift), and the sum of the values with those weights.

Any shift gives the same softmax, as long as the weights fit in float16. A query's highest score is nearly always close
to the highest within its own block of tokens, so the shift is taken from there and stays constant. Only a program whose
weights overflow starts again with the running maximum as the shift, which costs a reduction and a rescaling each step.
"""

import math
from functools import partial

import triton
import triton.language as tl
from torch import Tensor

from crispseg.kernels.runtime.triton_launcher import TritonKernel, ceil_div

BLOCK_TOKENS = tl.constexpr(64)
# The best key of the queries' own block gets the weight 2^-SHIFT_MARGIN, which is far above float16's subnormals.
SHIFT_MARGIN = tl.constexpr(5)
MAX_WEIGHT_SUM = tl.constexpr(60000)  # no weight overflows float16 if their sum is below this


@triton.jit
def _accumulate_keys(
    state: tl.tuple,  # for each query: the weighted sum of values, the sum of weights, the shift
    queries: tl.tensor,  # (BLOCK_TOKENS, HEAD_WIDTH)
    key_ptrs: tl.tensor,  # (BLOCK_TOKENS, HEAD_WIDTH)
    key_mask: tl.tensor,  # (BLOCK_TOKENS,), or None for a full block
    scale: tl.tensor,
    WIDTH: tl.constexpr,  # the elements from a key to its value
    UPDATES_SHIFT: tl.constexpr,
) -> tl.tuple:
    """Return `state` with one more block of keys and values included."""
    value_sum, weight_sum, shift = state
    if key_mask is None:
        scores = tl.dot(queries, tl.trans(tl.load(key_ptrs)))
        values = tl.load(key_ptrs + WIDTH)
    else:
        scores = tl.dot(queries, tl.trans(tl.load(key_ptrs, key_mask[:, None], 0)))
        values = tl.load(key_ptrs + WIDTH, key_mask[:, None], 0)
        scores = tl.where(key_mask[None, :], scores, float("-inf"))
    if UPDATES_SHIFT:
        new_shift = tl.maximum(shift, tl.max(scores, 1) * scale)
        correction = tl.exp2(shift - new_shift)
        value_sum *= correction[:, None]
        weight_sum *= correction
        shift = new_shift
    weights = tl.exp2(scores * scale - shift[:, None])
    weight_sum += tl.sum(weights, 1)
    return tl.dot(weights.to(tl.float16), values, value_sum), weight_sum, shift


@triton.jit
def _attend_to_all_keys(
    queries: tl.tensor,
    key_ptrs: tl.tensor,  # of the first block
    token_count: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    WIDTH: tl.constexpr,
    UPDATES_SHIFT: tl.constexpr,
) -> tl.tuple:
    """Return each query's weighted sum of values, and its sum of weights."""
    value_sum = tl.zeros(queries.shape, tl.float32)
    weight_sum = tl.zeros([BLOCK_TOKENS], tl.float32)
    # Only the last block of keys needs a mask.
    last_start = (token_count - 1) // BLOCK_TOKENS * BLOCK_TOKENS
    for start in range(0, last_start, BLOCK_TOKENS):
        value_sum, weight_sum, shift = _accumulate_keys(
            (value_sum, weight_sum, shift), queries, key_ptrs + start * (3 * WIDTH), None, scale, WIDTH, UPDATES_SHIFT
        )
    last_key_ptrs = key_ptrs + last_start * (3 * WIDTH)
    key_mask = last_start + tl.arange(0, BLOCK_TOKENS) < token_count
    value_sum, weight_sum, _ = _accumulate_keys(
        (value_sum, weight_sum, shift), queries, last_key_ptrs, key_mask, scale, WIDTH, UPDATES_SHIFT
    )
    return value_sum, weight_sum


# With 128 registers a thread, four programs fit on a multiprocessor.
@partial(TritonKernel, num_stages=3, maxnreg=128)
def _attention_kernel(
    qkv_ptr: tl.tensor,  # (B, token_count, 3, HEAD_COUNT, HEAD_WIDTH)
    output_ptr: tl.tensor,  # (B, token_count, HEAD_COUNT·HEAD_WIDTH)
    token_count: tl.int32,
    scale: tl.float32,  # log₂e / √HEAD_WIDTH, since the softmax uses exp2
    HEAD_COUNT: tl.constexpr,
    HEAD_WIDTH: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = HEAD_COUNT * HEAD_WIDTH
    block_count = tl.cdiv(token_count, BLOCK_TOKENS)
    image = (tl.program_id(0) // block_count // HEAD_COUNT).to(tl.int64)
    head = tl.program_id(0) // block_count % HEAD_COUNT
    token = (tl.program_id(0) % block_count * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS))[:, None]
    column = tl.arange(0, HEAD_WIDTH)[None, :]
    head_ptr = qkv_ptr + image * token_count * (3 * WIDTH) + head * HEAD_WIDTH
    query_ptrs = head_ptr + (tl.minimum(token, token_count - 1) * (3 * WIDTH) + column)
    queries = tl.load(query_ptrs)
    key_ptrs = head_ptr + WIDTH + (tl.arange(0, BLOCK_TOKENS)[:, None] * (3 * WIDTH) + column)

    own_max_score = tl.max(tl.dot(queries, tl.trans(tl.load(query_ptrs + WIDTH))), 1) * scale
    value_sum, weight_sum = _attend_to_all_keys(
        queries, key_ptrs, token_count, scale, own_max_score + SHIFT_MARGIN, WIDTH, False
    )
    if tl.max(weight_sum) > MAX_WEIGHT_SUM:
        lowest_shift = tl.full([BLOCK_TOKENS], float("-inf"), tl.float32)
        value_sum, weight_sum = _attend_to_all_keys(queries, key_ptrs, token_count, scale, lowest_shift, WIDTH, True)
    output_ptrs = output_ptr + image * token_count * WIDTH + head * HEAD_WIDTH + (token * WIDTH + column)
    tl.store(output_ptrs, value_sum * (1 / weight_sum)[:, None], token < token_count)


def compute_attention(qkv: Tensor) -> Tensor:
    batch_size, token_count, _, head_count, head_width = qkv.shape
    output = qkv.new_empty(batch_size, token_count, head_count * head_width)
    scale = math.log2(math.e) / math.sqrt(head_width)
    program_count = batch_size * head_count * ceil_div(token_count, BLOCK_TOKENS.value)
    _attention_kernel(program_count, qkv, output, token_count, scale, head_count, head_width)
    return output
