"""The ranks of simulated truths among posterior draws."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
from numpy.typing import ArrayLike, NDArray
from scipy import special, stats

import pmfield as pmf
from comparisons.lattice_model import build_counts_model, build_points_model

Array = NDArray[np.float64]
# From counts to draws of ell and of the masses, or None if they cannot be used.
Fitter = Callable[[Array], tuple[Array, Array] | None]

QUANTITIES = ("ell", "end cell", "middle cell", "entropy", "log likelihood")
THINNED_DRAW_COUNT = 100
DRAWS_PER_CHAIN = 500
NUTS_OPTIONS: dict[str, Any] = {"maxdepth": 7, "tune": 200, "cores": 1}


def simulate_ranks(
    rng: np.random.Generator,
    method: str,
    order: int,
    periodic: bool,
    cells: int,
    size: int,
    samples: int,
    block: int,
) -> pd.DataFrame:
    grid = pmf.Grid(0, 1, cells, periodic)
    model = build_points_model(np.resize(grid.centers, size), grid, order)
    if method == "NUTS":
        reference = pmf.NutsReference(build_counts_model(grid, order))
        fitter: Fitter = partial(sample_with_nuts, rng, reference)
    else:
        copy_count = 2 if method == "control" else 1
        fitter = partial(sample_with_backend, rng, grid, order, copy_count)
    return compute_ranks(rng, model, grid, fitter, samples)


def compute_ranks(
    rng: np.random.Generator, model: pm.Model, grid: pmf.Grid, fit: Fitter, samples: int
) -> pd.DataFrame:
    """Draw from the model and fit each sample. Ranks are scaled to lie in (0, 1)."""
    variables = [model[name] for name in ("ell", "mass", "x")]
    truths = pm.draw(variables, samples, rng, mode="FAST_COMPILE")
    rows = []
    for ell, mass, x in zip(*truths, strict=True):
        row = {"true_ell": ell, "used": False} | dict.fromkeys(QUANTITIES, np.nan)
        counts = grid.counts(x)
        if (fitted := fit(counts)) is not None:
            truth, drawn = (
                compute_quantities(ell, mass, counts),
                compute_quantities(*fitted, counts),
            )
            below, tied = (drawn < truth).sum(axis=0), (drawn == truth).sum(axis=0)
            rank = (below + rng.random(len(truth)) * (tied + 1)) / (len(drawn) + 1)
            row |= {"used": True} | dict(zip(QUANTITIES, rank, strict=True))
        rows.append(row)
    return pd.DataFrame(rows)


def compute_quantities(ell: Array, mass: Array, counts: Array) -> Array:
    """Return QUANTITIES. Only the log likelihood detects a fit that ignores data."""
    entropy = special.entr(mass).sum(axis=-1)
    log_likelihood = special.xlogy(counts, mass).sum(axis=-1)
    values = [ell, mass[..., 0], mass[..., len(counts) // 2], entropy, log_likelihood]
    # A rough field puts all the mass in one cell. Rounding error must not break ties.
    return np.stack(values, axis=-1).round(10)


def sample_with_nuts(
    rng: np.random.Generator, reference: pmf.NutsReference, counts: Array
) -> tuple[Array, Array] | None:
    chain = reference.sample(
        DRAWS_PER_CHAIN, rng, data={"counts": counts}, attempts=1, **NUTS_OPTIONS
    )
    if chain.diagnostics.failures:
        return None
    step = chain.ell.size // THINNED_DRAW_COUNT
    return chain.ell.ravel()[::step], np.concatenate(chain.mass)[::step]


def sample_with_backend(
    rng: np.random.Generator, grid: pmf.Grid, order: int, copy_count: int, counts: Array
) -> tuple[Array, Array]:
    scan = pmf.scan(copy_count * counts, grid, order, method="corrected")
    draws = scan.draws(THINNED_DRAW_COUNT, rng)
    return draws.ell, draws.density * grid.width


def compute_uniformity_p_value(ranks: ArrayLike) -> float:
    """Test uniformity against a biased, overdispersed or underdispersed posterior."""
    ranks = np.asarray(ranks, float)
    if not ranks.size:
        return np.nan
    tests = stats.kstest([ranks, np.abs(2 * ranks - 1)], "uniform", axis=1)
    return float(min(2 * tests.pvalue.min(), 1))
