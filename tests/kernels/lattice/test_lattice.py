import gc
import weakref

import pytest
import torch

from crispseg.kernels.lattice import Lattice, lattice_filter, reference

from helpers.inputs import get_cosine, get_relative_error


def filter_on(device, features, values):
    return Lattice(features.to(device)).filter(values.to(device)).cpu()


@pytest.mark.parametrize(
    ("point_count", "dimension_count", "channel_count"), [(150, 1, 1), (150, 2, 9), (50, 5, 40), (50, 9, 3)]
)
def test_lattice_matches_the_reference(device, point_count, dimension_count, channel_count):
    features = torch.randn(point_count, dimension_count)
    values = torch.randn(point_count, channel_count)
    actual = filter_on(device, features, values)
    expected = reference.lattice_filter(features, values)
    assert get_relative_error(actual, expected) < 1e-5
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dimension_count", [1, 2, 3])
def test_lattice_approximates_the_exact_gaussian(device, dimension_count):
    features = 4 * torch.rand(400, dimension_count)
    values = torch.stack([torch.sin(2 * features[:, 0]), torch.ones(400)], 1)
    actual = filter_on(device, features, values)

    def compute_error(sigma):
        exact = reference.gaussian_filter(features / sigma, values)
        return get_relative_error(actual[:, 0] / actual[:, 1], exact[:, 0] / exact[:, 1])

    error = compute_error(1)
    assert error < 0.2
    assert error < compute_error(0.8)
    assert error < compute_error(1.25)


def test_lattice_sums_a_vertex_with_many_entries(device):
    features = torch.full((300, 2), 0.1)
    values = torch.rand(300, 3)
    assert get_relative_error(filter_on(device, features, values), reference.lattice_filter(features, values)) < 1e-5


def test_lattice_is_linear(device):
    lattice = Lattice(torch.randn(90, 3, dtype=torch.float64, device=device))
    a, b = torch.randn(2, 90, 2, dtype=torch.float64, device=device)
    expected = 2 * lattice.filter(a) - 3 * lattice.filter(b)
    assert get_relative_error(lattice.filter(2 * a - 3 * b), expected) < 1e-12


def test_lattice_gradient_is_the_transposed_filter(device):
    lattice = Lattice(torch.randn(90, 3, dtype=torch.float64, device=device))
    values, output_gradient = torch.randn(2, 90, 2, dtype=torch.float64, device=device)
    output = lattice.filter(values.requires_grad_())
    (gradient,) = torch.autograd.grad(output, values, output_gradient)
    torch.testing.assert_close((output * output_gradient).sum(), (values * gradient).sum(), rtol=1e-11, atol=0)


def test_lattice_passes_gradcheck(compiled):
    lattice = Lattice(torch.randn(20, 3, device=compiled))
    values = torch.randn(20, 2, dtype=torch.float64, device=compiled, requires_grad=True)
    assert torch.autograd.gradcheck(lattice.filter, values, nondet_tol=1e-12)


@pytest.mark.parametrize("dimension_count", [1, 3, 5])
def test_lattice_feature_gradient_agrees_with_the_exact_gaussian(compiled, dimension_count):
    features = (1000 + 2.5 * torch.rand(2, 400, dimension_count)).requires_grad_()
    values, output_gradient = torch.randn(2, 2, 400, 3)
    (expected,) = torch.autograd.grad(reference.gaussian_filter(features - 1000, values), features, output_gradient)
    (actual,) = torch.autograd.grad(filter_on(compiled, features, values), features, output_gradient)
    assert get_cosine(actual, expected) > 0.95


def test_lattice_filters_each_set_of_a_batch_separately(compiled):
    features = torch.randn(2, 40, 3)
    values = torch.randn(2, 40, 2)
    expected = torch.stack([filter_on(compiled, *pair) for pair in zip(features, values, strict=True)])
    assert get_relative_error(filter_on(compiled, features, values), expected) < 1e-5


def test_lattice_excludes_non_finite_points(device):
    features = torch.randn(40, 2)
    features[0, 1] = torch.nan
    features[1, 0] = torch.inf
    values = torch.rand(40, 2)
    actual = filter_on(device, features, values)
    assert actual[:2].eq(0).all()
    assert get_relative_error(actual[2:], reference.lattice_filter(features[2:], values[2:])) < 1e-5


def test_lattice_ignores_later_changes_to_the_features():
    features = torch.randn(40, 2)
    values = torch.rand(40, 2)
    lattice = Lattice(features)
    expected = lattice.filter(values)
    features.zero_()
    assert torch.equal(lattice.filter(values), expected)


def test_lattice_frees_its_memory():
    lattice = Lattice(torch.randn(40, 2))
    features_ref = weakref.ref(lattice._features)
    del lattice
    gc.collect()
    assert features_ref() is None


def test_lattice_accepts_zero_points():
    assert Lattice(torch.empty(0, 3)).filter(torch.empty(0, 4)).shape == (0, 4)


def test_lattice_rejects_one_dimensional_features():
    with pytest.raises(ValueError, match="features must be"):
        Lattice(torch.zeros(5))


def test_lattice_rejects_values_of_another_length():
    with pytest.raises(ValueError, match=r"\(5, 2\).*\(4, 1\)"):
        Lattice(torch.zeros(5, 2)).filter(torch.zeros(4, 1))


def test_lattice_rejects_features_out_of_range():
    with pytest.raises(ValueError, match="features: every value"):
        Lattice(torch.full((5, 2), 1e9))


def test_lattice_filter_operator_passes_opcheck(compiled):
    features = torch.randn(30, 2, device=compiled, requires_grad=True)
    values = torch.randn(30, 3, device=compiled, requires_grad=True)
    results = torch.library.opcheck(lattice_filter, (features, values, False), atol=1e-4, rtol=1e-4)
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize(("capability", "expected"), [((7, 5), False), ((8, 0), True), ((12, 0), True)])
def test_can_use_tiles_from_ampere_on(monkeypatch, capability, expected):
    pytest.importorskip("triton")
    from crispseg.kernels.lattice.cuda import can_use_tiles

    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert can_use_tiles.__wrapped__(torch.device("cuda", 0)) == expected
