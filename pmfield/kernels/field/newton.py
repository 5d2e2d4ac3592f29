"""The saddle of the action S = phi' K phi / 2 + n . phi + sum(w).

n holds the counts at the centres. w holds the expected counts: the masses of the
density exp(offset - phi). Their sum, the Poisson term, replaces the normalisation
exactly, because the minimum has sum(w) = N.

The Hessian is taken as K + diag(w). On the lattice that is exact. Where the log density
is linear between centres it is an upper bound, so the steps are safe and still lead to
the exact minimum, and `modes.py` corrects the determinant.
"""

from typing import NamedTuple

import numpy as np

from pmfield.kernels.compile import Array, inlined, nonallocating, reduction
from pmfield.kernels.density.quadrature import Quadrature, integrate_with_buffer
from pmfield.kernels.field.chain import (
    Chain,
    Factor,
    allocate_factor,
    compute_log_determinant,
    compute_log_normaliser,
    compute_roughness,
    factorise,
    solve_path,
)
from pmfield.kernels.vector import add_scaled, assign, dot, sum_values, weighted_dot

_MAX_NEWTON_STEPS, _MAX_INTERIOR_POINT_STEPS = 200, 500
_ARMIJO_FRACTION = 0.1  # Of the linear prediction, which a step must achieve.
_BOUNDARY_FRACTION = 0.9  # Of the way to a constraint, for an interior-point step.


class Poisson(NamedTuple):
    """The part of the action that comes from the data."""

    quadrature: Quadrature
    counts: Array  # (G,): n.
    offset: Array  # (G,): log N plus the log of the base density.


@nonallocating
def _compute_expected_counts(
    data: Poisson, field: Array, weights: Array, buffer: Array
) -> None:
    """Set `weights` to w. The first two rows of `buffer` are overwritten."""
    logs = buffer[0]
    for i in range(field.size):
        logs[i] = data.offset[i] - field[i]
    integrate_with_buffer(data.quadrature, logs, weights, buffer[1])


@nonallocating
def solve_linearised_saddle(
    chain: Chain,
    factor: Factor,
    counts: Array,
    field: Array,
    weights: Array,
    path: Array,
) -> None:
    """Set `path` to the minimum of the action's quadratic expansion about `field`.

    `path` may share no memory with the other arrays.
    """
    factorise(chain, weights, factor)
    linear_term = path[0]
    for i in range(field.size):
        linear_term[i] = weights[i] * (field[i] + 1.0) - counts[i]
    solve_path(chain, factor, linear_term, path)


@reduction
def _count_unconverged(step: Array, field: Array, tolerance: float) -> int:
    """Count the cells that move by over `tolerance`, relative for a large field."""
    count = 0
    for i in range(step.size):
        count += not abs(step[i]) <= tolerance * (1.0 + 0.1 * abs(field[i]))
    return count


@reduction
def _compute_nonlinear_change(
    weights: Array,
    trial_weights: Array,
    step: Array,
    step_size: float,
    series_limit: float,
) -> float:
    """Return the change in sum(w) beyond its linear term, for x = step_size * step.

    On the lattice that is sum w (exp(-x) - 1 + x), and a series avoids cancellation
    where |x| < `series_limit`.
    """
    result = 0.0
    for i in range(step.size):
        x = step_size * step[i]
        series = weights[i] * x * x * (0.5 - x / 6)
        result += (
            series
            if abs(x) < series_limit
            else trial_weights[i] - weights[i] * (1.0 - x)
        )
    return result


@nonallocating
def _run_newton(
    chain: Chain,
    factor: Factor,
    data: Poisson,
    path: Array,
    weights: Array,
    tolerance: float,
    decrement_tolerance: float,
    buffer: Array,
) -> int:
    """Run Newton's method with a line search, in place. See `find_saddle`."""
    cell_count = weights.size
    field, step, trial_field, trial_weights = path[0], buffer[2:4], buffer[4], buffer[5]
    log_determinant = compute_log_determinant(factor) if decrement_tolerance else 0.0
    series_limit = 0.0 if data.quadrature.spans.size else 1e-3
    for iteration in range(1, _MAX_NEWTON_STEPS + 1):
        solve_linearised_saddle(chain, factor, data.counts, field, weights, step)
        add_scaled(step[0], -1.0, field)
        add_scaled(step[1], -1.0, path[1])
        roughness = compute_roughness(chain, step, step)
        decrement = roughness + weighted_dot(step[0], step[0], weights)
        is_converged = _count_unconverged(step[0], field, tolerance) == 0
        is_close = decrement < decrement_tolerance
        if decrement_tolerance > 0:
            # Empty cells barely change the action, but they do change the determinant.
            previous, log_determinant = log_determinant, compute_log_determinant(factor)
            is_stable = abs(log_determinant - previous) < 10 * decrement_tolerance
            is_converged |= is_close and is_stable
        step_size = 1.0
        while True:
            for i in range(cell_count):
                trial_field[i] = field[i] + step_size * step[0, i]
            _compute_expected_counts(data, trial_field, trial_weights, buffer)
            # Armijo's rule, on a change in the action that has no large terms in it.
            remainder = 0.5 * step_size**2 * roughness + _compute_nonlinear_change(
                weights, trial_weights, step[0], step_size, series_limit
            )
            if remainder <= (1 - _ARMIJO_FRACTION) * step_size * decrement:
                break
            if is_converged and not is_close:
                break
            step_size *= 0.5
            if step_size < (1e-3 if is_close else 1e-30):
                return iteration if is_close else -1
        assign(field, trial_field)
        add_scaled(path[1], step_size, step[1])
        assign(weights, trial_weights)
        if is_converged or (is_close and iteration == _MAX_NEWTON_STEPS):
            return iteration
    return -1


