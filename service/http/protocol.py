"""The HTTP/1.1 connection: limits and timeouts that apply before and after the application sees a request.

This is the only module that uses uvicorn's private API. uvicorn passes everything that it reads to its parser, so it
can't limit a request's headers, or the number of pipelined requests that it queues. `HttpProtocol` passes it slices
that never cross the end of the headers or of a request, and holds back a request until the previous one is answered.
"""

import asyncio
import math
import socket
import time
from collections import deque
from enum import Enum, auto
from typing import Any

import httptools
from uvicorn.protocols.http.flow_control import HIGH_WATER_LIMIT, FlowControl
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from crispseg.service import metrics
from crispseg.service.http.response import ABORT_CONNECTION_KEY, RESPONSE_CHUNK_BYTES, create_error_response
from crispseg.service.logging_config import logger
from crispseg.service.settings import Settings

# A parsed header takes 25 times the memory of a very short line, so `max_header_bytes` alone is too weak a bound.
MAX_HEADER_LINES = 256
# The largest slice of headers, or of a chunked body, that is parsed in one call.
MAX_SLICE_BYTES = 16_384
# One read can hold 40,000 tiny chunks. After this long, other connections get a turn.
MAX_PARSE_SECONDS = 0.002
# Deadlines are polled, which costs a request nothing. A timeout is late by at most this fraction of the shortest.
POLL_INTERVAL_FRACTION = 0.1

_TCP_NOTSENT_LOWAT = 25  # from <linux/tcp.h>; Python builds made against old headers lack it


class _State(Enum):
    """What the connection expects next."""

    IDLE = auto()  # the first byte of a request
    HEADERS = auto()  # the rest of the request line and headers
    BODY = auto()  # the rest of the body, which is discarded if the response has been sent
    RESPONDING = auto()  # the application's response; further input waits
    CLOSING = auto()  # the client's close after a protocol error; further input is discarded


class _BacklogFlowControl(FlowControl):
    """Keeps reading paused while the protocol holds input that it hasn't parsed."""

    has_backlog = False

    def resume_reading(self) -> None:
        if not self.has_backlog:
            super().resume_reading()


