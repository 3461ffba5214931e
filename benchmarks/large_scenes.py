"""Measures mIoU and time for each `network_side`, on mosaics of VOC's images and on enlarged images."""

import json
import random
import statistics
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import TextIO

import numpy as np
import torch
from common import VOC_HEIGHT, VOC_WIDTH, create_parser, print_environment
from PIL import Image

from crispseg.models.data.class_list import ClassList
from crispseg.models.data.dataset import Sample, open_dataset
from crispseg.models.data.layouts import open_layout
from crispseg.models.evaluation import ConfusionMatrix
from crispseg.models.inference.errors import NoFinerScaleError
from crispseg.models.inference.jobs import NetworkSide, SegmentJob, parse_network_side
from crispseg.models.inference.observer import NULL_OBSERVER
from crispseg.models.inference.segmenter import Segmenter
from crispseg.models.inference.uncertainty import compute_uncertainty, sample_unary
from crispseg.models.inference.windowed import WindowedRun
from crispseg.models.inference.windows import plan_windows
from crispseg.models.loading import load_model
from crispseg.models.presets import DEFAULT_MODEL

SCENE_NAMES = ("1x1", "2x2", "4x4", "8x8", "enlarged")
ENLARGEMENT = 4
# The images are shuffled again until there are this many mosaics.
MIN_MOSAIC_COUNT = 20
DUMPED_PROBABILITIES = (0.6, 0.7, 0.8, 0.9, 0.95)


def resize_sample(sample: Sample, height: int, width: int) -> Sample:
    pixels = Image.fromarray(sample.pixels).resize((width, height), Image.Resampling.BICUBIC)
    target = Image.fromarray(sample.target.astype(np.int32)).resize((width, height), Image.Resampling.NEAREST)
    return Sample(np.asarray(pixels), np.array(target, np.int16))


def generate_scenes(samples: Sequence[Sample], scene_name: str) -> Iterator[Sample]:
    """Yield the images themselves, enlarged, or resized to VOC's most common size and arranged in mosaics."""
    if scene_name == "1x1":
        yield from samples
        return
    if scene_name == "enlarged":
        for sample in samples:
            yield resize_sample(sample, *(ENLARGEMENT * length for length in sample.target.shape))
        return
    row_count = int(scene_name.partition("x")[0])
    mosaic_count = max(MIN_MOSAIC_COUNT, len(samples) // row_count**2)
    generator = random.Random(0)
    shuffled: list[Sample] = []
    while len(shuffled) < mosaic_count * row_count**2:
        shuffled += generator.sample(samples, len(samples))
    cells = (resize_sample(sample, VOC_HEIGHT, VOC_WIDTH) for sample in shuffled)
    for _ in range(mosaic_count):
        rows = [list(islice(cells, row_count)) for _ in range(row_count)]
        pixels = np.vstack([np.hstack([cell.pixels for cell in row]) for row in rows])
        yield Sample(pixels, np.vstack([np.hstack([cell.target for cell in row]) for row in rows]))


def count_pixels(matrix: ConfusionMatrix, target: np.ndarray, labels: np.ndarray) -> None:
    device_target = torch.from_numpy(target).to(matrix.counts.device)
    matrix.add_image(device_target, torch.zeros_like(device_target, dtype=torch.bool), labels)


def measure_network_side(model: Segmenter, scenes: Sequence[Sample], network_side: NetworkSide) -> str:
    """Segment the scenes one at a time, and return a row of the table."""
    matrix = ConfusionMatrix(len(model.classes), model.device)
    used_sides: Counter[int | None] = Counter()
    durations = []
    single_pass_count = 0
    for pixels, target in scenes:
        job = SegmentJob(pixels, target.shape, network_side=network_side)
        start_time = time.perf_counter()
        (result,) = model.launch([job]).wait()
        single_pass_count += result.scale_search is None and not model.is_windowed(job)
        if result.scale_search is not None:
            with suppress(NoFinerScaleError):
                (result,) = model.launch([SegmentJob(pixels, target.shape, scale_search=result.scale_search)]).wait()
        durations.append(time.perf_counter() - start_time)
        used_sides[result.network_side] += 1
        count_pixels(matrix, target, result.labels)
    sides = ", ".join(f"{side} ({count})" for side, count in used_sides.most_common(4))
    return (
        f"{matrix.compute_score().mean:.2f} | {single_pass_count / len(scenes):.0%} | "
        f"{1e3 * statistics.median(durations):,.1f} | {sides}"
    )


def dump_statistics(model: Segmenter, scene_name: str, scenes: Sequence[Sample], file: TextIO) -> None:
    """Write a line of JSON for each scene, with the uncertainty and the IoU's counts at each scale of "auto"."""
    for pixels, target in scenes:
        job = SegmentJob(pixels, target.shape)
        levels = []
        first_scale, finer_scales = model.plan_scales(job)
        # One window covers an image of the input's own shape, as the first pass does.
        input_shape = first_scale.input_shape
        first_scale = first_scale._replace(layout=plan_windows(input_shape, max(input_shape), input_shape))
        for scale in [first_scale, *finer_scales]:
            side = scale.network_side
            with model.streams.use_main_stream():
                run = WindowedRun(model, job, model.streams, None, NULL_OBSERVER)
                unary = run.compute_unary(scale)
                samples = sample_unary(unary, side, model.label_dtype)
                model.streams.synchronize()
            matrix = ConfusionMatrix(len(model.classes), model.device)
            count_pixels(matrix, target, model.segment([pixels], network_side=side)[0])
            counts = matrix.counts.sum(0)
            level = {
                "side": side,
                "uncertainty": {
                    probability: round(compute_uncertainty(samples, model.background_label, probability), 4)
                    for probability in DUMPED_PROBABILITIES
                },
                "foreground": round(float(np.mean(samples.labels != model.background_label)), 4),
                "intersections": counts.diag().tolist(),
                "unions": (counts.sum(0) + counts.sum(1) - counts.diag()).tolist(),
            }
            levels.append(level)
        print(json.dumps({"scene": scene_name, "levels": levels}), file=file, flush=True)


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--split", default="val")
    parser.add_argument("--images", type=int, default=324, help="maximum number of images to take from the split")
    parser.add_argument("--max-scenes", type=int, help="maximum number of scenes of each kind")
    parser.add_argument("--scenes", nargs="+", choices=SCENE_NAMES, default=SCENE_NAMES)
    parser.add_argument("--sides", nargs="*", type=parse_network_side, default=["auto", "full", 500])
    parser.add_argument("--statistics", type=Path, help="also append each scale's statistics to this JSON Lines file")
    arguments = parser.parse_args()
    print_environment(arguments.device)
    model = load_model(arguments.model, arguments.device)
    model.capture_graphs(model.window_batch_size)
    layout = open_layout(arguments.voc)
    names = layout.read_split(arguments.split)
    names = random.Random(0).sample(names, min(arguments.images, len(names)))
    samples = list(open_dataset(layout, ClassList(tuple(model.classes)), names))

    print("| scenes | network_side | mIoU | one pass | median ms | sides used |\n|---|---|---|---|---|---|")
    for scene_name in arguments.scenes:
        scenes = list(islice(generate_scenes(samples, scene_name), arguments.max_scenes))
        for network_side in arguments.sides:
            row = measure_network_side(model, scenes, network_side)
            print(f"| {len(scenes)} × {scene_name} | {network_side} | {row} |", flush=True)
        if arguments.statistics:
            with arguments.statistics.open("a") as file:
                dump_statistics(model, scene_name, scenes, file)


if __name__ == "__main__":
    main()
