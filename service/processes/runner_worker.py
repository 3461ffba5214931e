"""The runner process: owns the model and its device, and runs the HTTP workers' jobs."""

from multiprocessing.connection import Connection

from crispseg.models.errors import CrispsegError
from crispseg.service.engine.runner import Runner
from crispseg.service.errors import StartupError
from crispseg.service.processes.messages import (
    HEARTBEAT_INTERVAL,
    Heartbeat,
    RunnerConfig,
    RunnerReady,
    SettingsResolved,
    StartupFailed,
)
from crispseg.service.processes.startup import start_runner
from crispseg.service.settings import ResolvedSettings
from crispseg.service.settings_resolution import resolve_settings


def run_runner_worker(channel: Connection, config: RunnerConfig) -> None:
    """Start the runner, and send heartbeats on the control channel `channel` until the supervisor closes it."""
    try:
        runner = _start_listening_runner(channel, config)
    except CrispsegError as error:
        channel.send(StartupFailed(str(error)))
        return
    channel.send(RunnerReady(runner.models[0].name, runner.models[0].device))
    while not channel.poll(HEARTBEAT_INTERVAL):
        channel.send(Heartbeat(runner.is_healthy()))


def _start_listening_runner(channel: Connection, config: RunnerConfig) -> Runner:
    settings = config.settings
    if not isinstance(settings, ResolvedSettings):
        settings = resolve_settings(settings)
        channel.send(SettingsResolved(settings))
    runner = start_runner(settings)
    try:
        runner.listen(config.runner_socket_path)
    except OSError as error:
        raise StartupError(f"can't listen on {config.runner_socket_path}: {error}; set another TMPDIR") from None
    return runner
