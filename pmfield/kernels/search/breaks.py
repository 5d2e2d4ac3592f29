"""Fields that jump (order 1) or kink (order 2) at a few positions that the data choose.

A break is an innovation of the field with a large extra variance. The search for breaks
is greedy, at one prior variance.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pmfield.kernels.compile import Array, inlined, kernel
from pmfield.kernels.density.quadrature import Quadrature, integrate
from pmfield.kernels.field.chain import allocate_factor, compute_covariances
from pmfield.kernels.field.modes import find_mode
from pmfield.kernels.field.newton import solve_linearised_saddle
from pmfield.kernels.field.prior import Prior, build_chain
from pmfield.kernels.search.candidates import Candidate, create_fixed_candidate
from pmfield.kernels.search.scans import BestComponent
from pmfield.kernels.vector import assign, exponentiate, sum_values

_MAX_BREAK_COUNT = 10
# The search goes on while this many more breaks, each gaining as much as the last, and
# this many nats besides, would give the model weight.
_LOOKAHEAD_STEPS, _LOOKAHEAD_MARGIN = 5, 5.0
# In nats: what the scan of a set of breaks may gain at another prior variance.
_MAX_SCAN_GAIN = 2.0
# A break stays where it is once its squared height is this many prior variances.
_MAX_MOVABLE_HEIGHT = 5.0
# These quantiles of each break's position stand for its posterior, in the band too.
_POSITION_QUANTILES = (1 / 6, 1 / 2, 5 / 6)
_PSEUDOCOUNT = 0.1  # Gives an empty cell some prior probability of a break.
_MIN_BREAK_VARIANCE = 0.5  # An innovation with this extra variance is already a break.
_find_mode = inlined(find_mode)

# The first five arguments of `find_mode`. The prior's extra variances hold the breaks.
type _Model = tuple[Prior, float, Quadrature, Array, Array]


class BreakPrior(NamedTuple):
    variance: float  # Of a typical jump in the log density, or in its slope.
    cost: float  # In nats: the prior on the number of breaks is geometric.


class _Breaks(NamedTuple):
    """One entry for each possible break. An unused one has a variance of 0."""

    indices: NDArray[np.int64]  # Of the innovations.
    variances: Array
    log_priors: Array  # They include the sum over the other possible positions.
    quantile_indices: NDArray[np.int64]  # (3, breaks): at _POSITION_QUANTILES.


@kernel
def propose_breaks(
    smooth: Candidate,
    smooth_best: BestComponent,
    quadrature: Quadrature,
    counts: Array,
    break_prior: BreakPrior,
    min_log_variance: float,
    log_prior: float,
    min_log_weight: float,
) -> list[Candidate]:
    """Add breaks to the field of `smooth`, at a lower variance than its best.

    Returns up to three configurations of the best number of breaks, best first.
    """
    log_variance = smooth_best.log_prior_variance - 2.0 * smooth.prior.order - 1
    log_variance = max(log_variance, min_log_variance)
    cost, unbroken = break_prior.cost, smooth.prior.extra_variance
    log_prior -= np.log(-np.expm1(-cost * _MAX_BREAK_COUNT) / np.expm1(cost))
    prior = _copy_prior(smooth.prior)
    model = prior, log_variance, quadrature, counts, smooth.log_base
    path = np.empty((2, counts.size))
    assign(path[0], smooth_best.log_density)
    breaks, count, best_log_weight = _add_breaks(
        model, unbroken, path, break_prior, min_log_weight - log_prior
    )

    priors: list[Prior] = []
    log_weights = np.empty(len(_POSITION_QUANTILES))
    for k in range(log_weights.size if count else 0):
        moved = _Breaks(
            breaks.quantile_indices[k],
            breaks.variances,
            breaks.log_priors,
            breaks.quantile_indices,
        )
        _set_extra_variances(prior.extra_variance, unbroken, moved)
        assign(path[0], smooth_best.log_density)
        log_weight = _solve(model, breaks, path)
        if log_weight > best_log_weight - _LOOKAHEAD_MARGIN:
            log_weights[len(priors)] = log_weight
            priors.append(_copy_prior(prior))
    if count and not priors:
        _set_extra_variances(prior.extra_variance, unbroken, breaks)
        log_weights[0] = best_log_weight
        priors.append(prior)

    # The configurations share the weight of the best one equally.
    log_prior += sum_values(breaks.log_priors) + best_log_weight
    candidates = []
    for _ in range(len(priors)):
        heaviest = 0
        for k in range(len(priors)):
            heaviest = k if log_weights[k] > log_weights[heaviest] else heaviest
        shifted = log_prior - np.log(len(priors)) - log_weights[heaviest]
        candidates.append(
            create_fixed_candidate(
                priors[heaviest], smooth.log_base, shifted, log_variance - 2, count
            )
        )
        log_weights[heaviest] = -np.inf
    return candidates


@inlined
def _add_breaks(
    model: _Model,
    unbroken: Array,
    path: Array,
    break_prior: BreakPrior,
    min_log_weight: float,
) -> tuple[_Breaks, int, float]:
    """Add breaks one at a time. Return the best set, its size and its log weight."""
    best = breaks = _Breaks(
        np.zeros(_MAX_BREAK_COUNT, np.int64),
        np.zeros(_MAX_BREAK_COUNT),
        np.zeros(_MAX_BREAK_COUNT),
        np.zeros((len(_POSITION_QUANTILES), _MAX_BREAK_COUNT), np.int64),
    )
    threshold = min_log_weight - _LOOKAHEAD_MARGIN
    best_count, best_log_weight, failure_count = 0, -np.inf, 0
    log_weight = _solve(model, breaks, path)
    for index in range(_MAX_BREAK_COUNT if log_weight > -np.inf else 0):
        log_odds = _move_break(model, unbroken, path, break_prior, breaks, index)
        if log_odds < -1 or log_weight + _LOOKAHEAD_STEPS * log_odds < threshold:
            break
        previous, log_weight = log_weight, _solve(model, breaks, path)
        if log_odds > 2 and log_weight > -np.inf:  # A clear break moves the others.
            for other_index in range(index + 1):
                _move_break(model, unbroken, path, break_prior, breaks, other_index)
            log_weight = _solve(model, breaks, path)
        failure_count += 1
        if log_weight > best_log_weight:
            best_count, best_log_weight, failure_count = index + 1, log_weight, 0
            best = _copy_breaks(breaks)
        if failure_count > (1 if log_odds > 0 else 0) or log_weight == -np.inf:
            break
        gain = max(log_weight - previous, 0.0)
        if log_weight + _LOOKAHEAD_STEPS * gain < threshold:
            break
    has_weight = best_log_weight + _MAX_SCAN_GAIN >= min_log_weight
    return best, best_count if has_weight else 0, best_log_weight


@inlined
def _solve(model: _Model, breaks: _Breaks, path: Array) -> float:
    """Move `path` to the mode. Return its log evidence plus the breaks' log prior."""
    prior, log_prior_variance, quadrature, counts, log_base = model
    log_likelihood, occam = _find_mode(
        prior, log_prior_variance, quadrature, counts, log_base, path
    )
    return sum_values(breaks.log_priors) + log_likelihood - occam


