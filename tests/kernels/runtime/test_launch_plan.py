"""Launch plans, through `dense_crf` and `CrfRnn`, whose repeated calls replay them."""

import gc
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest
import torch

from crispseg.kernels.crf import CrfParams, dense_crf, ops, reference, run_crf
from crispseg.kernels.lattice.interface import build_topology
from crispseg.kernels.runtime import launch_plan

from helpers.inputs import PRECISIONS, SMALL_SIGMA_PARAMS, get_relative_error, make_crf_inputs

on_triton = pytest.mark.parametrize("device", ["triton"], indirect=True)


@pytest.fixture(autouse=True)
def build_spy(monkeypatch):
    """Counts the calls that aren't replays. Each test starts with no plans."""
    monkeypatch.setattr(launch_plan, "_plans", OrderedDict())
    spy = Mock()

    def count_and_build(*arguments):
        spy()
        return build_topology(*arguments)

    monkeypatch.setattr(ops, "build_topology", count_and_build)
    return spy


@pytest.fixture
def poisoned_memory(monkeypatch):
    """Fills each buffer of a replay with garbage, so that an operation that the plan omits changes the result."""
    allocate_base = launch_plan._Replay.allocate_base

    def allocate_and_poison(replay, shape, dtype):
        allocate_base(replay, shape, dtype)
        replay.bases[-1].view(torch.uint8).fill_(0x7E)

    monkeypatch.setattr(launch_plan._Replay, "allocate_base", allocate_and_poison)


@on_triton
@pytest.mark.parametrize(("dtype", "tolerance"), PRECISIONS)
def test_launch_plan_replays_other_inputs(device, build_spy, poisoned_memory, dtype, tolerance):
    _, base_guide = make_crf_inputs("cpu", 3, (2, 3))
    flat_guide = torch.zeros_like(base_guide)
    # A first call, a recording, a recording of a larger lattice, and a replay of each.
    guides = [flat_guide, flat_guide, 4 * base_guide, flat_guide, 4 * base_guide]
    for guide, expected_build_count in zip(guides, [1, 2, 3, 3, 3], strict=True):
        logits = torch.randn(1, 3, 2, 3)
        matrices = torch.randn(2, 3, 3)
        actual = run_crf(logits.to(device, dtype), guide.to(device), SMALL_SIGMA_PARAMS, 1, matrices.to(device))
        expected = reference.dense_crf(logits, guide, SMALL_SIGMA_PARAMS, 1, matrices)
        assert get_relative_error(actual, expected) < tolerance
        assert build_spy.call_count == expected_build_count


@pytest.mark.parametrize(("dtype", "tolerance"), PRECISIONS)
def test_launch_plan_depends_on_the_parameters_and_the_layout(gpu, poisoned_memory, dtype, tolerance):
    logits, guide = make_crf_inputs(gpu, 3, (20, 30))
    logits = logits.to(dtype)
    calls = [
        (logits, guide, SMALL_SIGMA_PARAMS, 2),
        (logits, guide, SMALL_SIGMA_PARAMS, 3),
        (logits, guide, CrfParams(3, 7.3, 11.7, 1, 2.1), 2),
        (logits, guide, CrfParams(4, 7.3, 11.9, 1, 2.1), 2),
        (logits, guide, CrfParams(4, 7.3, 11.7, 1, 2.1, "after"), 2),
        (logits, guide.contiguous(memory_format=torch.channels_last), SMALL_SIGMA_PARAMS, 2),
        (logits, torch.cat([guide, guide + 9], 1)[:, 1:4], SMALL_SIGMA_PARAMS, 2),
        (logits, torch.cat([guide, guide + 9], 1)[:, 3:], SMALL_SIGMA_PARAMS, 2),
        (logits.view(1, 3, 30, 20), guide.view(1, 3, 30, 20), SMALL_SIGMA_PARAMS, 2),
    ]
    for call_logits, call_guide, params, iterations in 3 * calls:
        expected = reference.dense_crf(call_logits.cpu().float(), call_guide.cpu(), params, iterations)
        assert get_relative_error(dense_crf(call_logits, call_guide, params, iterations), expected) < 2 * tolerance


def test_launch_plan_is_not_recorded_from_inputs_that_share_memory(gpu):
    logits, guide = make_crf_inputs(gpu)
    for _ in range(3):
        dense_crf(logits, logits, SMALL_SIGMA_PARAMS, 2)
    expected = reference.dense_crf(logits.cpu(), guide.cpu(), SMALL_SIGMA_PARAMS, 2)
    assert get_relative_error(dense_crf(logits, guide.float(), SMALL_SIGMA_PARAMS, 2), expected) < 1e-5


def test_launch_plan_replay_raises_the_range_error(gpu):
    logits, guide = make_crf_inputs(gpu)
    for _ in range(3):
        dense_crf(logits, guide.float(), SMALL_SIGMA_PARAMS)
    with pytest.raises(ValueError, match="bilateral_sigma_color is too small"):
        dense_crf(logits, guide.float() * 1e9, SMALL_SIGMA_PARAMS)


def test_launch_plan_holds_no_device_memory_and_plans_are_bounded(gpu, monkeypatch):
    monkeypatch.setattr(launch_plan, "MAX_PLAN_COUNT", 2)
    gc.collect()
    baseline_bytes = torch.cuda.memory_allocated()
    for width in 3 * [30] + 3 * [31] + 3 * [32]:
        dense_crf(*make_crf_inputs(gpu, 3, (20, width)))
    assert torch.cuda.memory_allocated() == baseline_bytes
    assert len(launch_plan._plans) == 2


def test_launch_plan_is_shared_by_threads_on_their_own_streams(gpu):
    def measure_max_error(contrast):
        with torch.cuda.stream(torch.cuda.Stream()):
            logits = torch.randn(1, 21, 90, 120, device=gpu)
            guide = torch.randint(contrast, (1, 3, 90, 120), dtype=torch.uint8, device=gpu)
            expected = dense_crf(logits.requires_grad_(), guide)  # a gradient keeps it out of launch plans
            outputs = [dense_crf(logits.detach(), guide) for _ in range(20)]
            return max(get_relative_error(output, expected) for output in outputs)

    with ThreadPoolExecutor(4) as executor:
        assert max(executor.map(measure_max_error, [30, 30, 100, 256])) < 1e-5
