"""Probabilities, moments and draws describe the values as they were recorded."""

import pickle

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy import stats

import pmfield as pmf
from pmfield.sklearn import FieldDensityEstimator

RNG = np.random.default_rng(0)
MEASUREMENTS = RNG.gamma(3, 0.7, 2000)
RARE_COUNTS = np.repeat([0, 1, 2], [2754, 172, 4])
HEAPS = np.r_[5 * (2 * MEASUREMENTS[:800]).round(), (10 * MEASUREMENTS[800:]).round()]
CLOCK = {"bounds": (0, 24), "periodic": True}
SAMPLES = {
    "rare counts": (RARE_COUNTS, {}),
    "bounded counts": (RARE_COUNTS, {"bounds": (0, None)}),
    "extra zeros": (RNG.poisson(5, 500) * (RNG.random(500) < 0.5), {}),
    "negative whole numbers": (RNG.normal(size=500).round(), {}),
    "tenths": (MEASUREMENTS.round(1), {}),
    "float32": (MEASUREMENTS.round(1).astype(np.float32), {"bounds": (0, None)}),
    "one digit": ([float(f"{v:.1g}") for v in RNG.lognormal(1, 1.2, 1000)], {}),
    "roots of counts": (np.sqrt(RNG.poisson(6, 900)), {}),
    "heaps": (HEAPS, {}),
    "hours": (RNG.normal(0, 2, 600).round() % 24, CLOCK),
    "late hours": (RNG.normal(0, 2, 600).round() % 24 + 0.75, CLOCK),
}


@pytest.mark.parametrize("name", SAMPLES)
def test_answers_agree_with_the_sample_and_with_each_other(name):
    x, options = SAMPLES[name]
    fit, x = pmf.fit(x, **options), np.asarray(x, float)
    values, counts = np.unique(x, return_counts=True)
    tolerance = 1.2 / np.sqrt(x.size)
    assert fit.cdf(values) == approx(counts.cumsum() / x.size, abs=tolerance)
    assert fit.sf(values) == approx(1 - fit.cdf(values))
    common = values[counts > 3]
    assert fit.pmf(common) == approx(fit.cdf(common) - fit.cdf(common - 1e-4))
    assert np.array_equal(fit.ppf(fit.cdf(common)), common)
    assert np.array_equal(fit.isf(fit.sf(common)), common)
    draws = fit.rvs(20_000, 0)
    assert np.isin(draws, values).mean() > 0.98
    assert fit.expect(np.cos) == approx(np.cos(draws).mean(), abs=0.02)
    if not fit.periodic:
        assert fit.mean() == approx(x.mean(), abs=1.5 * x.std() / np.sqrt(x.size))
    lower, upper = fit.hdi(0.8).T
    assert np.isin(upper, values).all()
    assert (fit.mass_between(lower, upper) + fit.pmf(lower)).sum() >= 0.8
    for density in pickle.loads(pickle.dumps(fit.draws(3, 0))):
        assert density.cdf(values) == approx(fit.cdf(values), abs=2 * tolerance)


def test_a_range_excludes_its_lower_end_and_includes_its_upper_end():
    fit = pmf.fit(RARE_COUNTS, (0, None))
    assert fit.probability(0, None).mean == approx(np.mean(RARE_COUNTS > 0), abs=0.003)
    assert fit.probability(None, 0).mean == approx(np.mean(RARE_COUNTS < 1), abs=0.003)
    assert fit.expect(lambda x: 1, lb=1, ub=1) == approx(fit.pmf(1))
    hours, _ = SAMPLES["hours"]
    clock = pmf.fit(hours, **CLOCK)
    masses = clock.mass_between([-np.inf, 20, 20, 0], [0, np.inf, 24, 24])
    expected = [hours == 0, hours > 20, (hours > 20) | (hours == 0), hours >= 0]
    assert masses == approx(np.mean(expected, axis=1), abs=0.03)


@pytest.mark.parametrize("mean", [0.3, 4, 300, 10**9])
def test_counts_are_whole_and_never_negative(mean):
    fit = pmf.fit(np.random.default_rng(1).geometric(1 / (1 + mean), 40) - 1)
    for draws in (fit.rvs(5000, 0), fit.quantile([0.001, 0.4]).draws):
        assert (draws % 1 == 0).all() and draws.min() >= 0
    assert fit.cdf(-1e-9) == fit.pmf(-1) == fit.pmf(0.5) == 0


def test_the_curve_stays_continuous():
    fit = pmf.fit(MEASUREMENTS.round(1), (0, None))
    x = np.linspace(1, 3, 41)
    assert fit.pdf(x) == approx(stats.gamma(3, scale=0.7).pdf(x), rel=0.1)
    assert np.unique(fit.smooth.rvs(100, 0)).size == 100
    assert np.unique(pmf.fit(MEASUREMENTS.round(3)).rvs(500, 0)).size == 500
    assert fit.hazard(x).median == approx(fit.pdf(x) / fit.smooth.sf(x), rel=0.02)
    curves = [pmf.Density(d.knots, d.logs, d.tails) for d in fit.summary_draws]
    hazards = [curve.pdf(x) / curve.sf(x) for curve in curves]
    assert fit.hazard(x).mean == approx(np.mean(hazards, axis=0), rel=1e-6)


