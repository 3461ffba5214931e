"""The table that describes a batch to the kernels, and the counters that they keep for each image.

No launch depends on the batch: sizes, addresses and even the number of images are read on the device. Each kernel
has a fixed number of programs, which are divided among the images, and loop over their image's blocks.

The table has 8-byte fields: the number of images, and then each image's record.
"""

import struct
from functools import lru_cache
from typing import NamedTuple

import triton
import triton.language as tl

from crispseg.kernels.crf.params import make_crf_terms
from crispseg.kernels.scores import AxisMapping
from crispseg.kernels.sparse_crf import policy

BLOCK_SIZE = tl.constexpr(128)
# The number of labels that each pixel keeps.
CANDIDATE_COUNT = tl.constexpr(4)
# A sample touches 3 vertices of the spatial term, and 6 of the bilateral term.
SPATIAL_D = tl.constexpr(2)
BILATERAL_D = tl.constexpr(5)
CORNER_COUNT = tl.constexpr(9)
# Each term's hash table has a slot for each corner and one spare, so it suffices even if no vertex is shared.
SLOTS_PER_SAMPLE = tl.constexpr(11)
# Capacity for the samples in thin structures, as a fraction of the pixels.
THIN_SAMPLE_FRACTION = 0.4
# Capacity for vertices beyond one for each sample. A small image has several for each.
SPARE_VERTEX_COUNT = 65536
# Capacity for the values of this many labels at every vertex. An image with fewer vertices may have more labels.
MAX_MEAN_COLUMNS = 32

# The fields of a record that change with each batch.
SCORES_ADDRESS = tl.constexpr(0)
GUIDE_ADDRESS = tl.constexpr(1)
LABELS_ADDRESS = tl.constexpr(2)
CONFIDENCE_ADDRESS = tl.constexpr(3)  # or 0
GUIDE_STRIDES = tl.constexpr(4)  # between pixels, and between channels
PIXEL_OFFSET = tl.constexpr(6)  # where the image's part of the workspace starts
SAMPLE_OFFSET = tl.constexpr(7)
VERTEX_OFFSET = tl.constexpr(8)
BATCH_FIELDS = struct.Struct("9q")
# The fields that follow from a `Geometry`.
GRID_SIZE = tl.constexpr(9)  # each size is a height and a width
SCORES_SIZE = tl.constexpr(11)
RESULT_SIZE = tl.constexpr(13)
SPACINGS = tl.constexpr(15)  # unsettled, settled
SAMPLE_CAPACITY = tl.constexpr(17)
VERTEX_CAPACITY = tl.constexpr(18)
GRID_TO_SCORES = tl.constexpr(19)  # each mapping is the step and offset of y, then of x, as float64
RESULT_TO_GRID = tl.constexpr(23)
THIN_CONTRAST = tl.constexpr(27)  # float64
SPATIAL_TABLE = tl.constexpr(28)  # `Term.pack_table` for this image alone
BILATERAL_TABLE = tl.constexpr(41)
RECORD_SIZE = tl.constexpr(63)

# An image's int64 counters.
VERTEX_COUNTS = tl.constexpr(0)  # spatial, bilateral
SAMPLE_COUNT = tl.constexpr(2)
COLUMN_COUNT = tl.constexpr(3)  # the number of labels that aren't pruned
RANGE_ERROR = tl.constexpr(4)  # required by `find_simplex`
HAS_OVERFLOWED = tl.constexpr(5)
ROW_WIDTH = tl.constexpr(6)  # of a vertex's values: COLUMN_COUNT, padded
COUNTER_COUNT = tl.constexpr(8)


class Geometry(NamedTuple):
    """An image's grids, and its Gaussians on the CRF's grid."""

    scores_size: tuple[int, int]
    grid_to_scores: tuple[AxisMapping, AxisMapping]
    result_to_grid: tuple[AxisMapping, AxisMapping]
    sigmas: tuple[tuple[float, ...], tuple[float, ...]]  # as from `CrfParams.get_sigmas`
    weights: tuple[float, float]


class Capacity(NamedTuple):
    """A workspace's sizes. An image's depend on its `Geometry` alone, so no other image can make it overflow."""

    pixel_count: int
    sample_count: int
    vertex_count: int


