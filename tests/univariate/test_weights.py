"""Weighted fits against the design-based estimates of a survey."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import pmfield as pmf

POSITIVE = (0, None)
POPULATION = stats.lognorm(0.6, scale=np.exp(3))
DESIGNS = {
    "high values undersampled": lambda x: np.where(x > 30, 0.01, 0.05),
    "proportional to size": lambda x: (x + 5) / 1000,
}


def draw_survey(rng, design, population=None):
    population = (
        POPULATION.rvs(20_000, random_state=rng) if population is None else population
    )
    inclusion = DESIGNS[design](population)
    is_sampled = rng.random(population.size) < inclusion
    return population[is_sampled], 1 / inclusion[is_sampled]


def estimate_by_design(is_counted, weights):
    """Return Hájek's estimate of each column's mean, and its standard error."""
    mean = np.average(is_counted, axis=0, weights=weights)
    residuals = weights[:, None] * (is_counted - mean)
    return mean, np.linalg.norm(residuals, axis=0) / weights.sum()


@pytest.mark.parametrize("design", DESIGNS)
@pytest.mark.parametrize("step", [0.0, 2.0])
def test_sd_matches_design_standard_error_across_range(design, step):
    rng, thresholds = np.random.default_rng(1), np.array([11, 21, 35, 51])
    ratios, scores = [], []
    for _ in range(8):
        x, weights = draw_survey(rng, design)
        x = step * np.round(x / step) if step else x
        mean, standard_error = estimate_by_design(x[:, None] > thresholds, weights)
        estimate = pmf.fit(x, POSITIVE, weights=weights).survival(thresholds)
        ratios.append(estimate.sd / standard_error)
        scores.append((estimate.mean - mean) / standard_error)
    assert_allclose(np.mean(ratios, axis=0), 1, atol=0.25)
    assert_allclose(np.mean(scores, axis=0), 0, atol=0.75)


def test_atom_has_its_own_design_effect():
    rng = np.random.default_rng(0)
    population = POPULATION.rvs(40_000, random_state=rng) * (rng.random(40_000) < 0.8)
    x, weights = draw_survey(rng, "proportional to size", population)
    mean, standard_error = estimate_by_design(x[:, None] == 0, weights)
    estimate = pmf.fit(x, POSITIVE, weights=weights).summary(lambda d: d.atoms.masses)
    assert_allclose(estimate.mean, mean, atol=standard_error[0] / 4)
    assert_allclose(estimate.sd, standard_error, rtol=0.2)


@pytest.mark.parametrize("kind", ["censored", "truncated", "noisy"])
def test_incomplete_rows_stay_unbiased_and_are_saved(kind):
    rng = np.random.default_rng(2)
    x, weights = draw_survey(
        rng, "high values undersampled", POPULATION.rvs(10**5, random_state=rng)
    )
    limits = rng.uniform(0, 100 if kind == "censored" else 15, x.size)
    is_seen = x > limits
    fit = {
        "censored": lambda: pmf.fit(
            np.minimum(x, limits), POSITIVE, events=~is_seen, weights=weights
        ),
        "truncated": lambda: pmf.fit(
            x[is_seen],
            POSITIVE,
            truncation=(limits[is_seen], None),
            weights=weights[is_seen],
        ),
        "noisy": lambda: pmf.fit(rng.normal(x, 3), POSITIVE, noise=3, weights=weights),
    }[kind]()
    thresholds = np.array([15, 25, 35, 50])
    assert_allclose(fit.sf(thresholds), POPULATION.sf(thresholds), atol=0.025)
    copy = pickle.loads(pickle.dumps(fit))
    assert_allclose(copy.draws(20, 0).logs, fit.draws(20, 0).logs)


def test_equal_weights_change_nothing():
    x = POPULATION.rvs(200, random_state=0)
    weighted = pmf.fit(x, POSITIVE, weights=np.full(200, 7.0))
    assert_allclose(weighted.band([10, 30]), pmf.fit(x, POSITIVE).band([10, 30]))
