"""What the plots show. Their appearance is not tested."""

import matplotlib.dates
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from pytest import approx

import pmfield as pmf

RNG = np.random.default_rng(0)
X = RNG.gamma(4, size=300)
DECADES = RNG.lognormal(0, 2.5, 300)
LABELS = np.arange(300) % 2


@pytest.fixture
def ax():
    return Figure().subplots()


def integrate_line(line, log=False):
    x, y = line.get_data()
    return np.trapezoid(y, np.log(x) if log else x)


def test_truncated_data_are_shown_within_their_limits(ax):
    fit = pmf.fit(X[X > 3], (0, None), truncation=(3, None), order=2)
    (line,) = fit.plot(ax).lines
    assert (line.get_xdata()[0], integrate_line(line)) == approx((3, 1), abs=0.01)
    assert ax.get_ylabel() == "density, from 3"
    median = float(repr(fit).split("median is ")[1].split(",")[0])
    assert median == approx(np.median(X[X > 3]), rel=0.05)


def test_zeros_are_drawn_left_of_a_log_axis(ax):
    fit = pmf.fit(np.where(X > 4, DECADES, 0), (0, None))
    assert integrate_line(fit.plot(ax).lines[0], log=True) == approx(
        np.mean(X > 4), abs=0.02
    )
    ((position, _),) = ax.collections[2].get_offsets()
    assert ax.get_xlim()[0] < position < DECADES[X > 4].min()
    assert ax.texts[0].get_text() == "at 0"


def test_many_small_heaps_are_merged_into_the_curve(ax):
    x = RNG.normal(100, 20, 2000)
    fit = pmf.fit(np.where(RNG.random(2000) < 0.5, x.round(), 2 * (x / 2).round()))
    assert fit.atoms.masses.sum() > 0.3
    assert integrate_line(fit.plot(ax).lines[0]) == approx(1, abs=0.01)


def test_counts_get_stems_over_their_frequencies(ax):
    counts = RNG.poisson(3, 300)
    fit = pmf.fit(counts, (0, None))
    values, heights = fit.plot(ax).collections[1].get_offsets().T
    assert np.asarray(heights) == approx(fit.pmf(values))
    assert ax.containers[-1].datavalues == approx(np.bincount(counts) / 300)


def test_stems_over_a_density_get_their_own_scale(ax):
    pmf.fit(5 * X.round()).plot(pmf.fit(5 * X).plot(ax))
    assert ax.get_ylabel() == "density"
    assert ax.child_axes[0].get_ylabel() == "probability (stems)"


def test_values_out_of_view_are_counted_over_all_fits(ax):
    for shift in (0, 1):
        pmf.fit(np.r_[X - 4 + shift, 500, 600]).plot(ax)
    assert [text.get_text() for text in ax.texts] == ["4 values out of view"]
    ax.clear()
    assert not pmf.fit(X).plot(ax).texts


def test_durations_are_ticked_in_their_own_unit(ax):
    pmf.fit(pd.Series(pd.to_timedelta(X, "min"), name="wait")).plot(ax)
    ax.figure.draw_without_rendering()
    assert (ax.get_xlabel(), ax.get_ylabel()) == (
        "wait (minutes)",
        "density per minute",
    )
    for label in ax.get_xticklabels()[1:]:
        assert float(label.get_text()) == approx(label.get_position()[0] * 1440)


def test_groups_and_covariates_that_span_decades(ax):
    lines = pmf.fit_groups(DECADES, LABELS, (0, None)).plot(ax).lines
    assert [integrate_line(line, log=True) for line in lines] == approx(
        [1, 1], abs=0.02
    )
    ax = pmf.fit_conditional(X * DECADES, DECADES, (0, None)).plot(Figure().subplots())
    assert (ax.get_xscale(), ax.get_yscale()) == ("log", "log")
    rain = pmf.fit_groups(np.where(X > 4, DECADES.round(1), 0), LABELS, (0, None))
    assert rain.plot(Figure().subplots()).get_xscale() == "linear"


