"""The parameters of a field's sampling coordinates, and their storage in a flat table.

`whitening.py` describes the map that they define.
"""

from typing import NamedTuple

import numpy as np

from pmfield.kernels.compile import Array, kernel
from pmfield.kernels.pymc.lattice import require_shape
from pmfield.kernels.vector import add_scaled, dot

_HEADER_SIZE = 13


class Preconditioner(NamedTuple):
    """The coordinates of one field of G cells.

    It has R grid nodes, K barriers, J mode regions and P conditioning values. M is
    G - 1 in the dense form and 0 in the site form. B is the size of Q's dense block.
    """

    grid_start: float
    grid_spacing: float
    # The conditioning value that the grid spans, or -1 for the field's log variance.
    grid_variable: int
    log_volume: float  # Of the modes, within the space of non-constant fields.
    # (R, 2 G) or (R, 2 M + B^2): at each node, the diagonal precision of the Gaussian
    # approximation of the likelihood, its linear term, and Q's dense block.
    approximations: Array
    modes: Array  # (M, 2, G): paths.
    dual_basis: Array  # (M, G): amplitudes = dual_basis @ field.
    prior_precisions: Array  # (M,): s.
    normals: Array  # (K, G): the linear function of cells or modes in each barrier.
    limits: Array  # (4, K): see `Barriers`.
    region_weights: Array  # (K, J): see `Barriers`.
    regions: Array  # (J, 4, G): see `mode_regions.py`.
    # (2, P): the conditioning values at the posterior mode, and the inverse of the
    # distance at which each one's effect saturates.
    reference: Array
    coupling: Array  # (M + 2 K, P): the slopes of the linear term and of the limits.
    stretch_factors: Array = np.empty(0)  # See `stretch.py`.


def pack_preconditioners(preconditioners: list[Preconditioner]) -> Array:
    """Return a table with one row for each field of a batch, padded to one length."""
    rows = []
    for preconditioner in preconditioners:
        header = (
            len(preconditioners),
            *preconditioner.approximations.shape,
            len(preconditioner.modes),
            len(preconditioner.normals),
            preconditioner.reference.shape[1],
            *preconditioner[:4],
            len(preconditioner.regions),
            preconditioner.stretch_factors.size,
            0,
        )
        rows.append(np.concatenate([header, *preconditioner[4:]], axis=None))
    width = max(row.size for row in rows)
    table = np.concatenate([np.pad(row, (0, width - row.size)) for row in rows])
    table[_HEADER_SIZE - 1] = width  # The table itself may be padded later.
    return table


@kernel
def take_matrix(values: Array, rows: int, columns: int) -> tuple[Array, Array]:
    """Return a view of the first values as a matrix, and the remaining values."""
    require_shape(min(rows, columns) >= 0 and values.size >= rows * columns)
    return values[: rows * columns].reshape((rows, columns)), values[rows * columns :]


@kernel
def unpack_preconditioner(table: Array, row: int, cells: int) -> Preconditioner:
    """Return that of one field of a batch. The table's rows repeat cyclically."""
    require_shape(table.size > _HEADER_SIZE and table[0] >= 1)
    width = int(table[_HEADER_SIZE - 1])
    require_shape(_HEADER_SIZE < width <= table.size / table[0])
    record = table[row % int(table[0]) * width :][:width]
    node_count, node_size = int(record[1]), int(record[2])
    mode_count, barrier_count = int(record[3]), int(record[4])
    conditioning_count, region_count = int(record[5]), int(record[10])
    grid_variable = int(record[8])
    require_shape(mode_count in (0, cells - 1) and node_count > 0)
    require_shape(grid_variable < conditioning_count)
    require_shape(0 <= node_size - 2 * (mode_count or cells) <= mode_count**2)

    approximations, rest = take_matrix(record[_HEADER_SIZE:], node_count, node_size)
    modes, rest = take_matrix(rest, mode_count, 2 * cells)
    dual_basis, rest = take_matrix(rest, mode_count, cells)
    prior_precisions, rest = take_matrix(rest, 1, mode_count)
    normals, rest = take_matrix(rest, barrier_count, cells)
    limits, rest = take_matrix(rest, 4, barrier_count)
    region_weights, rest = take_matrix(rest, barrier_count, region_count)
    regions, rest = take_matrix(rest, region_count, 4 * cells)
    reference, rest = take_matrix(rest, 2, conditioning_count)
    coupling, rest = take_matrix(
        rest, mode_count + 2 * barrier_count, conditioning_count
    )
    require_shape(2 * record[11] < cells)
    stretch_factors = take_matrix(rest, 1, int(record[11]))[0]
    return Preconditioner(
        record[6],
        record[7],
        grid_variable,
        record[9],
        approximations,
        modes.reshape((mode_count, 2, cells)),
        dual_basis,
        prior_precisions[0],
        normals,
        limits,
        region_weights,
        regions.reshape((region_count, 4, cells)),
        reference,
        coupling,
        stretch_factors[0],
    )


@kernel
def interpolate_approximation(preconditioner: Preconditioner, value: float) -> Array:
    """Return the quadratic B-spline of the grid's approximations, at `value`."""
    nodes = preconditioner.approximations
    last = len(nodes) - 1
    position = (value - preconditioner.grid_start) / preconditioner.grid_spacing
    position = min(position, last + 1.0) if position > -1 else -1.0
    nearest = int(np.floor(position + 0.5))
    t = position - nearest
    weights = (0.5 * (0.5 - t) ** 2, 0.75 - t * t, 0.5 * (0.5 + t) ** 2)
    result = np.zeros(nodes.shape[1])
    for j in range(3):
        add_scaled(result, weights[j], nodes[min(max(nearest + j - 1, 0), last)])
    return result


@kernel
def compute_shifts(
    preconditioner: Preconditioner, conditioning: Array
) -> tuple[Array, Array]:
    """Return the change in the linear term and the limits due to `conditioning`.

    A linear dependence is inaccurate far from the reference, so each value's effect
    saturates. The second result holds the derivatives of that saturation.
    """
    reference, coupling = preconditioner.reference, preconditioner.coupling
    count = reference.shape[1]
    require_shape(conditioning.size >= count)
    deviations, slopes = np.empty(count), np.empty(count)
    for i in range(count):
        deviation = conditioning[i] - reference[0, i]
        damping = 1 / np.sqrt(1 + (deviation * reference[1, i]) ** 2)
        deviations[i] = deviation * damping
        slopes[i] = damping**3
    shifts = np.empty(len(coupling))
    for k in range(shifts.size):
        shifts[k] = dot(coupling[k], deviations)
    return shifts, slopes
