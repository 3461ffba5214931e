"""The path of a request from its upload to its response, which every route that takes an image shares."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from crispseg.models.errors import CrispsegError
from crispseg.models.imaging.baseline_jpeg import GpuDecodeError
from crispseg.models.imaging.limits import ReservePixels
from crispseg.models.inference.jobs import Result
from crispseg.service import metrics
from crispseg.service.engine.client import CancellationToken, EngineClient
from crispseg.service.engine.tasks.base import Task
from crispseg.service.errors import ClientDisconnectedError, OverloadedError, UnavailableError
from crispseg.service.http.admission import AdmissionController, Reservation, Resource
from crispseg.service.http.body import decompress_body, read_body
from crispseg.service.http.middleware.request_log import MODEL_KEY
from crispseg.service.http.response import RESPONSE_CHUNK_BYTES, ReservedResponse, translate_error
from crispseg.service.ipc.messages import ModelInfo, find_model
from crispseg.service.settings import ResolvedSettings

PROBE_TIMEOUT = 1
MAX_QUICK_BODY_BYTES = 400_000
# After this fraction of `request_timeout`, a search of scales is cancelled, which leaves time to send the first pass.
SCALE_SEARCH_DEADLINE_FRACTION = 0.8
NETWORK_SIDE_HEADER = "X-Network-Side"


@dataclass(frozen=True)
class DecodedRequest:
    """The task to run for a request, and the function that makes the response from the task's result."""

    task: Task
    encode_response: Callable[[Result], Response]


# A route's own part of a request. It runs in a thread, and takes the decompressed body.
RequestDecoder = Callable[[bytes, ReservePixels], DecodedRequest]
# The same on the event loop. It returns None unless it, and the encoding of its response, take about a millisecond.
QuickRequestDecoder = Callable[[bytes, ReservePixels], DecodedRequest | None]


