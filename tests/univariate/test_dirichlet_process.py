"""The Dirichlet process model of ties, against slow versions that share no code."""

import numpy as np
import pytest
from pytest import approx
from scipy import special, stats

from pmfield.data.support import Support
from pmfield.data.tally import group_equal
from pmfield.data.ties.dirichlet_process import fit_dirichlet_process
from pmfield.data.ties.rounding import DistinctValues
from pmfield.kernels.data import dirichlet_process as kernels

SITE_PROBABILITIES = stats.betabinom(199, 3, 3).pmf(np.arange(200))


def simulate_sites(size, alpha, rng):
    """Draw site indices one at a time, by the Blackwell-MacQueen scheme."""
    sites = rng.choice(SITE_PROBABILITIES.size, size, p=SITE_PROBABILITIES)
    for index in range(1, size):
        if rng.random() < index / (index + alpha):
            sites[index] = sites[rng.integers(index)]
    return sites


def compute_log_probability(sites, overdispersion):
    """Multiply the predictive probabilities, and count the orders of the sequence."""
    alpha = sites.size / (overdispersion or 1e-12)
    counts, result = np.zeros(SITE_PROBABILITIES.size), 0.0
    for index, site in enumerate(sites):
        weight = alpha * SITE_PROBABILITIES[site] + counts[site]
        result += np.log(weight / (alpha + index))
        counts[site] += 1
    return result + special.gammaln(sites.size + 1) - special.gammaln(counts + 1).sum()


def build_value_counts(counts):
    is_end = np.isin(np.arange(counts.size), [0, counts.size - 1])
    log_factorials = special.gammaln(counts + 1)
    return kernels.ValueCounts(
        counts, counts > 1, is_end, np.arange(counts.size), log_factorials
    )


@pytest.mark.parametrize("alpha", [10, 300, np.inf])
@pytest.mark.parametrize("point_mass_sites", [[], [100]])
def test_overdispersion_maximises_the_sequential_probability(alpha, point_mass_sites):
    sites = simulate_sites(400, alpha, np.random.default_rng(0))
    values, counts = np.unique_counts(np.r_[sites, point_mass_sites * 50].astype(int))
    actual = kernels.fit_overdispersion(
        build_value_counts(counts.astype(float)),
        SITE_PROBABILITIES[values],
        np.isin(values, point_mass_sites),
    )
    sites = sites[~np.isin(sites, point_mass_sites)]
    log_joints = {
        each: compute_log_probability(sites, each) + kernels.OVERDISPERSION_LOG_PRIOR
        for each in kernels.OVERDISPERSIONS
    } | {0.0: compute_log_probability(sites, 0.0)}
    best = max(log_joints, key=log_joints.get)
    assert actual == approx((best, log_joints[best]), abs=1e-6)
    assert (best > 0) == np.isfinite(alpha)


@pytest.mark.parametrize("overdispersion", [0.0, 3.0])
def test_point_masses_are_selected_by_their_posterior_odds(overdispersion):
    counts, mean, position = np.arange(1.0, 81), 8.0, 1e-3
    ones = np.ones(counts.size)
    _, selected = kernels.select_point_masses(
        build_value_counts(counts),
        np.zeros(counts.size, bool),
        mean * ones,
        position * ones,
        0 * ones,
        overdispersion,
    )
    null = stats.poisson(mean)
    if overdispersion:
        null = stats.nbinom(mean / overdispersion, 1 / (1 + overdispersion))
    excess = np.maximum(counts - mean, 1 + np.sqrt(mean))
    alternative = 0.3 * position / (excess * np.log(counts.sum()))
    expected = (counts > mean) & (alternative > null.pmf(counts))
    assert 0 < expected.sum() < counts.size - mean
    assert selected[1:-1].tolist() == expected[1:-1].tolist()


def test_new_draws_are_the_mean_table_count_of_a_chinese_restaurant():
    counts, means = np.array([1.0, 2, 7, 300]), np.array([0.5, 1e-4, 9, 250])
    actual = kernels.count_new_draws(build_value_counts(counts), means, 3.0)
    expected = [
        np.sum(shape / (shape + np.arange(count)))
        for shape, count in zip(means / 3, counts, strict=True)
    ]
    assert actual == approx(expected, rel=1e-8)


@pytest.mark.parametrize("overdispersion", [0.0, 2.0, 20.0])
def test_em_recovers_the_parameters_of_a_simulation(overdispersion):
    alpha = 3000 / overdispersion if overdispersion else np.inf
    sites = simulate_sites(3000, alpha, np.random.default_rng(1))
    groups = group_equal(np.r_[sites, np.full(1000, 60.0)])
    values = DistinctValues(groups, Support(-np.inf, np.inf, periodic=False))
    widths = values.compute_widths(values.build_plain_rounding())
    fit = fit_dirichlet_process(values.binned, widths)
    assert groups.least[fit.is_point_mass].tolist() == [60]
    assert fit.overdispersion == approx(overdispersion, rel=0.45)
    ratios = fit.expected_counts / (3000 * SITE_PROBABILITIES[groups.least.astype(int)])
    assert np.median(abs(np.log(ratios))) < 0.06 * np.sqrt(1 + overdispersion)
