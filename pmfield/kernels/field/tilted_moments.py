"""One-dimensional integrals of a Gaussian times one cell's Poisson term."""

import numpy as np

from pmfield.kernels.compile import Array, kernel
from pmfield.kernels.vector import exponentiate, sum_values

_HERMITE_SIZE, _LEGENDRE_SIZE = 16, 32
# Rows of nodes and weights. Both rules integrate against dx.
_HERMITE = np.array(np.polynomial.hermite_e.hermegauss(_HERMITE_SIZE))
_HERMITE[1] *= np.exp(_HERMITE[0] ** 2 / 2)
_LEGENDRE = np.array(np.polynomial.legendre.leggauss(_LEGENDRE_SIZE))
_MAX_NODE_COUNT = 3 * _LEGENDRE_SIZE
_MAX_HERMITE_SD = 0.35  # An integrand narrower than this is nearly Gaussian.
_LOG_RANGE = 28.0  # The integrand is truncated this many nats below its mode.


@kernel
def _find_mode(precision: float, slope: float, log_weight: float) -> float:
    """Solve slope - precision x + exp(log_weight - x) = 0, by Wright's omega."""
    z = log_weight - np.log(precision) - slope / precision
    log_omega = z if z < 1.0 else np.log(z)
    for _ in range(6):  # Newton steps, enough for full precision from this start.
        omega = np.exp(log_omega)
        log_omega -= (log_omega + omega - z) / (1.0 + omega)
    if z < 1.0:
        return slope / precision + np.exp(log_omega)
    return log_weight - np.log(precision) - log_omega


@kernel
def _fill_rule(
    precision: float, log_count: float, nodes: Array, node_weights: Array
) -> int:
    """Set a quadrature rule for exp(-precision d^2 / 2 - count (exp(-d) - 1 + d)).

    Returns the number of nodes.
    """
    count = np.exp(log_count)
    sd = 1.0 / np.sqrt(precision + count)
    if sd < _MAX_HERMITE_SD:
        for k in range(_HERMITE_SIZE):
            nodes[k], node_weights[k] = sd * _HERMITE[0, k], sd * _HERMITE[1, k]
        return _HERMITE_SIZE
    # The Poisson term cuts the integrand off around d = log_count, over a width of 1
    # that may be far below sd. So the cutoff and its decay get panels of their own.
    gaussian_radius = np.sqrt(2 * _LOG_RANGE) * sd
    low = max(-gaussian_radius, log_count - np.log(2 * _LOG_RANGE + 3 * count))
    log_range = _LOG_RANGE + count
    high = 2 * log_range / (count + np.sqrt(count**2 + 2 * precision * log_range))
    node_count = 0
    for end in (min(log_count + 2, high), min(log_count + 14, high), high):
        if end > low:
            for k in range(_LEGENDRE_SIZE):
                nodes[node_count] = low + (end - low) * (1 + _LEGENDRE[0, k]) / 2
                node_weights[node_count] = (end - low) * _LEGENDRE[1, k] / 2
                node_count += 1
            low = end
    return node_count


@kernel
def compute_tilted_moments(
    precision: Array, linear_term: Array, log_weight: Array
) -> Array:
    """Integrate exp(-precision x^2 / 2 + linear_term x - w (exp(-x) - 1 + x)) by cell.

    Returns the rows: the log integral, the mean, the variance, the skewness, and the
    mean of w exp(-x).
    """
    result = np.zeros((5, linear_term.size))
    nodes, node_weights = np.empty(_MAX_NODE_COUNT), np.empty(_MAX_NODE_COUNT)
    counts, mass = np.empty(_MAX_NODE_COUNT), np.empty(_MAX_NODE_COUNT)
    for i in range(linear_term.size):
        weight = np.exp(log_weight[i])
        mode = _find_mode(precision[i], linear_term[i] - weight, log_weight[i])
        log_count = log_weight[i] - mode
        count = np.exp(log_count)
        node_count = _fill_rule(precision[i], log_count, nodes, node_weights)
        for k in range(node_count):
            counts[k] = log_count - nodes[k]
        exponentiate(counts[:node_count])
        for k in range(node_count):
            d = nodes[k]
            series = count * d * d * (0.5 - d * (1 / 6 - d / 24))
            poisson_term = series if abs(d) < 1e-3 else counts[k] - count * (1 - d)
            mass[k] = -0.5 * precision[i] * d * d - poisson_term
        exponentiate(mass[:node_count])
        mean = variance = 0.0
        for k in range(node_count):
            mass[k] *= node_weights[k]
            mean += mass[k] * nodes[k]
        integral = sum_values(mass[:node_count])
        mean /= integral
        for k in range(node_count):
            variance += mass[k] * (nodes[k] - mean) ** 2
        variance /= integral
        third_moment = mean_count = 0.0
        for k in range(node_count):
            third_moment += mass[k] * (nodes[k] - mean) ** 3
            mean_count += mass[k] * counts[k]
        count_change = weight * np.expm1(-mode) if abs(mode) < 1 else count - weight
        log_peak = mode * (linear_term[i] - 0.5 * precision[i] * mode)
        log_peak -= count_change + weight * mode
        result[0, i] = log_peak + np.log(integral)
        result[1, i], result[2, i] = mode + mean, variance
        result[3, i] = third_moment / (integral * variance**1.5)
        result[4, i] = mean_count / integral
    return result
