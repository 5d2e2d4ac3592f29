"""The base law of a regression: a mixture of skewed, heavy- or light-tailed normals.

A row's predictors are the location, the log scale, and then COMPONENT_SIZE numbers for
each component: its log odds, offset, log scale, skew and tail predictor. The last
four are in units of z = (u - location) / scale. A component is the law of a standard
normal w under two increasing maps of t = (z - offset) / its scale:

    s = (asinh(sinh 3 + skew t cosh 3) - 3) / skew, which is near log(1 + skew t) / skew
    w² = log(1 + b s²) / b if the tail predictor is positive, and else w = sinh(a s) / a

where a² = |sinh(tail predictor)| and b = 2 a² / 3. The first is near Student's t with
1 / b degrees of freedom, and the second has light tails.

Student's t with 2 degrees of freedom in z has the weight `contamination`. Saved models
depend on these formulas.
"""

import math

import numpy as np

from pmfield.kernels.compile import Array, kernel

COMPONENT_SIZE = 5
LOG_ODDS, OFFSET, LOG_SCALE, SKEW, TAIL = range(COMPONENT_SIZE)
# With this, Gumbel, gamma and lognormal laws are met to a Hellinger H² of 3e-4.
SKEW_ORIGIN = 3.0
_SINH, _COSH = math.sinh(SKEW_ORIGIN), math.cosh(SKEW_ORIGIN)
_NORMAL_PEAK = 1 / math.sqrt(2 * math.pi)
_MAX_EXPONENT, _MAX_Z = 30.0, 1e60


@kernel
def _exp(value: float) -> float:
    return math.exp(min(max(value, -_MAX_EXPONENT), _MAX_EXPONENT)) if value else 1.0


@kernel
def _sinh(value: float) -> float:
    growth = _exp(value)
    return value if abs(value) < 1e-5 else (growth - 1 / growth) / 2


@kernel
def set_components(
    predictors: Array, row: int, contamination: float, components: Array
) -> None:
    """Fill each component's weight, offset, inverse scale, skew and signed a²."""
    total = 0.0
    for c in range(components.shape[0]):
        first = 2 + COMPONENT_SIZE * c
        components[c, LOG_ODDS] = _exp(predictors[first + LOG_ODDS, row])
        components[c, OFFSET] = predictors[first + OFFSET, row]
        components[c, LOG_SCALE] = _exp(-predictors[first + LOG_SCALE, row])
        components[c, SKEW] = predictors[first + SKEW, row]
        components[c, TAIL] = _sinh(predictors[first + TAIL, row])
        total += components[c, LOG_ODDS]
    for c in range(components.shape[0]):
        components[c, LOG_ODDS] *= (1 - contamination) / total


@kernel
def transform(
    t: float, skew: float, tail: float
) -> tuple[float, float, float, float, float, float, float]:
    """Return w, its derivatives in t, skew and the signed a², and log dw/dt's."""
    t = min(max(t, -_MAX_Z), _MAX_Z)
    q = _SINH + skew * t * _COSH
    hypotenuse = math.sqrt(1 + q * q)
    s_t = _COSH / hypotenuse
    if abs(skew * t) < 1e-5:
        s_skew = -0.5 * _SINH / _COSH * t * t
        s = t + skew * s_skew
    else:
        s = (math.copysign(math.log(abs(q) + hypotenuse), q) - SKEW_ORIGIN) / skew
        s_skew = (t * s_t - s) / skew
    curvature = -q * s_t / hypotenuse

    square = tail * s * s
    if abs(square) < 1e-5:
        w, w_s, w_tail = s * (1 - square / 6), 1 - square / 2, -s * s * s / 6
        log_slope_s, log_slope_tail = -tail * s, -s * s / 2
    elif tail > 0:
        b = 2 * tail / 3
        ratio = s / (1 + b * s * s)
        w = math.copysign(math.sqrt(math.log1p(b * s * s) / b), s)
        w_s, w_tail = ratio / w, (s * ratio - w * w) / (2 * w * tail)
        log_slope_s = 1 / s - w_s / w - 2 * b * ratio
        log_slope_tail = -w_tail / w - 2 * s * ratio / 3
    else:
        a = math.sqrt(-tail)
        growth = _exp(a * s)
        w, w_s = (growth - 1 / growth) / (2 * a), (growth + 1 / growth) / 2
        w_tail, log_slope_s = (s * w_s - w) / (2 * tail), a * a * w / w_s
        log_slope_tail = s * log_slope_s / (2 * tail)
    return (
        w,
        w_s * s_t,
        w_s * s_skew,
        w_tail,
        log_slope_s * s_t + curvature * skew,
        log_slope_s * s_skew + curvature * t,
        log_slope_tail,
    )


