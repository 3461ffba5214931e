"""`dense_crf` against the reference and pydensecrf, and its invariants."""

import numpy as np
import pytest
import torch

from crispseg.kernels.crf import CrfParams, dense_crf, reference

from helpers.inputs import (
    SMALL_SIGMA_PARAMS,
    get_agreement,
    get_relative_error,
    load_sample_image,
    make_coarse_logits,
    make_crf_inputs,
    to_guide,
)

MANY_CHANNEL_PARAMS = CrfParams(4, 7.3, 41.3, 1, 2.1)


def assert_close_to_scale(actual, expected, tolerance):
    """Assert that the norm of the error, and each element of it, is small relative to `expected`."""
    assert get_relative_error(actual, expected) < tolerance
    max_error = 2 * tolerance * expected.abs().max().item()
    torch.testing.assert_close(actual.cpu().float(), expected, rtol=0, atol=max_error)


def check_float32_against_reference(device, label_count, shape, channel_count, params):
    logits, guide = make_crf_inputs("cpu", label_count, shape, channel_count=channel_count)
    device_logits = logits.to(device, copy=True).requires_grad_()
    actual = dense_crf(device_logits, guide.to(device), params, 2)
    expected = reference.dense_crf(logits.requires_grad_(), guide, params, 2)
    output_gradient = torch.randn_like(expected)
    actual.backward(output_gradient.to(device))
    expected.backward(output_gradient)
    assert actual.is_contiguous()
    assert_close_to_scale(actual, expected, 1e-4)
    assert_close_to_scale(device_logits.grad, logits.grad, 1e-4)


def check_float16_against_reference(device, label_count, shape, channel_count, params, gradient_scales):
    """Check a batch with an image for each of `gradient_scales`, the factor on that image's output gradient."""
    logits, guide = make_crf_inputs("cpu", label_count, shape, len(gradient_scales), channel_count)
    device_logits = logits.to(device, torch.float16).requires_grad_()
    reference_logits = logits.half().float().requires_grad_()
    actual = dense_crf(device_logits, guide.to(device), params, 2)
    expected = reference.dense_crf(reference_logits, guide, params, 2)
    output_gradient = torch.stack([scale * torch.randn_like(logits[0]) for scale in gradient_scales]).half()
    actual.backward(output_gradient.to(device))
    expected.backward(output_gradient.float())
    assert_close_to_scale(actual, expected, 2e-3)
    for actual_gradient, expected_gradient in zip(device_logits.grad, reference_logits.grad, strict=True):
        assert_close_to_scale(actual_gradient, expected_gradient, 4e-3)


@pytest.mark.parametrize(
    ("label_count", "shape", "channel_count", "params"),
    [
        pytest.param(5, (9, 16), 3, SMALL_SIGMA_PARAMS, id="two-blocks"),
        pytest.param(21, (5, 6), 3, CrfParams(2, 7.3, 11.7, 3, 2.1, "after"), id="after"),
        pytest.param(2, (3, 4, 5), 1, CrfParams(4, (1.1, 3.3, 5.7), 9.1, 1, (0.7, 1.3, 2.1)), id="volume"),
        pytest.param(2, (2, 3), 16, CrfParams(4, (7.3, 3.1), 41.3, 1, 2.1), id="16-channels"),
        pytest.param(3, (2, 3), 9, MANY_CHANNEL_PARAMS, id="15-corners"),
        pytest.param(3, (2, 3), 10, MANY_CHANNEL_PARAMS, id="16-corners"),
        pytest.param(150, (2, 2), 3, SMALL_SIGMA_PARAMS, id="150-labels"),
        pytest.param(3, (1, 1), 3, SMALL_SIGMA_PARAMS, id="one-pixel"),
        pytest.param(3, (1, 70), 3, SMALL_SIGMA_PARAMS, id="one-row"),
    ],
)
def test_dense_crf_output_and_gradient_match_the_reference(device, label_count, shape, channel_count, params):
    check_float32_against_reference(device, label_count, shape, channel_count, params)


@pytest.mark.parametrize(
    ("spatial_weight", "normalization"), [(2, "symmetric"), (0, "symmetric"), (-1, "symmetric"), (2, "after")]
)
def test_dense_crf_matches_the_reference_when_cpu_bands_share_vertices(monkeypatch, spatial_weight, normalization):
    monkeypatch.setattr("crispseg.kernels.lattice.cpu.bands.MIN_BAND_POINTS", 16)
    check_float32_against_reference("cpu", 5, (9, 16), 3, CrfParams(4, 7.3, 11.7, spatial_weight, 2.1, normalization))


