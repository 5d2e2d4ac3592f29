"""Coordinates in which the posterior of a field is close to a standard normal.

The G - 1 coordinates z pass through the maps of `stretch.py` and `barriers.py`, an
affine map to a field, the map of `mode_regions.py`, and normalisation. The affine map
whitens the prior times a Gaussian approximation of the likelihood, with the linear term
b. It has two forms, and each is a bijection at every prior variance, however poor the
approximation.

The *site* form is for a field that is observed directly. The approximation is
exp(b . phi - sum(weights phi^2) / 2), so the posterior has the precision
H = K + diag(weights). With A A' = H^-1, in O(G),

    phi = A (A' b + R z),

where R embeds z orthogonally to the noise that only adds a constant to the field.

The *dense* form is for any other likelihood, in O(G^2). Its modes are G - 1 fields
whose amplitudes have independent priors, with precisions s exp(-log_variance). The
approximation adds a precision Q, which is diagonal except for a small last block. With
T T' their sum,

    amplitudes = T^-T (T^-1 b + z).

b and the barriers depend linearly on the `conditioning` values: the model's earlier
fields and its few other parameters. The approximation is interpolated on a grid, over
either the field's own log variance or the log ell of a later field.
"""

from typing import NamedTuple

import numpy as np

from pmfield.kernels.compile import Array, kernel
from pmfield.kernels.field.chain import (
    Chain,
    Factor,
    allocate_factor,
    compute_roughness,
    draw_path,
    factorise,
    sweep_backward,
)
from pmfield.kernels.field.newton import compute_occam_term
from pmfield.kernels.field.prior import build_chain
from pmfield.kernels.pymc.barriers import (
    Barriers,
    apply_barriers,
    build_barriers,
    invert_barriers,
    pull_back_barriers,
)
from pmfield.kernels.pymc.lattice import (
    LOG_VARIANCE_STEP,
    apply_precision,
    build_path,
    compute_log_prior_at_zero,
    compute_log_pseudo_determinant,
    compute_log_variance,
    count_rows,
    get_cell_count,
    get_cell_fractions,
    normalise_field,
    require_shape,
    unpack_prior,
)
from pmfield.kernels.pymc.mode_regions import linearise_region_masses
from pmfield.kernels.pymc.preconditioner import (
    Preconditioner,
    compute_shifts,
    interpolate_approximation,
    take_matrix,
    unpack_preconditioner,
)
from pmfield.kernels.pymc.stretch import stretch_pairs, unstretch_pairs
from pmfield.kernels.vector import add_scaled, assign, dot, sum_values


class AffineMap(NamedTuple):
    """A preconditioner at one log variance and one set of conditioning values."""

    chain: Chain
    factor: Factor
    diagonal: Array  # (G,) or (M,): the sites' weights, or the diagonal of T.
    householder: Array  # (G,): the reflection that makes R.
    block: Array  # (B, B): the last block of T, below the diagonal.
    centre: Array  # (G,) or (M,): A' b, or T^-1 b.
    barriers: Barriers
    log_jacobian: float  # Of the affine map.


@kernel
def _factorise_in_place(diagonal: Array, block: Array) -> None:
    """Overwrite a diagonal, and the last block below it, with those of T."""
    start = diagonal.size - len(block)
    for m in range(diagonal.size):
        i = m - start
        for j in range(i):
            block[i, j] -= dot(block[i, :j], block[j])
            block[i, j] /= diagonal[start + j]
            diagonal[m] -= block[i, j] ** 2
        diagonal[m] = np.sqrt(diagonal[m])


@kernel
def _solve_lower(diagonal: Array, block: Array, values: Array) -> None:
    """values = T^-1 values."""
    start = diagonal.size - len(block)
    for m in range(diagonal.size):
        if m > start:
            values[m] -= dot(block[m - start, : m - start], values[start:])
        values[m] /= diagonal[m]


