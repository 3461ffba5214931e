"""The interface through which HTTP workers, Ray replicas and file commands run jobs. It doesn't import PyTorch."""

from __future__ import annotations

import asyncio
import socket
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future
from contextlib import contextmanager, suppress
from copy import copy
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from crispseg.models.errors import CrispsegError
from crispseg.models.imaging.baseline_jpeg import BaselineJpeg
from crispseg.models.inference.jobs import Job, Result
from crispseg.service.errors import OverloadedError, UnavailableError
from crispseg.service.ipc import framing
from crispseg.service.ipc.async_connection import RUNNER_FAILED_MESSAGE, AsyncConnection
from crispseg.service.ipc.messages import ModelInfo, ModelInfoRequest, Request, find_model

if TYPE_CHECKING:
    from crispseg.service.engine.runner import Runner

CANCELLED_MESSAGE = "the request was cancelled"


class CancellationToken:
    """Lets one thread cancel the calls that other threads are blocked in."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._callbacks: list[Callable[[], object]] = []
        self._is_cancelled = False

    def cancel(self) -> None:
        """Cancel the current calls, and any later call with this token."""
        with self._lock:
            self._is_cancelled = True
            for callback in self._callbacks:
                callback()

    @contextmanager
    def register_callback(self, callback: Callable[[], object]) -> Iterator[None]:
        """Call `callback` if the token is cancelled before or during the block, but never after it."""
        with self._lock:
            self._callbacks.append(callback)
            if self._is_cancelled:
                callback()
        try:
            yield
        finally:
            with self._lock:
                self._callbacks.remove(callback)


class EngineClient(ABC):
    """A connection to a `Runner`. Threads may share it. Its methods block, except `start_job`."""

    cached_models: list[ModelInfo] | None = None

    @abstractmethod
    def fetch_models(self, token: CancellationToken | None = None) -> list[ModelInfo]:
        """Request the models' descriptions, the default first, which also shows that the runner responds.

        Raises:
            UnavailableError: If the runner can't be reached, or `token` is cancelled.
        """

    @abstractmethod
    def run_job(self, job: Job, token: CancellationToken | None = None) -> Result:
        """Run `job`, and return its result. Cancelling `token` removes the job from the queue, or stops it.

        Raises:
            InputTooLargeError: If the job exceeds the runner's limit on memory or time.
            InferenceError: If the model fails on the job.
            UnavailableError: If the runner can't be reached, its queue is full, or `token` is cancelled.
        """

    @abstractmethod
    def start_job(self, job: Job) -> asyncio.Future[Result]:
        """As `run_job`, but without blocking, on a running event loop. Cancelling the future stops the job."""

    @abstractmethod
    def decode_jpeg(self, jpeg: BaselineJpeg, token: CancellationToken | None = None) -> np.ndarray:
        """Return the pixels of `jpeg`, uint8 (h, w, 3), as the runner's GPU decodes them.

        Raises:
            GpuDecodeError: If it can't.
            UnavailableError: If the runner can't be reached, or `token` is cancelled.
        """

    def get_model_info(self, name: str | None = None) -> ModelInfo:
        """Return the description of the model `name`, or of the default. It is fetched once, and then cached."""
        return find_model(self.cached_models or self.fetch_models(), name)


class InProcessEngineClient(EngineClient):
    """A client of a runner in the same process."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self.cached_models = runner.models

    def fetch_models(self, token: CancellationToken | None = None) -> list[ModelInfo]:
        return self._runner.models

    def run_job(self, job: Job, token: CancellationToken | None = None) -> Result:
        return _wait_for_result(self._runner.submit(self._runner.pin_job(job)), token)

    def start_job(self, job: Job) -> asyncio.Future[Result]:
        return asyncio.wrap_future(self._runner.submit(self._runner.pin_job(job)))

    def decode_jpeg(self, jpeg: BaselineJpeg, token: CancellationToken | None = None) -> np.ndarray:
        return _wait_for_result(self._runner.submit_jpeg(jpeg), token)


def _wait_for_result[T](future: Future[T], token: CancellationToken | None) -> T:
    try:
        with (token or CancellationToken()).register_callback(future.cancel):
            error = future.exception()
    except CancelledError:
        raise UnavailableError(CANCELLED_MESSAGE) from None
    if error is not None:
        raise copy(error)  # raising the original would form a reference cycle that retains the job's arrays
    return future.result()


class IpcEngineClient(EngineClient):
    """A client of a runner in another process. Each concurrent call has its own connection."""

    def __init__(self, socket_path: Path) -> None:
        self._socket_path = str(socket_path)
        self._idle_connections: list[socket.socket] = []
        self._idle_async_connections: list[AsyncConnection] = []

    def fetch_models(self, token: CancellationToken | None = None) -> list[ModelInfo]:
        models: list[ModelInfo] = self._exchange_messages(ModelInfoRequest(), token)
        self.cached_models = models
        return models

    def run_job(self, job: Job, token: CancellationToken | None = None) -> Result:
        return self._exchange_messages(job, token)

    def start_job(self, job: Job) -> asyncio.Future[Result]:
        while self._idle_async_connections:
            connection = self._idle_async_connections.pop()
            if connection.is_open:
                return connection.send_request(job)
        connection = AsyncConnection(self._connect(is_blocking=False), self._idle_async_connections.append)
        return connection.send_request(job)

    def decode_jpeg(self, jpeg: BaselineJpeg, token: CancellationToken | None = None) -> np.ndarray:
        return self._exchange_messages(jpeg, token)

    def _acquire_connection(self) -> socket.socket:
        with suppress(IndexError):  # from an empty list, which another thread may pop from at any time
            while True:
                connection = self._idle_connections.pop()
                if framing.is_open(connection):
                    return connection
                connection.close()
        return self._connect(is_blocking=True)

    def _connect(self, is_blocking: bool) -> socket.socket:
        """Return a new connection. A blocking one waits while the runner's listen backlog is full."""
        connection = socket.socket(socket.AF_UNIX)
        connection.setblocking(is_blocking)
        framing.enlarge_send_buffer(connection)
        try:
            connection.connect(self._socket_path)
        except BlockingIOError:
            connection.close()
            raise OverloadedError.from_cause("the model's process isn't accepting connections") from None
        except OSError:
            connection.close()
            raise UnavailableError("the model is loading: try again shortly, or wait for /readyz") from None
        return connection

    def _exchange_messages(self, request: Request, token: CancellationToken | None) -> Any:
        connection = self._acquire_connection()

        def abort_connection() -> None:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

        try:
            with (token or CancellationToken()).register_callback(abort_connection):
                framing.run_transfer(framing.send_message(connection, request))
                response = framing.run_transfer(framing.receive_message(connection))
        except OSError:
            connection.close()
            raise UnavailableError(RUNNER_FAILED_MESSAGE) from None
        except BaseException:
            connection.close()
            raise
        # If the token was cancelled after the response arrived, `_acquire_connection` discards this connection.
        self._idle_connections.append(connection)
        if isinstance(response, CrispsegError):
            raise copy(response)  # raising the original would form a reference cycle that retains the job's arrays
        return response
