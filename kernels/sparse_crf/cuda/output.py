"""The last steps: slices the lattice at every unsettled pixel, and selects the labels at the result's size."""

from functools import partial

import triton
import triton.language as tl

from crispseg.kernels.lattice.cuda.hash_table import find_vertices
from crispseg.kernels.lattice.cuda.simplex import compute_corner
from crispseg.kernels.runtime.triton_launcher import TritonKernel
from crispseg.kernels.sparse_crf.cuda import records
from crispseg.kernels.sparse_crf.cuda.build import find_pixel_simplex, locate_hash_table
from crispseg.kernels.sparse_crf.cuda.candidates import (
    EMPTY_COLUMN,
    compute_bilinear_taps,
    count_pixel_blocks,
    load_candidates,
    locate_pixel_block,
    pack_candidate,
    store_candidates,
    unpack_candidate,
)
from crispseg.kernels.sparse_crf.cuda.iterate import get_normalization, load_term_gain
from crispseg.kernels.sparse_crf.cuda.records import (
    BILATERAL_D,
    BLOCK_SIZE,
    CANDIDATE_COUNT,
    COUNTER_COUNT,
    SPATIAL_D,
    assign_image,
    get_value_offset,
    load_counts,
    load_pair,
    load_pointer,
)


@triton.jit
def _unpack_candidates(candidates: tl.tuple) -> tl.tuple:
    """Return a tuple of the columns of `candidates`, and one of their scores."""
    columns: tl.tuple = ()
    scores: tl.tuple = ()
    for i in tl.static_range(CANDIDATE_COUNT):
        column, score = unpack_candidate(candidates[i])
        columns = columns + (column,)
        scores = scores + (score,)
    return columns, scores


@triton.jit
def _add_scaled(totals: tl.tuple, factor: tl.tensor, values: tl.tuple) -> tl.tuple:
    """Return `totals` + `factor` · `values` for each candidate."""
    sums: tl.tuple = ()
    for i in tl.static_range(CANDIDATE_COUNT):
        sums = sums + (totals[i] + factor * values[i],)
    return sums


@triton.jit
def _gather_columns(row_ptr: tl.tensor, columns: tl.tuple, mask: tl.tensor) -> tl.tuple:
    """Return each candidate's value in the row at `row_ptr`."""
    values: tl.tuple = ()
    for i in tl.static_range(CANDIDATE_COUNT):
        values = values + (tl.load(row_ptr + columns[i], mask & (columns[i] < EMPTY_COLUMN), 0).to(tl.float32),)
    return values


@partial(TritonKernel, enable_fp_fusion=False, num_stages=1)
def slice_pixels_kernel(
    table_ptr: tl.tensor,
    counters_ptr: tl.tensor,
    candidates_ptr: tl.tensor,  # (pixels, CANDIDATE_COUNT) updated, and then no longer sorted
    keys_ptr: tl.tensor,
    slot_vertices_ptr: tl.tensor,
    mass_ptr: tl.tensor,  # (vertices,) blurred
    values_ptr: tl.tensor,  # for each image, (its vertex count, its row width) blurred
    mean_columns_div_8: tl.int32,
    settled_margin: tl.float32,
) -> None:
    """Add both terms' messages to each unsettled pixel. A corner that no sample touches contributes nothing."""
    image, record_ptr, first_block, block_step = assign_image(table_ptr)
    counters_ptr += image * COUNTER_COUNT
    sample_count, _, row_width = load_counts(record_ptr, counters_ptr, mean_columns_div_8)
    if first_block == 0:
        has_overflowed = sample_count != tl.load(counters_ptr + records.SAMPLE_COUNT)
        tl.store(counters_ptr + records.HAS_OVERFLOWED, has_overflowed.to(tl.int64))
    candidates_ptr += tl.load(record_ptr + records.PIXEL_OFFSET) * CANDIDATE_COUNT
    mass_ptr += tl.load(record_ptr + records.VERTEX_OFFSET)
    values_ptr += get_value_offset(record_ptr, mean_columns_div_8)
    height, width = load_pair(record_ptr + records.GRID_SIZE)
    for block in range(first_block, tl.where(sample_count > 0, count_pixel_blocks(height, width), 0), block_step):
        y, x, mask = locate_pixel_block(block, height, width)
        pixel = y * width + x
        columns, scores = _unpack_candidates(load_candidates(candidates_ptr, pixel, mask))
        mask &= scores[0] - scores[1] < settled_margin
        if tl.max(mask.to(tl.int32)) > 0:
            for D in tl.static_range(SPATIAL_D, BILATERAL_D + 1, BILATERAL_D - SPATIAL_D):
                term_table_ptr, key, ranks, fractions, is_finite = find_pixel_simplex(
                    record_ptr, counters_ptr, pixel, mask, D
                )
                first_slot, slot_count = locate_hash_table(record_ptr, sample_count, D)
                sliced_mass = tl.zeros([BLOCK_SIZE], tl.float32)
                sliced = (sliced_mass, sliced_mass, sliced_mass, sliced_mass)
                for remainder in range(D + 1):
                    weight, key_step = compute_corner(term_table_ptr, ranks, fractions, is_finite, remainder, D)
                    vertex = find_vertices(keys_ptr + first_slot, slot_vertices_ptr + first_slot, slot_count, key, mask)
                    sliced_mass += weight * tl.load(mass_ptr + vertex, vertex >= 0, 0)
                    values = _gather_columns(values_ptr + vertex * row_width, columns, vertex >= 0)
                    sliced = _add_scaled(sliced, weight, values)
                    key += key_step
                scores = _add_scaled(scores, get_normalization(sliced_mass, D) * load_term_gain(record_ptr, D), sliced)
            candidates: tl.tuple = ()
            for i in tl.static_range(CANDIDATE_COUNT):
                candidates = candidates + (pack_candidate(columns[i], scores[i]),)
            store_candidates(candidates_ptr, pixel, candidates, mask)


