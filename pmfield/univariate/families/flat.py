"""A field on a base that is flat along a transformed axis."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pmfield.core.meshing import MIN_FULL_BIN_COUNT
from pmfield.kernels.search.families import FLAT
from pmfield.univariate.axes import Warp, find_unstated_bound
from pmfield.univariate.problem import Problem
from pmfield.univariate.search import FamilySpec, StandardFamily

# By order, the centre of the Cauchy prior on the log prior variance. The rigid limit is
# a uniform law at order 1, which is rare, and a normal law at order 3, which is common.
HYPERPRIOR_CENTERS = {1: 2.5, 2: -3.0, 3: -11.5}
_TRANSFORMED_ORDER_3_CENTER = -5.5  # A lognormal law is less often exact.


@dataclass(frozen=True)
class Flat(StandardFamily):
    """As ell grows, orders 1, 2 and 3 become uniform, exponential and normal in t."""

    warp: Warp
    order: int
    periodic: bool = False
    bounded: bool | None = None  # If set, whether it is for data near a bound.

    def is_applicable(self, problem: Problem) -> bool:
        if problem.grid.periodic != self.periodic:
            return False
        if self.warp is Warp.EDGE:
            return find_unstated_bound(problem.grid, problem.geometry) is not None
        bound_count = len(problem.near_bounds)
        if self.bounded is not None:
            return self.bounded == (bound_count > 0)
        return {Warp.LOG: 1, Warp.LOGIT: 2}.get(self.warp, bound_count) == bound_count

    def build_spec(self, problem: Problem) -> FamilySpec:
        axis, center = problem.get_axis(self.warp), HYPERPRIOR_CENTERS[self.order]
        if self.order == 3 and self.warp is not Warp.X:
            center = _TRANSFORMED_ORDER_3_CENTER
        return FamilySpec(
            FLAT,
            axis.flat_field,
            center,
            f"order {self.order} on {self.warp}",
            axis.unit,
            self.order,
        )


@dataclass(frozen=True)
class WithinBins(Flat):
    """A flat base that is cut off beyond a full outer bin.

    To empty that region by itself, a field would have to be rough everywhere.
    """

    def is_applicable(self, problem: Problem) -> bool:
        is_binned = problem.bin_width > 0 and not problem.grid.periodic
        return is_binned and bool(_find_knots_beyond_full_bins(problem).any())

    def build_spec(self, problem: Problem) -> FamilySpec:
        spec = super().build_spec(problem)
        coordinates = spec.coordinates.copy()
        log_base = coordinates[0]
        # So far down that the region expects e⁻⁸ of one observation.
        log_base -= (math.log(problem.size) + 8) * _find_knots_beyond_full_bins(problem)
        problem.normalise(log_base)
        return spec._replace(
            coordinates=coordinates, name=f"{spec.name} within the bins"
        )


def _find_knots_beyond_full_bins(problem: Problem) -> NDArray[np.bool_]:
    knots, (lower, upper, counts, _) = problem.grid.knots, problem.observations.rows
    low, high = lower.min(), upper.max()
    is_first_full = counts @ (lower == low) >= MIN_FULL_BIN_COUNT
    is_last_full = counts @ (upper == high) >= MIN_FULL_BIN_COUNT
    return (is_first_full & (knots < low)) | (is_last_full & (knots > high))
