"""A 3×3 convolution of a feature map that is upsampled 2× bilinearly, at a quarter of the multiplications.

Upsampling mixes pixels, and each of the convolution's nine taps mixes channels, so the two commute. The caller applies
the taps to the small map, as one matrix product. This op then upsamples, shifts and adds the nine results.
"""

from typing import Protocol

from torch import Tensor

from crispseg.kernels.runtime.dispatch import BackendName, make_backend_getter


class _Backend(Protocol):
    def sum_upsampled_taps(self, taps: Tensor, bias: Tensor, output: Tensor) -> None: ...


def _import_backend(name: BackendName) -> _Backend:
    if name == "cuda":
        from crispseg.kernels.upsample import cuda

        return cuda
    from crispseg.kernels.upsample import cpu

    return cpu


_get_backend = make_backend_getter(_import_backend)


def get_tap_matrix(weight: Tensor) -> Tensor:
    """Return a convolution's `weight` (outputs, inputs, 3, 3) as a linear layer's, (3·3·outputs, inputs)."""
    return weight.permute(2, 3, 0, 1).flatten(0, 2)


def sum_upsampled_taps(taps: Tensor, bias: Tensor) -> Tensor:
    """Return the ReLU of the zero-padded convolution, (B, 2h, 2w, C). It has no gradient.

    Args:
        taps: (B, h, w, 9·C), the map's product with `get_tap_matrix`. Each image is contiguous, and the stride between
            images is a multiple of 9·C. C is a power of two, at least 32.
        bias: (C,), the convolution's bias.
    """
    batch_size, height, width, _ = taps.shape
    output = taps.new_empty(batch_size, 2 * height, 2 * width, len(bias))
    _get_backend(taps.device).sum_upsampled_taps(taps, bias, output)
    return output
