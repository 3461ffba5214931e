from contextlib import nullcontext
from unittest.mock import Mock

import pytest
import torch

pytest.importorskip("triton")

import triton
import triton.language as tl

from crispseg.kernels.runtime.triton_launcher import TritonKernel


def store_one(output_ptr: tl.tensor):
    tl.store(output_ptr, 1)


def test_triton_kernel_never_replaces_loaded_variant(monkeypatch):
    """Two threads that both miss a variant both call `_load_variant`."""
    kernel = TritonKernel(store_one)
    compile_variant = Mock(side_effect=lambda arguments: Mock())
    monkeypatch.setattr(kernel, "_compile_variant", compile_variant)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(triton.runtime, "driver", Mock())
    arguments = (torch.zeros(1),)
    _, key = kernel.get_addresses_and_variant_key(arguments)
    assert kernel._load_variant(key, arguments) is kernel._load_variant(key, arguments)
    compile_variant.assert_called_once()
