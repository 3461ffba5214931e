"""The CUDA streams that a batch runs on. On the CPU, only their lock has an effect."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch


class DeviceStreams:
    """A main stream, and a side stream that prepares uploads and lattices while the main one runs the previous batch.

    PyTorch reuses a freed buffer at once on the stream that allocated it. So a buffer from the side stream, or from
    the host, must stay referenced until the main stream has finished with it.
    """

    def __init__(self, device: torch.device) -> None:
        self._lock = threading.Lock()
        is_cuda = device.type == "cuda"
        self._main = torch.cuda.Stream(device, priority=0) if is_cuda else None
        self._side = torch.cuda.Stream(device, priority=-1) if is_cuda else None

    @contextmanager
    def use_main_stream(self) -> Iterator[None]:
        """Run the block on the main stream, in inference mode, and exclude other threads."""
        with self._lock, torch.inference_mode(), _use_stream(self._main):
            try:
                yield
            except BaseException:
                # The traceback still references the buffers that the device may be using.
                if self._main is not None and self._side is not None:
                    self._side.synchronize()
                    self._main.synchronize()
                raise

    def use_side_stream(self) -> AbstractContextManager[object]:
        """Run the block on the side stream. Call it inside `use_main_stream`."""
        return _use_stream(self._side)

    def join_side_stream(self) -> None:
        """Make the main stream wait for the work that is on the side stream now."""
        if self._main is not None and self._side is not None:
            self._main.wait_stream(self._side)

    def synchronize(self) -> None:
        """Block until the main stream has finished its work."""
        if self._main is not None:
            self._main.synchronize()

    def record_event(self, blocking: bool) -> torch.cuda.Event | None:
        """Return an event after the main stream's work, or None on the CPU.

        A thread that waits for a `blocking` event sleeps. Otherwise it spins, which has a lower latency.
        """
        if self._main is None:
            return None
        return self._main.record_event(torch.cuda.Event(blocking=blocking))


def _use_stream(stream: torch.cuda.Stream | None) -> AbstractContextManager[object]:
    if stream is None:
        return nullcontext()
    # This is faster to enter than `torch.cuda.stream`. It is a new object, because one can't be entered twice at once.
    return torch.Stream(stream.stream_id, stream.device_index, stream.device_type)
