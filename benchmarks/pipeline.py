"""Times the pipeline from decoded pixels to labels on the host, as the server's runner launches it."""

import argparse
import statistics
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from itertools import batched
from pathlib import Path

import torch
from common import check_agreement, create_parser, print_environment

from crispseg.models.imaging.decode import read_image
from crispseg.models.inference.batching import get_max_in_flight_batches
from crispseg.models.inference.jobs import SegmentJob, parse_network_side
from crispseg.models.inference.pipeline import PendingBatch
from crispseg.models.inference.segmenter import Segmenter
from crispseg.models.loading import load_model
from crispseg.models.presets import DEFAULT_MODEL

IMAGE_COUNT = 96
MAX_SIDE = 700
ROUND_COUNT = 5
MIN_AGREEMENT = 0.98  # of a single image


def parse_arguments() -> argparse.Namespace:
    parser = create_parser(__doc__, needs_voc=False)
    parser.add_argument("images", type=Path, help="a directory of JPEGs; the first that suit a 4:3 input are used")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--network-side", type=parse_network_side, default="auto")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[16, 1])
    return parser.parse_args()


def load_jobs(model: Segmenter, directory: Path, network_side: int | str = "auto") -> list[SegmentJob]:
    """Return IMAGE_COUNT jobs that can share a batch, with their pixels in pinned memory on a GPU."""
    input_shape = model.network.get_input_shape((3, 4))
    jobs = []
    for path in sorted(directory.glob("*.jpg")):
        pixels = read_image(path)
        size = pixels.shape[:2]
        if max(size) <= MAX_SIDE and model.network.get_input_shape(size) == input_shape:
            if model.device.type == "cuda":
                pixels = torch.from_numpy(pixels).pin_memory().numpy()
            jobs.append(SegmentJob(pixels, size, network_side=network_side))
        if len(jobs) == IMAGE_COUNT:
            break
    return jobs


def measure_microseconds(model: Segmenter, jobs: Sequence[SegmentJob], batch_size: int) -> float:
    """Return the median time for an image. Batches overlap as they do in the server, but single images don't."""
    max_in_flight = get_max_in_flight_batches(model.device.type) if batch_size > 1 else 1
    round_seconds = []
    for _ in range(ROUND_COUNT + 1):
        pending_batches: deque[PendingBatch] = deque()
        start_time = time.perf_counter()
        for batch in batched(jobs, batch_size):
            if len(pending_batches) == max_in_flight:
                pending_batches.popleft().wait()
            pending_batches.append(model.launch(batch))
        for pending_batch in pending_batches:
            pending_batch.wait()
        round_seconds.append(time.perf_counter() - start_time)
    return statistics.median(round_seconds[1:]) / len(jobs) * 1e6


def main() -> None:
    arguments = parse_arguments()
    print_environment(arguments.device)
    model = load_model(arguments.model, arguments.device)
    model.capture_graphs(max(arguments.batch_sizes))
    jobs = load_jobs(model, arguments.images, arguments.network_side)
    exact_jobs = [replace(job, exact_crf=True) for job in jobs]
    for result, exact_result in zip(model.run(jobs[:4]), list(model.run(exact_jobs[:4])), strict=True):
        check_agreement(result.labels, exact_result.labels, MIN_AGREEMENT)
    cases = {"default": jobs, "exact CRF": exact_jobs, "no CRF": [replace(job, iterations=0) for job in jobs]}
    for batch_size in arguments.batch_sizes:
        for name, case_jobs in cases.items():
            microseconds = measure_microseconds(model, case_jobs, batch_size)
            print(f"batches of {batch_size}, {name}: {microseconds:.0f} µs an image", flush=True)


if __name__ == "__main__":
    main()
