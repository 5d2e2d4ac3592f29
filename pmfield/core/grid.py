"""The grid of cells, each of which holds the value of a field at its centre."""

import logging
import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pmfield.core.meshing import choose_centers
from pmfield.data.containers import as_native_column
from pmfield.data.likelihood_rows import build_observations
from pmfield.data.reading import Intervals
from pmfield.data.support import Bounds, Support
from pmfield.data.table import ObservationTable, read_table
from pmfield.data.time_encoding import (
    NUMERIC_ENCODING,
    TimeEncoding,
    detect_time_encoding,
)
from pmfield.kernels.compile import Array
from pmfield.kernels.density.curve import TAIL_POWER
from pmfield.validation import (
    MAX_CELLS,
    as_column,
    as_samples,
    as_whole_number,
    materialize,
    raise_if_any,
)


@dataclass(frozen=True)
class Grid:
    """Cells of equal width on an interval or a circle.

    `Grid.for_data` and `Grid.through` make unequal cells, which may be unbounded.

    Parameters
    ----------
    lower, upper : float, date or duration
        The ends. A grid of dates or durations also takes those as points.
    cells : int
        The number of cells.
    periodic : bool, default False
        Whether the ends are joined into a circle.

    Attributes
    ----------
    calendar : TimeEncoding
        The numbers of a grid of dates or durations are days. `calendar.decode` converts
        them back.

    Examples
    --------
    >>> grid = pmf.Grid(0, 1, 4)
    >>> grid.edges
    array([0.  , 0.25, 0.5 , 0.75, 1.  ])
    >>> grid.counts([0.1, 0.2, 0.9])
    array([2., 0., 0., 1.])
    """

    lower: float
    upper: float
    cells: int
    periodic: bool = False
    _centers: tuple[float, ...] = field(default=(), repr=False)  # Empty if equal.
    calendar: TimeEncoding = field(default=NUMERIC_ENCODING, repr=False, compare=False)

    def __post_init__(self) -> None:
        cells = as_whole_number(self.cells, "cells", 2, MAX_CELLS)
        ends = self.lower, self.upper
        calendar = self.calendar
        if not isinstance(self.lower, float):
            encoding = detect_time_encoding(ends, self.periodic)
            if encoding.is_temporal:
                ends = encoding.encode_pair(ends, "lower and upper")
                calendar = encoding
        lower, upper = np.array(ends, dtype=float).tolist()
        if not (lower < upper and (self._centers or math.isfinite(upper - lower))):
            raise ValueError(
                f"A grid needs finite lower < upper, not {self.lower} and {self.upper}."
            )
        min_width = 4 * math.ulp(max(abs(lower), abs(upper)))
        if self.is_uniform and (upper - lower) / cells < min_width:
            raise ValueError(
                f"{cells} cells from {lower} to {upper} are too narrow for float64. "
                "Subtract an offset from the data."
            )
        self.__dict__.update(  # The dataclass is frozen.
            lower=lower,
            upper=upper,
            cells=cells,
            periodic=bool(self.periodic),
            calendar=calendar,
        )

    @classmethod
    def through(cls, centers: ArrayLike, support: tuple[float, float, bool]) -> Self:
        """Make cells that meet halfway between the given centres.

        Parameters
        ----------
        centers : array_like
            Increasing values. On a circle they span one period, from any start.
        support : (lower, upper, periodic)
            The bounds, to which the outer cells extend, as in `Grid.support`.

        Returns
        -------
        Grid

        Examples
        --------
        >>> pmf.Grid.through([1, 2, 6], (0, 10, False)).edges
        array([ 0. ,  1.5,  4. , 10. ])
        """
        x = as_samples(centers, "centers")
        lower, upper, periodic = support
        grid = cls(lower, upper, x.size, periodic, tuple(x.tolist()))
        raise_if_any(grid.steps <= 0, "centers", "are not below the next")
        if not periodic and (x[0] < lower or x[-1] > upper):
            raise_if_any((x < lower) | (x > upper), "centers", "lie outside the bounds")
        return grid

    @classmethod
    def for_data(
        cls,
        x: ArrayLike | Intervals,
        bounds: Bounds = None,
        *,
        periodic: bool = False,
        resolution: float = 1.0,
        missing: str = "raise",
    ) -> Self:
        """Make cells that follow the data, with a tail on each unbounded side.

        Parameters
        ----------
        x : array_like or Intervals
            Numbers, dates or durations.
        bounds : (lower, upper), optional
            The support. None is an unbounded side.
        periodic : bool, default False
            Whether the bounds are joined into a circle.
        resolution : float, default 1
            A factor on the number of cells.
        missing : {"raise", "omit"}, default "raise"
            "omit" leaves out missing values, and logs their number.

        Returns
        -------
        Grid

        Examples
        --------
        >>> x = np.random.default_rng(0).exponential(size=200)
        >>> grid = pmf.Grid.for_data(x, (0, None))
        >>> grid.lower, grid.upper
        (0.0, inf)
        """
        table = _read_and_log(x, bounds, periodic=periodic, missing=missing)
        support = table.responses[0].support
        observations, _ = build_observations(table)
        centers, _ = choose_centers(
            observations, support, resolution, padding_ranges=0.5
        )
        grid = cls.through(np.sort(support.wrap(centers)), support)
        return replace(grid, calendar=table.responses[0].time_encoding)

    @property
    def is_uniform(self) -> bool:
        """Whether all cells have the same width."""
        return not self._centers

    @cached_property
    def support(self) -> Support:
        """The bounds, and whether they are periodic."""
        return Support(self.lower, self.upper, self.periodic)

    @cached_property
    def length(self) -> float:
        """The length L of the support or, if that is infinite, the sum of `widths`."""
        length = self.upper - self.lower
        return length if length < np.inf else float(self.widths.sum())

    @property
    def width(self) -> float:
        """The mean width of a cell."""
        return self.length / self.cells

    @property
    def centers(self) -> Array:
        """The point of each cell at which a field has its value."""
        if self._centers:
            return self.knots[: self.cells].copy()
        return self.lower + (np.arange(self.cells) + 0.5) * self.width

    @cached_property
    def knots(self) -> Array:
        """The centres and, on a circle, the first one again a period later."""
        x = np.array(self._centers) if self._centers else self.centers
        return np.append(x, x[0] + self.length) if self.periodic else x

    @cached_property
    def steps(self) -> Array:
        """The distance from each centre to the next. An interval repeats the last."""
        if self.is_uniform:
            return np.full(self.cells, self.width)
        steps = self.knots[1:] - self.knots[:-1]
        return steps if self.periodic else np.concatenate((steps, steps[-1:]))

    @cached_property
    def margins(self) -> Array:
        """The distance from each outer centre to its bound, or one step for a tail."""
        if self.periodic:
            return np.zeros(2)
        gaps = self.knots[0] - self.lower, self.upper - self.knots[-1]
        return np.array(
            [gaps[k] if gaps[k] < np.inf else self.steps[k] for k in (0, -1)]
        )

    @cached_property
    def tails(self) -> Array:
        """The scale of the power law beyond each outer centre, or 0 at a bound."""
        factors = [(TAIL_POWER - 1) * math.isinf(end) for end in self.support[:2]]
        return self.margins * factors

    @cached_property
    def widths(self) -> Array:
        """The ratio of each cell's mass to the density at its centre."""
        if self.is_uniform:
            return self.steps
        widths = self.steps / 2
        widths += np.concatenate((widths[-1:], widths[:-1]))
        if not self.periodic:
            for k in (0, -1):
                widths[k] = self.steps[k] / 2 + self.margins[k]
        return widths

    @property
    def edges(self) -> Array:
        """The `cells + 1` boundaries of the cells."""
        if self.is_uniform:
            return np.linspace(self.lower, self.upper, self.cells + 1)
        inner = self.knots[:-1] + np.diff(self.knots) / 2
        if self.periodic:
            return np.r_[inner[-1] - self.length, inner]
        return np.r_[self.lower, inner, self.upper]

    def locate(self, x: ArrayLike) -> NDArray[np.intp]:
        """Find the cell of each point, by the rule of `np.histogram`.

        Parameters
        ----------
        x : array_like
            Points on the grid. A periodic grid wraps them.

        Returns
        -------
        ndarray of int
            The index of each point's cell.

        Examples
        --------
        >>> pmf.Grid(0, 1, 4).locate([0.1, 0.25, 1.0])
        array([0, 1, 3])
        """
        return np.searchsorted(self.edges[1:-1], self._read_points(x), side="right")

    def counts(self, x: ArrayLike, missing: str = "raise") -> Array:
        """Count the points in each cell.

        Parameters
        ----------
        x : array_like
            Points on the grid. A periodic grid wraps them.
        missing : {"raise", "omit"}, default "raise"
            "omit" leaves out missing values, and logs their number.

        Returns
        -------
        ndarray of float
            One count per cell.

        Examples
        --------
        >>> pmf.Grid(0, 360, 4, periodic=True).counts([10, 370, -10])
        array([2., 0., 0., 1.])
        """
        if missing != "raise":
            points = as_column(self._encode_times(x), "points")
            table = _read_and_log(points, missing=missing)
            x = table.select_used(table.responses[0].lower)
        if self._centers:
            return np.bincount(self.locate(x), minlength=self.cells).astype(np.float64)
        counts, _ = np.histogram(
            self._read_points(x), self.cells, (self.lower, self.upper)
        )
        return counts.astype(np.float64)

    def compute_fractional_index(self, x: Array) -> Array:
        """Return the position of x among the `knots`, as a fractional index.

        Parameters
        ----------
        x
            Values on the grid's axis.

        Returns
        -------
        ndarray
            Fractional indices, with the shape of `x`.
        """
        x = self.support.wrap(x, self.knots[0])
        return np.interp(x, self.knots, np.arange(self.knots.size))

    def interpolate(self, values: Array, positions: Array) -> Array:
        """Interpolate `values` linearly on their last axis, at fractional indices.

        Parameters
        ----------
        values
            An array with one entry for each cell on its last axis.
        positions
            Indices from `compute_fractional_index`.

        Returns
        -------
        ndarray
            Of shape (*values.shape[:-1], *positions.shape).
        """
        first = np.minimum(positions.astype(np.intp), self.knots.size - 2)
        fraction = positions - first
        return (
            values[..., first] * (1 - fraction)
            + values[..., (first + 1) % self.cells] * fraction
        )

    def build_curve(self, logs: Array, interpolate: bool = True) -> tuple[Array, Array]:
        """Return the knots and logs of a `Density` with these logs at the centres.

        It is linear between the centres or, without `interpolate`, constant in a cell.

        Parameters
        ----------
        logs
            The log density at each centre.
        interpolate
            Whether to interpolate between the centres.

        Returns
        -------
        knots, logs : ndarray
            The first two arguments of `Density`.
        """
        has_margins = any(self.margins[k] and not self.tails[k] for k in (0, 1))
        if interpolate and not (self.periodic or has_margins):
            return self.knots, logs
        if interpolate:
            centers = self.support.wrap(self.centers)
            ends = np.array(self.support[:2])
            knots = np.unique(np.append(centers, ends[np.isfinite(ends)]))
            return knots, self.interpolate(logs, self.compute_fractional_index(knots))
        edges = self.edges if not self.periodic else self.support.wrap(self.edges[1:])
        ends = np.where(self.tails, self.knots[[0, -1]], self.support[:2])
        edges = np.unique(np.append(edges, ends).clip(*ends))
        cells = self.locate(edges[:-1] + np.diff(edges) / 2)
        return edges.repeat(2)[1:-1], logs[..., cells.repeat(2)]

    def _encode_times(self, x: Any) -> Any:
        x = as_native_column(x)
        if self.calendar.is_temporal and detect_time_encoding(x).is_temporal:
            return self.calendar.encode(x, "points")
        return x

    def _read_points(self, x: ArrayLike) -> Array:
        points = as_samples(materialize(self._encode_times(x)), "points")
        if self.periodic:
            return self.support.wrap(points, self.edges[0] if self._centers else None)
        is_outside = (points < self.lower) | (points > self.upper)
        raise_if_any(
            is_outside, "points", f"lie outside the grid [{self.lower}, {self.upper}]"
        )
        return points


def _read_and_log(x: Any, bounds: Any = None, **options: Any) -> ObservationTable:
    """Read one column and log its notes, since a grid has no `notes` of its own."""
    table = read_table([x], bounds, **options)
    for note in table.notes:
        logging.getLogger("pmfield").warning(note)
    return table
