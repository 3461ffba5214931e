import struct
import zlib

import numpy as np
import pytest

from crispseg.models.inference.jobs import Result
from crispseg.models.outputs.label_mapping import LabelMapping
from crispseg.service.cli.files.checksum import add_checksum, has_valid_checksum
from crispseg.service.codecs.formats import OUTPUT_FORMATS


def encode_sample(output_format):
    labels = np.random.default_rng(0).integers(3, size=(20, 30), dtype=np.uint8)
    result = Result(labels, np.full_like(labels, 200), probabilities=np.ones((3, 20, 30), np.float16))
    return output_format.encode(result, LabelMapping.from_label_count(3), np.zeros((20, 30, 3), np.uint8))


@pytest.mark.parametrize("output_format", OUTPUT_FORMATS.values(), ids=OUTPUT_FORMATS)
def test_has_valid_checksum_accepts_only_an_unedited_output(tmp_path, output_format):
    content = encode_sample(output_format)
    output = add_checksum(content, output_format.checksum_location)
    path = tmp_path / f"a{output_format.suffix}"
    path.write_bytes(output)
    assert has_valid_checksum(path)
    edited = bytearray(output)
    edited[-90] ^= 1
    for other_content in (content, edited, output[:-1], b""):
        path.write_bytes(other_content)
        assert not has_valid_checksum(path)


@pytest.mark.parametrize("format", ["png", "overlay", "json", "npy"])
def test_add_checksum_keeps_the_layout_of_existing_outputs(format):
    content = encode_sample(OUTPUT_FORMATS[format])
    checksum = zlib.crc32(content[10:])
    comment = b"crispseg output %08x" % checksum
    whitespace = bytes(b" \t"[(checksum | 1 << 63) >> shift & 1] for shift in reversed(range(64)))
    if format == "png":
        chunk = b"tEXtComment\0" + comment
        expected = content[:33] + struct.pack(">I", 32) + chunk + struct.pack(">I", zlib.crc32(chunk)) + content[33:]
    elif format == "overlay":
        expected = content[:20] + b"\xff\xfe\x00\x1a" + comment + content[20:]
    elif format == "json":
        expected = content + whitespace
    else:
        expected = content[:8] + struct.pack("<H", 118 + 64) + content[10:127] + whitespace + content[127:]
    assert add_checksum(content, OUTPUT_FORMATS[format].checksum_location) == expected
