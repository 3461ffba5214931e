import numpy as np
import pytest
import torch

from crispseg.kernels.crf import CrfParams, dense_crf, reference
from crispseg.models.crf_rnn import CrfRnn

from helpers.inputs import SMALL_SIGMA_PARAMS, get_relative_error, make_crf_inputs, require_test_data


def make_inputs(device, label_count=3):
    return make_crf_inputs(device, label_count, shape=(4, 5), batch_size=2)


def make_perturbed_layer(learn_kernels=False):
    """Return a layer whose matrices are neither diagonal nor symmetric, as after training."""
    layer = CrfRnn(3, 2, SMALL_SIGMA_PARAMS, learn_kernels)
    for matrix in (layer.spatial_ker_weights, layer.bilateral_ker_weights, layer.compatibility_matrix):
        matrix.data += 0.3 * torch.randn(3, 3)
    return layer


def assert_each_close(actual_tensors, expected_tensors, tolerance):
    for index, (actual, expected) in enumerate(zip(actual_tensors, expected_tensors, strict=True)):
        assert get_relative_error(actual, expected) < tolerance, f"tensor {index}"


@pytest.mark.parametrize("label_count", [1, 3])
def test_crf_rnn_starts_as_the_potts_model(compiled, label_count):
    logits, guide = make_inputs(compiled, label_count)
    layer = CrfRnn(label_count, 2, SMALL_SIGMA_PARAMS).to(compiled)
    assert get_relative_error(layer(logits, guide), dense_crf(logits, guide, SMALL_SIGMA_PARAMS, 2)) < 1e-5


def test_crf_rnn_output_and_gradients_match_the_reference(device):
    layer = make_perturbed_layer()
    logits, guide = make_inputs("cpu")
    expected = reference.dense_crf(logits.requires_grad_(), guide, SMALL_SIGMA_PARAMS, 2, layer.get_matrices())
    expected_gradients = torch.autograd.grad(expected.square().sum(), [logits, *layer.parameters()])
    actual = layer.to(device)(logits.to(device), guide.to(device))
    actual_gradients = torch.autograd.grad(actual.square().sum(), [logits, *layer.parameters()])
    assert_each_close([actual, *actual_gradients], [expected, *expected_gradients], 1e-4)


def test_crf_rnn_matches_crfasrnn_pytorch(compiled):
    arrays = np.load(require_test_data("crfasrnn/layer.npz"))
    saved = {key: torch.from_numpy(array).to(compiled) for key, array in arrays.items()}
    layer = CrfRnn(saved["logits"].shape[1], 5, CrfParams(5, 160, 3, 3, 3, "after")).to(compiled)
    layer.load_state_dict({key: saved[key] for key in layer.state_dict()})
    actual = layer(saved["logits"].requires_grad_(), saved["guide"])
    actual.backward(saved["grad_output"])
    assert get_relative_error(actual, saved["output"]) < 1e-4
    for name, tensor in [("logits", saved["logits"]), *layer.named_parameters()]:
        assert get_relative_error(tensor.grad, saved[f"grad_{name}"]) < 1e-4, name


def test_crf_rnn_passes_gradcheck(compiled):
    layer = make_perturbed_layer().to(compiled, torch.float64)
    logits, guide = make_inputs(compiled)

    def run_layer(logits, *matrices):
        state = dict(zip(layer.state_dict(), matrices, strict=True))
        return torch.func.functional_call(layer, state, (logits, guide))

    inputs = logits.double().requires_grad_(), *layer.parameters()
    assert torch.autograd.gradcheck(run_layer, inputs, nondet_tol=1e-10)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_crf_rnn_under_autocast_matches_float32(compiled, dtype):
    network = torch.nn.Conv2d(3, 3, 1).to(compiled)
    layer = make_perturbed_layer().to(compiled)
    images, guide = make_inputs(compiled)

    def compute_output_and_gradients():
        output = layer(network(images), guide)
        return output, *torch.autograd.grad(output.float().square().mean(), [network.weight, *layer.parameters()])

    with torch.autocast(compiled.type, dtype):
        actual = compute_output_and_gradients()
    assert actual[0].dtype == dtype
    assert_each_close(actual, compute_output_and_gradients(), 3e-2)


