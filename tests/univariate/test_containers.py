"""`fit` with labelled, lazy, dated and incomplete columns, and in scikit-learn."""

import pickle

import dask.array as da
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.random import default_rng
from numpy.testing import assert_allclose
from pytest import approx
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import cross_val_score

import pmfield as pmf
from pmfield.sklearn import FieldDensityEstimator

X = default_rng(0).gamma(3, size=400)


def test_series_are_aligned_by_index():
    x, shuffled = pd.Series(X), pd.Series(X).sort_values()
    assert_allclose(pmf.fit(shuffled, weights=x**2).logs, pmf.fit(X, weights=X**2).logs)
    by_label = pmf.fit(
        pmf.Intervals(shuffled, x + 0.01), truncation=(x / 2, None), order=2
    )
    by_position = pmf.fit(pmf.Intervals(X, X + 0.01), truncation=(X / 2, None), order=2)
    assert by_label.pdf(2) == approx(by_position.pdf(2))


def test_mask_of_dask_array_excludes_rows():
    x = da.ma.masked_equal(da.from_array(np.r_[X, [-999] * 20], 100), -999)
    assert pmf.fit(x, weights=np.ones(420)).mean() == approx(pmf.fit(X).mean())


def test_a_lazy_array_that_changes_is_refused():
    x = da.zeros(10**5, chunks=10**4).map_blocks(
        lambda b: default_rng().normal(size=b.size) * default_rng().lognormal(0, 3),
        dtype=float,
    )
    with pytest.raises(ValueError, match="changed while they were read"):
        for _ in range(20):
            pmf.fit(x)


def test_missing_values_are_left_out_on_request():
    x = np.r_[X, np.nan, 1.0]
    weights = np.r_[np.ones(401), np.nan]
    fit = pmf.fit(x, weights=weights, missing="omit")
    assert fit.notes == ["2 rows with missing values were left out."]
    assert_allclose(fit.logs, pmf.fit(X).logs)
    assert_allclose(pmf.fit(x[:-1], missing="omit").logs, fit.logs)


def test_events_equal_open_intervals():
    events = default_rng(1).random(400) < 0.7
    fit = pmf.fit(X, events=events, order=2)
    assert_allclose(
        fit.logs, pmf.fit(pmf.Intervals(X, np.where(events, X, np.inf)), order=2).logs
    )


@pytest.mark.parametrize("zone", [None, "Asia/Tokyo"])
def test_dated_fit_matches_numeric_fit(zone, tmp_path):
    start = pd.Timestamp("2020-03-01", tz=zone)
    dates = pd.Series(start + pd.to_timedelta(X, "D"), name="due")
    pmf.fit(dates, (start, None)).save(tmp_path / "fit.nc")
    fit = pickle.loads(pickle.dumps(pmf.load(tmp_path / "fit.nc")))
    numeric = pmf.fit(X, (0, None))
    assert fit.cdf(np.datetime64("2020-03-04")) == approx(numeric.cdf(3), abs=1e-4)
    assert (fit.ppf(0.5) - start) / pd.Timedelta("1D") == approx(
        numeric.median(), abs=1e-3
    )
    lower, upper = fit.quantile(0.5).interval()
    assert lower < fit.median() < upper
    assert fit.std() / np.timedelta64(1, "D") == approx(numeric.std(), rel=1e-3)
    assert "The median is 2020-03-03" in repr(fit)
    figure, ax = plt.subplots()
    assert fit.plot(ax).get_xlabel() == "due"
    assert "Mar" in [label.get_text() for label in ax.get_xticklabels()]
    plt.close(figure)
    with pytest.raises(ValueError, match="must be dates"):
        fit.cdf(3)


def test_duration_fit_matches_numeric_fit():
    fit = pmf.fit((X * 3.6e9).astype("m8[us]"))
    assert fit.sf(np.timedelta64(3, "h")) == approx(pmf.fit(X).sf(3), abs=1e-4)
    assert fit.rvs(3, random_state=0).dtype.kind == "m"


def test_methods_follow_scipy_conventions():
    fit = pmf.fit(X - 3)
    assert fit.ppf(q=0.5) == approx(fit.median())
    assert fit.expect() == approx(fit.mean())
    assert fit.expect(lambda x: 1.0, lb=0) == approx(fit.sf(0))
    assert fit.expect(ub=0, conditional=True) * fit.cdf(0) + fit.expect(lb=0) == approx(
        fit.mean()
    )
    with pytest.raises(ValueError, match="1 of 1 confidence"):
        fit.interval(95)


def test_estimates_do_arithmetic_draw_by_draw():
    quartiles = pmf.fit(X).quantile([0.25, 0.75])
    median = pmf.fit(X).quantile(0.5)
    assert_allclose(
        (2 * quartiles - median).draws, 2 * quartiles.draws - median.draws[:, None]
    )
    assert float(median > median.median) == approx(0.5, abs=0.01)
    assert f"{np.log(median):.1f}" == "{:.1f} (90%: {:.1f} to {:.1f})".format(
        *np.log([median.mean, *median.interval()])
    )
    assert len(repr(quartiles).splitlines()) == 3


@pytest.mark.parametrize("kind", ["cdf", "sf", "hazard"])
def test_plot_kinds_draw_their_functions(kind):
    fit = pmf.fit(
        pd.Series(X, name=r"cost in $ \or $"), events=default_rng(1).random(400) < 0.7
    )
    figure, ax = plt.subplots()
    x, y = fit.plot(ax, kind=kind).lines[0].get_data()
    assert_allclose(
        y, fit.pdf(x) / fit.sf(x) if kind == "hazard" else getattr(fit, kind)(x)
    )
    if kind != "hazard":  # The Kaplan-Meier curve lies close beside it.
        steps, heights = ax.lines[1].get_data()
        assert np.abs(heights - getattr(fit, kind)(steps)).max() < 0.06
    figure.canvas.draw()  # The name would fail here, if it were parsed as mathtext.
    plt.close(figure)


def test_wide_range_gets_log_axis():
    figure, ax = plt.subplots()
    x, y = pmf.fit(default_rng(0).lognormal(0, 3, 300)).plot(ax).lines[0].get_data()
    assert ax.get_xscale() == "log"
    assert np.trapezoid(y, np.log(x)) == approx(1, abs=0.03)
    plt.close(figure)


@pytest.mark.parametrize("columns", [1, 2])
def test_estimator_follows_scikit_learn_conventions(columns):
    points = default_rng(0).normal(size=(600, columns))
    estimator = FieldDensityEstimator()
    with pytest.raises(NotFittedError):
        clone(estimator).sample()
    assert cross_val_score(estimator, points, cv=2).mean() / 300 == approx(
        -1.419 * columns, rel=0.05
    )
    assert estimator.fit(points).sample(5, 0).shape == (5, columns)
    with pytest.raises(ValueError, match="features"):
        estimator.score_samples(np.zeros((2, 3)))
