"""`read_table` keeps rows paired, and keeps the meaning of labels and bins."""

import subprocess
import sys
from decimal import Decimal

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import pmfield as pmf
from pmfield.data.table import read_table
from pmfield.pymc.arguments import align_columns
from pmfield.sklearn import FieldDensityEstimator

RNG = np.random.default_rng(0)
X = RNG.gamma(6, size=400)
FRAME = pd.DataFrame({"x": X, "y": 2 * X, "w": 3 * X, "key": RNG.integers(9, size=400)})


def shuffle_with_dask(call_log):
    def shuffle(partition):
        call_log.append(1)
        return partition.sample(frac=1)

    frame = dd.from_pandas(FRAME, npartitions=1)
    return frame.map_partitions(shuffle, meta=FRAME.iloc[:0])


def shuffle_with_polars(call_log):
    def shuffle(frame):
        call_log.append(1)
        return frame.sample(fraction=1, shuffle=True)

    lazy_frame = pl.from_pandas(FRAME).lazy()
    return lazy_frame.map_batches(shuffle, projection_pushdown=False)


@pytest.mark.parametrize("shuffle", [shuffle_with_dask, shuffle_with_polars])
def test_lazy_frame_is_computed_once(shuffle):
    call_log = []
    table = read_table(["x"], data=shuffle(call_log), counts="w", covariates={"t": "y"})
    assert len(call_log) == 1
    assert_allclose(table.counts, 3 * table.responses[0].lower)
    assert_allclose(table.covariates["t"], 2 * table.responses[0].lower)


def test_separate_columns_of_shuffled_dask_frame_stay_paired():
    frame = dd.from_pandas(FRAME, npartitions=8).set_index("key")
    table = read_table([frame["x"], frame[["y"]]], counts=frame["w"] / 3)
    x, y = (response.lower for response in table.responses)
    assert_allclose([y / 2, table.counts], [x, x])
    observed, noise = align_columns({"observed": frame["x"], "noise": frame["y"]})
    assert_allclose(noise, 2 * observed)


def test_separate_columns_of_lazy_polars_frame_stay_paired():
    frame = pl.from_pandas(FRAME).lazy().group_by("x").agg(pl.col("y", "w").sum())
    table = read_table([frame.select("x")], counts=frame.select("w"))
    assert_allclose(table.counts, 3 * table.responses[0].lower)


def test_fit_joint_keeps_rows_of_shuffled_dask_frame_paired():
    frame = FRAME.assign(y=X + 0.2 * RNG.normal(size=X.size))
    shuffled = dd.from_pandas(frame, npartitions=8).set_index("key")
    expected = pmf.fit_joint(frame, columns=["x", "y"], weights=frame["w"])
    actual = pmf.fit_joint(["x", "y"], data=shuffled, weights="w")
    assert actual.log_dependence == pytest.approx(expected.log_dependence, rel=1e-3)


def test_fit_looks_up_every_column_in_data():
    table = read_table(
        [pmf.Intervals("y", "w")], data=FRAME, noise="key", truncation=("x", None)
    )
    assert_array_equal(table.responses[0].upper, 3 * X)
    assert_array_equal([table.noise, table.truncation[0]], [FRAME["key"], X])
    fit = pmf.fit("x", data=FRAME, weights="w")
    assert fit.mean() == pmf.fit(X, weights=3 * X).mean()
    with pytest.raises(ValueError, match="data has no column 'z'"):
        pmf.fit("z", data=FRAME)


def test_arrays_are_not_copied_and_dask_stays_lazy():
    points = np.c_[X, X].astype(np.float32)
    for responses in ([points[:, 0]], list(points.T)):
        table = read_table(dict(zip("xy", responses, strict=False)))
        assert all(np.shares_memory(r.lower, points) for r in table.responses)
    for lazy_column in (da.from_array(X, 100), xr.DataArray(X).chunk(100)):
        assert isinstance(read_table([lazy_column]).responses[0].lower, da.Array)


def test_plain_array_imports_no_data_frame_library():
    source = (
        "import sys, numpy as np, pmfield as pmf;"
        "pmf.fit(np.random.default_rng(0).normal(size=50));"
        "print({'pandas', 'narwhals'} & set(sys.modules))"
    )
    output = subprocess.check_output([sys.executable, "-c", source], text=True)
    assert output.strip() == "set()"


NUMBERS = [1, None, 3, 4]


@pytest.mark.parametrize(
    "column",
    [
        pd.Series(NUMBERS, dtype="UInt8"),
        pd.Series(NUMBERS, dtype="int64[pyarrow]"),
        pd.Series(NUMBERS, dtype="category"),
        pd.Series(NUMBERS, dtype="Sparse[float]"),
        pl.Series(NUMBERS),
        pl.Series(NUMBERS).cast(pl.Int128),
        pl.Series(NUMBERS).cast(pl.Decimal(9, 2)),
        pl.LazyFrame({"x": NUMBERS}),
        pa.array(NUMBERS).dictionary_encode(),
        pa.array(NUMBERS, pa.decimal128(9, 2)),
        pa.chunked_array([NUMBERS[:1], NUMBERS[1:]]),
        pa.record_batch({"x": NUMBERS}),
        dd.from_pandas(pd.Series(NUMBERS, dtype="Int64"), 2),
        [Decimal(1), None, Decimal(3), Decimal(4)],
        [1, pd.NA, 3, 4.0],
    ],
    ids=lambda column: type(column).__name__,
)
def test_null_is_a_missing_value(column):
    table = read_table([column], missing="omit")
    assert_array_equal(table.select_used(table.responses[0].lower), [1, 3, 4])
    assert table.omitted_count == 1


