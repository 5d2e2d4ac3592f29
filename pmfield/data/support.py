"""The interval or circle on which a density may be positive."""

import datetime
from typing import Any, NamedTuple

import numpy as np

from pmfield.kernels.compile import Array
from pmfield.validation import as_floats

type Duration = datetime.timedelta | np.timedelta64 | str
type Bound = float | datetime.date | np.datetime64 | Duration | None
type Bounds = tuple[Bound, Bound] | None


class Support(NamedTuple):
    """The bounds of a density, which are joined into a circle if `periodic`."""

    lower: float
    upper: float
    periodic: bool

    @property
    def length(self) -> float:
        return self.upper - self.lower

    def wrap(self, x: Array, start: float | None = None) -> Array:
        """Map x into the period that begins at `start`, which defaults to `lower`.

        If the support is not periodic, x is returned unchanged.
        """
        if not self.periodic:
            return x
        low, high = self[:2] if start is None else (start, start + self.length)
        is_outside = ((x < low) | (x >= high)) & np.isfinite(x)
        if not is_outside.any():
            return x
        wrapped = low + (np.where(is_outside, x, low) - low) % self.length
        # Round-off can make the remainder of a tiny negative number a whole period.
        return np.where(is_outside, np.where(wrapped < high, wrapped, low), x)


def as_pair(value: Any, name: str) -> tuple[Any, Any]:
    """Return (lower, upper), with None replaced by an infinite end."""
    try:
        lower, upper = (None, None) if value is None else value
    except TypeError, ValueError:
        raise ValueError(f"{name} must be a pair (lower, upper).") from None
    return -np.inf if lower is None else lower, np.inf if upper is None else upper


def as_support(bounds: Any, periodic: bool) -> Support:
    lower, upper = (as_floats(end, "bounds") for end in as_pair(bounds, "bounds"))
    if lower.ndim or upper.ndim or not lower < upper:
        raise ValueError(
            f"bounds must be two numbers with lower < upper, not {bounds}."
        )
    if periodic and not np.isfinite(upper - lower):
        raise ValueError(f"A periodic fit needs two finite bounds, not {bounds}.")
    return Support(float(lower), float(upper), bool(periodic))
