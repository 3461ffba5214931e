"""The tiled lattice: allocates the buffers and launches the kernels."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import triton.language as tl
from torch import Tensor

from crispseg.kernels.lattice.cuda.blur import blur_mass
from crispseg.kernels.lattice.cuda.capture import allocate_filled
from crispseg.kernels.lattice.cuda.dependent_launch import supports_dependent_launch
from crispseg.kernels.lattice.cuda.filter import CudaFilter, CudaTopology
from crispseg.kernels.lattice.cuda.hash_table import VertexHashTable, estimate_hash_table_memory
from crispseg.kernels.lattice.cuda.rows import ADD_BASE, SOFTMAX, SOFTMAX_BACKWARD
from crispseg.kernels.lattice.cuda.tiled.build import embed_tiles_kernel, link_tiles_kernel, normalize_tiles_kernel
from crispseg.kernels.lattice.cuda.tiled.layout import RECORD_SIZE, TILE_POINTS, pack_tile_layouts
from crispseg.kernels.lattice.cuda.tiled.slice_softmax_splat import slice_softmax_splat_kernel
from crispseg.kernels.lattice.interface import LatticeTopology, MeanFieldFilter, check_memory
from crispseg.kernels.lattice.terms import Term
from crispseg.kernels.runtime.triton_launcher import BoundLaunch, next_power_of_two

# A tile's whole rows must fit in registers.
MAX_BLOCK_COLUMNS = 256
# The smallest dimension that `tl.dot` takes.
MIN_DOT_SIZE = 16
# An int32 vertex index and a uint8 corner index.
BYTES_PER_TILE_VERTEX = 5


@dataclass(frozen=True)
class TiledTopology(CudaTopology):
    """A lattice that stores the data of `layout.py` for each tile."""

    records: Tensor  # (tile_count, RECORD_SIZE)
    entries: Tensor  # (tile_count, corner_count, TILE_POINTS)
    tile_vertices: Tensor  # (tile_vertex_count,) the index in the lattice
    corner_indices: Tensor  # (tile_vertex_count,)

    def create_filter(self, row_width: int, dtype: torch.dtype, transposed: bool = False) -> MeanFieldFilter:
        return TiledFilter(self, row_width, transposed)


def get_dot_columns(row_width: int) -> int:
    """Return the width of a tile's rows in registers. Each value has its own compiled kernel."""
    return max(MIN_DOT_SIZE, next_power_of_two(row_width))


def _estimate_memory(terms: Sequence[Term], tile_count: int, row_width: int) -> tuple[int, int]:
    """Return the bytes of a build plus one filter, without the tile vertices, as a fixed part and a part per vertex.

    The build's temporary buffers count too, since PyTorch's allocator keeps them cached.
    """
    hash_table_bytes, neighbor_bytes = estimate_hash_table_memory(terms)
    entries_per_tile = TILE_POINTS.value * sum(term.corner_count for term in terms)
    tile_bytes = 4 * RECORD_SIZE.value + 16 * entries_per_tile  # 16: the packed entry, a key and a mass
    row_bytes = 8 * row_width  # two float16 buffers and the float32 sums
    return hash_table_bytes + tile_count * tile_bytes, 8 + neighbor_bytes + row_bytes  # 8: two buffers of mass


