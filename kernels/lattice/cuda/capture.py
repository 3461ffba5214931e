"""What a build needs in a CUDA graph, whether a caller captures it or a launch plan builds it."""

import math
import struct
from collections.abc import Sequence

import torch
import triton.language as tl
from torch import Tensor

from crispseg.kernels.lattice.terms import Term
from crispseg.kernels.runtime.launch_recording import is_capturing, is_recording
from crispseg.kernels.runtime.triton_launcher import TritonKernel, ceil_div

FIELDS_PER_LAUNCH = 8
FILL_BLOCK_WORDS = tl.constexpr(2048)
# The grid of a kernel that loops over a vertex count that the host doesn't know. It fills the largest cards.
MAX_PROGRAM_COUNT = 2048


def get_max_vertex_count(term: Term) -> int:
    """Return an upper bound on the number of `term`'s vertices, whatever its channels hold.

    Every entry may have its own vertex. Without channels, the volume gives a second bound: a vertex is within a
    simplex's diameter of an image's box, and its Voronoi cell is within the covering radius of the vertex.
    """
    d = term.dimension_count
    entry_counts = [point_count * (d + 1) for point_count in term.point_counts]
    if term.channels is not None:
        return sum(entry_counts)
    length_per_sigma = (d + 1) * math.sqrt(2 / 3)
    simplex_diameter = (d + 1) ** 1.5 / 2
    covering_radius = math.sqrt(d * (d + 1) * (d + 2) / 12)
    cell_volume = (d + 1) ** (d - 0.5)
    margin = 2 * (simplex_diameter + covering_radius)
    vertex_count = 0
    for shape, sigmas, entry_count in zip(term.shapes, term.sigmas, entry_counts, strict=True):
        sides = [length / sigma * length_per_sigma + margin for length, sigma in zip(shape[::-1], sigmas, strict=True)]
        vertex_count += math.ceil(min(entry_count, math.prod(sides) / cell_volume))
    return vertex_count


@TritonKernel
def _store_fields_kernel(
    buffer_ptr: tl.tensor,  # out: int64
    start: tl.int64,
    field_0: tl.int64,
    field_1: tl.int64,
    field_2: tl.int64,
    field_3: tl.int64,
    field_4: tl.int64,
    field_5: tl.int64,
    field_6: tl.int64,
    field_7: tl.int64,
) -> None:
    """Store the fields from index `start` on."""
    fields = field_0, field_1, field_2, field_3, field_4, field_5, field_6, field_7
    for index in tl.static_range(len(fields)):
        tl.store(buffer_ptr + start + index, fields[index])


def upload_fields(data: bytes, device: torch.device) -> Tensor:
    """Return `data`, whose length is a multiple of 8, as an int64 tensor on `device`.

    A captured copy would read the host's buffer at each replay, so a graph holds the fields as kernel arguments.
    """
    if not is_capturing(device) and not is_recording():
        return torch.frombuffer(bytearray(data), dtype=torch.int64).to(device, non_blocking=True)
    padded_data = data + bytes(-len(data) % (8 * FIELDS_PER_LAUNCH))
    buffer = torch.empty(len(padded_data) // 8, dtype=torch.int64, device=device)
    for index, fields in enumerate(struct.iter_unpack(f"{FIELDS_PER_LAUNCH}q", padded_data)):
        _store_fields_kernel(1, buffer, index * FIELDS_PER_LAUNCH, *fields)
    return buffer[: len(data) // 8]


@TritonKernel
def _fill_kernel(
    words_ptr: tl.tensor,  # out: (word_count,) int32
    word_count: tl.int64,
    value: tl.int32,
) -> None:
    start = tl.program_id(0).to(tl.int64) * FILL_BLOCK_WORDS
    index = start + tl.arange(0, FILL_BLOCK_WORDS)
    if start + FILL_BLOCK_WORDS <= word_count:  # only an unmasked store is vectorized
        tl.store(words_ptr + index, value)
    else:
        tl.store(words_ptr + index, value, index < word_count)


def allocate_filled(like: Tensor, shape: Sequence[int], value: int, dtype: torch.dtype | None = None) -> Tensor:
    """Return `like.new_full(shape, value, dtype=dtype)`, in a way that a launch plan records.

    The dtype has 4 or 8 bytes, and `value` must be 0 unless it is int32.
    """
    if not is_recording():
        return like.new_full(shape, value, dtype=dtype)
    tensor = like.new_empty(shape, dtype=dtype)
    words = tensor.view(torch.int32)
    _fill_kernel(ceil_div(words.numel(), FILL_BLOCK_WORDS.value), words, words.numel(), value)
    return tensor
