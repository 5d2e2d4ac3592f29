"""The steps of `read_table`, from the user's arguments to aligned numeric columns.

Columns are held in a dict, keyed by the plural nouns that error messages use for them.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pmfield.data.alignment import align_columns, has_labels, match_frequencies
from pmfield.data.containers import (
    as_native_column,
    compute_columns,
    unwrap_single_column,
)
from pmfield.data.reading import Intervals, resolve_column
from pmfield.data.row_checks import Flags
from pmfield.data.support import as_pair
from pmfield.data.time_encoding import (
    NUMERIC_ENCODING,
    TimeEncoding,
    as_periods,
    detect_time_encoding,
)
from pmfield.kernels.compile import Array
from pmfield.validation import raise_if_any, require_finite, require_non_negative

VALUES = "values"  # Of a single response, or the lower ends of its intervals.
UPPER_ENDS = "upper ends"
COUNTS = "counts"
WEIGHTS = "weights"
NOISE = "noise values"
EVENTS = "events"
LIMITS = ("lower truncation limits", "upper truncation limits")


def split_pairs(arguments: Mapping[str, Any], truncation: Any) -> dict[str, Any]:
    """Give each end of `Intervals` and of `truncation` its own key."""
    columns = dict(arguments)
    if isinstance(intervals := columns.get(VALUES), Intervals):
        if EVENTS in columns:
            raise ValueError("events goes with plain times, not with Intervals.")
        ends = as_pair((intervals.lower, intervals.upper), "Intervals")
        columns[VALUES], columns[UPPER_ENDS] = ends
    if truncation is not None:
        columns |= zip(LIMITS, as_pair(truncation, "truncation"), strict=True)
    return columns


def get_response_column(columns: Mapping[str, Any]) -> Any:
    """Return the first response column, passing over a scalar end of `Intervals`."""
    if UPPER_ENDS in columns and not np.ndim(columns[VALUES]):
        return columns[UPPER_ENDS]
    return next(iter(columns.values()))


def load_arguments(
    arguments: Mapping[str, Any], data: Mapping[Any, Any] | None
) -> dict[str, Any]:
    """Look up names in `data`, compute lazy columns, and put all rows in one order.

    A Dask array stays lazy if it is the only argument.
    """
    # In these arguments, a string that names no column is a date or a duration.
    literal_nouns = [NOISE, *LIMITS]
    if UPPER_ENDS in arguments and data is None:
        literal_nouns += [VALUES, UPPER_ENDS]
    columns = {}
    for noun, argument in arguments.items():
        is_column_name = isinstance(argument, str) and argument in (data or ())
        if is_column_name or noun not in literal_nouns:
            argument = resolve_column(argument, data)
        columns[noun] = unwrap_single_column(argument)
    if len(columns) > 1:
        columns = compute_columns(columns)
    columns = {noun: _as_array_like(column) for noun, column in columns.items()}
    if VALUES in columns and not has_labels(values := get_response_column(columns)):
        for noun in {COUNTS, WEIGHTS} & columns.keys():
            columns[noun] = match_frequencies(columns[noun], values)
    return align_columns(columns)


def _as_array_like(column: Any) -> Any:
    column = as_native_column(column)
    if not isinstance(column, list | tuple | range):
        return column
    item_types = set(map(type, column))
    if len(item_types) <= 1 and item_types <= {int, float, str, list, np.ndarray}:
        return np.asarray(column)
    import pandas as pd

    # Unlike NumPy, pandas keeps tuples whole and does not turn numbers into strings.
    index = pd.Index(list(column), tupleize_cols=False)
    if index.dtype.kind == "f" and index.hasnans:  # Keep large integers distinct.
        return pd.Index(list(column), dtype=object)
    return index


def split_ranges(columns: dict[str, Any]) -> None:
    """Replace a response of pandas periods or intervals by its two ends, in place."""
    values: Any = columns.get(VALUES)
    if not hasattr(values, "dtype") or {UPPER_ENDS, EVENTS} & columns.keys():
        return
    dtype = getattr(values.dtype, "categories", values).dtype
    if dtype.name.startswith("interval"):
        import pandas as pd

        # A missing interval has NaN ends, which integers cannot hold.
        is_integer = dtype.subtype.kind in "iu"
        intervals = pd.IntervalIndex(
            np.asarray(values), dtype="interval[float64]" if is_integer else None
        )
        columns[VALUES], columns[UPPER_ENDS] = intervals.left, intervals.right
    elif (periods := as_periods(values)) is not None:
        # `encode_pair` takes the start of a lower end and the end of an upper end.
        columns[VALUES] = columns[UPPER_ENDS] = periods


def encode_times(columns: dict[str, Any], noun: str, periodic: bool) -> TimeEncoding:
    """Convert the response `noun`, its noise and its limits to days, in place."""
    ends = [columns[key] for key in (noun, UPPER_ENDS) if key in columns]
    encodings = (detect_time_encoding(end, periodic) for end in ends)
    encoding = next((e for e in encodings if e.is_temporal), NUMERIC_ENCODING)
    if not encoding.is_temporal:
        return encoding
    if UPPER_ENDS in columns:
        lower, upper = encoding.encode_pair(ends, "interval ends")
        # One missing date is an open end, but a row with two is missing.
        is_missing = np.ma.filled(np.isinf(lower) & np.isinf(upper), False)
        if np.any(is_missing):
            lower = lower + np.where(is_missing, np.nan, 0.0)
        columns[noun], columns[UPPER_ENDS] = lower, upper
    else:
        columns[noun] = encoding.encode(columns[noun], noun)
    if NOISE in columns:
        columns[NOISE] = encoding.difference_encoding.encode(columns[NOISE], "noise")
    if LIMITS[0] in columns:
        limits = encoding.encode_pair([columns[key] for key in LIMITS], "truncation")
        columns |= zip(LIMITS, limits, strict=True)
    return encoding


def count_rows(vectors: Mapping[str, Any]) -> int:
    """Return the length that all `vectors` must share, or 1 if there are none."""
    row_count = next(map(len, vectors.values()), 1)
    for noun, vector in vectors.items():
        if len(vector) != row_count:
            raise ValueError(f"There are {len(vector)} {noun} for {row_count} rows.")
    return row_count


def find_complete_rows(
    vectors: Mapping[str, Any], missing: str
) -> tuple[Flags | None, int]:
    """Return which rows are neither masked nor omitted, and how many are omitted.

    The flags are None if all rows are complete.
    """
    is_masked: Any = False
    is_missing: Any = False
    for vector in vectors.values():
        if np.ma.is_masked(vector):
            is_masked = is_masked | np.ma.getmaskarray(vector)
        if missing == "omit":
            import pandas as pd

            values = vector.data if np.ma.isMaskedArray(vector) else vector
            is_missing = is_missing | np.asarray(pd.isna(values))
    is_excluded = is_masked | is_missing
    if not np.count_nonzero(is_excluded):
        return None, 0
    return ~is_excluded, int(np.count_nonzero(is_excluded) - np.sum(is_masked))


def omit_lazily(values: Any) -> tuple[Any, int]:
    """Return a Dask array without its NaNs, and the number of those."""
    from dask.array.ma import filled

    is_missing = filled(np.isnan(values), False)
    return values[~is_missing], int(is_missing.sum())


def read_amounts(
    arrays: Mapping[str, Array], is_used: Flags | None
) -> tuple[dict[str, Array], Flags | None]:
    """Check the counts and the weights, and exclude the rows where either is 0."""
    amounts = {noun: arrays[noun] for noun in (COUNTS, WEIGHTS) if noun in arrays}
    if not amounts:
        return amounts, is_used
    for noun, values in amounts.items():
        require_non_negative(values if is_used is None else values[is_used], noun)
    is_positive = np.all([values > 0 for values in amounts.values()], axis=0)
    is_used = is_positive if is_used is None else is_used & is_positive
    amounts = {noun: np.where(is_used, values, 0.0) for noun, values in amounts.items()}
    if WEIGHTS in amounts:  # The scale is arbitrary, and its square must not overflow.
        amounts[WEIGHTS] /= amounts[WEIGHTS].max(initial=0) or 1
    return amounts, None if is_used.all() else is_used


def read_events(events: Array, times: NDArray[Any], is_used: Flags | None) -> Array:
    """Return the upper ends of survival times, which are infinite if censored."""
    used_rows = slice(None) if is_used is None else is_used
    require_finite(times[used_rows], "times")
    require_finite(events[used_rows], EVENTS)
    is_invalid = ~np.isin(events[used_rows], (0, 1))
    advice = "Use 1 or True where the event was seen."
    raise_if_any(is_invalid, EVENTS, "are neither 0 nor 1", advice)
    return np.where(events == 1, times, np.inf).astype(float)
