"""The CRF's parameters, and the Gaussians that they describe."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from numbers import Real
from typing import Any, Generic, Literal

import torch
from torch import Tensor
from typing_extensions import TypeVar

from crispseg.kernels.lattice.terms import Shape, Term

Sigma = float | tuple[float, ...]
# The type of a weight or σ besides numbers. A plain `CrfParams` annotation means that all are numbers.
Value_co = TypeVar("Value_co", bound=float | Tensor, default=float, covariant=True)

DEFAULT_UINT8_SIGMA_COLOR = 8.0
WEIGHT_NAMES = ("spatial_weight", "bilateral_weight")
SIGMA_NAMES = ("spatial_sigma_xy", "bilateral_sigma_xy", "bilateral_sigma_color")


def _parse_number(name: str, value: object, must_be_positive: bool) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    lower_bound = 0 if must_be_positive else -math.inf
    if not lower_bound < float(value) < math.inf:
        requirement = "positive and finite" if must_be_positive else "finite"
        raise ValueError(f"{name} must be {requirement}, not {value}")
    return float(value)


def _parse_sigma(name: str, value: object) -> Sigma:
    if isinstance(value, tuple | list):
        if any(isinstance(item, Tensor) for item in value):
            raise TypeError(f"{name} must not be a sequence that holds tensors: combine its items with torch.stack")
        return tuple([_parse_number(name, item, must_be_positive=True) for item in value])
    return _parse_number(name, value, must_be_positive=True)


def _check_tensor_field(name: str, value: Tensor) -> None:
    """Check the dtype and the shape. The values may change in place, and reading them would wait for the GPU."""
    if value.dtype == torch.bool or value.is_complex():
        raise TypeError(f"{name} must be a tensor of real numbers, not of {value.dtype}")
    if value.ndim > 1 or (name in WEIGHT_NAMES and value.numel() != 1):
        expected = "one element" if name in WEIGHT_NAMES else "at most one axis"
        raise ValueError(f"{name} must have {expected}, not the shape {tuple(value.shape)}")


def _scale_sigma(sigma: Any, factor: float) -> Any:
    return tuple(item * factor for item in sigma) if isinstance(sigma, tuple) else sigma * factor


def _check_sigma_count(name: str, sigma: tuple[float, ...] | Tensor, feature_count: int, feature_kind: str) -> None:
    if len(sigma) != feature_count:
        raise ValueError(
            f"{name} must be one number, or one for each of the {feature_count} {feature_kind}, not {sigma}"
        )


def expand_sigma(name: str, value: object, feature_count: int, feature_kind: str) -> list[float]:
    """Return one σ per feature, from one number or a sequence of `feature_count` numbers.

    Args:
        name: The parameter's name, for errors.
        value: The parameter's value.
        feature_count: The length of the result.
        feature_kind: What the features are, such as "axes", for errors.

    Raises:
        TypeError: A σ is not a number.
        ValueError: A σ is not positive and finite, or the sequence has another length.
    """
    sigma = _parse_sigma(name, value)
    if not isinstance(sigma, tuple):
        return [sigma] * feature_count
    _check_sigma_count(name, sigma, feature_count, feature_kind)
    return list(sigma)


def _expand_sigma_to_tensor(name: str, value: object, feature_count: int, feature_kind: str) -> Tensor:
    """Do as `expand_sigma`, for a `value` that may be a tensor. Return a float64 CPU tensor that keeps its gradient."""
    if not isinstance(value, Tensor):
        return torch.tensor(expand_sigma(name, value, feature_count, feature_kind), dtype=torch.float64, device="cpu")
    if value.numel() != 1:
        _check_sigma_count(name, value, feature_count, feature_kind)
    return value.to("cpu", torch.float64).expand(feature_count)


def read_sigma_tensor(sigmas: Tensor, axis_count: int) -> list[float]:
    """Return the result of `CrfParams.get_sigma_tensor` as a list. Raise `ValueError` unless each σ is valid."""
    values = sigmas.tolist()
    for index, value in enumerate(values):
        _parse_number(SIGMA_NAMES[min(index // axis_count, 2)], value, must_be_positive=True)
    return values


@dataclass(frozen=True)
class CrfParams(Generic[Value_co]):
    """The weights and σ of the CRF's bilateral and spatial Gaussian.

    Each weight and σ may be a tensor on any device, and gradients then flow to it. Each call reads its current value.

    Attributes:
        bilateral_weight: The factor on the bilateral term, which links nearby pixels of similar color.
        bilateral_sigma_xy: In pixels: one number, or one per axis in the tensor's order.
        bilateral_sigma_color: In the guide's units: one number, or one per channel. The default is 8 for a uint8
            guide, and any other guide requires a value.
        spatial_weight: The factor on the spatial term, which links nearby pixels of any color.
        spatial_sigma_xy: In pixels: one number, or one per axis in the tensor's order.
        normalization: With n = K·1, "symmetric" is n^-½ K n^-½, and "after" is n⁻¹ K.

    Raises:
        TypeError: A weight or σ is neither a number nor a tensor of numbers.
        ValueError: A weight is not finite, a σ is not positive and finite, a tensor has the wrong shape, or
            `normalization` is unknown.
    """

    bilateral_weight: float | Value_co = 4
    bilateral_sigma_xy: Sigma | Value_co = 40
    bilateral_sigma_color: Sigma | Value_co | None = None
    spatial_weight: float | Value_co = 1
    spatial_sigma_xy: Sigma | Value_co = 3
    normalization: Literal["symmetric", "after"] = "symmetric"

    def __post_init__(self) -> None:
        for name in (*WEIGHT_NAMES, *SIGMA_NAMES):
            value = getattr(self, name)
            if isinstance(value, Tensor):
                _check_tensor_field(name, value)
            elif name in WEIGHT_NAMES:
                object.__setattr__(self, name, _parse_number(name, value, must_be_positive=False))
            elif value is not None or name != "bilateral_sigma_color":
                object.__setattr__(self, name, _parse_sigma(name, value))
        if self.normalization not in ("symmetric", "after"):
            raise ValueError(f"normalization must be 'symmetric' or 'after', not {self.normalization!r}")

    def get_tensors(self) -> dict[str, Tensor]:
        """Return the fields that are tensors, by name."""
        values = {name: getattr(self, name) for name in (*WEIGHT_NAMES, *SIGMA_NAMES)}
        return {name: value for name, value in values.items() if isinstance(value, Tensor)}

    def to_numbers(self) -> "CrfParams":
        """Return a copy in which each tensor is replaced by its current value."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        values |= {name: tensor.squeeze().tolist() for name, tensor in self.get_tensors().items()}
        return CrfParams(**values)

    def scale_sigma_xy(self, factor: float) -> "CrfParams[Value_co]":
        """Return the parameters of the same CRF for an image that is resized by `factor`."""
        return replace(
            self,
            bilateral_sigma_xy=_scale_sigma(self.bilateral_sigma_xy, factor),
            spatial_sigma_xy=_scale_sigma(self.spatial_sigma_xy, factor),
        )

    def get_sigma_color(self, guide_dtype: torch.dtype) -> Sigma | Value_co:
        """Return `bilateral_sigma_color` or its default. Raise `ValueError` if `guide_dtype` has no default."""
        if self.bilateral_sigma_color is not None:
            return self.bilateral_sigma_color
        if guide_dtype != torch.uint8:
            raise ValueError(
                f"bilateral_sigma_color must be given for a {guide_dtype} guide, whose range can't be known: "
                "try 8 for values of 0-255, or 8/255 for values of 0-1"
            )
        return DEFAULT_UINT8_SIGMA_COLOR

    def get_sigmas(
        self, axis_count: int, channel_count: int, guide_dtype: torch.dtype
    ) -> tuple[list[float], list[float]]:
        """Return the spatial and the bilateral Gaussian's σ per feature: x first, then y and z, then the channels.

        Raises:
            TypeError: A σ is a tensor.
            ValueError: A σ has the wrong length, or `bilateral_sigma_color` is None and `guide_dtype` is not uint8.
        """
        sigma_color = self.get_sigma_color(guide_dtype)
        spatial_xy = expand_sigma("spatial_sigma_xy", self.spatial_sigma_xy, axis_count, "axes")
        bilateral_xy = expand_sigma("bilateral_sigma_xy", self.bilateral_sigma_xy, axis_count, "axes")
        bilateral_color = expand_sigma("bilateral_sigma_color", sigma_color, channel_count, "channels")
        return spatial_xy[::-1], bilateral_xy[::-1] + bilateral_color

    def get_sigma_tensor(self, axis_count: int, channel_count: int, guide_dtype: torch.dtype) -> Tensor:
        """Return both lists of `get_sigmas` as one float64 CPU tensor, whose gradient flows to each σ tensor."""
        sigma_color = self.get_sigma_color(guide_dtype)
        spatial_xy = _expand_sigma_to_tensor("spatial_sigma_xy", self.spatial_sigma_xy, axis_count, "axes")
        bilateral_xy = _expand_sigma_to_tensor("bilateral_sigma_xy", self.bilateral_sigma_xy, axis_count, "axes")
        bilateral_color = _expand_sigma_to_tensor("bilateral_sigma_color", sigma_color, channel_count, "channels")
        return torch.cat([spatial_xy.flip(0), bilateral_xy.flip(0), bilateral_color])