@pytest.mark.parametrize("learn_kernels", [False, True])
def test_crf_rnn_compiles_without_a_graph_break(compiled, learn_kernels):
    layer = make_perturbed_layer(learn_kernels).to(compiled)
    logits, guide = make_inputs(compiled)
    compiled_layer = torch.compile(layer, fullgraph=True, backend="aot_eager")
    actual = torch.autograd.grad(compiled_layer(logits, guide).square().sum(), list(layer.parameters()))
    expected = torch.autograd.grad(layer(logits, guide).square().sum(), list(layer.parameters()))
    assert_each_close(actual, expected, 1e-3 if learn_kernels else 1e-5)


def test_crf_rnn_learn_kernels_starts_from_params_and_saves_the_learned_sigmas(compiled):
    logits, guide = make_inputs(compiled)
    params = CrfParams(bilateral_sigma_xy=(7.3, 5.9), spatial_sigma_xy=2.1)
    layer = CrfRnn(3, 2, params, learn_kernels=True).to(compiled)
    output = layer(logits, guide)
    assert get_relative_error(output, dense_crf(logits, guide, params, 2)) < 1e-5
    output.square().sum().backward()
    torch.optim.Adam(layer.parameters(), 0.1).step()

    restored = CrfRnn(3, 2, params, learn_kernels=True)
    restored.load_state_dict(layer.state_dict())
    learned = restored.get_params().to_numbers()
    sigmas = [*learned.bilateral_sigma_xy, learned.bilateral_sigma_color, learned.spatial_sigma_xy]
    assert np.abs(np.log(sigmas) - np.log([7.3, 5.9, 8, 2.1])) == pytest.approx([0.1] * 4, abs=1e-3)


def test_crf_rnn_learn_kernels_needs_sigma_color_for_a_float_guide():
    logits, guide = make_inputs("cpu")
    with pytest.raises(ValueError, match="bilateral_sigma_color must be given"):
        CrfRnn(3, learn_kernels=True)(logits, guide / 255)


def test_crf_rnn_trains_the_tensors_in_params():
    logits, guide = make_inputs("cpu")
    weight = torch.nn.Parameter(torch.tensor(3.0))
    sigma = torch.nn.Parameter(torch.tensor(11.7))
    params = CrfParams(bilateral_weight=weight, bilateral_sigma_color=sigma)
    layer = CrfRnn(3, 2, params)
    assert dict(layer.named_parameters())["bilateral_sigma_color"] is sigma
    actual = torch.autograd.grad(layer(logits, guide).square().sum(), [weight, sigma])
    expected = torch.autograd.grad(dense_crf(logits, guide, params, 2).square().sum(), [weight, sigma])
    assert_each_close(actual, expected, 1e-5)


def test_crf_rnn_rejects_another_label_count():
    with pytest.raises(ValueError, match="num_labels = 4"):
        CrfRnn(4)(*make_inputs("cpu"))


@pytest.mark.parametrize("label_count", [3, 70])
def test_crf_rnn_float16_matches_the_reference(device, label_count):
    layer = CrfRnn(label_count, 2, SMALL_SIGMA_PARAMS).requires_grad_(False)
    for matrix in layer.parameters():
        matrix += torch.randn(label_count, label_count) / label_count
    logits, guide = make_crf_inputs("cpu", label_count, shape=(4, 9))
    logits = logits.half()
    expected = reference.dense_crf(logits.float(), guide, SMALL_SIGMA_PARAMS, 2, layer.get_matrices())
    assert get_relative_error(layer.to(device)(logits.to(device), guide.to(device)), expected) < 3e-3