def build_topology(
    terms: Sequence[Term], device: torch.device, row_width: int, max_bytes: int | None
) -> LatticeTopology:
    """Implement `interface.build_topology` for a CRF's spatial and bilateral term, in float16."""
    tile_layouts, tile_count, programs_per_image = pack_tile_layouts(terms[0].shapes)
    if max_bytes is not None:
        fixed_bytes, bytes_per_vertex = _estimate_memory(terms, tile_count, row_width)
        check_memory(fixed_bytes, max_bytes)

    hash_table = VertexHashTable(terms, device, tile_layouts)
    corner_count = hash_table.corner_count
    records = hash_table.vertex_slots.new_empty((tile_count, RECORD_SIZE.value))
    entries = records.new_empty((tile_count, corner_count, TILE_POINTS.value))
    # Sized for a tile in which every entry has its own vertex.
    tile_keys = torch.empty_like(entries, dtype=torch.int64)
    tile_masses = torch.empty_like(entries)
    for term_index, buffers in enumerate(hash_table.term_buffers):
        term = buffers.term
        embed_tiles_kernel(
            programs_per_image * len(term.shapes),
            buffers.table,
            hash_table.tile_layouts,
            term.channels,
            records,
            entries,
            tile_keys,
            tile_masses,
            buffers.keys,
            buffers.slot_vertices,
            hash_table.vertex_slots,
            hash_table.counters,
            buffers.slot_count,
            buffers.first_corner,
            corner_count,
            programs_per_image,
            *buffers.channel_strides,
            term_index,
            term.axis_count,
            term.dimension_count,
        )

    counts = hash_table.count_vertices()
    vertex_count = counts.offsets[-1]
    tile_vertex_count = counts.tile_vertex_count
    if max_bytes is not None:
        variable_bytes = vertex_count * bytes_per_vertex + tile_vertex_count * BYTES_PER_TILE_VERTEX
        check_memory(fixed_bytes + variable_bytes, max_bytes)

    spatial, bilateral = hash_table.term_buffers
    tile_vertices = records.new_empty(tile_vertex_count)
    corner_indices = records.new_empty(tile_vertex_count, dtype=torch.uint8)
    mass = allocate_filled(records, (vertex_count,), 0, torch.float32)
    link_tiles_kernel(
        tile_count,
        records,
        tile_keys,
        tile_masses,
        spatial.keys,
        spatial.slot_vertices,
        tile_vertices,
        corner_indices,
        mass,
        spatial.slot_count,
        bilateral.slot_count,
        bilateral.first_corner,
        corner_count,
    )
    neighbors = hash_table.find_neighbors(counts)
    blurred_mass = blur_mass(mass, neighbors, counts)
    normalize_tiles_kernel(
        tile_count,
        records,
        entries,
        tile_vertices,
        blurred_mass,
        spatial.term.dimension_count,
        bilateral.term.dimension_count,
    )
    return TiledTopology(terms, counts.offsets, neighbors, counts, records, entries, tile_vertices, corner_indices)


class TiledFilter(CudaFilter):
    """Slices and splats with one fused kernel. Splats accumulate in float32, and the blur rounds them to float16."""

    def __init__(self, topology: TiledTopology, row_width: int, transposed: bool) -> None:
        super().__init__(topology, row_width, torch.float16, transposed)
        self.topology = topology
        self.splat_sums = allocate_filled(self.values, self.values.shape, 0, torch.float32)
        self.dot_columns = get_dot_columns(row_width)

    def _bind_pass(
        self, base: Tensor, q: Tensor | None, out: Tensor | None, do_slice: bool, epilogue: int, do_splat: bool
    ) -> list[BoundLaunch]:
        topology = self.topology
        tile_count, corner_count, _ = topology.entries.shape
        block_corners = max(MIN_DOT_SIZE, next_power_of_two(corner_count + 1))
        warp_count = max(4, self.dot_columns // 32)
        launch = slice_softmax_splat_kernel.bind(
            tile_count,
            base,
            base if q is None else q,
            base if out is None else out,
            self.values,
            self.splat_sums,
            topology.records,
            topology.entries,
            topology.tile_vertices,
            topology.corner_indices,
            topology.terms[0].corner_count,
            corner_count,
            self.width_div_8,
            epilogue,
            int(out is not None),
            int(do_splat),
            do_slice,
            do_slice and epilogue == SOFTMAX.value and out is None and do_splat,
            block_corners,
            self.dot_columns,
            warp_count,
            supports_dependent_launch(base.device),
        )
        return [launch]

    def _run_pass(
        self, base: Tensor, q: Tensor | None, out: Tensor | None, do_slice: bool, epilogue: tl.constexpr, do_splat: bool
    ) -> None:
        self._launch_cached(self._bind_pass, base, q, out, do_slice, epilogue.value, do_splat)
        if do_splat:
            self._reset_buffers()

    def splat(self, rows: Tensor) -> None:
        self._run_pass(rows, q=None, out=None, do_slice=False, epilogue=ADD_BASE, do_splat=True)

    def slice(self, base: Tensor | None, out: Tensor) -> None:
        if base is None:
            base = out.zero_()
        self._run_pass(base, q=None, out=out, do_slice=True, epilogue=ADD_BASE, do_splat=False)
        self._mark_range_errors(out)

    def slice_softmax_splat(self, unary: Tensor, skip_slice: bool, q_out: Tensor | None) -> None:
        self._run_pass(unary, q=None, out=q_out, do_slice=not skip_slice, epilogue=SOFTMAX, do_splat=True)

    def slice_softmax_splat_backward(self, q: Tensor, unary_gradient: Tensor, skip_splat: bool) -> None:
        self._run_pass(unary_gradient, q=q, out=None, do_slice=True, epilogue=SOFTMAX_BACKWARD, do_splat=not skip_splat)
