"""The last stage: computes labels and probabilities at the result's size, and copies them to the host."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from crispseg.kernels.runtime.memory import allocate_tensor
from crispseg.kernels.scores import AxisMapping, resample, resample_argmax
from crispseg.models.inference.geometry import GridMapping
from crispseg.models.inference.jobs import Result

# An asynchronous copy needs pinned memory, which PyTorch never returns to the system.
MAX_PINNED_RESULT_BYTES = 1 << 25
# Probabilities are computed in strips of about this many scores, so only the requested labels take the result's size.
STRIP_SCORES = 1 << 22


class ResultBuffers:
    """A batch's labels and confidences on the device. All labels are in one tensor, so that one copy downloads them.

    Attributes:
        job_labels: For each job, a flat view of its labels.
        confidences: For each job, uint8 (height, width), or None if it doesn't need them.
    """

    def __init__(
        self,
        result_mappings: Sequence[GridMapping],
        needs_confidence: Sequence[bool],
        label_dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        """Allocate the buffers for jobs whose results have the lengths of `result_mappings`."""
        self._sizes = [(y.length, x.length) for y, x in result_mappings]
        self._pixel_counts = [math.prod(size) for size in self._sizes]
        self._labels = allocate_tensor((sum(self._pixel_counts),), label_dtype, device)
        self.job_labels = self._labels.split_with_sizes(self._pixel_counts)
        self.confidences = [
            allocate_tensor(size, torch.uint8, device) if is_needed else None
            for size, is_needed in zip(self._sizes, needs_confidence, strict=True)
        ]

    def download(self) -> list[Result]:
        """Return each job's result. On a GPU, its arrays are valid only once the current stream has finished."""
        host_labels = _download_tensor(self._labels)
        results = []
        for size, pixel_count, end, confidence in zip(
            self._sizes, self._pixel_counts, accumulate(self._pixel_counts), self.confidences, strict=True
        ):
            host_confidence = None if confidence is None else _download_tensor(confidence)
            results.append(Result(host_labels[end - pixel_count : end].reshape(size), host_confidence))
        return results


def compute_results(
    job_scores: Sequence[Tensor],
    result_to_scores: Sequence[GridMapping],
    needs_confidence: Sequence[bool],
    label_dtype: torch.dtype,
    probability_labels: Sequence[tuple[int, ...]] | None = None,
) -> list[Result]:
    """Return the result of each job. On a GPU, its arrays are valid only once the current stream has finished.

    Args:
        job_scores: For each job, scores (h, w, padded label count).
        result_to_scores: For each job, the mapping from its result's grid to its scores.
        needs_confidence: For each job, whether its result includes the confidence.
        label_dtype: uint8 or uint16.
        probability_labels: For each job, the labels whose probabilities its result includes. None for no job's.
    """
    buffers = ResultBuffers(result_to_scores, needs_confidence, label_dtype, job_scores[0].device)
    outputs = zip(job_scores, result_to_scores, buffers.job_labels, buffers.confidences, strict=True)
    for scores, mapping, job_labels, confidence in outputs:
        resample_argmax(scores, *mapping, job_labels, confidence)
    results = buffers.download()
    for index, requested_labels in enumerate(probability_labels or ()):
        if requested_labels:
            probabilities = compute_probabilities(job_scores[index], result_to_scores[index], requested_labels)
            results[index] = replace(results[index], probabilities=_download_tensor(probabilities))
    return results


def compute_probabilities(scores: Tensor, result_to_scores: GridMapping, labels: tuple[int, ...]) -> Tensor:
    """Return the softmax of `scores` (h, w, padded label count) for `labels`, as float16 (len(labels), H, W).

    The scores are interpolated as for the labels, so the most probable label is the mask's.
    """
    y, x = result_to_scores
    row_width = scores.shape[2]
    label_indices = torch.tensor(labels).to(scores.device, non_blocking=True)
    probabilities = allocate_tensor((len(labels), y.length, x.length), torch.float16, scores.device)
    strip_height = min(y.length, max(1, STRIP_SCORES // (x.length * row_width)))
    buffer = allocate_tensor((strip_height * x.length, row_width), scores.dtype, scores.device)
    for top in range(0, y.length, strip_height):
        strip_y = AxisMapping(min(strip_height, y.length - top), y.step, y.offset + top * y.step)
        rows = buffer[: strip_y.length * x.length]
        resample(scores, strip_y, x, rows)
        planes = rows.softmax(1).T[label_indices]
        probabilities[:, top : top + strip_y.length] = planes.view(len(labels), strip_y.length, x.length)
    return probabilities


def _download_tensor(tensor: Tensor) -> np.ndarray:
    return tensor.to("cpu", non_blocking=tensor.nbytes <= MAX_PINNED_RESULT_BYTES).numpy()
