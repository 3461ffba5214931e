import errno
import io
import json
import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from crispseg.models import atomic_write
from crispseg.service.codecs.formats import OUTPUT_FORMATS

from helpers import toy
from helpers.cli import list_files, run_command, write_files
from helpers.server import TOY_MODEL, encode_image, make_scene, make_solid_image

PIXELS, EXPECTED_MASK = make_scene()
PNG = encode_image(PIXELS)
JPEG = encode_image(PIXELS, "JPEG")


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_segment(*arguments):
    return run_command("segment", *arguments, "--model", TOY_MODEL)


def decode_output(content, format):
    if format in ("json", "geojson"):
        return json.loads(content)
    if format in ("npy", "probabilities"):
        return np.load(io.BytesIO(content)).tobytes()
    return Image.open(io.BytesIO(content)).tobytes()


def test_segment_mirrors_the_directory_tree_and_separates_equal_stems(tmp_path):
    write_files(tmp_path / "in", **{"a.jpg": JPEG, "a.png": PNG, "sub/a.png": PNG, "notes.txt": b"", "._a.jpg": b""})
    write_files(tmp_path, **{"single.png": PNG})
    for _ in range(2):
        assert run_segment("in", "single.png", "--out", "in/out") == 0
        assert list_files(tmp_path / "in/out") == ["a.jpg.png", "a.png.png", "single.png", "sub/a.png"]
    np.testing.assert_array_equal(Image.open("in/out/sub/a.png"), EXPECTED_MASK)


@pytest.mark.parametrize("format", OUTPUT_FORMATS)
def test_segment_output_equals_the_server_response(server, tmp_path, format):
    output_path = tmp_path / f"out/a{OUTPUT_FORMATS[format].suffix}"
    for pixels in (PIXELS, PIXELS[::-1]):  # the second run replaces the first's output
        write_files(tmp_path, **{"a.bmp": encode_image(pixels, "BMP")})
        assert run_segment("a.bmp", "--out", "out", "--format", format, "--classes", "red,green") == 0
        expected = server.segment(encode_image(pixels), format=format, classes="red,green").content
        assert decode_output(output_path.read_bytes(), format) == decode_output(expected, format)
    assert list_files(tmp_path / "out") == [output_path.name]


