"""The Bayes factor for a change between groups or along a covariate."""

import numpy as np
import pytest
from scipy import stats

import pmfield as pmf

LABELS = np.arange(2000) % 2


def draw_irregular_levels(rng):
    return {"y": rng.choice(20, LABELS.size, p=rng.dirichlet(np.ones(20)))}


def draw_with_unequal_censoring(rng):
    lifetimes = rng.weibull(1.5, LABELS.size)
    limits = rng.exponential(np.where(LABELS, 0.5, 5))
    return {"y": np.minimum(lifetimes, limits), "events": lifetimes <= limits}


def draw_with_unequal_bins(rng):
    widths = np.where(LABELS, 1.0, 0.3)
    lower = np.floor(rng.gamma(3, size=LABELS.size) / widths) * widths
    return {"y": pmf.Intervals(lower, lower + widths)}


def draw_with_weights(rng):
    y, log_weights = rng.normal(size=(2, LABELS.size))
    return {"y": y, "weights": np.exp(log_weights)}


@pytest.mark.parametrize(
    "draw_arguments",
    [
        lambda rng: {"y": rng.integers(1, 7, LABELS.size)},
        lambda rng: {"y": np.append(rng.normal(size=LABELS.size - 1), 1e6)},
        draw_irregular_levels,
        draw_with_unequal_censoring,
        draw_with_unequal_bins,
        draw_with_weights,
    ],
)
def test_identical_groups_show_no_effect(draw_arguments):
    groups = pmf.fit_groups(labels=LABELS, **draw_arguments(np.random.default_rng(0)))
    assert groups.log_bayes_factor < 0
    assert groups.relations["identical"] > 0.25


def test_irregular_atoms_show_no_effect_of_a_covariate():
    rng = np.random.default_rng(0)
    is_atom = rng.random(300) < 0.6
    atoms = rng.choice([1.3, 2.9, 4.1, 5.7, 7.7], 300)
    y = np.where(is_atom, atoms, rng.gamma(3, size=300))
    assert pmf.fit_conditional(y, rng.random(300)).log_bayes_factor < 0


def test_the_estimate_gives_the_pooled_fit_the_probability_of_no_change():
    groups = pmf.fit_groups(np.random.default_rng(2).gumbel(size=LABELS.size), LABELS)
    identical = groups.relations["identical"]
    assert identical > 0.5
    odds = (1 - identical) / identical
    assert groups.log_bayes_factor == pytest.approx(np.log(odds))
    # The draws of two groups favour a change 24 times more.
    assert np.mean(groups.contrast(0, 1).draws == 0) == pytest.approx(
        1 / (1 + 24 * odds), abs=0.01
    )


def test_a_binary_response_has_the_bayes_factor_of_its_proportions():
    y = np.random.default_rng(2).random(LABELS.size) < 0.4 + 0.1 * LABELS
    statistic = stats.chi2_contingency(stats.contingency.crosstab(y, LABELS).count)[0]
    # The maximum likelihood ratio bounds it, and the Occam factor costs a few nats.
    assert 0 < statistic / 2 - pmf.fit_groups(y, LABELS).log_bayes_factor < 4


def test_a_change_of_shape_alone_is_found():
    rng = np.random.default_rng(3)
    bimodal = rng.normal(rng.choice([-0.9, 0.9], LABELS.size), 0.19**0.5)
    y = np.where(LABELS, bimodal, rng.normal(size=LABELS.size))
    assert pmf.fit_groups(y, LABELS).log_bayes_factor > 10


@pytest.mark.parametrize(("group_count", "size"), [(3, 2), (10, 3), (100, 5)])
def test_one_small_outlying_group_is_not_pooled(group_count, size):
    labels = np.append(np.arange(1000) % group_count, [-1] * size)
    groups = pmf.fit_groups(np.random.default_rng(7).normal(10 * (labels < 0)), labels)
    assert groups.log_bayes_factor > 3
    assert groups[-1].median() == pytest.approx(10, abs=2)


def test_the_bayes_factor_depends_only_on_ranks_and_total_counts():
    y = np.random.default_rng(4).poisson(3 + 0.5 * LABELS).astype(float)
    expected = pmf.fit_groups(y, LABELS).log_bayes_factor
    (values, labels), counts = np.unique([y**2, LABELS], axis=1, return_counts=True)
    actual = pmf.fit_groups(values, labels, counts=counts).log_bayes_factor
    assert expected > 1
    assert actual == pytest.approx(expected, rel=0.05)
