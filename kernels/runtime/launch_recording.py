"""Records the device work of one call, from which `launch_plan.py` makes a plan.

A recorded function may touch device memory only through `TritonKernel`, `update_in_place` and `read_branch`: a replay
would omit any other operation. It may allocate tensors and take views of them.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor

from crispseg.kernels.runtime.kernel_graph import KernelCall

# Under Triton's interpreter, takes a kernel's tensors and returns its launch.
InterpretedCall = Callable[[Sequence[Tensor | None]], Callable[[], None]]


class Launch(NamedTuple):
    call: KernelCall | InterpretedCall
    tensors: Sequence[Tensor | None]


class Update(NamedTuple):
    function: Callable[[Tensor], object]
    tensors: tuple[Tensor]


class Read(NamedTuple):
    select_branch: Callable[[list[int]], Hashable]
    tensors: tuple[Tensor]
    branch: Hashable


Event = Launch | Update | Read

# The events keep their tensors alive, so every buffer of a recording has its own address.
_events: ContextVar[list[Event] | None] = ContextVar("events", default=None)


def is_capturing(device: torch.device) -> bool:
    """Return whether launches on `device` are being captured in a CUDA graph."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def is_recording() -> bool:
    """Return whether this thread's launches are being recorded for a plan."""
    return _events.get() is not None


@contextmanager
def record_events() -> Iterator[list[Event]]:
    """Yield a list that receives this thread's events, which also run as usual."""
    events: list[Event] = []
    token = _events.set(events)
    try:
        yield events
    finally:
        _events.reset(token)


def _record(event: Event) -> None:
    events = _events.get()
    if events is not None:
        events.append(event)


def run_and_record_launch(launch: Callable[[], None], event: Launch) -> None:
    """Call `launch`, which `event` describes."""
    _record(event)
    launch()


def update_in_place(function: Callable[[Tensor], Any], tensor: Tensor) -> Tensor:
    """Call `function` on the contiguous, 1-D `tensor`, and return `tensor`. `function` must hold no device tensor."""
    _record(Update(function, (tensor,)))
    function(tensor)
    return tensor


def read_branch[Branch: Hashable](tensor: Tensor, select_branch: Callable[[list[int]], Branch]) -> Branch:
    """Copy the contiguous, 1-D `tensor` to the host, and return `select_branch` of its values.

    A plan has separate launches for each result. `select_branch` must hold no device tensor.
    """
    branch = select_branch(tensor.tolist())
    _record(Read(select_branch, (tensor,), branch))
    return branch
