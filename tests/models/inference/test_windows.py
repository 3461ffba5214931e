"""Windows, CRF tiles and the search of scales, with the networks of `helpers.scenes`."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from crispseg.models.errors import InputTooLargeError
from crispseg.models.inference import segmenter as segmenter_module
from crispseg.models.inference import windowed
from crispseg.models.inference.geometry import compute_grids
from crispseg.models.inference.jobs import Result, SegmentJob
from crispseg.models.inference.observer import BatchObserver
from crispseg.models.inference.pipeline import count_image_bytes
from crispseg.models.inference.tiles import plan_tiles
from crispseg.models.inference.uncertainty import (
    compute_uncertainty,
    is_improvement,
    list_finer_sides,
    needs_scale_search,
)
from crispseg.models.inference.windows import WindowBlender, plan_windows
from crispseg.models.loading import load_model

from helpers.inputs import get_agreement, load_sample_image
from helpers.scenes import SCENE_MODEL, make_checkerboard

SIZE = 384, 512
# The network resolves these squares at a long side of 512, but not at 256.
FINE_PIXELS, FINE_MASK = make_checkerboard(*SIZE, square_side=23)
COARSE_PIXELS, COARSE_MASK = make_checkerboard(*SIZE, square_side=256)


@pytest.fixture
def model(compiled):
    return load_model(SCENE_MODEL, compiled)


def run_job(model, pixels, **fields):
    (result,) = model.run([SegmentJob(pixels, pixels.shape[:2], **fields)])
    return result


@pytest.mark.parametrize(("side", "expected_count"), [(520, 1), (1000, 9), (2000, 30), (4000, 121)])
def test_plan_windows_count(side, expected_count):
    assert plan_windows((3000, 4000), side, (364, 504)).window_count == expected_count


@pytest.mark.parametrize("scores_size", [(1, 1), (12, 16), (13, 17), (48, 64)])
@pytest.mark.parametrize("size", [(200, 333), (1, 900), (50, 71)])
def test_window_blender_weights_sum_to_one_and_keep_padding(compiled, size, scores_size):
    image = torch.zeros(1, 3, *size, dtype=torch.uint8, device=compiled)
    blender = WindowBlender(image, plan_windows(size, max(size), (48, 64)), scores_size, 2, torch.float16)
    row = torch.tensor([3, -math.inf], dtype=torch.float16, device=compiled)
    for window in blender.iterate_windows():
        blender.add_scores(window, row.expand(*scores_size, 2))
    torch.testing.assert_close(blender.unary.scores, row.expand_as(blender.unary.scores), rtol=0, atol=0.01)


@pytest.mark.parametrize(("size", "side"), [((301, 413), "full"), ((301, 413), 700), ((21, 900), "full")])
@pytest.mark.parametrize("iterations", [0, 5])
def test_segment_windows_are_aligned_with_image(model, size, side, iterations):
    pixels, expected_mask = make_checkerboard(*size, square_side=37)
    (mask,) = model.segment([pixels], iterations, side)
    # A shift by two pixels along one axis would change 5% of the labels.
    assert get_agreement(mask, expected_mask) > 0.96


def test_segment_windows_mask_does_not_depend_on_batch(model):
    model.window_batch_size = 1
    (expected_mask,) = model.segment([FINE_PIXELS])
    model.window_batch_size = 7
    masks = model.segment([COARSE_PIXELS, FINE_PIXELS, COARSE_PIXELS[:40, :50]])
    assert get_agreement(masks[1], expected_mask) > 0.9999
    assert get_agreement(masks[0], COARSE_MASK) > 0.97


def test_segment_windows_with_graphs_match_eager_windows(gpu):
    model = load_model(device=gpu)
    image = load_sample_image("astronaut", (2000, 1500))
    (expected_mask,) = model.segment([image], network_side="full")
    model.capture_graphs(model.window_batch_size)
    assert get_agreement(model.segment([image], network_side="full")[0], expected_mask) > 0.999


@pytest.mark.parametrize(
    ("decoded_size", "is_halved"), [((901, 1203), False), ((451, 602), False), ((901, 1203), True)]
)
def test_plan_tiles_partitions_result_and_keeps_positions(decoded_size, is_halved):
    grids = compute_grids((901, 1203), decoded_size, is_halved, 500)
    tiles = plan_tiles(grids, sigma_xy=5, max_point_count=100**2)
    coverage = np.zeros((901, 1203), int)
    for tile in tiles:
        coverage[tile.result_slices] += 1
        assert max(tile.grids.crf_size) <= 103
        for axis, (_, step, offset) in enumerate(grids.result_to_image):
            tile_offset = tile.image_slices[axis].start + tile.grids.result_to_image[axis].offset
            assert tile_offset == pytest.approx(tile.result_slices[axis].start * step + offset)
    np.testing.assert_array_equal(coverage, 1)


def test_segment_crf_tiles_match_whole_crf(model, monkeypatch):
    pixels = np.array(load_sample_image("coffee", SIZE[::-1]))
    expected = run_job(model, pixels, network_side="full", confidence=True, network_labels=True)
    tile_counts = []

    def plan_small_tiles(grids, sigma_xy, max_point_count):
        tiles = plan_tiles(grids, sigma_xy, 150**2)
        tile_counts.append(len(tiles))
        return tiles

    monkeypatch.setattr(windowed, "plan_tiles", plan_small_tiles)
    actual = run_job(model, pixels, network_side="full", confidence=True)
    assert tile_counts == [15]
    crf_changed_count = np.count_nonzero(expected.labels != expected.network_labels)
    assert np.count_nonzero(actual.labels != expected.labels) < crf_changed_count / 10
    assert np.abs(actual.confidence.astype(int) - expected.confidence).mean() < 1


def test_launch_windows_fit_in_memory_that_whole_crf_exceeds(model):
    job = SegmentJob(FINE_PIXELS, SIZE, network_side="full")
    max_bytes = 6_000_000
    with pytest.raises(InputTooLargeError):
        model.launch([replace(job, network_side=64)], max_bytes=max_bytes)
    (result,) = model.launch([job], max_bytes=max_bytes).wait()
    assert get_agreement(result.labels, FINE_MASK) > 0.96


def test_segment_windows_crf_has_network_resolution_and_window_sigma(compiled):
    model = load_model(SCENE_MODEL, compiled, crf_side=64)
    scale = model.plan_scales(SegmentJob(FINE_PIXELS, SIZE, network_side=256)).first
    assert scale.grids.crf_size == (192, 256)
    window_scale = model.plan_scales(SegmentJob(FINE_PIXELS[:48, :64], (48, 64))).first
    assert scale.sigma_scale == pytest.approx(window_scale.sigma_scale)


def test_auto_uses_finer_scale_for_small_objects(model):
    result = run_job(model, FINE_PIXELS)
    assert result.network_side == 512
    assert get_agreement(result.labels, FINE_MASK) > 0.96
    assert get_agreement(run_job(model, FINE_PIXELS, network_side=64).labels, FINE_MASK) < 0.92


def test_auto_takes_one_pass_for_large_objects(model):
    (result,) = model.launch([SegmentJob(COARSE_PIXELS, SIZE)]).wait()
    assert result.scale_search is None
    assert result.network_side == 64


def test_auto_keeps_first_pass_if_finer_scale_is_as_uncertain(model):
    pixels = np.full((*SIZE, 3), (128, 0, 0), np.uint8)
    assert model.launch([SegmentJob(pixels, SIZE)]).wait()[0].scale_search is not None
    assert run_job(model, pixels).network_side == 64


def test_auto_does_not_sample_uncertainty_of_ordinary_image(model, monkeypatch):
    monkeypatch.delattr(segmenter_module, "sample_unary")
    assert run_job(model, FINE_PIXELS[:71, :95]).network_side == 64


@pytest.mark.parametrize(("max_windows", "expected_side"), [(1, 64), (9, 128), (100, 256)])
def test_auto_stops_at_max_windows(compiled, max_windows, expected_side):
    model = load_model(SCENE_MODEL, compiled, max_windows=max_windows)
    assert run_job(model, FINE_PIXELS).network_side == expected_side


def test_auto_uses_previous_scale_if_observer_aborts_windows(model):
    class Observer(BatchObserver):
        def on_windows(self, finished_count, remaining_count, crf_work):
            if finished_count and remaining_count > 50:
                raise InputTooLargeError("too slow")

    job = SegmentJob(FINE_PIXELS, SIZE)
    search_job = replace(job, scale_search=model.launch([job]).wait()[0].scale_search)
    assert model.launch([search_job], observer=Observer()).wait()[0].network_side == 256


def test_auto_stops_at_finest_scale_within_memory_limit(model):
    job = SegmentJob(FINE_PIXELS, SIZE, iterations=0)
    search_job = replace(job, scale_search=model.launch([job]).wait()[0].scale_search)
    finest_unary_bytes = 96 * 128 * 8 * model.dtype.itemsize
    max_bytes = count_image_bytes(job) + finest_unary_bytes // 2
    assert model.launch([search_job], max_bytes=max_bytes).wait()[0].network_side == 256


@pytest.mark.parametrize(("size", "expected_side"), [(SIZE, 256), ((60, 80), 64)])
def test_auto_uses_pixel_scale_regardless_of_max_windows(compiled, size, expected_side):
    model = load_model(SCENE_MODEL, compiled, max_windows=1)
    model.network.pixel_scale = 0.5
    assert run_job(model, COARSE_PIXELS[: size[0], : size[1]]).network_side == expected_side


@pytest.mark.parametrize("network_side", [64, 256])
def test_run_network_labels_equal_result_without_crf(model, network_side):
    result = run_job(model, FINE_PIXELS, network_side=network_side, network_labels=True)
    np.testing.assert_array_equal(result.network_labels, model.segment([FINE_PIXELS], 0, network_side)[0])


@pytest.mark.parametrize(("requested_side", "expected_side"), [(32, 64), (66, 64), (10**6, 160), ("full", 64)])
def test_plan_scales_clamps_request(model, requested_side, expected_side):
    job = SegmentJob(FINE_PIXELS[:30, :40], (30, 40), network_side=requested_side)
    assert model.plan_scales(job).first.network_side == expected_side


def test_segment_smaller_side_reduces_input_of_preset(compiled):
    model = load_model(device=compiled)
    pixels = np.array(load_sample_image("chelsea"))
    assert model.get_batch_key(SegmentJob(pixels, pixels.shape[:2], network_side=250)).input_shape == (182, 252)
    assert model.classes[model.segment([pixels], 0, 250)[0][150, 220]] == "cat"


@pytest.mark.parametrize("network_side", [0, -5, 1.5, True, None, "large", 10**7])
def test_segment_rejects_invalid_network_side(network_side):
    with pytest.raises(ValueError, match="network_side must be auto, full, or an integer"):
        load_model(SCENE_MODEL, "cpu").segment([FINE_PIXELS], network_side=network_side)


@pytest.mark.parametrize(("background_label", "expected"), [(0, 1 / 2), (1, 1 / 3)])
def test_compute_uncertainty_divides_by_foreground(background_label, expected):
    samples = Result(np.array([[0, 0, 1, 2]]), np.array([[255, 100, 255, 255]]))
    assert compute_uncertainty(samples, background_label) == pytest.approx(expected, abs=0.01)


def compute_uncertainty_without_background(uncertain_percent):
    confidence = np.where(np.arange(100) < uncertain_percent, 100, 255)
    return compute_uncertainty(Result(np.zeros(100, np.uint8), confidence), None)


@pytest.mark.parametrize(("uncertain_percent", "expected"), [(49, False), (51, True)])
def test_needs_scale_search_without_background(uncertain_percent, expected):
    assert needs_scale_search(compute_uncertainty_without_background(uncertain_percent), None) == expected


@pytest.mark.parametrize(
    ("coarse_percent", "fine_percent", "expected"), [(95, 73, True), (71, 46, True), (50, 44, False), (100, 99, False)]
)
def test_is_improvement_without_background(coarse_percent, fine_percent, expected):
    coarse_uncertainty = compute_uncertainty_without_background(coarse_percent)
    fine_uncertainty = compute_uncertainty_without_background(fine_percent)
    assert is_improvement(coarse_uncertainty, fine_uncertainty, scale_step=2) == expected


@pytest.mark.parametrize(
    ("image_side", "expected_sides"), [(749, []), (750, [750]), (1400, [1000]), (3000, [1000, 2000, 3000])]
)
def test_list_finer_sides(image_side, expected_sides):
    assert list_finer_sides(500, image_side) == expected_sides
