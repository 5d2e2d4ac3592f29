"""The exponential tilt of a field under which some statistics have a mean of 0.

`statistics` is (K, G): the values of K statistics in each cell. The tilted field is
field + multipliers @ statistics, where the multipliers minimise the log of its area.
"""

import numpy as np

from pmfield.kernels.compile import Array, kernel
from pmfield.kernels.pymc.lattice import (
    count_rows,
    get_cell_count,
    get_cell_fractions,
    normalise_field,
)
from pmfield.kernels.vector import add_scaled, assign, dot, weighted_dot

# A penalty on the multipliers. It keeps them finite if one cell holds all the mass.
_RIDGE = 1e-6
_MAX_ITERATIONS = 200
_MAX_HALVINGS = 60
# Of the Newton decrement. The step that follows it is exact to roundoff.
_TOLERANCE = 1e-11


@kernel
def _solve_covariance(statistics: Array, masses: Array, vector: Array) -> None:
    """Solve with the covariance of the statistics plus the ridge, in place."""
    count = vector.size
    matrix = np.empty((count, count))
    for j in range(count):
        for k in range(count):
            matrix[j, k] = weighted_dot(statistics[j], statistics[k], masses)
            matrix[j, k] -= dot(statistics[j], masses) * dot(statistics[k], masses)
        matrix[j, j] += _RIDGE
    for j in range(count):  # Gauss-Jordan elimination.
        for k in range(count):
            if k != j:
                ratio = matrix[k, j] / matrix[j, j]
                vector[k] -= ratio * vector[j]
                add_scaled(matrix[k], -ratio, matrix[j])
    for j in range(count):
        vector[j] /= matrix[j, j]


@kernel
def _apply_multipliers(
    layout: Array, statistics: Array, field: Array, multipliers: Array, tilted: Array
) -> tuple[float, Array]:
    """Fill `tilted`. Return the penalised log of its area, and its cells' masses."""
    assign(tilted, field)
    for k in range(multipliers.size):
        add_scaled(tilted, multipliers[k], statistics[k])
    normalised = tilted.copy()
    masses = normalise_field(normalised, get_cell_fractions(layout))
    log_area = dot(masses, normalised) - dot(masses, tilted)
    return log_area + _RIDGE * dot(multipliers, multipliers) / 2, masses


@kernel
def tilt_fields(layout: Array, statistics: Array, fields: Array, tilted: Array) -> None:
    """Find each field's multipliers by Newton's method with a line search."""
    cells = get_cell_count(layout)
    count = count_rows(statistics, cells)
    table = statistics.reshape((count, cells))
    descent = np.empty(count)
    for row in range(count_rows(fields, cells)):
        field, result = fields[row * cells :][:cells], tilted[row * cells :][:cells]
        multipliers = np.zeros(count)
        loss, masses = _apply_multipliers(layout, table, field, multipliers, result)
        for _ in range(_MAX_ITERATIONS):
            for k in range(count):
                descent[k] = dot(table[k], masses) - _RIDGE * multipliers[k]
            step = descent.copy()
            _solve_covariance(table, masses, step)
            decrement = dot(step, descent)
            previous_loss, fraction = loss, 1.0
            add_scaled(multipliers, 1.0, step)
            for _ in range(_MAX_HALVINGS):
                loss, masses = _apply_multipliers(
                    layout, table, field, multipliers, result
                )
                if loss < previous_loss - fraction * decrement / 4 + _TOLERANCE:
                    break
                fraction /= 2
                add_scaled(multipliers, -fraction, step)
            if not (decrement > _TOLERANCE and loss < previous_loss):
                break


@kernel
def pull_back_tilt(
    layout: Array,
    statistics: Array,
    tilted: Array,
    tilted_grad: Array,
    fields_grad: Array,
) -> None:
    """Differentiate the multipliers by the implicit function theorem."""
    cells = get_cell_count(layout)
    count = count_rows(statistics, cells)
    table = statistics.reshape((count, cells))
    assign(fields_grad, tilted_grad)
    solution = np.empty(count)
    for row in range(count_rows(tilted, cells)):
        field_grad = fields_grad[row * cells :][:cells]
        masses = normalise_field(
            tilted[row * cells :][:cells].copy(), get_cell_fractions(layout)
        )
        for k in range(count):
            solution[k] = dot(table[k], field_grad)
        _solve_covariance(table, masses, solution)
        for k in range(count):
            mean = dot(table[k], masses)
            for i in range(cells):
                field_grad[i] -= solution[k] * masses[i] * (table[k, i] - mean)
