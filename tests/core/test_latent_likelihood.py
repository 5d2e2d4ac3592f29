"""The likelihood of latent rows, against slow versions that share no code with it."""

import numpy as np
import pytest
from scipy import optimize, stats

import pmfield as pmf
from pmfield.core.latent_likelihood import NULL_PRIOR, build_latent_likelihoods
from pmfield.data.latent_rows import LatentRows
from pmfield.data.selection import tabulate_selection
from pmfield.inference.dense_solver import compute_information
from pmfield.kernels.density.likelihood import compute_log_likelihood, expand_likelihood

GRID = pmf.Grid.through(np.linspace(-6, 6, 49), (-6, 6, False))
X = np.linspace(-6, 6, 2401)


def build_normal_rows(size, selection=None):
    rng = np.random.default_rng(0)
    errors = rng.uniform(0.5, 1.5, size)
    values = rng.normal(0.5, 1.2, size) * (rng.random(size) < 0.6)
    rows = pmf.Likelihoods.from_normal(rng.normal(values, errors), errors)
    selection = selection and tabulate_selection(selection, GRID.knots)
    return LatentRows(rows, np.ones(size), selection, 0.0)


def detect(x):
    return stats.norm.cdf(x, -1, 2)


def tabulate_curve(logs, knots=GRID.knots, x=X):
    masses = np.exp(np.interp(x, knots, logs))
    masses[[0, -1]] /= 2
    return masses / masses.sum()


@pytest.mark.parametrize("depends_on", [None, "data", "value"])
def test_likelihoods_match_quadrature(depends_on):
    latent = build_normal_rows(50, depends_on and pmf.Selection(detect, depends_on))
    plain, with_null, constant = build_latent_likelihoods(latent, GRID, 1.0)
    logs = stats.t.logpdf(GRID.knots, 5, 0.4)
    estimates, errors = latent.likelihoods.estimate_values()
    x = np.append(X, 0)
    detection = detect(x) if depends_on else np.ones(x.size)
    likelihoods = stats.norm.pdf(estimates[:, None], x, errors[:, None])
    likelihoods *= detection if depends_on == "value" else 1

    def sum_logs(null_mass):
        masses = np.append((1 - null_mass) * tabulate_curve(logs), null_mass)
        total = np.log(likelihoods @ masses / (detection @ masses)).sum()
        if not null_mass:
            return total
        fraction = null_mass * detection[-1] / (detection @ masses)
        return total + np.log([fraction, 1 - fraction]) @ NULL_PRIOR

    best = optimize.minimize_scalar(lambda p: -sum_logs(p), bounds=(1e-6, 1 - 1e-6))
    for likelihood, expected in ((plain, sum_logs(0)), (with_null, -best.fun)):
        value = compute_log_likelihood(likelihood, logs.copy()) + constant
        assert value == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("selection", [None, pmf.Selection(detect)])
def test_derivatives_of_the_profile_likelihood_match_differences(selection):
    latent = build_normal_rows(50, selection)
    likelihood = build_latent_likelihoods(latent, GRID, 1.0)[1]
    logs = stats.t.logpdf(GRID.knots, 5, 0.4)
    expansion = expand_likelihood(likelihood, logs)
    information = compute_information(likelihood, expansion, logs)
    for direction in (np.cos(GRID.knots), np.tanh(GRID.knots), np.ones(49)):
        low, center, high = (
            compute_log_likelihood(likelihood, logs + step * direction)
            for step in (-1e-3, 0, 1e-3)
        )
        slope = (expansion.observed - expansion.expected) @ direction
        assert slope == pytest.approx((high - low) / 2e-3, abs=1e-4)
        curvature = (2 * center - low - high) / 1e-6
        assert direction @ information @ direction == pytest.approx(curvature, abs=0.01)


@pytest.mark.parametrize("kind", ["normal", "precise", "binomial", "poisson"])
def test_merging_keeps_the_likelihood(kind):
    rng, x = np.random.default_rng(1), np.linspace(0, 1, 1001)
    values, design = rng.beta(4, 7, 3000), rng.integers(5, 200, (3000, 1))
    if kind == "binomial":
        observed = rng.binomial(design[:, 0], values)
        rows = pmf.Likelihoods.from_binomial(observed, design[:, 0])
        exact = stats.binom.pmf(observed[:, None], design, x)
    elif kind == "poisson":
        observed = rng.poisson(design[:, 0] * values)
        rows = pmf.Likelihoods.from_poisson(observed, design[:, 0])
        exact = stats.poisson.pmf(observed[:, None], design * x)
    else:
        errors = design**-0.5 * (0.02 if kind == "precise" else 0.5)
        observed = rng.normal(values, errors[:, 0])
        rows = pmf.Likelihoods.from_normal(observed, errors[:, 0])
        exact = stats.norm.pdf(observed[:, None], x, errors)
    grid = pmf.Grid.through(np.linspace(0, 1, 61), (0, 1, False))
    latent = LatentRows(rows, np.ones(3000))
    likelihood, _, constant = build_latent_likelihoods(latent, grid, 1.0)
    assert likelihood.rows.counts.size < 500

    errors = []
    for a, b in ((4, 7), (4.2, 7), (4.3, 7.5)):
        logs = stats.beta.logpdf(grid.knots.clip(1e-3, 1 - 1e-3), a, b)
        expected = np.log(exact @ tabulate_curve(logs, grid.knots, x)).sum()
        errors.append(compute_log_likelihood(likelihood, logs) + constant - expected)
    # The grid does not see where within its span a precise row lies.
    tolerance = 1.0 if kind == "precise" else 0.25
    assert np.ptp(errors) < tolerance
    assert abs(errors[0]) < 10 * tolerance
