"""Sends and receives messages over a Unix socket that only the server's processes can reach.

A frame is the number of arrays, the sizes of the pickled message and of each array, and then these in turn. The arrays
are outside the pickle, so that a large one is copied once, directly into a buffer that the receiver allocates. A peer
sends no frame before its previous one has been answered, so one read may take all that has arrived.
"""

import pickle
import socket
import struct
from collections.abc import Callable, Generator
from selectors import EVENT_READ, EVENT_WRITE
from typing import Any

import numpy as np

from crispseg.service.ipc.messages import Request, Response

# A transfer is a coroutine. When a non-blocking socket isn't ready, it yields the selector event that it waits for.
type Transfer[T] = Generator[int, None, T]
# Returns a uint8 array of the given number of bytes.
BufferAllocator = Callable[[int], np.ndarray]

_SIZE = struct.Struct("Q")
# Enough for everything before a result's arrays.
FIRST_READ_BYTES = 4096
# The kernel may cap this. An image that fits is sent without waiting for the receiver.
SEND_BUFFER_BYTES = 4 << 20


def allocate_pageable_buffer(byte_count: int) -> np.ndarray:
    """Return an uninitialized uint8 array in ordinary host memory."""
    return np.empty(byte_count, np.uint8)


def enlarge_send_buffer(connection: socket.socket) -> None:
    """Request a send buffer of `SEND_BUFFER_BYTES` for `connection`."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SEND_BUFFER_BYTES)


def send_message(connection: socket.socket, message: Request | Response) -> Transfer[None]:
    """Return a transfer that sends `message`. It raises `OSError` if the peer has closed the connection."""
    buffers: list[pickle.PickleBuffer] = []
    body = pickle.dumps(message, protocol=5, buffer_callback=buffers.append)
    arrays = [buffer.raw() for buffer in buffers]
    sizes = [_SIZE.pack(size) for size in (len(arrays), len(body), *map(len, arrays))]
    views = [memoryview(b"".join(sizes)), memoryview(body), *arrays]
    while views:
        try:
            sent_bytes = connection.sendmsg(views)
        except BlockingIOError:
            yield EVENT_WRITE
            continue
        while views and sent_bytes >= views[0].nbytes:
            sent_bytes -= views.pop(0).nbytes
        if sent_bytes:
            views[0] = views[0][sent_bytes:]


def receive_message(
    connection: socket.socket,
    allocate_buffer: BufferAllocator = allocate_pageable_buffer,
    first_read_bytes: int = FIRST_READ_BYTES,
) -> Transfer[Any]:
    """Return a transfer that receives one message. It raises `OSError` if the peer has closed the connection.

    Args:
        allocate_buffer: Allocates the message's arrays.
        first_read_bytes: A frame of up to this size may take one system call, but its arrays are then copied twice.
    """
    reader = _FrameReader(connection)
    yield from reader.read_ahead(first_read_bytes)
    (array_count,) = _SIZE.unpack((yield from reader.read(_SIZE.size)))
    size_fields = yield from reader.read((1 + array_count) * _SIZE.size)
    body_size, *array_sizes = (size for (size,) in _SIZE.iter_unpack(size_fields))
    body = yield from reader.read(body_size)
    arrays = [allocate_buffer(size) for size in array_sizes]
    for array in arrays:
        yield from reader.read_into(array.data)
    return pickle.loads(body, buffers=arrays)


class _FrameReader:
    """Reads first from the bytes that `read_ahead` has received, and then from the connection."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._unread = memoryview(b"")

    def read_ahead(self, max_byte_count: int) -> Transfer[None]:
        view = allocate_pageable_buffer(max_byte_count).data
        self._unread = view[: (yield from self._receive(view, 0))]

    def read(self, byte_count: int) -> Transfer[memoryview]:
        if byte_count <= len(self._unread):
            return self._take_unread(byte_count)
        view = allocate_pageable_buffer(byte_count).data
        yield from self.read_into(view)
        return view

    def read_into(self, view: memoryview) -> Transfer[None]:
        unread = self._take_unread(len(view))
        offset = len(unread)
        view[:offset] = unread
        while offset < len(view):
            offset += yield from self._receive(view[offset:], socket.MSG_WAITALL)

    def _take_unread(self, max_byte_count: int) -> memoryview:
        taken = self._unread[:max_byte_count]
        self._unread = self._unread[max_byte_count:]
        return taken

    def _receive(self, view: memoryview, flags: int) -> Transfer[int]:
        while True:
            try:
                byte_count = self._connection.recv_into(view, 0, flags)
            except BlockingIOError:
                yield EVENT_READ
                continue
            if byte_count == 0:
                raise ConnectionResetError("the peer closed the connection")
            return byte_count


def run_transfer[T](transfer: Transfer[T]) -> T:
    """Run a transfer on a blocking socket to completion, and return its result."""
    try:
        while True:
            next(transfer)
    except StopIteration as stop:
        return stop.value


def is_open(connection: socket.socket) -> bool:
    """Return whether the peer has not closed `connection`, without blocking or consuming data."""
    try:
        return bool(connection.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT))
    except BlockingIOError:
        return True
    except OSError:
        return False
