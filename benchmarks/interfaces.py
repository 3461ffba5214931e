"""Measures the latency of each route, format and command, and of the library.

The images are VOC's, and a 12-megapixel JPEG, both in one pass and in windows at half its size. Each row's output
is checked. A row that fails is reported, the others still run, and the exit status is 1.
"""

import base64
import io
import json
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlencode

import httpx
import numpy as np
import torch
from common import (
    VOC_HEIGHT,
    VOC_WIDTH,
    check_agreement,
    create_parser,
    decode_pixels,
    encode_form,
    encode_image,
    list_val_images,
    load_guides,
    make_large_jpeg,
    make_smooth_logits,
    measure_milliseconds,
    print_environment,
)
from load import CRISPSEG_COMMAND, HOST, open_server
from PIL import Image

import crispseg.models.densecrf as densecrf
from crispseg.kernels.crf import CrfParams, dense_crf
from crispseg.models.inference.jobs import NOMINAL_SIDE, NetworkSide
from crispseg.models.inference.segmenter import Segmenter
from crispseg.models.loading import load_model
from crispseg.models.outputs.segmented_image import SegmentedImage
from crispseg.service.codecs.formats import OUTPUT_FORMATS

CPU = torch.device("cpu")
MODEL = "dinov2s-fcn"
LABEL_COUNT = 21
WINDOWED_SIDE = 2000
SELECTED_CLASS = 15  # person
ITERATIONS = 10
CRF_PARAMS = CrfParams(5, 80, 13, 3, 3)
PARTS = ("routes", "library", "windows", "commands")

failed_rows: list[str] = []


class ImageGroup(NamedTuple):
    name: str
    jpegs: list[bytes]
    network_side: NetworkSide


class Request(NamedTuple):
    path: str
    body: bytes
    headers: dict[str, str] | None = None


@contextmanager
def report_failure(row_name: str) -> Iterator[None]:
    """Print an exception of the `with` block as the row `row_name`, and continue."""
    try:
        yield
    except Exception as error:
        failed_rows.append(row_name)
        print(f"{row_name} FAILED: {type(error).__name__}: {error}", flush=True)


def post_request(client: httpx.Client, request: Request) -> bytes:
    response = client.post(request.path, content=request.body, headers=request.headers)
    assert response.is_success, f"{response.status_code} {response.text}"
    return response.content


def make_open_inference_request(jpeg: bytes, network_side: NetworkSide) -> Request:
    tensor_data = struct.pack("<I", len(jpeg)) + jpeg
    tensor = {"name": "image", "shape": [1], "datatype": "BYTES", "parameters": {"binary_data_size": len(tensor_data)}}
    parameters = {"binary_data_output": True, "network_side": network_side}
    header = json.dumps({"inputs": [tensor], "parameters": parameters}).encode()
    headers = {"Inference-Header-Content-Length": str(len(header))}
    return Request(f"/v2/models/{MODEL}/infer", header + tensor_data, headers)


