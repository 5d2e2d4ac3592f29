"""Draw the residuals against the uniform distribution, overall and by covariate."""

from collections.abc import Iterable

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import FigureBase
from matplotlib.ticker import PercentFormatter
from scipy import stats

from pmfield.data.effective_size import compute_kish_size
from pmfield.kernels.compile import Array
from pmfield.plotting.axes import draw_in_days
from pmfield.regression.contents import Contents
from pmfield.regression.plots.covariate_axis import CovariateAxis, create_covariate_axis
from pmfield.regression.plots.layout import (
    choose_covariates,
    create_panels,
    enlarge_for_labels,
)
from pmfield.regression.residuals import compute_residuals
from pmfield.regression.rows import RowBlock, choose_sample

_LEVELS, _MARKERS = np.array([0.1, 0.5, 0.9]), "vo^"
_BAND_LEVELS = np.array([0.025, 0.975])
_MAX_BIN_COUNT, _MIN_BIN_SIZE = 12, 40


def plot_calibration(
    contents: Contents,
    rows: RowBlock,
    figure: FigureBase | None,
    names: Iterable[str] | None,
) -> FigureBase:
    indices = choose_covariates(contents, names)
    rows = rows.take(choose_sample(len(rows.x)))
    residuals = compute_residuals(contents, rows, np.random.default_rng(0))
    masses = rows.counts * rows.weights
    is_new = figure is None
    figure, (first, *others) = create_panels(figure, 1 + len(indices))
    _draw_worm(first, residuals, masses)
    for ax, index in zip(others, indices, strict=True):
        axis = create_covariate_axis(contents, index)
        _draw_coverage(ax, axis, axis.locate(rows.x[:, index]), residuals, masses)
    if is_new:
        enlarge_for_labels([first, *others])
    return figure


def _draw_worm(ax: Axes, residuals: Array, masses: Array) -> None:
    """Draw a detrended normal Q-Q plot, with its pointwise 95% band."""
    size = compute_kish_size(masses)
    scores = np.linspace(-1, 1, 121) * stats.norm.isf(1 / (size + 2))
    levels = stats.norm.cdf(scores)
    quantiles = np.quantile(residuals, levels, weights=masses, method="inverted_cdf")
    deviations = stats.norm.ppf(quantiles.clip(1e-9, 1 - 1e-9)) - scores
    ranks = levels * (size + 1)
    band = stats.beta.ppf(_BAND_LEVELS[:, None], ranks, size + 1 - ranks)
    ax.fill_between(scores, *(stats.norm.ppf(band) - scores), color="0.88", linewidth=0)
    ax.axhline(0, color="0.5", linewidth=0.8)
    ax.plot(scores, deviations)
    ax.set(xlabel="expected z-score", ylabel="observed minus expected")
    ax.set_title("all rows, with the 95% range of chance", fontsize="small")


def _draw_coverage(
    ax: Axes, axis: CovariateAxis, positions: Array, residuals: Array, masses: Array
) -> None:
    """Draw the fraction of each bin's rows that lie below three quantile curves."""
    is_shown = (positions >= axis.ends[0]) & (positions <= axis.ends[1])
    positions, residuals, masses = (a[is_shown] for a in (positions, residuals, masses))
    keys = positions
    if not axis.covariate.levels:
        bin_count = np.clip(positions.size // _MIN_BIN_SIZE, 2, _MAX_BIN_COUNT)
        keys = np.floor(bin_count * (stats.rankdata(positions) - 0.5) / positions.size)
    bins = np.unique_inverse(keys).inverse_indices
    totals = np.bincount(bins, masses)
    centers = np.bincount(bins, masses * positions) / totals
    sizes = np.round(totals**2 / np.bincount(bins, masses**2))
    if axis.log:
        ax.set_xscale("log")
    with draw_in_days(ax, axis.covariate.time_encoding):
        for level, marker in zip(_LEVELS, _MARKERS, strict=True):
            lower, upper = stats.binom.ppf(_BAND_LEVELS[:, None], sizes, level) / sizes
            ax.vlines(centers, lower, upper, color="0.7", alpha=0.45, linewidth=5)
            ax.axhline(level, color="0.5", linewidth=0.8)
            fractions = np.bincount(bins, masses * (residuals <= level)) / totals
            ax.plot(centers, fractions, marker, color="C0", markersize=4)
        if axis.covariate.levels:
            ax.set_xlim(*axis.ends)
    axis.label(ax)
    ax.set(ylim=(-0.03, 1.03), yticks=_LEVELS, ylabel="rows below each quantile")
    ax.yaxis.set_major_formatter(PercentFormatter(1))
