"""An HTTP worker's connection to the runner that an event loop drives, so that a request needs no thread."""

import asyncio
import socket
from collections.abc import Callable
from selectors import EVENT_READ, EVENT_WRITE
from typing import Any

from crispseg.service.errors import UnavailableError
from crispseg.service.ipc import framing
from crispseg.service.ipc.messages import Request

RUNNER_FAILED_MESSAGE = "the model's process failed, and is being replaced: try again shortly"


class AsyncConnection:
    """Carries one request at a time. It closes when the runner closes it, or when its request is cancelled."""

    def __init__(self, connection: socket.socket, on_idle: Callable[["AsyncConnection"], None]) -> None:
        """Take over the non-blocking `connection` on the running loop. `on_idle` is called after each response."""
        self.is_open = True
        self._socket = connection
        self._on_idle = on_idle
        self._loop = asyncio.get_running_loop()
        self._future: asyncio.Future[Any] | None = None
        self._transfer: framing.Transfer[Any] | None = None
        self._is_waiting_to_write = False
        self._loop.add_reader(connection.fileno(), self._resume_transfer)

    def send_request(self, request: Request) -> asyncio.Future[Any]:
        """Start sending `request`, and return a future for the response, or for the error that the runner sends."""
        future = self._future = self._loop.create_future()
        self._transfer = self._exchange_messages(request)
        self._resume_transfer()
        future.add_done_callback(self._close_if_cancelled)
        return future

    def _exchange_messages(self, request: Request) -> framing.Transfer[Any]:
        yield from framing.send_message(self._socket, request)
        yield EVENT_READ  # the response can't have arrived yet
        return (yield from framing.receive_message(self._socket))

    def _resume_transfer(self) -> None:
        future = self._future
        if future is None or self._transfer is None or future.cancelled():  # if idle, only the end of input arrives
            self._close()
            return
        try:
            self._set_waiting_to_write(next(self._transfer) == EVENT_WRITE)
        except StopIteration as stop:
            self._future = self._transfer = None
            self._on_idle(self)
            if isinstance(stop.value, Exception):
                future.set_exception(stop.value)
            else:
                future.set_result(stop.value)
        except Exception as error:
            self._close()
            future.set_exception(UnavailableError(RUNNER_FAILED_MESSAGE) if isinstance(error, OSError) else error)

    def _set_waiting_to_write(self, is_waiting: bool) -> None:
        if is_waiting and not self._is_waiting_to_write:
            self._loop.add_writer(self._socket.fileno(), self._resume_transfer)
        elif self._is_waiting_to_write and not is_waiting:
            self._loop.remove_writer(self._socket.fileno())
        self._is_waiting_to_write = is_waiting

    def _close_if_cancelled(self, future: asyncio.Future[Any]) -> None:
        if future.cancelled():
            self._close()

    def _close(self) -> None:
        if not self.is_open:
            return
        self.is_open = False
        self._future = self._transfer = None
        self._set_waiting_to_write(False)
        self._loop.remove_reader(self._socket.fileno())
        self._socket.close()
