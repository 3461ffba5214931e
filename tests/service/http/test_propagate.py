import io

import numpy as np
import pytest

from helpers.inputs import get_agreement
from helpers.server import decode_mask, encode_image, get_error_message, make_scene

PIXELS, TARGET = make_scene()
IMAGE = encode_image(PIXELS)
# A stroke in each region, and a dot that contradicts its region.
STROKES = np.full(TARGET.shape, 255, np.uint8)
STROKES[66:68, 10:150] = 0
STROKES[36:38, 30:70] = 1
STROKES[100:102, 60:140] = 3
STROKES[20, 130] = 3
IS_MARKED = STROKES != 255


def propagate(server, scribbles, image=IMAGE, **parameters):
    return server.post("/v1/propagate", files={"image": image, "scribbles": encode_image(scribbles)}, params=parameters)


def test_propagate_fills_regions_with_the_strokes_colors(server):
    colors = np.zeros((256, 4), np.uint8)
    colors[[0, 1, 3]] = [[0, 0, 0, 255], [250, 10, 20, 255], [5, 6, 7, 255]]
    mask = decode_mask(propagate(server, colors[STROKES]))
    assert np.array_equal(mask[IS_MARKED], colors[STROKES[IS_MARKED], :3])
    assert (mask == colors[TARGET, :3]).all(2).mean() > 0.98
    assert server.get_metric("requests_total", route="/v1/propagate") > 0


def test_propagate_scales_up_small_scribbles_and_makes_them_certain(server):
    image = encode_image(PIXELS.repeat(2, 0).repeat(2, 1))
    response = propagate(server, STROKES, image, ignore=255, format="probabilities")
    probabilities = np.load(io.BytesIO(response.content))
    assert probabilities[:, 40:42, 260:262].reshape(3, 4).tolist() == [[0] * 4, [0] * 4, [1] * 4]
    assert get_agreement(np.array([0, 1, 3])[probabilities.argmax(0)[::2, ::2]], TARGET) > 0.98


@pytest.mark.parametrize(
    ("scribbles", "parameters", "message"),
    [
        (STROKES, {}, "give their value as ignore"),
        (STROKES[:, :100], {"ignore": 255}, "of the scribbles doesn't fit"),
        (STROKES, {"ignore": 255, "confidence": 0.8}, "confidence"),
        (np.kron(np.arange(300).reshape(15, 20), np.ones((8, 8))).astype(np.uint16), {"ignore": 0}, "limit is 256"),
    ],
)
def test_propagate_refuses_invalid_requests(server, scribbles, parameters, message):
    assert message in get_error_message(propagate(server, scribbles, **parameters), 422)


def test_propagate_requires_both_fields_and_the_key(strict_server):
    response = strict_server.post("/v1/propagate", files={"image": IMAGE})
    assert "image and scribbles" in get_error_message(response, 422)
    assert strict_server.post("/v1/propagate", headers={"Authorization": "Bearer wrong"}).status_code == 401


def test_refine_with_features_moves_edges_that_color_cannot(server):
    """The regions have the same gray levels, in different textures."""
    rows, columns = np.indices((240, 320))
    is_disk = np.hypot(rows - 120, columns - 160) < 70
    noise = np.random.default_rng(0).random(is_disk.shape) < 0.5
    image = encode_image(np.where(is_disk, noise, rows // 6 % 2).astype(np.uint8) * 150 + 50)
    mask = encode_image(np.roll(is_disk, (9, 9), (0, 1)).astype(np.uint8))
    error_counts = {
        guide: np.count_nonzero(decode_mask(server.refine(image, {"guide": guide}, mask=mask)) != is_disk)
        for guide in ("color", "features")
    }
    assert error_counts["features"] < error_counts["color"] / 2
