"""Coordinates for latent values: the normal scores of their conditional posteriors.

Value i has a density proportional to exp(prior(x) + site_i(x - shift_i)). The prior is
linear between `knots`, where it has the `heights`. Both have one row, or one for each
value. The site approximates the value's log likelihood, and is linear between knots of
its own. The value at the coordinate z is the quantile Phi(z) of that density.

The `table` has a header with the numbers of sites, of their knots and of conditioning
values. Then each site has its knots, its logs and the likelihood's slopes there, and
the slopes of its shift in the conditioning values.
"""

import math
from typing import NamedTuple

import numpy as np

from pmfield.kernels.compile import Array, kernel
from pmfield.kernels.pymc.lattice import count_rows, require_shape
from pmfield.kernels.pymc.preconditioner import take_matrix
from pmfield.kernels.vector import add_scaled, dot, exponentiate, sum_values

_HEADER_SIZE = 3
_MAX_SCORE = 35.0  # The normal tail underflows soon after this.
_MIN_DIFFERENCE = 1e-4  # Of the logs at the ends of a piece. Below it, use a series.
_LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)


class Factors(NamedTuple):
    """The priors and the sites of all the values."""

    knots: Array
    heights: Array
    knot_count: int
    sites: Array  # A row of `table` for each site.
    site_knot_count: int
    conditioning: Array


class Product(NamedTuple):
    """The product of a prior and a site, on the union of their knots."""

    points: Array
    logs: Array
    densities: Array  # exp(logs - their maximum)
    masses: Array  # Of the piece that starts at each point.
    prior_pieces: np.ndarray  # The piece of the prior that holds that piece.
    site_slopes: Array


def pack_sites(sites: Array, coupling: Array) -> Array:
    """Return the table of (3, N, J) knots, logs and slopes, and (N, P) `coupling`."""
    header = *sites.shape[1:], coupling.shape[1]
    return np.r_[header, np.c_[*sites, coupling].ravel()]


@kernel
def _unpack_factors(
    table: Array, conditioning: Array, knot_count: Array, knots: Array, heights: Array
) -> tuple[Factors, Product]:
    """Return the kernels' shared inputs, and room for the product of one value."""
    require_shape(table.size > _HEADER_SIZE and table[2] <= conditioning.size)
    width, count = int(knot_count[0]), int(table[1])
    sites = take_matrix(table[_HEADER_SIZE:], int(table[0]), 3 * count + int(table[2]))
    rows, pieces = np.empty((5, width + count)), np.empty(width + count, np.intp)
    return (
        Factors(knots, heights, width, sites[0], count, conditioning),
        Product(rows[0], rows[1], rows[2], rows[3], pieces, rows[4]),
    )


@kernel
def _get_row(values: Array, width: int, index: int) -> Array:
    return values[index % count_rows(values, width) * width :][:width]


@kernel
def _select_factors(factors: Factors, index: int) -> tuple[Array, Array, Array, float]:
    """Return the knots, the heights, the site and the shift of one value."""
    site = factors.sites[index % len(factors.sites)]
    return (
        _get_row(factors.knots, factors.knot_count, index),
        _get_row(factors.heights, factors.knot_count, index),
        site,
        dot(site[3 * factors.site_knot_count :], factors.conditioning),
    )


@kernel
def _multiply(factors: Factors, index: int, out: Product) -> tuple[int, float]:
    """Fill `out`. Return the number of its pieces, and the maximum of its logs."""
    knots, heights, site, shift = _select_factors(factors, index)
    count = factors.site_knot_count
    points, logs, densities, masses = out.points, out.logs, out.densities, out.masses
    k = j = size = 0
    x, maximum = knots[0], -np.inf
    while j + 2 < count and site[j + 1] + shift <= x:
        j += 1
    slope = (heights[1] - heights[0]) / (knots[1] - knots[0])
    site_slope = (site[count + j + 1] - site[count + j]) / (site[j + 1] - site[j])
    while True:
        # Interpolating from the inner knot avoids cancellation in a long outer piece.
        near, site_near = max(k, 1), max(j, 1)
        logs[size] = heights[near] + slope * (x - knots[near]) + site[count + site_near]
        logs[size] += site_slope * (x - shift - site[site_near])
        maximum = max(maximum, logs[size])
        points[size], out.prior_pieces[size], out.site_slopes[size] = x, k, site_slope
        if not x < knots[-1]:
            break
        size += 1
        if j + 2 < count and site[j + 1] + shift < knots[k + 1]:
            j += 1
            x = site[j] + shift
            site_slope = (site[count + j + 1] - site[count + j]) / (
                site[j + 1] - site[j]
            )
        else:
            x = knots[k + 1]
            if k + 2 < knots.size:
                k += 1
                slope = (heights[k + 1] - heights[k]) / (
                    knots[k + 1] - knots[k] + 1e-300
                )
    for m in range(size + 1):
        densities[m] = logs[m] - maximum
    exponentiate(densities[: size + 1])
    for m in range(size):
        difference = logs[m + 1] - logs[m]
        exact = (densities[m + 1] - densities[m]) / difference
        series = (densities[m + 1] + densities[m]) / 2 * (1 - difference**2 / 12)
        mean = exact if abs(difference) > _MIN_DIFFERENCE else series
        masses[m] = mean * (points[m + 1] - points[m])
    return size, maximum


