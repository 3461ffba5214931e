"""Processes a large image in strips of rows, on several threads."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from crispseg.models.cpu_count import get_cpu_count

# A strip and its intermediate buffers stay in a core's cache.
STRIP_BYTES = 1 << 20
MAX_THREADS = 8
# With fewer strips for each thread, starting the threads would take longer than they save.
MIN_STRIPS_PER_THREAD = 4


def map_strips[T](function: Callable[[slice], T], height: int, row_bytes: int, row_multiple: int = 1) -> list[T]:
    """Return `function` of the row range of each strip, from top to bottom. It should release the GIL.

    Args:
        function: Takes a strip's rows.
        height: The number of rows.
        row_bytes: The size of a row.
        row_multiple: Divides the height of every strip but the last.
    """
    strip_height = get_strip_height(row_bytes, row_multiple)
    strips = [slice(top, min(top + strip_height, height)) for top in range(0, height, strip_height)]
    thread_count = min(MAX_THREADS, len(strips) // MIN_STRIPS_PER_THREAD)
    if thread_count < 2 or get_cpu_count() == 1:
        return list(map(function, strips))
    with ThreadPoolExecutor(min(thread_count, get_cpu_count())) as executor:
        return list(executor.map(function, strips))


def get_strip_height(row_bytes: int, row_multiple: int = 1) -> int:
    """Return the number of rows in each strip of `map_strips` but the last."""
    return row_multiple * max(1, STRIP_BYTES // (row_bytes * row_multiple))
