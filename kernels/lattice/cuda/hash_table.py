"""Numbers a lattice's vertices and finds their neighbors, through one hash table per term.

The lattice is infinite, and only the corners of the points' simplices are stored (Adams, Baek and Davis 2010).
The paper hashes a vertex's d coordinates. Here they are already one 64-bit key (see `terms.py`), so an insertion
is one atomic operation and needs no lock.

A table uses ordered linear probing: a slot keeps the largest key that reaches it, and the smaller key moves on to the
next slot. Keys are compared as unsigned, and 0 marks an empty slot. A slot's key can change during the insertions,
but a slot is filled only once, so a vertex's index belongs to its *slot*. Look keys up only in a later kernel.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from crispseg.kernels.lattice.cuda import capture
from crispseg.kernels.lattice.terms import Term, get_entry_shape
from crispseg.kernels.runtime.launch_recording import is_capturing, is_recording, read_branch
from crispseg.kernels.runtime.triton_launcher import TritonKernel, ceil_div, next_power_of_two

# One element per thread, since probes are chains of dependent loads.
BLOCK_SIZE = tl.constexpr(128)


@triton.jit
def _hash_to_slot(key: tl.tensor, slot_count: tl.tensor) -> tl.tensor:
    bits = key.to(tl.uint64, bitcast=True)
    key_hash = ((bits ^ (bits >> 29)) * 0x2545F4914F6CDD1D) >> 32
    return ((key_hash * slot_count.to(tl.uint64)) >> 32).to(tl.int64)


@triton.jit
def _advance_slot(slot: tl.tensor, slot_count: tl.tensor) -> tl.tensor:
    return tl.where(slot + 1 == slot_count, 0, slot + 1)


@triton.jit
def find_vertices(
    keys_ptr: tl.tensor,  # (slot_count,) int64
    slot_vertices_ptr: tl.tensor,  # (slot_count,) int32
    slot_count: tl.tensor,
    key: tl.tensor,  # a block of keys
    mask: tl.tensor,
) -> tl.tensor:
    """Return the vertex of each key, or -1. The search ends at the first key that is not larger."""
    slot = _hash_to_slot(key, slot_count)
    unsigned_key = key.to(tl.uint64, bitcast=True)
    slot_key = tl.load(keys_ptr + slot, mask, 0).to(tl.uint64, bitcast=True)
    while tl.max((slot_key > unsigned_key).to(tl.int32)) > 0:
        is_searching = slot_key > unsigned_key
        slot = tl.where(is_searching, _advance_slot(slot, slot_count), slot)
        next_key = tl.load(keys_ptr + slot, is_searching, 0).to(tl.uint64, bitcast=True)
        slot_key = tl.where(is_searching, next_key, slot_key)
    return tl.load(slot_vertices_ptr + slot, mask & (slot_key == unsigned_key), -1)


@triton.jit
def insert_keys(
    keys_ptr: tl.tensor,  # (slot_count,) int64
    slot_vertices_ptr: tl.tensor,  # (slot_count,) int32
    vertex_slots_ptr: tl.tensor,  # (entry_count,) int32, for the vertices of all terms
    counters_ptr: tl.tensor,  # `VertexHashTable.counters`
    slot_count: tl.tensor,
    term_index: tl.tensor,  # earlier terms must be complete
    key: tl.tensor,  # a block of keys, which may repeat
    mask: tl.tensor,
) -> None:
    """Insert a block of keys, and assign a vertex index to each slot that this fills.

    Unlike compare-and-swap, Triton's atomic maximum takes a mask, so a key that is present costs no atomic operation.
    """
    slot = _hash_to_slot(key, slot_count)
    is_pending = mask & (tl.load(keys_ptr + slot, mask, 0, cache_modifier=".cg") != key)
    moving_key = key.to(tl.uint64, bitcast=True)
    unsigned_keys_ptr = keys_ptr.to(tl.pointer_type(tl.uint64))
    filled_slot = tl.zeros(key.shape, tl.int32)
    while tl.max(is_pending.to(tl.int32)) > 0:
        old_key = tl.atomic_max(unsigned_keys_ptr + slot, moving_key, is_pending, sem="relaxed")
        filled_slot = tl.where(is_pending & (old_key == 0), 1, filled_slot)
        # An element is done if the slot was empty or held its key. Otherwise it continues with the smaller key.
        is_pending &= (old_key != 0) & (old_key != moving_key)
        moving_key = tl.minimum(old_key, moving_key)
        slot = tl.where(is_pending, _advance_slot(slot, slot_count), slot)
    # One atomic addition reserves consecutive indices for the whole block.
    filled_count = tl.sum(filled_slot)
    if filled_count > 0:
        first_vertex = tl.atomic_add(counters_ptr + term_index, filled_count.to(tl.int64), sem="relaxed")
        for earlier_term in range(term_index):
            first_vertex += tl.load(counters_ptr + earlier_term)
        vertex = first_vertex + tl.cumsum(filled_slot, 0) - 1
        tl.store(slot_vertices_ptr + slot, vertex.to(tl.int32), filled_slot > 0)
        tl.store(vertex_slots_ptr + vertex, slot.to(tl.int32), filled_slot > 0)


@TritonKernel
def _find_neighbors_kernel(
    table_ptr: tl.tensor,  # `Term.pack_table`, which starts with the key steps
    keys_ptr: tl.tensor,  # (slot_count,)
    slot_vertices_ptr: tl.tensor,  # (slot_count,)
    vertex_slots_ptr: tl.tensor,  # (at least vertex_count,)
    neighbors_ptr: tl.tensor,  # out: (axes, capacity, 2), prefilled with -1
    counters_ptr: tl.tensor,  # `VertexHashTable.counters`
    vertex_count_ptr: tl.tensor,  # out: the number of vertices of this term and the earlier ones
    slot_count: tl.int64,
    capacity: tl.int64,
    term_index: tl.int32,
    axis_count: tl.int32,  # the term's d + 1
) -> None:
    """Look up only the next neighbor along each axis: this vertex is then that one's previous neighbor."""
    start = tl.zeros([], tl.int64)
    for earlier_term in range(term_index):
        start += tl.load(counters_ptr + earlier_term)
    stop = start + tl.load(counters_ptr + term_index)
    if tl.program_id(0) == 0:
        tl.store(vertex_count_ptr, stop)
    block_count = tl.cdiv(stop - start, BLOCK_SIZE).to(tl.int32) * axis_count
    for block in range(tl.program_id(0), block_count, tl.num_programs(0)):
        axis = block % axis_count
        vertex = start + block // axis_count * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
        mask = vertex < stop
        slot = tl.load(vertex_slots_ptr + vertex, mask, 0).to(tl.uint32).to(tl.int64)
        key = tl.load(keys_ptr + slot, mask, 0)
        next_vertex = find_vertices(keys_ptr, slot_vertices_ptr, slot_count, key + tl.load(table_ptr + axis), mask)
        tl.store(neighbors_ptr + (axis * capacity + vertex) * 2, next_vertex, mask)
        tl.store(neighbors_ptr + (axis * capacity + next_vertex) * 2 + 1, vertex.to(tl.int32), next_vertex >= 0)


