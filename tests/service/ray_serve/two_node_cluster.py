"""Tests of `crispseg serve-ray` on two local Ray nodes. test_ray.py runs this file in a network namespace.

The tests share one cluster and run in order: the last ones stop the server, and inspect what it left.
"""

import secrets
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil
import pytest

from crispseg.service.ray_serve.launcher import LOCAL_CLUSTER_VARIABLES

from helpers import toy
from helpers.faults import SCENE_MASK, SCENE_PNG
from helpers.server import (
    CRISPSEG_COMMAND,
    REVERSED_TOY_MODEL,
    TOY_MODEL,
    ServerClient,
    decode_mask,
    get_error_message,
    make_environment,
    make_solid_image,
    wait_until,
)

API_KEY = "a-key-that-no-log-may-contain"
CLIENT_COUNT = 3
CLUSTER_PROGRAM = """
import sys
from ray.cluster_utils import Cluster
from crispseg.service.ray_serve.private_api import disable_dashboard_process

cluster = Cluster()
with disable_dashboard_process():
    for _ in range(2):
        cluster.add_node(num_cpus=1, num_gpus=0, node_ip_address="127.0.0.1", include_dashboard=False)
print("address", cluster.address, flush=True)
sys.stdin.read()
cluster.shutdown()
"""


@pytest.fixture(scope="module")
def directory():
    with tempfile.TemporaryDirectory(dir="/tmp") as name:  # a Unix socket's path is limited to about 100 bytes
        yield Path(name)


@pytest.fixture(scope="module")
def environment(directory):
    active_interfaces = [name for name, statistics in psutil.net_if_stats().items() if statistics.isup]
    assert active_interfaces == ["lo"], "run test_ray.py, which isolates these tests in a network namespace"
    return make_environment(
        **LOCAL_CLUSTER_VARIABLES,
        RAY_TMPDIR=str(directory),
        TMPDIR=str(directory),
        RAY_AUTH_TOKEN=secrets.token_hex(),  # or Ray saves one in ~/.ray
    )


@pytest.fixture(scope="module")
def cluster(environment):
    command = [sys.executable, "-P", "-c", CLUSTER_PROGRAM]
    with psutil.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield process


@pytest.fixture(scope="module")
def server(cluster, directory, environment):
    address = next(line.split()[1] for line in cluster.stdout if line.startswith("address"))
    command = [*CRISPSEG_COMMAND, "serve-ray", "--address", address, "--min-replicas", "2", "--port", "0"]
    command += ["--model", TOY_MODEL, "--max-labels", "8", "--max-queue", str(CLIENT_COUNT), "--max-batch", "2"]
    command += ["--model", REVERSED_TOY_MODEL]
    log = directory / "log"
    with log.open("w") as log_file:
        server_environment = environment | {"CRISPSEG_API_KEY": API_KEY}
        process = subprocess.Popen(command, stdout=log_file, stderr=log_file, env=server_environment)
    try:
        with ServerClient(process, log, directory) as client:
            client.wait_until_ready()
            client.headers["Authorization"] = f"Bearer {API_KEY}"
            yield client
    finally:
        process.kill()
        process.wait()
        print(*(line for line in log.read_text().splitlines() if '"request"' not in line), sep="\n")


def find_replicas(cluster):
    replicas = []
    for process in cluster.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if "".join(process.cmdline()).startswith("ray::ServeReplica:crispseg:Replica"):
                replicas.append(process)
    return replicas


def get_serving_replica_ids(server):
    """Return the ids of the replicas that have returned a mask."""
    samples = server.get_metric_samples("requests_total", route="/v1/segment", status="200")
    return {sample.labels["replica"] for sample in samples}


@contextmanager
def generate_load(server):
    """Send requests from `CLIENT_COUNT` threads, and yield the growing list of their status codes."""
    status_codes = []
    stop_requested = threading.Event()

    def send_requests():
        while not stop_requested.wait(0.3):  # a replica that is starting needs the CPU
            try:
                status_codes.append(server.segment(SCENE_PNG).status_code)
            except httpx.RemoteProtocolError:  # the replica died in the middle of its response
                status_codes.append(None)

    with ThreadPoolExecutor(CLIENT_COUNT) as thread_pool:
        futures = [thread_pool.submit(send_requests) for _ in range(CLIENT_COUNT)]
        try:
            yield status_codes
        finally:
            stop_requested.set()
    for future in futures:
        future.result()


