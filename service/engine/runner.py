"""The engine's entry point: owns the models and their device, and accepts jobs in-process or over a Unix socket."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from crispseg.models.errors import ModelError
from crispseg.models.imaging.baseline_jpeg import BaselineJpeg
from crispseg.models.inference.batching import BatchLimits
from crispseg.models.inference.jobs import Job, Result
from crispseg.models.inference.refiner import Refiner
from crispseg.models.inference.segmenter import Segmenter
from crispseg.models.inference.warmup import start_cpu_compilation, warm_up
from crispseg.models.loading import load_model
from crispseg.service import metrics
from crispseg.service.engine.failures import translate_file_error, translate_server_error
from crispseg.service.engine.image_decoder import ImageDecoder
from crispseg.service.engine.jpeg_warmup import warm_up_jpeg_decoder
from crispseg.service.engine.pinned_memory import allocate_pinned_buffer, copy_job_to_pinned_memory
from crispseg.service.engine.scheduler import Scheduler
from crispseg.service.ipc.framing import allocate_pageable_buffer
from crispseg.service.ipc.messages import ModelInfo, ModelInfoRequest, Request
from crispseg.service.ipc.server import IpcServer
from crispseg.service.settings import ResolvedSettings


class Runner:
    """Runs jobs on one device. Create it with `create_server_runner` or `create_file_runner`."""

    def __init__(
        self,
        settings: ResolvedSettings,
        segmenters: Sequence[Segmenter],
        translate_error: Callable[[Exception], Exception],
        timeout: float | None,
    ) -> None:
        """Start a `Scheduler` with the limits in `settings`. It describes the other arguments."""
        self._device = torch.device(settings.device)
        self._is_cuda = self._device.type == "cuda"
        self._hang_timeout = settings.hang_timeout
        self._ipc_thread: threading.Thread | None = None
        self.models = [_describe_model(segmenter, settings.device) for segmenter in segmenters]
        for segmenter in segmenters:
            segmenter.window_batch_size = settings.max_batch
        self._image_decoder = ImageDecoder(self._device)
        self._scheduler = Scheduler(
            segmenters,
            Refiner(self._device),
            translate_error,
            limits=BatchLimits(settings.max_batch, settings.max_batch_bytes),
            max_queue=settings.max_queue,
            max_job_bytes=settings.max_job_bytes,
            timeout=timeout,
        )

    def submit(self, job: Job) -> Future[Result]:
        """Queue `job` without blocking, and return a future for its result. Cancelling the future stops the job."""
        return self._scheduler.submit(job)

    def submit_jpeg(self, jpeg: BaselineJpeg) -> Future[np.ndarray]:
        """As `ImageDecoder.submit`."""
        return self._image_decoder.submit(jpeg)

    def pin_job(self, job: Job) -> Job:
        """Return `job` with its arrays in pinned memory if the device is a GPU, as they arrive over the socket."""
        if not self._is_cuda:
            return job
        with torch.cuda.device(self._device):
            return copy_job_to_pinned_memory(job)

    def listen(self, socket_path: Path) -> None:
        """Start a thread that serves `IpcEngineClient`s at `socket_path`."""
        allocate_buffer = allocate_pinned_buffer if self._is_cuda else allocate_pageable_buffer
        server = IpcServer(socket_path, self._handle_request, allocate_buffer)
        self._ipc_thread = threading.Thread(target=self._run_ipc_server, args=[server], daemon=True)
        self._ipc_thread.start()

    def is_healthy(self) -> bool:
        """Return whether the socket is served and no batch has stalled for `hang_timeout`. Update the memory gauges."""
        memory_stats = torch.cuda.memory_stats(self._device) if self._is_cuda else {}
        for kind in ("allocated", "reserved"):
            metrics.DEVICE_MEMORY.labels(kind).set(memory_stats.get(f"{kind}_bytes.all.current", 0))
        if self._ipc_thread is not None and not self._ipc_thread.is_alive():
            return False
        return self._scheduler.get_stall_seconds() < self._hang_timeout

    def _run_ipc_server(self, server: IpcServer) -> None:
        if self._is_cuda:
            torch.cuda.set_device(self._device)  # for `allocate_pinned_buffer`
        server.serve_forever()

    def _handle_request(self, request: Request) -> Future[Any]:
        if isinstance(request, BaselineJpeg):
            return self.submit_jpeg(request)
        if not isinstance(request, ModelInfoRequest):
            return self._scheduler.submit(request)
        future = Future[list[ModelInfo]]()
        future.set_result(self.models)
        return future


def _describe_model(segmenter: Segmenter, device: str) -> ModelInfo:
    return ModelInfo(
        segmenter.name,
        segmenter.classes,
        device,
        segmenter.crf.iterations,
        segmenter.colors,
        segmenter.network.pixel_scale,
    )


def _load_segmenters(sources: Sequence[str], settings: ResolvedSettings) -> list[Segmenter]:
    segmenters = []
    sources_by_name: dict[str, str] = {}
    for source in sources:
        segmenter = load_model(source, settings.device, settings.crf_side, settings.max_windows)
        if segmenter.name in sources_by_name:
            raise ModelError(
                f"the models {sources_by_name[segmenter.name]} and {source} have the same name {segmenter.name!r}: "
                "rename or omit one"
            )
        sources_by_name[segmenter.name] = source
        segmenters.append(segmenter)
    return segmenters


def create_server_runner(settings: ResolvedSettings) -> Runner:
    """Load and warm up the models, and return a runner that refuses jobs that can't finish in `request_timeout`.

    Raises:
        ModelError: If a model can't be loaded, or two have the same name.
    """
    segmenters = _load_segmenters(settings.get_models(), settings)
    device = segmenters[0].device
    if device.type == "cuda":
        torch.cuda.set_per_process_memory_fraction(float(settings.device_memory_share), device)
    for segmenter in segmenters:
        uses_gpu_decoder = settings.jpeg_decoder == "gpu"
        jpeg_calls = [partial(warm_up_jpeg_decoder, segmenter, settings.max_batch)] if uses_gpu_decoder else []
        warm_up(segmenter, settings.max_batch, settings.max_labels, jpeg_calls)
    runner = Runner(settings, segmenters, partial(translate_server_error, device), settings.request_timeout)
    metrics.READY.set(1)
    return runner


def create_file_runner(settings: ResolvedSettings, load_network: bool) -> Runner:
    """Return a runner for a file command, with no warm-up and no timeout.

    Args:
        settings: The command's settings.
        load_network: Whether to load `settings.model`. Without it, the runner only refines.

    Raises:
        ModelError: If the model can't be loaded.
        UsageError: If `settings` has several models.
    """
    if settings.device == "cpu":
        start_cpu_compilation()
    segmenters = _load_segmenters([settings.get_single_model()] if load_network else [], settings)
    return Runner(settings, segmenters, translate_file_error, timeout=None)
