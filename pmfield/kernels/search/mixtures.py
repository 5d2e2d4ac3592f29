"""Mixtures of normals, as the bases of fields.

The parameters are (log weight, mean, log sd) for each normal, on the standardised axis.
"""

import math
from typing import NamedTuple

import numpy as np

from pmfield.kernels.compile import Array, inlined, kernel
from pmfield.kernels.density.families import MIXTURE, fit_family
from pmfield.kernels.density.likelihood import Likelihood, expand_likelihood
from pmfield.kernels.search.candidates import (
    Candidate,
    Cells,
    FittedBase,
    compute_log_weight,
    create_tilted_candidate,
)
from pmfield.kernels.search.mixture_starts import propose_mixture_starts
from pmfield.kernels.search.scans import MARGIN, BestComponent
from pmfield.kernels.vector import sum_values

_MAX_NORMAL_COUNT = 12
_COST_PER_NORMAL = 1.7  # In nats: the prior on the number of normals is geometric.
# In nats. A normal that loses this much evidence fits nothing, so no more are added.
_REDUNDANT_LOSS = 1.5
_MEAN_LOG_SD = -0.9
_MEAN_LOG_WEIGHT_SD = 3.0  # It is wide, as only the ratios of the weights matter.


class _Variant(NamedTuple):
    """A prior on how much the normals differ."""

    probability: float
    log_weight_sd: float
    log_sd_sd: float  # Between the normals.
    mean_log_sd_sd: float  # Of their average.


_SIMILAR = _Variant(0.47, 0.7, 0.6, 0.5)
_EQUAL_SDS = _Variant(0.47, 0.7, 0.05, 0.5)
_DISPARATE = _Variant(0.06, 2.0, 2.0, 3.0)  # For spikes and outliers.


@kernel
def propose_mixtures(
    cells: Cells,
    coordinates: Array,
    likelihood: Likelihood,
    log_prior: float,
    rigid_log_prior: float,
    min_sd: float,
    best: BestComponent,
) -> list[Candidate]:
    """Add one normal at a time, while a larger mixture could still carry weight.

    `rigid_log_prior` is that of the smallest prior variance of a mixture's field. A
    mixture with an sd below `min_sd` is left out.
    """
    candidates = []
    data = coordinates, likelihood, log_prior
    base = _fit_mixture(np.zeros(3), _SIMILAR, data, best, 0.0)
    max_log_weight = compute_log_weight(base)
    gains, failure_count = np.zeros(_MAX_NORMAL_COUNT + 1), 0
    for count in range(2, _MAX_NORMAL_COUNT + 1):
        if _is_occam_prohibitive(base, best):
            break
        previous_log_weight, min_occam = compute_log_weight(base), base.occam
        expansion = expand_likelihood(likelihood, base.log_density)
        starts = propose_mixture_starts(
            base.parameters, coordinates[1], expansion.observed, expansion.expected
        )
        for k in range(3):  # From each start, and then with the wider prior.
            if k < 2 or _is_disparate(base.parameters):
                start = starts[k] if k < 2 else base.parameters.copy()
                fit = _fit_mixture(
                    start, _SIMILAR if k < 2 else _DISPARATE, data, best, min_occam
                )
                if k == 0 or compute_log_weight(fit) > compute_log_weight(base):
                    base = fit
        log_weight = compute_log_weight(base)
        gain = log_weight - previous_log_weight
        # A redundant normal lies on a ridge, where Laplace's method counts the smaller
        # mixture again, by an amount that depends on the grid. So its loss of evidence
        # counts twice.
        penalty = max(-gain, 0.0) if count > 2 else 0.0
        min_log_sd, max_log_sd = _find_range(base.parameters[2::3])
        if np.exp(min_log_sd) >= min_sd:
            candidates.append(create_tilted_candidate(cells, base, penalty, False))
            best = _update_best(best, base, rigid_log_prior - penalty)
        is_competitive = log_weight > best.log_weight - MARGIN - 3
        if is_competitive and (count == 2 or max_log_sd - min_log_sd < 1):
            fit = _fit_mixture(
                _equalise_sds(base.parameters), _EQUAL_SDS, data, best, min_occam
            )
            if np.exp(_find_range(fit.parameters[2::3])[0]) >= min_sd:
                candidates.append(create_tilted_candidate(cells, fit, 0.0, True))
                best = _update_best(best, fit, rigid_log_prior)

        gains[count] = max(gain, 0.0)
        failure_count = 0 if log_weight > max_log_weight else failure_count + 1
        max_log_weight = max(max_log_weight, log_weight)
        reachable = log_weight + _bound_further_gain(gains, count)
        is_hopeless = gain < -_REDUNDANT_LOSS or reachable < best.log_weight - MARGIN
        if failure_count > 1 or (count > 2 and is_hopeless):
            break
    return candidates


