"""The manual's recipes recover what they simulate.

A field starts at its conditional posterior mean, so no sampling is needed to check it.
"""

import re
from pathlib import Path

import numpy as np
import pymc as pm
import pytest
from dense_reference import compile_flat
from scipy import optimize, stats

import pmfield as pmf


@pytest.fixture(scope="module")
def recipes():
    page = (Path(__file__).parents[2] / "docs" / "pymc.md").read_text("utf-8")
    section = page.split("\n## Recipes\n")[1].split("\n## ")[0]
    namespace = {"np": np, "pm": pm, "pmf": pmf, "rng": np.random.default_rng(0)}
    for code in re.findall(r"^```python\n(.*?)^```", section, re.MULTILINE | re.DOTALL):
        exec(code, namespace)
    return namespace


def get_start(model):
    return np.concatenate(list(model.initial_point().values()), axis=None)


def evaluate_at_start(model, expression):
    outputs = model.replace_rvs_by_values([expression])
    return compile_flat(model, outputs)(get_start(model))[0]


def test_proportional_hazards(recipes):
    model = recipes["hazards"]
    compute = compile_flat(model, [-model.logp(), -model.dlogp()])
    mode = optimize.minimize(compute, get_start(model), jac=True, method="L-BFGS-B").x
    assert model.value_vars[-1].name == "log_hazard_ratio"
    assert mode[-1] == pytest.approx(1, abs=0.2)


def test_unfolding(recipes):
    masses = evaluate_at_start(recipes["unfolding"], recipes["masses"])
    expected = np.diff(stats.beta.cdf(recipes["coarse"].edges, 4, 4))
    assert masses == pytest.approx(expected, abs=0.015)


def test_delay_distribution(recipes):
    model = recipes["delays"]
    assert evaluate_at_start(model, model["mean_delay"]) == pytest.approx(4, abs=0.15)


def test_drifting_density(recipes):
    fields = evaluate_at_start(recipes["drifting"], recipes["fields"])
    means = np.exp(-fields) @ recipes["coarse"].centers / np.exp(-fields).sum(axis=1)
    shapes = 2 + np.arange(5) / 2
    assert means == pytest.approx(shapes / (shapes + 4), abs=0.04)
