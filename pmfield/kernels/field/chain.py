"""Linear algebra with H = K + diag(w), for a smoothness prior K, in O(G).

The prior is a Markov chain over the state (a, b, c): the field at a cell and its first
and second divided differences, truncated to `order` entries. With `top` the last of
these entries, and u an innovation, one step is

    a' = a + h1 b,    b' = b + h2 c,    top' = top + u,    u ~ N(0, 1 / precision).

A Cholesky factor of H loses accuracy as G^(2 order). Instead a backward sweep carries
the information on the state in square-root form, as sum_k d_k r_k^2 over the rows
r0 = a, r1 = b + u10 a and r2 = c + u21 b + u20 a, and updates it by weighted Givens
rotations (Gentleman, 1973). Nothing cancels, for any precisions or weights. In the
coordinates r the posterior is again a Markov chain, which gives solves, draws and
variances.

A periodic field is a chain whose end states are fixed at 0, plus `order` basis
functions that move those states. It is most accurate when cell 0 has the largest w.

A "path" is a (2, G) array: a field and its innovations u. On a fine grid u lies below
the roundoff of the field, so it cannot be recovered by differencing.
"""

from typing import NamedTuple

import numpy as np

from pmfield.kernels.compile import Array, inlined, kernel, nonallocating
from pmfield.kernels.vector import add_scaled, assign, dot, log_product, weighted_dot

# The precision of the state beyond the last cell, on an open and on a periodic grid.
_FREE_PRECISION, _FIXED_PRECISION = 1e-150, 1e130


class Chain(NamedTuple):
    """A Gaussian prior on the field's non-constant modes."""

    order: int
    periodic: bool
    steps: Array  # (2, G): h1 and h2. Order 1 reads neither.
    innovation_precision: Array  # (G,)
    anchor_index: int
    # (2, 2): extra precision on (b, c), at the cell `anchor_index` and at the next.
    anchor_precisions: Array


class Factor(NamedTuple):
    """The posterior chain: r' = T r, and then top' = retention top' + noise."""

    transition: Array  # (3, 3, G): T. Order 1 has T = 1 and stores none.
    retention: Array  # (G,)
    noise_variance: Array  # (G,)
    gain: Array  # (G,): 1 - retention, without cancellation.
    start: Array  # (3,): the precisions of the first state, or of the periodic basis.
    basis: Array  # (order, 2, G): H-orthonormal paths if periodic, and otherwise empty.


@kernel
def allocate_factor(chain: Chain) -> Factor:
    """Return storage for `factorise`."""
    cell_count = chain.innovation_precision.size
    rows = np.empty((3, cell_count))
    return Factor(
        np.empty((3, 3, cell_count if chain.order > 1 else 0)),
        rows[0],
        rows[1],
        rows[2],
        np.ones(3),
        np.empty((chain.order if chain.periodic else 0, 2, cell_count)),
    )


