"""A fit's SciPy-like methods agree with each other and with quadrature."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import integrate, stats

import pmfield as pmf
from comparisons.zoo import TARGETS

RNG = np.random.default_rng(0)
SAMPLES = {
    "unbounded": (RNG.gumbel(size=40), {}),
    "one bound": (-RNG.gamma(2, 1, 200), {"bounds": (None, 0)}),
    "two bounds": (RNG.beta(0.7, 3, 300), {"bounds": (0, 1)}),
    "periodic": (
        RNG.vonmises(1, 1, 100),
        {"bounds": (-np.pi, np.pi), "periodic": True},
    ),
}


@pytest.fixture(scope="module", params=SAMPLES)
def fit(request):
    x, options = SAMPLES[request.param]
    return pmf.fit(x, **options)


def integrate_pdf(fit, func, upper=np.inf):
    edges = np.unique(np.minimum(np.r_[fit.support(), fit.knots], upper))
    pieces = itertools.pairwise(edges)
    return sum(
        integrate.quad(lambda x: func(x) * fit.pdf(x), a, b)[0] for a, b in pieces
    )


def test_area_cdf_and_moments(fit):
    assert integrate_pdf(fit, lambda x: 1) == pytest.approx(1, abs=1e-9)
    x = fit.ppf(0.3)
    assert integrate_pdf(fit, lambda x: 1, x) == pytest.approx(0.3, abs=1e-9)
    assert fit.moment(3) == pytest.approx(integrate_pdf(fit, lambda x: x**3), rel=1e-6)
    if not fit.periodic:
        mean, variance = fit.stats()
        assert mean == pytest.approx(integrate_pdf(fit, lambda x: x), rel=1e-7)
        assert variance == pytest.approx(fit.moment(2) - mean**2, rel=1e-7)


def test_inverses_keep_their_precision_in_the_tails(fit):
    u = np.geomspace(1e-7, 0.5, 50)
    assert_allclose(fit.cdf(fit.ppf(u)), u, rtol=1e-6)
    assert_allclose(fit.sf(fit.isf(u)), u, rtol=1e-6)
    assert_allclose(fit.cdf(fit.ppf(u)) + fit.sf(fit.ppf(u)), 1, atol=1e-12)
    assert tuple(fit.ppf([0, 1])) == fit.support()


def test_shapes_and_special_values(fit):
    for method in (fit.pdf, fit.logpdf, fit.cdf, fit.sf, fit.ppf):
        assert np.ndim(method(0.5)) == 0
        assert method(np.full((2, 3), 0.5)).shape == (2, 3)
        assert method([]).shape == (0,)
        assert np.isnan(method(np.nan))
    assert np.isnan(fit.ppf([-0.1, 1.1])).all()
    assert fit.cdf([-np.inf, np.inf]).tolist() == [0, 1]
    assert fit.band(np.zeros((2, 3)))[0].shape == (2, 3)


def test_rvs(fit):
    assert stats.kstest(fit.rvs(20_000, random_state=0), fit.cdf).pvalue > 0.001
    assert np.array_equal(fit.rvs((2, 3), 1), fit.rvs((2, 3), np.random.default_rng(1)))
    assert np.ndim(fit.rvs()) == 0
    with pytest.raises(ValueError, match="size"):
        fit.rvs(10**12)


def test_band_matches_the_draws(fit):
    x = fit.ppf(np.linspace(0.05, 0.95, 19))
    lower, upper = fit.band(x, 0.8)
    draws = fit.draws(3000, 0).pdf(x)
    # The band is widened a little for small samples, and never narrowed.
    inside = np.mean((lower <= draws) & (draws <= upper))
    assert 0.78 < inside < (0.83 if fit.size >= 200 else 0.87)


@given(
    name=st.sampled_from(sorted(TARGETS)),
    n=st.sampled_from([12, 80, 700]),
    unit=st.sampled_from([-1e5, -1.0, 0.003, 7.0]),
    offset=st.floats(-100, 100),
)
def test_any_affine_map_and_order(name, n, unit, offset):
    target = TARGETS[name]
    x, points = target.sample(n, 0), target.ppf([0.1, 0.3, 0.5, 0.9])
    ends = [None if end is None else end * unit + offset for end in target.bounds]
    mapped = pmf.fit(x[::-1] * unit + offset, ends[:: int(np.sign(unit))])
    expected = pmf.fit(x, target.bounds).pdf(points)
    assert_allclose(mapped.pdf(points * unit + offset) * abs(unit), expected, rtol=1e-5)


@pytest.mark.parametrize("name", ["mw_claw", "lognormal", "student_t3", "trimodal"])
def test_doubling_the_resolution_changes_little(name):
    target = TARGETS[name]
    fits = [
        pmf.fit(target.sample(3000, 9), target.bounds, resolution=r) for r in (1, 2)
    ]
    points = target.ppf(np.linspace(0.001, 0.999, 999))
    change = np.mean((np.sqrt(fits[0].pdf(points) / fits[1].pdf(points)) - 1) ** 2) / 2
    assert fits[1].knots.size > 1.7 * fits[0].knots.size
    assert change < 0.1 * 2 / (8 * 3000)  # A tenth of the error of a two-parameter fit.


@pytest.mark.parametrize("order", [1, 2, 3])
@pytest.mark.parametrize("periodic", [False, True])
@pytest.mark.parametrize("n", [20, 3000])
def test_all_fixed_is_the_papers_model(order, periodic, n):
    x, grid = (
        3 + 2 * np.random.default_rng(0).beta(2, 3, n),
        pmf.Grid(3, 5, 50_000, periodic),
    )
    fit = pmf.fit(x, (3, 5), periodic=periodic, order=order, ell=0.4, warp=None)
    saddle = pmf.saddle(grid.counts(x), grid, 0.4, order)
    assert_allclose(fit.pdf(grid.centers), saddle.density, rtol=5e-3)
    assert fit.log_evidence == pytest.approx(saddle.log_evidence(), abs=0.05)


def test_a_free_ell_has_the_default_hyperprior():
    x, grid = np.random.default_rng(0).beta(2, 3, 200), pmf.Grid(0, 1, 4096)
    table = pmf.fit(x, (0, 1), order=2, warp=None).evidence()
    scan = pmf.scan(grid.counts(x), grid, 2)
    mean = float((table["weight"] * np.log(table["ell"])).sum())
    assert mean == pytest.approx(scan.weights @ np.log(scan.ells), abs=0.02)
