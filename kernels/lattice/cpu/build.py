"""Finds a lattice's vertices on the CPU: the hash-table half of the paper's splat.

`bands.py` defines bands and blocks.

1. `_embed_kernel` finds each point's simplex, and numbers the distinct corners of each band in a private hash table
   that fits the cache. These are the *band vertices*.
2. `_merge_kernel` merges the bands' lists. The first band that touches a vertex owns it. Each later band gets a
   *ghost*, a private row for that vertex, so that no two threads write the same row during a splat.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from crispseg.kernels.lattice.cpu.bands import BLOCK_POINTS, BLOCK_SPAN, Bands
from crispseg.kernels.lattice.cpu.hash_table import find_slot
from crispseg.kernels.lattice.cpu.simplex import elevate_points, find_corners, find_simplices, gather_features
from crispseg.kernels.lattice.terms import AXIS_LENGTHS, KEY_SALT, Term
from crispseg.kernels.runtime.memory import allocate_tensor
from crispseg.kernels.runtime.numba_kernel import jit_inline
from crispseg.kernels.runtime.numba_parallel import ParallelKernel
from crispseg.kernels.runtime.numba_simd import make_vector, select, store

# A band checks the limit on vertices once per this many blocks, so a thread overshoots it by about a megabyte at most.
LIMIT_CHECK_INTERVAL = 32


class Embedding(NamedTuple):
    """One term's band vertices. A band's part of `keys` and `mass` starts at the index of its first entry."""

    entry_band_vertices: Tensor  # (block_count, d + 1, BLOCK_POINTS) indices into the list of the point's band
    barycentric: Tensor  # (block_count, d + 1, BLOCK_POINTS)
    block_vertex_counts: ndarray  # (block_count,) how many band vertices each block is the first to touch
    keys: Tensor  # (entry_count,)
    mass: Tensor  # (entry_count,) the sum of each band vertex's barycentric weights
    band_vertex_counts: ndarray  # (band_count,)


class TermVertices(NamedTuple):
    """One term's vertices and ghosts, each numbered from 0."""

    entry_band_vertices: Tensor  # (block_count, d + 1, BLOCK_POINTS) indices into the list of the point's band
    barycentric: Tensor  # (block_count, d + 1, BLOCK_POINTS)
    block_vertex_counts: ndarray  # (block_count,) how many band vertices each block is the first to touch
    band_offsets: ndarray  # (band_count + 1,) where each band's list starts in `vertex_indices` and `ghost_indices`
    vertex_indices: Tensor  # per band vertex
    ghost_indices: Tensor  # per band vertex; -1 if the band owns the vertex
    ghost_vertices: Tensor  # per ghost, the vertex that it copies
    mass: Tensor  # per vertex, the sum of its barycentric weights
    keys: Tensor  # per vertex
    slots: Tensor  # the hash table over `keys`


@jit_inline
def _rehash(slots: ndarray, slot_count: int, keys: ndarray, key_count: int) -> None:
    """Rebuild the hash table over the first `key_count` keys, in the first `slot_count` slots."""
    for slot in range(slot_count):
        slots[np.uint64(slot)] = -1
    for index in range(key_count):
        slot, _ = find_slot(slots, slot_count, keys, keys[index])
        slots[slot] = index


