import numpy as np
import pytest

from crispseg.models.errors import InvalidInputError
from crispseg.models.outputs.label_mapping import LabelMapping

NAMED = LabelMapping.from_label_count(4, ("background", "potted plant", "car, automobile", "7"))
NO_BACKGROUND = LabelMapping.from_label_count(3, ("wall", "sky", "tree"))
BINARY_MASK = LabelMapping(None, np.zeros((2, 3), np.uint8), np.array([0, 255], np.uint8), "gray")


@pytest.mark.parametrize(
    ("classes", "expected"),
    [("PottedPlant", (1,)), ("car, automobile, 0,", (2, 0)), ("7,3", (3,)), (["car, automobile", 1], (2, 1))],
)
def test_select_classes_finds_names_and_ids(classes, expected):
    assert NAMED.select_classes(classes).selection == expected


@pytest.mark.parametrize("classes", ["cat", "sky,3", "", " ,", []])
def test_select_classes_error_lists_known_classes(classes):
    with pytest.raises(InvalidInputError, match="the classes are wall, sky, tree"):
        NO_BACKGROUND.select_classes(classes)


@pytest.mark.parametrize(
    ("label_mapping", "classes", "expected"),
    [
        (NAMED, "1", [0, 1, 0, 0]),
        (NAMED, "background,1", [0, 1, 255, 255]),
        (NO_BACKGROUND, "sky", [255, 1, 255]),
        (BINARY_MASK, "255", [0, 255]),
        (LabelMapping.from_label_count(300), "0,299", [0, *[65535] * 298, 299]),
    ],
)
def test_get_ids_fills_unselected_classes(label_mapping, classes, expected):
    labels = np.arange(len(expected), dtype=np.uint16)[None]
    assert label_mapping.select_classes(classes).get_ids(labels).tolist() == [expected]


def test_get_foreground_labels_needs_background_or_selection():
    assert NAMED.get_foreground_labels() == (1, 2, 3)
    assert BINARY_MASK.get_foreground_labels() == (1,)
    with pytest.raises(InvalidInputError, match="set classes"):
        NO_BACKGROUND.get_foreground_labels()
