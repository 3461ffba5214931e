"""The CPU's hash table from a vertex's key to its index: open addressing with linear probing."""

import numpy as np
from numpy import ndarray

from crispseg.kernels.runtime.numba_kernel import jit_inline


@jit_inline
def find_slot(
    slots: ndarray,  # (at least slot_count,) an index into `keys`, or -1 for an empty slot
    slot_count: int,
    keys: ndarray,  # (vertex_count,)
    key: int,
) -> tuple[int, int]:
    """Return the slot of `key` and its index in `keys`, or else the empty slot where it belongs and -1.

    Indices are unsigned here and in the other kernels, so that Numba emits no test for a negative index.
    """
    bits = np.uint64(key)
    key_hash = ((bits ^ (bits >> np.uint64(29))) * np.uint64(0x2545F4914F6CDD1D)) >> np.uint64(32)
    slot = (key_hash * np.uint64(slot_count)) >> np.uint64(32)
    index = slots[slot]
    while index >= 0 and keys[np.uint32(index)] != key:
        slot = np.uint64(0) if slot + np.uint64(1) == np.uint64(slot_count) else slot + np.uint64(1)
        index = slots[slot]
    return slot, index  # type: ignore[return-value]
