"""Measures the server's throughput and latency over loopback, with VOC JPEGs of mixed sizes in and PNG masks out."""

import argparse
import gzip
import io
import json
import socket
import sys
import threading
import time
from collections import Counter
from dataclasses import asdict
from functools import partial
from pathlib import Path

import numpy as np
import torch
from common import (
    VOC_HEIGHT,
    VOC_WIDTH,
    check_agreement,
    compute_min_crf_traffic,
    create_parser,
    decode_pixels,
    encode_form,
    encode_image,
    list_val_images,
    make_large_jpeg,
    measure_copy_bandwidth,
    measure_milliseconds,
    print_environment,
)
from load import (
    HOST,
    WARMUP_FRACTION,
    attach_server,
    encode_request,
    fetch_response,
    measure_load,
    open_server,
    run_server,
)
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from crispseg.kernels.crf.mean_field import get_storage_dtype
from crispseg.models.inference.jobs import NOMINAL_SIDE
from crispseg.models.inference.segmenter import Segmenter
from crispseg.models.loading import load_model
from crispseg.models.networks.base import Network

SEGMENT_PATH = "/v1/segment"
STAGES = ("upload", "decode", "queue", "compute", "encode", "total")
VOC_IGNORE_INDEX = 255
CPU = torch.device("cpu")

Curve = dict[int, dict[str, float]]  # the fields of `LoadResult`, by number of clients


class StageTimes:
    """Reads the server's mean batch size and stage times from its metrics."""

    def __init__(self, port: int) -> None:
        self.port = port
        self.previous_metrics = self._fetch_metrics()

    def format_interval(self) -> str:
        """Return the means since the previous call, or since construction."""
        metrics = self._fetch_metrics()
        deltas = metrics - self.previous_metrics
        self.previous_metrics = metrics
        stage_texts = []
        for stage in STAGES:
            mean_seconds = deltas["stage_seconds_sum", stage] / deltas["stage_seconds_count", stage]
            stage_texts.append(f"{stage} {1e3 * mean_seconds:.2f}")
        batch_size = deltas["batch_size_sum", None] / deltas["batch_size_count", None]
        return f"batch {batch_size:.1f}; {', '.join(stage_texts)} ms"

    def _fetch_metrics(self) -> Counter[tuple[str, str | None]]:
        """Return the sums of the samples, by name and stage."""
        totals = Counter()
        for family in text_string_to_metric_families(fetch_response(self.port, "/metrics").decode()):
            for sample in family.samples:
                totals[sample.name.removeprefix("crispseg_"), sample.labels.get("stage")] += sample.value
        return totals


def check_accuracy(port: int, voc_directory: Path) -> None:
    """Assert that the server's masks of 16 val images have a pixel accuracy above 90%."""
    accuracies = []
    for path in list_val_images(voc_directory)[:16]:
        target = np.array(Image.open(voc_directory / f"SegmentationClass/{path.stem}.png"))
        mask = decode_pixels(fetch_response(port, SEGMENT_PATH, *encode_form(image=path.read_bytes())))
        accuracies.append((mask == target)[target != VOC_IGNORE_INDEX].mean())
    assert np.mean(accuracies) > 0.9, f"the pixel accuracy is only {np.mean(accuracies):.1%}"


def benchmark_large_image(port: int, jpeg: bytes) -> None:
    """Time one pass of the network. `large_scenes.py` times windows."""
    path = f"{SEGMENT_PATH}?network_side={NOMINAL_SIDE}"
    start_time = time.perf_counter()
    mask_png = fetch_response(port, path, jpeg)
    first_ms = 1e3 * (time.perf_counter() - start_time)
    stage_times = StageTimes(port)
    later_ms = measure_milliseconds([partial(fetch_response, port, path, jpeg)], CPU, 9)
    stage_text = stage_times.format_interval()
    bitmap = encode_image(Image.open(io.BytesIO(jpeg)), "BMP")  # Pillow's pixels, at full size
    check_agreement(decode_pixels(mask_png), decode_pixels(fetch_response(port, path, bitmap)), 0.98)
    print(
        f"12 megapixels, one pass, {len(jpeg) / 1e6:.1f} MB: {first_ms:.0f} ms the first time, then {later_ms:.0f} ms; "
        f"{stage_text}"
    )


