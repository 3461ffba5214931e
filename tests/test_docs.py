"""Runs the examples in the docs, and checks the docs against the code."""

import re
import subprocess

import numpy as np
import pytest
from PIL import Image

from crispseg.models.imaging.palette import VOC_CLASSES
from crispseg.models.training.config import TrainingConfig
from crispseg.service.settings import Settings

from helpers.inputs import REPOSITORY_ROOT, load_sample_image
from helpers.server import run_server

SUIT_STROKE = (255, 0, 0, 255)


def find_code_blocks(page, language):
    blocks = re.findall(rf"^```{language}\n(.*?)^```", (REPOSITORY_ROOT / page).read_text(), re.M | re.S)
    assert blocks
    return blocks


def find_anchors(path):
    """Return the fragment that GitHub gives each heading of the Markdown file at `path`."""
    headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.fixture
def example_directory(tmp_path, monkeypatch):
    load_sample_image("astronaut", (256, 256)).save(tmp_path / "photo.jpg")
    strokes = np.zeros((256, 256, 4), np.uint8)
    strokes[150:220, 80:84] = SUIT_STROKE
    strokes[10:60, 160:164] = (0, 0, 255, 255)
    Image.fromarray(strokes).save(tmp_path / "strokes.png")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", ["README.md", "docs/library.md"])
def test_python_examples_run(example_directory, page):
    scope = {}
    for block in find_code_blocks(page, "python"):
        exec(block, scope)
    assert scope["refined"].isfinite().all()


def test_curl_examples_give_masks(example_directory):
    pages = ("README.md", "docs/http.md", "docs/refine.md")
    script = "".join(block for page in pages for block in find_code_blocks(page, "sh"))
    with run_server("dinov2s-fcn", max_labels=8) as server:
        for command in re.findall(r"^curl .*", script, re.M):
            subprocess.run(command.replace("localhost:8000", server.base_url.netloc.decode()), shell=True, check=True)
    for name in ("mask.png", "refined.png"):
        assert np.array(Image.open(name))[60, 112] == VOC_CLASSES.index("person")
    assert Image.open("overlay.jpg").size == (256, 256)
    assert np.array(Image.open("cutout.png"))[[60, 10], [112, 240], 3].tolist() == [255, 0]
    assert Image.open("regions.png").getpixel((60, 180)) == SUIT_STROKE[:3]


def test_operations_page_lists_every_setting():
    text = (REPOSITORY_ROOT / "docs/operations.md").read_text()
    assert [name for name in Settings.model_fields if f"`{name}`" not in text] == []


def test_training_page_lists_every_option():
    text = (REPOSITORY_ROOT / "docs/training.md").read_text()
    assert [name for name in TrainingConfig.model_fields if f"`--{name.replace('_', '-')}`" not in text] == []


def test_relative_links_lead_to_files_and_headings():
    broken_links = []
    patterns = ("*.md", "docs/*.md", "models/presets/*/README.md")
    for page in (path for pattern in patterns for path in REPOSITORY_ROOT.glob(pattern)):
        for target, fragment in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / target if target else page
            if not path.exists() or (fragment and fragment not in find_anchors(path)):
                broken_links.append(f"{page.name}: {target}#{fragment}")
    assert broken_links == []
