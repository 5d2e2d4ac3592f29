"""The evidence over the smoothness scale, and that scale's posterior."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from pmfield.core.draws import Draws
from pmfield.core.grid import Grid
from pmfield.core.prior import LOG_MEDIAN, LOG_SD, compute_log_hyperprior, get_cutoff
from pmfield.inference.convergence import ConvergenceError
from pmfield.kernels.compile import Array
from pmfield.kernels.field.grid_scan import scan_grid
from pmfield.lattice.saddle import Saddle, saddle
from pmfield.progress import track_progress
from pmfield.validation import (
    RandomState,
    as_counts,
    as_draw_count,
    as_order,
    as_quantiles,
)

_NEGLIGIBLE_NATS = 12.0  # Below the posterior's peak.
_SCAN_MARGIN = 30.0  # Nats below the best so far, at which no smaller ell is tried.
_MIN_ELL = 1e-12  # In box lengths.
_MIN_EVIDENCE_CHANGE = 1e-6  # Nats. A field that changes the evidence less is rigid.
_LOG_ELL_STEP = 0.8  # At order 1. Higher orders have narrower peaks and finer steps.
# The posterior is resolved once this many points lie within this many nats of its peak.
_MIN_PEAK_POINTS, _PEAK_NATS = 6, 2.0
_MAX_REFINEMENTS = 12


@dataclass(frozen=True, eq=False, repr=False)
class Scan:
    """The evidence at increasing `ells`. Build one with `scan`.

    Attributes
    ----------
    grid, order, method
        The arguments of `scan`.
    ells : ndarray
        Smoothness scales, which are closest together where the posterior lies.
    kinetic, data_term, occam : ndarray
        The three terms of minus the log evidence at each of `ells`.

    Examples
    --------
    >>> result = pmf.scan([5, 40, 25, 2], pmf.Grid(0, 1, 4))
    >>> result.quantile([0.05, 0.95]).round(2)
    array([0.14, 0.51])
    """

    grid: Grid
    order: int
    method: str
    ells: Array
    kinetic: Array
    data_term: Array
    occam: Array
    _counts: Array
    _cutoff: float = 0.0  # Of the hyperprior. Scans saved before 0.4 have none.

    def __repr__(self) -> str:
        low, median, high = self.quantile([0.05, 0.5, 0.95])
        return (
            f"Scan(order={self.order}, ell={median:.3g}, 90% {low:.3g} to {high:.3g})"
        )

    @property
    def log_evidence(self) -> Array:
        """log p(data | ell) at each of `ells`."""
        return -(self.kinetic + self.data_term + self.occam)

    @cached_property
    def ell_star(self) -> float:
        """The ell of the largest "laplace" evidence, or inf if it has no maximum."""
        return best_ell(self._counts, self.grid, self.order)

    @property
    def weights(self) -> Array:
        """The posterior probability of each of `ells`."""
        log_ells, log_posterior = self._compute_log_posterior()
        mass = np.exp(log_posterior) * np.gradient(log_ells)
        return mass / mass.sum()

    def quantile(self, q: ArrayLike) -> Array:
        """Return quantiles of the posterior of ell under the default hyperprior.

        Parameters
        ----------
        q : array_like
            Probabilities from 0 to 1.

        Returns
        -------
        ndarray
            In the units of the grid, with the shape of `q`.
        """
        from scipy.interpolate import CubicSpline

        q = as_quantiles(q)
        log_ells, log_posterior = self._compute_log_posterior()
        weighted_indices = np.flatnonzero(log_posterior > -_NEGLIGIBLE_NATS)
        support = slice(max(weighted_indices[0] - 1, 0), weighted_indices[-1] + 2)
        edges = np.linspace(log_ells[support][0], log_ells[support][-1], 4001)
        spline = CubicSpline(log_ells[support], log_posterior[support])
        cdf = np.r_[0, np.exp(spline((edges[1:] + edges[:-1]) / 2)).cumsum()]
        return np.exp(np.interp(q, cdf / cdf[-1], edges)) * self.grid.length

    def mean_density(self) -> Array:
        """Return Q_est, averaged over the posterior of ell.

        Returns
        -------
        ndarray
            One value for each cell.
        """
        weights = self.weights
        indices = np.flatnonzero(weights > 1e-6)
        means = [self._solve_saddle(k).mean_density() for k in indices.tolist()]
        return np.average(means, axis=0, weights=weights[indices])

    def draws(self, size: int = 1000, random_state: RandomState = None) -> Draws:
        """Draw ell and the density from their joint posterior.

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
        indices = rng.choice(self.ells.size, size, p=self.weights)
        logs = np.empty((size, self.grid.cells))
        for k in track_progress(np.unique(indices), "drawing"):
            count = int(np.count_nonzero(indices == k))
            logs[indices == k] = self._solve_saddle(k).draws(count, rng).logs
        return Draws(self.grid, logs, self.ells[indices], interpolate=False)

    def _compute_log_posterior(self) -> tuple[Array, Array]:
        """Return log(ell / L), and the log posterior there less its maximum."""
        log_ells = np.log(self.ells / self.grid.length)
        log_posterior = self.log_evidence + compute_log_hyperprior(
            log_ells, self._cutoff
        )
        return log_ells, log_posterior - log_posterior.max()

    def _solve_saddle(self, k: int) -> Saddle:
        return saddle(self._counts, self.grid, self.ells[k], self.order)


