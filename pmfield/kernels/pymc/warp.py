"""An increasing quadratic spline from the sampler's coordinate to log ell.

The flat `table` has four rows, with a column for each piece: its start, and the value,
slope and curvature there. The first piece also serves everything below it.
"""

import numpy as np

from pmfield.kernels.compile import Array, kernel
from pmfield.kernels.pymc.lattice import count_rows, require_shape


@kernel
def _find_piece(
    table: Array, row: int, value: float
) -> tuple[float, float, float, float]:
    """The column whose piece holds `value`, looked up in one row."""
    piece_count = count_rows(table, 4)
    k = 0
    require_shape(piece_count > 0)
    while k + 1 < piece_count and table[row * piece_count + k + 1] <= value:
        k += 1
    return (
        table[k],
        table[piece_count + k],
        table[2 * piece_count + k],
        table[3 * piece_count + k],
    )


@kernel
def unwarp_scale(
    table: Array, coordinates: Array, ells: Array, log_jacobians: Array
) -> None:
    for i in range(coordinates.size):
        start, value, slope, curvature = _find_piece(table, 0, coordinates[i])
        offset = coordinates[i] - start
        log_ell = value + offset * (slope + curvature * offset / 2)
        ells[i] = np.exp(log_ell)
        log_jacobians[i] = log_ell + np.log(slope + curvature * offset)


@kernel
def pull_back_unwarp(
    table: Array,
    coordinates: Array,
    ells: Array,
    ells_grad: Array,
    log_jacobians_grad: Array,
    coordinates_grad: Array,
) -> None:
    require_shape(
        ells_grad.size == log_jacobians_grad.size == ells.size == coordinates.size
    )
    for i in range(coordinates.size):
        start, _, slope, curvature = _find_piece(table, 0, coordinates[i])
        slope += curvature * (coordinates[i] - start)
        coordinates_grad[i] = ells_grad[i] * ells[i] * slope
        coordinates_grad[i] += log_jacobians_grad[i] * (slope + curvature / slope)


@kernel
def warp_scale(table: Array, ells: Array, coordinates: Array) -> None:
    """The inverse of `unwarp_scale`."""
    for i in range(ells.size):
        start, value, slope, curvature = _find_piece(table, 1, np.log(ells[i]))
        value_offset = np.log(ells[i]) - value
        root = np.sqrt(slope**2 + 2 * curvature * value_offset)
        coordinates[i] = start + 2 * value_offset / (slope + root)
