"""Weigh models, and average the densities that they give by their logs."""

import numpy as np
from numpy.typing import NDArray

from pmfield.kernels.compile import Array, kernel, short_kernel
from pmfield.kernels.density.quadrature import compute_mean_height
from pmfield.kernels.vector import add_scaled, assign, exponentiate, sum_values

MIN_RELATIVE_WEIGHT = 1e-3  # Of the heaviest model. Lighter ones only cost time.
_MAX_SUBDIVISIONS = 200.0  # Of one span, in `mix_curves`.


@short_kernel
def select_weights(
    log_weights: Array, min_relative_weight: float
) -> tuple[NDArray[np.intp], Array]:
    """Return the indices of the weights above that fraction of the largest one.

    Also return those weights, scaled to sum to 1.
    """
    indices, weights = np.empty(log_weights.size, np.intp), np.empty(log_weights.size)
    max_log_weight, count = np.max(log_weights), 0
    for k in range(log_weights.size):
        indices[count], weights[count] = k, np.exp(log_weights[k] - max_log_weight)
        count += weights[count] > min_relative_weight
    total = sum_values(weights[:count])
    for k in range(count):
        weights[k] /= total
    return indices[:count], weights[:count]


@short_kernel
def compute_log_mean(logs: Array, weights: Array) -> Array:
    """Return `log(weights @ exp(logs))`, without underflow."""
    size = logs.shape[1]
    peaks, means, heights = np.full(size, -np.inf), np.zeros(size), np.empty(size)
    for k in range(weights.size):
        for i in range(size):
            peaks[i] = logs[k, i] if logs[k, i] > peaks[i] else peaks[i]
    for k in range(weights.size):
        for i in range(size):
            heights[i] = logs[k, i] - peaks[i]
        exponentiate(heights)
        add_scaled(means, weights[k], heights)
    for i in range(size):
        means[i] = np.log(means[i]) + peaks[i]
    return means


@short_kernel
def mix_curves(
    knots: Array, logs: Array, weights: Array, unit: float, tolerance: float
) -> tuple[Array, Array]:
    """Return the knots and logs of a weighted sum of curves, the rows of `logs`.

    The log of a sum is not linear. So a span is subdivided until its mass is that
    of the sum to within `tolerance`, for densities per `unit` of x.
    """
    mixed = compute_log_mean(logs, weights)
    errors = _compute_mean_heights(mixed)
    for k in range(weights.size):
        add_scaled(errors, -weights[k], _compute_mean_heights(logs[k]))
    subdivisions, size = np.empty(errors.size, np.int64), 1
    for i in range(errors.size):
        error = abs(errors[i]) * ((knots[i + 1] - knots[i]) / unit)
        subdivisions[i] = 1 + int(min(np.sqrt(error / tolerance), _MAX_SUBDIVISIONS))
        size += subdivisions[i]
    x, y = np.empty(size), np.empty(size)
    x[0], y[0], size = knots[0], mixed[0], 1
    for i in range(errors.size):
        if subdivisions[i] > 1:
            inner = np.empty((weights.size, subdivisions[i] - 1))
            for j in range(inner.shape[1]):
                fraction = (j + 1) / subdivisions[i]
                x[size + j] = knots[i] + fraction * (knots[i + 1] - knots[i])
                for k in range(weights.size):
                    inner[k, j] = logs[k, i] + fraction * (logs[k, i + 1] - logs[k, i])
            assign(y[size : size + inner.shape[1]], compute_log_mean(inner, weights))
        size += subdivisions[i]
        x[size - 1], y[size - 1] = knots[i + 1], mixed[i + 1]
    return x, y


@kernel
def _compute_mean_heights(logs: Array) -> Array:
    """Return the mean of the density across each span."""
    heights, means = logs.copy(), np.empty(logs.size - 1)
    exponentiate(heights)
    for i in range(means.size):
        means[i] = compute_mean_height(
            heights[i], heights[i + 1], logs[i + 1] - logs[i]
        )
    return means
