"""The CRF stage that a `Segmenter` uses by default, which skips the work that can't change the labels.

docs/served-crf.md explains it. An image's result never depends on the others in its batch.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Protocol

import numpy as np
import torch
from torch import Tensor

from crispseg.kernels.crf.mean_field import pad_matrices
from crispseg.kernels.runtime.dispatch import uses_triton
from crispseg.kernels.scores import get_padded_label_count
from crispseg.kernels.sparse_crf import policy
from crispseg.models.inference.argmax import ResultBuffers
from crispseg.models.inference.crf import (
    BatchContext,
    CrfInput,
    CrfOutput,
    enforce_memory_limit,
    get_guide_image,
    get_label_dtype,
    run_exact_crf,
)
from crispseg.models.inference.geometry import compose_mappings
from crispseg.models.inference.jobs import Result, Size
from crispseg.models.inference.unary import Unary

if TYPE_CHECKING:
    from crispseg.kernels.sparse_crf.cuda import SparseCrfImage


class ApproximateCrf(Protocol):
    """What both devices' approximations provide."""

    def run(self, inputs: Sequence[CrfInput], context: BatchContext) -> CrfOutput:
        """As `run_exact_crf`, for jobs that don't request probabilities."""

    def capture_graph(self, inputs: Sequence[CrfInput], context: BatchContext) -> None:
        """Make batches as large as `inputs` launch faster on the streams of `context`, if the device can."""


def create_approximate_crf(
    device: torch.device, row_width: int, strength: float, matrices: Tensor | None
) -> ApproximateCrf:
    """Return the approximation for `device` of a CRF under the symmetric normalization.

    Args:
        device: The device of the scores.
        row_width: The padded label count.
        strength: From `policy.compute_strength`.
        matrices: The label compatibility matrix of each term, padded; None for the Potts model.
    """
    thresholds = policy.get_thresholds(strength)
    if uses_triton(device):
        return SampledCrf(device, row_width, thresholds, matrices)
    return PrunedCrf(thresholds, matrices)


class PrunedCrf:
    """For the CPU: exact mean field on only the labels that can win somewhere in the image."""

    def __init__(self, thresholds: policy.Thresholds, matrices: Tensor | None) -> None:
        self._thresholds = thresholds
        self._matrices = matrices

    def run(self, inputs: Sequence[CrfInput], context: BatchContext) -> CrfOutput:
        return CrfOutput([self._compute_result(crf_input, context) for crf_input in inputs])

    def capture_graph(self, inputs: Sequence[CrfInput], context: BatchContext) -> None:
        """Do nothing: the CPU has no graphs."""

    def _compute_result(self, crf_input: CrfInput, context: BatchContext) -> Result:
        scores, image_to_scores = _crop_unary(crf_input.unary, crf_input.device_input.grids.image_size)
        labels = policy.select_labels(scores, self._thresholds.pruned_gap)
        row_width = get_padded_label_count(len(labels))
        pruned_scores = scores.new_full((*scores.shape[:2], row_width), -math.inf)
        pruned_scores[..., : len(labels)] = scores[..., labels]
        matrices = self._matrices
        if matrices is not None:
            matrices = pad_matrices(matrices[:, labels[:, None], labels], row_width, matrices.dtype)
        pruned_input = crf_input._replace(unary=Unary(pruned_scores, image_to_scores))
        (result,) = run_exact_crf([pruned_input], context, matrices, lambda pixels: pixels).results
        return replace(result, labels=_map_columns(result.labels, labels.numpy()))


def _crop_unary(unary: Unary, image_size: Size) -> Unary:
    """Return the part of `unary` that an image of `image_size` interpolates. A tile has the whole image's unary."""
    slices = []
    mappings = []
    for mapping, image_length, length in zip(unary.image_to_scores, image_size, unary.scores.shape[:2], strict=True):
        start = min(max(0, math.floor(mapping.offset)), length - 1)
        last_position = mapping.offset + (image_length - 1) * mapping.step
        slices.append(slice(start, max(start, math.ceil(last_position)) + 1))
        mappings.append(mapping._replace(offset=mapping.offset - start))
    return Unary(unary.scores[*slices], (mappings[0], mappings[1]))


def _map_columns(columns: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return `labels[columns]` in the dtype of `columns`."""
    if columns.dtype != np.uint8:
        return labels.astype(columns.dtype)[columns]
    # NumPy's indexing would first widen every column to 8 bytes.
    table = labels.astype(np.uint8).tobytes().ljust(256)
    return np.frombuffer(bytearray(columns.data).translate(table), np.uint8).reshape(columns.shape)


class SampledCrf:
    """For a GPU: mean field on a sample of the pixels, with each pixel's few best labels."""

    def __init__(
        self, device: torch.device, row_width: int, thresholds: policy.Thresholds, matrices: Tensor | None
    ) -> None:
        from crispseg.kernels.sparse_crf import cuda  # imports Triton

        self._kernels = cuda
        self._device = device
        self._crf = cuda.SparseCrf(device, row_width, thresholds, matrices)
        self._graph_streams: object = None

    def run(self, inputs: Sequence[CrfInput], context: BatchContext) -> CrfOutput:
        images, buffers = self._describe_images(inputs, context)
        use_graph = context.streams is self._graph_streams
        with enforce_memory_limit(context) as max_bytes:
            overflow_flags = self._crf.launch(images, context.batch_key.iterations, use_graph, max_bytes)
        return CrfOutput(buffers.download(), overflow_flags=overflow_flags)

    def capture_graph(self, inputs: Sequence[CrfInput], context: BatchContext) -> None:
        images, _ = self._describe_images(inputs, context)
        self._crf.capture_graph(images, context.batch_key.iterations)
        self._graph_streams = context.streams

    def _describe_images(
        self, inputs: Sequence[CrfInput], context: BatchContext
    ) -> tuple[list[SparseCrfImage], ResultBuffers]:
        buffers = ResultBuffers(
            [crf_input.device_input.grids.result_to_crf for crf_input in inputs],
            [crf_input.job.confidence for crf_input in inputs],
            get_label_dtype(context.batch_key),
            self._device,
        )
        images = []
        for crf_input, labels, confidence in zip(inputs, buffers.job_labels, buffers.confidences, strict=True):
            _, device_input, (scores, image_to_scores), params = crf_input
            grids = device_input.grids
            geometry = self._kernels.Geometry(
                (scores.shape[0], scores.shape[1]),
                compose_mappings(grids.crf_to_image, image_to_scores),
                grids.result_to_crf,
                params.sigmas,
                params.weights,
            )
            guide = get_guide_image(device_input)
            # The upload of a transposed array keeps its strides, which the kernels don't support.
            if not guide.is_contiguous(memory_format=torch.channels_last):
                guide = guide.contiguous()
            images.append(self._kernels.SparseCrfImage(geometry, scores, guide, labels, confidence))
        return images, buffers
