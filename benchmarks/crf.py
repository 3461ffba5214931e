"""Times `dense_crf` from tensors on the device to its result: 21 labels, 10 iterations, lattice build included."""

from functools import partial
from pathlib import Path

import numpy as np
import torch
from common import (
    check_agreement,
    compute_min_crf_traffic,
    create_parser,
    load_guides,
    make_smooth_logits,
    measure_copy_bandwidth,
    measure_milliseconds,
    print_environment,
)
from torch import Tensor

from crispseg.kernels.crf import CrfParams, dense_crf

ITERATIONS = 10
LABEL_COUNT = 21
# Named by bilateral_sigma_xy / bilateral_sigma_color / spatial_sigma_xy.
PARAMS_BY_NAME = {"160/3/3": CrfParams(5, 160, 3, 3, 3), "80/13/3": CrfParams(5, 80, 13, 3, 3)}


def run_pydensecrf(logits: Tensor, guide: Tensor, params: CrfParams) -> Tensor:
    from pydensecrf.densecrf import DenseCRF2D

    _, label_count, height, width = logits.shape
    crf = DenseCRF2D(width, height, label_count)
    crf.setUnaryEnergy(-logits.view(label_count, -1).numpy())
    crf.addPairwiseGaussian(params.spatial_sigma_xy, params.spatial_weight)
    pixels = guide[0].permute(1, 2, 0).contiguous().numpy()
    crf.addPairwiseBilateral(params.bilateral_sigma_xy, params.bilateral_sigma_color, pixels, params.bilateral_weight)
    return torch.from_numpy(np.array(crf.inference(ITERATIONS))).view(logits.shape)


def run_on_cpu(logits: Tensor, guide: Tensor, params: CrfParams) -> Tensor:
    return dense_crf(logits.float().cpu(), guide.cpu(), params, ITERATIONS)


def run_forward_and_backward(logits: Tensor, guide: Tensor, params: CrfParams) -> None:
    leaf = logits.detach().requires_grad_()
    dense_crf(leaf, guide, params, ITERATIONS).backward(logits)


def compare_labels(actual: list[Tensor], expected: list[Tensor]) -> str:
    """Assert that two lists of scores have nearly the same argmax, and return a description of the agreement."""
    actual_labels = torch.cat([scores.argmax(1).cpu() for scores in actual]).numpy()
    expected_labels = torch.cat([scores.argmax(1).cpu() for scores in expected]).numpy()
    return f"{check_agreement(actual_labels, expected_labels):.3%} of labels equal"


def benchmark_cpu(voc_directory: Path) -> None:
    """Compare with pydensecrf, for each thread count up to the default."""
    device = torch.device("cpu")
    max_thread_count = torch.get_num_threads()
    thread_counts = [count for count in (1, 2, 4, 8, 16) if count <= max_thread_count]
    inputs = [(make_smooth_logits(guide, LABEL_COUNT), guide) for guide in load_guides(voc_directory, 8).split(1)]
    min_traffic = compute_min_crf_traffic(inputs[0][0].nbytes, ITERATIONS)
    for name, params in PARAMS_BY_NAME.items():
        calls = [partial(dense_crf, logits, guide, params, ITERATIONS) for logits, guide in inputs]
        pydensecrf_calls = [partial(run_pydensecrf, logits, guide, params) for logits, guide in inputs]
        agreement = compare_labels([call() for call in calls], [call() for call in pydensecrf_calls])
        pydensecrf_ms = measure_milliseconds(pydensecrf_calls, device, 1)
        print(f"σ {name}: pydensecrf {pydensecrf_ms:.0f} ms, {agreement}")
        for thread_count in thread_counts:
            torch.set_num_threads(thread_count)
            forward_ms = measure_milliseconds(calls, device, 3)
            floor_ms = min_traffic / measure_copy_bandwidth(device)
            print(
                f"  {thread_count} threads: {forward_ms:.1f} ms (floor {floor_ms:.1f}), "
                f"{pydensecrf_ms / forward_ms:.1f}× pydensecrf",
                flush=True,
            )
        training_calls = [partial(run_forward_and_backward, logits, guide, params) for logits, guide in inputs]
        training_ms = measure_milliseconds(training_calls, device, 3)
        print(f"  forward and backward: {training_ms / forward_ms:.2f}× the forward")
        torch.set_num_threads(max_thread_count)


