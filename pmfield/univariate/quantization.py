"""Decide whether a fit's answers must describe rounded values, and how they round."""

import math
from dataclasses import replace

import numpy as np

from pmfield.core.quantizer import Quantizer
from pmfield.data.observations import Observations, TieModel
from pmfield.data.support import Support
from pmfield.kernels.compile import Array

# In steps. A value this close to a lattice point is that point, with fewer digits.
_MAX_LATTICE_OFFSET = 0.1
# So few atoms, such as a zero and a cap, do not show that the other values are coarse.
_MAX_ISOLATED_ATOMS = 3
_RELATIVE_ROUNDOFF = 1e-14


def build_quantizer(
    observations: Observations, tie_model: TieModel, support: Support
) -> Quantizer | None:
    """Return the sample's rounding, or None if no answer would differ visibly.

    Counts, which are whole numbers from 0, always get one.
    """
    values = tie_model.values
    if not values.size and observations.all_exact:
        values = observations.exact.lower
        if values.size > 4:  # An extreme value on a bound has been moved off it.
            is_bounded = np.isfinite(support[:2])
            values = values[int(is_bounded[0]) : values.size - int(is_bounded[1])]
    if not values.size or np.count_nonzero(observations.measured.noise):
        return None
    is_whole = float(values[-1]).is_integer() and bool((values == values.round()).all())
    is_count = is_whole and observations.exact.lower.min(initial=values[0]) >= 0
    if not (is_count or _is_coarse(tie_model)):
        return None
    quantizer = _build_cells(tie_model, is_whole)
    if quantizer is None:
        return None
    lower = max(support.lower, 0.0) if is_count and not support.periodic else support[0]
    return _apply_bounds(quantizer, support._replace(lower=lower))


def _is_coarse(tie_model: TieModel) -> bool:
    """Whether rounding moves the cdf at some value by more than its standard error."""
    if not tie_model.values.size:
        return False
    (index,) = (tie_model.weighted_counts > 2).nonzero()  # No limit is below that.
    counts = tie_model.weighted_counts[index]
    curve_counts = counts - tie_model.atom_counts[index]
    if index.size <= _MAX_ISOLATED_ATOMS and not np.count_nonzero(curve_counts):
        return False
    cumulative = tie_model.weighted_counts.cumsum()
    ranks = cumulative[index] - counts / 2
    standard_errors = np.sqrt(np.maximum(ranks * (1 - ranks / cumulative[-1]), 1))
    # At a recorded value, the curve's cdf omits about half of that value's cell.
    limits = np.where(tie_model.is_single_value[index], 2 * standard_errors, np.inf)
    has_many_levels = np.count_nonzero(counts > limits) > _MAX_ISOLATED_ATOMS
    return bool(has_many_levels or (curve_counts > limits).any())


def _build_cells(tie_model: TieModel, is_whole: bool) -> Quantizer | None:
    is_single = tie_model.is_single_value > 0
    values = tie_model.values[is_single]
    step, origin = map(float, tie_model.finest_lattice)
    if step and values.size > 1:
        index = np.rint((values - origin) / step)
        offsets = np.abs(values - origin - step * index)
        if (
            index[1:] != index[:-1]
        ).all() and offsets.max() < _MAX_LATTICE_OFFSET * step:
            return _build_lattice(values, index - index[0], is_whole)
    default = Quantizer(step=1.0) if is_whole else None
    if not tie_model.cells.size:
        return default
    # A value that was seen once does not show which other values could be recorded.
    is_tied = is_single & (tie_model.weighted_counts > 1.5)
    values, (lower, upper) = tie_model.values[is_tied], tie_model.cells[:, is_tied]
    if not values.size:
        return default
    if is_whole:
        return _build_integer_cells(values, lower, upper)
    tolerance = _RELATIVE_ROUNDOFF * np.abs(values).max()
    return Quantizer(values, lower, upper, tolerance=float(tolerance))


def _build_integer_cells(values: Array, lower: Array, upper: Array) -> Quantizer:
    """Round to integers outside the cells, and keep the edges that two cells share.

    Any other edge moves to a half-integer, where the cell of an unlisted integer ends.
    """
    is_shared = np.abs(lower[1:] - upper[:-1]) <= _RELATIVE_ROUNDOFF * np.abs(lower[1:])
    new_lower = np.minimum(np.floor(lower) + 0.5, values - 0.5)
    new_upper = np.floor(upper) + 0.5
    new_lower[1:][is_shared] = new_upper[:-1][is_shared] = upper[:-1][is_shared]
    return Quantizer(values, new_lower, new_upper, step=1.0)


def _build_lattice(values: Array, index: Array, is_whole: bool) -> Quantizer:
    """List the observed values too, so that they are returned with their own digits."""
    step = float((values[-1] - values[0]) / index[-1])
    points = values[0] + step * index
    if is_whole and step.is_integer() and (points == values).all():
        return Quantizer(step=step, origin=float(values[0] % step))
    tolerance = 2 * np.abs(values - points).max()
    tolerance += _RELATIVE_ROUNDOFF * np.abs(values).max()
    cells = points - step / 2, points + step / 2
    return Quantizer(values, *cells, step, float(values[0]), tolerance=float(tolerance))


def _apply_bounds(quantizer: Quantizer, support: Support) -> Quantizer:
    """Clip to the first and the last value that can be recorded within `support`."""
    minimum, maximum = support.lower, support.upper
    if support.periodic:  # The upper bound is recorded as the lower one.
        maximum -= 2 * quantizer.tolerance + 1e-9 * support.length
    if (step := quantizer.step) and (minimum > -math.inf or maximum < math.inf):
        edges = (
            quantizer.find_lower_edge(np.array(minimum)) + step / 2,
            quantizer.find_upper_edge(np.array(maximum)) - step / 2,
        )
        ends, bounds = quantizer.quantize(np.array(edges)), np.array(support[:2])
        is_unseen = (ends[:, None] != quantizer.values).all(axis=1)
        is_on_bound = bounds - quantizer.tolerance <= ends
        is_on_bound &= ends <= bounds + quantizer.tolerance
        minimum, maximum = np.where(is_unseen & is_on_bound, bounds, ends)
    wrap_point = 0.0
    if support.periodic:
        first_edge = quantizer.find_lower_edge(np.array(minimum))
        last_edge = quantizer.upper.max(initial=-math.inf)
        wrap_point = max(float(first_edge), float(last_edge) - support.length)
    return replace(
        quantizer, minimum=float(minimum), maximum=float(maximum), wrap_point=wrap_point
    )
