"""Cosine and Fourier basis functions in the plane."""

import numpy as np
from numpy.typing import NDArray

from pmfield.kernels.compile import Array, kernel

Indices = NDArray[np.int64]


@kernel
def tabulate_basis(cosine: Array, sine: Array, count: int, periodic: bool) -> Array:
    """Return the first `count` >= 3 basis functions at n angles θ, as (count, n).

    On a line they are cos(jθ). On a circle they are 1, cos θ, sin θ, cos 2θ and so on.
    Chebyshev's recurrence gives each from the two of the next lower frequencies.
    """
    table = np.empty((count, cosine.size))
    lag = 2 if periodic else 1
    for i in range(cosine.size):
        table[0, i] = 1.0
        table[1, i] = cosine[i]
    for j in range(2, count):
        row = table[j]
        if periodic and j == 2:
            for i in range(cosine.size):
                row[i] = sine[i]
            continue
        previous, earlier = table[j - lag], table[max(j - 2 * lag, 0)]
        # The function before sin θ is sin 0, which the table leaves out.
        factor = 0.0 if periodic and j == 4 else 1.0
        for i in range(cosine.size):
            row[i] = 2 * cosine[i] * previous[i] - factor * earlier[i]
    return table


@kernel
def fill_products(
    target: Array, moments: Array, pairs: Indices, indices: Indices, factors: Array
) -> None:
    """Write the mean product of every two plane basis functions into `target` (m, m).

    On each axis, function a times function b is the sum over s = 0, 1 of
    factors[axis, a, b, s] times function indices[axis, a, b, s]. So the means of single
    functions, `moments`, give all m² products. `pairs` (2, m) has the two factors of
    each plane basis function.
    """
    partial_sums = np.empty(moments.shape[1])
    for p in range(pairs.shape[1]):
        a, b = pairs[0, p], pairs[1, p]
        cached_index = -1
        for q in range(p + 1):
            c, d = pairs[0, q], pairs[1, q]
            if c != cached_index:
                cached_index = c
                first = moments[indices[0, a, c, 0]]
                second = moments[indices[0, a, c, 1]]
                u, v = factors[0, a, c, 0], factors[0, a, c, 1]
                for j in range(partial_sums.size):
                    partial_sums[j] = u * first[j] + v * second[j]
            target[p, q] = target[q, p] = (
                factors[1, b, d, 0] * partial_sums[indices[1, b, d, 0]]
                + factors[1, b, d, 1] * partial_sums[indices[1, b, d, 1]]
            )


@kernel
def correct_skewness(deviations: Array) -> None:
    """Replace each positive deviation δ of a log density by 3 log(1 + δ / 3), in place.

    Given few points, a density's posterior is a gamma law, whose log has a shorter
    upper tail than the Laplace approximation. This is Wilson and Hilferty's transform.
    """
    for i in range(deviations.size):
        # log t = 8 log t^(1/8), by a series that compiles to SIMD instructions.
        root = np.sqrt(np.sqrt(np.sqrt(1 + max(deviations[i], 0.0) / 3)))
        z = (root - 1) / (root + 1)
        positive_part = 48 * z * (1 + z * z * (1 / 3 + z * z * (1 / 5 + z * z / 7)))
        deviations[i] = min(deviations[i], 0.0) + positive_part
