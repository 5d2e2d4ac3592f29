"""Plots of a one-dimensional fit."""

from typing import TYPE_CHECKING, Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator
from matplotlib.typing import ColorType

from pmfield.data.time_encoding import TimeEncoding
from pmfield.plotting import data_layers
from pmfield.plotting.axes import (
    annotate_hidden_rows,
    draw_in_days,
    get_axes_state,
    label_rate_axis,
    label_value_axis,
    scale_ticks,
)
from pmfield.plotting.plot_data import PlotData, compute_plot_data, needs_log_axis
from pmfield.univariate.contents import Contents

if TYPE_CHECKING:
    import xarray as xr

_AXIS_LABELS = {
    "pdf": "density",
    "cdf": "cumulative probability",
    "sf": "survival",
    "hazard": "hazard",
}
# In typical heights. A pole, or an unconstrained band, would flatten the rest.
_MAX_VISIBLE_HEIGHT = 2.5
_MAX_THICK_STEMS = 40


def plot_fit(
    fit: Any,
    ax: Axes | None,
    kind: str,
    prob: float,
    data: bool,
    xlim: tuple[float, float] | None,
    log: bool | None,
    time_encoding: TimeEncoding,
    line_options: dict[str, Any],
) -> Axes:
    """Implement `Fit.plot`, which describes the arguments."""
    if kind not in _AXIS_LABELS:
        raise ValueError(f"kind must be one of {list(_AXIS_LABELS)}, not {kind!r}.")
    ax = plt.gca() if ax is None else ax
    if log is None:
        is_positive = time_encoding.kind != "date" and (xlim is None or min(xlim) > 0)
        can_choose = is_positive and not ax.has_data()
        log = ax.get_xscale() == "log" or (can_choose and needs_log_axis(fit.contents))
    plot_data = compute_plot_data(fit, kind, prob, log, xlim)
    draw_plot_data(fit.contents, plot_data, ax, kind, time_encoding, data, line_options)
    return ax


def draw_plot_data(
    contents: Contents,
    plot_data: PlotData,
    ax: Axes,
    kind: str,
    time_encoding: TimeEncoding,
    show_data: bool,
    line_options: dict[str, Any],
    show_band: bool = True,
) -> Line2D:
    """Add one fit to the axes, and return its line."""
    top = ax.dataLim.y1 if ax.has_data() else 0.0
    is_overlay = ax.has_data() or "label" in line_options
    estimate, _, upper = plot_data.curves
    if plot_data.log and ax.get_xscale() != "log":
        ax.set_xscale("log")
    with draw_in_days(ax, time_encoding):
        (line,) = ax.plot(plot_data.x, estimate, **line_options)
        line.sticky_edges.y.append(0.0)
        color = line.get_color()
        if plot_data.is_discrete:  # Only the stems show. The line is for the legend.
            line.set(linestyle="none", marker="o", markersize=4, markevery=[])
        else:
            if show_band:
                _plot_band(contents, plot_data, ax, color)
            if not estimate.any():
                line.set_data([], [])
            is_probability = kind in ("cdf", "sf")
            limit = (
                1 if is_probability else _MAX_VISIBLE_HEIGHT * plot_data.typical_height
            )
            top = max(top, min((upper if show_band else estimate).max(), limit))
        if plot_data.values.size:
            top = max(top, _plot_stems(contents, plot_data, ax, color, top))
        if show_data and contents.observations.size:
            data_color = color if is_overlay else None
            top = max(
                top, _plot_observations(contents, plot_data, ax, kind, data_color)
            )
        ax.dataLim.intervaly = 0.0, top  # Unlike `set_ylim`, this keeps autoscaling on.
        ax.autoscale_view()
    _label_axes(contents, plot_data, ax, kind, time_encoding)
    return line


def _plot_band(
    contents: Contents, plot_data: PlotData, ax: Axes, color: ColorType
) -> None:
    """Shade the band, and hatch the ranges that the data do not identify."""
    x, (_, lower, upper) = plot_data.x, plot_data.curves
    ax.fill_between(x, lower, upper, color=color, alpha=0.25, linewidth=0)
    stated = contents.tie_model.identified
    first, last = stated if stated.size else contents.observations.identified
    if contents.is_extrapolated:
        first = last = x[0]
    for start, end in ((x[0], first), (last, x[-1])):
        if start < end:
            ax.axvspan(start, end, fill=False, hatch="//", ec=color, alpha=0.25, lw=0)


def _plot_observations(
    contents: Contents,
    plot_data: PlotData,
    ax: Axes,
    kind: str,
    color: ColorType | None,
) -> float:
    """Draw the data, in grey if `color` is None. Return the height to keep in view."""
    height = 0.0
    if kind in ("cdf", "sf"):
        data_layers.plot_kaplan_meier(contents, plot_data, ax, kind, color)
    elif kind == "pdf":
        if plot_data.curves[0].any() or plot_data.is_discrete:
            height = data_layers.plot_histogram(contents, plot_data, ax, color)
        ticks = data_layers.select_rug_values(contents, plot_data)
        style: Any = {"color": color or "0.3", "alpha": 0.5, "linewidth": 0.7}
        ax.vlines(ticks, 0, 0.025, transform=ax.get_xaxis_transform(), **style)
    annotate_hidden_rows(ax, data_layers.count_rows_outside(contents, plot_data))
    return height


