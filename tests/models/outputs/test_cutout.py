"""Cutouts of composites whose alpha is known."""

import io

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

from crispseg.models.inference.jobs import Result
from crispseg.models.loading import load_model
from crispseg.models.outputs import strips
from crispseg.models.outputs.cutout import make_cutout
from crispseg.models.outputs.label_mapping import LabelMapping

from helpers.scenes import SCENE_MODEL

FOREGROUND = np.array([150, 70, 30])
BACKGROUND = np.array([40, 200, 220])
LABEL_MAPPING = LabelMapping.from_label_count(3, ("background", "person", "dog"))
Y, X = np.indices((375, 500))
RADIUS = np.hypot(X - 250, Y - 190)
DISK = RADIUS < 100


def compose_image(alpha):
    noise = np.random.default_rng(0).normal(0, 1.5, (*alpha.shape, 3))
    return (BACKGROUND + alpha[..., None] * (FOREGROUND - BACKGROUND) + noise).round().astype(np.uint8)


def cut_out(image, labels, classes=None):
    return make_cutout(image, Result(labels.astype(np.uint8), None), LABEL_MAPPING.select_classes(classes))


@pytest.mark.parametrize("mask_radius", [99, 100, 101])
def test_make_cutout_recovers_soft_edge_without_halo(mask_radius):
    alpha = ndimage.gaussian_filter(DISK.astype(float), 1.2)
    mask = np.less(RADIUS, mask_radius)
    cutout = cut_out(compose_image(alpha), mask)
    assert np.abs(cutout[..., 3] / 255 - alpha).sum() < np.abs(mask - alpha).sum() / 2
    is_visible_edge = (cutout[..., 3] > 50) & (alpha < 0.9)
    assert np.abs(cutout[is_visible_edge, :3] - FOREGROUND).mean() < 15  # the image's own are off by about 60


def test_make_cutout_keeps_a_hair_that_the_mask_misses():
    is_hair = (Y == 190) & (X > 350) & (X < 360)
    cutout = cut_out(compose_image(np.maximum(DISK, 0.7 * is_hair)), DISK)
    assert cutout[is_hair, 3].mean() == pytest.approx(0.7 * 255, abs=40)
    assert not cutout[[187, 193], 354:362].any()


def test_make_cutout_follows_the_mask_where_colors_are_equal():
    cutout = cut_out(np.full((*DISK.shape, 3), 90, np.uint8), DISK)
    assert (cutout[RADIUS < 98] == (90, 90, 90, 255)).all()
    assert not cutout[RADIUS > 102].any()


def test_make_cutout_has_no_seam_between_kept_classes():
    image = compose_image(DISK)
    labels = DISK * (1 + (X > 250))
    cutout = cut_out(image, labels)
    np.testing.assert_array_equal(cutout[RADIUS < 97], np.insert(image[RADIUS < 97], 3, 255, axis=1))
    assert cut_out(image, labels, "dog")[190, [200, 300], 3].tolist() == [0, 255]


def test_make_cutout_restores_translucent_source():
    alpha = np.where(X < 250, 102, 255).astype(np.uint8)
    image = np.rint(255 + (FOREGROUND - 255) * (alpha[..., None] / 255)).astype(np.uint8)
    cutout = make_cutout(image, Result(DISK.astype(np.uint8), None), LABEL_MAPPING, alpha)
    np.testing.assert_allclose(cutout[190, [200, 300]], [[*FOREGROUND, 102], [*FOREGROUND, 255]], atol=1)
    assert not cutout[RADIUS > 130].any()


def test_make_cutout_does_not_depend_on_strips(monkeypatch):
    image = compose_image(ndimage.gaussian_filter(DISK.astype(float), 1))
    expected = cut_out(image, DISK)
    monkeypatch.setattr(strips, "STRIP_BYTES", 4 * 500 * 7)
    np.testing.assert_array_equal(cut_out(image, DISK), expected)


@pytest.mark.parametrize("size", [(1, 1), (1, 70), (70, 1), (5, 4), (33, 47)])
def test_make_cutout_handles_tiny_and_uniform_masks(size):
    image = np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8)
    assert not cut_out(image, np.zeros(size)).any()
    np.testing.assert_array_equal(cut_out(image, np.ones(size)), np.insert(image, 3, 255, axis=2))
    is_bright = image[..., 0] > 127
    alpha = cut_out(np.dstack([255 * is_bright.astype(np.uint8)] * 3), is_bright)[..., 3]
    np.testing.assert_array_equal(alpha > 127, is_bright)


def test_to_cutout_keeps_transparency_of_each_kind_of_source(tmp_path):
    pixels = np.full((32, 32, 4), (255, 0, 0, 255), np.uint8)
    pixels[8, 20] = 0
    path = tmp_path / "image.png"
    Image.fromarray(pixels).save(path)
    model = load_model(SCENE_MODEL, "cpu")
    sources = [path, Image.open(io.BytesIO(path.read_bytes())), Image.fromarray(pixels)]
    for segmented in model.predict(sources, classes=model.classes):
        np.testing.assert_array_equal(segmented.to_cutout(), pixels)
