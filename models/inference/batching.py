"""The batching policy: which jobs share a batch, and its default limits. It imports neither NumPy nor PyTorch."""

from collections.abc import Iterable
from typing import NamedTuple, Protocol

from crispseg.models.cpu_count import get_cpu_count
from crispseg.models.inference.jobs import Size

DEFAULT_MAX_BATCH_BYTES = 2_500_000_000


def get_default_max_batch_size(device_type: str) -> int:
    """Return the default number of images in a batch, for a `device_type` of "cpu" or "cuda"."""
    if device_type == "cuda":
        return 16
    # On two cores, an image takes 8% longer in a batch of four than alone.
    return 4 if get_cpu_count() > 2 else 1


def get_default_max_queue(device_type: str) -> int:
    """Return the default number of jobs that may be running or waiting."""
    return 256 if device_type == "cuda" else 32


def get_max_in_flight_batches(device_type: str) -> int:
    """Return how many batches may be launched and unfinished at once."""
    # Each has a thread, and a third only competes for the GIL. On the CPU, a launch also finishes its batch.
    return 2 if device_type == "cuda" else 1


class BatchKey(NamedTuple):
    """The properties that all jobs in a batch share."""

    input_shape: Size | None  # of the network; None for a job that has a prediction, or runs in windows
    padded_label_count: int
    iterations: int
    has_uint16_labels: bool
    is_approximate: bool = False  # whether the CRF is that of `approximate_crf.py`


class Workload(NamedTuple):
    """What a scheduler needs to know about a job."""

    batch_key: BatchKey
    estimated_bytes: int  # on the device, for a typical image
    work: float  # see `cost.estimate_work`


class BatchLimits(NamedTuple):
    """The limits of one batch. A job that exceeds `max_bytes` runs alone."""

    max_size: int
    max_bytes: int

    def allows(self, size: int, estimated_bytes: int) -> bool:
        """Return whether a batch may have `size` jobs that take `estimated_bytes` together."""
        return size == 1 or (size <= self.max_size and estimated_bytes <= self.max_bytes)


class HasWorkload(Protocol):
    @property
    def workload(self) -> Workload: ...


def select_batch[Item: HasWorkload](items: Iterable[Item], limits: BatchLimits) -> tuple[list[Item], list[Item]]:
    """Select the first item, so that none starves, and the later items with its batch key that fit.

    Args:
        items: The waiting items, oldest first.
        limits: The limits of the batch.

    Returns:
        The batch, and the items that remain waiting, both in their original order.
    """
    batch: list[Item] = []
    remaining: list[Item] = []
    batch_bytes = 0
    for item in items:
        workload = item.workload
        is_compatible = not batch or workload.batch_key == batch[0].workload.batch_key
        if is_compatible and limits.allows(len(batch) + 1, batch_bytes + workload.estimated_bytes):
            batch.append(item)
            batch_bytes += workload.estimated_bytes
        else:
            remaining.append(item)
    return batch, remaining
