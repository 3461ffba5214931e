"""Servers that never become ready."""

import signal
import subprocess

import psutil
import pytest

from crispseg.service.processes.ports import create_listener, find_free_port, format_url

from helpers.server import CRISPSEG_COMMAND, TOY_MODEL, get_error_message, make_environment, start_server, wait_until


def get_startup_error(*arguments, **variables):
    """Run `crispseg serve`, which must fail, and return the single line that it prints."""
    command = [*CRISPSEG_COMMAND, "serve", "--port", "0", "--model", TOY_MODEL, "--log-level", "error", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, env=make_environment(**variables), timeout=120)
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    return line


def suspend_next_worker(server, role, previous_workers=()):
    """Suspend the next worker of `role` while it is still importing its modules, and return it."""
    (worker,) = wait_until(lambda: set(server.find_workers(role)) - set(previous_workers))
    worker.suspend()
    return worker


@pytest.fixture
def loading_server():
    """A server whose HTTP worker is up, and whose runner never selects a device."""
    port = find_free_port("127.0.0.1", 0)
    with start_server(port=port) as server:
        server.base_url = format_url("127.0.0.1", port)
        suspend_next_worker(server, "runner")
        assert server.get("/healthz").status_code == 200
        yield server


def test_serve_is_live_but_not_ready_before_the_runner_starts(loading_server):
    assert "loading" in get_error_message(loading_server.get("/readyz"), 503)
    assert "loading" in get_error_message(loading_server.segment(b"image"), 503)


def test_sigterm_stops_server_whose_runner_hangs_while_loading(loading_server):
    loading_server.process.terminate()
    assert loading_server.process.wait(60) == 0


def test_second_sigint_does_not_wait_for_the_workers(loading_server):
    server = loading_server
    workers = psutil.Process(server.process.pid).children()
    (http_worker,) = server.find_workers("front")
    http_worker.suspend()
    server.process.send_signal(signal.SIGINT)
    wait_until(lambda: "stopping" in server.log.read_text())
    server.process.send_signal(signal.SIGINT)
    assert server.process.wait(60) == 130
    assert not any(worker.is_running() for worker in workers)


@pytest.mark.parametrize(("role", "name"), [("runner", "the runner"), ("front", "HTTP worker 0")])
def test_supervisor_exits_if_worker_hangs_twice_while_starting(role, name):
    with start_server(startup_timeout=2) as server:
        first_worker = suspend_next_worker(server, role)
        suspend_next_worker(server, role, [first_worker])
        assert server.process.wait(60) == 1
        assert f"{name} made no progress for 2 s while starting, 2 times" in server.log.read_text().splitlines()[-1]


def test_serve_rejects_port_of_another_server():
    with create_listener("127.0.0.1", 0, reuse_port=True) as listener:
        port = listener.getsockname()[1]
        assert f"can't listen on 127.0.0.1 port {port}" in get_startup_error("--port", str(port))


def test_serve_rejects_missing_gpu():
    assert "no such GPU" in get_startup_error("--device", "cuda", CUDA_VISIBLE_DEVICES="")


def test_serve_rejects_corrupt_model(tmp_path):
    (tmp_path / "model.json").write_text('{"architecture": "dinov2s-fcn", "classes": ["a", "b"]}')
    (tmp_path / "weights.safetensors").write_bytes(b"junk")
    assert f"can't load the model {tmp_path}" in get_startup_error("--model", str(tmp_path))


def test_serve_names_the_download_command_when_offline(tmp_path):
    line = get_startup_error("--model", "dinov2s-fcn", HF_HOME=str(tmp_path), HF_HUB_OFFLINE="1")
    assert "hf download facebook/dinov2-small" in line


def test_serve_rejects_invalid_setting():
    assert "CRISPSEG_MAX_QUEUE" in get_startup_error(CRISPSEG_MAX_QUEUE="many")
