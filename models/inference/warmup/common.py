"""What the warm-ups of both devices use."""

from collections.abc import Callable

import numpy as np

from crispseg.models.inference.jobs import Job
from crispseg.models.inference.pipeline import Pipeline
from crispseg.models.inference.streams import DeviceStreams

ADJUSTED_HSV = (0.1, 1.0, 1.0)

Call = Callable[[], object]


def run_batch[JobType: Job](pipeline: Pipeline[JobType], jobs: list[JobType], streams: DeviceStreams) -> None:
    """Run `jobs` as one batch, and discard the results."""
    pipeline.launch(jobs, streams).wait()


def make_synthetic_image(height: int, width: int) -> np.ndarray:
    """Return a noisy gradient, uint8 (height, width, 3), whose lattice is about as large as a natural image's."""
    gradient = np.linspace(0, 200, height, dtype=np.uint8)[:, None, None]
    return gradient + np.random.default_rng(0).integers(0, 16, (height, width, 3), np.uint8)


def list_uint16_label_counts(max_label_count: int) -> list[int]:
    """Return the label counts, up to `max_label_count`, that first select each variant for uint16 labels."""
    return [min(count, max_label_count) for count in (257, 272, 288)]