@triton.jit
def _look_up_scores(candidates: tl.tuple, query_columns: tl.tuple) -> tl.tuple:
    """Return the score of each of `query_columns` in `candidates`, or their lowest score if it isn't among them."""
    columns, scores = _unpack_candidates(candidates)
    lowest_score = tl.minimum(tl.minimum(scores[0], scores[1]), tl.minimum(scores[2], scores[3]))
    found_scores: tl.tuple = ()
    for i in tl.static_range(CANDIDATE_COUNT):
        score = lowest_score
        for j in tl.static_range(CANDIDATE_COUNT):
            score = tl.where(columns[j] == query_columns[i], scores[j], score)
        found_scores = found_scores + (score,)
    return found_scores


@partial(TritonKernel, num_stages=1)
def write_labels_kernel(
    table_ptr: tl.tensor,
    column_labels_ptr: tl.tensor,  # (images, BLOCK_LABELS)
    candidates_ptr: tl.tensor,  # (pixels, CANDIDATE_COUNT)
    HAS_UINT16_LABELS: tl.constexpr,
    BLOCK_LABELS: tl.constexpr,
) -> None:
    """Interpolate the scores of the nearest pixel's candidates, and store the best one's label and its confidence."""
    image, record_ptr, first_block, block_step = assign_image(table_ptr)
    candidates_ptr += tl.load(record_ptr + records.PIXEL_OFFSET) * CANDIDATE_COUNT
    labels_ptr = load_pointer(record_ptr + records.LABELS_ADDRESS, tl.uint16 if HAS_UINT16_LABELS else tl.uint8)
    confidence_ptr = load_pointer(record_ptr + records.CONFIDENCE_ADDRESS, tl.uint8)
    needs_confidence = tl.load(record_ptr + records.CONFIDENCE_ADDRESS) != 0
    height, width = load_pair(record_ptr + records.GRID_SIZE)
    result_height, result_width = load_pair(record_ptr + records.RESULT_SIZE)
    for start in range(first_block * BLOCK_SIZE, result_height * result_width, block_step * BLOCK_SIZE):
        index = start + tl.arange(0, BLOCK_SIZE)
        mask = index < result_height * result_width
        y = index // result_width
        pixels, weights = compute_bilinear_taps(
            record_ptr + records.RESULT_TO_GRID, y, index - y * result_width, height, width
        )
        nearest_pixel = pixels[0]
        nearest_weight = weights[0]
        for tap in tl.static_range(1, 4):
            nearest_pixel = tl.where(weights[tap] > nearest_weight, pixels[tap], nearest_pixel)
            nearest_weight = tl.maximum(weights[tap], nearest_weight)
        columns, scores = _unpack_candidates(load_candidates(candidates_ptr, nearest_pixel, mask))
        if (result_height != height) | (result_width != width):
            zeros = tl.zeros([BLOCK_SIZE], tl.float32)
            scores = (zeros, zeros, zeros, zeros)
            for tap in tl.static_range(4):
                tap_scores = _look_up_scores(load_candidates(candidates_ptr, pixels[tap], mask), columns)
                scores = _add_scaled(scores, weights[tap], tap_scores)

        best_column = columns[0]
        best_score = scores[0]
        for i in tl.static_range(1, CANDIDATE_COUNT):
            best_column = tl.where(scores[i] > best_score, columns[i], best_column)
            best_score = tl.maximum(scores[i], best_score)
        label = tl.load(column_labels_ptr + image * BLOCK_LABELS + best_column, best_column < EMPTY_COLUMN, 0)
        tl.store(labels_ptr + index, label, mask)
        if needs_confidence:
            total = tl.zeros([BLOCK_SIZE], tl.float32)
            for i in tl.static_range(CANDIDATE_COUNT):
                total += tl.exp(scores[i] - best_score)
            tl.store(confidence_ptr + index, (255 / total + 0.5).to(tl.int32), mask)
