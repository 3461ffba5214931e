"""Starts a server, and generates load for it from several processes over loopback."""

import asyncio
import contextlib
import multiprocessing
import os
import random
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

import numpy as np
import psutil
import uvloop

HOST = "127.0.0.1"
CRISPSEG_COMMAND = [sys.executable, "-P", "-m", "crispseg.service.cli.main"]
SERVE_COMMAND = [*CRISPSEG_COMMAND, "serve"]
STARTUP_TIMEOUT = 600
WARMUP_FRACTION = 0.2  # of a measurement's duration
_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))

Sample = tuple[int, float]  # a response's status code, and its latency in seconds


def fetch_response(
    port: int, path: str, body: bytes | None = None, content_type: str = "application/octet-stream"
) -> bytes:
    """Return the body of the response to a GET, or to a POST if `body` is given."""
    request = urllib.request.Request(f"http://{HOST}:{port}{path}", body, {"Content-Type": content_type})
    with _OPENER.open(request, timeout=300) as response:
        return response.read()


@dataclass
class RunningServer:
    port: int
    pid: int
    startup_seconds: float | None  # None for a server that was already running


@contextlib.contextmanager
def run_server(command: Sequence[str], probe_path: str = "/readyz") -> Iterator[RunningServer]:
    """Run `command`, which must accept `--port`, and yield once `probe_path` succeeds.

    The log is written to a temporary file, so that logging costs what it does in production.
    """
    with socket.create_server((HOST, 0)) as listener:
        port = listener.getsockname()[1]
    start_time = time.monotonic()
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen([*command, "--port", str(port)], stdout=log, stderr=log, start_new_session=True)
        try:
            while not _is_ready(port, probe_path):
                if process.poll() is not None or time.monotonic() - start_time > STARTUP_TIMEOUT:
                    log.seek(0)
                    raise RuntimeError(f"the server didn't start:\n{log.read().decode()[-4000:]}")
                time.sleep(0.05)
            yield RunningServer(port, process.pid, time.monotonic() - start_time)
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(5)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@contextlib.contextmanager
def attach_server(port: int) -> Iterator[RunningServer]:
    """Yield the server that listens on `port`, and leave it running."""
    listeners = [item for item in psutil.net_connections("tcp") if item.status == psutil.CONN_LISTEN]
    pids = {listener.pid for listener in listeners if listener.laddr.port == port}
    assert pids, f"no process listens on port {port}"
    process = psutil.Process(min(pids))
    is_worker = "front" in process.cmdline()
    yield RunningServer(port, process.ppid() if is_worker else process.pid, None)


def open_server(model: str, device: object, port: int | None) -> contextlib.AbstractContextManager[RunningServer]:
    """Use the crispseg server on `port`, or else start one."""
    if port is not None:
        return attach_server(port)
    return run_server([*SERVE_COMMAND, "--model", model, "--device", str(device)])


def _is_ready(port: int, probe_path: str) -> bool:
    try:
        fetch_response(port, probe_path)
    except OSError:
        return False
    return True


def encode_request(
    path: str, body: bytes, content_type: str = "application/octet-stream", *extra_headers: str
) -> bytes:
    """Return the bytes of an HTTP/1.1 POST request."""
    headers = [f"Host: {HOST}", f"Content-Type: {content_type}", f"Content-Length: {len(body)}", *extra_headers]
    return "\r\n".join([f"POST {path} HTTP/1.1", *headers, "", ""]).encode() + body


async def send_request(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, request: bytes) -> tuple[int, bytes]:
    """Return the status code and the body of the response to `request`."""
    writer.write(request)
    headers = await reader.readuntil(b"\r\n\r\n")
    content_length = re.search(rb"(?i)content-length: (\d+)", headers)
    assert content_length, headers
    return int(headers[9:12]), await reader.readexactly(int(content_length[1]))


@dataclass(frozen=True)
class Workload:
    """What each client sends. Only the responses between `start_time` and `stop_time` are measured."""

    port: int
    requests: Sequence[bytes]
    start_time: float
    stop_time: float
    retry_delay: float


async def _run_client(workload: Workload) -> list[Sample]:
    reader, writer = await asyncio.open_connection(HOST, workload.port, limit=1 << 22)
    samples = []
    while (send_time := time.monotonic()) < workload.stop_time:
        status_code, _ = await send_request(reader, writer, random.choice(workload.requests))
        receive_time = time.monotonic()
        if workload.start_time <= receive_time < workload.stop_time:
            samples.append((status_code, receive_time - send_time))
        if status_code == 503:
            await asyncio.sleep(workload.retry_delay * random.uniform(0.5, 1.5))
    writer.close()
    return samples


_workload: Workload


def _set_workload(workload: Workload) -> None:
    """Run in each forked process, which inherits `workload`. A task's arguments would be pickled instead."""
    global _workload
    _workload = workload


def _run_clients(client_count: int) -> tuple[list[Sample], float]:
    """Return the samples of `client_count` concurrent clients, and this process's utilization of a core."""

    async def gather_clients() -> list[list[Sample]]:
        return await asyncio.gather(*(_run_client(_workload) for _ in range(client_count)))

    random.seed()
    start_cpu_time = time.process_time()
    start_time = time.monotonic()
    samples = [sample for client_samples in uvloop.run(gather_clients()) for sample in client_samples]
    return samples, (time.process_time() - start_cpu_time) / (time.monotonic() - start_time)


@dataclass
class LoadResult:
    """Rates are per second, and latencies are in milliseconds. The field names are the keys of `server.py --json`."""

    rate: float
    median: float
    p99: float
    refused_rate: float
    refused_p99: float
    generator_busy: float  # the highest core utilization among the load generator's processes

    def __str__(self) -> str:
        return (
            f"{self.rate:.1f} images/s, median {self.median:.2f} ms, p99 {self.p99:.1f} ms "
            f"(load generator {self.generator_busy:.0%} busy)"
        )


def measure_load(
    port: int, requests: Sequence[bytes], client_count: int, seconds: float, retry_delay: float = 1
) -> LoadResult:
    """Run closed-loop clients for a warm-up and then `seconds`. After a 503, a client waits about `retry_delay`."""
    process_count = min(client_count, max(1, os.cpu_count() // 8))
    start_time = time.monotonic() + WARMUP_FRACTION * seconds
    workload = Workload(port, requests, start_time, start_time + seconds, retry_delay)
    with ProcessPoolExecutor(process_count, multiprocessing.get_context("fork"), _set_workload, [workload]) as pool:
        client_counts = [len(clients) for clients in np.array_split(range(client_count), process_count)]
        futures = [pool.submit(_run_clients, count) for count in client_counts]
        results = [future.result() for future in futures]
    status_codes, latencies = np.array([sample for samples, _ in results for sample in samples]).T
    assert set(status_codes) <= {200, 503}, f"unexpected status codes {set(status_codes)}"
    served_latencies = 1e3 * latencies[status_codes == 200]
    refused_latencies = 1e3 * latencies[status_codes == 503]
    return LoadResult(
        rate=len(served_latencies) / seconds,
        median=np.percentile(served_latencies, 50),
        p99=np.percentile(served_latencies, 99),
        refused_rate=len(refused_latencies) / seconds,
        refused_p99=np.percentile(refused_latencies, 99) if len(refused_latencies) else 0,
        generator_busy=max(utilization for _, utilization in results),
    )
