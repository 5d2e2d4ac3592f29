"""The classical solution at one smoothness scale, and what follows from it."""

from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from pmfield.core.draws import Draws
from pmfield.core.grid import Grid
from pmfield.core.prior import build_paper_prior, compute_log_prior_variance
from pmfield.inference.convergence import ConvergenceError
from pmfield.inference.expectation_propagation import Propagation, propagate
from pmfield.inference.sampling import create_chain_proposer, sample_log_densities
from pmfield.kernels.compile import Array
from pmfield.kernels.density.likelihood import Likelihood
from pmfield.kernels.density.quadrature import Quadrature
from pmfield.kernels.field.chain import (
    Chain,
    Factor,
    allocate_factor,
    compute_covariances,
    compute_roughness,
    factorise,
)
from pmfield.kernels.field.elliptical_slice import Target
from pmfield.kernels.field.newton import Poisson, compute_occam_term, find_saddle
from pmfield.kernels.field.prior import build_chain
from pmfield.validation import RandomState, as_counts, as_draw_count, as_order, as_scale

METHODS = ("wkb", "laplace", "corrected")
_TOLERANCE = 1e-5  # On the last step, whose own error is the square of this.
# A large grid starts from a rough solution on one with this many times fewer cells,
# which saves most of the Newton steps.
_COARSENING, _MIN_COARSE_CELLS, _COARSE_TOLERANCE = 16, 128, 0.1


@dataclass(frozen=True, eq=False, repr=False)
class Saddle:
    """The minimum of the action. Build one with `saddle`.

    The log evidence is -(kinetic + data_term + occam(method)), as in Eq. 7 of
    Nemenman and Bialek.

    Attributes
    ----------
    grid, ell, order
        The arguments of `saddle`.
    iterations : int
        The number of Newton steps on the full grid.

    Examples
    --------
    >>> solution = pmf.saddle([2, 9, 5, 1], pmf.Grid(0, 1, 4), ell=0.5)
    >>> solution
    Saddle(N=17, ell=0.5, order=1)
    >>> round(solution.log_evidence(), 2)
    1.1
    """

    grid: Grid
    ell: float
    order: int
    iterations: int
    # The arrays below start at this cell: on a periodic grid, the one with the
    # largest count. Pickles store these attribute names.
    _start_index: int
    _chain: Chain
    _data: Poisson
    _path: Array
    _weights: Array

    def __repr__(self) -> str:
        return f"Saddle(N={self.size:g}, ell={self.ell:.4g}, order={self.order})"

    @cached_property
    def size(self) -> float:
        """N, the sum of the counts."""
        return float(self._data.counts.sum())

    @property
    def field(self) -> Array:
        """The normalised field: the density is exp(-field) / L."""
        return self._roll_to_grid_order(self._path[0])

    @property
    def density(self) -> Array:
        """Q_cl, one value per cell."""
        return self._convert_to_density(self._weights)

    @property
    def kinetic(self) -> float:
        """Minus the log prior of the field, up to a constant."""
        return 0.5 * compute_roughness(self._chain, self._path, self._path)

    @property
    def data_term(self) -> float:
        """Minus the log likelihood of Q_cl, in the units of the grid."""
        excess_count = self._weights.sum() - self.size
        on_unit_box = self._data.counts @ self._path[0] + excess_count
        return float(on_unit_box + self.size * np.log(self.grid.length))

    def occam(self, method: str = "laplace") -> float:
        """Return the Occam term: minus the log of the fluctuation factor.

        Parameters
        ----------
        method : {"laplace", "wkb", "corrected"}
            See `log_evidence`.

        Returns
        -------
        float
        """
        if method not in METHODS:
            raise ValueError(f"method must be one of {METHODS}, not {method!r}.")
        if method == "laplace":
            return compute_occam_term(self._chain, self._factor, self.size)
        if method == "corrected":
            return self.occam("laplace") - self._propagation.log_evidence_gain
        if self.order != 1:
            raise ValueError(f'"wkb" is defined for order 1, not order {self.order}.')
        integrand = np.sqrt(self.size * self.density / self.ell)
        return float(integrand @ self.grid.widths / 2)

    def log_evidence(self, method: str = "laplace") -> float:
        """Return log p(data | ell), in the units of the grid.

        Parameters
        ----------
        method : {"laplace", "wkb", "corrected"}
            "laplace" has the lattice determinant, "wkb" is Eqs. 5 to 7 as printed (for
            order 1), and "corrected" is expectation propagation with its leading
            cumulant correction.

        Returns
        -------
        float
        """
        return -(self.kinetic + self.data_term + self.occam(method))

    def variance(self) -> Array:
        """Return the one-loop variance of the normalised field.

        Returns
        -------
        ndarray
            One value for each cell.
        """
        with_zero_mode = compute_covariances(self._chain, self._factor)[0]
        return self._roll_to_grid_order(np.maximum(with_zero_mode - 1 / self.size, 0.0))

    def mean_density(self) -> Array:
        """Return Q_est, the posterior mean of the density (Eq. 2).

        Returns
        -------
        ndarray
            One value for each cell.
        """
        return self._convert_to_density(self._propagation.mean_weights)

    def draws(self, size: int = 1000, random_state: RandomState = None) -> Draws:
        """Draw densities from the exact posterior, by elliptical slice sampling.

        Parameters
        ----------
        size : int
            The number of draws.
        random_state : int or numpy.random.Generator, optional
            The source of randomness.

        Returns
        -------
        Draws
            Their effective sample size is `ess`.
        """
        size = as_draw_count(size, self.grid.cells)
        rng = np.random.default_rng(random_state)
        gaussian = self._propagation
        quadrature, counts, _ = self._data
        target = Target(
            Likelihood(quadrature, counts),
            -(self._path[0] + gaussian.shift),
            self._weights - counts + gaussian.prior_gradient,
        )
        factor = self._factorise_hessian(gaussian.precision)
        propose = create_chain_proposer(self._chain, factor, gaussian.precision, rng)
        logs = sample_log_densities(target, quadrature.flat, propose, size, rng)
        logs = self._roll_to_grid_order(logs)
        logs -= np.log(self.grid.length)
        return Draws(self.grid, logs, np.full(size, self.ell), interpolate=False)

    @cached_property
    def _factor(self) -> Factor:
        return self._factorise_hessian(self._weights)

    def _factorise_hessian(self, weights: Array) -> Factor:
        factor = allocate_factor(self._chain)
        factorise(self._chain, weights, factor)
        return factor

    @cached_property
    def _propagation(self) -> Propagation:
        log_weights = np.log(self.size * self._data.quadrature.flat) - self._path[0]
        return propagate(self._chain, self.size, log_weights)

    def _roll_to_grid_order(self, values: Array) -> Array:
        return np.roll(values, self._start_index, axis=-1)

    def _convert_to_density(self, masses: Array) -> Array:
        return self._roll_to_grid_order(masses) / (masses.sum() * self.grid.widths)


