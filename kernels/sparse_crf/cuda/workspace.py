"""The buffers of one batch. Each image has a part of each, which its record locates."""

import torch

from crispseg.kernels.sparse_crf.cuda import records
from crispseg.kernels.sparse_crf.cuda.records import Capacity


class Workspace:
    """The buffers for `image_count` images within `capacity`. The kernels' parameters describe their contents."""

    def __init__(
        self, image_count: int, capacity: Capacity, block_labels: int, mean_columns: int, device: torch.device
    ) -> None:
        pixel_count, sample_count, vertex_count = capacity

        def allocate(count: int, dtype: torch.dtype) -> torch.Tensor:
            return torch.empty(count, dtype=dtype, device=device)

        self.counters = torch.zeros(image_count, records.COUNTER_COUNT.value, dtype=torch.int64, device=device)
        self.label_flags, self.column_labels = torch.zeros(
            2, image_count, block_labels, dtype=torch.int32, device=device
        )
        self.candidates = allocate(pixel_count * records.CANDIDATE_COUNT.value, torch.int32)
        self.samples = allocate(sample_count, torch.int32)
        self.splatted = allocate(sample_count * records.CANDIDATE_COUNT.value, torch.float16)
        entry_count = sample_count * records.CORNER_COUNT.value
        self.corner_vertices = allocate(entry_count, torch.int32)
        self.corner_weights = allocate(entry_count, torch.float16)
        self.vertex_slots = allocate(entry_count, torch.int32)
        slot_count = sample_count * records.SLOTS_PER_SAMPLE.value
        self.keys = allocate(slot_count, torch.int64)
        self.slot_vertices = allocate(slot_count, torch.int32)
        self.neighbors = allocate(vertex_count * (records.BILATERAL_D.value + 1) * 2, torch.int32)
        self.mass = [allocate(vertex_count, torch.float32) for _ in range(2)]
        self.sums = allocate(vertex_count * mean_columns, torch.float32)
        self.values = [allocate(vertex_count * mean_columns, torch.float16) for _ in range(2)]


def count_workspace_bytes(capacity: Capacity, mean_columns: int) -> int:
    """Return the bytes of a `Workspace` that grow with `capacity`."""
    pixel_bytes = 4 * records.CANDIDATE_COUNT.value
    sample_bytes = 4 + 2 * records.CANDIDATE_COUNT.value + 10 * records.CORNER_COUNT.value
    sample_bytes += 12 * records.SLOTS_PER_SAMPLE.value
    vertex_bytes = 8 * (records.BILATERAL_D.value + 1) + 8 + 8 * mean_columns
    pixel_count, sample_count, vertex_count = capacity
    return pixel_count * pixel_bytes + sample_count * sample_bytes + vertex_count * vertex_bytes