@inlined
def _sweep_information(chain: Chain, weights: Array, factor: Factor) -> float:
    """Fill the factor from the last cell to the first, and return u21 there.

    Each rotation merges two rows. j and k are its generalised cosine and sine, and
    `pivot` is the leading coefficient of the row that it eliminates.
    """
    order, steps, t = chain.order, chain.steps, factor.transition
    retention = factor.retention
    noise_variance = factor.noise_variance
    gain = factor.gain
    precision = chain.innovation_precision
    d0 = d1 = d2 = _FIXED_PRECISION if chain.periodic else _FREE_PRECISION
    u10 = u20 = u21 = 0.0
    for i in range(weights.size - 1, -1, -1):
        d_top = d0 if order == 1 else (d1 if order == 2 else d2)
        variance = 1.0 / (precision[i] + d_top)
        noise_variance[i] = variance
        retention[i], gain[i] = precision[i] * variance, d_top * variance
        d_top = d_top * precision[i] * variance
        if order == 1:
            d0 = d_top + weights[i]
            continue
        h1, coupling = steps[0, i], u10
        j1, k1 = 1.0, 0.0
        if order == 3:
            h2 = steps[1, i]
            pivot = 1.0 + h2 * u21
            coupling += h2 * (u21 * u10 - u20)
            d2 = d_top * pivot * pivot + d1 * h2 * h2
            inverse = 1.0 / d2
            j1, k1 = d_top * pivot * inverse, d1 * h2 * inverse
            u21 = j1 * (u21 + h1 * u20) + k1 * (1.0 + h1 * u10)
            u20 = j1 * u20 + k1 * u10
            d_top *= d1 * inverse
            t[0, 2, i], t[1, 2, i], t[2, 2, i] = 0.0, h2, pivot
        pivot = 1.0 + h1 * coupling
        d1 = d_top * pivot * pivot + d0 * h1 * h1
        inverse = 1.0 / d1
        j2, k2 = d_top * pivot * inverse, d0 * h1 * inverse
        u10 = j2 * coupling + k2
        d0 = d_top * (d0 * inverse) + weights[i]
        t[0, 0, i], t[0, 1, i] = j2, h1
        t[1, 0, i], t[1, 1, i] = -j1 * k2, j1 * pivot
        if order == 3:
            t[2, 0, i], t[2, 1, i] = k1 * k2, -k1 * pivot
        anchor = i - chain.anchor_index
        if 0 <= anchor <= 1:
            # Rotate the anchors' rows in. That changes r, and T absorbs the change.
            on_slope = chain.anchor_precisions[anchor, 0]
            on_curvature = chain.anchor_precisions[anchor, 1] if order == 3 else 0.0
            fraction = on_curvature / (d2 + on_curvature)
            m21, m20 = fraction * u21, fraction * u20
            old_u10 = u10
            for weight, b, a in ((d2 * fraction, u21, u20), (on_slope, 1.0, 0.0)):
                if weight == 0:  # Roundoff would couple a free cell to its neighbour.
                    continue
                merged = d1 + weight * b * b
                d0 += weight * (d1 / merged) * (a - b * u10) ** 2
                u10 = (d1 * u10 + weight * b * a) / merged
                d1 = merged
            d2 += on_curvature
            u21, u20 = u21 - m21, u20 - m20
            for row in range(order):
                t2 = t[row, 2, i] if order == 3 else 0.0
                t[row, 0, i] += t[row, 1, i] * (old_u10 - u10) + t2 * (m20 - m21 * u10)
                t[row, 1, i] += t2 * m21
    factor.start[0] = d0
    factor.start[1] = d1 if order > 1 else 1.0
    factor.start[2] = d2 if order > 2 else 1.0
    return u21


@nonallocating
def sweep_backward(
    order: int, factor: Factor, linear_term: Array, y1: float, y2: float, noise: Array
) -> tuple[float, float, float]:
    """Carry a linear term from the last cell to the first: the transpose of `forward`.

    (y1, y2) is the linear term in the final slope and curvature. Sets `noise` to its
    mean at each step, and returns the linear term in the first state.
    """
    t = factor.transition
    retention = factor.retention
    noise_variance = factor.noise_variance
    y0 = 0.0
    if order == 1:
        for i in range(linear_term.size - 1, -1, -1):
            noise[i] = noise_variance[i] * y0
            y0 = retention[i] * y0 + linear_term[i]
    elif order == 2:
        for i in range(linear_term.size - 1, -1, -1):
            noise[i] = noise_variance[i] * y1
            y1 *= retention[i]
            y0, y1 = (
                linear_term[i] + t[0, 0, i] * y0 + t[1, 0, i] * y1,
                t[0, 1, i] * y0 + t[1, 1, i] * y1,
            )
    else:
        for i in range(linear_term.size - 1, -1, -1):
            noise[i] = noise_variance[i] * y2
            y2 *= retention[i]
            y0, y1, y2 = (
                linear_term[i] + t[0, 0, i] * y0 + t[1, 0, i] * y1 + t[2, 0, i] * y2,
                t[0, 1, i] * y0 + t[1, 1, i] * y1 + t[2, 1, i] * y2,
                t[1, 2, i] * y1 + t[2, 2, i] * y2,
            )
    return y0, y1, y2


