"""The raw and the shrunken value of each row, below the population's density."""

from typing import TYPE_CHECKING, Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection

from pmfield.plotting.axes import annotate_hidden_rows

if TYPE_CHECKING:
    import pandas as pd

_MAX_ROW_COUNT = 150  # More lines would merge.
_MAX_DISTANCE = 2.0  # Of a visible row, in ranges of the central 90% of the raw values.
_SHRUNKEN_LEVEL, _RAW_LEVEL = -0.07, -0.45  # In heights of the density.


def plot_rows(fit: Any, table: pd.DataFrame, ax: Axes | None, prob: float) -> Axes:
    """Implement `Fit.plot_rows`, given the result of `summarize_rows`."""
    ax = plt.gca() if ax is None else ax
    table = table.dropna().sort_values("estimate")
    ranks = np.unique(np.linspace(0, len(table) - 1, _MAX_ROW_COUNT).round())
    raw, shrunken = table[["estimate", "mean"]].to_numpy()[ranks.astype(int)].T
    lower, upper = np.quantile(raw, [0.05, 0.95])
    is_near = np.abs(raw - (lower + upper) / 2) <= _MAX_DISTANCE * (upper - lower)
    ends = np.r_[lower, upper, raw[is_near], shrunken[is_near]]
    if not np.isfinite(fit.contents.observations.truncation_interval).any():
        ends = np.r_[ends, fit.ppf([0.005, 0.995])]
    limits = ends.min() - 0.04 * np.ptp(ends), ends.max() + 0.04 * np.ptp(ends)
    visible = np.clip(limits, *fit.contents.observations.truncation_interval)
    visible = visible.clip(*fit.support())
    fit.plot(ax, prob=prob, data=False, xlim=tuple(visible), log=False)
    color, top = ax.lines[0].get_color(), ax.get_ylim()[1]
    ticks = [tick for tick in ax.get_yticks() if 0 <= tick <= top]

    levels = np.array([_RAW_LEVEL, _SHRUNKEN_LEVEL]) * top
    segments = np.stack(np.broadcast_arrays(np.c_[raw, shrunken], levels), axis=-1)
    ax.add_collection(LineCollection(list(segments), color="0.5", lw=0.5, alpha=0.5))
    for x, level, dot_color in zip(
        (raw, shrunken), levels, ("0.3", color), strict=True
    ):
        ax.plot(x, np.full(x.size, level), ".", color=dot_color, markersize=4)
    ax.axhline(0, color="0.3", linewidth=0.6)
    labels = ["raw", "shrunken", *(f"{tick:g}" for tick in ticks)]
    ax.set_yticks([*levels, *ticks], labels)
    ax.set(xlim=limits, ylim=(levels[0] + levels[1], top))
    estimates = table["estimate"].to_numpy()
    is_outside = (estimates < limits[0]) | (estimates > limits[1])
    annotate_hidden_rows(ax, int(is_outside.sum()))
    return ax
