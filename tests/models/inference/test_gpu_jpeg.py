"""Without a GPU, Pillow stands in for the hardware, which leaves the orientation and the colors to be tested."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from crispseg.models.imaging.baseline_jpeg import GpuDecodeError, parse_baseline_jpeg
from crispseg.models.imaging.decode import read_image
from crispseg.models.imaging.srgb import convert_to_srgb
from crispseg.models.inference.gpu_jpeg import decode_jpegs

from helpers.jpeg_files import LIMITS, emulate_decoder_on_cpu, make_jpeg, read_display_p3_profile


@pytest.fixture(autouse=True)
def decoder(monkeypatch):
    emulate_decoder_on_cpu(monkeypatch)


def decode_files(files, device):
    images = decode_jpegs([parse_baseline_jpeg(file, LIMITS) for file in files], device)
    assert all(image.is_contiguous() for image in images)
    return [image[0].permute(1, 2, 0).cpu().numpy() for image in images]


def test_decode_jpegs_matches_cpu_decoder(compiled):
    files = [make_jpeg(orientation=orientation, subsampling=orientation % 3) for orientation in range(10)]
    files.append(make_jpeg(mode="L"))
    files.append(make_jpeg(restart_marker_blocks=3, optimize=True))
    for file, pixels in zip(files, decode_files(files, compiled), strict=True):
        np.testing.assert_allclose(pixels.astype(int), read_image(file), atol=4)


@pytest.mark.parametrize("device", ["triton"], indirect=True)
def test_decode_jpegs_converts_display_p3(device):
    profile = read_display_p3_profile()
    plain, converted = decode_files([make_jpeg(), make_jpeg(icc_profile=profile)], device)
    expected = np.asarray(convert_to_srgb(Image.fromarray(plain), profile), int)
    assert np.abs(expected - plain).max() > 10
    np.testing.assert_allclose(converted.astype(int), expected, atol=1)


def test_decode_jpegs_does_not_depend_on_batch(gpu):
    files = [make_jpeg((64 + 7 * index, 300 - 3 * index), subsampling=index % 3) for index in range(60)]
    for file, pixels in zip(files, decode_files(files, gpu), strict=True):
        np.testing.assert_array_equal(pixels, decode_files([file], gpu)[0])


def test_decode_jpegs_recovers_from_undecodable_file(compiled):
    jpeg = parse_baseline_jpeg(make_jpeg(), LIMITS)
    (expected,) = decode_jpegs([jpeg], compiled)
    with pytest.raises(GpuDecodeError):
        decode_jpegs([jpeg, replace(jpeg, data=b"\xff\xd8\xff\xd9")], compiled)
    assert torch.equal(decode_jpegs([jpeg], compiled)[0], expected)
