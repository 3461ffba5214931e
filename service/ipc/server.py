"""The runner's end of the HTTP workers' connections."""

import selectors
import socket
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from crispseg.service.ipc import framing
from crispseg.service.ipc.messages import Request
from crispseg.service.logging_config import logger

# A request with an ordinary JPEG takes one read.
FIRST_READ_BYTES = 1 << 18


class _Connection:
    """A worker's socket, and the state of its current request."""

    def __init__(self, peer: socket.socket) -> None:
        self.socket = peer
        # Held by a thread that sends a response, so that the descriptor isn't closed and reused meanwhile.
        self.lock = threading.Lock()
        self.transfer: framing.Transfer[Any] | None = None  # one that waits for the socket
        self.future: Future[Any] | None = None  # of the request that hasn't been answered


class IpcServer:
    """Receives the requests of all connections on one thread. The thread that completes a request sends its response.

    A connection carries one request at a time, so a response can't reach the wrong request, and closing the connection
    cancels the request. With a thread for each connection, the thread that launches batches would spend half of its
    time waiting for the GIL, which PyTorch releases in every call.
    """

    def __init__(
        self,
        socket_path: Path,
        handle_request: Callable[[Request], Future[Any]],
        allocate_buffer: framing.BufferAllocator,
    ) -> None:
        """Listen at `socket_path`.

        Args:
            socket_path: The path of the Unix socket. An existing file is replaced.
            handle_request: Must not block. The result or the exception of its future is sent as the response.
            allocate_buffer: Allocates the arrays of a request.
        """
        self._handle_request = handle_request
        self._allocate_buffer = allocate_buffer
        socket_path.unlink(missing_ok=True)
        self._listener = socket.create_server(str(socket_path), family=socket.AF_UNIX, backlog=4096)
        # A thread whose response doesn't fit in the socket's buffer leaves the rest here, and wakes the selector.
        self._unfinished_responses = deque[tuple[_Connection, framing.Transfer[None]]]()
        self._wakeup_reader, self._wakeup_writer = socket.socketpair()
        self._wakeup_writer.setblocking(False)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ, self._accept_connection)
        self._selector.register(self._wakeup_reader, selectors.EVENT_READ, self._resume_responses)

    def serve_forever(self) -> None:
        """Run the event loop on the calling thread."""
        while True:
            for key, _ in self._selector.select():
                key.data()

    def _accept_connection(self) -> None:
        peer, _ = self._listener.accept()
        framing.enlarge_send_buffer(peer)
        peer.setblocking(False)
        self._selector.register(peer, selectors.EVENT_READ, partial(self._resume_transfer, _Connection(peer)))

    def _resume_responses(self) -> None:
        self._wakeup_reader.recv(4096)
        while self._unfinished_responses:
            connection, transfer = self._unfinished_responses.popleft()
            connection.transfer = transfer
            self._resume_transfer(connection)

    def _resume_transfer(self, connection: _Connection) -> None:
        """Continue the connection's transfer, or else start to receive a request."""
        if connection.socket.fileno() < 0:
            return
        transfer = connection.transfer = connection.transfer or self._receive_request(connection)
        try:
            event = next(transfer, None)
        except Exception as error:
            _log_unexpected_error(error)
            self._close_connection(connection)
            return
        if event is None:
            connection.transfer = None
        key = self._selector.get_key(connection.socket)
        if key.events != (event or selectors.EVENT_READ):
            self._selector.modify(connection.socket, event or selectors.EVENT_READ, key.data)

    def _receive_request(self, connection: _Connection) -> framing.Transfer[None]:
        request = yield from framing.receive_message(connection.socket, self._allocate_buffer, FIRST_READ_BYTES)
        future = connection.future = self._handle_request(request)
        future.add_done_callback(partial(self._send_response, connection))

    def _send_response(self, connection: _Connection, future: Future[Any]) -> None:
        if future.cancelled():
            return
        connection.future = None  # an idle connection must not keep arrays alive
        transfer = framing.send_message(connection.socket, future.exception() or future.result())  # type: ignore[arg-type]
        with connection.lock, suppress(OSError):
            try:
                is_sent = next(transfer, None) is None
            except Exception as error:
                _log_unexpected_error(error)
                connection.socket.shutdown(socket.SHUT_RDWR)
                return
            if not is_sent:
                self._unfinished_responses.append((connection, transfer))
                self._wakeup_writer.send(b"!")

    def _close_connection(self, connection: _Connection) -> None:
        future = connection.future
        connection.future = connection.transfer = None
        if future is not None:
            future.cancel()
        self._selector.unregister(connection.socket)
        with connection.lock:
            connection.socket.close()


def _log_unexpected_error(error: Exception) -> None:
    if not isinstance(error, OSError):  # which means that the worker has closed the connection
        logger.error("closed a connection whose request couldn't be handled", exc_info=error)
