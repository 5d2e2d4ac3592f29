"""Single cases: the backend's log evidences minus the exact one."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

import pmfield as pmf
from comparisons.datasets import DATASETS, load_reference_cases
from comparisons.exact.annealing import build_precision_root, estimate_log_evidence
from comparisons.exact.transfer import integrate_log_evidence

Array = NDArray[np.float64]

CELLS = 64
METHODS = ["wkb", "laplace", "corrected"]
ERROR_TERMS = ["zero_mode", "lattice", "gradients", "higher_loops"]
MIN_PARTICLE_COUNT = 500
MAX_PARTICLE_COUNT = 50_000
STAGE_COUNT = 60


def compute_exact_log_evidence(
    saddle: pmf.Saddle, counts: Array, ell: float, periodic: bool
) -> float:
    field_sd = np.sqrt(saddle.variance() + 1 / counts.sum())
    return integrate_log_evidence(counts, ell, periodic, saddle.field, field_sd)


def compute_evidence_errors(
    saddle: pmf.Saddle, order: int, exact: float
) -> dict[str, float]:
    methods = METHODS if order == 1 else METHODS[1:]
    row = {method: saddle.log_evidence(method) - exact for method in methods}
    return row | {"largest_variance": saddle.variance().max()}


def evaluate_reference_case(rng: np.random.Generator, index: int) -> dict[str, Any]:
    case = load_reference_cases()[index]
    counts = np.array(case["counts"], float)
    ell, periodic = case["ell"], case["periodic"]
    saddle = pmf.saddle(counts, pmf.Grid(0, 1, len(counts), periodic), ell)
    exact = compute_exact_log_evidence(saddle, counts, ell, periodic)
    return {
        "source": "reference",
        "order": 1,
        "periodic": periodic,
        "ell": ell,
        "N": int(counts.sum()),
        **compute_evidence_errors(saddle, 1, exact),
        "se": 0.0,
        "transfer_error": exact - case["exact"],
        "Q_cl": np.abs(saddle.density - case["q_est"]).mean() / 2,
        "Q_est": np.abs(saddle.mean_density() - case["q_est"]).mean() / 2,
    }


def evaluate_model_case(
    rng: np.random.Generator,
    order: int,
    periodic: bool,
    ell: float,
    source: str,
    size: int,
    precision: float,
) -> dict[str, Any]:
    grid = pmf.Grid(0, 1, CELLS, periodic)
    if source in DATASETS:
        counts = DATASETS[source].counts(CELLS)
    else:
        # The bump leaves wide empty tails, where a loop expansion is at its worst.
        target = np.exp(-(((grid.centers - 0.4) / 0.05) ** 2) / 2)
        if source == "prior":
            target = pmf.prior_draws(grid, ell, order, random_state=rng)
        counts = rng.multinomial(size, target / target.sum()).astype(float)
    saddle = pmf.saddle(counts, grid, ell, order)
    root = build_precision_root(CELLS, ell, order, periodic)
    # A first run sets the particle count, and is discarded to avoid a stopping bias.
    _, se = estimate_log_evidence(
        rng, counts, root, saddle.field, MIN_PARTICLE_COUNT, STAGE_COUNT
    )
    particle_count = int(
        np.clip(
            MIN_PARTICLE_COUNT * (se / precision) ** 2,
            MIN_PARTICLE_COUNT,
            MAX_PARTICLE_COUNT,
        )
    )
    exact, se = estimate_log_evidence(
        rng, counts, root, saddle.field, particle_count, STAGE_COUNT
    )
    row = {"source": source, "order": order, "periodic": periodic, "ell": ell}
    if order == 1:
        annealed, exact = (
            exact,
            compute_exact_log_evidence(saddle, counts, ell, periodic),
        )
        row["annealing_z"], se = (annealed - exact) / se, 0.0
    return row | {
        "N": int(counts.sum()),
        **compute_evidence_errors(saddle, order, exact),
        "se": se,
    }


def decompose_wkb_error(
    rng: np.random.Generator, size: int, ell: float, grids: list[int]
) -> pd.DataFrame:
    """Split exact minus Eqs. 5 to 7 into terms, for a periodic sample on each grid."""
    finest = pmf.Grid(0, 1, grids[-1], periodic=True)
    target = pmf.prior_draws(finest, ell, random_state=rng)
    fine_counts = rng.multinomial(size, target / target.sum()).astype(float)
    rows = []
    for cells in grids:
        counts = fine_counts.reshape(cells, -1).sum(axis=1)
        saddle = pmf.saddle(counts, pmf.Grid(0, 1, cells, periodic=True), ell)
        wkb, laplace = saddle.log_evidence("wkb"), saddle.log_evidence("laplace")
        exact = compute_exact_log_evidence(saddle, counts, ell, periodic=True)
        zero_mode = np.log(size / ell) / 2
        # A cell of width u times Eq. 8's length costs u/2 in the continuum, and
        # asinh(u/2) on a lattice.
        half_widths = np.sqrt(size * saddle.density / ell) / (2 * cells)
        lattice = (half_widths - np.arcsinh(half_widths)).sum()
        gradients = laplace - wkb - zero_mode - lattice
        terms = zero_mode, lattice, gradients, exact - laplace
        rows.append(
            {"N": size, "ell": ell, "G": cells, "total": exact - wkb}
            | dict(zip(ERROR_TERMS, terms, strict=True))
        )
    return pd.DataFrame(rows)
