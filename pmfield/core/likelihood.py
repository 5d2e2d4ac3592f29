"""Turn observations into the likelihood of a density on a grid.

Densities here are per `unit` of x, a typical length, so that nothing can overflow them.
Each builder also returns the constant that puts the log likelihood in the data's units.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pmfield.core.grid import Grid
from pmfield.data.observations import Observations, Rows, concatenate_rows
from pmfield.kernels.compile import Array
from pmfield.kernels.density.likelihood import Likelihood, Terms
from pmfield.kernels.density.meshing import add_linear_bins
from pmfield.kernels.density.quadrature import Quadrature

# The limit on distinct rows is 5 sqrt(N) within this range. Cost is linear in the rows,
# but more data can show finer differences.
_ROW_LIMIT_RANGE = 500, 2000
# In cell widths. No curve on the grid can tell a row within both limits from a point.
_MAX_POINT_WIDTH, _MAX_POINT_NOISE = 1e-4, 0.4
_MIN_NOISE_SD = 0.55  # In span widths. Narrower noise could miss every span's midpoint.


def build_quadrature(grid: Grid, unit: float, interpolate: bool = True) -> Quadrature:
    """For a log density that is linear between the centres, or constant in a cell."""
    if not interpolate:
        return Quadrature(grid.widths / unit, np.empty(0))
    flat = np.zeros(grid.cells)
    flat[0], flat[-1] = grid.margins[0] / unit, grid.margins[1] / unit
    return Quadrature(flat, grid.steps[: grid.knots.size - 1] / unit)


def bin_linearly(grid: Grid, lower: Array, upper: Array, counts: Array) -> Array:
    """Spread counts evenly over their intervals, and bin them linearly at centres."""
    knots = grid.knots
    binned = np.zeros(knots.size)
    if grid.periodic:
        start = grid.support.wrap(lower, knots[0])
        lower, upper = start, start + (upper - lower)
        wrapping = np.where(upper > knots[-1], counts, 0.0)
        period = grid.length
        add_linear_bins(knots, lower - period, upper - period, wrapping, binned)
    add_linear_bins(knots, lower, upper, counts, binned)
    if grid.periodic:
        binned[0] += binned[-1]
    return binned[: grid.cells]


def build_binned_likelihood(
    observations: Observations, grid: Grid, unit: float
) -> tuple[Likelihood, float]:
    """Treat each row as points spread evenly over it, which suits narrow rows."""
    rows = observations.rows
    counts = bin_linearly(grid, rows.lower, rows.upper, rows.counts)
    likelihood = Likelihood(build_quadrature(grid, unit), counts)
    constant = observations.intervals.sum_log_widths() - counts.sum() * math.log(unit)
    return likelihood, float(constant)


def build_exact_likelihood(
    observations: Observations, grid: Grid, unit: float
) -> tuple[Likelihood, float]:
    """Give every interval and every noisy row its exact probability."""
    measured_points, measured = _split_off_points(observations.measured, grid)
    interval_points, intervals = _split_off_points(observations.intervals, grid)
    points = Observations(observations.exact, measured_points, interval_points)
    likelihood, constant = build_binned_likelihood(points, grid, unit)
    rows, row_constant = _build_terms(concatenate_rows(measured, intervals), grid, unit)
    truncations, truncation_constant = _build_terms(
        observations.truncations, grid, unit
    )
    constant += row_constant - truncation_constant - measured.sum_log_widths()
    return likelihood._replace(rows=rows, truncations=truncations), constant


def _split_off_points(rows: Rows, grid: Grid) -> tuple[Rows, Rows]:
    """Return the rows that are as good as points on this grid, and the others."""
    width = grid.interpolate(grid.widths, grid.compute_fractional_index(rows.lower))
    is_point = rows.upper - rows.lower <= _MAX_POINT_WIDTH * width
    is_point &= rows.noise <= _MAX_POINT_NOISE * width
    if not grid.periodic:
        is_point &= (rows.lower >= grid.knots[0]) & (rows.upper <= grid.knots[-1])
    return rows.take(is_point), rows.take(~is_point)


def _build_terms(rows: Rows, grid: Grid, unit: float) -> tuple[Terms, float]:
    """Return the rows as the kernels take them, and the log of the factors left out."""
    rows = _merge_rows(rows, grid, unit)
    noiseless, noisy = rows.take(rows.noise == 0), rows.take(rows.noise > 0)
    start = grid.compute_fractional_index(noiseless.lower)
    stop = grid.compute_fractional_index(noiseless.upper)
    if grid.periodic:
        is_whole_period = noiseless.upper - noiseless.lower > (1 - 1e-9) * grid.length
        # The offset maps a whole period to `grid.cells`, not to 0.
        unwrapped = start + ((stop - start - 1e-6) % grid.cells + 1e-6)
        stop = np.where((stop < start) | is_whole_period, unwrapped, stop)
    weights = np.empty((0, 0))
    if noisy.counts.size:
        weights = _compute_span_weights(noisy, grid)
    # With every weight at most 1, nothing overflows in any unit.
    maxima = weights.max(axis=1, initial=0.0)
    counts = np.r_[noiseless.counts, noisy.counts]
    terms = Terms(start, stop, weights / maxima[:, None], counts)
    return terms, float(noisy.counts @ np.log(maxima))


def _merge_rows(rows: Rows, grid: Grid, unit: float) -> Rows:
    """Merge equal rows. If too many remain, replace similar rows by their mean.

    Similar noisy rows become two rows, which have their mean and their variance.
    """
    origin = float(np.median(grid.knots))
    order, starts, is_lossless = _group_rows(rows, grid, unit, origin)
    totals = np.add.reduceat(rows.counts[order], starts)
    if is_lossless:
        return rows.take(order[starts])._replace(counts=totals)

    def average(values: Array) -> Array:
        return np.add.reduceat((values * rows.counts)[order], starts) / totals

    merged = Rows(
        origin + average(rows.lower - origin),
        origin + average(rows.upper - origin),
        totals,
        unit * np.sqrt(average((rows.noise / unit) ** 2)),
    )
    finite_end = np.where(np.isinf(rows.lower), rows.upper, rows.lower)
    x = np.nan_to_num(finite_end - origin, posinf=0.0) / unit
    is_noisy = merged.noise > 0
    sd = unit * np.sqrt(np.maximum(average(x**2) - average(x) ** 2, 0.0))[is_noisy]
    lower, upper, counts, noise = merged.take(is_noisy)
    halves = (Rows(lower + s, upper + s, counts / 2, noise) for s in (-sd, sd))
    return concatenate_rows(merged.take(~is_noisy), *halves)


def _group_rows(
    rows: Rows, grid: Grid, unit: float, origin: float
) -> tuple[NDArray[np.intp], NDArray[np.intp], bool]:
    """Quantise the rows ever more coarsely, until there are few enough groups.

    Returns the order that sorts the rows by group, where each group starts in it, and
    whether only equal rows were grouped.
    """
    lower, upper, counts, noise = rows
    is_noisy = noise > 0
    middle_index = (grid.knots.size - 1) / 2
    indices = [grid.compute_fractional_index(x) - middle_index for x in (lower, upper)]
    log2_noise = np.log2(np.where(is_noisy, noise / unit, 1.0))
    max_rows = np.clip(5 * counts.sum() ** 0.5, *_ROW_LIMIT_RANGE)
    keys: list[NDArray[Any]] = [lower, upper, noise]
    step = 0.0
    while True:
        order = np.lexsort(keys)
        is_new = np.any([key[order][1:] != key[order][:-1] for key in keys], axis=0)
        starts = np.flatnonzero(np.r_[counts.size > 0, is_new])
        split_count = np.count_nonzero(is_noisy[order[starts]]) if step else 0
        if starts.size + split_count <= max_rows:
            return order, starts, step == 0
        step = 1.5 * step or 0.25
        noise_class = np.round(log2_noise * 3 / step**0.5)
        noise_width = unit * 2 ** (noise_class * step**0.5 / 3) * 2
        keys = [np.isinf(lower), np.isinf(upper), is_noisy, noise_class]
        for end, index in zip((lower, upper), indices, strict=True):
            # A noisy row is smooth on the scale of its noise, and others of a cell.
            position = np.where(is_noisy, (end - origin) / noise_width, index)
            keys.append(np.round(position / step))


def _compute_span_weights(rows: Rows, grid: Grid) -> Array:
    """Return each noisy row's probability, or a point's density, given each span."""
    from scipy.special import ndtr

    lower, upper, _, noise = (column[:, None] for column in rows)
    spans = np.diff(grid.knots)
    # Moving a span's mass to its midpoint adds a variance of span^2 / 12, which is
    # therefore taken out of the noise.
    sd = noise * np.sqrt(1 - np.minimum(spans / noise, 3) ** 2 / 12)
    sd = np.maximum(sd, _MIN_NOISE_SD * spans)
    shifts = np.zeros(1)
    if grid.periodic:  # The wrapped normal, out to 6 sd.
        period_count = min(np.ceil(6 * noise.max() / grid.length), 50) + 2
        shifts = np.arange(-period_count, period_count + 1) * grid.length
    is_narrow = rows.upper - rows.lower < 1e-4 * rows.noise
    factor = np.where(upper > lower, upper - lower, 1.0)[is_narrow] / np.sqrt(2 * np.pi)
    weights = np.zeros(sd.shape)
    for shift in shifts:
        a = (lower - grid.knots[:-1] - spans / 2 + shift) / sd
        b = (upper - grid.knots[:-1] - spans / 2 + shift) / sd
        height = np.exp(-0.5 * np.minimum(np.abs(a[is_narrow]), 1e3) ** 2)
        weights[is_narrow] += factor * height / sd[is_narrow]
        a, b = a[~is_narrow], b[~is_narrow]
        weights[~is_narrow] += np.where(a > 0, ndtr(-a) - ndtr(-b), ndtr(b) - ndtr(a))
    return weights
