"""One mean-field iteration on the samples: slice, softmax and splat, then blur, then the label matrices.

The splat's sums persist between iterations. A sample adds only the change in its probabilities, so once it has
converged it adds nothing.
"""

from functools import partial

import triton
import triton.language as tl

from crispseg.kernels.lattice.cuda.blur import gather_blurred
from crispseg.kernels.lattice.cuda.simplex import OUTPUT_WEIGHT, get_slice_gain, load_float
from crispseg.kernels.runtime.triton_launcher import TritonKernel
from crispseg.kernels.sparse_crf.cuda import records
from crispseg.kernels.sparse_crf.cuda.build import locate_term
from crispseg.kernels.sparse_crf.cuda.candidates import EMPTY_COLUMN, PIXEL_BITS, PIXEL_MASK, unpack_candidate
from crispseg.kernels.sparse_crf.cuda.records import (
    BILATERAL_D,
    BLOCK_SIZE,
    CANDIDATE_COUNT,
    CORNER_COUNT,
    COUNTER_COUNT,
    SPATIAL_D,
    assign_image,
    get_value_offset,
    load_counts,
)

AXES_PER_LAUNCH = tl.constexpr(2)


@triton.jit
def get_normalization(sliced_mass: tl.tensor, D: tl.constexpr) -> tl.tensor:
    """Return n^-½ for the density n of each point in the term with D features."""
    return tl.rsqrt(tl.maximum(sliced_mass * get_slice_gain(D), 1e-12))


@triton.jit
def load_term_gain(record_ptr: tl.tensor, D: tl.constexpr) -> tl.tensor:
    """Return the factor on the normalized slice of the term with D features."""
    _, term_record_ptr = locate_term(record_ptr, D)
    return load_float(term_record_ptr + OUTPUT_WEIGHT, tl.float32) * get_slice_gain(D)


