"""The paper's own model, with the priors that the PyMC layer has on a fine grid."""

import math
from dataclasses import dataclass

from pmfield.core.prior import (
    build_lognormal_grid,
    build_paper_prior,
    build_single_point_grid,
    compute_log_prior_variance,
)
from pmfield.inference.solver import Model
from pmfield.kernels.search.scans import estimate_start
from pmfield.univariate.axes import Warp
from pmfield.univariate.families.reference import LogReference
from pmfield.univariate.problem import Problem
from pmfield.univariate.search import SearchState, add_model


@dataclass(frozen=True)
class Paper:
    """Its box is the support or, if that is unbounded, the range of the data."""

    order: int
    ell: float | None  # None gives it the default hyperprior.
    log_reference: LogReference | None = None  # None is a flat base.

    def add_components(
        self, problem: Problem, state: SearchState, log_prior: float
    ) -> SearchState:
        length, (low, high) = problem.grid.support.length, problem.geometry.extent
        length = length if length < math.inf else high - low
        if self.log_reference:
            base_name = "the reference"
            log_base = problem.normalise(self.log_reference(problem.grid.centers))
        else:
            base_name, log_base = "x", problem.get_axis(Warp.X).log_base
        prior = build_paper_prior(
            problem.grid, self.order, length, problem.geometry.middle
        )
        model = Model(f"order {self.order} on {base_name}", prior, log_base, length)
        if self.ell is None:
            grid = build_lognormal_grid(problem.size, self.order)
        else:
            log_variance = compute_log_prior_variance(self.ell / length, self.order)
            grid = build_single_point_grid(log_variance)
        start = estimate_start(prior, problem.binned_counts, state.best)
        return add_model(problem, state, model, grid, log_prior, start, True)