def test_replica_requires_api_key_except_for_probes_and_page(server):
    with httpx.Client(base_url=server.base_url, trust_env=False, timeout=60) as client:
        assert "API key" in get_error_message(client.post("/v1/segment", content=SCENE_PNG), 401)
        assert client.get("/readyz").status_code == 200
        assert client.get("/").status_code == 200


def test_serve_ray_selects_model(server):
    mask = decode_mask(server.segment(SCENE_PNG, model=REVERSED_TOY_MODEL))
    assert (mask == len(toy.COLORS) - 1 - SCENE_MASK).all()
    wait_until(lambda: server.get_metric("requests_total", model=REVERSED_TOY_MODEL, status="200") == 1)


def test_replica_answers_client_that_sends_its_whole_body_first(server):
    assert server.post_with_urllib(bytes(30_000_000), "wrong")[0] == 401
    assert server.post_with_urllib(SCENE_PNG, API_KEY)[0] == 200


def test_replica_returns_mask(server):
    assert (decode_mask(server.segment(SCENE_PNG)) == SCENE_MASK).mean() > 0.99


def test_replica_rejects_http2_upgrade_offer(server):
    headers = {"Connection": "Upgrade", "Upgrade": "h2c"}
    assert "HTTP/1.1" in get_error_message(server.post("/v1/segment", content=SCENE_PNG, headers=headers), 400)


def test_replica_applies_limits(server):
    assert "limit" in get_error_message(server.segment(SCENE_PNG, iterations=999), 422)
    assert server.get("/v1/models").json()["limits"]["max_labels"] == 8


def test_replicas_on_both_nodes_get_requests(server, cluster):
    raylet_pids = {replica.ppid() for replica in find_replicas(cluster)}
    assert len(raylet_pids) == 2
    with generate_load(server) as status_codes:
        wait_until(lambda: len(status_codes) >= 6 and len(get_serving_replica_ids(server)) == 2)
    assert set(status_codes) == {200}


def test_killed_replica_is_replaced_under_load(server, cluster):
    original_replica_ids = get_serving_replica_ids(server)
    with generate_load(server) as status_codes:
        wait_until(lambda: status_codes)
        find_replicas(cluster)[0].kill()
        count_at_kill = len(status_codes)
        wait_until(lambda: status_codes[count_at_kill:].count(200) >= 20)
        wait_until(lambda: get_serving_replica_ids(server) - original_replica_ids, 180)
    failure_count = len(status_codes) - status_codes.count(200)
    assert failure_count <= CLIENT_COUNT  # the requests that the replica held


def test_overload_is_rejected_with_503(server):
    request_count = 64  # more than the replicas and Ray's queue hold together
    slow_image = make_solid_image(toy.SLOW)
    with ThreadPoolExecutor(request_count) as thread_pool:
        responses = list(thread_pool.map(server.segment, [slow_image] * request_count))
    assert {response.status_code for response in responses} == {200, 503}
    assert server.segment(SCENE_PNG).status_code == 200


def test_sigterm_finishes_accepted_request_and_stops_replicas(server, cluster):
    # The upload count falls when the killed replica's metrics expire, so wait for that first.
    wait_until(lambda: len(get_serving_replica_ids(server)) == 2)
    with ThreadPoolExecutor(1) as thread_pool:
        upload_count = server.get_metric("stage_seconds_count", stage="upload")
        slow_response = thread_pool.submit(server.segment, make_solid_image(toy.SLOW))
        wait_until(lambda: server.get_metric("stage_seconds_count", stage="upload") > upload_count)
        server.process.terminate()
        assert slow_response.result().status_code == 200
    assert server.process.wait(60) == 0
    wait_until(lambda: not find_replicas(cluster))


def test_replicas_use_no_temporary_directory(server, directory):
    assert not list(directory.glob("crispseg-*"))


def test_api_key_is_in_no_log(server, directory):
    paths = [path for path in directory.rglob("*") if path.is_file()]
    assert server.log in paths
    assert [path for path in paths if API_KEY.encode() in path.read_bytes()] == []