class VertexCounts(NamedTuple):
    """The size of a lattice. The host's numbers size the buffers and grids, and kernels read the device's."""

    offsets: list[int]  # `LatticeTopology.vertex_offsets`
    tile_vertex_count: int
    is_exact: bool  # False in a launch plan or a CUDA graph, where the two fields above are upper bounds
    is_captured: bool  # in a CUDA graph, whose bounds hold for any input
    counters: Tensor  # `VertexHashTable.counters`
    total: Tensor  # (1,) the vertex count of all terms, set by `VertexHashTable.find_neighbors`

    def get_program_count(self, block_count: int) -> int:
        """Return the grid of a kernel that loops over blocks of vertices, of which the buffers hold `block_count`."""
        return min(block_count, capture.MAX_PROGRAM_COUNT) if self.is_captured else block_count


class TermBuffers(NamedTuple):
    """One term's part of a `VertexHashTable`."""

    term: Term
    table: Tensor  # `Term.pack_table`, on the device
    keys: Tensor  # (slot_count,)
    slot_vertices: Tensor  # (slot_count,)
    slot_count: int
    first_corner: int  # among the corners of all terms

    @property
    def channel_strides(self) -> tuple[int, ...]:
        """The strides of the term's channels: between points, and between channels."""
        return (0, 0) if self.term.channels is None else self.term.channels.stride()


