import io
import json

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco

from crispseg.models.errors import InvalidInputError
from crispseg.models.inference.jobs import Result
from crispseg.models.outputs.label_mapping import LabelMapping
from crispseg.models.outputs.overlay import OVERLAY_OPACITY
from crispseg.models.outputs.png import encode_png
from crispseg.service.codecs.formats import OUTPUT_FORMATS
from crispseg.service.codecs.results import make_segmentation

LABELS = np.array([[0, 1, 1], [1, 0, 0]], np.uint8)


def encode_with_ids(format, ids):
    """Return `LABELS` encoded in `format`, as if the input had been a gray mask with the two values `ids`."""
    label_mapping = LabelMapping(None, np.zeros((2, 3), np.uint8), ids, "gray")
    return OUTPUT_FORMATS[format].encode(Result(LABELS, np.full_like(LABELS, 255)), label_mapping)


@pytest.mark.parametrize(
    ("shape", "dtype", "palette", "expected_mode"),
    [
        ((5, 7), np.uint8, None, "L"),
        ((5, 7), np.uint8, np.full((2, 3), 9, np.uint8), "P"),
        ((5, 7), np.uint16, None, "I;16"),
        ((5, 7, 3), np.uint8, None, "RGB"),
    ],
)
def test_encode_png_preserves_samples(shape, dtype, palette, expected_mode):
    samples = np.random.default_rng(0).integers(np.iinfo(dtype).max, size=shape, dtype=dtype)
    content = encode_png(samples, palette)
    Image.open(io.BytesIO(content)).verify()
    image = Image.open(io.BytesIO(content))
    assert image.mode == expected_mode
    np.testing.assert_array_equal(image, samples)


@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (9, 1), (7, 5), (1100, 1000)])
def test_make_segmentation_matches_pycocotools(shape):
    generator = np.random.default_rng(0)
    labels = generator.integers(3, size=shape, dtype=np.uint8)
    confidence = generator.integers(256, size=shape, dtype=np.uint8)
    segments = make_segmentation(Result(labels, confidence), LabelMapping.from_label_count(3)).classes
    assert [segment.id for segment in segments] == np.unique(labels).tolist()
    for segment in segments:
        mask = labels == segment.id
        assert segment.rle.counts.encode() == coco.encode(np.asfortranarray(mask, np.uint8))["counts"]
        assert segment.area == mask.sum()
        assert segment.confidence == pytest.approx(confidence[mask].mean() / 255, abs=1e-4)


@pytest.mark.parametrize("dtype", [np.uint16, np.int32, np.uint32])
def test_png_format_stores_ids_that_fit_in_16_bits(dtype):
    ids = np.array([0, 65535], dtype)
    np.testing.assert_array_equal(Image.open(io.BytesIO(encode_with_ids("png", ids))), ids[LABELS])


@pytest.mark.parametrize("ids", [(-1, 5), (0, 65536)])
def test_png_format_refuses_ids_outside_16_bits(ids):
    with pytest.raises(InvalidInputError, match="set format to npy or json"):
        encode_with_ids("png", np.array(ids, np.int32))


def test_npy_format_stores_32_bit_ids():
    ids = np.array([-1, 2**31 - 1], np.int32)
    np.testing.assert_array_equal(np.load(io.BytesIO(encode_with_ids("npy", ids))), ids[LABELS], strict=True)


def test_json_format_stores_32_bit_ids():
    segments = json.loads(encode_with_ids("json", np.array([-1, 2**31 - 1], np.int32)))["classes"]
    assert [(segment["id"], segment["name"]) for segment in segments] == [(-1, "-1"), (2**31 - 1, "2147483647")]


def test_overlay_format_tints_every_class_except_black():
    labels = np.zeros((1100, 1000), np.uint8)  # more than one strip
    labels[:, 496:] = 1
    image = np.full((*labels.shape, 3), 200, np.uint8)
    content = OUTPUT_FORMATS["overlay"].encode(Result(labels, None), LabelMapping.from_label_count(2), image)
    overlay = np.array(Image.open(io.BytesIO(content)))
    opacity = OVERLAY_OPACITY / 256
    expected_tinted = (1 - opacity) * image[:, 512:] + opacity * np.array([128, 0, 0])
    np.testing.assert_array_equal(overlay[:, :480], image[:, :480])
    np.testing.assert_allclose(overlay[:, 512:], expected_tinted, atol=2)


@pytest.mark.parametrize(("shape", "expected_size"), [((1, 200_000), (65500, 1)), ((200_000, 1), (1, 65500))])
def test_overlay_format_downsamples_a_side_too_long_for_jpeg(shape, expected_size):
    result = Result(np.zeros(shape, np.uint8), None)
    image = np.zeros((*shape, 3), np.uint8)
    content = OUTPUT_FORMATS["overlay"].encode(result, LabelMapping.from_label_count(2), image)
    assert Image.open(io.BytesIO(content)).size == expected_size
