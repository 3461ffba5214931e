import os
import subprocess
import sys

import psutil

from helpers.server import wait_until

SCRIPT = """
import sys, time, torch
from functools import partial
from crispseg.kernels.median import median3x3_downsample
from crispseg.kernels.runtime import background_compile, numba_internals
from crispseg.kernels.runtime.precompile import list_missing_variants

background_compile._set_idle_priority = lambda pid: None  # or the other tests could starve it
calls = [partial(median3x3_downsample, torch.full((4, 4), 7, dtype=torch.uint8))]
background_compile.compile_in_background([*list_missing_variants(calls), partial(time.sleep, 600)])
deadline = time.monotonic() + 200
while list_missing_variants(calls) and time.monotonic() < deadline:
    time.sleep(0.1)
del numba_internals.compile_entry_point
print(calls[0]().tolist(), flush=True)
sys.stdin.read()
"""


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_compile_in_background_fills_the_cache_and_exits_with_its_parent(tmp_path):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", SCRIPT], env=environment, text=True, **pipes) as parent:
        assert parent.stdout.readline() == "[[7, 7], [7, 7]]\n"
        children = psutil.Process(parent.pid).children()
        assert any("background_compile" in child.cmdline()[-1] for child in children)
        parent.kill()
    wait_until(lambda: all(map(has_exited, children)))
