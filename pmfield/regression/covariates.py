"""Encode covariates as numbers, by column name and by level label."""

import datetime
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Number
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pmfield.data.alignment import align_columns
from pmfield.data.containers import (
    as_native_column,
    compute_columns,
    get_table_columns,
)
from pmfield.data.table import key_by_column
from pmfield.data.time_encoding import (
    NUMERIC_ENCODING,
    TimeEncoding,
    detect_time_encoding,
)
from pmfield.kernels.compile import Array
from pmfield.regression.labels import factorize_labels
from pmfield.regression.rows import UNSEEN_LEVEL, Column
from pmfield.validation import MISSING_ADVICE, as_floats, raise_if_any, raise_if_count

MAX_COVARIATES = 100
MAX_LEVELS = 20_000
# Results of `pd.api.types.infer_dtype`.
_NUMERIC_TYPES = {"integer", "floating", "mixed-integer-float", "decimal", "complex"}
_MIXED_TYPES = {"mixed", "mixed-integer"}


@dataclass(frozen=True, eq=False)
class Covariate:
    """A numeric, date or duration column or, if it has `levels`, a factor."""

    name: str
    column: Column
    time_encoding: TimeEncoding = NUMERIC_ENCODING
    levels: tuple[Hashable, ...] = ()
    typical: float = 0.0  # The encoded median, or the most frequent level.

    @cached_property
    def level_indices(self) -> dict[Hashable, int]:
        return {label: index for index, label in enumerate(self.levels)}

    def encode(self, values: Any) -> Array:
        """Convert to floats of the same shape, with NaN where a value is missing."""
        noun = f"values of {self.name!r}"
        if not self.levels:
            return as_floats(self.time_encoding.encode(values, noun), noun)
        labels, shape = _flatten_labels(values)
        return self.encode_labels([labels]).reshape(shape)

    def encode_labels(self, columns: Sequence[pd.Series]) -> Array:
        """Return each row's level. The levels of several `columns` are tuples."""
        labels, indices = factorize_labels(columns)
        levels = [self.level_indices.get(label, UNSEEN_LEVEL) for label in labels]
        return np.array([*levels, np.nan])[indices]

    def to_labels(self, values: Any) -> Any:
        """Return `values` as an array of labels, which keeps any unseen level."""
        if self.levels:
            labels, shape = _flatten_labels(values)
            return labels.to_numpy(object).reshape(shape)
        return np.asarray(self.time_encoding.decode(self.encode(values)))

    def to_coordinate(self, x: Array) -> NDArray[Any]:
        """Decode a vector to values that netCDF and ArviZ accept."""
        if not self.levels:
            return self.time_encoding.to_local_time(x)
        labels = pd.Index(self.levels, tupleize_cols=False)
        is_plain = labels.dtype.kind in "iufM" and not getattr(labels, "tz", None)
        if is_plain and (x != UNSEEN_LEVEL).all():
            return labels.to_numpy()[x.astype(int)]
        return np.array([*map(str, self.levels), "unseen"])[x.astype(int)]

    def format_values(self, x: Array) -> list[str]:
        """Return the shortest texts that tell these encoded values apart."""
        if self.levels:
            return [
                "unseen" if k == UNSEEN_LEVEL else str(self.levels[int(k)]) for k in x
            ]
        span = float(np.ptp(x)) or self.column.upper - self.column.lower
        for spread, digits in ((span, 4), (span / 1e3, 8), (0.0, 17)):
            texts = [self.time_encoding.format_value(v, spread, digits) for v in x]
            if len(set(texts)) == len(set(x)):
                break
        return texts

    def find_extrapolated(self, x: Array) -> NDArray[np.bool_]:
        """Flag unseen levels, and values outside the range of the data."""
        lower, upper, period, _ = self.column
        return ((x < lower) | (x > upper)) & (not period)


