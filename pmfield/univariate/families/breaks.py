"""Fields that jump (order 1) or kink (order 2). See `kernels/search/breaks.py`."""

from dataclasses import dataclass

from pmfield.kernels.search.families import BREAKS
from pmfield.univariate.axes import Warp
from pmfield.univariate.families.flat import HYPERPRIOR_CENTERS
from pmfield.univariate.problem import Problem
from pmfield.univariate.search import FamilySpec, StandardFamily


@dataclass(frozen=True)
class Breaks(StandardFamily):
    """Adds breaks to the best field of this order on x."""

    order: int
    name: str
    variance: float  # Of a typical jump in the log density, or in its slope.
    cost: float  # In nats: the prior on the number of breaks is geometric.

    def is_applicable(self, problem: Problem) -> bool:
        return True

    def build_spec(self, problem: Problem) -> FamilySpec:
        return FamilySpec(
            BREAKS,
            problem.get_axis(Warp.X).coordinates,
            HYPERPRIOR_CENTERS[2],
            self.name,
            order=self.order,
            break_prior=(self.variance, self.cost),
        )
