"""A DEFLATE compressor (RFC 1951) for masks and filtered images, and PNG's Paeth filter.

Like zlib's Z_RLE strategy, it matches only runs of one byte, and Huffman-codes the rest. Unlike zlib, it scans a word
at a time, and builds its code from a sample, so it makes one pass.
"""

import numpy as np
from numpy import ndarray

from crispseg.kernels.host.memory import BYTE_BROADCAST, find_mismatch, load_word, store_word
from crispseg.kernels.runtime.numba_kernel import SerialKernel, jit_inline

SYMBOL_COUNT = 286  # 256 literals, the end of a block, and 29 ranges of match lengths
END_OF_BLOCK = 256
MAX_MATCH_LENGTH = 258
# Four codes and the seven bits that may be pending fit in a word.
MAX_CODE_LENGTH = 14
# The code is built from `SAMPLE_BYTES` of every `SAMPLE_STRIDE`, which is prime so as not to follow an image's rows.
SAMPLE_BYTES = 512
SAMPLE_STRIDE = 6151
MAX_OVERHEAD_BYTES = 256
PNG_PAETH_FILTER = 4
PNG_SUB_FILTER = 1


def _make_match_table() -> ndarray:
    """Return, for each match length, its symbol, its number of extra bits, and their value (RFC 1951, 3.2.5)."""
    table = np.zeros((MAX_MATCH_LENGTH + 1, 3), np.int64)
    length = 3
    for index in range(28):
        extra_bit_count = max(0, index // 4 - 1)
        for extra_value in range(1 << extra_bit_count):
            table[length] = END_OF_BLOCK + 1 + index, extra_bit_count, extra_value
            length += 1
    table[MAX_MATCH_LENGTH] = SYMBOL_COUNT - 1, 0, 0
    return table


_MATCH_TABLE = _make_match_table()


def compress_blocks(data: ndarray) -> ndarray:
    """Return the uint8 array `data` as DEFLATE blocks that aren't final and end on a byte, so they can be joined."""
    data = np.ascontiguousarray(data).reshape(-1)
    counts = np.zeros(SYMBOL_COUNT, np.int64)
    _count_symbols_kernel(data, counts)
    code_lengths = np.empty(SYMBOL_COUNT, np.int64)
    _build_code_kernel(counts, counts.argsort(), np.empty((2, 2 * SYMBOL_COUNT), np.int64), code_lengths)
    codes = np.empty(SYMBOL_COUNT, np.int64)
    output = np.empty(len(data) * MAX_CODE_LENGTH // 8 + MAX_OVERHEAD_BYTES, np.uint8)
    return output[: _encode_kernel(data, code_lengths, codes, output)]


@jit_inline
def _read_token(data: ndarray, offset: int, stop: int) -> tuple[int, int]:
    """Return the length of the match at `offset` and 0, or 0 and the number of literals there, which is 1 or 4."""
    if offset == 0 or offset + 8 > stop:
        return 0, 1
    word = load_word(data, offset - 1)
    pattern = (word & np.uint64(0xFF)) * BYTE_BROADCAST
    if word == pattern:
        return find_mismatch(data, offset, min(stop, offset + MAX_MATCH_LENGTH), pattern) - offset, 0
    starts_run = (word >> np.uint64(8) ^ word >> np.uint64(16)) << np.uint64(16) == 0
    return 0, 1 if starts_run else 4


@SerialKernel
def _count_symbols_kernel(data: ndarray, counts: ndarray) -> None:
    for start in range(0, len(data), SAMPLE_STRIDE):
        stop = min(len(data), start + SAMPLE_BYTES)
        offset = start
        while offset < stop:
            match_length, literal_count = _read_token(data, offset, stop)
            if match_length:
                counts[_MATCH_TABLE[match_length, 0]] += 1
            for index in range(offset, offset + literal_count):
                counts[data[index]] += 1
            offset += match_length + literal_count


@SerialKernel
def _build_code_kernel(
    counts: ndarray,  # (SYMBOL_COUNT,)
    order: ndarray,  # the symbols by ascending count
    nodes: ndarray,  # (2, 2·SYMBOL_COUNT), a workspace
    code_lengths: ndarray,  # (SYMBOL_COUNT,), the output
) -> None:
    """Build a Huffman code that has every symbol. The lowest counts are raised until no code is too long."""
    weights = nodes[0]
    parents = nodes[1]
    root = 2 * SYMBOL_COUNT - 2
    min_weight = 1 + counts[order[-1]]
    max_length = MAX_CODE_LENGTH + 1
    while max_length > MAX_CODE_LENGTH:
        for leaf in range(SYMBOL_COUNT):
            weights[leaf] = max(counts[order[leaf]] << MAX_CODE_LENGTH - 3, min_weight)
        # The leaves and the inner nodes are two sorted queues.
        next_leaf = 0
        next_inner = SYMBOL_COUNT
        for node in range(SYMBOL_COUNT, root + 1):
            weights[node] = 0
            for _ in range(2):
                if next_leaf < SYMBOL_COUNT and (next_inner == node or weights[next_leaf] <= weights[next_inner]):
                    child = next_leaf
                    next_leaf += 1
                else:
                    child = next_inner
                    next_inner += 1
                weights[node] += weights[child]
                parents[child] = node
        depths = weights
        depths[root] = 0
        for node in range(root - 1, -1, -1):
            depths[node] = depths[parents[node]] + 1
        max_length = 0
        for leaf in range(SYMBOL_COUNT):
            code_lengths[order[leaf]] = depths[leaf]
            max_length = max(max_length, depths[leaf])
        min_weight *= 2


@jit_inline
def _reverse_bits(value: int, bit_count: int) -> int:
    reversed_value = 0
    for index in range(bit_count):
        reversed_value = reversed_value << 1 | value >> index & 1
    return reversed_value


@jit_inline
def _write_bits(output: ndarray, writer: tuple[int, int], bits: int, bit_count: int) -> tuple[int, int]:
    """Append up to 56 `bits`. `writer` is the number of bits in `output`, and the value of its incomplete byte."""
    position, pending_bits = writer
    word = pending_bits | bits << (position & 7)
    store_word(output, position >> 3, word)
    return position + bit_count, word >> ((position & 7) + bit_count & ~7)


@jit_inline
def _write_header(output: ndarray, code_lengths: ndarray) -> tuple[int, int]:
    # A block with its own codes: all literal and length symbols, 2 distance symbols, and 19 code length symbols.
    writer = _write_bits(output, (0, 0), 2 << 1 | SYMBOL_COUNT - 257 << 3 | 1 << 8 | 15 << 13, 17)
    # The three symbols that repeat a code length come first, and are unused. The other 16 take 4 bits each.
    for index in range(19):
        writer = _write_bits(output, writer, 0 if index < 3 else 4, 3)
    for symbol in range(SYMBOL_COUNT + 2):
        code_length = code_lengths[symbol] if symbol < SYMBOL_COUNT else 1
        writer = _write_bits(output, writer, _reverse_bits(code_length, 4), 4)
    return writer


@SerialKernel
def _encode_kernel(data: ndarray, code_lengths: ndarray, codes: ndarray, output: ndarray) -> int:
    """Return the number of bytes written to `output`. `codes` is a workspace."""
    code = 0
    for code_length in range(1, MAX_CODE_LENGTH + 1):
        code <<= 1
        for symbol in range(SYMBOL_COUNT):
            if code_lengths[symbol] == code_length:
                codes[symbol] = _reverse_bits(code, code_length)
                code += 1
    writer = _write_header(output, code_lengths)
    offset = 0
    while offset < len(data):
        match_length, literal_count = _read_token(data, offset, len(data))
        if literal_count == 4:
            bits = 0
            bit_count = 0
            for index in range(4):
                literal = data[np.uint64(offset + index)]
                bits |= codes[literal] << bit_count
                bit_count += code_lengths[literal]
        elif literal_count:
            bits = codes[data[offset]]
            bit_count = code_lengths[data[offset]]
        else:
            symbol = _MATCH_TABLE[match_length, 0]
            bits = codes[symbol] | _MATCH_TABLE[match_length, 2] << code_lengths[symbol]
            bit_count = code_lengths[symbol] + _MATCH_TABLE[match_length, 1] + 1  # the distance 1 is a zero bit
        writer = _write_bits(output, writer, bits, bit_count)
        offset += match_length + literal_count
    # An empty stored block follows: three zero bits, padding to a byte, and the length 0 with its complement.
    writer = _write_bits(output, writer, codes[END_OF_BLOCK], code_lengths[END_OF_BLOCK] + 3)
    byte_count = writer[0] + 7 >> 3
    store_word(output, byte_count, 0xFFFF0000)
    return byte_count + 4


def filter_rows(rows: ndarray, pixel_bytes: int) -> ndarray:
    """Return uint8 `rows` (h, n) as PNG scanlines (h, 1 + n), which don't refer to the row above the first."""
    scanlines = np.empty((rows.shape[0], 1 + rows.shape[1]), np.uint8)
    _filter_rows_kernel(np.ascontiguousarray(rows), pixel_bytes, scanlines)
    return scanlines


@jit_inline
def _predict_paeth(left: np.uint8, above: np.uint8, corner: np.uint8) -> np.uint8:
    # Every step is narrowed to 16 bits, or the vectorizer would use 64-bit lanes.
    above_step = np.int16(np.int16(above) - np.int16(corner))
    left_step = np.int16(np.int16(left) - np.int16(corner))
    left_error = np.int16(abs(above_step))
    above_error = np.int16(abs(left_step))
    corner_error = np.int16(abs(np.int16(above_step + left_step)))
    second_choice = above if above_error <= corner_error else corner
    return left if left_error <= min(above_error, corner_error) else second_choice


@SerialKernel
def _filter_rows_kernel(rows: ndarray, pixel_bytes: int, scanlines: ndarray) -> None:
    count = rows.shape[1] - pixel_bytes
    for y in range(len(rows)):
        scanlines[y, 0] = PNG_PAETH_FILTER if y else PNG_SUB_FILTER
        for index in range(pixel_bytes):
            scanlines[y, 1 + index] = rows[y, index] - (rows[y - 1, index] if y else 0)
        residuals = scanlines[y, 1 + pixel_bytes :]
        current = rows[y, pixel_bytes:]
        left = rows[y]
        if y == 0:
            for index in range(count):
                residuals[index] = current[index] - left[index]
        else:
            above = rows[y - 1, pixel_bytes:]
            corner = rows[y - 1]
            for index in range(count):
                residuals[index] = current[index] - _predict_paeth(left[index], above[index], corner[index])
