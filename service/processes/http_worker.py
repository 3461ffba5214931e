"""An HTTP worker process: decodes requests and encodes responses. It never imports PyTorch."""

import asyncio
import gc
import socket
from contextlib import suppress
from multiprocessing.connection import Connection

import uvloop

from crispseg.service.engine.client import IpcEngineClient
from crispseg.service.http.admission import AdmissionController, open_shared_counters
from crispseg.service.http.handler import RequestHandler
from crispseg.service.http.server import serve_http
from crispseg.service.processes.allocators import start_heap_trimming
from crispseg.service.processes.codec_warmup import warm_up_codecs
from crispseg.service.processes.messages import HEARTBEAT_INTERVAL, Heartbeat, HttpWorkerConfig, SettingsResolved
from crispseg.service.settings import ResolvedSettings


def run_http_worker(channel: Connection, config: HttpWorkerConfig) -> None:
    """Serve HTTP until the supervisor closes the control channel `channel`, then finish the accepted requests."""
    start_heap_trimming()
    gc.freeze()  # or each full collection would pause to traverse every imported object
    uvloop.run(_HttpWorker(channel, config).serve())


class _HttpWorker:
    def __init__(self, channel: Connection, config: HttpWorkerConfig) -> None:
        self._channel = channel
        self._config = config
        self._counters = open_shared_counters(config.counters_path)
        self._shutdown_requested = asyncio.Event()

    async def serve(self) -> None:
        loop = asyncio.get_running_loop()
        handler: asyncio.Future[RequestHandler] = loop.create_future()
        if isinstance(self._config.settings, ResolvedSettings):
            warm_up_codecs(self._config.settings)  # connections wait in the listener
            handler.set_result(self._create_handler(self._config.settings))
        else:  # this worker answers probes meanwhile
            loop.run_in_executor(None, warm_up_codecs, self._config.settings)
        loop.add_reader(self._channel.fileno(), self._handle_control_message, handler)
        self._send_heartbeat()
        listener = socket.socket(fileno=self._config.listener_descriptor)
        await serve_http(self._config.settings, handler, listener, self._shutdown_requested)

    def _create_handler(self, settings: ResolvedSettings) -> RequestHandler:
        engine_client = IpcEngineClient(self._config.runner_socket_path)
        admission_controller = AdmissionController(self._counters, self._config.worker_index, settings)
        return RequestHandler(settings, engine_client, admission_controller)

    def _handle_control_message(self, handler: asyncio.Future[RequestHandler]) -> None:
        try:
            message: SettingsResolved = self._channel.recv()
        except (EOFError, OSError):  # the supervisor requested a shutdown, or died
            asyncio.get_running_loop().remove_reader(self._channel.fileno())
            self._shutdown_requested.set()
        else:
            asyncio.get_running_loop().run_in_executor(None, warm_up_codecs, message.settings)
            handler.set_result(self._create_handler(message.settings))

    def _send_heartbeat(self) -> None:
        """Runs on the event loop, so that the heartbeats stop if the loop is blocked."""
        with suppress(OSError):
            self._channel.send(Heartbeat())
        asyncio.get_running_loop().call_later(HEARTBEAT_INTERVAL, self._send_heartbeat)
