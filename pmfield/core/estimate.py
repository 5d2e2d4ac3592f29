"""The posterior of a quantity, as draws."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from pmfield.data.formatting import DEFAULT_DIGITS, MAX_DIGITS, format_number
from pmfield.kernels.compile import Array
from pmfield.validation import as_probability

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False, repr=False)
class Estimate(np.lib.mixins.NDArrayOperatorsMixin):
    """The posterior of a number or an array.

    Arithmetic, comparisons and NumPy's elementwise functions act draw by draw, so the
    mean of a comparison is its probability. `float` gives the mean, and a format such
    as ".2f" gives the mean and the 90% interval.

    Parameters
    ----------
    draws
        The first axis runs over the draws.
    period
        The bounds of an angle's circle. Its draws are unwrapped around their centre.
    extrapolated
        Whether the answer rests on a range that the data do not show.
    index
        The label of each element of an array, in row-major order. Arithmetic goes by
        position, and keeps the labels if the labelled operands agree on them.

    Examples
    --------
    >>> estimate = pmf.Estimate(np.arange(101.0))
    >>> print(2 * estimate)
    100 (90%: 10 to 190)
    >>> round(float(estimate > 80), 2)
    0.2
    """

    draws: Array
    period: tuple[float, float] | None = None
    extrapolated: bool = False
    index: pd.Index | None = None
    __pandas_priority__ = 5000  # Arithmetic with a Series returns an Estimate.

    def __post_init__(self) -> None:
        if self.index is not None and len(self.index) != self.draws[0].size:
            raise ValueError(
                f"index has {len(self.index)} labels for {self.draws[0].size} elements."
            )

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any
    ) -> Any:
        has_dated_operand = any(hasattr(x, "time_encoding") for x in inputs)
        if method != "__call__" or options or ufunc.signature or has_dated_operand:
            return NotImplemented
        estimates = [x for x in inputs if isinstance(x, Estimate)]
        if len(sizes := {len(x.draws) for x in estimates}) > 1:
            raise ValueError(
                f"Estimates with {sorted(sizes)} draws cannot be combined."
            )
        # With the draws on the last axis, the other axes broadcast as usual.
        arrays = [
            np.moveaxis(x.draws, 0, -1)
            if isinstance(x, Estimate)
            else np.asarray(x)[..., None]
            for x in inputs
        ]
        draws = np.moveaxis(ufunc(*arrays), -1, 0).astype(float)
        indexes = [
            x.index
            for x in estimates
            if x.index is not None and x.draws.shape == draws.shape
        ]
        has_common_index = indexes and all(map(indexes[0].equals, indexes))
        return Estimate(
            draws,
            extrapolated=any(x.extrapolated for x in estimates),
            index=indexes[0] if has_common_index else None,
        )

    def __bool__(self) -> bool:
        raise ValueError(
            "An Estimate is uncertain. The mean of a comparison is its probability."
        )

    def __float__(self) -> float:
        return float(self.mean)

    def __repr__(self) -> str:
        return format(self)

    def __format__(self, spec: str) -> str:
        if spec:
            return self.describe(lambda value: format(value, spec))
        digits = self._count_digits()
        return self.describe(lambda value: format_number(value, digits))

    def _count_digits(self) -> int:
        """Return the significant digits that tell the ends of every interval apart."""
        lower, upper = self.interval()
        with np.errstate(all="ignore"):
            digits = np.log10(np.abs(self.mean) / (upper - lower)) + 2
        return int(np.max(digits, initial=DEFAULT_DIGITS, where=digits <= MAX_DIGITS))

    def describe(self, write: Callable[[float], str]) -> str:
        """Return the mean and the 90% interval as text.

        Parameters
        ----------
        write
            A function that formats one value.

        Returns
        -------
        str
            One line for a number, or a table for an array.

        Examples
        --------
        >>> pmf.Estimate(np.arange(101.0)).describe("{:.0f} m".format)
        '50 m (90%: 5 m to 95 m)'
        """
        columns = [list(map(write, np.ravel(c))) for c in (self.mean, *self.interval())]
        if self.draws.ndim == 1:
            (mean,), (lower,), (upper,) = columns
            suffix = "; extrapolated" if self.extrapolated else ""
            return f"{mean} (90%: {lower} to {upper}{suffix})"
        index = self._get_row_index()
        levels = [index.get_level_values(k) for k in range(index.nlevels)]
        header = ["" if name is None else str(name) for name in index.names]
        rows = [
            (*header, "mean", "5%", "95%"),
            *zip(*map(_format_labels, levels), *columns, strict=True),
        ]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.rjust, row, widths, strict=True)) for row in rows]
        if self.extrapolated:
            lines.append("Some are extrapolated beyond the data.")
        return "\n".join(lines)

    def to_frame(self, prob: float = 0.9) -> pd.DataFrame:
        """Tabulate the posterior, with a row for each element.

        Parameters
        ----------
        prob
            The probability of the central credible interval.

        Returns
        -------
        pandas.DataFrame
            The columns are "mean", "sd", "lower" and "upper". The rows are labelled by
            `index` or, without one, by position.

        Examples
        --------
        >>> fit = pmf.fit(np.random.default_rng(0).normal(50, 3, 5000))
        >>> fit.quantile([0.5, 0.9]).to_frame().round()
             mean   sd  lower  upper
        q
        0.5  50.0  0.0   50.0   50.0
        0.9  54.0  0.0   54.0   54.0
        """
        import pandas as pd

        lower, upper = self.interval(prob)
        columns = {"mean": self.mean, "sd": self.sd, "lower": lower, "upper": upper}
        return pd.DataFrame(
            {name: np.ravel(column) for name, column in columns.items()},
            self._get_row_index(),
        )

    def _get_row_index(self) -> pd.Index:
        import pandas as pd

        if self.index is not None:
            return self.index
        if self.draws.ndim > 2:
            return pd.MultiIndex.from_product(map(range, self.draws.shape[1:]))
        return pd.RangeIndex(self.draws[0].size)

    @property
    def mean(self) -> Array:
        """The posterior mean."""
        return self._wrap(self.draws.mean(axis=0))

    @property
    def median(self) -> Array:
        """The posterior median."""
        return self._wrap(np.median(self.draws, axis=0))

    @property
    def sd(self) -> Array:
        """The posterior standard deviation."""
        with np.errstate(invalid="ignore"):
            return self.draws.std(axis=0)

    def interval(self, prob: float = 0.9) -> tuple[Array, Array]:
        """Return the central credible interval.

        Parameters
        ----------
        prob
            Its probability.

        Returns
        -------
        lower, upper : ndarray
            For an angle, one of them may lie beyond the bounds.

        Examples
        --------
        >>> print(*pmf.Estimate(np.arange(101.0)).interval(0.5))
        25.0 75.0
        """
        tail = (1 - as_probability(prob)) / 2
        ends = np.quantile(self.draws, [tail, 1 - tail], axis=0, method="nearest")
        if self.period:
            ends += self.mean - self.draws.mean(axis=0)
        return ends[0], ends[1]

    def _wrap(self, value: Array) -> Array:
        if self.period is None:
            return value
        lower, upper = self.period
        return lower + (value - lower) % (upper - lower)


def create_index(**labels: ArrayLike) -> pd.Index | None:
    """Return an `Estimate.index` with a level for each argument, or None for scalars.

    The arguments broadcast to the shape of the estimate.
    """
    arrays = np.broadcast_arrays(*labels.values())
    if not arrays[0].ndim:
        return None
    import pandas as pd

    index = pd.MultiIndex.from_arrays([a.ravel() for a in arrays], names=list(labels))
    return index if index.nlevels > 1 else index.get_level_values(0)


def _format_labels(level: pd.Index) -> list[str]:
    if level.dtype.kind == "f":
        return [format_number(label, 6) for label in level.astype(float)]
    return [str(label) for label in level.astype(str)]


def create_circular_estimate(draws: Array, lower: float, upper: float) -> Estimate:
    """Unwrap draws of an angle to within half a period of their circular mean."""
    turns = (draws - lower) / (upper - lower)
    center = np.angle(np.exp(2j * np.pi * turns).mean(axis=0)) / (2 * np.pi)
    turns = center + (turns - center + 0.5) % 1 - 0.5
    return Estimate(lower + turns * (upper - lower), (lower, upper))