def encode_dictionary(labels):
    return pa.array(labels).dictionary_encode()


@pytest.mark.parametrize("names", [["a", "b"], [2**60 + 1, 2**60 + 2], [True, False]])
@pytest.mark.parametrize(
    "convert",
    [
        list,
        pl.Series,
        pa.array,
        pd.array,
        encode_dictionary,
        lambda labels: pa.chunked_array([encode_dictionary(labels)]),
        lambda labels: pd.arrays.ArrowExtensionArray(encode_dictionary(labels)),
        lambda labels: [np.nan if label is None else label for label in labels],
        lambda labels: xr.DataArray(pd.Categorical(pd.array(labels))),
    ],
)
def test_labels_stay_distinct_beside_nulls(convert, names):
    covariates = {"labels": convert([*names, None] * 2)}
    table = read_table([X[:6]], covariates=covariates, missing="omit")
    assert table.select_used(table.covariates["labels"]).tolist() == names * 2


@pytest.mark.parametrize(
    "labels",
    [
        encode_dictionary(["a", "b", None] * 40),
        pl.Series(["a", "b", None] * 40, dtype=pl.Categorical),
        pl.Series([2**60 + 1, 2**60 + 2, None] * 40),
    ],
    ids=["Arrow dictionary", "Polars categorical", "large integers"],
)
def test_fit_groups_omits_null_labels(labels):
    groups = pmf.fit_groups(X[:120], labels, missing="omit")
    assert [groups[label].size for label in groups] == [40, 40]


EDGES = np.array([0, 2, 4, 6, 8, 10, 14, 30.0])
BIN_COUNTS = np.histogram(X, EDGES)[0]


@pytest.mark.parametrize("labels", [None, False, list("gfedcba")])
def test_value_counts_are_matched_to_their_bins(labels):
    counts = pd.cut(pd.Series(X), EDGES, labels=labels).value_counts()
    bins = pmf.Intervals(EDGES[:-1], EDGES[1:])
    assert_array_equal(read_table([bins], counts=counts).counts, BIN_COUNTS)
    grid = pmf.Grid(0, 7, 7)
    assert_array_equal(
        pmf.saddle(counts, grid, 1).density, pmf.saddle(BIN_COUNTS, grid, 1).density
    )


def test_value_counts_match_bins_in_any_order():
    counts = pd.cut(pd.Series(X), EDGES).value_counts()
    bins = pd.IntervalIndex(counts.index)
    for response in (counts.index, pmf.Intervals(bins.left, bins.right), bins.mid):
        assert_array_equal(read_table([response], counts=counts).counts, counts)
    descending = pmf.Intervals(EDGES[-2::-1], EDGES[:0:-1])
    assert_array_equal(read_table([descending], counts=counts).counts, BIN_COUNTS[::-1])


def test_value_counts_are_matched_to_their_values():
    counts = pd.Series([7, 5, 7, 9, 9, 7]).value_counts()
    assert_array_equal(read_table([[5, 7, 9]], counts=counts).counts, [1, 3, 2])
    assert_array_equal(read_table([counts.index], counts=counts).counts, counts)


@pytest.mark.parametrize("order", [["count"], ["x"]])
@pytest.mark.parametrize("ascending", [True, False])
def test_column_named_count_is_matched_by_position(order, ascending):
    frame = pd.Series([1, 0, 1, 2, 2, 1], name="x").value_counts().reset_index()
    frame = frame.sort_values(order, ascending=ascending)
    table = read_table([frame["x"].to_numpy()], counts=frame["count"])
    assert_array_equal(table.counts, frame["count"])


def test_xarray_arguments_of_conditional_density_are_matched_by_label():
    t = xr.DataArray(X[:100], coords={"row": np.arange(100)})
    y = t + RNG.normal(size=100)
    model = pmf.fit_conditional(y, t)
    expected = model.logpdf(y.to_numpy(), t.to_numpy())
    assert_allclose(model.logpdf(y, t[::-1]), expected)
    assert_allclose(model.logpdf(y.to_series(), t[::-1]), expected)
    y_grid = xr.DataArray([4.0, 5.0, 6.0], dims="y")
    assert model.logpdf(y_grid, t).shape == (3, 100)


@pytest.mark.filterwarnings("ignore:X has feature names")
def test_estimator_fitted_on_array_reads_columns_by_position():
    points = np.c_[X, 3 * X + RNG.normal(size=X.size)]
    estimator = FieldDensityEstimator().fit(points)
    frame = pd.DataFrame(points, columns=["y", "x"])
    assert estimator.score(frame) == pytest.approx(estimator.score(points))


def test_pandas_intervals_are_read_as_bins():
    bins = pd.cut(pd.Series([1, 3, None, 3]), [0, 2, 5])
    table = read_table([bins], missing="omit")
    (response,) = table.responses
    assert_array_equal(table.select_used(response.lower), [0, 2, 2])
    assert_array_equal(table.select_used(response.upper), [2, 5, 5])
