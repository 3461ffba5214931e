"""The function, run by cvat-sdk's own driver, which validates it. Only the task on the CVAT server is a mock."""

import logging
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import pytest
from PIL import Image

from helpers import toy
from helpers.server import TOY_MODEL, make_scene

driver = pytest.importorskip("cvat_sdk.auto_annotation.driver", reason="needs the `cvat` extra")
masks = pytest.importorskip("cvat_sdk.masks")
cvat = pytest.importorskip("crispseg.service.integrations.cvat")

CLASS_NAMES = ("background", "red", "green", "blue")
TASK_LABEL_OFFSET = 100

# Two red regions, and a blue one with a hole.
_, MASK = make_scene()
MASK[16:48, 104:144] = 1
MASK[88:108, 80:120] = 0
IMAGE = Image.fromarray(np.array(list(toy.COLORS.values()), np.uint8)[MASK])


@pytest.fixture
def annotate(monkeypatch):
    """A function that annotates a task whose one frame is `IMAGE`, and returns the uploaded shapes."""
    monkeypatch.setattr(toy.Network, "classes", CLASS_NAMES)
    labels = [
        SimpleNamespace(id=TASK_LABEL_OFFSET + index, name=name, type="any", attributes=[], sublabels=[])
        for index, name in enumerate(CLASS_NAMES)
        if name != "background"
    ]
    samples = [SimpleNamespace(frame_index=0, frame_name="a.png", media=SimpleNamespace(load_image=lambda: IMAGE))]
    dataset = SimpleNamespace(labels=labels, samples=samples, iter_samples=lambda: nullcontext(samples))
    monkeypatch.setattr(driver, "TaskDataset", lambda *_, **__: dataset)

    def annotate_task(min_area=cvat.DEFAULT_MIN_AREA, **options):
        client = MagicMock(logger=logging.getLogger("cvat"))
        driver.annotate_task(client, 1, cvat.create(TOY_MODEL, "cpu", min_area=min_area), **options)
        return client.tasks.api.partial_update_annotations.call_args.kwargs["patched_labeled_data_request"].shapes

    return annotate_task


def get_class_ids(shapes):
    return [shape.label_id - TASK_LABEL_OFFSET for shape in shapes]


def test_cvat_masks_reproduce_the_segmentation(annotate):
    shapes = annotate()
    assert get_class_ids(shapes) == [1, 1, 3]
    bitmaps = [masks.decode_mask(shape.points, image_width=IMAGE.width, image_height=IMAGE.height) for shape in shapes]
    np.testing.assert_array_equal(np.tensordot(get_class_ids(shapes), bitmaps, 1), MASK)


def test_cvat_omits_first_class_of_unnamed_model(monkeypatch):
    names = [f"class {index}" for index in range(len(CLASS_NAMES))]
    monkeypatch.setattr(toy.Network, "classes", names)
    assert [label.name for label in cvat.create(TOY_MODEL, "cpu").spec.labels] == names[1:]


def test_cvat_polygons_are_the_exteriors(annotate):
    shapes = annotate(conv_mask_to_poly=True)
    assert [shape.type.value for shape in shapes] == ["polygon"] * 3
    assert list(shapes[1].points) == [104, 48, 144, 48, 144, 16, 104, 16]
    assert list(shapes[2].points) == [40, 120, 160, 120, 160, 75, 40, 75]


def test_cvat_omits_small_regions(annotate):
    assert get_class_ids(annotate(min_area=32 * 40 + 1)) == [1, 3]


def test_cvat_omits_regions_below_the_threshold(annotate):
    assert len(annotate(conf_threshold=0.9)) == 3
    assert len(annotate(conf_threshold=1)) == 0
