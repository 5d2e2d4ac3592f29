"""Run the examples in the package's docstrings.

To run those of one module: `pytest tests/test_docstrings.py -k pmfield.core.grid`.
"""

import doctest
import importlib
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import pmfield as pmf

PACKAGE_DIRECTORY = Path(pmf.__file__).parent
PRELOADED_NAMES = {"np": np, "pd": pd, "plt": plt, "pmf": pmf}
DOCTEST_FLAGS = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE


def list_modules_with_examples():
    return [
        ".".join(
            path.relative_to(PACKAGE_DIRECTORY.parent).with_suffix("").parts
        ).removesuffix(".__init__")
        for path in sorted(PACKAGE_DIRECTORY.rglob("*.py"))
        if ">>> " in path.read_text("utf-8")
    ]


@pytest.mark.parametrize("module_name", list_modules_with_examples())
def test_examples_print_the_documented_output(
    module_name, tmp_path, monkeypatch, memoize
):
    for name in "fit_conditional", "fit_groups", "fit_joint":  # Examples repeat them.
        memoize(f"pmfield:{name}")
    monkeypatch.chdir(tmp_path)
    module = importlib.import_module(module_name)
    runner = doctest.DocTestRunner(verbose=False, optionflags=DOCTEST_FLAGS)
    report = []
    for docstring in doctest.DocTestFinder().find(module, globs=PRELOADED_NAMES):
        runner.run(docstring, out=report.append)
        plt.close("all")
    if report:
        pytest.fail("".join(report), pytrace=False)
    assert runner.tries > 0, f"doctest cannot find the examples in {module_name}"