@inlined
def _fit_mixture(
    parameters: Array,
    variant: _Variant,
    data: tuple[Array, Likelihood, float],
    best: BestComponent,
    min_occam: float,
) -> FittedBase:
    """Move `parameters` to the mode, for the coordinates, likelihood and log prior.

    The fit is rough if an Occam term of `min_occam` would leave it little weight.
    """
    coordinates, likelihood, log_prior = data
    mean, precision = _build_prior(parameters.size, variant)
    log_likelihood, occam, log_density, scores, lower = fit_family(
        np.int64(MIXTURE),
        parameters,
        mean,
        precision,
        coordinates,
        likelihood,
        max(best.penalized_log_likelihood, best.log_weight + min_occam),
    )
    occam -= log_prior + _compute_log_prior(parameters, lower, variant)
    return FittedBase(parameters, precision, log_density, scores, log_likelihood, occam)


@kernel
def _build_prior(size: int, variant: _Variant) -> tuple[Array, Array]:
    """Return the mean and the precision matrix of the parameters."""
    mean, precision = np.zeros(size), np.zeros((size, size))
    separate_sds = variant.log_weight_sd, 1.0, variant.log_sd_sd
    shared_sds = _MEAN_LOG_WEIGHT_SD, 0.0, variant.mean_log_sd_sd
    for a in range(size):
        mean[a] = _MEAN_LOG_SD if a % 3 == 2 else 0.0
        # Sherman and Morrison's inverse, for the covariance v I + shared 11ᵀ.
        v, shared = separate_sds[a % 3] ** 2, shared_sds[a % 3] ** 2
        for b in range(a % 3, size, 3):
            precision[a, b] = -shared / (v * (v + size / 3 * shared))
        precision[a, a] += 1 / v
    return mean, precision


@kernel
def _compute_log_prior(parameters: Array, lower: Array, variant: _Variant) -> float:
    """Return the log prior of the variant and the count, summed over relabellings."""
    log_prior = np.log(variant.probability * -np.expm1(-_COST_PER_NORMAL))
    log_prior -= _COST_PER_NORMAL * (parameters.size // 3 - 2)
    return log_prior + _compute_log_mode_count(parameters, lower)


@inlined
def _compute_log_mode_count(theta: Array, lower: Array) -> float:
    """Return the log of the number of distinct modes from relabelling a mixture.

    It is log K! for K components that the posterior separates, and 0 if they all
    overlap. `lower` is the Cholesky factor of the posterior precision.
    """
    size = theta.size
    variances, column = np.zeros(size), np.empty(size)
    for b in range(size):  # Forward substitution for column b of the inverse factor.
        for a in range(b, size):
            value = 1.0 if a == b else 0.0
            for k in range(b, a):
                value -= lower[a, k] * column[k]
            column[a] = value / lower[a, a]
            variances[b] += column[a] ** 2
    result = 0.0
    for a in range(0, size, 3):
        overlap_count = 0.0
        for b in range(0, size, 3):
            squared_distance = 0.0
            for k in (1, 2):
                variance = variances[a + k] + variances[b + k]
                squared_distance += (theta[a + k] - theta[b + k]) ** 2 / variance
            overlap_count += np.exp(-squared_distance / 8)
        result += np.log(a // 3 + 1.0) - math.lgamma(overlap_count + 1) / overlap_count
    return result


@kernel
def _update_best(
    best: BestComponent, base: FittedBase, log_prior: float
) -> BestComponent:
    """Return the heavier of `best` and the base without a field."""
    log_weight = compute_log_weight(base) + log_prior
    if log_weight <= best.log_weight:
        return best
    return BestComponent(
        base.log_density, log_weight, base.log_likelihood, 0.0, 0.0, False
    )


@inlined
def _is_occam_prohibitive(base: FittedBase, best: BestComponent) -> bool:
    """Return whether one more normal would be negligible, even with a perfect fit."""
    if best.log_weight == -np.inf or compute_log_weight(base) == -np.inf:
        return True
    best_log_likelihood = best.penalized_log_likelihood + best.occam / 2
    next_occam = base.occam * (1 + 1.5 / base.parameters.size)
    return best_log_likelihood - next_occam < best.log_weight - MARGIN - 9


@kernel
def _bound_further_gain(gains: Array, count: int) -> float:
    """Return an optimistic gain in log evidence from all the remaining normals.

    True clusters each gain about as much as the last. Normals that only approximate
    another shape gain less and less.
    """
    is_diminishing = gains[count] < 0.5 * gains[count - 1] < 0.25 * gains[count - 2]
    remaining_count = 1 if is_diminishing else _MAX_NORMAL_COUNT - count
    return max(gains[count - 1], gains[count]) * remaining_count + 10


@kernel
def _is_disparate(parameters: Array) -> bool:
    """Return whether an sd or a weight is far outside the prior of similar normals."""
    low, high = _find_range(parameters[::3])
    return _find_range(parameters[2::3])[0] < -3.5 or high - low > 3.5


@kernel
def _equalise_sds(parameters: Array) -> Array:
    result = parameters.copy()
    result[2::3].fill(sum_values(parameters[2::3]) / (parameters.size // 3))
    return result


@kernel
def _find_range(values: Array) -> tuple[float, float]:
    low = high = values[0]
    for k in range(values.size):
        low, high = min(low, values[k]), max(high, values[k])
    return low, high
