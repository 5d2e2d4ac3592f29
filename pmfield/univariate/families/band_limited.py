"""A field that shows nothing finer than a length that the user chose."""

import math
from dataclasses import dataclass

import numpy as np

from pmfield.core.prior import (
    build_cauchy_grid,
    build_single_point_grid,
)
from pmfield.inference.solver import Model
from pmfield.kernels.search.candidates import build_prior
from pmfield.kernels.search.scans import HyperparameterGrid
from pmfield.univariate.axes import Warp
from pmfield.univariate.families.flat import HYPERPRIOR_CENTERS
from pmfield.univariate.problem import Problem
from pmfield.univariate.search import SearchState, add_model


@dataclass(frozen=True)
class BandLimited:
    order: int
    finest: float  # In the units of the data.

    def add_components(
        self, problem: Problem, state: SearchState, log_prior: float
    ) -> SearchState:
        """Leave out the prior variances at which the field could follow finer detail.

        With n points per unit length and the prior variance v, a field passes half the
        amplitude at the wavelength 2π (n v) ** (-1 / (2 order)). A bump is half a
        wavelength wide, and the densest region sets the limit.
        """
        axis = problem.get_axis(Warp.X)
        prior = build_prior(problem.cells, axis.steps, self.order)
        model = Model(f"order {self.order} on x", prior, axis.log_base, axis.unit)
        x, counts = problem.grid.centers, problem.binned_counts
        cumulative = counts.cumsum()
        max_count = np.max(
            np.interp(x + self.finest, x, cumulative) - cumulative + counts
        )
        length = self.finest / model.unit
        limit = -2 * self.order * math.log(length / math.pi) - math.log(
            max_count / length
        )
        grid = build_cauchy_grid(problem.size, self.order, HYPERPRIOR_CENTERS[2])
        if (is_allowed := grid.log_prior_variances <= limit).any():
            log_priors = grid.log_priors[is_allowed]
            log_priors -= np.logaddexp.reduce(log_priors)
            grid = HyperparameterGrid(grid.log_prior_variances[is_allowed], log_priors)
        else:
            grid = build_single_point_grid(max(limit, -100.0))
        return add_model(problem, state, model, grid, log_prior, limit)