@lru_cache(4096)
def pack_geometry(geometry: Geometry) -> tuple[bytes, Capacity]:
    """Return the fields of a record that follow from `geometry`, and the image's capacity in the workspace."""
    scores_size, grid_to_scores, result_to_grid, sigmas, weights = geometry
    size = grid_to_scores[0].length, grid_to_scores[1].length
    spatial_sigmas, bilateral_sigmas = sigmas
    spacings = policy.get_sample_spacings(size, min(*spatial_sigmas, *bilateral_sigmas[:2]))
    pixel_count = size[0] * size[1]
    grid_sample_count = triton.cdiv(size[0], spacings[0]) * triton.cdiv(size[1], spacings[0])
    sample_count = min(pixel_count, grid_sample_count + int(THIN_SAMPLE_FRACTION * pixel_count))
    vertex_count = min(CORNER_COUNT.value * sample_count, sample_count + SPARE_VERTEX_COUNT)
    fields = struct.pack(
        "10q9d",
        *size,
        *scores_size,
        *(axis.length for axis in result_to_grid),
        *spacings,
        sample_count,
        vertex_count,
        *(value for axis in (*grid_to_scores, *result_to_grid) for value in (axis.step, axis.offset)),
        policy.THIN_CONTRAST_SIGMAS * min(bilateral_sigmas[2:]),
    )
    terms = make_crf_terms([size], None, [sigmas], [weights], "symmetric")  # type: ignore[arg-type]
    term_tables = b"".join(term.pack_table(index) for index, term in enumerate(terms))
    return fields + term_tables, Capacity(pixel_count, sample_count, vertex_count)


@triton.jit
def assign_image(table_ptr: tl.tensor) -> tl.tuple:
    """Return this program's image, that image's record, the program's first block, and its step between blocks."""
    image_count = tl.load(table_ptr).to(tl.int32)
    image = tl.program_id(0) % image_count
    block_step = tl.cdiv(tl.num_programs(0) - image, image_count)
    return image, table_ptr + 1 + image * RECORD_SIZE, tl.program_id(0) // image_count, block_step


@triton.jit
def load_pair(field_ptr: tl.tensor) -> tl.tuple:
    """Return two adjacent fields as int32."""
    return tl.load(field_ptr).to(tl.int32), tl.load(field_ptr + 1).to(tl.int32)


@triton.jit
def load_pointer(field_ptr: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Return a field that holds the address of elements of `dtype`."""
    return tl.load(field_ptr).to(tl.pointer_type(dtype))


@triton.jit
def load_sample_count(record_ptr: tl.tensor, counters_ptr: tl.tensor) -> tl.tensor:
    """Return the image's number of samples, or 0 if they didn't fit."""
    sample_count = tl.load(counters_ptr + SAMPLE_COUNT)
    return tl.where(sample_count <= tl.load(record_ptr + SAMPLE_CAPACITY), sample_count, 0).to(tl.int32)


@triton.jit
def load_counts(record_ptr: tl.tensor, counters_ptr: tl.tensor, mean_columns_div_8: tl.tensor) -> tl.tuple:
    """Return the number of samples, the number of vertices, and the width of a vertex's row.

    Both counts are 0 if the image has exceeded its capacity.
    """
    spatial_count, bilateral_count = load_pair(counters_ptr + VERTEX_COUNTS)
    vertex_count = spatial_count + bilateral_count
    row_width = tl.load(counters_ptr + ROW_WIDTH)
    mean_columns = mean_columns_div_8 * 8
    value_capacity = tl.load(record_ptr + VERTEX_CAPACITY) * mean_columns
    does_fit = vertex_count * tl.maximum(row_width, mean_columns) <= value_capacity
    sample_count = load_sample_count(record_ptr, counters_ptr)
    return tl.where(does_fit, sample_count, 0), tl.where(does_fit, vertex_count, 0), row_width.to(tl.int32)


@triton.jit
def get_value_offset(record_ptr: tl.tensor, mean_columns_div_8: tl.tensor) -> tl.tensor:
    """Return where the image's vertex values start."""
    return tl.load(record_ptr + VERTEX_OFFSET) * mean_columns_div_8 * 8