@pytest.mark.parametrize(
    ("content", "options", "expected_message"),
    [
        pytest.param(b"no", [], "not an image", id="unknown format"),
        pytest.param(b"", [], "empty", id="empty"),
        pytest.param(PNG[: len(PNG) // 2], [], "truncated", id="truncated"),
        pytest.param(make_solid_image(toy.OUT_OF_MEMORY), [], "memory", id="out of memory"),
        pytest.param(make_solid_image("red", (201, 1)), ["--max-image-side", 200], "200", id="max_image_side"),
        pytest.param(make_solid_image("red", (200, 200)), ["--max-pixels", 20_000], "20,000", id="max_pixels"),
    ],
)
def test_segment_reports_a_bad_file_in_one_line_and_continues(
    tmp_path, capsys, monkeypatch, content, options, expected_message
):
    monkeypatch.setenv("CRISPSEG_MAX_BATCH", "4")
    write_files(tmp_path / "in", **{"a.png": PNG, "bad\nname.png": content, "c.png": PNG})
    assert run_segment("in", "--out", "out", *options) == 1
    file_line, summary_line = capsys.readouterr().err.splitlines()
    path, message = file_line.split("': ", 1)
    assert path.endswith(r"bad\nname.png")
    assert expected_message in message
    assert summary_line == "crispseg: 1 of 3 images failed"
    assert list_files(tmp_path / "out") == ["a.png", "c.png"]


def test_segment_continues_after_an_unexpected_exception(tmp_path, capsys, monkeypatch):
    write_files(tmp_path / "in", **{"huge.png": PNG, "small.png": PNG})
    original_read_bytes = Path.read_bytes

    def read_bytes(path):
        if path.name == "huge.png":
            raise MemoryError
        return original_read_bytes(path)

    monkeypatch.setattr(Path, "read_bytes", read_bytes)
    assert run_segment("in", "--out", "out") == 1
    assert "huge.png': MemoryError" in capsys.readouterr().err
    assert list_files(tmp_path / "out") == ["small.png"]


def test_segment_never_overflows_the_queue(tmp_path, monkeypatch):
    monkeypatch.setenv("CRISPSEG_MAX_BATCH", "8")
    monkeypatch.setenv("CRISPSEG_MAX_QUEUE", "1")
    write_files(tmp_path / "in", **{f"{index}.png": PNG for index in range(12)})
    assert run_segment("in", "--out", "out") == 0
    assert len(list_files(tmp_path / "out")) == 12


def test_segment_stops_with_one_line_when_the_disk_is_full(tmp_path, capsys, monkeypatch):
    write_files(tmp_path / "in", **{f"{index}.png": PNG for index in range(5)})
    assert run_segment("in/0.png", "--out", "out") == 0
    earlier_output = Path("out/0.png").read_bytes()

    def write_partially(path, content, fsync):
        path.write_bytes(content[:10])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(atomic_write, "_write_file", write_partially)
    assert run_segment("in", "--out", "out") == 1
    assert capsys.readouterr().err == "crispseg: can't write 'out/0.png': No space left on device\n"
    assert list_files(tmp_path / "out") == ["0.png"]
    assert Path("out/0.png").read_bytes() == earlier_output


def test_segment_continues_after_one_output_fails(tmp_path, capsys):
    write_files(tmp_path, **{"in/a.png": PNG, "in/b.png": PNG, "out/a.png/kept.txt": b""})
    assert run_segment("in", "--out", "out", "--overwrite") == 1
    assert "can't write 'out/a.png': Is a directory" in capsys.readouterr().err
    assert list_files(tmp_path / "out") == ["a.png/kept.txt", "b.png"]


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        (["--out", "a.png/masks"], "a.png' isn't a directory"),
        (["--out", "read-only/masks"], "read-only' isn't writable"),
        (["--out", "out", "--iterations", 51], "50"),
    ],
)
def test_segment_checks_its_arguments_before_loading_the_model(
    tmp_path, capsys, monkeypatch, options, expected_message
):
    write_files(tmp_path, **{"a.png": PNG})
    Path("read-only").mkdir()
    monkeypatch.setattr(os, "access", lambda path, mode: path.name != "read-only")  # root ignores permissions
    assert run_command("segment", "a.png", "--model", "./missing-model", *options) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert expected_message in line


def test_segment_replaces_an_edited_output_only_with_overwrite(tmp_path, capsys):
    write_files(tmp_path, **{"a.png": PNG})
    assert run_segment("a.png", "--out", "out") == 0
    output_path = Path("out/a.png")
    original = output_path.read_bytes()
    edited = encode_image(EXPECTED_MASK)
    output_path.write_bytes(edited)
    assert run_segment("a.png", "--out", "out") == 1
    assert "pass --overwrite" in capsys.readouterr().err
    assert output_path.read_bytes() == edited
    assert run_segment("a.png", "--out", "out", "--overwrite") == 0
    assert output_path.read_bytes() == original


def test_segment_never_overwrites_an_input_through_a_link(tmp_path, capsys):
    write_files(tmp_path, **{"in/a.png": PNG})
    Path("link").symlink_to("in")
    assert run_segment("in", "--out", "link", "--overwrite") == 1
    assert "is an input" in capsys.readouterr().err
    assert Path("in/a.png").read_bytes() == PNG


def test_segment_refuses_two_images_with_one_output_path(tmp_path, capsys):
    write_files(tmp_path, **{"first/a.png": PNG, "second/a.png": PNG})
    assert run_segment("first", "second", "--out", "out") == 1
    assert "would both be written" in capsys.readouterr().err
    assert list_files(tmp_path) == ["first/a.png", "second/a.png"]


