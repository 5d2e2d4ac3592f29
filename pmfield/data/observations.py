"""Typed records of what was observed. Each kind has its own term in the likelihood."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pmfield.kernels.compile import Array

# Follow-up has ended if one of this many last rows is censored.
_LAST_ROW_COUNT = 5


class Rows(NamedTuple):
    """`counts` values seen in [lower, upper], after a normal error of sd `noise`."""

    lower: Array
    upper: Array
    counts: Array
    noise: Array

    def take(self, index: NDArray[Any]) -> Rows:
        return Rows(*[column[index] for column in self])

    def drop_empty(self) -> Rows:
        """Return the rows with a positive count."""
        is_used = self.counts > 0
        return self if is_used.all() else self.take(is_used)

    def scale_counts(self, factor: float) -> Rows:
        return self._replace(counts=self.counts * factor)

    def sum_log_widths(self) -> float:
        """Return the sum of count * log(width) over the rows that have a width."""
        if not self.counts.size:
            return 0.0
        widths = self.upper - self.lower
        return float(self.counts[widths > 0] @ np.log(widths[widths > 0]))


NO_ROWS = Rows(*np.empty((4, 0)))


def concatenate_rows(*parts: Rows) -> Rows:
    """Return the rows in order. If only one part has any, it is not copied."""
    if len(nonempty := [part for part in parts if part.counts.size]) == 1:
        return nonempty[0]
    return Rows(*map(np.concatenate, zip(*parts, strict=True)))


class Observations(NamedTuple):
    """The data of one fit, by what each row adds to the likelihood.

    `exact` adds the density at each value. Its rows are in increasing order and have no
    noise. In a large sample, a row is a run of neighbouring values from lower to upper.
    `measured` holds rounded or noisy values, and adds the mean density over each row.
    `intervals` holds bins and censored values, and adds the probability of each row.
    `truncations` holds the limits of truncation, and divides by their probability.
    """

    exact: Rows = NO_ROWS
    measured: Rows = NO_ROWS
    intervals: Rows = NO_ROWS
    truncations: Rows = NO_ROWS

    @property
    def size(self) -> float:
        return float(sum([part.counts.sum() for part in self[:3] if part.counts.size]))

    @property
    def rows(self) -> Rows:
        """The exact, measured and interval rows together."""
        return self.exact if self.all_exact else concatenate_rows(*self[:3])

    @property
    def all_exact(self) -> bool:
        return not (self.measured.counts.size or self.intervals.counts.size)

    @property
    def is_complete(self) -> bool:
        """Whether no row is binned, censored or truncated."""
        return not (self.intervals.counts.size or self.truncations.counts.size)

    def scale_counts(self, factor: float) -> Observations:
        """Return the same rows with their counts multiplied by `factor`."""
        if factor == 1:
            return self
        return Observations(*(part.scale_counts(factor) for part in self))

    def pool_with(self, other: Observations) -> Observations:
        """Return the rows of both samples together."""
        exact, *other_kinds = map(concatenate_rows, self, other, strict=True)
        is_run = exact.lower < exact.upper
        if is_run.any():  # The runs of two samples overlap, so cut them at every end.
            edges = np.unique(exact[:2])
            counts = _spread_runs(self.exact, edges) + _spread_runs(other.exact, edges)
            runs = Rows(edges[:-1], edges[1:], counts, 0 * counts).take(counts > 0)
            exact = concatenate_rows(exact.take(~is_run), runs)
        order = exact.lower.argsort(kind="stable")
        return Observations(exact.take(order), *other_kinds)

    @property
    def truncation_interval(self) -> tuple[float, float]:
        """The limits beyond which truncation has hidden every row."""
        limits = self.truncations
        if limits.counts.size and limits.counts.sum() >= self.size * (1 - 1e-12) > 0:
            return float(limits.lower.min()), float(limits.upper.max())
        return -math.inf, math.inf

    @property
    def identified(self) -> tuple[float, float]:
        """The range in which truncation and censoring let the data show a shape."""
        low, high = self.truncation_interval
        intervals = self.intervals
        if not intervals.counts.size:
            return low, high
        is_left_open = np.isinf(intervals.lower)
        is_right_open = np.isinf(intervals.upper)
        if (is_left_open != is_right_open).any():
            lower, upper = self.rows[:2]
            starts = np.where(lower > -np.inf, lower, upper)
            stops = np.where(upper < np.inf, upper, lower)
            starts = np.sort(starts[np.isfinite(starts)])
            stops = np.sort(stops[np.isfinite(stops)])
            count = min(_LAST_ROW_COUNT, 1 + starts.size // 20)
            if (intervals.upper[is_left_open] <= starts[count - 1]).any():
                low = max(low, starts[0])
            if (intervals.lower[is_right_open] >= stops[-count]).any():
                high = min(high, stops[-1])
        return float(low), float(high)


def _spread_runs(exact: Rows, edges: Array) -> Array:
    """Return the count between neighbouring `edges`, with each run spread evenly."""
    runs = exact.take(exact.lower < exact.upper)
    if not runs.counts.size:
        return np.zeros(edges.size - 1)
    cumulative_counts = np.r_[0, runs.counts.cumsum()].repeat(2)[1:-1]
    return np.diff(np.interp(edges, np.ravel(runs[:2], "F"), cumulative_counts))


class TieModel(NamedTuple):
    """How the exact values of a sample were recorded. The default is no ties.

    Old pickles hold the fields by position, so new ones go at the end.
    """

    # Five arrays over the K distinct values, in increasing order.
    values: Array = np.empty(0)
    weighted_counts: Array = np.empty(0)
    is_single_value: Array = np.empty(0)  # 0 for a large sample's run of values, or 1.
    atom_counts: Array = np.empty(0)  # The part of each count that belongs to an atom.
    atom_probabilities: Array = np.empty(0)

    cells: Array = np.empty((2, 0))  # (2, K): what rounds to each, if steps are uneven.
    # (3, W): the step, origin and fraction of each lattice whose sites are atoms.
    heaps: Array = np.empty((3, 0))
    # The step and origin of the lattice that holds the values, or zeros.
    finest_lattice: Array = np.zeros(2)
    step: float = 0.0  # The step that most values were rounded to, or 0.
    design_effect: float = 1.0  # The sample size over its effective size.
    # The identified range as it was stated, if its ends were moved to the cells' edges.
    identified: Array = np.empty(0)
    # (K,): 1 for an atom that the smooth density leaves out, and 0 for a favourite
    # value, which it includes. Empty in formats 1 to 3.
    is_point_mass: Array = np.empty(0)
    # A further design effect, for the smooth density alone, from favourite values.
    curve_design_effect: float = 1.0

    @property
    def total_atom_count(self) -> float:
        """The number of values beyond those that the smooth density is fitted to.

        If every value is wholly an atom, that density is fitted to all of them.
        """
        if not self.values.size:
            return 0.0
        has_smooth_part = np.count_nonzero(self.atom_counts < self.weighted_counts)
        return float(self.atom_counts.sum()) if has_smooth_part else 0.0

    def find_cells(self, x: Array) -> tuple[Array, Array]:
        """Return the finest interval that is recorded as each x. It may be empty."""
        step, origin = self.finest_lattice
        if step:
            index = (x - origin) / step
            half_widths = np.where(abs(index - np.round(index)) < 0.1, step / 2, 0.0)
            return x - half_widths, x + half_widths
        if not self.cells.size:
            return x, x
        k = np.searchsorted(self.cells[1, :-1], x)
        lower, upper = self.cells[:, k]
        is_recorded = abs(x - self.values[k]) <= 1e-3 * (upper - lower)
        return np.where(is_recorded, lower, x), np.where(is_recorded, upper, x)
