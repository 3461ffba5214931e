"""Small JPEGs for a GPU, which an HTTP worker serves on its event loop. The test plays the runner."""

import socket
import threading
from concurrent.futures import Future
from contextlib import ExitStack
from queue import SimpleQueue

import numpy as np
import pytest

from crispseg.models.imaging.baseline_jpeg import BaselineJpeg, GpuDecodeError
from crispseg.models.imaging.decode import read_image
from crispseg.models.inference.jobs import Result, ScaleSearch
from crispseg.service.engine.client import IpcEngineClient
from crispseg.service.engine.tasks.segment import MAX_QUICK_METADATA_BYTES, create_quick_segment_task
from crispseg.service.errors import InferenceError
from crispseg.service.http.admission import Resource
from crispseg.service.http.handler import RequestHandler
from crispseg.service.ipc import framing
from crispseg.service.ipc.server import IpcServer
from crispseg.service.options import SegmentOptions

from helpers.faults import start_raw_request
from helpers.jpeg_files import cut_scan, make_jpeg
from helpers.server import decode_mask, get_error_message, wait_until
from helpers.stub_server import STUB_MODEL_INFO, make_settings, run_stub_server

JPEG = make_jpeg((101, 70))
MASK = np.tri(70, 101, dtype=np.uint8)


@pytest.fixture
def socket_path(tmp_path):
    return tmp_path / "socket"


@pytest.fixture
def take_job(socket_path):
    """A function that returns the runner's next job, and its future."""
    requests = SimpleQueue()

    def handle_request(job):
        future = Future()
        requests.put((job, future))
        return future

    ipc_server = IpcServer(socket_path, handle_request, framing.allocate_pageable_buffer)
    threading.Thread(target=ipc_server.serve_forever, daemon=True).start()
    return lambda: requests.get(timeout=30)


@pytest.fixture
def server(socket_path):
    engine = IpcEngineClient(socket_path)
    engine.cached_models = [STUB_MODEL_INFO]
    with run_stub_server(engine=engine, jpeg_decoder="gpu") as client:
        yield client
        wait_until(lambda: not any(map(client.admission.get_usage, Resource)))


def test_quick_path_serves_jpeg_without_thread(server, take_job, thread_pool, monkeypatch):
    monkeypatch.delattr(RequestHandler, "_run_in_thread")
    for _ in range(2):
        response = thread_pool.submit(server.segment, JPEG)
        job, future = take_job()
        assert isinstance(job.pixels, BaselineJpeg)
        assert server.admission.get_usage(Resource.PIXELS) == MASK.size
        future.set_result(Result(MASK, None, 64))
        np.testing.assert_array_equal(decode_mask(response.result()), MASK)
        assert response.result().headers["X-Network-Side"] == "64"


def test_quick_path_sends_request_larger_than_socket_buffer(server, take_job, thread_pool, monkeypatch):
    monkeypatch.setattr(framing, "SEND_BUFFER_BYTES", 1)
    response = thread_pool.submit(server.segment, make_jpeg((500, 500), quality=95))
    take_job()[1].set_result(Result(np.tri(500, dtype=np.uint8), None))
    np.testing.assert_array_equal(decode_mask(response.result()), np.tri(500))


def test_quick_path_discards_gpu_result_of_damaged_scan(server, take_job, thread_pool):
    response = thread_pool.submit(server.segment, cut_scan(JPEG))
    job, future = take_job()
    if isinstance(job.pixels, BaselineJpeg):
        wait_until(future.cancelled)
        job, future = take_job()
    np.testing.assert_array_equal(job.pixels, read_image(cut_scan(JPEG)))
    assert server.admission.get_usage(Resource.PIXELS) == MASK.size
    future.set_result(Result(MASK, None))
    np.testing.assert_array_equal(decode_mask(response.result()), MASK)


def test_quick_path_decodes_on_cpu_if_gpu_cannot(server, take_job, thread_pool):
    response = thread_pool.submit(server.segment, JPEG)
    job, future = take_job()
    while isinstance(job.pixels, BaselineJpeg):
        future.set_exception(GpuDecodeError())
        job, future = take_job()
    future.set_result(Result(MASK, None))
    np.testing.assert_array_equal(decode_mask(response.result()), MASK)


def test_quick_path_leaves_scale_search_to_thread(server, take_job, thread_pool):
    response = thread_pool.submit(server.segment, JPEG)
    job, future = take_job()
    while job.scale_search is None:
        future.set_result(Result(1 - MASK, None, 64, ScaleSearch(1, max_side=101, start_time=0)))
        job, future = take_job()
    future.set_result(Result(MASK, None, 101))
    np.testing.assert_array_equal(decode_mask(response.result()), MASK)


def test_quick_path_reports_error_of_job(server, take_job, thread_pool):
    response = thread_pool.submit(server.segment, JPEG)
    take_job()[1].set_exception(InferenceError("the message"))
    assert get_error_message(response.result(), 500) == "the message"


def test_quick_path_cancels_job_of_disconnected_client(server, take_job):
    with start_raw_request(server, len(JPEG), JPEG):
        _, future = take_job()
    wait_until(future.cancelled)


def test_quick_path_answers_503_if_runner_is_absent_or_dies(server, socket_path, thread_pool):
    assert "loading" in get_error_message(server.segment(JPEG), 503)
    with socket.create_server(str(socket_path), family=socket.AF_UNIX) as listener:
        response = thread_pool.submit(server.segment, JPEG)
        listener.accept()[0].close()
    assert "being replaced" in get_error_message(response.result(), 503)


def test_quick_path_answers_503_if_listen_backlog_is_full(server, socket_path):
    with ExitStack() as stack:
        stack.enter_context(socket.create_server(str(socket_path), family=socket.AF_UNIX, backlog=1))
        for _ in range(4):
            connection = stack.enter_context(socket.socket(socket.AF_UNIX))
            connection.setblocking(False)
            connection.connect_ex(str(socket_path))
        assert "isn't accepting connections" in get_error_message(server.segment(JPEG), 503)


@pytest.mark.parametrize(("xmp_bytes", "is_quick"), [(100, True), (MAX_QUICK_METADATA_BYTES, False)])
def test_create_quick_segment_task_leaves_large_metadata_to_thread(xmp_bytes, is_quick):
    image = make_jpeg(xmp=b" " * xmp_bytes)
    settings = make_settings(jpeg_decoder="gpu")
    task = create_quick_segment_task(image, SegmentOptions(), STUB_MODEL_INFO, settings, lambda _: None)
    assert (task is not None) == is_quick
