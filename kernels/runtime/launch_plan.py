"""Repeats a function's GPU work without running its Python again, for inputs so small that the host limits them.

A *plan* is a recording (`launch_recording.py`) in which consecutive launches are one `KernelGraph`, and each address is
relative to a *base*: an input, the output, or a workspace. A replay takes its workspaces from PyTorch's allocator, and
launches on the current stream. So a plan holds no tensor, and threads and streams can share it.

Each host read ends a *segment*, and its result selects the next one. A segment has one workspace.
"""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from crispseg.kernels.runtime.kernel_graph import KernelCall, KernelGraph, Pointer
from crispseg.kernels.runtime.launch_recording import (
    Event,
    InterpretedCall,
    Launch,
    Read,
    Update,
    is_capturing,
    record_events,
)
from crispseg.kernels.runtime.precompile import is_dry_run

MAX_PLAN_COUNT = 32
MAX_BRANCH_COUNT = 16
BUFFER_ALIGNMENT = 512  # as in PyTorch's allocator


class _View(NamedTuple):
    """A recorded tensor, flattened."""

    pointer: Pointer
    dtype: torch.dtype
    length: int


class _Replay:
    """The bases of one replay: its inputs, then each segment's workspace, then the output."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        self.bases = list(inputs)
        self.addresses = [tensor.data_ptr() for tensor in inputs]
        self.branch: Hashable = None

    def allocate_base(self, shape: Sequence[int], dtype: torch.dtype) -> None:
        self.bases.append(self.bases[0].new_empty(shape, dtype=dtype))
        self.addresses.append(self.bases[-1].data_ptr())

    def get_tensor(self, view: _View) -> Tensor:
        base = self.bases[view.pointer.base_index]
        if base.dtype != view.dtype:
            base = base.view(view.dtype)
        offset = base.storage_offset() + view.pointer.byte_offset // view.dtype.itemsize
        return base.as_strided((view.length,), (1,), offset)


@dataclass
class _Segment:
    """The steps up to and including a host read, or up to the end."""

    new_bases: list[tuple[Sequence[int], torch.dtype]] = field(default_factory=list)
    steps: list[Callable[[_Replay], object]] = field(default_factory=list)
    branches: dict[Hashable, "_Segment"] = field(default_factory=dict)
    is_last: bool = False


class _Layout:
    """Places a recording's buffers in workspaces. Buffers whose lifetimes don't overlap share memory."""

    def __init__(self, events: Sequence[Event], inputs: Sequence[Tensor], output: Tensor) -> None:
        self.workspace_bytes = [0]
        self._first_workspace = len(inputs)
        self._origins: dict[int, tuple[Pointer, int]] = {}  # storage -> a pointer, and its recorded address
        self._live_ranges: dict[int, tuple[int, int, int]] = {}  # storage -> workspace, start, stop
        output_index = len(inputs) + 1 + sum(isinstance(event, Read) for event in events)
        for base_index, tensor in [*enumerate(inputs), (output_index, output)]:
            self._origins[_get_storage_address(tensor)] = Pointer(base_index, 0), tensor.data_ptr()

        uses = [[tensor for tensor in event.tensors if tensor is not None] for event in events]
        last_uses = {_get_storage_address(tensor): index for index, tensors in enumerate(uses) for tensor in tensors}
        for index, (event, tensors) in enumerate(zip(events, uses, strict=True)):
            for tensor in tensors:
                if _get_storage_address(tensor) not in self._origins:
                    self._place_buffer(tensor.untyped_storage())
            for storage_address in map(_get_storage_address, tensors):
                if last_uses[storage_address] == index:
                    self._live_ranges.pop(storage_address, None)
            if isinstance(event, Read):
                self.workspace_bytes.append(0)

    def _place_buffer(self, storage: torch.UntypedStorage) -> None:
        """Take the first gap that fits. Only the current segment's workspace can grow."""
        size = storage.nbytes() + -storage.nbytes() % BUFFER_ALIGNMENT
        for workspace, capacity in enumerate(self.workspace_bytes):
            offset = 0
            for other_workspace, start, stop in sorted(self._live_ranges.values()):
                if other_workspace == workspace and offset + size > start:
                    offset = stop
            if offset + size <= capacity:
                break
        self.workspace_bytes[workspace] = max(capacity, offset + size)
        self._live_ranges[storage.data_ptr()] = workspace, offset, offset + size
        self._origins[storage.data_ptr()] = Pointer(self._first_workspace + workspace, offset), storage.data_ptr()

    def get_view(self, tensor: Tensor) -> _View:
        (base_index, byte_offset), address = self._origins[_get_storage_address(tensor)]
        return _View(Pointer(base_index, byte_offset + tensor.data_ptr() - address), tensor.dtype, tensor.numel())


