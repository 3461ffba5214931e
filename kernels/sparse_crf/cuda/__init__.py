"""The approximate CRF on a GPU: from a batch's coarse scores to its labels, with no synchronization.

docs/served-crf.md explains the algorithm. `records.py` describes a batch, and the kernels run in the order of
`candidates.py`, `build.py`, `iterate.py` and `output.py`.
"""

import struct
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from crispseg.kernels.lattice.interface import check_memory
from crispseg.kernels.runtime.tables import upload_table
from crispseg.kernels.runtime.triton_launcher import next_power_of_two
from crispseg.kernels.sparse_crf import policy
from crispseg.kernels.sparse_crf.cuda import build, candidates, iterate, output, records
from crispseg.kernels.sparse_crf.cuda.records import Capacity, Geometry, pack_geometry
from crispseg.kernels.sparse_crf.cuda.workspace import Workspace, count_workspace_bytes

PROGRAMS_PER_MULTIPROCESSOR = 32
LABEL_BLOCK_ELEMENTS = 2048


class SparseCrfImage(NamedTuple):
    """One image's tensors. Keep them referenced until the batch has finished."""

    geometry: Geometry
    scores: Tensor  # contiguous float16 (*geometry.scores_size, row width), padded with -inf
    guide: Tensor  # uint8 (1, 3, height, width) on the CRF's grid, contiguous or channels-last
    labels: Tensor  # out: contiguous, with an element for each pixel of the result
    confidence: Tensor | None  # out: the same in uint8; 255 times the probability of each label


class _CapturedGraph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    table: Tensor
    overflow_flags: Tensor
    capacity: Capacity
    iterations: int


