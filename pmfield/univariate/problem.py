"""One data set on its grid, with the pieces from which families build their models."""

import math
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from pmfield.core.grid import Grid
from pmfield.core.meshing import DataGeometry, compute_padding
from pmfield.data.observations import Observations
from pmfield.inference.solver import Solver
from pmfield.kernels.compile import Array
from pmfield.kernels.density.quadrature import normalise
from pmfield.kernels.field.axes import compute_axis
from pmfield.kernels.search.candidates import Cells
from pmfield.univariate.axes import (
    Axis,
    NearBound,
    Warp,
    compute_warp_derivative,
    find_near_bounds,
)
from pmfield.validation import ORDERS

# By order, the field's extra variance per unit length outside the identified range.
# It keeps the intervals honest past the end of follow-up.
_UNIDENTIFIED_VARIANCE = {1: 3.0, 2: 10.0, 3: 30.0}


@dataclass(frozen=True, eq=False)
class Problem:
    observations: Observations
    grid: Grid
    geometry: DataGeometry
    solver: Solver
    binned_counts: Array  # An approximate count of the data at each centre.
    # Of the hyperparameter grids. Noise makes the evidence broad, so fewer points do.
    hyperparameter_stride: int = 1
    _axes: dict[Warp, Axis] = field(default_factory=dict)

    @cached_property
    def size(self) -> float:
        return float(self.binned_counts.sum())

    @cached_property
    def near_bounds(self) -> list[NearBound]:
        return find_near_bounds(self.grid, self.geometry)

    @cached_property
    def bin_width(self) -> float:
        """The median width of a row. Points, open rows and noisy rows count as 0."""
        if self.solver.likelihood.rows is None:
            return 0.0
        lower, upper, counts, noise = self.observations.rows
        widths = np.where((upper - lower < np.inf) & (noise == 0), upper - lower, 0.0)
        return float(np.quantile(widths, 0.5, weights=counts, method="inverted_cdf"))

    def normalise(self, log_density: Array) -> Array:
        """Shift `log_density` in place to an area of 1, and return it."""
        normalise(self.solver.likelihood.quadrature, log_density)
        return log_density

    def get_axis(self, warp: Warp) -> Axis:
        if warp not in self._axes:
            grid, geometry = self.grid, self.geometry
            padding = compute_padding(self.size)
            flat_field, coordinates, unit = compute_axis(
                self.solver.likelihood.quadrature,
                grid.knots,
                compute_warp_derivative(warp, grid, geometry),
                self.binned_counts,
                geometry.middle,
                *geometry.extent,
                padding if math.isinf(grid.lower) else math.inf,
                padding if math.isinf(grid.upper) else math.inf,
            )
            unit = unit if warp is Warp.X else math.nan
            self._axes[warp] = Axis(flat_field, coordinates, unit)
        return self._axes[warp]

    @cached_property
    def cells(self) -> Cells:
        extra_variances = np.zeros((len(ORDERS), self.grid.cells))
        knots, (low, high) = self.grid.knots, self.observations.identified
        if low > -math.inf or high < math.inf:
            is_outside = (knots[1:] <= low) | (knots[:-1] >= high)
            steps = np.where(is_outside, self.get_axis(Warp.ASINH).steps[:-1], 0.0)
            for order, variances in zip(ORDERS, extra_variances, strict=True):
                lengths = np.convolve(steps, np.ones(order), "valid")
                variances[:-order] = _UNIDENTIFIED_VARIANCE[order] * lengths / order
        return Cells(
            self.grid.widths / self.geometry.scale,
            self.binned_counts,
            extra_variances,
            self.grid.periodic,
            float(self.geometry.middle),
        )
