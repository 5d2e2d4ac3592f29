"""Saddles of a field over a base density, solved just well enough for the evidence."""

from typing import Any

import numpy as np

from pmfield.kernels.compile import Array, inlined, kernel
from pmfield.kernels.density.quadrature import Quadrature
from pmfield.kernels.field.chain import Chain, Factor, compute_covariances
from pmfield.kernels.field.grid_scan import scan_grid
from pmfield.kernels.field.newton import (
    Poisson,
    compute_action,
    compute_occam_term,
    find_saddle,
)
from pmfield.kernels.field.prior import Prior, build_chain
from pmfield.kernels.vector import assign, dot, sum_values

# Of the last Newton step's decrement, in nats: too little to change a model's weight.
# A loaded fit smooths its modes again, so its answers depend on this value.
_DECREMENT_TOLERANCE = 0.02
_MAX_TOLERANCE = 0.5  # For a saddle whose neighbour is far below the least weight.
_MAX_SPAN_VARIANCE = 2.0  # Beyond this, the first-order lumping correction is too big.
# A guess continues the change between the last two saddles: in full towards rougher
# fields, and by this fraction towards the rigid limit. No log density rises by over 1.
_SMOOTHER_EXTRAPOLATION = 0.5
_scan_grid = inlined(scan_grid)


@inlined
def _compute_lumping_correction(chain: Chain, factor: Factor, counts: Array) -> float:
    """Return the log evidence lost by taking the likelihood's Hessian as diagonal.

    It is the sum over the points of the variance of the field's increment across their
    span, over 12. That is negligible above order 1.
    """
    result = 0.0
    if chain.order == 1:
        leverage = compute_covariances(chain, factor)[1]
        for i in range(counts.size - 1 + chain.periodic):
            span_count = (counts[i] + counts[i + 1 if i + 1 < counts.size else 0]) / 2
            # Where the data determine the increment, 1 - leverage is roundoff.
            variance = max(1 - leverage[i], 0.0) / chain.innovation_precision[i]
            result += min(span_count * variance, _MAX_SPAN_VARIANCE)
    return result / 12


@inlined
def _solve_grid_point(scan: Any, index: int, neighbour: int) -> tuple[float, float]:
    """The `solve` function of `scan_grid`. See `scan_modes` for `work`."""
    work, log_priors, min_log_weight, is_solved = scan
    prior, log_variances, quadrature, counts, log_base, is_thorough, state, table = work
    chain = build_chain(prior, log_variances[index])
    sample_size, cell_count = sum_values(counts), counts.size
    log_size = np.log(sample_size)
    offset, field = np.empty(cell_count), np.empty(cell_count)
    last = before_last = state[0] if neighbour < 0 else table[neighbour, 2:]
    opposite = 2 * neighbour - index
    if 0 <= opposite < is_solved.size and is_solved[opposite]:
        before_last = table[opposite, 2:]
    tolerance = _DECREMENT_TOLERANCE
    if neighbour >= 0:
        # A close guess needs fewer steps, and a saddle without weight less precision.
        log_weight = log_priors[neighbour] + table[neighbour, 0] - table[neighbour, 1]
        shortfall = max(min_log_weight - log_weight, 0.0)
        tolerance = min(tolerance * (2 + shortfall), _MAX_TOLERANCE)
    fraction = 1.0 if index > neighbour else _SMOOTHER_EXTRAPOLATION
    for i in range(cell_count):
        offset[i] = log_base[i] + log_size
        guess = last[i] + min(fraction * (last[i] - before_last[i]), 1.0)
        field[i] = log_base[i] - guess
    steps, path, weights, factor = find_saddle(
        chain, Poisson(quadrature, counts, offset), field, 0.0, tolerance
    )
    log_fit = dot(counts, log_base) - compute_action(chain, counts, path, weights)
    occam = compute_occam_term(chain, factor, sample_size)
    occam -= _compute_lumping_correction(chain, factor, counts)
    if steps < 0 or not np.isfinite(log_fit - occam):
        return -np.inf, 0.0
    log_area = np.log(sum_values(weights) / sample_size)
    row, chi_square = table[index], 0.0
    for i in range(cell_count):
        row[2 + i] = log_base[i] - path[0, i] - log_area
    assign(state[0], row[2:])
    assign(state[1], path[1])
    row[0], row[1], is_solved[index] = log_fit, occam, True
    for i in range(cell_count if is_thorough else 0):
        chi_square += 2 * (counts[i] - weights[i]) ** 2 / (counts[i] + weights[i] + 1)
    # A rougher field could gain the misfit that exceeds its mean by 3 sd.
    excess = chi_square - cell_count - 3 * np.sqrt(2 * cell_count)
    return log_fit - occam, max(excess, 0.0) / 2


@kernel
def scan_modes(
    work: tuple[Prior, Array, Quadrature, Array, Array, bool | np.bool_, Array, Array],
    log_priors: Array,
    first_index: int | np.int64,
    min_log_weight: float,
    margin: float,
) -> tuple[int, int]:
    """Run `scan_grid` over the saddles of one model, in one compiled call.

    `work` must be a plain tuple, because another type would be compiled again:

    prior
        The field's prior.
    log_variances : (K,)
        The increasing log prior variances, to which `log_priors` belong.
    quadrature, counts : (G,), log_base : (G,)
        The data, and the log of the base density.
    is_thorough
        Whether to continue to larger variances while a significant misfit remains.
    state : (2, G)
        On entry, row 0 is a guess at the log density. On exit, the rows are the log
        density and the innovations of the last saddle that was solved.
    table : (K, 2 + G)
        Output, set only in the returned range of rows: the log likelihood less the
        kinetic term, the Occam term, and then the normalised log density.
    """
    scan = work, log_priors, min_log_weight, np.zeros(log_priors.size, np.bool_)
    return _scan_grid(
        _solve_grid_point, scan, log_priors, int(first_index), min_log_weight, margin
    )


def find_mode(
    prior: Prior,
    log_prior_variance: float,
    quadrature: Quadrature,
    counts: Array,
    log_base: Array,
    state: Array,
) -> tuple[float, float]:
    """Move the log density `state[0]` to the saddle, with innovations `state[1]`.

    Returns the log likelihood less the kinetic term (-inf without convergence), and the
    Occam term. This is plain Python that Numba can also inline.
    """
    log_variances, table = (
        np.full(1, log_prior_variance),
        np.empty((1, 2 + counts.size)),
    )
    # A literal False or 0 would have its own type, for which Numba would compile again.
    is_thorough, first_index = np.bool_(False), np.int64(0)
    work = prior, log_variances, quadrature, counts, log_base, is_thorough, state, table
    _, solved_count = scan_modes(work, np.zeros(1), first_index, -np.inf, 0.0)
    return (table[0, 0], table[0, 1]) if solved_count else (-np.inf, 0.0)
