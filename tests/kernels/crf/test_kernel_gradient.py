from dataclasses import replace

import pytest
import torch

from crispseg.kernels.crf import CrfParams, dense_crf, reference, run_crf
from crispseg.kernels.crf.ops import mean_field
from crispseg.kernels.lattice.reference import gaussian_filter

from helpers.inputs import (
    SMALL_SIGMA_PARAMS,
    get_cosine,
    get_relative_error,
    load_sample_image,
    make_coarse_logits,
    make_crf_inputs,
    to_guide,
)


def make_tensor_params(device="cpu", normalization="symmetric"):
    values = 3.0, [6.1, 8.3], [27.0, 31.0, 35.0], 1.5, [2.1, 2.7]
    return CrfParams(*(torch.tensor(value, device=device, requires_grad=True) for value in values), normalization)


def compute_guide_gradient(logits, guide, params=SMALL_SIGMA_PARAMS):
    guide = guide.detach().float().requires_grad_()
    (gradient,) = torch.autograd.grad(dense_crf(logits, guide, params, 2), guide, 1e-3 * logits.nan_to_num())
    return gradient


@pytest.mark.parametrize(
    ("normalization", "iterations", "has_matrices"), [("symmetric", 5, False), ("after", 5, True), ("after", 7, False)]
)
def test_kernel_gradient_agrees_with_the_exact_gaussian(compiled, normalization, iterations, has_matrices):
    logits, guide = make_crf_inputs("cpu", label_count=4, shape=(14, 18), batch_size=2)
    guide = guide.float().requires_grad_()
    params = make_tensor_params(normalization=normalization)
    matrices = torch.eye(4) + torch.randn(2, 4, 4) if has_matrices else None
    sigmas = [params.spatial_sigma_xy, params.bilateral_sigma_xy, params.bilateral_sigma_color]
    expected = reference.dense_crf(2 * logits, guide, params, iterations, matrices, gaussian_filter)
    device_matrices = matrices.to(compiled) if has_matrices else None
    actual = run_crf(2 * logits.to(compiled), guide.to(compiled), params, iterations, device_matrices)
    expected_gradients = torch.autograd.grad(expected, [guide, *sigmas], logits)
    actual_gradients = torch.autograd.grad(actual.cpu(), [guide, *sigmas], logits)
    assert get_cosine(actual_gradients[0], expected_gradients[0]) > 0.95
    for actual_gradient, expected_gradient in zip(actual_gradients, expected_gradients, strict=True):
        assert get_relative_error(actual_gradient, expected_gradient) < 0.3


@pytest.mark.parametrize("device", ["triton"], indirect=True)
def test_kernel_gradient_in_float16_on_triton_matches_float32_on_numba(device, monkeypatch):
    logits, guide = make_crf_inputs("cpu", shape=(3, 4), channel_count=1)
    actual = compute_guide_gradient(logits.to(device, torch.float16), guide.to(device))
    monkeypatch.undo()  # CPU tensors run on Numba again
    assert get_relative_error(actual, compute_guide_gradient(logits, guide)) < 2e-2


def test_kernel_gradient_of_a_volume_agrees_with_the_exact_gaussian(compiled):
    logits, guide = make_crf_inputs("cpu", shape=(5, 7, 9), channel_count=1)
    guide = guide.float().requires_grad_()
    sigma_xy = torch.tensor([2.3, 3.1, 4.7], requires_grad=True)
    params = CrfParams(bilateral_sigma_xy=sigma_xy, bilateral_sigma_color=21)
    expected = reference.dense_crf(logits, guide, params, 3, apply_filter=gaussian_filter)
    actual = dense_crf(logits.to(compiled), guide.to(compiled), params, 3).cpu()
    expected_gradients = torch.autograd.grad(expected, [guide, sigma_xy], logits)
    for actual_gradient, expected_gradient in zip(
        torch.autograd.grad(actual, [guide, sigma_xy], logits), expected_gradients, strict=True
    ):
        assert get_cosine(actual_gradient, expected_gradient) > 0.95


def test_kernel_gradient_of_the_guide_is_the_same_when_sigma_is_learned(compiled):
    logits, guide = make_crf_inputs(compiled, batch_size=2)
    params = make_tensor_params(compiled)
    expected = compute_guide_gradient(logits, guide, params.to_numbers())
    assert get_relative_error(compute_guide_gradient(logits, guide, params), expected) < 1e-3


def test_kernel_gradient_is_zero_at_a_nan_in_the_guide_and_finite_elsewhere(compiled):
    logits, guide = make_crf_inputs(compiled)
    guide = guide.float()
    guide[0, 1, 2, 3] = torch.nan
    logits[0, :, 4, 4] = torch.nan
    gradient = compute_guide_gradient(logits, guide)
    assert gradient.isfinite().all()
    assert not gradient[0, :, 2, 3].any()
    assert gradient.any()


