"""A corrupt kernel cache causes a recompilation, which repairs it."""

import os
import random
import runpy
import subprocess
import sys
from unittest.mock import Mock

import numba
import pytest

from crispseg.kernels.runtime import compile_notice, numba_cache, numba_internals
from crispseg.kernels.runtime.numba_cache import hash_sources
from crispseg.kernels.runtime.numba_kernel import SerialKernel, jit_inline


def zero_middle(content):
    """Return `content` with a run of zeros in its machine code, which leaves its pickle stream valid."""
    start = content.index(b"\x7fELF") + 64 if b"\x7fELF" in content else len(content) // 2
    return content[:start] + bytes(64) + content[start + 64 :]


CORRUPTIONS = {
    "empty": lambda content: b"",
    "truncated": lambda content: content[: len(content) // 2],
    "garbage": lambda content: random.Random(0).randbytes(len(content)),
    "zeroed": zero_middle,
}


FACTOR = 3


@jit_inline
def multiply(x):
    return FACTOR * x


def scale(x):
    return multiply(x)


@pytest.fixture
def call_in_new_kernel(tmp_path, monkeypatch):
    """A function that returns `scale(x)`, and whether its code came from the disk cache, as in a new process."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    compile_entry_point = Mock(wraps=numba_internals.compile_entry_point)
    monkeypatch.setattr(numba_internals, "compile_entry_point", compile_entry_point)

    def call(x):
        compile_entry_point.reset_mock()
        return SerialKernel(scale)(x), not compile_entry_point.called

    return call


@pytest.fixture
def cache_file(tmp_path, call_in_new_kernel):
    """The file that caches `scale` for an integer."""
    assert call_in_new_kernel(2) == (6, False)
    (path,) = (path for path in tmp_path.rglob("*") if path.is_file())
    return path


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_numba_cache_corrupt_file_is_recompiled(cache_file, call_in_new_kernel, corruption):
    cache_file.write_bytes(CORRUPTIONS[corruption](cache_file.read_bytes()))
    assert call_in_new_kernel(2) == (6, False)
    assert call_in_new_kernel(2) == (6, True)


def test_numba_cache_ignores_entry_of_another_signature(cache_file, call_in_new_kernel):
    assert call_in_new_kernel(True) == (3, False)
    (boolean_file,) = set(cache_file.parent.iterdir()) - {cache_file}
    boolean_file.write_bytes(cache_file.read_bytes())
    assert call_in_new_kernel(True) == (3, False)
    assert call_in_new_kernel(2) == (6, True)


def test_numba_cache_unwritable_file_is_not_an_error(cache_file, call_in_new_kernel):
    cache_file.unlink()
    cache_file.mkdir()
    assert call_in_new_kernel(2) == (6, False)
    assert list(cache_file.parent.iterdir()) == [cache_file]


def test_numba_cache_miss_is_announced_once(cache_file, call_in_new_kernel, monkeypatch, caplog):
    monkeypatch.setattr(compile_notice, "_compiled_device_names", set())
    caplog.clear()
    call_in_new_kernel(2)
    assert "is compiling" not in caplog.text
    call_in_new_kernel(True)
    call_in_new_kernel(0.5)
    assert caplog.text.count("is compiling CPU kernels") == 1


def test_hash_sources_changes_with_constant_of_helper(monkeypatch):
    compute_hash = hash_sources.__wrapped__
    original_hash = compute_hash(scale)
    assert compute_hash(scale) == original_hash
    monkeypatch.setitem(globals(), "FACTOR", 4)
    assert compute_hash(scale) != original_hash


def test_numba_cache_survives_upgrade_of_running_process(tmp_path):
    path = tmp_path / "offset_kernel.py"
    path.write_text("def add_offset(x):\n    return x + 1\n")
    old_kernel = SerialKernel(runpy.run_path(str(path))["add_offset"])
    path.write_text("def add_offset(x):\n    return x + 2\n")
    assert old_kernel(0) == 1
    numba_cache._read_source.cache_clear()  # as in a new process
    assert SerialKernel(runpy.run_path(str(path))["add_offset"])(0) == 2


def test_triton_cache_corrupt_entry_is_recompiled(tmp_path):
    """Runs in a new process, since Triton can't compile in one that uses its interpreter."""
    pytest.importorskip("triton")
    script = tmp_path / "compile_twice.py"
    script.write_text("""
import pathlib, pytest, triton, triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from crispseg.kernels.runtime.triton_launcher import retry_without_cache

@triton.jit
def store_one(output_ptr):
    tl.store(output_ptr, 1)

def compile_to_ptx():
    return triton.compile(ASTSource(store_one, {"output_ptr": "*i32"}), GPUTarget("cuda", 90, 32)).asm["ptx"]

expected = compile_to_ptx()
(metadata_path,) = pathlib.Path(triton.knobs.cache.dir).rglob("store_one.json")
metadata_path.write_bytes(b"")
pytest.raises(ValueError, compile_to_ptx)
assert retry_without_cache(compile_to_ptx) == expected
assert not triton.knobs.compilation.always_compile
assert compile_to_ptx() == expected
""")
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path / "cache")}
    result = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
