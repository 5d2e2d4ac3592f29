"""Look up, compute and align the arguments that have one entry per row.

These steps keep each column's shape and type, so the PyMC distributions, whose
arguments broadcast, share them with `read_table`.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from pmfield.data.alignment import align_columns
from pmfield.data.containers import (
    as_native_column,
    compute_columns,
    get_table_columns,
    unwrap_single_column,
)
from pmfield.data.support import Support
from pmfield.kernels.compile import Array
from pmfield.validation import raise_if_any

# How many standard deviations of noise may carry a value beyond the support.
NOISE_RADIUS = 8


@dataclass(frozen=True, eq=False)
class Intervals:
    """Values known only to lie between two ends: bins, rounded or censored values.

    Parameters
    ----------
    lower, upper : array_like, scalar or str
        The ends of each row. Each is a column, one value for all rows, or the name of a
        column of `data`. An open end is infinite or None, or NaT among dates. Equal
        ends are an exact value.

    Examples
    --------
    >>> edges = np.array([0, 1, 2, 4, np.inf])
    >>> bins = pmf.Intervals(edges[:-1], edges[1:])
    >>> fit = pmf.fit(bins, (0, None), counts=[390, 240, 235, 135])
    >>> print(f"{fit.cdf(2):.1f}")
    0.6
    """

    lower: ArrayLike | None
    upper: ArrayLike | None


def read_data(data: Any) -> dict[Any, Any] | None:
    """Return the columns of the `data` argument by name, or None if it is None."""
    columns = get_table_columns(data)
    if columns is None and data is not None:
        raise ValueError("data must be a table, such as a DataFrame or a dict.")
    return columns


def resolve_column(column: Any, data: Mapping[Any, Any] | None) -> Any:
    """Return the column of `data` that a string names, and anything else unchanged."""
    if not isinstance(column, str):
        return column
    if data is None:
        raise ValueError(
            f"{column!r} looks like a column's name, but there is no data=."
        )
    if column not in data:
        raise ValueError(f"data has no column {column!r}. It has {list(data)[:20]}.")
    return data[column]


def load_columns(columns: Mapping[str, Any]) -> dict[str, Any]:
    """Compute lazy columns together, convert them, and align those with labels.

    The keys are the plural nouns by which error messages refer to the columns.
    """
    computed = compute_columns({k: unwrap_single_column(c) for k, c in columns.items()})
    return align_columns({k: as_native_column(c) for k, c in computed.items()})


def check_intervals(
    lower: Array, upper: Array, support: Support, missing_advice: str = ""
) -> None:
    """Raise if an interval is undefined, reversed, or longer than the period."""
    advice = f"An open end is -inf or inf. {missing_advice}"
    is_undefined = np.isnan(lower) | np.isnan(upper)
    raise_if_any(is_undefined, "intervals", "have a NaN end", advice)
    raise_if_any(lower > upper, "intervals", "have lower > upper")
    raise_if_any((lower == np.inf) | (upper == -np.inf), "intervals", "lie at infinity")
    if support.periodic:
        is_too_long = upper - lower > support.length * (1 + 1e-12)
        raise_if_any(is_too_long, "intervals", "are longer than the period")