@kernel
def _move_break(
    model: _Model,
    unbroken: Array,
    path: Array,
    break_prior: BreakPrior,
    breaks: _Breaks,
    index: int,
) -> float:
    """Put a break where it does best, given the others. Return its log odds."""
    extra_variance, typical = model[0].extra_variance, break_prior.variance
    position, old_variance = breaks.indices[index], breaks.variances[index]
    variance, log_odds = path[1, position] ** 2, np.inf
    # The prior on heights is heavy-tailed: a tall break pays for a wider normal.
    if old_variance and variance > _MAX_MOVABLE_HEIGHT * typical:
        breaks.variances[index] = variance
        breaks.log_priors[index] -= 0.5 * np.log(variance / old_variance)
    else:
        if old_variance:
            extra_variance[position] = unbroken[position]
        position, gain, log_odds, height, probabilities = _locate_break(
            model, path[0], typical
        )
        if np.isfinite(log_odds):
            variance = max(typical, height**2)
            cost = break_prior.cost + 0.5 * np.log(variance / typical)
            breaks.indices[index], breaks.variances[index] = position, variance
            breaks.log_priors[index] = log_odds - gain - cost
            i, cumulative = 0, probabilities[0]
            for k, level in enumerate(_POSITION_QUANTILES):
                while cumulative < level:
                    i += 1
                    cumulative += probabilities[i]
                breaks.quantile_indices[k, index] = i
    if not breaks.variances[index]:
        return -np.inf
    extra_variance[breaks.indices[index]] = breaks.variances[index]
    return log_odds


