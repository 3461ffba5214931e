import threading
from contextlib import nullcontext
from unittest.mock import Mock

import pytest
import torch

from crispseg.kernels.median import median3x3_downsample
from crispseg.kernels.runtime import dispatch
from crispseg.kernels.runtime.precompile import is_dry_run, load_lock, precompile_kernels, record_missing_variant


def test_precompile_kernels_compiles_distinct_variants_concurrently():
    barrier = threading.Barrier(2, timeout=60)
    arrival_indices = []

    def launch_variants():
        for key in ("first", "second", "first"):
            record_missing_variant(key, lambda: arrival_indices.append(barrier.wait()))

    precompile_kernels([launch_variants, launch_variants], 2)
    assert sorted(arrival_indices) == [0, 1]


def test_precompile_kernels_continues_after_failed_call():
    dry_run_flags = []
    precompile_kernels([lambda: 1 / 0, lambda: dry_run_flags.append(is_dry_run())], 1)
    assert dry_run_flags == [True]
    assert not is_dry_run()


def test_precompile_kernels_zeroes_uninitialized_tensors():
    tensors = []

    def allocate_tensors():
        for allocate in (torch.empty, torch.ones(1).new_empty, lambda size: torch.empty_like(torch.ones(size))):
            torch.full((1000,), 7.0)  # freed at once, for the next allocation to reuse
            tensors.append(allocate(1000))

    precompile_kernels([allocate_tensors], 1)
    assert torch.equal(torch.stack(tensors), torch.zeros(3, 1000))


def test_precompile_kernels_records_each_triton_variant_once(monkeypatch):
    triton_launcher = pytest.importorskip("crispseg.kernels.runtime.triton_launcher")
    monkeypatch.setitem(dispatch.BACKENDS, "cpu", "cuda")
    dtypes = []
    monkeypatch.setattr(
        triton_launcher.TritonKernel,
        "_precompile_variant",
        lambda kernel, key, arguments: dtypes.append(arguments[0].dtype),
    )
    images = [torch.ones(5, 5), torch.ones(7, 7), torch.ones(5, 5).half()]
    precompile_kernels([lambda: [median3x3_downsample(image) for image in images]], 1)
    assert dtypes == [torch.float32, torch.float16]


def test_precompile_kernels_defers_loading_to_the_first_launch(monkeypatch):
    """Loading isn't thread-safe in Triton 3.6."""
    triton = pytest.importorskip("triton")
    from crispseg.kernels.runtime.triton_launcher import TritonKernel

    def fill_kernel(output_ptr: triton.language.tensor): ...

    load_threads = []
    compiled_kernel = Mock(metadata_group={})
    type(compiled_kernel).run = property(
        lambda _: load_threads.append((threading.current_thread(), load_lock.locked()))
    )
    kernel = TritonKernel(fill_kernel)
    jit_function = Mock(**{"warmup.return_value": compiled_kernel})
    monkeypatch.setattr(kernel, "_create_jit_function", lambda: jit_function)
    monkeypatch.setattr(triton.runtime, "driver", Mock())
    monkeypatch.setattr(torch.cuda, "device", lambda _: nullcontext())
    arguments = (torch.ones(1),)
    precompile_kernels([lambda: kernel(1, *arguments)], 2)
    assert (jit_function.warmup.call_count, load_threads) == (1, [])
    kernel._load_variant(kernel.get_addresses_and_variant_key(arguments)[1], arguments)
    assert (jit_function.warmup.call_count, load_threads) == (1, [(threading.current_thread(), True)])


def test_precompile_kernels_leaves_nothing_to_compile(gpu, monkeypatch):
    image = torch.full((9, 9), 3, dtype=torch.float64, device=gpu)
    precompile_kernels([lambda: median3x3_downsample(image)], 2)
    monkeypatch.delattr("crispseg.kernels.runtime.triton_launcher.TritonKernel._compile_variant")
    assert torch.equal(median3x3_downsample(image), image[::2, ::2])