@kernel
def _solve_rows(diagonal: Array, block: Array, normals: Array, rows: Array) -> None:
    """Each row = T^-1 its normal. The innermost loop runs over rows, to vectorise."""
    row_total = len(rows)
    start = diagonal.size - len(block)
    columns, column = np.empty((diagonal.size, row_total)), np.empty(row_total)
    for m in range(diagonal.size):
        for k in range(row_total):
            column[k] = normals[k, m]
        for j in range(start, m):
            entry = block[m - start, j - start]
            for k in range(row_total):
                column[k] -= entry * columns[j, k]
        inverse = 1 / diagonal[m]
        for k in range(row_total):
            columns[m, k] = rows[k, m] = column[k] * inverse


@kernel
def _solve_upper(diagonal: Array, block: Array, values: Array) -> None:
    """values = T^-T values."""
    start = diagonal.size - len(block)
    for m in range(diagonal.size - 1, -1, -1):
        values[m] /= diagonal[m]
        if m > start:
            add_scaled(values[start:m], -values[m], block[m - start])


@kernel
def apply_transposed_root(chain: Chain, factor: Factor, vector: Array) -> Array:
    """Return A' @ vector."""
    order, cells = chain.order, vector.size
    noise = np.empty(cells + order)
    first = sweep_backward(order, factor, vector, 0.0, 0.0, noise[order:])
    for i in range(cells - order):
        noise[i + order] /= np.sqrt(factor.noise_variance[i])
    for k in range(order):
        if chain.periodic:
            noise[k] = dot(factor.basis[k, 0], vector)
        else:
            noise[k] = first[k] / np.sqrt(factor.start[k])
    return noise[:cells]


@kernel
def _reflect(householder: Array, noise: Array) -> None:
    """Apply a Householder reflection to `noise`, in place."""
    add_scaled(
        noise, -2 * dot(householder, noise) / dot(householder, householder), householder
    )


@kernel
def _build_affine_map(
    layout: Array,
    preconditioner: Preconditioner,
    log_variance: float,
    grid_value: float,
    shifts: Array,
) -> AffineMap:
    chain = build_chain(unpack_prior(layout), log_variance)
    cells = get_cell_count(layout)
    factor = allocate_factor(chain)
    mode_count = len(preconditioner.modes)
    barrier_count = len(preconditioner.normals)
    rows, offsets = np.empty((barrier_count, cells - 1)), np.empty(barrier_count)
    approximation = interpolate_approximation(
        preconditioner, log_variance if preconditioner.grid_variable < 0 else grid_value
    )
    size = mode_count or cells
    weights = approximation[:size]
    linear_term = approximation[size : 2 * size]
    block_entries = approximation[2 * size :]
    block_size = int(np.sqrt(block_entries.size))
    block = take_matrix(block_entries, block_size, block_size)[0]
    if mode_count:
        add_scaled(weights, np.exp(-log_variance), preconditioner.prior_precisions)
        _factorise_in_place(weights, block)
        householder = weights[:0]
        centre = linear_term
        log_jacobian = preconditioner.log_volume
        add_scaled(centre, 1.0, shifts)
        _solve_lower(weights, block, centre)
        for m in range(mode_count):
            log_jacobian -= np.log(weights[m])
        _solve_rows(weights, block, preconditioner.normals, rows)
        for k in range(barrier_count):
            offsets[k] = dot(rows[k], centre)
    else:
        factorise(chain, weights, factor)
        # The reflection maps the first axis to the noise of a constant field. The sign
        # is that of the noise's first entry, which avoids cancellation.
        householder = apply_transposed_root(chain, factor, weights)
        householder[0] += np.sqrt(dot(householder, householder)) * (
            -1.0 if chain.periodic else 1.0
        )
        centre = apply_transposed_root(chain, factor, linear_term)
        log_jacobian = -compute_occam_term(chain, factor, sum_values(weights))
        log_jacobian -= 0.5 * compute_log_pseudo_determinant(
            layout, chain, log_variance
        )
        for k in range(barrier_count):
            row = apply_transposed_root(chain, factor, preconditioner.normals[k])
            offsets[k] = dot(row, centre)
            _reflect(householder, row)
            assign(rows[k], row[1:])
    limits = preconditioner.limits.copy()
    for k in range(barrier_count):
        limits[0, k] += shifts[mode_count + k] - offsets[k]
        limits[1, k] += shifts[mode_count + barrier_count + k] - offsets[k]
        limits[3, k] -= offsets[k]
    barriers = build_barriers(rows, limits, preconditioner.region_weights)
    return AffineMap(
        chain, factor, weights, householder, block, centre, barriers, log_jacobian
    )