def make_crf_terms(
    shapes: Sequence[Shape],
    guide: Tensor,
    sigmas: Sequence[tuple[Sequence[float], Sequence[float]]],
    weights: Sequence[Sequence[float]],
    normalization: str,
) -> list[Term]:
    """Return the spatial and the bilateral term of a batch of images, which may differ in size.

    Args:
        shapes: Each image's spatial shape.
        guide: (point_count, C), the pixels of all images, concatenated.
        sigmas: For each image, the result of `CrfParams.get_sigmas`.
        weights: For each image, the spatial and the bilateral weight.
        normalization: As in `CrfParams`.
    """
    spatial = Term(
        shapes=shapes,
        axis_count=len(shapes[0]),
        channels=None,
        sigmas=[spatial_sigmas for spatial_sigmas, _ in sigmas],
        weights=[spatial_weight for spatial_weight, _ in weights],
        normalization=normalization,
        error_prefix="spatial_sigma_xy is too small for this input",
    )
    bilateral = Term(
        shapes=shapes,
        axis_count=len(shapes[0]),
        channels=guide,
        sigmas=[bilateral_sigmas for _, bilateral_sigmas in sigmas],
        weights=[bilateral_weight for _, bilateral_weight in weights],
        normalization=normalization,
        error_prefix="bilateral_sigma_xy or bilateral_sigma_color is too small for this input",
    )
    return [spatial, bilateral]
