"""`dense_crf` and `CrfRnn` in a CUDA graph."""

import pytest
import torch

from crispseg.kernels.crf import dense_crf, reference
from crispseg.kernels.lattice.interface import build_topology
from crispseg.kernels.lattice.terms import Term
from crispseg.models.crf_rnn import CrfRnn

from helpers.inputs import PRECISIONS, SMALL_SIGMA_PARAMS, get_relative_error, make_crf_inputs


@pytest.fixture
def simulated_capture(device, monkeypatch):
    """The Triton back end's device, on which builds take the path of a capture, with grids smaller than the work."""
    for module in ("lattice.cuda.capture", "lattice.cuda.hash_table", "runtime.launch_plan"):
        monkeypatch.setattr(f"crispseg.kernels.{module}.is_capturing", lambda _: True)
    monkeypatch.setattr("crispseg.kernels.lattice.cuda.capture.MAX_PROGRAM_COUNT", 2)
    return device


def capture_graph(function, *inputs):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = function(*inputs)
    return graph, output


def make_layer(label_count, device, dtype):
    layer = CrfRnn(label_count, 2, SMALL_SIGMA_PARAMS).requires_grad_(False)
    for parameter in layer.parameters():
        parameter += 0.3 * torch.randn_like(parameter) / label_count**0.5
    return layer.to(device, torch.promote_types(dtype, torch.float32))


@pytest.mark.parametrize(("dtype", "tolerance"), [*PRECISIONS, (torch.float64, 1e-10)])
@pytest.mark.parametrize(("use_layer", "label_count"), [(False, 21), (True, 21), (True, 70)])
def test_cuda_graph_replay_matches_an_eager_call_on_other_inputs(gpu, use_layer, label_count, dtype, tolerance):
    refine = make_layer(label_count, gpu, dtype) if use_layer else dense_crf
    logits, low_contrast_guide = make_crf_inputs(gpu, label_count, (75, 101), batch_size=2)
    logits = logits.to(dtype)
    guide = torch.zeros_like(low_contrast_guide)
    refine(logits, guide)
    graph, output = capture_graph(refine, logits, guide)
    for new_guide in (torch.randint_like(guide, 256), low_contrast_guide, torch.full_like(guide, 200)):
        guide.copy_(new_guide)
        logits.normal_(0, 3)
        graph.replay()
        assert get_relative_error(output, refine(logits, guide)) < 2 * tolerance


def test_cuda_graph_captures_dense_crf_without_a_warm_up(gpu):
    logits, guide = make_crf_inputs(gpu, 3, (20, 30), channel_count=7)
    graph, output = capture_graph(dense_crf, logits.half(), guide)
    graph.replay()
    assert get_relative_error(output, dense_crf(logits, guide)) < 2e-3


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_cuda_graph_replay_gives_nan_for_a_guide_out_of_range(gpu, dtype):
    logits, guide = make_crf_inputs(gpu)
    inputs = logits.to(dtype), guide.float(), SMALL_SIGMA_PARAMS
    dense_crf(*inputs)
    graph, output = capture_graph(dense_crf, *inputs)
    for value, is_nan_expected in [(1e9, True), (0, False)]:
        inputs[1][0, 0, 0, 0] = value
        graph.replay()
        assert (output.isnan() == is_nan_expected).all()


@pytest.mark.parametrize("device", ["triton"], indirect=True)
@pytest.mark.parametrize(("dtype", "tolerance"), PRECISIONS)
def test_crf_rnn_needs_no_vertex_count_on_the_host(simulated_capture, dtype, tolerance):
    logits, guide = make_crf_inputs("cpu", 3, (4, 6))
    layer = make_layer(3, "cpu", dtype)
    expected = reference.dense_crf(logits, guide, SMALL_SIGMA_PARAMS, 2, layer.get_matrices())
    actual = layer.to(simulated_capture)(logits.to(simulated_capture, dtype), guide.to(simulated_capture))
    assert get_relative_error(actual, expected) < tolerance


@pytest.mark.parametrize("sigma", [0.2, 0.7, 1.3, 3, 500])
@pytest.mark.parametrize("shape", [(1, 1), (1, 300), (60, 80), (9, 14, 20)])
def test_get_max_vertex_count_bounds_the_spatial_term(shape, sigma):
    pytest.importorskip("triton")
    from crispseg.kernels.lattice.cuda.capture import get_max_vertex_count

    term = Term([shape], len(shape), None, [[sigma] * len(shape)], [1.0])
    assert build_topology([term], torch.device("cpu"), torch.float32).vertex_count <= get_max_vertex_count(term)
