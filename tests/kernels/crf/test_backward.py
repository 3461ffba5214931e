import gc
import weakref

import pytest
import torch

from crispseg.kernels.crf import CrfParams, dense_crf, ops, reference
from crispseg.kernels.crf.ops import mean_field
from crispseg.kernels.lattice.interface import build_topology

from helpers.inputs import PRECISIONS, SMALL_SIGMA_PARAMS, get_relative_error, make_crf_inputs


def compute_gradient(output, logits, retain_graph=False):
    """Return the gradient of `logits`, using their own values as the gradient of `output`."""
    (gradient,) = torch.autograd.grad(output, logits, logits.detach(), retain_graph=retain_graph)
    return gradient


@pytest.fixture
def topology_refs(monkeypatch):
    """A list that gets a weak reference to each topology that the CRF builds."""
    refs = []

    def build_and_record(*arguments):
        topology = build_topology(*arguments)
        refs.append(weakref.ref(topology))
        return topology

    monkeypatch.setattr(ops, "build_topology", build_and_record)
    return refs


def test_backward_float16_gradient_may_grow_a_millionfold(device):
    _, guide = make_crf_inputs("cpu", shape=(2, 3))
    logits = torch.zeros(1, 2, 2, 3)
    params = CrfParams(100, 7.3, 99, 100, 2.1)
    device_logits = logits.to(device, torch.float16).requires_grad_()
    output_gradient = (1e-5 * torch.randn_like(logits)).half()
    dense_crf(device_logits, guide.to(device), params, 4).backward(output_gradient.to(device))
    reference.dense_crf(logits.requires_grad_(), guide, params, 4).backward(output_gradient.float())
    assert logits.grad.max() > 10
    assert get_relative_error(device_logits.grad, logits.grad) < 4e-3


@pytest.mark.parametrize(("dtype", "tolerance"), PRECISIONS)
def test_backward_reuses_and_frees_the_lattice_of_its_forward_pass(device, topology_refs, dtype, tolerance):
    logits, guide = make_crf_inputs(device, shape=(2, 3))
    _, other_guide = make_crf_inputs(device, shape=(2, 3))
    logits = logits.to(dtype).requires_grad_()
    output = dense_crf(logits, guide, SMALL_SIGMA_PARAMS, 2)
    other_output = dense_crf(logits, other_guide, SMALL_SIGMA_PARAMS, 2)

    cached_gradient = compute_gradient(output, logits, retain_graph=True)
    assert [ref() is None for ref in topology_refs] == [True, False]
    rebuilt_gradient = compute_gradient(output, logits)
    assert len(topology_refs) == 3
    assert get_relative_error(cached_gradient, rebuilt_gradient) < tolerance

    del other_output
    gc.collect()  # the interpreter leaves reference cycles
    assert [ref() for ref in topology_refs] == [None, None, None]


def test_backward_accepts_a_copied_history(compiled):
    logits, guide = make_crf_inputs(compiled)
    logits.requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
        output = dense_crf(logits, guide, SMALL_SIGMA_PARAMS)
    plain_output = dense_crf(logits, guide, SMALL_SIGMA_PARAMS)
    assert get_relative_error(compute_gradient(output, logits), compute_gradient(plain_output, logits)) < 1e-5


def test_backward_accepts_a_history_reloaded_into_another_calls_buffer(compiled):
    logits, guide = make_crf_inputs(compiled)
    _, other_guide = make_crf_inputs(compiled)
    logits.requires_grad_()
    free_buffers = {}

    def offload(tensor):
        free_buffers[tensor.shape] = tensor.detach()
        return tensor.clone()

    def reload(saved):
        return free_buffers[saved.shape].copy_(saved)

    with torch.autograd.graph.saved_tensors_hooks(offload, reload):
        output = dense_crf(logits, guide.clone(), SMALL_SIGMA_PARAMS)
        _other_output = dense_crf(logits, other_guide, SMALL_SIGMA_PARAMS)
    plain_output = dense_crf(logits, guide, SMALL_SIGMA_PARAMS)
    assert get_relative_error(compute_gradient(output, logits), compute_gradient(plain_output, logits)) < 1e-5


def test_backward_rejects_a_second_derivative():
    logits, guide = make_crf_inputs("cpu")
    loss = dense_crf(logits.requires_grad_(), guide).square().sum()
    (gradient,) = torch.autograd.grad(loss, logits, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        gradient.sum().backward()


def test_backward_passes_gradcheck(compiled):
    logits, guide = make_crf_inputs(compiled, shape=(3, 4))
    logits = logits.double().requires_grad_()
    assert torch.autograd.gradcheck(lambda x: dense_crf(x, guide, SMALL_SIGMA_PARAMS, 3), logits, nondet_tol=1e-10)


def test_mean_field_operator_passes_opcheck(compiled):
    logits, guide = make_crf_inputs(compiled)
    matrices = torch.randn(2, 3, 3, device=compiled, requires_grad=True)
    sigmas = [2.1, 2.1, 7.3, 7.3, 9, 9, 9]
    arguments = logits.requires_grad_(), guide, matrices, None, sigmas, [1.0, 1.0], "after", 2, True
    assert set(torch.library.opcheck(mean_field, arguments, atol=1e-4, rtol=1e-4).values()) == {"SUCCESS"}
