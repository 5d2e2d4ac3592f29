"""A few thousand weighted latent points that stand for the sample in a likelihood."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from pmfield.bivariate.margin import Margin, Margins, move_off_bounds
from pmfield.kernels.bivariate.mesh import (
    MOMENT_COUNT,
    add_cell_moments,
    build_cell_lookup,
)
from pmfield.kernels.compile import Array

CORESET_SIZE = 2000

type WeightedPoints = tuple[Array, Array]  # Points (2, n) and their weights.


class Cells(NamedTuple):
    """Rounded rows, each of which has s consecutive points of a coreset as its nodes.

    A row's likelihood is the mean density in its cell: Σ exp(log_weights) × density.
    """

    counts: Array  # (g,)
    log_weights: Array  # (g, s)
    min_sds: Array  # On each axis, of the narrowest feature that the nodes resolve.


class Coreset(NamedTuple):
    """Points (2, n) whose `weights` add up to `size`, the effective sample size.

    With `cells`, the weights only estimate where in its cell each row lay.
    """

    points: Array
    weights: Array
    size: float
    margins: Margins
    log_occams: tuple[float, float]  # Each margin's log evidence less its likelihood.
    cells: Cells | None = None
    finer: Coreset | None = None  # The same rows in more points, as a check.
    log_offset: float = 0.0  # A constant in the log likelihood, without `cells`.

    @property
    def min_sds(self) -> Array:
        return np.zeros(2) if self.cells is None else self.cells.min_sds

    def thin_for_bases(self) -> Coreset:
        """Return enough points to fit a base, which the solver will then adjust."""
        if self.weights.size <= 1.5 * CORESET_SIZE:
            return self
        return self.thin(CORESET_SIZE)

    def thin(self, target_size: float) -> Coreset:
        """Return about `target_size` points, or these if they are no more than that."""
        points, weights = self.points, self.weights
        if weights.size > target_size:
            # Clusters and ridges fill few cells, so they can afford a finer mesh.
            scales = [choose_mesh_scale(margin, self.size) for margin in self.margins]
            trial = MomentMesh([(points, weights)], scales, 32)
            ratio = target_size / trial.count_points()
            side_count = int(np.clip(32 * ratio**0.6, 24, 128))
            mesh = MomentMesh([(points, weights)], scales, side_count)
            points, weights = mesh.build_points(self.margins)
        pairs = zip(points, self.margins, strict=True)
        points = np.array([move_off_bounds(x, m.density, self.size) for x, m in pairs])
        return self._replace(points=points, weights=weights)

    def fix_cell_weights(self) -> Coreset:
        """Weigh each cell's nodes by the margins, whatever the density that is fitted.

        The likelihood is cheaper, and is exact for a tilt that is constant in a cell.
        """
        if self.cells is None:
            return self
        pairs = zip(self.margins, self.points, strict=True)
        log_margins = np.add(*(margin.density.logpdf(x) for margin, x in pairs))
        log_likelihood, weights = self.compute_log_likelihood(log_margins)
        log_offset = log_likelihood - float(weights @ log_margins)
        return self._replace(weights=weights, cells=None, log_offset=log_offset)

    def compute_log_likelihood(self, log_densities: Array) -> tuple[float, Array]:
        """Also return the points' weights, given these densities within each cell."""
        if self.cells is None:
            return float(self.weights @ log_densities) + self.log_offset, self.weights
        counts, log_weights, _ = self.cells
        logs = log_densities.reshape(log_weights.shape) + log_weights
        peaks = logs.max(axis=1)
        masses = np.exp(np.maximum(logs - peaks[:, None], -100))
        totals = masses.sum(axis=1)
        weights = masses * (counts / totals)[:, None]
        return float(counts @ (peaks + np.log(totals))), weights.ravel()


class MeshScale(NamedTuple):
    """The fraction of an axis's cells that lie below each of `positions`."""

    fractions: Array
    positions: Array


