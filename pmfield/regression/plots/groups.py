"""Draw the distributions of several groups: overlaid, as ridges or as violins."""

from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb

from pmfield.core.atoms import Atoms
from pmfield.data.time_encoding import NUMERIC_ENCODING
from pmfield.kernels.compile import Array
from pmfield.plotting.axes import (
    draw_in_days,
    escape_label,
    get_next_color,
    label_value_axis,
)
from pmfield.plotting.data_layers import select_rug_values
from pmfield.plotting.density import draw_plot_data
from pmfield.plotting.plot_data import PlotData, compute_plot_data
from pmfield.regression.contents import Contents
from pmfield.regression.fits import remove_heaps
from pmfield.regression.observations import compute_midpoints
from pmfield.regression.plots.layout import (
    label_levels,
    needs_log_response,
)
from pmfield.regression.summaries import Summary
from pmfield.results.fit import Fit
from pmfield.validation import as_probability

KINDS = ("overlay", "ridge", "violin", "cdf", "sf", "hazard")
SCALES = ("auto", "equal", "share", "height")
_SORT_KEYS = {"mean": Fit.mean, "sd": Fit.std, "median": Fit.median}
_MAX_LEGEND_SIZE = 10
_MAX_STEM_COUNT = 20  # Up to this many recordable values are stems in place of a curve.
_MAX_RUG_SIZE = 60
_MAX_SEPARATE_RIDGES = 8  # More overlap, so that each stays tall enough to read.
_MAX_HEIGHT_RATIO = 3.0  # Beyond it, equal areas would flatten the widest group.
_MAX_RELATIVE_HEIGHT = 1.35  # A pole is cut off here, in typical heights.
# How far a density is drawn beyond its identified range, and beyond all the data.
_UNIDENTIFIED_MARGIN, _DATA_MARGIN = 0.3, 0.15
_INCHES_PER_GROUP, _MAX_INCHES = 0.24, 16.0


class Group(NamedTuple):
    label: Hashable
    x: Array  # Its row of covariates.
    fit: Fit
    share: float = 1.0


def label_rows(contents: Contents, x: Array) -> tuple[str, list[str]]:
    """Return a title, and a label for each row from the covariates that vary."""
    items = contents.covariates.items
    varying = np.flatnonzero(np.ptp(x, axis=0)).tolist() or range(len(items))
    texts = [items[k].format_values(x[:, k]) for k in varying]
    title = ", ".join(items[k].name for k in varying)
    return title, list(map(", ".join, zip(*texts, strict=True)))


def plot_groups(
    contents: Contents,
    groups: Iterable[Group],
    title: str,
    ax: Axes | None,
    kind: str,
    scale: str,
    prob: float,
    log: bool | None,
    sort: Summary | None = None,
) -> Axes:
    for name, value, choices in (("kind", kind, KINDS), ("scale", scale, SCALES)):
        if value not in choices:
            raise ValueError(f"{name} must be one of {choices}, not {value!r}.")
    if not (sort is None or callable(sort) or sort in _SORT_KEYS):
        raise ValueError(
            f"sort must be a function of a Density or one of {list(_SORT_KEYS)}, not "
            f"{sort!r}."
        )
    prob, groups = as_probability(prob), list(groups)
    if sort is not None:
        compute_key: Any = sort if callable(sort) else _SORT_KEYS[sort]
        groups.sort(key=lambda group: compute_key(group.fit))
    log = needs_log_response(contents) if log is None else log
    if kind in ("cdf", "sf", "hazard"):
        plot_data = [compute_plot_data(g.fit, kind, prob, log) for g in groups]
    else:
        plot_data = _compute_densities(contents, groups, prob, log)
        plot_data = _scale_densities(groups, plot_data, kind, scale)
    if kind not in ("ridge", "violin"):
        ax = plt.gca() if ax is None else ax
        _draw_overlay(ax, contents, groups, plot_data, kind, title)
        return ax

    is_violin = kind == "violin"
    if ax is None and not plt.get_fignums():
        size = list(plt.rcParams["figure.figsize"])
        length = min(_INCHES_PER_GROUP * len(groups) + 1, _MAX_INCHES)
        size[not is_violin] = max(size[not is_violin], length)
        plt.figure(figsize=tuple(size), layout="constrained")
    ax = plt.gca() if ax is None else ax
    group_axis, value_axis = (ax.xaxis, ax.yaxis) if is_violin else (ax.yaxis, ax.xaxis)
    if log:
        (ax.set_yscale if is_violin else ax.set_xscale)("log")
    encodings = NUMERIC_ENCODING, contents.time_encoding
    with draw_in_days(ax, *(encodings if is_violin else encodings[::-1])):
        _draw_side_by_side(ax, groups, plot_data, is_violin)
    label_levels(group_axis, [group.label for group in groups], title)
    label_value_axis(value_axis, contents.name, contents.time_encoding)
    ax.yaxis.set_inverted(not is_violin)
    return ax