@inlined
def _locate_break(
    model: _Model, logs: Array, variance: float
) -> tuple[int, float, float, float, Array]:
    """Find the innovation whose evidence would gain most from an extra `variance`.

    With the likelihood expanded about the log density `logs`, the gain at every index
    has a closed form (Tipping and Faul, 2003). The prior probability of an index is its
    fraction of the points.

    Returns the best index, its log Bayes factor, the log Bayes factor of a break at any
    index, the height of the best break, and the posterior probability of each index.
    """
    prior, log_prior_variance, quadrature, counts, log_base = model
    chain = build_chain(prior, log_prior_variance)
    factor = allocate_factor(chain)
    cell_count, sample_size = counts.size, sum_values(counts)
    field, weights = np.empty(cell_count), np.empty(cell_count)
    integrate(quadrature, logs, weights)
    for i in range(cell_count):
        field[i] = log_base[i] - logs[i]
        weights[i] *= sample_size
    path = np.empty((2, cell_count))
    solve_linearised_saddle(chain, factor, counts, field, weights, path)

    precision = chain.innovation_precision
    information = compute_covariances(chain, factor)[1]
    gains = np.full(cell_count, -np.inf)
    max_gain = -np.inf
    # A kink at the wrap index would be the last in either direction, which would make
    # the result depend on the direction.
    index_count = cell_count - prior.order + (1 if prior.periodic else 0)
    for i in range(cell_count):
        information[i] = max(information[i], 0.0) * precision[i]
        if prior.extra_variance[i] < _MIN_BREAK_VARIANCE and i < index_count:
            score = precision[i] * path[1, i]
            gains[i] = 0.5 * score * score / (information[i] + 1 / variance)
            max_gain = max(max_gain, gains[i])

    posterior = np.empty(cell_count)
    for i in range(cell_count):
        posterior[i] = gains[i] - max_gain
    exponentiate(posterior)
    total_count = sample_size + _PSEUDOCOUNT * cell_count
    best = 0
    for i in range(cell_count):
        next_count = counts[i + 1 if i + 1 < cell_count else 0]
        count = (counts[i] + next_count) / 2 if prior.order == 1 else next_count
        probability = (count + _PSEUDOCOUNT) / total_count
        posterior[i] *= probability / np.sqrt(1 + variance * information[i])
        best = i if posterior[i] > posterior[best] else best
    normaliser = sum_values(posterior)
    for i in range(cell_count):
        posterior[i] /= normaliser
    log_bayes_factor = gains[best] - 0.5 * np.log(1 + variance * information[best])
    height = precision[best] * path[1, best] / (information[best] + 1 / variance)
    return best, log_bayes_factor, max_gain + np.log(normaliser), height, posterior


@kernel
def _set_extra_variances(variances: Array, unbroken: Array, breaks: _Breaks) -> None:
    assign(variances, unbroken)
    for k in range(_MAX_BREAK_COUNT):
        if breaks.variances[k]:
            variances[breaks.indices[k]] = breaks.variances[k]


@kernel
def _copy_breaks(breaks: _Breaks) -> _Breaks:
    indices, variances, log_priors, quantile_indices = breaks
    return _Breaks(
        indices.copy(), variances.copy(), log_priors.copy(), quantile_indices.copy()
    )


@kernel
def _copy_prior(prior: Prior) -> Prior:
    """Return the same prior, with its own array of extra variances."""
    return Prior(
        prior.order,
        prior.periodic,
        prior.steps,
        prior.extra_variance.copy(),
        prior.anchor,
        prior.slope_variance,
        prior.curvature_variance,
        prior.anchor_variance_factor,
    )
