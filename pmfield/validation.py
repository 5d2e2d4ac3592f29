"""Convert arguments to arrays and numbers, or raise a ValueError with the cause."""

import operator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from pmfield.kernels.compile import Array

RandomState = int | np.random.Generator | np.random.RandomState | None

MISSING_ADVICE = 'Remove or mask them, or fit with missing="omit".'
ORDERS = (1, 2, 3)
# Limits that turn an allocation of many gigabytes into an error.
MAX_CELLS = 2**24
MAX_DRAWN_VALUES = 2 * 10**8
MAX_KNOTS = 2**16
MAX_ROWS = 2 * 10**7
MAX_TOTAL_COUNT = 1e12  # Beyond this, round-off dominates the log likelihood.


def raise_if_any(
    is_invalid: ArrayLike, name: str, fault: str, advice: str = ""
) -> None:
    """Raise "3 of 203 <name> <fault>" if any entry of `is_invalid` is true."""
    if count := int(np.count_nonzero(is_invalid)):
        raise_if_count(count, np.size(is_invalid), name, fault, advice)


def raise_if_count(
    count: float, size: float, name: str, fault: str, advice: str = ""
) -> None:
    if count:
        raise ValueError(f"{count:.0f} of {size:.0f} {name} {fault}. {advice}".strip())


def as_floats(values: Any, name: str) -> Array:
    """Convert to float64 of the same shape, with NaN for missing or masked entries."""
    if type(values) is np.ndarray and values.dtype == np.float64:
        return values
    if type(values) is float:
        return np.array(values)
    if np.ma.isMaskedArray(values):
        return np.where(
            np.ma.getmaskarray(values), np.nan, as_floats(values.data, name)
        )
    array = np.asarray(values)
    if array.dtype.kind == "O":
        import pandas as pd

        array = np.where(pd.isna(array), np.nan, array)
    first = array.flat[0] if array.size else None
    if array.dtype.kind in "mM" or hasattr(first, "year") or hasattr(first, "days"):
        raise ValueError(
            f"{name} are dates or durations, which do not fit here. Convert them, "
            "such as with (t - t.min()) / np.timedelta64(1, 'D') for days."
        )
    if array.dtype.kind not in "biufO":
        raise ValueError(f"{name} must be real numbers, not {array.dtype}.")
    try:
        return array.astype(np.float64, copy=False)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be real numbers: {error}") from None


def as_column(values: Any, name: str) -> Any:
    """Convert to a 1-D NumPy, masked or Dask array of numbers.

    Numbers keep their dtype and are not copied. The shape (n, 1) is accepted.
    """
    array = values.data if hasattr(values, "coords") else values  # xarray
    if not (np.ma.isMaskedArray(array) or hasattr(array, "to_delayed")):
        array = np.asarray(array)
        if array.dtype.kind not in "biuf":
            array = as_floats(values, name)
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    if array.ndim != 1:
        raise ValueError(f"{name} must be one-dimensional, not of shape {array.shape}.")
    return array


def is_dask_collection(values: Any) -> bool:
    """Test for a Dask array or frame, or an xarray object that wraps one."""
    if hasattr(values, "coords"):
        return bool(values.chunks)
    return hasattr(type(values), "to_delayed")


def require_row_limit(row_count: int, advice: str = "") -> None:
    if row_count > MAX_ROWS:
        message = f"{row_count:,} rows are past the limit of {MAX_ROWS:,}. {advice}"
        raise ValueError(message.strip())


def materialize(values: Any) -> Any:
    """Compute a Dask array, keeping its mask. Return anything else unchanged."""
    if not is_dask_collection(values):
        return values
    if hasattr(values, "chunks"):  # Only arrays know their size in advance.
        require_row_limit(values.size)
    return values.compute()


def as_vector(values: Any, name: str) -> Array:
    """Convert to a 1-D array of floats, with NaN for missing or masked entries."""
    return as_floats(as_column(materialize(values), name), name)


def require_finite(values: Array, name: str) -> None:
    if np.count_nonzero(is_finite := np.isfinite(values)) < is_finite.size:
        raise_if_any(np.isnan(values), name, "are NaN or missing", MISSING_ADVICE)
        raise_if_any(np.isinf(values), name, "are infinite", "Remove or mask them.")


def as_samples(values: Any, name: str = "values") -> Array:
    """Convert to a finite 1-D array of floats, without the masked entries."""
    array = as_vector(values, name)
    if np.ma.isMaskedArray(values):
        array = array[~np.ma.getmaskarray(values).ravel()]
    require_finite(array, name)
    return array