def _compute_densities(
    contents: Contents, groups: list[Group], prob: float, log: bool
) -> list[PlotData]:
    """Return stems if every group has few values, and else densities before heaping."""
    stems = []
    for group in groups:
        data = compute_plot_data(group.fit, "pdf", prob, log)
        if not data.is_discrete or data.values.size > _MAX_STEM_COUNT:
            break
        stems.append(data)
    else:
        return stems
    densities, data_range = [], np.zeros(2)
    if contents.rows is not None:
        y = compute_midpoints(contents.rows)
        data_range = np.array([np.nanmin(y), np.nanmax(y)])
    for _, x, fit, _ in groups:
        curve, draws = remove_heaps(contents, fit, fit.summary_draws, x)
        fit = Fit(fit.contents._replace(curve=curve, posterior=draws, quantizer=None))
        data = compute_plot_data(fit, "pdf", prob, log, levels=False)
        ends = np.clip(fit.identified, data.x[0], data.x[-1])
        limits = _pad_range(ends, _UNIDENTIFIED_MARGIN).clip(data.x[0], data.x[-1])
        if not (log or fit.contents.is_extrapolated) and np.ptp(data_range) > 0:
            limits = limits.clip(*_pad_range(data_range, _DATA_MARGIN))
        if 0 < np.ptp(limits) < np.ptp(data.x):
            data = compute_plot_data(fit, "pdf", prob, log, limits, levels=False)
        densities.append(data)
    return densities


def _pad_range(ends: Array, fraction: float) -> Array:
    return ends + fraction * np.ptp(ends) * np.array([-1, 1])


def _scale_densities(
    groups: list[Group], plot_data: list[PlotData], kind: str, scale: str
) -> list[PlotData]:
    heights = np.array([data.typical_height for data in plot_data])
    is_uneven = heights.max() > _MAX_HEIGHT_RATIO * heights.min()
    if scale == "auto" and kind != "overlay" and is_uneven:
        scale = "height"
    if scale == "share":
        return [
            d.scale_heights(g.share) for g, d in zip(groups, plot_data, strict=True)
        ]
    if scale != "height":
        return plot_data
    scaled = [data.scale_heights(1 / (data.typical_height or 1)) for data in plot_data]
    return [  # Beside a curve, the stems keep their own scale of probability.
        new if old.is_discrete else new._replace(masses=old.masses)
        for old, new in zip(plot_data, scaled, strict=True)
    ]


def _draw_overlay(
    ax: Axes,
    contents: Contents,
    groups: list[Group],
    plot_data: list[PlotData],
    kind: str,
    title: str,
) -> None:
    has_legend, style = len(groups) <= _MAX_LEGEND_SIZE, {}
    if not has_legend:
        style = {"color": get_next_color(ax), "alpha": 0.3, "linewidth": 0.8}
    labels = [escape_label(group.label) for group in groups]
    lines = [
        draw_plot_data(
            group.fit.contents,
            data,
            ax,
            "pdf" if kind == "overlay" else kind,
            contents.time_encoding,
            has_legend and kind in ("cdf", "sf"),
            {"label": label} | style,
            has_legend,
        )
        for group, data, label in zip(groups, plot_data, labels, strict=True)
    ]
    start = groups[0].fit.support()[0]
    if start > contents.support.lower and kind != "hazard":
        text = contents.time_encoding.format_value(start, np.ptp(plot_data[0].x))
        ax.set_ylabel(f"{ax.get_ylabel().partition(',')[0]}, from {text}")
    if has_legend:
        ax.legend(lines, labels, title=escape_label(title))


