"""Limits the requests, bytes and pixels that all HTTP workers hold together."""

import threading
from collections.abc import Iterable
from enum import IntEnum
from pathlib import Path
from typing import Self

import numpy as np

from crispseg.service.errors import OverloadedError
from crispseg.service.settings import MAX_WORKERS, ResolvedSettings

# Above this fraction of `max_bytes_in_flight`, slow uploads and responses are ended.
HIGH_USAGE_FRACTION = 0.9


class Resource(IntEnum):
    """What a request reserves. The value is the resource's row in the shared counters."""

    REQUESTS = 0
    BYTES = 1
    PIXELS = 2


_OVERLOAD_CAUSES = {
    Resource.REQUESTS: "too many requests",
    Resource.BYTES: "too many bytes in uploads and responses at once",
    Resource.PIXELS: "too many pixels at once",
}


def open_shared_counters(path: Path, create: bool = False) -> np.ndarray:
    """Map the file at `path` as a (resources, MAX_WORKERS) int64 array. With `create`, it starts as zeros.

    Each worker writes only its own column, so the workers share no lock that a crash could leave held.
    """
    return np.asarray(np.memmap(path, np.int64, "w+" if create else "r+", shape=(len(Resource), MAX_WORKERS)))


class AdmissionController:
    """One worker's view of the shared counters and their limits.

    Args:
        counters: (resources, workers or more) int64, from `open_shared_counters`.
        worker_index: the column that this worker writes.
    """

    def __init__(self, counters: np.ndarray, worker_index: int, settings: ResolvedSettings) -> None:
        # Summing a short memoryview is faster than a call into NumPy.
        self._counters = [row[: settings.workers].data for row in counters]
        self._worker_index = worker_index
        self.lock = threading.Lock()
        self.limits = {
            Resource.REQUESTS: settings.max_queue,
            Resource.BYTES: settings.max_bytes_in_flight,
            Resource.PIXELS: settings.max_pixels_in_flight,
        }

    @classmethod
    def for_single_worker(cls, settings: ResolvedSettings) -> Self:
        """Return a controller whose counters no other process shares."""
        return cls(np.zeros((len(Resource), 1), np.int64), 0, settings)

    def get_usage(self, resource: Resource) -> int:
        """Return how much of `resource` all workers hold."""
        return sum(self._counters[resource])

    def add_usage(self, resource: Resource, amount: int) -> None:
        """Add `amount`, which may be negative, to this worker's counter. The caller holds `lock`."""
        self._counters[resource][self._worker_index] += amount


class Reservation:
    """The resources that one request holds.

    A request that alone holds a resource is never refused it, so any request within its own limits can be served.
    """

    def __init__(self, controller: AdmissionController) -> None:
        self._controller = controller
        self._amounts = [0] * len(Resource)

    def check(self, resource: Resource, amount: int) -> None:
        """Raise `OverloadedError` if `amount` more of `resource` isn't available now."""
        own_usage = self._amounts[resource]
        total_usage = self._controller.get_usage(resource)
        # A client decides how long its bytes are held. Each transfer must leave half its own size free, so that large
        # transfers are refused while small ones still fit.
        headroom = (own_usage + amount) // 2 if resource is Resource.BYTES else 0
        if total_usage > own_usage and total_usage + amount + headroom > self._controller.limits[resource]:
            raise OverloadedError.from_cause(_OVERLOAD_CAUSES[resource])

    def acquire(self, resource: Resource, amount: int) -> None:
        """Reserve `amount` more of `resource`, or raise `OverloadedError`. Thread-safe."""
        with self._controller.lock:
            self.check(resource, amount)
            self._controller.add_usage(resource, amount)
            self._amounts[resource] += amount

    def release(self, resources: Iterable[Resource] = tuple(Resource)) -> None:
        """Release all that this reservation holds of `resources`."""
        with self._controller.lock:
            for resource in resources:
                self._controller.add_usage(resource, -self._amounts[resource])
                self._amounts[resource] = 0

    def is_contending_for_bytes(self) -> bool:
        """Return whether other requests hold bytes too, and `max_bytes_in_flight` is nearly used up."""
        total_usage = self._controller.get_usage(Resource.BYTES)
        threshold = HIGH_USAGE_FRACTION * self._controller.limits[Resource.BYTES]
        return total_usage > max(threshold, self._amounts[Resource.BYTES])
