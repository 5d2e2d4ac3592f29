"""Plan the scan of one model over its prior variances, and read the result."""

from typing import NamedTuple

import numpy as np

from pmfield.kernels.compile import Array, kernel, short_kernel
from pmfield.kernels.density.likelihood import Likelihood
from pmfield.kernels.density.quadrature import Quadrature, normalise
from pmfield.kernels.field.axes import estimate_log_prior_variance
from pmfield.kernels.field.modes import scan_modes
from pmfield.kernels.field.prior import Prior
from pmfield.kernels.vector import assign, sum_values

MARGIN = 5.0  # A component this many nats below the best has a negligible weight.
_PSEUDOCOUNT = 0.05  # Of each cell of the first guess.
_MAX_TAIL_DECAY = 50.0  # In nats. A lower guess would have no more effect.


class HyperparameterGrid(NamedTuple):
    """Increasing log prior variances, and the log of the prior probability of each."""

    log_prior_variances: Array
    log_priors: Array


class ScanPlan(NamedTuple):
    """The log prior variances at which to solve a model. See `scan_grid`."""

    hyperparameter_grid: HyperparameterGrid
    start_index: int
    initial_log_density: Array
    min_log_weight: float
    margin: float  # In nats below the best log weight, where the scan stops.
    continue_while_misfit: bool  # Try rougher fields while the counts fit badly.


class BestComponent(NamedTuple):
    """The heaviest component so far. Later models use it to start and to stop.

    Before any is solved, it has the defaults and the log density of a histogram.
    """

    log_density: Array
    log_weight: float = -np.inf
    penalized_log_likelihood: float = -np.inf
    occam: float = 0.0
    log_prior_variance: float = 0.0
    is_beside_failure: bool = False  # Its neighbour on the grid did not converge.


@short_kernel
def compute_log_histogram(
    quadrature: Quadrature, counts: Array, widths: Array, tail_curvature: float
) -> Array:
    """Return a first guess at the log density, normalised.

    At k cells beyond the last count it is lower by `tail_curvature` k² nats. From a
    level tail, Newton's method would empty those cells at about one per step.
    """
    first, last = 0, counts.size - 1
    while first < last and counts[first] <= 0:
        first += 1
    while first < last and counts[last] <= 0:
        last -= 1
    logs = np.empty(counts.size)
    pseudocount = _PSEUDOCOUNT * min(sum_values(counts), 1.0)
    for i in range(counts.size):
        decay = tail_curvature * max(first - i, i - last, 0) ** 2
        logs[i] = np.log((counts[i] + pseudocount) / widths[i])
        logs[i] -= min(decay, _MAX_TAIL_DECAY)
    normalise(quadrature, logs)
    return logs


@kernel
def estimate_start(prior: Prior, counts: Array, best: BestComponent) -> float:
    """Return a log prior variance that frees a field about as much as the best one."""
    freedom = 1 + best.occam / 2  # An Occam term is about 2 nats per degree of freedom.
    if best.log_weight == -np.inf:
        freedom = 1.5 * sum_values(counts) ** 0.2
    return estimate_log_prior_variance(prior, counts, max(freedom, 1.0)) - 1


@kernel
def plan_scan(
    grid: HyperparameterGrid,
    log_prior: float,
    start: float,
    continue_while_misfit: bool,
    best: BestComponent,
) -> ScanPlan:
    """Begin just above the log prior variance `start`, and stop far below `best`."""
    index = 0
    while index < grid.log_priors.size - 1 and grid.log_prior_variances[index] <= start:
        index += 1
    min_log_weight = best.log_weight - MARGIN - log_prior
    return ScanPlan(
        grid, index, best.log_density, min_log_weight, MARGIN, continue_while_misfit
    )


def scan_chain(
    likelihood: Likelihood, prior: Prior, log_base: Array, plan: ScanPlan
) -> tuple[int, Array]:
    """Return the first grid index that was solved, and the rows of `Solver.scan`.

    This is plain Python that Numba can also inline.
    """
    log_variances, log_priors = plan.hyperparameter_grid
    table = np.empty((log_priors.size, 2 + log_base.size))
    state = np.empty((2, log_base.size))
    assign(state[0], plan.initial_log_density)
    work = (
        prior,
        log_variances,
        likelihood.quadrature,
        likelihood.counts,
        log_base,
        plan.continue_while_misfit,
        state,
        table,
    )
    start, stop = scan_modes(
        work, log_priors, plan.start_index, plan.min_log_weight, plan.margin
    )
    return start, table[start:stop].copy()


@kernel
def find_best_component(
    grid: HyperparameterGrid, log_prior: float, first_index: int, table: Array
) -> BestComponent:
    """Return the heaviest row of a scan that solved at least one."""
    log_priors = grid.log_priors[first_index:]
    best, max_log_weight = 0, -np.inf
    for k in range(len(table)):
        log_weight = log_prior + log_priors[k] + table[k, 0] - table[k, 1]
        if log_weight > max_log_weight:
            best, max_log_weight = k, log_weight
    # A scan ends at its own peak only at the end of the grid, or at a failed solve.
    is_beside_failure = (best == 0 and first_index > 0) or (
        best == len(table) - 1 and len(table) < log_priors.size
    )
    return BestComponent(
        table[best, 2:],
        max_log_weight,
        table[best, 0],
        table[best, 1],
        grid.log_prior_variances[first_index + best],
        is_beside_failure,
    )
