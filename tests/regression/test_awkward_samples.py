"""Ties, censoring and weights that differ between groups or along a covariate."""

import numpy as np
import pytest
from scipy import stats

import pmfield as pmf

POSITIVE = (0, None)
ATOM_VALUES = [1.3, 2.9, 4.1, 5.7, 7.7]


def make_labels(row_count, group_count=2):
    return np.arange(row_count) % group_count


def draw_gamma_with_atoms(rng, row_count):
    """Draw a gamma sample with a mass of 0.12 at each of ATOM_VALUES."""
    is_atom, atoms = rng.random(row_count) < 0.6, rng.choice(ATOM_VALUES, row_count)
    return np.where(is_atom, atoms, rng.gamma(3, size=row_count))


def compute_mass_at(fit, value, half_width=1e-3):
    return float(fit.probability(value - half_width, value + half_width))


def test_groups_null_with_die_rolls():
    rolls = np.random.default_rng(0).integers(1, 7, 1000)
    assert pmf.fit_groups(rolls, make_labels(1000)).log_bayes_factor < 3


def test_groups_null_with_irregular_ties():
    rng = np.random.default_rng(0)
    values = rng.choice(20, 2000, p=rng.dirichlet(np.ones(20)))
    assert pmf.fit_groups(values, make_labels(2000)).log_bayes_factor < 3


def test_conditional_null_with_irregular_ties():
    rng = np.random.default_rng(0)
    assert (
        pmf.fit_conditional(
            draw_gamma_with_atoms(rng, 300), rng.random(300)
        ).log_bayes_factor
        < 3
    )


def test_censored_rows_with_group_specific_atoms():
    rng, labels = np.random.default_rng(2), make_labels(4000)
    lifetimes = rng.gamma(3, 2, 4000)
    lifetimes[(labels == 1) & (rng.random(4000) < 0.6)] = 8
    limits = rng.exponential(8, 4000)
    groups = pmf.fit_groups(
        np.minimum(lifetimes, limits), labels, POSITIVE, events=lifetimes <= limits
    )
    expected = stats.gamma(3, scale=2).sf(8.5) * np.array([1, 0.4])
    assert [float(groups[label].survival(8.5)) for label in (0, 1)] == pytest.approx(
        expected, abs=0.03
    )


def test_group_without_events_has_high_survival():
    rng = np.random.default_rng(1)
    lifetimes, limits = (
        np.r_[rng.exponential(5, 200), np.full(200, np.inf)],
        rng.uniform(1, 10, 400),
    )
    labels = np.repeat(["control", "treated"], 200)
    groups = pmf.fit_groups(
        np.minimum(lifetimes, limits), labels, POSITIVE, events=lifetimes <= limits
    )
    assert groups["treated"].survival(5).interval()[0] > 0.9


def test_groups_with_different_rounding():
    rng = np.random.default_rng(0)
    fine, coarse = rng.normal(0, 3, 300).round(), 10 * rng.normal(0, 3, 300).round()
    groups = pmf.fit_groups(np.r_[fine, coarse], np.repeat([0, 1], 300))
    assert compute_mass_at(groups[0], 0, 0.5) == pytest.approx(
        np.mean(fine == 0), abs=0.05
    )


def test_each_group_keeps_its_atom():
    rng, labels = np.random.default_rng(1), make_labels(600, 3)
    values, atoms = rng.normal(10, 3, 600), 5 + 2.37 * np.arange(3)
    groups = pmf.fit_groups(
        np.where(rng.random(600) < 0.5, atoms[labels], values), labels
    )
    assert [
        compute_mass_at(groups[label], atoms[label]) for label in range(3)
    ] == pytest.approx([0.5] * 3, abs=0.12)


def test_groups_apply_explicit_ties_atoms():
    groups = pmf.fit_groups(
        draw_gamma_with_atoms(np.random.default_rng(1), 3000),
        make_labels(3000),
        ties="atoms",
    )
    assert list(groups[0].atoms.values) == pytest.approx(ATOM_VALUES)


def test_mean_of_mostly_zero_group():
    labels = np.repeat(range(3), 300)
    counts = np.random.default_rng(0).poisson(np.array([0.02, 0.5, 3])[labels])
    estimate = pmf.fit_groups(counts, labels, POSITIVE)[0].moments()["mean"]
    assert estimate.mean == pytest.approx(counts[labels == 0].mean(), abs=0.025)


def test_constant_group_keeps_location():
    values = np.r_[np.random.default_rng(0).normal(size=400), np.full(200, 7.0)]
    lower, upper = (
        pmf.fit_groups(values, np.repeat([0, 1, 2], 200))[2].quantile(0.5).interval()
    )
    assert lower <= 7 <= upper


def test_conditional_with_duplicate_rounded_rows():
    rng = np.random.default_rng(0)
    t, y = rng.random(200), (1.5 * rng.gamma(3, size=200)).round()
    index = rng.integers(200, size=600)
    medians = pmf.fit_conditional(y[index], t[index]).ppf(0.5, [0.2, 0.3, 0.5, 0.7])
    assert medians == pytest.approx(
        np.full(4, stats.gamma(3, scale=1.5).median()), abs=1.01
    )


def test_weights_of_covariate_do_not_change_conditional():
    rng = np.random.default_rng(1)
    t = rng.random(600)
    y = np.sin(2 * np.pi * t) + 0.2 * rng.normal(size=600)
    lower, upper = (
        pmf.fit_conditional(y, t, weights=np.where(t < 0.1, 1000, 1))
        .quantile(0.5, 0.75)
        .interval(0.99)
    )
    assert lower <= -1 <= upper


def test_centile_follows_steep_initial_growth():
    rng = np.random.default_rng(1)
    age = rng.uniform(0, 18, 6000)
    weight = (3.4 + 6 * (1 - np.exp(-2 * age)) + 1.8 * age) * np.exp(
        0.12 * rng.normal(size=age.size)
    )
    expected = 3.4 * np.exp(0.12 * stats.norm.ppf(0.97))
    assert pmf.fit_conditional(weight, age, POSITIVE).ppf(0.97, 0.0) == pytest.approx(
        expected, rel=0.08
    )


def test_group_pmf_preserves_most_frequent_value():
    """Hourly wages are round annual salaries over 2080 hours."""
    rng, labels = np.random.default_rng(0), make_labels(8000, 4)
    salaries = rng.lognormal(10.4 + 0.1 * labels, 0.5)
    steps = rng.choice([5000, 1000, 1], labels.size, p=[0.4, 0.4, 0.2])
    wages = np.maximum((salaries / steps).round(), 1) * steps / 2080
    values, counts = np.unique_counts(wages[labels == 0])
    group = pmf.fit_groups(wages, labels, POSITIVE)[0]
    assert group.pmf(values[counts.argmax()]) == pytest.approx(
        counts.max() / counts.sum(), abs=0.015
    )


def test_conditional_means_average_to_sample_mean():
    """Incomes are in brackets, whose values change with the year."""
    rng = np.random.default_rng(0)
    years = rng.integers(20, size=8000)
    brackets = np.array([1, 4, 8, 12, 17, 22, 30, 45, 70, 160.0])
    incomes = rng.gamma(2, 12 * 1.03**years)
    index = np.searchsorted((brackets[1:] + brackets[:-1]) / 2, incomes)
    incomes = brackets[index] / 1.02**years
    model = pmf.fit_conditional(incomes, years, POSITIVE)
    expected = pytest.approx(incomes.mean(), abs=4 * stats.sem(incomes))
    assert model.mean(years).mean() == expected
    assert model.average().mean() == expected