def scan(
    counts: ArrayLike, grid: Grid, order: int = 1, method: str = "laplace"
) -> Scan:
    """Compute the evidence over every ell that the data and the hyperprior allow.

    Parameters
    ----------
    counts : array_like, shape (G,)
        The number of points in each cell, as from `grid.counts(x)`. They may be
        fractional.
    grid : Grid
        The G cells.
    order : {1, 2, 3}
        The derivative of the field that the prior penalises.
    method : {"laplace", "wkb", "corrected"}
        The approximation of the evidence. See `Saddle.log_evidence`.

    Returns
    -------
    Scan

    Examples
    --------
    >>> grid = pmf.Grid(0, 1, 4)
    >>> round(pmf.scan([5, 40, 25, 2], grid).ell_star, 2)
    0.07
    """
    counts, order = as_counts(counts, grid.cells), as_order(order, grid.cells)
    compute_terms = _create_term_function(counts, grid, order, method)
    log_ells = _scan_log_ells(
        compute_terms,
        compute_log_hyperprior,  # With no cutoff, so that the scan includes ell_star.
        max_log_evidence=_compute_max_log_likelihood(counts, grid),
        max_log_ell=LOG_MEDIAN + 5 * LOG_SD,
        step=_LOG_ELL_STEP / order,
    )
    cutoff = get_cutoff(grid)
    for _ in range(_MAX_REFINEMENTS):  # Halve the steps where the posterior lies.
        log_evidences = [compute_terms(u).log_evidence for u in log_ells]
        log_posterior = compute_log_hyperprior(log_ells, cutoff) + log_evidences
        log_posterior -= log_posterior.max()
        if np.count_nonzero(log_posterior > -_PEAK_NATS) >= _MIN_PEAK_POINTS:
            break
        has_weight = log_posterior > -_NEGLIGIBLE_NATS
        is_split = np.convolve(has_weight, np.ones(4), "same")[1:] > 0
        log_ells = np.sort(
            np.r_[log_ells, (log_ells[1:] + log_ells[:-1])[is_split] / 2]
        )
    kinetic, data_term, occam = np.array([compute_terms(u) for u in log_ells]).T
    ells = np.exp(log_ells) * grid.length
    return Scan(grid, order, method, ells, kinetic, data_term, occam, counts, cutoff)


