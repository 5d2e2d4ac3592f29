"""`fit_conditional` with a table of covariates."""

import pickle

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from pytest import approx
from scipy import stats
from scipy.signal import lfilter

import pmfield as pmf
from pmfield.io.storage import read_record
from pmfield.regression.covariates import Covariate, Covariates
from pmfield.regression.effects import parse_excluded, parse_included
from pmfield.regression.interface import Effect
from pmfield.regression.rows import Column

ROW_COUNT = 800
NAMES = ["age", "arm", "noise"]
NEW_ROWS = pd.DataFrame({"age": [2.0, 5, 8], "arm": ["b", "a", "b"], "noise": 0.5})


def get_true_distribution(rows):
    return stats.norm(rows["age"] + 2 * (rows["arm"] == "b"), 0.5 + rows["age"] / 10)


@pytest.fixture(scope="module")
def table():
    """Older rows are more often in arm "b", so the crude difference is too large."""
    rng = np.random.default_rng(0)
    age = rng.uniform(0, 10, ROW_COUNT)
    arm = np.where(rng.random(ROW_COUNT) < 0.2 + 0.06 * age, "b", "a")
    rows = pd.DataFrame({"age": age, "arm": arm, "noise": rng.random(ROW_COUNT)})
    return rows.assign(y=get_true_distribution(rows).rvs(random_state=rng))


@pytest.fixture(scope="module")
def model(table):
    return pmf.fit_conditional("y", NAMES, data=table)


def test_effects_name_what_each_covariate_changes(model):
    effects = model.effects()
    assert effects.loc["age", ["location", "scale"]].min() > 0.95
    assert effects.loc["arm", "location"] > 0.95
    assert effects.loc["noise"].max() < 0.5
    assert "age (location, scale)" in repr(model)


def test_the_last_axis_runs_over_the_rows(model):
    truth, levels = get_true_distribution(NEW_ROWS), np.array([[0.1], [0.9]])
    quantiles = model.ppf(levels, NEW_ROWS)
    assert_allclose(quantiles, truth.ppf(levels), atol=0.3)
    assert_allclose(model.cdf(quantiles, NEW_ROWS), levels.repeat(3, axis=1))
    scores = model.zscore(quantiles, NEW_ROWS)
    assert_allclose(scores, stats.norm.ppf(levels.repeat(3, axis=1)))
    assert model.rvs(NEW_ROWS, 0).shape == (3,)
    assert model.pdf(1.0, NEW_ROWS[:0]).shape == (0,)
    assert model.at(NEW_ROWS.iloc[1]).median() == approx(
        model.ppf(0.5, NEW_ROWS)[1], 1e-3
    )


@pytest.mark.parametrize(
    "rows",
    [
        NEW_ROWS[NAMES[::-1]].assign(other=1),
        NEW_ROWS.astype({"arm": pd.CategoricalDtype(["z", "b", "a"])}),
        NEW_ROWS.convert_dtypes(),
        pl.from_pandas(NEW_ROWS).lazy(),
        {"age": [2, 5, 8], "arm": ["b", "a", "b"], "noise": 0.5},
        {name: NEW_ROWS[name][:: -1 if name == "arm" else 1] for name in NAMES},
        NEW_ROWS.to_numpy(),
    ],
)
def test_columns_are_matched_by_name_and_levels_by_label(model, rows):
    assert_allclose(model.cdf(5, rows), model.cdf(5, NEW_ROWS))


def test_values_are_matched_to_rows_by_index(table, model):
    assert_allclose(model.cdf(table["y"], table[::-1]), model.cdf(table["y"], table))


def test_estimates_are_labelled_by_their_rows(model):
    frame = model.quantile([0.1, 0.9], NEW_ROWS).to_frame()
    assert frame.index.names == [*NAMES, "q"]
    assert frame.loc[(5, "a", 0.5, 0.9), "mean"] == approx(6.28, abs=0.3)
    assert model.to_datatree(NEW_ROWS).posterior["x_arm"].values.tolist() == [*"bab"]