class SparseCrf:
    """A model's CRF under the symmetric normalization."""

    def __init__(
        self, device: torch.device, row_width: int, thresholds: policy.Thresholds, matrices: Tensor | None
    ) -> None:
        """Create a CRF for scores of `row_width` columns, at most `policy.MAX_ROW_WIDTH`.

        Args:
            matrices: (2, row_width, row_width) from `pad_matrices`, or None for the Potts model.
        """
        self._device = device
        self._row_width = row_width
        self._thresholds = thresholds
        self._matrices = matrices
        self._block_labels = next_power_of_two(row_width)
        self._mean_columns = min(row_width, records.MAX_MEAN_COLUMNS)
        # The values that a thread blurs. With few classes, most images keep at most four.
        self._group_width = 4 if row_width <= records.MAX_MEAN_COLUMNS else 8
        self._captured: _CapturedGraph | None = None
        self._program_count = 1
        if device.type == "cuda":
            multiprocessor_count = torch.cuda.get_device_properties(device).multi_processor_count
            self._program_count = PROGRAMS_PER_MULTIPROCESSOR * multiprocessor_count

    def capture_graph(self, images: Sequence[SparseCrfImage], iterations: int) -> None:
        """On the current stream, run `images`, and capture one CUDA graph for every batch within their capacity."""
        self.launch(images, iterations, use_graph=False)
        fields, capacity = _pack_table(images)
        table = upload_table(fields, self._device)
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(capture_error_mode="thread_local")
        overflow_flags = self._launch_kernels(table, len(images), capacity, iterations, images[0].labels.dtype)
        graph.capture_end()
        self._captured = _CapturedGraph(graph, table, overflow_flags, capacity, iterations)

    def launch(
        self, images: Sequence[SparseCrfImage], iterations: int, use_graph: bool, max_bytes: int | None = None
    ) -> Tensor:
        """Enqueue a batch on the current stream.

        Args:
            images: The batch. All labels have the same dtype, uint8 or uint16.
            iterations: The number of mean-field iterations, at least 1.
            use_graph: Whether the captured graph may be used. All its launches must be on one stream.
            max_bytes: A limit on the batch's workspace.

        Returns:
            For each image, on the host, 1 if its lattice didn't fit, so that its outputs are invalid, and otherwise 0.
            The values are valid once the stream has finished.

        Raises:
            LatticeTooLargeError: The workspace would exceed `max_bytes`.
        """
        fields, capacity = _pack_table(images)
        if max_bytes is not None:
            check_memory(count_workspace_bytes(capacity, self._mean_columns), max_bytes)
        captured = self._captured
        if use_graph and captured is not None and _fits_graph(captured, len(images), capacity, iterations):
            upload_table(fields, self._device, captured.table)
            captured.graph.replay()
            overflow_flags = captured.overflow_flags
        else:
            table = upload_table(fields, self._device)
            overflow_flags = self._launch_kernels(table, len(images), capacity, iterations, images[0].labels.dtype)
        return overflow_flags.to("cpu", non_blocking=True)

    def _launch_kernels(
        self, table: Tensor, image_count: int, capacity: Capacity, iterations: int, label_dtype: torch.dtype
    ) -> Tensor:
        """Launch every kernel for up to `image_count` images, and return their overflow flags."""
        workspace = Workspace(image_count, capacity, self._block_labels, self._mean_columns, self._device)
        program_count = max(self._program_count, image_count)
        self._select_samples(program_count, table, workspace, image_count)
        self._build_lattice(program_count, table, workspace)
        mass = self._blur(program_count, table, workspace, workspace.mass[0], workspace.mass[::-1], 1)
        values = mass
        for iteration in range(iterations):
            values = self._iterate(program_count, table, workspace, values, iteration == 0)
        output.slice_pixels_kernel(
            program_count,
            table,
            workspace.counters,
            workspace.candidates,
            workspace.keys,
            workspace.slot_vertices,
            mass,
            values,
            self._mean_columns // 8,
            self._thresholds.settled_margin,
        )
        has_uint16_labels = label_dtype == torch.uint16
        output.write_labels_kernel(
            program_count, table, workspace.column_labels, workspace.candidates, has_uint16_labels, self._block_labels
        )
        return workspace.counters[:, records.HAS_OVERFLOWED.value].contiguous()

    def _select_samples(self, program_count: int, table: Tensor, workspace: Workspace, image_count: int) -> None:
        block_labels = self._block_labels
        candidates.flag_labels_kernel(
            program_count,
            table,
            workspace.label_flags,
            self._row_width,
            self._thresholds.pruned_gap,
            LABEL_BLOCK_ELEMENTS // block_labels,
            block_labels,
        )
        candidates.list_labels_kernel(
            image_count,
            table,
            workspace.label_flags,
            workspace.column_labels,
            workspace.counters,
            self._group_width,
            block_labels,
        )
        candidates.rank_labels_kernel(
            program_count,
            table,
            workspace.column_labels,
            workspace.candidates,
            workspace.samples,
            workspace.counters,
            self._row_width,
            self._thresholds.settled_margin,
            block_labels,
        )

    def _build_lattice(self, program_count: int, table: Tensor, workspace: Workspace) -> None:
        counters = workspace.counters
        hash_table = workspace.keys, workspace.slot_vertices
        build.clear_lattice_kernel(program_count, table, counters, workspace.keys, workspace.mass[0])
        for dimension_count in (records.SPATIAL_D.value, records.BILATERAL_D.value):
            build.insert_vertices_kernel(
                program_count, table, counters, workspace.samples, *hash_table, workspace.vertex_slots, dimension_count
            )
        build.link_samples_kernel(
            program_count,
            table,
            counters,
            workspace.samples,
            *hash_table,
            workspace.corner_vertices,
            workspace.corner_weights,
            workspace.mass[0],
            workspace.neighbors,
            workspace.sums,
            self._mean_columns // 8,
        )
        build.find_neighbors_kernel(
            program_count,
            table,
            counters,
            *hash_table,
            workspace.vertex_slots,
            workspace.neighbors,
            self._mean_columns // 8,
        )

    def _blur(
        self,
        program_count: int,
        table: Tensor,
        workspace: Workspace,
        source: Tensor,
        targets: Sequence[Tensor],
        block_columns: int,
    ) -> Tensor:
        """Blur `source` through the two `targets` in turn, and return the first, which holds the result."""
        axes_per_launch = iterate.AXES_PER_LAUNCH.value
        last_axes = range(axes_per_launch - 1, records.BILATERAL_D.value + 1, axes_per_launch)
        for launch_index, last_axis in enumerate(last_axes):
            target = targets[launch_index % 2]
            iterate.blur_vertices_kernel(
                program_count,
                table,
                workspace.counters,
                workspace.neighbors,
                source,
                target,
                self._mean_columns // 8,
                last_axis,
                block_columns,
            )
            source = target
        return source

    def _iterate(
        self, program_count: int, table: Tensor, workspace: Workspace, values: Tensor, is_first: bool
    ) -> Tensor:
        """Return the next iteration's vertex values. In the first iteration, `values` is the blurred mass."""
        iterate.update_samples_kernel(
            program_count,
            table,
            workspace.counters,
            workspace.candidates,
            workspace.samples,
            workspace.corner_vertices,
            workspace.corner_weights,
            workspace.splatted,
            workspace.sums,
            values,
            self._mean_columns // 8,
            policy.MIN_PROBABILITY_CHANGE,
            is_first,
        )
        values = self._blur(program_count, table, workspace, workspace.sums, workspace.values, self._group_width)
        if self._matrices is None:
            return values
        iterate.mix_labels_kernel(
            program_count,
            table,
            workspace.counters,
            workspace.column_labels,
            self._matrices,
            values,
            workspace.values[1],
            self._mean_columns // 8,
            self._row_width,
            self._block_labels,
        )
        return workspace.values[1]


def _pack_table(images: Sequence[SparseCrfImage]) -> tuple[bytearray, Capacity]:
    """Return the batch's table, and the capacity that the batch needs."""
    table = bytearray(struct.pack("q", len(images)))
    pixel_count = sample_count = vertex_count = 0
    for geometry, scores, guide, labels, confidence in images:
        _, channel_stride, row_stride, column_stride = guide.stride()
        table += records.BATCH_FIELDS.pack(
            scores.data_ptr(),
            guide.data_ptr(),
            labels.data_ptr(),
            0 if confidence is None else confidence.data_ptr(),
            row_stride if geometry.grid_to_scores[1].length == 1 else column_stride,
            channel_stride,
            pixel_count,
            sample_count,
            vertex_count,
        )
        geometry_fields, capacity = pack_geometry(geometry)
        table += geometry_fields
        pixel_count += capacity.pixel_count
        sample_count += capacity.sample_count
        vertex_count += capacity.vertex_count
    return table, Capacity(pixel_count, sample_count, vertex_count)


def _fits_graph(captured: _CapturedGraph, image_count: int, capacity: Capacity, iterations: int) -> bool:
    has_capacity = all(needed <= available for needed, available in zip(capacity, captured.capacity, strict=True))
    return has_capacity and iterations == captured.iterations and image_count <= len(captured.overflow_flags)
