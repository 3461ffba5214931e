import pickle

import pytest
import torch

from crispseg.kernels.crf.mean_field import get_storage_dtype
from crispseg.kernels.crf.params import make_crf_terms
from crispseg.kernels.lattice.interface import LatticeTooLargeError, LatticeTopology, build_topology

CPU = torch.device("cpu")


def make_terms(guide, sigma_xy, sigma_color):
    """Return a CRF's terms for `guide` (H, W, 3)."""
    sigmas = [sigma_xy] * 2, [sigma_xy] * 2 + [sigma_color] * 3
    return make_crf_terms([guide.shape[:2]], guide.flatten(0, 1), [sigmas], [(1, 4)], "symmetric")


def make_noise(height, width, device=CPU):
    return torch.randint(256, (height, width, 3), dtype=torch.uint8).to(device)


def build_with_smallest_limit(terms, device, dtype, row_width):
    """Raise `max_bytes` to each error's `required_bytes` until the build succeeds. Return the topology and limit."""
    max_bytes = 0
    while True:
        try:
            return build_topology(terms, device, dtype, row_width, max_bytes), max_bytes
        except LatticeTooLargeError as error:
            assert error.allowed_bytes == max_bytes < error.required_bytes
            max_bytes = error.required_bytes


def find_storage_sizes(value):
    """Return the bytes of each tensor storage in `value`, by address."""
    if isinstance(value, torch.Tensor):
        return {value.untyped_storage().data_ptr(): value.untyped_storage().nbytes()}
    if isinstance(value, LatticeTopology):
        value = list(vars(value).values())
    if isinstance(value, list | tuple):
        return {address: size for item in value for address, size in find_storage_sizes(item).items()}
    return {}


@pytest.mark.parametrize("row_width", [8, 256])
@pytest.mark.parametrize("logits_dtype", [torch.float32, torch.float16])
def test_build_topology_limit_covers_the_allocated_buffers(device, logits_dtype, row_width):
    dtype = get_storage_dtype(logits_dtype, device, "symmetric")
    terms = make_terms(make_noise(8, 8, device), sigma_xy=2.1, sigma_color=90)
    topology, max_bytes = build_with_smallest_limit(terms, device, dtype, row_width)
    lattice_filter = topology.create_filter(row_width, dtype)
    allocated_bytes = sum(find_storage_sizes([topology, *vars(lattice_filter).values()]).values())
    # The build's temporary buffers are freed by now, and they outweigh narrow rows.
    max_ratio = 3 if row_width == 8 else 1.4
    assert allocated_bytes <= max_bytes <= max_ratio * allocated_bytes


def test_build_topology_limit_counts_the_ghosts_of_cpu_bands(monkeypatch):
    monkeypatch.setattr("crispseg.kernels.lattice.cpu.bands.MIN_BAND_POINTS", 16)
    terms = make_terms(make_noise(16, 16), sigma_xy=40, sigma_color=200)
    topology, max_bytes = build_with_smallest_limit(terms, CPU, torch.float32, 1024)
    values = topology.create_filter(1024, torch.float32).values
    assert len(values) > 4 * topology.vertex_count
    assert 2 * values.nbytes <= max_bytes <= 2.2 * values.nbytes


def test_build_topology_limit_depends_on_the_vertex_count(compiled):
    guide = make_noise(100, 100, compiled)
    max_bytes = 200 * 2**20
    coarse = build_topology(make_terms(guide, 40, 80), compiled, torch.float32, 1008, max_bytes)
    assert 0 < coarse.vertex_count < 5000
    with pytest.raises(LatticeTooLargeError):
        build_topology(make_terms(guide, 0.1, 80), compiled, torch.float32, 1008, max_bytes)


@pytest.mark.parametrize("logits_dtype", [torch.float32, torch.float16])
def test_build_topology_refuses_too_many_points_before_it_allocates(device, logits_dtype):
    """The buffers of these 225 million points would take tens of gigabytes."""
    guide = make_noise(1, 1, device).expand(15_000, 15_000, 3)
    dtype = get_storage_dtype(logits_dtype, device, "symmetric")
    with pytest.raises(LatticeTooLargeError) as caught:
        build_topology(make_terms(guide, 40, 8), device, dtype, 24, 2**30)
    assert caught.value.required_bytes > 30e9


def test_build_topology_stops_the_cpu_embedding_early():
    terms = make_terms(make_noise(250, 200), sigma_xy=0.1, sigma_color=8)
    row_bytes = 2 * 1008 * 4
    first_term_bytes = 250 * 200 * 3 * row_bytes  # with so small a σ, every entry has its own vertex
    with pytest.raises(LatticeTooLargeError) as caught:
        build_topology(terms, CPU, torch.float32, 1008, first_term_bytes // 20)
    assert caught.value.required_bytes < first_term_bytes // 5


def test_vertex_count_of_one_point_is_the_corner_count(device):
    topology = build_topology(make_terms(make_noise(1, 1, device), 3, 8), device, torch.float32)
    assert topology.vertex_count == 3 + 6


def test_lattice_too_large_error_survives_pickling():
    error = pickle.loads(pickle.dumps(LatticeTooLargeError(2000, 1000)))
    assert isinstance(error, MemoryError)
    assert (error.required_bytes, error.allowed_bytes) == (2000, 1000)
    assert str(error) == "the lattice needs at least 2,000 bytes, and the limit is 1,000"
