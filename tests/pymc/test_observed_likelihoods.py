"""`Likelihoods` as the observations of a `FieldDensity`."""

import numpy as np
import pymc as pm
import pytest
import xarray as xr
from scipy import stats

import pmfield as pmf
from pmfield.pymc.arguments import evaluate

GRID = pmf.Grid(0, 1, 32)
SUCCESSES, TRIALS = np.array([0, 3, 40, 7]), np.array([5, 10, 90, 7])
ROWS = pmf.Likelihoods.from_binomial(SUCCESSES, TRIALS)


@pytest.mark.parametrize("selection", [None, pmf.Selection(np.sqrt, "value")])
@pytest.mark.parametrize("group", [0, [0, 1, 1, 0]])
def test_pointwise_log_likelihoods_match_quadrature(selection, group):
    fields = np.array([3 * GRID.centers, np.cos(5 * GRID.centers)])
    with pm.Model() as model:
        phi = pm.Data("phi", fields)[group]
        pmf.FieldDensity("y", phi, GRID, selection=selection, observed=ROWS)
    x = (np.arange(4000) + 0.5) / 4000
    masses = np.exp([-np.interp(x, GRID.centers, field) for field in fields])[group]
    masses *= np.sqrt(x) if selection else 1
    likelihoods = stats.binom.pmf(SUCCESSES[:, None], TRIALS[:, None], x)
    expected = np.log((likelihoods * masses).sum(axis=-1) / masses.sum(axis=-1))
    np.testing.assert_allclose(evaluate(model.logp(sum=False)[0]), expected, atol=2e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"observed": ROWS, "noise": 0.1}, "cannot go with noise"),
        ({"observed": [0.5], "selection": np.sqrt}, "selection needs Likelihoods"),
        (
            {"observed": pmf.Likelihoods.from_normal([0.5, 9], 0.1)},
            "1 of 2 rows have no likelihood inside",
        ),
    ],
)
def test_invalid_arguments_are_refused(options, message):
    with pm.Model(), pytest.raises(ValueError, match=message):
        pmf.FieldDensity("y", np.zeros(32), GRID, **options)


def test_from_posterior_summarises_the_rows():
    with pm.Model() as model:
        slope = pm.Normal("slope")
        pmf.FieldDensity("y", slope * GRID.centers, GRID, observed=ROWS)
    trace = xr.Dataset({"slope": (("chain", "draw"), np.zeros((1, 4)))})
    table = pmf.from_posterior(trace, "y", model).summarize_rows()
    np.testing.assert_allclose(table["mean"], (SUCCESSES + 1) / (TRIALS + 2), atol=1e-3)


def test_dense_solver_agrees_with_nuts():
    rng = np.random.default_rng(0)
    successes = rng.binomial(40, rng.beta(3, 5, 300))
    rows = pmf.Likelihoods.from_binomial(successes, 40)
    result = pmf.compare_with_nuts(rows, pmf.Grid(0, 1, 24), 2, draws=600)
    assert not result.diagnostics.failures
    assert result.differences["band"].acceptable
    assert result.differences["ell"].acceptable
    assert result.differences["density"].distance < 0.25
