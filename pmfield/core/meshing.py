"""Choose a grid's centres: close together wherever the data show structure."""

import math
from typing import NamedTuple

import numpy as np

from pmfield.data.observations import Observations, Rows
from pmfield.data.support import Support
from pmfield.kernels.compile import Array
from pmfield.kernels.density.meshing import (
    compute_cell_widths,
    compute_even_quantiles,
    generate_knots,
    merge_limits,
)
from pmfield.validation import MAX_KNOTS

MIN_FULL_BIN_COUNT = 10  # An outermost bin with so many values is an edge, not a tail.
# The relative growth from one cell to the next, by default and at a low resolution.
_GRADING, _MAX_GRADING = 0.3, 0.6
_MAX_HALVINGS = 15  # Of the sample, into quantiles. It bounds the cost at a large N.
_MAX_RELATIVE_DISTANCE = 1e120  # In interquartile ranges. Its square must be finite.


class DataGeometry(NamedTuple):
    """Where the data lie on their grid. Priors are centred and scaled by these."""

    size: float  # The number of points.
    middle: int  # The index of the centre in the middle of the data.
    extent: tuple[float, float]  # The range of the data.
    scale: float  # Their interquartile range.
    clearance: tuple[float, float]  # The finest distance to resolve at each bound.
    tail_scales: tuple[float, float]  # The mean excess of the outer sqrt(N) points.


def compute_padding(size: float) -> float:
    """Return how far a density may extend past `size` points, in data ranges."""
    size = max(size, 1.0)
    return max(0.15, 2.2 / size**0.5) + 8 / size**2


