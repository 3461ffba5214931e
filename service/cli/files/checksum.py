"""Embeds a checksum in each output, so that a later run can tell an unedited output from a user's file.

The checksum is stored where readers of the file type ignore it. It is the CRC-32 of the file without the checksum and
without its first `_SKIPPED_BYTES`. Outputs on users' disks depend on this layout, so it must not change.
"""

import io
import os
import struct
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from PIL.PngImagePlugin import putchunk

from crispseg.models.outputs.masks import TIFF_DESCRIPTION
from crispseg.service.codecs.formats import OUTPUT_FORMATS, ChecksumLocation

_COMMENT_PREFIX = b"crispseg output "
_PNG_IHDR_END = 33
_JPEG_JFIF_SEGMENT_END = 20
# A .npy file starts with 8 bytes of magic and version, then its header's length, which the checksum changes.
_NPY_LENGTH_OFFSET = 8
_SKIPPED_BYTES = 10
_WHITESPACE_LENGTH = 64  # keeps the data of a .npy file aligned
_PROBE_BYTES = 1024


def _encode_png_chunk(checksum: int) -> bytes:
    chunk = io.BytesIO()
    putchunk(chunk, b"tEXt", b"Comment\0%b%08x" % (_COMMENT_PREFIX, checksum))
    return chunk.getvalue()


def _encode_jpeg_comment(checksum: int) -> bytes:
    comment = b"%b%08x" % (_COMMENT_PREFIX, checksum)
    return b"\xff\xfe" + struct.pack(">H", 2 + len(comment)) + comment


def _encode_whitespace(checksum: int) -> bytes:
    """Return `checksum` as tabs and spaces. A new key would be visible in JSON, and NumPy would reject it."""
    bits = f"1{checksum:0{_WHITESPACE_LENGTH - 1}b}"
    return bits.replace("0", " ").replace("1", "\t").encode()


@dataclass(frozen=True)
class _Embedding:
    """How a file type stores the checksum.

    Attributes:
        encode: converts the checksum to the bytes that are inserted.
        get_offset: the offset of those bytes, given the content and how many of them it already contains.
        probe: occurs in the first `_PROBE_BYTES` of every file with a checksum, so other files needn't be read in full.
    """

    encode: Callable[[int], bytes]
    get_offset: Callable[[bytes, int], int]
    probe: bytes


_EMBEDDINGS: dict[ChecksumLocation, _Embedding] = {
    "png_chunk": _Embedding(_encode_png_chunk, lambda content, length: _PNG_IHDR_END, _COMMENT_PREFIX),
    "jpeg_comment": _Embedding(_encode_jpeg_comment, lambda content, length: _JPEG_JFIF_SEGMENT_END, _COMMENT_PREFIX),
    "npy_header": _Embedding(
        _encode_whitespace, lambda content, length: content.find(b"\n", _SKIPPED_BYTES) - length, b"\t"
    ),
    "trailing_whitespace": _Embedding(_encode_whitespace, lambda content, length: len(content) - length, b""),
    "tiff_trailer": _Embedding(
        _encode_whitespace, lambda content, length: len(content) - length, TIFF_DESCRIPTION.encode()
    ),
}
_EMBEDDINGS_BY_SUFFIX = {entry.suffix: _EMBEDDINGS[entry.checksum_location] for entry in OUTPUT_FORMATS.values()}


def _compute_checksum(head: bytes, tail: memoryview) -> int:
    return zlib.crc32(tail, zlib.crc32(head[_SKIPPED_BYTES:]))


def add_checksum(content: bytes, location: ChecksumLocation) -> bytes:
    """Return the encoded output `content` with its checksum inserted at `location`."""
    embedding = _EMBEDDINGS[location]
    offset = embedding.get_offset(content, 0)
    head = content[:offset]
    tail = memoryview(content)[offset:]
    if location == "npy_header":
        (header_length,) = struct.unpack_from("<H", head, _NPY_LENGTH_OFFSET)
        head = head[:_NPY_LENGTH_OFFSET] + struct.pack("<H", header_length + _WHITESPACE_LENGTH) + head[_SKIPPED_BYTES:]
    return b"".join([head, embedding.encode(_compute_checksum(head, tail)), tail])


def has_valid_checksum(path: Path) -> bool:
    """Return whether `path` is an output of an earlier run that hasn't been edited. An unreadable file is not."""
    embedding = _EMBEDDINGS_BY_SUFFIX.get(path.suffix)
    if embedding is None or not os.path.isfile(path):
        return False
    try:
        with path.open("rb") as file:
            content = file.read(_PROBE_BYTES)
            if embedding.probe not in content:
                return False
            content += file.read()
    except OSError:
        return False
    length = len(embedding.encode(0))
    start = embedding.get_offset(content, length)
    end = start + length
    return content[start:end] == embedding.encode(_compute_checksum(content[:start], memoryview(content)[end:]))