@kernel
def _compute_path(
    preconditioner: Preconditioner, affine: AffineMap, z: Array
) -> tuple[Array, Array]:
    """Return the affine map of z and, in the site form, the noise A^-1 path."""
    noise, path = np.zeros(z.size + 1), np.zeros((2, z.size + 1))
    if len(preconditioner.modes):
        amplitudes = z.copy()
        add_scaled(amplitudes, 1.0, affine.centre)
        _solve_upper(affine.diagonal, affine.block, amplitudes)
        for m in range(z.size):
            add_scaled(path[0], amplitudes[m], preconditioner.modes[m, 0])
            add_scaled(path[1], amplitudes[m], preconditioner.modes[m, 1])
    else:
        assign(noise[1:], z)
        _reflect(affine.householder, noise)
        add_scaled(noise, 1.0, affine.centre)
        draw_path(affine.chain, affine.factor, noise, path)
    return path, noise


@kernel
def _count_fields(ells: Array, values: Array, width: int) -> int:
    """Return the number of fields, which share one ell or have one each."""
    rows = count_rows(values, width)
    require_shape(ells.size == 1 or ells.size == rows)
    return rows


@kernel
def _concatenate(conditioning: Array, fields: Array) -> Array:
    """Append the batch, because a field may condition on the earlier ones in it."""
    all_conditioning = np.empty(conditioning.size + fields.size)
    assign(all_conditioning[: conditioning.size], conditioning)
    assign(all_conditioning[conditioning.size :], fields)
    return all_conditioning


@kernel
def unwhiten(
    layout: Array,
    table: Array,
    ells: Array,
    conditioning: Array,
    z: Array,
    fields: Array,
    log_priors: Array,
    log_jacobians: Array,
) -> None:
    """The normalised fields, the prior's log density there, and the log Jacobian.

    The density comes from here because, on a fine grid, the highest differences of a
    field lie below its rounding error.
    """
    cells = get_cell_count(layout)
    require_shape(fields.size == z.size + log_priors.size)
    require_shape(fields.size == cells * log_priors.size)
    all_conditioning = _concatenate(conditioning, fields)
    for row in range(_count_fields(ells, z, cells - 1)):
        preconditioner = unpack_preconditioner(table, row, cells)
        start = row * cells
        log_variance = compute_log_variance(layout, ells[row % ells.size])[0]
        shifts = compute_shifts(preconditioner, all_conditioning)[0]
        grid_value = all_conditioning[preconditioner.grid_variable]
        affine = _build_affine_map(
            layout, preconditioner, log_variance, grid_value, shifts
        )
        constrained = z[start - row :][: cells - 1].copy()
        stretch_pairs(preconditioner.stretch_factors, constrained)
        log_jacobians[row] = (
            affine.log_jacobian + apply_barriers(affine.barriers, constrained)[0]
        )
        path = _compute_path(preconditioner, affine, constrained)[0]
        linearise_region_masses(affine.chain, preconditioner.regions, path, 1.0)
        penalty = 0.5 * compute_roughness(affine.chain, path, path)
        log_priors[row] = (
            compute_log_prior_at_zero(layout, affine.chain, log_variance) - penalty
        )
        normalise_field(path[0], get_cell_fractions(layout))
        assign(fields[start : start + cells], path[0])
        assign(all_conditioning[conditioning.size + start :][:cells], path[0])


