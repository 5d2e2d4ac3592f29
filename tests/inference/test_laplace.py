"""The Laplace optimiser against closed forms and a general-purpose optimiser."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import optimize, sparse, stats

from pmfield.inference.convergence import ConvergenceError
from pmfield.inference.laplace import GaussianPrior, Status, fit_laplace

UNIT_PRIOR = GaussianPrior(np.ones(3))


class LinearRegression:
    def __init__(self, design, response):
        self.design, self.response = design, response

    def evaluate(self, coefficients):
        return stats.norm.logpdf(self.response - self.design @ coefficients).sum()

    def differentiate(self, coefficients):
        residuals = self.response - self.design @ coefficients
        return self.design.T @ residuals, [self.design.T @ self.design]


class PoissonRegression:
    def __init__(self, design, counts):
        self.design, self.counts, self.hessian_count = design, counts, 0

    def evaluate(self, coefficients):
        log_rates = (self.design @ coefficients).clip(max=700)
        return self.counts @ log_rates - np.exp(log_rates).sum()

    def differentiate(self, coefficients):
        rates = np.exp(self.design @ coefficients)
        return self.design.T @ (self.counts - rates), self.list_informations(rates)

    def list_informations(self, rates):
        self.hessian_count += 1
        yield (self.design.T * rates) @ self.design


class CauchyLocation:
    """One observation at 10. The log likelihood is convex beyond 1 from there."""

    def evaluate(self, location):
        return -np.log1p((location[0] - 10) ** 2)

    def differentiate(self, location):
        error = location - 10
        information = 2 * (1 - error**2) / (1 + error**2) ** 2
        return -2 * error / (1 + error**2), [information[None]]


@pytest.fixture
def poisson():
    rng = np.random.default_rng(0)
    design = np.c_[np.ones(200), rng.normal(size=(200, 2))]
    return PoissonRegression(design, rng.poisson(np.exp(design @ [4, 0.5, -0.3])))


@given(st.integers(0, 2**32 - 1), st.integers(1, 12), st.booleans())
def test_linear_regression_has_exact_evidence(seed, column_count, is_sparse):
    rng, shape = np.random.default_rng(seed), (15, column_count)
    design = rng.normal(size=shape) * (rng.random(shape) < 0.4)
    response, mean = rng.normal(size=15), rng.normal(size=column_count)
    precision = rng.lognormal(size=column_count)
    result = fit_laplace(
        LinearRegression(sparse.csr_array(design) if is_sparse else design, response),
        GaussianPrior(precision, mean),
        np.zeros(column_count),
        tolerance=1e-9,
    )
    marginal = stats.multivariate_normal(
        design @ mean, np.eye(15) + (design / precision) @ design.T
    )
    covariance = np.linalg.inv(design.T @ design + np.diag(precision))
    expected_mode = covariance @ (design.T @ response + precision * mean)
    assert result.converged
    assert result.log_evidence == pytest.approx(marginal.logpdf(response))
    assert_allclose(result.mode, expected_mode, atol=1e-7)
    assert_allclose(result.factorization.variances, covariance.diagonal())


def test_mode_matches_scipy_with_and_without_reuse(poisson):
    hessian_counts = []
    expected = optimize.minimize(
        lambda x: UNIT_PRIOR.compute_penalty(x) - poisson.evaluate(x),
        [4, 0.1, 0.1],
        method="Nelder-Mead",
        options={"xatol": 1e-8},
    ).x
    for threshold in (0, 10):
        poisson.hessian_count = 0
        result = fit_laplace(
            poisson, UNIT_PRIOR, np.zeros(3), tolerance=1e-8, reuse_threshold=threshold
        )
        assert_allclose(result.mode, expected, atol=1e-5)
        hessian_counts.append(poisson.hessian_count)
    assert hessian_counts[1] < hessian_counts[0]


def test_indefinite_hessian_is_repaired():
    prior = GaussianPrior(np.full(1, 1e-3))
    result = fit_laplace(CauchyLocation(), prior, np.zeros(1), tolerance=1e-10)
    assert result.converged
    assert result.mode[0] == pytest.approx(9.995, abs=1e-3)


def test_prior_updates_maximise_evidence():
    response = np.random.default_rng(0).normal(0, 3, 50)

    def update_prior(iterate):
        precision = iterate.prior.precision
        mean = iterate.mode + iterate.newton_step
        determined_count = np.sum(1 - precision * iterate.factorization.variances)
        proposed = np.full(50, determined_count / (mean @ mean))
        return None if np.allclose(proposed, precision) else GaussianPrior(proposed)

    result = fit_laplace(
        LinearRegression(np.eye(50), response),
        GaussianPrior(np.ones(50)),
        np.zeros(50),
        tolerance=1e-9,
        update_prior=update_prior,
    )
    assert result.converged
    assert_allclose(1 / result.prior.precision, np.mean(response**2) - 1, rtol=1e-4)


def test_iteration_limit_is_a_failure(poisson):
    start = np.zeros(3)
    result = fit_laplace(poisson, UNIT_PRIOR, start, tolerance=1e-8, max_iterations=2)
    assert result.status is Status.MAX_ITERATIONS
    with pytest.raises(ConvergenceError, match="the counts: it reached max_iterations"):
        result.require_convergence("the counts")


def test_wrong_gradient_is_a_failed_line_search(poisson):
    poisson.differentiate = lambda x: (-np.ones(3), [np.eye(3)])
    result = fit_laplace(poisson, UNIT_PRIOR, np.zeros(3), tolerance=1e-8)
    assert result.status is Status.LINE_SEARCH_FAILED


@pytest.mark.parametrize("method", ["evaluate", "differentiate"])
def test_nan_is_a_failure(poisson, method):
    values = {"evaluate": np.nan, "differentiate": (np.full(3, np.nan), [np.eye(3)])}
    setattr(poisson, method, lambda x: values[method])
    result = fit_laplace(poisson, UNIT_PRIOR, np.zeros(3), tolerance=1e-8)
    assert result.status is Status.NOT_FINITE


def test_only_unreachable_evidence_is_pruned(poisson):
    arguments = poisson, UNIT_PRIOR, np.array([3.8, 0.4, -0.2])
    best = fit_laplace(*arguments, tolerance=1e-8).log_evidence
    statuses = [
        fit_laplace(*arguments, tolerance=1e-8, min_log_evidence=best + gap).status
        for gap in (-1, 50)
    ]
    assert statuses == [Status.CONVERGED, Status.PRUNED]
