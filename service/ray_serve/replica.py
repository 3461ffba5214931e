"""The deployment that serves requests."""

from fastapi import FastAPI, Response
from fastapi.routing import APIRoute
from prometheus_client import CONTENT_TYPE_LATEST, REGISTRY
from ray import serve
from ray.serve.handle import DeploymentHandle

from crispseg.service.engine.client import InProcessEngineClient
from crispseg.service.http.admission import AdmissionController
from crispseg.service.http.app import create_app
from crispseg.service.http.handler import RequestHandler
from crispseg.service.logging_config import configure_logging, logger
from crispseg.service.processes.allocators import start_heap_trimming
from crispseg.service.processes.codec_warmup import warm_up_codecs
from crispseg.service.processes.startup_monitor import run_startup_watchdog
from crispseg.service.settings import Settings


class Replica:
    """A runner and the HTTP application, in one process. `metrics_aggregator` is a `MetricsAggregator`'s handle."""

    def __init__(self, settings: Settings, metrics_aggregator: DeploymentHandle) -> None:
        configure_logging(settings.log_level)
        self._replica_id = serve.get_replica_context().replica_id.unique_id
        self._metrics_aggregator = metrics_aggregator
        # Ray waits for a constructor indefinitely, but it replaces a replica that dies.
        with run_startup_watchdog(settings.startup_timeout):
            # These import PyTorch, which the launcher doesn't need, and which may hang too.
            from crispseg.service.processes.startup import start_runner
            from crispseg.service.settings_resolution import resolve_settings

            self._settings = resolve_settings(settings)
            self._runner = start_runner(self._settings)
            warm_up_codecs(self._settings)
        start_heap_trimming()
        logger.info(f"replica {self._replica_id} is ready on {self._settings.device}")

    def __serve_build_asgi_app__(self) -> FastAPI:
        """Return the application. `serve.ingress()` calls this once, after the constructor."""
        admission_controller = AdmissionController.for_single_worker(self._settings)
        handler = RequestHandler(self._settings, InProcessEngineClient(self._runner), admission_controller)
        # A rejected upload that is being drained counts toward Ray's max_ongoing_requests, which probes need too.
        app = create_app(self._settings, lambda: handler, max_drained_requests=self._settings.max_queue)
        app.router.routes.insert(0, APIRoute("/metrics", self._get_metrics, include_in_schema=False))
        return app

    async def _get_metrics(self) -> Response:
        families = list(REGISTRY.collect())
        content = await self._metrics_aggregator.render_metrics.remote(self._replica_id, families)
        return Response(content, media_type=CONTENT_TYPE_LATEST)

    async def check_health(self) -> None:
        """Report this replica's metrics. Ray calls this periodically, and replaces the replica if it raises."""
        if not self._runner.is_healthy():
            raise RuntimeError("the runner is hung")
        # Not awaited, since the aggregator may be restarting.
        self._metrics_aggregator.report_metrics.remote(self._replica_id, list(REGISTRY.collect()))
