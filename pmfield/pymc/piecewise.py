"""Piecewise log-linear densities with power tails, as PyTensor expressions."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import disconnected_grad
from pytensor.graph import Constant
from pytensor.tensor import TensorVariable

from pmfield.core.grid import Grid
from pmfield.kernels.compile import Array
from pmfield.kernels.density.curve import TAIL_POWER
from pmfield.kernels.density.likelihood import TINY
from pmfield.pymc import ops
from pmfield.pymc.lattice import Lattice

# Gauss-Legendre quadrature. On pieces of half a cell its error is below 1e-6 or so.
_NODES, _NODE_WEIGHTS = np.polynomial.legendre.leggauss(4)


@dataclass(frozen=True)
class PiecewiseDensity:
    """Densities, one for each row of `left` and `right`.

    Between knots k and k + 1 the log density runs from `left[row, k]` to
    `right[row, k]`. Beyond each end it falls as (1 + distance / scale)^-TAIL_POWER,
    with the scales in `tails`, of which 0 is a bound. The methods take the row of each
    point, and broadcast.
    """

    knots: Array
    left: TensorVariable
    right: TensorVariable
    tails: Array

    @classmethod
    def from_fields(cls, fields: TensorVariable, grid: Grid, interpolate: bool) -> Self:
        """The densities of fields, along the axis of `to_unit_axis`."""
        heights = ops.knot_heights(Lattice(grid).layout, fields)
        heights = (
            heights[None]
            if fields.ndim == 1
            else heights.reshape((-1, 2 * grid.cells + 1))
        )
        grid_knots = build_knots(grid)
        tails = grid.tails / grid.length
        # A periodic grid of unequal cells starts within a cell, which is split.
        knots = np.unique(
            np.r_[0, grid_knots[1:] % 1, 1] if _has_wrapped_cell(grid) else grid_knots
        )
        periods = (
            np.floor(knots[:-1] + np.diff(knots) / 2 - grid_knots[0]) * grid.periodic
        )
        half_cell = (
            np.searchsorted(grid_knots, knots[:-1] + np.diff(knots) / 2 - periods) - 1
        )
        if not interpolate:
            flat = heights[:, half_cell | 1]
            return cls(knots, flat, flat, tails)
        left, right = heights[:, half_cell], heights[:, half_cell + 1]
        if _has_wrapped_cell(grid):
            start = grid_knots[half_cell] + periods
            width = np.diff(grid_knots)[half_cell]
            left, right = (
                left + (right - left) * ((x - start) / width)
                for x in (knots[:-1], knots[1:])
            )
        return cls(knots, left, right, tails)

    def reflect(self, about: float = 0.0) -> Self:
        """The densities of `about` - u."""
        left, right = self.right[:, ::-1], self.left[:, ::-1]
        return type(self)(about - self.knots[::-1], left, right, self.tails[::-1])

    def log_density(self, row: Any, u: Any) -> TensorVariable:
        piece, fraction = locate(self.knots, u)
        left, right = self._ends(row, piece)
        decay = compute_tail_decay(self.knots, self.tails, u)
        return left + fraction * (right - left) + decay

    def log_mass_below(
        self, row: Any, u: Any, log_offset: Any = None
    ) -> TensorVariable:
        """`log_offset` is log(u - knots[0]), where the offset may underflow."""
        piece, fraction = locate(self.knots, u)
        left, right = self._ends(row, piece)
        height = mean_exp(left, left + fraction * (right - left))
        mass = self._cumulative_masses()[row, piece]
        mass += fraction * self._width(piece) * height
        if self.tails[1]:
            log_distance = _log_tail_distance(u - self.knots[-1], self.tails[1])
            log_survival = (1 - TAIL_POWER) * log_distance
            mass -= self.tail_masses()[1][row] * pt.expm1(log_survival)
        if log_offset is None:
            result = pt.minimum(pt.log(mass + TINY), 0.0)
        else:
            is_first_piece = pt.eq(piece, 0)
            result = pt.switch(is_first_piece, log_offset, 0)
            result += pt.log(pt.switch(is_first_piece, height, mass) + TINY)
        if self.tails[0]:
            log_distance = _log_tail_distance(self.knots[0] - u, self.tails[0])
            result += (1 - TAIL_POWER) * log_distance
        elif log_offset is None:
            result = pt.switch(u > self.knots[0], result, -np.inf)
        return result if self.tails[1] else pt.switch(u < self.knots[-1], result, 0.0)

    def quantile(self, row: Any, probability: Any) -> TensorVariable:
        cumulative = self._cumulative_masses()
        piece = search_rows(cumulative, row, probability)
        left, right = self._ends(row, piece)
        piece_mass = self._width(piece) * mean_exp(left, right) + TINY
        fraction = pt.clip((probability - cumulative[row, piece]) / piece_mass, 0, 1)
        log_ratio = pt.minimum(right - left, 700.0)  # exp overflows at 709.
        is_flat = abs(log_ratio) < 1e-6
        safe_difference = pt.switch(is_flat, 1.0, log_ratio)
        offset = pt.switch(
            is_flat,
            fraction + log_ratio * fraction * (1 - fraction) / 2,
            pt.log1p(fraction * pt.expm1(safe_difference)) / safe_difference,
        )
        u = pt.constant(self.knots)[piece] + self._width(piece) * pt.minimum(offset, 1)
        u = pt.switch(probability < 1, pt.minimum(u, self.knots[-1]), self.knots[-1])
        for side, (sign, tail_probability) in enumerate(
            [(-1, probability), (1, 1 - probability)]
        ):
            if self.tails[side]:
                log_distance = pt.log(
                    pt.maximum(self.tail_masses()[side][row] / tail_probability, 1.0)
                )
                u += sign * self.tails[side] * pt.expm1(log_distance / (TAIL_POWER - 1))
        return u

    def masses(self) -> TensorVariable:
        return mean_exp(self.left, self.right) * np.diff(self.knots)

    def build_moment_rule(self) -> tuple[Array, Array]:
        """Return points, and the weights of their densities in the moments 0 to 2."""
        widths = np.diff(self.knots)[:, None]
        u = (self.knots[:-1, None] + widths * (_NODES + 1) / 2).reshape(-1, 1)
        weights = u ** np.arange(3) * (widths * _NODE_WEIGHTS / 2).reshape(-1, 1)
        # The mean and the mean square of each tail, from those of its distance.
        ends = self.knots[[0, -1]]
        distances = np.array([-1, 1]) * self.tails / (TAIL_POWER - 2)
        variances = distances**2 * (TAIL_POWER - 1) / (TAIL_POWER - 3)
        moments = np.c_[
            np.ones(2), ends + distances, (ends + distances) ** 2 + variances
        ]
        tail_weights = moments * self.tails[:, None] / (TAIL_POWER - 1)
        return np.r_[u[:, 0], ends], np.r_[weights, tail_weights]

    def tail_masses(self) -> list[TensorVariable]:
        widths = self.tails / (TAIL_POWER - 1)
        return [
            pt.exp(self.left[:, 0]) * widths[0],
            pt.exp(self.right[:, -1]) * widths[1],
        ]

    def _width(self, piece: Any) -> TensorVariable:
        return pt.constant(np.diff(self.knots))[piece]

    def _ends(self, row: Any, piece: Any) -> list[TensorVariable]:
        flat_index = row * (self.knots.size - 1) + piece
        return [self.left.ravel()[flat_index], self.right.ravel()[flat_index]]

    def _cumulative_masses(self) -> TensorVariable:
        first = self.tail_masses()[0][:, None]
        return pt.cumsum(pt.concatenate([first, self.masses()[:, :-1]], axis=1), axis=1)


def get_origin(grid: Grid) -> float:
    return grid.lower if np.isfinite(grid.lower) else float(grid.centers[0])


def to_unit_axis(x: Any, grid: Grid) -> Any:
    """x in lengths of the grid, from its lower end or else from its first centre."""
    return (x - np.float64(get_origin(grid))) / np.float64(grid.length)


def build_knots(grid: Grid) -> Array:
    """The knots of `kernels/pymc/knots.py` on the unit axis. Tails start at centres."""
    knots = np.empty(2 * grid.cells + 1)
    knots[::2], knots[1::2] = grid.edges, grid.centers
    knots[[0, -1]] = np.where(grid.tails, knots[[1, -2]], knots[[0, -1]])
    return to_unit_axis(knots, grid)


def compute_log_density(
    fields: Any, grid: Grid, interpolate: bool, row: Any, u: Any
) -> TensorVariable:
    """`PiecewiseDensity.log_density` of fields, in a graph that compiles quickly."""
    axis = np.r_[
        interpolate, grid.periodic, grid.tails / grid.length, build_knots(grid)
    ]
    row, u = pt.broadcast_arrays(row, u) if np.ndim(row) else (row, u)
    return ops.interpolate(axis, ops.knot_heights(Lattice(grid).layout, fields), row, u)


def sum_log_density(
    fields: Any, grid: Grid, interpolate: bool, row: Any, u: Any, weights: Any
) -> Any:
    """The weighted sum of the log densities at u, from sufficient statistics."""
    knots = build_knots(grid)
    tails = grid.tails / grid.length
    row, u, weights = (x.ravel() for x in pt.broadcast_arrays(row, u, weights))
    decay = compute_tail_decay(
        np.array([0.0, 1.0]) if grid.periodic else knots, tails, u
    )
    half_cell, fraction = locate(
        knots, u - pt.floor(u - knots[0]) if _has_wrapped_cell(grid) else u
    )
    totals = pt.zeros((pt.max(pt.concatenate([row, [0]])) + 1, knots.size), "float64")
    if interpolate:
        totals = totals[row, half_cell].inc(weights * (1 - fraction))
        totals = totals[row, half_cell + 1].inc(weights * fraction)
    else:
        totals = totals[row, half_cell | 1].inc(weights)
    log_heights = ops.weighted_heights(Lattice(grid).layout, fields, totals)[0]
    return log_heights + apply_weights(decay, weights).sum()


def apply_weights(logps: Any, weights: Any) -> TensorVariable:
    """A row with a weight of 0 counts for nothing, even if it is impossible."""
    if isinstance(weights, Constant) and np.array_equal(weights.data, 1):
        return pt.as_tensor(logps)
    return weights * pt.switch(pt.eq(weights, 0), 0.0, logps)


def locate(knots: Array, u: Any) -> tuple[TensorVariable, TensorVariable]:
    """Return the piece that holds u, or else the nearest, and u's fraction of it."""
    piece = count_edges_below(knots[1:-1], u)
    widths = np.maximum(np.diff(knots), TINY)
    offset = pt.clip(u, knots[0], knots[-1]) - pt.constant(knots)[piece]
    return piece, offset / pt.constant(widths)[piece]


