"""Intervals, truncation, noise and a reference, against independent answers."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import pmfield as pmf
from comparisons import datasets


@pytest.fixture
def rng():
    return np.random.default_rng(3)


def fit_dense_laplace(matrix, counts, ell):
    """Order 1 on the unit box, for the likelihood prod((matrix @ masses) ** counts)."""
    cells = matrix.shape[1]

    def compute_masses(z):
        logs = np.r_[0, z.cumsum()] / np.sqrt(ell * cells)
        return np.exp(logs) / np.exp(logs).sum()

    def compute_cost(z):
        return z @ z / 2 - counts @ np.log(matrix @ compute_masses(z))

    def compute_gradient(z):
        return np.array(
            [compute_cost(z + 1e-20j * e).imag / 1e-20 for e in np.eye(z.size)]
        )

    z = optimize.minimize(compute_cost, np.zeros(cells - 1), jac=compute_gradient).x
    hessian = optimize.approx_fprime(z, compute_gradient, 1e-6)
    return compute_masses(z) * cells, -compute_cost(z) - np.linalg.slogdet(hessian)[
        1
    ] / 2


CENTERS = (np.arange(100) + 0.5) / 100
PAPER_OPTIONS = {"bounds": (0, 1), "order": 1, "ell": 0.3, "warp": None}


def build_indicator_matrix(lower, upper):
    return 1.0 * ((np.c_[lower] < CENTERS) & (np.c_[upper] > CENTERS))


def test_bins_and_truncation_against_dense_laplace():
    lower, upper = [0, 0.2, 0.3, 0.6, 0.5], [0.2, 0.3, 0.6, np.inf, 0.9]
    counts, entry = np.array([10, 30, 45, 12, 20]), [-np.inf] * 4 + [0.4]
    fit = pmf.fit(
        pmf.Intervals(lower, upper),
        counts=counts,
        truncation=(entry, None),
        **PAPER_OPTIONS,
    )
    matrix = build_indicator_matrix([*lower, 0.4], [*upper, 1])
    density, evidence = fit_dense_laplace(matrix, np.r_[counts, -20], 0.3)
    assert_allclose(fit.pdf(CENTERS), density, rtol=0.01)
    assert fit.log_evidence == pytest.approx(evidence, abs=0.03)


@pytest.mark.parametrize("n", [60, 5000])
def test_noise_against_dense_laplace(rng, n):
    sd = rng.uniform(0.05, 0.2, n)
    x = rng.beta(2, 4, n) + sd * rng.normal(size=n)
    fit = pmf.fit(x, noise=sd, **PAPER_OPTIONS)
    density, evidence = fit_dense_laplace(
        stats.norm.pdf(x[:, None], CENTERS, sd[:, None]), np.ones(n), 0.3
    )
    assert_allclose(fit.pdf(CENTERS), density, rtol=0.02)
    assert fit.log_evidence == pytest.approx(evidence, abs=0.05 + 5e-4 * n)


def test_missing_information_widens_band(rng):
    x = rng.normal(size=2000)
    exact, noisy = pmf.fit(x), pmf.fit(x + 1.5 * rng.normal(size=2000), noise=1.5)
    assert np.ptp(noisy.band(0)) > 2.5 * np.ptp(exact.band(0))


def test_the_band_falls_far_beyond_the_data(rng):
    x = rng.normal(size=3000)
    for fit in (pmf.fit(x), pmf.fit(x.round()), pmf.fit(x, noise=0.5)):
        assert fit.band(np.geomspace(20, 1e6, 200))[1].max() < 1e-4


def test_many_overlapping_intervals(rng):
    x, gap = rng.gamma(3, 1, 20_000), rng.uniform(0.2, 4, 20_000)
    lower = x - gap * rng.random(x.size)
    fit = pmf.fit(pmf.Intervals(lower, lower + gap), (0, None))
    assert_allclose(fit.cdf([1, 2, 5]), stats.gamma(3).cdf([1, 2, 5]), atol=0.01)


def test_current_status_data(rng):
    x, visit = rng.normal(size=3000), rng.uniform(-3, 3, 3000)
    fit = pmf.fit(
        pmf.Intervals(
            np.where(x > visit, visit, -np.inf), np.where(x > visit, np.inf, visit)
        )
    )
    assert_allclose(fit.cdf([-1, 0, 1]), stats.norm.cdf([-1, 0, 1]), atol=0.04)


def test_histogram_with_open_ends(rng):
    edges = np.array([-np.inf, -1, -0.5, 0, 0.2, 1, 2, np.inf])
    counts = np.histogram(rng.normal(size=5000), edges)[0]
    fit = pmf.fit(pmf.Intervals(edges[:-1], edges[1:]), counts=counts)
    assert_allclose(np.diff(fit.cdf(edges)), counts / 5000, atol=0.012)
    assert fit.identified == (-1, 2)
    assert 0 < counts @ np.log(counts / 5000) - fit.log_evidence < 20


def test_bins_and_noise_on_a_circle(rng):
    degrees, periodic_options = (
        np.degrees(rng.vonmises(0, 2, 4000)),
        {"bounds": (0, 360), "periodic": True},
    )
    truth = stats.vonmises(2).pdf(0) * np.pi / 180
    assert pmf.fit((degrees / 45).round() * 45, **periodic_options).pdf(
        0
    ) == pytest.approx(truth, rel=0.06)
    assert pmf.fit(degrees + rng.normal(0, 30, 4000), noise=30, **periodic_options).pdf(
        0
    ) == pytest.approx(truth, rel=0.1)


def test_delayed_entry_against_kaplan_meier():
    table = datasets.load_table("channing")

    def fit_rows(rows):
        age = rows["exit_months"] / 12
        lives = pmf.Intervals(age, np.where(rows["died"], age, np.inf))
        return pmf.fit(lives, (0, None), truncation=(rows["entry_months"] / 12, None))

    with pytest.raises(ValueError, match="5 of 462 rows"):
        fit_rows(table)
    fit = fit_rows(table[table["exit_months"] > table["entry_months"]])
    assert_allclose(fit.survival([80, 90], given=68).mean, [0.72, 0.28], atol=0.04)
    assert fit.quantile(0.5, given=68).mean == pytest.approx(84.9, abs=0.7)
    assert "below 61.0833 is not identified" in repr(fit)
    assert np.ptp(fit.probability(None, 61).interval()) > 0.3


def test_reference(rng):
    x = rng.normal(size=1000)
    true, wrong = (
        pmf.fit(x, reference=stats.norm()),
        pmf.fit(x, reference=stats.laplace(0, 0.7).pdf),
    )
    assert true.log_departure < 0 < 10 < wrong.log_departure
    assert wrong.pdf(0.5) == pytest.approx(stats.norm.pdf(0.5), rel=0.12)
    fixed_log_evidence = (
        true.log_evidence - np.logaddexp(0, true.log_departure) + np.log(2)
    )
    assert fixed_log_evidence == pytest.approx(stats.norm.logpdf(x).sum(), abs=0.3)


@pytest.mark.parametrize("kind", ["exact", "censored", "noisy"])
def test_against_nuts(rng, kind):
    x = rng.gamma(3, 1, 400)
    limit = rng.exponential(7, 400)
    fit = {
        "exact": lambda: pmf.fit(x),
        "censored": lambda: pmf.fit(
            pmf.Intervals(np.minimum(x, limit), np.where(x > limit, np.inf, x)),
            (0, None),
        ),
        "noisy": lambda: pmf.fit(x + rng.normal(0, 0.6, 400), noise=0.6),
    }[kind]()
    result = fit.check()
    assert result.differences["band"].acceptable
    # Under noise the saddle lies further from the posterior mean, and `check` says so.
    assert result.differences["density"].distance < (0.2 if kind == "noisy" else 0.1)


def test_check_detects_failure_of_one_loop_expansion():
    fit = pmf.fit([0.2, 0.25, 0.7], (0, 1), order=1, ell=0.02, resolution=0.25)
    assert fit.check(draws=500).verdict == "differs"


@pytest.mark.parametrize("seed", range(4))
def test_open_bins_of_a_normal_find_the_normal(seed):
    edges = np.array([-np.inf, -1, -0.5, 0, 0.2, 1, 2, np.inf])
    counts = np.histogram(np.random.default_rng(seed).normal(size=5000), edges)[0]
    fit = pmf.fit(pmf.Intervals(edges[:-1], edges[1:]), counts=counts)
    assert fit.weights["order 3 on x"] > 0.5
