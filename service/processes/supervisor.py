"""Starts the runner and the HTTP workers, replaces those that die or hang, and stops them in order."""

import resource
import signal
import socket
import time
from multiprocessing.connection import wait

from crispseg.service.errors import StartupError
from crispseg.service.logging_config import configure_logging, logger
from crispseg.service.processes.messages import (
    Heartbeat,
    HttpWorkerConfig,
    RunnerConfig,
    RunnerReady,
    SettingsResolved,
    StartupFailed,
)
from crispseg.service.processes.ports import create_listener, find_free_port, format_url
from crispseg.service.processes.runtime_directory import RuntimeDirectory
from crispseg.service.processes.worker_process import WorkerProcess
from crispseg.service.settings import ResolvedSettings, Settings

POLL_INTERVAL = 0.1  # seconds; the longest delay before a signal is acted on
DIRECTORY_CHECK_INTERVAL = 1
# Added to `shutdown_delay` and `request_timeout`, for the last responses to be sent.
SHUTDOWN_MARGIN = 5
# A stalled download may succeed on a new connection. A worker that hangs twice in a row stops the server.
MAX_STARTUP_ATTEMPTS = 2


def serve(settings: Settings) -> None:
    """Run the server until SIGTERM or SIGINT, then finish the accepted requests.

    Raises `StartupError` if the port is unavailable or a worker can't start, and `KeyboardInterrupt` on a second
    SIGINT.
    """
    configure_logging(settings.log_level)
    # Every client and every job takes a file descriptor, and the usual soft limit is 1,024.
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    Supervisor(settings).run()