def make_scribbles(mask: np.ndarray) -> bytes:
    """Return a PNG with a grid of strokes that have the labels of `mask`, plus 1, and 0 elsewhere."""
    step = max(mask.shape) // 10
    scribbles = np.zeros_like(mask)
    for offset in range(step // 2, step // 2 + max(2, step // 20)):
        scribbles[offset::step] = mask[offset::step] + 1
    return encode_image(Image.fromarray(scribbles), "PNG", compress_level=1)


def make_requests(jpeg: bytes, network_side: NetworkSide, mask_png: bytes) -> dict[str, Request]:
    """Return a request with `jpeg` for each row. `mask_png` is the server's mask for it."""
    queries: dict[str, dict[str, object]] = {name: {"format": name} for name in OUTPUT_FORMATS}
    queries["png, one class"] = {"classes": SELECTED_CLASS}
    if Image.open(io.BytesIO(jpeg)).width > VOC_WIDTH:  # all classes would exceed `max_probabilities`
        queries["probabilities"]["classes"] = SELECTED_CLASS
    segment_path = f"/v1/segment?network_side={network_side}"
    requests = {name: Request(f"{segment_path}&{urlencode(query)}", jpeg) for name, query in queries.items()}
    if network_side == WINDOWED_SIDE:
        return requests
    requests["png, multipart"] = Request(segment_path, encode_form(image=jpeg)[0])
    if network_side == "auto":  # this route has no options
        requests["Hugging Face"] = Request("/v1/image-segmentation", jpeg)
        requests["Hugging Face, base64"] = Request(
            "/v1/image-segmentation", b'{"inputs":"%s"}' % base64.b64encode(jpeg)
        )
    requests["Open Inference"] = make_open_inference_request(jpeg, network_side)
    requests["refine a mask"] = Request("/v1/refine", encode_form(image=jpeg, mask=mask_png)[0])
    scribbles = make_scribbles(decode_pixels(mask_png))
    requests["propagate scribbles"] = Request("/v1/propagate?ignore=0", encode_form(image=jpeg, scribbles=scribbles)[0])
    return requests


def check_response(name: str, response: bytes, mask: np.ndarray, jpeg: bytes) -> None:
    """Assert that the `response` to the request `name` of `make_requests` describes `mask`."""
    match name:
        case "png" | "png, multipart" | "tiff":
            check_agreement(decode_pixels(response), mask)
        case "png, one class":
            check_agreement(decode_pixels(response), mask * (mask == SELECTED_CLASS))
        case "npy":
            check_agreement(np.load(io.BytesIO(response)), mask)
        case "cutout":
            check_agreement(decode_pixels(response)[..., 3] > 127, mask > 0, 0.9)
        case "overlay":
            difference = np.abs(decode_pixels(response)[::4, ::4].astype(np.int16) - decode_pixels(jpeg)[::4, ::4])
            check_agreement(difference.max(2) > 16, mask[::4, ::4] > 0, 0.8)
        case "probabilities":
            planes = np.load(io.BytesIO(response))
            check_agreement(planes[SELECTED_CLASS if len(planes) > 1 else 0] > 0.5, mask == SELECTED_CLASS, 0.97)
        case "geojson":
            assert sum(feature["properties"]["area"] for feature in json.loads(response)["features"]) == mask.size
        case "json":
            largest_segment = max(json.loads(response)["classes"], key=lambda segment: segment["area"])
            assert abs(largest_segment["area"] - (mask == largest_segment["id"]).sum()) <= mask.size / 1000
        case "Hugging Face" | "Hugging Face, base64":
            class_masks = [decode_pixels(base64.b64decode(element["mask"])) for element in json.loads(response)]
            check_agreement(np.unique(mask)[np.argmax(class_masks, 0)], mask)
        case "Open Inference":
            check_agreement(np.frombuffer(response[-mask.size :], np.uint8), mask.ravel())
        case "refine a mask":
            check_agreement(decode_pixels(response), mask, 0.8)
        case "propagate scribbles":
            check_agreement(decode_pixels(response), mask + 1, 0.5)
        case _:
            raise ValueError(f"there is no check for {name!r}")


def print_latency(row_name: str, calls: list[Callable[[], object]], round_count: int) -> None:
    print(f"{row_name:36} {measure_milliseconds(calls, CPU, round_count):8.1f} ms", flush=True)


def benchmark_routes(client: httpx.Client, group: ImageGroup, round_count: int) -> None:
    segment_path = f"/v1/segment?network_side={group.network_side}"
    mask_pngs = [post_request(client, Request(segment_path, jpeg)) for jpeg in group.jpegs]
    image_requests = [
        make_requests(jpeg, group.network_side, mask_png) for jpeg, mask_png in zip(group.jpegs, mask_pngs, strict=True)
    ]
    mask = decode_pixels(mask_pngs[0])
    for name, first_request in image_requests[0].items():
        row_name = f"{group.name}: {name}"
        with report_failure(row_name):
            calls = [partial(post_request, client, requests[name]) for requests in image_requests]
            print_latency(row_name, calls, round_count)
            check_response(name, post_request(client, first_request), mask, group.jpegs[0])


def benchmark_library(model: Segmenter, client: httpx.Client, group: ImageGroup, round_count: int) -> None:
    def segment_jpeg(jpeg: bytes) -> np.ndarray:
        return model.segment([Image.open(io.BytesIO(jpeg))], network_side=group.network_side)[0]

    def predict_jpeg(jpeg: bytes, **options: Any) -> SegmentedImage:
        return next(model.predict([Image.open(io.BytesIO(jpeg))], network_side=group.network_side, **options))

    functions: dict[str, Callable[[bytes], object]] = {
        "segment": segment_jpeg,
        "cutout": lambda jpeg: predict_jpeg(jpeg).to_cutout(),
        "geojson": lambda jpeg: predict_jpeg(jpeg).to_geojson(),
        "one probability": partial(predict_jpeg, classes=[SELECTED_CLASS], probabilities=True),
    }
    for name, function in functions.items():
        row_name = f"{group.name}: library {name}"
        with report_failure(row_name):
            print_latency(row_name, [partial(function, jpeg) for jpeg in group.jpegs], round_count)
    server_png = post_request(client, Request(f"/v1/segment?network_side={group.network_side}", group.jpegs[0]))
    check_agreement(segment_jpeg(group.jpegs[0]), decode_pixels(server_png), 0.98)


def benchmark_pydensecrf_layer(voc_directory: Path, device: torch.device) -> None:
    """Compare `crispseg.models.densecrf` with a direct call of `dense_crf`, both from and to host memory."""
    guide = load_guides(voc_directory, 1)
    logits = make_smooth_logits(guide, LABEL_COUNT)
    energies = -logits.view(LABEL_COUNT, -1).numpy()
    pixels = guide[0].permute(1, 2, 0).contiguous().numpy()

    def run_layer() -> np.ndarray:
        crf = densecrf.DenseCRF2D(VOC_WIDTH, VOC_HEIGHT, LABEL_COUNT, device)
        crf.setUnaryEnergy(energies)
        crf.addPairwiseGaussian(CRF_PARAMS.spatial_sigma_xy, CRF_PARAMS.spatial_weight)
        crf.addPairwiseBilateral(
            CRF_PARAMS.bilateral_sigma_xy, CRF_PARAMS.bilateral_sigma_color, pixels, CRF_PARAMS.bilateral_weight
        )
        return crf.inference(ITERATIONS)

    def run_dense_crf() -> torch.Tensor:
        return dense_crf(logits.to(device), guide.to(device), CRF_PARAMS, ITERATIONS).softmax(1).cpu()

    assert np.abs(run_layer() - run_dense_crf().view(LABEL_COUNT, -1).numpy()).mean() < 1e-5
    layer_ms = measure_milliseconds([run_layer], device, 15)
    direct_ms = measure_milliseconds([run_dense_crf], device, 15)
    print(f"pydensecrf layer {layer_ms:.1f} ms; dense_crf and a softmax, from and to the host, {direct_ms:.1f} ms")


def measure_command_seconds(*arguments: object) -> float:
    start_time = time.perf_counter()
    process = subprocess.run([*CRISPSEG_COMMAND, *map(str, arguments)], check=False, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr[-1000:]
    return time.perf_counter() - start_time


def benchmark_commands(client: httpx.Client, voc_directory: Path, device: torch.device) -> None:
    """Print each command's wall time, with its startup. With a GPU, all but the first two run at the same time."""
    image_paths = list_val_images(voc_directory)[: 324 if device.type == "cuda" else 25]
    with tempfile.TemporaryDirectory() as root_name:
        root = Path(root_name)

        def make_command(name: str, *arguments: object, output_name: str = "") -> list[object]:
            return [name, *image_paths, *arguments, "--out", root / (output_name or name), "--device", device]

        print(f"crispseg --help: {measure_command_seconds('--help'):.2f} s")
        print(f"crispseg segment, {len(image_paths)} images: {measure_command_seconds(*make_command('segment')):.1f} s")
        masks = {path.stem: decode_pixels(path.read_bytes()) for path in (root / "segment").iterdir()}
        server_png = post_request(client, Request("/v1/segment", image_paths[-1].read_bytes()))
        check_agreement(masks[image_paths[-1].stem], decode_pixels(server_png), 0.99)
        (root / "scribbles").mkdir()
        for stem, mask in masks.items():
            (root / f"scribbles/{stem}.png").write_bytes(make_scribbles(mask))
        commands = {
            "segment, one image": ["segment", image_paths[0], "--out", root / "one", "--device", device],
            "segment --format cutout": make_command("segment", "--format", "cutout", output_name="cutouts"),
            "refine": make_command("refine", "--masks", root / "segment"),
            "propagate": make_command("propagate", "--scribbles", root / "scribbles", "--ignore", 0),
        }
        if device.type == "cuda":
            commands["eval, with and without the CRF"] = ["eval", voc_directory]

        def print_command_time(name: str) -> None:
            with report_failure(f"crispseg {name}"):
                print(f"crispseg {name}: {measure_command_seconds(*commands[name]):.1f} s")

        with ThreadPoolExecutor(len(commands) if device.type == "cuda" else 1) as executor:
            executor.map(print_command_time, commands)


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, help="the parts to run, in order")
    parser.add_argument("--port", type=int, help=f"the port of a running server of {MODEL}, in place of starting one")
    arguments = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    device = arguments.device
    round_count = 3 if device.type == "cuda" else 1
    print_environment(device)
    voc_jpegs = [path.read_bytes() for path in list_val_images(arguments.voc)[-4 * round_count :]]
    large_jpeg = make_large_jpeg(arguments.voc)
    groups = [ImageGroup("VOC", voc_jpegs, "auto"), ImageGroup("12 MP", [large_jpeg], NOMINAL_SIDE)]

    with (
        open_server(MODEL, device, arguments.port) as server,
        httpx.Client(base_url=f"http://{HOST}:{server.port}", timeout=300, trust_env=False) as client,
    ):
        for part in arguments.only:
            if part == "routes":
                for group in groups:
                    with report_failure(f"{group.name}: routes"):
                        benchmark_routes(client, group, round_count)
            elif part == "library":
                model = load_model(MODEL, device)
                for group in groups:
                    with report_failure(f"{group.name}: library"):
                        benchmark_library(model, client, group, round_count)
                with report_failure("pydensecrf layer"):
                    benchmark_pydensecrf_layer(arguments.voc, device)
            elif part == "windows":
                with report_failure(part):
                    benchmark_routes(client, ImageGroup("12 MP, windows", [large_jpeg], WINDOWED_SIDE), 1)
            else:
                with report_failure(part):
                    benchmark_commands(client, arguments.voc, device)
    if failed_rows:
        sys.exit(f"failed: {'; '.join(failed_rows)}")


if __name__ == "__main__":
    main()