def test_kernel_gradient_recovers_known_parameters(compiled):
    guide = to_guide(load_sample_image(size=(48, 48))).to(compiled)
    logits = (make_coarse_logits(3, 48, 48) + 2 * torch.randn(1, 3, 48, 48)).to(compiled)
    expected = torch.tensor([3.0, 12.0, 25.0, 1.5, 2.0])
    target = dense_crf(logits, guide, CrfParams(*expected.tolist()), 3)
    log_values = torch.tensor([2.0, 24.0, 10.0, 1.0, 4.0]).log().requires_grad_()
    optimizer = torch.optim.Adam([log_values], 0.1, betas=(0.8, 0.9))
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 60)
    for _ in range(60):
        optimizer.zero_grad()
        (dense_crf(logits, guide, CrfParams(*log_values.exp()), 3) - target).square().mean().backward()
        optimizer.step()
        scheduler.step()
    torch.testing.assert_close(log_values.detach().exp(), expected, rtol=0.1, atol=0)


@pytest.mark.parametrize("label_count", [1, 3])
def test_dense_crf_weight_tensors_pass_gradcheck(compiled, label_count):
    logits, guide = make_crf_inputs(compiled, label_count, shape=(3, 4))

    def refine(weights):
        params = replace(SMALL_SIGMA_PARAMS, spatial_weight=weights[0], bilateral_weight=weights[1:])
        return dense_crf(logits.double(), guide, params, 3)

    weights = torch.tensor([1.0, 4.0], dtype=torch.float64, requires_grad=True)
    assert get_relative_error(refine(weights), dense_crf(logits, guide, SMALL_SIGMA_PARAMS, 3)) < 1e-5
    assert torch.autograd.gradcheck(refine, weights, nondet_tol=1e-10)


def test_dense_crf_reads_a_sigma_tensor_at_each_call():
    logits, guide = make_crf_inputs("cpu")
    sigma = torch.tensor(5.0)
    params = CrfParams(bilateral_sigma_color=sigma)
    sigma.fill_(20)
    assert torch.equal(dense_crf(logits, guide, params), dense_crf(logits, guide, CrfParams(bilateral_sigma_color=20)))
    sigma.fill_(-1)
    with pytest.raises(ValueError, match="bilateral_sigma_color must be positive and finite, not -1"):
        dense_crf(logits, guide, params)


@pytest.mark.parametrize(
    ("fields", "error", "message"),
    [
        ({"spatial_weight": torch.ones(2)}, ValueError, "spatial_weight must have one element"),
        ({"spatial_sigma_xy": torch.ones(1, 2)}, ValueError, "spatial_sigma_xy must have at most one axis"),
        ({"bilateral_sigma_color": torch.ones(2)}, ValueError, "one for each of the 3 channels"),
        ({"spatial_sigma_xy": (torch.tensor(1.0), 2)}, TypeError, "combine its items with torch.stack"),
        ({"bilateral_weight": torch.tensor(True)}, TypeError, "bilateral_weight must be a tensor of real numbers"),
    ],
)
def test_dense_crf_rejects_an_invalid_tensor_field(fields, error, message):
    with pytest.raises(error, match=message):
        dense_crf(*make_crf_inputs("cpu"), CrfParams(**fields))


@pytest.mark.parametrize(("dtype", "offset"), [(torch.int16, -1000), (torch.uint16, 60000)])
def test_dense_crf_takes_a_16_bit_guide(compiled, dtype, offset):
    logits, guide = make_crf_inputs(compiled, shape=(3, 4, 5), channel_count=1)
    guide = guide.int() + offset
    actual = dense_crf(logits, guide.to(dtype), SMALL_SIGMA_PARAMS)
    assert get_relative_error(actual, dense_crf(logits, guide.float(), SMALL_SIGMA_PARAMS)) < 1e-5
    with pytest.raises(ValueError, match=f"bilateral_sigma_color must be given for a {dtype} guide"):
        dense_crf(logits, guide.to(dtype))


def test_mean_field_operator_passes_opcheck_with_kernel_gradients(compiled):
    logits, guide = make_crf_inputs(compiled)
    sigmas = torch.tensor([2.1, 2.1, 7.3, 7.3, 9, 9, 9], dtype=torch.float64, requires_grad=True)
    arguments = logits, guide.float().requires_grad_(), None, sigmas, [], [1.0, 4.0], "symmetric", 2, True
    assert set(torch.library.opcheck(mean_field, arguments, atol=1e-3, rtol=1e-3).values()) == {"SUCCESS"}
