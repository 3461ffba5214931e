from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from torch.nn.functional import interpolate

from crispseg.kernels.crf import CrfParams, dense_crf
from crispseg.kernels.sparse_crf import policy
from crispseg.models.crf_rnn import CrfRnn
from crispseg.models.data.class_list import ClassList
from crispseg.models.data.dataset import open_dataset
from crispseg.models.data.layouts import open_layout
from crispseg.models.evaluation import evaluate_model
from crispseg.models.imaging.palette import VOC_CLASSES
from crispseg.models.inference.crf import CrfOutput
from crispseg.models.inference.jobs import Result, SegmentJob
from crispseg.models.inference.model_crf import ModelCrf
from crispseg.models.inference.preprocess import resize_image
from crispseg.models.inference.segmenter import Segmenter
from crispseg.models.inference.streams import DeviceStreams
from crispseg.models.loading import load_model

from helpers.inputs import get_agreement, load_sample_image, require_test_data, to_guide
from helpers.server import TOY_MODEL


@pytest.mark.parametrize("preset", ["dinov2s-fcn", "resnet50-fcn8s"])
def test_segment_presets_find_person_and_cat(compiled, preset):
    images = [load_sample_image("astronaut"), load_sample_image("chelsea")]
    person_mask, cat_mask = load_model(preset, compiled).segment(images)
    assert person_mask.shape == (512, 512)
    assert cat_mask.shape == (300, 451)
    assert VOC_CLASSES[person_mask[120, 225]] == "person"
    assert VOC_CLASSES[person_mask[20, 480]] == "background"
    assert VOC_CLASSES[cat_mask[150, 220]] == "cat"


def test_segment_equals_network_followed_by_crf_layer():
    model = load_model(device="cpu")
    image = load_sample_image("astronaut", (500, 375))
    with torch.no_grad():
        logits = model.network(resize_image(to_guide(image), (364, 504)))
        logits = interpolate(logits, (364, 504), mode="bilinear")
        logits = interpolate(logits, (375, 500), mode="bilinear", align_corners=True)
        expected_mask = model.crf(logits, to_guide(image)).argmax(1)[0]
    masks = model.segment([image, np.array(image), to_guide(image)[0]])
    for mask in masks:
        assert get_agreement(mask, expected_mask) > 0.999
    assert get_agreement(masks[0], logits.argmax(1)[0]) < 0.995


def test_segment_mask_does_not_depend_on_batch(compiled, monkeypatch):
    monkeypatch.setattr("crispseg.models.inference.pipeline.get_default_max_batch_size", lambda _: 8)
    model = load_model(device=compiled)
    model.capture_graphs(8)
    images = [
        load_sample_image("astronaut", (500, 375)),
        load_sample_image("chelsea", (1400, 1000)),
        load_sample_image("astronaut", (333, 500)),
        load_sample_image("coffee", (260, 190)),
        load_sample_image("chelsea", (640, 480)),
    ]
    for image, batched_mask in zip(images, model.segment(images), strict=True):
        assert get_agreement(batched_mask, model.segment([image])[0]) >= 0.999


def test_segment_gpu_matches_cpu(gpu):
    images = [load_sample_image("astronaut"), load_sample_image("chelsea", (1500, 1000))]
    gpu_masks = load_model(device=gpu).segment(images)
    cpu_masks = load_model(device="cpu").segment(images)
    for gpu_mask, cpu_mask in zip(gpu_masks, cpu_masks, strict=True):
        assert get_agreement(gpu_mask, cpu_mask) >= 0.998


def test_launch_on_other_streams_does_not_disturb_graph_replay(gpu):
    model = load_model(device=gpu)
    model.capture_graphs(1)
    images = [np.array(load_sample_image(name, (500, 375))) for name in ("astronaut", "chelsea")]
    expected_masks = model.segment(images[:1]) + model.segment(images[1:])
    all_streams = model.streams, DeviceStreams(model.device)
    batches = []
    for _ in range(20):
        for image, streams in zip(images, all_streams, strict=True):
            batches.append(model.launch([SegmentJob(image, (375, 500))], streams))
    for batch, expected_mask in zip(batches, expected_masks * 20, strict=True):
        assert get_agreement(batch.wait()[0].labels, expected_mask) >= 0.999


def test_segmenter_accuracy_on_voc_val_subset(compiled):
    layout = open_layout(require_test_data("voc"))
    dataset = open_dataset(layout, ClassList(VOC_CLASSES), layout.read_split("val")[:24])
    result = evaluate_model(load_model(device=compiled), dataset)
    assert result.with_crf.per_class[0] > 95
    assert result.with_crf.boundary > result.network.boundary + 1


@pytest.mark.filterwarnings("error:The given NumPy array is not writable")
def test_segment_accepts_read_only_array_without_warning():
    pixels = np.zeros((4, 4, 3), np.uint8)
    pixels.flags.writeable = False
    (mask,) = load_model(TOY_MODEL, "cpu").segment([pixels], iterations=0)
    np.testing.assert_array_equal(mask, 0)


def test_segment_rejects_single_image():
    with pytest.raises(TypeError, match="list"):
        load_model(TOY_MODEL, "cpu").segment(load_sample_image())


def test_segment_rejects_float_array():
    with pytest.raises(ValueError, match="uint8 RGB"):
        load_model(TOY_MODEL, "cpu").segment([np.zeros((4, 4, 3))])


