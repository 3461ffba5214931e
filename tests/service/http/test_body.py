"""Compressed, multipart and JSON bodies."""

import base64
import gzip
import json
import random
import tracemalloc
import zlib
from contextlib import contextmanager

import httpx
import pytest

from crispseg.models.errors import InputTooLargeError, InvalidInputError, MalformedInputError
from crispseg.service.http.admission import AdmissionController, Reservation
from crispseg.service.http.body import MAX_GZIP_MEMBERS, decompress_body
from crispseg.service.http.form_body import PARSE_SLICE_BYTES, parse_form
from crispseg.service.http.json_body import MAX_ENVELOPE_BYTES, parse_json_request
from crispseg.service.http.routes.hugging_face import Payload

from helpers.faults import SCENE_PNG
from helpers.server import get_error_message, make_solid_image
from helpers.stub_server import make_settings, run_stub_server

LARGE_FILE = random.Random(0).randbytes(2_500_001)
IMAGE_PART_START = b'--b\r\nContent-Disposition: form-data; name="image"\r\n'
INFER_PATH = "/v2/models/stub/infer"


@pytest.fixture(scope="module")
def server():
    with run_stub_server() as client:
        yield client


@contextmanager
def assert_peak_memory_below(max_bytes):
    tracemalloc.start()
    try:
        yield
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < max_bytes


def decompress(body, encoding="gzip", **setting_overrides):
    settings = make_settings(**setting_overrides)
    return decompress_body(body, encoding, settings, Reservation(AdmissionController.for_single_worker(settings)))


def parse_payload(text):
    _, file = parse_json_request(Payload, text, lambda payload: payload.inputs, "inputs")
    return file


@pytest.mark.parametrize("padding", [b"", bytes(100_000)], ids=["unpadded", "zero-padded"])
def test_decompress_body_joins_gzip_members(padding):
    members = [b"first", b"", LARGE_FILE, bytes(3_000_000), b"last"]
    assert decompress(b"".join(gzip.compress(member, 1) for member in members) + padding) == b"".join(members)


def test_decompress_body_deflate_longer_than_one_output_chunk():
    assert decompress(zlib.compress(bytes(3_000_000)), "deflate") == bytes(3_000_000)


@pytest.mark.parametrize("suffix", [gzip.compress(b"second")[:-4], b"not gzip"], ids=["truncated", "not gzip"])
def test_decompress_body_refuses_damaged_second_member(suffix):
    with pytest.raises(MalformedInputError):
        decompress(gzip.compress(b"first") + suffix)


def test_decompress_body_limits_total_of_members():
    with pytest.raises(InputTooLargeError, match="1,500 bytes"):
        decompress(gzip.compress(bytes(1000)) * 2, max_body_bytes=1500)


def test_decompress_body_limits_member_count():
    with pytest.raises(InputTooLargeError, match="members"):
        decompress(gzip.compress(b"") * (MAX_GZIP_MEMBERS + 1))


@pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
@pytest.mark.parametrize("text", [b"---", b"---\ntitle: Notes\n---\n\nText\n", b"-- a comment\nSELECT 1;\n"])
def test_segment_reports_text_with_leading_dashes_as_not_an_image(server, text, newline):
    assert "not an image" in get_error_message(server.segment(text.replace(b"\n", newline)), 415)


def test_segment_accepts_form_whose_part_starts_with_another_header(server):
    headers = b"\r\n--b\r\nContent-Type: image/png\r\ncontent-disposition: form-data; name=image\r\n\r\n"
    assert server.segment(headers + SCENE_PNG + b"\r\n--b--\r\n").status_code == 200


@pytest.mark.parametrize("offset", range(-12, 2))
def test_parse_form_boundary_across_slices(offset):
    header = IMAGE_PART_START + b"\r\n"
    contents = LARGE_FILE[: PARSE_SLICE_BYTES - len(header) + offset]
    assert parse_form(header + contents + b"\r\n--b--\r\n", ["image"]) == {"image": contents}


def test_parse_form_copies_file_once():
    body = httpx.Request("POST", "/", files={"image": LARGE_FILE * 8}).read()
    with assert_peak_memory_below(1.4 * len(body)):
        fields = parse_form(body, ["image"])
    assert fields == {"image": LARGE_FILE * 8}