def _get_slot_count(entry_count: int) -> int:
    """Size a table for noise, where every entry has its own vertex. A multiple of 4 keeps 16-byte alignment."""
    return ceil_div(entry_count * 5 // 4 + 1, 4) * 4


def estimate_hash_table_memory(terms: Sequence[Term]) -> tuple[int, int]:
    """Return the bytes of a `VertexHashTable`, and the bytes per vertex of the result of its `find_neighbors`."""
    point_count, corner_count = get_entry_shape(terms)
    entry_count = point_count * corner_count
    return 12 * _get_slot_count(entry_count) + 4 * entry_count, 8 * max(term.corner_count for term in terms)


def _round_up_count(count: int) -> int:
    """Return the first of 1, 2, 3, 4, 6, 8, 12, ... that is at least `count`."""
    power = next_power_of_two(count)
    return power * 3 // 4 if count <= power * 3 // 4 else power


def _parse_counters(terms: Sequence[Term], is_exact: bool, counters: list[int]) -> tuple[int, ...]:
    """Return each term's vertex count, then the tile vertex count. A launch plan rounds them, to suit many images."""
    term_count = len(terms)
    for term, has_range_error in zip(terms, counters[term_count:], strict=False):
        if has_range_error:
            raise term.make_range_error()
    vertex_counts = counters[:term_count]
    tile_vertex_count = counters[2 * term_count]
    if is_exact:
        return *vertex_counts, tile_vertex_count
    return *map(_round_up_count, vertex_counts), next_power_of_two(tile_vertex_count)


class VertexHashTable:
    """The device buffers that a build's kernels insert keys into, one term after another.

    Buffers of one dtype are views of one allocation, since each allocation or upload costs host time.

    Attributes:
        counters: int64. Each term's vertex count, each term's range error flag, then the tiled build's count of tile
            vertices, and the vertex count of all terms.
        vertex_slots: int32. Each vertex's slot in its term's table.
        tile_layouts: The constructor's `tile_layouts`, uploaded with the terms' tables.
    """

    def __init__(self, terms: Sequence[Term], device: torch.device, tile_layouts: bytes = b"") -> None:
        self.point_count, self.corner_count = get_entry_shape(terms)
        slot_counts = [_get_slot_count(self.point_count * term.corner_count) for term in terms]

        counter_fields = bytes(8 * (2 * len(terms) + 2))
        host_tables = [term.pack_table(index) for index, term in enumerate(terms)]
        aligned_tables = [table + bytes(len(table) % 16) for table in (counter_fields, *host_tables, tile_layouts)]
        table_buffer = capture.upload_fields(b"".join(aligned_tables), device)
        lengths = [len(table) // 8 for table in aligned_tables]
        self.counters, *tables, self.tile_layouts = table_buffer.split_with_sizes(lengths)

        keys = capture.allocate_filled(table_buffer, (sum(slot_counts),), 0).split_with_sizes(slot_counts)

        lengths = [*slot_counts, self.point_count * self.corner_count]
        int32_buffer = torch.empty(sum(lengths), dtype=torch.int32, device=device)
        *slot_vertices, self.vertex_slots = int32_buffer.split_with_sizes(lengths)

        first_corners = accumulate((term.corner_count for term in terms), initial=0)
        self.term_buffers = list(map(TermBuffers, terms, tables, keys, slot_vertices, slot_counts, first_corners))

    def count_vertices(self) -> VertexCounts:
        """Read the counters, which is a build's only host sync. During a graph capture, return upper bounds instead.

        Raises:
            ValueError: A finite feature is out of range.
        """
        terms = [buffers.term for buffers in self.term_buffers]
        total = self.counters[-1:]
        if is_capturing(self.counters.device):
            offsets = list(accumulate(map(capture.get_max_vertex_count, terms), initial=0))
            return VertexCounts(offsets, self.point_count * self.corner_count, False, True, self.counters, total)
        is_exact = not is_recording()
        if not is_exact:  # a launch plan keeps the terms, and must not keep their channels
            terms = [replace(term, channels=None) for term in terms]
        parse_counters = partial(_parse_counters, terms, is_exact)
        *vertex_counts, tile_vertex_count = read_branch(self.counters, parse_counters)
        offsets = list(accumulate(vertex_counts, initial=0))
        return VertexCounts(offsets, tile_vertex_count, is_exact, False, self.counters, total)

    def find_neighbors(self, counts: VertexCounts) -> Tensor:
        """Return (axes, vertex_count, 2): the next and the previous vertex along each axis, or -1."""
        capacity = counts.offsets[-1]
        max_axis_count = max(buffers.term.corner_count for buffers in self.term_buffers)
        neighbors = capture.allocate_filled(self.vertex_slots, (max_axis_count, capacity, 2), -1)
        for term_index, (start, stop) in enumerate(pairwise(counts.offsets)):
            buffers = self.term_buffers[term_index]
            axis_count = buffers.term.corner_count
            _find_neighbors_kernel(
                counts.get_program_count(ceil_div(stop - start, BLOCK_SIZE.value) * axis_count),
                buffers.table,
                buffers.keys,
                buffers.slot_vertices,
                self.vertex_slots,
                neighbors,
                self.counters,
                counts.total,
                buffers.slot_count,
                capacity,
                term_index,
                axis_count,
            )
        return neighbors
