"""Probabilities from each path of the pipeline."""

import numpy as np
import pytest
import torch

from crispseg.kernels.scores import AxisMapping, pack
from crispseg.models.inference import argmax, windowed
from crispseg.models.inference.jobs import Prediction, RefineJob
from crispseg.models.inference.refiner import Refiner
from crispseg.models.inference.tiles import plan_tiles
from crispseg.models.loading import load_model

from helpers.inputs import get_agreement
from helpers.scenes import SCENE_MODEL, make_checkerboard

PIXELS, MASK = make_checkerboard(150, 200, square_side=37)


def test_compute_probabilities_matches_interpolated_softmax(compiled, monkeypatch):
    monkeypatch.setattr(argmax, "STRIP_SCORES", 8 * 31 * 4)  # strips of 4 rows, and a last one of 3
    logits = 3 * torch.randn(1, 5, 7, 9, generator=torch.Generator().manual_seed(0))
    scores = pack(logits.to(compiled), torch.float32).view(7, 9, -1)
    mapping = AxisMapping.align_centers(23, 7), AxisMapping.align_centers(31, 9)
    expected = torch.nn.functional.interpolate(logits, (23, 31), mode="bilinear").softmax(1)[0, [4, 0, 2]]
    actual = argmax.compute_probabilities(scores, mapping, (4, 0, 2))
    torch.testing.assert_close(actual.cpu(), expected.half(), rtol=0, atol=1e-3)


@pytest.mark.parametrize("network_side", [64, "full"])
@pytest.mark.parametrize("iterations", [0, 5])
def test_predict_probabilities_agree_with_mask(compiled, monkeypatch, iterations, network_side):
    monkeypatch.setattr(windowed, "plan_tiles", lambda grids, sigma_xy, _: plan_tiles(grids, sigma_xy, 100**2))
    model = load_model(SCENE_MODEL, compiled)
    (segmented,) = model.predict([PIXELS], iterations, network_side, probabilities=True)
    probabilities = segmented.probabilities
    assert (probabilities.shape, probabilities.dtype) == ((2, 150, 200), np.float16)
    np.testing.assert_allclose(probabilities.sum(0), 1, atol=2e-3)
    assert get_agreement(probabilities.argmax(0), segmented.mask) > 0.995
    (selected,) = model.predict([PIXELS], iterations, network_side, classes=["red"], probabilities=True)
    np.testing.assert_allclose(selected.probabilities, probabilities[1:], atol=0.02)


def test_refiner_returns_probabilities_only_for_jobs_that_request_them(compiled):
    prediction = Prediction("mask", MASK, 2)
    jobs = [RefineJob(PIXELS, MASK.shape, prediction=prediction, probability_labels=labels) for labels in [(), (1,)]]
    plain_result, result = Refiner(compiled).run(jobs)
    assert plain_result.probabilities is None
    assert get_agreement(result.probabilities[0] > 0.5, MASK) > 0.999
