"""A frozen vision transformer for inference: from images to the normalized tokens of some of its layers."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from crispseg.kernels.runtime.dispatch import BackendName, make_backend_getter, uses_triton
from crispseg.kernels.transformer import supports_triton_products
from crispseg.kernels.transformer.weights import HEAD_WIDTH, EncoderWeights, Layer, Linear


class _Backend(Protocol):
    DTYPE: torch.dtype

    def pack_layers(self, patch_weight: Tensor, layers: Sequence[Layer[Linear]]) -> tuple[Any, list[Any]]:
        """Return the float32 `patch_weight` (width, 3·patch size²) and `layers` in the back end's format."""

    def pack_positions(self, positions: Tensor) -> Tensor:
        """Return the float32 `positions` (tokens, width) in the back end's format."""

    def encode_images(self, images: Tensor, positions: Tensor, weights: EncoderWeights[Any]) -> Tensor: ...


def _import_backend(name: BackendName) -> _Backend:
    if name == "cuda":
        from crispseg.kernels.transformer import cuda

        return cuda
    from crispseg.kernels.transformer import cpu

    return cpu


_get_backend = make_backend_getter(_import_backend)


def is_encoder_supported(device: torch.device) -> bool:
    """Return whether `Encoder` runs on `device`: a GPU from Ampere on, or an x86 CPU with AVX2."""
    if uses_triton(device):
        return supports_triton_products(-1 if device.type == "cpu" else device.index or 0)
    from crispseg.kernels.transformer.cpu.panel import IS_CPU_SUPPORTED

    return IS_CPU_SUPPORTED


class Encoder:
    """Computes in float16 on a GPU. On the CPU, the linear layers multiply in int16, and the rest is float32."""

    def __init__(
        self,
        mean: Tensor,
        std: Tensor,
        patch_weight: Tensor,
        layers: Sequence[Layer[Linear]],
        stages: Sequence[int],
        epsilon: float,
    ) -> None:
        """Convert float32 weights, on a device for which `is_encoder_supported` is true.

        Args:
            mean: (3, 1, 1), subtracted from the pixels.
            std: (3, 1, 1), which then divides them.
            patch_weight: (width, 3, patch size, patch size), for an even patch size.
            layers: The transformer's layers.
            stages: The layers whose outputs are returned, counted from 1, in ascending order.
            epsilon: Added to the variance in each norm.

        Raises:
            ValueError: If the width isn't a multiple of `HEAD_WIDTH`.
        """
        width, _, patch_size, _ = patch_weight.shape
        if width % HEAD_WIDTH:
            raise ValueError(f"the width of patch_weight must be a multiple of {HEAD_WIDTH}, not {width}")
        self._backend = _get_backend(patch_weight.device)
        self.dtype = self._backend.DTYPE
        embedding, packed_layers = self._backend.pack_layers(patch_weight.flatten(1), layers)
        self._weights = EncoderWeights(mean, std, patch_size, embedding, packed_layers, tuple(stages), epsilon)

    def pack_positions(self, positions: Tensor) -> Tensor:
        """Convert `positions` for `encode_images`.

        Args:
            positions: float32 (1 + patches, width): the class token, then what is added to each patch's projection.
        """
        return self._backend.pack_positions(positions)

    def encode_images(self, images: Tensor, positions: Tensor) -> Tensor:
        """Return each stage's tokens (B, 1 + patches, stages, width) in `dtype`, after a norm without weight or bias.

        Args:
            images: float32 (B, 3, H, W). Pixels past the last whole patch are ignored.
            positions: From `pack_positions`, for the patches of this H and W in row-major order.
        """
        return self._backend.encode_images(images, positions, self._weights)
