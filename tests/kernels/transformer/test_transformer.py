import pytest
import torch
from torch.nn.functional import gelu, layer_norm

from crispseg.kernels import transformer
from crispseg.kernels.runtime import dispatch
from crispseg.kernels.transformer import add_and_normalize, apply_linear_gelu, compute_attention

from helpers.inputs import get_relative_error


def assert_close_in_float16(actual, expected):
    torch.testing.assert_close(actual.cpu().double(), expected, rtol=2e-3, atol=2e-3)
    assert get_relative_error(actual, expected) < 1e-3


def compute_reference_attention(qkv):
    query, key, value = qkv.double().permute(2, 0, 3, 1, 4)
    return ((query @ key.mT / 8).softmax(-1) @ value).transpose(1, 2).flatten(2)


@pytest.mark.parametrize("token_count", [1, 64, 150])
def test_attention_matches_reference(device, token_count):
    qkv = torch.randn(2, token_count, 3, 2, 64).half()
    assert_close_in_float16(compute_attention(qkv.to(device)), compute_reference_attention(qkv))


@pytest.mark.parametrize("gap", [8, 14, 15, 200])
def test_attention_handles_a_distant_key_with_a_far_higher_score(device, gap):
    """With a `gap` of 15, exp(gap) overflows float16 even after the kernel's margin."""
    qkv = torch.randn(1, 70, 3, 1, 64) / 4
    qkv[:, :, 0, :, 0] = 8
    qkv[:, :, 1, :, 0] = 0
    qkv[:, 69, 1, :, 0] = gap
    qkv = qkv.half()
    assert_close_in_float16(compute_attention(qkv.to(device)), compute_reference_attention(qkv))


@pytest.mark.parametrize(("capability", "expected_launch_count"), [((7, 5), 0), ((8, 0), 2)])
def test_attention_uses_triton_from_compute_capability_8(request, monkeypatch, capability, expected_launch_count):
    """A CPU tensor poses as one on GPU 0."""
    cuda_backend = pytest.importorskip("crispseg.kernels.transformer.cuda")
    launches = []
    queried_indices = []
    monkeypatch.setattr(cuda_backend, "compute_attention", launches.append)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: queried_indices.append(index) or capability)
    monkeypatch.setitem(dispatch.BACKENDS, "cpu", "cuda")
    transformer.supports_triton_products.cache_clear()
    request.addfinalizer(transformer.supports_triton_products.cache_clear)
    qkv = torch.randn(1, 5, 3, 2, 64).half()
    qkv.get_device = lambda: 0
    compute_attention(qkv)
    compute_attention(qkv)
    assert len(launches) == expected_launch_count
    assert queried_indices == [0]


def test_add_and_normalize_matches_layer_norm(device):
    x, residual = (3 + 100 * torch.randn(2, 3, 5, 384)).half()
    total, normalized = add_and_normalize(x.to(device), residual.to(device), 1e-6)
    expected_total = x.double() + residual.double()
    assert_close_in_float16(total, expected_total)
    assert_close_in_float16(normalized, layer_norm(expected_total, [384]))


def test_apply_linear_gelu_matches_reference(compiled):
    x = torch.randn(2, 5, 64).half()
    weight = (torch.randn(32, 64) / 8).half()
    bias = torch.randn(32).half()
    output = apply_linear_gelu(x.to(compiled), weight.to(compiled), bias.to(compiled))
    assert_close_in_float16(output, gelu(x.double() @ weight.double().T + bias.double()))