@triton.jit
def _compute_softmax(scores: tl.tensor, log_probabilities: tl.tensor) -> tl.tensor:
    """Return the softmax of each sample's adjacent `scores`. The labels that aren't candidates keep their own score."""
    scores = tl.reshape(scores, [BLOCK_SIZE // CANDIDATE_COUNT, CANDIDATE_COUNT])
    other_probability = tl.maximum(1 - tl.sum(tl.reshape(tl.exp(log_probabilities), scores.shape), 1), 0)
    max_score = tl.max(scores, 1)
    exponentials = tl.exp(scores - max_score[:, None])
    total = tl.sum(exponentials, 1) + other_probability * tl.exp(-max_score)
    return tl.reshape(exponentials / total[:, None], [BLOCK_SIZE])


@partial(TritonKernel, num_stages=1)
def update_samples_kernel(
    table_ptr: tl.tensor,
    counters_ptr: tl.tensor,
    candidates_ptr: tl.tensor,  # (pixels, CANDIDATE_COUNT)
    samples_ptr: tl.tensor,  # (samples,)
    corner_vertices_ptr: tl.tensor,  # for each image, (CORNER_COUNT, its sample count)
    corner_weights_ptr: tl.tensor,  # the same shape; the first iteration folds the normalization into them
    splatted_ptr: tl.tensor,  # (samples, CANDIDATE_COUNT) the probabilities that the sums hold, updated
    sums_ptr: tl.tensor,  # for each image, (its vertex count, its row width) added to
    values_ptr: tl.tensor,  # the blurred sums; in the first iteration, the blurred mass
    mean_columns_div_8: tl.int32,
    min_probability_change: tl.float32,
    IS_FIRST: tl.constexpr,
) -> None:
    """Slice, take the softmax, and splat. Adjacent threads hold one sample's candidates, so they share a cache line."""
    image, record_ptr, first_block, block_step = assign_image(table_ptr)
    sample_count, _, row_width = load_counts(record_ptr, counters_ptr + image * COUNTER_COUNT, mean_columns_div_8)
    sample_offset = tl.load(record_ptr + records.SAMPLE_OFFSET)
    value_offset = get_value_offset(record_ptr, mean_columns_div_8)
    candidates_ptr += tl.load(record_ptr + records.PIXEL_OFFSET) * CANDIDATE_COUNT
    samples_ptr += sample_offset
    corner_vertices_ptr += sample_offset * CORNER_COUNT
    corner_weights_ptr += sample_offset * CORNER_COUNT
    splatted_ptr += sample_offset * CANDIDATE_COUNT
    sums_ptr += value_offset
    values_ptr += tl.load(record_ptr + records.VERTEX_OFFSET) if IS_FIRST else value_offset
    for start in range(first_block * BLOCK_SIZE, sample_count * CANDIDATE_COUNT, block_step * BLOCK_SIZE):
        index = start + tl.arange(0, BLOCK_SIZE)
        sample = index // CANDIDATE_COUNT
        mask = sample < sample_count
        packed_sample = tl.load(samples_ptr + sample, mask, 0)
        candidate_index = (packed_sample & PIXEL_MASK) * CANDIDATE_COUNT + index % CANDIDATE_COUNT
        column, log_probability = unpack_candidate(tl.load(candidates_ptr + candidate_index, mask, 0))
        is_candidate = mask & (column < EMPTY_COLUMN)

        score = log_probability
        vertices: tl.tuple = ()
        weights: tl.tuple = ()
        for D in tl.static_range(SPATIAL_D, BILATERAL_D + 1, BILATERAL_D - SPATIAL_D):
            sliced = tl.zeros([BLOCK_SIZE], tl.float32)
            term_weights: tl.tuple = ()
            for remainder in tl.static_range(D + 1):
                entry = (remainder if D == SPATIAL_D else SPATIAL_D + 1 + remainder) * sample_count + sample
                vertex = tl.load(corner_vertices_ptr + entry, mask, 0)
                weight = tl.load(corner_weights_ptr + entry, mask, 0).to(tl.float32)
                if IS_FIRST:
                    sliced += weight * tl.load(values_ptr + vertex, weight > 0, 0)
                else:
                    value_ptr = values_ptr + vertex * row_width + column
                    sliced += weight * tl.load(value_ptr, is_candidate & (weight > 0), 0).to(tl.float32)
                vertices = vertices + (vertex,)
                term_weights = term_weights + (weight,)
            if not IS_FIRST:
                score += sliced * load_term_gain(record_ptr, D)
            for remainder in tl.static_range(D + 1):
                weights = weights + (term_weights[remainder] * (get_normalization(sliced, D) if IS_FIRST else 1),)

        probability = _compute_softmax(score, log_probability)
        change = probability
        if IS_FIRST:
            tl.debug_barrier()  # each thread overwrites weights that its sample's other threads have read
            for corner in tl.static_range(CORNER_COUNT):
                is_writer = mask & (index % CANDIDATE_COUNT == 0)
                tl.store(corner_weights_ptr + corner * sample_count + sample, weights[corner], is_writer)
        else:
            change -= tl.load(splatted_ptr + index, mask, 0).to(tl.float32)
        has_changed = is_candidate & (tl.abs(change) > min_probability_change)
        tl.store(splatted_ptr + index, tl.where(has_changed, probability, 0), mask if IS_FIRST else has_changed)
        spacing = packed_sample >> PIXEL_BITS
        change *= spacing * spacing
        for corner in tl.static_range(CORNER_COUNT):
            sum_ptr = sums_ptr + vertices[corner] * row_width + column
            tl.atomic_add(sum_ptr, change * weights[corner], has_changed & (weights[corner] > 0), sem="relaxed")


@partial(TritonKernel, num_stages=1)
def blur_vertices_kernel(
    table_ptr: tl.tensor,
    counters_ptr: tl.tensor,
    neighbors_ptr: tl.tensor,
    values_ptr: tl.tensor,  # for each image, (its vertex count, its row width); or the mass
    out_ptr: tl.tensor,  # the same shape
    mean_columns_div_8: tl.int32,
    last_axis: tl.int32,
    BLOCK_COLUMNS: tl.constexpr,  # the width that rows are padded to a multiple of, or 1 for the mass
) -> None:
    """Blur along the AXES_PER_LAUNCH axes that end with `last_axis`."""
    image, record_ptr, first_block, block_step = assign_image(table_ptr)
    _, vertex_count, row_width = load_counts(record_ptr, counters_ptr + image * COUNTER_COUNT, mean_columns_div_8)
    vertex_offset = tl.load(record_ptr + records.VERTEX_OFFSET)
    pairs_ptr = neighbors_ptr.to(tl.pointer_type(tl.int64)) + vertex_offset * (BILATERAL_D + 1)
    if BLOCK_COLUMNS == 1:
        offset = vertex_offset
        groups_per_row = 1
    else:
        offset = get_value_offset(record_ptr, mean_columns_div_8)
        groups_per_row = row_width // BLOCK_COLUMNS
    group_count = vertex_count * groups_per_row
    column = tl.arange(0, BLOCK_COLUMNS)[None, :]
    for start in range(first_block * BLOCK_SIZE, group_count, block_step * BLOCK_SIZE):
        group = start + tl.arange(0, BLOCK_SIZE)  # of BLOCK_COLUMNS adjacent values
        mask = group < group_count
        blurred = gather_blurred(
            values_ptr + offset + (group % groups_per_row * BLOCK_COLUMNS)[:, None] + column,
            groups_per_row * BLOCK_COLUMNS,
            column >= 0,
            pairs_ptr + last_axis * vertex_count,
            -vertex_count,
            tl.where(mask, group // groups_per_row, -1),
            AXES_PER_LAUNCH,
        )
        tl.store(out_ptr + offset + (group * BLOCK_COLUMNS)[:, None] + column, blurred, mask[:, None])


@partial(TritonKernel, num_stages=1)
def mix_labels_kernel(
    table_ptr: tl.tensor,
    counters_ptr: tl.tensor,
    column_labels_ptr: tl.tensor,  # (images, BLOCK_LABELS)
    matrices_ptr: tl.tensor,  # (2, matrix_width, matrix_width), from `pad_matrices`
    values_ptr: tl.tensor,  # for each image, (its vertex count, its row width)
    out_ptr: tl.tensor,  # the same shape
    mean_columns_div_8: tl.int32,
    matrix_width: tl.int32,
    BLOCK_LABELS: tl.constexpr,
) -> None:
    """Multiply each vertex's row by its term's label compatibility matrix, restricted to the image's labels."""
    image, record_ptr, first_block, block_step = assign_image(table_ptr)
    counters_ptr += image * COUNTER_COUNT
    column_labels_ptr += image * BLOCK_LABELS
    _, vertex_count, row_width = load_counts(record_ptr, counters_ptr, mean_columns_div_8)
    spatial_count = tl.load(counters_ptr + records.VERTEX_COUNTS)
    column_count = tl.load(counters_ptr + records.COLUMN_COUNT).to(tl.int32)
    offset = get_value_offset(record_ptr, mean_columns_div_8)
    for start in range(first_block * BLOCK_SIZE, vertex_count * column_count, block_step * BLOCK_SIZE):
        index = start + tl.arange(0, BLOCK_SIZE)
        vertex = index // column_count
        column = index % column_count
        mask = vertex < vertex_count
        matrix_row = tl.where(vertex < spatial_count, 0, matrix_width) + tl.load(column_labels_ptr + column)
        row_offset = offset + vertex * row_width
        total = tl.zeros([BLOCK_SIZE], tl.float32)
        for source_column in range(column_count):
            factor = tl.load(matrices_ptr + matrix_row * matrix_width + tl.load(column_labels_ptr + source_column))
            total += factor.to(tl.float32) * tl.load(values_ptr + row_offset + source_column, mask, 0).to(tl.float32)
        tl.store(out_ptr + row_offset + column, total, mask)