@pytest.mark.parametrize(("label_count", "shape"), [(1000, (2, 2)), (3, (1, 700))])
def test_dense_crf_matches_the_reference_for_many_labels_or_a_long_row(compiled, label_count, shape):
    check_float32_against_reference(compiled, label_count, shape, 3, SMALL_SIGMA_PARAMS)


@pytest.mark.parametrize(
    ("label_count", "shape", "channel_count", "params"),
    [
        pytest.param(2, (3, 3, 5), 1, CrfParams(4, (1.1, 3.3, 5.7), 9.1, -1, (0.7, 1.3, 2.1)), id="volume"),
        pytest.param(3, (2, 3), 16, CrfParams(4, 7.3, 41.3, 0, 2.1), id="16-channels"),
        pytest.param(3, (8, 8), 2, CrfParams(4, 7.3, 0.9, 1, 2.1), id="few-shared-vertices"),
        pytest.param(3, (2, 3), 9, MANY_CHANNEL_PARAMS, id="15-corners"),
        pytest.param(3, (2, 3), 10, MANY_CHANNEL_PARAMS, id="16-corners"),
        pytest.param(150, (2, 2), 3, SMALL_SIGMA_PARAMS, id="150-labels"),
        pytest.param(300, (1, 2), 3, SMALL_SIGMA_PARAMS, id="too-wide-for-tiles"),
        pytest.param(3, (1, 1), 3, SMALL_SIGMA_PARAMS, id="one-pixel"),
        pytest.param(3, (1, 70), 3, SMALL_SIGMA_PARAMS, id="one-row"),
        pytest.param(3, (35, 2), 3, SMALL_SIGMA_PARAMS, id="two-columns"),
    ],
)
def test_dense_crf_float16_matches_the_reference(device, label_count, shape, channel_count, params):
    """The gradient is small enough to underflow without scaling. The interpreter is slow, so it gets one image."""
    gradient_scales = [1, 1e-4] if device.type == "cuda" else [1e-4]
    check_float16_against_reference(device, label_count, shape, channel_count, params, gradient_scales)


def test_dense_crf_float16_scales_each_images_gradient_separately(device):
    check_float16_against_reference(device, 21, (9, 11), 3, SMALL_SIGMA_PARAMS, [1, 1e-4])


def test_dense_crf_float16_matches_the_reference_without_tiles(device, monkeypatch):
    monkeypatch.setattr("crispseg.kernels.lattice.cuda.can_use_tiles", lambda _: False)
    monkeypatch.delattr("crispseg.kernels.lattice.cuda.tiled.filter.build_topology")
    check_float16_against_reference(device, 21, (3, 4), 3, SMALL_SIGMA_PARAMS, [1, 1e-4])


@pytest.mark.parametrize("label_count", [3, 21, 40, 100, 200])
@pytest.mark.parametrize(("shape", "channel_count"), [((20, 30), 3), ((4, 8, 8), 16)])
def test_dense_crf_float16_matches_the_reference_when_few_vertices_are_shared(gpu, label_count, shape, channel_count):
    """Each tile has nearly the maximum number of tile vertices, which would take the interpreter minutes."""
    logits, guide = make_crf_inputs("cpu", label_count, shape, 2, channel_count)
    params = CrfParams(4, 7.3, 0.9, 1, 0.7)
    expected = reference.dense_crf(logits.half().float(), guide, params, 2)
    assert get_relative_error(dense_crf(logits.to(gpu, torch.float16), guide.to(gpu), params, 2), expected) < 2e-3


