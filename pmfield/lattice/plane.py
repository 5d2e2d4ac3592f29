"""The paper's model on a pair of grids: its modes, its saddle and the scan over ell.

With smoothness scales ℓx and ℓy, the prior's action is

    ½ ∬ φ (-ℓx² ∂x² - ℓy² ∂y²)^η φ dx dy / (ℓx ℓy),

where the field is reflected at a bound. For equal scales that is ½ ℓ^(2η-2) ∬ (∇^η φ)².
The products of each axis's eigenvectors make it diagonal.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import linalg
from scipy.interpolate import CubicSpline
from scipy.special import log_softmax

from pmfield.core.grid import Grid
from pmfield.core.prior import LOG_MEDIAN, LOG_SD, compute_log_hyperprior
from pmfield.inference.factorization import DenseCholesky
from pmfield.inference.laplace import GaussianPrior, fit_laplace
from pmfield.kernels.compile import Array
from pmfield.kernels.field.grid_scan import scan_grid
from pmfield.validation import as_floats, as_quantiles, raise_if_any, require_finite

MAX_SIDE = 256  # Cells. Each axis has a dense eigendecomposition.
# The variational iteration is damped by half, so this count leaves under 1% of its
# first error. Its step in a cell's log mass is capped, which keeps Newton's start good.
_VARIATIONAL_ITERATIONS, _MAX_VARIATIONAL_STEP = 8, 20.0


@dataclass(frozen=True)
class Plane:
    """A pair of bounded grids. A field on it has the shape (Gx, Gy).

    Its G - 1 modes, without the constant one, are numbered from the longest.
    """

    grids: tuple[Grid, Grid]

    @property
    def shape(self) -> tuple[int, int]:
        return self.grids[0].cells, self.grids[1].cells

    @property
    def cells(self) -> int:
        return self.shape[0] * self.shape[1]

    @property
    def length(self) -> float:
        """L: the side of a square of the same area."""
        return float(np.sqrt(self.grids[0].length * self.grids[1].length))

    @cached_property
    def area_fractions(self) -> Array:
        """Each cell's fraction of the area."""
        return np.outer(*(grid.widths / grid.length for grid in self.grids))

    @cached_property
    def eigenvectors(self) -> list[Array]:
        """Each axis's eigenvectors, as columns. On equal cells they have length 1."""
        return [vectors for _, vectors in self._spectra]

    @cached_property
    def mode_indices(self) -> NDArray[np.intp]:
        """Where each mode lies in a flattened (Gx, Gy) table of coefficients."""
        squares = self._spectra[0][0][:, None] + self._spectra[1][0]
        return np.argsort(squares.ravel().round(6), kind="stable")[1:]

    @cached_property
    def squared_wavenumbers(self) -> Array:
        """Each mode's squared wave numbers on the unit square, (2, G - 1)."""
        index = np.unravel_index(self.mode_indices, self.shape)
        return np.array([s[0][i] for s, i in zip(self._spectra, index, strict=True)])

    def compute_log_precisions(
        self, order: int, log_ell: Any, log_anisotropy: Any = 0.0
    ) -> Any:
        """Return the log prior precision of each mode, for numbers or tensors.

        The two scales are exp(log_ell ± log_anisotropy) in units of their own sides.
        """
        x_squares, y_squares = self.squared_wavenumbers
        squares = (
            np.exp(2 * log_anisotropy) * x_squares
            + np.exp(-2 * log_anisotropy) * y_squares
        )
        return (2 * order - 2) * log_ell + order * np.log(squares) - np.log(self.cells)

    def build_basis(self, count: int) -> Array:
        """Return the `count` longest modes at every cell, with shape (G, count)."""
        i, j = np.unravel_index(self.mode_indices[:count], self.shape)
        products = self.eigenvectors[0][:, None, i] * self.eigenvectors[1][:, j]
        return products.reshape(self.cells, -1)

    def require_inside(self, points: Array) -> None:
        """Points (..., 2) must be finite, and within each grid that is not periodic."""
        if points.shape[-1:] != (2,):
            raise ValueError(f"Points must have the shape (n, 2), not {points.shape}.")
        require_finite(points, "coordinates")
        is_outside = np.zeros(points.shape[:-1], bool)
        for grid, x in zip(self.grids, np.moveaxis(points, -1, 0), strict=True):
            is_outside |= ((x < grid.lower) | (x > grid.upper)) & (not grid.periodic)
        box = " × ".join(f"[{grid.lower}, {grid.upper}]" for grid in self.grids)
        raise_if_any(is_outside, "points", f"lie outside the grids {box}")

    def count_points(self, points: Any) -> Array:
        """Return the number of points (n, 2) in each cell."""
        self.require_inside(points := as_points(points))
        i, j = map(Grid.locate, self.grids, points.reshape(-1, 2).T, strict=True)
        counts = np.bincount(i * self.shape[1] + j, minlength=self.cells)
        return counts.reshape(self.shape).astype(float)

    @cached_property
    def _spectra(self) -> list[tuple[Array, Array]]:
        return [_compute_axis_spectrum(grid) for grid in self.grids]


