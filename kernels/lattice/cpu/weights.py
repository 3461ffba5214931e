"""Normalizes the lattice's filter on the CPU, by folding each point's density into its barycentric weights."""

import numpy as np
from numpy import ndarray

from crispseg.kernels.lattice.cpu.bands import BLOCK_POINTS, BLOCK_SPAN
from crispseg.kernels.runtime.numba_parallel import ParallelKernel
from crispseg.kernels.runtime.numba_simd import load, make_vector, select, sqrt, store


@ParallelKernel
def blur_mass_kernel(
    start: int,  # a range of vertices
    stop: int,
    mass: ndarray,  # (vertex_count + 1,) the last element is 0
    out: ndarray,  # (vertex_count + 1,)
    neighbors: ndarray,  # (vertex_count, 2) along one axis
) -> None:
    """Blur one number per vertex along one axis."""
    for vertex in range(start, stop):
        out[vertex] = mass[vertex] + 0.5 * (mass[neighbors[vertex, 0]] + mass[neighbors[vertex, 1]])


@ParallelKernel
def compute_weights_kernel(
    start: int,  # a range of bands
    stop: int,
    bands: ndarray,  # `Bands.ranges`
    band_offsets: ndarray,  # (band_count + 1,)
    entry_band_vertices: ndarray,  # (block_count, d + 1, BLOCK_POINTS)
    barycentric: ndarray,  # (block_count, d + 1, BLOCK_POINTS)
    band_vertex_rows: ndarray,  # (band_vertex_count,) the row in `values`: a vertex's or a ghost's
    blurred_mass: ndarray,  # (band_vertex_count,) in the weights' dtype
    image_weights: ndarray,  # (image_count,)
    slice_gain: float,
    power_before: int,
    power_after: int,
    transposed: bool,
    first_corner: int,  # this term's first corner in the outputs
    entry_rows: ndarray,  # out: (block_count, corner_count, BLOCK_POINTS)
    entry_weights: ndarray,  # out: (2, *entry_rows.shape) the slice's and the splat's, or (1, ...) for both
) -> None:
    """Fold one term's normalization and weight into its barycentric weights. A point's density is the sliced mass."""
    is_shared = len(entry_weights) == 1
    corner_mass = np.empty(BLOCK_POINTS, barycentric.dtype)
    for band in range(start, stop):
        image, start_block, stop_block, _ = bands[band]
        band_rows = band_vertex_rows[band_offsets[band] :]
        band_mass = blurred_mass[band_offsets[band] :]
        output_scale = slice_gain * image_weights[image]
        for block in range(start_block, stop_block):
            weights = barycentric[block]
            density = make_vector(weights, 0, BLOCK_SPAN)
            for corner in range(len(weights)):
                band_vertices = entry_band_vertices[block, corner]
                rows = entry_rows[block, first_corner + corner]
                for k in range(BLOCK_POINTS):
                    corner_mass[k] = band_mass[np.uint32(band_vertices[k])]
                    rows[k] = band_rows[np.uint32(band_vertices[k])]
                density = load(weights, corner * BLOCK_POINTS, BLOCK_SPAN) * load(corner_mass, 0, BLOCK_SPAN) + density
            # A non-finite point has no weights, and so no density. Its factor must not be infinite.
            density = select(density <= 0, make_vector(weights, np.inf, BLOCK_SPAN), density * slice_gain)
            for weight_set in range(len(entry_weights)):
                if is_shared:
                    power, scale = power_before, np.sqrt(output_scale)
                elif (weight_set == 1) == transposed:
                    power, scale = power_after, output_scale
                else:
                    power, scale = power_before, 1.0
                factor = make_vector(weights, scale, BLOCK_SPAN)
                if power:  # multiply by density^(-power/2)
                    factor = factor / (sqrt(density) if power == 1 else density)
                scaled_weights = entry_weights[weight_set, block, first_corner:]
                for offset in range(0, weights.size, BLOCK_POINTS):
                    store(scaled_weights, offset, load(weights, offset, BLOCK_SPAN) * factor)
