"""Segment tasks: how far a JPEG is reduced, the second run of "auto", and the model's colors."""

import io
import threading
import time
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from crispseg.models.errors import InputTooLargeError, InvalidInputError
from crispseg.models.imaging.baseline_jpeg import BaselineJpeg, GpuDecodeError
from crispseg.models.inference.errors import NoFinerScaleError
from crispseg.models.inference.jobs import Result, ScaleSearch
from crispseg.service.engine.client import CancellationToken
from crispseg.service.engine.tasks import base
from crispseg.service.engine.tasks.refine import create_refine_task
from crispseg.service.engine.tasks.segment import create_segment_task
from crispseg.service.errors import UnavailableError
from crispseg.service.ipc.messages import ModelInfo
from crispseg.service.options import RefineOptions, SegmentOptions
from crispseg.service.settings import Settings

from helpers.server import encode_image

SIZE = 400, 800
JPEG = encode_image(np.zeros((*SIZE, 3), np.uint8), "JPEG")
MODEL_INFO = ModelInfo("model", ["background", "object"], "cpu", 5)
FIRST_RESULT = Result(np.zeros(SIZE, np.uint8), None, 64, ScaleSearch(1, max_side=256, start_time=0))


def create_task(model_info=MODEL_INFO, jpeg_decoder="cpu", reserve=lambda _: None, **options):
    settings = Settings(crf_side=64, jpeg_decoder=jpeg_decoder)
    return create_segment_task(JPEG, SegmentOptions(**options), model_info, settings, reserve)


def create_engine(run_search):
    """Return an engine whose first pass calls for a search, which `run_search(job, token)` then runs."""
    return SimpleNamespace(run_job=lambda job, token: run_search(job, token) if job.scale_search else FIRST_RESULT)


def wait_for_cancellation(job, token):
    cancelled = threading.Event()
    with token.register_callback(cancelled.set):
        assert cancelled.wait(60)
    raise UnavailableError("cancelled")


@pytest.mark.parametrize(
    ("network_side", "pixel_scale", "expected_width"),
    [("auto", None, 100), (256, None, 400), ("full", None, 800), ("auto", 0.25, 400), ("auto", 1, 800), (64, 1, 100)],
)
def test_create_segment_task_keeps_resolution_of_network(network_side, pixel_scale, expected_width):
    task = create_task(replace(MODEL_INFO, pixel_scale=pixel_scale), network_side=network_side)
    assert task.job.pixels.shape[1] == expected_width


def test_create_segment_task_leaves_jpeg_to_gpu_and_reserves_its_pixels():
    reserved_counts = []
    task = create_task(jpeg_decoder="gpu", reserve=reserved_counts.append)
    assert isinstance(task.job.pixels, BaselineJpeg)
    assert reserved_counts == [SIZE[0] * SIZE[1]]
    assert task.run(create_engine(lambda job, token: job)).pixels is task.job.pixels


def test_task_run_decodes_on_cpu_if_gpu_cannot(monkeypatch):
    monkeypatch.setattr(base, "MIN_CONCURRENT_DECODE_PIXELS", 1)

    def decode_jpeg(jpeg, token):
        raise GpuDecodeError

    def run_job(job, token):
        pixels = decode_jpeg(job.pixels, token) if isinstance(job.pixels, BaselineJpeg) else job.pixels
        return Result(pixels[..., 0], None)

    task = create_task(jpeg_decoder="gpu", format="overlay")
    result = task.run(SimpleNamespace(run_job=run_job, decode_jpeg=decode_jpeg))
    assert result.labels.shape == result.image.shape[:2] == SIZE


def test_task_encode_shows_image_that_gpu_decoded(monkeypatch):
    monkeypatch.setattr(base, "MIN_CONCURRENT_DECODE_PIXELS", 1)
    engine = SimpleNamespace(
        run_job=lambda job, token: Result(np.zeros(SIZE, np.uint8), None),
        decode_jpeg=lambda jpeg, token: np.full(jpeg.shape, 200, np.uint8),
    )
    task = create_task(jpeg_decoder="gpu", format="overlay")
    assert np.array(Image.open(io.BytesIO(task.encode(task.run(engine), "overlay")))).min() > 50  # `JPEG` is black


def test_task_run_decodes_again_for_scale_search():
    search_job = create_task().run(create_engine(lambda job, token: job))
    assert search_job.pixels.shape == (200, 400, 3)
    assert search_job.size == SIZE
    assert search_job.scale_search == FIRST_RESULT.scale_search


@pytest.mark.parametrize("error_type", [NoFinerScaleError, InputTooLargeError])
def test_task_run_returns_first_result_if_search_has_none(error_type):
    def run_search(job, token):
        raise error_type("no result")

    assert create_task().run(create_engine(run_search)) is FIRST_RESULT


def test_task_run_cancels_search_at_deadline():
    result = create_task().run(create_engine(wait_for_cancellation), CancellationToken(), time.monotonic() + 0.05)
    assert result is FIRST_RESULT


def test_task_run_passes_cancellation_to_search():
    token = CancellationToken()
    token.cancel()
    with pytest.raises(UnavailableError):
        create_task().run(create_engine(wait_for_cancellation), token, time.monotonic() + 600)


def test_task_encode_uses_model_colors():
    task = create_task(replace(MODEL_INFO, colors=((0, 0, 0), (10, 20, 250))))
    result = Result(np.ones(SIZE, np.uint8), None)
    assert Image.open(io.BytesIO(task.encode(result, "png"))).convert("RGB").getpixel((0, 0)) == (10, 20, 250)
    overlay = Image.open(io.BytesIO(task.encode(result, "overlay")))
    assert overlay.size == SIZE[::-1]
    assert overlay.getpixel((0, 0)) == pytest.approx((5, 11, 137), abs=3)


def test_create_refine_task_refuses_ids_that_the_format_cannot_store():
    mask = encode_image(np.int32([[-1, 5]]), "TIFF")
    with pytest.raises(InvalidInputError, match="set format to npy or json"):
        create_refine_task(JPEG, "mask", mask, RefineOptions(), Settings(), lambda _: None)