def benchmark_overload(port: int, requests: list[bytes], peak_rate: float, seconds: float) -> None:
    """Offer ten times `peak_rate`, from clients that retry after a 503, and probe /healthz meanwhile."""
    probe_latencies = []
    finished = threading.Event()

    def probe_health() -> None:
        while not finished.wait(0.05):
            start_time = time.monotonic()
            fetch_response(port, "/healthz")
            probe_latencies.append(1e3 * (time.monotonic() - start_time))

    max_queue = json.loads(fetch_response(port, "/v1/models"))["limits"]["max_queue"]
    excess_rate = 9 * peak_rate
    excess_client_count = min(700, round(excess_rate))
    threading.Timer(WARMUP_FRACTION * seconds, probe_health).start()
    try:
        retry_delay = excess_client_count / excess_rate
        result = measure_load(port, requests, max_queue + excess_client_count, seconds, retry_delay)
    finally:
        finished.set()
    print(
        f"overload at {(result.rate + result.refused_rate) / peak_rate:.1f}×: "
        f"{result.rate / peak_rate:.0%} of the peak served, 503 p99 {result.refused_p99:.0f} ms, "
        f"/healthz p99 {np.percentile(probe_latencies, 99):.0f} ms, worst {max(probe_latencies):.0f} ms"
    )


def benchmark_refusals(port: int, jpeg: bytes) -> None:
    """For a request past each default limit, print the time from its first byte to its 413 or 422."""
    too_large_to_decode = encode_image(Image.new("1", (12_000, 12_000)), "PNG")
    too_large_to_refine = encode_image(Image.new("1", (6000, 4500)), "PNG")
    logits_file = io.BytesIO()
    np.save(logits_file, np.zeros((1001, 3, 4), np.float32))
    compressed_body = gzip.compress(bytes(10**8 + 1))
    requests = {
        "body": encode_request(SEGMENT_PATH, b"").replace(b"Length: 0", b"Length: 100000001"),
        "compressed body": encode_request(SEGMENT_PATH, compressed_body, "image/png", "Content-Encoding: gzip"),
        "pixels": encode_request(SEGMENT_PATH, too_large_to_decode),
        "iterations": encode_request(f"{SEGMENT_PATH}?iterations=51", jpeg),
        "labels": encode_request("/v1/refine?stretch=true", *encode_form(image=jpeg, logits=logits_file.getvalue())),
        "pixels to refine": encode_request(
            "/v1/refine", *encode_form(image=too_large_to_refine, mask=too_large_to_refine)
        ),
    }

    def expect_refusal(request: bytes) -> None:
        with socket.create_connection((HOST, port)) as connection:
            connection.sendall(request)
            status_code = connection.recv(12)[9:]
        assert status_code in (b"413", b"422"), status_code

    latencies = {
        name: measure_milliseconds([partial(expect_refusal, request)], CPU, 3) for name, request in requests.items()
    }
    print("refused in: " + ", ".join(f"{name} {latency:.1f} ms" for name, latency in latencies.items()))


def measure_request_to_forward_ratio(port: int, network: Network, image_paths: list[Path]) -> float:
    """Return the median ratio of a request's latency to the network's forward pass on the CPU.

    The two measurements alternate, because the speed of shared cores drifts.
    """
    ratios = []
    for path in image_paths:
        width, height = Image.open(path).size
        images = 255 * torch.rand(1, 3, *network.get_input_shape((height, width)))
        with torch.inference_mode():
            forward_ms = measure_milliseconds([partial(network, images)], CPU, 1)
        request_ms = measure_milliseconds([partial(fetch_response, port, SEGMENT_PATH, path.read_bytes())], CPU, 1)
        ratios.append(request_ms / forward_ms)
    return float(np.median(ratios))


def compute_min_traffic(model: Segmenter, device: torch.device) -> int:
    """Return a lower bound on the bytes moved for one VOC image: the network's weights once, and the CRF's passes."""
    weight_count = sum(weight.numel() for weight in (*model.network.parameters(), *model.network.buffers()))
    score_count = compute_min_crf_traffic(VOC_HEIGHT * VOC_WIDTH * len(model.classes), model.crf.iterations)
    dtype = get_storage_dtype(torch.float16, device, model.crf.params.normalization)
    return (weight_count + score_count) * dtype.itemsize


def save_overlays(port: int, image_paths: list[Path], output_directory: Path) -> None:
    for path in image_paths:
        overlay = fetch_response(port, f"{SEGMENT_PATH}?format=overlay", path.read_bytes())
        (output_directory / path.name).write_bytes(overlay)


