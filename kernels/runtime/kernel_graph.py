"""Builds a CUDA graph node by node, through the driver's API, so that its pointers can change between launches.

PyTorch builds graphs only by stream capture. A library can't do that unnoticed: while a capture lasts, a device
synchronization or a random number in any other thread fails.
"""

import ctypes
import struct
import threading
import weakref
from collections.abc import Callable, Sequence
from ctypes import byref, c_size_t, c_uint, c_uint64, c_void_p
from functools import cache, partial
from typing import Any, NamedTuple

# A CUgraphEdgeData that lets a kernel start at its predecessor's `griddepcontrol.launch_dependents`.
PROGRAMMATIC_EDGE = struct.pack("3B5x", 1, 0, 1)  # from_port, to_port, type


class KernelCall(NamedTuple):
    """A launch without its leading parameters, the pointers."""

    function: int  # a CUfunction
    program_count: int
    thread_count: int
    shared_bytes: int
    is_dependent_launch: bool  # whether the kernel itself waits for the previous one
    scalars: Sequence[bytes]  # the parameters after the pointers, of up to 8 bytes each
    get_current_stream: Callable[[int], int]


class Pointer(NamedTuple):
    """An address, relative to one of the base addresses that `KernelGraph.launch` takes."""

    base_index: int
    byte_offset: int


class _KernelNodeParams(ctypes.Structure):
    """The driver's CUDA_KERNEL_NODE_PARAMS_v2."""

    _fields_ = (
        ("func", c_void_p),
        ("gridDim", c_uint * 3),
        ("blockDim", c_uint * 3),
        ("sharedMemBytes", c_uint),
        ("kernelParams", c_void_p),
        ("extra", c_void_p),
        ("kern", c_void_p),
        ("ctx", c_void_p),
    )


@cache
def _load_driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call_driver(name: str, *arguments: Any) -> None:
    status = getattr(_load_driver(), name)(*arguments)
    if status != 0:
        raise RuntimeError(f"{name} failed with CUDA driver error {status}")


@cache
def _get_primary_context(device_index: int) -> c_void_p:
    device = ctypes.c_int()
    _call_driver("cuDeviceGet", byref(device), device_index)
    context = c_void_p()
    _call_driver("cuDevicePrimaryCtxRetain", byref(context), device)
    return context


class _Node:
    """One kernel's parameters, in the memory layout that the driver reads."""

    def __init__(self, call: KernelCall, pointers: Sequence[Pointer]) -> None:
        self.handle = c_void_p()
        self._pointers = pointers
        scalar_values = [int.from_bytes(scalar, "little") for scalar in call.scalars]
        count = len(pointers) + len(scalar_values)
        self._values = (c_uint64 * count)(*[0] * len(pointers), *scalar_values)
        first_address = ctypes.addressof(self._values)
        self._value_addresses = (c_void_p * count)(*range(first_address, first_address + 8 * count, 8))
        grid = call.program_count, 1, 1
        block = call.thread_count, 1, 1
        parameters_address = ctypes.addressof(self._value_addresses)
        self.params = byref(_KernelNodeParams(call.function, grid, block, call.shared_bytes, parameters_address))

    def set_pointers(self, bases: Sequence[int]) -> None:
        self._values[: len(self._pointers)] = [bases[base_index] + offset for base_index, offset in self._pointers]


def _add_node(graph: c_void_p, node: _Node, previous_node: _Node | None, is_dependent_launch: bool) -> None:
    """Add `node` to `graph`, after `previous_node`. Drivers before CUDA 12.3 have only ordinary edges."""
    has_programmatic_edge = is_dependent_launch and hasattr(_load_driver(), "cuGraphAddDependencies_v2")
    add_node = partial(_call_driver, "cuGraphAddKernelNode_v2", byref(node.handle), graph)
    if previous_node is None:
        add_node(None, c_size_t(0), node.params)
    elif has_programmatic_edge:
        add_node(None, c_size_t(0), node.params)
        edge = byref(previous_node.handle), byref(node.handle), PROGRAMMATIC_EDGE
        _call_driver("cuGraphAddDependencies_v2", graph, *edge, c_size_t(1))
    else:
        add_node(byref(previous_node.handle), c_size_t(1), node.params)


class KernelGraph:
    """A sequence of kernels on one device, launched with one driver call. Threads and streams can share it."""

    def __init__(self, device_index: int, calls: Sequence[tuple[KernelCall, Sequence[Pointer]]]) -> None:
        """Take each kernel and its pointers. The graph is built by the first launch."""
        self._device_index = device_index
        self._calls = calls
        self._get_current_stream = calls[0][0].get_current_stream
        self._lock = threading.Lock()
        self._executable: c_void_p | None = None
        self._nodes_by_base: dict[int, list[_Node]] = {}
        self._bases: Sequence[int | None] = ()  # those that the executable's nodes hold

    def launch(self, bases: Sequence[int]) -> None:
        """Launch the kernels on the current stream. Only nodes whose base addresses have changed cost host time."""
        stream = c_void_p(self._get_current_stream(self._device_index))
        _call_driver("cuCtxPushCurrent_v2", _get_primary_context(self._device_index))
        try:
            with self._lock:
                if self._executable is None:
                    self._instantiate(bases)
                elif bases != self._bases:
                    self._update_nodes(bases)
                _call_driver("cuGraphLaunch", self._executable, stream)
        finally:
            _call_driver("cuCtxPopCurrent_v2", byref(c_void_p()))

    def _destroy_on_collection(self, function_name: str, handle: c_void_p) -> None:
        finalizer = weakref.finalize(self, getattr(_load_driver(), function_name), handle)
        finalizer.atexit = False

    def _instantiate(self, bases: Sequence[int]) -> None:
        nodes_by_base: dict[int, list[_Node]] = {}
        graph = c_void_p()
        _call_driver("cuGraphCreate", byref(graph), 0)
        self._destroy_on_collection("cuGraphDestroy", graph)  # an update needs the graph's node handles
        previous_node = None
        for call, pointers in self._calls:
            node = _Node(call, pointers)
            node.set_pointers(bases)
            _add_node(graph, node, previous_node, call.is_dependent_launch)
            for base_index in {pointer.base_index for pointer in pointers}:
                nodes_by_base.setdefault(base_index, []).append(node)
            previous_node = node
        executable = c_void_p()
        _call_driver("cuGraphInstantiateWithFlags", byref(executable), graph, c_uint64(0))
        self._destroy_on_collection("cuGraphExecDestroy", executable)
        self._nodes_by_base = nodes_by_base
        self._executable = executable
        self._bases = list(bases)

    def _update_nodes(self, bases: Sequence[int]) -> None:
        """Move the nodes' pointers to `bases`. Launches that are already enqueued keep theirs."""
        moved_nodes: set[_Node] = set()
        for base_index, nodes in self._nodes_by_base.items():
            if bases[base_index] != self._bases[base_index]:
                moved_nodes.update(nodes)
        self._bases = [None] * len(bases)  # so that after an interruption, the next launch updates every node
        for node in moved_nodes:
            node.set_pointers(bases)
            _call_driver("cuGraphExecKernelNodeSetParams_v2", self._executable, node.handle, node.params)
        self._bases = list(bases)
