"""Builds each image's lattice on its samples, with the exact lattice's simplex search and hash table.

An image has a hash table for each term, and numbers its spatial vertices before its bilateral ones.
The spatial Gaussian is narrow, so its lattice covers only the unsettled samples. Settled ones splat to it where they
touch it.
"""

from functools import partial

import triton
import triton.language as tl

from crispseg.kernels.lattice.cuda.hash_table import find_vertices, insert_keys
from crispseg.kernels.lattice.cuda.simplex import compute_corner, find_simplex, locate_image_record
from crispseg.kernels.runtime.triton_launcher import TritonKernel
from crispseg.kernels.sparse_crf.cuda import records
from crispseg.kernels.sparse_crf.cuda.candidates import PIXEL_BITS, PIXEL_MASK
from crispseg.kernels.sparse_crf.cuda.records import (
    BILATERAL_D,
    BLOCK_SIZE,
    CORNER_COUNT,
    COUNTER_COUNT,
    SLOTS_PER_SAMPLE,
    SPATIAL_D,
    assign_image,
    get_value_offset,
    load_counts,
    load_pair,
    load_pointer,
    load_sample_count,
)

FILL_BLOCK_SIZE = tl.constexpr(1024)


@triton.jit
def locate_term(record_ptr: tl.tensor, D: tl.constexpr) -> tl.tuple:
    """Return the table of the term with D features, and the image's record in that table."""
    term_table_ptr = record_ptr + (records.SPATIAL_TABLE if D == SPATIAL_D else records.BILATERAL_TABLE)
    return term_table_ptr, locate_image_record(term_table_ptr, tl.zeros([], tl.int32), SPATIAL_D, D)


@triton.jit
def find_pixel_simplex(
    record_ptr: tl.tensor,
    counters_ptr: tl.tensor,  # the image's
    pixel: tl.tensor,
    mask: tl.tensor,
    D: tl.constexpr,
) -> tl.tuple:
    """Return the table of the term with D features, and then the results of `find_simplex` for `pixel`."""
    term_table_ptr, term_record_ptr = locate_term(record_ptr, D)
    pixel_stride, channel_stride = load_pair(record_ptr + records.GUIDE_STRIDES)
    key, ranks, fractions, is_finite = find_simplex(
        term_table_ptr,
        term_record_ptr,
        pixel,
        mask,
        load_pointer(record_ptr + records.GUIDE_ADDRESS, tl.uint8),
        counters_ptr + records.RANGE_ERROR,
        pixel_stride,
        channel_stride,
        tl.float32,
        SPATIAL_D,
        D,
    )
    return term_table_ptr, key, ranks, fractions, is_finite


@triton.jit
def locate_hash_table(record_ptr: tl.tensor, sample_count: tl.tensor, D: tl.constexpr) -> tl.tuple:
    """Return the first slot and the slot count of the image's hash table for the term with D features."""
    first_slot = tl.load(record_ptr + records.SAMPLE_OFFSET) * SLOTS_PER_SAMPLE
    if D == BILATERAL_D:
        first_slot += sample_count * (SPATIAL_D + 2)
    return first_slot, sample_count.to(tl.int64) * (D + 2)


@triton.jit
def _fill_range(
    values_ptr: tl.tensor, count: tl.tensor, first_block: tl.tensor, block_step: tl.tensor, VALUE: tl.constexpr
) -> None:
    for block in range(first_block, tl.cdiv(count, FILL_BLOCK_SIZE).to(tl.int32), block_step):
        index = block * FILL_BLOCK_SIZE + tl.arange(0, FILL_BLOCK_SIZE)
        tl.store(values_ptr + index, VALUE, index < count)


@TritonKernel
def clear_lattice_kernel(
    table_ptr: tl.tensor, counters_ptr: tl.tensor, keys_ptr: tl.tensor, mass_ptr: tl.tensor
) -> None:
    """Empty each image's hash tables, and set its mass to zero."""
    image, record_ptr, first_block, block_step = assign_image(table_ptr)
    sample_count = load_sample_count(record_ptr, counters_ptr + image * COUNTER_COUNT)
    first_slot, _ = locate_hash_table(record_ptr, sample_count, SPATIAL_D)
    _fill_range(keys_ptr + first_slot, sample_count * SLOTS_PER_SAMPLE, first_block, block_step, 0)
    mass_ptr += tl.load(record_ptr + records.VERTEX_OFFSET)
    _fill_range(mass_ptr, tl.load(record_ptr + records.VERTEX_CAPACITY), first_block, block_step, 0)


