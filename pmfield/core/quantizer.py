"""The map from a continuous value to the value that is recorded for it."""

import math
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np

from pmfield.kernels.compile import Array

# A cell holds its upper edge. This fraction of its width allows for the roundoff in
# ppf(cdf(value)), which lands on that edge.
_EDGE_TOLERANCE = 1e-6
# Sums over a lattice are exact for this many cells around the mode. Any others are so
# light that rounding the quadrature nodes suffices.
_MAX_EXACT_CELLS = 400

_create_empty = partial(np.empty, 0)


@dataclass(frozen=True, eq=False)
class Quantizer:
    """A non-decreasing function from continuous values to recorded ones.

    A value in the cell (lower[k], upper[k]] is recorded as values[k]. Outside those
    cells it is rounded to the lattice origin + k step or, if `step` is 0, is recorded
    exactly. The result is clipped to [minimum, maximum].
    """

    values: Array = field(default_factory=_create_empty)
    lower: Array = field(default_factory=_create_empty)
    upper: Array = field(default_factory=_create_empty)
    step: float = 0.0
    origin: float = 0.0
    minimum: float = -math.inf
    maximum: float = math.inf
    tolerance: float = 0.0  # A threshold this close to a recorded value equals it.
    wrap_point: float = 0.0  # On a circle, the lower edge of the first cell.

    @np.errstate(over="ignore")
    def quantize(self, x: Array) -> Array:
        """Return the recorded value of each x."""
        recorded = x
        if self.step:
            index = np.ceil((x - self.origin) / self.step - (0.5 + _EDGE_TOLERANCE))
            recorded = self.origin + self.step * index
        if self.values.size:
            k = self._padded_upper[:-1].searchsorted(x)
            lower = self.lower[k] + _EDGE_TOLERANCE * self.step
            in_cell = (x >= lower) & (x <= self._padded_upper[k])
            recorded = np.where(in_cell, self.values[k], recorded)
        return np.minimum(np.maximum(recorded, self.minimum), self.maximum)

    @np.errstate(over="ignore")
    def find_upper_edge(self, x: Array) -> Array:
        """Return the greatest continuous value that is recorded as x or less."""
        edge, x = x, x + self.tolerance
        if self.step:
            index = np.floor((x - self.origin) / self.step)
            edge = self.origin + self.step * (index + 0.5)
        if self.values.size:
            k = self.upper[:-1].searchsorted(x)
            lower, upper = self.lower[k], self.upper[k]
            cell_edge = np.where(x >= self.values[k], upper, lower)
            edge = np.where((x >= lower) & (x <= upper), cell_edge, edge)
        edge = np.where(x < self.minimum, -np.inf, edge)
        return np.where(x >= self.maximum, np.inf, edge)

    def find_lower_edge(self, x: Array) -> Array:
        """Return the least continuous value that is recorded as x or more."""
        # The margin exceeds the roundoff in a lattice index.
        margin = 2 * self.tolerance + 1e-9 * self.step
        return self.find_upper_edge(np.nextafter(x - margin, -np.inf))

    def find_width(self, x: Array) -> Array:
        """Return the width of the cell that holds each x, or 0 if there is none."""
        if not self.values.size:
            return np.full(np.shape(x), self.step)
        k = self.upper[:-1].searchsorted(x)
        lower, upper = self.lower[k], self.upper[k]
        return np.where((x >= lower) & (x <= upper), upper - lower, self.step)

    def list_edges(self, center: float) -> Array:
        """Return the edges of the cells that are nearest to `center`."""
        half_count = _MAX_EXACT_CELLS // 2
        k = self.values.searchsorted(center)
        near = slice(max(k - half_count, 0), k + half_count)
        edges = [self.lower[near], self.upper[near]]
        if self.step:
            index = np.rint((center - self.origin) / self.step)
            offsets = np.arange(-half_count, half_count) + 0.5
            edges.append(self.origin + self.step * (index + offsets))
        return np.unique(np.concatenate(edges))

    @cached_property
    def _padded_upper(self) -> Array:
        return self.upper + _EDGE_TOLERANCE * (self.upper - self.lower)
