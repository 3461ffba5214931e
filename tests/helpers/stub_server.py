"""Runs the HTTP front end in a thread, on a stub engine. It starts in milliseconds, so each test can have its own."""

import asyncio
import socket
import threading
from concurrent.futures import Future
from contextlib import contextmanager

import httpx
import numpy as np
import uvloop

from crispseg.models.inference.jobs import Result
from crispseg.service.engine.client import EngineClient
from crispseg.service.http.admission import AdmissionController, Resource
from crispseg.service.http.handler import RequestHandler
from crispseg.service.http.server import serve_http
from crispseg.service.ipc.messages import ModelInfo
from crispseg.service.settings import ResolvedSettings

STUB_MODEL_INFO = ModelInfo("stub", ("background", "object"), "cpu", 5)


class StubEngine(EngineClient):
    """Labels every pixel 1. Jobs wait while `is_running` is clear."""

    start_job = decode_jpeg = None  # only a JPEG for a GPU needs them

    def __init__(self):
        self.is_running = threading.Event()
        self.is_running.set()

    def fetch_models(self, token=None):
        return [STUB_MODEL_INFO]

    def run_job(self, job, token=None):
        self.is_running.wait()
        return Result(np.ones(job.size, np.uint8), np.full(job.size, 255, np.uint8))


class StubServerClient(httpx.Client):
    def __init__(self, port, settings, engine):
        super().__init__(base_url=f"http://127.0.0.1:{port}", timeout=30, trust_env=False)
        self.engine = engine
        self.admission = AdmissionController.for_single_worker(settings)
        self.handler_future = Future()
        self._handler = RequestHandler(settings, self.engine, self.admission)

    def finish_loading(self):
        self.handler_future.set_result(self._handler)

    def get_reserved_bytes(self):
        return self.admission.get_usage(Resource.BYTES)

    def segment(self, body, **parameters):
        return self.post("/v1/segment", content=body, params=parameters)


def make_settings(**overrides):
    defaults = {"device": "cpu", "workers": 1, "max_batch": 1, "max_queue": 32, "max_job_bytes": 1 << 30}
    return ResolvedSettings(**defaults | overrides)


@contextmanager
def run_stub_server(is_loaded=True, engine=None, **setting_overrides):
    """Yield a client. Without `is_loaded`, the server waits for the client's `finish_loading`."""
    settings = make_settings(**setting_overrides)
    stub_engine = StubEngine()
    listener = socket.create_server(("127.0.0.1", 0))
    client = StubServerClient(listener.getsockname()[1], settings, engine or stub_engine)
    if is_loaded:
        client.finish_loading()
    loop = uvloop.new_event_loop()
    shutdown_requested = asyncio.Event()
    handler = asyncio.wrap_future(client.handler_future, loop=loop)
    serving = serve_http(settings, handler, listener, shutdown_requested)
    thread = threading.Thread(target=loop.run_until_complete, args=[serving], daemon=True)
    thread.start()
    try:
        with client:
            yield client
    finally:
        stub_engine.is_running.set()
        loop.call_soon_threadsafe(shutdown_requested.set)
        thread.join(30)
    assert not thread.is_alive(), "the server didn't shut down within 30 s"
    loop.close()
