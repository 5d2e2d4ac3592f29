"""The density of one latent axis alone, and the coordinates that it gives that axis."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, cached_property

import numpy as np
from scipy.special import ndtr, ndtri, roots_legendre

from pmfield.bivariate.basis import map_to_angles
from pmfield.bivariate.quadrature import compute_normal_logpdf, map_to_line
from pmfield.core.density import Density
from pmfield.kernels.bivariate.basis import Indices
from pmfield.kernels.compile import Array

MIN_TAIL_PROBABILITY = 1e-14  # Beyond this, a cdf near 1 has no digits left.
_EDGE_OFFSET = 1e-7  # Of the two breakpoints at the edge of a cell.


@cache
def get_rank_density(periodic: bool) -> Density:
    """Return the density of a rank-based axis: standard normal, or a uniform circle."""
    knots = np.linspace(-8, 8, 161)
    if periodic:
        return Density(knots / 4, 0 * knots, [0.0, 0.0], periodic=True)
    return Density(knots, -(knots**2) / 2, [1.0, 1.0])


@dataclass(frozen=True, eq=False)
class Margin:
    """The density of a column from `fit`, on its latent axis."""

    density: Density
    # Draws of the log density less its estimate, with shape (draws, knots). They take
    # longer than the fit, so they are computed when a band or a draw needs them.
    draw_log_ratios: Callable[[], Array] = lambda: np.empty((0, 0))
    # Whether the axis is the column's normal score, or on a circle its rank.
    is_rank_based: bool = False
    # (2, K): the rising quantile ranges of the recorded values that are frequent.
    cells: Array = field(default_factory=lambda: np.empty((2, 0)))

    @property
    def periodic(self) -> bool:
        return self.density.periodic

    @cached_property
    def log_ratios(self) -> Array:
        return self.draw_log_ratios()

    @cached_property
    def breakpoints(self) -> Array:
        """Positions that span the axis, to its bounds or far into its tails."""
        knots = self.density.knots
        offsets = (knots[-1] - knots[0]) * np.array([0, 0.1, 0.5, 3, 30, 1000])
        positions = np.r_[
            knots[0] - offsets,
            knots[:: knots.size // 16 + 1],
            knots[-1] + offsets,
            self.density.ppf(np.linspace(0.02, 0.98, 17)),
        ]
        return np.unique(positions.clip(*self.density.support()))

    @cached_property
    def discontinuities(self) -> Array:
        """A position on each side of every edge of `cells`, where a model may jump."""
        if not self.is_rank_based:
            return np.empty(0)
        edges = np.unique(self.cells)
        edges = self.density.ppf(edges[(edges > 0) & (edges < 1)])
        return np.r_[edges - _EDGE_OFFSET, edges + _EDGE_OFFSET]

    def to_normal_scores(self, x: Array) -> Array:
        return ndtri(clip_quantiles(self.density.cdf(x)))

    def from_normal_scores(self, z: Array) -> Array:
        return self.density.ppf(clip_quantiles(ndtr(z)))

    def to_angles(self, x: Array) -> Array:
        """Return the coordinate of x in a field that follows this margin."""
        if self.periodic:
            return 2 * np.pi * self.density.cdf(x)
        return map_to_angles(self.to_normal_scores(x))

    def map_interval(self, fractions: Array) -> tuple[Array, Array]:
        """Map (0, 1) onto the axis. Also return the log of the mass per unit length."""
        if self.periodic:
            return self.density.ppf(fractions), np.zeros(fractions.shape)
        z, log_jacobian = map_to_line(fractions)
        return self.from_normal_scores(z), compute_normal_logpdf(z) + log_jacobian

    def find_cells(self, x: Array) -> Indices:
        """Return the index among `cells` of each x, or -1."""
        position = np.searchsorted(self.cells.ravel("F"), self.density.cdf(x))
        return np.where(position % 2, position // 2, -1)

    def build_quadrature(self, count: int, split_cells: bool) -> tuple[Array, Array]:
        """Return about `count` rising nodes and their masses, aligned with `cells`.

        Each cell has a single node, unless `split_cells`.
        """
        edges = np.r_[0, self.cells.ravel("F"), 1]
        nodes, masses = [], []
        for index in np.flatnonzero(np.diff(edges) > 1e-9):
            lower, upper = edges[index : index + 2]
            length = upper - lower
            if not self.periodic:
                ends = ndtri(edges[index : index + 2].clip(1e-9, 1 - 1e-9))
                length = np.ptp(map_to_angles(ends)) / 2
            is_single = index % 2 and not split_cells
            roots, weights = roots_legendre(1 if is_single else int(count * length) + 2)
            if self.periodic or is_single:
                nodes.append(
                    self.density.ppf(lower + (upper - lower) * (roots + 1) / 2)
                )
            else:
                z, log_jacobian = map_to_line((roots + 1) / 2, *ends)
                weights = weights * np.exp(compute_normal_logpdf(z) + log_jacobian)
                nodes.append(self.from_normal_scores(z))
            masses.append(weights * (upper - lower) / weights.sum())
        return np.concatenate(nodes), np.concatenate(masses)

    def interpolate_log_ratios(self, x: Array, rows: Indices) -> Array:
        """Return `rows` of `log_ratios` at x, as (rows, n). Tails are constant."""
        knots, table = self.density.knots, self.log_ratios[rows]
        position = np.interp(x, knots, np.arange(knots.size))
        left = np.minimum(position.astype(int), knots.size - 2)
        return table.take(left, 1) + np.diff(table).take(left, 1) * (position - left)


type Margins = tuple[Margin, Margin]


def clip_quantiles(quantiles: Array) -> Array:
    return np.asarray(quantiles).clip(MIN_TAIL_PROBABILITY, 1 - MIN_TAIL_PROBABILITY)


def move_off_bounds(x: Array, density: Density, size: float) -> Array:
    """Move values on a bound inwards by a quarter of a rank, to a finite score."""
    lower, upper = density.support()
    if density.periodic or (lower == -np.inf and upper == np.inf):
        return x
    roundoff = 1e-15 * max(abs(end) for end in (lower, upper) if np.isfinite(end))
    low, high = density.interval(1 - 0.5 / max(size, 4))
    x = np.where(x <= lower + roundoff, low, x)
    return np.where(x >= upper - roundoff, high, x)
