"""Check the rows of one response against its support and its truncation limits."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from pmfield.data.reading import NOISE_RADIUS, check_intervals
from pmfield.data.support import Support
from pmfield.kernels.compile import Array
from pmfield.validation import (
    MISSING_ADVICE,
    as_floats,
    raise_if_any,
    require_finite,
    require_non_negative,
)

type Flags = NDArray[np.bool_]


def check_rows(
    noun: str,
    lower: NDArray[Any],
    upper: Array | None,
    support: Support,
    *,
    is_used: Flags | None,
    noise: Array | None,
    truncation: tuple[Array, Array] | None,
) -> None:
    """Raise if a used row is not finite, or lies outside its support or its limits."""
    is_exact = upper is None and noise is None and truncation is None
    if is_exact and _are_within_support(lower, support, is_used):
        return
    rows = np.arange(len(lower)) if is_used is None else np.flatnonzero(is_used)
    lower = as_floats(lower[rows], noun)
    if upper is None:
        require_finite(lower, noun)
        upper = lower
    else:
        upper = upper[rows]
        check_intervals(lower, upper, support, MISSING_ADVICE)
    radius: Array | float = 0.0
    if noise is not None:
        require_non_negative(noise[rows], "noise values")
        radius = NOISE_RADIUS * noise[rows]
    if not support.periodic:
        start, stop = support.lower - radius, support.upper + radius
        raise_if_any(
            _is_disjoint(lower, upper, start, stop),
            noun if np.array_equal(lower, upper) else "intervals",
            f"lie outside the bounds [{support.lower:g}, {support.upper:g}]",
        )
        lower = np.where(np.isinf(lower), lower, np.maximum(lower, start))
        upper = np.where(np.isinf(upper), upper, np.minimum(upper, stop))
    if truncation is not None:
        start, stop = (limit[rows] for limit in truncation)
        _check_truncation(lower, upper, start, stop, support, rows)


def _are_within_support(
    values: NDArray[Any], support: Support, is_used: Flags | None
) -> bool:
    """Test exact values by their extremes, which needs no copy of a large array."""
    where = True if is_used is None else is_used
    if not (values.size and np.any(where)):
        return True
    first_used = values[np.argmax(where)]
    low = float(values.min(where=where, initial=first_used))
    high = float(values.max(where=where, initial=first_used))
    is_inside = support.periodic or support.lower <= low <= high <= support.upper
    return is_inside and bool(np.isfinite([low, high]).all())


def _is_disjoint(
    lower: Array, upper: Array, start: Array | float, stop: Array | float
) -> Flags:
    """Flag values outside [start, stop], and intervals that at most touch it."""
    lower_end, upper_end = np.maximum(lower, start), np.minimum(upper, stop)
    return (lower_end > upper_end) | ((lower_end == upper_end) & (lower < upper))


def _check_truncation(
    lower: Array,
    upper: Array,
    start: Array,
    stop: Array,
    support: Support,
    positions: NDArray[np.intp],
) -> None:
    is_truncated = (start != -np.inf) | (stop != np.inf)
    if support.periodic and is_truncated.any():
        raise ValueError("A periodic fit cannot be truncated. Pass the arc as bounds.")
    raise_if_any(np.isnan(start) | np.isnan(stop), "truncation limits", "are NaN")
    covers_limits = (lower <= start) & (upper >= stop)
    is_invalid = _is_disjoint(lower, upper, start, stop) | covers_limits
    is_invalid &= is_truncated
    first_positions = ", ".join(map(str, positions[is_invalid][:10]))
    raise_if_any(
        is_invalid,
        "rows",
        "were never observed within their truncation limits, as when exit <= entry",
        f"The first positions are {first_positions}. Correct or remove them.",
    )
