"""Every kind of column, through every run point, gives the answer of numeric arrays."""

import datetime
import pickle

import dask.array as da
import dask.dataframe as dd
import h5py
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from pytest import approx

import pmfield as pmf
from pmfield.sklearn import FieldDensityEstimator

RNG = np.random.default_rng(0)
ROW_COUNT = 150
T = RNG.uniform(0, 9, ROW_COUNT)
Y = RNG.gamma(4, 1 + T / 5)
WEIGHTS = RNG.uniform(0.5, 2, ROW_COUNT)
FRAME = pd.DataFrame(
    {"y": Y, "t": T, "w": WEIGHTS, "g": np.where(T > 4, "late", "early")}
)
DAY = pd.Timedelta("1D")


# Each of these four returns a fit and some of its answers.
def run_fit(y, t, **options):
    fit = pmf.fit(y, **options)
    return fit, fit.cdf([5, 9])


def run_fit_groups(y, t, **options):
    groups = pmf.fit_groups(y, np.arange(len(y)) % 2, **options)
    return groups, groups[1].cdf([5, 9])


def run_fit_conditional(y, t, **options):
    model = pmf.fit_conditional(y, t, **options)
    return model, model.cdf(7, [2, 6])


def run_fit_joint(y, t, **options):
    joint = pmf.fit_joint((y, t), **options)
    return joint, joint.pdf([[5, 2], [9, 6]])


for_each_entry_point = pytest.mark.parametrize(
    "run", [run_fit, run_fit_groups, run_fit_conditional, run_fit_joint]
)


def create_hdf5_dataset(values):
    file = h5py.File(f"{id(values)}", "w", driver="core", backing_store=False)
    return file.create_dataset("v", data=values)


CONTAINERS = [
    list,
    pl.Series,
    lambda v: pl.DataFrame({"v": v}),
    lambda v: pa.chunked_array([v[:9], v[9:]]),
    lambda v: pa.table({"v": v}),
    lambda v: pd.DataFrame({"v": v}, dtype="Float64"),
    lambda v: pd.Series(v, dtype="double[pyarrow]"),
    lambda v: xr.DataArray(v),
    lambda v: da.from_array(v, 40),
    lambda v: v[:, None],
    lambda v: dd.from_pandas(pd.Series(v), 2),
    create_hdf5_dataset,
]


@for_each_entry_point
def test_every_container_gives_the_same_fit(run):
    expected = run(Y, T, weights=WEIGHTS)[1]
    for convert in CONTAINERS:
        assert_allclose(
            run(convert(Y), convert(T), weights=convert(WEIGHTS))[1], expected
        )


@for_each_entry_point
def test_columns_are_matched_by_label(run):
    expected = run(Y, T, weights=WEIGHTS)[1]
    y, t, w = FRAME["y"], FRAME["t"].sort_values(), FRAME["w"].sort_values()
    for *columns, weights in (
        (y, t, w),
        (y.to_frame(), t, w.to_frame()),
        map(xr.DataArray, (y, t, w)),
    ):
        assert_allclose(run(*columns, weights=weights)[1], expected)
    with pytest.raises(
        ValueError, match="1 of 150 rows have no label among the weights"
    ):
        run(y, t, weights=w.rename({0: -1}))


@for_each_entry_point
def test_missing_and_masked_rows(run, tmp_path):
    expected = run(Y, T, weights=WEIGHTS)[1]
    y, t, w = [*Y, None, 1.0], np.r_[T, 1, 1], [*WEIGHTS, 1.0, None]
    for convert in (list, pl.Series, pa.array, lambda v: pd.array(v, "Float64")):
        fit, actual = run(convert(y), t, weights=convert(w), missing="omit")
        assert_allclose(actual, expected)
    fit.save(tmp_path / "fit.nc")
    for copy in (fit, pmf.load(tmp_path / "fit.nc"), pickle.loads(pickle.dumps(fit))):
        assert "2 rows with missing values were left out." in copy.notes
        assert "<li>2 rows with missing" in copy._repr_html_()
    with pytest.raises(ValueError, match=r'1 of 152 .* missing="omit"'):
        run(y, t)
    y, w = (np.ma.masked_invalid(np.array(v, float)) for v in (y, w))
    assert_allclose(run(y, t, weights=w)[1], expected)
    assert y.mask.sum() == w.mask.sum() == 1


