import random
import struct

import numpy as np
import pytest
from PIL import ImageCms

from crispseg.models.imaging import baseline_jpeg
from crispseg.models.imaging.baseline_jpeg import GpuDecodeError, check_scan, parse_baseline_jpeg
from crispseg.models.imaging.decode import read_image
from crispseg.models.imaging.limits import ImageLimits
from crispseg.models.imaging.orientation import orient_array

from helpers.jpeg_files import LIMITS, cut_scan, make_jpeg, read_display_p3_profile
from helpers.server import encode_image, make_solid_image

JPEG = make_jpeg()
SRGB_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
NOISE = np.random.default_rng(0).integers(0, 256, (70, 90, 3), np.uint8)
XMP_ORIENTATION = b'<x:xmpmeta><rdf:Description tiff:Orientation="8"/></x:xmpmeta>'


def remove_segments(data, marker):
    while (offset := data.find(marker, 0, data.index(b"\xff\xda"))) >= 0:
        (length,) = struct.unpack_from(">H", data, offset + 2)
        data = data[:offset] + data[offset + 2 + length :]
    return data


def assert_renders_as_cpu_decoder(jpeg, data):
    expected = read_image(data)
    assert jpeg.shape == expected.shape
    assert jpeg.size == expected.size
    np.testing.assert_array_equal(orient_array(read_image(jpeg.data), jpeg.orientation), expected)


SUPPORTED_FILES = {
    "4:2:0": JPEG,
    "4:2:2": make_jpeg(subsampling=1),
    "4:4:4": make_jpeg(subsampling=0),
    "long codes": encode_image(NOISE, "JPEG", quality=100),
    "long runs": encode_image(NOISE, "JPEG", quality=8),
    "gray": make_jpeg(mode="L"),
    "optimized tables": make_jpeg(optimize=True),
    "restart markers": make_jpeg(restart_marker_blocks=2),
    "EXIF orientation": make_jpeg(orientation=6),
    "XMP orientation": make_jpeg(xmp=XMP_ORIENTATION),
    "sRGB profile": make_jpeg(icc_profile=SRGB_PROFILE),
    "damaged profile": make_jpeg(icc_profile=b"not a profile"),
    "trailing video": JPEG + b"\0\0\0\x18ftypmp42\xff\xd8\xff\xd9",
}
UNSUPPORTED_FILES = {
    "PNG": make_solid_image((1, 2, 3)),
    "empty": b"",
    "progressive": make_jpeg(progressive=True),
    "CMYK": make_jpeg(mode="CMYK"),
    "RGB components": make_jpeg(keep_rgb=True),
    "small": make_jpeg((63, 80)),
    "truncated header": JPEG[:300],
    "truncated scan": JPEG[:-200],
    "marker in the scan": JPEG[:-200] + b"\xff\xc4" + JPEG[-200:],
    "undeclared restart marker": JPEG[:-200] + b"\xff\xd0" + JPEG[-200:],
    "no Huffman tables": remove_segments(JPEG, b"\xff\xc4"),
    "no quantization tables": remove_segments(JPEG, b"\xff\xdb"),
}


@pytest.mark.parametrize("name", SUPPORTED_FILES)
def test_parse_baseline_jpeg_keeps_pixels_and_drops_metadata(name):
    jpeg = parse_baseline_jpeg(SUPPORTED_FILES[name], LIMITS)
    assert_renders_as_cpu_decoder(jpeg, SUPPORTED_FILES[name])
    check_scan(jpeg)
    assert jpeg.primaries_matrix is None
    assert b"Exif" not in jpeg.data


@pytest.mark.parametrize("name", UNSUPPORTED_FILES)
def test_parse_baseline_jpeg_leaves_file_to_cpu(name):
    assert parse_baseline_jpeg(UNSUPPORTED_FILES[name], LIMITS) is None


@pytest.mark.parametrize("limits", [ImageLimits(7069, 101), ImageLimits(7070, 100)])
def test_parse_baseline_jpeg_leaves_oversized_image_to_cpu(limits):
    assert parse_baseline_jpeg(JPEG, ImageLimits(7070, 101)) is not None
    assert parse_baseline_jpeg(JPEG, limits) is None


def test_parse_baseline_jpeg_leaves_other_transfer_function_to_cpu():
    profile = bytearray(read_display_p3_profile())
    assert parse_baseline_jpeg(make_jpeg(icc_profile=bytes(profile)), LIMITS).primaries_matrix is not None
    gamma_offset = profile.index(b"para") + 12
    profile[gamma_offset : gamma_offset + 4] = struct.pack(">i", round(1.8 * 65536))
    assert parse_baseline_jpeg(make_jpeg(icc_profile=bytes(profile)), LIMITS) is None


@pytest.mark.parametrize("search_bytes", [1, 7])
def test_parse_baseline_jpeg_finds_marker_across_chunks(monkeypatch, search_bytes):
    expected = parse_baseline_jpeg(JPEG, LIMITS)
    monkeypatch.setattr(baseline_jpeg, "MARKER_SEARCH_BYTES", search_bytes)
    assert parse_baseline_jpeg(JPEG, LIMITS) == expected


@pytest.mark.filterwarnings("ignore::UserWarning")  # Pillow reports damaged EXIF data
def test_parse_baseline_jpeg_accepts_damaged_header_only_if_cpu_decoder_agrees():
    generator = random.Random(0)
    data = make_jpeg(orientation=3)
    header_size = data.index(b"\xff\xda") + 14
    accepted_count = 0
    for _ in range(500):
        damaged = bytearray(data)
        damaged[generator.randrange(header_size)] = generator.choice([0, 1, 0xFF, generator.randrange(256)])
        jpeg = parse_baseline_jpeg(bytes(damaged), ImageLimits(10**5, 10**5))
        if jpeg is not None:
            accepted_count += 1
            assert_renders_as_cpu_decoder(jpeg, bytes(damaged))
    assert 0 < accepted_count < 500


@pytest.mark.parametrize("name", ["4:2:0", "4:2:2", "gray", "long codes", "restart markers"])
def test_check_scan_rejects_scan_that_ends_early(name):
    file = SUPPORTED_FILES[name]
    for damaged in (cut_scan(file), file[:-3].rstrip(b"\xff") + file[-2:]):
        with pytest.raises(GpuDecodeError):
            check_scan(parse_baseline_jpeg(damaged, LIMITS))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b"\xff\xd1", b"\xff\xd2"),
        (b"\xff\xd1", b""),
        (b"\xff\xd1", b"\0\xff\xd1"),
        (b"\xff\xd1", b"\xff\xd1" + b"\xff\0" * 4),
    ],
    ids=["wrong marker", "missing marker", "extra data", "invalid code"],
)
def test_check_scan_rejects_damaged_restart_interval(old, new):
    damaged = SUPPORTED_FILES["restart markers"].replace(old, new, 1)
    with pytest.raises(GpuDecodeError):
        check_scan(parse_baseline_jpeg(damaged, LIMITS))
