"""The kernels' disk cache, across processes, threads and source changes."""

import os
import subprocess
import sys

import pytest

from pmfield.kernels import compile as kernel_compiler

FORK_SCRIPT = """
import multiprocessing, threading, time
import numpy as np
from numba.core import event
from pmfield.kernels.vector import sum_values

class Delay(event.Listener):
    def on_start(self, _):
        if threading.current_thread() is thread:
            is_compiling.set()
            time.sleep(0.5)
    def on_end(self, _):
        pass

def sum_range(dtype):
    assert sum_values(np.arange(5, dtype=dtype)) == 10

is_compiling = threading.Event()
thread = threading.Thread(target=sum_range, args=["f4"])
event.register("numba:compile", Delay())
sum_range("f8")
thread.start()
is_compiling.wait()
# The first fork happens during a compilation. Each child compiles a new signature.
context = multiprocessing.get_context("fork")
children = [
    context.Process(target=sum_range, args=[dtype], daemon=True)
    for dtype in ("i2", "i4", "i8")
]
for child in children:
    child.start()
for child in children:
    child.join(timeout=30)
    assert child.exitcode == 0

# The parent must load from the cache what its children saved concurrently.
for dtype in ("i2", "i4", "i8"):
    sum_range(dtype)
assert sum(sum_values.stats.cache_hits.values()) == 3
"""


def run_script(source, **environment):
    result = subprocess.run(
        [sys.executable, "-W", "error::RuntimeWarning", "-c", source],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_processes_forked_during_compilation_share_the_cache(tmp_path):
    run_script(FORK_SCRIPT, NUMBA_CACHE_DIR=str(tmp_path))


def test_source_hash_changes_with_an_indirect_callee(tmp_path, monkeypatch):
    directory = tmp_path / "pmfield" / "kernels"
    directory.mkdir(parents=True)
    (directory / "outer.py").write_text("from pmfield.kernels.middle import f\n")
    (directory / "middle.py").write_text("from pmfield.kernels.inner import g\n")
    monkeypatch.setattr(kernel_compiler, "_SOURCE_ROOT", tmp_path)
    hashes = []
    for source in ("g = 1\n", "g = 2\n", "g = 1\n"):
        (directory / "inner.py").write_text(source)
        kernel_compiler.source_hash.cache_clear()
        hashes.append(kernel_compiler.source_hash("pmfield.kernels.outer"))
    assert hashes[0] == hashes[2] != hashes[1]
