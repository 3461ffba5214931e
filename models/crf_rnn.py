"""The CRF as a recurrent layer (Zheng et al. 2015)."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from crispseg.kernels.crf import DEFAULT_PARAMS, AnyCrfParams, check_iterations, check_params, run_crf
from crispseg.kernels.crf.params import SIGMA_NAMES, WEIGHT_NAMES
from crispseg.kernels.runtime.validation import check_same_device, check_tensor


class CrfRnn(nn.Module):
    """Repeats z = U + μ·(W_s·K̃_s Q + W_b·K̃_b Q) with Q = softmax(z), and learns the L×L matrices μ, W_s and W_b.

    The state-dict keys of the matrices are those of crfasrnn_pytorch.

    Args:
        num_labels: L. With 1, the logits mean two classes, as under a sigmoid.
        iterations: The number of mean-field updates.
        params: The σ and the normalization. The matrices are initialized to the Potts model with its weights. A tensor
            in it is read at every call and receives gradients, and an `nn.Parameter` becomes a parameter of the layer.
        learn_kernels: Whether each σ that is not a tensor becomes a parameter too. It is stored as its logarithm, such
            as `log_spatial_sigma_xy`, so that it stays positive.

    Attributes:
        params: The initial values of the argument, as numbers. `get_params` gives the current ones.

    Raises:
        TypeError: `iterations` is not an integer, or `params` is not a `CrfParams`.
        ValueError: `num_labels` is below 1, or `iterations` is negative.
    """

    def __init__(
        self, num_labels: int, iterations: int = 5, params: AnyCrfParams = DEFAULT_PARAMS, learn_kernels: bool = False
    ) -> None:
        super().__init__()
        if num_labels < 1:
            raise ValueError(f"num_labels must be at least 1, not {num_labels}")
        check_iterations(iterations)
        check_params(params)
        self.num_labels = num_labels
        self.iterations = iterations
        self.params = params.to_numbers()
        tensors = params.get_tensors()
        spatial_weight, bilateral_weight = (1 if name in tensors else getattr(params, name) for name in WEIGHT_NAMES)
        self.spatial_ker_weights = nn.Parameter(spatial_weight * torch.eye(num_labels))
        self.bilateral_ker_weights = nn.Parameter(bilateral_weight * torch.eye(num_labels))
        self.compatibility_matrix = nn.Parameter(torch.eye(num_labels))

        self._tensor_names = tuple(tensors)
        for name, tensor in tensors.items():
            setattr(self, name, tensor)
        self._learned_sigma_names = tuple(name for name in SIGMA_NAMES if learn_kernels and name not in tensors)
        for name in self._learned_sigma_names:
            sigma = getattr(self.params, name) or self.params.get_sigma_color(torch.uint8)
            self.register_parameter(f"log_{name}", nn.Parameter(torch.tensor(sigma).log()))

    def get_params(self) -> AnyCrfParams:
        """Return the parameters with the current σ, which are tensors where they are learned."""
        tensors: dict[str, Any] = {name: getattr(self, name) for name in self._tensor_names}
        tensors |= {name: getattr(self, f"log_{name}").exp() for name in self._learned_sigma_names}
        return replace(self.params, **tensors) if tensors else self.params

    def get_matrices(self) -> Tensor:
        """Return μ·W_s and μ·W_b as (2, L, L), in the parameters' dtype even under autocast."""
        matrices: list[Tensor] = [self.spatial_ker_weights, self.bilateral_ker_weights]
        for index, name in enumerate(WEIGHT_NAMES):
            if name in self._tensor_names:
                matrices[index] = matrices[index] * getattr(self, name).to(self.compatibility_matrix)
        with torch.autocast(self.compatibility_matrix.device.type, enabled=False):
            return self.compatibility_matrix @ torch.stack(matrices)

    def forward(self, logits: Tensor, guide: Tensor) -> Tensor:
        """Return the refined logits (B, L, *S) for `logits` (B, L, *S) and `guide` (B, C, *S).

        Raises:
            TypeError: As `dense_crf` does.
            ValueError: As `dense_crf` does, or `logits` doesn't have `num_labels` channels or the layer's device.
        """
        check_tensor("logits", logits)
        check_same_device(logits=logits, CrfRnn=self.compatibility_matrix)
        if logits.ndim > 1 and logits.shape[1] != self.num_labels:
            raise ValueError(f"logits {tuple(logits.shape)} must have num_labels = {self.num_labels} channels")
        matrices = self.get_matrices()
        if self.num_labels == 1:
            matrices = matrices * torch.eye(2, dtype=matrices.dtype, device=matrices.device)
        if self._learned_sigma_names and isinstance(guide, Tensor):
            self.params.get_sigma_color(guide.dtype)  # raises if σ started from the default of another dtype
        return run_crf(logits, guide, self.get_params(), self.iterations, matrices)

    def extra_repr(self) -> str:
        return f"{self.num_labels}, iterations={self.iterations}, params={self.params}"