@pytest.mark.parametrize(
    ("input_path", "output_directory", "format", "existing_path"),
    [
        ("in", "in/2024", "overlay", "in/2024/a.jpg"),
        ("in", ".", "overlay", "a.jpg"),
        ("in/a.jpg", "in", "png", "in/a.png"),
        ("in", "in", "json", "in/a.json"),
        ("in/a.jpg", "in/2024", "overlay", "in/2024/a.jpg"),
        ("in", "in", "png", "in/a.png"),
        ("in", "masks", "png", "masks/a.png"),
    ],
)
def test_segment_never_overwrites_a_user_file(tmp_path, capsys, input_path, output_directory, format, existing_path):
    existing_content = make_solid_image("green")
    write_files(tmp_path, **{"in/a.jpg": JPEG, existing_path: existing_content})
    assert run_segment(input_path, "--out", output_directory, "--format", format) == 1
    assert "choose another --out" in capsys.readouterr().err
    assert Path(existing_path).read_bytes() == existing_content


def test_segment_with_the_output_directory_inside_the_input_directory(tmp_path):
    write_files(tmp_path, **{"a.png": PNG, "out/z.png": PNG})
    assert run_segment(".", "--out", "out") == 0
    write_files(tmp_path, **{"a.png": encode_image(PIXELS[::-1])})
    assert run_segment(".", "--out", "out") == 0
    assert list_files(tmp_path / "out") == ["a.png", "out/z.png", "z.png"]
    np.testing.assert_array_equal(Image.open("out/a.png"), EXPECTED_MASK[::-1])
    edited = encode_image(EXPECTED_MASK)
    Path("out/a.png").write_bytes(edited)
    assert run_segment(".", "--out", "out") == 1
    assert Path("out/a.png").read_bytes() == edited


def test_segment_skips_earlier_outputs_even_if_renamed(tmp_path, capsys):
    write_files(tmp_path, **{"in/a.jpg": JPEG})
    for _ in range(2):
        assert run_segment(*Path("in").iterdir(), "--out", "in") == 0
        assert list_files(tmp_path / "in") == ["a.jpg", "a.png"]
    Path("in/a.png").rename("in/b.png")
    assert run_segment("in", "--out", "out") == 0
    assert list_files(tmp_path / "out") == ["a.png"]
    assert capsys.readouterr().err.count("outputs of earlier runs skipped: 1") == 2
    assert run_segment("out", "--out", "again") == 1
    assert "contain no images" in capsys.readouterr().err


def test_segment_reports_an_unreadable_directory(tmp_path, capsys, monkeypatch):
    write_files(tmp_path / "in", **dict.fromkeys([".store/a.png", "lost+found/b.png", "locked/c.png"], PNG))
    Path("in/album").symlink_to(".store")
    original_scandir = os.scandir

    def scandir(path):  # root ignores permissions
        if not isinstance(path, int) and os.path.basename(path) in ("lost+found", "locked"):
            raise PermissionError(errno.EACCES, "Permission denied", path)
        return original_scandir(path)

    monkeypatch.setattr(os, "scandir", scandir)
    assert run_segment("in", "--out", "out") == 1
    assert capsys.readouterr().err.splitlines() == [
        "'in/locked': Permission denied",
        "crispseg: 1 of the directories couldn't be read",
    ]
    assert list_files(tmp_path / "out") == ["album/a.png"]


@pytest.mark.parametrize(
    ("link", "target"), [("broken.jpg", "missing.jpg"), ("loop.jpg", "loop.jpg"), ("2023", "unmounted")]
)
def test_segment_reports_a_broken_link(tmp_path, capsys, link, target):
    write_files(tmp_path, **{"in/a.png": PNG})
    Path("in", link).symlink_to(target)
    assert run_segment("in", "--out", "out") == 1
    assert f"{link}':" in capsys.readouterr().err
    assert list_files(tmp_path / "out") == ["a.png"]


def test_segment_searches_each_linked_directory_once(tmp_path):
    write_files(tmp_path, **dict.fromkeys(["in/sub/a.png", "outside/b.png", "unrelated.png"], PNG))
    links = {"in/linked": "outside", "in/latest": "in/sub", "in/parent": ".", "outside/loop": "outside"}
    for link, target in links.items():
        Path(link).symlink_to(tmp_path / target)
    for _ in range(2):
        assert run_segment("in", "--out", "out") == 0
        assert list_files(tmp_path / "out") == ["linked/b.png", "sub/a.png"]