@nonallocating
def sweep_forward(
    order: int, factor: Factor, r0: float, r1: float, r2: float, path: Array
) -> None:
    """Run the posterior chain from the first state (r0, r1, r2), and fill `path`.

    On entry `path[1]` holds the noise, which the innovations overwrite.
    """
    t, retention, gain = factor.transition, factor.retention, factor.gain
    field, noise = path[0], path[1]
    if order == 1:
        for i in range(field.size):
            field[i] = r0
            r0, noise[i] = retention[i] * r0 + noise[i], noise[i] - gain[i] * r0
    elif order == 2:
        for i in range(field.size):
            field[i] = r0
            top = t[1, 0, i] * r0 + t[1, 1, i] * r1
            r0 = t[0, 0, i] * r0 + t[0, 1, i] * r1
            r1, noise[i] = retention[i] * top + noise[i], noise[i] - gain[i] * top
    else:
        for i in range(field.size):
            field[i] = r0
            top = t[2, 0, i] * r0 + t[2, 1, i] * r1 + t[2, 2, i] * r2
            r0, r1 = (
                t[0, 0, i] * r0 + t[0, 1, i] * r1,
                t[1, 0, i] * r0 + t[1, 1, i] * r1 + t[1, 2, i] * r2,
            )
            r2, noise[i] = retention[i] * top + noise[i], noise[i] - gain[i] * top


@nonallocating
def compute_roughness(chain: Chain, left: Array, right: Array) -> float:
    """Return left' K right, for two paths."""
    result = weighted_dot(left[1], right[1], chain.innovation_precision)
    if chain.periodic or chain.order == 1:
        return result
    for k in range(2):
        i = chain.anchor_index + k
        on_slope = chain.anchor_precisions[k, 0]
        on_curvature = chain.anchor_precisions[k, 1]
        if on_slope + on_curvature == 0:
            continue
        b_left = (left[0, i + 1] - left[0, i]) / chain.steps[0, i]
        b_right = (right[0, i + 1] - right[0, i]) / chain.steps[0, i]
        result += on_slope * b_left * b_right
        if chain.order == 3 and on_curvature > 0:
            c_left = (left[0, i + 2] - left[0, i + 1]) / chain.steps[0, i + 1] - b_left
            c_right = (right[0, i + 2] - right[0, i + 1]) / chain.steps[0, i + 1]
            c_right -= b_right
            result += on_curvature * c_left * c_right / chain.steps[1, i] ** 2
    return result


@nonallocating
def factorise(chain: Chain, weights: Array, factor: Factor) -> None:
    """Factor K + diag(weights) into `factor`."""
    u21 = _sweep_information(chain, weights, factor)
    order = chain.order
    for k in range(factor.basis.shape[0]):
        path = factor.basis[k]
        if k == 0:
            # A constant has no roughness, so only its correction needs solving for.
            sweep_backward(order, factor, weights, 0.0, 0.0, path[1])
            sweep_forward(order, factor, 0.0, 0.0, 0.0, path)
            for i in range(weights.size):
                path[0, i] -= 1.0
        else:
            r1, r2 = (1.0, 0.0) if k == 1 else (0.0, 1.0)
            for i in range(weights.size):
                path[0, i] = 0.0
            y1, y2 = _FIXED_PRECISION * r1, _FIXED_PRECISION * (r2 - u21 * r1)
            sweep_backward(order, factor, path[0], y1, y2, path[1])
            sweep_forward(order, factor, 0.0, r1, r2, path)
        for j in range(k + 1):  # Gram-Schmidt, in the inner product of H.
            other = factor.basis[j]
            product = compute_roughness(chain, path, other)
            product += weighted_dot(path[0], other[0], weights)
            if j < k:
                add_scaled(path[0], -product, other[0])
                add_scaled(path[1], -product, other[1])
            else:
                factor.start[k] = product
                scale = 1.0 / np.sqrt(product)
                for i in range(weights.size):
                    path[0, i] *= scale
                    path[1, i] *= scale


