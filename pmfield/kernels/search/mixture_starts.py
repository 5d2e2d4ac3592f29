"""Starting points for a mixture with one more normal. See `mixtures.py`."""

import numpy as np

from pmfield.kernels.compile import Array, inlined, kernel
from pmfield.kernels.density.base_distributions import evaluate_normal_mixture
from pmfield.kernels.vector import assign, sum_values

# A split moves two halves of a normal apart by this many sd each, or moves their log sd
# apart by this much each. Both lose some log sd, which keeps their total variance.
_SPLIT_MEAN_SHIFT, _SPLIT_LOG_SD_SHIFT, _SPLIT_LOG_SD_LOSS = 0.6, 0.4, 0.2


@kernel
def propose_mixture_starts(
    theta: Array, t: Array, observed: Array, expected: Array
) -> Array:
    """Return two starts as rows, given the counts that the mixture `theta` expects."""
    starts = np.zeros((2, theta.size + 3))
    assign(starts[0, :-3], theta)
    assign(starts[1, :-3], theta)
    _cover_largest_excess(theta, t, observed, expected, starts[0])
    _split_worst_component(theta, t, observed, expected, starts[1])
    return starts


@inlined
def _cover_largest_excess(
    theta: Array, t: Array, observed: Array, expected: Array, start: Array
) -> None:
    """Put the last normal of `start` on the run of cells with the clearest excess."""
    total_weight = max_statistic = 0.0
    for k in range(0, theta.size, 3):
        total_weight += np.exp(theta[k])
    sample_size = sum_values(expected)
    run_length = 2
    while run_length < t.size:
        observed_sum = expected_sum = 0.0
        for i in range(t.size):
            observed_sum += observed[i]
            expected_sum += expected[i]
            if i >= run_length:
                observed_sum -= observed[i - run_length]
                expected_sum -= expected[i - run_length]
            excess = observed_sum - expected_sum
            statistic = excess * excess / (observed_sum + 2 * abs(expected_sum) + 1)
            if i >= run_length - 1 and excess > 0 and statistic > max_statistic:
                max_statistic = statistic
                left, right = t[i - run_length + 1], t[i]
                start[-3] = np.log(total_weight * min(2 * excess / sample_size, 0.5))
                start[-2] = (left + right) / 2
                start[-1] = np.log((right - left) / 2)
        run_length = run_length * 3 // 2


@inlined
def _split_worst_component(
    theta: Array, t: Array, observed: Array, expected: Array, start: Array
) -> None:
    """Split the normal with the largest Jarque-Bera statistic into two, in `start`.

    The halves differ in sd if the excess kurtosis dominates, and otherwise in mean.
    """
    logs, scores = np.empty(t.size), np.empty((theta.size, t.size))
    evaluate_normal_mixture(theta, -np.inf, t, logs, scores)
    max_statistic = -1.0
    worst, splits_mean = 0, True
    for k in range(0, theta.size, 3):
        skewness = kurtosis = 0.0
        inverse_sd = np.exp(-theta[k + 2])
        for i in range(t.size):
            z = (t[i] - theta[k + 1]) * inverse_sd
            residual = scores[k, i] * (observed[i] - expected[i])
            skewness += residual * z * (z * z - 3)
            kurtosis += residual * (z * z * (z * z - 6) + 3)
        statistic = skewness * skewness / 6 + kurtosis * kurtosis / 24
        statistic *= np.exp(-theta[k])
        if statistic > max_statistic:
            max_statistic = statistic
            worst, splits_mean = k, kurtosis < 2 * abs(skewness)
    for k, sign in ((worst, 1.0), (theta.size, -1.0)):
        start[k] = theta[worst] - np.log(2)
        start[k + 1] = theta[worst + 1]
        start[k + 2] = theta[worst + 2] - _SPLIT_LOG_SD_LOSS
        if splits_mean:
            start[k + 1] += sign * _SPLIT_MEAN_SHIFT * np.exp(theta[worst + 2])
        else:
            start[k + 2] += sign * _SPLIT_LOG_SD_SHIFT
