"""Measures the accuracy of `/v1/propagate` on random strokes or, with `--url`, its time beside `/v1/segment`."""

import statistics
import time
from collections import defaultdict
from collections.abc import Iterator

import httpx
import numpy as np
import torch
from common import encode_form, encode_image, print_environment
from PIL import Image
from prompts import UNMARKED, create_test_set_parser, describe_score, draw_strokes, open_test_set

from crispseg.models.data.dataset import Dataset
from crispseg.models.evaluation import ConfusionMatrix, compute_boundary_band
from crispseg.service.engine.client import InProcessEngineClient
from crispseg.service.engine.runner import create_file_runner
from crispseg.service.engine.tasks.propagate import create_propagate_task
from crispseg.service.options import PropagateOptions
from crispseg.service.settings import Settings
from crispseg.service.settings_resolution import resolve_settings


def generate_requests(dataset: Dataset, background: int | None) -> Iterator[tuple[bytes, bytes, np.ndarray]]:
    """Yield each image's file, a PNG file of strokes, and the target."""
    generator = np.random.default_rng(0)
    for name, sample in zip(dataset.names, dataset, strict=True):
        scribbles_file = encode_image(Image.fromarray(draw_strokes(sample.target, generator, background)), "PNG")
        yield dataset.layout.get_image_path(name).read_bytes(), scribbles_file, sample.target


def measure_accuracy(dataset: Dataset, background: int | None, device: torch.device) -> None:
    print_environment(device)
    settings = resolve_settings(Settings(device=str(device), jpeg_decoder="cpu"))
    engine = InProcessEngineClient(create_file_runner(settings, load_network=False))
    options = PropagateOptions(ignore=UNMARKED)
    matrix = ConfusionMatrix(len(dataset.class_list.names), torch.device("cpu"))
    for image_file, scribbles_file, class_ids in generate_requests(dataset, background):
        task = create_propagate_task(image_file, scribbles_file, options, settings, lambda _: None)
        target = torch.from_numpy(class_ids)
        matrix.add_image(target, compute_boundary_band(target), task.label_mapping.values[task.run(engine).labels])
    print(describe_score(matrix, dataset))


def measure_latency(dataset: Dataset, background: int | None, url: str) -> None:
    client = httpx.Client(base_url=url, timeout=120, trust_env=False)
    seconds = defaultdict(list)
    for image_file, scribbles_file, _ in list(generate_requests(dataset, background)):
        forms = {
            f"/v1/propagate?ignore={UNMARKED}": encode_form(image=image_file, scribbles=scribbles_file),
            "/v1/segment": encode_form(image=image_file),
        }
        for path, (body, content_type) in forms.items():
            start_time = time.perf_counter()
            client.post(path, content=body, headers={"content-type": content_type}).raise_for_status()
            seconds[path].append(time.perf_counter() - start_time)
    for path, times in seconds.items():
        print(f"{path}: median {1e3 * statistics.median(times):.1f} ms; the first request took {times[0]:.2f} s")


def main() -> None:
    parser = create_test_set_parser(__doc__)
    parser.add_argument("--url", help="the address of a running `crispseg serve`, such as http://localhost:8000")
    arguments = parser.parse_args()
    dataset, background = open_test_set(arguments.data, arguments.images)
    if arguments.url is None:
        measure_accuracy(dataset, background, arguments.device)
    else:
        measure_latency(dataset, background, arguments.url)


if __name__ == "__main__":
    main()
