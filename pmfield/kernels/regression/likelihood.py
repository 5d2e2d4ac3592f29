"""The likelihood of rows under the base law of `components.py`, and its information."""

import math

import numpy as np

from pmfield.kernels.compile import Array, kernel
from pmfield.kernels.regression.components import (
    COMPONENT_SIZE,
    LOG_ODDS,
    add_point,
    invert_transform,
    set_components,
    transform,
)

_TINY = 1e-300
# In scales. A narrower cell would lose digits as a difference of two probabilities.
_MIN_CELL_WIDTH = 1e-4
# The midpoint rule over normal scores, which is exact to 1e-4 with steps of 1.
_NODE_COUNT, _NODE_RADIUS = 9, 4.5
_CELL_NODE_COUNT = 61  # Rounding makes the integrand a step function.


@kernel
def _add_interval(
    components: Array,
    contamination: float,
    lower: float,
    upper: float,
    factor: float,
    gradient: Array,
) -> float:
    width = upper - lower
    if width < _MIN_CELL_WIDTH * (1 + min(abs(lower), abs(upper))):
        scale = factor * (width if width else 1.0)
        return add_point(
            components, contamination, lower + width / 2, 0, scale, gradient
        )
    side = 1 if lower + upper > 0 else -1
    total = factor * (side < 0)  # At an infinite upper end.
    if upper < np.inf:
        total = add_point(components, contamination, upper, side, factor, gradient)
    if lower > -np.inf:
        total += add_point(components, contamination, lower, side, -factor, gradient)
    return total


@kernel
def _convert_to_score(components: Array, total: float, gradient: Array) -> None:
    """Turn the gradient that `add_point` accumulates into that of log(total)."""
    weight_sum = value_sum = 0.0
    for c in range(len(components)):
        weight_sum += components[c, LOG_ODDS]
        value_sum += gradient[2 + COMPONENT_SIZE * c]
    for c in range(len(components)):
        share = components[c, LOG_ODDS] / weight_sum
        gradient[2 + COMPONENT_SIZE * c] -= share * value_sum
    inverse = 1 / total if total > _TINY else 0.0
    for k in range(gradient.size):
        gradient[k] *= inverse


@kernel
def score_cells(
    predictors: Array,
    contamination: float,
    edges: Array,
    weights: Array,
    offsets: Array,
    bounds: Array,
) -> tuple[Array, Array]:
    """Return the log of an integral for each row, and its (predictors, rows) gradient.

    The integral is a sum of `weights` times the probabilities between `edges`, plus an
    offset times the probability within `bounds`. If a row's edges are all equal, it is
    the density there. A row without any weight is skipped.
    """
    size, row_count = predictors.shape
    components = np.empty((size // COMPONENT_SIZE, COMPONENT_SIZE))
    logs, scores = np.zeros(row_count), np.zeros((size, row_count))
    gradient, last = np.empty(size), weights.shape[1]
    for i in range(row_count):
        is_single = edges[i, 1] == edges[i, last]
        if is_single and not weights[i, 0]:
            continue
        set_components(predictors, i, contamination, components)
        location, inverse_scale = predictors[0, i], math.exp(-predictors[1, i])
        for k in range(size):
            gradient[k] = 0.0
        lower = (edges[i, 0] - location) * inverse_scale
        upper = (edges[i, last] - location) * inverse_scale
        if is_single:
            total = _add_interval(
                components, contamination, lower, upper, weights[i, 0], gradient
            )
        else:
            total, side = 0.0, 1 if edges[i, last // 2] > location else -1
            for m in range(last + 1):  # Summation by parts evaluates each edge once.
                factor = weights[i, m - 1] if m else 0.0
                factor -= weights[i, m] if m < last else 0.0
                if factor:
                    z = (edges[i, m] - location) * inverse_scale
                    total += add_point(
                        components, contamination, z, side, factor, gradient
                    )
        if offsets[i]:
            total += _add_interval(
                components,
                contamination,
                (bounds[0] - location) * inverse_scale,
                (bounds[1] - location) * inverse_scale,
                offsets[i],
                gradient,
            )
        _convert_to_score(components, total, gradient)
        logs[i] = math.log(max(total, _TINY)) - (lower == upper) * predictors[1, i]
        gradient[0] *= inverse_scale
        for k in range(size):
            scores[k, i] = gradient[k]
    return logs, scores


@kernel
def _add_outcome(
    components: Array,
    contamination: float,
    lower: float,
    upper: float,
    weight: float,
    gradient: Array,
    moments: Array,
) -> None:
    """Add an outcome's weighted products of (score, 1) to the lower triangle.

    A negative `weight` stands for the outcome's own probability.
    """
    for k in range(gradient.size):
        gradient[k] = 0.0
    total = _add_interval(components, contamination, lower, upper, 1.0, gradient)
    _convert_to_score(components, total, gradient)
    weight = total if weight < 0 else weight
    moments[-1, -1] += weight
    for k in range(gradient.size):
        moments[-1, k] += weight * gradient[k]
        for j in range(k + 1):
            moments[k, j] += weight * gradient[k] * gradient[j]


@kernel
def _compute_score_moments(
    components: Array,
    contamination: float,
    limits: Array,
    gradient: Array,
    moments: Array,
) -> None:
    """Integrate over the replicates of a row with these `limits`."""
    anchor, width, start, stop, lower, upper = limits
    moments[:] = 0.0
    if lower < start:
        _add_outcome(components, contamination, lower, start, -1.0, gradient, moments)
    if stop < upper:
        _add_outcome(components, contamination, stop, upper, -1.0, gradient, moments)
    for c in range(len(components) if start < stop else 0):
        weight, offset, inverse_scale, skew, tail = components[c]
        low = transform((start - offset) * inverse_scale, skew, tail)[0]
        high = transform((stop - offset) * inverse_scale, skew, tail)[0]
        low, high = (
            max(low, min(-_NODE_RADIUS, high - 1)),
            min(high, max(_NODE_RADIUS, low + 1)),
        )
        node_count = _CELL_NODE_COUNT if width else _NODE_COUNT
        step = (high - low) / node_count
        for node in range(node_count):
            w = low + (node + 0.5) * step
            mass = weight * step * math.exp(-w * w / 2) / math.sqrt(2 * math.pi)
            first = last = offset + invert_transform(w, skew, tail) / inverse_scale
            if width:
                first = anchor + width * np.floor((first - anchor) / width)
                first, last = max(first, start), min(first + width, stop)
            if mass > _TINY and first <= last:
                _add_outcome(
                    components, contamination, first, last, mass, gradient, moments
                )


@kernel
def compute_information(
    predictors: Array, contamination: float, limits: Array
) -> Array:
    """Return the (K, K, cases) expected information, with the location in scales.

    It is the covariance of the score over replicates that are rounded, censored and
    truncated as a row was, so it is positive even for a factor's level of one row.
    `limits` are (cases, 6) values of z: the anchor and the width of the rounding cells,
    the two limits of censoring, and the two of truncation.
    """
    size, count = predictors.shape
    components = np.empty((size // COMPONENT_SIZE, COMPONENT_SIZE))
    gradient, moments = np.empty(size), np.empty((size + 1, size + 1))
    result = np.empty((size, size, count))
    for i in range(count):
        set_components(predictors, i, contamination, components)
        _compute_score_moments(components, contamination, limits[i], gradient, moments)
        inverse = 1 / max(moments[-1, -1], _TINY)
        for k in range(size):
            for j in range(k + 1):
                means = moments[-1, k] * inverse * moments[-1, j]
                result[k, j, i] = result[j, k, i] = (moments[k, j] - means) * inverse
    return result
