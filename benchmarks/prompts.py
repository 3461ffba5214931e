"""What the benchmarks of refining and propagating share: their test sets, and prompts made from a true mask."""

import argparse
from pathlib import Path

import numpy as np
import torch
from common import create_parser
from scipy.ndimage import distance_transform_edt
from torch.nn.functional import grid_sample, interpolate

from crispseg.models.data.class_list import ClassList
from crispseg.models.data.dataset import IGNORE_INDEX, Dataset, open_dataset
from crispseg.models.data.layouts import open_layout
from crispseg.models.data.layouts.camvid import CamVidLayout
from crispseg.models.evaluation import ConfusionMatrix
from crispseg.models.imaging.palette import VOC_CLASSES
from crispseg.models.prompting.recipe import HELD_OUT_CLASSES

CAMVID_CLASS_COUNT = 11
WARP_CONTROL_POINTS = 12
WARP_SIGMA = 0.02  # as a fraction of each side
STROKE_LENGTH = 41
STROKE_WIDTH = 3
STROKES_PER_CLASS = 3
UNMARKED = 255


def create_test_set_parser(description: str | None) -> argparse.ArgumentParser:
    """Return a parser with the arguments of `open_test_set`, and `--device`."""
    parser = create_parser(description, needs_voc=False)
    parser.add_argument("data", type=Path, help="PASCAL VOC, whose val images are used, or CamVid's test images")
    parser.add_argument("--images", type=int, help="number of images to use; by default, all")
    return parser


def open_test_set(directory: Path, image_count: int | None) -> tuple[Dataset, int | None]:
    """Return the images to score, and the id of their background class if they have one."""
    layout = open_layout(directory)
    if isinstance(layout, CamVidLayout):
        class_list = ClassList(tuple(f"class {class_id}" for class_id in range(CAMVID_CLASS_COUNT)))
        return open_dataset(layout, class_list, layout.read_split("test")[:image_count], [CAMVID_CLASS_COUNT]), None
    return open_dataset(layout, ClassList(VOC_CLASSES), layout.read_split("val")[:image_count]), 0


def describe_score(matrix: ConfusionMatrix, dataset: Dataset) -> str:
    """Return the mIoU, and on VOC also that of the classes that the prompt network was never trained on."""
    score = matrix.compute_score()
    names = dataset.class_list.names
    held_out = [iou for name, iou in zip(names, score.per_class, strict=True) if name in HELD_OUT_CLASSES]
    held_out_text = f", held-out classes {np.mean(held_out):.1f}" if held_out else ""
    return f"{score.mean:.1f} mIoU (boundary {score.boundary:.1f}{held_out_text})"


def fill_unlabeled(target: np.ndarray) -> np.ndarray:
    """Give each unlabeled pixel the nearest class, as it would have in a network's prediction."""
    nearest_labeled = distance_transform_edt(target == IGNORE_INDEX, return_distances=False, return_indices=True)
    return target[tuple(nearest_labeled)]


def warp_mask(mask: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """Return `mask` displaced by a smooth random field."""
    # The grid's coordinates run from -1 to 1.
    offsets = generator.normal(0, 2 * WARP_SIGMA, (1, 2, WARP_CONTROL_POINTS, WARP_CONTROL_POINTS))
    field = interpolate(torch.from_numpy(offsets).float(), mask.shape, mode="bicubic", align_corners=True)
    y, x = (torch.linspace(-1, 1, length) for length in mask.shape)
    grid = torch.stack(torch.meshgrid(x, y, indexing="xy"), 2) + field.movedim(1, 3)
    warped = grid_sample(torch.tensor(mask).float()[None, None], grid, "nearest", "border", align_corners=True)
    return warped[0, 0].numpy().astype(mask.dtype)


def draw_strokes(target: np.ndarray, generator: np.random.Generator, background: int | None) -> np.ndarray:
    """Return uint8 scribbles: horizontal or vertical strokes around random pixels of each class, clipped to it.

    The class `background` gets twice as many.
    """
    scribbles = np.full(target.shape, UNMARKED, np.uint8)
    for class_id in np.setdiff1d(target, [IGNORE_INDEX]):
        rows, columns = np.nonzero(target == class_id)
        for index in generator.integers(len(rows), size=STROKES_PER_CLASS * (2 if class_id == background else 1)):
            half_height, half_width = generator.permutation([STROKE_LENGTH // 2, STROKE_WIDTH // 2])
            is_marked = (abs(rows - rows[index]) <= half_height) & (abs(columns - columns[index]) <= half_width)
            scribbles[rows[is_marked], columns[is_marked]] = class_id
    return scribbles
