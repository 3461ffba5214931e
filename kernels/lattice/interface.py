"""The interface that each back end of the lattice implements.

Several Gaussians (terms) share one lattice. Vertices are numbered term by term, and each point touches the corners
of one simplex per term, so one splat, one blur and one slice serve all terms.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Protocol

import torch
from torch import Tensor

from crispseg.kernels.lattice.terms import Term
from crispseg.kernels.runtime.dispatch import BackendName, make_backend_getter


class LatticeTooLargeError(MemoryError):
    """A lattice and its filter need more memory than `max_bytes` allows.

    Attributes:
        required_bytes: The estimate when the build stopped. The complete lattice may need more.
        allowed_bytes: The value of `max_bytes`.
    """

    def __init__(self, required_bytes: int, allowed_bytes: int) -> None:
        super().__init__(required_bytes, allowed_bytes)
        self.required_bytes = required_bytes
        self.allowed_bytes = allowed_bytes

    def __str__(self) -> str:
        return f"the lattice needs at least {self.required_bytes:,} bytes, and the limit is {self.allowed_bytes:,}"


def check_memory(required_bytes: int, max_bytes: int) -> None:
    """Raise `LatticeTooLargeError` if `required_bytes` exceeds `max_bytes`."""
    if required_bytes > max_bytes:
        raise LatticeTooLargeError(required_bytes, max_bytes)


@dataclass(frozen=True)
class LatticeTopology(ABC):
    """A lattice's vertices, their neighbors, and each point's simplex. It is immutable, so threads can share it."""

    terms: Sequence[Term]
    vertex_offsets: list[int]  # each term's first vertex, then the vertex count; in a CUDA graph, upper bounds

    @property
    def vertex_count(self) -> int:
        """The number of vertices of all terms. The time of a blur is proportional to it."""
        return self.vertex_offsets[-1]

    @abstractmethod
    def create_filter(self, row_width: int, dtype: torch.dtype, transposed: bool = False) -> "MeanFieldFilter":
        """Allocate a filter, with each term's normalization and weight folded into its splat and slice weights.

        Args:
            row_width: The number of columns in a row, from `get_padded_label_count`.
            dtype: The dtype of the rows.
            transposed: Whether to apply the transpose of the filter, as a backward pass does.
        """


class LatticeBackend(Protocol):
    """What the packages `cpu` and `cuda` export."""

    def build_topology(
        self, terms: Sequence[Term], device: torch.device, dtype: torch.dtype, row_width: int, max_bytes: int | None
    ) -> LatticeTopology: ...


def _import_backend(name: BackendName) -> LatticeBackend:
    if name == "cuda":
        from crispseg.kernels.lattice import cuda

        return cuda
    from crispseg.kernels.lattice import cpu

    return cpu


_get_backend = make_backend_getter(_import_backend)


def build_topology(
    terms: Sequence[Term],
    device: torch.device,
    dtype: torch.dtype,
    row_width: int = 0,
    max_bytes: int | None = None,
) -> LatticeTopology:
    """Build the lattice that `terms` share.

    Args:
        terms: The Gaussians, all over the same points.
        device: The device of the terms' channels.
        dtype: The dtype of the rows to be filtered. float16 requires the GPU back end, and a CRF's two terms under
            the "symmetric" normalization.
        row_width: The number of columns in those rows. Required with float16 or `max_bytes`.
        max_bytes: A limit on the memory of the build plus one filter. The caller's rows and channels don't count.

    Raises:
        LatticeTooLargeError: The lattice exceeds `max_bytes`. It is raised before that memory is used.
        ValueError: There are too many points, or a feature's magnitude exceeds `MAX_FEATURE_MAGNITUDE`.
    """
    return _get_backend(device).build_topology(terms, device, dtype, row_width, max_bytes)


class LatticeFilter(ABC):
    """The linear filter: `splat`, `blur`, then `slice`. All rows are (point_count, row_width) and contiguous.

    Attributes:
        values: The current values, a row per vertex.
        spare_values: A buffer of the same shape, for steps that can't work in place.
    """

    def __init__(self, topology: LatticeTopology, values: Tensor, spare_values: Tensor) -> None:
        self.values = values
        self.spare_values = spare_values
        self._vertex_offsets = topology.vertex_offsets

    @property
    def term_slices(self) -> list[slice]:
        """Each term's range of rows in `values`. Raises `RuntimeError` if the lattice was built in a CUDA graph."""
        return [slice(start, stop) for start, stop in pairwise(self._vertex_offsets)]

    @abstractmethod
    def splat(self, rows: Tensor) -> None:
        """Set each vertex to the weighted sum of its points' `rows`. In float16, `values` is set only by `blur`."""

    @abstractmethod
    def blur(self) -> None:
        """Add half of both neighbors' values to each vertex, along each axis in turn (in reverse if transposed)."""

    @abstractmethod
    def slice(self, base: Tensor | None, out: Tensor) -> None:
        """Set `out` to the values interpolated at each point, plus `base` if given. `base` may be `out`."""

    def swap_buffers(self) -> None:
        """Make `spare_values` the current values, after a step has written to it."""
        self.values, self.spare_values = self.spare_values, self.values


class MeanFieldFilter(LatticeFilter):
    """Extends the linear filter with the steps of mean-field inference, fused so that rows are read only once."""

    @abstractmethod
    def slice_softmax_splat(self, unary: Tensor, skip_slice: bool, q_out: Tensor | None) -> None:
        """Compute Q = softmax(`unary` + slice), and splat Q.

        Q is zero at a point whose softmax is undefined, so that a NaN doesn't spread.

        Args:
            unary: The unary logits.
            skip_slice: Whether Q = softmax(`unary`), as in the first iteration.
            q_out: Receives Q, if given.
        """

    @abstractmethod
    def slice_softmax_splat_backward(self, q: Tensor, unary_gradient: Tensor, skip_splat: bool) -> None:
        """Backpropagate the slice through the softmax, add the result to `unary_gradient`, and splat the result.

        Args:
            q: The output of that softmax in the forward pass.
            unary_gradient: The running sum, updated in place.
            skip_splat: Whether to omit the splat, as in the last step of a backward pass.
        """

    def apply_matrices(self, matrices: Sequence[Tensor]) -> None:
        """Multiply each term's values on the right by that term's (row_width, row_width) matrix."""
        for term_slice, matrix in zip(self.term_slices, matrices, strict=True):
            torch.mm(self.values[term_slice], matrix, out=self.spare_values[term_slice])
        self.swap_buffers()
