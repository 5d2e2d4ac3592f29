"""A density that is log-linear between knots, with power-law tails beyond them."""

import numpy as np
from numpy.typing import NDArray

from pmfield.kernels.compile import Array, kernel, short_kernel
from pmfield.kernels.vector import dot, exponentiate, sum_values

# A tail is Q_end (1 + distance / scale) ** -TAIL_POWER. Its log is finite for every
# float, and it has moments up to the tenth.
TAIL_POWER = 12.0
_BLOCK_SIZE = 512  # Values searched together, which fit in the L1 cache.
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(12)
_NODES, _WEIGHTS = (_NODES + 1) / 2, _WEIGHTS / 2
_MAX_LOG_RANGE = 20.0  # A cell is integrated over this many nats from its higher end.


@kernel
def locate_cells(edges: Array, values: Array) -> NDArray[np.uint32]:
    """Return the last cell that starts at or below each value.

    The bisections of a block of values advance together, so no branch is mispredicted.
    """
    result = np.zeros(values.size, np.uint32)
    for start in range(0, values.size, _BLOCK_SIZE):
        first = result[start : start + _BLOCK_SIZE]
        block = values[start : start + _BLOCK_SIZE]
        size = edges.size - 1
        while size > 1:
            half = np.uint32(size >> 1)
            for k in range(block.size):
                first[k] += half * (edges[first[k] + half] <= block[k])
            size -= size >> 1
    return result


@kernel
def _compute_log1p_ratio(distance: float, scale: float) -> float:
    """Return log(1 + distance / scale), without overflow. At a bound, scale is 0."""
    if distance < scale:
        return np.log1p(distance / scale)
    return np.log(distance) - np.log(scale) + np.log1p(scale / distance)


@kernel
def _integrate_cell(width: float, start: float, change: float) -> float:
    """Integrate a density whose log goes from `start` to `start + change`."""
    log_range = max(abs(change), 1e-300)
    max_height = np.exp(start + max(change, 0.0))
    return width * max_height * (-np.expm1(-log_range) / log_range)


@short_kernel
def compute_piece_masses(
    knots: Array, logs: Array, tails: Array
) -> tuple[Array, float]:
    """Return the probabilities of the tails and the cells, in order, and the log area.

    Here and below, `tails` holds the scales of the lower and the upper tail.
    """
    masses = np.empty(knots.size + 1)
    max_log = -np.inf
    for i in range(knots.size):
        max_log = max(max_log, logs[i])
    masses[0] = np.exp(logs[0] - max_log) * tails[0] / (TAIL_POWER - 1)
    masses[-1] = np.exp(logs[-1] - max_log) * tails[1] / (TAIL_POWER - 1)
    for i in range(knots.size - 1):
        width, change = knots[i + 1] - knots[i], logs[i + 1] - logs[i]
        masses[i + 1] = _integrate_cell(width, logs[i] - max_log, change)
    area = sum_values(masses)
    for i in range(masses.size):
        masses[i] /= area
    return masses, max_log + np.log(area)


@kernel
def build_quadrature_rule(
    knots: Array, logs: Array, tails: Array, masses: Array
) -> tuple[Array, Array]:
    """Return Gauss-Legendre nodes in each piece, and weights that sum to its mass."""
    size, last = _NODES.size, knots.size
    x, weights = np.empty((last + 1) * size), np.empty((last + 1) * size)
    for k in range(size):
        # In a tail, the variable of integration is 1 / (1 + distance / scale).
        distance = 1 / _NODES[k] - 1
        end = last * size + k
        x[k], x[end] = knots[0] - tails[0] * distance, knots[-1] + tails[1] * distance
        weights[k] = weights[end] = (TAIL_POWER - 2) * np.log(_NODES[k])
    for i in range(1, last):
        change, width = logs[i] - logs[i - 1], knots[i] - knots[i - 1]
        width /= max(abs(change) / _MAX_LOG_RANGE, 1.0)
        signed_width = -width if change > 0 else width
        higher_end = knots[i] if change > 0 else knots[i - 1]
        for k in range(size):
            x[i * size + k] = higher_end + signed_width * _NODES[k]
            weights[i * size + k] = -min(abs(change), _MAX_LOG_RANGE) * _NODES[k]
    exponentiate(weights)
    for i in range(last + 1):
        piece = weights[i * size : (i + 1) * size]
        scale = masses[i] / dot(piece, _WEIGHTS)
        for k in range(size):
            piece[k] *= scale * _WEIGHTS[k]
    return x, weights


