"""Plots of joint fits."""

from typing import Any, NamedTuple, Protocol

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.contour import ContourSet
from matplotlib.figure import Figure
from matplotlib.transforms import Bbox
from matplotlib.typing import ColorType
from numpy.typing import ArrayLike

from pmfield.bivariate.average import find_contour_levels
from pmfield.bivariate.axes import Axis
from pmfield.bivariate.draws import JointDraws
from pmfield.bivariate.inference import JointContents
from pmfield.kernels.compile import Array
from pmfield.plotting.axes import (
    annotate_hidden_rows,
    compute_epoch_shift,
    draw_in_days,
    escape_label,
    get_axes_state,
    get_next_color,
    label_value_axis,
)
from pmfield.plotting.plot_data import compute_plot_data, spans_decades
from pmfield.results.dated import DatedFit
from pmfield.results.fit import Fit
from pmfield.validation import as_probability

_MIN_MESH_SIZE = 110  # Points to a side, for the shading.
_MAX_MESH_SIZE = 330
_DRAW_COUNT = 120
_MAX_MARKER_AREA = 120.0  # In square points.
_STEM_WIDTH = 0.1  # Of the axis. A stem is at least as tall as a bar of this width.
_LOG_DEPTH = 30  # Logs are clipped this far below the lowest contour, to stay finite.

type LogOption = bool | tuple[bool, bool] | None


class Joint(Protocol):
    """What the plots need of a `JointFit`, which imports this module."""

    contents: JointContents

    @property
    def days(self) -> Joint: ...
    def logpdf(self, points: ArrayLike) -> Array: ...
    def marginal(self, axis: int) -> Fit | DatedFit: ...
    def draws(self, size: int, random_state: int) -> JointDraws: ...


class _View(NamedTuple):
    """The limits of both axes, and whether each is logarithmic."""

    limits: list[tuple[float, float]]
    is_log: list[bool]

    def build_mesh(self, size: int) -> tuple[Array, Array, Array]:
        x, y = (
            (np.geomspace if is_log else np.linspace)(*limits, size)
            for limits, is_log in zip(self.limits, self.is_log, strict=True)
        )
        return x, y, np.stack(np.meshgrid(x, y), axis=-1)

    def compute_log_density(self, source: Joint | JointDraws, points: Array) -> Array:
        """Return the log density per unit area of the plot."""
        log_jacobian = np.log(np.maximum(points[..., self.is_log], 1e-300)).sum(axis=-1)
        return source.logpdf(points) + log_jacobian


def plot_contours(
    joint: Joint,
    ax: Axes | None = None,
    *,
    prob: ArrayLike = (0.68, 0.95),
    band: float | None = 0.9,
    filled: bool = True,
    data: bool = True,
    xlim: tuple[Any, Any] | None = None,
    ylim: tuple[Any, Any] | None = None,
    log: LogOption = None,
    color: ColorType | None = None,
    label: str | None = None,
    numbers: bool = True,
) -> Axes:
    """Draw the highest-density region of each `prob`, and the data.

    Each region is shaded twice: over the points that may lie in it, and over those that
    surely do, by a pointwise credible band of probability `band`. `numbers` writes each
    `prob` on its edge. Without a band, `filled` says whether the regions are shaded.
    A column that spans decades gets a `log` axis, and the regions
    are then those of its log.
    """
    tail = None if band is None else (1 - as_probability(band, "band")) / 2
    ax = plt.gca() if ax is None else ax
    with draw_in_days(ax, *(column.time_encoding for column in joint.contents.columns)):
        earlier_limits = [ax.dataLim.frozen()] if ax.has_data() else []
        if log is None and (
            earlier_limits or "log" in (ax.get_xscale(), ax.get_yscale())
        ):
            log = ax.get_xscale() == "log", ax.get_yscale() == "log"
        view = choose_view(joint.contents, log, (xlim, ylim))
        if view.is_log[0]:
            ax.set_xscale("log")
        if view.is_log[1]:
            ax.set_yscale("log")
        color = get_next_color(ax) if color is None else color
        if data and joint.contents.plotted_points.size:
            _plot_points(
                joint.contents, view, ax, color if earlier_limits or label else "0.2"
            )
        probabilities = np.unique(np.asarray(prob, dtype=float))[::-1]
        contours = _plot_regions(
            joint.days, view, ax, probabilities, tail, color, filled
        )
        if label is not None:
            ax.plot([], [], color=color, label=escape_label(label))
        # The data limits leave out far points, so that autoscaling can stay on.
        ax.dataLim.set(Bbox.union([Bbox(np.transpose(view.limits)), *earlier_limits]))
        ax.autoscale_view()
        if xlim is not None:
            ax.set_xlim(view.limits[0])
        if ylim is not None:
            ax.set_ylim(view.limits[1])
        if numbers:
            percentages = (f"{100 * p:.4g}%" for p in probabilities)
            labels = dict(zip(contours.levels, percentages, strict=False))
            ax.clabel(contours, fmt=labels, fontsize="x-small", colors="0.1")
    for axis, column in zip((ax.xaxis, ax.yaxis), joint.contents.columns, strict=True):
        label_value_axis(axis, column.name, column.time_encoding)
    return ax


