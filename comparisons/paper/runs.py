"""Single learning runs on the periodic unit interval, at order 1 as in the paper."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import special

import pmfield as pmf
from comparisons.paper.fourier_fit import fit_fourier_series
from comparisons.paper.theory import get_series_parameters

Array = NDArray[np.float64]
Row = dict[str, float]

FIXED_ELL = 0.2
CUTOFFS = (1, 2, 3, 4, 6, 8, 11, 16, 23, 32, 45, 64, 90, 128, 256)


def draw_nested_samples(
    rng: np.random.Generator, target: Array, sizes: list[int]
) -> Iterator[tuple[int, Array]]:
    """Yield each of `sizes` with the counts of that many points of one sample."""
    counts = np.zeros(len(target))
    for size, added in zip(sizes, np.diff(sizes, prepend=0), strict=True):
        counts = counts + rng.multinomial(added, target / target.sum())
        yield size, counts


def draw_target(
    rng: np.random.Generator, cells: int, cutoff: int, eta_a: float, ell_a: float
) -> tuple[pmf.Grid, Array]:
    """Draw a density from Eq. 9."""
    grid = pmf.Grid(0, 1, cells, periodic=True)
    return grid, pmf.fourier_draws(
        grid, ell_a, *get_series_parameters(eta_a, cutoff), None, rng
    )


def compute_kl_bits(target: Array, estimate: Array) -> float:
    """The Kullback-Leibler divergence of the estimate from the target."""
    return float(special.rel_entr(target, estimate).mean() / np.log(2))


def fit_at_best_ell(counts: Array, grid: pmf.Grid) -> tuple[float, Array]:
    """The ℓ* that minimises Eq. 7, and Q_cl there."""
    ell = pmf.best_ell(counts, grid, method="wkb")
    if np.isinf(ell):
        return ell, np.ones(grid.cells)
    return ell, pmf.saddle(counts, grid, ell).density


def run_with_fixed_ell(
    rng: np.random.Generator,
    run: int,
    sizes: list[int],
    ells: list[float],
    **prior: Any,
) -> list[Row]:
    """Figs. 2 to 4: the loss at each sample size and learning scale."""
    grid, target = draw_target(rng, **prior)
    return [
        {
            "N": size,
            "ell": ell,
            "loss": compute_kl_bits(target, pmf.saddle(counts, grid, ell).density),
        }
        for size, counts in draw_nested_samples(rng, target, sizes)
        for ell in ells
    ]


def run_with_selected_ell(
    rng: np.random.Generator, run: int, sizes: list[int], **prior: Any
) -> list[Row]:
    """Figs. 5 and 6: ℓ*, and the loss there and at the fixed scale."""
    grid, target = draw_target(rng, **prior)
    rows: list[Row] = []
    for size, counts in draw_nested_samples(rng, target, sizes):
        ell, density = fit_at_best_ell(counts, grid)
        fixed_loss = compute_kl_bits(
            target, pmf.saddle(counts, grid, FIXED_ELL).density
        )
        loss = compute_kl_bits(target, density)
        rows.append(
            {"N": size, "ell_star": ell, "loss": loss, "fixed_loss": fixed_loss}
        )
    return rows


def run_against_fourier_fits(
    rng: np.random.Generator, run: int, sizes: list[int], **prior: Any
) -> list[Row]:
    """Section VII: the losses of the field and of Fourier fits to the same data."""
    grid, target = draw_target(rng, **prior)
    max_cutoff = prior["cutoff"]
    cutoffs = sorted({*(k for k in CUTOFFS if k < max_cutoff), max_cutoff})
    rows: list[Row] = []
    for size, counts in draw_nested_samples(rng, target, sizes):
        fits = {0: np.zeros(grid.cells), **dict(fit_fourier_series(counts, cutoffs))}
        losses = {
            # From the logarithms, because an overfitted density underflows.
            k: (target * (np.log(target) - fit)).mean() / np.log(2)
            for k, fit in fits.items()
        }
        # AIC with its small-sample correction. Each mode has two parameters.
        scores = {
            k: counts @ fit - 2 * k * size / (size - 2 * k - 1)
            for k, fit in fits.items()
            if 2 * k + 1 < size
        }
        selected_cutoff = max(scores, key=scores.__getitem__)
        rows.append(
            {
                "N": size,
                "field": compute_kl_bits(
                    target, pmf.saddle(counts, grid, FIXED_ELL).density
                ),
                "field at ell*": compute_kl_bits(
                    target, fit_at_best_ell(counts, grid)[1]
                ),
                "all modes": losses.get(max_cutoff, np.inf),
                "16 modes": losses.get(16, np.inf),
                "modes by AICc": losses[selected_cutoff],
                "best modes": min(losses.values()),
            }
        )
    return rows
