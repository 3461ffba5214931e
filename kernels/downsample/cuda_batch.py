"""Resizes a batch of images of different sizes in one launch, for a network's input.

Along an axis that shrinks, the filter is `downsample`'s. Along one that grows, it is linear interpolation.
"""

import struct
from collections.abc import Sequence
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from crispseg.kernels.runtime.tables import upload_table
from crispseg.kernels.runtime.triton_launcher import TritonKernel, ceil_div

BLOCK_SIZE = tl.constexpr(128)
# An image's int64 fields: its address, its height and width, its three strides, and its output's height and width.
RECORD = struct.Struct("8q")
RECORD_SIZE = tl.constexpr(8)


@triton.jit
def _locate_taps(index: tl.tensor, length: tl.tensor, output_length: tl.tensor) -> tl.tuple:
    """Return the position of output `index` in the input, the filter's radius, its first tap, and its tap count."""
    step = (length - 1).to(tl.float32) / tl.maximum(output_length - 1, 1)
    radius = tl.maximum(step, 1)
    position = index * step
    return position, radius, tl.floor(position - radius).to(tl.int32) + 1, tl.ceil(2 * radius).to(tl.int32)


@partial(TritonKernel, num_stages=1)
def _resize_batch_kernel(
    table_ptr: tl.tensor,  # (images, RECORD_SIZE)
    batch_ptr: tl.tensor,  # out: (at least images, 3, batch_height, batch_width)
    batch_height: tl.int32,
    batch_width: tl.int32,
) -> None:
    """A program computes BLOCK_SIZE pixels of one image."""
    plane_size = batch_height * batch_width
    image = tl.program_id(0) // tl.cdiv(plane_size, BLOCK_SIZE)
    pixel = tl.program_id(0) % tl.cdiv(plane_size, BLOCK_SIZE) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    record_ptr = table_ptr + image * RECORD_SIZE
    image_ptr = tl.load(record_ptr).to(tl.pointer_type(tl.uint8))
    height = tl.load(record_ptr + 1).to(tl.int32)
    width = tl.load(record_ptr + 2).to(tl.int32)
    channel_stride = tl.load(record_ptr + 3)
    row_stride = tl.load(record_ptr + 4)
    column_stride = tl.load(record_ptr + 5).to(tl.int32)
    output_height = tl.load(record_ptr + 6).to(tl.int32)
    output_width = tl.load(record_ptr + 7).to(tl.int32)
    mask = (pixel // batch_width < output_height) & (pixel % batch_width < output_width)
    y, y_radius, first_row, row_count = _locate_taps(pixel // batch_width, height, output_height)
    x, x_radius, first_column, column_count = _locate_taps(pixel % batch_width, width, output_width)

    total_weight = tl.zeros([BLOCK_SIZE], tl.float32)
    red = total_weight
    green = total_weight
    blue = total_weight
    for row_tap in range(row_count):
        row = first_row + row_tap
        row_weight = tl.where(mask & (row >= 0) & (row < height), tl.maximum(y_radius - tl.abs(row - y), 0), 0)
        row_ptr = image_ptr + row * row_stride
        for column_tap in range(column_count):
            column = first_column + column_tap
            weight = tl.where((column >= 0) & (column < width), row_weight * (x_radius - tl.abs(column - x)), 0)
            is_tap = weight > 0
            weight = tl.maximum(weight, 0)
            pixel_ptr = row_ptr + column * column_stride
            total_weight += weight
            red += weight * tl.load(pixel_ptr, is_tap, 0).to(tl.float32)
            green += weight * tl.load(pixel_ptr + channel_stride, is_tap, 0).to(tl.float32)
            blue += weight * tl.load(pixel_ptr + 2 * channel_stride, is_tap, 0).to(tl.float32)
    output_ptr = batch_ptr + image.to(tl.int64) * 3 * plane_size + pixel
    tl.store(output_ptr, red / total_weight, mask)
    tl.store(output_ptr + plane_size, green / total_weight, mask)
    tl.store(output_ptr + 2 * plane_size, blue / total_weight, mask)


def resize_batch(images: Sequence[Tensor], sizes: Sequence[tuple[int, int]], batch: Tensor) -> None:
    """Resize each image, with corners aligned, into the top left of its entry of `batch`.

    Args:
        images: Each is uint8 (1, 3, h, w), with any strides.
        sizes: For each image, its output's height and width.
        batch: Contiguous float32 (at least len(images), 3, H, W). Its other elements are unchanged.
    """
    table = bytearray()
    for image, size in zip(images, sizes, strict=True):
        assert image.dtype == torch.uint8
        table += RECORD.pack(image.data_ptr(), *image.shape[2:], *image.stride()[1:], *size)
    height, width = batch.shape[2:]
    program_count = len(images) * ceil_div(height * width, BLOCK_SIZE.value)
    _resize_batch_kernel(program_count, upload_table(table, batch.device), batch, height, width)
