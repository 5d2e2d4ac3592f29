"""The preconditioner of a field that is observed directly, from its cells' counts."""

from typing import NamedTuple

import numpy as np
from scipy.special import log_softmax

from pmfield.inference.convergence import ConvergenceError
from pmfield.inference.expectation_propagation import propagate
from pmfield.kernels.compile import Array
from pmfield.kernels.density.quadrature import Quadrature
from pmfield.kernels.field.newton import (
    Poisson,
    compute_action,
    compute_occam_term,
    find_saddle,
)
from pmfield.kernels.pymc.preconditioner import Preconditioner
from pmfield.kernels.pymc.whitening import apply_transposed_root
from pmfield.pymc.lattice import Lattice
from pmfield.pymc.preconditioning.barriers import (
    BARRIER_QUANTILE,
    NO_LIMIT,
    choose_barriers,
    compute_clearances,
)
from pmfield.pymc.preconditioning.evidence import EvidenceCurve
from pmfield.pymc.preconditioning.failures import warn_poorly_preconditioned

_MAX_CANDIDATES = 256  # Evenly spaced cells. Their neighbours move with them.
_TOLERANCE = 1e-3
# A sampler does not visit a log variance this many nats below the most probable.
_MAX_LOG_ODDS = 12.0


class _Sites(NamedTuple):
    """A Gaussian approximation of each cell's likelihood, and the posterior mean."""

    mean: Array
    precision: Array
    linear_term: Array


def precondition_counts(
    lattice: Lattice, counts: Array, grid: Array, cutoff: float = 0.0
) -> tuple[Preconditioner, EvidenceCurve]:
    """Return sites at each log variance of `grid`, and the evidence there."""
    sites, log_evidences = _scan_saddles(lattice, counts, grid)
    if not sites:
        flat_curve = EvidenceCurve(lattice.hyperprior, grid, np.zeros(grid.size))
        return lattice.prior_preconditioner, flat_curve
    padded = np.pad(log_evidences, (0, grid.size - len(sites)), "edge")
    curve = EvidenceCurve(lattice.hyperprior, grid, padded, cutoff)

    log_odds = log_evidences + lattice.compute_log_hyperprior(grid[: len(sites)])
    for k in np.flatnonzero(log_odds > log_odds.max() - _MAX_LOG_ODDS).tolist():
        sites[k] = _match_moments(lattice, counts, grid[k], sites[k])
    index = min(curve.find_quantile_index(BARRIER_QUANTILE), len(sites) - 1)
    normals, limits = _build_barriers(lattice, grid[index], sites[index], counts.sum())
    preconditioner = lattice.prior_preconditioner._replace(
        grid_start=grid[0],
        approximations=np.array([np.r_[s.precision, s.linear_term] for s in sites]),
        normals=normals,
        limits=limits,
    )
    return preconditioner, curve


def _scan_saddles(
    lattice: Lattice, counts: Array, grid: Array
) -> tuple[list[_Sites], list[float]]:
    """Return the likelihood's expansion at each saddle, and the log evidence there."""
    sites: list[_Sites] = []
    log_evidences: list[float] = []
    if not (sample_size := counts.sum()):
        return sites, log_evidences
    quadrature = Quadrature(lattice.cell_fractions, np.empty(0))
    data = Poisson(quadrature, counts, np.full(counts.size, np.log(sample_size)))
    min_node_count = lattice.trim_upper_tail(grid).size
    field = np.zeros(counts.size)
    for index, log_variance in enumerate(grid):
        is_improbable = index and log_evidences[-1] < max(log_evidences) - _MAX_LOG_ODDS
        if is_improbable and index >= min_node_count:
            break
        chain = lattice.build_chain(log_variance)
        step_count, path, weights, factor = find_saddle(
            chain, data, field, _TOLERANCE, 0.0
        )
        if step_count < 0:
            if not is_improbable:
                warn_poorly_preconditioned(
                    "Newton's method did not converge for a field at ell = "
                    f"{lattice.compute_ell(log_variance):.3g}, so the coordinates "
                    "for a smoother field are used."
                )
            break
        field = path[0]
        sites.append(_Sites(field, weights, weights * (field + 1) - counts))
        action = compute_action(chain, counts, path, weights)
        log_evidences.append(-action - compute_occam_term(chain, factor, sample_size))
    return sites, log_evidences


def _match_moments(
    lattice: Lattice, counts: Array, log_variance: float, saddle: _Sites
) -> _Sites:
    """Apply expectation propagation, because a saddle is close to the barriers."""
    sample_size = counts.sum()
    log_weights = np.log(sample_size * lattice.cell_fractions) - saddle.mean
    chain = lattice.build_chain(log_variance)
    try:
        moments = propagate(chain, sample_size, log_weights)
    except ConvergenceError as error:
        warn_poorly_preconditioned(f"{error} The Laplace approximation is used.")
        return saddle
    mean = saddle.mean + moments.shift
    gradient = saddle.precision - counts + moments.prior_gradient
    return _Sites(mean, moments.precision, gradient + moments.precision * mean)


def _build_barriers(
    lattice: Lattice, log_variance: float, sites: _Sites, sample_size: float
) -> tuple[Array, Array]:
    """Return the normals and the limits of the barriers below the mean field."""
    last_cell = lattice.grid.cells - 1
    candidates = np.unique(np.linspace(0, last_cell, _MAX_CANDIDATES).astype(int))
    log_masses = log_softmax(np.log(lattice.cell_fractions) - sites.mean)
    normals = np.tile(-np.exp(log_masses), (candidates.size, 1))
    normals[np.arange(candidates.size), candidates] += 1.0
    clearances = compute_clearances(log_masses, sample_size)[candidates]
    chain, factor = lattice.factorise(log_variance, sites.precision)
    rows = np.array([apply_transposed_root(chain, factor, row) for row in normals])
    chosen = choose_barriers(rows, clearances)
    lower = normals[chosen] @ sites.mean - clearances[chosen]
    limits = [lower, lower + NO_LIMIT, np.ones(lower.size), np.zeros(lower.size)]
    return normals[chosen], np.array(limits)
