"""Reduces an image's scores to what mean field needs: its labels, each pixel's candidates, and its samples.

- A *column* is the index of a label among those that the image keeps.
- A *candidate* is one of a pixel's CANDIDATE_COUNT best labels, as an int32: its column in the high 16 bits, and its
  log-probability in the low 16 bits, as float16. A pixel's candidates start with the best.
- A *sample* is a pixel that mean field iterates on, and that stands for spacing² pixels. It is an int32: that spacing
  above PIXEL_BITS bits of the pixel's index.
"""

from functools import partial

import triton
import triton.language as tl

from crispseg.kernels.lattice.cuda.simplex import load_float
from crispseg.kernels.runtime.triton_launcher import TritonKernel
from crispseg.kernels.scores.cuda import compute_taps
from crispseg.kernels.sparse_crf.cuda import records
from crispseg.kernels.sparse_crf.cuda.records import (
    BLOCK_SIZE,
    CANDIDATE_COUNT,
    COUNTER_COUNT,
    assign_image,
    load_pair,
    load_pointer,
)

PIXEL_BITS = tl.constexpr(24)
PIXEL_MASK = tl.constexpr(2**24 - 1)
# A block of pixels is a rectangle of this width.
BLOCK_WIDTH = tl.constexpr(16)
# The score of an empty candidate, whose column is above any real one. Real scores are clamped to half of it.
EMPTY_SCORE = tl.constexpr(-60000.0)
EMPTY_COLUMN = tl.constexpr(0x7FF0)


@triton.jit
def pack_candidate(column: tl.tensor, score: tl.tensor) -> tl.tensor:
    """Return the candidate for `column` and `score`."""
    score_bits = tl.maximum(score, EMPTY_SCORE).to(tl.float16).to(tl.uint16, bitcast=True)
    return column << 16 | score_bits.to(tl.int32)