@for_each_entry_point
def test_negative_weights_get_advice(run):
    with pytest.raises(ValueError, match=r"1 of 150 weights are negative.*background"):
        run(Y, T, weights=np.r_[-1, WEIGHTS[1:]])


@pytest.mark.parametrize("run", [run_fit, run_fit_groups, run_fit_conditional])
def test_events_are_aligned_and_checked(run):
    events = pd.Series(WEIGHTS < 1.7, dtype="boolean")
    expected = run(FRAME["y"], T, events=events.to_numpy(bool))[1]
    assert_allclose(run(FRAME["y"], T, events=events[::-1])[1], expected)
    assert (expected < run(Y, T)[1]).all()
    events[3] = pd.NA
    assert "1 row with" in run(Y, T, events=events, missing="omit")[0].notes[-1]
    with pytest.raises(ValueError, match="1 of 150 events are NaN"):
        run(Y, T, events=events)


@pytest.mark.parametrize(
    "convert",
    [
        pl.from_pandas,
        lambda f: pl.from_pandas(f).lazy(),
        pa.table,
        dict,
        lambda f: f.to_records(),
    ],
)
def test_every_table_gives_the_same_fit(convert):
    groups = pmf.fit_groups("y", "g", data=convert(FRAME), weights="w")
    assert groups["late"].mean() == approx(
        pmf.fit_groups(Y, FRAME["g"], weights=WEIGHTS)["late"].mean()
    )
    joint = pmf.fit_joint(convert(FRAME), columns=["y", "t"])
    assert_allclose(joint.pdf(convert(FRAME[["t", "y"]])), joint.pdf(np.c_[Y, T]))


def test_a_conditional_density_matches_its_arguments_by_label():
    model = pmf.fit_conditional(Y, T)
    assert_allclose(model.pdf(FRAME["y"], FRAME["t"][::-1]), model.pdf(Y, T))


def test_points_in_an_hdf5_dataset():
    assert pmf.fit_joint(create_hdf5_dataset(np.c_[Y, T])).size == ROW_COUNT


def test_labels_may_be_missing_and_keep_their_order():
    labels = pl.Series([None, *FRAME["g"][1:]], dtype=pl.Enum(["late", "early"]))
    groups = pmf.fit_groups(Y, labels, missing="omit")
    assert (list(groups), groups.size) == (["late", "early"], ROW_COUNT - 1)


def test_chains_with_missing_draws_or_transposed_weights():
    x = xr.DataArray(RNG.normal(size=(2, 300)).cumsum(axis=1), dims=["chain", "draw"])
    weights = np.exp(x / 50)
    assert pmf.fit(x, weights=weights.T).mean() == pmf.fit(x, weights=weights).mean()
    notes = pmf.fit(x.where(x != x[0, 5]), missing="omit").notes
    assert "not independent" in notes[0] and "1 row with" in notes[1]


START = pd.Timestamp("2021-03-22", tz="Europe/Berlin")  # The clocks change on the 28th.
DATES = pd.Series(START + Y * DAY, name="due").dt.as_unit("us")


@pytest.mark.parametrize(
    "convert",
    [
        list,
        pl.from_pandas,
        pa.array,
        pd.Series.to_frame,
        lambda v: v.astype(pd.ArrowDtype(pa.timestamp("us", "Europe/Berlin"))),
        lambda v: v.dt.tz_convert("dateutil/Europe/Berlin"),
        lambda v: v.dt.tz_convert(datetime.timezone(datetime.timedelta(hours=2))),
    ],
)
def test_dates_keep_their_instant_and_their_zone(convert):
    median = pmf.fit(convert(DATES)).median()
    assert (median - START) / DAY == approx(pmf.fit(Y).median(), abs=1e-4)
    assert median.utcoffset() == datetime.timedelta(hours=2)


@pytest.fixture(params=[START, 0 * DAY], ids=["dates", "durations"])
def start(request):
    yield request.param
    plt.close("all")


