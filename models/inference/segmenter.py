"""The pipeline whose unary comes from a network."""

import math
import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from crispseg.kernels.crf import check_iterations
from crispseg.kernels.runtime.dispatch import uses_triton
from crispseg.kernels.scores import get_padded_label_count
from crispseg.kernels.sparse_crf import policy
from crispseg.models.crf_rnn import CrfRnn
from crispseg.models.inference.batching import BatchKey, BatchLimits, get_default_max_batch_size
from crispseg.models.inference.crf import BatchContext, CrfInput, CrfOutput, TermParams
from crispseg.models.inference.errors import NoFinerScaleError
from crispseg.models.inference.executor import NetworkExecutor
from crispseg.models.inference.geometry import CACHE_SIZE, Grids, map_image_to_network_scores
from crispseg.models.inference.jobs import (
    DEFAULT_CRF_SIDE,
    DEFAULT_MAX_WINDOWS,
    Colors,
    NetworkSide,
    Result,
    ScaleSearch,
    SegmentJob,
    parse_network_side,
)
from crispseg.models.inference.model_crf import ModelCrf
from crispseg.models.inference.observer import NULL_OBSERVER, BatchObserver
from crispseg.models.inference.pipeline import (
    PendingBatch,
    Pipeline,
    compute_unary_results,
)
from crispseg.models.inference.preprocess import DeviceInput, ImageLike, convert_to_pixels
from crispseg.models.inference.scale import ScalePlan, ScaleRequest, plan_scales
from crispseg.models.inference.streams import DeviceStreams
from crispseg.models.inference.unary import Unary
from crispseg.models.inference.uncertainty import (
    compute_uncertainty,
    needs_scale_search,
    sample_unary,
)
from crispseg.models.inference.windowed import WindowedRun
from crispseg.models.networks.base import Network
from crispseg.models.networks.external import is_background_name
from crispseg.models.outputs.label_mapping import LabelMapping
from crispseg.models.outputs.segmented_image import SegmentedImage

# The CRF's graph is sized for a full batch of square images with this side. A larger batch is launched eagerly.
GRAPH_IMAGE_SIDE = 512
# The workspace of the GPU's approximate CRF, for a typical image.
APPROXIMATE_BYTES_PER_POINT = 480