def measure_gpu_case(inputs: list[tuple[Tensor, Tensor]], params: CrfParams, bandwidth: float) -> str:
    """Return a description of the time, memory and accuracy for a list of (logits, guide) of one shape."""
    first_logits, first_guide = inputs[0]
    device = first_logits.device
    calls = [partial(dense_crf, logits, guide, params, ITERATIONS) for logits, guide in inputs]
    expected = [run_on_cpu(logits[-1:], guide[-1:], params) for logits, guide in inputs[-4:]]
    agreement = compare_labels([call()[-1:] for call in calls[-4:]], expected)

    torch.cuda.reset_peak_memory_stats()
    baseline_bytes = torch.cuda.memory_allocated()
    forward_ms = measure_milliseconds(calls, device)
    bytes_per_pixel = (torch.cuda.max_memory_allocated() - baseline_bytes) / first_guide[:, 0].numel()
    training_calls = [partial(run_forward_and_backward, logits, guide, params) for logits, guide in inputs]
    training_ms = measure_milliseconds(training_calls, device, 3)
    floor_ms = compute_min_crf_traffic(first_logits[0].nbytes, ITERATIONS) / bandwidth
    return (
        f"{forward_ms / len(first_guide):.3f} ms an image (floor {floor_ms:.2f}), "
        f"peak {bytes_per_pixel:.0f} B/pixel, with backward {training_ms / forward_ms:.2f}×, {agreement}"
    )


def benchmark_gpu(voc_directory: Path, device: torch.device) -> None:
    """Measure one image, a batch and a large image, in float16 and float32."""
    bandwidth = measure_copy_bandwidth(device)
    print(f"copy bandwidth {bandwidth / 1e9:.2f} TB/s")
    guides = load_guides(voc_directory, 32).to(device)
    cases = {
        "one image": guides.split(1),
        "batch of 16": guides.split(16),
        "1920×1080": load_guides(voc_directory, 3, 1080, 1920).to(device).split(1),
    }
    for case, batches in cases.items():
        for dtype in (torch.float16, torch.float32):
            inputs = [(make_smooth_logits(guide, LABEL_COUNT).to(dtype), guide) for guide in batches]
            for name, params in PARAMS_BY_NAME.items():
                print(f"{case:12} {dtype!s:14} σ {name}: {measure_gpu_case(inputs, params, bandwidth)}", flush=True)


def benchmark_cuda_graph(voc_directory: Path, device: torch.device) -> None:
    """Measure the replay of one float16 image's CUDA graph, with the copies of the inputs into its buffers."""
    guides = load_guides(voc_directory, 32).to(device).split(1)
    inputs = [(make_smooth_logits(guide, LABEL_COUNT).half(), guide) for guide in guides]
    static_logits, static_guide = (tensor.clone() for tensor in inputs[0])

    def replay(graph: torch.cuda.CUDAGraph, logits: Tensor, guide: Tensor) -> None:
        static_logits.copy_(logits)
        static_guide.copy_(guide)
        graph.replay()

    for name, params in PARAMS_BY_NAME.items():
        expected = dense_crf(*inputs[-1], params, ITERATIONS)
        torch.cuda.reset_peak_memory_stats()
        baseline_bytes = torch.cuda.memory_allocated()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            output = dense_crf(static_logits, static_guide, params, ITERATIONS)
        bytes_per_pixel = (torch.cuda.max_memory_allocated() - baseline_bytes) / static_guide[:, 0].numel()
        replay_ms = measure_milliseconds([partial(replay, graph, *tensors) for tensors in inputs], device)
        agreement = compare_labels([output], [expected])
        print(f"CUDA graph, σ {name}: {replay_ms:.3f} ms, peak {bytes_per_pixel:.0f} B/pixel, {agreement}", flush=True)


def benchmark_growth(voc_directory: Path, device: torch.device) -> None:
    """Measure the time per pixel, and on the GPU the memory per pixel, as the pixels and the labels increase."""
    dtype = torch.float16 if device.type == "cuda" else torch.float32
    params = PARAMS_BY_NAME["80/13/3"]
    sizes = [(375, 500, 21), (1080, 1920, 21), (2448, 3264, 21), (1080, 1920, 2), (1080, 1920, 150)]
    for height, width, label_count in sizes:
        pixel_count = height * width
        guide = load_guides(voc_directory, 1, height, width).to(device)
        logits = make_smooth_logits(guide, label_count).to(dtype)
        call = partial(dense_crf, logits, guide, params, ITERATIONS)
        nanoseconds = measure_milliseconds([call], device, 3) * 1e6
        line = f"{width}×{height}, {label_count} labels: {nanoseconds / pixel_count:.2f} ns/pixel"
        if device.type == "cuda":
            agreement = compare_labels([call()], [run_on_cpu(logits, guide, params)])
            torch.cuda.reset_peak_memory_stats()
            call()
            peak_bytes = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
            line += f", {agreement}, {peak_bytes / pixel_count:.0f} B/pixel"
        print(line, flush=True)


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--growth", action="store_true", help="vary the number of pixels and of labels")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    print_environment(arguments.device)
    if arguments.growth:
        benchmark_growth(arguments.voc, arguments.device)
    elif arguments.device.type == "cuda":
        benchmark_gpu(arguments.voc, arguments.device)
        benchmark_cuda_graph(arguments.voc, arguments.device)
    else:
        benchmark_cpu(arguments.voc)


if __name__ == "__main__":
    main()
