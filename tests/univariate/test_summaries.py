import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import pmfield as pmf
from comparisons import datasets

TRUTH = stats.gamma(4)


@pytest.fixture(scope="module")
def fit():
    return pmf.fit(TRUTH.rvs(2000, 0), (0, None))


def is_covered(estimate, truth):
    lower, upper = estimate.interval(0.99)
    return np.all((lower <= truth) & (truth <= upper))


def test_intervals_cover_the_true_values(fit):
    x = np.array([2.0, 6.0])
    assert is_covered(fit.quantile([0.1, 0.9]), TRUTH.ppf([0.1, 0.9]))
    assert is_covered(fit.quantile(0.5, given=5), TRUTH.isf(TRUTH.sf(5) / 2))
    assert is_covered(fit.probability(2, 6), TRUTH.cdf(6) - TRUTH.cdf(2))
    assert is_covered(fit.survival(x, given=1), TRUTH.sf(x) / TRUTH.sf(1))
    assert is_covered(fit.hazard(x), TRUTH.pdf(x) / TRUTH.sf(x))
    assert is_covered(fit.entropy(), TRUTH.entropy())
    assert is_covered(fit.summary(lambda d: d.expect(np.sqrt)), TRUTH.expect(np.sqrt))
    for estimate, truth in zip(fit.moments().values(), (4, 2, 1, 1.5), strict=True):
        assert is_covered(estimate, truth)
    assert fit.moments()["mean"].sd == pytest.approx(2 / np.sqrt(2000), rel=0.15)


def test_arcs_on_a_circle():
    fit = pmf.fit(
        np.random.default_rng(0).vonmises(0, 4, 300), (0, 2 * np.pi), periodic=True
    )
    across, rest = fit.probability(-1, 1), fit.probability(1, -1)
    assert is_covered(across, stats.vonmises(4).cdf(1) - stats.vonmises(4).cdf(-1))
    assert_allclose(across.draws + rest.draws, fit.probability().draws)


def test_divergences():
    rng = np.random.default_rng(0)
    first, second = pmf.fit(rng.normal(size=3000)), pmf.fit(rng.normal(1, 2, 3000))
    assert is_covered(pmf.kl_divergence(first, second), np.log(2) + 2 / 8 - 0.5)
    x = np.linspace(-12, 14, 4001)
    p, q = stats.norm.pdf(x), stats.norm.pdf(x, 1, 2)
    assert is_covered(
        pmf.js_divergence(first, second),
        (stats.entropy(p, p + q) + stats.entropy(q, p + q)) / 2,
    )
    assert 0 < pmf.kl_divergence(first, first).mean < 0.003
    assert pmf.kl_divergence(first, pmf.fit(rng.random(50), (0, 1))).interval() == (
        np.inf,
        np.inf,
    )


def test_bayes_factor_for_a_shared_density():
    rng = np.random.default_rng(0)
    for _ in range(5):
        first = pmf.fit(rng.gumbel(size=300))
        assert pmf.log_bayes_factor(first, pmf.fit(rng.gumbel(size=300))) > 0
        assert pmf.log_bayes_factor(first, pmf.fit(rng.gumbel(0.7, size=300))) < -3
    with pytest.raises(ValueError, match="same bounds"):
        pmf.log_bayes_factor(first, pmf.fit(rng.random(9), (0, 1)))


def test_modes():
    rng = np.random.default_rng(0)
    x = rng.choice([0, 4, 9], 2000, p=[0.6, 0.35, 0.05]) + rng.normal(size=2000) * 0.8
    fit = pmf.fit(x)
    assert fit.modes().probabilities[3] > 0.95
    assert is_covered(fit.modes().positions(), [0, 4, 9])
    assert fit.modes(prominence=0.1).probabilities[2] > 0.95
    assert fit.modes().within(6, 12).probabilities[1] > 0.95


@pytest.mark.parametrize(("unit", "resolution"), [(1, 1), (1e-12, 1), (1, 2)])
def test_synaptic_currents_are_quantal(unit, resolution):
    x = datasets.DATASETS["paulsen"].values() * unit
    modes = pmf.fit(x, (0, None), resolution=resolution).modes()
    assert modes.probabilities[2] > 0.5
    assert_allclose(modes.positions(2).mean / unit, [7.5, 15], rtol=0.06)


def test_arviz_reads_the_datatree(fit):
    tree = fit.to_datatree(300)
    table = az.summary(tree, var_names=["density", "mean"], round_to="none")
    assert table["r_hat"].max() < 1.03
    assert table.loc["mean", "mean"] == pytest.approx(fit.mean(), abs=0.01)
    assert tree["observed_data"]["counts"].sum() == 2000


def test_weights_and_repr(fit):
    by_model = fit.evidence().to_dataframe().groupby("model")["weight"].sum()
    assert fit.weights == pytest.approx(dict(by_model[list(fit.weights)]), abs=0.005)
    assert "gamma" in by_model.idxmax()
    assert f"The median is {fit.median():.4g}" in repr(fit)
    assert len(repr(fit)) < 300


def test_plots_use_the_axes_given(fit):
    figure, (left, right) = plt.subplots(1, 2)
    assert fit.plot(left, label=r"$\alpha$", color="C2") is left
    x, y = left.lines[0].get_data()
    assert_allclose(y, fit.pdf(x))
    left.legend()
    assert fit.plot_evidence(right, "order 2 on x") is right
    total, misfit, occam = (line.get_ydata() for line in right.lines)
    assert np.ptp(total - misfit - occam) < 1e-6
    assert 0 < total.argmin() < 24
    assert np.all(np.diff(misfit) > 0) and np.all(np.diff(occam) < 0)
    assert left.get_autoscale_on()
    plt.close(figure)