@kernel
def _pull_back_field(
    layout: Array,
    preconditioner: Preconditioner,
    log_variance: float,
    grid_value: float,
    shifts: Array,
    z: Array,
    path_grad: Array,
    log_prior_grad: float,
    log_jacobian_grad: float,
) -> tuple[float, Array, Array]:
    """Return sum(outputs × their gradients), and its gradients in z and `shifts`."""
    affine = _build_affine_map(layout, preconditioner, log_variance, grid_value, shifts)
    constrained = z.copy()
    stretch_pairs(preconditioner.stretch_factors, constrained)
    chain = affine.chain
    mode_count = len(preconditioner.modes)
    barrier_count = len(preconditioner.normals)
    log_jacobian, derivatives = apply_barriers(affine.barriers, constrained)
    path, noise = _compute_path(preconditioner, affine, constrained)
    shift_gradients = linearise_region_masses(chain, preconditioner.regions, path, 1.0)
    penalty = 0.5 * compute_roughness(chain, path, path)
    log_prior = compute_log_prior_at_zero(layout, chain, log_variance) - penalty
    value = dot(path_grad, path[0]) + log_prior_grad * log_prior
    value += log_jacobian_grad * (log_jacobian + affine.log_jacobian)

    shifted_grad = path_grad
    path_grad = path_grad.copy()
    for j in range(len(shift_gradients)):
        shift_path = preconditioner.regions[j, :2]
        shift_grad = dot(shifted_grad, shift_path[0])
        shift_grad -= log_prior_grad * compute_roughness(chain, path, shift_path)
        add_scaled(path_grad, shift_grad, shift_gradients[j])
    z_grad, shifts_grad = np.empty(z.size), np.empty(shifts.size)
    for m in range(mode_count):
        shifts_grad[m] = dot(path_grad, preconditioner.modes[m, 0])
        shifts_grad[m] -= log_prior_grad * compute_roughness(
            chain, path, preconditioner.modes[m]
        )
    if mode_count:
        assign(z_grad, shifts_grad)
        _solve_lower(affine.diagonal, affine.block, z_grad)
    else:
        # A' K path = noise - A' W path, which needs no differences of the field.
        total_grad = path_grad.copy()
        for i in range(total_grad.size):
            total_grad[i] += log_prior_grad * affine.diagonal[i] * path[0, i]
        noise_grad = apply_transposed_root(chain, affine.factor, total_grad)
        add_scaled(noise_grad, -log_prior_grad, noise)
        _reflect(affine.householder, noise_grad)
        assign(z_grad, noise_grad[1:])
    limits_grad = pull_back_barriers(
        affine.barriers, derivatives, z_grad, log_jacobian_grad
    )
    unstretch_pairs(preconditioner.stretch_factors, z_grad, 1)
    for k in range(barrier_count):
        shifts_grad[mode_count + k] = limits_grad[0, k]
        shifts_grad[mode_count + barrier_count + k] = limits_grad[1, k]
        offset_grad = -limits_grad[0, k] - limits_grad[1, k] - limits_grad[2, k]
        add_scaled(shifts_grad[:mode_count], offset_grad, preconditioner.normals[k])
    if mode_count:
        _solve_lower(affine.diagonal, affine.block, shifts_grad)
        _solve_upper(affine.diagonal, affine.block, shifts_grad)
    return value, z_grad, shifts_grad


