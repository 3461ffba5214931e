"""Times the DINOv2 presets' networks, and compares their labels with those of PyTorch in float32.

On a GPU, each call is the replay of a CUDA graph.
"""

import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from common import create_parser, list_val_images, measure_milliseconds, print_environment
from PIL import Image
from torch import Tensor

from crispseg.models import serialization
from crispseg.models.inference.jobs import Size
from crispseg.models.networks.base import Network
from crispseg.models.presets import find_presets

ROUND_COUNT = 7
REPLAY_COUNT = 10


def load_images(paths: list[Path], size: Size) -> Tensor:
    arrays = [np.array(Image.open(path).convert("RGB").resize(size[::-1])) for path in paths]
    return torch.from_numpy(np.stack(arrays)).permute(0, 3, 1, 2).float().contiguous()


def create_timer(call: Callable[[], object], device: torch.device) -> Callable[[], float]:
    """Return a function that measures the milliseconds of `call`."""
    if device.type == "cpu":
        return partial(measure_milliseconds, [call], device, 1)
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(REPLAY_COUNT):
            call()
    return lambda: measure_milliseconds([graph.replay], device, 1) / REPLAY_COUNT


def benchmark_preset(preset: str, paths: list[Path], batch_sizes: list[int], device: torch.device) -> None:
    network = serialization.read_model(find_presets()[preset])[1].network.eval().to(device)
    images = load_images(paths, network.shapes[0]).to(device)
    expected = torch.cat([network(image).argmax(1) for image in images.split(1)])
    network.prepare_for_inference(device)
    dtype = torch.float16 if device.type == "cuda" else torch.float32
    labels = torch.cat([network.compute_score_rows(batch, dtype).argmax(3) for batch in images.split(max(batch_sizes))])
    print(f"{preset}, {network.shapes[0]}: {(labels == expected).float().mean():.3%} of labels equal float32's")
    for batch_size in batch_sizes:
        methods = type(network).compute_score_rows, Network.compute_score_rows
        timers = [create_timer(partial(method, network, images[:batch_size], dtype), device) for method in methods]
        rounds = [[measure() / batch_size for measure in timers] for _ in range(ROUND_COUNT)]
        fused, unfused = map(statistics.median, zip(*rounds, strict=True))
        print(f"  batch {batch_size}: {fused:.3f} ms an image; unfused, {unfused / fused:.2f} times that", flush=True)


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--presets", nargs="+", default=["dinov2s-fcn", "dinov2s-ade150"])
    parser.add_argument("--batch-sizes", nargs="+", type=int, help="default: 1, 4 and 16 on a GPU, and 1 on the CPU")
    arguments = parser.parse_args()
    batch_sizes = arguments.batch_sizes or ([1, 4, 16] if arguments.device.type == "cuda" else [1])
    paths = list_val_images(arguments.voc)[: max(16, *batch_sizes)]
    print_environment(arguments.device)
    torch.backends.cudnn.allow_tf32 = False
    with torch.no_grad():
        for preset in arguments.presets:
            benchmark_preset(preset, paths, batch_sizes, arguments.device)


if __name__ == "__main__":
    main()
