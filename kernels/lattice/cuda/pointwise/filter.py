"""The pointwise lattice: allocates the buffers and launches the kernels."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from crispseg.kernels.lattice.cuda.blur import blur_mass
from crispseg.kernels.lattice.cuda.capture import allocate_filled
from crispseg.kernels.lattice.cuda.filter import CudaFilter, CudaTopology
from crispseg.kernels.lattice.cuda.hash_table import BLOCK_SIZE, VertexHashTable, estimate_hash_table_memory
from crispseg.kernels.lattice.cuda.pointwise.build import (
    embed_points_kernel,
    insert_entries_kernel,
    link_entries_kernel,
)
from crispseg.kernels.lattice.cuda.pointwise.slice import slice_kernel
from crispseg.kernels.lattice.cuda.pointwise.splat import (
    CHUNK_SIZE,
    INTERLEAVED_CHUNKS,
    add_carries_kernel,
    splat_kernel,
)
from crispseg.kernels.lattice.cuda.pointwise.weights import compute_weights_kernel
from crispseg.kernels.lattice.cuda.rows import ADD_BASE, SOFTMAX, SOFTMAX_BACKWARD
from crispseg.kernels.lattice.interface import LatticeTopology, MeanFieldFilter, check_memory
from crispseg.kernels.lattice.terms import Term, get_entry_shape
from crispseg.kernels.runtime.dispatch import get_accumulator_dtype
from crispseg.kernels.runtime.launch_recording import update_in_place
from crispseg.kernels.runtime.triton_launcher import BoundLaunch, ceil_div


@dataclass(frozen=True)
class PointwiseTopology(CudaTopology):
    """A lattice that stores every entry: each corner of each point."""

    blurred_mass: Tensor  # (vertex_count,)
    entry_vertices: Tensor  # (corner_count, point_count)
    entry_ordinals: Tensor  # (corner_count, point_count) the index among the entries of the same vertex
    entry_stops: Tensor  # (vertex_count,) the end of each vertex's range, once the entries are sorted by vertex
    barycentric: Tensor  # (corner_count, point_count)
    tables: Sequence[Tensor]  # per term

    def create_filter(self, row_width: int, dtype: torch.dtype, transposed: bool = False) -> MeanFieldFilter:
        return PointwiseFilter(self, row_width, dtype, transposed)


def _estimate_memory(terms: Sequence[Term], dtype: torch.dtype, row_width: int) -> tuple[int, int]:
    """Return the bytes of a build plus one filter, as a fixed part and a part per vertex.

    The build's temporary buffers count too, since PyTorch's allocator keeps them cached.
    """
    point_count, corner_count = get_entry_shape(terms)
    entry_count = point_count * corner_count
    weight_bytes = get_accumulator_dtype(dtype).itemsize
    row_bytes = row_width * dtype.itemsize
    hash_table_bytes, neighbor_bytes = estimate_hash_table_memory(terms)
    fixed_bytes = (
        hash_table_bytes
        + entry_count * (20 + 3 * weight_bytes)  # key, vertex, ordinal, source; barycentric, splat and slice weight
        + ceil_div(entry_count, CHUNK_SIZE.value) * (4 + row_width * weight_bytes)  # a chunk's vertex and carry
        + point_count * row_bytes  # the scratch rows
    )
    return fixed_bytes, 24 + neighbor_bytes + 2 * row_bytes  # 24: the entry stop and two buffers of mass


def build_topology(
    terms: Sequence[Term], device: torch.device, dtype: torch.dtype, row_width: int, max_bytes: int | None
) -> LatticeTopology:
    """Implement `interface.build_topology` for any terms and dtype."""
    if max_bytes is not None:
        fixed_bytes, bytes_per_vertex = _estimate_memory(terms, dtype, row_width)
        check_memory(fixed_bytes, max_bytes)

    hash_table = VertexHashTable(terms, device)
    point_count = hash_table.point_count
    counters = hash_table.counters
    programs_per_image = ceil_div(max(terms[0].point_counts), BLOCK_SIZE.value)
    programs_per_corner = ceil_div(point_count, BLOCK_SIZE.value)
    allocate_entries = partial(counters.new_empty, (hash_table.corner_count, point_count))
    entry_keys = allocate_entries()
    barycentric = allocate_entries(dtype=get_accumulator_dtype(dtype))
    for term_index, buffers in enumerate(hash_table.term_buffers):
        term = buffers.term
        embed_points_kernel(
            programs_per_image * len(term.shapes),
            buffers.table,
            term.channels,
            entry_keys,
            barycentric,
            counters,
            point_count,
            buffers.first_corner,
            len(terms) + term_index,
            programs_per_image,
            *buffers.channel_strides,
            term.axis_count,
            term.dimension_count,
        )
        insert_entries_kernel(
            programs_per_corner * term.corner_count,
            entry_keys,
            buffers.keys,
            buffers.slot_vertices,
            hash_table.vertex_slots,
            counters,
            point_count,
            buffers.slot_count,
            buffers.first_corner,
            term.corner_count,
            term_index,
        )
    entry_vertices = allocate_entries(dtype=torch.int32)
    entry_ordinals = allocate_entries(dtype=torch.int32)

    counts = hash_table.count_vertices()
    vertex_count = counts.offsets[-1]
    if max_bytes is not None:
        check_memory(fixed_bytes + vertex_count * bytes_per_vertex, max_bytes)

    entry_counts = allocate_filled(counters, (vertex_count,), 0)
    mass = allocate_filled(counters, (vertex_count,), 0, torch.float64)
    for buffers in hash_table.term_buffers:
        term_corner_count = buffers.term.corner_count
        link_entries_kernel(
            programs_per_corner * term_corner_count,
            entry_keys,
            buffers.keys,
            buffers.slot_vertices,
            barycentric,
            entry_vertices,
            entry_ordinals,
            entry_counts,
            mass,
            point_count,
            buffers.slot_count,
            buffers.first_corner,
            term_corner_count,
        )
    del entry_keys  # so that the allocator can reuse its memory below
    neighbors = hash_table.find_neighbors(counts)
    entry_stops = update_in_place(partial(Tensor.cumsum_, dim=0), entry_counts)
    blurred_mass = blur_mass(mass, neighbors, counts)
    tables = [buffers.table for buffers in hash_table.term_buffers]
    return PointwiseTopology(
        terms,
        counts.offsets,
        neighbors,
        counts,
        blurred_mass,
        entry_vertices,
        entry_ordinals,
        entry_stops,
        barycentric,
        tables,
    )


class PointwiseFilter(CudaFilter):
    """Slices by a gather per point, and splats by a segmented sum. Q goes through memory between the two."""

    def __init__(self, topology: PointwiseTopology, row_width: int, dtype: torch.dtype, transposed: bool) -> None:
        super().__init__(topology, row_width, dtype, transposed)
        self.entry_vertices = topology.entry_vertices
        self.entry_stops = topology.entry_stops
        self.corner_count, self.point_count = self.entry_vertices.shape
        self.chunk_count = ceil_div(self.entry_vertices.numel(), CHUNK_SIZE.value)
        padded_chunk_count = ceil_div(self.chunk_count, INTERLEAVED_CHUNKS.value) * INTERLEAVED_CHUNKS.value
        padded_entry_count = padded_chunk_count * CHUNK_SIZE.value
        self.splat_weights = topology.barycentric.new_empty(padded_entry_count)
        self.sources = self.entry_vertices.new_empty(padded_entry_count)
        self.chunk_vertices = self.entry_vertices.new_empty(self.chunk_count)
        self.carries = allocate_filled(self.splat_weights, (self.chunk_count, row_width), 0)
        self.slice_weights = torch.empty_like(topology.barycentric)
        self.scratch_rows: Tensor | None = None

        first_corner = 0
        programs_per_image = ceil_div(max(topology.terms[0].point_counts), BLOCK_SIZE.value)
        for term, table in zip(topology.terms, topology.tables, strict=True):
            compute_weights_kernel(
                programs_per_image * len(term.shapes),
                table,
                self.entry_vertices,
                topology.barycentric,
                topology.entry_ordinals,
                topology.blurred_mass,
                self.slice_weights,
                self.sources,
                self.splat_weights,
                self.chunk_vertices,
                self.entry_stops,
                self.point_count,
                first_corner,
                programs_per_image,
                *term.normalization_powers,
                int(transposed),
                term.axis_count,
                term.dimension_count,
            )
            first_corner += term.corner_count

    def _bind_slice(
        self, out: Tensor, base: Tensor | None, q: Tensor | None, corner_count: int, epilogue: int
    ) -> list[BoundLaunch]:
        block_columns = self.block_columns if epilogue == ADD_BASE.value else self.whole_row_columns
        program_count, block_rows = self._compute_grid(self.point_count, block_columns)
        launch = slice_kernel.bind(
            program_count,
            out,
            base,
            q,
            self.values,
            self.entry_vertices,
            self.slice_weights,
            self.point_count,
            self.width_div_8,
            corner_count,
            epilogue,
            block_rows,
            block_columns,
        )
        return [launch]

    def _bind_splat(self, rows: Tensor) -> list[BoundLaunch]:
        program_count, block_rows = self._compute_grid(self.chunk_count, self.block_columns)
        buffers = self.values, self.carries, self.chunk_vertices, self.entry_stops
        sizes = self.chunk_count, self.width_div_8, block_rows, self.block_columns
        entry_count = self.entry_vertices.numel()
        return [
            splat_kernel.bind(program_count, rows, self.sources, self.splat_weights, *buffers, entry_count, *sizes),
            add_carries_kernel.bind(program_count, *buffers, *sizes),
        ]

    def _get_scratch_rows(self) -> Tensor:
        if self.scratch_rows is None:
            self.scratch_rows = self.values.new_empty(self.point_count, self.width_div_8 * 8)
        return self.scratch_rows

    def splat(self, rows: Tensor) -> None:
        self._reset_buffers()
        self._launch_cached(self._bind_splat, rows)

    def slice(self, base: Tensor | None, out: Tensor) -> None:
        self._launch_cached(self._bind_slice, out, base, None, self.corner_count, ADD_BASE.value)
        self._mark_range_errors(out)

    def slice_softmax_splat(self, unary: Tensor, skip_slice: bool, q_out: Tensor | None) -> None:
        q = self._get_scratch_rows() if q_out is None else q_out
        corner_count = 0 if skip_slice else self.corner_count
        self._launch_cached(self._bind_slice, q, unary, None, corner_count, SOFTMAX.value)
        self.splat(q)

    def slice_softmax_splat_backward(self, q: Tensor, unary_gradient: Tensor, skip_splat: bool) -> None:
        gradient = self._get_scratch_rows()
        self._launch_cached(self._bind_slice, gradient, unary_gradient, q, self.corner_count, SOFTMAX_BACKWARD.value)
        if not skip_splat:
            self.splat(gradient)
