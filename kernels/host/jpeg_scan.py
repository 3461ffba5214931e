"""Checks the entropy-coded data of a baseline JPEG (ITU-T T.81, annex F), by skipping its Huffman codes."""

from functools import lru_cache
from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic
from numpy import ndarray

from crispseg.kernels.host.memory import BYTE_BROADCAST, load_word, store_word
from crispseg.kernels.runtime.numba_kernel import SerialKernel, jit_inline

MAX_CODE_LENGTH = 16
DC_TABLE_COUNT = 2  # the tables after these are for AC coefficients
COEFFICIENT_COUNT = 64
MAX_DC_SIZE = 11
MAX_AC_SIZE = 10
END_OF_BLOCK = 0x00
ZERO_RUN = 0xF0  # 16 zero coefficients
FIRST_RESTART_MARKER = 0xD0
# The position is checked after each block, which is shorter than this.
PADDING_BYTES = 256

# A lookup of this many bits skips every code that ends within them. An entry has the number of bits to skip, the
# number of coefficients that they cover, and whether they end the block.
LOOKUP_BITS = 12
_COVERED_SHIFT = 8
_END_FLAG = 1 << 7
_BIT_COUNT_MASK = 63
_NO_ENTRY = COEFFICIENT_COUNT << _COVERED_SHIFT

# A window of the next bits from its high end, the number of them that are valid, and the offset of the byte after.
_Reader = tuple[np.uint64, int, int]


def is_complete_scan(
    data: ndarray, definitions: ndarray, block_tables: ndarray, unit_count: int, restart_interval: int
) -> bool:
    """Return whether `data` codes every block of a scan, with only valid codes and restart markers.

    Args:
        data: uint8: the bytes between the scan's header and the marker that ends it.
        definitions: uint8 (4, 272): two DC and two AC Huffman tables, each as 16 counts of codes and then the symbols.
            No table may have more codes than their lengths allow.
        block_tables: uint8 (blocks in a minimum coded unit, 2): each block's DC and AC row of `definitions`.
        unit_count: The number of minimum coded units.
        restart_interval: The number of units between restart markers, or 0 if there are none.
    """
    stream = np.empty(len(data) + PADDING_BYTES, np.uint8)
    lookups = _build_lookups(definitions.tobytes())
    interval = restart_interval or unit_count
    return bool(_check_scan_kernel(data, definitions, lookups, block_tables, unit_count, interval, stream))


@lru_cache(maxsize=64)
def _build_lookups(definition_bytes: bytes) -> ndarray:
    lookups = np.empty((2 * DC_TABLE_COUNT, 1 << LOOKUP_BITS), np.uint16)
    for row, definition in enumerate(np.frombuffer(definition_bytes, np.uint8).reshape(len(lookups), -1)):
        _fill_lookup_kernel(definition, row < DC_TABLE_COUNT, lookups[row])
    return lookups


