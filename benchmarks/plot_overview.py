"""Draws docs/overview.jpg: a mask, a cutout, and a mask from scribbles, all made by the commands."""

import argparse
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import skimage.data
from PIL import Image, ImageDraw

from crispseg.service.cli.main import main as run_command

# For each color, the ends of its strokes in scikit-image's photo of a cup, as (x, y).
STROKES = {
    (255, 210, 0): [((60, 60), (60, 330)), ((540, 40), (560, 350))],  # the table
    (0, 150, 255): [((130, 240), (200, 340)), ((430, 140), (450, 200))],  # the saucer
    (255, 40, 160): [((230, 45), (330, 35)), ((250, 235), (300, 245)), ((250, 140), (330, 140))],  # the cup
    (0, 230, 120): [((345, 300), (370, 265))],  # the spoon
}
STROKE_WIDTH = 7
CHECKER_SIDE = 16
CUP_COLUMNS = np.s_[:, 30:580]


def run_on_image(command: str, pixels: np.ndarray, directory: Path, *options: str) -> Image.Image:
    """Return the output of `crispseg COMMAND` for `pixels`."""
    Image.fromarray(pixels).save(directory / "image.png")
    output_directory = Path(tempfile.mkdtemp(dir=directory))
    assert not run_command([command, str(directory / "image.png"), "--out", str(output_directory), *options])
    (output_path,) = output_directory.glob("image.*")
    return Image.open(output_path).copy()


def draw_on_checkerboard(cutout: Image.Image) -> Image.Image:
    rows, columns = np.indices((cutout.height, cutout.width)) // CHECKER_SIDE
    checkerboard = Image.fromarray(np.where((rows + columns) % 2, 205, 255).astype(np.uint8))
    return Image.alpha_composite(checkerboard.convert("RGBA"), cutout)


def draw_strokes(size: tuple[int, int]) -> Image.Image:
    scribbles = Image.new("RGBA", size)
    for color, lines in STROKES.items():
        for line in lines:
            ImageDraw.Draw(scribbles).line(line, color, STROKE_WIDTH)
    return scribbles


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("docs/overview.jpg"))
    arguments = parser.parse_args()
    astronaut = skimage.data.astronaut()
    cup = Image.fromarray(skimage.data.coffee()).convert("RGBA")
    scribbles = draw_strokes(cup.size)
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        scribbles.save(directory / "scribbles.png")
        overlay = run_on_image("segment", astronaut, directory, "--format", "overlay")
        cutout = run_on_image("segment", astronaut, directory, "--format", "cutout")
        mask = run_on_image("propagate", skimage.data.coffee(), directory, "--scribbles", f"{name}/scribbles.png")
    panels = {
        "segment": np.array(overlay),
        "cut out": np.array(draw_on_checkerboard(cutout)),
        "draw a few strokes…": np.array(Image.alpha_composite(cup, scribbles))[CUP_COLUMNS],
        "…and get every pixel's class": np.array(Image.blend(cup, mask.convert("RGBA"), 0.6))[CUP_COLUMNS],
    }
    width_ratios = [panel.shape[1] / panel.shape[0] for panel in panels.values()]
    figure, all_axes = plt.subplots(1, len(panels), figsize=(12, 2.8), width_ratios=width_ratios, layout="constrained")
    for axes, (title, panel) in zip(all_axes, panels.items(), strict=True):
        axes.imshow(panel)
        axes.set_title(title)
        axes.set_axis_off()
    figure.savefig(arguments.out, dpi=110, pil_kwargs={"quality": 85})


if __name__ == "__main__":
    main()
