"""The log-linear pieces between the knots of `knots.py`: their values and masses.

As PyTensor expressions, these would take most of a model's compile time.

An `axis` holds whether the density is interpolated, whether it is periodic, the scales
of its two tails, and then its 2 G + 1 knots. A tail with the scale 0 is a bound.
"""

import numpy as np

from pmfield.kernels.compile import Array, kernel
from pmfield.kernels.density.curve import TAIL_POWER
from pmfield.kernels.pymc.knots import compute_mean_exp
from pmfield.kernels.pymc.lattice import count_rows, require_shape

_HEADER_SIZE = 4


@kernel
def _locate(axis: Array, u: float) -> tuple[int, float, float]:
    """Return the knot that starts u's piece, u's fraction of it, and that's slope."""
    knots = axis[_HEADER_SIZE:]
    if axis[1] and not knots[0] <= u <= knots[-1]:
        u -= np.floor(u - knots[0])
    piece, count = 0, knots.size - 1
    while count > 1:
        half = count // 2
        piece += half if knots[piece + half] <= u else 0
        count -= half
    if not axis[0]:  # The height is that of the cell's centre.
        return piece, 1.0 - piece % 2, 0.0
    if not knots[piece] <= u < knots[piece + 1]:
        return piece, 0.0 if u < knots[piece] else 1.0, 0.0
    slope = 1 / (knots[piece + 1] - knots[piece])
    return piece, (u - knots[piece]) * slope, slope


@kernel
def _compute_decay(axis: Array, u: float) -> tuple[float, float]:
    """Return the log density at u over that at the nearest knot, and its slope."""
    start, end = (0.0, 1.0) if axis[1] else (axis[_HEADER_SIZE], axis[-1])
    if start <= u <= end:
        return 0.0, 0.0
    excess, scale = (u - start, -axis[2]) if u < start else (u - end, axis[3])
    if scale == 0:
        return -np.inf * abs(excess), 0.0
    return -TAIL_POWER * np.log1p(excess / scale), -TAIL_POWER / (scale + excess)


@kernel
def _find_row_start(axis: Array, heights: Array, rows: Array, index: int) -> int:
    """Return the index in `heights` of a point's row. One row may serve all points."""
    width = axis.size - _HEADER_SIZE
    start = int(rows[min(index, rows.size - 1)]) * width
    require_shape(0 <= start <= heights.size - width)
    return start


@kernel
def interpolate_heights(
    axis: Array, heights: Array, rows: Array, u: Array, logs: Array
) -> None:
    """The log density at each point u, in its row of `heights`."""
    for i in range(u.size):
        piece, fraction, _ = _locate(axis, u[i])
        k = _find_row_start(axis, heights, rows, i) + piece
        logs[i] = heights[k] + fraction * (heights[k + 1] - heights[k])
        logs[i] += _compute_decay(axis, u[i])[0]


@kernel
def pull_back_interpolation(
    axis: Array,
    heights: Array,
    rows: Array,
    u: Array,
    logs_grad: Array,
    heights_grad: Array,
    u_grad: Array,
) -> None:
    require_shape(logs_grad.size == u.size)
    for i in range(u.size):
        piece, fraction, slope = _locate(axis, u[i])
        k = _find_row_start(axis, heights, rows, i) + piece
        heights_grad[k] += (1 - fraction) * logs_grad[i]
        heights_grad[k + 1] += fraction * logs_grad[i]
        slope *= heights[k + 1] - heights[k]
        u_grad[i] = logs_grad[i] * (slope + _compute_decay(axis, u[i])[1])


@kernel
def _split_piece(left: float, right: float) -> tuple[float, float, float]:
    """Return a piece's mean density, its centroid, and its rising triangle's weight."""
    mean, slope = compute_mean_exp(-abs(right - left))
    centroid = slope / mean if left > right else 1 - slope / mean
    return np.exp(max(left, right)) * mean, centroid, 1 / (1 + np.exp(left - right))


@kernel
def compute_triangle_masses(
    widths: Array, left: Array, right: Array, falling: Array, rising: Array
) -> None:
    """Divide the mass of each piece between two triangles, as its ends' densities."""
    require_shape(right.size == count_rows(left, widths.size) * widths.size)
    for i in range(left.size):
        mean, _, weight = _split_piece(left[i], right[i])
        mass = mean * widths[i % widths.size]
        falling[i], rising[i] = mass * (1 - weight), mass * weight


@kernel
def pull_back_triangle_masses(
    widths: Array,
    left: Array,
    right: Array,
    falling_grad: Array,
    rising_grad: Array,
    left_grad: Array,
    right_grad: Array,
) -> None:
    require_shape(left.size == right.size == falling_grad.size == rising_grad.size)
    for i in range(left.size):
        mean, centroid, weight = _split_piece(left[i], right[i])
        mass, difference = (
            mean * widths[i % widths.size],
            rising_grad[i] - falling_grad[i],
        )
        log_mass_grad = mass * (falling_grad[i] + weight * difference)
        ratio_grad = mass * difference * weight * (1 - weight)
        left_grad[i] = log_mass_grad * (1 - centroid) - ratio_grad
        right_grad[i] = log_mass_grad * centroid + ratio_grad
