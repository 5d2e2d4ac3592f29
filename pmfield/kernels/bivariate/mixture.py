"""EM for mixtures of bivariate normals, which may be truncated to a rectangle.

A normal is a row (mass, mean x, mean y, sd of x, slope of y on x, sd of y given x).
"""

import math

import numpy as np

from pmfield.kernels.compile import Array, kernel, reduction
from pmfield.kernels.vector import assign, dot, exponentiate, sum_values, take_logs

_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(16)


@kernel
def fill_log_densities(normals: Array, points: Array, logs: Array) -> None:
    """Set `logs` (K, n) to the log of each normal's mass times its density."""
    x, y = points[0], points[1]
    for k in range(normals.shape[0]):
        mass, mean_x, mean_y, sd_x, slope, sd_y = normals[k]
        log_peak, row = np.log(mass / (2 * np.pi * sd_x * sd_y)), logs[k]
        inverse_sd_x, inverse_sd_y = 1 / sd_x, 1 / sd_y
        for i in range(x.size):
            u = (x[i] - mean_x) * inverse_sd_x
            v = (y[i] - mean_y - slope * (x[i] - mean_x)) * inverse_sd_y
            row[i] = log_peak - (u * u + v * v) / 2


@kernel
def compute_responsibilities(
    normals: Array, points: Array, responsibilities: Array
) -> Array:
    """Return the log density at points (2, n), and fill `responsibilities` (K, n)."""
    size = points.shape[1]
    peaks, sums = np.full(size, -np.inf), np.zeros(size)
    fill_log_densities(normals, points, responsibilities)
    for k in range(normals.shape[0]):
        row = responsibilities[k]
        for i in range(size):
            peaks[i] = row[i] if row[i] > peaks[i] else peaks[i]
    for k in range(normals.shape[0]):
        row = responsibilities[k]
        for i in range(size):
            row[i] = row[i] - peaks[i] if row[i] - peaks[i] > -200.0 else -200.0
        exponentiate(row)
        for i in range(size):
            sums[i] += row[i]
    for i in range(size):
        sums[i] = 1 / sums[i]
    for k in range(normals.shape[0]):
        row = responsibilities[k]
        for i in range(size):
            row[i] *= sums[i]
    take_logs(sums)
    for i in range(size):
        peaks[i] -= sums[i]
    return peaks


@reduction
def sum_observed_moments(
    normal: Array, points: Array, weights: Array, responsibilities: Array
) -> Array:
    """Return the sums of 1, u, v, u², uv and v², weighted by the responsibilities.

    Here u and v are the normal's own whitened coordinates, which keep the precision of
    a thin ridge.
    """
    x, y = points[0], points[1]
    _, mean_x, mean_y, sd_x, slope, sd_y = normal
    inverse_sd_x, inverse_sd_y = 1 / sd_x, 1 / sd_y
    count = su = sv = suu = suv = svv = 0.0
    for i in range(x.size):
        w, u = weights[i] * responsibilities[i], (x[i] - mean_x) * inverse_sd_x
        v = (y[i] - mean_y - slope * (x[i] - mean_x)) * inverse_sd_y
        count += w
        su += w * u
        sv += w * v
        suu += w * u * u
        suv += w * u * v
        svv += w * v * v
    return np.array([count + 1e-100, su, sv, suu, suv, svv])


@reduction
def _compute_typical_weight(weights: Array, responsibilities: Array) -> float:
    """Return the size-biased mean weight of the points that belong to a normal."""
    mass = square = 1e-100
    for i in range(weights.size):
        mass += weights[i] * responsibilities[i]
        square += weights[i] * weights[i] * responsibilities[i]
    return square / mass


@kernel
def integrate_moments(normal: Array, bounds: Array) -> Array:
    """Return the integrals of 1, u, v, u², uv and v² within `bounds` (2, 2)."""
    _, mean_x, mean_y, sd_x, slope, sd_y = normal
    left = max((bounds[0, 0] - mean_x) / sd_x, -5.0)
    right = min((bounds[0, 1] - mean_x) / sd_x, 5.0)
    radius = 5 * math.hypot(slope * sd_x, sd_y)
    is_untruncated = bounds[1, 0] < mean_y - radius and mean_y + radius < bounds[1, 1]
    if is_untruncated and right - left == 10:
        return np.array([1.0, 0.0, 0.0, 1.0, 0.0, 1.0])
    sums, half_width = np.zeros(6), max(right - left, 0.0) / 2
    for k in range(_NODES.size):
        u = left + half_width * (1 + _NODES[k])
        w = half_width * _WEIGHTS[k] * math.exp(-u * u / 2) / math.sqrt(2 * math.pi)
        conditional_mean = mean_y + slope * sd_x * u
        a = min(max((bounds[1, 0] - conditional_mean) / sd_y, -30.0), 30.0)
        b = min(max((bounds[1, 1] - conditional_mean) / sd_y, -30.0), 30.0)
        mass = (math.erf(b / math.sqrt(2)) - math.erf(a / math.sqrt(2))) / 2
        density_a = math.exp(-a * a / 2) / math.sqrt(2 * math.pi)
        density_b = math.exp(-b * b / 2) / math.sqrt(2 * math.pi)
        sums[0] += w * mass
        sums[1] += w * mass * u
        sums[2] += w * (density_a - density_b)
        sums[3] += w * mass * u * u
        sums[4] += w * (density_a - density_b) * u
        sums[5] += w * (mass + a * density_a - b * density_b)
    return sums