def save_and_reload(result, tmp_path):
    result.save(tmp_path / "result.nc")
    return pickle.loads(pickle.dumps(pmf.load(tmp_path / "result.nc")))


def approx_days(value, start):
    return approx((value - start) / DAY, rel=1e-3)


def has_time_labels(axis, start):
    axis.figure.canvas.draw()
    ticks = " ".join(label.get_text() for label in axis.get_ticklabels())
    return "Apr" in ticks if start is START else "days" in axis.get_label_text()


def test_answers_of_a_dated_fit(start, tmp_path):
    fit = save_and_reload(pmf.fit(start + Y * DAY), tmp_path)
    numeric = pmf.fit(Y)
    assert approx_days(fit.expect(), start) == numeric.mean()
    assert fit.expect(lambda x: 1, lb=start + 5 * DAY) == approx(
        numeric.sf(5), rel=1e-3
    )
    modes = fit.modes().within(start, start + 9 * DAY)
    assert (
        approx_days(modes.positions(1).mean[0], start)
        == numeric.modes().within(0, 9).positions(1).mean[0]
    )
    spread = fit.quantile(0.75) - fit.quantile(0.25)
    assert (
        approx_days(spread.mean, 0 * DAY)
        == (numeric.quantile(0.75) - numeric.quantile(0.25)).mean
    )
    assert float(spread / DAY) == approx_days(spread.mean, 0 * DAY)
    assert float(start + 7 * DAY < fit.quantile(0.5)) == approx(
        float(numeric.quantile(0.5) > 7), abs=0.01
    )
    assert f"{spread:.1f}".startswith(f"{spread.days.mean:.1f} days (90%: ")
    assert fit.cdf(np.array([[start + DAY], [start + 2 * DAY]])).shape == (2, 1)
    assert has_time_labels(fit.plot().xaxis, start)
    with pytest.raises(TypeError):
        spread + 1


def test_notes_format_values_as_dates():
    dates = np.datetime64("2021-03-01") + np.r_[np.round(Y), [40] * 60].astype("m8[D]")
    assert pmf.fit(dates).notes == [
        "The values are rounded to a step of 1 day.",
        "There is a point mass of 29% at 2021-04-10.",
    ]


def test_a_cycle_of_dates_follows_the_local_clock():
    noons = pd.date_range(
        "2021-01-01 12:00", periods=ROW_COUNT, freq="2D", tz="Europe/Berlin"
    )
    times = noons + (Y - Y.mean()) * pd.Timedelta("1min")
    fit = pmf.fit(times, ("2021-01-01", "2021-01-02"), periodic=True)
    assert fit.std() < pd.Timedelta("6min")
    assert fit.mean().round("10min") == noons[0]


def test_groups_of_dates(start, tmp_path):
    groups = save_and_reload(
        pmf.fit_groups(start + Y * DAY, FRAME["g"], (start, None)), tmp_path
    )
    numeric = pmf.fit_groups(Y, FRAME["g"], (0, None))
    assert approx_days(groups["late"].median(), start) == numeric["late"].median()
    assert (
        approx_days(groups.contrast("late", "early").mean, 0 * DAY)
        == numeric.contrast("late", "early").mean
    )
    actual, expected = groups.table()["upper"], numeric.table()["upper"]
    assert [approx_days(actual[0], start), approx_days(actual[1], 0 * DAY)] == list(
        expected[:2]
    )
    assert has_time_labels(groups.plot(kind="violin").yaxis, start)


def test_conditional_density_of_dates_given_dates(start, tmp_path):
    y, t = start + Y * DAY, pl.from_pandas(pd.Series(start + 2 * T * DAY))
    model = save_and_reload(pmf.fit_conditional(y, t), tmp_path)
    numeric = pmf.fit_conditional(Y, T)
    time = start + 8 * DAY
    assert model.cdf(start + 7 * DAY, time) == approx(numeric.cdf(7, 4), rel=1e-3)
    assert approx_days(model.ppf(q=0.5, t=time), start) == numeric.ppf(0.5, 4)
    assert approx_days(model.at(time).mean(), start) == numeric.at(4).mean()
    assert (
        approx_days(model.summary("sd", time).mean, 0 * DAY)
        == numeric.summary("sd", 4).mean
    )
    ax = model.plot()
    assert has_time_labels(ax.xaxis, start) and has_time_labels(ax.yaxis, start)


