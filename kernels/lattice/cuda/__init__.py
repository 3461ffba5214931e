"""The lattice on the GPU, in Triton: the tiled implementation where it applies, and otherwise the pointwise one."""

from collections.abc import Sequence
from functools import cache

import torch

from crispseg.kernels.lattice.cuda.pointwise import filter as pointwise_filter
from crispseg.kernels.lattice.cuda.tiled import filter as tiled_filter
from crispseg.kernels.lattice.cuda.verification import is_tiled_filter_verified
from crispseg.kernels.lattice.interface import LatticeTopology
from crispseg.kernels.lattice.terms import Term


@cache
def can_use_tiles(device: torch.device) -> bool:
    """Return whether `device` is an Ampere or later card, or the CPU under Triton's interpreter."""
    return device.type == "cpu" or torch.cuda.get_device_capability(device)[0] >= 8


def build_topology(
    terms: Sequence[Term], device: torch.device, dtype: torch.dtype, row_width: int, max_bytes: int | None
) -> LatticeTopology:
    """Implement `interface.build_topology` on the GPU."""
    if (
        dtype == torch.float16
        and row_width <= tiled_filter.MAX_BLOCK_COLUMNS
        and can_use_tiles(device)
        and is_tiled_filter_verified(terms, device, row_width)
    ):
        return tiled_filter.build_topology(terms, device, row_width, max_bytes)
    return pointwise_filter.build_topology(terms, device, dtype, row_width, max_bytes)
