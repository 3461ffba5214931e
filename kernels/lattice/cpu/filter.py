"""The lattice on the CPU: allocates the buffers and calls the kernels."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from crispseg.kernels.lattice.cpu import splat_blur_slice as kernels
from crispseg.kernels.lattice.cpu.bands import BLOCK_POINTS, Bands, split_into_bands
from crispseg.kernels.lattice.cpu.build import TermVertices, embed_points, merge_bands
from crispseg.kernels.lattice.cpu.neighbors import find_neighbors_kernel, list_chains_kernel
from crispseg.kernels.lattice.cpu.splat_blur_slice import ADD_BASE, SLICE, SOFTMAX, SOFTMAX_BACKWARD, SPLAT, WRITE_OUT
from crispseg.kernels.lattice.cpu.weights import blur_mass_kernel, compute_weights_kernel
from crispseg.kernels.lattice.interface import LatticeTopology, MeanFieldFilter, check_memory
from crispseg.kernels.lattice.terms import Term, get_entry_shape, get_slice_gain
from crispseg.kernels.runtime.memory import allocate_tensor
from crispseg.kernels.runtime.numba_simd import get_vector_span


@dataclass(frozen=True)
class CpuTopology(LatticeTopology):
    """A lattice whose points are split into bands."""

    chains: list[np.ndarray]  # per axis, from `list_chains_kernel`
    bands: Bands
    term_vertices: list[TermVertices]
    blurred_mass: Tensor  # (vertex_count + 1,)

    def create_filter(self, row_width: int, dtype: torch.dtype, transposed: bool = False) -> MeanFieldFilter:
        return CpuFilter(self, row_width, dtype, transposed)


def _count_weight_sets(terms: Sequence[Term]) -> int:
    """Return 1 if the splat and the slice can share their weights, and otherwise 2.

    A symmetric filter is W·blur·Wᵀ, where W includes the square root of each term's weight.
    """
    is_symmetric = all(len(set(term.normalization_powers)) == 1 and min(term.weights) >= 0 for term in terms)
    return 1 if is_symmetric else 2


def _estimate_memory(terms: Sequence[Term], dtype: torch.dtype, row_width: int) -> tuple[int, int]:
    """Return the peak bytes of a build plus one filter, as a fixed part and a part per band vertex."""
    point_count, corner_count = get_entry_shape(terms)
    topology_bytes = 4 + corner_count * (4 + dtype.itemsize)  # an index, and a band vertex and a weight per entry
    filter_bytes = corner_count * (4 + _count_weight_sets(terms) * dtype.itemsize)  # a row and its weights per entry
    # The bands' hash tables and the copy of the channels are freed before the filter is allocated.
    embedding_bytes = max(8 * term.corner_count + dtype.itemsize * term.dimension_count for term in terms)
    fixed_bytes = point_count * (topology_bytes + max(filter_bytes, embedding_bytes))

    axis_count = max(term.corner_count for term in terms)
    bytes_per_band_vertex = (
        52  # `TermVertices`, and the filter's list of rows
        + 32  # the embedding's keys and mass, and two buffers for the blur of the mass
        + 12 * axis_count  # the neighbors and the chains
        + 2 * row_width * dtype.itemsize  # a row of both value buffers
    )
    return fixed_bytes, bytes_per_band_vertex


def build_topology(
    terms: Sequence[Term], device: torch.device, dtype: torch.dtype, row_width: int, max_bytes: int | None
) -> LatticeTopology:
    """Implement `interface.build_topology` on the CPU."""
    if max_bytes is None:
        max_bytes = sys.maxsize
    required_bytes, bytes_per_band_vertex = _estimate_memory(terms, dtype, row_width)
    check_memory(required_bytes, max_bytes)

    bands = split_into_bands(terms[0].shapes)
    tables = [np.frombuffer(term.pack_table(index), np.int64) for index, term in enumerate(terms)]
    term_vertices = []
    for term, table in zip(terms, tables, strict=True):
        max_band_vertices = (max_bytes - required_bytes) // bytes_per_band_vertex
        embedding = embed_points(term, table, bands, dtype, max_band_vertices)
        required_bytes += int(embedding.band_vertex_counts.sum()) * bytes_per_band_vertex
        check_memory(required_bytes, max_bytes)
        term_vertices.append(merge_bands(embedding, bands))
        del embedding

    vertex_offsets = list(accumulate((len(vertices.keys) for vertices in term_vertices), initial=0))
    axis_count = max(term.corner_count for term in terms)
    neighbors = allocate_tensor((axis_count, vertex_offsets[-1], 2), torch.int32).fill_(-1)
    for term, table, vertices, first_vertex in zip(terms, tables, term_vertices, vertex_offsets[:-1], strict=True):
        key_steps = table[: term.corner_count]
        find_neighbors_kernel(len(vertices.keys), key_steps, vertices.keys, vertices.slots, first_vertex, neighbors)
    blurred_mass = _blur_mass(term_vertices, neighbors)
    return CpuTopology(terms, vertex_offsets, _list_chains(neighbors), bands, term_vertices, blurred_mass)


def _blur_mass(term_vertices: Sequence[TermVertices], neighbors: Tensor) -> Tensor:
    """Return the blurred splat of ones, from which the normalization is sliced."""
    missing_neighbor_mass = term_vertices[0].mass.new_zeros(1)  # at index -1
    mass = torch.cat([*(vertices.mass for vertices in term_vertices), missing_neighbor_mass])
    spare_mass = torch.zeros_like(mass)
    for axis_neighbors in neighbors:
        blur_mass_kernel(len(axis_neighbors), mass, spare_mass, axis_neighbors)
        mass, spare_mass = spare_mass, mass
    return mass


def _list_chains(neighbors: Tensor) -> list[np.ndarray]:
    chains = neighbors.new_empty(neighbors.shape[:2])
    lengths = np.zeros(len(neighbors), np.int64)
    list_chains_kernel(len(neighbors), neighbors, chains, lengths)
    return [axis_chains[:length] for axis_chains, length in zip(chains.numpy(), lengths, strict=True)]


class CpuFilter(MeanFieldFilter):
    """`values` has a row for each vertex of every term, followed by a row for each ghost."""

    def __init__(self, topology: CpuTopology, row_width: int, dtype: torch.dtype, transposed: bool) -> None:
        _, corner_count = get_entry_shape(topology.terms)
        entry_shape = len(topology.bands.points), corner_count, BLOCK_POINTS
        self.bands = topology.bands
        self.vertex_count = topology.vertex_count
        self.chains = topology.chains[::-1] if transposed else topology.chains
        self.span = get_vector_span(row_width)
        # Registers no wider than the rows', since a few AVX-512 instructions lower some CPUs' clock for all.
        self.flat_span = get_vector_span(24 if row_width % 16 else 32)
        self.corner_span = (0,) * corner_count
        self.entry_rows = allocate_tensor(entry_shape, torch.int32)
        self.entry_weights = allocate_tensor((_count_weight_sets(topology.terms), *entry_shape), dtype)

        first_corner = 0
        row_count = self.vertex_count
        band_vertices: list[Tensor] = []
        block_offsets = []
        ghost_vertices = []
        first_vertices = topology.vertex_offsets[:-1]
        for term, vertices, first_vertex in zip(topology.terms, topology.term_vertices, first_vertices, strict=True):
            vertex_indices = vertices.vertex_indices + first_vertex
            rows = torch.where(vertices.ghost_indices < 0, vertex_indices, vertices.ghost_indices + row_count)
            compute_weights_kernel(
                len(self.bands.ranges),
                self.bands.ranges,
                vertices.band_offsets,
                vertices.entry_band_vertices,
                vertices.barycentric,
                rows,
                topology.blurred_mass.index_select(0, vertex_indices).to(dtype),
                np.array(term.weights, np.float64),
                get_slice_gain(term.dimension_count),
                *term.normalization_powers,
                transposed,
                first_corner,
                self.entry_rows,
                self.entry_weights,
            )
            block_offsets.append(np.append(sum(map(len, band_vertices)), vertices.block_vertex_counts).cumsum())
            band_vertices.append(torch.stack([rows, vertex_indices], 1))
            ghost_vertices.append(vertices.ghost_vertices + first_vertex)
            first_corner += term.corner_count
            row_count += len(vertices.ghost_vertices)
        self.band_vertices = torch.cat(band_vertices)
        self.block_offsets = np.stack(block_offsets)
        self.ghost_vertices = torch.cat(ghost_vertices)

        values = allocate_tensor((row_count, row_width), dtype)
        spare_values = allocate_tensor((row_count, row_width), dtype)
        self.empty_rows = values[:0]  # in place of None, which a kernel can't take
        super().__init__(topology, values, spare_values)

    def _run_pass(self, stages: int, base: Tensor | None, q: Tensor | None = None, out: Tensor | None = None) -> None:
        if out is not None:
            stages |= WRITE_OUT
        kernels.slice_softmax_splat_kernel(
            len(self.bands.ranges),
            *self.bands,
            self.band_vertices,
            self.block_offsets,
            self.entry_rows.flatten(1),
            self.entry_weights.flatten(2),
            self.values,
            self.spare_values,
            self.empty_rows if base is None else base,
            self.empty_rows if q is None else q,
            self.empty_rows if out is None else out,
            stages,
            self.span,
            self.flat_span,
            self.corner_span,
        )
        if stages & SPLAT:
            self.swap_buffers()
            kernels.merge_ghosts_kernel(
                self.vertex_count, self.values, self.vertex_count, self.ghost_vertices, self.span
            )

    def splat(self, rows: Tensor) -> None:
        self._run_pass(ADD_BASE | SPLAT, rows)

    def blur(self) -> None:
        for axis_chains in self.chains:
            kernels.blur_kernel(len(axis_chains), self.values, axis_chains, self.span)

    def slice(self, base: Tensor | None, out: Tensor) -> None:
        self._run_pass(SLICE if base is None else SLICE | ADD_BASE, base, out=out)

    def slice_softmax_splat(self, unary: Tensor, skip_slice: bool, q_out: Tensor | None) -> None:
        stages = ADD_BASE | SOFTMAX | SPLAT
        self._run_pass(stages if skip_slice else SLICE | stages, unary, out=q_out)

    def slice_softmax_splat_backward(self, q: Tensor, unary_gradient: Tensor, skip_splat: bool) -> None:
        stages = SLICE | SOFTMAX_BACKWARD
        self._run_pass(stages if skip_splat else stages | SPLAT, unary_gradient, q)