@pytest.mark.parametrize("change", [{"age": 12}, {"arm": "unseen"}])
def test_rows_outside_the_data_are_extrapolated(model, change):
    inside = {"age": 5, "arm": "a", "noise": 0.5}
    outside, reference = inside | change, model.summary("mean", inside)
    assert not reference.extrapolated
    assert model.summary("mean", outside).sd > reference.sd
    assert model.summary(lambda density: density.sf(3), outside).extrapolated
    assert model.quantile(0.5, outside).extrapolated
    assert model.at(outside).probability(0, 5).extrapolated
    assert model.contrast(outside, inside).extrapolated


def test_a_contrast_adjusts_for_the_other_covariates(table, model):
    assert table.groupby("arm")["y"].mean().diff()["b"] > 3.5
    contrast = model.contrast({"arm": "b"}, {"arm": "a"})
    assert abs(contrast.mean - 2) < 3 * contrast.sd < 0.3
    assert not contrast.extrapolated


def test_an_average_is_the_mixture_of_its_rows(table, model):
    points = np.linspace(0, 12, 7)
    expected = model.cdf(points[:, None], table.assign(arm="b")).mean(axis=1)
    assert_allclose(model.average(set={"arm": "b"}).cdf(points), expected, atol=0.005)
    weighted = model.average(NEW_ROWS, weights=[1, 0, 3])
    expected = model.cdf(points[:, None], NEW_ROWS) @ [0.25, 0, 0.75]
    assert_allclose(weighted.cdf(points), expected, atol=0.002)


def test_a_dask_table_gives_the_same_fit(table):
    table = table.assign(
        weight=1 + table.index / 400, y=table["y"].mask(table.index < 200)
    )
    options = {"weights": "weight", "missing": "omit"}
    expected = pmf.fit_conditional("y", NAMES, data=table, **options)
    frame = dd.from_pandas(table, npartitions=4)
    actual = pmf.fit_conditional("y", NAMES, data=frame, **options)
    assert_allclose(actual.cdf(5, NEW_ROWS), expected.cdf(5, NEW_ROWS), atol=1e-6)
    assert_allclose(actual.residuals(), expected.residuals(), atol=1e-6)
    assert actual.notes == expected.notes
    with pytest.raises(ValueError, match=r"80 of 800 covariate values .* 'noise'"):
        holes = dd.from_pandas(table.assign(noise=[np.nan, *range(9)] * 80), 4)
        pmf.fit_conditional(holes["age"], holes[["arm", "noise"]])


def test_a_saved_fit_keeps_its_answers(table, model, tmp_path):
    model.save(tmp_path / "all.nc")
    model.save(tmp_path / "shared.nc", include_rows=False)
    whole, shared = (pmf.load(tmp_path / name) for name in ("all.nc", "shared.nc"))
    expected = model.quantile(0.9, NEW_ROWS).draws
    for copy in (whole, shared, pickle.loads(pickle.dumps(model))):
        assert_allclose(copy.quantile(0.9, NEW_ROWS).draws, expected)
        assert copy.effects().equals(model.effects())
    assert_allclose(whole.residuals(), model.residuals())
    with pytest.raises(ValueError, match="include_rows=False"):
        shared.residuals()

    def list_numbers(record):
        if isinstance(record, dict):
            return [number for item in record.values() for number in list_numbers(item)]
        return np.ravel(record).tolist()

    assert table["y"].isin(list_numbers(read_record(tmp_path / "all.nc")[1])).all()
    assert (
        table["y"].isin(list_numbers(read_record(tmp_path / "shared.nc")[1])).sum() < 3
    )


def test_periods_are_given_by_column():
    rng = np.random.default_rng(1)
    hours, x = rng.uniform(0, 96, 400), rng.random(400)
    y = rng.normal(np.sin(hours / 24 * 2 * np.pi) + x, 0.2)
    model = pmf.fit_conditional(y, np.c_[x, hours], period={"x1": 24})
    assert model.ppf(0.5, [[0.5, 6], [0.5, 2418]]) == approx([1.5, -0.5], abs=0.12)
    assert not model.summary("mean", [0.5, 2418]).extrapolated