@kernel
def _integrate_piece(
    width: float, difference: float, start: float, end: float
) -> float:
    """Return the mass of a piece, from its densities and the log of their ratio."""
    if abs(difference) > _MIN_DIFFERENCE:
        return width * (end - start) / difference
    return width * (start + end) / 2


@kernel
def _find_quantile(
    product: Product, size: int, total: float, z: float
) -> tuple[int, float]:
    """Return the piece that holds the quantile at the score z, and its fraction."""
    # Counting from the nearer end keeps small tail probabilities accurate.
    remaining = total * 0.5 * math.erfc(min(abs(z), _MAX_SCORE) / math.sqrt(2))
    m, step = (0, 1) if z < 0 else (size - 1, -1)
    while 0 <= m + step < size and product.masses[m] <= remaining:
        remaining -= product.masses[m]
        m += step
    difference = step * (product.logs[m + 1] - product.logs[m])
    share = min(remaining / product.masses[m], 1.0)
    fraction = share
    if difference > 1:
        fraction = 1 + np.log(share + (1 - share) * np.exp(-difference)) / difference
    elif difference != 0:
        fraction = np.log1p(share * np.expm1(difference)) / difference
    return m, fraction if z < 0 else 1 - fraction


@kernel
def _interpolate(values: Array, m: int, fraction: float) -> float:
    return values[m] * (1 - fraction) + values[m + 1] * fraction


@kernel
def compute_latent_values(
    table: Array,
    conditioning: Array,
    knot_count: Array,
    knots: Array,
    heights: Array,
    z: Array,
    values: Array,
    log_jacobians: Array,
    log_totals: Array,
) -> None:
    """The values, the log Jacobians, and the log integrals of the products."""
    factors, product = _unpack_factors(table, conditioning, knot_count, knots, heights)
    for i in range(z.size):
        size, maximum = _multiply(factors, i, product)
        if not (size and abs(z[i]) < _MAX_SCORE):
            values[i], log_jacobians[i], log_totals[i] = (
                product.points[0],
                -np.inf,
                np.nan,
            )
            continue
        total = sum_values(product.masses[:size])
        m, fraction = _find_quantile(product, size, total, z[i])
        values[i] = _interpolate(product.points, m, fraction)
        log_totals[i] = maximum + np.log(total)
        log_jacobians[i] = log_totals[i] - _interpolate(product.logs, m, fraction)
        log_jacobians[i] -= z[i] ** 2 / 2 + _LOG_SQRT_2PI


@kernel
def _compute_moment(
    width: float, difference: float, end_density: float, mass: float
) -> float:
    """Return the first moment of a piece about its start."""
    if abs(difference) > _MIN_DIFFERENCE:
        return width * (width * end_density - mass) / difference
    return width * mass * (0.5 + difference / 12)


@kernel
def _interpolate_slope(site: Array, count: int, x: float, chord_slope: float) -> float:
    """Return the likelihood's own slope at x, or that of the site in an outer piece."""
    for j in range(1, count - 2):
        if site[j] <= x < site[j + 1]:
            fraction = (x - site[j]) / (site[j + 1] - site[j])
            return _interpolate(site, 2 * count + j, fraction)
    return chord_slope


