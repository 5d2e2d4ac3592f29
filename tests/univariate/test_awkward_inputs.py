"""Inputs that break other estimators, each with its right answer."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import stats

import pmfield as pmf

Z = np.random.default_rng(0).normal(size=200)
Z.flags.writeable = False
POINTS = np.linspace(-3, 3, 25)


@pytest.fixture
def rng():
    return np.random.default_rng(1)


@pytest.fixture(scope="module")
def baseline():
    return pmf.fit(Z)


def band_covers(fit, x, truth):
    lower, upper = fit.band(x, 0.95)
    return np.all((lower <= truth) & (truth <= upper))


def count_peaks(fit):
    fit = fit.smooth
    heights = fit.pdf(fit.ppf(np.linspace(0.002, 0.998, 2000)))
    return np.count_nonzero(
        (heights[1:-1] > heights[:-2]) & (heights[1:-1] > heights[2:])
    )


def test_normal_sample_has_one_mode(baseline):
    assert count_peaks(baseline) == 1
    assert band_covers(baseline, 0, 0.399)
    lower, upper = baseline.entropy().interval(0.95)
    assert lower < 1.419 < upper


@pytest.mark.parametrize(
    ("unit", "offset"),
    [(1e-12, 0), (1e12, 0), (1, 1.7e9), (-1, 0), (1e-200, 0), (1e200, 0)],
)
def test_fit_is_equivariant_under_affine_maps(baseline, unit, offset):
    fit = pmf.fit(Z * unit + offset)
    assert_allclose(
        fit.pdf(POINTS * unit + offset) * abs(unit), baseline.pdf(POINTS), rtol=1e-5
    )
    assert fit.log_evidence + 200 * np.log(abs(unit)) == pytest.approx(
        baseline.log_evidence, abs=1e-4
    )
    assert fit.entropy().mean - np.log(abs(unit)) == pytest.approx(
        baseline.entropy().mean, abs=0.01
    )


@pytest.mark.parametrize(
    "container",
    [
        Z.tolist(),
        tuple(Z[::-1]),
        Z[:, None],
        pd.Series(Z, index=np.arange(200)[::-1]),
        pd.Series(Z, dtype="Float64"),
        pd.DataFrame({"z": Z}),
        xr.DataArray(Z),
        Z.astype(">f8"),
        Z.astype(object),
        Z.astype(np.float32),
        np.ma.masked_equal(np.r_[Z, [-999] * 5], -999),
        np.ma.masked_invalid(np.r_[np.nan, Z]),
        pmf.Intervals(Z, Z),
    ],
    ids=lambda container: type(container).__name__,
)
def test_every_container_gives_the_same_fit(baseline, container):
    assert_allclose(pmf.fit(container).pdf(POINTS), baseline.pdf(POINTS), rtol=1e-5)


@pytest.mark.parametrize("dtype", [np.uint8, np.int64])
def test_integers_equal_floats(rng, dtype):
    x = rng.integers(100, 250, 300)
    assert_allclose(pmf.fit(x.astype(dtype)).logs, pmf.fit(x.astype(float)).logs)


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (np.r_[Z, [np.nan] * 3], {}, "3 of 203 values are NaN"),
        (np.r_[Z, np.inf], {}, "1 of 201 values are infinite"),
        (
            pd.Series([1.0, None, 3.0], dtype="Float64"),
            {},
            "1 of 3 values are NaN or missing",
        ),
        (np.r_[np.tile(Z, 1000), np.nan], {}, "1 of 200001 values are NaN"),
        (Z.reshape(100, 2), {}, r"shape \(100, 2\)"),
        (Z[:0], {}, "no data"),
        ([3.0], {}, "All 1 values equal 3"),
        (Z, {"ties": "some"}, "ties must be one of"),
        (
            np.r_[np.linspace(0, 1, 97), 1.2, 1.5, -0.1],
            {"bounds": (0, 1)},
            "3 of 100 values lie outside",
        ),
        (Z, {"weights": np.r_[-50, np.ones(199)]}, "1 of 200 weights are negative"),
        (Z, {"counts": np.ones(3)}, "3 counts for 200 rows"),
        (Z, {"noise": -1}, "200 of 200 noise values are negative"),
        (Z, {"truncation": (-2, None)}, "5 of 200 rows"),
        (Z, {"periodic": True}, "two finite bounds"),
        (Z, {"bounds": (1, 0)}, "lower < upper"),
        (Z, {"bounds": (-1e300, 1e300)}, "None for no bound"),
        (Z, {"order": 4}, "order must be"),
        (Z, {"ell": -1}, "ell must be positive"),
        (Z, {"warp": "log"}, "needs a bound"),
        (Z, {"warp": "cube"}, "warp must be"),
        (Z, {"reference": stats.expon()}, "reference density is 0"),
        (
            pmf.Intervals([0, 2, 5], [1, 1, 4]),
            {},
            "2 of 3 intervals have lower > upper",
        ),
        (pmf.Intervals([0, np.nan], [1, 2]), {}, "1 of 2 intervals have a NaN"),
        (pd.date_range("2020", periods=9), {"bounds": (0, None)}, "must be dates"),
        (Z, {"events": np.arange(200)}, "198 of 200 events are neither"),
        (pd.Series(Z), {"weights": pd.Series(Z**2)[3:]}, "3 of 200 rows have no label"),
        (["1", "2"], {}, "real numbers"),
        (np.broadcast_to(1.0, 10**9), {"noise": 1}, "past the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_errors_name_the_cause(x, options, message):
    with pytest.raises(ValueError, match=message):
        pmf.fit(x, **options)


def test_two_points_give_a_wide_band():
    lower, upper = pmf.fit(Z[:2], bounds=(-5, 5)).band([0, 2])
    assert np.all(upper > 10 * lower)
    assert upper[1] > 0.03


def test_outlier_leaves_the_bulk_unchanged():
    fit = pmf.fit(np.r_[Z, 1e6])
    assert fit.pdf(0) == pytest.approx(0.397, rel=0.1)
    assert fit.logpdf(1e6) > -30


def test_cauchy_sample_keeps_its_center(rng):
    fit = pmf.fit(rng.standard_cauchy(1000))
    assert band_covers(fit, 0, 0.318)
    assert fit.cdf(1) - fit.cdf(-1) == pytest.approx(0.5, abs=0.03)


@pytest.mark.parametrize("bounds", [(0, None), None])
def test_lognormal_sample_over_six_decades(rng, bounds):
    fit = pmf.fit(rng.lognormal(0, 3, 500), bounds)
    assert fit.cdf(1) == pytest.approx(0.5, abs=0.03)
    assert fit.pdf(1) == pytest.approx(0.133, rel=0.15)


def test_distant_modes_keep_their_masses(rng):
    fit = pmf.fit(np.r_[Z, 1000 + rng.normal(size=200)])
    assert fit.cdf(500) == pytest.approx(0.5, abs=0.01)
    assert band_covers(fit, [0, 1000], 0.2)


def test_band_covers_narrow_peak(rng):
    assert band_covers(
        pmf.fit(np.r_[rng.normal(size=900), rng.normal(1, 0.01, 100)]), 1, 4.2
    )


def test_density_keeps_its_height_at_a_bound(rng):
    fit = pmf.fit(rng.exponential(size=500), (0, 10))
    assert band_covers(fit, [0, 0.1], np.exp([0, -0.1]))
    assert fit.pdf(0) == pytest.approx(1, abs=0.1)
    assert fit.pdf(-1e-9) == fit.cdf(0) == fit.sf(10) == 0


def test_density_rises_at_singular_bounds(rng):
    fit = pmf.fit(rng.beta(0.5, 0.5, 500), (0, 1))
    assert np.all(np.isfinite(fit.pdf([0, 1])) & (fit.pdf([0, 1]) > 10))
    assert fit.cdf(0.01) == pytest.approx(0.064, abs=0.02)


def test_points_on_the_bounds(rng):
    fit = pmf.fit(np.r_[0, rng.random(98), 1], (0, 1))
    assert fit.size == 100
    assert_allclose(fit.pdf([0, 0.5, 1]), 1, atol=0.25)


def test_periodic_fit_wraps_values(rng):
    angles = rng.vonmises(0, 4, 300)
    fit, unwrapped = (
        pmf.fit(x, (0, 2 * np.pi), periodic=True)
        for x in (angles % (2 * np.pi), angles)
    )
    assert_allclose(unwrapped.pdf(POINTS), fit.pdf(POINTS), rtol=1e-5)
    assert fit.pdf(0) == fit.pdf(2 * np.pi)
    assert band_covers(fit, 0, 0.769)
    assert fit.modes().probabilities[1] > 0.8
    mean = fit.moments()["mean"]
    lower, upper = mean.interval(0.99)
    assert abs(np.sin(mean.mean)) < 0.08
    assert lower < mean.mean < upper < lower + 0.3
    mirrored = pmf.fit(-angles, (0, 2 * np.pi), periodic=True)
    assert_allclose(mirrored.pdf(-POINTS), fit.pdf(POINTS), rtol=1e-5)
    rotated = pmf.fit(np.degrees(angles) + 100, (-180, 180), periodic=True)
    assert_allclose(
        rotated.pdf(np.degrees(POINTS) + 100) * 180 / np.pi, fit.pdf(POINTS), rtol=5e-3
    )


@pytest.mark.parametrize("n", [100, 5000, 2 * 10**6])
@pytest.mark.parametrize("step", [0.003, 0.1, 1, 2.5])
def test_rounding_gives_no_spurious_modes(rng, n, step):
    fit = pmf.fit((rng.normal(0, 2, n) / step).round() * step + 0.37)
    assert count_peaks(fit) == 1
    assert fit.pdf(0.37) == pytest.approx(0.1995, rel=0.002 + 4 / np.sqrt(n))
    assert fit.smooth.std() == pytest.approx(2, rel=0.002 + 3 / np.sqrt(n))
    if step * n > 5:
        assert fit.step == pytest.approx(step)


def test_uneven_rounding_gives_no_spurious_modes(rng):
    x = rng.gamma(9, 2, 20_000)
    assert count_peaks(pmf.fit(np.log(x.round()))) == 1
    assert count_peaks(pmf.fit([float(f"{value:.2g}") for value in x / 2])) == 1


@pytest.mark.parametrize("n", [1000, 10**6])
def test_small_integers_give_no_spurious_modes(rng, n):
    assert_allclose(
        pmf.fit(rng.integers(1, 7, n)).pdf(np.linspace(0.9, 6.1, 50)), 1 / 6, rtol=0.15
    )
    assert count_peaks(pmf.fit(rng.binomial(10, 0.25, n))) == 1


def test_rounding_with_roundoff_exact_values_or_a_sharp_mode(rng):
    x = rng.normal(0, 2, 5000).round(1)
    start = 1e6 * rng.random(5000)
    for values in ((start + x) - start, np.r_[x, rng.normal(size=9)]):
        fit = pmf.fit(values)
        assert (count_peaks(fit), fit.step) == (1, pytest.approx(0.1))
    assert pmf.fit(rng.standard_cauchy(10**5).round()).pdf(0) == pytest.approx(
        0.318, rel=0.02
    )


def test_many_heaps_in_a_large_sample(rng):
    x = rng.normal(size=200_000)
    x[::3] = x[::3].round(1)
    points = np.linspace(-2, 2, 401)
    assert_allclose(pmf.fit(x).smooth.pdf(points), stats.norm.pdf(points), rtol=0.03)


def test_values_at_the_resolution_of_floats(rng):
    assert pmf.fit(rng.normal(size=10**6) + 1e12).pdf(1e12) == pytest.approx(
        0.399, rel=0.01
    )


def test_heaping_gives_no_spurious_peaks(rng):
    x = rng.gamma(9, 4, 20_000)
    steps = rng.choice([1, 5, 10], 20_000, p=[0.7, 0.2, 0.1])
    fit = pmf.fit((x / steps).round() * steps, (0, None)).smooth
    assert count_peaks(fit) == 1
    assert_allclose(
        fit.pdf([20, 30, 33, 45]), stats.gamma(9, 0, 4).pdf([20, 30, 33, 45]), rtol=0.06
    )
    small_sample = rng.normal(3, 1, 300)
    small_sample[:80] = small_sample[:80].round()
    assert pmf.fit(small_sample).smooth.pdf([2, 3, 4]).max() < 0.5


def test_counts_and_weights_are_distinct(baseline):
    amounts = np.full(200, 50)
    counted = pmf.fit(Z, counts=amounts)
    assert_allclose(
        counted.pdf(POINTS), pmf.fit(np.repeat(Z, 50)).pdf(POINTS), rtol=1e-5
    )
    assert_allclose(
        pmf.fit(Z, weights=amounts).band(POINTS), baseline.band(POINTS), rtol=1e-5
    )
    # Exact repeats of continuous values are duplicates, unlike those of rounded values.
    assert counted.size == pytest.approx(200)
    rounded = Z.round()
    assert pmf.fit(rounded, counts=amounts).size == pytest.approx(10_000)
    assert pmf.fit(rounded, weights=amounts).size == pytest.approx(200)


def test_importance_weights(rng):
    x = rng.normal(0, 2, 3000)
    fit = pmf.fit(x, weights=stats.norm.pdf(x, 1) / stats.norm.pdf(x, 0, 2))
    assert fit.size < 2000
    assert (fit.mean(), fit.std()) == pytest.approx((1, 1), abs=0.07)


def test_censoring_widens_the_band(rng):
    x = rng.exponential(size=500)
    fit = pmf.fit(
        pmf.Intervals(np.minimum(x, 1.5), np.where(x > 1.5, np.inf, x)), (0, None)
    )
    lower, upper = fit.probability(1.5, None).interval(0.95)
    assert lower < 0.223 < upper
    assert np.all(np.diff(fit.pdf(np.linspace(0.5, 4, 50))) < 0)
    lower, upper = fit.band([1, 3])
    assert upper[0] / lower[0] < 1.5 < 3 < upper[1] / lower[1]
    assert "above 1.5 is not identified" in repr(fit)


def test_noise_is_deconvolved(rng):
    x = rng.choice([-1, 1], 2000) + rng.normal(0, 0.3, 2000) + rng.normal(0, 0.8, 2000)
    fit = pmf.fit(x, noise=0.8)
    assert count_peaks(fit) == 2
    assert fit.pdf(0) < 0.1
    assert band_covers(fit, 1, 0.665)


def test_divergence_covers_the_true_value(baseline, rng):
    divergence = pmf.kl_divergence(baseline, pmf.fit(rng.normal(1, 1, 200)))
    lower, upper = divergence.interval(0.95)
    assert 0.2 < lower < 0.5 < upper < 1.1


def test_log_density_is_finite_and_decreasing_in_the_tails(baseline):
    far = np.r_[np.linspace(3, 60, 500), np.geomspace(61, 1e308, 300)]
    for side in (far, -far):
        logs = baseline.logpdf(side)
        assert np.isfinite(logs).all()
        assert np.all(np.diff(logs) < 0)


def test_million_values_give_an_accurate_density(rng):
    assert pmf.fit(rng.normal(size=10**6)).pdf(0) == pytest.approx(0.399, rel=0.01)
