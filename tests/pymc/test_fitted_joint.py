"""FittedDensity of joint and dated fits."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest

import pmfield as pmf

MODE = "FAST_COMPILE"
START = np.datetime64("2024-03-01")


@pytest.fixture(scope="module")
def joint():
    rng = np.random.default_rng(0)
    x = rng.gamma(3, size=300)
    return pmf.fit_joint((x, rng.normal(x**2 / 5)), ((0, None), None))


def test_logp_matches_the_fit(joint):
    points = np.vstack([joint.rvs(200, 0), [-1, 0]])
    logs = pm.logp(pmf.FittedDensity.dist(joint), points).eval(mode=MODE)
    np.testing.assert_allclose(logs, joint.logpdf(points), atol=0.1)
    assert np.mean(abs(logs[:-1] - joint.logpdf(points[:-1]))) < 0.005


def test_draws_have_the_probabilities_of_the_fit(joint):
    variable = pmf.FittedDensity.dist(joint, shape=(20_000, 2))
    x, y = pm.draw(variable, random_seed=0, mode=MODE).T
    expected = float(joint.probability((None, 1), (3, None)))
    assert np.mean((x <= 3) & (y > 1)) == pytest.approx(expected, abs=0.015)


def test_latent_pair_has_a_gradient_towards_the_data_from_far_away(joint):
    with pm.Model(coords={"row": range(3), "column": ["x", "y"]}) as model:
        pmf.FittedDensity("pair", joint, dims=("row", "column"))
    ((name, start),) = model.initial_point().items()
    assert start.shape == (3, 2)
    gradient = model.compile_dlogp(mode=MODE)(
        {name: start + [[0], [-1e3], [0]] * np.eye(2)[1]}
    )
    assert np.isfinite(gradient).all() and gradient[3] > 0


def test_observed_dates_are_converted_to_days():
    rng = np.random.default_rng(0)
    dates = START + pd.to_timedelta(rng.gamma(9, 1, 100), "D")
    table = pd.DataFrame({"date": dates, "size": rng.normal(size=100)})
    for fit, rows in [(pmf.fit(dates), dates), (pmf.fit_joint(table), table)]:
        with pm.Model() as model:
            pmf.FittedDensity("y", fit, observed=rows)
        log_likelihood = model.compile_logp(mode=MODE)({})
        assert log_likelihood == pytest.approx(fit.logpdf(rows).sum(), abs=0.1)