@kernel
def update_normal(normal: Array, sums: Array, prior: Array) -> None:
    """The M step: match `normal` to the six `sums`, in place. Its mass becomes a count.

    `prior` is laid out as a normal. It adds that many pseudo-observations, with that
    covariance about the normal's own mean.
    """
    _, _, _, sd_x, slope, sd_y = normal
    count, prior_count = sums[0], prior[0]
    u, v = sums[1] / count, sums[2] / count
    x_ratio, y_ratio = prior[3] / sd_x, prior[5] / sd_y
    shear = (prior[4] - slope) * prior[3] / sd_y
    uu = max(sums[3] - count * u * u, 0.0) + prior_count * x_ratio * x_ratio
    uv = sums[4] - count * u * v + prior_count * x_ratio * shear
    vv = sums[5] - count * v * v + prior_count * shear * shear
    normal[0] = count
    normal[1] += sd_x * u
    normal[2] += sd_y * v + slope * sd_x * u
    normal[3] *= np.sqrt(uu / (count + prior_count))
    normal[4] += uv / uu * sd_y / sd_x
    normal[5] *= np.sqrt(
        (max(vv - uv * uv / uu, 0.0) + prior_count * y_ratio**2) / (count + prior_count)
    )


@kernel
def run_em(
    normals: Array,
    points: Array,
    weights: Array,
    bounds: Array,
    prior: Array,
    min_sds: Array,
    max_iterations: int,
    tolerance: float,
) -> float:
    """Run EM in place until a step gains under `tolerance`. Return the log likelihood.

    The points outside `bounds` count as missing data. A normal with few points would be
    thin by chance, so each is shrunk towards the shape of `prior`, at its own size.
    `min_sds` (2,) are added in quadrature to each normal's sds.
    """
    count, size = normals.shape[0], sum_values(weights)
    responsibilities = np.empty((count, weights.size))
    truncated_moments = np.empty((count, 6))
    previous, scaled_prior = -np.inf, prior.copy()
    for step in range(max_iterations + 1):
        area = 1e-300
        for k in range(count):
            assign(truncated_moments[k], integrate_moments(normals[k], bounds))
            area += normals[k, 0] * truncated_moments[k, 0]
        log_likelihood = dot(
            compute_responsibilities(normals, points, responsibilities), weights
        ) - size * np.log(area)
        if step == max_iterations or abs(log_likelihood - previous) < tolerance:
            break
        previous, mass = log_likelihood, 0.0
        for k in range(count):
            sums = sum_observed_moments(
                normals[k], points, weights, responsibilities[k]
            )
            # A normal must not collapse onto a few points, however heavy they are.
            typical_weight = _compute_typical_weight(weights, responsibilities[k])
            min_area = 2.0 / (1 + sums[0] / max(typical_weight, 1.0)) ** 2.5
            relative_area = normals[k, 3] * normals[k, 5] / (prior[3] * prior[5])
            scale = np.sqrt(relative_area + min_area)
            scaled_prior[0], scaled_prior[3], scaled_prior[5] = (
                max(typical_weight, 1.0),
                scale * prior[3],
                scale * prior[5],
            )
            x_ratio, y_ratio = min_sds[0] / normals[k, 3], min_sds[1] / normals[k, 5]
            shear = min_sds[0] * normals[k, 4] / normals[k, 5]
            sums[3] += sums[0] * x_ratio * x_ratio
            sums[4] -= sums[0] * x_ratio * shear
            sums[5] += sums[0] * (y_ratio * y_ratio + shear * shear)
            for j in range(6):
                untruncated_moment = 1.0 if j == 0 or j == 3 or j == 5 else 0.0
                sums[j] += (
                    size
                    * normals[k, 0]
                    / area
                    * (untruncated_moment - truncated_moments[k, j])
                )
            sums[0] = max(sums[0], 1e-100)
            update_normal(normals[k], sums, scaled_prior)
            mass += normals[k, 0]
        for k in range(count):
            normals[k, 0] /= mass
    return log_likelihood


@reduction
def compute_insertion_gains(
    proposals: Array, inverse_density: Array, weights: Array
) -> Array:
    """Return the best mass and its gain for each row of `proposals` (c, n), as (2, c).

    The mixture becomes (1 - mass) × its density + mass × the proposal. The gain is a
    lower bound on the rise of the log likelihood, from log t >= 2 (t - 1) / (t + 1).
    """
    result, size = np.zeros((2, proposals.shape[0])), weights.sum()
    for c in range(proposals.shape[0]):
        for mass in (0.01, 0.04, 0.15):
            gain, odds = 0.0, mass / (1 - mass)
            for i in range(weights.size):
                rise = odds * proposals[c, i] * inverse_density[i]
                root = np.sqrt(1 + rise)
                gain += weights[i] * 4 * (root - 1) / (root + 1)
            gain += size * np.log1p(-mass)
            if mass == 0.01 or gain > result[1, c]:
                result[0, c], result[1, c] = mass, gain
            if gain <= 0 or gain < result[1, c]:
                break  # It is concave in the mass, so it would only fall further.
    return result