# No fused multiply-adds: a point on the face of a simplex must round to the same side as on the GPU.
@partial(ParallelKernel, fused=False)
def _embed_kernel(
    start: int,  # a range of bands
    stop: int,
    bands: ndarray,  # `Bands.ranges`
    points: ndarray,  # `Bands.points`
    table: ndarray,  # `Term.pack_table`, as int64
    float_table: ndarray,  # the same, as float64
    axis_count: int,
    channels: ndarray,  # (point_count, channel_count)
    max_band_vertices: int,  # over all bands
    entry_band_vertices: ndarray,  # out: (block_count, d + 1, BLOCK_POINTS)
    barycentric: ndarray,  # out: (block_count, d + 1, BLOCK_POINTS)
    block_vertex_counts: ndarray,  # out: (block_count,)
    all_keys: ndarray,  # out: (entry_count,)
    all_mass: ndarray,  # out: (entry_count,)
    band_vertex_counts: ndarray,  # out: (band_count,) prefilled with 0
    range_errors: ndarray,  # out: (band_count,) prefilled with False
) -> None:
    """Find each point's simplex, and number each band's distinct corners.

    Bands publish their running counts, and return early once the sum exceeds `max_band_vertices`. Counts only grow,
    so a stale read of another thread's count delays the return, and never causes one.
    """
    real = barycentric.dtype.type
    corner_count = entry_band_vertices.shape[1]
    can_exceed_limit = max_band_vertices < len(all_keys)
    # Holds the features, then the elevated points, and then their offsets within the simplex.
    offsets = np.empty((corner_count, BLOCK_POINTS), real)
    nearest = np.empty((corner_count, BLOCK_POINTS), real)
    ranks = np.empty((corner_count, BLOCK_POINTS), real)
    corner_keys = np.empty((corner_count, BLOCK_POINTS), np.int64)
    scales = float_table[corner_count:]
    for band in range(start, stop):
        image, start_block, stop_block, point_count = bands[band]
        record = 2 * corner_count - 1 + image * (AXIS_LENGTHS + axis_count + corner_count - 1)
        sigmas = float_table[record + AXIS_LENGTHS + axis_count :]
        salts = make_vector(table, table[record + KEY_SALT], BLOCK_SPAN)
        keys = all_keys[start_block * BLOCK_POINTS * corner_count :]
        mass = all_mass[start_block * BLOCK_POINTS * corner_count :]
        # Sized for noise. Pages that are never written use no memory.
        slots = np.empty(2 * point_count * corner_count, np.int32)
        slot_count = 0
        vertex_count = 0
        is_in_range = True
        for block in range(start_block, stop_block):
            if can_exceed_limit and (block - start_block) % LIMIT_CHECK_INTERVAL == 0:
                band_vertex_counts[band] = vertex_count
                total_count = 0
                for count in band_vertex_counts:
                    total_count += count
                if total_count > max_band_vertices:
                    return
            # Grow the table so that it stays under 1/8 full, where most lookups take one probe.
            worst_case_count = vertex_count + BLOCK_POINTS * corner_count
            if slot_count < len(slots) and 8 * worst_case_count > slot_count:
                slot_count = min(len(slots), 32 * worst_case_count)
                _rehash(slots, slot_count, keys, vertex_count)

            gather_features(table, record, axis_count, channels, points[block], offsets)
            is_finite, is_block_in_range = elevate_points(sigmas, scales, offsets)
            is_in_range &= is_block_in_range
            # Another salt gives non-finite points vertices of their own.
            first_keys = find_simplices(table, select(is_finite, salts, salts + 1), offsets, nearest, ranks)
            weights = barycentric[block]
            find_corners(table, first_keys, offsets, ranks, is_finite, corner_keys, weights)

            previous_count = vertex_count
            block_point_count = np.uint64(min(BLOCK_POINTS, point_count - (block - start_block) * BLOCK_POINTS))
            for corner in range(corner_count):
                entry_keys = corner_keys[corner]
                entry_weights = weights[corner]
                entry_vertices = entry_band_vertices[block, corner]
                store(entry_vertices, 0, make_vector(entry_vertices, 0, BLOCK_SPAN))  # for a partial block
                k = np.uint64(0)
                while k < block_point_count:  # `range` adds instructions to a loop that LLVM can't vectorize
                    slot, vertex = find_slot(slots, slot_count, keys, entry_keys[k])
                    if vertex < 0:
                        vertex = np.int32(vertex_count)
                        slots[slot] = vertex
                        keys[np.uint32(vertex)] = entry_keys[k]
                        mass[np.uint32(vertex)] = 0
                        vertex_count += 1
                    entry_vertices[k] = vertex
                    mass[np.uint32(vertex)] += entry_weights[k]
                    k += np.uint64(1)
            block_vertex_counts[block] = vertex_count - previous_count
        band_vertex_counts[band] = vertex_count
        range_errors[band] = not is_in_range


