"""The GPU's approximate CRF against exact mean field. Without a GPU, it runs under Triton's interpreter."""

import math

import pytest
import torch
from torch.nn.functional import interpolate

from crispseg.kernels.crf import CrfParams, run_crf
from crispseg.kernels.crf.mean_field import pad_matrices
from crispseg.kernels.scores import AxisMapping, get_padded_label_count, pack
from crispseg.kernels.sparse_crf import policy

from helpers.inputs import get_agreement, load_sample_image, to_guide

cuda = pytest.importorskip("crispseg.kernels.sparse_crf.cuda")

# With σ_xy below 1, every pixel is a sample.
DENSE_PARAMS = CrfParams(bilateral_sigma_xy=7.3, bilateral_sigma_color=11.7, spatial_sigma_xy=0.9)


@pytest.fixture
def triton_device(request):
    if torch.cuda.is_available():
        return request.getfixturevalue("gpu")
    request.getfixturevalue("interpreter")
    return torch.device("cpu")


def map_centers(size, source_size):
    return tuple(map(AxisMapping.align_centers, size, source_size))


def make_image(device, logits, guide, params, result_size=None, has_matrices=False):
    """Return a `SparseCrfImage` for coarse `logits` (1, L, h, w) and `guide` (1, 3, H, W)."""
    size = guide.shape[2:]
    result_size = result_size or size
    geometry = cuda.Geometry(
        tuple(logits.shape[2:]),
        map_centers(size, logits.shape[2:]),
        map_centers(result_size, size),
        tuple(map(tuple, params.get_sigmas(2, 3, torch.uint8))),
        (1.0, 1.0) if has_matrices else (params.spatial_weight, params.bilateral_weight),
    )
    scores = pack(logits, torch.float32).half().view(*logits.shape[2:], -1)
    labels = torch.full(result_size, 255, dtype=torch.uint8, device=device)
    return cuda.SparseCrfImage(geometry, scores.to(device), guide.to(device), labels, torch.zeros_like(labels))


def create_crf(device, label_count, matrices=None):
    row_width = get_padded_label_count(label_count)
    if matrices is not None:
        matrices = pad_matrices(matrices, row_width, torch.float16).to(device)
    return cuda.SparseCrf(device, row_width, policy.get_thresholds(5), matrices)


def run_batch(crf, images, iterations, use_graph=False):
    """Return the overflow flags, once the batch has finished."""
    overflow_flags = crf.launch(images, iterations, use_graph)
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return overflow_flags.tolist()[: len(images)]


def compute_exact_scores(logits, guide, params, iterations, matrices=None):
    return run_crf(interpolate(logits, guide.shape[2:], mode="bilinear"), guide, params, iterations, matrices)


def make_guide(height, width):
    return to_guide(load_sample_image("chelsea", (width, height)))


@pytest.mark.parametrize("has_matrices", [False, True])
def test_sparse_crf_with_every_pixel_sampled_equals_exact_crf(triton_device, has_matrices, monkeypatch):
    monkeypatch.setattr(policy, "MIN_PROBABILITY_CHANGE", 0.0)
    guide = make_guide(9, 14) // 2
    logits = torch.full((1, 11, 3, 4), -30.0)
    logits[:, [1, 4, 10]] = 0.4 * torch.randn(1, 3, 3, 4)
    matrices = None
    if has_matrices:
        matrices = torch.stack([torch.eye(11), 3 * torch.eye(11)]) + torch.rand(2, 11, 11)
    result_size = (18, 28) if has_matrices else (9, 14)
    image = make_image(triton_device, logits, guide, DENSE_PARAMS, result_size, has_matrices)
    assert run_batch(create_crf(triton_device, 11, matrices), [image], 2) == [0]

    scores = compute_exact_scores(logits, guide, DENSE_PARAMS, 2, matrices)
    confidence, labels = interpolate(scores, result_size, mode="bilinear")[0].softmax(0).max(0)
    assert get_agreement(image.labels, labels) > 0.98
    torch.testing.assert_close(image.confidence.cpu().float(), 255 * confidence, atol=2, rtol=0)


