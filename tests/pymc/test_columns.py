"""Columns of any library give the model that plain arrays give, or a clear message."""

from functools import cache

import numpy as np
import pandas as pd
import polars as pl
import pymc as pm
import pytest
from dense_reference import compile_function

import pmfield as pmf

GRID = pmf.Grid(0, 1, 8)
RNG = np.random.default_rng(0)
X, NOISE, FIELD = RNG.uniform(0.3, 0.8, 12), RNG.uniform(0.02, 0.1, 12), RNG.random(8)
COLUMNS = {
    "pandas": lambda x: pd.Series(x, np.arange(x.size)[::-1]),
    "nullable": lambda x: pd.Series(x, dtype="Float64"),
    "frame": lambda x: pd.DataFrame({"x": x}),
    "polars": pl.Series,
    "polars frame": lambda x: pl.DataFrame({"x": x}),
    "masked": np.ma.array,
}


def compute_logps(distribution, *args, **options):
    with pm.Model() as model:
        distribution("x", *args, **options)
    return np.concatenate(compile_function([], model.logp(sum=False))(), axis=None)


@cache
def compute_all_logps(convert):
    ends, limits = (
        pmf.Intervals(convert(X), convert(X + 0.1)),
        (convert(X - 0.2), None),
    )
    counts = {"observed": convert(GRID.counts(X)), "exposure": convert(FIELD)}
    return np.r_[
        compute_logps(
            pmf.FieldDensity, FIELD, GRID, observed=convert(X), noise=convert(NOISE)
        ),
        compute_logps(pmf.FieldDensity, FIELD, GRID, observed=ends, truncation=limits),
        compute_logps(pmf.FieldCounts, FIELD, GRID, **counts),
        compute_logps(pmf.MarginalField, 0.2, grid=GRID, observed=convert(X)),
    ]


@pytest.mark.parametrize("column", COLUMNS.values(), ids=COLUMNS)
def test_every_distribution_reads_every_column(column):
    assert compute_all_logps(column) == pytest.approx(compute_all_logps(np.array))


def test_series_are_matched_by_label():
    x, noise = pd.Series(X), pd.Series(NOISE)[::-1]
    actual = compute_logps(pmf.FieldDensity, FIELD, GRID, observed=x, noise=noise)
    expected = compute_logps(pmf.FieldDensity, FIELD, GRID, observed=X, noise=NOISE)
    assert actual == pytest.approx(expected)
    with pytest.raises(ValueError, match="no label among the noise values"):
        compute_logps(pmf.FieldDensity, FIELD, GRID, observed=x, noise=noise[1:])


def test_value_counts_are_put_in_the_order_of_their_bins():
    value_counts = pd.cut(pd.Series(X), GRID.edges).value_counts()
    actual = compute_logps(pmf.FieldCounts, FIELD, GRID, observed=value_counts)
    expected = compute_logps(pmf.FieldCounts, FIELD, GRID, observed=GRID.counts(X))
    assert actual == pytest.approx(expected)


def test_a_grid_for_dates_takes_dates():
    start, day = pd.Timestamp("2020-01-01"), pd.Timedelta(days=1)
    grid = pmf.Grid(start, start + day, 8)
    dates, noise = pd.Series(start + X * day), pd.Series(NOISE * day)
    actual = compute_logps(
        pmf.FieldDensity,
        FIELD,
        grid,
        observed=dates,
        noise=noise,
        truncation=(start, None),
    )
    expected = compute_logps(
        pmf.FieldDensity, FIELD, GRID, observed=X, noise=NOISE, truncation=(0, None)
    )
    assert actual == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    "with_missing",
    [pd.Series([0.5, None], dtype="Float64"), pl.Series([0.5, None])],
    ids=["pandas", "polars"],
)
def test_missing_values_are_refused(with_missing):
    with pytest.raises(ValueError, match=r"1 of 2 observed values .* missing"):
        compute_logps(pmf.FieldDensity, FIELD, GRID, observed=with_missing)
    with pytest.raises(ValueError, match=r"1 of 2 values .*NaN"):
        pmf.compare_with_nuts(with_missing, GRID)


def test_masked_values_are_left_out_unless_other_columns_must_match():
    x = np.ma.array(X, mask=X > 0.7)
    actual = compute_logps(pmf.FieldDensity, FIELD, GRID, observed=x)
    assert actual == pytest.approx(
        compute_logps(pmf.FieldDensity, FIELD, GRID, observed=X[X <= 0.7])
    )
    with pytest.raises(ValueError, match="missing"):
        compute_logps(pmf.FieldDensity, FIELD, GRID, observed=x, noise=NOISE)
