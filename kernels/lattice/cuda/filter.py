"""What the pointwise and the tiled filter share: the value buffers, the blur, and a cache of bound launches."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from crispseg.kernels.lattice.cuda.blur import bind_blur_launches
from crispseg.kernels.lattice.cuda.hash_table import VertexCounts
from crispseg.kernels.lattice.cuda.matrices import MATRIX_BLOCK_COLUMNS, MATRIX_BLOCK_ROWS, apply_matrices_kernel
from crispseg.kernels.lattice.interface import LatticeTopology, MeanFieldFilter
from crispseg.kernels.runtime.triton_launcher import BoundLaunch, ceil_div, next_power_of_two

BLOCK_BYTES = 2048  # 16 bytes for each of a program's 128 threads
MAX_GATHER_COLUMNS = 32  # the widest block of a kernel that doesn't reduce over a row
# For float16 rows up to this width, `apply_matrices_kernel` replaces cuBLAS, which takes five times as much host time.
MAX_MATRIX_KERNEL_WIDTH = 64


@dataclass(frozen=True)
class CudaTopology(LatticeTopology):
    """A lattice on the GPU."""

    neighbors: Tensor  # (axes, vertex_count, 2), from `VertexHashTable.find_neighbors`
    counts: VertexCounts


class CudaFilter(MeanFieldFilter):
    """The base of both GPU filters. A subclass adds the splat and the slice."""

    splat_sums: Tensor | None = None  # where a splat leaves its result for the blur, if not in `values`

    def __init__(self, topology: CudaTopology, row_width: int, dtype: torch.dtype, transposed: bool) -> None:
        self.neighbors = topology.neighbors
        self.counts = topology.counts
        self.transposed = transposed
        self.launch_cache: dict[tuple[Any, ...], list[BoundLaunch]] = {}
        values = self.neighbors.new_empty((topology.vertex_count, row_width), dtype=dtype)
        self.buffers = values, torch.empty_like(values)
        super().__init__(topology, *self.buffers)

        self.width_div_8 = row_width // 8
        self.block_elements = BLOCK_BYTES // dtype.itemsize
        self.whole_row_columns = next_power_of_two(row_width)  # for kernels that reduce over a row
        self.block_columns = min(self.whole_row_columns, MAX_GATHER_COLUMNS)  # for the others

    @property
    def term_slices(self) -> list[slice]:
        if not self.counts.is_exact:
            raise RuntimeError("this gradient of the CRF needs the vertex count, so a CUDA graph can't capture it")
        return super().term_slices

    def _mark_range_errors(self, out: Tensor) -> None:
        """Fill `out` with NaN if a feature was out of range in a graph's replay, which can't raise an error."""
        if self.counts.is_captured:
            term_count = len(self.counts.offsets) - 1
            out.masked_fill_(self.counts.counters[term_count : 2 * term_count].any(), math.nan)

    def _compute_grid(self, row_count: int, block_columns: int) -> tuple[int, int]:
        """Return the number of programs that cover `row_count` rows, and the number of rows in each."""
        block_rows = max(1, self.block_elements // block_columns)
        return ceil_div(row_count, block_rows) * ceil_div(self.width_div_8 * 8, block_columns), block_rows

    def _launch_cached(self, bind: Callable[..., list[BoundLaunch]], *arguments: Any) -> int:
        """Run the launches of `bind(*arguments)`, and return their count.

        Every iteration uses the same buffers, so the launches are bound once and cached by the buffers' addresses.
        """
        argument_keys = [argument.data_ptr() if isinstance(argument, Tensor) else argument for argument in arguments]
        key = bind.__name__, self.values.data_ptr(), *argument_keys
        launches = self.launch_cache.get(key)
        if launches is None:
            launches = self.launch_cache[key] = bind(*arguments)
        for launch in launches:
            launch()
        return len(launches)

    def _reset_buffers(self) -> None:
        """Discard the values and undo any swap, so that every iteration finds the same cached launches."""
        self.values, self.spare_values = self.buffers

    def _bind_blur(self) -> list[BoundLaunch]:
        block_count, block_rows = self._compute_grid(self.values.shape[0], self.block_columns)
        return bind_blur_launches(
            self.values,
            self.spare_values,
            self.splat_sums,
            self.neighbors,
            self.counts,
            self.transposed,
            block_count,
            block_rows,
            self.block_columns,
        )

    def blur(self) -> None:
        launch_count = self._launch_cached(self._bind_blur)
        if launch_count % 2:
            self.swap_buffers()

    def _bind_matrices(self, spatial_matrix: Tensor, bilateral_matrix: Tensor) -> list[BoundLaunch]:
        vertex_count, row_width = self.values.shape
        row_block_count = ceil_div(vertex_count, MATRIX_BLOCK_ROWS.value) + 1  # each term ends in a partial block
        launch = apply_matrices_kernel.bind(
            self.counts.get_program_count(row_block_count * ceil_div(row_width, MATRIX_BLOCK_COLUMNS.value)),
            self.values,
            self.spare_values,
            spatial_matrix,
            bilateral_matrix,
            self.counts.counters,
            *spatial_matrix.stride(),
            self.width_div_8,
        )
        return [launch]

    def apply_matrices(self, matrices: Sequence[Tensor]) -> None:
        is_kernel_faster = self.values.dtype == torch.float16 and self.values.shape[1] <= MAX_MATRIX_KERNEL_WIDTH
        is_crf = len(matrices) == 2 and matrices[0].stride() == matrices[1].stride()
        if is_crf and (is_kernel_faster or not self.counts.is_exact):
            self._launch_cached(self._bind_matrices, *matrices)
            self.swap_buffers()
        else:
            super().apply_matrices(matrices)
