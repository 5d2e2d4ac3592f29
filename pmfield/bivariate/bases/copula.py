"""Bases that join the two margins by a copula."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from pmfield.bivariate.bases.base import (
    MAX_SCORE_RADIUS,
    RIDGE_BREAKPOINTS,
    Base,
    BaseTerms,
    Candidate,
    build_whitening_matrix,
)
from pmfield.bivariate.basis import map_to_angles
from pmfield.bivariate.coreset import Coreset
from pmfield.bivariate.margin import Margin, Margins
from pmfield.bivariate.quadrature import (
    Nodes,
    Square,
    build_product_grid,
    compute_normal_logpdf,
    map_to_line,
    stack_axes,
)
from pmfield.kernels.bivariate.basis import Indices
from pmfield.kernels.compile import Array

_FISHER_Z_VARIANCE = 0.5  # Of the prior on atanh(rho).
_LOG_LINEAR_VARIANCE = 4.0  # Two sds allow a correlation of 0.9.
_INDICATOR_SCALE = 2.0  # Two sds then allow an odds ratio of a few million.


@dataclass(frozen=True, eq=False)
class GaussianCopula(Base):
    """f₁(x) f₂(y) c(z₁, z₂), where the normal scores z have the correlation `rho`.

    The field's coordinates are the whitened scores. With rho = 0 the base has no
    parameter, and either axis may be a circle.
    """

    rho: float

    @property
    def name(self) -> str:
        return "Gaussian copula" if self.rho else "independent margins"

    def evaluate(self, points: Array) -> BaseTerms:
        logs = _sum_log_margins(self.margins, points)
        if not self.rho:
            scores = np.empty((0, points.shape[1]))
            return BaseTerms(logs, scores, partial(_to_angles, self.margins, points))
        z = _to_normal_scores(self.margins, points)
        u = build_whitening_matrix(self.rho) @ z
        logs += ((z * z - u * u).sum(axis=0) - np.log1p(-(self.rho**2))) / 2
        a, b = np.clip(u, -MAX_SCORE_RADIUS, MAX_SCORE_RADIUS)
        score = a * b - self.rho * (a * a + b * b - 2) / 2
        return BaseTerms(logs, score[None], partial(map_to_angles, u))

    def find_breakpoints(self, axis: int, positions: Array) -> Array:
        means = self.rho * self.margins[axis].to_normal_scores(positions)[:, None]
        scores = means + np.sqrt(1 - self.rho**2) * RIDGE_BREAKPOINTS
        return self.margins[1 - axis].from_normal_scores(scores)

    def map_square(
        self, summands: Indices | int, square: Square
    ) -> tuple[Array, Array]:
        if not self.rho:
            (x, x_logs), (y, y_logs) = map(
                Margin.map_interval, self.margins, square, strict=True
            )
            return stack_axes(x, y), x_logs + y_logs
        (u, u_logs), (v, v_logs) = map(map_to_line, square)
        (a, b), _ = np.linalg.inv(build_whitening_matrix(self.rho))
        z = np.array([a * u + b * v, b * u + a * v])
        u_logs += compute_normal_logpdf(u)
        v_logs += compute_normal_logpdf(v)
        return _from_normal_scores(self.margins, z), u_logs + v_logs


@dataclass(frozen=True, eq=False)
class LogLinearCopula(Base):
    """Independent margins, whose scores and field are constant within each point mass.

    Its tilt is a log-linear model of the recorded values, so it can jump at a point
    mass. The scores are the terms of a quadratic in the two normal scores, and
    indicators of each column's heaviest point mass and of only one of those.
    """

    @property
    def name(self) -> str:
        return "log-linear"

    def evaluate(self, points: Array) -> BaseTerms:
        centers = np.array(list(map(_snap_to_cells, self.margins, points, strict=True)))
        scores = np.empty((0, points.shape[1]))
        if not any(self.periodic):
            x, y = centers.clip(-MAX_SCORE_RADIUS, MAX_SCORE_RADIUS)
            scores = np.array([x, y, x * y, (1 - x * x) / 2, (1 - y * y) / 2])
        if all(margin.discontinuities.size for margin in self.margins):
            pairs = zip(self.margins, points, strict=True)
            a, b = (
                m.find_cells(x) == np.ptp(m.cells, axis=0).round(6).argmax()
                for m, x in pairs
            )
            scores = np.vstack([scores, _INDICATOR_SCALE * np.array([a, b, a != b])])
        logs = _sum_log_margins(self.margins, points)
        return BaseTerms(logs, scores, partial(_to_angles, self.margins, centers))

    def find_breakpoints(self, axis: int, positions: Array) -> Array:
        return np.tile(self.margins[1 - axis].discontinuities, (positions.size, 1))

    def map_square(
        self, summands: Indices | int, square: Square
    ) -> tuple[Array, Array]:
        pairs = zip(self.margins, square, strict=True)
        points = stack_axes(*(margin.density.ppf(q) for margin, q in pairs))
        return points, np.zeros(points.shape[1:])

    def build_nodes(self, side_count: int, min_side_count: int) -> Nodes:
        (x, x_masses), (y, y_masses) = (
            margin.build_quadrature(side_count, not margin.is_rank_based)
            for margin in self.margins
        )
        widths = build_product_grid(x_masses, y_masses)
        centers = build_product_grid(x_masses.cumsum(), y_masses.cumsum()) - widths / 2
        log_masses = np.log(widths).sum(axis=0)
        summands = np.zeros(log_masses.size, np.int64)
        return Nodes(build_product_grid(x, y), log_masses, summands, centers, widths)


def fit_gaussian_copula(coreset: Coreset) -> Candidate:
    """Return the copula at the normal scores' correlation, or on a circle at 0."""
    margins, log_occam = coreset.margins, sum(coreset.log_occams)
    if any(margin.periodic for margin in margins):
        base = GaussianCopula(margins, 0.0)
        return Candidate(base, np.empty(0), np.empty(0), log_occam)
    z = _to_normal_scores(margins, coreset.points)
    (xx, xy), (_, yy) = (z * coreset.weights) @ z.T / coreset.size
    rho = float(np.clip(2 * xy / (xx + yy), -1 + 1e-12, 1 - 1e-12)) or 1e-12
    variance = np.full(1, _FISHER_Z_VARIANCE)
    return Candidate(GaussianCopula(margins, rho), np.zeros(1), variance, log_occam)


def create_log_linear_copula(coreset: Coreset) -> Candidate:
    base = LogLinearCopula(coreset.margins)
    count = len(base.evaluate(coreset.points[:, :1]).scores)
    variance = np.full(count, _LOG_LINEAR_VARIANCE)
    return Candidate(base, np.zeros(count), variance, sum(coreset.log_occams))


def _snap_to_cells(margin: Margin, x: Array) -> Array:
    """Replace each x in the cell of a point mass by the median of that cell."""
    if not margin.discontinuities.size:
        return x
    index = margin.find_cells(x)
    return np.where(index < 0, x, margin.density.ppf(margin.cells.mean(axis=0))[index])


def _sum_log_margins(margins: Margins, points: Array) -> Array:
    return margins[0].density.logpdf(points[0]) + margins[1].density.logpdf(points[1])


def _to_angles(margins: Margins, points: Array) -> Array:
    return np.array(list(map(Margin.to_angles, margins, points, strict=True)))


def _to_normal_scores(margins: Margins, points: Array) -> Array:
    return np.array(list(map(Margin.to_normal_scores, margins, points, strict=True)))


def _from_normal_scores(margins: Margins, scores: Array) -> Array:
    return np.array(list(map(Margin.from_normal_scores, margins, scores, strict=True)))
