"""The curve, and each draw, must agree with the nonparametric estimate."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx
from scipy import stats

import pmfield as pmf

rng = np.random.default_rng


def censor_at(t, stop):
    return pmf.Intervals(np.minimum(t, stop), np.where(t <= stop, t, np.inf))


def fit_kaplan_meier(t, stop):
    data = stats.CensoredData.right_censored(np.minimum(t, stop), t > stop)
    return stats.ecdf(data).sf.evaluate


def test_most_never_fail():
    t = np.where(rng(1).random(20_000) < 0.7, np.inf, rng(2).weibull(1.5, 20_000))
    assert pmf.fit(censor_at(t, 5), (0, None)).sf(2) == approx(np.mean(t > 2), abs=0.01)


def test_rare_failures():
    t, stop = 190_000 * rng(3).weibull(1.1, 30_000), rng(4).uniform(100, 5000, 30_000)
    fit, seen = (
        pmf.fit(censor_at(t, stop), (0, None)),
        1 - fit_kaplan_meier(t, stop)(3000),
    )
    assert [fit.cdf(3000), fit.probability(None, 3000).mean] == approx(
        [seen, seen], rel=0.15
    )


def test_full_open_top_bin():
    bins = pmf.Intervals([0, 1, 2, 3, 4, 5], [1, 2, 3, 4, 5, np.inf])
    fit = pmf.fit(bins, (0, None), counts=[300, 150, 30, 5, 1, 500])
    assert fit.sf(5) == approx(0.507, abs=0.025)


def test_cluster_one_bin_wide():
    x = np.round(np.r_[rng(1).normal(-4, 1.2, 6000), rng(2).normal(3.3, 0.2, 12_000)])
    assert pmf.fit(x).cdf(0) == approx(1 / 3, abs=0.01)


def draw_random_mixture(generator, n):
    """Up to four clusters, whose widths and locations span decades."""
    component = generator.choice(
        k := generator.integers(1, 5), n, p=generator.dirichlet(np.ones(k))
    )
    locations, widths = (
        np.exp(generator.normal(0, 1.5, k)),
        np.exp(generator.normal(-1, 1, k)),
    )
    return locations[component] * np.exp(
        widths[component].clip(0, 1.5) * generator.logistic(size=n) / 2
    )


def compute_turnbull_cdf(lower, upper, points):
    """The self-consistent estimate of the cdf, by EM on the gaps between all ends."""
    (lower, upper), counts = np.unique([lower, upper], axis=1, return_counts=True)
    ends = np.unique([lower, upper])
    contains = (lower[:, None] <= ends[:-1]) & (ends[1:] <= upper[:, None])
    masses = np.full(ends.size - 1, 1 / (ends.size - 1))
    for _ in range(2000):
        masses *= counts / (contains @ masses) @ contains / counts.sum()
    return np.r_[0, masses.cumsum()][np.searchsorted(ends, points)]


def observe_sample(kind, generator, n):
    """The arguments of `fit`, some points, and the data's own cdf there."""
    x = draw_random_mixture(generator, n)
    points = np.quantile(x, np.sort(generator.uniform(0.02, 0.98, 7)))
    if kind == "exact":
        return {"x": x}, points, stats.ecdf(x).cdf.evaluate(points)
    if kind == "timeout":
        return (
            {"x": censor_at(x, points[2])},
            points[:3],
            stats.ecdf(x).cdf.evaluate(points[:3]),
        )
    if kind == "detection limit":
        data = pmf.Intervals(
            np.where(x < points[4], -np.inf, x), np.maximum(x, points[4])
        )
        return {"x": data}, points[4:], stats.ecdf(x).cdf.evaluate(points[4:])
    if kind == "censored":
        stop = 2 * generator.choice(x, n)
        return (
            {"x": censor_at(x, stop)},
            points[:4],
            1 - fit_kaplan_meier(x, stop)(points[:4]),
        )
    edges = np.r_[0, points, np.inf]
    if kind == "bins":
        counts = np.histogram(x, edges)[0]
        data = {"x": pmf.Intervals(edges[:-1], edges[1:]), "counts": counts}
        return data, points, counts.cumsum()[:-1] / n
    # Each unit is seen at a random half of the visits.
    visits = np.where(
        np.c_[np.ones(n), generator.random((n, 7)) < 0.5, np.ones(n)], edges, np.nan
    )
    lower = np.nanmax(np.where(visits <= x[:, None], visits, np.nan), axis=1)
    upper = np.nanmin(np.where(visits > x[:, None], visits, np.nan), axis=1)
    return (
        {"x": pmf.Intervals(lower, upper)},
        points,
        compute_turnbull_cdf(lower, upper, points),
    )


KINDS = ["exact", "timeout", "detection limit", "censored", "bins", "visits"]


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=6)
@given(
    seed=st.integers(0, 10**6), n=st.sampled_from([300, 20_000]), bounded=st.booleans()
)
def test_random_mixtures(kind, seed, n, bounded):
    data, points, expected = observe_sample(kind, rng(seed), n)
    fit = pmf.fit(**data, bounds=(0, None) if bounded else None)
    assert np.abs(fit.cdf(points) - expected).max() < 1.5 / np.sqrt(n)
    draws = fit.draws(20, 0).summary(lambda density: density.cdf(points)).draws
    assert np.abs(draws - expected).max() < 3.5 / np.sqrt(n)


def test_truncated_rows_against_the_product_limit():
    generator = rng(0)
    x, entry = (
        draw_random_mixture(generator, 8000),
        0.5 * draw_random_mixture(generator, 8000) * generator.integers(2, size=8000),
    )
    x, entry = np.sort(x[x > entry]), entry[x > entry][np.argsort(x[x > entry])]
    at_risk = np.searchsorted(np.sort(entry), x) - np.arange(x.size)
    fit = pmf.fit(x, (0, None), truncation=(entry, None))
    assert np.abs(fit.sf(x) - np.cumprod(1 - 1 / at_risk)).max() < 0.02
