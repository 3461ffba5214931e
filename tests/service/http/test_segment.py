"""`/v1/segment` and the routes that describe the server, against a running server."""

import gzip
import io
import subprocess
import zlib

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco

from helpers import toy
from helpers.faults import SCENE_MASK, SCENE_PIXELS, SCENE_PNG
from helpers.inputs import get_agreement
from helpers.scenes import make_checkerboard
from helpers.server import TOY_MODEL, decode_mask, encode_image, get_error_message, make_scene, make_solid_image

SCENE_JPEG = encode_image(SCENE_PIXELS, "JPEG")


def test_segment_png_has_model_palette(server):
    response = server.segment(SCENE_PNG)
    assert response.headers["content-type"] == "image/png"
    image = Image.open(io.BytesIO(response.content))
    assert image.mode == "P"
    expected_palette = server.get("/v1/models").json()["models"][0]["palette"]
    assert np.reshape(image.getpalette(), (-1, 3))[:4].tolist() == expected_palette


def test_segment_crf_aligns_mask_with_edges(server):
    np.testing.assert_array_equal(decode_mask(server.segment(SCENE_PNG)), SCENE_MASK)
    assert 0.9 < get_agreement(decode_mask(server.segment(SCENE_PNG, iterations=0)), SCENE_MASK) < 0.998


@pytest.mark.parametrize(("network_side", "expected_side"), [("auto", 64), ("full", 160), (128, 128)])
def test_segment_reports_network_side(server, network_side, expected_side):
    response = server.segment(SCENE_PNG, network_side=network_side, format="json")
    assert response.headers["x-network-side"] == str(expected_side)
    assert response.json()["network_side"] == expected_side
    np.testing.assert_array_equal(coco.decode(response.json()["classes"][1]["rle"]), SCENE_MASK == 1)


def test_segment_auto_uses_windows_for_small_objects(server):
    _, mask = make_checkerboard(192, 256, square_side=11)
    response = server.segment(encode_image(np.array(list(toy.COLORS.values()), np.uint8)[mask]))
    assert response.headers["x-network-side"] == "256"
    assert get_agreement(decode_mask(response), mask) > 0.95


def test_segment_auto_returns_first_pass_if_windows_do_not_help(server):
    response = server.segment(make_solid_image((110, 15, 15), (160, 120)))  # halfway between two classes
    assert response.headers["x-network-side"] == "64"


@pytest.mark.parametrize("network_side", ["0", "-1", "1.5", "large", "", "9" * 5000], ids=lambda text: text[:8])
def test_segment_rejects_invalid_network_side(server, network_side):
    message = get_error_message(server.segment(SCENE_PNG, network_side=network_side), 422)
    assert "auto, full, or an integer" in message


def test_segment_npy(server):
    labels = np.load(io.BytesIO(server.segment(SCENE_PNG, format="npy").content))
    np.testing.assert_array_equal(labels, SCENE_MASK, strict=True)


def test_segment_json(server):
    document = server.segment(SCENE_PNG, format="json").json()
    assert (document["height"], document["width"]) == SCENE_MASK.shape
    ids_and_names = [(segment["id"], segment["name"]) for segment in document["classes"]]
    assert ids_and_names == [(0, "black"), (1, "red"), (3, "<b>blue</b>\n")]
    assert document["classes"][1]["box"] == [20, 15, 60, 45]
    for segment in document["classes"]:
        assert np.array_equal(coco.decode(segment["rle"]), segment["id"] == SCENE_MASK)
        assert segment["area"] == np.count_nonzero(segment["id"] == SCENE_MASK)
        assert 0.95 < segment["confidence"] <= 1


def test_segment_overlay(server):
    response = server.segment(SCENE_PNG, format="overlay")
    assert response.headers["content-type"] == "image/jpeg"
    expected_tint = 0.45 * SCENE_PIXELS[100, 100] + 0.55 * np.array([128, 128, 0])
    assert decode_mask(response)[100, 100] == pytest.approx(expected_tint, abs=4)
    assert decode_mask(response)[5, 140] == pytest.approx([0, 0, 0], abs=4)


@pytest.mark.parametrize("size", [(1, 1), (1, 5000), (5000, 1), (3, 2)])
def test_segment_extreme_sizes(server, size):
    response = server.segment(make_solid_image(toy.COLORS["green"], size))
    np.testing.assert_array_equal(decode_mask(response), np.full(size[::-1], 2))


@pytest.mark.parametrize("image_format", ["PNG", "JPEG"])
def test_segment_image_larger_than_crf_side(server, image_format):
    pixels, expected_mask = make_scene(2403, 3205)
    body = encode_image(pixels, image_format)
    assert get_agreement(decode_mask(server.segment(body)), expected_mask) > 0.997
    assert decode_mask(server.segment(body, format="overlay")).shape == pixels.shape


def test_segment_denoise_removes_salt_noise(server):
    noisy = np.full((121, 161, 3), (100, 15, 15), np.uint8)  # just nearer to black than to red
    noisy[np.random.default_rng(0).random((121, 161)) < 0.15] = 255
    assert decode_mask(server.segment(encode_image(noisy))).mean() > 0.9
    assert decode_mask(server.segment(encode_image(noisy), denoise=True)).mean() < 0.02


def test_segment_denoise_keeps_clean_mask(server):
    assert get_agreement(decode_mask(server.segment(SCENE_PNG, denoise=True)), SCENE_MASK) > 0.985