class MomentMesh:
    """The mass, mean and covariance of the points in each cell of a rectangular mesh.

    Those determine the likelihood of any density whose log is quadratic within a cell,
    however thin it is. The memory used does not depend on the number of `chunks`.
    """

    def __init__(
        self, chunks: Iterable[WeightedPoints], scales: list[MeshScale], side_count: int
    ) -> None:
        fractions = np.arange(side_count + 1) / side_count
        self._edges = np.array([np.interp(fractions, *scale) for scale in scales])
        self._moments = np.zeros((side_count, side_count, MOMENT_COUNT))
        lookup = build_cell_lookup(self._edges)
        for points, weights in chunks:
            points = np.ascontiguousarray(points)
            add_cell_moments(self._moments, self._edges, lookup, points, weights)

    def list_cells(self) -> WeightedPoints:
        """Return the indices (2, n) of the cells that have points, and their masses."""
        masses = self._moments[:, :, 1]
        return np.array(np.nonzero(masses), float), masses[masses > 0]

    def count_points(self) -> int:
        """Return the number of points that `build_points` would return."""
        counts = self._moments[:, :, 0]
        return int(np.where(counts > 2, 4, counts).sum())

    def build_points(self, margins: Margins) -> WeightedPoints:
        """Return up to four points for each cell, which have its moments."""
        i, j = np.nonzero(self._moments[:, :, 0])
        counts, masses, *sums = self._moments[i, j].T
        x, y, xx, xy, yy = np.array(sums) / masses
        sds = np.sqrt(np.maximum([xx - x * x, yy - y * y], 0))
        rho = np.clip((xy - x * y) / (sds[0] * sds[1] + 1e-300), -1, 1)
        means = np.array([self._edges[0, i] + x, self._edges[1, j] + y])
        # A pair of points lies along each principal axis of the correlation matrix.
        first = np.where(counts > 2, np.sqrt(1 + rho), counts - 1) * sds
        first[1] *= np.where(counts > 2, 1, np.sign(rho))
        second = np.sqrt(1 - rho) * sds * [[1], [-1]]
        points = np.hstack(
            [means + first, means - first, means + second, means - second]
        )
        point_counts = np.where(counts > 2, 4, counts)
        (used,) = (point_counts > np.arange(4)[:, None]).ravel().nonzero()
        weights = (masses / point_counts).take(used, mode="wrap")
        columns = map(_reflect_into_support, points.take(used, 1), margins, strict=True)
        return np.array(list(columns)), weights


def choose_mesh_scale(margin: Margin, size: float) -> MeshScale:
    """Give cells of width 1 / √density, which resolve peaks and the gaps between."""
    density = margin.density
    low, high = density.interval(1 - 1 / (size + 100))
    knots = np.r_[
        low, density.knots[(density.knots > low) & (density.knots < high)], high
    ]
    is_bounded = np.isfinite(density.support()).any() and not margin.periodic
    if is_bounded:
        quantiles = margin.from_normal_scores(np.linspace(-5, 5, 21))
        knots = np.union1d(knots, quantiles.clip(low, high))
    lengths = np.sqrt(np.abs(np.diff(density.cdf(knots))) * np.diff(knots))
    max_length = 4 * np.median(lengths[lengths > 0.1 * lengths.mean()])
    positions = np.r_[0, np.minimum(lengths, max_length).cumsum()]
    if is_bounded:  # Normal scores magnify what lies near a bound, so the mesh must.
        scores = margin.to_normal_scores(knots)
        positions += 0.6 * positions[-1] * (scores - scores[0]) / np.ptp(scores)
    return MeshScale(positions / positions[-1], knots)


def _reflect_into_support(x: Array, margin: Margin) -> Array:
    """The points of a cell with a skewed distribution can pass a bound."""
    lower, upper = margin.density.support()
    if margin.periodic:
        return lower + (x - lower) % (upper - lower)
    return np.where(x < lower, 2 * lower - x, np.where(x > upper, 2 * upper - x, x))