def _flatten_labels(values: Any) -> tuple[pd.Series, tuple[int, ...]]:
    if np.ma.isMaskedArray(values):
        values = np.ma.filled(values.astype(object), np.nan)
    if isinstance(values, np.ndarray) or hasattr(values, "coords"):
        return pd.Series(np.asarray(values).ravel()), np.shape(values)
    if isinstance(values, tuple) or np.isscalar(values) or not np.iterable(values):
        return pd.Series([values]), ()
    if isinstance(values, pd.MultiIndex):
        values = values.to_flat_index()
    dtype = object if isinstance(values, list) else None  # Keeps integers beside None.
    return pd.Series(values, dtype=dtype), (len(values),)


@dataclass(frozen=True, eq=False)
class Covariates:
    """The covariates of a fit, in the order of the columns of its `x`."""

    items: tuple[Covariate, ...]
    has_names: bool = False  # If not, new tables are matched by position.
    is_table: bool = False  # If so, an array of the shape (rows, 1) is a table too.

    @property
    def names(self) -> list[str]:
        return [covariate.name for covariate in self.items]

    @property
    def columns(self) -> list[Column]:
        return [covariate.column for covariate in self.items]

    def get_index(self, name: Any, parameter: str) -> int:
        (key,) = key_by_column({name: None}, self.names, parameter)
        return self.names.index(key)

    def select_columns(
        self, table: Any, overrides: Mapping[str, Any] | None = None
    ) -> list[Any]:
        """Return the aligned values of each covariate, from `overrides` or `table`."""
        names, overrides = self.names, overrides or {}
        columns = self._name_columns(table, set(names) - set(overrides))
        columns |= overrides
        if absent := [name for name in names if name not in columns]:
            raise ValueError(
                f"{len(absent)} of {len(names)} covariates are not given: {absent}."
            )
        columns = compute_columns({f"values of {k!r}": columns[k] for k in names})
        return list(align_columns(dict(map(_as_native_item, columns.items()))).values())

    def encode(self, columns: Sequence[Any]) -> Array:
        """Broadcast the result of `select_columns` to the shape (..., covariates)."""
        arrays = list(map(Covariate.encode, self.items, columns, strict=True))
        try:
            return np.stack(np.broadcast_arrays(*arrays), axis=-1)
        except ValueError:
            shapes = dict(zip(self.names, map(np.shape, arrays), strict=True))
            raise ValueError(f"The covariates' shapes differ: {shapes}.") from None

    def override(self, x: Array, values: Mapping[Any, Any], parameter: str) -> Array:
        """Return a copy of the rows `x`, with one new value for some covariates."""
        x = x.copy()
        for name, value in key_by_column(values, self.names, parameter).items():
            index = self.names.index(name)
            encoded = self.items[index].encode(value)
            if np.ndim(encoded) or not np.isfinite(encoded):
                raise ValueError(
                    f"{parameter} must give {name!r} one finite value, not {value!r}."
                )
            x[..., index] = encoded
        return x

    def require_finite(self, x: Array) -> None:
        for name, values in zip(self.names, np.moveaxis(x, -1, 0), strict=True):
            counts = np.isnan(values).sum(), np.isinf(values).sum()
            raise_if_not_finite(name, *counts, values.size, advice="")

    def find_extrapolated(self, x: Array) -> NDArray[np.bool_]:
        """Flag the rows of `x` that are outside the data in any covariate."""
        flags = [c.find_extrapolated(x[..., k]) for k, c in enumerate(self.items)]
        return np.any(flags, axis=0)

    def _name_columns(self, table: Any, required: set[str]) -> dict[str, Any]:
        names = self.names
        columns = get_table_columns(table)
        if columns is None and isinstance(table, pd.Series):  # One row of a table.
            is_row = len(names) > 1 or (self.has_names and names[0] in table.index)
            columns = dict(table.items()) if is_row else None
        if columns is not None:
            named = {str(name): column for name, column in columns.items()}
            if self.has_names or required <= set(named) or len(named) != len(names):
                return named
            return dict(zip(names, columns.values(), strict=True))
        is_matrix = self.is_table and np.shape(table)[1:] == (1,)
        if len(names) == 1 and not is_matrix:
            return {names[0]: table}
        matrix = table if isinstance(table, np.ndarray) else np.array(table, object)
        if matrix.shape[-1:] != (len(names),):
            raise ValueError(
                f"covariates must be a table or a mapping with the columns {names}, or "
                f"an array with {len(names)} columns, not of shape {matrix.shape}."
            )
        return dict(zip(names, np.moveaxis(matrix, -1, 0), strict=True))