@inlined
def _run_interior_point(
    chain: Chain, factor: Factor, data: Poisson, path: Array, buffer: Array
) -> None:
    """Set `path` close to the saddle of a very rough field over very sparse data.

    For such a field the Poisson term acts as an inequality constraint, and Newton's
    method changes the active set by one cell per step. This primal-dual interior-point
    method updates every cell at once. It keeps the slack variables
    s = field + log(w / w at field 0) positive, and sends the gap mean(w s) to 0.
    """
    cell_count = data.counts.size
    path.fill(0.0)
    field, step = path[0], np.empty((2, cell_count))
    base = np.empty(cell_count)
    weights = np.empty(cell_count)
    slacks = np.ones(cell_count)
    precision, linear_term = np.empty(cell_count), np.empty(cell_count)
    weight_steps, slack_steps = np.empty(cell_count), np.empty(cell_count)
    _compute_expected_counts(data, field, base, buffer)
    for i in range(cell_count):
        weights[i] = base[i] = max(base[i], 1e-100)
    h = chain.steps[0, 0] if chain.order > 1 else 1.0
    min_eigenvalue = chain.innovation_precision[0] * h**2  # Of K, roughly.
    min_eigenvalue /= (h * cell_count) ** (2.0 * chain.order)
    final_gap = 1e-3 * min(sum_values(base) / cell_count, min_eigenvalue)
    step_size = 1.0
    for _ in range(_MAX_INTERIOR_POINT_STEPS):
        gap = dot(weights, slacks) / cell_count
        if not gap > final_gap:
            break
        # After a short step, recentre more than reduce the gap.
        target_gap = gap * (0.2 if step_size > 0.5 else 0.8)
        for i in range(cell_count):
            precision[i] = weights[i] / (1 + slacks[i])
            excess = field[i] + np.log(weights[i] / base[i])
            weight_steps[i] = target_gap / (1 + slacks[i]) - precision[i] * excess
            linear_term[i] = weights[i] + weight_steps[i] + precision[i] * field[i]
            linear_term[i] -= data.counts[i]
        factorise(chain, precision, factor)
        solve_path(chain, factor, linear_term, step)
        for row in range(2):
            add_scaled(step[row], -1.0, path[row])
        max_decrease = _BOUNDARY_FRACTION
        for i in range(cell_count):  # From here on, these two steps are relative.
            weight_steps[i] = (weight_steps[i] - precision[i] * step[0, i]) / weights[i]
            slack_steps[i] = target_gap / (weights[i] * slacks[i]) - 1 - weight_steps[i]
            max_decrease = max(max_decrease, -weight_steps[i], -slack_steps[i])
        step_size = _BOUNDARY_FRACTION / max_decrease
        for i in range(cell_count):
            path[0, i] += step_size * step[0, i]
            path[1, i] += step_size * step[1, i]
            weights[i] *= 1 + step_size * weight_steps[i]
            slacks[i] *= 1 + step_size * slack_steps[i]


@inlined
def find_saddle(
    chain: Chain,
    data: Poisson,
    guess: Array,
    tolerance: float,
    decrement_tolerance: float,
) -> tuple[int, Array, Array, Factor]:
    """Find the saddle, from a `guess` at its field.

    It stops when no cell moves by more than `tolerance`, or when the squared Newton
    decrement is below `decrement_tolerance` nats. Returns the number of steps (-1
    without convergence), the path, w, and the factor of the Hessian one step before the
    end.
    """
    factor = allocate_factor(chain)
    path, weights = np.empty((2, guess.size)), np.empty(guess.size)
    buffer = np.empty((6, guess.size))  # For the temporary arrays of every step.
    # The guess may be rougher than this prior allows, so one linear solve smooths it.
    _compute_expected_counts(data, guess, weights, buffer)
    solve_linearised_saddle(chain, factor, data.counts, guess, weights, path)
    # Shrink the field until its action is about as low as the base's, which is 0.
    for shrinkage in (0.7, 0.5, 0.0, 0.0):
        _compute_expected_counts(data, path[0], weights, buffer)
        if compute_action(chain, data.counts, path, weights) < 1.0:
            break
        for row in range(2):
            for i in range(guess.size):
                path[row, i] = shrinkage * path[row, i] if shrinkage else 0.0
    for is_retry in (False, True):
        steps = _run_newton(
            chain, factor, data, path, weights, tolerance, decrement_tolerance, buffer
        )
        if steps >= 0 or is_retry:
            break
        _run_interior_point(chain, factor, data, path, buffer)
        _compute_expected_counts(data, path[0], weights, buffer)
    return steps, path, weights, factor


@inlined
def compute_occam_term(chain: Chain, factor: Factor, sample_size: float) -> float:
    """Return minus the log of the one-loop fluctuation factor."""
    log_ratio = compute_log_determinant(factor) - compute_log_normaliser(chain)
    return 0.5 * (log_ratio - np.log(sample_size))


@nonallocating
def compute_action(chain: Chain, counts: Array, path: Array, weights: Array) -> float:
    """Return S - N, which at the saddle is the kinetic term plus the data term."""
    excess_count = sum_values(weights) - sum_values(counts)
    return (
        0.5 * compute_roughness(chain, path, path) + dot(counts, path[0]) + excess_count
    )