def _label_axes(
    contents: Contents,
    plot_data: PlotData,
    ax: Axes,
    kind: str,
    time_encoding: TimeEncoding,
) -> None:
    unit = label_value_axis(ax.xaxis, contents.name, time_encoding)
    quantity = _AXIS_LABELS[kind]
    if kind == "pdf" and (plot_data.is_discrete or not plot_data.curves.any()):
        quantity = "probability"
    elif kind == "pdf" and plot_data.log:
        quantity = "density of log x"
    limits, stated = (
        np.array(plot_data.truncation_interval),
        contents.tie_model.identified,
    )
    if stated.size:  # For rounded values, the limits were moved to the edges of cells.
        limits = np.where(np.isclose(stated, limits, 0, contents.step), stated, limits)
    ends = zip(("from", "up to"), limits, contents.curve.support(), strict=True)
    phrases = [
        f"{preposition} {time_encoding.format_value(limit, np.ptp(plot_data.x))}"
        for preposition, limit, bound in ends
        if np.isfinite(limit) and limit != bound
    ]
    suffix = f", {' '.join(phrases)}" if phrases and kind != "hazard" else ""
    is_rate = quantity in ("density", "hazard")
    label_rate_axis(ax.yaxis, quantity, unit if is_rate else "", suffix)


def _plot_stems(
    contents: Contents, plot_data: PlotData, ax: Axes, color: ColorType, top: float
) -> float:
    """Draw the stems, and return their height. The curves reach up to `top`."""
    values, step = plot_data.values, contents.tie_model.finest_lattice[0]
    state = get_axes_state(ax)
    if "stem_width" not in state:
        state["stem_width"] = _create_stem_scale(plot_data, ax, step, top)
    heights = plot_data.masses / state["stem_width"]
    if (
        plot_data.log and (is_zero := values == 0).any()
    ):  # It is drawn left of the curve.
        lower, upper = plot_data.x[[0, -1]]
        values = np.where(is_zero, lower * (lower / upper) ** 0.04, values)
        tip = values[is_zero][0], heights[is_zero][0]
        ax.annotate("at 0", tip, (5, -3), textcoords="offset points", color=color)
    is_crowded = values.size > _MAX_THICK_STEMS
    ax.vlines(values, 0, heights, color=color, linewidth=0.8 if is_crowded else 1.4)
    ax.scatter(values, heights, 6 if is_crowded else 16, color=color, zorder=3)
    if plot_data.stem_intervals is None:
        return float(heights.max())
    lower, upper = plot_data.stem_intervals / state["stem_width"]
    for bar in ax.bar(
        values, upper - lower, 0.7 * step, lower, color=color, alpha=0.25
    ):
        bar.sticky_edges.y.clear()
    return float(upper.max())


def _create_stem_scale(plot_data: PlotData, ax: Axes, step: float, top: float) -> float:
    """Add a scale of probability, and return the probability per unit of density."""
    width = step
    if not plot_data.is_discrete:
        peak = min(plot_data.curves[0].max(), 2 * plot_data.typical_height or np.inf)
        if not peak:
            return 1.0
        min_width = 0.0 if plot_data.log else max(step, np.ptp(plot_data.x) / 150)
        width = max(plot_data.masses.max() / (1.2 * peak), min_width)
        width = min(width, 1 / max(top, peak))  # The scale ends at a probability of 1.
    elif not ax.get_ylabel().startswith("density"):
        scale_ticks(ax.yaxis, "", step)
        return step
    functions = lambda y: np.multiply(y, width), lambda p: np.divide(p, width)
    ax.secondary_yaxis("right", functions).set_ylabel("probability (stems)")
    return width


def plot_evidence(table: xr.Dataset, model: str, ax: Axes | None = None) -> Axes:
    """Draw the terms of one model's evidence against ell, each from its minimum."""
    ax = plt.gca() if ax is None else ax
    has_data_unit = bool(np.isfinite(table["ell"]).all())
    ell = table["ell" if has_data_unit else "relative_ell"]
    terms = {
        "minus log evidence": table["misfit"] + table["occam"],
        "kinetic and data terms": table["misfit"],
        "Occam term": table["occam"],
    }
    for (name, values), style in zip(terms.items(), ("-", "--", ":"), strict=True):
        ax.semilogx(ell, values - values.min(), style, label=name)
    unit = "the units of x" if has_data_unit else "the units of the model's axis"
    ax.set(xlabel=f"ℓ, in {unit}", ylabel="nats above the lowest", title=model)
    ax.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
    ax.xaxis.set_major_formatter("{x:g}")
    ax.xaxis.set_minor_formatter("")
    ax.legend()
    return ax
