"""Compares a model's approximate CRF with exact mean field: the labels that are equal, mIoU and boundary mIoU."""

import argparse
from itertools import batched
from pathlib import Path

import numpy as np
import torch
from common import create_parser, print_environment

from crispseg.models.data.class_list import ClassList
from crispseg.models.data.dataset import Dataset, open_dataset
from crispseg.models.data.layouts import open_layout
from crispseg.models.evaluation import ConfusionMatrix, compute_boundary_band
from crispseg.models.inference.jobs import SegmentJob
from crispseg.models.inference.segmenter import Segmenter
from crispseg.models.loading import load_model
from crispseg.models.presets import DEFAULT_MODEL

CHUNK_SIZE = 64


def parse_arguments() -> argparse.Namespace:
    parser = create_parser(__doc__, needs_voc=False)
    parser.add_argument("data", type=Path, help="a data set with the model's classes; its val images are used")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--count", type=int, help="use only the first COUNT images")
    return parser.parse_args()


def compare_crfs(model: Segmenter, dataset: Dataset) -> None:
    exact_matrix = ConfusionMatrix(len(model.classes), model.device)
    approximate_matrix = ConfusionMatrix(len(model.classes), model.device)
    equal_counts = []
    pixel_counts = []
    for samples in batched(dataset, CHUNK_SIZE):
        exact_results = list(model.run(SegmentJob(pixels, target.shape, exact_crf=True) for pixels, target in samples))
        results = model.run(SegmentJob(pixels, target.shape) for pixels, target in samples)
        for (_, host_target), exact_result, result in zip(samples, exact_results, results, strict=True):
            target = torch.from_numpy(host_target).to(model.device)
            band = compute_boundary_band(target)
            exact_matrix.add_image(target, band, exact_result.labels)
            approximate_matrix.add_image(target, band, result.labels)
            equal_counts.append(np.count_nonzero(result.labels == exact_result.labels))
            pixel_counts.append(host_target.size)
    worst_share = np.divide(equal_counts, pixel_counts).min()
    share = sum(equal_counts) / sum(pixel_counts)
    print(f"{len(pixel_counts)} images: {share:.3%} of labels are equal; {worst_share:.2%} in the worst image")
    for name, matrix in (("exact", exact_matrix), ("approximate", approximate_matrix)):
        score = matrix.compute_score()
        print(f"{name}: mIoU {score.mean:.2f}, boundary mIoU {score.boundary:.2f}")


def main() -> None:
    arguments = parse_arguments()
    print_environment(arguments.device)
    model = load_model(arguments.model, arguments.device)
    layout = open_layout(arguments.data)
    names = layout.read_split("val")[: arguments.count]
    compare_crfs(model, open_dataset(layout, ClassList(tuple(model.classes)), names))


if __name__ == "__main__":
    main()