def require_non_negative(values: Array, name: str) -> None:
    """Raise unless all counts, weights or noise values are finite and at least 0."""
    require_finite(values, name)
    advice = ""
    if name in ("counts", "weights"):
        advice = (
            "A density cannot be negative. To subtract a background, model the values "
            "as a mixture of signal and background, as the PyMC guide shows."
        )
    raise_if_any(values < 0, name, "are negative", advice)
    if name == "counts" and values.sum() > MAX_TOTAL_COUNT:
        raise ValueError(f"counts sum to {values.sum():g}, past {MAX_TOTAL_COUNT:g}.")


def is_frequency_table(counts: Any) -> bool:
    """Test for a Series of counts whose index holds bins or values out of order.

    Such a Series comes from `value_counts`, which sorts by frequency.
    """
    if not hasattr(counts, "iloc") or counts.ndim != 1:
        return False
    index = counts.index
    if index.is_monotonic_increasing:
        return False
    if "interval" in repr(index.dtype):
        return True
    if counts.name not in ("count", "proportion"):
        return False
    # A numeric index may also be the row labels of a table that was sorted.
    has_values = index.dtype.kind in "biufmM" and counts.is_monotonic_decreasing
    return has_values or bool(getattr(index, "ordered", False))


def sort_by_bin(counts: Any) -> Any:
    """Order counts by bin, because `value_counts` orders them by frequency."""
    return counts.sort_index() if is_frequency_table(counts) else counts


def as_counts(values: Any, cells: int) -> Array:
    """Return a copy of one non-negative count per cell."""
    counts = np.array(as_floats(sort_by_bin(values), "counts"), order="C")
    counts = counts[:, 0] if counts.shape[1:] == (1,) else counts
    if counts.shape != (cells,):
        raise ValueError(
            f"counts must have shape ({cells},), one per cell, not {counts.shape}. "
            "For raw samples, pass grid.counts(x)."
        )
    if not (counts.min() >= 0 and np.isfinite(counts.max())):
        require_finite(counts, "counts")
        raise_if_any(counts < 0, "counts", "are negative")
    return counts


def as_curve(knots: Any, logs: Any, tails: Any, periodic: bool) -> list[Array]:
    """Return checked copies of the three arrays that define a `Density`."""
    arrays = {
        name: np.array(as_floats(values, name))
        for name, values in (("knots", knots), ("logs", logs), ("tails", tails))
    }
    knots, logs, tails = arrays.values()
    has_knots = knots.ndim == 1 and knots.size >= 2
    if not has_knots or logs.shape != knots.shape or tails.shape != (2,):
        raise ValueError(
            "A density needs two or more knots, as many logs and two tails, not the "
            f"shapes {knots.shape}, {logs.shape} and {tails.shape}."
        )
    for name, values in arrays.items():
        require_finite(values, name)
    is_unordered = (knots[1:] < knots[:-1]) | (knots[0] == knots[-1])
    raise_if_any(is_unordered, "gaps between knots", "do not rise")
    is_invalid_tail = tails != 0 if periodic else tails < 0
    raise_if_any(is_invalid_tail, "tails", "are negative or on a circle")
    return [knots, logs, tails]


def as_order(order: Any, cells: int | None = None) -> int:
    if isinstance(order, bool) or np.ndim(order) != 0 or order not in ORDERS:
        raise ValueError(f"order must be 1, 2 or 3, not {order!r}.")
    if cells is not None and cells <= order:
        raise ValueError(f"order {order} needs more than {order} cells, not {cells}.")
    return int(order)


def as_scale(value: Any, name: str = "ell") -> float:
    """Return one positive number, which may be infinite."""
    array = as_floats(value, name)
    if array.ndim != 0:
        raise ValueError(f"{name} must be one number, not of shape {array.shape}.")
    if not array > 0:
        raise ValueError(f"{name} must be positive, not {array}.")
    return float(array)


def as_probability(value: Any, name: str = "prob") -> float:
    if np.ndim(value) != 0 or not 0 < value < 1:
        raise ValueError(f"{name} must lie between 0 and 1, not {value!r}.")
    return float(value)


def as_quantiles(values: Any) -> Array:
    q = as_floats(values, "q")
    raise_if_any(~((q >= 0) & (q <= 1)), "quantiles", "lie outside [0, 1]")
    return q


def as_whole_number(value: Any, name: str, least: int, most: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise ValueError(f"{name} must be a whole number, not {value!r}.") from None
    if not least <= number <= most:
        raise ValueError(f"{name} must be from {least} to {most:,}, not {number:,}.")
    return number


def as_draw_count(size: Any, cells: int) -> int:
    """Return a number of draws, of `cells` values each, within the memory limit."""
    name = f"size (draws of {cells:,} values each)"
    return as_whole_number(size, name, 1, MAX_DRAWN_VALUES // cells)