def benchmark_crispseg(arguments: argparse.Namespace) -> Curve:
    image_paths = list_val_images(arguments.voc)
    requests = [encode_request(SEGMENT_PATH, path.read_bytes()) for path in image_paths]
    large_jpeg = make_large_jpeg(arguments.voc)
    curve = {}
    with open_server(arguments.model, arguments.device, arguments.port) as server:
        if server.startup_seconds is not None:
            print(f"ready in {server.startup_seconds:.1f} s", flush=True)
        check_accuracy(server.port, arguments.voc)
        stage_times = StageTimes(server.port)
        for client_count in arguments.clients:
            result = measure_load(server.port, requests, client_count, arguments.seconds)
            curve[client_count] = asdict(result)
            print(f"{client_count} clients: {result}; {stage_times.format_interval()}", flush=True)
        benchmark_large_image(server.port, large_jpeg)
        if arguments.device.type == "cpu":
            ratio = measure_request_to_forward_ratio(
                server.port, load_model(arguments.model, CPU).network, image_paths[:20]
            )
            print(f"a request takes {ratio:.2f}× the forward pass")
        if arguments.overlays:
            save_overlays(server.port, image_paths[:8], arguments.overlays)
        if arguments.overload:
            benchmark_refusals(server.port, image_paths[0].read_bytes())
            peak_rate = max(point["rate"] for point in curve.values())
            benchmark_overload(server.port, requests, peak_rate, arguments.seconds)
    return curve


def benchmark_litserve(arguments: argparse.Namespace, configuration: str) -> Curve:
    """Measure the peer that `configuration` describes: WORKERS:BATCH:JPEG_DECODER, or a running peer's port."""
    if configuration.isdigit():
        peer = attach_server(int(configuration))
    else:
        worker_count, batch_size, jpeg_decoder = configuration.split(":")
        command = [sys.executable, str(Path(__file__).with_name("litserve_peer.py"))]
        command += ["--workers", worker_count, "--batch", batch_size, "--jpeg-decoder", jpeg_decoder]
        peer = run_server([*command, "--device", arguments.device.type, "--model", arguments.model], "/health")
    image_paths = list_val_images(arguments.voc)
    requests = [encode_request(SEGMENT_PATH, *encode_form(image=path.read_bytes())) for path in image_paths]
    curve = {}
    with peer as server:
        check_accuracy(server.port, arguments.voc)
        for client_count in arguments.clients:
            result = measure_load(server.port, requests, client_count, arguments.seconds)
            curve[client_count] = asdict(result)
            print(f"LitServe {configuration}, {client_count} clients: {result}", flush=True)
    return curve


def parse_arguments() -> argparse.Namespace:
    parser = create_parser(__doc__)
    parser.add_argument("--model", default="dinov2s-fcn")
    parser.add_argument(
        "--clients", type=int, nargs="+", default=[1, 4, 16, 32, 64, 128], help="numbers of concurrent clients"
    )
    parser.add_argument("--seconds", type=float, default=5, help="duration of each measurement")
    parser.add_argument("--overload", action="store_true", help="also time refusals, and offer ten times the peak rate")
    parser.add_argument(
        "--litserve",
        nargs="*",
        default=[],
        metavar="WORKERS:BATCH:JPEG_DECODER",
        help="also measure LitServe with each configuration, such as 8:8:cpu, or on each port; needs the extra `peer`",
    )
    parser.add_argument("--port", type=int, help="the port of a running server, in place of starting one")
    parser.add_argument("--bound", action="store_true", help="also print the bandwidth bound")
    parser.add_argument("--overlays", type=Path, help="a directory in which to save eight overlays")
    parser.add_argument("--json", type=Path, help="a file in which to save the curves, for plot.py")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    print_environment(arguments.device)
    curves = {"crispseg": benchmark_crispseg(arguments)}
    for configuration in arguments.litserve:
        name = "LitServe" if len(arguments.litserve) == 1 else f"LitServe {configuration}"
        curves[name] = benchmark_litserve(arguments, configuration)
    if arguments.bound:
        traffic = compute_min_traffic(load_model(arguments.model, CPU), arguments.device)
        min_ms = traffic / measure_copy_bandwidth(arguments.device)
        print(f"bandwidth bound: {traffic / 1e6:.0f} MB per image, in {min_ms:.3f} ms")
    if arguments.json:
        arguments.json.write_text(json.dumps(curves))


if __name__ == "__main__":
    main()
