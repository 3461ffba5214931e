"""The pipeline whose unary comes from a given mask or given scores."""

import math
import threading
from collections.abc import Sequence
from dataclasses import replace

import torch

from crispseg.kernels.crf import DEFAULT_PARAMS, CrfParams
from crispseg.kernels.scores import get_padded_label_count
from crispseg.models.inference.batching import BatchKey, Workload
from crispseg.models.inference.crf import TermParams, scale_term_params
from crispseg.models.inference.geometry import Grids, compute_grids
from crispseg.models.inference.jobs import NOMINAL_SIDE, REFINE_ITERATIONS, RefineJob
from crispseg.models.inference.pipeline import Pipeline
from crispseg.models.inference.preprocess import DeviceInput
from crispseg.models.inference.prompt_executor import PromptExecutor
from crispseg.models.inference.prompt_unary import compute_prompt_unary
from crispseg.models.inference.streams import DeviceStreams
from crispseg.models.inference.unary import Unary, compute_prediction_unary, get_prediction_scores_size
from crispseg.models.prompting.network import load_prompt_network

# Converting a prediction to scores takes up to two float32 copies of it.
CONVERSION_BYTES_PER_VALUE = 8
# The prompt network's memory in float32, and its decoder's work in the units of `cost.estimate_work`.
NETWORK_BYTES = 150_000_000
NETWORK_BYTES_PER_LABEL = 15_000_000
NETWORK_WORK_PER_LABEL = 40_000_000
# Up to this long side, the prompt network's edges are as exact as the CRF's, so by default the CRF doesn't follow it.
MAX_RESOLVED_SIDE = 700
DEFAULT_GUIDE_PARAMS = {
    "color": DEFAULT_PARAMS,
    # After the prompt network, an edge needs to move by only a cell or two.
    "features": CrfParams(bilateral_weight=3, bilateral_sigma_xy=10, spatial_weight=0.5, spatial_sigma_xy=1.5),
}


class Refiner(Pipeline[RefineJob]):
    """A Potts CRF that aligns predictions with their images, after the prompt network if a job asks for that."""

    size_advice = "reduce the image with max_side, send fewer classes, or use larger sigmas"

    def __init__(self, device: torch.device) -> None:
        super().__init__(device, DEFAULT_PARAMS.normalization)
        self._executor: PromptExecutor | None = None
        self._load_lock = threading.Lock()

    def is_ready(self, job: RefineJob) -> bool:
        """Return whether `job` can run without waiting for `load_network`."""
        return job.guide == "color" or self._executor is not None

    def load_network(self) -> PromptExecutor:
        """Return the prompt network's executor. The first call loads it, which takes seconds.

        Raises:
            ModelError: If DINOv2 isn't in the hub's cache, and can't be downloaded.
        """
        with self._load_lock:
            if self._executor is None:
                self._executor = PromptExecutor(load_prompt_network(), self.device)
            return self._executor

    def get_workload(self, job: RefineJob) -> Workload:
        workload = super().get_workload(job)
        if job.guide == "color":
            return workload
        return workload._replace(
            estimated_bytes=workload.estimated_bytes + _count_network_bytes(job),
            work=workload.work + NETWORK_WORK_PER_LABEL * job.prediction.label_count,
        )

    def get_batch_key(self, job: RefineJob) -> BatchKey:
        label_count = job.prediction.label_count
        iterations = _get_default_iterations(job) if job.iterations is None else job.iterations
        return BatchKey(None, get_padded_label_count(label_count), iterations, label_count > 256)

    def get_grids(self, job: RefineJob) -> Grids:
        return compute_grids(job.size, job.pixels.shape[:2], False, job.max_side)

    def _compute_unaries(
        self, jobs: Sequence[RefineJob], inputs: Sequence[DeviceInput], batch_key: BatchKey, streams: DeviceStreams
    ) -> list[Unary]:
        unaries = []
        for job, (grids, image, prediction_values) in zip(jobs, inputs, strict=True):
            assert prediction_values is not None
            if job.guide == "color":
                unary = compute_prediction_unary(job, prediction_values, grids, self.dtype)
            else:
                unary = compute_prompt_unary(self.load_network(), job, image, prediction_values, grids, self.dtype)
            unaries.append(unary)
        return unaries

    def _get_term_params(self, job: RefineJob, grids: Grids) -> TermParams:
        long_side = max(job.size)
        default_params = DEFAULT_GUIDE_PARAMS[job.guide].scale_sigma_xy(long_side / NOMINAL_SIDE)
        params = replace(default_params, **job.crf_overrides)  # type: ignore[arg-type]
        return scale_term_params(params, max(grids.crf_size) / long_side)

    def _count_unary_bytes(self, job: RefineJob, grids: Grids, row_bytes: int) -> int:
        values = job.prediction.values
        scores_bytes = math.prod(get_prediction_scores_size(job, grids)) * row_bytes
        return values.nbytes + values.size * CONVERSION_BYTES_PER_VALUE + scores_bytes + _count_network_bytes(job)


def _get_default_iterations(job: RefineJob) -> int:
    is_resolved = job.guide == "features" and max(job.size) <= MAX_RESOLVED_SIDE
    return 0 if is_resolved and not job.crf_overrides else REFINE_ITERATIONS


def _count_network_bytes(job: RefineJob) -> int:
    return 0 if job.guide == "color" else NETWORK_BYTES + NETWORK_BYTES_PER_LABEL * job.prediction.label_count