def compute_tail_decay(knots: Array, tails: Array, u: Any) -> TensorVariable:
    """The log of the density at u over that at the nearest point between the knots."""
    below, above = map(
        _log_tail_distance, (knots[0] - u, u - knots[-1]), tails, strict=True
    )
    return -TAIL_POWER * (below + above)


def search_rows(
    cumulative: TensorVariable, row: Any, probability: Any
) -> TensorVariable:
    """Return the last column in each `row` of `cumulative` <= `probability`."""
    # Shifting each row past the last lets one search serve them all.
    edges = (cumulative + 2 * pt.arange(cumulative.shape[0])[:, None]).ravel()
    flat_index = count_edges_below(disconnected_grad(edges), probability + 2 * row)
    column_count = cumulative.shape[1]
    return pt.clip(flat_index - 1 - row * column_count, 0, column_count - 1)


def mean_exp(a: Any, b: Any) -> TensorVariable:
    """The mean of exp over [a, b], with a gradient that holds at a = b."""
    maximum, difference = pt.switch(a > b, a, b), pt.switch(a > b, b - a, a - b)
    is_flat = difference > -1e-5
    safe_difference = pt.switch(is_flat, -1.0, difference)
    series = 1 + difference * (0.5 + difference / 6)
    exact = pt.expm1(safe_difference) / safe_difference
    return pt.exp(maximum) * pt.switch(is_flat, series, exact)


def _has_wrapped_cell(grid: Grid) -> bool:
    return grid.periodic and grid.edges[0] != grid.lower


def _log_tail_distance(distance: Any, scale: float) -> TensorVariable:
    """log(1 + distance / scale) beyond an end: 0 short of it, and inf past a bound."""
    if scale == 0:
        return pt.switch(distance > 0, np.float64(np.inf), 0.0)
    return pt.log1p(pt.switch(distance > 0, distance, 0.0) / scale)


def count_edges_below(edges: Any, values: Any) -> TensorVariable:
    """Return how many of the increasing `edges` are at or below each value."""
    values = disconnected_grad(pt.as_tensor(values))
    return pt.searchsorted(edges, values.ravel(), side="right").reshape(values.shape)
