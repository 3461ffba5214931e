"""Segments one large image: the network runs in windows, and then the CRF in tiles."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import replace
from itertools import batched
from typing import TYPE_CHECKING

import numpy as np

from crispseg.kernels.sparse_crf import policy
from crispseg.models.errors import InputTooLargeError
from crispseg.models.inference.batching import DEFAULT_MAX_BATCH_BYTES, BatchKey
from crispseg.models.inference.cost import estimate_work
from crispseg.models.inference.crf import BatchContext, CrfInput, CrfOutput, TermParams
from crispseg.models.inference.errors import MemoryLimitError, NoFinerScaleError
from crispseg.models.inference.geometry import Grids, compose_mappings
from crispseg.models.inference.jobs import Result, ScaleSearch, SegmentJob
from crispseg.models.inference.observer import BatchObserver
from crispseg.models.inference.pipeline import compute_unary_results, count_image_bytes
from crispseg.models.inference.preprocess import DeviceInput, preprocess_job
from crispseg.models.inference.scale import Scale
from crispseg.models.inference.streams import DeviceStreams
from crispseg.models.inference.tiles import Tile, get_min_tile_side, plan_tiles
from crispseg.models.inference.unary import Unary
from crispseg.models.inference.uncertainty import compute_uncertainty, is_improvement, sample_unary
from crispseg.models.inference.windows import WindowBlender, crop_image, get_blended_size

if TYPE_CHECKING:
    from crispseg.models.inference.segmenter import Segmenter


class WindowedRun:
    """One job's run. Create and use it inside `streams.use_main_stream()`.

    The host waits for each batch of windows and for each tile. So the observer sees the device's real progress, and
    no buffer is in use after the step that allocated it.
    """

    def __init__(
        self,
        segmenter: Segmenter,
        job: SegmentJob,
        streams: DeviceStreams,
        max_bytes: int | None,
        observer: BatchObserver,
    ) -> None:
        """Upload the image of `job`. The other arguments are those of `Pipeline.launch`."""
        self._segmenter = segmenter
        self._job = job
        self._streams = streams
        self._max_bytes = max_bytes
        self._observer = observer
        self._batch_key = segmenter.get_batch_key(job)
        self._row_bytes = self._batch_key.padded_label_count * segmenter.dtype.itemsize
        self._point_bytes = segmenter.estimate_point_bytes(self._batch_key)
        self._buffer_bytes = count_image_bytes(job)  # the image, the result and the unaries
        self._check_memory(0)
        self._image = preprocess_job(job, segmenter.get_grids(job), segmenter.device).image

    def segment_at_scale(self, scale: Scale) -> Result:
        """Return the job's result at `scale`, which has windows.

        Raises:
            InputTooLargeError: If the job exceeds the memory limit, or the observer's time limit.
        """
        return self._compute_result(scale, self.compute_unary(scale))

    def search_scales(self, search: ScaleSearch) -> Result:
        """Return the job's result at the finest scale that helps and is within the limits.

        Raises:
            NoFinerScaleError: If there is no such scale.
        """
        improvements = []
        side = self._segmenter.network.input_side
        uncertainty = search.uncertainty
        with suppress(InputTooLargeError):
            for scale in self._segmenter.plan_scales(self._job).finer_scales:
                unary = self.compute_unary(scale)
                samples = sample_unary(unary, scale.network_side, self._segmenter.label_dtype)
                self._streams.synchronize()
                finer_uncertainty = compute_uncertainty(samples, self._segmenter.background_label)
                if not is_improvement(uncertainty, finer_uncertainty, scale.network_side / side):
                    break
                improvements.append((scale, unary))
                side = scale.network_side
                uncertainty = finer_uncertainty
        for scale, unary in reversed(improvements):
            try:
                return self._compute_result(scale, unary)
            except MemoryLimitError:  # a coarser scale has a smaller lattice
                self._streams.synchronize()
        raise NoFinerScaleError("no finer scale lowers the uncertainty within the limits")

    def compute_unary(self, scale: Scale) -> Unary:
        """Run the network on the windows of `scale`, and return their blended scores."""
        segmenter = self._segmenter
        grids = scale.grids
        layout = scale.layout
        assert layout is not None
        window_scores_size = segmenter.executor.get_scores_size(layout.input_shape)
        unary_bytes = math.prod(get_blended_size(layout, window_scores_size)) * self._row_bytes
        self._check_memory(unary_bytes + self._estimate_min_tile_bytes(scale))
        padded_label_count = self._batch_key.padded_label_count
        crf_work = estimate_work(
            math.prod(grids.crf_size), math.prod(self._job.size), padded_label_count, self._batch_key.iterations
        )
        remaining_count = layout.window_count
        self._observer.on_windows(0, remaining_count, crf_work)

        blender = WindowBlender(self._image, layout, window_scores_size, padded_label_count, segmenter.dtype)
        filled_size = layout.y.filled_length, layout.x.filled_length
        use_graphs = self._streams is segmenter.streams
        for windows in batched(blender.iterate_windows(), segmenter.window_batch_size):
            crops = [blender.crop_window(window) for window in windows]
            scores = segmenter.executor.compute_scores(
                crops, layout.input_shape, [filled_size] * len(crops), use_graphs
            )
            for window, window_scores in zip(windows, scores[: len(windows)], strict=True):
                blender.add_scores(window, window_scores)
            self._streams.synchronize()
            remaining_count -= len(windows)
            self._observer.on_windows(len(windows), remaining_count, crf_work)
        self._buffer_bytes += unary_bytes
        return blender.unary

    def _check_memory(self, extra_bytes: int) -> None:
        if self._max_bytes is not None and self._buffer_bytes + extra_bytes > self._max_bytes:
            raise MemoryLimitError.from_limit(self._max_bytes, self._segmenter.size_advice)

    def _get_sigma_xy(self, scale: Scale) -> float:
        """Return the σ_xy of the CRF's widest Gaussian, in points."""
        params = self._segmenter.model_crf.get_term_params(self._job, scale)
        spatial_sigmas, bilateral_sigmas = params.sigmas
        return max(*spatial_sigmas, *bilateral_sigmas[:2])

    def _estimate_min_tile_bytes(self, scale: Scale) -> int:
        if not self._batch_key.iterations:
            return 0
        side = get_min_tile_side(self._get_sigma_xy(scale))
        return math.prod(min(side, length) for length in scale.grids.crf_size) * self._point_bytes

    def _compute_result(self, scale: Scale, unary: Unary) -> Result:
        job = self._job
        grids = scale.grids
        if not self._batch_key.iterations:
            result = self._compute_network_result(grids, unary, job.confidence, job.probability_labels)
            network_labels = result.labels if job.network_labels else None
        else:
            result = self._compute_crf_result(scale, unary)
            network_labels = self._compute_network_result(grids, unary, False).labels if job.network_labels else None
        return replace(result, network_side=scale.network_side, network_labels=network_labels)

    def _compute_network_result(
        self, grids: Grids, unary: Unary, needs_confidence: bool, probability_labels: tuple[int, ...] = ()
    ) -> Result:
        label_dtype = self._segmenter.label_dtype
        (result,) = compute_unary_results([grids], [unary], [needs_confidence], label_dtype, [probability_labels])
        self._streams.synchronize()
        return result

    def _compute_crf_result(self, scale: Scale, unary: Unary) -> Result:
        grids = scale.grids
        tile_bytes = DEFAULT_MAX_BATCH_BYTES
        if self._max_bytes is not None:
            tile_bytes = min(tile_bytes, self._max_bytes - self._buffer_bytes)
        max_point_count = min(max(0, tile_bytes) // self._point_bytes, math.prod(grids.crf_size))
        sigma_xy = self._get_sigma_xy(scale)
        params = self._segmenter.model_crf.get_term_params(self._job, scale)
        while True:
            try:
                return self._compute_tiles(plan_tiles(grids, sigma_xy, max_point_count), unary, params)
            except MemoryLimitError:  # a noisy image's lattice is larger than estimated
                if max_point_count <= get_min_tile_side(sigma_xy) ** 2:
                    raise
                self._streams.synchronize()
            max_point_count //= 2

    def _compute_tiles(self, tiles: list[Tile], unary: Unary, params: TermParams) -> Result:
        labels = np.empty(self._job.size, np.uint16 if self._batch_key.has_uint16_labels else np.uint8)
        confidence = np.empty(self._job.size, np.uint8) if self._job.confidence else None
        plane_count = len(self._job.probability_labels)
        probabilities = np.empty((plane_count, *self._job.size), np.float16) if plane_count else None
        for tile in tiles:
            tile_result = self._compute_tile_result(tile, unary, params)
            labels[tile.result_slices] = tile_result.labels
            if confidence is not None and tile_result.confidence is not None:
                confidence[tile.result_slices] = tile_result.confidence
            if probabilities is not None and tile_result.probabilities is not None:
                probabilities[:, *tile.result_slices] = tile_result.probabilities
        return Result(labels, confidence, probabilities=probabilities)

    def _compute_tile_result(self, tile: Tile, unary: Unary, params: TermParams) -> Result:
        device_input = DeviceInput(tile.grids, crop_image(self._image, *tile.image_slices), None)
        self._streams.synchronize()  # the exact CRF reads the image on the side stream
        tile_unary = Unary(unary.scores, compose_mappings(tile.tile_to_image, unary.image_to_scores))
        crf_input = CrfInput(self._job, device_input, tile_unary, params)
        if self._batch_key.is_approximate and math.prod(tile.grids.crf_size) <= policy.MAX_PIXEL_COUNT:
            output = self._run_crf(crf_input, self._batch_key)
            if not output.list_overflowed_indices():
                return output.results[0]
        return self._run_crf(crf_input, self._batch_key._replace(is_approximate=False)).results[0]

    def _run_crf(self, crf_input: CrfInput, batch_key: BatchKey) -> CrfOutput:
        segmenter = self._segmenter
        rows_bytes = segmenter.count_row_bytes(batch_key, crf_input.device_input.grids)
        self._check_memory(rows_bytes)
        buffer_bytes = self._buffer_bytes + rows_bytes
        context = BatchContext(
            batch_key, self._streams, self._observer, self._max_bytes, buffer_bytes, segmenter.size_advice
        )
        output = segmenter.run_crf([crf_input], context)
        self._streams.synchronize()
        return output
