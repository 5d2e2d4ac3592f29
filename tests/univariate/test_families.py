"""Each family finds what it is for, and has the evidence that it should."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import pmfield as pmf
from pmfield.core.prior import build_cauchy_grid
from pmfield.kernels.density.families import _add_products, _solve_cholesky
from pmfield.kernels.search.families import search_families, search_with_chain_solver
from pmfield.kernels.search.scans import scan_chain
from pmfield.univariate import catalogue, search
from pmfield.univariate.families.parametric import STUDENT_PRIOR, Student


@pytest.fixture
def rng():
    return np.random.default_rng(5)


def sum_weights(fit, substring):
    return sum(weight for name, weight in fit.weights.items() if substring in name)


@pytest.mark.parametrize(
    ("warp", "bounds", "inverse", "slope"),
    [
        ("log", (0, None), np.exp, lambda x: 1 / x),
        ("logit", (0, 1), special.expit, lambda x: 1 / x / (1 - x)),
    ],
)
def test_order_3_on_a_warp_is_normal_there(rng, warp, bounds, inverse, slope):
    t, points = rng.normal(0.5, 1.5, 3000), np.linspace(-2, 3, 9)
    fit = pmf.fit(inverse(t), bounds, warp=warp, order=3)
    normal = stats.norm(t.mean(), t.std()).pdf(points) * slope(inverse(points))
    assert_allclose(fit.pdf(inverse(points)), normal, rtol=0.03)
    assert list(fit.weights) == [f"order 3 on {warp}"]


def test_asinh_follows_heavy_tails(rng):
    x = np.array([0, 3, 30])
    fit = pmf.fit(rng.standard_cauchy(5000), warp="asinh")
    assert_allclose(fit.pdf(x), stats.cauchy.pdf(x), rtol=0.2)


def test_a_jump_is_found_at_its_position(rng):
    fit = pmf.fit(np.r_[rng.random(3000), rng.uniform(0.37, 1, 4000)], (0, 1))
    assert sum_weights(fit, "1 jump") > 0.5
    assert_allclose(fit.pdf([0.36, 0.38]), [3 / 7, 3 / 7 + 4 / 7 / 0.63], rtol=0.07)


def test_a_kink_is_found_at_its_position(rng):
    fit = pmf.fit(stats.laplace_asymmetric(2).rvs(5000, rng))
    assert sum_weights(fit, "kink") > 0.5
    assert fit.knots[fit.logs.argmax()] == pytest.approx(0, abs=0.08)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_gamma_law_is_found_without_its_bound(rng, sign):
    law = stats.gamma(3, loc=7, scale=0.5)
    fit = pmf.fit(sign * law.rvs(2000, rng))
    points = law.ppf([0.1, 0.3, 0.5, 0.7, 0.9])
    assert fit.weights["shifted gamma"] > 0.5
    assert_allclose(fit.pdf(sign * points), law.pdf(points), rtol=0.1)


def test_clusters_are_counted(rng):
    fit = pmf.fit(rng.normal(rng.choice([0, 5, 9], 3000), 1))
    assert sum_weights(fit, "3 equal normals") + sum_weights(fit, "3 normals") > 0.8


def test_a_base_has_the_evidence_of_its_integral(rng, monkeypatch):
    x = rng.standard_t(4, 400)
    monkeypatch.setattr(catalogue, "PRIORS", {Student(): 1.0})
    table = pmf.fit(x).evidence()
    center, scale = np.median(x), stats.iqr(x)
    axes = np.linspace(-0.25, 0.25, 15), np.linspace(-0.8, 0, 15), np.linspace(0, 4, 25)
    theta = np.array(list(itertools.product(*axes))).T[..., None]
    distribution = stats.t(
        np.exp(theta[2]), center + scale * theta[0], scale * np.exp(theta[1])
    )
    log_prior = stats.norm.logpdf(theta[..., 0].T, STUDENT_PRIOR[0]).sum(axis=1)
    volume = np.prod([axis[1] - axis[0] for axis in axes])
    integral = special.logsumexp(
        distribution.logpdf(x).sum(axis=1) + log_prior, b=volume
    )
    # At the lowest prior variance the field vanishes, which leaves the base alone.
    rigid = table.isel(component=table["relative_ell"].argmax("component"))
    grid = build_cauchy_grid(x.size, 1, -2.0)
    assert -np.log(float(rigid["relative_ell"])) == pytest.approx(
        grid.log_prior_variances[0]
    )
    log_evidence = float(rigid["log_joint"]) - grid.log_priors[0]
    assert log_evidence == pytest.approx(integral, abs=0.15)


def test_hyperprior_is_cauchy_with_its_lower_tail_on_first_point():
    log_variances, log_priors = build_cauchy_grid(400, 1, -2.0)
    upper_edges = log_variances + np.diff(log_variances).mean() / 2
    assert_allclose(np.exp(log_priors).cumsum(), stats.cauchy(-2, 5).cdf(upper_edges))


def test_weights_and_evidence_have_one_prior(rng, monkeypatch):
    x, families = rng.logistic(size=200), list(catalogue.PRIORS)
    plain = next(f for f in families if vars(f).get("order") == 3 and f.warp == "x")

    def fit_with(priors):
        monkeypatch.setattr(catalogue, "PRIORS", priors)
        return pmf.fit(x)

    alone = [fit_with({family: 0.1}).log_evidence for family in (plain, Student())]
    both = fit_with({plain: 0.6, Student(): 0.2})
    log_joints = np.log([0.75, 0.25]) + alone
    assert both.log_evidence == pytest.approx(special.logsumexp(log_joints), abs=0.03)
    assert both.weights["Student"] == pytest.approx(
        special.softmax(log_joints)[1], abs=0.02
    )


@pytest.mark.parametrize("size", [2, 3, 9])
def test_fisher_scoring_step_agrees_with_numpy(size, rng):
    scores, weights = rng.normal(size=(size, 41)), rng.random(41)
    information, lower = np.eye(size), np.zeros((size, size))
    _add_products(scores, weights, information)
    expected = np.eye(size) + (scores * weights) @ scores.T
    assert_allclose(np.tril(information), np.tril(expected))

    gradient = rng.normal(size=size)
    _solve_cholesky(information, 0.1, step := gradient.copy(), lower)
    damped = expected + 0.1 * np.diag(expected.diagonal())
    assert_allclose(lower, np.linalg.cholesky(damped))
    assert_allclose(damped @ step, gradient)


def test_packed_scans_equal_those_of_the_python_search(rng, monkeypatch):
    calls = []

    def record_search(*arguments):
        calls.append(arguments)
        return search_with_chain_solver(*arguments)

    monkeypatch.setattr(search, "search_with_chain_solver", record_search)
    x = rng.normal(rng.choice([0, 4], 100))
    components = pmf.fit(x).contents.posterior.components
    scans, _ = search_families(scan_chain, *calls[0])
    assert any(scan.candidate.precision.size for scan in scans)
    assert_allclose(components.table, np.vstack([scan.table for scan in scans]))
    for model, (candidate, *_) in zip(components.models, scans, strict=True):
        actual = *model.prior, model.log_base, model.scores, model.precision
        expected = *candidate.prior, *candidate[1:4]
        for first, second in zip(actual, expected, strict=True):
            assert_allclose(np.ravel(first), np.ravel(second))
