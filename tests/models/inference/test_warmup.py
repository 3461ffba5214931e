"""After the warm-up, no job needs a kernel variant that hasn't been compiled."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from crispseg.kernels.runtime import dispatch
from crispseg.kernels.runtime.numba_kernel import flatten_arguments
from crispseg.kernels.runtime.numba_parallel import ParallelKernel
from crispseg.models.inference.jobs import Prediction, RefineJob, SegmentJob
from crispseg.models.inference.refiner import Refiner
from crispseg.models.inference.warmup import compile_all_cpu_kernels, warm_up
from crispseg.models.loading import load_model


def make_random_job(index, max_side, rng):
    size = int(max_side ** rng.random()), int(max_side ** rng.random())
    pixels = rng.integers(40, size=(*size, 3), dtype=np.uint8)
    iterations = index % 4
    denoise, adjust_hue, confidence, exact_crf = (rng.random(4) < 0.3).tolist()
    if index % 3 == 0:
        return SegmentJob(
            pixels, size, iterations, confidence, denoise, hsv=(float(adjust_hue), 1, 1), exact_crf=exact_crf
        )
    label_count = int(2 ** rng.uniform(1, 8.6))
    if index % 3 == 1:
        logits = Prediction("logits", rng.random((label_count, 9, 70), np.float32), label_count)
        return RefineJob(pixels, size, iterations, confidence, prediction=logits, max_side=index % 97 + 1)
    mask = Prediction("mask", np.zeros(size, np.uint8), label_count)
    return RefineJob(pixels, size, iterations, confidence, prediction=mask, max_side=100)


def run_random_jobs_after_warm_up(monkeypatch, run_warm_up, variants, job_count, max_side):
    """Return the contents of the set `variants` after the warm-up. The random jobs then add to that set."""
    segmenter = load_model("helpers.toy:create_network", "cpu")
    monkeypatch.setattr(segmenter.network, "forward", lambda images: images.new_zeros(len(images), 4, 12, 16))
    run_warm_up(segmenter, max_label_count=400)
    warm_variants = set(variants)
    rng = np.random.default_rng(0)
    all_jobs = [make_random_job(index, max_side, rng) for index in range(job_count)]
    all_jobs[::7] = [replace(job, probability_labels=(1, 0)) for job in all_jobs[::7]]
    for pipeline, job_type in ((segmenter, SegmentJob), (Refiner(segmenter.device), RefineJob)):
        jobs = [job for job in all_jobs if isinstance(job, job_type)]
        assert [result.labels.shape for result in pipeline.run(jobs)] == [job.size for job in jobs]
    return warm_variants


@pytest.mark.parametrize("use_tiles", [True, False])
def test_warm_up_covers_every_gpu_kernel_variant(monkeypatch, use_tiles):
    """Each launch is recorded and not run, so this needs no GPU."""
    triton_launcher = pytest.importorskip("crispseg.kernels.runtime.triton_launcher")
    variants = set()

    def record_variant(kernel, program_count, *arguments):
        _, variant_key = kernel.get_addresses_and_variant_key(arguments)
        variants.add((kernel.jit.__name__, variant_key))
        return lambda: None

    monkeypatch.setattr(triton_launcher.TritonKernel, "bind", record_variant)
    monkeypatch.setitem(dispatch.BACKENDS, "cpu", "cuda")
    monkeypatch.setattr("crispseg.kernels.lattice.cuda.can_use_tiles", lambda _: use_tiles)
    monkeypatch.setattr("crispseg.models.inference.pipeline.get_default_max_batch_size", lambda _: 4)
    warm_variants = run_random_jobs_after_warm_up(monkeypatch, partial(warm_up, max_batch_size=2), variants, 600, 2900)
    assert len(warm_variants) > 50
    assert variants - warm_variants == set()


def test_warm_up_covers_every_cpu_kernel_variant(monkeypatch):
    variants = set()
    call_kernel = ParallelKernel.__call__

    def record_variant(kernel, count, *arguments):
        signature, _ = flatten_arguments(arguments)
        variants.add((kernel, signature))
        call_kernel(kernel, count, *arguments)

    monkeypatch.setattr(ParallelKernel, "__call__", record_variant)
    warm_variants = run_random_jobs_after_warm_up(monkeypatch, compile_all_cpu_kernels, variants, 300, 150)
    assert len(warm_variants) > 15
    assert variants - warm_variants == set()
