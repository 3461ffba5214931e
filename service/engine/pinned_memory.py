"""Places a job's arrays in pinned host memory, from which the GPU uploads them asynchronously."""

from dataclasses import replace

import numpy as np
import torch

from crispseg.models.inference.jobs import Job, RefineJob
from crispseg.service.ipc.framing import allocate_pageable_buffer

# PyTorch never returns pinned memory to the system, so larger arrays stay pageable.
MAX_PINNED_BYTES = 1 << 22


def allocate_pinned_buffer(byte_count: int) -> np.ndarray:
    """Return a uint8 array, which is pinned if it is small enough.

    The calling thread's current device must be the runner's, or this would also initialize CUDA on the first GPU.
    """
    if byte_count > MAX_PINNED_BYTES:
        return allocate_pageable_buffer(byte_count)
    return torch.empty(byte_count, dtype=torch.uint8, pin_memory=True).numpy()


def copy_job_to_pinned_memory(job: Job) -> Job:
    """Return `job` with pinned copies of its arrays that are small enough."""
    if isinstance(job, RefineJob):
        job = replace(job, prediction=replace(job.prediction, values=_copy_array(job.prediction.values)))
    return replace(job, pixels=_copy_array(job.pixels)) if isinstance(job.pixels, np.ndarray) else job


def _copy_array(array: np.ndarray) -> np.ndarray:
    if array.nbytes > MAX_PINNED_BYTES:
        return array
    pinned_array = allocate_pinned_buffer(array.nbytes).view(array.dtype).reshape(array.shape)
    np.copyto(pinned_array, array)
    return pinned_array