def plot_joint(joint: Joint, figure: Figure | None = None, **options: Any) -> Figure:
    """Draw the contours, with one marginal above them and the other to their right."""
    if figure is None:
        figure = plt.figure(figsize=(6, 6), layout="constrained")
    panels = [ax for ax in figure.axes if "joint_panel" in get_axes_state(ax)]
    if panels:
        top, main, side = panels
    else:
        (top, corner), (main, side) = figure.subplots(
            2, 2, sharex="col", sharey="row", width_ratios=(5, 1), height_ratios=(1, 5)
        )
        corner.remove()
        for ax in (top, main, side):
            get_axes_state(ax)["joint_panel"] = True
    color = options.pop("color", None) or get_next_color(main)
    plot_contours(joint, main, color=color, **options)
    band = options.get("band", 0.9)
    plot_marginal(joint.marginal(0), top, color, band)
    plot_marginal(joint.marginal(1), side, color, band, is_upright=False)
    if options.get("label") is not None:
        main.legend()
    return figure


def choose_view(
    contents: JointContents, log: LogOption, given: tuple[Any, Any] = (None, None)
) -> _View:
    view = _View([], [])
    for k, x in enumerate(_get_plotted_points(contents)):
        axis = contents.axes.pair[k ^ contents.axes.is_swapped]
        encoding = contents.columns[k].time_encoding
        limits = encoding.encode_pair(given[k], "limits")
        if log is None:
            is_linear = encoding.kind == "date" or axis.support.periodic
            is_positive = limits is None or min(limits) > 0
            is_log = not is_linear and is_positive and spans_decades(x)
        else:
            is_log = bool(np.broadcast_to(log, 2)[k])
        view.is_log.append(is_log)
        view.limits.append(
            _choose_limits(axis, x, is_log) if limits is None else limits
        )
    return view


def _choose_limits(axis: Axis, x: Array, is_log: bool) -> tuple[float, float]:
    """Cover nearly all of the mass, without far tails, and up to any bound nearby."""
    lower, upper, periodic = axis.support
    if periodic:
        return lower, upper
    if is_log:
        low, high = float(x[x > 0].min()), float(x.max())
        padding = (high / low) ** 0.15
        return max(lower, low / padding), min(upper, high * padding)
    quantiles = axis.unstandardize(axis.density.ppf([0.002, 0.05, 0.95, 0.998]))
    low, inner_low, inner_high, high = quantiles
    if axis.column is not None and axis.column.atoms.masses.max(initial=0) > 0.5:
        # A dominant point mass must not hide the other values.
        inner_low, inner_high = np.quantile(np.unique(x), [0.05, 0.95])
    max_extension = 1.5 * (inner_high - inner_low)
    low = max(min(low, x.min()), inner_low - max_extension)
    high = min(max(high, x.max()), inner_high + max_extension)
    padding = 0.08 * (high - low)
    low = lower if low - lower < 2 * padding else low - padding
    return low, upper if upper - high < 2 * padding else high + padding


def _get_plotted_points(contents: JointContents) -> Array:
    """Return the rows or, if none were saved, evenly spaced quantiles of each axis."""
    axes = contents.axes
    if not contents.plotted_points.size:
        levels = np.linspace(0, 1, 502)[1:-1]
        return axes.from_latent(
            np.array([a.latent_density.ppf(levels) for a in axes.pair])
        )
    pairs = zip(axes.pair, axes.reorder(contents.plotted_points), strict=True)
    return axes.reorder(np.array([axis.support.wrap(x) for axis, x in pairs]))


def _plot_points(
    contents: JointContents, view: _View, ax: Axes, color: ColorType
) -> None:
    points = _get_plotted_points(contents)
    x = points[0]
    size = np.clip(70 / x.size**0.45, 1.5, 10)
    alpha = np.clip(14 / x.size**0.55, 0.2, 0.7)
    (x_values, y_values), counts = np.unique(points, axis=1, return_counts=True)
    # The area of a marker shows how many rows coincide there.
    sizes = size * counts ** min(
        1, np.log(_MAX_MARKER_AREA / size) / np.log1p(counts.max())
    )
    ax.scatter(
        x_values,
        y_values,
        sizes,
        color=color,
        alpha=alpha,
        lw=0,
        rasterized=True,
        zorder=1.5,
    )
    low, high = np.sort(view.limits).T[..., None]
    hidden_count = ((points < low) | (points > high)).any(axis=0).sum()
    # Of a large sample only some points are drawn, so those cannot be counted.
    is_complete = x.size >= contents.size
    annotate_hidden_rows(ax, hidden_count if is_complete else 0, contents.omitted_count)