@kernel
def pull_back_latent_values(
    table: Array,
    conditioning: Array,
    knot_count: Array,
    knots: Array,
    heights: Array,
    z: Array,
    values_grad: Array,
    log_jacobians_grad: Array,
    log_totals_grad: Array,
    conditioning_grad: Array,
    knots_grad: Array,
    heights_grad: Array,
    z_grad: Array,
) -> None:
    """The gradients are exact, except that the Jacobian's omits the site's kinks.

    Those only cancel an error of a few hundredths of a nat. But their slopes would act
    as noise in each leapfrog step, and so shorten the steps as the values multiply.
    """
    factors, product = _unpack_factors(table, conditioning, knot_count, knots, heights)
    points, logs, densities, masses, prior_pieces, site_slopes = product
    width, count = factors.knot_count, factors.site_knot_count
    # For each piece of the prior, the integrals of the product's gradient and of that
    # gradient times the distance from the piece's start.
    integrals = np.empty((2, width))
    for i in range(z.size):
        row_knots, row_heights, site, shift = _select_factors(factors, i)
        size, maximum = _multiply(factors, i, product)
        if not (size and abs(z[i]) < _MAX_SCORE):
            continue
        total = sum_values(masses[:size])
        split, fraction = _find_quantile(product, size, total, z[i])
        x, log_density = (
            _interpolate(points, split, fraction),
            _interpolate(logs, split, fraction),
        )
        density = np.exp(log_density - maximum)
        k = prior_pieces[split]
        site_slope = _interpolate_slope(site, count, x - shift, site_slopes[split])
        slope = (row_heights[k + 1] - row_heights[k]) / (
            row_knots[k + 1] - row_knots[k]
        )
        x_grad = values_grad[i] - log_jacobians_grad[i] * (slope + site_slope)
        z_grad[i] = x_grad * total / density * np.exp(-(z[i] ** 2) / 2 - _LOG_SQRT_2PI)
        z_grad[i] -= log_jacobians_grad[i] * z[i]

        # The gradients in the masses below x and above it.
        total_grad = (log_jacobians_grad[i] + log_totals_grad[i]) / total
        scaled_grad = 0.5 * x_grad / density
        below_grad = total_grad - scaled_grad * math.erfc(z[i] / math.sqrt(2))
        above_grad = total_grad + scaled_grad * math.erfc(-z[i] / math.sqrt(2))
        integrals.fill(0.0)
        integrals[0, k] = -log_jacobians_grad[i]
        integrals[1, k] = -log_jacobians_grad[i] * (x - row_knots[k])
        shift_grad = log_jacobians_grad[i] * site_slope
        for step in range(size + 1):  # The piece that holds x takes two steps.
            m = step if step <= split else step - 1
            start, end = points[m], points[m + 1]
            difference, end_density, mass = (
                logs[m + 1] - logs[m],
                densities[m + 1],
                masses[m],
            )
            if step == split:
                end, end_density, difference = x, density, log_density - logs[m]
                mass = _integrate_piece(end - start, difference, densities[m], density)
            elif m == split:
                start, difference = x, logs[m + 1] - log_density
                mass = _integrate_piece(end - start, difference, density, end_density)
            mass_grad = below_grad if step <= split else above_grad
            moment = _compute_moment(end - start, difference, end_density, mass)
            k = prior_pieces[m]
            integrals[0, k] += mass_grad * mass
            integrals[1, k] += mass_grad * (moment + mass * (start - row_knots[k]))
            shift_grad -= mass_grad * mass * site_slopes[m]

        row_knots_grad = _get_row(knots_grad, width, i)
        row_heights_grad = _get_row(heights_grad, width, i)
        for k in range(width - 1):
            inverse_width = 1 / (row_knots[k + 1] - row_knots[k] + 1e-300)
            right_grad = integrals[1, k] * inverse_width
            left_grad = integrals[0, k] - right_grad
            slope = (row_heights[k + 1] - row_heights[k]) * inverse_width
            row_heights_grad[k] += left_grad
            row_heights_grad[k + 1] += right_grad
            row_knots_grad[k] -= slope * left_grad
            row_knots_grad[k + 1] -= slope * right_grad
        row_knots_grad[0] -= below_grad * densities[0]
        row_knots_grad[-1] += above_grad * densities[size]
        coupling = site[3 * count :]
        add_scaled(conditioning_grad[: coupling.size], shift_grad, coupling)


@kernel
def compute_latent_tails(
    table: Array,
    conditioning: Array,
    knot_count: Array,
    knots: Array,
    heights: Array,
    values: Array,
    below: Array,
    above: Array,
) -> None:
    """The probabilities below and above each value, which give its coordinate."""
    factors, product = _unpack_factors(table, conditioning, knot_count, knots, heights)
    points, logs, densities, masses, _, _ = product
    for i in range(values.size):
        size, maximum = _multiply(factors, i, product)
        x, m = values[i], 0
        while m + 1 < size and points[m + 1] < x:
            m += 1
        log_density = _interpolate(
            logs, m, (x - points[m]) / (points[m + 1] - points[m])
        )
        density, total = np.exp(log_density - maximum), sum_values(masses[:size])
        below[i] = sum_values(masses[:m]) + _integrate_piece(
            x - points[m], log_density - logs[m], densities[m], density
        )
        above[i] = sum_values(masses[m + 1 : size]) + _integrate_piece(
            points[m + 1] - x, logs[m + 1] - log_density, density, densities[m + 1]
        )
        below[i], above[i] = below[i] / total, above[i] / total
