"""Sends a bounded number of mixed requests, checks every response, and prints the server's memory use.

The images are crops of random sizes, so a mask of the wrong size would be another request's. 5% of the requests are
corrupt, and the client disconnects during another 5%.
"""

import asyncio
import random
import re
import struct
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import psutil
import uvloop
from common import create_parser, encode_image, list_val_images, print_environment
from load import HOST, RunningServer, encode_request, fetch_response, open_server, send_request
from PIL import Image

REPORT_COUNT = 5
MAX_DISTINCT_IMAGES = 3000
DISCONNECT_FRACTION = 0.05
CORRUPT_FRACTION = 0.05
TIMEOUT = 3600

Upload = tuple[bytes, tuple[int, int]]  # a JPEG, and its width and height


def make_uploads(voc_directory: Path, count: int) -> list[Upload]:
    """Return random crops of val images. One in 50 is upsampled to a side of 600 to 2500 pixels."""
    sources = [Image.open(path).convert("RGB") for path in list_val_images(voc_directory)[:100]]
    uploads = []
    for index in range(count):
        image = random.choice(sources)
        image = image.crop((0, 0, random.randint(1, image.width), random.randint(1, image.height)))
        if index % 50 == 0:
            image = image.resize((random.randint(600, 2500), random.randint(600, 2500)))
        uploads.append((encode_image(image, "JPEG"), image.size))
    return uploads


async def run_client(port: int, uploads: list[Upload], request_indices: Iterator[int], outcomes: Counter[str]) -> None:
    """Send a request for each index taken from the shared `request_indices`, and count the results in `outcomes`."""
    reader, writer = await asyncio.open_connection(HOST, port)
    for _ in request_indices:
        body, expected_size = random.choice(uploads)
        random_value = random.random()
        if random_value < DISCONNECT_FRACTION:
            sent_length = random.choice([None, len(body) // 2])
            writer.write(encode_request("/v1/segment", body)[:sent_length])
            await asyncio.sleep(random.random() / 100)
            writer.close()
            reader, writer = await asyncio.open_connection(HOST, port)
            outcomes["disconnected"] += 1
            continue
        expected_status_codes = {200, 503}
        if random_value < DISCONNECT_FRACTION + CORRUPT_FRACTION:
            body = random.choice([body[: len(body) // 2], random.randbytes(999), b""])
            expected_status_codes = {400, 415, 503}
        status_code, response = await send_request(reader, writer, encode_request("/v1/segment", body))
        assert status_code in expected_status_codes, (status_code, response[:200])
        if status_code == 200:
            png_size = struct.unpack(">II", response[16:24])
            assert png_size == expected_size, "the mask is another request's"
        outcomes[str(status_code)] += 1
    writer.close()


def measure_private_memory(server: RunningServer, role: str) -> int:
    """Return the total unique set size, in bytes, of the server's processes with `role`."""
    processes = [child for child in psutil.Process(server.pid).children() if role in child.cmdline()]
    assert processes, f"no process has the role {role}"
    return sum(process.memory_full_info().uss for process in processes)


def format_memory_use(server: RunningServer) -> str:
    metrics = fetch_response(server.port, "/metrics").decode()
    assert "crispseg_restarts_total{" not in metrics, "a process was restarted"
    worker_bytes = measure_private_memory(server, "front")
    runner_bytes = measure_private_memory(server, "runner")
    device_bytes = float(re.findall(r'device_memory_bytes\{kind="reserved"\} (\S+)', metrics)[0])
    return (
        f"HTTP workers {worker_bytes / 1e6:.0f} MB, runner {runner_bytes / 1e6:.0f} MB, "
        f"device {device_bytes / 1e6:.0f} MB"
    )


async def run_soak_test(server: RunningServer, voc_directory: Path, request_count: int, client_count: int) -> None:
    uploads = make_uploads(voc_directory, min(request_count, MAX_DISTINCT_IMAGES))
    outcomes: Counter[str] = Counter()
    for _ in range(REPORT_COUNT):
        request_indices = iter(range(request_count // REPORT_COUNT))
        clients = [run_client(server.port, uploads, request_indices, outcomes) for _ in range(client_count)]
        await asyncio.gather(*clients)
        print(f"{outcomes.total()} requests {dict(outcomes)}: {format_memory_use(server)}", flush=True)


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--requests", type=int, default=1000, help="total number of requests")
    parser.add_argument("--clients", type=int, default=8, help="number of concurrent clients")
    parser.add_argument("--model", default="dinov2s-fcn")
    parser.add_argument("--port", type=int, help="the port of a running server, in place of starting one")
    arguments = parser.parse_args()
    print_environment(arguments.device)
    random.seed(0)
    with open_server(arguments.model, arguments.device, arguments.port) as server:
        soak_test = run_soak_test(server, arguments.voc, arguments.requests, arguments.clients)
        uvloop.run(asyncio.wait_for(soak_test, TIMEOUT))


if __name__ == "__main__":
    main()
