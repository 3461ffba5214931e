"""The PNG writer and its DEFLATE kernel, against zlib and Pillow."""

import io
import zlib

import numpy as np
import pytest
from PIL import Image

from crispseg.models.outputs import strips
from crispseg.models.outputs.png import encode_png
from crispseg.models.outputs.zlib_stream import ZLIB_HEADER, compress_segment, make_trailer

from helpers.inputs import load_sample_image

GENERATOR = np.random.default_rng(0)
DATA = {
    "one byte": np.array([7]),
    "every run length": np.repeat(np.arange(600) % 251, np.arange(1, 601)),
    "noise": GENERATOR.integers(256, size=20_001),
    "skewed": GENERATOR.geometric(0.4, 300_000),
    "unlike its sample": np.concatenate([np.zeros(512, int), GENERATOR.integers(1, 256, 5000)]),
}


@pytest.mark.parametrize("name", DATA)
def test_compress_segment_round_trips_through_zlib(name):
    data = DATA[name].astype(np.uint8)
    segments = [compress_segment(data), compress_segment(data[::-1].copy())]
    stream = b"".join([ZLIB_HEADER, *(segment.blocks for segment in segments), make_trailer(segments)])
    assert zlib.decompress(stream) == data.tobytes() + data[::-1].tobytes()


@pytest.mark.parametrize("mode", ["L", "RGB", "RGBA"])
@pytest.mark.parametrize("size", [(1, 1), (1, 300), (301, 1), (97, 131)])
def test_encode_png_preserves_samples_across_strips(monkeypatch, size, mode):
    monkeypatch.setattr(strips, "STRIP_BYTES", 1000)
    samples = np.array(load_sample_image(size=size).convert(mode))
    content = encode_png(samples)
    Image.open(io.BytesIO(content)).verify()
    np.testing.assert_array_equal(Image.open(io.BytesIO(content)), samples)


def test_encode_png_compresses_a_mask_about_as_well_as_zlib():
    y, x = np.indices((375, 500))
    mask = (np.hypot(x - 200, y - 180) // 90).astype(np.uint8)
    assert len(encode_png(mask)) < 1.5 * len(zlib.compress(mask.tobytes(), 1))
