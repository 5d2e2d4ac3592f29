"""The data behind a fit, as a histogram, a rug or a Kaplan-Meier curve."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.typing import ColorType

from pmfield.data.observations import concatenate_rows
from pmfield.kernels.compile import Array
from pmfield.plotting.plot_data import PlotData
from pmfield.univariate.contents import Contents

_MAX_RUG_TICKS = 400
_MAX_CENSORING_TICKS = 100
_MAX_BAR_COUNT = 60
_MIN_HISTOGRAM_SIZE = 10


def plot_histogram(
    contents: Contents, plot_data: PlotData, ax: Axes, color: ColorType | None
) -> float:
    """Draw grey bars or, in a `color`, their outline. Return the height to show.

    Rows that are censored, or truncated at limits of their own, have no histogram.
    """
    curve, observations = contents.curve, contents.observations
    lower, upper, counts, _ = observations.rows
    has_one_truncation = all((e == e[:1]).all() for e in observations.truncations[:2])
    is_censored = not np.isfinite(upper - lower).all()
    if is_censored or not has_one_truncation or contents.size < _MIN_HISTOGRAM_SIZE:
        return 0.0
    mass_per_row = (1 - plot_data.masses.sum()) / observations.size
    if plot_data.is_discrete:
        lower = upper = contents.tie_model.values
        counts = contents.tie_model.weighted_counts
        if not counts.size:
            return 0.0
        mass_per_row = 1 / counts.sum()
    edges = _choose_bin_edges(contents, plot_data, lower.min(), upper.max())
    shifts = np.ptp(curve.knots) * np.array((-1, 0, 1) if curve.periodic else (0,))
    bin_counts = sum(_bin_rows(edges - shift, lower, upper, counts) for shift in shifts)
    bin_widths = np.diff(np.log(edges) if plot_data.log else edges)
    heights = mass_per_row * bin_counts / bin_widths
    if color is None:
        style: Any = {"color": "0.87", "edgecolor": "white", "lw": 0.5, "zorder": 0.5}
        ax.bar(edges[:-1], heights, np.diff(edges), align="edge", **style)
    else:
        ax.stairs(heights, edges, color=color, alpha=0.45, linewidth=0.7)
    second_tallest = np.sort(heights)[-2:][0]  # A bar at a pole would flatten the rest.
    return float(min(heights.max(), 1.6 * second_tallest))


def _choose_bin_edges(
    contents: Contents, plot_data: PlotData, least: float, greatest: float
) -> Array:
    """Prefer the data's own bins, then whole rounding cells, then equal bins."""
    lower, upper = plot_data.x[[0, -1]]
    intervals, is_periodic = contents.observations.intervals, contents.curve.periodic
    edges = np.unique(intervals[:2])
    edges = edges[(edges >= lower) & (edges <= upper)]
    is_binned = intervals.counts.sum() == contents.observations.size
    if is_binned and 2 < edges.size <= _MAX_BAR_COUNT:
        return edges
    if not is_periodic and max(lower, least) < min(upper, greatest):
        lower, upper = max(lower, least), min(upper, greatest)
    bar_count = int(np.clip(2 * contents.size**0.4, 5, _MAX_BAR_COUNT))
    if plot_data.log:
        return np.geomspace(lower, upper, bar_count + 1)
    step, origin = contents.tie_model.finest_lattice
    if not step or (is_periodic and not plot_data.is_discrete):
        return np.linspace(lower, upper, bar_count + 1)
    width = step
    if not plot_data.is_discrete:
        width *= np.ceil((upper - lower) / bar_count / step)
    first = origin + step * (np.round((lower - origin) / step + 1e-6) - 0.5)
    bar_count = max(np.ceil((upper - first) / width - 1e-6), 1)
    return first + width * np.arange(bar_count + 1)


def _bin_rows(edges: Array, lower: Array, upper: Array, counts: Array) -> Array:
    """Count each row evenly over its interval, so that the bins do not alias."""
    is_exact = upper == lower
    starts, widths = lower[~is_exact], (upper - lower)[~is_exact]
    totals = [counts[~is_exact] @ np.clip((e - starts) / widths, 0, 1) for e in edges]
    exact_counts, _ = np.histogram(lower[is_exact], edges, weights=counts[is_exact])
    return np.diff(totals) + exact_counts


def select_rug_values(contents: Contents, plot_data: PlotData) -> Array:
    """Return the values to mark singly: none, if a histogram shows them better."""
    rows, (lower, upper) = contents.observations.rows, plot_data.x[[0, -1]]
    widths = rows.upper - rows.lower
    # Rows at a point mass have its stem, so only the others are counted.
    if contents.observations.size > _MAX_RUG_TICKS and np.isfinite(widths).all():
        return np.empty(0)
    narrow = rows.take(widths < (upper - lower) / 100)
    x = contents.posterior.grid.support.wrap((narrow.lower + narrow.upper) / 2)
    x = x[(x >= lower) & (x <= upper)]
    return x[:: max(1, x.size // _MAX_RUG_TICKS)]


def count_rows_outside(contents: Contents, plot_data: PlotData) -> float:
    if contents.curve.periodic:
        return 0.0
    rows, (lower, upper) = contents.observations.rows, plot_data.x[[0, -1]]
    is_outside = (rows.upper < lower) | (rows.lower > upper)
    return float(rows.counts @ (is_outside & np.isfinite(rows.upper - rows.lower)))


def plot_kaplan_meier(
    contents: Contents,
    plot_data: PlotData,
    ax: Axes,
    kind: str,
    color: ColorType | None,
) -> None:
    """Draw the estimate, if there are only events, right censoring and late entry."""
    exact, measured, intervals, truncations = contents.observations
    tie_model, (lower, upper) = contents.tie_model, plot_data.x[[0, -1]]
    step = tie_model.finest_lattice[0]
    is_event = intervals.upper - intervals.lower <= 1.001 * step
    events = concatenate_rows(exact, measured, intervals.take(is_event))
    censored = intervals.take(~is_event)
    has_upper_limits = np.isfinite(np.r_[censored.upper, truncations.upper]).any()
    if events.noise.any() or has_upper_limits or not events.counts.size:
        return
    times, counts = (events.lower + events.upper) / 2, events.counts
    if tie_model.weighted_counts.size:
        times, counts = tie_model.values, tie_model.weighted_counts
    times, time_index = np.unique_inverse(times)
    counts = np.bincount(time_index, counts)

    def count_reaching(ends: Array, weights: Array) -> Array:
        """Return the total weight of the `ends` at or after each of the times."""
        totals = np.bincount(times.searchsorted(ends, "right"), weights, times.size + 1)
        return totals[::-1].cumsum()[::-1][1:]

    at_risk = count_reaching(times, counts)
    at_risk += count_reaching(censored.lower, censored.counts)
    at_risk -= count_reaching(
        np.nextafter(truncations.lower, -np.inf), truncations.counts
    )
    survival = np.r_[1, np.cumprod(1 - counts / np.maximum(at_risk, counts))]
    y = survival if kind == "sf" else 1 - survival
    x = np.r_[-np.inf, times, censored.lower.max(initial=times[-1])]
    style: Any = {"color": "0.25" if color is None else color, "linewidth": 0.8}
    ax.step(x.clip(lower, upper), np.r_[y, y[-1]], where="post", **style)
    ticks = censored.lower[(censored.lower >= lower) & (censored.lower <= upper)]
    if 0 < ticks.size <= _MAX_CENSORING_TICKS:
        heights = y[times.searchsorted(ticks, "right")]
        ax.plot(ticks, heights, "|", markersize=5, markeredgewidth=0.8, **style)
