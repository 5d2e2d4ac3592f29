"""Convert the columns and tables of other libraries to NumPy, pandas or xarray objects.

Containers are recognised by their attributes, so a NumPy array imports no library.
"""

import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from pmfield.validation import (
    is_dask_collection,
    raise_if_count,
    require_row_limit,
)


class LazyColumn(NamedTuple):
    """A column of a Narwhals lazy frame, such as one of Polars or DuckDB."""

    frame: Any
    name: str


def get_table_columns(table: Any) -> dict[Any, Any] | None:
    """Return the columns of `table` by name, or None if it is not a table.

    Nothing is computed. Pass the columns of a lazy table to `compute_columns` together.
    """
    if isinstance(table, Mapping):
        return dict(table)
    if isinstance(table, np.ndarray):
        names = table.dtype.names
    elif hasattr(table, "iloc") or is_dask_collection(table):
        # Narwhals would drop the index, by which pandas columns are aligned.
        is_frame = hasattr(type(table), "columns") and table.ndim == 2
        names = table.columns if is_frame else None
    elif hasattr(type(table), "columns"):
        return _get_narwhals_columns(table)
    else:
        names = getattr(getattr(table, "dtype", None), "names", None)
    if names is None:
        return None
    repeat_count = len(names) - len(set(names))
    raise_if_count(repeat_count, len(names), "column names", "are repeats")
    return {name: table[name] for name in names}


def _get_narwhals_columns(table: Any) -> dict[Any, Any]:
    import narwhals as nw

    frame = nw.from_native(table, pass_through=True)
    if isinstance(frame, nw.LazyFrame):
        return {name: LazyColumn(frame, name) for name in frame.collect_schema()}
    if isinstance(frame, nw.DataFrame):
        return {name: frame[name].to_native() for name in frame.columns}
    return {name: table[name] for name in getattr(table, "column_names", table.columns)}


def get_column_name(column: Any) -> str:
    """Return the name of a column or of a table's first column. It may be empty."""
    if isinstance(column, str):
        return column
    if (table := get_table_columns(column)) is not None:
        return str(next(iter(table), ""))
    if hasattr(column, "chunks") and hasattr(column, "to_delayed"):
        return ""  # The name of a Dask array is a hash.
    name = getattr(column, "name", None)
    if hasattr(column, "asstr"):  # The name of an HDF5 dataset is its path.
        return (name or "").rpartition("/")[2]
    return "" if name is None else str(name)


def unwrap_single_column(values: Any) -> Any:
    """Return the only column of a one-column table, and anything else unchanged."""
    table = get_table_columns(values)
    return next(iter(table.values())) if table and len(table) == 1 else values


def compute_columns[Key](columns: Mapping[Key, Any]) -> dict[Key, Any]:
    """Evaluate all lazy columns in one computation.

    A shuffle, join or aggregation may order its rows differently each time that it
    runs, so columns that are computed separately would come unpaired.
    """
    computed = dict(columns)
    dask_columns = {k: c for k, c in columns.items() if is_dask_collection(c)}
    if dask_columns:
        import dask

        for column in dask_columns.values():
            if hasattr(column, "chunks"):  # Only arrays know their size in advance.
                require_row_limit(column.size)
        computed |= zip(dask_columns, dask.compute(*dask_columns.values()), strict=True)
    lazy_columns = {k: c for k, c in columns.items() if isinstance(c, LazyColumn)}
    return computed | _collect_lazy_columns(lazy_columns)


def _collect_lazy_columns[Key](columns: Mapping[Key, LazyColumn]) -> dict[Key, Any]:
    frames = {id(frame): frame for frame, _ in columns.values()}
    queries = [
        frame.select(*{name for owner, name in columns.values() if owner is frame})
        for frame in frames.values()
    ]
    if queries and all(query.implementation.is_polars() for query in queries):
        import narwhals as nw

        # `collect_all` evaluates a subplan that the queries share only once.
        natives = sys.modules["polars"].collect_all([q.to_native() for q in queries])
        results = [nw.from_native(native) for native in natives]
    else:
        results = [query.collect() for query in queries]
    collected = dict(zip(frames, results, strict=True))
    return {
        key: collected[id(frame)][name].to_native()
        for key, (frame, name) in columns.items()
    }


def as_native_column(values: Any) -> Any:
    """Convert a column to an object of NumPy, pandas or xarray, or a Dask array.

    The index, mask, time zone and category order are kept. Scalars and lists are
    returned unchanged.
    """
    values = unwrap_single_column(values)
    if isinstance(values, LazyColumn):
        values = compute_columns({0: values})[0]
    library = type(values).__module__.partition(".")[0]
    if library in ("polars", "pyarrow"):
        return _convert_arrow_column(values)
    if library == "h5py":
        values = (values.asstr() if values.dtype.kind in "OS" else values)[()]
    if hasattr(values, "to_dask_array"):
        dtype = getattr(values, "dtype", None)
        is_numeric = isinstance(dtype, np.dtype) and dtype.kind in "biuf"
        return values.to_dask_array(lengths=True) if is_numeric else values.compute()
    if isinstance(values, np.ndarray) and values.shape[1:] == (1,):
        return values[:, 0]
    if hasattr(values, "coords") and hasattr(values, "to_index") and values.ndim == 1:
        return _convert_data_array(values)
    if hasattr(values, "__array__") and not hasattr(values, "ndim"):
        return np.asarray(values)
    return values


def _convert_data_array(array: Any) -> Any:
    """Convert a 1-D DataArray to pandas if NumPy would lose its zone or categories."""
    is_numeric = isinstance(array.dtype, np.dtype) and array.dtype.kind in "biuf"
    if is_numeric or array.chunks:
        return array
    import pandas as pd

    values = array.to_index()
    if isinstance(values.dtype, np.dtype) or isinstance(values, pd.MultiIndex):
        return array
    labels = array.indexes.get(array.dims[0])
    return values if labels is None else pd.Series(values.array, labels)


def _convert_arrow_column(values: Any) -> Any:
    """Convert a Polars or Arrow column to a NumPy or pandas array."""
    import narwhals as nw
    import pandas as pd

    if hasattr(values, "type"):
        pyarrow = sys.modules["pyarrow"]
        if isinstance(values, pyarrow.Scalar):
            return values.as_py()
        if pyarrow.types.is_dictionary(values.type):
            if values.type.ordered:
                return values.to_pandas().array
            # `to_numpy` would replace each null by one of the categories.
            values = values.cast(values.type.value_type)
        if isinstance(values, pyarrow.Array):
            values = pyarrow.chunked_array([values])
    series = nw.from_native(values, series_only=True, pass_through=True)
    if not isinstance(series, nw.Series):
        return np.asarray(values)
    dtype = series.dtype
    if isinstance(dtype, nw.Datetime) and dtype.time_zone:
        utc_dates = pd.DatetimeIndex(np.asarray(values), tz="UTC")
        return utc_dates.tz_convert(dtype.time_zone)
    if isinstance(dtype, nw.Enum):
        return pd.Categorical(series.to_list(), dtype.categories)
    if isinstance(dtype, nw.Int128 | nw.UInt128):  # NumPy has no such dtype.
        return np.array(series.to_list(), object)
    if dtype.is_integer() and series.null_count():
        # As floats with NaN, integers above 2**53 would merge.
        integers = series.fill_null(0).to_numpy()
        return pd.arrays.IntegerArray(integers, series.is_null().to_numpy())
    return np.asarray(values)
