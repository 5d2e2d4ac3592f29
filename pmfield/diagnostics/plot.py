"""The figure of a comparison between the backend and NUTS."""

from typing import TYPE_CHECKING, Any

import numpy as np
from arviz_stats.base import array_stats

from pmfield.diagnostics.report import BAND_PROBABILITIES

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def plot_comparison(result: Any, figure: Figure | None, label: str) -> Figure:
    """Three panels for a `NutsComparison`. A chain that failed is left out."""
    if figure is None:
        from matplotlib import pyplot

        figure = pyplot.figure(figsize=(12, 3.4), layout="constrained")
    density_axes, difference_axes, ell_axes = figure.subplots(1, 3)
    grid, counts = result.saddle.grid, result.counts
    chain = None if result.chain.diagnostics.failures else result.chain
    edges = np.nan_to_num(grid.edges, neginf=grid.centers[0], posinf=grid.centers[-1])
    x = grid.centers
    histogram = counts / (counts.sum() * grid.widths)
    density_axes.stairs(histogram, edges, color="0.88", fill=True, label="data")
    means = {
        "Q_cl at ℓ*": (result.saddle.density, "C1"),
        "Q_est": (result.mean_density, "C3"),
    }
    low, high = np.log(result.corrected.quantile([0.001, 0.999]))
    log_ells = np.linspace(low, high, 41)
    if chain is not None:
        sampled = chain.mass / grid.widths
        mean = sampled.mean(axis=(0, 1))
        sd = sampled.std(axis=(0, 1))
        band = np.quantile(sampled, BAND_PROBABILITIES, axis=(0, 1))
        density_axes.fill_between(x, *band, alpha=0.25, linewidth=0, label="NUTS 90%")
        density_axes.plot(x, mean, "C0", linewidth=3, label="NUTS mean")
        error = 2 * array_stats.mcse(np.moveaxis(sampled, -1, 0))
        # Empty tails have no spread, so one scale serves all the cells.
        unit = sd.mean()
        noise = -error / unit, error / unit
        difference_axes.fill_between(
            x, *noise, alpha=0.25, linewidth=0, label="2 MC errors"
        )
        for name, (curve, color) in means.items():
            difference_axes.plot(x, (curve - mean) / unit, color, label=name)
        difference_axes.legend(fontsize=8)
        fractions = np.histogram(np.log(chain.ell), log_ells)[0] / chain.ell.size
        heights = fractions / np.diff(log_ells)
        ell_axes.stairs(heights, np.exp(log_ells), fill=True, alpha=0.35, label="NUTS")
    for name, (curve, color) in means.items():
        density_axes.plot(x, curve, color, linewidth=1, label=name)
    ends = np.quantile(result.draws.density, BAND_PROBABILITIES, axis=0)
    density_axes.plot(x, ends.T, ":C3", linewidth=1, label=["drawn 90%", None])
    probabilities = np.linspace(0.001, 0.999, 400)
    for scan, color in (result.laplace, "C1"), (result.corrected, "C3"):
        ells = scan.quantile(probabilities)
        heights = np.gradient(probabilities, np.log(ells))
        ell_axes.plot(ells, heights, color, linewidth=1, label=scan.method)
    if low < np.log(result.laplace.ell_star) < high:
        ell_axes.axvline(
            result.laplace.ell_star, color="C1", linestyle="--", label="ℓ*"
        )
    density_axes.set(xlabel=label, ylabel="density")
    difference_axes.set(xlabel=label, ylabel="difference from NUTS (posterior sd)")
    ell_axes.set(xlabel="ℓ", ylabel="posterior density of log ℓ", xscale="log", ylim=0)
    density_axes.legend(fontsize=8)
    ell_axes.legend(fontsize=8)
    return figure
