"""The probability of tied counts under a Dirichlet process with point masses.

`data/ties/dirichlet_process.py` describes the model.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pmfield.kernels.compile import Array, kernel

Flags = NDArray[np.bool_]

# The grid of N / alpha: the variance of a count over its mean, less 1.
OVERDISPERSIONS = np.r_[0.002, 0.01, 0.04, 0.1, 0.25 * 1.8 ** np.arange(26)]
OVERDISPERSION_LOG_PRIOR = -2.5  # Of each of those, relative to no overdispersion.
# The prior probability of a point mass at each end of the data: a zero or a cap.
END_PROBABILITY = 0.3
_MIN_POINT_MASS_COUNT = 3
_MAX_LOG_VARIANCE = 2.0  # A Laplace approximation is unreliable beyond this.


class ValueCounts(NamedTuple):
    """The counts of K distinct values, and their bins in the base density."""

    counts: Array
    is_tied: Flags  # False for a value seen once, and for a run of unequal values.
    is_end: Flags  # Whether it is the least or the greatest value.
    bin_index: NDArray[np.intp]
    log_factorials: Array  # Of the counts.


@kernel
def fit_overdispersion(
    values: ValueCounts, probabilities: Array, is_point_mass: Flags
) -> tuple[float, float]:
    """Return the best N / alpha, and its joint log probability with the counts.

    `probabilities` are those of the base measure. Point masses are left out.
    """
    counts = values.counts
    size = untied_count = log_common = log_multinomial = 0.0
    for k in range(counts.size):
        if is_point_mass[k]:
            continue
        size += counts[k]
        log_common -= values.log_factorials[k]
        if values.is_tied[k]:
            log_multinomial += counts[k] * np.log(probabilities[k])
        else:
            untied_count += counts[k]
            log_common += counts[k] * np.log(probabilities[k])

    best, best_log = 0.0, log_multinomial
    for overdispersion in OVERDISPERSIONS:
        alpha = size / overdispersion
        log_joint = untied_count * np.log(alpha) - _log_rising_factorial(alpha, size)
        for k in range(counts.size):
            if values.is_tied[k] and not is_point_mass[k]:
                log_joint += _log_rising_factorial(alpha * probabilities[k], counts[k])
        log_joint += OVERDISPERSION_LOG_PRIOR
        if log_joint > best_log:
            best, best_log = overdispersion, log_joint
        elif log_joint < best_log + OVERDISPERSION_LOG_PRIOR - 1:
            break  # The likelihood is past its single maximum.
    return best, best_log + log_common + math.lgamma(size + 1)


@kernel
def select_point_masses(
    values: ValueCounts,
    is_point_mass: Flags,
    expected_counts: Array,
    position_probabilities: Array,
    log_variances: Array,
    overdispersion: float,
) -> tuple[float, Flags]:
    """Return the log prior of the current point masses, and a new selection of them.

    An interior point mass lies at each value with `position_probabilities`, and the
    log of its size is uniform. Without one, a count is negative binomial around
    `expected_counts`. `log_variances` holds the variance of their logs, by bin.
    """
    counts, size, interior_count = values.counts, 0.0, 0
    for k in range(counts.size):
        size += counts[k]
        interior_count += is_point_mass[k] and not values.is_end[k]
    # The number m of interior point masses has the prior 1 / ((m + 1) (m + 2)).
    log_prior = math.lgamma(interior_count + 1)
    log_prior -= np.log((interior_count + 1.0) * (interior_count + 2))

    selected = np.empty(counts.size, np.bool_)
    for k in range(counts.size):
        count, mean = counts[k], expected_counts[k]
        position = position_probabilities[k]
        selected[k] = (
            values.is_tied[k] and count >= _MIN_POINT_MASS_COUNT and count > mean
        )
        if not (selected[k] or is_point_mass[k]):
            continue
        log_size = -np.log(max(count - mean, 1 + np.sqrt(mean)) * np.log(size))
        at_end = min(counts.size * position, 1.0) * END_PROBABILITY * values.is_end[k]
        log_variance = 0.0
        if is_point_mass[k]:
            own_position = at_end if values.is_end[k] else position
            log_prior += log_size + np.log(own_position + 1e-300)
            # The base density was fitted without this value, so it is uncertain here.
            log_variance = min(log_variances[values.bin_index[k]], _MAX_LOG_VARIANCE)

        excess = overdispersion + mean * np.expm1(log_variance)
        mean *= np.exp(log_variance / 2)
        excess = max(excess, 1e-6 * mean)
        shape = mean / excess
        log_null = _log_rising_factorial(shape, count) - values.log_factorials[k]
        log_null += count * np.log(excess) - (shape + count) * np.log1p(excess)
        # The prior odds of one more point mass, which are 1 / 3 for the first.
        odds = min(at_end + (interior_count + 0.3) * position, 0.5)
        selected[k] &= log_size + np.log(odds + 1e-300) > log_null
    return log_prior, selected


@kernel
def count_new_draws(
    values: ValueCounts, expected_counts: Array, overdispersion: float
) -> Array:
    """Return how many of each value's rows are new draws from the base measure.

    That is the mean number of tables in a Chinese restaurant process.
    """
    counts = values.counts.copy()
    for k in range(counts.size if overdispersion else 0):
        if values.is_tied[k]:
            shape = expected_counts[k] / overdispersion
            counts[k] = shape * (_digamma(shape + counts[k]) - _digamma(shape))
    return counts


@kernel
def _digamma(x: float) -> float:
    """Return the digamma function of x > 0, to 1e-10. A kernel cannot call SciPy's."""
    result = 0.0
    while x < 10:
        result, x = result - 1 / x, x + 1
    s = 1 / (x * x)
    return result + np.log(x) - 0.5 / x - s * (1 / 12 - s * (1 / 120 - s / 252))


@kernel
def _log_rising_factorial(start: float, count: float) -> float:
    """Return log(start (start + 1) ... (start + count - 1))."""
    return math.lgamma(start + count) - math.lgamma(start)
