"""Elliptical bases, truncated at the bounds: a Student, a normal or a normal mixture.

An ellipse is a row (mass, mean x, mean y, sd of x, slope of y on x, sd of y given x).
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pmfield.bivariate.bases.base import (
    MAX_SCORE_RADIUS,
    RIDGE_BREAKPOINTS,
    Base,
    BaseTerms,
    build_whitening_matrix,
)
from pmfield.bivariate.basis import map_to_angles
from pmfield.bivariate.quadrature import Square, map_to_line, stack_axes
from pmfield.kernels.bivariate.basis import Indices
from pmfield.kernels.bivariate.mixture import compute_responsibilities
from pmfield.kernels.compile import Array


@dataclass(frozen=True, eq=False)
class Mixture(Base):
    """A sum of `ellipses` (K, 6). With finite `degrees` of freedom, K is 1.

    The field's coordinates are the plane, whitened by the ellipse `reference`.
    """

    ellipses: Array
    degrees: float
    reference: Array

    @property
    def name(self) -> str:
        if len(self.ellipses) > 1:
            return f"{len(self.ellipses)} normals"
        return "normal" if self.degrees == math.inf else "Student"

    @property
    def margin_factors(self) -> tuple[int, ...]:
        return ()

    @cached_property
    def summand_widths(self) -> Array:
        factors = compute_relative_factors(self.ellipses, self.reference)
        return np.minimum(np.linalg.norm(factors, 2, (1, 2)), 1)

    def evaluate(self, points: Array) -> BaseTerms:
        u, v = whiten_points(self.ellipses, points)
        squares = u * u + v * v
        if self.degrees == math.inf:
            mass_scores = weights = np.empty(u.shape)
            contiguous = np.ascontiguousarray(points)
            logs = compute_responsibilities(self.ellipses, contiguous, weights)
            shrinkage = MAX_SCORE_RADIUS**2 / np.maximum(squares, MAX_SCORE_RADIUS**2)
            linear, quadratic = weights * np.sqrt(shrinkage), weights * shrinkage
        else:
            logs = compute_radial_logpdf(squares[0], self.degrees)
            logs -= compute_log_areas(self.ellipses)[0]
            weights = np.ones(u.shape)
            linear = quadratic = (self.degrees + 2) / (self.degrees + squares)
            # A Student's mass is fixed, so this row is the score of its log degrees.
            log_term = np.log1p(np.minimum(squares, 1e4) / self.degrees)
            mass_scores = (quadratic * squares - self.degrees * log_term) / 2
        scores = [
            mass_scores,
            linear * u,
            linear * v,
            (quadratic * u * u - weights) / 2,
            (quadratic * v * v - weights) / 2,
            quadratic * u * v,
        ]
        return BaseTerms(
            logs,
            np.concatenate(scores),
            lambda: map_to_angles(_whiten_symmetrically(self.reference, points)),
        )

    def find_breakpoints(self, axis: int, positions: Array) -> Array:
        _, mean_x, mean_y, sd_x, slope, sd = self.ellipses.T
        if axis:
            marginal_sd = np.hypot(slope * sd_x, sd)
            mean_x, mean_y = mean_y, mean_x
            slope = slope * (sd_x / marginal_sd) ** 2
            sd = sd_x * sd / marginal_sd
        means = mean_y + slope * (positions[:, None] - mean_x)
        breakpoints = means[:, :, None] + sd[:, None] * RIDGE_BREAKPOINTS[::2]
        return breakpoints.reshape(positions.size, -1)

    def map_square(
        self, summands: Indices | int, square: Square
    ) -> tuple[Array, Array]:
        mass, mean_x, mean_y, sd_x, slope, sd_y = self.ellipses.T[:, summands]
        (left, right), (lower, upper) = (m.density.support() for m in self.margins)
        limits = (left - mean_x) / sd_x, (right - mean_x) / sd_x
        u, u_log_jacobian = map_to_line(square[0], *limits)
        mean = mean_y + slope * sd_x * u
        # A Student's conditional scale grows away from its centre.
        growth = np.sqrt(1 + u * u / (self.degrees + 1))
        sd = sd_y * growth
        limits = (lower - mean) / sd, (upper - mean) / sd
        if lower == -math.inf and upper == math.inf:  # The same for every u.
            limits = lower, upper
        v, v_log_jacobian = map_to_line(square[1], *limits)
        logs = compute_radial_logpdf(u * u + (v * growth) ** 2, self.degrees)
        x = np.clip(mean_x + sd_x * u, left, right)
        y = np.clip(mean + sd * v, lower, upper)
        logs += np.log(mass * growth) + u_log_jacobian + v_log_jacobian
        return stack_axes(x, y), logs


def whiten_points(ellipses: Array, points: Array) -> tuple[Array, Array]:
    """Return the points in each ellipse's own units, as two arrays (K, n)."""
    _, mean_x, mean_y, sd_x, slope, sd_y = ellipses.T[:, :, None]
    x = points[0] - mean_x
    return x / sd_x, (points[1] - mean_y - slope * x) / sd_y


def _whiten_symmetrically(ellipse: Array, points: Array) -> Array:
    _, mean_x, mean_y, sd_x, slope, sd_y = ellipse
    marginal_sd = np.hypot(slope * sd_x, sd_y)
    rho = np.clip(slope * sd_x / marginal_sd, -1 + 1e-15, 1 - 1e-15)
    matrix = build_whitening_matrix(rho) / [sd_x, marginal_sd]
    return matrix @ (points - [[mean_x], [mean_y]])


def compute_relative_factors(ellipses: Array, reference: Array) -> Array:
    """Return the ellipses' Cholesky factors in the reference's units, as (K, 2, 2)."""
    factors = np.zeros((len(ellipses), 2, 2))
    factors[:, 0, 0] = ellipses[:, 3] / reference[3]
    factors[:, 1, 1] = ellipses[:, 5] / reference[5]
    factors[:, 1, 0] = (ellipses[:, 4] - reference[4]) * ellipses[:, 3] / reference[5]
    return factors


def compute_log_areas(ellipses: Array) -> Array:
    return np.log(ellipses[:, 3] * ellipses[:, 5])


def compute_radial_logpdf(squares: Array, degrees: float) -> Array:
    """Return the log density of a standard Student or normal, at squared radii."""
    if degrees == math.inf:
        return -squares / 2 - math.log(2 * math.pi)
    return -(degrees / 2 + 1) * np.log1p(squares / degrees) - math.log(2 * math.pi)