def as_points(points: Any) -> Array:
    """Convert to floats, dropping the rows of an (n, 2) array with a masked entry."""
    is_masked = np.ma.isMaskedArray(points) and points.ndim == 2
    return as_floats(np.ma.compress_rows(points) if is_masked else points, "points")


def is_grid_pair(grid: Any) -> bool:
    return isinstance(grid, tuple | list)


def as_plane(grids: Any) -> Plane:
    if len(grids) != 2 or not all(isinstance(grid, Grid) for grid in grids):
        raise ValueError("grid must be a pmfield.Grid, or a pair of them for a plane.")
    if any(grid.tails.any() for grid in grids):
        raise ValueError(
            "Each of a pair of grids needs two bounds. Pass them to Grid.for_data."
        )
    if (side := max(grid.cells for grid in grids)) > MAX_SIDE:
        raise ValueError(
            f"Each of a pair of grids may have {MAX_SIDE} cells, not {side}."
        )
    return Plane((grids[0], grids[1]))


def as_plane_order(order: Any) -> int:
    order = 2 if order is None else order
    if isinstance(order, bool) or np.ndim(order) != 0 or order not in (2, 3):
        raise ValueError(
            f"On a pair of grids order must be 2 or 3, not {order!r}. "
            "In two dimensions a field of order 1 has infinite variance."
        )
    return int(order)


def _compute_axis_spectrum(grid: Grid) -> tuple[Array, Array]:
    """Return the eigenvalues and vectors of minus the Laplacian, on a unit length."""
    identity = np.eye(grid.cells)
    span_count = grid.cells if grid.periodic else grid.cells - 1
    differences = (np.roll(identity, -1, axis=0) - identity)[:span_count]
    laplacian = differences.T / (grid.steps[:span_count] / grid.length) @ differences
    values, vectors = linalg.eigh(laplacian, np.diag(grid.widths / grid.length))
    return np.r_[0.0, values[1:]], vectors / np.sqrt(grid.cells)


class PlaneSaddle(NamedTuple):
    """The saddle at one ell, on the m longest modes."""

    log_ell: float  # Of ell / L.
    log_anisotropy: float
    coefficients: Array  # (m,)
    masses: Array  # (G,)
    factor: Array  # (m, m): the lower Cholesky factor of the action's Hessian.
    log_evidence: float  # Laplace's, of the cells that the points fell in.