@nonallocating
def solve_path(chain: Chain, factor: Factor, linear_term: Array, path: Array) -> None:
    """Set `path` to H^-1 linear_term. `linear_term` may be `path[0]`."""
    y0, y1, y2 = sweep_backward(chain.order, factor, linear_term, 0.0, 0.0, path[1])
    start, basis = factor.start, factor.basis
    if not chain.periodic:
        r0, r1, r2 = y0 / start[0], y1 / start[1], y2 / start[2]
        sweep_forward(chain.order, factor, r0, r1, r2, path)
        return
    coefficients = (
        dot(basis[0, 0], linear_term),
        dot(basis[1, 0], linear_term) if chain.order > 1 else 0.0,
        dot(basis[2, 0], linear_term) if chain.order > 2 else 0.0,
    )
    sweep_forward(chain.order, factor, 0.0, 0.0, 0.0, path)
    for k in range(chain.order):
        add_scaled(path[0], coefficients[k], basis[k, 0])
        add_scaled(path[1], coefficients[k], basis[k, 1])


@nonallocating
def draw_path(chain: Chain, factor: Factor, noise: Array, path: Array) -> None:
    """Set `path` to A noise, where A is G by G and A A' = H^-1."""
    order, cell_count = chain.order, noise.size
    for i in range(cell_count - order):
        path[1, i] = np.sqrt(factor.noise_variance[i]) * noise[i + order]
    for i in range(cell_count - order, cell_count):
        path[1, i] = 0.0
    r0 = r1 = r2 = 0.0
    if not chain.periodic:
        r0 = noise[0] / np.sqrt(factor.start[0])
        r1 = noise[min(1, order - 1)] / np.sqrt(factor.start[1])
        r2 = noise[order - 1] / np.sqrt(factor.start[2])
    sweep_forward(order, factor, r0, r1, r2, path)
    for k in range(factor.basis.shape[0]):
        add_scaled(path[0], noise[k], factor.basis[k, 0])
        add_scaled(path[1], noise[k], factor.basis[k, 1])


@nonallocating
def compute_log_determinant(factor: Factor) -> float:
    """Return log det H, up to a term that depends on the prior alone."""
    start = np.log(factor.start[0]) + np.log(factor.start[1]) + np.log(factor.start[2])
    return start - log_product(factor.retention)


@inlined
def compute_log_normaliser(chain: Chain) -> float:
    """Return `compute_log_determinant` minus log(G det H / pdet K), a constant.

    With unit weight on one cell and none elsewhere, that ratio is 1. On an open chain
    only the cells around the anchors contribute.
    """
    if chain.order == 1 and not chain.periodic:
        return 0.0
    cell_count = chain.innovation_precision.size
    first = 0 if chain.periodic else max(chain.anchor_index, 0)
    cell_count = (
        cell_count if chain.periodic else min(cell_count - first, chain.order + 1)
    )
    steps = np.empty((2, cell_count if chain.order > 1 else 0))
    for k in range(2):
        assign(steps[k], chain.steps[k, first:])
    subchain = Chain(
        chain.order,
        chain.periodic,
        steps,
        chain.innovation_precision[first : first + cell_count],
        chain.anchor_index - first,
        chain.anchor_precisions,
    )
    weights = np.zeros(cell_count)
    weights[0] = 1.0
    factor = allocate_factor(subchain)
    factorise(subchain, weights, factor)
    return compute_log_determinant(factor)


