"""Loops that compile to SIMD instructions, which calls to libm and BLAS do not."""

import numpy as np

from pmfield.kernels.compile import Array, kernel, reduction

_ROUNDING_OFFSET = 1.5 * 2.0**52  # Adding it leaves a rounded integer in the low bits.
_LOG2_E = 1.4426950408889634
# log 2 in two parts, of which the first has an exact product with any exponent.
_LN2_HIGH, _LN2_LOW = 0.693147180369123816490, 1.90821492927058770002e-10
_SQRT_HALF_BITS = 0x3FE6A09E667F3BCD


@kernel
def _compute_power_of_two(offset_exponent: float) -> float:
    """Return 2**k, given the float k + _ROUNDING_OFFSET."""
    biased_exponent = np.float64(offset_exponent).view(np.int64) + 1023
    return np.int64(biased_exponent << 52).view(np.float64)


@kernel
def exponentiate(values: Array) -> None:
    """Take exp in place, to roundoff. It is 0 below -700 and saturates above 700.

    This is 3.5 times as fast as `np.exp` in a kernel, which calls libm per element.
    """
    for i in range(values.size):
        x = values[i]
        clipped = -700.0 if x < -700.0 else (700.0 if x > 700.0 else x)
        # exp(x) = 2**k exp(r), and p is the Taylor polynomial of exp(r).
        offset_exponent = clipped * _LOG2_E + _ROUNDING_OFFSET
        k = offset_exponent - _ROUNDING_OFFSET
        r = clipped - k * _LN2_HIGH - k * _LN2_LOW
        p = 1 / 3628800 + r * (1 / 39916800 + r * (1 / 479001600))
        p = 1 / 5040 + r * (1 / 40320 + r * (1 / 362880 + r * p))
        p = 1 / 24 + r * (1 / 120 + r * (1 / 720 + r * p))
        p = 1 + r * (1 + r * (1 / 2 + r * (1 / 6 + r * p)))
        values[i] = 0.0 if x < -700.0 else p * _compute_power_of_two(offset_exponent)


@kernel
def take_logs(values: Array) -> None:
    """Take log in place, to roundoff, for values from 1e-300 to 1e300.

    This is 2.5 times as fast as `np.log` in a kernel, which calls libm per element.
    """
    bits = values.view(np.int64)
    for i in range(values.size):
        # The value is 2**k m, with sqrt(1/2) <= m < sqrt(2), and log m = 2 artanh(s).
        k = (bits[i] - _SQRT_HALF_BITS) >> 52
        m = values[i] * _compute_power_of_two(_ROUNDING_OFFSET - k)
        s = (m - 1) / (m + 1)
        q = s * s
        p = 1 / 13 + q * (1 / 15 + q * (1 / 17 + q * (1 / 19)))
        p = 1 / 3 + q * (1 / 5 + q * (1 / 7 + q * (1 / 9 + q * (1 / 11 + q * p))))
        values[i] = k * _LN2_HIGH + (k * _LN2_LOW + 2 * s * (1 + q * p))


@reduction
def sum_values(a: Array) -> float:
    result = 0.0
    for i in range(a.size):
        result += a[i]
    return result


@reduction
def dot(a: Array, b: Array) -> float:
    result = 0.0
    for i in range(a.size):
        result += a[i] * b[i]
    return result


@reduction
def weighted_dot(a: Array, b: Array, weights: Array) -> float:
    result = 0.0
    for i in range(a.size):
        result += a[i] * b[i] * weights[i]
    return result


@kernel
def add_scaled(target: Array, scale: float, source: Array) -> None:
    for i in range(target.size):
        target[i] += scale * source[i]


@kernel
def assign(target: Array, source: Array) -> None:
    """Do `target[:] = source`, which as a slice assignment takes seconds to compile."""
    for i in range(target.size):
        target[i] = source[i]


@kernel
def log_product(values: Array) -> float:
    """Return the sum of the logs of values in (1e-200, 1], with few calls to log."""
    result, product = 0.0, 1.0
    for i in range(values.size):
        product *= values[i]
        if product < 1e-100:
            result += np.log(product)
            product = 1.0
    return result + np.log(product)