def test_survival_by_group_lies_over_kaplan_meier(ax):
    groups = pmf.fit_groups((10 * X).round(), LABELS, (0, None), events=DECADES < 9)
    lines = groups.plot(ax, kind="sf").lines
    steps = [line for line in lines if line.get_drawstyle() == "steps-post"]
    for fit, line in zip(groups.values(), steps, strict=True):
        assert line.get_ydata() == approx(fit.sf(line.get_xdata()), abs=0.1)


def test_regions_on_log_axes_hold_their_probability_and_overlays_differ(ax):
    points = np.c_[DECADES, X * DECADES]
    pmf.fit_joint(points, [(0, None)] * 2).plot_contours(
        ax, prob=[0.8], band=None, numbers=False
    )
    edge = ax.collections[1].get_paths()[0].transformed(ax.transScale)
    assert edge.contains_points(np.log10(points)).mean() == approx(0.8, abs=0.06)
    count = len(ax.collections)
    pmf.fit_joint(9 * points, [(0, None)] * 2).plot_contours(ax, band=None)
    first, second = (ax.collections[k].get_edgecolor() for k in (1, count + 1))
    assert not np.array_equal(first[0], second[0])
    assert ax.get_autoscale_on() and ax.get_xlim()[1] > 9 * DECADES.max()


def test_the_cdf_of_counts_is_a_step_function(ax):
    fit = pmf.fit(X.round(), (0, None))
    x, y = fit.plot(ax, kind="cdf").lines[0].get_data()
    assert np.interp([2.01, 2.999, 3], x, y) == approx(fit.cdf([2, 2, 3]))


@pytest.mark.parametrize("kind", ["fit", "violin", "fan", "joint"])
def test_dates_follow_the_epoch_of_matplotlib(kind, ax, monkeypatch):
    monkeypatch.setattr(matplotlib.dates, "_epoch", "2000-01-01T00:00:00")
    dates = pd.Timestamp("2024-06-01") + pd.to_timedelta(X[:60], "D")
    axis = 1 if kind == "violin" else 0
    if kind == "fit":
        pmf.fit(dates[:30]).plot(pmf.fit(dates[30:]).plot(ax))
    elif kind == "violin":
        pmf.fit_groups(dates, LABELS[:60]).plot(ax, kind="violin")
    elif kind == "joint":
        ax = pmf.fit_joint({"t": dates, "x": X[60:120]}).plot(Figure()).axes[0]
    else:
        pmf.fit_conditional(X[60:120], dates).plot(ax)
    ax.autoscale_view()
    limits = ax.viewLim.get_points()[:, axis]
    assert limits == approx(matplotlib.dates.date2num(dates).mean(), abs=15)
    pixels = ax.lines[0].get_transform().transform(ax.lines[0].get_xydata())
    assert ax.bbox.contains(*pixels.mean(axis=0))


def test_curve_of_negligible_area_is_omitted(ax):
    fit = pmf.fit(np.repeat(X[:17], 100 * np.arange(1, 18)))
    assert 0 < 1 - fit.atoms.masses.sum() < 0.01
    (line,) = fit.plot(ax).lines
    assert (ax.get_ylabel(), ax.child_axes) == ("probability", [])
    assert not len(line.get_xdata())


def test_title_annotation_and_tick_labels_do_not_overlap():
    ax = Figure((4.5, 3)).subplots()
    pmf.fit(np.r_[1e4 * X, 5e6]).plot(ax, xlim=(0, 1.2e5))
    ax.set_title("A title that spans the whole width of the axes")
    ax.figure.draw_without_rendering()
    (annotation,) = ax.texts
    texts = ax.title, annotation, *ax.get_xticklabels()
    boxes = [text.get_window_extent() for text in texts]
    assert [box.count_overlaps(boxes) for box in boxes] == [1] * len(boxes)
