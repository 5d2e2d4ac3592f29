"""Summaries of many curves that share their knots, as the draws of one posterior do.

Row k of `logs` is draw k at the centres of a grid. The curve's `knots` lie at the
fractional indices `positions` among those centres.
"""

import numpy as np

from pmfield.kernels.compile import Array, kernel
from pmfield.kernels.density.curve import TAIL_POWER, compute_cdf, compute_quantiles
from pmfield.kernels.vector import exponentiate, sum_values

# Below this change in the log density, a series avoids cancellation.
_MAX_SERIES_CHANGE = 0.01


@kernel
def _interpolate_draw(
    logs: Array, positions: Array, knot_logs: Array, heights: Array
) -> None:
    """Set `knot_logs` and their exponentials, `heights`."""
    for i in range(positions.size):
        k = min(np.uint32(positions[i]), np.uint32(logs.size - 2))
        value = logs[k] + (positions[i] - k) * (logs[k + np.uint32(1)] - logs[k])
        knot_logs[i] = heights[i] = value
    exponentiate(heights)


@kernel
def _integrate_powers(start: float, end: float, c: float) -> tuple[float, float, float]:
    """Integrate 1, s and s² times a density from `start` to `end` = `start` exp(c).

    The range of s is 0 to 1.
    """
    if abs(c) < _MAX_SERIES_CHANGE:
        zeroth = 1 + c * (1 / 2 + c * (1 / 6 + c * (1 / 24 + c / 120)))
        first = 1 / 2 + c * (1 / 3 + c * (1 / 8 + c * (1 / 30 + c / 144)))
        second = 1 / 3 + c * (1 / 4 + c * (1 / 10 + c * (1 / 36 + c / 168)))
        return start * zeroth, start * first, start * second
    inverse = 1 / c
    zeroth = (end - start) * inverse
    first = (end - zeroth) * inverse
    return zeroth, first, (end - 2 * first) * inverse


@kernel
def integrate_linear_functions(
    logs: Array, positions: Array, knots: Array, starts: Array, changes: Array
) -> Array:
    """Return the integrals of 1, f and f² between the outer knots, as (3, draws).

    Between the knots i and i + 1, f runs from starts[i] to starts[i] + changes[i].
    """
    result = np.empty((3, len(logs)))
    knot_logs, heights = np.empty(knots.size), np.empty(knots.size)
    terms = np.empty((3, knots.size - 1))
    masses, means, squares = terms[0], terms[1], terms[2]
    for k in range(len(logs)):
        _interpolate_draw(logs[k], positions, knot_logs, heights)
        for i in range(knots.size - 1):
            zeroth, first, second = _integrate_powers(
                heights[i], heights[i + 1], knot_logs[i + 1] - knot_logs[i]
            )
            width, a, b = knots[i + 1] - knots[i], starts[i], changes[i]
            masses[i] = width * zeroth
            means[i] = width * (a * zeroth + b * first)
            squares[i] = width * (a * a * zeroth + 2 * a * b * first + b * b * second)
        for power in range(3):
            result[power, k] = sum_values(terms[power])
    return result


def integrate_curves(logs: Array, knots: Array) -> Array:
    """Return the area between the outer knots, for `logs` at the knots themselves."""
    positions, zeros = np.arange(knots.size, dtype=float), np.zeros(knots.size - 1)
    return integrate_linear_functions(logs, positions, knots, zeros, zeros)[0]


@kernel
def evaluate_cdfs(
    logs: Array, positions: Array, knots: Array, tails: Array, x: Array, invert: bool
) -> Array:
    """Return each draw's cdf, or with `invert` its inverse, at that row of `x`."""
    result = np.empty(x.shape)
    knot_logs, heights = np.empty(knots.size), np.empty(knots.size)
    knot_cdf = np.empty(knots.size)
    for k in range(len(logs)):
        _interpolate_draw(logs[k], positions, knot_logs, heights)
        knot_cdf[0] = heights[0] * tails[0] / (TAIL_POWER - 1)
        for i in range(knots.size - 1):
            change = knot_logs[i + 1] - knot_logs[i]
            mean_height = _integrate_powers(heights[i], heights[i + 1], change)[0]
            knot_cdf[i + 1] = knot_cdf[i] + (knots[i + 1] - knots[i]) * mean_height
        area = knot_cdf[-1] + heights[-1] * tails[1] / (TAIL_POWER - 1)
        log_area = np.log(area)
        for i in range(knots.size):
            knot_cdf[i] /= area
            knot_logs[i] -= log_area
        if invert:
            values = compute_quantiles(knots, knot_logs, tails, knot_cdf, x[k])
        else:
            values = compute_cdf(knots, knot_logs, tails, knot_cdf, x[k])
        for i in range(values.size):
            result[k, i] = values[i]
    return result
