import gc
import os
import pickle
import pkgutil
import sys

import matplotlib
import numpy as np
import pytest
from hypothesis import settings

# Interpreted kernels round differently, and many tests compare two fits exactly.
os.environ["PMFIELD_INTERPRET"] = "0"
# PyTensor need not call g++, nor record a stack trace in every variable.
os.environ.setdefault("PYTENSOR_FLAGS", "cxx=,traceback__limit=0")
matplotlib.use("Agg")
settings.register_profile(
    "quick", max_examples=25, deadline=None, derandomize=True, database=None
)
settings.load_profile("quick")
gc.set_threshold(100_000)  # Compilers allocate so much that collection costs 6%.


FIRST_FILES = "test_mixing.py", "test_examples.py"
_MEMOIZED_RESULTS = {}


def pytest_collection_modifyitems(items):
    """Start the two workers on slow files that compile different kernels."""
    items.sort(key=lambda item: item.path.name not in FIRST_FILES)


@pytest.fixture
def memoize(monkeypatch):
    """Let tests share the results of a slow function, given as "module:name".

    Calls are equal if their arguments are, apart from any random generator.
    """

    def patch(target):
        function = pkgutil.resolve_name(target)

        def call(*arguments, **options):
            values = [x for x in arguments if not isinstance(x, np.random.Generator)]
            key = target, pickle.dumps((values, options))
            if key not in _MEMOIZED_RESULTS:
                _MEMOIZED_RESULTS[key] = function(*arguments, **options)
            return _MEMOIZED_RESULTS[key]

        monkeypatch.setattr(target.replace(":", "."), call)

    return patch


@pytest.fixture(autouse=True)
def close_figures():
    """A plot without `ax` draws on the current axes, so none may outlive its test."""
    yield
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        pyplot.close("all")