@partial(TritonKernel, enable_fp_fusion=False, num_stages=1)
def insert_vertices_kernel(
    table_ptr: tl.tensor,
    counters_ptr: tl.tensor,
    samples_ptr: tl.tensor,  # (samples,)
    keys_ptr: tl.tensor,  # (samples · SLOTS_PER_SAMPLE,)
    slot_vertices_ptr: tl.tensor,  # the same shape
    vertex_slots_ptr: tl.tensor,  # (samples · CORNER_COUNT,)
    D: tl.constexpr,
) -> None:
    """Insert the corners of each sample's simplex in the term with D features. The spatial term must come first."""
    image, record_ptr, first_block, block_step = assign_image(table_ptr)
    counters_ptr += image * COUNTER_COUNT
    sample_offset = tl.load(record_ptr + records.SAMPLE_OFFSET)
    sample_count = load_sample_count(record_ptr, counters_ptr)
    first_slot, slot_count = locate_hash_table(record_ptr, sample_count, D)
    for start in range(first_block * BLOCK_SIZE, sample_count, block_step * BLOCK_SIZE):
        sample = start + tl.arange(0, BLOCK_SIZE)
        mask = sample < sample_count
        packed_sample = tl.load(samples_ptr + sample_offset + sample, mask, 0)
        if D == SPATIAL_D:
            mask &= packed_sample >> PIXEL_BITS <= tl.load(record_ptr + records.SPACINGS)
        pixel = packed_sample & PIXEL_MASK
        term_table_ptr, key, ranks, fractions, is_finite = find_pixel_simplex(record_ptr, counters_ptr, pixel, mask, D)
        for remainder in range(D + 1):
            insert_keys(
                keys_ptr + first_slot,
                slot_vertices_ptr + first_slot,
                vertex_slots_ptr + sample_offset * CORNER_COUNT,
                counters_ptr + records.VERTEX_COUNTS,
                slot_count,
                0 if D == SPATIAL_D else 1,
                key,
                mask,
            )
            _, key_step = compute_corner(term_table_ptr, ranks, fractions, is_finite, remainder, D)
            key += key_step


@partial(TritonKernel, enable_fp_fusion=False, num_stages=1)
def link_samples_kernel(
    table_ptr: tl.tensor,
    counters_ptr: tl.tensor,
    samples_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    slot_vertices_ptr: tl.tensor,
    corner_vertices_ptr: tl.tensor,  # out: for each image, (CORNER_COUNT, its sample count)
    corner_weights_ptr: tl.tensor,  # out: the same shape; the barycentric weights, or 0 for a missing vertex
    mass_ptr: tl.tensor,  # (vertices,) added to
    neighbors_ptr: tl.tensor,  # out: filled with -1
    sums_ptr: tl.tensor,  # out: for each image, (its vertex count, its row width) zeros
    mean_columns_div_8: tl.int32,
) -> None:
    """Store each sample's corners, and splat the number of pixels that it stands for. Prepare the vertices."""
    image, record_ptr, first_block, block_step = assign_image(table_ptr)
    counters_ptr += image * COUNTER_COUNT
    sample_count, vertex_count, row_width = load_counts(record_ptr, counters_ptr, mean_columns_div_8)
    vertex_offset = tl.load(record_ptr + records.VERTEX_OFFSET)
    neighbors_ptr += vertex_offset * (BILATERAL_D + 1) * 2
    _fill_range(neighbors_ptr, vertex_count * (BILATERAL_D + 1) * 2, first_block, block_step, -1)
    sums_ptr += get_value_offset(record_ptr, mean_columns_div_8)
    _fill_range(sums_ptr, vertex_count * row_width, first_block, block_step, 0)
    sample_offset = tl.load(record_ptr + records.SAMPLE_OFFSET)
    mass_ptr += vertex_offset
    for start in range(first_block * BLOCK_SIZE, sample_count, block_step * BLOCK_SIZE):
        sample = start + tl.arange(0, BLOCK_SIZE)
        mask = sample < sample_count
        packed_sample = tl.load(samples_ptr + sample_offset + sample, mask, 0)
        spacing = packed_sample >> PIXEL_BITS
        entry = sample_offset * CORNER_COUNT + sample
        for D in tl.static_range(SPATIAL_D, BILATERAL_D + 1, BILATERAL_D - SPATIAL_D):
            term_table_ptr, key, ranks, fractions, is_finite = find_pixel_simplex(
                record_ptr, counters_ptr, packed_sample & PIXEL_MASK, mask, D
            )
            first_slot, slot_count = locate_hash_table(record_ptr, sample_count, D)
            for remainder in range(D + 1):
                weight, key_step = compute_corner(term_table_ptr, ranks, fractions, is_finite, remainder, D)
                vertex = find_vertices(keys_ptr + first_slot, slot_vertices_ptr + first_slot, slot_count, key, mask)
                tl.store(corner_vertices_ptr + entry, vertex, mask)
                tl.store(corner_weights_ptr + entry, tl.where(vertex >= 0, weight, 0), mask)
                tl.atomic_add(mass_ptr + vertex, weight * (spacing * spacing), vertex >= 0, sem="relaxed")
                key += key_step
                entry += sample_count