@pytest.mark.parametrize("is_potts", [True, False])
def test_run_crf_overrides_replace_weights_and_sigma_in_result_pixels(is_potts):
    network = load_model(TOY_MODEL, "cpu").network
    crf = CrfRnn(4)
    if not is_potts:
        crf.compatibility_matrix.data[0, 1] = 1e-4
    model = Segmenter("toy", list("abcd"), network, crf, torch.device("cpu"))
    pixels = np.array(load_sample_image("astronaut", (64, 48)))
    overrides = {"bilateral_weight": 9, "bilateral_sigma_xy": 21.3, "bilateral_sigma_color": 31.7, "spatial_weight": 0}
    default, result = model.run(SegmentJob(pixels, (48, 64), crf_overrides=x) for x in ({}, overrides))
    logits = interpolate(network(to_guide(pixels).float()), (48, 64), mode="bilinear")
    expected_labels = dense_crf(logits, to_guide(pixels), CrfParams(**overrides)).argmax(1)[0]
    assert get_agreement(result.labels, expected_labels) > 0.995
    assert get_agreement(default.labels, expected_labels) < 0.97


def test_run_approximate_crf_matches_exact_crf(compiled):
    model = load_model("dinov2s-ade150", compiled)
    pixels = np.array(load_sample_image("astronaut", (400, 300)))
    job = SegmentJob(pixels, (300, 400), confidence=True, network_side=280, network_labels=True)
    result, exact_result = model.run([job, replace(job, exact_crf=True)])
    assert get_agreement(result.labels, exact_result.labels) > 0.993
    assert get_agreement(result.network_labels, exact_result.labels) < 0.98
    assert np.abs(result.confidence.astype(int) - exact_result.confidence).mean() < 5


@pytest.mark.parametrize("network_side", ["auto", 128])
def test_run_reruns_only_an_overflowing_image_exactly(gpu, network_side):
    model = load_model(TOY_MODEL, gpu)
    noise = np.random.default_rng(0).integers(250, size=(375, 500, 3), dtype=np.uint8)
    images = [noise, np.array(load_sample_image("astronaut", (500, 375)))]
    jobs = [SegmentJob(pixels, (375, 500), network_side=network_side) for pixels in images]
    model.max_windows = 1
    results = list(model.run(jobs))
    (exact_result,) = model.run([replace(jobs[0], exact_crf=True)])
    assert get_agreement(results[0].labels, exact_result.labels) > 0.999
    assert get_agreement(results[1].labels, next(model.run(jobs[1:])).labels) > 0.999


def make_toy_job(**fields):
    return SegmentJob(np.array(load_sample_image("astronaut", (256, 192))), (192, 256), **fields)


@pytest.mark.parametrize("network_side", [64, 256])
def test_run_replaces_overflowed_result_with_exact_result(monkeypatch, network_side):
    model = load_model(TOY_MODEL, "cpu")
    job = make_toy_job(network_side=network_side)
    assert model.is_windowed(job) == (network_side == 256)
    output = CrfOutput([Result(np.full(job.size, 255, np.uint8), None)], overflow_flags=torch.ones(1))
    monkeypatch.setattr(model.model_crf.approximation, "run", lambda *_: output)
    result, exact_result = model.run([job, replace(job, exact_crf=True)])
    assert get_agreement(result.labels, exact_result.labels) > 0.999


@pytest.mark.parametrize("network_side", [64, 256])
def test_run_uses_exact_crf_above_max_pixel_count(monkeypatch, network_side):
    model = load_model(TOY_MODEL, "cpu")
    monkeypatch.setattr(policy, "MAX_PIXEL_COUNT", 100)
    monkeypatch.setattr(model.model_crf.approximation, "run", lambda *_: pytest.fail("the approximation ran"))
    list(model.run([make_toy_job(network_side=network_side)]))


@pytest.mark.parametrize(("bilateral_weight", "has_approximation"), [(-8, False), (-0.1, True), (0, True), (8, True)])
def test_model_crf_has_no_approximation_if_pruned_label_can_win(bilateral_weight, has_approximation):
    crf = CrfRnn(4, params=CrfParams(bilateral_weight=bilateral_weight))
    model_crf = ModelCrf(crf, torch.device("cpu"), torch.float32)
    assert (model_crf.approximation is not None) == has_approximation


def test_check_memory_omits_scores_that_sampled_crf_never_stores(monkeypatch):
    model = load_model(TOY_MODEL, "cpu")
    monkeypatch.setattr("crispseg.models.inference.segmenter.uses_triton", lambda _: True)
    job = make_toy_job(network_side=64)
    network_bytes = model.check_memory([replace(job, iterations=0)], 10**9)
    assert model.check_memory([job], 10**9) == network_bytes
    assert model.check_memory([replace(job, exact_crf=True)], 10**9) > network_bytes


def test_run_result_does_not_depend_on_array_strides(gpu):
    job = make_toy_job(network_side=64)
    transposed_job = replace(job, pixels=job.pixels.swapaxes(0, 1).copy().swapaxes(0, 1))
    result, transposed_result = load_model(TOY_MODEL, gpu).run([job, transposed_job])
    assert get_agreement(transposed_result.labels, result.labels) > 0.999


def test_pruned_crf_reads_only_each_tiles_scores(monkeypatch):
    model = load_model(TOY_MODEL, "cpu")
    job = make_toy_job(network_side=256)
    (exact_result,) = model.run([replace(job, exact_crf=True)])
    select_labels = Mock(wraps=policy.select_labels)
    monkeypatch.setattr(policy, "select_labels", select_labels)
    monkeypatch.setattr("crispseg.models.inference.windowed.DEFAULT_MAX_BATCH_BYTES", 5_000_000)
    (result,) = model.run([job])
    assert get_agreement(result.labels, exact_result.labels) > 0.99
    row_counts = [call.args[0].shape[:2].numel() for call in select_labels.call_args_list]
    assert max(row_counts) < 48 * 64 / 2  # the toy network has a stride of 4