class Segmenter(Pipeline[SegmentJob]):
    """A network followed by a CRF, on one device. Threads may share it."""

    size_advice = "send a smaller image, or set a smaller network_side"

    def __init__(
        self,
        name: str,
        classes: list[str],
        network: Network,
        crf: CrfRnn,
        device: torch.device,
        crf_side: int = DEFAULT_CRF_SIDE,
        max_windows: int = DEFAULT_MAX_WINDOWS,
        colors: Iterable[tuple[int, int, int]] | None = None,
    ) -> None:
        """Create a segmenter.

        Args:
            name: The model's name.
            classes: The name of each label.
            network: The network. It is moved to `device` and may be converted to float16, in place.
            crf: The CRF's parameters, label compatibilities and default iterations.
            device: The device to run on.
            crf_side: The long side that a larger image is reduced to for the CRF, unless the network sees it larger.
            max_windows: The maximum number of windows at a scale that `network_side="auto"` tries.
            colors: The RGB color of each class, or None for PASCAL VOC's palette.
        """
        super().__init__(device, crf.params.normalization)
        self.name = name
        self.classes = classes
        self.network = network
        self.crf = crf
        self.crf_side = crf_side
        self.max_windows = max_windows
        self.colors: Colors | None = None if colors is None else tuple(colors)
        self.window_batch_size = get_default_max_batch_size(device.type)
        self.background_label = next((label for label, name in enumerate(classes) if is_background_name(name)), None)
        self.label_dtype = torch.uint16 if len(classes) > 256 else torch.uint8
        self.executor = NetworkExecutor(network, device, self.dtype)
        self._padded_label_count = get_padded_label_count(len(classes))

        self.model_crf = ModelCrf(crf, device, self.dtype)
        self.compatibility_matrices = self.model_crf.matrices
        self._plan_scales = lru_cache(CACHE_SIZE)(partial(plan_scales, network))
        if device.type == "cuda":  # the weights were uploaded on another stream than the pipeline's
            torch.cuda.synchronize(device)

    def segment(
        self, images: Iterable[ImageLike], iterations: int | None = None, network_side: NetworkSide = "auto"
    ) -> list[np.ndarray]:
        """Return a mask of class ids (H, W) for each image.

        Args:
            images: Each is a path, a Pillow image, a uint8 array (H, W, 3), or a uint8 tensor (3, H, W).
            iterations: The number of mean-field iterations, by default the model's. 0 runs the network alone.
            network_side: The long side, in pixels, that the network sees each image at; "full" for the image's own;
                or "auto", which uses a finer scale than the network's default only where that helps.

        Raises:
            TypeError: If `images` is a single image, or `iterations` isn't an integer.
            ValueError: If an image is unreadable or has another dtype or shape, `iterations` is negative, or
                `network_side` is invalid.
        """
        _check_image_list(images)
        jobs = map(_get_job_factory(iterations, network_side), images)
        # Copied, because a result may be a view of a pinned buffer that holds its whole batch.
        return [np.array(result.labels) for result in self.run(jobs)]

    def predict(
        self,
        images: Iterable[ImageLike],
        iterations: int | None = None,
        network_side: NetworkSide = "auto",
        *,
        classes: str | Iterable[str | int] | None = None,
        probabilities: bool = False,
    ) -> Iterator[SegmentedImage]:
        """Yield a `SegmentedImage` for each image, which has its mask and converts to a cutout, polygons or a GeoTIFF.

        Args:
            images: As for `segment`. Only one batch is read ahead.
            iterations: As for `segment`.
            network_side: As for `segment`.
            classes: The names or ids of the classes that the outputs keep. By default all, or for a cutout all but
                the background.
            probabilities: Whether to compute the probabilities of those classes.

        Raises:
            TypeError: As for `segment`.
            ValueError: As for `segment`, or if a class is unknown.
        """
        _check_image_list(images)
        all_classes = LabelMapping.from_label_count(len(self.classes), tuple(self.classes), self.colors)
        label_mapping = all_classes.select_classes(classes)
        probability_labels = label_mapping.get_selected_labels() if probabilities else ()
        make_job = _get_job_factory(iterations, network_side, True, probability_labels)
        pending_inputs: deque[tuple[ImageLike, np.ndarray]] = deque()

        def read_job(image: ImageLike) -> SegmentJob:
            job = make_job(image)
            assert isinstance(job.pixels, np.ndarray)
            pending_inputs.append((image, job.pixels))
            return job

        results = self.run(map(read_job, images))
        return (SegmentedImage(*pending_inputs.popleft(), result, label_mapping) for result in results)

    def capture_graphs(self, max_batch_size: int) -> None:
        """Capture the network and the CRF as CUDA graphs, so that batches of up to `max_batch_size` launch faster."""
        if self.device.type != "cuda":
            return
        size = GRAPH_IMAGE_SIDE, GRAPH_IMAGE_SIDE
        jobs = [SegmentJob(np.zeros((*size, 3), np.uint8), size, network_side=self.network.input_side)] * max_batch_size
        context = BatchContext(self.get_batch_key(jobs[0]), self.streams, NULL_OBSERVER, None, 0, self.size_advice)
        with self.streams.use_main_stream():
            self.executor.capture_graphs(max_batch_size)
            if self.model_crf.approximation is not None and context.batch_key.is_approximate:
                inputs, unaries = self._prepare_batch(jobs, context)
                self.model_crf.approximation.capture_graph(self._make_crf_inputs(jobs, inputs, unaries), context)
                self.streams.synchronize()

    def plan_scales(self, job: SegmentJob) -> ScalePlan:
        """Return the scales at which the network may see `job`."""
        decoded_size = job.pixels.shape[:2]
        return self._plan_scales(
            ScaleRequest(
                job.size,
                decoded_size,
                job.denoise,
                job.network_side,
                self.crf_side,
                self.max_windows,
                self.network.pixel_scale,
            )
        )

    def get_batch_key(self, job: SegmentJob) -> BatchKey:
        iterations = self.crf.iterations if job.iterations is None else job.iterations
        scale = self.plan_scales(job).first
        is_windowed = job.scale_search is not None or scale.layout is not None
        needs_exact_crf = job.exact_crf or job.probability_labels or job.crf_overrides
        is_approximate = iterations > 0 and self.model_crf.approximation is not None and not needs_exact_crf
        if not is_windowed:  # a job in windows decides for each tile
            is_approximate &= math.prod(scale.grids.crf_size) <= policy.MAX_PIXEL_COUNT
        input_shape = None if is_windowed else scale.input_shape
        has_uint16_labels = self.label_dtype == torch.uint16
        return BatchKey(input_shape, self._padded_label_count, iterations, has_uint16_labels, is_approximate)

    def estimate_point_bytes(self, batch_key: BatchKey) -> int:
        if batch_key.is_approximate and uses_triton(self.device):
            return APPROXIMATE_BYTES_PER_POINT
        return super().estimate_point_bytes(batch_key)

    def count_row_bytes(self, batch_key: BatchKey, grids: Grids) -> int:
        if batch_key.is_approximate and uses_triton(self.device):
            return 0
        return super().count_row_bytes(batch_key, grids)

    def run_crf(self, inputs: Sequence[CrfInput], context: BatchContext) -> CrfOutput:
        if context.batch_key.is_approximate and self.model_crf.approximation is not None:
            return self.model_crf.approximation.run(inputs, context)
        return super().run_crf(inputs, context)

    def is_windowed(self, job: SegmentJob) -> bool:
        """Return whether the network runs on windows of `job`."""
        return self.get_batch_key(job).input_shape is None

    def get_grids(self, job: SegmentJob) -> Grids:
        return self.plan_scales(job).first.grids

    def launch(
        self,
        jobs: Sequence[SegmentJob],
        streams: DeviceStreams | None = None,
        max_bytes: int | None = None,
        observer: BatchObserver = NULL_OBSERVER,
    ) -> PendingBatch:
        """As `Pipeline.launch`. Jobs that run in windows are finished on return, also on a GPU.

        Raises:
            NoFinerScaleError: If a job's `scale_search` doesn't improve on its first pass.
        """
        if not self.is_windowed(jobs[0]):
            return super().launch(jobs, streams, max_bytes, observer)
        results = [self._run_windowed_job(job, streams or self.streams, max_bytes, observer) for job in jobs]
        return PendingBatch(lambda: results, None, [])

    def _run_windowed_job(
        self, job: SegmentJob, streams: DeviceStreams, max_bytes: int | None, observer: BatchObserver
    ) -> Result:
        with streams.use_main_stream():
            run = WindowedRun(self, job, streams, max_bytes, observer)
            if job.scale_search is not None:
                return run.search_scales(job.scale_search)
            return run.segment_at_scale(self.plan_scales(job).first)

    def _run_batches(self, jobs: Sequence[SegmentJob], limits: BatchLimits) -> list[Result]:
        results = super()._run_batches(jobs, limits)
        for index, (job, result) in enumerate(zip(jobs, results, strict=True)):
            if result.scale_search is not None:
                with suppress(NoFinerScaleError):
                    (results[index],) = self.launch([replace(job, scale_search=result.scale_search)]).wait()
        return results

    def _compute_unaries(
        self, jobs: Sequence[SegmentJob], inputs: Sequence[DeviceInput], batch_key: BatchKey, streams: DeviceStreams
    ) -> list[Unary]:
        input_shape = batch_key.input_shape
        assert input_shape is not None
        windows = [self.network.get_window(job.size, input_shape) for job in jobs]
        images = [device_input.image for device_input in inputs]
        batch_scores = self.executor.compute_scores(images, input_shape, windows, use_graphs=streams is self.streams)
        scores_size = batch_scores.shape[1], batch_scores.shape[2]
        return [
            Unary(scores, map_image_to_network_scores(grids.image_size, window, input_shape, scores_size))
            for (grids, _, _), window, scores in zip(inputs, windows, batch_scores.unbind()[: len(jobs)], strict=True)
        ]

    def _complete_results(
        self,
        jobs: Sequence[SegmentJob],
        inputs: Sequence[DeviceInput],
        unaries: Sequence[Unary],
        output: CrfOutput,
        context: BatchContext,
    ) -> Callable[[], list[Result]]:
        getters = [
            self._complete_result(job, device_input.grids, unary, result)
            for job, device_input, unary, result in zip(jobs, inputs, unaries, output.results, strict=True)
        ]
        output = output._replace(retained_buffers=None)

        def get_results() -> list[Result]:
            results = [get_result() for get_result in getters]
            for index in output.list_overflowed_indices():
                exact_jobs = [replace(jobs[index], exact_crf=True)]
                (results[index],) = self.launch(exact_jobs, context.streams, context.max_bytes, context.observer).wait()
            return results

        return get_results

    def _complete_result(self, job: SegmentJob, grids: Grids, unary: Unary, result: Result) -> Callable[[], Result]:
        """The uncertainty is downloaded with the labels, so that a batch never waits for it."""
        network_labels = None
        if job.network_labels:
            network_labels = compute_unary_results([grids], [unary], [False], self.label_dtype)[0].labels
        scale, finer_scales = self.plan_scales(job)
        result = Result(
            result.labels, result.confidence, scale.network_side, None, network_labels, result.probabilities
        )
        if not finer_scales:
            return lambda: result
        samples = sample_unary(unary, self.network.input_side, self.label_dtype)

        def add_scale_search() -> Result:
            uncertainty = compute_uncertainty(samples, self.background_label)
            if not needs_scale_search(uncertainty, self.background_label):
                return result
            search = ScaleSearch(uncertainty, finer_scales[-1].network_side, time.monotonic())
            return replace(result, scale_search=search)

        return add_scale_search

    def _get_term_params(self, job: SegmentJob, grids: Grids) -> TermParams:
        return self.model_crf.get_term_params(job, self.plan_scales(job).first)

    def _make_guide(self, pixels: Tensor) -> Tensor:
        return self.network.make_guide(pixels)


def _check_image_list(images: Iterable[ImageLike]) -> None:
    if isinstance(images, Image.Image | str | os.PathLike) or getattr(images, "ndim", 4) < 4:
        raise TypeError("images must be a list of images: wrap a single one in [ ]")


def _get_job_factory(
    iterations: int | None,
    network_side: NetworkSide,
    confidence: bool = False,
    probability_labels: tuple[int, ...] = (),
) -> Callable[[ImageLike], SegmentJob]:
    """Validate the arguments, and return a function that decodes an image into a job with them."""
    if iterations is not None:
        check_iterations(iterations)
    network_side = parse_network_side(network_side)

    def make_job(image: ImageLike) -> SegmentJob:
        pixels = convert_to_pixels(image)
        size = pixels.shape[:2]
        return SegmentJob(
            pixels, size, iterations, confidence, network_side=network_side, probability_labels=probability_labels
        )

    return make_job