@partial(TritonKernel, num_stages=1)
def find_neighbors_kernel(
    table_ptr: tl.tensor,
    counters_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    slot_vertices_ptr: tl.tensor,
    vertex_slots_ptr: tl.tensor,
    neighbors_ptr: tl.tensor,  # out: for each image, (BILATERAL_D + 1, its vertex count, 2), prefilled with -1
    mean_columns_div_8: tl.int32,
) -> None:
    """Look up each vertex's next neighbor along each axis. The vertex is then that one's previous neighbor."""
    image, record_ptr, first_block, block_step = assign_image(table_ptr)
    counters_ptr += image * COUNTER_COUNT
    sample_count, vertex_count, _ = load_counts(record_ptr, counters_ptr, mean_columns_div_8)
    spatial_first_slot, spatial_slot_count = locate_hash_table(record_ptr, sample_count, SPATIAL_D)
    bilateral_first_slot, bilateral_slot_count = locate_hash_table(record_ptr, sample_count, BILATERAL_D)
    spatial_count = tl.load(counters_ptr + records.VERTEX_COUNTS)
    vertex_slots_ptr += tl.load(record_ptr + records.SAMPLE_OFFSET) * CORNER_COUNT
    neighbors_ptr += tl.load(record_ptr + records.VERTEX_OFFSET) * (BILATERAL_D + 1) * 2
    for block in range(first_block, tl.cdiv(vertex_count, BLOCK_SIZE) * (BILATERAL_D + 1), block_step):
        vertex_block = block // (BILATERAL_D + 1)
        axis = block - vertex_block * (BILATERAL_D + 1)
        vertex = vertex_block * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
        is_spatial = vertex < spatial_count
        mask = (vertex < vertex_count) & (axis <= tl.where(is_spatial, SPATIAL_D, BILATERAL_D))
        first_slot = tl.where(is_spatial, spatial_first_slot, bilateral_first_slot)
        slot_count = tl.where(is_spatial, spatial_slot_count, bilateral_slot_count)
        key = tl.load(keys_ptr + first_slot + tl.load(vertex_slots_ptr + vertex, mask, 0), mask, 0)
        spatial_step = tl.load(record_ptr + records.SPATIAL_TABLE + axis)
        key += tl.where(is_spatial, spatial_step, tl.load(record_ptr + records.BILATERAL_TABLE + axis))
        neighbor = find_vertices(keys_ptr + first_slot, slot_vertices_ptr + first_slot, slot_count, key, mask)
        pairs_ptr = neighbors_ptr + axis * vertex_count * 2
        tl.store(pairs_ptr + 2 * vertex, neighbor, neighbor >= 0)
        tl.store(pairs_ptr + 2 * neighbor + 1, vertex, neighbor >= 0)
