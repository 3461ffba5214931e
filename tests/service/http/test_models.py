"""Several models on one server."""

import numpy as np
import pytest

from crispseg.models.errors import ModelError
from crispseg.service.engine.runner import create_server_runner
from crispseg.service.settings import Settings
from crispseg.service.settings_resolution import resolve_settings

from helpers import toy
from helpers.faults import SCENE_MASK, SCENE_PNG, occupy_runner
from helpers.server import REVERSED_TOY_MODEL, TOY_MODEL, decode_mask, get_error_message, run_server

EXPECTED_MASKS = {TOY_MODEL: SCENE_MASK, REVERSED_TOY_MODEL: len(toy.COLORS) - 1 - SCENE_MASK}


@pytest.fixture(scope="module")
def server():
    with run_server([TOY_MODEL, REVERSED_TOY_MODEL], max_batch=4, max_labels=8) as client:
        yield client


def test_models_route_lists_default_first(server):
    models = server.get("/v1/models").json()["models"]
    assert [(model["name"], model["classes"]) for model in models] == [
        (TOY_MODEL, list(toy.COLORS)),
        (REVERSED_TOY_MODEL, list(reversed(toy.COLORS))),
    ]


def test_segment_uses_first_model_by_default(server):
    np.testing.assert_array_equal(decode_mask(server.segment(SCENE_PNG)), SCENE_MASK)


def test_segment_never_batches_two_models_together(server, thread_pool):
    slow_request = occupy_runner(server, thread_pool)
    names = list(EXPECTED_MASKS) * 4
    responses = thread_pool.map(lambda name: server.segment(SCENE_PNG, model=name), names)
    for name, response in zip(names, responses, strict=True):
        np.testing.assert_array_equal(decode_mask(response), EXPECTED_MASKS[name])
    slow_request.result()


def test_image_segmentation_route_selects_model(server):
    response = server.post("/v1/image-segmentation", content=SCENE_PNG, params={"model": REVERSED_TOY_MODEL})
    assert [element["label"] for element in response.json()] == ["<b>blue</b>\n", "red", "black"]


@pytest.mark.parametrize("path", ["/v1/segment", "/v1/image-segmentation"])
def test_route_lists_models_for_unknown_name(server, path):
    message = get_error_message(server.post(path, content=SCENE_PNG, params={"model": "missing"}), 404)
    assert TOY_MODEL in message
    assert REVERSED_TOY_MODEL in message
    assert "missing" not in server.get("/metrics").text


def test_metrics_count_each_model_separately(server):
    def count_requests(model):
        stages = [server.get_metric("stage_seconds_count", stage=stage, model=model) for stage in ("decode", "compute")]
        responses = server.get_metric("requests_total", route="/v1/segment", status="200", model=model)
        return np.array([*stages, responses, server.get_metric("batch_size_sum", model=model)])

    counts = {model: count_requests(model) for model in EXPECTED_MASKS}
    server.segment(SCENE_PNG, model=REVERSED_TOY_MODEL)
    np.testing.assert_array_equal(count_requests(TOY_MODEL), counts[TOY_MODEL])
    np.testing.assert_array_equal(count_requests(REVERSED_TOY_MODEL), counts[REVERSED_TOY_MODEL] + 1)


def test_create_server_runner_refuses_models_with_one_name():
    with pytest.raises(ModelError, match="same name"):
        create_server_runner(resolve_settings(Settings(model=[TOY_MODEL, TOY_MODEL])))
