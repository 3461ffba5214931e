"""Draws docs/crf-parameters.jpg: one rough mask, refined with each of the CRF's parameters too low and too high."""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import skimage.data
import torch

from crispseg.models.imaging.palette import VOC_CLASSES
from crispseg.models.inference.jobs import Prediction, RefineJob
from crispseg.models.inference.refiner import Refiner
from crispseg.models.loading import load_model

MASK_STRIDE = 32
# Each column of the picture has a low and a high value of one parameter.
COLUMNS = {
    "bilateral_weight": (1, 30),
    "bilateral_sigma_xy": (4, 300),
    "bilateral_sigma_color": (1, 60),
    "spatial_weight": (0, 30),
}
SHOWN_AREA = np.s_[:340, 50:390]
BACKGROUND_COLOR = (30, 90, 200)
BACKGROUND_OPACITY = 0.8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("docs/crf-parameters.jpg"))
    arguments = parser.parse_args()
    pixels = skimage.data.astronaut()
    (class_ids,) = load_model("dinov2s-fcn", "cpu").segment([pixels])
    is_person = class_ids == VOC_CLASSES.index("person")
    cell_centers = slice(MASK_STRIDE // 2, None, MASK_STRIDE)
    prediction = Prediction("mask", is_person[cell_centers, cell_centers].astype(np.uint8), 2)
    refiner = Refiner(torch.device("cpu"))
    dimmed = (pixels + BACKGROUND_OPACITY * (np.array(BACKGROUND_COLOR) - pixels)).astype(np.uint8)

    def draw_panel(axes: plt.Axes, title: str, iterations: int | None = None, **overrides: float) -> None:
        job = RefineJob(pixels, pixels.shape[:2], iterations, crf_overrides=overrides, prediction=prediction)
        (result,) = refiner.run([job])
        axes.imshow(np.where(result.labels[..., None], pixels, dimmed)[SHOWN_AREA])
        axes.set_title(title, fontsize=10)
        axes.set_axis_off()

    figure, grid = plt.subplots(2, 1 + len(COLUMNS), figsize=(12, 5.2), layout="constrained")
    draw_panel(grid[0, 0], "the given mask", iterations=0)
    draw_panel(grid[1, 0], "the defaults")
    for column, (name, values) in zip(grid.T[1:], COLUMNS.items(), strict=True):
        for axes, value in zip(column, values, strict=True):
            draw_panel(axes, f"{name}={value}", **{name: value})
    figure.savefig(arguments.out, dpi=100, pil_kwargs={"quality": 75, "optimize": True})


if __name__ == "__main__":
    main()