@pytest.mark.parametrize(
    ("prefix", "repeated", "expected_error"),
    [
        (b"", IMAGE_PART_START + b"\r\na\r\n", InvalidInputError),
        (IMAGE_PART_START + b"\r\n", b"\r\n--b x", InvalidInputError),
        (IMAGE_PART_START, b"X: a\r\n", MalformedInputError),
        (IMAGE_PART_START + b"X: ", b"a", MalformedInputError),
    ],
    ids=["many parts", "many near boundaries", "many headers", "long header"],
)
def test_parse_form_refuses_excess_structure_early(prefix, repeated, expected_error):
    body = prefix + repeated * (10_000_000 // len(repeated)) + b"\r\n\r\n\r\n--b--\r\n"
    with assert_peak_memory_below(3_000_000), pytest.raises(expected_error):
        parse_form(body, ["image"])


BASE64_ENCODERS = {
    "plain": base64.b64encode,
    "data URL": lambda file: b"data:image/png;base64," + base64.b64encode(file),
    "MIME lines": lambda file: base64.encodebytes(file).replace(b"\n", rb"\r\n"),
    "escaped slash": lambda file: base64.b64encode(file).replace(b"/", rb"\/"),
    "Unicode escapes": lambda file: base64.b64encode(file).replace(b"+", rb"\u002B").replace(b"=", rb"\u003d"),
    "URL-safe, unpadded": lambda file: base64.urlsafe_b64encode(file).rstrip(b"="),
}


@pytest.mark.parametrize("size", [1000, 98_000, 99_001, len(LARGE_FILE)])
@pytest.mark.parametrize("encoder", BASE64_ENCODERS)
def test_parse_json_request_decodes_base64(encoder, size):
    encoded = BASE64_ENCODERS[encoder](LARGE_FILE[:size])
    assert parse_payload(rb'{"note": "a \" and a \\", "inputs": "%s", "parameters": {}}' % encoded) == LARGE_FILE[:size]


@pytest.mark.parametrize("size", [4, 200_000])
@pytest.mark.parametrize("invalid_text", ["!", "é", "\N{GRINNING FACE}", "==A"])
def test_parse_json_request_refuses_invalid_base64(invalid_text, size):
    with pytest.raises(InvalidInputError, match="inputs is not base64"):
        parse_payload(json.dumps({"inputs": "A" * size + invalid_text + "A" * size}).encode())


@pytest.mark.parametrize("file_size", [60_000, 300_000])
def test_parse_json_request_accepts_largest_envelope(file_size):
    envelope = b'{"inputs": "%s"'.ljust(MAX_ENVELOPE_BYTES + 1) + b"}"
    assert parse_payload(envelope % base64.b64encode(LARGE_FILE[:file_size])) == LARGE_FILE[:file_size]


def test_parse_json_request_copies_file_once():
    text = b'{"inputs": "%s"}' % base64.b64encode(LARGE_FILE * 8)
    with assert_peak_memory_below(1.1 * len(text)):
        file = parse_payload(text)
    assert file == LARGE_FILE * 8


@pytest.mark.parametrize(
    ("prefix", "repeated", "suffix"),
    [
        (b'{"inputs": [', b"0,", b"0]}"),
        (b'{"inputs": [', b"0,", b'0], "parameters": {}}'),
        (b'{"inputs": "AAAA", ', b'"a": 0, ', b'"a": 0}'),
        (b'{"inputs": ', b"[", b""),
        (b'{"inputs": "AAAA", "other": "', b"A", b'"}'),
    ],
    ids=["list", "list between strings", "object", "nesting", "other string"],
)
def test_parse_json_request_refuses_large_envelope_unparsed(prefix, repeated, suffix):
    text = prefix + repeated * 2_000_000 + suffix
    with assert_peak_memory_below(1_000_000), pytest.raises(InputTooLargeError, match="65,536 bytes"):
        parse_payload(text)


def test_parse_json_request_refuses_deep_nesting_in_small_body():
    with pytest.raises(InvalidInputError, match="recursion"):
        parse_payload(b'{"inputs": ' + b"[" * 50_000 + b"]" * 50_000 + b"}")


@pytest.mark.parametrize("path", ["/v1/image-segmentation", INFER_PATH])
def test_json_routes_refuse_compressed_tensor(server, path):
    tensor = {"name": "image", "shape": [1, 3, 224, 224], "datatype": "FP32", "data": [0.5] * (3 * 224 * 224)}
    body = gzip.compress(json.dumps({"inputs": [tensor]}).encode())
    assert "base64" in get_error_message(server.post(path, content=body, headers={"Content-Encoding": "gzip"}), 413)


def test_infer_large_json_request_and_response(server):
    image = make_solid_image("red", (401, 300)) + bytes(200_000)
    tensor = {"name": "image", "shape": [1], "datatype": "BYTES", "data": [base64.b64encode(image).decode()]}
    document = server.post(INFER_PATH, json={"id": "[]", "inputs": [tensor]}).json()
    assert document["id"] == "[]"
    assert document["outputs"][0]["data"] == [1] * (401 * 300)


def test_segment_gzip_body_of_two_members(server):
    body = gzip.compress(SCENE_PNG[:100]) + gzip.compress(SCENE_PNG[100:])
    response = server.post("/v1/segment", content=body, headers={"Content-Encoding": "gzip"})
    assert response.status_code == 200
    assert response.content == server.segment(SCENE_PNG).content
