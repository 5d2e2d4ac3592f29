"""Common distributions and mixtures of normals, as the bases of fields.

A base that fits costs only its few parameters, and the field keeps the band honest.
Each parameter has a normal prior about one unit wide, on the scale of the data.
"""

import math
from dataclasses import dataclass

import numpy as np

from pmfield.kernels.compile import Array
from pmfield.kernels.density.families import (
    LOG_GAMMA,
    MIXTURE,
    POWERS,
    SHIFTED_GAMMA,
    STUDENT,
)
from pmfield.univariate.axes import Warp
from pmfield.univariate.problem import Problem
from pmfield.univariate.search import FamilySpec, StandardFamily

_HYPERPRIOR_CENTER = -2.0  # About even odds that a field changes the base visibly.
# Narrower normals could form any comb that gives the bins their counts.
_MIN_SD_PER_BIN_WIDTH = 0.7


def _build_prior(mean: list[float], precisions: list[float]) -> Array:
    return np.vstack([mean, np.diag(precisions)])


# Of the location, log scale and log degrees of freedom, in interquartile ranges.
STUDENT_PRIOR = _build_prior([0.0, -0.4, 1.4], [1, 1, 1])
_HALF_STUDENT_PRIOR = _build_prior([0.0, -0.1, 1.8], [25, 2, 0.5])
_LOG_GAMMA_PRIOR = _build_prior([0.0, 0.0, 0.0], [1, 1, 2])  # The last is the skew.
_SHIFTED_GAMMA_PRIOR = _build_prior([0.0, 0.0, -0.45], [1, 1, 6])  # Shapes of 1 to 6.
_MIN_SKEWNESS = 0.6  # With less, the log-gamma law is as good as a shifted gamma.
# Its edge is rounded over this fraction of the gap that holds one expected value. The
# data show nothing finer, and a sharper edge would put spikes in the draws.
_EDGE_FRACTION, _MIN_EDGE_WIDTH = 0.4, 0.006


@dataclass(frozen=True)
class Student(StandardFamily):
    """Student's t. With `at_bound`, its peak is on the bound, as in a half-normal."""

    at_bound: bool = False

    def is_applicable(self, problem: Problem) -> bool:
        return bool(problem.near_bounds) if self.at_bound else not problem.grid.periodic

    def build_spec(self, problem: Problem) -> FamilySpec:
        knots, coordinates = problem.grid.knots, np.zeros((3, problem.grid.cells))
        if self.at_bound:
            name, prior = "half-Student", _HALF_STUDENT_PRIOR
            distances = [bound.distances for bound in problem.near_bounds]
            coordinates[1] = min(distances, key=problem.binned_counts.dot)
        else:
            name, prior = "Student", STUDENT_PRIOR
            median = knots[problem.geometry.middle]
            coordinates[1] = (knots - median) / problem.geometry.scale
        return FamilySpec(
            STUDENT, coordinates, _HYPERPRIOR_CENTER, name, parameter_prior=prior
        )


@dataclass(frozen=True)
class LogGamma(StandardFamily):
    """The log-gamma law, a skewed normal. On the log axis, the generalised gamma."""

    warp: Warp

    def is_applicable(self, problem: Problem) -> bool:
        bound_count = 1 if self.warp is Warp.LOG else 0
        return not problem.grid.periodic and len(problem.near_bounds) == bound_count

    def build_spec(self, problem: Problem) -> FamilySpec:
        name, prior = "log-gamma", _LOG_GAMMA_PRIOR
        if self.warp is Warp.LOG:  # A gamma law is skewed towards its bound there.
            distances = problem.near_bounds[0].distances
            name, prior = "generalised gamma", prior.copy()
            prior[0, 2] = math.copysign(0.5, distances[-1] - distances[0])
        coordinates = problem.get_axis(self.warp).coordinates
        return FamilySpec(
            LOG_GAMMA, coordinates, _HYPERPRIOR_CENTER, name, parameter_prior=prior
        )


@dataclass(frozen=True)
class ShiftedGamma(StandardFamily):
    """Pearson's type III: a gamma law whose bound was not stated, on either side."""

    def is_applicable(self, problem: Problem) -> bool:
        if problem.grid.periodic or problem.near_bounds:
            return False
        is_blurred = problem.observations.rows.noise.any()
        return not is_blurred and abs(_compute_skewness(problem)) > _MIN_SKEWNESS

    def build_spec(self, problem: Problem) -> FamilySpec:
        skewness = _compute_skewness(problem)
        shape = max(4 / skewness**2, 1.0)
        gap = (math.gamma(shape + 1) / problem.size) ** (1 / shape) / shape
        coordinates = problem.get_axis(Warp.X).coordinates.copy()
        coordinates[1] *= math.copysign(1, skewness)
        coordinates[2] = max(_EDGE_FRACTION * gap, _MIN_EDGE_WIDTH)
        name, prior = "shifted gamma", _SHIFTED_GAMMA_PRIOR
        return FamilySpec(
            SHIFTED_GAMMA, coordinates, _HYPERPRIOR_CENTER, name, parameter_prior=prior
        )


def _compute_skewness(problem: Problem) -> float:
    t = problem.get_axis(Warp.X).coordinates[1]  # It is standardised.
    return float((problem.binned_counts * t) @ (t * t)) / problem.size


@dataclass(frozen=True)
class GammaOrBeta(StandardFamily):
    """The gamma law at one bound, and the beta law between two.

    The prior is centred on the estimate by the method of moments.
    """

    bound_count: int

    def is_applicable(self, problem: Problem) -> bool:
        return len(problem.near_bounds) == self.bound_count

    def build_spec(self, problem: Problem) -> FamilySpec:
        weights, bounds = problem.binned_counts / problem.size, problem.near_bounds
        distances = bounds[0].distances
        mean = float(weights @ distances)
        variance = float(weights @ (distances - mean) ** 2) + 1e-12
        statistics = [-bound.log_derivative for bound in bounds]
        log_measure = -sum(statistics)
        if self.bound_count == 1:
            name, exponents = "gamma", np.array([mean**2, mean]) / variance
            statistics.append(-distances)
            ratio_variance = 1 / exponents[0]
        else:
            remainder = float(distances.max()) - mean
            concentration = max(mean * remainder / variance - 1, 0.5)
            name = "beta"
            exponents = np.array([mean, remainder]) * concentration / (mean + remainder)
            ratio_variance = (1 / exponents).sum()
        # The ratio of the two parameters sets the mean, which is known to about one sd.
        coupling = 1 / min(ratio_variance, 2.0)
        prior = np.zeros((4, 3))
        prior[:3, :2] = [
            np.log(exponents),
            [0.25 + coupling, 0.25 - coupling],
            [0.25 - coupling, 0.25 + coupling],
        ]
        coordinates = np.array([log_measure, *statistics])
        return FamilySpec(
            POWERS, coordinates, _HYPERPRIOR_CENTER, name, parameter_prior=prior
        )


@dataclass(frozen=True)
class Mixtures(StandardFamily):
    """Mixtures of two or more normals. See `kernels/search/mixtures.py`."""

    def is_applicable(self, problem: Problem) -> bool:
        return not problem.grid.periodic

    def build_spec(self, problem: Problem) -> FamilySpec:
        axis = problem.get_axis(Warp.X)
        min_sd = _MIN_SD_PER_BIN_WIDTH * problem.bin_width / axis.unit
        return FamilySpec(
            MIXTURE, axis.coordinates, _HYPERPRIOR_CENTER, "normals", min_sd=min_sd
        )