@pytest.mark.parametrize(("image_name", "sigma_xy", "sigma_color"), [("astronaut", 80, 13), ("chelsea", 160, 3)])
def test_dense_crf_labels_match_pydensecrf(compiled, image_name, sigma_xy, sigma_color):
    pydensecrf = pytest.importorskip("pydensecrf.densecrf")
    image = load_sample_image(image_name, (500, 375))
    logits = make_coarse_logits(21, 375, 500)
    crf = pydensecrf.DenseCRF2D(500, 375, 21)
    crf.setUnaryEnergy(-logits.reshape(21, -1).numpy())
    crf.addPairwiseGaussian(3, 3)
    crf.addPairwiseBilateral(sigma_xy, sigma_color, np.array(image), 5)
    expected = np.array(crf.inference(10)).argmax(0).reshape(1, 375, 500)
    params = CrfParams(5, sigma_xy, sigma_color, 3, 3)
    actual = dense_crf(logits.to(compiled), to_guide(image).to(compiled), params, 10)
    assert get_agreement(actual.argmax(1), expected) >= 0.999
    assert get_agreement(logits.argmax(1), expected) < 0.9


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_dense_crf_gpu_labels_match_the_cpu(gpu, dtype):
    guide = torch.cat([to_guide(load_sample_image(name, (500, 375))) for name in ("astronaut", "coffee")])
    logits = make_coarse_logits(21, 375, 500, batch_size=2).to(dtype)
    actual = dense_crf(logits.to(gpu), guide.to(gpu), iterations=10)
    expected = dense_crf(logits.float(), guide, iterations=10)
    assert get_agreement(actual.argmax(1), expected.argmax(1)) >= 0.999


def test_dense_crf_batch_equals_single_calls(device):
    logits, guide = make_crf_inputs(device, shape=(3, 4), batch_size=3)
    expected = torch.cat([dense_crf(logits[i : i + 1], guide[i : i + 1], SMALL_SIGMA_PARAMS, 2) for i in range(3)])
    assert get_relative_error(dense_crf(logits, guide, SMALL_SIGMA_PARAMS, 2), expected) < 1e-6


@pytest.mark.parametrize("seed", range(3))
def test_dense_crf_commutes_with_a_permutation_of_the_labels(compiled, seed):
    torch.manual_seed(seed)
    logits, guide = make_crf_inputs(compiled, 11, (20, 30))
    permutation = torch.randperm(11)
    expected = dense_crf(logits, guide)[:, permutation]
    assert get_relative_error(dense_crf(logits[:, permutation], guide), expected) < 1e-5


def test_dense_crf_accepts_strided_views(device):
    logits, guide = make_crf_inputs(device, shape=(4, 4), batch_size=2)
    column_major_logits = logits.mT.contiguous().mT
    strided_guide = guide.permute(0, 2, 3, 1).repeat_interleave(2, 2)[:, :, ::2].permute(0, 3, 1, 2)
    expected = dense_crf(logits, guide, SMALL_SIGMA_PARAMS, 1)
    assert get_relative_error(dense_crf(column_major_logits, strided_guide, SMALL_SIGMA_PARAMS, 1), expected) < 1e-6


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float64, 1e-5), (torch.float16, 3e-3), (torch.bfloat16, 1e-2), (torch.uint8, 1e-5)]
)
def test_dense_crf_accepts_other_dtypes(device, dtype, tolerance):
    _, guide = make_crf_inputs("cpu", shape=(3, 4))
    logits = torch.randint(4, (1, 3, 3, 4)).float()
    actual = dense_crf(logits.to(device, dtype), guide.to(device, dtype), SMALL_SIGMA_PARAMS, 2)
    assert actual.dtype == (torch.float32 if dtype == torch.uint8 else dtype)
    assert get_relative_error(actual, reference.dense_crf(logits, guide, SMALL_SIGMA_PARAMS, 2)) < tolerance


def test_dense_crf_one_channel_means_two_classes(compiled):
    logits, guide = make_crf_inputs(compiled, 1)
    expected = dense_crf(torch.cat([-logits / 2, logits / 2], 1), guide).softmax(1)[:, 1:]
    assert get_relative_error(dense_crf(logits, guide).sigmoid(), expected) < 1e-5


def test_dense_crf_defaults_correct_flipped_labels(compiled):
    target = torch.zeros(1, 96, 96, dtype=torch.long)
    target[:, 20:70, 30:80] = 1
    guide = torch.tensor([[200, 40, 40], [30, 60, 220]], dtype=torch.uint8)[target].permute(0, 3, 1, 2)
    noisy_labels = target ^ (torch.rand(target.shape) < 0.1)
    logits = (0.1 + 0.8 * torch.nn.functional.one_hot(noisy_labels)).log().permute(0, 3, 1, 2)
    assert torch.equal(dense_crf(logits.to(compiled), guide.to(compiled)).argmax(1).cpu(), target)