def _draw_side_by_side(
    ax: Axes, groups: list[Group], plot_data: list[PlotData], is_violin: bool
) -> None:
    """Ridges run down from the first group, and violins from left to right.

    A bar spans the quartiles, and a dot marks the median. Point masses are bold stems,
    and heaps are faint ones.
    """
    is_crowded = len(groups) > _MAX_SEPARATE_RIDGES
    extent = min(0.8 * len(groups) / _MAX_SEPARATE_RIDGES, 2.2) if is_crowded else 0.8
    half_width = 0.49 / _MAX_RELATIVE_HEIGHT  # No violin's band touches the next.
    extent, sides = (half_width, (-1, 1)) if is_violin else (extent, (-1,))
    band_alpha = 0.1 if is_crowded else 0.25
    max_height = max(data.typical_height for data in plot_data) or 1.0
    # Beside a curve, a small point mass gets a short stem.
    max_mass = max(
        d.masses.max(initial=1e-3 if d.is_discrete else 0.2) for d in plot_data
    )
    heaps = list(map(_list_heaps, groups, plot_data, strict=True))
    max_heap = max(heap.masses.max(initial=0.05) for heap in heaps)
    stem_extent = min(extent, 0.8)
    fill = ax.fill_betweenx if is_violin else ax.fill_between
    draw_stems = ax.hlines if is_violin else ax.vlines
    color, order = get_next_color(ax), slice(None, None, -1 if is_violin else 1)
    tint = 1 - 0.2 * (1 - np.array(to_rgb(color)))  # Opaque, to hide the ridge behind.
    for k, (group, data, heap) in enumerate(zip(groups, plot_data, heaps, strict=True)):
        y, fit = data.x, group.fit
        layer: Any = {"zorder": 2 + k / len(groups)}
        heights = np.minimum(data.curves / max_height, _MAX_RELATIVE_HEIGHT)
        is_unidentified = (y < fit.identified[0]) | (y > fit.identified[1])
        is_unidentified |= fit.contents.is_extrapolated
        for side in sides:
            line, lower, upper = k + side * extent * heights
            if not data.is_discrete and heights.any():
                fill(y, k, line, color=tint, linewidth=0, **layer)
                fill(y, lower, upper, color=color, alpha=band_alpha, lw=0, **layer)
                if is_unidentified.any():
                    style: Any = {"fc": "none", "ec": color, "hatch": "////"}
                    fill(y, k, line, is_unidentified, linewidth=0, **style, **layer)
                ax.plot(*(y, line)[order], color=color, linewidth=1.1, **layer)
            tips = k + side * 0.4 * stem_extent * heap.masses / max_heap
            draw_stems(heap.values, k, tips, color=color, alpha=0.5, lw=0.6, **layer)
            tips = k + side * stem_extent * data.masses / max_mass
            draw_stems(data.values, k, tips, color=color, linewidth=2.5, **layer)
        if fit.size <= _MAX_RUG_SIZE and not is_crowded:
            values = select_rug_values(fit.contents, data)
            points = np.array([values, np.full(values.size, k)])[order]
            marker = "_" if is_violin else "|"
            ax.plot(*points, marker, color="0.3", ms=8, mew=0.6, zorder=3)
        bar = np.array([fit.ppf([0.25, 0.75]).clip(y[0], y[-1]), [k, k]])[order]
        ax.plot(*bar, color="0.2", lw=2.2 - is_crowded, solid_capstyle="butt", zorder=3)
        median = fit.median()
        dot = np.array([median if y[0] <= median <= y[-1] else np.nan, k])[order]
        ax.plot(*dot, "o", color="white", mec="0.2", ms=4.5 - is_crowded, zorder=3)


def _list_heaps(group: Group, data: PlotData) -> Atoms:
    """Return the atoms in view that have no stem of their own."""
    values, masses = group.fit.atoms
    is_shown = (values >= data.x[0]) & (values <= data.x[-1]) & (not data.is_discrete)
    is_shown &= (masses > 0.05 * masses.max(initial=0)) & ~np.isin(values, data.values)
    return Atoms(values[is_shown], masses[is_shown])