@intrinsic
def _swap_bytes(typing_context: Any, word: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.bswap(values[0])

    return types.uint64(types.uint64), emit


@jit_inline
def _advance_reader(stream: ndarray, reader: _Reader, bit_count: int) -> _Reader:
    """Drop `bit_count` bits, and refill the window to at least 56. The load doesn't wait for `bit_count`."""
    window, valid_count, offset = reader
    window <<= np.uint64(bit_count)
    valid_count -= bit_count
    window |= _swap_bytes(load_word(stream, offset)) >> np.uint64(valid_count)
    return window, valid_count | 56, offset + (63 - valid_count >> 3)


@jit_inline
def _peek_bits(reader: _Reader, bit_count: int) -> np.uint64:
    return reader[0] >> np.uint64(64 - bit_count)


@jit_inline
def _count_read_bits(reader: _Reader) -> int:
    _, valid_count, offset = reader
    return 8 * offset - valid_count


@jit_inline
def _decode_symbol(definitions: ndarray, row: np.uint8, bits: Any) -> tuple[Any, int]:
    """Return the symbol whose code starts the 16 `bits`, and the code's length, which is 0 if there is none."""
    first_code = 0
    first_index = MAX_CODE_LENGTH
    for length in range(1, MAX_CODE_LENGTH + 1):
        code_count: Any = np.int64(definitions[row, length - 1])
        rank = (bits >> MAX_CODE_LENGTH - length) - first_code
        if rank < code_count:
            return np.int64(definitions[row, first_index + rank]), length
        first_code = first_code + code_count << 1
        first_index += code_count
    return 0, 0


@jit_inline
def _describe_code(symbol: int, length: int, is_dc: bool) -> int:
    """Return the lookup entry for one code and the value after it."""
    size = symbol if is_dc else symbol & 0xF
    if length == 0 or size > (MAX_DC_SIZE if is_dc else MAX_AC_SIZE):
        return _NO_ENTRY
    if is_dc:
        return length + size
    if symbol == END_OF_BLOCK:
        return length | _END_FLAG
    if size == 0 and symbol != ZERO_RUN:
        return _NO_ENTRY
    return length + size | (symbol >> 4) + 1 << _COVERED_SHIFT


@SerialKernel
def _fill_lookup_kernel(table: ndarray, is_dc: bool, lookup: ndarray) -> None:
    entries = np.full(len(lookup), _NO_ENTRY, np.uint16)
    lengths = np.full(len(lookup), LOOKUP_BITS + 1, np.uint8)
    start = 0
    index = MAX_CODE_LENGTH
    for length in range(1, LOOKUP_BITS + 1):
        for _ in range(table[length - 1]):
            stop = start + (1 << LOOKUP_BITS - length)
            entries[start:stop] = _describe_code(int(table[index]), length, is_dc)
            lengths[start:stop] = length
            start = stop
            index += 1
    for bits in range(len(lookup)):
        entry = int(entries[bits])
        while not is_dc and entry < _NO_ENTRY and not entry & _END_FLAG and entry & _BIT_COUNT_MASK < LOOKUP_BITS:
            bit_count = entry & _BIT_COUNT_MASK
            next_bits = bits << bit_count & len(lookup) - 1
            if bit_count + lengths[next_bits] > LOOKUP_BITS or entry + entries[next_bits] >= _NO_ENTRY:
                break
            entry += int(entries[next_bits])
        lookup[bits] = entry


@jit_inline
def _unstuff_interval(data: ndarray, offset: int, stream: ndarray) -> tuple[int, int]:
    """Copy `data` from `offset` to the next marker, without the 0 after each 0xFF. Return its offset, and the size."""
    size = 0
    while offset < len(data):
        if offset + 8 <= len(data):
            word = load_word(data, offset)
            if not (~word - BYTE_BROADCAST) & word & (BYTE_BROADCAST << np.uint64(7)):  # no byte is 0xFF
                store_word(stream, size, word)
                offset += 8
                size += 8
                continue
        value = data[offset]
        if value == 0xFF and (offset + 1 == len(data) or data[offset + 1] != 0):
            break
        stream[size] = value
        size += 1
        offset += 2 if value == 0xFF else 1
    return offset, size


@jit_inline
def _skip_block(
    stream: ndarray, reader: _Reader, definitions: ndarray, lookups: ndarray, dc_row: np.uint8, ac_row: np.uint8
) -> tuple[_Reader, bool]:
    """Return the reader after the next block, and whether that block is valid."""
    entry: Any = np.int64(lookups[dc_row, _peek_bits(reader, LOOKUP_BITS)])
    if entry == _NO_ENTRY:
        symbol, length = _decode_symbol(definitions, dc_row, np.int64(_peek_bits(reader, MAX_CODE_LENGTH)))
        entry = _describe_code(symbol, length, True)
    is_valid = entry != _NO_ENTRY
    reader = _advance_reader(stream, reader, entry & _BIT_COUNT_MASK)
    covered_count = 1
    while is_valid and not entry & _END_FLAG:
        entry = np.int64(lookups[ac_row, _peek_bits(reader, LOOKUP_BITS)])
        if covered_count + (entry >> _COVERED_SHIFT) >= COEFFICIENT_COUNT:  # the block may end inside the entry
            symbol, length = _decode_symbol(definitions, ac_row, np.int64(_peek_bits(reader, MAX_CODE_LENGTH)))
            entry = _describe_code(symbol, length, False)
            excess_count = covered_count + (entry >> _COVERED_SHIFT) - COEFFICIENT_COUNT
            is_valid = excess_count < 0 or (excess_count == 0 and symbol != ZERO_RUN)
            if excess_count == 0:
                entry |= _END_FLAG
        reader = _advance_reader(stream, reader, entry & _BIT_COUNT_MASK)
        covered_count += entry >> _COVERED_SHIFT
    return reader, is_valid


@SerialKernel
def _check_scan_kernel(
    data: ndarray,
    definitions: ndarray,
    lookups: ndarray,
    block_tables: ndarray,
    unit_count: int,
    restart_interval: int,
    stream: ndarray,
) -> bool:
    offset = 0
    for first_unit in range(0, unit_count, restart_interval):
        offset, size = _unstuff_interval(data, offset, stream)
        reader = _advance_reader(stream, (np.uint64(0), 0, 0), 0)
        for _ in range(min(restart_interval, unit_count - first_unit)):
            for block in range(len(block_tables)):
                dc_row = block_tables[block, 0]
                ac_row = block_tables[block, 1]
                reader, is_valid = _skip_block(stream, reader, definitions, lookups, dc_row, ac_row)
                if not is_valid or _count_read_bits(reader) > 8 * size:
                    return False
        if first_unit + restart_interval < unit_count:
            expected_marker = FIRST_RESTART_MARKER + first_unit // restart_interval % 8
            has_unread_bytes = 8 * size - _count_read_bits(reader) >= 8
            if has_unread_bytes or offset + 1 >= len(data) or data[offset + 1] != expected_marker:
                return False
            offset += 2
    return offset == len(data)
