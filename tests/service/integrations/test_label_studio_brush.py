"""Predictions, read by the decoder of Label Studio's SDK."""

import numpy as np
import pytest

from crispseg.models.errors import InvalidInputError
from crispseg.models.inference.jobs import Result
from crispseg.service.integrations.label_studio.brush import create_prediction
from crispseg.service.integrations.label_studio.label_config import find_brush_control

CLASSES = ("background", "pottedplant", "car", "bus", "dog")
LABEL_CONFIG = """
<View>
  <Image name="picture" value="$url"/>
  <BrushLabels name="unrelated" toName="picture"><Label value="Airplane"/></BrushLabels>
  <BrushLabels name="tag" toName="picture">
    <Label value="Potted Plant"/>
    <Label value="Vehicle" alias="v" predicted_values="car, bus"/>
    <Label value="Unknown"/>
  </BrushLabels>
</View>
"""

MASKS = {
    "noise": np.random.default_rng(0).integers(0, 5, (23, 31), np.uint8),
    "long runs": np.array([1, 0, 2], np.uint8).repeat([16_384, 40_000, 3_616]).reshape(200, 300),
    "one class": np.full((128, 128), 3, np.uint16),
    "one pixel": np.ones((1, 1), np.uint8),
    "background": np.zeros((4, 4), np.uint8),
}


def predict_brush_labels(labels, confidence):
    return create_prediction(Result(labels, confidence), find_brush_control(LABEL_CONFIG, CLASSES), "version")


@pytest.mark.parametrize("case", MASKS)
def test_create_prediction_decodes_with_the_sdk(case):
    brush = pytest.importorskip("label_studio_sdk.converter.brush", reason="needs `pip install label-studio-sdk`")
    labels = MASKS[case]
    regions = predict_brush_labels(labels, np.ones(labels.shape, np.uint8))["result"]
    layers = brush.decode_from_annotation("tag", [region | region["value"] for region in regions])
    expected = {"tag-Potted Plant-0": labels == 1, "tag-v-0": np.isin(labels, [2, 3])}
    assert set(layers) == {name for name, mask in expected.items() if mask.any()}
    for name, layer in layers.items():
        np.testing.assert_array_equal(layer, 255 * expected[name])


def test_create_prediction_scores_are_mean_probabilities():
    prediction = predict_brush_labels(np.array([[0, 1, 2, 3]], np.uint8), np.array([[255, 51, 102, 204]], np.uint8))
    assert prediction["score"] == 0.6
    assert [region["score"] for region in prediction["result"]] == [0.2, 0.6]
    assert {(region["from_name"], region["to_name"]) for region in prediction["result"]} == {("tag", "picture")}


@pytest.mark.parametrize(
    ("label_config", "expected"),
    [
        ("<View>", "not valid XML"),
        ('<!DOCTYPE View [<!ENTITY a "b">]><View/>', "DOCTYPE"),
        (LABEL_CONFIG.replace("BrushLabels", "PolygonLabels"), "needs a <BrushLabels>.*'pottedplant'"),
        (LABEL_CONFIG.replace("<Image", "<Text"), "on an <Image>"),
    ],
)
def test_find_brush_control_refuses_unusable_configuration(label_config, expected):
    with pytest.raises(InvalidInputError, match=expected):
        find_brush_control(label_config, CLASSES)