def _plot_regions(
    joint: Joint,
    view: _View,
    ax: Axes,
    probabilities: Array,
    tail: float | None,
    color: ColorType,
    filled: bool,
) -> ContourSet:
    """Shade the regions by a band with this `tail` probability. Return their edges."""
    latent_nodes, masses = joint.contents.average.nodes
    nodes = joint.contents.axes.from_latent(latent_nodes).T
    node_logs = view.compute_log_density(joint, nodes)
    levels = find_contour_levels(node_logs, masses, probabilities)
    x, y, points = view.build_mesh(_MAX_MESH_SIZE)
    logs = np.maximum(view.compute_log_density(joint, points), levels[0] - _LOG_DEPTH)
    contours = ax.contour(
        x,
        y,
        logs,
        np.unique(levels),
        colors=[color],
        linestyles="solid",
        linewidths=1.2,
    )
    heights = [logs - level for level in levels] * 2 * filled
    if tail is not None:
        # A region that fills little of the plot needs the fine mesh.
        filled_fraction = max((logs > levels[0]).mean(), 1e-9)
        size = _MIN_MESH_SIZE * np.sqrt(0.2 / filled_fraction)
        x, y, points = view.build_mesh(
            int(np.clip(size, _MIN_MESH_SIZE, _MAX_MESH_SIZE))
        )
        # Each draw has its own levels, by importance sampling from the estimate.
        draws, subset = joint.draws(_DRAW_COUNT, 0), slice(None, None, 7)
        draw_logs = view.compute_log_density(draws, nodes[subset])
        draw_masses = masses[subset] * np.exp(draw_logs - node_logs[subset])
        pairs = zip(draw_logs, draw_masses, strict=True)
        levels = np.array([find_contour_levels(*pair, probabilities) for pair in pairs])
        logs = np.maximum(
            view.compute_log_density(draws, points), levels.min() - _LOG_DEPTH
        )
        heights = [
            height
            for level in levels.T
            for height in np.quantile(logs - level[:, None, None], [tail, 1 - tail], 0)
        ]
    for height in heights:
        ax.contourf(x, y, height, [0, np.inf], colors=[color], alpha=0.13)
    return contours


def _get_epoch_shift(fit: Fit | DatedFit) -> float:
    return 0.0 if isinstance(fit, Fit) else compute_epoch_shift(fit.time_encoding)


def plot_marginal(
    fit: Fit | DatedFit,
    ax: Axes,
    color: ColorType,
    band: float | None,
    is_upright: bool = True,
) -> None:
    """Draw a density along an axis whose scale and limits are set already."""
    value_name, height_name = ("x", "y") if is_upright else ("y", "x")
    axis = ax.xaxis if is_upright else ax.yaxis
    limits = np.sort(axis.get_view_interval())
    shift = _get_epoch_shift(fit)
    fit = fit if isinstance(fit, Fit) else fit.days
    is_log = axis.get_scale() == "log"
    outline = compute_plot_data(fit, "pdf", band or 0.9, is_log, limits - shift)
    if outline.stem_intervals is not None:  # Each recordable value has a bar.
        step = fit.contents.tie_model.finest_lattice[0]
        x = np.add.outer(
            outline.values, step * np.array([-0.4, -0.4, 0.4, 0.4])
        ).ravel()
        heights = np.vstack([outline.masses, outline.stem_intervals]) / step
        y, lower, upper = np.kron(heights, [0, 1, 1, 0])
        top = 1.05 * upper.max(initial=0)
    else:
        x, (y, lower, upper) = outline.x, outline.curves
        # A pole would flatten the rest.
        top = min(1.05 * (upper if band else y).max(), 2.5 * outline.typical_height)
        # A curve of little mass must not look as heavy as a point mass beside it.
        length = np.ptp(np.log(limits) if is_log else limits)
        top = max(top, outline.masses.max(initial=0) / (_STEM_WIDTH * length))
        stems = 0.9 * top * outline.masses / outline.masses.max(initial=0.2)
        draw_stems = ax.vlines if is_upright else ax.hlines
        draw_stems(outline.values + shift, 0, stems, color=color)
    x = x + shift
    (line,) = ax.plot(*((x, y) if is_upright else (y, x)), color=color, linewidth=1.3)
    getattr(line.sticky_edges, value_name).extend(limits)
    fill = ax.fill_between if is_upright else ax.fill_betweenx
    fill(x, y, color=color, alpha=0.1, linewidth=0)
    if band is not None:
        fill(x, lower, upper, color=color, alpha=0.25, linewidth=0)
    state = get_axes_state(ax)
    top = state["top"] = max(top, state.get("top", 0.0))  # Earlier fits stay in view.
    ax.set(**{f"{height_name}lim": (0, top or 1.0), f"{height_name}ticks": []})
    ax.spines[["top", "right", "left" if is_upright else "bottom"]].set_visible(False)
