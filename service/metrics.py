"""Prometheus metrics. The processes of one server share them through PROMETHEUS_MULTIPROC_DIR."""

import os
from functools import cache

from prometheus_client import REGISTRY, CollectorRegistry, Counter, Gauge, Histogram, generate_latest, multiprocess

# The `model` label of a request that uses no model. Prometheus treats an empty label as absent.
NO_MODEL = ""

REQUESTS = Counter("crispseg_requests", "Responses sent.", ["route", "status", "model"])
STAGE_SECONDS = Histogram(
    "crispseg_stage_seconds",
    "Time that a request spends in upload, decode, queue, compute and encode, and in total.",
    ["stage", "model"],
    buckets=(0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60),
)
QUEUE_DEPTH = Gauge("crispseg_queue_depth", "Requests waiting for a batch.", multiprocess_mode="livesum")
BATCH_SIZE = Histogram(
    "crispseg_batch_size", "Number of images in a batch.", ["model"], buckets=(1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64)
)
DROPPED = Counter("crispseg_dropped", "Expired or canceled requests that were dropped before or during compute.")
SPLITS = Counter("crispseg_batch_splits", "Batches that failed, and were retried in halves.")
RESTARTS = Counter("crispseg_restarts", "Worker processes that were replaced.", ["role"])
READY = Gauge("crispseg_ready", "1 while the model is warmed up and able to serve.", multiprocess_mode="livemax")
DEVICE_MEMORY = Gauge(
    "crispseg_device_memory_bytes",
    "GPU memory that PyTorch has allocated, and reserved.",
    ["kind"],
    multiprocess_mode="livesum",
)


@cache
def get_stage_histogram(stage: str, model: str | None) -> Histogram:
    """Return the series of `STAGE_SECONDS` for `stage` and the name of a served `model`, if there is one."""
    return STAGE_SECONDS.labels(stage, model or NO_MODEL)


def render_metrics() -> bytes:
    """Return the metrics of all of the server's processes, in Prometheus's text format."""
    if "PROMETHEUS_MULTIPROC_DIR" not in os.environ:
        return generate_latest(REGISTRY)
    registry = CollectorRegistry()
    multiprocess.MultiProcessCollector(registry)
    return generate_latest(registry)
