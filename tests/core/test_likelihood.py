"""The likelihood's kernels against the density's cdf and finite differences."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import integrate, optimize, stats

import pmfield as pmf
from pmfield.core.likelihood import build_exact_likelihood
from pmfield.data.observations import Observations, Rows
from pmfield.data.support import Support
from pmfield.inference.dense_solver import compute_information
from pmfield.kernels.density.likelihood import compute_log_likelihood, expand_likelihood

SUPPORTS = [Support(0, 10, False), Support(0, np.inf, False), Support(0, 10, True)]


def create_case(seed, support, log_density_sd):
    """Return a coarse grid, rows that are not aligned with it, and a rough density."""
    rng = np.random.default_rng(seed)
    centers = np.sort(np.r_[0, rng.uniform(0, 10, 7), min(support.upper, 12)])
    grid = pmf.Grid.through(centers[:-1] + 3 if support.periodic else centers, support)
    ends = np.sort(rng.uniform(0, 10, (2, 12)), axis=0)
    ones = np.ones(12)
    if not support.periodic:
        ends[1, :2], ends[0, 2] = np.inf, -np.inf
    x = np.sort(rng.uniform(0, 10, 12))
    observations = Observations(
        exact=Rows(x, x, ones, 0 * ones),
        measured=Rows(x / 2, x / 2 + 0.3, 2 * ones, 0 * ones),
        intervals=Rows(*ends, rng.uniform(1, 9, 12), 0 * ones),
        truncations=Rows(ends[0] - 1, ends[1] + 1, ones, 0 * ones).take(
            np.arange(0 if support.periodic else 6)
        ),
    )
    return grid, observations, log_density_sd * rng.normal(size=grid.cells)


@pytest.mark.parametrize("support", SUPPORTS)
@given(seed=st.integers(0, 10**6), log_density_sd=st.sampled_from([0.01, 1, 4]))
def test_likelihood_matches_the_cdf_of_the_density(support, seed, log_density_sd):
    grid, observations, logs = create_case(seed, support, log_density_sd)
    exact, measured, intervals, truncations = observations
    density = pmf.Draws(grid, logs[None], np.ones(1))[0]

    def sum_log_probabilities(rows):
        probabilities = density.cdf(rows.upper) - density.cdf(rows.lower)
        return rows.counts @ np.log(probabilities)

    expected = density.logpdf(exact.lower).sum() + sum_log_probabilities(intervals)
    expected += (
        sum_log_probabilities(measured)
        - 24 * np.log(0.3)
        - sum_log_probabilities(truncations)
    )
    likelihood, constant = build_exact_likelihood(observations, grid, 2.5)
    assert compute_log_likelihood(likelihood, logs) + constant == pytest.approx(
        expected, abs=1e-4
    )


@pytest.mark.parametrize("support", SUPPORTS)
def test_gradient_and_curvature_against_differences(support):
    grid, observations, logs = create_case(1, support, 1.5)
    noisy = observations.measured._replace(noise=np.linspace(0, 3, 12))
    likelihood, _ = build_exact_likelihood(
        observations._replace(measured=noisy), grid, 1.0
    )

    def compute_gradient(logs):
        expansion = expand_likelihood(likelihood, logs.copy())
        return expansion.observed - expansion.expected

    slopes = optimize.approx_fprime(
        logs, lambda v: compute_log_likelihood(likelihood, v.copy()), 1e-7
    )
    assert_allclose(compute_gradient(logs), slopes, atol=1e-4)
    curvature = compute_information(
        likelihood, expand_likelihood(likelihood, logs), logs
    )
    assert_allclose(
        curvature, -optimize.approx_fprime(logs, compute_gradient, 1e-6), atol=0.05
    )


def test_noise_against_quadrature():
    grid = pmf.Grid.through(np.linspace(-6, 6, 41), Support(-6, 6, False))
    logs, y = -(grid.centers**2) / 2, np.array([-1.0, 0.3, 2.5])
    density = pmf.Draws(grid, logs[None], np.ones(1))[0]
    rows = Rows(y, y, np.ones(3), y * 0 + 0.5)
    likelihood, constant = build_exact_likelihood(
        Observations(measured=rows), grid, 1.0
    )
    x = np.linspace(-6, 6, 4001)
    convolved = integrate.simpson(
        density.pdf(x) * stats.norm.pdf(y[:, None], x, 0.5), x=x
    )
    assert compute_log_likelihood(likelihood, logs) + constant == pytest.approx(
        np.log(convolved).sum(), abs=0.003
    )
