"""Draw quantile curves along one covariate, over the data."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patheffects import withStroke
from matplotlib.transforms import Bbox

from pmfield.core.estimate import Estimate
from pmfield.kernels.compile import Array
from pmfield.plotting.axes import (
    annotate_hidden_rows,
    draw_in_days,
    escape_label,
    get_axes_state,
    get_next_color,
    label_value_axis,
)
from pmfield.regression import grids
from pmfield.regression.contents import Contents
from pmfield.regression.draws import compute_quantiles
from pmfield.regression.fits import remove_heaps
from pmfield.regression.observations import compute_midpoints
from pmfield.regression.plots.covariate_axis import (
    CovariateAxis,
    create_covariate_axis,
    find_inlier_range,
)
from pmfield.regression.plots.layout import HATCH_STYLE, needs_log_response
from pmfield.regression.rows import RowBlock, choose_sample
from pmfield.validation import as_probability, as_quantiles, raise_if_any

_CURVE_POINT_COUNT = 300
# Bands need draws, so they are computed at fewer points, relative to the curves.
_BAND_POINT_COUNT, _BAND_DRAW_COUNT = 24, 400
_MAX_SCATTER_SIZE = 5000
_MAX_BY_LEVELS = 10
# From the median outwards. A quantile and its complement share a style.
_LINE_STYLES = "--", "-.", ":", (0, (6, 1.5, 1, 1.5, 1, 1.5)), (0, (1, 3)), (0, (8, 3))
_UNIDENTIFIED_MARGIN = 0.15  # How much of the unidentified range is in view.
_BAND_MARGIN = 0.2  # How far bands may extend the range of the curves and the data.
_EXCURSION_MARGIN = 0.25  # How far curves may extend the range of all the data.
_MIN_LOG_VALUE = 1e-100  # A band below it on a log axis stands for one that reaches 0.
_LABEL_SIZE = 0.38, 0.14  # In inches.


class CurveOptions(NamedTuple):
    """The arguments of `ConditionalFit.plot` with these names."""

    quantiles: Any
    prob: float
    data: bool = False
    tlim: Any = None
    log: bool | tuple[bool | None, bool | None] | None = None
    color: Any = None
    label: str | None = None


class _CurveSet(NamedTuple):
    """The quantile curves for one value of `by`."""

    positions: Array  # On the horizontal axis. NaN separates the levels of a factor.
    curves: Array  # (quantiles, positions)
    bands: Array  # (2, quantiles, positions)
    color: Any
    label: str | None


def plot_curves(
    contents: Contents,
    ax: Axes | None,
    along: str | None,
    by: str | None,
    at: Mapping[Any, Any],
    options: CurveOptions,
) -> Axes:
    covariates = contents.covariates
    by_index = None if by is None else covariates.get_index(by, "by")
    index = grids.choose_default_covariate(contents, by_index)
    index = index if along is None else covariates.get_index(along, "along")
    if index == by_index:
        raise ValueError(f"along and by must differ, but both are {by!r}.")
    row = covariates.override(grids.get_typical_row(contents), at, "at")
    ax = plt.gca() if ax is None else ax
    draw_curves(ax, contents, row, index, by_index, options)
    held = [k for k in range(row.size) if k not in (index, by_index)]
    if held and not ax.get_title():
        ax.set_title(describe_row(contents, row, held), fontsize="small", wrap=True)
    return ax


def describe_row(contents: Contents, row: Array, indices: list[int]) -> str:
    items = contents.covariates.items
    texts = [
        f"{items[k].name} = {items[k].format_values(row[[k]])[0]}" for k in indices
    ]
    return escape_label("at " + ", ".join(texts[:6]) + ", …" * (len(texts) > 6))


def draw_curves(
    ax: Axes,
    contents: Contents,
    row: Array,
    index: int,
    by_index: int | None,
    options: CurveOptions,
) -> None:
    """Vary the covariates `index` and `by_index` of `row`."""
    prob, log = as_probability(options.prob), options.log
    log_x, log_y = log if isinstance(log, tuple) else (log, log)
    if log_y is None:
        log_y = (
            ax.get_yscale() == "log" if ax.has_data() else needs_log_response(contents)
        )
    axis = create_covariate_axis(contents, index, options.tlim, log_x)
    rows, labels = row[None], [options.label]
    if by_index is not None:
        by = contents.covariates.items[by_index]
        count = _MAX_BY_LEVELS if by.levels else 3
        values = grids.list_values(contents, by_index, count, margin=0.1)
        rows = grids.vary_covariate(row, by_index, values)
        prefix = "" if options.label is None else f"{options.label}, "
        labels = [prefix + text for text in by.format_values(values)]
    defaults = {1: (0.05, 0.25, 0.5, 0.75, 0.95), 2: (0.05, 0.5, 0.95)}.get(
        len(rows), 0.5
    )
    q = np.unique(
        as_quantiles(defaults if options.quantiles is None else options.quantiles)
    )

    raise_if_any((q == 0) | (q == 1), "quantiles", "are 0 or 1, and cannot be drawn")
    sets = []
    for k, (values, label) in enumerate(zip(rows, labels, strict=True)):
        positions, *arrays = _compute_curves(contents, axis, values, q, prob, log_y)
        color = options.color if by_index is None else None
        color = get_next_color(ax) if color is None else color
        positions = axis.dodge(positions, k, len(rows))
        sets.append(_CurveSet(positions, arrays[0], arrays[1], color, label))
    if axis.log:
        ax.set_xscale("log")
    if log_y:
        ax.set_yscale("log")
    with draw_in_days(ax, axis.covariate.time_encoding, contents.time_encoding):
        previous = [ax.dataLim.frozen()] * ax.has_data()
        lines = [_draw_set(ax, curve_set, q) for curve_set in sets]
        y = np.empty(0)
        if options.data and contents.rows is not None:
            y, hidden_count = _draw_data(ax, contents, axis, rows, by_index, sets)
        limits = _choose_limits(contents, sets, y, log_y, options.tlim is None)
        if y.size:
            annotate_hidden_rows(
                ax, hidden_count + ((y < limits[0]) | (y > limits[1])).sum()
            )
        _hatch_extrapolation(ax, contents, axis, rows, limits)
        box = Bbox.union([Bbox(np.transpose([axis.ends, limits])), *previous])
        ax.dataLim.set_points(box.get_points())
        ax.autoscale_view()
        if q.tolist() != [0.5] and get_axes_state(ax).get("quantiles") != q.tolist():
            get_axes_state(ax)["quantiles"] = q.tolist()
            _label_curves(ax, sets[0], q)
    axis.label(ax)
    label_value_axis(ax.yaxis, contents.name, contents.time_encoding)
    if labels[0] is not None:
        title = "" if by_index is None else contents.covariates.names[by_index]
        entries = get_axes_state(ax).setdefault("legend", [])
        entries += zip(lines, map(escape_label, labels), strict=True)
        sizes: Any = {"fontsize": "small", "title_fontsize": "small"}
        ax.legend(*zip(*entries, strict=True), title=escape_label(title), **sizes)


def _compute_curves(
    contents: Contents,
    axis: CovariateAxis,
    row: Array,
    q: Array,
    prob: float,
    log: bool,
) -> tuple[Array, Array, Array]:
    """Return positions, curves and bands, for values before rounding and heaping."""
    distribution = contents.inference.distribution
    values, band_values = map(axis.list_values, (_CURVE_POINT_COUNT, _BAND_POINT_COUNT))
    x = grids.vary_covariate(row, axis.covariate_index, values)
    curves = distribution.evaluate("ppf", q[:, None].repeat(len(x), 1), x, smooth=True)
    log = log and bool(curves.min() > 0)
    scale: Any = (lambda y: np.log(np.maximum(y, 1e-300))) if log else np.asarray
    offsets = np.empty((2, q.size, band_values.size))
    for k, point in enumerate(
        grids.vary_covariate(row, axis.covariate_index, band_values)
    ):
        posterior = distribution.draw(point[None], np.ones(1), _BAND_DRAW_COUNT)
        estimate, draws = remove_heaps(contents, *posterior, point)
        ends = Estimate(compute_quantiles(draws, q)).interval(prob)
        offsets[..., k] = scale(ends) - scale(estimate.ppf(q))
    if not axis.covariate.levels:
        offsets = np.apply_along_axis(
            lambda y: np.interp(values, band_values, y), 2, offsets
        )
    bands = np.exp(scale(curves) + offsets) if log else curves + offsets
    if quantizer := posterior[0].quantizer:  # No count is negative.
        curves, bands = (
            a.clip(quantizer.minimum, quantizer.maximum) for a in (curves, bands)
        )
    bands = bands.clip(*contents.support[:2])
    if not axis.covariate.levels:
        return values, curves, bands
    positions = np.arange(values.size)[:, None] + np.array([-0.4, 0.4, np.nan])
    return positions.ravel(), curves.repeat(3, axis=-1), bands.repeat(3, axis=-1)


def _draw_set(ax: Axes, curve_set: _CurveSet, q: Array) -> Line2D:
    """Draw the curves and their bands, and return the most central line."""
    positions, curves, bands, color, label = curve_set
    distances, ranks = np.unique_inverse(np.abs(q - 0.5).round(9))
    styles = ["-"] * int(distances[0] == 0 or distances.size == 1) + [*_LINE_STYLES]
    # Each band starts above those below it, since overlaps would darken the data.
    lower, upper = bands[0].copy(), np.maximum.accumulate(bands[1])
    lower[1:] = np.maximum(lower[1:], upper[:-1])
    lines = []
    for curve, *band, rank in zip(curves, lower, upper, ranks, strict=True):
        width, style = 1.9 - 1.6 * distances[rank], styles[rank % len(styles)]
        lines += ax.plot(
            positions, curve, linestyle=style, color=color, linewidth=width
        )
        ax.fill_between(positions, *band, color=color, alpha=0.15, linewidth=0)
    if label is not None:
        lines[ranks.argmin()].set_label(escape_label(label))
    return lines[ranks.argmin()]


def _draw_data(
    ax: Axes,
    contents: Contents,
    axis: CovariateAxis,
    set_rows: Array,
    by_index: int | None,
    sets: list[_CurveSet],
) -> tuple[Array, int]:
    """Scatter the rows of the levels that are shown.

    Return their values of y, and the number of those beyond the horizontal axis.
    """
    assert contents.rows is not None
    items, rng = contents.covariates.items, np.random.default_rng(0)
    rows = contents.rows.take(choose_sample(len(contents.rows.x)))
    factors = [
        k for k, item in enumerate(items) if item.levels and k != axis.covariate_index
    ]
    is_colored = by_index in factors
    values, hidden_count = [], 0
    for k, set_row in enumerate(set_rows if is_colored else set_rows[:1]):
        is_match = (rows.x[:, factors] == set_row[factors]).all(axis=1)
        matches = rows.take(rng.permutation(np.flatnonzero(is_match)))
        positions = axis.locate(matches.x[:, axis.covariate_index])
        is_shown = (positions >= axis.ends[0]) & (positions <= axis.ends[1])
        hidden_count += int((~is_shown).sum())
        values.append(compute_midpoints(matches)[is_shown])
        index = np.flatnonzero(is_shown)[: _MAX_SCATTER_SIZE // len(sets)]
        positions = positions[index]
        if axis.covariate.levels:
            positions = positions + rng.uniform(-0.3, 0.3, index.size)
            positions = axis.dodge(positions, k, len(sets) if is_colored else 1)
        color = sets[k].color if is_colored else "0.25"
        _scatter_rows(ax, positions, matches.take(index), color)
    return np.concatenate(values), hidden_count


def _scatter_rows(ax: Axes, positions: Array, rows: RowBlock, color: Any) -> None:
    """A censored row is a triangle that points to where its value lies."""
    y, is_above, is_below = (
        compute_midpoints(rows),
        np.isinf(rows.upper),
        np.isinf(rows.lower),
    )
    style: Any = {
        "color": color,
        "alpha": min(0.6, 14 / (y.size + 1) ** 0.5),
        "mew": 0,
    }
    for marker, is_chosen, size in (
        ("o", ~is_above & ~is_below, 3.2),
        ("^", is_above & ~is_below, 4),
        ("v", is_below & ~is_above, 4),
    ):
        ax.plot(
            positions[is_chosen], y[is_chosen], marker, ms=size, zorder=1.5, **style
        )


def _choose_limits(
    contents: Contents, sets: list[_CurveSet], y: Array, log: bool, is_within_data: bool
) -> Array:
    """Cover the curves and the data, except outliers and the far unidentified range."""
    curves = np.concatenate([curve_set.curves.ravel() for curve_set in sets])
    bands = np.concatenate([curve_set.bands.ravel() for curve_set in sets])
    observed = np.empty(0)
    if is_within_data and contents.rows is not None:
        observed = compute_midpoints(contents.rows)
    arrays = [curves, bands, y, observed, np.array(contents.identified)]
    if log:
        with np.errstate(divide="ignore"):
            arrays = [np.log(np.where(a > _MIN_LOG_VALUE, a, 0)) for a in arrays]
    curves, bands, y, observed = (a[np.isfinite(a)] for a in arrays[:4])
    identified = arrays[4]
    if observed.size:
        curves, bands = (_drop_excursions(a, observed) for a in (curves, bands))
    is_cut = np.array([curves.min() < identified[0], curves.max() > identified[1]])
    limits = find_inlier_range(y, curves.clip(*identified))
    ends = np.quantile(bands, [0.05, 0.95]).clip(*identified)
    margin = _BAND_MARGIN * np.ptp(limits) if y.size else np.inf
    limits = find_inlier_range(
        y, np.r_[limits, ends.clip(limits[0] - margin, limits[1] + margin)]
    )
    limits += _UNIDENTIFIED_MARGIN * np.ptp(limits) * np.array([-1, 1]) * is_cut
    return np.exp(limits) if log else limits


def _drop_excursions(values: Array, observed: Array) -> Array:
    """Drop the values far outside the range of `observed`, unless most of them are."""
    margin = _EXCURSION_MARGIN * np.ptp(observed)
    is_far = (values < observed.min() - margin) | (values > observed.max() + margin)
    return values[~is_far] if is_far.mean() < 0.5 else values


def _hatch_extrapolation(
    ax: Axes, contents: Contents, axis: CovariateAxis, rows: Array, limits: Array
) -> None:
    style = HATCH_STYLE | {"edgecolor": "0.3"}
    lower, upper, period, level_count = axis.covariate.column
    spans = (
        [] if period or level_count else [(axis.ends[0], lower), (upper, axis.ends[1])]
    )
    held = grids.vary_covariate(rows[0], axis.covariate_index, np.array([lower]))
    if contents.covariates.find_extrapolated(held).any():
        spans = [tuple(axis.ends)]
    for start, end in spans:
        if start < end:
            ax.axvspan(start, end, **style).sticky_edges.x[:] = [start, end]
    first, last = np.clip(contents.identified, *contents.support[:2])
    # The hatching reaches far out of view, in case the user widens the limits.
    outer = np.clip(
        limits + np.ptp(limits) * np.array([-20, 20]), *contents.support[:2]
    )
    if limits[0] < first > contents.support.lower:
        ax.axhspan(outer[0], first, **style)
    if limits[1] > last < contents.support.upper:
        ax.axhspan(last, outer[1], **style)


def _label_curves(ax: Axes, curve_set: _CurveSet, q: Array) -> None:
    """Write each probability on its curve, as far right as it fits."""
    size = np.multiply(_LABEL_SIZE, ax.figure.dpi)
    inner = ax.bbox.padded(*(-0.6 * size))
    occupied = np.empty((0, 2))
    for level, curve in zip(q[::-1], curve_set.curves[::-1], strict=True):
        points = np.c_[curve_set.positions, curve]
        pixels = ax.transData.transform(points)
        is_free = ((pixels > inner.min) & (pixels < inner.max)).all(axis=1)
        is_free &= ~(abs(pixels[:, None] - occupied) < size).all(axis=2).any(axis=1)
        if not is_free.any():
            continue
        k = np.flatnonzero(is_free)[-1]
        occupied = np.vstack([occupied, pixels[k]])
        ax.text(
            points[k, 0],
            points[k, 1],
            f"{100 * level:g}%",
            color=curve_set.color,
            fontsize="x-small",
            ha="center",
            va="center",
            clip_on=True,
            path_effects=[withStroke(linewidth=3, foreground=ax.get_facecolor())],
        )