def _as_native_item(item: tuple[str, Any]) -> tuple[str, Any]:
    noun, column = item  # An array keeps its shape, because it broadcasts.
    return noun, column if isinstance(column, np.ndarray) else as_native_column(column)


def raise_if_not_finite(
    name: str, nan_count: int, inf_count: int, size: int, advice: str = MISSING_ADVICE
) -> None:
    noun, suffix = "covariate values", f"in the column {name!r}"
    raise_if_count(nan_count, size, noun, f"are NaN or missing {suffix}", advice)
    raise_if_count(inf_count, size, noun, f"are infinite {suffix}")


def is_factor(values: pd.Series, name: str) -> bool:
    """Whether a column holds labels, and not numbers, dates or durations."""
    if values.dtype == "category":
        return True
    inferred_type = pd.api.types.infer_dtype(values)
    if inferred_type in _MIXED_TYPES:
        is_number = values.dropna().map(lambda value: isinstance(value, Number))
        raise_if_any(
            ~is_number & is_number.any(),
            "covariate values",
            f"are not numbers in the column {name!r}, unlike the others",
            "Convert the column to numbers, or to a categorical.",
        )
    is_numeric = inferred_type in _NUMERIC_TYPES or values.isna().all()
    return not (is_numeric or detect_time_encoding(values).is_temporal)


def create_factor(name: str, columns: Sequence[pd.Series]) -> Covariate:
    """Return the factor whose levels are the distinct rows of `columns`."""
    levels = tuple(factorize_labels(columns)[0])
    if len(levels) > MAX_LEVELS:
        raise ValueError(
            f"{len(levels):,} groups are past the limit of {MAX_LEVELS:,}, in the "
            f"column {name!r}. If the labels are numbers on a scale, pass them as "
            "numbers to fit_conditional."
        )
    column = Column(0.0, len(levels) - 1.0, level_count=len(levels))
    return Covariate(name, column, levels=levels)


def create_smooth_covariate(name: str, values: pd.Series, period: Any) -> Covariate:
    """Choose the time encoding of a column. Its range is left unset."""
    detected = detect_time_encoding(values, cyclic=period is not None)
    encoding = TimeEncoding(
        detected.kind,
        detected.zone,
        cyclic=period is not None,
        utc_offset=detected.utc_offset,
    )
    if encoding.kind == "date":  # Days count from the first date, to keep precision.
        first_day = detected.encode(values.dropna()[:1], name)
        encoding = encoding._replace(origin=str(detected.to_local_time(first_day)[0]))
    column = Column(np.nan, np.nan, _encode_period(period, encoding, name))
    return Covariate(name, column, encoding)


def _encode_period(period: Any, encoding: TimeEncoding, name: str) -> float:
    if period is None:
        return 0.0
    is_duration = isinstance(period, str | datetime.timedelta | np.timedelta64)
    if is_duration != encoding.is_temporal:
        expected = "a number" if is_duration else 'a duration, such as "365.25D"'
        raise ValueError(
            f"The column {name!r} holds {encoding.kind}s, so period must be "
            f"{expected}, not {period!r}."
        )
    length = as_floats(encoding.difference_encoding.encode(period, "period"), "period")
    if isinstance(period, bool) or np.ndim(length) or not 0 < length < np.inf:
        raise ValueError(f"period must be one positive length, not {period!r}.")
    return float(length)