class Supervisor:
    """The server's main process. It owns the listening sockets, so connections wait while a worker is replaced."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        # The listeners use SO_REUSEPORT, so without this check a second server would silently share the port.
        self._port = find_free_port(settings.host, settings.port)
        self._directory = RuntimeDirectory()
        self._last_directory_check_time = time.monotonic()
        self._listeners: list[socket.socket] = []
        self._workers: list[WorkerProcess] = []
        self._is_stopping = False

    def run(self) -> None:
        """Supervise the workers until a signal arrives. No process or file outlives this call."""
        for signal_number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(signal_number, self._handle_signal)
        try:
            # The number of HTTP workers depends on the device, which the runner selects. Until then, one answers.
            self._start_http_worker(0)
            self._start_runner()
            while not self._is_stopping:
                self._check_workers()
                if time.monotonic() - self._last_directory_check_time >= DIRECTORY_CHECK_INTERVAL:
                    self._restore_directory()
            self._drain_requests()
        finally:
            for worker in self._workers:
                worker.kill()
            self._directory.remove()

    def _handle_signal(self, signal_number: int, frame: object) -> None:
        if self._is_stopping and signal_number == signal.SIGINT:
            raise KeyboardInterrupt
        self._is_stopping = True

    def _get_http_workers(self) -> list[WorkerProcess]:
        return [worker for worker in self._workers if isinstance(worker.config, HttpWorkerConfig)]

    def _start_runner(self, is_replacement: bool = False, startup_attempt: int = 1) -> None:
        self._directory.remove_runner_socket()
        config = RunnerConfig(self._settings, self._directory.runner_socket_path, is_replacement)
        self._workers.append(WorkerProcess(config, self._directory.path, startup_attempt))

    def _start_http_worker(self, worker_index: int, is_replacement: bool = False, startup_attempt: int = 1) -> None:
        if worker_index == len(self._listeners):
            # Each worker has its own socket, so that the kernel distributes connections evenly.
            self._listeners.append(create_listener(self._settings.host, self._port, reuse_port=True))
        self._directory.reset_counters(worker_index)
        config = HttpWorkerConfig(
            settings=self._settings,
            runner_socket_path=self._directory.runner_socket_path,
            is_replacement=is_replacement,
            counters_path=self._directory.counters_path,
            worker_index=worker_index,
            listener_descriptor=self._listeners[worker_index].fileno(),
        )
        self._workers.append(WorkerProcess(config, self._directory.path, startup_attempt))

    def _start_replacement(self, worker: WorkerProcess, startup_attempt: int = 1) -> None:
        self._workers.remove(worker)
        if isinstance(worker.config, HttpWorkerConfig):
            self._start_http_worker(worker.config.worker_index, is_replacement=True, startup_attempt=startup_attempt)
        else:
            self._start_runner(is_replacement=True, startup_attempt=startup_attempt)

    def _check_workers(self) -> None:
        """Wait up to `POLL_INTERVAL` for messages and handle them, and replace the workers that hang."""
        readable_channels = wait([worker.channel for worker in self._workers], POLL_INTERVAL)
        for worker in list(self._workers):
            # Ctrl-C also reaches the workers, and kills one that has only just been started.
            if self._is_stopping or worker not in self._workers:
                continue
            if worker.channel in readable_channels:
                self._handle_control_message(worker)
            elif worker.is_hung():
                self._handle_hang(worker)

    def _handle_control_message(self, worker: WorkerProcess) -> None:
        match worker.receive_message():
            case None if worker.has_started:
                self._replace_worker(worker, "died")
            case None:
                worker.kill()
                self._fail_startup(f"{worker.name} died while starting, with status {worker.process.returncode}")
            case StartupFailed(reason):
                self._fail_startup(reason)
            case SettingsResolved(settings):
                self._apply_resolved_settings(settings)
            case RunnerReady(model_name, device):
                self._directory.expect_runner_socket()
                url = format_url(self._settings.host, self._port)
                logger.info(f"{model_name} is ready on {device} at {url}", extra={"url": url})
            case Heartbeat(is_healthy=False):
                self._handle_hang(worker)

    def _apply_resolved_settings(self, settings: ResolvedSettings) -> None:
        self._settings = settings
        logger.info(f"loading {', '.join(settings.get_models())} on {settings.device}")
        (first_http_worker,) = self._get_http_workers()
        first_http_worker.send_message(SettingsResolved(settings))
        for worker_index in range(1, settings.workers):
            self._start_http_worker(worker_index)

    def _handle_hang(self, worker: WorkerProcess) -> None:
        if worker.has_started:
            self._replace_worker(worker, "is hung")
            return
        cause = f"made no progress for {self._settings.startup_timeout:g} s while starting"
        if worker.startup_attempt == MAX_STARTUP_ATTEMPTS:
            raise StartupError(f"{worker.name} {cause}, {MAX_STARTUP_ATTEMPTS} times in a row (--startup-timeout)")
        self._replace_worker(worker, cause, worker.startup_attempt + 1)

    def _replace_worker(self, worker: WorkerProcess, cause: str, startup_attempt: int = 1) -> None:
        logger.error(f"{worker.name} {cause}: replacing it", extra={"pid": worker.process.pid})
        worker.kill()
        self._directory.remove_gauges(worker.process.pid)
        self._start_replacement(worker, startup_attempt)

    def _fail_startup(self, reason: str) -> None:
        """Raise `StartupError`, unless the cause was the removal of the runtime directory."""
        if not self._restore_directory():
            raise StartupError(reason)

    def _restore_directory(self) -> bool:
        """If files of the runtime directory were removed, restart every worker in a new one, and return True."""
        self._last_directory_check_time = time.monotonic()
        if self._directory.touch_files():
            return False
        logger.error(f"files in the temporary directory {self._directory.path} were removed: replacing every worker")
        for worker in self._workers:
            worker.kill()
        self._directory.remove()
        self._directory = RuntimeDirectory()
        for worker in list(self._workers):
            self._start_replacement(worker)
        return True

    def _drain_requests(self) -> None:
        """Stop accepting connections, and wait until the HTTP workers have finished their requests and exited."""
        logger.info("stopping: finishing the accepted requests")
        for listener in self._listeners:
            listener.close()
        http_workers = self._get_http_workers()
        for worker in http_workers:
            worker.request_shutdown()
        settings = self._settings
        deadline = time.monotonic() + settings.shutdown_delay + settings.request_timeout + SHUTDOWN_MARGIN
        while time.monotonic() < deadline:
            for worker in self._workers:
                worker.discard_messages()
            # A worker that hasn't started has no requests, and may be hung.
            if not any(worker.has_started and worker.process.poll() is None for worker in http_workers):
                return
            time.sleep(POLL_INTERVAL)
