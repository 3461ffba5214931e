"""Measures what each guide of `/v1/refine` does to correct and to coarse masks, as mIoU on the val images.

A coarse mask is the target at a sixteenth of its size. The case "two" has only object and background. In the case
"many", each class has a different value in each cell of a 7×7 grid, and the values are merged again for scoring.
"""

from collections import defaultdict
from dataclasses import replace

import numpy as np
import torch
from common import create_parser, encode_image, print_environment
from PIL import Image
from prompts import fill_unlabeled, open_test_set
from torch import Tensor

from crispseg.models.data.dataset import Sample
from crispseg.models.device import choose_device
from crispseg.models.evaluation import ConfusionMatrix, compute_boundary_band
from crispseg.models.imaging.palette import VOC_CLASSES
from crispseg.models.inference.refiner import Refiner
from crispseg.service.engine.tasks.base import Task
from crispseg.service.engine.tasks.refine import create_refine_task
from crispseg.service.options import RefineOptions
from crispseg.service.settings import Settings

COARSE_STRIDE = 16
GRID_SIZE = 7
# The fields of the job that gives each column.
STAGES = {"as given": {"iterations": 0}, "color": {}, "features": {"guide": "features"}}
CLASS_COUNT = len(VOC_CLASSES)


def make_cases(target: np.ndarray) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Return each case's correct mask, and the target to score it against."""
    filled = fill_unlabeled(target)
    grid_rows, grid_columns = (np.arange(length) * GRID_SIZE // length for length in target.shape)
    grid_cells = grid_rows[:, None] * GRID_SIZE + grid_columns
    return {
        "two": (np.minimum(filled, 1), np.minimum(target, 1)),
        "VOC's": (filled, target),
        "many": (filled + CLASS_COUNT * grid_cells, target),
    }


def make_mask_files(values: np.ndarray) -> dict[str, bytes]:
    """Return the PNG files of the correct and the coarse mask."""
    correct = Image.fromarray(values.astype(np.uint16))
    coarse = correct.resize([-(-length // COARSE_STRIDE) for length in correct.size], Image.Resampling.NEAREST)
    return {"correct": encode_image(correct, "PNG"), "coarse": encode_image(coarse, "PNG")}


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--images", type=int, help="number of val images to use; by default, all")
    arguments = parser.parse_args()
    print_environment(arguments.device)
    dataset, _ = open_test_set(arguments.voc, arguments.images)
    refiner = Refiner(choose_device(arguments.device))
    settings = Settings()

    matrices = defaultdict(lambda: ConfusionMatrix(CLASS_COUNT, torch.device("cpu")))
    label_counts = defaultdict(list)

    def prepare_tasks(sample: Sample) -> list[tuple[str, str, Task, Tensor, Tensor]]:
        """Return the case, the quality, the task, the target and its boundary band, for each mask of `sample`."""
        image_file = encode_image(Image.fromarray(sample.pixels), "BMP")
        tasks = []
        for case, (values, case_target) in make_cases(sample.target).items():
            target = torch.from_numpy(case_target)
            band = compute_boundary_band(target)
            for quality, mask_file in make_mask_files(values).items():
                task = create_refine_task(image_file, "mask", mask_file, RefineOptions(), settings, lambda _: None)
                tasks.append((case, quality, task, target, band))
        return tasks

    for tasks in dataset.map_samples(prepare_tasks):
        results = refiner.run(replace(task.job, **fields) for _, _, task, _, _ in tasks for fields in STAGES.values())
        for case, quality, task, target, band in tasks:
            label_counts[case].append(task.job.prediction.label_count)
            for stage in STAGES:
                class_ids = (task.label_mapping.values % CLASS_COUNT).astype(np.uint8).take(next(results).labels)
                matrices[case, quality, stage].add_image(target, band, class_ids)

    for case, counts in label_counts.items():
        for quality in ("correct", "coarse"):
            scores = [f"{stage} {matrices[case, quality, stage].compute_score().mean:.1f}" for stage in STAGES]
            print(f"{case} classes ({np.mean(counts):.1f} a mask), {quality}: {', '.join(scores)}")


if __name__ == "__main__":
    main()