@triton.jit
def unpack_candidate(candidate: tl.tensor) -> tl.tuple:
    """Return the column and the float32 score of `candidate`."""
    return candidate >> 16, candidate.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def load_candidates(candidates_ptr: tl.tensor, pixel: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """Return the CANDIDATE_COUNT candidates of a block of pixels, each loaded by one 16-byte instruction."""
    pointers = candidates_ptr + pixel[:, None] * CANDIDATE_COUNT + tl.arange(0, CANDIDATE_COUNT)[None, :]
    even, odd = tl.split(tl.reshape(tl.load(pointers, mask[:, None], 0), [BLOCK_SIZE, 2, 2]))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth


@triton.jit
def store_candidates(candidates_ptr: tl.tensor, pixel: tl.tensor, candidates: tl.tuple, mask: tl.tensor) -> None:
    """Store what `load_candidates` returns."""
    pointers = candidates_ptr + pixel[:, None] * CANDIDATE_COUNT + tl.arange(0, CANDIDATE_COUNT)[None, :]
    joined = tl.join(tl.join(candidates[0], candidates[2]), tl.join(candidates[1], candidates[3]))
    tl.store(pointers, tl.reshape(joined, [BLOCK_SIZE, CANDIDATE_COUNT]), mask[:, None])


@triton.jit
def count_pixel_blocks(height: tl.tensor, width: tl.tensor) -> tl.tensor:
    """Return the number of blocks that cover a grid."""
    return tl.cdiv(height, BLOCK_SIZE // BLOCK_WIDTH) * tl.cdiv(width, BLOCK_WIDTH)


@triton.jit
def locate_pixel_block(block: tl.tensor, height: tl.tensor, width: tl.tensor) -> tl.tuple:
    """Return the y and x of each pixel in `block`, and the mask of those inside the grid."""
    blocks_per_row = tl.cdiv(width, BLOCK_WIDTH)
    y = block // blocks_per_row * (BLOCK_SIZE // BLOCK_WIDTH) + tl.arange(0, BLOCK_SIZE) // BLOCK_WIDTH
    x = block % blocks_per_row * BLOCK_WIDTH + tl.arange(0, BLOCK_SIZE) % BLOCK_WIDTH
    return y, x, (y < height) & (x < width)


@triton.jit
def compute_mapped_taps(mapping_ptr: tl.tensor, index: tl.tensor, source_length: tl.tensor) -> tl.tuple:
    """Return `compute_taps` for the step and the offset at `mapping_ptr`."""
    return compute_taps(
        index, load_float(mapping_ptr, tl.float32), load_float(mapping_ptr + 1, tl.float32), source_length
    )


@triton.jit
def compute_bilinear_taps(
    mapping_ptr: tl.tensor,  # a mapping in a record
    y: tl.tensor,
    x: tl.tensor,
    source_height: tl.tensor,
    source_width: tl.tensor,
) -> tl.tuple:
    """Return the indices of the four source pixels that each (y, x) interpolates, and their weights."""
    top, bottom, y_weight = compute_mapped_taps(mapping_ptr, y, source_height)
    left, right, x_weight = compute_mapped_taps(mapping_ptr + 2, x, source_width)
    top *= source_width
    bottom *= source_width
    indices = (top + left, top + right, bottom + left, bottom + right)
    weights = (
        (1 - y_weight) * (1 - x_weight),
        (1 - y_weight) * x_weight,
        y_weight * (1 - x_weight),
        y_weight * x_weight,
    )
    return indices, weights


@TritonKernel
def flag_labels_kernel(
    table_ptr: tl.tensor,
    flags_ptr: tl.tensor,  # out: (images, BLOCK_LABELS), prefilled with 0
    row_width: tl.int32,
    pruned_gap: tl.float32,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_LABELS: tl.constexpr,  # at least row_width
) -> None:
    """Flag the labels that `policy.select_labels` returns, for the scores that the grid covers."""
    image, record_ptr, first_block, block_step = assign_image(table_ptr)
    scores_ptr = load_pointer(record_ptr + records.SCORES_ADDRESS, tl.float16)
    height, width = load_pair(record_ptr + records.GRID_SIZE)
    scores_height, scores_width = load_pair(record_ptr + records.SCORES_SIZE)
    top, _, _ = compute_mapped_taps(record_ptr + records.GRID_TO_SCORES, 0, scores_height)
    _, bottom, _ = compute_mapped_taps(record_ptr + records.GRID_TO_SCORES, height - 1, scores_height)
    left, _, _ = compute_mapped_taps(record_ptr + records.GRID_TO_SCORES + 2, 0, scores_width)
    _, right, _ = compute_mapped_taps(record_ptr + records.GRID_TO_SCORES + 2, width - 1, scores_width)
    covered_width = right - left + 1
    row_count = (bottom - top + 1) * covered_width
    label = tl.arange(0, BLOCK_LABELS)
    for start in range(first_block * BLOCK_ROWS, row_count, block_step * BLOCK_ROWS):
        index = start + tl.arange(0, BLOCK_ROWS)
        row = ((top + index // covered_width) * scores_width + left + index % covered_width).to(tl.int64)
        mask = (index < row_count)[:, None] & (label < row_width)[None, :]
        scores = tl.load(scores_ptr + row[:, None] * row_width + label[None, :], mask, float("-inf")).to(tl.float32)
        is_near = scores > tl.max(scores, 1)[:, None] - pruned_gap
        tl.store(flags_ptr + image * BLOCK_LABELS + label, 1, tl.max(is_near.to(tl.int32), 0) > 0)


@TritonKernel
def list_labels_kernel(
    table_ptr: tl.tensor,
    flags_ptr: tl.tensor,  # (images, BLOCK_LABELS)
    column_labels_ptr: tl.tensor,  # out: (images, BLOCK_LABELS) each column's label, prefilled with 0
    counters_ptr: tl.tensor,
    group_width: tl.int32,  # a vertex's row is padded to a multiple of this
    BLOCK_LABELS: tl.constexpr,
) -> None:
    """Number the flagged labels. Scores that are all NaN flag none, and get label 0."""
    image, _, first_block, _ = assign_image(table_ptr)
    if first_block == 0:
        label = tl.arange(0, BLOCK_LABELS)
        flag = tl.load(flags_ptr + image * BLOCK_LABELS + label)
        tl.store(column_labels_ptr + image * BLOCK_LABELS + tl.cumsum(flag, 0) - 1, label, flag > 0)
        column_count = tl.maximum(tl.sum(flag), 1)
        counters_ptr += image * COUNTER_COUNT
        tl.store(counters_ptr + records.COLUMN_COUNT, column_count)
        tl.store(counters_ptr + records.ROW_WIDTH, tl.cdiv(column_count, group_width) * group_width)


@triton.jit
def _insert_candidate(columns: tl.tuple, scores: tl.tuple, column: tl.tensor, score: tl.tensor) -> tl.tuple:
    """Return the best CANDIDATE_COUNT of the sorted candidates and a new one. The earlier wins a tie."""
    sorted_columns: tl.tuple = ()
    sorted_scores: tl.tuple = ()
    for i in tl.static_range(CANDIDATE_COUNT):
        is_better = score > scores[i]
        sorted_columns = sorted_columns + (tl.where(is_better, column, columns[i]),)
        sorted_scores = sorted_scores + (tl.where(is_better, score, scores[i]),)
        column = tl.where(is_better, columns[i], column)
        score = tl.where(is_better, scores[i], score)
    return sorted_columns, sorted_scores


@triton.jit
def _is_thin(
    record_ptr: tl.tensor,
    y: tl.tensor,
    x: tl.tensor,
    distance: tl.tensor,
    mask: tl.tensor,
) -> tl.tensor:
    """Return whether each pixel's color differs from both that are `distance` away, along either axis."""
    guide_ptr = load_pointer(record_ptr + records.GUIDE_ADDRESS, tl.uint8)
    pixel_stride, channel_stride = load_pair(record_ptr + records.GUIDE_STRIDES)
    height, width = load_pair(record_ptr + records.GRID_SIZE)
    pixel_ptr = guide_ptr + (y * width + x) * pixel_stride
    # At the border, the inner side stands for both.
    steps = (
        tl.where(x >= distance, -distance, distance),
        tl.where(x + distance < width, distance, -distance),
        tl.where(y >= distance, -distance, distance) * width,
        tl.where(y + distance < height, distance, -distance) * width,
    )
    contrasts: tl.tuple = ()
    for side in tl.static_range(4):
        contrast = tl.zeros([BLOCK_SIZE], tl.int32)
        for channel in tl.static_range(3):
            value = tl.load(pixel_ptr + channel * channel_stride, mask, 0).to(tl.int32)
            side_value = tl.load(pixel_ptr + channel * channel_stride + steps[side] * pixel_stride, mask, 0)
            contrast = tl.maximum(contrast, tl.abs(value - side_value.to(tl.int32)))
        contrasts = contrasts + (contrast,)
    contrast = tl.maximum(tl.minimum(contrasts[0], contrasts[1]), tl.minimum(contrasts[2], contrasts[3]))
    return contrast > load_float(record_ptr + records.THIN_CONTRAST, tl.float32)


@partial(TritonKernel, num_stages=1)
def rank_labels_kernel(
    table_ptr: tl.tensor,
    column_labels_ptr: tl.tensor,  # (images, BLOCK_LABELS)
    candidates_ptr: tl.tensor,  # out: (pixels, CANDIDATE_COUNT)
    samples_ptr: tl.tensor,  # out: (samples,)
    counters_ptr: tl.tensor,
    row_width: tl.int32,
    settled_margin: tl.float32,
    BLOCK_LABELS: tl.constexpr,
) -> None:
    """Interpolate each pixel's scores, store its candidates, and list it if it is a sample."""
    image, record_ptr, first_block, block_step = assign_image(table_ptr)
    counters_ptr += image * COUNTER_COUNT
    column_labels_ptr += image * BLOCK_LABELS
    candidates_ptr += tl.load(record_ptr + records.PIXEL_OFFSET) * CANDIDATE_COUNT
    samples_ptr += tl.load(record_ptr + records.SAMPLE_OFFSET)
    scores_ptr = load_pointer(record_ptr + records.SCORES_ADDRESS, tl.float16)
    height, width = load_pair(record_ptr + records.GRID_SIZE)
    scores_height, scores_width = load_pair(record_ptr + records.SCORES_SIZE)
    unsettled_spacing, settled_spacing = load_pair(record_ptr + records.SPACINGS)
    column_count = tl.load(counters_ptr + records.COLUMN_COUNT).to(tl.int32)
    for block in range(first_block, count_pixel_blocks(height, width), block_step):
        y, x, mask = locate_pixel_block(block, height, width)
        rows, weights = compute_bilinear_taps(record_ptr + records.GRID_TO_SCORES, y, x, scores_height, scores_width)
        zeros = tl.zeros([BLOCK_SIZE], tl.int32)
        empty = tl.full([BLOCK_SIZE], EMPTY_SCORE, tl.float32)
        columns = (zeros + EMPTY_COLUMN, zeros + EMPTY_COLUMN + 1, zeros + EMPTY_COLUMN + 2, zeros + EMPTY_COLUMN + 3)
        scores = (empty, empty, empty, empty)
        total = tl.zeros([BLOCK_SIZE], tl.float32)  # of exp(score - best score)
        for column in tl.range(column_count, loop_unroll_factor=4):
            label_ptr = scores_ptr + tl.load(column_labels_ptr + column)
            score = tl.zeros([BLOCK_SIZE], tl.float32)
            for tap in tl.static_range(4):
                tap_score = tl.load(label_ptr + rows[tap].to(tl.int64) * row_width).to(tl.float32)
                score += weights[tap] * tl.where(tap_score > EMPTY_SCORE / 2, tap_score, EMPTY_SCORE / 2)
            ratio = tl.exp(-tl.abs(score - scores[0]))
            total = tl.where(score > scores[0], total * ratio + 1, total + ratio)
            columns, scores = _insert_candidate(columns, scores, zeros + column, score)

        # A settled pixel is never sliced. Its neighbors would support its label, so it gets that support here.
        is_settled = scores[0] - scores[1] >= settled_margin
        log_total = scores[0] + tl.log(total)
        best_score = scores[0] - log_total + tl.where(is_settled, settled_margin, 0)
        candidates: tl.tuple = (pack_candidate(columns[0], best_score),)
        for i in tl.static_range(1, CANDIDATE_COUNT):
            score = tl.where(columns[i] < EMPTY_COLUMN, scores[i] - log_total, EMPTY_SCORE)
            candidates = candidates + (pack_candidate(columns[i], score),)
        pixel = y * width + x
        store_candidates(candidates_ptr, pixel, candidates, mask)

        spacing = tl.where(is_settled, settled_spacing, unsettled_spacing)
        if tl.min(tl.where(mask, is_settled.to(tl.int32), 1)) == 0:
            is_thin = _is_thin(record_ptr, y, x, unsettled_spacing - 1, mask & ~is_settled)
            spacing = tl.where(is_thin, 1, spacing)
        is_sample = mask & (y % spacing == spacing // 2) & (x % spacing == spacing // 2)
        sample_count = tl.sum(is_sample.to(tl.int32)).to(tl.int64)
        first_sample = tl.atomic_add(counters_ptr + records.SAMPLE_COUNT, sample_count, sem="relaxed")
        sample = first_sample + tl.cumsum(is_sample.to(tl.int32), 0) - 1
        has_capacity = sample < tl.load(record_ptr + records.SAMPLE_CAPACITY)
        tl.store(samples_ptr + sample, spacing << PIXEL_BITS | pixel, is_sample & has_capacity)
