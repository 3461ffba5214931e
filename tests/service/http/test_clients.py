"""Third-party clients, unmodified."""

import base64

import numpy as np
import pytest
from huggingface_hub import InferenceClient

from helpers.faults import SCENE_MASK, SCENE_PNG
from helpers.server import TOY_MODEL, get_error_message

INFER_PATH = f"/v2/models/{TOY_MODEL}/infer"
JSON_INPUT = {"name": "image", "shape": [1], "datatype": "BYTES", "data": [base64.b64encode(SCENE_PNG).decode()]}


@pytest.mark.parametrize("parameters", [{}, {"subtask": "semantic", "threshold": 0.5}])
def test_hugging_face_client(server, parameters):
    client = InferenceClient(model=f"{server.base_url}/v1/image-segmentation")
    elements = client.image_segmentation(SCENE_PNG, **parameters)
    assert [element.label for element in elements] == ["black", "red", "<b>blue</b>\n"]
    for element, label in zip(elements, (0, 1, 3), strict=True):
        np.testing.assert_array_equal(element.mask, 255 * (label == SCENE_MASK))
        assert 0.95 < element.score <= 1


def test_hugging_face_route_fetches_no_url(server):
    response = server.post("/v1/image-segmentation", json={"inputs": f"{server.base_url}/"})
    assert "fetches none" in get_error_message(response, 422)


@pytest.fixture
def triton_http():
    return pytest.importorskip("tritonclient.http")


@pytest.fixture
def triton_client(triton_http, server):
    with triton_http.InferenceServerClient(f"{server.base_url.host}:{server.base_url.port}") as client:
        yield client


@pytest.fixture
def triton_input(triton_http):
    image = triton_http.InferInput("image", [1], "BYTES")
    image.set_data_from_numpy(np.array([SCENE_PNG], object))
    return image


def test_tritonclient_health(triton_client):
    assert triton_client.is_server_live()
    assert triton_client.is_server_ready()
    assert triton_client.is_model_ready(TOY_MODEL)
    assert triton_client.is_model_ready(TOY_MODEL, "1")


def test_tritonclient_metadata(triton_client):
    assert "binary_tensor_data" in triton_client.get_server_metadata()["extensions"]
    outputs = triton_client.get_model_metadata(TOY_MODEL)["outputs"]
    assert outputs == [{"name": "labels", "datatype": "UINT8", "shape": [-1, -1]}]


@pytest.mark.parametrize("model_version", ["", "1"])
def test_tritonclient_config(triton_client, model_version):
    config = triton_client.get_model_config(TOY_MODEL, model_version)
    assert config["name"] == TOY_MODEL
    assert config["max_batch_size"] == 0
    assert config["input"] == [{"name": "image", "data_type": "TYPE_STRING", "dims": [1]}]
    assert config["output"] == [{"name": "labels", "data_type": "TYPE_UINT8", "dims": [-1, -1]}]


def test_infer_raw_binary_request(triton_http, server):
    response = server.post(INFER_PATH, content=SCENE_PNG, headers={"Inference-Header-Content-Length": "0"})
    json_length = int(response.headers["Inference-Header-Content-Length"])
    result = triton_http.InferenceServerClient.parse_response_body(response.content, header_length=json_length)
    np.testing.assert_array_equal(result.as_numpy("labels"), SCENE_MASK, strict=True)


@pytest.mark.parametrize("padding_size", [0, 200_000])
def test_infer_names_missing_header_of_raw_request(server, padding_size):
    response = server.post(INFER_PATH, content=SCENE_PNG + bytes(padding_size))
    assert "set Inference-Header-Content-Length to 0" in get_error_message(response, 422)


def test_infer_description_has_header_of_raw_request(server):
    operation = server.get("/openapi.json").json()["paths"]["/v2/models/{name}/infer"]["post"]
    assert [parameter["name"] for parameter in operation["parameters"]] == ["name", "Inference-Header-Content-Length"]


def test_tritonclient_unknown_model(triton_http, triton_client, triton_input):
    assert not triton_client.is_model_ready("other")
    with pytest.raises(triton_http.InferenceServerException, match="no such model"):
        triton_client.infer("other", [triton_input])
    with pytest.raises(triton_http.InferenceServerException, match="no such model"):
        triton_client.get_model_config("other")


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
@pytest.mark.parametrize("is_binary", [None, True, False])
def test_tritonclient_infer(triton_http, triton_client, triton_input, is_binary, compression):
    outputs = None if is_binary is None else [triton_http.InferRequestedOutput("labels", binary_data=is_binary)]
    result = triton_client.infer(
        TOY_MODEL,
        [triton_input],
        outputs=outputs,
        request_id="7",
        request_compression_algorithm=compression,
        response_compression_algorithm=compression,
    )
    assert result.get_response()["id"] == "7"
    np.testing.assert_array_equal(result.as_numpy("labels"), SCENE_MASK, strict=True)


def test_infer_in_plain_json(server):
    outputs = server.post(INFER_PATH, json={"inputs": [JSON_INPUT]}).json()["outputs"]
    assert outputs[0]["data"] == SCENE_MASK.ravel().tolist()


def test_infer_refuses_other_datatype(server):
    response = server.post(INFER_PATH, json={"inputs": [JSON_INPUT | {"datatype": "FP32"}]})
    assert get_error_message(response, 422) == "inputs[0].datatype must be 'BYTES'"


def test_infer_limits_iterations(server):
    response = server.post(INFER_PATH, json={"inputs": [JSON_INPUT], "parameters": {"iterations": 99}})
    assert "iterations" in get_error_message(response, 422)