@ParallelKernel
def _merge_kernel(
    _start: int,  # unused: the merge is one serial task
    _stop: int,
    first_entries: ndarray,  # (band_count,) where each band's list starts in `band_keys` and `band_mass`
    band_offsets: ndarray,  # (band_count + 1,)
    band_keys: ndarray,  # (entry_count,)
    band_mass: ndarray,  # (entry_count,)
    vertex_indices: ndarray,  # out: (band_vertex_count,)
    ghost_indices: ndarray,  # out: (band_vertex_count,)
    counts: ndarray,  # out: (2,) of the vertices and of the ghosts
    ghost_vertices: ndarray,  # out: (band_vertex_count,) used up to the ghost count
    mass: ndarray,  # out: (band_vertex_count,) used up to the vertex count
    keys: ndarray,  # out: (band_vertex_count,) used up to the vertex count
    slots: ndarray,  # out: (4 · band_vertex_count,)
) -> None:
    """Make each band vertex a new vertex, or a ghost if an earlier band has its key."""
    slots[:] = -1
    vertex_count = 0
    ghost_count = 0
    for band in range(len(first_entries)):
        for i in range(band_offsets[band], band_offsets[band + 1]):
            source = first_entries[band] + i - band_offsets[band]
            slot, vertex = find_slot(slots, len(slots), keys, band_keys[source])
            if vertex < 0:
                slots[slot] = vertex_count
                keys[vertex_count] = band_keys[source]
                mass[vertex_count] = 0
                ghost_indices[i] = -1
                vertex_count += 1
            else:
                ghost_indices[i] = ghost_count
                ghost_vertices[ghost_count] = slots[slot]
                ghost_count += 1
            vertex_indices[i] = slots[slot]
            mass[vertex_indices[i]] += band_mass[source]
    counts[0] = vertex_count
    counts[1] = ghost_count


def embed_points(term: Term, table: ndarray, bands: Bands, dtype: torch.dtype, max_band_vertices: int) -> Embedding:
    """Find the simplices of `term`'s points, and each band's vertices.

    If the result's `band_vertex_counts` sum to more than `max_band_vertices`, the rest of it is incomplete.

    Raises:
        ValueError: A finite feature is out of range.
    """
    band_count = len(bands.ranges)
    block_count = len(bands.points)
    entry_count = bands.points.size * term.corner_count
    channels = torch.empty(0, 0, device="cpu") if term.channels is None else term.channels
    channels = channels.to(dtype, memory_format=torch.contiguous_format).contiguous()
    entry_band_vertices = allocate_tensor((block_count, term.corner_count, BLOCK_POINTS), torch.int32)
    barycentric = allocate_tensor((block_count, term.corner_count, BLOCK_POINTS), dtype)
    # Sized for noise, where every entry has its own vertex. Pages that are never written use no memory.
    keys = torch.empty(entry_count, dtype=torch.int64, device="cpu")
    mass = torch.empty(entry_count, dtype=torch.float64, device="cpu")
    block_vertex_counts = np.zeros(block_count, np.int64)
    band_vertex_counts = np.zeros(band_count, np.int64)
    range_errors = np.zeros(band_count, np.bool_)
    _embed_kernel(
        band_count,
        *bands,
        table,
        table.view(np.float64),
        term.axis_count,
        channels,
        min(max_band_vertices, entry_count),
        entry_band_vertices,
        barycentric,
        block_vertex_counts,
        keys,
        mass,
        band_vertex_counts,
        range_errors,
    )
    if range_errors.any():
        raise term.make_range_error()
    return Embedding(entry_band_vertices, barycentric, block_vertex_counts, keys, mass, band_vertex_counts)


def merge_bands(embedding: Embedding, bands: Bands) -> TermVertices:
    """Merge the band vertices of a complete `embedding` into vertices and ghosts."""
    band_offsets = np.concatenate([[0], embedding.band_vertex_counts.cumsum()])
    band_vertex_count = int(band_offsets[-1])
    vertex_indices = torch.empty(band_vertex_count, dtype=torch.int32, device="cpu")
    ghost_indices = torch.empty_like(vertex_indices)
    ghost_vertices = torch.empty_like(vertex_indices)
    mass = embedding.mass.new_empty(band_vertex_count)
    keys = embedding.keys.new_empty(band_vertex_count)
    slots = allocate_tensor((4 * band_vertex_count,), torch.int32)
    counts = np.zeros(2, np.int64)
    first_entries = bands.ranges[:, 1] * BLOCK_POINTS * embedding.barycentric.shape[1]
    _merge_kernel(
        1,
        first_entries,
        band_offsets,
        embedding.keys,
        embedding.mass,
        vertex_indices,
        ghost_indices,
        counts,
        ghost_vertices,
        mass,
        keys,
        slots,
    )
    vertex_count, ghost_count = counts
    return TermVertices(
        embedding.entry_band_vertices,
        embedding.barycentric,
        embedding.block_vertex_counts,
        band_offsets,
        vertex_indices,
        ghost_indices,
        ghost_vertices[:ghost_count],
        mass[:vertex_count],
        keys[:vertex_count],
        slots,
    )