def test_segment_adjusts_colors_before_network(server):
    red = make_solid_image(toy.COLORS["red"])
    assert (decode_mask(server.segment(red, hue=2)) == 3).all()
    assert (decode_mask(server.segment(red, value=0.1)) == 0).all()
    assert (decode_mask(server.segment(make_solid_image((100, 70, 70)), saturation=6, value=1.2)) == 1).all()


@pytest.mark.parametrize(
    "options",
    [
        "--data-binary @p",
        "--data-binary @p -H Content-Type:",
        "--data-binary @p -H Content-Type:multipart/form-data",
        "--data-binary @p -H Transfer-Encoding:chunked",
        "-F image=@p",
        "-F image=<p",
        "-F image=@p;filename=notes.txt;type=text/plain -H Transfer-Encoding:chunked",
    ],
)
def test_segment_accepts_curl_uploads(server, tmp_path, options):
    (tmp_path / "p").write_bytes(SCENE_PNG)
    command = ["curl", "-sSf", "--noproxy", "*", *options.split(), f"{server.base_url}/v1/segment"]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, check=True).stdout
    np.testing.assert_array_equal(Image.open(io.BytesIO(output)), SCENE_MASK)


@pytest.mark.parametrize(("encoding", "compress"), [("gzip", gzip.compress), ("deflate", zlib.compress)])
def test_segment_compressed_body(server, encoding, compress):
    body = compress(encode_image(SCENE_PIXELS, "BMP"))
    headers = {"Content-Encoding": encoding}
    np.testing.assert_array_equal(decode_mask(server.post("/v1/segment", content=body, headers=headers)), SCENE_MASK)
    assert "truncated" in get_error_message(server.post("/v1/segment", content=body[:-20], headers=headers), 400)


INVALID_UPLOADS = {
    "empty": (b"", 400, "empty"),
    "text": (b"hello", 415, "not an image"),
    "eps": (encode_image(SCENE_PIXELS, "EPS"), 415, "not an image"),
    "ppm": (encode_image(SCENE_PIXELS, "PPM"), 415, "not an image"),
    "truncated jpeg": (SCENE_JPEG[:-300], 400, "truncated"),
    "truncated png": (SCENE_PNG[:-100], 400, "truncated"),
    "truncated header": (SCENE_JPEG[:30], 400, "runcated"),
    "truncated form": (b'--x\r\nContent-Disposition: form-data; name="image"\r\n\r\n' + SCENE_PNG, 400, "truncated"),
    "unknown field": (b'--x\r\nContent-Disposition: form-data; name="file"\r\n\r\na\r\n--x--\r\n', 422, "'file'"),
}


@pytest.mark.parametrize("case", INVALID_UPLOADS)
def test_segment_error_names_invalid_upload(server, case):
    body, status_code, cause = INVALID_UPLOADS[case]
    assert cause in get_error_message(server.segment(body), status_code)


@pytest.mark.parametrize("query", ["format=gif", "iterations=-1", "iterations=51", "hue=nan", "iteration=3"])
def test_segment_error_names_invalid_parameter(server, query):
    assert query.split("=")[0] in get_error_message(server.post(f"/v1/segment?{query}", content=SCENE_PNG), 422)


def test_segment_concurrent_requests_get_their_own_responses(server, thread_pool):
    scenes = [make_scene(100 + 8 * (i % 7), 96 + 8 * i) for i in range(24)]
    bodies = [body for pixels, _ in scenes for body in (encode_image(pixels), SCENE_JPEG[:-300])]
    responses = list(thread_pool.map(server.segment, bodies[:24]))
    responses += thread_pool.map(server.segment, bodies[24:])  # in two rounds, to stay below max_queue
    assert {response.status_code for response in responses[1::2]} == {400}
    for response, (_, expected_mask) in zip(responses[::2], scenes, strict=True):
        assert get_agreement(decode_mask(response), expected_mask) > 0.99


def test_models_lists_model_and_limits(server):
    document = server.get("/v1/models").json()
    assert document["models"][0]["name"] == TOY_MODEL
    assert document["models"][0]["classes"] == list(toy.COLORS)
    assert document["limits"]["max_pixels"] == 120_000_000
    assert None not in document["limits"].values()


def test_openapi_describes_routes(server):
    paths = server.get("/openapi.json").json()["paths"]
    assert {"/v1/segment", "/v1/refine", "/v1/models", "/healthz", "/readyz", "/metrics"} <= set(paths)
    assert "multipart/form-data" in paths["/v1/segment"]["post"]["requestBody"]["content"]


def test_metrics_count_requests_and_stages(server):
    def get_counts():
        stages = ("upload", "decode", "queue", "compute", "encode", "total")
        return np.array(
            [server.get_metric("requests_total", route="/v1/segment", status=status) for status in ("200", "415")]
            + [server.get_metric("stage_seconds_count", stage=stage) for stage in stages]
            + [server.get_metric("batch_size_count")]
        )

    initial_counts = get_counts()
    server.segment(SCENE_PNG)
    server.segment(b"hello")
    assert (get_counts() - initial_counts).tolist() == [1, 1, 2, 2, 1, 1, 1, 1, 1]
    text = server.get("/metrics").text
    assert "crispseg_queue_depth 0" in text
    assert "crispseg_device_memory_bytes" in text


def test_metrics_omit_unknown_path(server):
    assert "/docs" in get_error_message(server.get("/a-users-text"), 404)
    assert "a-users-text" not in server.get("/metrics").text
