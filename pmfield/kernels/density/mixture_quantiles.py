"""Quantiles of a mixture of normals, at many points."""

import math

import numpy as np

from pmfield.kernels.compile import Array, kernel

_TOLERANCE = 1e-4  # On the last Newton step, whose own error is the square of this.
_MAX_SCORE = 8.0  # Beyond this, the normal cdf is 0 or 1 to roundoff.


@kernel
def compute_mixture_quantiles(
    weights: Array, means: Array, sds: Array, z: float
) -> Array:
    """Return the quantile with normal score `z`, for each row of `means` and `sds`.

    Newton's method, safeguarded by bisection between the components' own quantiles.
    """
    result = np.empty(len(means))
    probability = 0.5 * math.erfc(-z / math.sqrt(2))
    for i in range(len(means)):
        low, high = np.inf, -np.inf
        x = max_weight = 0.0
        for k in range(weights.size):
            quantile = means[i, k] + z * sds[i, k]
            low, high = min(low, quantile), max(high, quantile)
            if weights[k] > max_weight:
                x, max_weight = quantile, weights[k]
        for _ in range(100):
            residual, slope = -probability, 0.0
            for k in range(weights.size):
                u = (x - means[i, k]) / sds[i, k]
                if abs(u) < _MAX_SCORE:
                    residual += weights[k] * 0.5 * math.erfc(-u / math.sqrt(2))
                    slope += weights[k] * np.exp(-0.5 * u * u) / sds[i, k]
                elif u > 0:
                    residual += weights[k]
            low, high = (low, x) if residual > 0 else (x, high)
            step = residual / (slope / math.sqrt(2 * math.pi) + 1e-300)
            if abs(step) < _TOLERANCE or high - low < 1e-7:
                x = min(max(x - step, low), high)
                break
            x = x - step if low < x - step < high else (low + high) / 2
        result[i] = x
    return result
