"""Evaluate the base law of `components` at many points, without derivatives.

Each step is a loop over all the points, which the compiler vectorises. That is nine
times as fast as `add_point`.
"""

import math

import numpy as np

from pmfield.kernels.compile import Array, kernel
from pmfield.kernels.regression.components import (
    COMPONENT_SIZE,
    LOG_ODDS,
    LOG_SCALE,
    OFFSET,
    SKEW,
    SKEW_ORIGIN,
    TAIL,
    set_components,
)
from pmfield.kernels.vector import exponentiate, take_logs

_SINH, _COSH = math.sinh(SKEW_ORIGIN), math.cosh(SKEW_ORIGIN)
_NORMAL_PEAK = 1 / math.sqrt(2 * math.pi)
_MAX_EXPONENT, _MAX_Z, _MAX_SERIES_ARGUMENT = 30.0, 1e60, 1e-5


@kernel
def _apply_skew(skew: float, values: Array, slopes: Array, work: Array) -> None:
    """Replace each t in `values` by s, and set `slopes` to ds/dt."""
    for k in range(values.size):
        q = _SINH + skew * values[k] * _COSH
        hypotenuse = math.sqrt(1 + q * q)
        slopes[k], work[k] = _COSH / hypotenuse, abs(q) + hypotenuse
    take_logs(work)
    inverse = 1 / skew
    for k in range(values.size):
        t = values[k]
        s = (math.copysign(work[k], _SINH + skew * t * _COSH) - SKEW_ORIGIN) * inverse
        series = t - 0.5 * _SINH / _COSH * skew * t * t
        values[k] = series if abs(skew * t) < _MAX_SERIES_ARGUMENT else s


@kernel
def _apply_tail(tail: float, values: Array, slopes: Array, work: Array) -> None:
    """Replace each s in `values` by w, and multiply `slopes` by dw/ds."""
    a, b = math.sqrt(abs(tail)), 2 * tail / 3
    if tail > 0:
        for k in range(values.size):
            work[k] = 1 + b * values[k] * values[k]
        take_logs(work)
    else:
        for k in range(values.size):
            work[k] = min(max(a * values[k], -_MAX_EXPONENT), _MAX_EXPONENT)
        exponentiate(work)
    for k in range(values.size):
        s = values[k]
        if tail > 0:
            w = math.copysign(math.sqrt(work[k] * (1 / b)), s)
            slope = s / (w * (1 + b * s * s))
        else:
            inverse = 1 / work[k]
            w, slope = (work[k] - inverse) * (0.5 / a), (work[k] + inverse) / 2
        square = tail * s * s
        is_small = abs(square) < _MAX_SERIES_ARGUMENT
        values[k] = s * (1 - square / 6) if is_small else w
        slopes[k] *= 1 - square / 2 if is_small else slope


@kernel
def evaluate_standard_law(
    predictors: Array, contamination: float, z: Array, side: int
) -> Array:
    """Return the density (side 0), cdf (-1) or sf (1) of each row at z, (rows, k)."""
    components = np.empty((predictors.shape[0] // COMPONENT_SIZE, COMPONENT_SIZE))
    result, size = np.empty(z.shape), z.shape[1]
    values, slopes, work = np.empty(size), np.empty(size), np.empty(size)
    for i in range(z.shape[0]):
        set_components(predictors, i, contamination, components)
        points, totals = z[i], result[i]
        for k in range(size):
            point = min(max(points[k], -_MAX_Z), _MAX_Z)
            root = math.sqrt(2 + point * point)
            value = 1 / (root * (root + abs(point) if side else root * root))
            totals[k] = contamination * (1 - value if side * point < 0 else value)
        for c in range(len(components)):
            offset, inverse_scale = components[c, OFFSET], components[c, LOG_SCALE]
            weight = components[c, LOG_ODDS]
            for k in range(size):
                t = (min(max(points[k], -_MAX_Z), _MAX_Z) - offset) * inverse_scale
                values[k] = min(max(t, -_MAX_Z), _MAX_Z)
            _apply_skew(components[c, SKEW], values, slopes, work)
            if components[c, TAIL]:
                _apply_tail(components[c, TAIL], values, slopes, work)
            if side:
                for k in range(size):
                    totals[k] += weight * math.erfc(side * values[k] * 0.5**0.5) / 2
                continue
            for k in range(size):
                work[k] = -values[k] * values[k] / 2
            exponentiate(work)
            for k in range(size):
                totals[k] += weight * inverse_scale * _NORMAL_PEAK * work[k] * slopes[k]
    return result
