"""Checks each compiled variant of the tiled filter against the pointwise filter, before its first use on a device.

The tiled kernel depends on Triton's lowering of chained matrix products, which differs by card and by release, and
which has been wrong without any error. The pointwise kernels use no matrix instructions.
"""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from crispseg.kernels.lattice.cuda.filter import MAX_GATHER_COLUMNS
from crispseg.kernels.lattice.cuda.pointwise import filter as pointwise_filter
from crispseg.kernels.lattice.cuda.tiled import filter as tiled_filter
from crispseg.kernels.lattice.interface import MeanFieldFilter
from crispseg.kernels.lattice.terms import Term
from crispseg.kernels.runtime.launch_recording import is_capturing
from crispseg.kernels.runtime.precompile import is_dry_run

logger = logging.getLogger(__name__)

# Whole and partial tiles. With noise in the channels, a whole tile has several blocks of tile vertices.
TEST_SHAPE = (11, 13)
# The limit on each element's error, relative to the largest expected magnitude. Rounding gives about 1e-3.
TOLERANCE = 8e-3


class Variant(NamedTuple):
    """What selects the compiled kernels of a tiled lattice."""

    device: torch.device
    axis_count: int
    channel_count: int
    channel_dtype: torch.dtype
    dot_columns: int


_is_verified_by_variant: dict[Variant, bool] = {}


def is_tiled_filter_verified(terms: Sequence[Term], device: torch.device, row_width: int) -> bool:
    """Return whether the tiled kernels for a CRF's `terms` and `row_width` agree with the pointwise ones.

    The first call for a variant runs the check, and logs a warning if it fails. The check synchronizes, so during a
    graph capture an unchecked variant gives False. Triton's interpreter compiles nothing, and isn't checked.
    """
    if not needs_verification(device):
        return True
    bilateral = terms[1]
    assert bilateral.channels is not None
    dot_columns = tiled_filter.get_dot_columns(row_width)
    variant = Variant(device, bilateral.axis_count, bilateral.channels.shape[1], bilateral.channels.dtype, dot_columns)
    if variant not in _is_verified_by_variant and is_dry_run():
        measure_tiled_filter_error(variant)  # only so that the check's kernels get compiled
        return True
    if variant not in _is_verified_by_variant and not is_capturing(device):
        _is_verified_by_variant[variant] = _verify_variant(variant)
    return _is_verified_by_variant.get(variant, False)


def needs_verification(device: torch.device) -> bool:
    """Return whether kernels on `device` are compiled."""
    return device.type == "cuda"


def _verify_variant(variant: Variant) -> bool:
    try:
        error = measure_tiled_filter_error(variant)
    except torch.OutOfMemoryError:  # says nothing about the variant, so it must not be cached
        raise
    except Exception:  # such as a compiler error, or a kernel that needs more shared memory than the card has
        logger.warning("the tiled CRF kernel failed for %s; using the pointwise kernels", variant, exc_info=True)
        return False
    if error <= TOLERANCE:
        return True
    logger.warning("the tiled CRF kernel has an error of %.2g for %s; using the pointwise kernels", error, variant)
    return False


def _make_test_terms(variant: Variant, generator: np.random.Generator) -> list[Term]:
    shapes = [(1,) * (variant.axis_count - 2) + TEST_SHAPE]
    pixels = generator.integers(0, 40, (np.prod(TEST_SHAPE), variant.channel_count), np.uint8)
    channels = torch.from_numpy(pixels).to(variant.channel_dtype).to(variant.device)
    spatial_sigmas = [1.3] * variant.axis_count
    bilateral_sigmas = [7.3] * variant.axis_count + [11.7] * variant.channel_count
    return [
        Term(shapes, variant.axis_count, None, [spatial_sigmas], [2.0], "symmetric"),
        Term(shapes, variant.axis_count, channels, [bilateral_sigmas], [3.0], "symmetric"),
    ]


def _blur_and_slice(lattice_filter: MeanFieldFilter, like: Tensor) -> Tensor:
    """Return the rest of the filter after a splat, as float32 on the CPU, in the shape of `like`."""
    out = torch.empty_like(like)
    lattice_filter.blur()
    lattice_filter.slice(None, out)
    return out.cpu().float()


def measure_tiled_filter_error(variant: Variant) -> float:
    """Return the largest relative error of any step of the tiled filter on a small random image. It may be NaN.

    The expected values take only the pointwise filter's linear steps, whose kernels are the same for every row width.
    """
    device = variant.device
    row_width = variant.dot_columns
    generator = np.random.default_rng(0)
    terms = _make_test_terms(variant, generator)
    tiled = tiled_filter.build_topology(terms, device, row_width, None).create_filter(row_width, torch.float16)
    pointwise_width = max(row_width, MAX_GATHER_COLUMNS)
    pointwise_topology = pointwise_filter.build_topology(terms, device, torch.float16, pointwise_width, None)
    pointwise = pointwise_topology.create_filter(pointwise_width, torch.float16)

    def filter_pointwise(rows: Tensor) -> Tensor:
        padded_rows = torch.nn.functional.pad(rows.half(), (0, pointwise_width - row_width)).to(device)
        pointwise.splat(padded_rows)
        return _blur_and_slice(pointwise, padded_rows)[:, :row_width]

    rows = torch.from_numpy(generator.standard_normal((np.prod(TEST_SHAPE), row_width)).astype(np.float16))
    unary = rows.to(device, copy=True)
    q = torch.empty_like(unary)
    gradient = torch.zeros_like(unary)
    pairs = []

    tiled.splat(unary)
    message = filter_pointwise(rows)
    pairs.append((_blur_and_slice(tiled, unary), message))

    for skip_slice, q_out in [(True, None), (False, None), (False, q)]:
        tiled.slice_softmax_splat(unary, skip_slice, q_out)
        expected_q = (rows.float() if skip_slice else rows + message).softmax(1)
        message = filter_pointwise(expected_q)
        pairs.append((_blur_and_slice(tiled, unary), message))
    pairs.append((q, expected_q))

    tiled.slice_softmax_splat_backward(q, gradient, skip_splat=False)
    expected_gradient = expected_q * (message - (expected_q * message).sum(1, keepdim=True))
    pairs += [(gradient, expected_gradient), (_blur_and_slice(tiled, unary), filter_pointwise(expected_gradient))]

    errors = [(actual.cpu() - expected).abs().max() / expected.abs().max() for actual, expected in pairs]
    return torch.stack(errors).max().item()
