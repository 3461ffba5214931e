"""Both implementations of `EngineClient`, against one runner with the toy network."""

import subprocess
import sys
import threading
from dataclasses import replace
from functools import partial
from types import NoneType

import numpy as np
import pytest

from crispseg.models.errors import InputTooLargeError
from crispseg.models.imaging.baseline_jpeg import GpuDecodeError, parse_baseline_jpeg
from crispseg.models.inference.jobs import Prediction, RefineJob, SegmentJob
from crispseg.service.engine.client import CancellationToken, InProcessEngineClient, IpcEngineClient
from crispseg.service.engine.runner import create_file_runner
from crispseg.service.errors import InferenceError, UnavailableError
from crispseg.service.settings import Settings
from crispseg.service.settings_resolution import resolve_settings

from helpers import toy
from helpers.jpeg_files import LIMITS, emulate_decoder_on_cpu
from helpers.server import TOY_MODEL, encode_image, make_scene, wait_until

PIXELS, EXPECTED_MASK = make_scene()


@pytest.fixture(scope="module")
def client_factories(tmp_path_factory):
    runner = create_file_runner(resolve_settings(Settings(model=TOY_MODEL, max_batch=4)), load_network=True)
    socket_path = tmp_path_factory.mktemp("ipc") / "socket"
    runner.listen(socket_path)
    return {"in_process": partial(InProcessEngineClient, runner), "ipc": partial(IpcEngineClient, socket_path)}


@pytest.fixture(params=["in_process", "ipc"])
def client(request, client_factories):
    return client_factories[request.param]()


def make_solid_job(color):
    return SegmentJob(np.full((48, 64, 3), color, np.uint8), (48, 64))


def test_engine_client_returns_model_info(client):
    assert client.get_model_info().classes == list(toy.COLORS)


def test_engine_client_runs_segment_job(client):
    result = client.run_job(SegmentJob(PIXELS, EXPECTED_MASK.shape))
    np.testing.assert_array_equal(result.labels, EXPECTED_MASK)


def test_engine_client_runs_job_of_undecoded_jpeg(client, monkeypatch):
    emulate_decoder_on_cpu(monkeypatch)
    file = encode_image(PIXELS, "JPEG", quality=100, subsampling=0)
    jpeg = parse_baseline_jpeg(file, LIMITS)
    np.testing.assert_array_equal(client.run_job(SegmentJob(jpeg, EXPECTED_MASK.shape)).labels, EXPECTED_MASK)
    np.testing.assert_allclose(client.decode_jpeg(jpeg).astype(int), PIXELS, atol=6)


def test_engine_client_fails_only_undecodable_jpeg(client, thread_pool, monkeypatch):
    emulate_decoder_on_cpu(monkeypatch)
    jpeg = parse_baseline_jpeg(encode_image(PIXELS, "JPEG"), LIMITS)
    damaged_jpeg = replace(jpeg, data=b"\xff\xd8\xff\xd9")
    jobs = [SegmentJob(pixels, EXPECTED_MASK.shape) for pixels in (jpeg, jpeg, damaged_jpeg, jpeg)]
    futures = [thread_pool.submit(client.run_job, job) for job in jobs]
    assert [type(future.exception()) for future in futures] == [NoneType, NoneType, GpuDecodeError, NoneType]
    with pytest.raises(GpuDecodeError):
        client.decode_jpeg(damaged_jpeg)


def test_engine_client_runs_refine_job(client):
    shifted_mask = np.roll(EXPECTED_MASK, 1, axis=0)
    job = RefineJob(PIXELS, EXPECTED_MASK.shape, prediction=Prediction("mask", shifted_mask, 4), mask_confidence=0.7)
    np.testing.assert_array_equal(client.run_job(job).labels, EXPECTED_MASK)


@pytest.mark.parametrize(
    ("color", "error_type"), [(toy.RAISE, InferenceError), (toy.OUT_OF_MEMORY, InputTooLargeError)]
)
def test_engine_client_raises_typed_error(client, color, error_type):
    with pytest.raises(error_type):
        client.run_job(make_solid_job(color))


def test_engine_client_cancellation_unblocks_caller(client, monkeypatch, thread_pool):
    started = threading.Event()
    released = threading.Event()

    def block_network(images):
        started.set()
        released.wait(60)

    monkeypatch.setattr(toy, "inject_faults", block_network)
    token = CancellationToken()
    call = thread_pool.submit(client.run_job, make_solid_job(0), token)
    try:
        wait_until(started.is_set)
        token.cancel()
        assert isinstance(call.exception(30), UnavailableError)
    finally:
        released.set()
    assert not client.run_job(make_solid_job(0)).labels.any()


def test_ipc_engine_client_without_runner_is_unavailable(tmp_path):
    with pytest.raises(UnavailableError, match="loading"):
        IpcEngineClient(tmp_path / "socket").fetch_models()


def test_engine_client_module_does_not_import_torch():
    code = "import sys, crispseg.service.engine.tasks.segment; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-P", "-c", code], text=True) == "False\n"