def test_sparse_crf_keeps_thin_line_between_samples(triton_device):
    """The network prefers the background along the line's lower half, and only its color links it to the upper half."""
    line_column = 16  # the regular samples are in odd columns, and in every fourth from 2
    guide = torch.full((1, 3, 32, 32), 200, dtype=torch.uint8)
    guide[..., line_column] = 20
    logits = torch.zeros(1, 2, 32, 32)
    logits[:, 1] = -9
    logits[:, 1, :16, line_column] = 3
    logits[:, 1, 16:, line_column] = -0.2
    params = CrfParams(bilateral_weight=4.5, spatial_weight=0.2)
    image = make_image(triton_device, logits, guide, params)
    assert run_batch(create_crf(triton_device, 2), [image], 2) == [0]

    expected_labels = compute_exact_scores(logits, guide, params, 2)[0].argmax(0)
    assert expected_labels[:, line_column].all()
    assert get_agreement(image.labels, expected_labels) == 1


def test_sparse_crf_keeps_forty_labels_and_isolates_a_nan_image(triton_device):
    expected_labels = (torch.arange(40) * 3 + 2).view(5, 8)
    logits = 12 * torch.nn.functional.one_hot(expected_labels, 150).permute(2, 0, 1)[None].float()
    guide = make_guide(5, 8).contiguous()
    images = [make_image(triton_device, x, guide, DENSE_PARAMS) for x in (logits * math.nan, logits)]
    assert run_batch(create_crf(triton_device, 150), images, 1) == [0, 0]
    assert not images[0].labels.any()
    assert get_agreement(images[1].labels, expected_labels) == 1


def test_sparse_crf_flags_only_the_image_that_overflows(triton_device, monkeypatch):
    monkeypatch.setattr(cuda.records, "SPARE_VERTEX_COUNT", 100)
    monkeypatch.setattr(cuda, "pack_geometry", cuda.pack_geometry.__wrapped__)
    logits = torch.zeros(1, 2, 2, 2)
    logits[:, 1] = 1
    noise = torch.randint(256, (1, 3, 6, 8), dtype=torch.uint8)
    images = [make_image(triton_device, logits, guide, DENSE_PARAMS) for guide in (noise, torch.zeros_like(noise))]
    assert run_batch(create_crf(triton_device, 2), images, 1) == [1, 0]
    assert images[1].labels.eq(1).all()


def test_sparse_crf_graph_serves_any_batch_that_fits(gpu):
    def make_images(sizes):
        torch.manual_seed(0)
        return [make_image(gpu, 3 * torch.randn(1, 21, 9, 12), make_guide(*size), CrfParams()) for size in sizes]

    crf = create_crf(gpu, 21)
    with torch.cuda.stream(torch.cuda.Stream()):
        crf.capture_graph(make_images([(400, 400)] * 3), 5)
        for sizes in ([(375, 500), (1, 1), (200, 3)], [(333, 500)], [(700, 900)]):
            images = make_images(sizes)
            assert not any(run_batch(crf, images, 5, use_graph=True))
            for image, single_image in zip(images, make_images(sizes), strict=True):
                run_batch(crf, [single_image], 5)
                assert get_agreement(image.labels, single_image.labels) > 0.9995


def test_select_labels_keeps_those_near_the_best_anywhere():
    scores = torch.tensor([[0, -1.9, -2.1, -9, -math.inf], [-5, -9, -9, 7, -math.inf]])
    assert policy.select_labels(scores, 2).tolist() == [0, 1, 3]
    assert policy.select_labels(scores * math.nan, 2).tolist() == [0]


def test_resize_batch_equals_resizing_each_image(triton_device):
    from crispseg.kernels.downsample.cuda_batch import resize_batch
    from crispseg.models.inference.preprocess import resize_image

    images = [make_guide(23, 5), make_guide(4, 31).contiguous(), make_guide(1, 1)]
    sizes = [(8, 9), (6, 7), (8, 9)]
    batch = torch.full((3, 3, 8, 9), -1.0)
    device_batch = batch.to(triton_device, copy=True)
    resize_batch([image.to(triton_device) for image in images], sizes, device_batch)
    for expected, image, size in zip(batch, images, sizes, strict=True):
        expected[:, : size[0], : size[1]] = resize_image(image, size)[0]
    torch.testing.assert_close(device_batch.cpu(), batch, atol=1e-2, rtol=0)