@kernel
def invert_transform(w: float, skew: float, tail: float) -> float:
    """Return the t at which `transform` gives w."""
    s, b = w, 2 * tail / 3
    if tail > 1e-8:
        s = math.copysign(math.sqrt(math.expm1(min(b * w * w, _MAX_EXPONENT)) / b), w)
    elif tail < -1e-8:
        s = math.asinh(math.sqrt(-tail) * w) / math.sqrt(-tail)
    if abs(skew * s) < 1e-8:
        return s
    angle = min(max(SKEW_ORIGIN + skew * s, -_MAX_EXPONENT), _MAX_EXPONENT)
    return (math.sinh(angle) - _SINH) / (_COSH * skew)


@kernel
def add_point(
    components: Array,
    contamination: float,
    z: float,
    side: int,
    factor: float,
    gradient: Array,
) -> float:
    """Return `factor` times the density (side 0), the cdf (-1) or the cdf - 1 (side 1).

    Its gradient in the predictors is added to `gradient`, with the location in units of
    the scale. The entry of each log odds lacks the softmax's term, which is minus that
    component's share of the sum of these entries.
    """
    z = min(max(z, -_MAX_Z), _MAX_Z)
    root = math.sqrt(2 + z * z)
    density = factor * contamination / (root * root * root)
    if side == 0:
        total, shift = density, 3 * density * z / (root * root)
        stretch = shift * z - density
    else:
        tail = 1 / (root * (root + abs(z)))
        tail = tail if side * z > 0 else 1 - tail
        total, shift = -side * factor * contamination * tail, -density
        stretch = shift * z
    gradient[0] += shift
    gradient[1] += stretch

    for c in range(components.shape[0]):
        offset, inverse_scale = components[c, OFFSET], components[c, LOG_SCALE]
        t, weight = (z - offset) * inverse_scale, factor * components[c, LOG_ODDS]
        w, w_t, w_skew, w_tail, slope_t, slope_skew, slope_tail = transform(
            t, components[c, SKEW], components[c, TAIL]
        )
        normal = weight * _NORMAL_PEAK * math.exp(-w * w / 2) if abs(w) < 37 else 0.0
        if side == 0:
            value = normal * w_t * inverse_scale
            by_t = value * (slope_t - w * w_t)
            by_skew = value * (slope_skew - w * w_skew)
            by_tail = value * (slope_tail - w * w_tail)
            stretch = -by_t * t - value
        else:
            value = -side * weight * math.erfc(side * w * math.sqrt(0.5)) / 2
            by_t, by_skew, by_tail = normal * w_t, normal * w_skew, normal * w_tail
            stretch = -by_t * t
        shift, first = -by_t * inverse_scale, 2 + COMPONENT_SIZE * c
        total += value
        gradient[0] += shift
        gradient[1] += stretch + offset * shift
        gradient[first + LOG_ODDS] += value
        gradient[first + OFFSET] += shift
        gradient[first + LOG_SCALE] += stretch
        gradient[first + SKEW] += by_skew
        gradient[first + TAIL] += by_tail * math.sqrt(1 + components[c, TAIL] ** 2)
    return total


@kernel
def compute_component_quantiles(predictors: Array, scores: Array) -> Array:
    """Return the z of each row and component at normal `scores`, (rows, C, scores)."""
    components = np.empty((predictors.shape[0] // COMPONENT_SIZE, COMPONENT_SIZE))
    result = np.empty((predictors.shape[1], len(components), scores.size))
    for i in range(predictors.shape[1]):
        set_components(predictors, i, 0.0, components)
        for c in range(len(components)):
            for k in range(scores.size):
                t = invert_transform(
                    scores[k], components[c, SKEW], components[c, TAIL]
                )
                result[i, c, k] = components[c, OFFSET] + t / components[c, LOG_SCALE]
    return result
