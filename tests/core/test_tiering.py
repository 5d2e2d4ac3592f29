"""Kernels that are not in the disk cache: interpreted first, and compiled elsewhere."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numba
import numpy as np
import pytest

import pmfield as pmf
from pmfield.kernels import tiering

FIT_SCRIPT = """
import json, sys
import numpy as np
import pmfield as pmf
from pmfield.kernels.field.modes import scan_modes
sample = json.load(sys.stdin)
fits = pmf.fit(sample), pmf.fit(np.round(sample, 1))
assert not scan_modes.overloads
print(json.dumps([[*fit.pdf(sample), fit.log_evidence] for fit in fits]))
"""

BACKGROUND_SCRIPT = """
import sys, time
import numpy as np
from pmfield.kernels.vector import sum_values
while not sum_values.overloads:
    assert sum_values(np.arange(5.0)) == 10
    time.sleep(0.002)
assert not sum_values.stats.cache_misses
print("loaded", flush=True)
sys.stdin.read()
"""


def start_script(source, cache_directory):
    variables = {"NUMBA_CACHE_DIR": str(cache_directory), "PMFIELD_INTERPRET": "1"}
    return subprocess.Popen(
        [sys.executable, "-W", "error", "-c", source],
        env=os.environ | variables,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


@pytest.fixture
def create_kernel(monkeypatch):
    """Return a decorator for kernels with no disk cache, as in a read-only install."""
    monkeypatch.delenv("PMFIELD_INTERPRET")

    def decorate(function):
        dispatcher = numba.njit(function, error_model="numpy")
        tiering.TieredKernel(dispatcher)
        return dispatcher

    return decorate


def add_noise(values, rng, step_count):
    for _ in range(step_count):
        for index in range(values.size):
            values[index] += rng.random()
    return values[0], values[0] > 0


def test_a_fit_with_an_empty_cache_matches_the_compiled_fit(tmp_path):
    sample = np.random.default_rng(0).gumbel(size=100)
    with start_script(FIT_SCRIPT, tmp_path) as process:
        output, _ = process.communicate(json.dumps(sample.tolist()), timeout=120)
    fits = pmf.fit(sample), pmf.fit(sample.round(1))
    expected = [[*fit.pdf(sample), fit.log_evidence] for fit in fits]
    np.testing.assert_allclose(json.loads(output), expected, rtol=1e-9)


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_the_background_process_fills_the_cache_and_ends_with_its_parent(tmp_path):
    with start_script(BACKGROUND_SCRIPT, tmp_path) as process:
        assert process.stdout.readline() == "loaded\n"
        children = Path(f"/proc/{process.pid}/task/{process.pid}/children")
        child = int(children.read_text())
        executable = Path(f"/proc/{child}/exe")
        assert executable.exists()
        assert not Path(f"/proc/{child}/task/{child}/children").read_text()
        process.kill()
    deadline = time.monotonic() + 60
    while executable.exists():  # The link disappears when the child exits.
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_a_small_call_is_interpreted_and_returns_python_scalars(create_kernel):
    kernel = create_kernel(add_noise)
    result = kernel(np.zeros(3), np.random.default_rng(0), 2)
    assert [type(value) for value in result] == [float, bool]
    assert not kernel.overloads


@pytest.mark.parametrize("values", [np.zeros(10**6), np.zeros(3, np.float32)])
def test_large_or_single_precision_input_is_compiled_at_once(create_kernel, values):
    kernel = create_kernel(lambda values: values[0])
    kernel(values)
    assert kernel.overloads


def test_a_call_that_times_out_is_undone_and_compiled(create_kernel, monkeypatch):
    monkeypatch.setattr(tiering, "_OUTERMOST_SECONDS", 0.0)
    kernel, values = create_kernel(add_noise), np.zeros(100)
    kernel(values, np.random.default_rng(0), 50_000)
    assert kernel.overloads
    expected = np.random.default_rng(0).random((50_000, 100)).sum(axis=0)
    np.testing.assert_allclose(values, expected, rtol=1e-12)


def test_division_by_zero_gives_the_compiled_result(create_kernel):
    assert create_kernel(lambda x: 1 / x)(0.0) == np.inf
