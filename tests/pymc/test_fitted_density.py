import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from dense_reference import (
    SAMPLE_OPTIONS,
    compile_function,
    compute_mcse_errors,
    evaluate,
)
from scipy import stats

import pmfield as pmf

SAMPLE = np.random.default_rng(0).beta(2, 4, 400) * 10


@pytest.fixture(scope="module", params=[(None, None), (0, None), (0, 10)])
def fit(request):
    return pmf.fit(SAMPLE, bounds=request.param)


def test_its_functions_equal_those_of_the_fit(fit):
    prior, x = pmf.FittedDensity.dist(fit), np.r_[-1e6, -3, SAMPLE[:20], 11, 40, 1e6]
    assert evaluate(pm.logp(prior, x)) == pytest.approx(fit.logpdf(x))
    assert np.exp(evaluate(pm.logcdf(prior, x))) == pytest.approx(
        fit.cdf(x), 1e-9, 1e-290
    )
    assert np.exp(evaluate(pm.logccdf(prior, x))) == pytest.approx(
        fit.sf(x), 1e-9, 1e-290
    )
    u = np.array([1e-12, 1e-4, 0.3, 0.9, 1 - 1e-7])
    assert evaluate(pm.icdf(prior, u)) == pytest.approx(fit.ppf(u))
    point = pt.scalar()
    slope = compile_function([point], pt.grad(pm.logp(prior, point), point))(4.321)
    assert slope == pytest.approx(
        np.diff(fit.logpdf([4.321, 4.321 + 1e-7]))[0] / 1e-7, 1e-4
    )


def test_a_flat_field_does_not_change_it_as_a_base(fit):
    base = pmf.FittedDensity.dist(fit)
    tilted = pmf.FieldDensity.dist(np.zeros(4), pmf.Grid(0, 1, 4), base=base)
    assert evaluate(pm.logp(tilted, SAMPLE)) == pytest.approx(fit.logpdf(SAMPLE))


def test_a_fit_as_the_prior_of_a_later_model():
    fit = pmf.fit(SAMPLE, bounds=(0, None))
    with pm.Model():
        theta = pmf.FittedDensity("theta", fit)
        pm.Normal("y", theta, 2, observed=7.0)
        idata = pm.sample(**SAMPLE_OPTIONS)
    prior = pm.draw(
        pmf.FittedDensity.dist(fit, size=2000), mode="FAST_COMPILE", random_seed=0
    )
    assert stats.kstest(prior, fit.cdf).pvalue > 0.01
    points = np.linspace(0, 30, 10001)
    posterior = fit.pdf(points) * stats.norm.pdf(7, points, 2)
    assert (
        compute_mcse_errors(
            idata.posterior["theta"], np.average(points, weights=posterior)
        )
        < 4
    )


def test_other_objects_are_refused():
    with pytest.raises(ValueError, match="must be a result of"):
        pmf.FittedDensity.dist(stats.norm())


def test_point_masses_are_included():
    rng = np.random.default_rng(0)
    fit = pmf.fit(
        np.r_[np.zeros(150), rng.gamma(2, size=300), np.full(50, 3.0)], (0, None)
    )
    density, x = pmf.FittedDensity.dist(fit), np.array([0, 0.4, 3, 3.5])
    expected = np.where([1, 0, 1, 0], fit.pmf(x), fit.pdf(x))
    assert np.exp(evaluate(pm.logp(density, x))) == pytest.approx(expected)
    assert np.exp(evaluate(pm.logcdf(density, x))) == pytest.approx(fit.cdf(x))
    assert np.exp(evaluate(pm.logccdf(density, x))) == pytest.approx(fit.sf(x))
    probabilities = np.linspace(0.01, 0.99, 50)
    assert evaluate(pm.icdf(density, probabilities)) == pytest.approx(
        fit.ppf(probabilities)
    )
    with pm.Model(), pytest.raises(ValueError, match="2 point masses"):
        pmf.FittedDensity("latent", fit)