class HttpProtocol(HttpToolsProtocol):
    """Enforces `max_connections`, `max_header_bytes`, `header_timeout` and `response_timeout`. Ignores Upgrade."""

    flow: _BacklogFlowControl

    def __init__(self, settings: Settings, **uvicorn_arguments: Any) -> None:
        super().__init__(**uvicorn_arguments)
        self._settings = settings
        self._state = _State.IDLE
        self._backlog = memoryview(b"")
        self._remaining_body_bytes: int | None = None  # None for a chunked body
        self._header_bytes = 0  # of the headers, or since the last data of a chunked body
        self._header_line_count = 0
        self._read_deadline = self.loop.time() + settings.header_timeout
        self._write_deadline = math.inf
        shortest_timeout = min(settings.header_timeout, settings.upload_timeout, settings.response_timeout)
        self._poll_interval = POLL_INTERVAL_FRACTION * shortest_timeout

    # The transport's callbacks

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.flow = _BacklogFlowControl(transport)
        # Otherwise the kernel buffers megabytes of a response, which hides whether the client is reading.
        connection = transport.get_extra_info("socket")
        connection.setsockopt(socket.IPPROTO_TCP, _TCP_NOTSENT_LOWAT, RESPONSE_CHUNK_BYTES)
        self._poll_timer = self.loop.call_later(self._poll_interval, self._check_deadlines)
        if len(self.connections) > self._settings.max_connections:
            self._enforce_connection_limit()

    def connection_lost(self, exc: Exception | None) -> None:
        self._poll_timer.cancel()
        self._backlog = memoryview(b"")
        super().connection_lost(exc)

    def data_received(self, data: bytes | memoryview) -> None:
        self._backlog = memoryview(b"".join([self._backlog, data]) if self._backlog else data)
        self._parse_backlog()

    def resume_writing(self) -> None:
        self._write_deadline = math.inf
        super().resume_writing()

    # The limit on connections

    def _enforce_connection_limit(self) -> None:
        """Close another connection if one is idle, so that silent clients can't block probes. Else close this one."""
        others = (other for other in self.connections if isinstance(other, HttpProtocol) and other is not self)
        excess_connection = next((other for other in others if other._is_idle()), self)
        excess_connection.transport.close()

    def _is_idle(self) -> bool:
        """Return whether the connection is open, with no request in the application and no output to send."""
        if self._state in (_State.BODY, _State.RESPONDING) or self.transport.is_closing():
            return False
        return not self.transport.get_write_buffer_size()

    # Passing input to the parser

    def _parse_backlog(self) -> None:
        stop_time = time.perf_counter() + MAX_PARSE_SECONDS
        while self._backlog and self._state is not _State.RESPONDING:
            if self._state is _State.CLOSING or self.transport.is_closing():
                self._backlog = memoryview(b"")
            elif time.perf_counter() > stop_time:
                self.loop.call_soon(self._parse_backlog)
                break
            elif self._remaining_body_bytes:
                self._parse_slice(min(self._remaining_body_bytes, len(self._backlog)))
            else:
                self._parse_up_to_empty_line()

        if self._backlog:
            self.flow.has_backlog = True
            self.flow.pause_reading()
        elif self.flow.has_backlog:
            self.flow.has_backlog = False
            # If the application has a full buffer to read, its `receive` resumes reading.
            if self.cycle is None or self.cycle.response_complete or len(self.cycle.body) <= HIGH_WATER_LIMIT:
                self.flow.resume_reading()

    def _parse_up_to_empty_line(self) -> None:
        """Parse a slice of the headers or of a chunked body. Both end with an empty line."""
        max_header_bytes = self._settings.max_header_bytes
        window = bytes(self._backlog[: min(MAX_SLICE_BYTES, max_header_bytes - self._header_bytes)])
        size = _find_end_of_empty_line(window)
        self._header_bytes += size
        if self._state is not _State.BODY:
            self._header_line_count += window.count(b"\n", 0, size)
        if not window:
            self._refuse(431, f"the request's headers are larger than the limit of {max_header_bytes:,} bytes")
        elif self._header_line_count > MAX_HEADER_LINES:
            self._refuse(431, f"the request has more than {MAX_HEADER_LINES} header lines")
        else:
            self._parse_slice(size)

    def _parse_slice(self, size: int) -> None:
        data = self._backlog[:size]
        # An empty view would keep the whole read alive.
        self._backlog = self._backlog[size:] or memoryview(b"")
        super().data_received(data)

    # The parser's callbacks

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self.scope["state"][ABORT_CONNECTION_KEY] = self._abort
        self._enter_state(_State.HEADERS, self._settings.header_timeout)

    def on_headers_complete(self) -> None:
        if self._should_upgrade():
            return
        content_length = next((value for name, value in self.headers if name == b"content-length"), None)
        self._remaining_body_bytes = None if content_length is None else int(content_length)
        super().on_headers_complete()
        # uvicorn would append a chunked body's trailers to the request's headers.
        self.headers = deque(maxlen=0)  # type: ignore[assignment]
        self._enter_state(_State.BODY)  # `read_body` applies `upload_timeout`
        self._header_bytes = 0
        self._header_line_count = 0

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        if self._remaining_body_bytes:
            self._remaining_body_bytes -= len(body)
        super().on_body(body)

    def on_message_complete(self) -> None:
        if self._should_upgrade():
            return
        super().on_message_complete()
        self._header_bytes = 0
        if self.cycle.response_complete:
            self._enter_state(_State.IDLE, self.timeout_keep_alive)
        else:
            self._enter_state(_State.RESPONDING)

    # uvicorn's hooks

    def on_response_complete(self) -> None:
        super().on_response_complete()
        if self._state is _State.BODY:
            self._enter_state(_State.BODY, self._settings.upload_timeout)
        elif self._state is _State.RESPONDING:
            self._enter_state(_State.IDLE, self.timeout_keep_alive)
            self._parse_backlog()

    def send_400_response(self, msg: str) -> None:
        self._refuse(400, "the request is not valid HTTP/1.1")

    def _should_upgrade(self) -> bool:
        """Make uvicorn call `handle_websocket_upgrade` for every upgrade offer."""
        return self.parser.should_upgrade()

    def handle_websocket_upgrade(self) -> None:
        """Parse the request again without its Upgrade header, since httptools skips the body of such a request.

        Java's HTTP client offers an upgrade to HTTP/2 by default.
        """
        method = self.parser.get_method()
        if method == b"CONNECT":  # httptools takes it for an upgrade, whatever its headers
            self._refuse(400, "the CONNECT method is not supported")
            return
        request_line = b"%s %s HTTP/%s\r\n" % (method, self.url, self.parser.get_http_version().encode())
        header_lines = [b"%s: %s\r\n" % (name, value) for name, value in self.headers if name != b"upgrade"]
        self.parser = httptools.HttpRequestParser(self)
        super().data_received(b"".join([request_line, *header_lines, b"\r\n"]))

    # Timeouts and errors

    def _enter_state(self, state: _State, timeout: float = math.inf) -> None:
        self._state = state
        self._read_deadline = self.loop.time() + timeout

    def _check_deadlines(self) -> None:
        self._poll_timer = self.loop.call_later(self._poll_interval, self._check_deadlines)
        now = self.loop.time()
        if self.transport.get_write_buffer_size():
            self._write_deadline = min(self._write_deadline, now + self._settings.response_timeout)
        else:
            self._write_deadline = math.inf

        if now > self._write_deadline:
            self._abort()
        elif now > self._read_deadline and self._state is _State.HEADERS:
            self._refuse(408, f"the request's headers didn't arrive within {self._settings.header_timeout:g} s")
        elif now > self._read_deadline:
            self.transport.close()

    def _disconnect_application(self) -> None:
        """Report a disconnect to the running request, if there is one, and discard what it still sends."""
        if self.cycle is not None and not self.cycle.response_complete:
            self.cycle.disconnected = True
            self.cycle.waiting_for_100_continue = False
            self.cycle.message_event.set()

    def _abort(self) -> None:
        logger.info("closed a connection whose client was too slow to read its response")
        self._disconnect_application()
        self.transport.abort()

    def _refuse(self, status_code: int, message: str) -> None:
        """Send an error unless the current request has a response already, and stop sending."""
        if self.transport.is_closing():
            return
        if self._state is not _State.BODY:  # the application counts the requests that reach it
            metrics.REQUESTS.labels("other", status_code, metrics.NO_MODEL).inc()
        if self._state is not _State.BODY or not self.cycle.response_started:
            response = create_error_response(status_code, message, {"Connection": "close"})
            header_lines = [b"%s: %s\r\n" % header for header in response.raw_headers]
            self.transport.write(b"".join([STATUS_LINE[status_code], *header_lines, b"\r\n", response.body]))
        self._disconnect_application()
        # Closing a socket with unread input resets it, and the client could lose the error.
        self.transport.write_eof()
        self._enter_state(_State.CLOSING, self._settings.upload_timeout)

    def shutdown(self) -> None:
        if self._state is _State.CLOSING:
            self.transport.close()
        else:
            super().shutdown()


def _find_end_of_empty_line(data: bytes) -> int:
    """Return the index after the first empty line that may end in `data`, or `len(data)` if there is none."""
    # The line may have started in the previous slice.
    index = data.find(b"\n", 0, 2)
    if index >= 0:
        return index + 1
    index = data.find(b"\n\r\n")
    return index + 3 if index >= 0 else len(data)