@kernel
def compute_covariances(chain: Chain, factor: Factor) -> Array:
    """Return second moments under N(0, H^-1), as rows of a (5, G) array.

    Row 0 is the variance of the field. Row 1 is the leverage of each innovation,
    1 - precision Var(u): the fraction of it that the weights determine. Rows 2 to 4 are
    Cov(r_k, field) at each cell, without the periodic basis.
    """
    order, cell_count = chain.order, factor.retention.size
    t, precision = factor.transition, chain.innovation_precision
    result = np.empty((5, cell_count))
    # S is the covariance of r. Below, a, b and c are the rows of T S.
    s00 = s11 = s22 = s10 = s20 = s21 = 0.0
    if not chain.periodic:
        s00 = 1.0 / factor.start[0]
        s11 = 1.0 / factor.start[1]
        s22 = 1.0 / factor.start[2]
    for i in range(cell_count):
        result[0, i], result[2, i], result[3, i], result[4, i] = s00, s00, s10, s20
        retention = factor.retention[i]
        if order == 1:
            s_top = s00
            s00 = retention * retention * s_top + factor.noise_variance[i]
        elif order == 2:
            a0 = t[0, 0, i] * s00 + t[0, 1, i] * s10
            a1 = t[0, 0, i] * s10 + t[0, 1, i] * s11
            b0 = t[1, 0, i] * s00 + t[1, 1, i] * s10
            b1 = t[1, 0, i] * s10 + t[1, 1, i] * s11
            s_top = b0 * t[1, 0, i] + b1 * t[1, 1, i]
            s00 = a0 * t[0, 0, i] + a1 * t[0, 1, i]
            s10 = retention * (b0 * t[0, 0, i] + b1 * t[0, 1, i])
            s11 = retention * retention * s_top + factor.noise_variance[i]
        else:
            a0 = t[0, 0, i] * s00 + t[0, 1, i] * s10
            a1 = t[0, 0, i] * s10 + t[0, 1, i] * s11
            b0 = t[1, 0, i] * s00 + t[1, 1, i] * s10 + t[1, 2, i] * s20
            b1 = t[1, 0, i] * s10 + t[1, 1, i] * s11 + t[1, 2, i] * s21
            b2 = t[1, 0, i] * s20 + t[1, 1, i] * s21 + t[1, 2, i] * s22
            c0 = t[2, 0, i] * s00 + t[2, 1, i] * s10 + t[2, 2, i] * s20
            c1 = t[2, 0, i] * s10 + t[2, 1, i] * s11 + t[2, 2, i] * s21
            c2 = t[2, 0, i] * s20 + t[2, 1, i] * s21 + t[2, 2, i] * s22
            s_top = c0 * t[2, 0, i] + c1 * t[2, 1, i] + c2 * t[2, 2, i]
            s00 = a0 * t[0, 0, i] + a1 * t[0, 1, i]
            s10 = b0 * t[0, 0, i] + b1 * t[0, 1, i]
            s11 = b0 * t[1, 0, i] + b1 * t[1, 1, i] + b2 * t[1, 2, i]
            s20 = retention * (c0 * t[0, 0, i] + c1 * t[0, 1, i])
            s21 = retention * (c0 * t[1, 0, i] + c1 * t[1, 1, i] + c2 * t[1, 2, i])
            s22 = retention * retention * s_top + factor.noise_variance[i]
        result[1, i] = factor.gain[i] * (1.0 - precision[i] * factor.gain[i] * s_top)
    for k in range(factor.basis.shape[0]):
        for i in range(cell_count):
            result[0, i] += factor.basis[k, 0, i] ** 2
            result[1, i] -= precision[i] * factor.basis[k, 1, i] ** 2
    return result


@kernel
def draw_fields(chain: Chain, factor: Factor, noise: Array) -> None:
    """Turn each row of standard normal `noise` into a field from N(0, H^-1)."""
    path = np.empty((2, noise.shape[1]))
    for k in range(len(noise)):
        draw_path(chain, factor, noise[k], path)
        assign(noise[k], path[0])


@kernel
def solve_fields(chain: Chain, factor: Factor, linear_terms: Array) -> Array:
    """Multiply each row of `linear_terms` by H^-1 in place, and return the array."""
    path = np.empty((2, linear_terms.shape[1]))
    for k in range(len(linear_terms)):
        solve_path(chain, factor, linear_terms[k], path)
        assign(linear_terms[k], path[0])
    return linear_terms
