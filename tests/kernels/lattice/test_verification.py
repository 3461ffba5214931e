"""The check of the tiled filter against the pointwise one."""

import pytest
import torch

from crispseg.kernels.crf import dense_crf, reference
from crispseg.kernels.runtime.precompile import precompile_kernels

from helpers.inputs import SMALL_SIGMA_PARAMS, get_relative_error, make_crf_inputs

verification = pytest.importorskip("crispseg.kernels.lattice.cuda.verification")
TiledFilter = verification.tiled_filter.TiledFilter

pytestmark = pytest.mark.parametrize("device", ["triton"], indirect=True)


@pytest.fixture(autouse=True)
def results(device, monkeypatch):
    """The results by variant, starting with none. The interpreter is checked too, on a smaller image."""
    results = {}
    monkeypatch.setattr(verification, "_is_verified_by_variant", results)
    if device.type == "cpu":
        monkeypatch.setattr(verification, "needs_verification", lambda _: True)
        monkeypatch.setattr(verification, "TEST_SHAPE", (2, 3))
    return results


def inject_fault(monkeypatch, method_name, corrupt):
    """Call `corrupt(tiled_filter)` after each call of a method of the tiled filter."""
    method = getattr(TiledFilter, method_name)

    def run_and_corrupt(tiled_filter, *arguments, **options):
        method(tiled_filter, *arguments, **options)
        corrupt(tiled_filter)

    monkeypatch.setattr(TiledFilter, method_name, run_and_corrupt)


def scale_sums(tiled_filter):
    tiled_filter.splat_sums.mul_(1.04)


def set_one_sum_to_nan(tiled_filter):
    tiled_filter.splat_sums[0, 0] = torch.nan


def raise_compiler_error(tiled_filter):
    raise RuntimeError("PassManager::run failed")


def check_dense_crf(device):
    logits, guide = make_crf_inputs("cpu", 3, (2, 3))
    device_logits = logits.to(device, torch.float16).requires_grad_()  # a gradient keeps it out of launch plans
    actual = dense_crf(device_logits, guide.to(device), SMALL_SIGMA_PARAMS, 1)
    assert get_relative_error(actual, reference.dense_crf(logits, guide, SMALL_SIGMA_PARAMS, 1)) < 2e-3


@pytest.mark.parametrize(
    ("method_name", "corrupt"),
    [
        ("slice_softmax_splat", scale_sums),
        ("slice_softmax_splat_backward", set_one_sum_to_nan),
        ("slice", raise_compiler_error),
    ],
)
def test_verification_replaces_a_faulty_tiled_kernel(device, results, monkeypatch, caplog, method_name, corrupt):
    if corrupt is set_one_sum_to_nan and device.type == "cpu":
        pytest.skip("needs a GPU: each check takes the interpreter seconds")
    inject_fault(monkeypatch, method_name, corrupt)
    check_dense_crf(device)
    assert list(results.values()) == [False]
    assert "using the pointwise kernels" in caplog.text


def test_verification_accepts_a_correct_kernel_once_and_not_in_a_dry_run(device, results, monkeypatch):
    precompile_kernels([lambda: check_dense_crf(device)], 1)
    assert results == {}
    check_dense_crf(device)
    assert list(results.values()) == [True]
    monkeypatch.delattr(verification, "measure_tiled_filter_error")
    monkeypatch.delattr(verification.pointwise_filter, "build_topology")
    check_dense_crf(device)


@pytest.mark.parametrize("dot_columns", [16, 32, 64, 128, 256])
@pytest.mark.parametrize(("axis_count", "channel_count"), [(2, 3), (3, 16)])
def test_verification_has_a_margin_over_rounding(device, gpu, axis_count, channel_count, dot_columns):
    variant = verification.Variant(gpu, axis_count, channel_count, torch.uint8, dot_columns)
    assert verification.measure_tiled_filter_error(variant) < verification.TOLERANCE / 2
