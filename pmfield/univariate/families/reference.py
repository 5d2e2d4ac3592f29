"""A density that the user expects, as the base of a field."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import numpy as np

from pmfield.core.grid import Grid
from pmfield.core.meshing import DataGeometry
from pmfield.core.prior import build_cauchy_grid, build_single_point_grid
from pmfield.data.observations import Observations
from pmfield.data.support import Support
from pmfield.inference.solver import Model
from pmfield.kernels.compile import Array
from pmfield.kernels.field.axes import MIN_LOG_BASE
from pmfield.kernels.search.candidates import build_prior
from pmfield.univariate.axes import Warp
from pmfield.univariate.problem import Problem
from pmfield.univariate.search import SearchState, add_model
from pmfield.validation import as_floats, raise_if_any

type LogReference = Callable[[Array], Array]

# The prior weights of the reference as it is, of fields that tilt it, and of models
# that ignore it. The first is as heavy as the other two together.
FIXED_WEIGHT, TILTED_WEIGHT, UNRELATED_WEIGHT = 1.0, 0.9, 0.1
_HYPERPRIOR_CENTER = -1.0
_MAX_REFINEMENTS = 8
_MAX_SPAN_ERROR = 0.003  # In nats of the log likelihood.


@dataclass(frozen=True)
class Reference:
    """The reference as it is, and fields of these orders that tilt it."""

    log_reference: LogReference
    orders: tuple[int, ...]

    def add_components(
        self, problem: Problem, state: SearchState, log_prior: float
    ) -> SearchState:
        steps = problem.get_axis(Warp.X if problem.grid.periodic else Warp.ASINH).steps
        log_base = problem.normalise(self.log_reference(problem.grid.centers))
        log_prior -= math.log(FIXED_WEIGHT + TILTED_WEIGHT)
        prior = build_prior(problem.cells, steps, 1)._replace(extra_variance=0 * steps)
        model = Model("the reference", prior, log_base, is_fixed_reference=True)
        grid = build_single_point_grid(-100.0)
        fixed = add_model(
            problem, state, model, grid, log_prior + math.log(FIXED_WEIGHT)
        )
        tilted = []
        log_prior += math.log(TILTED_WEIGHT / len(self.orders))
        for order in self.orders:
            prior = build_prior(problem.cells, steps, order)
            model = Model(f"order {order} on the reference", prior, log_base)
            grid = build_cauchy_grid(problem.size, order, _HYPERPRIOR_CENTER)
            # Each starts from `state`, as `log_departure` needs even a tiny evidence.
            tilted.append(
                add_model(
                    problem, state, model, grid, log_prior, continue_while_misfit=True
                )
            )
        best = max((each.best for each in tilted), key=attrgetter("log_weight"))
        components = (c for each in (fixed, *tilted) for c in each.components)
        return SearchState(best, tuple(components))


def as_log_reference(reference: Any, support: Support) -> LogReference:
    """Return the log of a function, or of an object's `pdf`. It may have any area."""
    pdf = getattr(reference, "pdf", reference)
    logpdf = getattr(reference, "logpdf", None)  # It does not underflow in the tails.
    if not callable(pdf):
        raise ValueError("reference must be a density function, or have a pdf method.")

    def evaluate(x: Array) -> Array:
        # A pole on a bound is integrable, but cannot be evaluated.
        insets = 1e-4 * np.diff(np.unique(x))[[0, -1]] if np.ptp(x) else np.zeros(2)
        x = support.wrap(x).clip(support.lower + insets[0], support.upper - insets[1])
        x = x.clip(*np.nextafter(support[:2], support[1::-1]))
        with np.errstate(divide="ignore", invalid="ignore"):
            logs = logpdf(x) if logpdf else np.log(pdf(x))
        logs = as_floats(logs, "reference densities")
        if logs.shape != x.shape:
            raise ValueError(f"reference gave shape {logs.shape} for {x.size} points.")
        raise_if_any(
            ~(logs < np.inf), "reference densities", "are negative or not finite"
        )
        # Only a density of exactly 0 gets MIN_LOG_BASE itself.
        return np.where(
            logs > -np.inf, np.maximum(logs, MIN_LOG_BASE + 1), MIN_LOG_BASE
        )

    return evaluate


def refine_grid(
    log_reference: LogReference,
    grid: Grid,
    geometry: DataGeometry,
    observations: Observations,
) -> tuple[Grid, DataGeometry]:
    """Bisect the spans in which the reference is not close to log-linear."""
    if (values := observations.exact.lower).size:
        is_impossible = log_reference(values) <= MIN_LOG_BASE
        raise_if_any(
            is_impossible, "distinct values", "lie where the reference density is 0"
        )
    knots = grid.knots
    for _ in range(_MAX_REFINEMENTS):
        midpoints = (knots[1:] + knots[:-1]) / 2
        at_knots, at_midpoints = log_reference(knots), log_reference(midpoints)
        peak = max(at_knots.max(), at_midpoints.max())
        if peak <= MIN_LOG_BASE:
            raise ValueError("The reference density is 0 wherever the data lie.")
        heights, midpoint_rule = np.exp(at_knots - peak), np.exp(at_midpoints - peak)
        trapezoid_rule = (heights[1:] + heights[:-1]) / 2
        masses = np.diff(knots) * (trapezoid_rule + midpoint_rule)
        errors = (trapezoid_rule - midpoint_rule) / (
            trapezoid_rule + midpoint_rule + 1e-300
        )
        is_coarse = (
            observations.size * masses / masses.sum() * errors**2 > _MAX_SPAN_ERROR
        )
        if not is_coarse.any():
            break
        knots = np.union1d(knots, midpoints[is_coarse])
    middle = int(np.searchsorted(knots, grid.knots[geometry.middle]))
    centers = knots[:-1] if grid.periodic else knots
    return Grid.through(centers, grid.support), geometry._replace(middle=middle)