def test_a_joint_column_of_dates(start, tmp_path):
    frame = FRAME[["y", "t"]].assign(y=start + Y * DAY)
    time = start + 7 * DAY
    joint = save_and_reload(pmf.fit_joint(frame, {"y": (start, None)}), tmp_path)
    numeric = pmf.fit_joint((Y, T), ((0, None), None))
    assert_allclose(joint.pdf(frame), numeric.pdf(np.c_[Y, T]), rtol=1e-3)
    assert joint.pdf([time, 4]) == approx(numeric.pdf([7, 4]), rel=1e-3)
    assert (
        approx_days(joint.marginal("y").median(), start) == numeric.marginal(0).median()
    )
    assert joint.conditional("t", time).mean() == approx(
        numeric.conditional(1, 7).mean(), rel=1e-3
    )
    assert float(joint.probability(upper=(time, None))) == approx(
        numeric.marginal(0).cdf(7), abs=0.01
    )
    assert (joint.pdf(joint.rvs(5, 0)) > 0).all()
    assert has_time_labels(joint.plot_contours(band=None).xaxis, start)


def test_a_grid_of_dates(start):
    times = start + Y * DAY
    numeric = pmf.Grid(0, 40, 32)
    grid = pmf.Grid(start, start + 40 * DAY, 32)
    actual = pmf.saddle(grid.counts(times), grid, 5 * DAY).density
    assert_allclose(
        actual, pmf.saddle(numeric.counts(Y), numeric, 5).density, rtol=1e-6
    )
    grid = pmf.Grid.for_data(times)
    assert_allclose(grid.counts(times), pmf.Grid.for_data(Y).counts(Y))
    assert (
        approx_days(grid.calendar.decode(grid.centers)[9], start)
        == pmf.Grid.for_data(Y).centers[9]
    )


def test_grid_omits_missing_values_on_request(caplog):
    with_missing = pl.from_pandas(DATES).extend_constant(None, 2)
    grid = pmf.Grid.for_data(with_missing, missing="omit")
    assert_allclose(grid.counts(with_missing, missing="omit"), grid.counts(DATES))
    assert caplog.messages.count("2 rows with missing values were left out.") == 2


def test_counts_in_any_container():
    grid = pmf.Grid(0, 40, 16)
    expected = pmf.scan(counts := grid.counts(Y), grid).ell_star
    by_frequency = pd.cut(FRAME["y"], grid.edges).value_counts()
    for container in (by_frequency, *(convert(counts) for convert in CONTAINERS)):
        assert pmf.scan(container, grid).ell_star == approx(expected)
    for convert in CONTAINERS:
        assert_allclose(grid.counts(convert(Y)), counts)
        assert pmf.Grid.for_data(convert(Y)) == pmf.Grid.for_data(Y)


@pytest.mark.parametrize("names", [["y"], ["y", "t"]])
def test_scikit_learn_keeps_labels_masks_and_dates(names):
    table = FRAME[names]
    expected = (
        FieldDensityEstimator()
        .fit(table.to_numpy(), sample_weight=WEIGHTS)
        .score(table.to_numpy())
    )
    assert FieldDensityEstimator().fit(table, sample_weight=FRAME["w"][::-1]).score(
        table
    ) == approx(expected)
    dated = pl.from_pandas(table.assign(y=DATES))
    assert FieldDensityEstimator().fit(dated, sample_weight=WEIGHTS).score(
        dated
    ) == approx(expected, rel=1e-4)
    with_missing = np.r_[table, [[np.nan] * len(names)]]
    weights = np.r_[WEIGHTS, 1]
    for estimator, container in (
        (FieldDensityEstimator(missing="omit"), with_missing),
        (FieldDensityEstimator(), np.ma.masked_invalid(with_missing)),
    ):
        assert estimator.fit(container, sample_weight=weights).score(
            container
        ) == approx(expected)