def saddle(
    counts: ArrayLike,
    grid: Grid,
    ell: float | timedelta | np.timedelta64,
    order: int = 1,
) -> Saddle:
    """Solve Eq. 4 of Nemenman and Bialek for the most probable density, in O(G).

    Parameters
    ----------
    counts : array_like, shape (G,)
        The number of points in each cell, as from `grid.counts(x)`. They may be
        fractional.
    grid : Grid
        The G cells.
    ell : float or duration
        The smoothness scale, in the units of the grid.
    order : {1, 2, 3}
        The derivative of the field that the prior penalises.

    Returns
    -------
    Saddle

    Raises
    ------
    ConvergenceError
        If Newton's method does not converge.

    Examples
    --------
    >>> grid = pmf.Grid(0, 1, 4)
    >>> pmf.saddle([2, 9, 5, 1], grid, ell=0.5).density.round(2)
    array([0.8 , 1.6 , 1.06, 0.55])
    """
    is_duration = grid.calendar.is_temporal and not isinstance(ell, float | int)
    order = as_order(order, grid.cells)
    ell = as_scale(
        grid.calendar.difference_encoding.encode(ell, "ell") if is_duration else ell
    )
    counts = as_counts(counts, grid.cells)
    if not counts.any():
        raise ValueError(f"All {grid.cells} counts are zero: there are no data.")
    solution = _solve(counts, grid, ell, order, _TOLERANCE)
    if solution.iterations < 0:
        raise ConvergenceError(
            f"Newton's method did not converge for N = {counts.sum():g}, "
            f"{grid.cells} cells, ell = {ell:g} and order {order}."
        )
    return solution


def _solve(
    counts: Array, grid: Grid, ell: float, order: int, tolerance: float
) -> Saddle:
    """Run Newton's method. Without convergence, `iterations` is negative."""
    guess = np.zeros(grid.cells)
    if grid.cells >= _COARSENING * _MIN_COARSE_CELLS and grid.is_uniform:
        starts = np.arange(0, grid.cells, _COARSENING)
        coarse_counts = np.add.reduceat(counts, starts)
        coarse_grid = Grid(grid.lower, grid.upper, starts.size, grid.periodic)
        coarse = _solve(coarse_counts, coarse_grid, ell, order, _COARSE_TOLERANCE)
        centers = starts + (_COARSENING - 1) / 2
        guess = np.interp(np.arange(grid.cells, dtype=float), centers, coarse.field)
    prior = build_paper_prior(grid, order, grid.length)
    widths = grid.widths / grid.length
    first_cell = int(counts.argmax()) if grid.periodic else 0
    if first_cell:
        counts, guess, widths, steps = (
            np.concatenate((values[first_cell:], values[:first_cell]))
            for values in (counts, guess, widths, prior.steps)
        )
        prior = prior._replace(steps=steps)
    chain = build_chain(prior, compute_log_prior_variance(ell / grid.length, order))
    offset = np.full(grid.cells, np.log(counts.sum()))
    data = Poisson(Quadrature(widths, np.empty(0)), counts, offset)
    iterations, path, weights, _ = find_saddle(chain, data, guess, tolerance, 0.0)
    return Saddle(grid, ell, order, iterations, first_cell, chain, data, path, weights)
