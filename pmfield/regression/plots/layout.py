"""Panels, scales and tick labels that the plots share."""

import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis, XAxis
from matplotlib.figure import FigureBase

from pmfield.plotting.axes import escape_label
from pmfield.plotting.plot_data import spans_decades
from pmfield.regression.contents import Contents
from pmfield.regression.grids import get_typical_row
from pmfield.regression.observations import compute_midpoints

HATCH_STYLE: Any = {"fill": False, "hatch": "//", "linewidth": 0, "alpha": 0.3}
MAX_DEFAULT_PANELS = 11
_PANEL_SIZE = 3.4, 2.8  # In inches.
_CHARACTERS_PER_INCH, _LINES_PER_INCH = 12, 7
_MAX_LABEL_LENGTH = 28
_MIN_LABEL_COUNT = 30  # Up to this many levels are all labelled, in any panel.
_LABEL_INCHES = 0.9  # The part of a panel's size that is meant for its labels.


def create_panels(
    figure: FigureBase | None, count: int
) -> tuple[FigureBase, list[Axes]]:
    row_count = -(-count // (3 if count <= 9 else 4))
    column_count = -(-count // row_count)
    if figure is None:
        size = np.multiply(_PANEL_SIZE, (column_count, row_count)) + 0.4
        figure = plt.figure(figsize=tuple(size), layout="constrained")
    grid = figure.add_gridspec(row_count, column_count)
    return figure, [figure.add_subplot(grid[k]) for k in range(count)]


def enlarge_for_labels(axes: list[Axes]) -> None:
    """Enlarge a figure of `create_panels` by what long labels and legends take."""
    figure: Any = axes[0].figure
    grid: Any = axes[0].get_gridspec()
    boxes: list[Any] = [ax.get_tightbbox() for ax in axes]
    margins = np.array([box.size for box in boxes]) - axes[0].bbox.size
    excess = np.zeros((grid.nrows * grid.ncols, 2))
    excess[: len(axes)] = (margins / figure.dpi - _LABEL_INCHES).clip(min=0)
    widths, heights = excess.T.reshape(2, grid.nrows, grid.ncols)
    added = widths.max(axis=0).sum(), heights.max(axis=1).sum()
    figure.set_size_inches(figure.get_size_inches() + added)


def choose_covariates(contents: Contents, names: Iterable[str] | None) -> list[int]:
    """Return the indices of `names`, or of the covariates with likely effects."""
    if names is not None:
        names = [names] if isinstance(names, str) else list(names)
        if not names:
            raise ValueError("covariates must name at least 1 covariate, not 0.")
        return [contents.covariates.get_index(name, "covariates") for name in names]
    scores = np.zeros(len(contents.covariates.items))
    for effect, probability in contents.inference.effects.items():
        scores[list(effect.covariates)] += probability
    return sorted(np.argsort(-scores, kind="stable")[:MAX_DEFAULT_PANELS].tolist())


def needs_log_response(contents: Contents) -> bool:
    if contents.time_encoding.kind == "date":
        return False
    if contents.rows is None:
        levels, x = np.linspace(0.005, 0.995, 100)[:, None], get_typical_row(contents)
        y = contents.inference.distribution.evaluate("ppf", levels, x[None])
    else:
        y = compute_midpoints(contents.rows)
    return spans_decades(y[np.isfinite(y)])


def label_levels(axis: Axis, labels: Sequence[object], title: str) -> None:
    """Tick an axis of levels at 0, 1, ..., with as many labels as fit."""
    ax = axis.axes
    texts = [escape_label(label) for label in labels]
    texts = [
        text[: _MAX_LABEL_LENGTH - 1] + "…" if len(text) > _MAX_LABEL_LENGTH else text
        for text in texts
    ]
    is_horizontal = isinstance(axis, XAxis)
    inches = (ax.bbox.width if is_horizontal else ax.bbox.height) / ax.figure.dpi
    step = int(
        np.ceil(len(texts) / max(1.25 * _LINES_PER_INCH * inches, _MIN_LABEL_COUNT))
    )
    style: dict[str, Any] = {}
    if len(texts) > 0.75 * _LINES_PER_INCH * inches:
        style["fontsize"] = "x-small"
    line_length = int(_CHARACTERS_PER_INCH * inches / len(texts)) - 1
    word_length = max(map(len, " ".join(texts).split()), default=0)
    if is_horizontal and word_length < line_length:
        texts = [textwrap.fill(text, line_length) for text in texts]
    elif is_horizontal and max(map(len, texts)) > line_length:
        angle = 90 if style else 40
        style |= {"rotation": angle, "ha": "right", "rotation_mode": "anchor"}
        style |= {"va": "center"} if angle == 90 else {}
    axis.set_ticks(range(0, len(texts), step), texts[::step], **style)
    axis.set_label_text(escape_label(title))
