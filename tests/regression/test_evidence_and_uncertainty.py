"""The evidence of a regression, and the uncertainty that its estimate includes."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import pmfield as pmf
from comparisons.conditional.zoo import TARGETS
from pmfield.core.transforms import Transform
from pmfield.data.support import as_support
from pmfield.data.ties.assignment import fit_tie_model
from pmfield.data.ties.lattices import find_heap_lattices
from pmfield.regression.engine.solver import Solution

RNG = np.random.default_rng(0)
X, Y, IS_ZERO = RNG.random(500), RNG.normal(5, 1, 500), RNG.random(500) < 0.3
RESPONSES = {
    "plain": Y,
    "rounded": Y.round(1),
    "point mass": Y * ~IS_ZERO,
    "rounded with a point mass": Y.round(1) * ~IS_ZERO,
    "censored": pmf.Intervals(Y.clip(max=5.5), np.where(Y > 5.5, np.inf, Y)),
}


@pytest.mark.parametrize("name", RESPONSES)
def test_without_an_effect_the_evidence_is_that_of_one_fit(name):
    y = RESPONSES[name]
    expected = pmf.fit(y).log_evidence
    assert pmf.fit_conditional(y, X).log_evidence == pytest.approx(expected, abs=5)


@pytest.mark.parametrize("pooling", [True, False])
def test_the_evidence_of_unrelated_groups_is_that_of_their_own_fits(pooling):
    rng = np.random.default_rng(1)
    groups = rng.exponential(1, 400), rng.uniform(0, 3, 400), rng.laplace(1, 1, 400)
    labels = np.arange(1200) // 400
    result = pmf.fit_groups(np.concatenate(groups), labels, pooling=pooling)
    expected = sum(pmf.fit(group).log_evidence for group in groups)
    assert result.log_evidence == pytest.approx(expected, abs=8)


def test_an_interval_covers_an_effect_that_the_data_cannot_detect():
    labels, standard_error = np.arange(200) % 2, 0.02**0.5
    y = np.random.default_rng(0).normal(size=200)
    y[1::2] += y[::2].mean() - y[1::2].mean() + 1.1 * standard_error
    result = pmf.fit_groups(y, labels)
    lower, upper = result.contrast(1, 0, "median").interval()
    assert result.log_bayes_factor < 0
    assert lower < 0 < 2 * standard_error < upper


def test_a_mixture_is_kept_while_its_components_separate():
    y, x = TARGETS["split"].sample(2000, 0)
    weights = pmf.fit_conditional(y, x).weights
    assert weights["mixture of 2, linear axis"] > 0.9


def test_one_odd_group_does_not_loosen_the_others():
    rng = np.random.default_rng(2)
    labels = np.arange(240) % 6
    y = np.where(
        labels, rng.normal(size=240), rng.normal(rng.choice([-2, 2], 240), 0.4)
    )
    result, points = pmf.fit_groups(y, labels), np.linspace(-2, 2, 9)
    assert result[0].pdf(0) < 0.03
    for label in range(1, 6):
        assert result[label].pdf(points) == pytest.approx(
            stats.norm.pdf(points), abs=0.05
        )


def test_the_variance_of_a_predictor_is_that_of_its_draws():
    rng = np.random.default_rng(3)
    levels = np.arange(500) % 50
    y = rng.normal(np.sin(5 * X) + np.cos(levels), np.exp(X))
    result = pmf.fit_conditional(y, pd.DataFrame({"x": X, "site": levels.astype(str)}))
    base = result.contents.inference.distribution.models[0].base
    x = np.array([[0.02, 3], [0.5, 7], [0.9, -1]])
    expected = base.draw(x, 20_000, (0,)).var(axis=-1)
    for predictor in (0, 1):
        actual = base.compute_moments(x)[1][predictor]
        np.testing.assert_allclose(actual, expected[:, predictor], rtol=0.04)


def test_the_estimate_is_wider_where_few_rows_determine_it():
    rng = np.random.default_rng(4)
    x = np.r_[rng.random(200), 1.5, 2.0, 2.5]
    result = pmf.fit_conditional(rng.normal(np.sin(6 * x), 0.2), x)
    dense, sparse = np.ptp(result.ppf([[0.05], [0.95]], [0.5, 2.25]), axis=0)
    assert sparse > 1.5 * dense


def test_the_folded_root_has_its_inverse_and_its_slope():
    transform = Transform("folded root", 0.0, 1.0)
    y = np.r_[np.geomspace(1e-20, 0.4, 50), np.linspace(0.41, 0.999, 50)]
    np.testing.assert_allclose(transform.inverse(transform.forward(y)), y, rtol=1e-9)
    expected = (y**-0.8 + (1 - y) ** -0.8) / 5
    np.testing.assert_allclose(transform.compute_derivative(y), expected, rtol=1e-9)


def test_a_covariate_of_many_decades_is_resolved():
    rng = np.random.default_rng(5)
    exponents = rng.normal(0, 20, 400)
    x = 10**exponents * rng.choice([-1, 1], 400, p=[0.15, 0.85])
    result = pmf.fit_conditional(rng.normal(exponents), x)
    points = np.array([-25.0, -20.0, -14.0, 0.0, 9.0])
    assert result.ppf(0.5, 10**points) == pytest.approx(points, abs=1.5)


def test_a_response_that_often_equals_its_covariate_has_no_duplicates():
    rng = np.random.default_rng(6)
    x = rng.gamma(2, 300, 1500).round()
    y = np.where(rng.random(1500) < 0.8, x, (x * rng.random(1500)).round())
    assert fit_tie_model(y, as_support(None, False), keys=[x]).copy_counts.max() == 1


def test_values_of_many_decades_are_not_rounded_to_one_site():
    values = np.r_[10 ** -np.linspace(12, 60, 150), np.arange(1, 9) / 10]
    counts = np.r_[np.ones(150), np.full(8, 5.0)][values.argsort()]
    assert find_heap_lattices(np.sort(values), counts, None) == ()


def test_no_round_changes_a_scale_by_more_than_the_limit(monkeypatch):
    run_round, changes = Solution._run_round, []

    def record_round(solution, data, step_count):
        before = solution.predict(data.block)
        gain = run_round(solution, data, step_count)
        if solution.has_scale:
            changes.append(np.abs(solution.predict(data.block) - before)[1].max())
        return gain

    monkeypatch.setattr(Solution, "_run_round", record_round)
    monkeypatch.setattr("pmfield.regression.engine.solver._MAX_LOG_SCALE_STEP", 0.3)
    result = pmf.fit_conditional(np.exp(3 * X) * (Y - 5), X)
    assert 0.2 < max(changes) < 0.4  # Dropping a term may add a little.
    assert result.at(0.9).std() == pytest.approx(np.exp(2.7), rel=0.2)
