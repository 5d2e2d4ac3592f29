"""The panels of a corner plot, which several samples and several calls can share."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.typing import ColorType
from numpy.typing import ArrayLike

from pmfield.bivariate.plots import choose_view, plot_contours, plot_marginal
from pmfield.bivariate.result import JointFit
from pmfield.data.time_encoding import NUMERIC_ENCODING, TimeEncoding
from pmfield.kernels.compile import Array
from pmfield.plotting.axes import (
    compute_epoch_shift,
    escape_label,
    get_axes_state,
    get_next_color,
    label_value_axis,
)
from pmfield.plotting.plot_data import compute_plot_data
from pmfield.results.dated import DatedFit
from pmfield.results.fit import Fit

_MAX_POINT_COUNT = 1500
_TRUTH_STYLE: dict[str, Any] = {"color": "0.1", "linewidth": 0.8, "linestyle": "--"}

type Pair = tuple[str, str]


class Layer(NamedTuple):
    """The fits of one sample."""

    label: str | None
    marginals: dict[str, Fit | DatedFit]
    joints: dict[Pair, JointFit]
    points: dict[Pair, Array]  # (2, n), of each pair that has no density.


class _Scale(NamedTuple):
    limits: Array  # In Matplotlib's coordinates.
    is_log: bool
    time_encoding: TimeEncoding

    @property
    def shift(self) -> float:
        return compute_epoch_shift(self.time_encoding)

    def decode_limits(self) -> Any:
        return self.time_encoding.decode(self.limits - self.shift)


def plot_corner(
    layers: list[Layer],
    prob: ArrayLike,
    filled: bool,
    truths: Mapping[str, Any],
    figure: Figure | None,
) -> Figure:
    names = list(dict.fromkeys(name for layer in layers for name in layer.marginals))
    if figure is None:
        figure = plt.figure(figsize=(1.9 * len(names) + 1.2,) * 2, layout="constrained")
    earlier = {get_axes_state(ax).get("corner_pair"): ax for ax in figure.axes}
    panels = {pair: ax for pair, ax in earlier.items() if pair}
    is_overlay = bool(panels)
    panels = panels or _create_panels(figure, names)
    if unknown := [name for name in names if (name, name) not in panels]:
        raise ValueError(f"The corner plot in figure has no panels for {unknown}.")
    scales = {
        name: _choose_scale(name, layers, truths.get(name), panels[name, name])
        for name in names
    }
    for (x, y), ax in panels.items():
        for name, key in [(x, "x"), (y, "y")][: 1 + (x != y)]:
            if scale := scales.get(name):
                if scale.is_log:
                    ax.set(**{f"{key}scale": "log"})
                ax.set(**{f"{key}lim": scale.limits})
    first = next(iter(panels.values()))
    for layer in layers:
        color = get_next_color(first)
        is_alone = len(layers) == 1 and not is_overlay
        _plot_layer(layer, panels, scales, color, prob, filled, is_alone)
        if layer.label is not None:
            first.plot([], [], color=color, label=escape_label(layer.label))
    _mark_truths(truths, panels, scales)
    _label_panels(figure, panels, scales)
    return figure


def _create_panels(figure: Figure, names: list[str]) -> dict[Pair, Axes]:
    """Return the axes of each pair (x, y), where the diagonal has x = y."""
    axes = figure.subplots(len(names), len(names), sharex="col", squeeze=False)
    panels = {}
    for (row, column), ax in np.ndenumerate(axes):
        if column > row:
            ax.remove()
            continue
        if 0 < column < row:
            ax.sharey(axes[row, 0])
        pair = get_axes_state(ax)["corner_pair"] = names[column], names[row]
        panels[pair] = ax
    return panels


def _choose_scale(name: str, layers: list[Layer], truth: Any, diagonal: Axes) -> _Scale:
    """Cover the column in every layer, its true value and any earlier plot."""
    layers = [layer for layer in layers if name in layer.marginals]
    encoding = getattr(layers[0].marginals[name], "time_encoding", NUMERIC_ENCODING)
    sources = [
        (joint.contents, pair.index(name))
        for layer in layers
        for pair, joint in layer.joints.items()
        if name in pair
    ]
    if diagonal.has_data():
        is_log = diagonal.get_xscale() == "log"
    else:
        votes = [choose_view(contents, None).is_log[k] for contents, k in sources]
        is_log = bool(votes) and all(votes)
    ends = [
        np.add(
            choose_view(c, (is_log and k == 0, is_log and k == 1)).limits[k],
            compute_epoch_shift(c.columns[k].time_encoding),
        )
        for c, k in sources
    ]
    shift = compute_epoch_shift(encoding)
    for layer in layers:
        if not any(name in pair for pair in layer.joints):
            marginal = getattr(layer.marginals[name], "days", layer.marginals[name])
            ends.append(shift + compute_plot_data(marginal, "pdf", 0.9, is_log).x)
    if diagonal.has_data():
        ends.append(np.array(diagonal.get_xlim()))
    lower, upper = np.concatenate(ends).min(), np.concatenate(ends).max()
    if truth is not None:
        position = shift + encoding.encode(truth, "truths")
        padding = 0.1 * position if is_log else 0.05 * (upper - lower)
        lower = position - padding if position < lower else lower
        upper = position + padding if position > upper else upper
    return _Scale(np.array([lower, upper]), is_log, encoding)


def _plot_layer(
    layer: Layer,
    panels: dict[Pair, Axes],
    scales: dict[str, _Scale],
    color: ColorType,
    prob: ArrayLike,
    filled: bool,
    is_alone: bool,
) -> None:
    for pair, joint in layer.joints.items():
        if (
            pair not in panels
        ):  # An earlier sample had these columns in the other order.
            joint, pair = joint._swap_columns(), pair[::-1]
        x_scale, y_scale = scales[pair[0]], scales[pair[1]]
        plot_contours(
            joint,
            panels[pair],
            prob=prob,
            band=None,
            filled=filled,
            data=is_alone,
            # Among several samples, each keeps the finer mesh of its own range.
            xlim=x_scale.decode_limits() if is_alone else None,
            ylim=y_scale.decode_limits() if is_alone else None,
            log=(x_scale.is_log, y_scale.is_log),
            color=color,
            numbers=False,
        )
    for pair, points in layer.points.items():
        if pair not in panels:
            points, pair = points[::-1], pair[::-1]
        shifts = [[scales[name].shift] for name in pair]
        x, y = points[:, :: points.shape[1] // _MAX_POINT_COUNT + 1] + shifts
        panels[pair].scatter(x, y, 4, color=color, linewidth=0, rasterized=True)
    for name, marginal in layer.marginals.items():
        plot_marginal(marginal, panels[name, name], color, 0.9)


def _mark_truths(
    truths: Mapping[str, Any], panels: dict[Pair, Axes], scales: dict[str, _Scale]
) -> None:
    positions = {
        name: scale.shift + scale.time_encoding.encode(truths[name], "truths")
        for name, scale in scales.items()
        if name in truths
    }
    for (x, y), ax in panels.items():
        if x in positions:
            ax.axvline(positions[x], **_TRUTH_STYLE)
        if y in positions and y != x:
            ax.axhline(positions[y], **_TRUTH_STYLE)


def _label_panels(
    figure: Figure, panels: dict[Pair, Axes], scales: dict[str, _Scale]
) -> None:
    for (x, y), ax in panels.items():
        for name, axis in [(x, ax.xaxis), (y, ax.yaxis)][: 1 + (x != y)]:
            if name in scales:
                label_value_axis(axis, name, scales[name].time_encoding)
        ax.label_outer()
    figure.align_labels()
    handles, labels = next(iter(panels.values())).get_legend_handles_labels()
    if handles:
        figure.legends.clear()
        figure.legend(handles, labels, loc="upper right", frameon=False)
