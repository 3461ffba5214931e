"""The output formats and `classes`, through a running server and the command line."""

import io
import json

import numpy as np
import pytest
import tifffile
from PIL import Image

from crispseg.service.codecs.formats import OUTPUT_FORMATS

from helpers.cli import list_files, run_command, write_files
from helpers.faults import SCENE_MASK, SCENE_PIXELS, SCENE_PNG
from helpers.inputs import get_agreement
from helpers.server import TOY_MODEL, decode_mask, encode_image, get_error_message, make_solid_image

MASK_PNG = encode_image(SCENE_MASK.astype(np.uint8))
IS_SCRIBBLED = np.arange(len(SCENE_MASK))[:, None] % 8 > 0
SCRIBBLES_PNG = encode_image(np.where(IS_SCRIBBLED, SCENE_MASK, 255).astype(np.uint8))


def make_geotiff():
    file = io.BytesIO()
    tifffile.imwrite(
        file, SCENE_PIXELS, extratags=[(33550, "d", 3, (2, 2, 0)), (33922, "d", 6, (0, 0, 0, 100, 900, 0))]
    )
    return file.getvalue()


@pytest.fixture(params=["segment", "refine"])
def post(request, server):
    if request.param == "segment":
        return server.segment
    if request.param == "propagate":
        return lambda image, **parameters: server.post(
            "/v1/propagate", files={"image": image, "scribbles": SCRIBBLES_PNG}, params=parameters | {"ignore": 255}
        )
    return lambda image, **parameters: server.refine(image, parameters, mask=MASK_PNG)


def test_cutout_keeps_selected_class_of_upright_image(server):
    exif = Image.Exif()
    exif[274] = 6
    rotated_image = encode_image(np.rot90(SCENE_PIXELS), "JPEG", quality=95, exif=exif)
    cutout = decode_mask(server.segment(rotated_image, format="cutout", classes="red"))
    assert get_agreement(cutout[..., 3] > 127, SCENE_MASK == 1) > 0.99
    assert np.abs(cutout[..., :3].astype(int) - SCENE_PIXELS)[cutout[..., 3] == 255].mean() < 8


def test_cutout_removes_background_by_default(server):
    cutout = decode_mask(server.refine(SCENE_PNG, {"format": "cutout"}, mask=MASK_PNG))
    np.testing.assert_array_equal(cutout[..., 3] > 127, SCENE_MASK > 0)
    assert "set classes" in get_error_message(server.segment(SCENE_PNG, format="cutout"), 422)


@pytest.mark.parametrize("post", ["segment", "refine", "propagate"], indirect=True)
def test_cutout_keeps_transparency_of_upright_image(post):
    alpha = np.full(SCENE_MASK.shape, 255, np.uint8)
    alpha[::16, ::8] = 0
    exif = Image.Exif()
    exif[274] = 6
    rotated_image = encode_image(np.rot90(np.dstack([SCENE_PIXELS, alpha])), exif=exif)
    cutout = decode_mask(post(rotated_image, format="cutout", classes="0,1,3"))
    np.testing.assert_array_equal(cutout, np.dstack([SCENE_PIXELS, alpha]) * (alpha[..., None] > 0))


def test_classes_filters_every_format(post):
    for format in ("png", "tiff"):
        mask = decode_mask(post(SCENE_PNG, format=format, classes="0,3"))
        np.testing.assert_array_equal(mask, np.where(np.isin(SCENE_MASK, (0, 3)), SCENE_MASK, 255))
    assert [segment["id"] for segment in post(SCENE_PNG, format="json", classes="3").json()["classes"]] == [3]
    features = post(SCENE_PNG, format="geojson", classes="3").json()["features"]
    assert sum(feature["properties"]["area"] for feature in features) == (SCENE_MASK == 3).sum()
    overlay = decode_mask(post(SCENE_PNG, format="overlay", classes="3"))
    assert get_agreement(np.abs(overlay.astype(int) - SCENE_PIXELS).max(2) > 25, SCENE_MASK == 3) > 0.95
    probabilities = np.load(io.BytesIO(post(SCENE_PNG, format="probabilities", classes="3,1").content))
    assert probabilities.dtype == np.float16
    assert get_agreement(probabilities > 0.5, np.stack([SCENE_MASK == 3, SCENE_MASK == 1])) > 0.995


def test_classes_error_lists_known_names(server):
    message = get_error_message(server.segment(SCENE_PNG, classes="red,dog"), 422)
    assert "'dog': the classes are black, red, green" in message


def test_classes_must_not_be_repeated(server):
    assert "classes" in get_error_message(server.segment(SCENE_PNG, classes=["red", "green"]), 422)


def test_probabilities_are_limited(server):
    response = server.segment(make_solid_image((0, 0, 0), (8000, 4001)), format="probabilities")
    assert "32,008,000 pixels × 4 classes exceeds the limit of 128,000,000" in get_error_message(response, 413)


def test_geo_formats_keep_georeferencing(post):
    page = tifffile.TiffFile(io.BytesIO(post(make_geotiff(), format="tiff").content)).pages[0]
    assert page.tags[33922].value == (0, 0, 0, 100, 900, 0)
    assert [100, 900] in post(make_geotiff(), format="geojson").json()["features"][0]["geometry"]["coordinates"][0]


@pytest.mark.parametrize("post", ["propagate"], indirect=True)
def test_propagate_returns_selected_polygons_in_map_coordinates(post):
    features = post(make_geotiff(), format="geojson", classes="3").json()["features"]
    map_area = sum(feature["properties"]["map_area"] for feature in features)
    assert map_area == pytest.approx(4 * (SCENE_MASK == 3).sum(), rel=0.01)


@pytest.mark.parametrize("format", ["cutout", "probabilities", "geojson", "tiff"])
def test_segment_command_writes_format_and_replaces_its_output(tmp_path, format):
    write_files(tmp_path, **{"scene.tif": make_geotiff()})
    options = ["--out", tmp_path / "out", "--model", TOY_MODEL, "--format", format, "--classes", "red"]
    assert [run_command("segment", tmp_path, *options) for _ in range(2)] == [0, 0]
    (name,) = list_files(tmp_path / "out")
    assert name == "scene" + OUTPUT_FORMATS[format].suffix
    read_area = {
        "cutout": lambda path: (np.array(Image.open(path))[..., 3] > 127).sum(),
        "probabilities": lambda path: (np.load(path) > 0.5).sum(),
        "geojson": lambda path: sum(item["properties"]["area"] for item in json.loads(path.read_bytes())["features"]),
        "tiff": lambda path: (tifffile.imread(path) == 1).sum(),
    }[format]
    assert read_area(tmp_path / "out" / name) == pytest.approx((SCENE_MASK == 1).sum(), rel=0.02)


def test_segment_command_reports_unknown_class_once(tmp_path, capsys):
    write_files(tmp_path, **{"a.png": SCENE_PNG, "b.png": SCENE_PNG})
    assert run_command("segment", tmp_path, "--out", tmp_path / "out", "--model", TOY_MODEL, "--classes", "dog") == 1
    assert capsys.readouterr().err.count("unknown class 'dog'") == 1
