"""The steps of a field along a warped axis t(x)."""

import numpy as np

from pmfield.kernels.compile import Array, kernel, short_kernel
from pmfield.kernels.density.quadrature import Quadrature, normalise
from pmfield.kernels.field.prior import Prior
from pmfield.kernels.vector import dot, sum_values

MIN_LOG_BASE = -2000.0  # Far below underflow, yet a field can still cancel it.
# Lower limits that keep the innovations' precisions finite, in sd of the data and in
# lengths of the axis.
_MIN_AXIS_STEP, _MIN_BASE_STEP = 1e-30, 1e-9


@short_kernel
def compute_axis(
    quadrature: Quadrature,
    knots: Array,
    slope: Array,
    counts: Array,
    middle_index: int,
    low: float,
    high: float,
    pad_below: float,
    pad_above: float,
) -> tuple[Array, Array, float]:
    """Return the parts of an `Axis`, given the `slope` dt/dx at the knots.

    The last is the standard deviation of t under `counts`, by which t is standardised.
    The base is flat in t. It decays beyond the data's [low, high], padded by these
    fractions of it.
    """
    cell_count, data_range = counts.size, high - low
    flat_field, coordinates = np.zeros((3, cell_count)), np.zeros((3, cell_count))
    log_base, steps, t = flat_field[0], flat_field[1], coordinates[1]
    for i in range(cell_count):
        k = min(i, knots.size - 2)
        width = (knots[k + 1] - knots[k]) / data_range
        steps[i] = width * np.sqrt(slope[k] * slope[k + 1])
        coordinates[0, i] = np.log(slope[i])
    for i in range(middle_index + 1, cell_count):
        t[i] = t[i - 1] + steps[i - 1]
    for i in range(middle_index - 1, -1, -1):
        t[i] = t[i + 1] - steps[i]
    mean = dot(t, counts) / sum_values(counts)
    variance = 0.0
    for i in range(cell_count):
        variance += counts[i] * (t[i] - mean) ** 2
    cell_variance = (steps[middle_index - 1] + steps[middle_index]) ** 2 / 24
    sd = np.sqrt(variance / sum_values(counts) + cell_variance)
    if cell_count < knots.size:  # A periodic axis has no mean to measure from.
        sd = sum_values(steps) / 4
    t_low = t_high = 0.0
    for i in range(cell_count):
        t[i] = (t[i] - mean) / sd
        steps[i] = max(steps[i] / sd, _MIN_AXIS_STEP)
        if knots[i] <= low:
            t_low = t[i] + steps[i] * (low - knots[i]) / (knots[i + 1] - knots[i])
        if i < knots.size - 1 and knots[i] < high:
            t_high = t[i] + steps[i] * (high - knots[i]) / (knots[i + 1] - knots[i])
    for i in range(cell_count):
        overshoot = max((t_low - t[i]) / pad_below, (t[i] - t_high) / pad_above)
        # A quartic decay outgrows any field, so no mass collects at the last knot.
        square = min(max(overshoot / (t_high - t_low) - 1, 0.0), 100.0) ** 2
        log_base[i] = coordinates[0, i] - square * (1 + square / 4)
    normalise(quadrature, log_base)
    return flat_field, coordinates, sd * data_range


@kernel
def compute_base_steps(log_base: Array, widths: Array) -> Array:
    """Return the steps of a field over a base. Clips `log_base` from below, in place.

    The axis is the integral of the square root of the base, on which the data resolve a
    field equally well everywhere (Eq. 8 of Nemenman and Bialek). It has length 1.
    """
    cell_count = widths.size
    steps, roots = np.empty(cell_count), np.empty(cell_count)
    for i in range(cell_count):
        log_base[i] = max(log_base[i], MIN_LOG_BASE)
        roots[i] = np.exp(0.5 * log_base[i]) * widths[i]
    length = sum_values(roots)
    for i in range(cell_count):
        step = (roots[i] + roots[i + 1 if i + 1 < cell_count else 0]) / (2 * length)
        steps[i] = max(step, _MIN_BASE_STEP)
    return steps


@kernel
def estimate_log_prior_variance(
    prior: Prior, counts: Array, effective_dof: float
) -> float:
    """Return the log prior variance at which `counts` give this `effective_dof`."""
    power, steps = 2 * prior.order, prior.steps
    # By Eq. 8 of Nemenman and Bialek, the effective number of degrees of freedom is
    # this integral times variance ** (1 / power).
    integral = 0.0
    for i in range(steps.size):
        if counts[i] > 0:
            width = (steps[i] + steps[i - 1 if i or prior.periodic else 0]) / 2
            integral += width * (counts[i] / width) ** (1 / power)
    integral /= power * np.sin(np.pi / power)
    return power * np.log(effective_dof / integral)