def test_whole_days_give_whole_days():
    days = pd.Timestamp("2024-03-01") + pd.to_timedelta(MEASUREMENTS.round(), "D")
    fit = pmf.fit(days)
    assert fit.median() == np.datetime64("2024-03-03")
    assert fit.cdf("2024-03-02") == approx(np.mean(days <= "2024-03-02"), abs=0.02)


def test_survival_in_days_follows_kaplan_meier():
    rng = np.random.default_rng(2)
    lives, stops = np.ceil(rng.gamma(2, 2, 2000)), rng.integers(1, 12, 2000)
    times, days = np.minimum(lives, stops), np.arange(1, 9)
    expected = stats.ecdf(stats.CensoredData.right_censored(times, lives > stops)).sf
    fit = pmf.fit(times, (0, None), events=lives <= stops)
    assert fit.survival(days).mean == approx(expected.evaluate(days), abs=0.02)


def test_groups_and_covariates_keep_counts_whole():
    rng, labels = np.random.default_rng(3), np.arange(400) % 2
    counts = rng.poisson(0.5 + 2 * labels)
    group = pmf.fit_groups(counts, labels)[0]
    assert group.cdf(0) == approx(np.mean(counts[labels == 0] == 0), abs=0.05)
    covariate = rng.random(400)
    model = pmf.fit_conditional(rng.poisson(1 + 3 * covariate), covariate)
    at_middle = model.at(0.5)
    assert model.cdf([0, 2], 0.5) == approx(at_middle.cdf([0, 2]), abs=0.01)
    assert not at_middle.quantile(0.9).extrapolated
    for draws in (group.rvs(400, 0), model.rvs(covariate, 0)):
        assert (draws % 1 == 0).all() and draws.min() == 0


def test_the_entropy_of_counts_is_shannons():
    expected = stats.entropy(np.bincount(RARE_COUNTS))
    assert pmf.fit(RARE_COUNTS).entropy().mean == approx(expected, abs=0.01)


def test_answers_beyond_the_sample_are_marked():
    x = MEASUREMENTS[:60]
    fit = pmf.fit(x, (0, None))
    assert [fit.quantile(q).extrapolated for q in (0.001, 0.98, 0.99)] == [0, 0, 1]
    assert not pmf.fit([0, 1] * 30).quantile(0.99).extrapolated
    for end, expected in ((x.max(), True), (x.max() - 0.01, False)):
        assert fit.probability(end, None).extrapolated == expected
        assert fit.survival(end).extrapolated == expected
    assert fit.probability(None, x.min() / 2).extrapolated
    assert not fit.probability(None, -1).extrapolated


@pytest.mark.parametrize("unit", [1, 1e-6, 1e6])
def test_a_point_mass_scores_highest_in_any_unit(unit):
    x = np.r_[np.zeros(20), MEASUREMENTS[:280]][:, None] * unit
    scores = FieldDensityEstimator((0, None)).fit(x).score_samples(x)
    assert scores[0] > scores[20:].max()


def test_scores_are_normalised_under_their_measure():
    counts = pmf.fit(SAMPLES["extra zeros"][0])
    assert np.exp(counts.log_score(np.arange(100))).sum() == approx(1)
    tenths = pmf.fit(MEASUREMENTS.round(1))
    assert np.exp(tenths.log_score(np.arange(-99, 999) / 10)).sum() == approx(10)
    rain = pmf.fit(np.r_[np.zeros(100), MEASUREMENTS[:100]], (0, None))
    expected = [0.5, rain.pdf(2)]
    assert np.exp(rain.log_score([0, 2], atom_width=1)) == approx(expected)


@pytest.mark.parametrize(
    "function",
    [lambda x: max(x, 2), lambda x: 2 if x < 2 else x, lambda x: np.max([x, 2])],
)
def test_expect_accepts_a_function_of_one_number(function):
    fit = pmf.fit(MEASUREMENTS[:100])
    assert fit.expect(function) == approx(fit.expect(lambda x: np.maximum(x, 2)))


def test_inches_converted_to_whole_centimetres_keep_their_probabilities():
    inches = np.arange(55, 80)
    masses = np.diff(stats.norm(67, 3).cdf(np.r_[inches - 0.5, 79.5]))
    centimetres = (2.54 * inches).round()
    fit = pmf.fit(np.repeat(centimetres, (1000 * masses).round().astype(int)))
    assert fit.pmf(centimetres) == approx(masses, abs=0.015)
    assert fit.cdf(centimetres) == approx(masses.cumsum(), abs=0.015)
    assert fit.ppf(fit.cdf(centimetres[5:-5])) == approx(centimetres[5:-5])
    assert not (fit.rvs(2000) % 1).any()