def _get_storage_address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _launch_graph(graph: KernelGraph, replay: _Replay) -> None:
    graph.launch(replay.addresses)


def _launch_interpreted(call: InterpretedCall, views: Sequence[_View | None], replay: _Replay) -> None:
    call([view and replay.get_tensor(view) for view in views])()


def _update(function: Callable[[Tensor], object], view: _View, replay: _Replay) -> None:
    function(replay.get_tensor(view))


def _read(select_branch: Callable[[list[int]], Hashable], view: _View, replay: _Replay) -> None:
    replay.branch = select_branch(replay.get_tensor(view).tolist())


def _make_segments(
    events: Sequence[Event], inputs: Sequence[Tensor], output: Tensor
) -> list[tuple[Hashable, _Segment]]:
    """Return each segment of a recording, with the branch that leads to it."""
    layout = _Layout(events, inputs, output)
    branches = [None, *[event.branch for event in events if isinstance(event, Read)]]
    segments = [_Segment([((byte_count,), torch.uint8)]) for byte_count in layout.workspace_bytes]
    segments[-1].new_bases.append((output.shape, output.dtype))
    segments[-1].is_last = True
    step_lists = (segment.steps for segment in segments)
    steps = next(step_lists)
    for _, group in groupby(events, type):
        graph_calls = []
        for event in group:
            views = [None if tensor is None else layout.get_view(tensor) for tensor in event.tensors]
            match event:
                case Launch(KernelCall() as call):
                    graph_calls.append((call, [view.pointer for view in views if view is not None]))
                case Launch(call) if callable(call):
                    steps.append(partial(_launch_interpreted, call, views))
                case Update(function, (tensor,)):
                    steps.append(partial(_update, function, layout.get_view(tensor)))
                case Read(select_branch, (tensor,)):
                    steps.append(partial(_read, select_branch, layout.get_view(tensor)))
                    steps = next(step_lists)
        if graph_calls:
            steps.append(partial(_launch_graph, KernelGraph(output.get_device(), graph_calls)))
    return list(zip(branches, segments, strict=True))


def _replay_plan(root: _Segment, inputs: Sequence[Tensor]) -> Tensor | None:
    """Run the plan and return its output, or None if it lacks the branch that these inputs take."""
    replay = _Replay(inputs)
    segment = root
    while not segment.is_last:
        next_segment = segment.branches.get(replay.branch)
        if next_segment is None:
            return None
        segment = next_segment
        for shape, dtype in segment.new_bases:
            replay.allocate_base(shape, dtype)
        for step in segment.steps:
            step(replay)
    return replay.bases[-1]


_plans: OrderedDict[Hashable, _Segment] = OrderedDict()  # from the least to the most recently used
_plans_lock = threading.Lock()


def _extend_plan(root: _Segment, function: Callable[[], Tensor], inputs: Sequence[Tensor]) -> Tensor:
    """Return `function()`, and add the segments of that call that the plan `root` lacks."""
    if len(set(map(_get_storage_address, inputs))) < len(inputs):  # a recording couldn't tell the inputs apart
        return function()
    with record_events() as events:
        output = function()
    parent = root
    with _plans_lock:
        for branch, segment in _make_segments(events, inputs, output):
            if branch not in parent.branches and len(parent.branches) == MAX_BRANCH_COUNT:
                del parent.branches[next(iter(parent.branches))]
            parent = parent.branches.setdefault(branch, segment)
    return output


def run_with_launch_plan(function: Callable[[], Tensor], key: Hashable, inputs: Sequence[Tensor]) -> Tensor:
    """Return `function()`, or replay it. The second call with one `key` and one layout of `inputs` is recorded.

    Args:
        function: Follows the rules of `launch_recording.py`, and changes no input. It returns a new contiguous tensor,
            which it first uses after its last host read. A read's result may change only sizes.
        key: Everything else that the launches depend on.
        inputs: The device tensors that `function` uses and doesn't allocate.
    """
    device = inputs[0].device
    if is_dry_run() or is_capturing(device):
        return function()
    layouts = [(tensor.shape, tensor.stride(), tensor.dtype, tensor.data_ptr() % 16) for tensor in inputs]
    full_key = key, device, *layouts
    root = _plans.get(full_key)
    if root is None:  # one-time work, such as a kernel's verification, happens in this call and stays out of the plan
        output: Tensor | None = function()
        root = _Segment()
    else:
        output = _replay_plan(root, inputs)
    if output is None:
        output = _extend_plan(root, function, inputs)
    with _plans_lock:
        _plans[full_key] = root
        _plans.move_to_end(full_key)
        if len(_plans) > MAX_PLAN_COUNT:
            _plans.popitem(last=False)
    return output
