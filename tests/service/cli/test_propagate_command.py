import numpy as np
import pytest
from PIL import Image

from helpers.cli import list_files, run_command, write_files
from helpers.inputs import get_agreement
from helpers.server import encode_image, make_scene

PIXELS, EXPECTED_MASK = make_scene()


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_propagate_writes_a_mask_and_reports_an_image_without_scribbles(tmp_path, capsys):
    scribbles = np.full_like(EXPECTED_MASK, 255)
    scribbles[[36, 66, 100]] = EXPECTED_MASK[[36, 66, 100]]
    image_file = encode_image(PIXELS)
    write_files(tmp_path, **{"in/a.png": image_file, "in/b.png": image_file, "strokes/a.png": encode_image(scribbles)})
    assert run_command("propagate", "in", "--scribbles", "strokes", "--ignore", 255, "--out", "out") == 1
    assert "strokes/b.png" in capsys.readouterr().err
    assert list_files(tmp_path / "out") == ["a.png"]
    assert get_agreement(np.array(Image.open("out/a.png")), EXPECTED_MASK) > 0.98
