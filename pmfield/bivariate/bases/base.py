"""The interface of a base density. Points are latent, with shape (2, n)."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pmfield.bivariate.margin import Margins
from pmfield.bivariate.quadrature import (
    Nodes,
    Square,
    build_lattice_nodes,
    build_midpoint_nodes,
)
from pmfield.kernels.bivariate.basis import Indices
from pmfield.kernels.compile import Array

# Scores stop growing at this many sds, so that a tilt cannot overturn a tail.
MAX_SCORE_RADIUS = 6.0
RIDGE_BREAKPOINTS = np.array([-4.0, -1.5, 0.0, 1.5, 4.0])  # In sds.


@dataclass(eq=False)
class BaseTerms:
    """A base, evaluated at n points."""

    log_density: Array  # (n,), not yet normalised where bounds truncate the base.
    scores: Array  # (p, n): the derivative of the log density in each parameter.
    compute_angles: Callable[[], Array]

    @cached_property
    def angles(self) -> Array:
        """The (2, n) coordinates of the field. A base without one never needs them."""
        return self.compute_angles()


@dataclass(frozen=True, eq=False)
class Base(ABC):
    """A fitted density, with coordinates for a field and a way to integrate over it."""

    margins: Margins

    @property
    @abstractmethod
    def name(self) -> str: ...

    @abstractmethod
    def evaluate(self, points: Array) -> BaseTerms: ...

    @abstractmethod
    def find_breakpoints(self, axis: int, positions: Array) -> Array:
        """Return where narrow features cross the lines at `positions`, as (n, k)."""

    @abstractmethod
    def map_square(
        self, summands: Indices | int, square: Square
    ) -> tuple[Array, Array]:
        """Map points of the unit square onto the plane, for these `summands`.

        Also return the log of the summand's mass per unit area of the square.
        """

    @property
    def periodic(self) -> tuple[bool, bool]:
        """Whether each of the field's angles runs round a circle."""
        return self.margins[0].periodic, self.margins[1].periodic

    @property
    def margin_factors(self) -> tuple[int, ...]:
        """The axes whose margin is a factor of the base."""
        return 0, 1

    @property
    def summand_widths(self) -> Array:
        """The fraction of the field that each summand spans."""
        return np.ones(1)

    def list_fitted_margins(self) -> list[int]:
        """Return the axes on which the user's density depends on the column's fit."""
        return [
            axis
            for axis, margin in enumerate(self.margins)
            if margin.is_rank_based or axis in self.margin_factors
        ]

    def build_nodes(self, side_count: int, min_side_count: int) -> Nodes:
        """Return a rule with `side_count` nodes across the field.

        Each summand has at least `min_side_count` nodes to a side.
        """
        widths = self.summand_widths
        # Summands that overlap resolve the field together.
        widths = widths / np.sqrt(np.maximum(widths @ widths / 2, 1))
        counts = np.maximum(np.ceil(side_count * widths - 1e-6), min_side_count)
        return build_midpoint_nodes(self.map_square, counts.astype(int))

    def scatter_nodes(self, count: int) -> tuple[Array, Array]:
        """Return about `count` quasi-random nodes, and their log masses."""
        weights = self.summand_widths + 0.5
        counts = (count * weights / weights.sum()).astype(int) + 200
        return build_lattice_nodes(self.map_square, counts)


class Candidate(NamedTuple):
    """A fitted base, with a normal prior on the coefficients of its p scores."""

    base: Base
    prior_mean: Array
    prior_variance: Array
    log_occam: float  # The log Occam factor of whatever else was fitted.


def build_whitening_matrix(rho: float) -> Array:
    """Return the symmetric matrix that whitens unit variables of correlation `rho`."""
    major, minor = (1 + rho) ** -0.5, (1 - rho) ** -0.5
    diagonal, off_diagonal = (major + minor) / 2, (major - minor) / 2
    return np.array([[diagonal, off_diagonal], [off_diagonal, diagonal]])
