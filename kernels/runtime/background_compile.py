"""Fills the disk cache of CPU kernels from a second process. Numba compiles on only one thread of a process."""

import gc
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress


def compile_in_background(compile_functions: Sequence[Callable[[], object]]) -> None:
    """Call the picklable `compile_functions` in a process that uses only idle cores and exits with this one.

    Nothing waits for that process. If a kernel is called before its variant is in the cache, the caller compiles it.
    """
    if compile_functions:
        threading.Thread(target=_run_process, args=[pickle.dumps(compile_functions)], daemon=True).start()


def _run_process(pickled_functions: bytes) -> None:
    # -P: a `kernels` directory in the working directory must not shadow a package.
    command = [sys.executable, "-P", "-m", __name__]
    # An error is discarded, since it recurs when this process compiles the same variant.
    output = subprocess.DEVNULL
    with suppress(OSError), subprocess.Popen(command, stdin=subprocess.PIPE, stdout=output, stderr=output) as process:
        _set_idle_priority(process.pid)
        assert process.stdin is not None
        # Pickled twice, so that the process can watch for this one's exit before it imports the kernels.
        process.stdin.write(pickle.dumps(pickled_functions))
        process.stdin.flush()
        process.wait()


def _set_idle_priority(pid: int) -> None:
    """With only a high `nice` value, each thread of a request would wait out the process's time slice when it wakes."""
    if sys.platform == "linux":
        with suppress(OSError):  # some sandboxes refuse it
            os.sched_setscheduler(pid, os.SCHED_IDLE, os.sched_param(0))


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)  # returns when the parent's end of the pipe is closed
    os._exit(0)


def main() -> None:
    """Run the functions that the parent sends on standard input."""
    pickled_functions = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    compile_functions = pickle.loads(pickled_functions)  # imports the kernels
    gc.freeze()
    for compile_function in compile_functions:
        compile_function()


if __name__ == "__main__":
    main()