def best_ell(
    counts: ArrayLike, grid: Grid, order: int = 1, method: str = "laplace"
) -> float:
    """Find the smoothness scale with the largest evidence.

    Parameters
    ----------
    counts : array_like, shape (G,)
        The number of points in each cell, as from `grid.counts(x)`. They may be
        fractional.
    grid : Grid
        The G cells.
    order : {1, 2, 3}
        The derivative of the field that the prior penalises.
    method : {"laplace", "wkb", "corrected"}
        The approximation of the evidence. See `Saddle.log_evidence`.

    Returns
    -------
    float
        In the units of the grid. It is inf if a rigid field has the most evidence.

    Examples
    --------
    >>> grid = pmf.Grid(0, 1, 4)
    >>> round(pmf.best_ell([5, 40, 25, 2], grid), 2)
    0.07
    >>> pmf.best_ell([10, 10, 10, 10], grid)
    inf
    """
    from scipy.optimize import minimize_scalar

    counts, order = as_counts(counts, grid.cells), as_order(order, grid.cells)
    compute_terms = _create_term_function(counts, grid, order, method)
    # A field changes the log evidence by about N / ell^(2 order - 1).
    max_log_ell = np.log(max(counts.sum(), 1) / _MIN_EVIDENCE_CHANGE) / (2 * order - 1)
    step = 2 * _LOG_ELL_STEP / order  # Coarse, because it only brackets the maximum.
    log_ells = _scan_log_ells(compute_terms, np.zeros_like, np.inf, max_log_ell, step)
    costs = np.array([-compute_terms(u).log_evidence for u in log_ells])
    best = int(costs.argmin())
    roundoff = 1e-9 + 1e-14 * counts.sum() * (1 + abs(np.log(grid.length)))
    if costs[best] > min(costs[-1], -compute_terms(np.inf).log_evidence) - roundoff:
        return np.inf
    bounds = log_ells[max(best - 1, 0)], log_ells[best + 1]
    optimum = minimize_scalar(
        lambda u: -compute_terms(u).log_evidence, bounds=bounds, options={"xatol": 1e-5}
    )
    if not optimum.success:
        raise ConvergenceError(f"The search for the best ell failed: {optimum.message}")
    return float(np.exp(optimum.x) * grid.length)


class _EvidenceTerms(NamedTuple):
    kinetic: float
    data_term: float
    occam: float

    @property
    def log_evidence(self) -> float:
        return -(self.kinetic + self.data_term + self.occam)


def _create_term_function(
    counts: Array, grid: Grid, order: int, method: str
) -> Callable[[float], _EvidenceTerms]:
    """Return the three terms of Eq. 7 as a cached function of log(ell / L)."""

    @cache
    def compute_terms(log_scale: float) -> _EvidenceTerms:
        solution = saddle(counts, grid, np.exp(log_scale) * grid.length, order)
        return _EvidenceTerms(
            solution.kinetic, solution.data_term, solution.occam(method)
        )

    return compute_terms


def _compute_max_log_likelihood(counts: Array, grid: Grid) -> float:
    """Return the log likelihood of the histogram, which no log evidence exceeds."""
    counts, widths = counts[counts > 0], grid.widths[counts > 0]
    return float(counts @ np.log(counts / counts.sum() / widths))


def _scan_log_ells(
    compute_terms: Callable[[float], _EvidenceTerms],
    log_prior: Callable[[Array], Array],
    max_log_evidence: float,
    max_log_ell: float,
    step: float,
) -> Array:
    """Decrease log(ell / L) until the posterior is negligible.

    Returns the values that were solved, in increasing order.
    """
    log_ells = np.arange(max_log_ell, np.log(_MIN_ELL), -step)

    def solve(_: None, index: int, neighbour: int) -> tuple[float, float]:
        log_evidence = compute_terms(log_ells[index]).log_evidence
        if log_ells[index] >= LOG_MEDIAN - LOG_SD:
            return log_evidence, np.inf
        # Stop sooner if even `max_log_evidence` would leave the posterior negligible.
        gain_bound = max_log_evidence - log_evidence - (_SCAN_MARGIN - _NEGLIGIBLE_NATS)
        return log_evidence, min(gain_bound, 0.0)

    _, solved_count = scan_grid(
        solve, None, log_prior(log_ells), 0, -np.inf, _SCAN_MARGIN
    )
    return log_ells[:solved_count][::-1]