def test_only_autocorrelated_residuals_reduce_the_size(table):
    table = table.sort_values("age")
    assert pmf.fit_conditional("y", NAMES, data=table, dependent=True).size > 600
    series = lfilter([1], [1, -0.8], np.random.default_rng(2).normal(size=ROW_COUNT))
    y = table["age"] + 2 * (table["arm"] == "b") + series
    assert pmf.fit_conditional(y, table[NAMES], dependent=True).size < 200


def test_noisy_and_truncated_rows_have_uniform_residuals(table):
    noisy = table["y"] + np.random.default_rng(3).normal(0, 0.7, ROW_COUNT)
    kept = table[table["y"] > table["age"]]
    for model in (
        pmf.fit_conditional(noisy, table[NAMES[:2]], noise=0.7),
        pmf.fit_conditional("y", NAMES[:2], data=kept, truncation=("age", None)),
    ):
        assert stats.kstest(model.residuals(), "uniform").pvalue > 0.01


def test_terms_are_forced_in_and_left_out(table):
    model = pmf.fit_conditional(
        "y", NAMES, data=table, include="noise", exclude={"age": "scale"}
    )
    assert model.effects().loc["noise", "location"] == approx(1)
    assert model.effects().loc["age", "scale"] == 0


def test_terms_are_parsed():
    covariates = Covariates(tuple(Covariate(name, Column(0, 1)) for name in "abc"))
    assert parse_included(("c", "a"), covariates) == {Effect((0, 2), "location")}
    assert parse_included("scale", covariates) == {
        Effect((k,), "scale") for k in range(3)
    }
    assert parse_excluded({"b": "shape"}, covariates) == {
        Effect(indices, "shape") for indices in [(1,), (0, 1), (1, 2)]
    }
    pairs = {effect.covariates for effect in parse_excluded("interactions", covariates)}
    assert pairs == {(0, 1), (0, 2), (1, 2)}


@pytest.mark.parametrize(
    ("column", "options", "message"),
    [
        ([np.nan, 1, 2, 3] * 2, {}, "2 of 8 covariate values are NaN .* 'b'"),
        (["u", None, "v", "u"] * 2, {}, "2 of 8 covariate values are NaN .* 'b'"),
        ([np.inf, *range(7)], {}, "1 of 8 covariate values are infinite .* 'b'"),
        (["n/a", *range(7)], {}, "1 of 8 covariate values are not numbers .* 'b'"),
        (["u"] * 8, {}, "All 8 covariate values are equal .* 'b'"),
        (list("stuvwxyz"), {}, "Each of the 8 rows has a label of its own .* 'b'"),
        (range(7), {}, "7 values of 'b' for 8 rows"),
        (range(8), {"period": 3}, "Pass a dict"),
        (range(8), {"period": {"c": 3}}, r"period names \['c'\]"),
        (range(8), {"include": "c"}, r"include names \['c'\]"),
        (range(8), {"exclude": {"a": "width"}}, r"exclude names \['width'\]"),
        (range(8), {"include": "a", "exclude": "a"}, "both included and excluded"),
    ],
)
def test_bad_covariates_raise(column, options, message):
    with pytest.raises(ValueError, match=message):
        pmf.fit_conditional(np.sqrt(range(8)), {"a": range(8), "b": column}, **options)


def test_bad_tables_raise(table, model):
    with pytest.raises(ValueError, match="from 1 to 100 covariates, not 101"):
        pmf.fit_conditional(range(8), np.ones((8, 101)))
    with pytest.raises(ValueError, match="no column 'sex'"):
        pmf.fit_conditional("y", ["age", "sex"], data=table)
    with pytest.raises(ValueError, match=r"1 of 3 covariates are not given: \['arm'\]"):
        model.cdf(0, table[["age", "noise"]])
    with pytest.raises(ValueError, match="last axis must run over the rows"):
        model.cdf([0, 1], NEW_ROWS)
    with pytest.raises(ValueError, match="values of 'age' must be real numbers"):
        model.cdf(0, NEW_ROWS.assign(age="old"))