@dataclass(frozen=True, eq=False)
class PlanePosterior:
    """The posterior of a field, given counts (G,) with masses softmax(log_base - φ).

    It is a `LogLikelihood` of the coefficients of `basis`.
    """

    plane: Plane
    order: int
    counts: Array
    log_base: Array
    basis: Array  # (G, m): the modes that are solved for.

    def evaluate(self, coefficients: Array) -> float:
        return float(self.counts @ self._compute_log_masses(coefficients))

    def differentiate(self, coefficients: Array) -> tuple[Array, list[Array]]:
        masses = np.exp(self._compute_log_masses(coefficients))
        gradient = (self.counts.sum() * masses - self.counts) @ self.basis
        return gradient, [self.compute_information(masses)]

    def compute_information(self, masses: Array) -> Array:
        """Return N times the covariance of the modes under these masses."""
        root_counts = np.sqrt(self.counts.sum() * masses)[:, None]
        scores = (self.basis - masses @ self.basis) * root_counts
        return scores.T @ scores

    def find_saddle(
        self, log_ell: float, log_anisotropy: float = 0.0, guess: Array | None = None
    ) -> PlaneSaddle:
        """Minimise the action, or raise ConvergenceError."""
        mode_count, size = self.basis.shape[1], self.counts.sum()
        log_precisions = self.plane.compute_log_precisions(
            self.order, log_ell, log_anisotropy
        )
        result = fit_laplace(
            self,
            GaussianPrior(np.exp(log_precisions[:mode_count])),
            np.zeros(mode_count) if guess is None else guess,
            tolerance=5e-9 + 1e-11 * size,  # The action's roundoff grows with N.
        )
        result.require_convergence(
            f"N = {size:g} on {self.plane.shape} cells, with order {self.order} and "
            f"ell = {np.exp(log_ell) * self.plane.length:g}"
        )
        assert isinstance(result.factorization, DenseCholesky)
        masses = np.exp(self._compute_log_masses(result.mode))
        factor = result.factorization.lower
        return PlaneSaddle(
            log_ell, log_anisotropy, result.mode, masses, factor, result.log_evidence
        )

    def compute_variances(self, saddle: PlaneSaddle) -> Array:
        """Return the variance of each cell's log mass, in the Laplace approximation."""
        centred = self.basis - saddle.masses @ self.basis
        whitened = linalg.solve_triangular(saddle.factor, centred.T, lower=True)
        return (whitened**2).sum(axis=0)

    def find_variational_saddle(
        self, saddle: PlaneSaddle, variance_factor: float = 0.5
    ) -> PlaneSaddle:
        """Find the saddle with each log mass raised by variance_factor × its variance.

        At 0.5 that is the Gaussian of variational Bayes, and the masses are its means.
        """
        offsets = np.zeros(self.counts.size)
        for _ in range(_VARIATIONAL_ITERATIONS):
            targets = variance_factor * self.compute_variances(saddle)
            offsets += np.minimum((targets - offsets) / 2, _MAX_VARIATIONAL_STEP)
            shifted = replace(self, log_base=self.log_base + offsets)
            saddle = shifted.find_saddle(
                saddle.log_ell, saddle.log_anisotropy, saddle.coefficients
            )
        return saddle

    def scan_saddles(self, step: float, margin: float) -> list[PlaneSaddle]:
        """Return saddles by increasing ell, to `margin` nats below the peak.

        From one to the next, the log of the prior's precision grows by `step`.
        """
        power = 2 * self.order - 2
        rigid_log_ell = (np.log(self.counts.sum() + 1) + 3) / power - 1
        log_ells = np.arange(rigid_log_ell, LOG_MEDIAN - 4 * LOG_SD, -step / power)
        saddles: dict[int, PlaneSaddle] = {}

        def solve(_: None, index: int, neighbour: int) -> tuple[float, float]:
            guess = saddles[neighbour].coefficients if neighbour >= 0 else None
            saddle = saddles[index] = self.find_saddle(log_ells[index], guess=guess)
            # A rougher field could gain the misfit beyond its expected value.
            expected = self.counts.sum() * saddle.masses
            chi_square = ((self.counts - expected) ** 2 / (expected + 0.5)).sum()
            return saddle.log_evidence, max(chi_square - self.counts.size, 0) / 2

        scan_grid(solve, None, compute_log_hyperprior(log_ells), 0, -np.inf, margin)
        return [saddles[index] for index in sorted(saddles, reverse=True)]

    def _compute_log_masses(self, coefficients: Array) -> Array:
        return log_softmax(self.log_base - self.basis @ coefficients)


class PlaneScan:
    """The Laplace evidence over ell, and its posterior under the default hyperprior."""

    def __init__(self, posterior: PlanePosterior) -> None:
        self.posterior = posterior
        self._saddles = posterior.scan_saddles(step=0.4, margin=12.0)
        nodes = [saddle.log_ell for saddle in self._saddles]
        spline = CubicSpline(nodes, [saddle.log_evidence for saddle in self._saddles])
        # The last saddle's field is nearly rigid, so the evidence is constant beyond.
        self._rigid_log_ell = nodes[-1]
        self._log_ells = np.linspace(nodes[0], LOG_MEDIAN + 5 * LOG_SD, 20_001)
        log_evidences = spline(self._log_ells.clip(max=self._rigid_log_ell))
        self._best_log_ell = self._log_ells[log_evidences.argmax()]
        log_posterior = log_evidences + compute_log_hyperprior(self._log_ells)
        self._cdf = np.exp(log_softmax(log_posterior)).cumsum()

    @property
    def ell_star(self) -> float:
        """The ell of the largest evidence, or inf if it has no maximum."""
        if self._best_log_ell >= self._rigid_log_ell:
            return np.inf
        return np.exp(self._best_log_ell) * self.posterior.plane.length

    @cached_property
    def peak(self) -> PlaneSaddle:
        """The saddle with the largest evidence."""
        return self._solve_saddle(min(self._best_log_ell, self._rigid_log_ell))

    def quantile(self, q: ArrayLike) -> Array:
        """Return quantiles of the posterior of ell."""
        log_ells = np.interp(as_quantiles(q), self._cdf, self._log_ells)
        return np.exp(log_ells) * self.posterior.plane.length

    def compute_mean_masses(self) -> Array:
        """Return the posterior mean masses, averaged over five quantiles of ell."""
        log_ells = np.interp((np.arange(5) + 0.5) / 5, self._cdf, self._log_ells)
        saddles = map(self._solve_saddle, log_ells)
        masses = [self.posterior.find_variational_saddle(s).masses for s in saddles]
        return np.mean(masses, axis=0)

    def _solve_saddle(self, log_ell: float) -> PlaneSaddle:
        nearest = min(self._saddles, key=lambda saddle: abs(saddle.log_ell - log_ell))
        return self.posterior.find_saddle(log_ell, guess=nearest.coefficients)