@kernel
def compute_log_density(knots: Array, logs: Array, tails: Array, x: Array) -> Array:
    result, cells = np.empty(x.size), locate_cells(knots, x)
    for k in range(x.size):
        if x[k] < knots[0]:
            log_ratio = _compute_log1p_ratio(knots[0] - x[k], tails[0])
            result[k] = logs[0] - TAIL_POWER * log_ratio
        elif x[k] > knots[-1]:
            log_ratio = _compute_log1p_ratio(x[k] - knots[-1], tails[1])
            result[k] = logs[-1] - TAIL_POWER * log_ratio
        else:
            i = cells[k]
            fraction = (x[k] - knots[i]) / (knots[i + 1] - knots[i])
            result[k] = logs[i] + fraction * (logs[i + 1] - logs[i])
    return result


@kernel
def compute_cdf(
    knots: Array, logs: Array, tails: Array, knot_cdf: Array, x: Array
) -> Array:
    """Return the cdf at `x`, given its values `knot_cdf` at the knots."""
    result, cells = np.empty(x.size), locate_cells(knots, x)
    for k in range(x.size):
        if x[k] < knots[0]:
            log_ratio = _compute_log1p_ratio(knots[0] - x[k], tails[0])
            result[k] = knot_cdf[0] * np.exp((1 - TAIL_POWER) * log_ratio)
        elif x[k] >= knots[-1]:
            distance = x[k] - knots[-1]
            log_ratio = _compute_log1p_ratio(distance, tails[1]) if tails[1] else 0.0
            result[k] = 1 - (1 - knot_cdf[-1]) * np.exp((1 - TAIL_POWER) * log_ratio)
        else:
            i = cells[k]
            width = x[k] - knots[i]
            change = width / (knots[i + 1] - knots[i]) * (logs[i + 1] - logs[i])
            value = knot_cdf[i] + _integrate_cell(width, logs[i], change)
            result[k] = knot_cdf[i + 1] if value > knot_cdf[i + 1] else value
    return result


@kernel
def compute_quantiles(
    knots: Array, logs: Array, tails: Array, knot_cdf: Array, u: Array
) -> Array:
    """Return the inverse of `compute_cdf` at `u`, and NaN outside [0, 1]."""
    result, relative_drops = np.empty(u.size), np.empty(knots.size - 1)
    cells = locate_cells(knot_cdf, u)
    for i in range(relative_drops.size):
        relative_drops[i] = np.expm1(-max(abs(logs[i + 1] - logs[i]), 1e-100))
    for k in range(u.size):
        if not 0 <= u[k] <= 1:
            result[k] = np.nan
        elif u[k] <= knot_cdf[0]:
            ratio = knot_cdf[0] / u[k] if u[k] else np.inf
            distance = np.expm1(np.log(ratio) / (TAIL_POWER - 1))
            result[k] = knots[0] - (tails[0] * distance if tails[0] else 0.0)
        elif u[k] >= knot_cdf[-1]:
            ratio = (1 - knot_cdf[-1]) / (1 - u[k]) if u[k] < 1 else np.inf
            distance = np.expm1(np.log(ratio) / (TAIL_POWER - 1))
            result[k] = knots[-1] + (tails[1] * distance if tails[1] else 0.0)
        else:
            i = int(cells[k])
            change, mass = logs[i + 1] - logs[i], knot_cdf[i + 1] - knot_cdf[i]
            # Measure from the cell's higher end, so that nothing overflows.
            top, bottom = (i + 1, i) if change > 0 else (i, i + 1)
            mass_fraction = abs(u[k] - knot_cdf[top]) / mass
            log_drop = -np.log1p(mass_fraction * relative_drops[i])
            fraction = min(log_drop / max(abs(change), 1e-100), 1.0)
            result[k] = knots[top] + fraction * (knots[bottom] - knots[top])
    return result
