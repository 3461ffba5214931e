"""Compiles the kernels that jobs use, so that requests don't wait for a compiler."""

from collections.abc import Sequence

from crispseg.kernels.runtime.dispatch import uses_triton
from crispseg.models.inference.segmenter import Segmenter
from crispseg.models.inference.warmup.common import ADJUSTED_HSV, Call, make_synthetic_image
from crispseg.models.inference.warmup.cpu import compile_all_cpu_kernels, start_cpu_compilation, warm_up_cpu
from crispseg.models.inference.warmup.gpu import warm_up_gpu

__all__ = ["ADJUSTED_HSV", "compile_all_cpu_kernels", "make_synthetic_image", "start_cpu_compilation", "warm_up"]


def warm_up(segmenter: Segmenter, max_batch_size: int, max_label_count: int, extra_calls: Sequence[Call] = ()) -> None:
    """Prepare `segmenter`, and refining on its device, for requests.

    On a GPU, this compiles every kernel variant and captures the CUDA graphs. On the CPU, it compiles the variants of
    common requests, and leaves the others to a background process.

    Args:
        segmenter: The model.
        max_batch_size: The largest batch that will be launched.
        max_label_count: The largest label count of a prediction that will be refined.
        extra_calls: Further work for a GPU, whose kernels are compiled along with the others. Each runs twice.
    """
    if uses_triton(segmenter.device):
        warm_up_gpu(segmenter, max_batch_size, max_label_count, extra_calls)
    else:
        warm_up_cpu(segmenter, max_label_count)