class RequestHandler:
    """Admits requests, and runs each, in a thread unless it is quick: decode, wait for `engine`, encode.

    Attributes:
        is_shutting_down: set it to make `check_ready` fail, while requests are still served.
    """

    def __init__(self, settings: ResolvedSettings, engine: EngineClient, admission: AdmissionController) -> None:
        self.settings = settings
        self.engine = engine
        self.is_shutting_down = False
        self._admission = admission
        # One single-thread executor for each admitted request. A shared pool miscounts its idle threads, and grows.
        self._idle_executors: list[ThreadPoolExecutor] = []

    async def select_model(self, request: Request, name: str | None) -> ModelInfo:
        """Return the model called `name`, or the default for None, and label `request`'s metrics with it.

        Raises:
            ModelNotFoundError: if no such model is served.
            UnavailableError: if the models are still loading.
        """
        models = self.engine.cached_models or await self.fetch_models(self.settings.request_timeout)
        model_info = find_model(models, name)
        request.scope[MODEL_KEY] = model_info.name
        return model_info

    async def fetch_models(self, timeout: float = PROBE_TIMEOUT) -> list[ModelInfo]:
        """Ask the runner for its models. Raise `UnavailableError` unless it answers within `timeout` seconds."""
        cancellation = CancellationToken()
        try:
            return await asyncio.wait_for(asyncio.to_thread(self.engine.fetch_models, cancellation), timeout)
        except TimeoutError:
            cancellation.cancel()
            raise UnavailableError("the model's process isn't answering: try again shortly") from None

    async def check_ready(self) -> None:
        """Raise `UnavailableError` if the server is shutting down, or the runner doesn't answer."""
        if self.is_shutting_down:
            raise UnavailableError("the server is shutting down")
        await self.fetch_models()

    def create_reservation(self) -> Reservation:
        """Return an empty reservation, for a route that holds a body outside `handle`. The caller releases it."""
        return Reservation(self._admission)

    def check_queue_capacity(self) -> None:
        """Raise `OverloadedError` if the queue is full.

        This reserves nothing: a request acquires its slot after the upload, so that a slow client holds none.
        """
        Reservation(self._admission).check(Resource.REQUESTS, 1)

    async def handle(
        self, request: Request, decode_request: RequestDecoder, decode_quickly: QuickRequestDecoder | None = None
    ) -> Response:
        """Read `request`'s body, run the job that `decode_request` makes of it, and return the response.

        `decode_quickly` is first tried on a small body. A request that it decodes needs no thread.

        Raises:
            CrispsegError: if the upload fails, the server is overloaded, `request_timeout` passes or the client
                disconnects. Errors in decoding, inference and encoding may instead be returned as responses.
        """
        reservation = Reservation(self._admission)
        cancellation = CancellationToken()
        model = request.scope.get(MODEL_KEY)
        start_time = time.perf_counter()
        try:
            body = await read_body(request, self.settings, reservation)
            reservation.acquire(Resource.REQUESTS, 1)
            metrics.get_stage_histogram("upload", model).observe(time.perf_counter() - start_time)
            deadline = time.monotonic() + self.settings.request_timeout
            content_encoding = request.headers.get("content-encoding", "")
            if decode_quickly is not None and len(body) <= MAX_QUICK_BODY_BYTES and not content_encoding:
                response = await self._process_quickly(request, body, decode_quickly, reservation, deadline)
                if response is not None:
                    reservation.release()
                    return self._reserve_response(response)
            process = partial(
                self._process, body, content_encoding, decode_request, model, reservation, cancellation, deadline
            )
            future = self._run_in_thread(process)  # which releases the reservation, even after a cancellation
        except BaseException:
            reservation.release()
            raise
        try:
            await self._wait_until_done(request, future, deadline)
        finally:
            cancellation.cancel()
        return self._reserve_response(future.result())

    def _reserve_response(self, response: Response) -> Response:
        if len(response.body) <= RESPONSE_CHUNK_BYTES:  # no more than any connection's buffers hold
            return response
        return ReservedResponse(response, Reservation(self._admission), self.settings.response_timeout)

    async def _wait_until_done(self, request: Request, future: asyncio.Future[Any], deadline: float) -> None:
        # A disconnect is the only message that can follow the body.
        disconnect: asyncio.Future[Any] = asyncio.ensure_future(request.receive())
        try:
            timeout = deadline - time.monotonic()
            await asyncio.wait([future, disconnect], timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
            if future.done():
                return
            if disconnect.done():
                raise ClientDisconnectedError("the client disconnected before its response")
            raise OverloadedError.from_cause(f"no result in {self.settings.request_timeout:g} s")
        finally:
            disconnect.cancel()

    async def _process_quickly(
        self,
        request: Request,
        body: bytes,
        decode_quickly: QuickRequestDecoder,
        reservation: Reservation,
        deadline: float,
    ) -> Response | None:
        """Return the response, or None if the request must start again in a thread."""
        model = request.scope.get(MODEL_KEY)
        start_time = time.perf_counter()
        decoded_request = decode_quickly(body, partial(reservation.acquire, Resource.PIXELS))
        if decoded_request is None:
            return None
        decode_seconds = time.perf_counter() - start_time
        future = self.engine.start_job(decoded_request.task.job)
        try:
            metrics.get_stage_histogram("decode", model).observe(decode_seconds)
            decoded_request.task.check_image()
            await self._wait_until_done(request, future, deadline)
            error = future.exception()
        except GpuDecodeError as decode_error:
            error = copy(decode_error)
        finally:
            future.cancel()
        if error is None and future.result().scale_search is None:
            return _encode_response(decoded_request, future.result(), model)
        if error is not None and not isinstance(error, GpuDecodeError):
            raise copy(error)  # raising the original would form a reference cycle that retains the body
        reservation.release([Resource.PIXELS])
        return None

    def _run_in_thread(self, function: Callable[[], Response]) -> asyncio.Future[Response]:
        executor = self._idle_executors.pop() if self._idle_executors else ThreadPoolExecutor(1)
        try:
            future = asyncio.get_running_loop().run_in_executor(executor, function)
        except RuntimeError:
            raise OverloadedError.from_cause("no more threads can be started") from None
        future.add_done_callback(lambda _: self._idle_executors.append(executor))
        return future

    def _process(
        self,
        body: bytes,
        content_encoding: str,
        decode_request: RequestDecoder,
        model: str | None,
        reservation: Reservation,
        cancellation: CancellationToken,
        deadline: float,
    ) -> Response:
        search_deadline = deadline - (1 - SCALE_SEARCH_DEADLINE_FRACTION) * self.settings.request_timeout
        try:
            with metrics.get_stage_histogram("decode", model).time():
                body = decompress_body(body, content_encoding, self.settings, reservation)
                decoded_request = decode_request(body, partial(reservation.acquire, Resource.PIXELS))
            result = decoded_request.task.run(self.engine, cancellation, search_deadline)
            return _encode_response(decoded_request, result, model)
        except CrispsegError as error:
            return translate_error(error)  # if raised, its traceback would keep the image in memory
        finally:
            reservation.release()


def _encode_response(decoded_request: DecodedRequest, result: Result, model: str | None) -> Response:
    start_time = time.perf_counter()
    response = decoded_request.encode_response(result)
    metrics.get_stage_histogram("encode", model).observe(time.perf_counter() - start_time)
    if result.network_side is not None:
        response.headers[NETWORK_SIDE_HEADER] = str(result.network_side)
    return response


# Returns the handler, or raises `UnavailableError` while the server is starting.
HandlerGetter = Callable[[], RequestHandler]
