"""Dates keep their zone, their span and their resolution in every container."""

import datetime

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import pmfield as pmf
from pmfield.data.table import read_table

Z = np.random.default_rng(0).normal(size=300)
NANOSECOND = np.timedelta64(1, "ns")


@pytest.mark.parametrize("unit", ["ns", "us", "s"])
@pytest.mark.parametrize(
    "convert",
    [
        lambda dates: xr.DataArray(Z, coords={"time": dates})["time"],
        lambda dates: xr.DataArray(dates.array),
        lambda dates: pd.Categorical(dates),
        lambda dates: pa.array(dates).dictionary_encode(),
        lambda dates: pl.LazyFrame({"time": pa.array(dates)}),
        lambda dates: pd.arrays.ArrowExtensionArray(pa.array(dates)),
    ],
)
def test_dates_keep_their_zone(convert, unit):
    start = pd.Timestamp("2024-06-01", tz="Asia/Tokyo")
    dates = (start + pd.to_timedelta(Z, unit="D")).round("s").as_unit(unit)
    (expected,), (actual,) = (
        read_table([x]).responses for x in (dates, convert(dates))
    )
    assert actual.time_encoding.zone == "Asia/Tokyo"
    assert_array_equal(actual.lower, expected.lower)


@pytest.mark.parametrize(
    "years",
    [
        pd.period_range("1970", "1972", freq="Y"),
        pd.Series(pd.period_range("1970", "1972", freq="Y"), dtype="category"),
        list(pd.period_range("1970", "1972", freq="Y")),
        np.arange(3).astype("M8[Y]"),
    ],
    ids=lambda years: type(years).__name__,
)
def test_period_is_its_whole_span(years):
    (response,) = read_table([years]).responses
    assert_array_equal(response.lower, [0, 365, 730])
    assert_array_equal(response.upper, [365, 730, 1096])


def test_periods_give_unbiased_fits():
    dates = pd.Timestamp("2010-07-02") + pd.to_timedelta(1000 * Z, unit="D")
    years, tolerance = dates.to_period("Y"), np.timedelta64(45, "D")
    assert abs(pmf.fit(years).mean() - dates.mean()) < tolerance
    y = Z + np.random.default_rng(1).normal(0, 0.1, Z.size)
    assert abs(pmf.fit_conditional(y, years).ppf(0.5, "2010-07-02")) < 0.05
    assert abs(pmf.fit_joint((years, y)).marginal(0).mean() - dates.mean()) < tolerance


def test_cycle_follows_local_clock_of_each_utc_offset():
    hours = pd.to_timedelta(9 + 0.2 * Z, unit="h")
    dates = (pd.date_range("2024-01-01", periods=Z.size) + hours).tz_localize("CET")
    parsed = [datetime.datetime.fromisoformat(date.isoformat()) for date in dates]
    fit = pmf.fit(parsed, ("2024-01-01", "2024-01-02"), periodic=True)
    median = fit.median()
    assert median.hour + median.minute / 60 == pytest.approx(9, abs=0.05)
    assert_allclose(fit.pdf(parsed), fit.pdf(dates))
    elapsed = [read_table([x]).responses[0].lower for x in (parsed, dates)]
    assert_allclose(*elapsed, rtol=1e-14)


def test_dates_with_and_without_zone_are_refused():
    dates = [pd.Timestamp("2024-01-01", tz=zone) for zone in ("CET", None, "CET")]
    with pytest.raises(ValueError, match="1 of 3 dates have no time zone"):
        pmf.fit(dates)


@pytest.mark.parametrize(
    "start",
    [
        pd.Timestamp("2024-06-01 17:30"),
        pd.Timestamp("2024-06-01 17:30", tz="Asia/Tokyo"),
        pd.Timedelta("1h"),
    ],
    ids=["naive", "zoned", "duration"],
)
def test_nanoseconds_are_resolved(start, tmp_path):
    offsets = np.round(50 * Z)
    times = start + pd.to_timedelta(offsets, unit="ns")
    pmf.fit(times).save(tmp_path / "fit.nc")
    fit, expected = pmf.load(tmp_path / "fit.nc"), pmf.fit(offsets)
    quantiles = [(fit.ppf(q) - start) / NANOSECOND for q in (0.1, 0.9)]
    assert_allclose(quantiles, expected.ppf([0.1, 0.9]), atol=1.5)
    assert fit.cdf(start + 30 * NANOSECOND) == pytest.approx(expected.cdf(30), abs=0.01)
    model = pmf.fit_conditional(offsets + 9 * Z[::-1], times)
    assert model.ppf(0.5, start + 30 * NANOSECOND) == pytest.approx(30, abs=3)


def test_fits_with_different_origins_are_not_compared():
    start = pd.Timestamp("2024-06-01")
    fits = [pmf.fit(start + pd.to_timedelta(Z, unit=unit)) for unit in ("us", "s")]
    with pytest.raises(ValueError, match="different origins"):
        pmf.kl_divergence(*fits)


@pytest.mark.parametrize("zone", ["America/New_York", "Australia/Lord_Howe"])
def test_whole_days_stay_whole_across_daylight_saving(zone, tmp_path):
    days = pd.date_range("2024-03-03", periods=45, tz=zone)
    dates = days[np.random.default_rng(0).integers(45, size=2000)]
    pmf.fit(dates).save(tmp_path / "fit.nc")
    fit = pmf.load(tmp_path / "fit.nc")
    assert fit.step == np.timedelta64(1, "D")
    draws = fit.rvs(200, 0)
    assert (draws == draws.normalize()).all()
    assert fit.cdf(days[40]) == pytest.approx(np.mean(dates <= days[40]), abs=0.02)
