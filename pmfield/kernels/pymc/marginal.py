"""The one-loop evidence of a lattice field, and its slope in ell."""

import numpy as np

from pmfield.kernels.compile import Array, kernel
from pmfield.kernels.density.quadrature import Quadrature
from pmfield.kernels.field.chain import compute_covariances, factorise, solve_path
from pmfield.kernels.field.newton import (
    Poisson,
    compute_action,
    compute_occam_term,
    find_saddle,
)
from pmfield.kernels.field.prior import Prior, build_chain
from pmfield.kernels.pymc.lattice import (
    compute_log_variance,
    get_cell_count,
    get_cell_fractions,
    require_shape,
    unpack_prior,
)
from pmfield.kernels.vector import sum_values, weighted_dot

_TOLERANCE = 1e-6


@kernel
def _rotate(values: Array, wrap_index: int) -> Array:
    rotated = np.empty(values.size)
    for i in range(values.size):
        rotated[i] = values[(i + wrap_index) % values.size]
    return rotated


@kernel
def _compute_row_evidence(
    layout: Array, log_variance: float, counts: Array
) -> tuple[float, float]:
    """Return the log evidence, and its derivative in minus `log_variance`."""
    cells = counts.size
    total_count = sum_values(counts)
    prior = unpack_prior(layout)
    wrap_index = 0
    if prior.periodic:  # As in `saddle`, the chain starts at the fullest cell.
        for i in range(cells):
            wrap_index = i if counts[i] > counts[wrap_index] else wrap_index
    counts, cell_fractions = (
        _rotate(counts, wrap_index),
        _rotate(get_cell_fractions(layout), wrap_index),
    )
    steps = _rotate(prior.steps, wrap_index)
    chain = build_chain(
        Prior(prior.order, prior.periodic, steps, *prior[3:]), log_variance
    )
    data = Poisson(
        Quadrature(cell_fractions, np.empty(0)),
        counts,
        np.full(cells, np.log(total_count)),
    )
    step_count, path, weights, factor = find_saddle(
        chain, data, np.zeros(cells), _TOLERANCE, 0.0
    )
    if step_count < 0:
        return np.nan, np.nan
    factorise(chain, weights, factor)
    value = -compute_action(chain, counts, path, weights) - compute_occam_term(
        chain, factor, total_count
    )

    # The action is stationary, so only its explicit slope counts. The determinant
    # changes with the prior's precision, and with the weights as the saddle moves.
    moments = compute_covariances(chain, factor)
    response = np.empty((2, cells))
    for i in range(cells):
        weights[i] *= moments[0, i]
    solve_path(chain, factor, weights, response)
    slope = sum_values(moments[1]) - weighted_dot(
        path[1], path[1], chain.innovation_precision
    )
    slope -= weighted_dot(response[1], path[1], chain.innovation_precision)
    # Subtract the same trace with no data, which comes from the prior's normaliser.
    weights.fill(0.0)
    weights[0] = 1.0
    factorise(chain, weights, factor)
    return value, 0.5 * (slope - sum_values(compute_covariances(chain, factor)[1]))


@kernel
def compute_evidence(
    layout: Array, ells: Array, counts: Array, values: Array, slopes: Array
) -> None:
    """The "laplace" log evidence of each row of counts, on a grid of length 1.

    It and its slope are NaN without convergence.
    """
    cells = get_cell_count(layout)
    require_shape(counts.size == ells.size * cells)
    for row in range(ells.size):
        log_variance, log_variance_slope = compute_log_variance(layout, ells[row])
        values[row], slope = _compute_row_evidence(
            layout, log_variance, counts[row * cells :][:cells]
        )
        slopes[row] = -log_variance_slope * slope
