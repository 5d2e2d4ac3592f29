"""The paper's six figures, and one for Section VII."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import pmfield as pmf
from comparisons.paper import fits
from comparisons.paper.runs import FIXED_ELL, draw_nested_samples, draw_target
from comparisons.report import create_panels

LOSS_LABEL = "Λ (bits)"


def _create_axes(title: str, ylabel: str) -> tuple[Figure, Axes]:
    figure, [[axes]] = create_panels(size=(5.4, 4.2))
    axes.set(title=title, xlabel="N", ylabel=ylabel, xscale="log", yscale="log")
    return figure, axes


def _plot_mean_curve(axes: Axes, rows: pd.DataFrame, column: str, **style: Any) -> None:
    loss = rows.groupby("N")[column].agg(["mean", "sem"])
    axes.errorbar(loss.index, loss["mean"], loss["sem"], marker=".", **style)


def plot_one_run(seed: int, cells: int, cutoff: int) -> Figure:
    rng = np.random.default_rng(seed)
    grid, target = draw_target(rng, cells, cutoff, 1, FIXED_ELL)
    figure, [[axes]] = create_panels(size=(5.4, 4.2))
    axes.plot(grid.centers, target, color="0.7", linewidth=0.7, label="target")
    for size, counts in draw_nested_samples(rng, target, [10, 1000, 100_000]):
        density = pmf.saddle(counts, grid, FIXED_ELL).density
        axes.plot(grid.centers, density, linewidth=1, label=f"N = {size:,}")
    axes.set(title="Fig. 1: Q_cl at ℓ = 0.2", xlabel="x", ylabel="density", ylim=0)
    axes.legend()
    return figure


def plot_learning_curves(number: int, runs: pd.DataFrame) -> Figure:
    subject = {2: "the right prior", 3: "the wrong ℓ", 4: "the wrong η"}[number]
    figure, axes = _create_axes(
        f"Fig. {number}: {subject} (dashed: published)", LOSS_LABEL
    )
    sizes = np.array([runs.N.min(), runs.N.max()], float)
    for index, curve in enumerate(fits.CURVES[number]):
        label = "η_a = {}, ℓ_a = {}, ℓ = {}".format(*curve)
        color = f"C{index}"
        _plot_mean_curve(
            axes, fits.select_curve(runs, curve), "loss", label=label, c=color
        )
        if curve in fits.PUBLISHED:
            prefactor, _, exponent, _ = fits.PUBLISHED[curve]
            axes.plot(sizes, prefactor * sizes**exponent, "--", c=color, linewidth=0.8)
    axes.legend(fontsize=8, loc="lower left")
    return figure


def plot_selected_scales(runs: pd.DataFrame) -> Figure:
    figure, axes = _create_axes(
        "Fig. 5: ℓ* (dashed: predicted slope)", "median ℓ*, quartiles"
    )
    for index, (eta_a, rows) in enumerate(runs.groupby("eta_a")):
        ells = rows.pivot(index="run", columns="N", values="ell_star")
        sizes = ells.columns.to_numpy(float)
        # Without interpolation, so that infinite values stay infinite.
        quartiles = np.quantile(ells, [0.25, 0.5, 0.75], axis=0, method="inverted_cdf")
        low, median, high = quartiles
        color = f"C{index}"
        axes.plot(sizes, median, marker=".", c=color, label=f"η_a = {eta_a:g}")
        axes.fill_between(sizes, low, high, color=color, alpha=0.12, linewidth=0)
        large_sizes = sizes[sizes >= fits.MIN_SCALING_SIZE]
        predicted = median[-1] * (
            large_sizes / large_sizes[-1]
        ) ** fits.predict_ell_exponent(eta_a)
        axes.plot(large_sizes, predicted, "--", c=color, linewidth=0.8)
    figure.legend(fontsize=8, loc="outside right center")
    return figure


def plot_selection_gain(runs: pd.DataFrame) -> Figure:
    figure, axes = _create_axes("Fig. 6: ℓ* against a fixed ℓ", LOSS_LABEL)
    for index, eta_a in enumerate([0.8, 2]):
        rows = runs[runs.eta_a == eta_a]
        color = f"C{index}"
        _plot_mean_curve(axes, rows, "loss", c=color, label=f"η_a = {eta_a}, ℓ = ℓ*")
        label = f"η_a = {eta_a}, ℓ = {FIXED_ELL}"
        _plot_mean_curve(axes, rows, "fixed_loss", c=color, linestyle=":", label=label)
    axes.legend()
    return figure


def plot_fourier_comparison(medians: pd.DataFrame) -> Figure:
    figure, axes = _create_axes(
        "Section VII: the field and Fourier fits", f"median {LOSS_LABEL}"
    )
    for name, loss in medians.set_index("N").items():
        axes.plot(loss, "-o" if "field" in name else ":s", markersize=3, label=name)
    axes.legend(fontsize=8)
    return figure