class _QuantileSummary(NamedTuple):
    """A sample as 2**k + 1 evenly spaced quantiles."""

    quantiles: Array
    resolutions: Array  # The finest useful cell for the rows at each quantile.
    size: float
    extent: tuple[float, float]
    end_counts: tuple[float, float]  # The counts of the first and last rows.
    median: float
    scale: float  # The interquartile range or, if that is 0, a resolution or the range.

    def compute_tail_scales(self) -> tuple[float, float]:
        x, resolutions = self.quantiles, self.resolutions
        low, high = self.extent
        k = min(max(round(x.size / max(self.size, 1) ** 0.5), 2), x.size // 2)
        below = x[k] - x[:k].sum() / k + resolutions[0] + x[0] - low
        above = x[-k:].sum() / k - x[-k - 1] + resolutions[-1] + high - x[-1]
        min_scale = self.scale / 100
        return max(float(below), min_scale), max(float(above), min_scale)


def choose_centers(
    observations: Observations,
    support: Support,
    resolution: float = 1.0,
    min_cells: int = 0,
    padding_ranges: float = 8.0,
    max_cells: float = np.inf,
) -> tuple[Array, DataGeometry]:
    """Return centres for these data, out to `padding_ranges` on an unbounded side.

    With `min_cells`, no cell is wider than those of that uniform grid. Above
    `max_cells`, the centres are thinned evenly. Periodic centres start from the
    densest point, where the periodic solver is most accurate.
    """
    summary = _summarise(observations, support)
    start, end = low, high = summary.extent
    cell_count = 8 * max(summary.size, 16) ** 0.25
    max_width = (high - low) / max(cell_count / 1.5, 16)
    # Each limit is a position, and the maximum width of a cell there.
    limits = [(low + (high - low) * k / 8, max_width) for k in range(9)]
    clearance = 0.0, 0.0
    if not support.periodic:
        clearance = _compute_clearance(summary, support, max_width)
        limits += _limit_widths_at_ends(summary, support, clearance)
        margin = padding_ranges * (
            (high - low) * max(1.0, compute_padding(summary.size))
        )
        start = support.lower if math.isfinite(support.lower) else low - margin
        end = support.upper if math.isfinite(support.upper) else high + margin
    centre = summary.median if start < summary.median < end else (low + high) / 2
    if min_cells:
        # The paper's model is defined on a box, and its anchors are in the middle.
        is_bounded = np.isfinite(support.length)
        box = (start, end) if is_bounded else (low, high)
        points = np.linspace(*box, min_cells // 2 + 1)
        limits += [(point, (box[1] - box[0]) / min_cells) for point in points]
        centre = (box[0] + box[1]) / 2 if is_bounded else centre
    limits.append((centre, min(centre - start, end - centre) / 4))

    widths = compute_cell_widths(
        summary.quantiles,
        summary.resolutions,
        max(summary.size, 1.0),
        cell_count,
        8 * summary.scale / cell_count,
        support.periodic,
    )
    grading = min(_GRADING / resolution, _MAX_GRADING)
    positions, widths = merge_limits(
        summary.quantiles, widths, np.array(sorted(limits)), float(resolution), grading
    )
    # Knots run outwards from the centre, so that reflected data get reflected knots.
    upper_edge = np.inf if math.isfinite(support.upper) else high
    lower_edge = np.inf if math.isfinite(support.lower) else -low
    up = generate_knots(positions, widths, grading, centre, end, upper_edge)
    down = generate_knots(
        -positions[::-1], widths[::-1].copy(), grading, -centre, -start, lower_edge
    )
    if (stride := int((up.size + down.size) / max_cells) + 1) > 1:
        up, down = (np.append(half[:-1:stride], half[-1]) for half in (up, down))
    knots = np.concatenate([-down[:0:-1], up])
    if knots.size > MAX_KNOTS:
        raise ValueError(
            f"These data need {knots.size:,} knots, past the limit of {MAX_KNOTS:,}. "
            "Lower `resolution`."
        )
    geometry = DataGeometry(
        summary.size,
        down.size - 1,
        summary.extent,
        summary.scale,
        clearance,
        summary.compute_tail_scales(),
    )
    return knots[:-1] if support.periodic else knots, geometry


def _compute_clearance(
    summary: _QuantileSummary, support: Support, default: float
) -> tuple[float, float]:
    """Return the cell width that resolves the gap between the data and each bound."""
    gaps = summary.quantiles[0] - support.lower, support.upper - summary.quantiles[-1]
    below, above = (max(gaps[k] / 8, summary.resolutions[k]) for k in (0, -1))
    return below or default, above or default


def _limit_widths_at_ends(
    summary: _QuantileSummary, support: Support, clearance: tuple[float, float]
) -> list[tuple[float, float]]:
    """Return (position, maximum width) at finite bounds and at sharp edges."""
    bounds = support.lower, support.upper
    limits = [(bounds[k], clearance[k]) for k in (0, -1) if math.isfinite(bounds[k])]
    for k in (0, -1):  # A full bin with nothing beyond it ends sharply.
        edge, resolution = summary.extent[k], summary.resolutions[k]
        is_full = summary.end_counts[k] >= MIN_FULL_BIN_COUNT
        is_closed = abs(edge - summary.quantiles[k]) < 5 * resolution
        if is_full and is_closed and edge != bounds[k]:
            limits.append((edge, resolution / (4 + summary.end_counts[k] ** 0.5 / 2)))
    return limits


def _summarise(observations: Observations, support: Support) -> _QuantileSummary:
    if observations.all_exact:
        lower, upper, counts, resolutions = observations.exact
        low, high = float(lower[0]), float(upper[-1])
    else:
        x, counts, resolutions, (low, high) = _locate_rows(observations.rows, support)
        lower = upper = x
    size = float(counts.sum())
    if support.periodic:
        x, counts, resolutions = _rotate_to_densest(
            lower + (upper - lower) / 2, counts, resolutions, support.length
        )
        lower, upper, low, high = x, x, float(x[0]), float(x[-1])
    if high - low <= 64 * math.ulp(low):
        raise ValueError(
            f"All {size:.0f} values equal {low:g}, so there is no spread to estimate. "
            "If they were rounded, pass pmf.Intervals(lower, upper)."
        )
    if not 1e-290 < high - low < 1e298:
        raise ValueError(f"The data span {low:g} to {high:g}. Change their unit.")

    block_count = 2 ** min(int(math.log2(max(size / 2, 4))), _MAX_HALVINGS)
    quantiles, resolutions = compute_even_quantiles(
        lower, upper, counts, resolutions, block_count
    )
    quarter = block_count // 4
    lower_quartile, median, upper_quartile = quantiles[quarter:-1:quarter].tolist()
    scale = max(upper_quartile - lower_quartile, float(resolutions[2 * quarter]))
    scale = scale or high - low
    distances = [abs(end - median) for end in (low, high, support.lower, support.upper)]
    if max(d for d in distances if d < np.inf) / _MAX_RELATIVE_DISTANCE > scale:
        raise ValueError(
            "A value or a bound lies over 1e120 interquartile ranges from the median. "
            "Give None for no bound, or fit the logs of the values."
        )
    end_counts = counts[0], counts[-1]
    return _QuantileSummary(
        quantiles, resolutions, size, (low, high), end_counts, median, scale
    )


def _locate_rows(
    rows: Rows, support: Support
) -> tuple[Array, Array, Array, tuple[float, float]]:
    """Return the rows' sorted positions, counts and resolutions, and their extent."""
    is_informative = np.isfinite(rows.lower) | np.isfinite(rows.upper)
    if not is_informative.any():
        raise ValueError(f"All {is_informative.size} intervals run from -inf to inf.")
    lower, upper, counts, noise = rows.take(is_informative)
    is_open_below, is_open_above = np.isinf(lower), np.isinf(upper)
    lower = np.where(is_open_below, upper, lower)
    upper = np.where(is_open_above, lower, upper)
    low, high = float((lower - noise).min()), float((upper + noise).max())
    if low == high and np.isfinite(support.length):
        low, high = support.lower, support.upper
    if low == high:
        raise ValueError(f"All {lower.size} intervals have their one end at {low:g}.")
    data_range = high - low
    x = lower + (upper - lower) / 2
    resolutions = (upper - lower) / 2 + noise / 4
    if np.count_nonzero(is_open := is_open_below | is_open_above):
        resolutions[is_open] = data_range / 40
        # Rows that are censored in the outer tenth of the range need room beyond it.
        below = counts[is_open_below & (upper <= low + data_range / 10)].sum()
        above = counts[is_open_above & (lower >= high - data_range / 10)].sum()
        low -= data_range * _compute_censored_padding(below / counts.sum())
        high += data_range * _compute_censored_padding(above / counts.sum())
    low, high = max(low, support.lower), min(high, support.upper)

    x = support.wrap(x) if support.periodic else np.clip(x, low, high)
    order = np.argsort(x, kind="stable")
    x, counts, resolutions = x[order], counts[order], resolutions[order]
    # Rows at one position are merged, so that roundoff cannot change their order.
    starts = np.concatenate(
        ([True], x[1:] - x[:-1] > 1e-6 * resolutions[1:])
    ).nonzero()[0]
    totals = np.add.reduceat(counts, starts)
    resolutions = np.add.reduceat(counts * resolutions, starts)
    resolutions /= np.maximum(totals, 1e-300)
    return x[starts], totals, resolutions, (float(low), float(high))


def _compute_censored_padding(censored_fraction: float) -> float:
    """Return the further ranges that hold 99% of the mass, at a constant hazard.

    That is at most 32 ranges, and at least twice the root of `censored_fraction`.
    """
    survival = min(max(censored_fraction, 0.01), 0.87)
    return max(math.log(0.01) / math.log(survival) - 1, 2 * censored_fraction**0.5)


def _rotate_to_densest(
    x: Array, counts: Array, resolutions: Array, period: float
) -> tuple[Array, Array, Array]:
    """Return the points over one period from the densest, which is at both ends."""
    radius = max(1, x.size // 10)  # Of the neighbourhood that measures the density.
    index = np.arange(-radius, x.size + radius + 1)
    unwrapped = x[index % x.size] + period * (index // x.size)
    midranks = counts[index % x.size].cumsum() - counts[index % x.size] / 2
    widths = unwrapped[2 * radius : -1] - unwrapped[: -2 * radius - 1]
    masses = midranks[2 * radius : -1] - midranks[: -2 * radius - 1]
    turns, index = np.divmod(np.argmin(widths / masses) + np.arange(x.size + 1), x.size)
    counts = counts[index]
    counts[[0, -1]] /= 2
    return x[index] + period * turns, counts, resolutions[index]
