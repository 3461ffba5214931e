"""Programmatic dependent launch (PDL): on Hopper and later cards, a kernel starts while the previous one is ending.

A kernel that is launched with LAUNCH_PDL must call `wait_for_previous_kernel` before it writes anything, or reads
anything that the previous kernel writes. For one small image, this hides most of the time between kernels.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@cache
def supports_dependent_launch(device: torch.device) -> bool:
    """Return the value of LAUNCH_PDL for kernels on `device`."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 9


@triton.jit
def wait_for_previous_kernel(LAUNCH_PDL: tl.constexpr) -> None:
    """Wait, and only then let the next kernel start, so that it overlaps with no kernel but this one."""
    if LAUNCH_PDL:
        gdc_wait()
        gdc_launch_dependents()
