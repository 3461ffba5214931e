"""Runs the real server, and builds requests for it."""

import io
import json
import os
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import numpy as np
import psutil
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from helpers import toy

CRISPSEG_COMMAND = [sys.executable, "-P", "-m", "crispseg.service.cli.main"]
TOY_MODEL = "helpers.toy:create_network"
REVERSED_TOY_MODEL = "helpers.toy:create_reversed_network"
READY_TIMEOUT = 600  # seconds; enough to compile every kernel


def make_environment(**variables):
    """Return this process's environment plus `variables`, with `helpers` importable."""
    import_paths = [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, import_paths)), **variables}


def wait_until(condition, seconds=60):
    """Poll `condition` until it returns a true value, and return that."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition was still false after {seconds} s"
        time.sleep(0.02)
    return result


class ServerClient(httpx.Client):
    """An HTTP client of the server `process`, which logs to the file `log` and has `temporary_directory` as TMPDIR."""

    def __init__(self, process, log, temporary_directory):
        self.process = process
        self.log = log
        self.temporary_directory = temporary_directory
        # When httpx closes a surplus connection, another thread may just have taken it.
        limits = httpx.Limits(max_keepalive_connections=None, keepalive_expiry=None)
        super().__init__(timeout=120, trust_env=False, limits=limits)

    def wait_until_ready(self):
        """Wait until the server logs its URL, and use that as `base_url`."""

        def find_logged_urls():
            assert self.process.poll() is None, self.log.read_text()
            return [record["url"] for record in self.read_log_records() if "url" in record]

        self.base_url = wait_until(find_logged_urls, READY_TIMEOUT)[0]

    def read_log_records(self):
        lines = self.log.read_text().splitlines()
        return [json.loads(line) for line in lines if line.startswith("{") and line.endswith("}")]

    def find_workers(self, role):
        """Return the worker processes whose role is `role`: "runner" or "front"."""
        workers = []
        for child in psutil.Process(self.process.pid).children():
            with suppress(psutil.NoSuchProcess):
                if role in child.cmdline():
                    workers.append(child)
        return workers

    def get_metric_samples(self, name, **labels):
        """Return the samples of the metric `crispseg_{name}` that have `labels`."""
        families = text_string_to_metric_families(self.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples if sample.name == f"crispseg_{name}"]
        return [sample for sample in samples if labels.items() <= sample.labels.items()]

    def get_metric(self, name, **labels):
        return sum(sample.value for sample in self.get_metric_samples(name, **labels))

    def segment(self, body, **parameters):
        return self.post("/v1/segment", content=body, params=parameters)

    def refine(self, image, parameters=None, **fields):
        return self.post("/v1/refine", files={"image": image, **fields}, params=parameters)

    def post_with_urllib(self, body, key):
        """Return the status code and body. urllib sends `Connection: close`, and all of `body` before it reads."""
        request = urllib.request.Request(f"{self.base_url}/v1/segment", body, {"Authorization": f"Bearer {key}"})
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with opener.open(request, timeout=30) as response:
                return response.status, response.read()
        except urllib.error.HTTPError as error:
            return error.status, error.read()


@contextmanager
def start_server(model=TOY_MODEL, **settings):
    """Start `crispseg serve` with `settings` as CRISPSEG_* variables, and yield its client at once.

    `model` may be a list of models.
    """
    options = [f"--model={name}" for name in ([model] if isinstance(model, str) else model)]
    settings = {"workers": 1, "port": 0} | settings
    variables = {f"CRISPSEG_{name.upper()}": str(value) for name, value in settings.items()}
    with tempfile.TemporaryDirectory() as directory:
        log = Path(directory, "log")
        temporary_directory = Path(directory, "tmp")
        temporary_directory.mkdir()
        environment = make_environment(TMPDIR=str(temporary_directory), **variables)
        with log.open("w") as log_file:
            process = subprocess.Popen([*CRISPSEG_COMMAND, "serve", *options], stderr=log_file, env=environment)
        try:
            with ServerClient(process, log, temporary_directory) as server:
                yield server
        finally:
            process.terminate()
            process.wait(60)


@contextmanager
def run_server(model=TOY_MODEL, **settings):
    """Like `start_server`, but yield once the server is ready."""
    with start_server(model, **settings) as server:
        server.wait_until_ready()
        yield server


def encode_image(image, format="PNG", **options):
    file = io.BytesIO()
    if isinstance(image, np.ndarray):
        image = Image.fromarray(image)
    image.save(file, format, **options)
    return file.getvalue()


def encode_array(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def make_solid_image(color, size=(64, 48)):
    return encode_image(Image.new("RGB", size, color))


def make_scene(height=120, width=160):
    """Return the pixels of an asymmetric image for the toy network, and its expected mask."""
    mask = np.zeros((height, width), np.uint8)
    mask[height // 8 : height // 2, width // 8 : width // 2] = 1
    mask[height * 5 // 8 :, width // 4 :] = 3
    colors = np.array(list(toy.COLORS.values()), np.uint8)
    return colors[mask], mask


def decode_mask(response):
    assert response.status_code == 200, response.text
    return np.array(Image.open(io.BytesIO(response.content)))


def get_error_message(response, status_code):
    assert response.status_code == status_code, response.content[:300]
    return response.json()["error"]
