from functools import cache

import numpy as np
import pytest
import torch

from crispseg.models.inference.jobs import Prediction, RefineJob
from crispseg.models.inference.refiner import Refiner

from helpers.inputs import get_agreement
from helpers.server import make_scene

PIXELS, TARGET = make_scene(240, 320)
SHIFTED = np.pad(TARGET[7:, 7:], (0, 7), "edge")


@cache
def get_refiner(device):
    return Refiner(device)


def refine(device, pixels, prediction, **fields):
    job = RefineJob(pixels, pixels.shape[:2], prediction=prediction, guide="features", **fields)
    return next(get_refiner(device).run([job])).labels


def test_feature_guide_corrects_logits_with_unused_classes_without_the_crf(compiled):
    logits = 6 * np.eye(40, dtype=np.float32)[9 * SHIFTED[::4, ::4]].transpose(2, 0, 1)
    labels = refine(compiled, PIXELS, Prediction("logits", logits, 40), iterations=0)
    assert get_agreement(SHIFTED, TARGET) < 0.94
    assert get_agreement(labels, 9 * TARGET) > 0.99


def test_feature_guide_keeps_a_line_that_is_thinner_than_a_cell(compiled):
    pixels, mask = make_scene(1200, 1600)
    mask[650:652, 100:1500] = 2
    pixels[mask == 2] = (255, 255, 0)
    labels = refine(compiled, pixels, Prediction("mask", mask, 4))
    assert (labels[mask == 2] == 2).mean() > 0.95
    assert get_agreement(labels, mask) > 0.999


def test_feature_guide_changes_less_at_a_higher_confidence(compiled):
    prediction = Prediction("mask", SHIFTED, 4)
    assert get_agreement(refine(compiled, PIXELS, prediction, mask_confidence=0.9999), SHIFTED) > 0.99


@pytest.mark.parametrize("label_count", [4, 6, 20])
def test_feature_guide_on_a_gpu_matches_the_cpu(gpu, label_count):
    prediction = Prediction("mask", SHIFTED, label_count)
    expected = refine(torch.device("cpu"), PIXELS, prediction)
    assert get_agreement(refine(gpu, PIXELS, prediction), expected) > 0.999
