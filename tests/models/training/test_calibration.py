import math
from dataclasses import replace

import numpy as np
import pytest

from crispseg.kernels.crf import DEFAULT_PARAMS
from crispseg.models.crf_rnn import CrfRnn
from crispseg.models.data.dataset import Sample
from crispseg.models.evaluation import evaluate_model
from crispseg.models.inference.segmenter import Segmenter
from crispseg.models.loading import load_model
from crispseg.models.serialization import ModelConfig
from crispseg.models.training.calibration import STRENGTHS, apply_best_strength, score_strengths

from helpers import scenes

CONFIG = ModelConfig(architecture="dinov2s-fcn", classes=["a", "b"])


@pytest.mark.parametrize(
    ("scores", "expected_weights", "expected_iterations"),
    [
        ([68, 70, 69, 64, 60], (2, 0.5), 5),
        ([68, 70, 69, 64, 71], (4, 1), 0),
        ([70] * 5, (4, 1), 5),
        ([math.nan] * 5, (4, 1), 5),
    ],
)
def test_apply_best_strength_chooses_the_best_weights_or_no_crf(scores, expected_weights, expected_iterations):
    config = apply_best_strength(CONFIG, scores)
    assert (config.crf.bilateral_weight, config.crf.spatial_weight) == expected_weights
    assert config.iterations == expected_iterations


def test_score_strengths_equals_separate_evaluations_with_one_network_pass(compiled, monkeypatch):
    model = load_model(scenes.SCENE_MODEL, compiled)
    boards = [scenes.make_checkerboard(48, 64, square_side) for square_side in (7, 13)]
    samples = [Sample(pixels, mask.astype(np.int16)) for pixels, mask in boards]
    expected = []
    for strength in STRENGTHS:
        crf = CrfRnn(2, 5, replace(DEFAULT_PARAMS, bilateral_weight=4 * strength, spatial_weight=strength))
        candidate = Segmenter(model.name, model.classes, model.network, crf, compiled)
        expected.append(evaluate_model(candidate, samples).with_crf.mean)
    assert max(expected) > min(expected) + 1

    batch_sizes = []
    forward = scenes.Network.forward

    def record_forward(network, images):
        batch_sizes.append(len(images))
        return forward(network, images)

    monkeypatch.setattr(scenes.Network, "forward", record_forward)
    assert score_strengths(model, samples) == pytest.approx(expected, abs=0.1)
    assert batch_sizes == [1, 1]