@kernel
def pull_back_unwhiten(
    layout: Array,
    table: Array,
    ells: Array,
    conditioning: Array,
    z: Array,
    fields: Array,
    fields_grad: Array,
    log_priors_grad: Array,
    log_jacobians_grad: Array,
    ells_grad: Array,
    conditioning_grad: Array,
    z_grad: Array,
) -> None:
    """The gradients in z and `conditioning` are exact. Those in ell are not.

    They are central differences in the log variance, and in the grid's variable.
    """
    cells = get_cell_count(layout)
    cell_fractions = get_cell_fractions(layout)
    rows = _count_fields(ells, z, cells - 1)
    require_shape(fields_grad.size == fields.size == rows * cells)
    require_shape(log_priors_grad.size == log_jacobians_grad.size == rows)
    all_conditioning, all_conditioning_grad = (
        _concatenate(conditioning, fields),
        _concatenate(conditioning_grad, fields_grad),
    )
    for row in range(rows - 1, -1, -1):
        preconditioner = unpack_preconditioner(table, row, cells)
        start = row * cells
        log_variance, slope = compute_log_variance(layout, ells[row % ells.size])
        shifts, slopes = compute_shifts(preconditioner, all_conditioning)
        path_grad = all_conditioning_grad[conditioning.size + start :][:cells].copy()
        masses = normalise_field(fields[start : start + cells].copy(), cell_fractions)
        add_scaled(path_grad, -sum_values(path_grad), masses)
        row_z = z[start - row :][: cells - 1]
        shifts_grad = np.zeros(shifts.size)
        # Two evaluations perturb the log variance, and two more the grid's variable.
        for k in range(2 if preconditioner.grid_variable < 0 else 4):
            step = LOG_VARIANCE_STEP if k % 2 else -LOG_VARIANCE_STEP
            perturbs_variance = k < 2
            value, step_z_grad, step_shifts_grad = _pull_back_field(
                layout,
                preconditioner,
                log_variance + (step if perturbs_variance else 0.0),
                all_conditioning[preconditioner.grid_variable]
                + (0.0 if perturbs_variance else step),
                shifts,
                row_z,
                path_grad,
                log_priors_grad[row],
                log_jacobians_grad[row],
            )
            if perturbs_variance:
                ells_grad[row % ells.size] += slope * value / (2 * step)
                add_scaled(z_grad[start - row :][: cells - 1], 0.5, step_z_grad)
                add_scaled(shifts_grad, 0.5, step_shifts_grad)
            else:
                all_conditioning_grad[preconditioner.grid_variable] += value / (
                    2 * step
                )
        deviations_grad = np.zeros(slopes.size)
        for k in range(shifts.size):
            add_scaled(deviations_grad, shifts_grad[k], preconditioner.coupling[k])
        for i in range(slopes.size):
            all_conditioning_grad[i] += slopes[i] * deviations_grad[i]
    assign(conditioning_grad, all_conditioning_grad)


@kernel
def whiten(
    layout: Array,
    table: Array,
    ells: Array,
    conditioning: Array,
    fields: Array,
    z: Array,
) -> None:
    """The inverse of `unwhiten`."""
    cells = get_cell_count(layout)
    all_conditioning = _concatenate(conditioning, fields)
    rows = _count_fields(ells, fields, cells)
    require_shape(z.size == fields.size - rows)
    for row in range(rows):
        preconditioner = unpack_preconditioner(table, row, cells)
        field = fields[row * cells :][:cells]
        log_variance = compute_log_variance(layout, ells[row % ells.size])[0]
        shifts = compute_shifts(preconditioner, all_conditioning)[0]
        grid_value = all_conditioning[preconditioner.grid_variable]
        affine = _build_affine_map(
            layout, preconditioner, log_variance, grid_value, shifts
        )
        path = build_path(unpack_prior(layout), affine.chain, field)
        linearise_region_masses(affine.chain, preconditioner.regions, path, -1.0)
        row_z = z[row * (cells - 1) :][: cells - 1]
        if len(preconditioner.modes):
            start = row_z.size - len(affine.block)
            for m in range(row_z.size):  # T' amplitudes - centre
                amplitude = dot(preconditioner.dual_basis[m], path[0])
                row_z[m] = amplitude * affine.diagonal[m] - affine.centre[m]
                if m > start:
                    add_scaled(row_z[start:m], amplitude, affine.block[m - start])
        else:
            precision_product = apply_precision(affine.chain, path)
            for i in range(cells):
                precision_product[i] += affine.diagonal[i] * field[i]
            noise = apply_transposed_root(
                affine.chain, affine.factor, precision_product
            )
            add_scaled(noise, -1.0, affine.centre)
            _reflect(affine.householder, noise)
            assign(row_z, noise[1:])
        invert_barriers(affine.barriers, row_z)
        unstretch_pairs(preconditioner.stretch_factors, row_z, -1)
