"""Reproduce Nemenman and Bialek's Figs. 1 to 6 at their sizes, and test Section VII.

Figs. 2 to 4 average 500 runs on 10,000 cells with 1000 modes. Figs. 5 and 6 average 50
runs on 100,000 cells with 5000 modes, for nine exponents. Losses are in bits.

The criteria are the paper's claims, not its fitted numbers, which the tables put
beside ours:
  - with the correct prior the loss falls as 1/sqrt(N), and scales as 1/sqrt(ell);
  - ell* finds the target's scale at eta_a = 1, and follows Eq. 11 or N^(1/3) at the
    exponents of Fig. 6;
  - choosing ell beats a fixed ell there, at the largest N;
  - the field beats a maximum-likelihood fit of all the target's modes at every N.
"""

import argparse
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from comparisons.executor import Executor
from comparisons.paper import figures, fits, runs
from comparisons.report import Criterion, Report


@dataclass(frozen=True)
class Design:
    runs: int
    cells: int
    cutoff: int
    sizes: Sequence[int]


HALF_DECADES = [round(10 ** (power / 2)) for power in range(2, 13)]
LEARNING = Design(500, 10_000, 1000, HALF_DECADES[:9])
SELECTION = Design(50, 100_000, 5000, HALF_DECADES[2::2])
FOURIER = Design(50, 10_000, 1000, HALF_DECADES[:9:2])
QUICK = (
    Design(30, 10_000, 1000, HALF_DECADES[:9:2]),
    Design(20, 10_000, 5000, HALF_DECADES[4:9:2]),
    Design(3, 1000, 100, HALF_DECADES[:7:2]),
)
EXPONENTS = (0.6, 0.7, 0.8, 1, 1.2, 1.5, 2, 3, np.inf)


def run(args: argparse.Namespace, executor: Executor) -> Report:
    learning, selection, fourier = (
        QUICK if args.quick else (LEARNING, SELECTION, FOURIER)
    )

    def run_replicates(
        function: Callable[..., list[runs.Row]],
        design: Design,
        targets: list[dict[str, Any]],
        label: str,
    ) -> pd.DataFrame:
        sizes = {"cells": design.cells, "cutoff": design.cutoff, "sizes": design.sizes}
        tasks = [t | sizes | {"run": i} for i in range(design.runs) for t in targets]
        results = executor.map(function, tasks, label)
        return pd.DataFrame(
            {key: task[key] for key in ("eta_a", "ell_a", "run")} | row
            for task, rows in zip(tasks, results, strict=True)
            for row in rows
        )

    # Curves that differ only in the learning scale share their targets and data.
    ells = defaultdict(set)
    for curves in fits.CURVES.values():
        for eta_a, ell_a, ell in curves:
            ells[eta_a, ell_a].add(ell)
    targets = [{"eta_a": e, "ell_a": a, "ells": sorted(ells[e, a])} for e, a in ells]
    start = time.perf_counter()
    fixed = run_replicates(runs.run_with_fixed_ell, learning, targets, "Figs. 2 to 4")
    targets = [
        {"eta_a": eta_a, "ell_a": runs.FIXED_ELL if eta_a == 1 else 0.1}
        for eta_a in ((0.8, 1, 2) if args.quick else EXPONENTS)
    ]
    selected = run_replicates(
        runs.run_with_selected_ell, selection, targets, "Figs. 5 and 6"
    )
    cpu_seconds = executor.cpu_seconds
    wall_seconds = time.perf_counter() - start
    targets = [{"eta_a": 1, "ell_a": runs.FIXED_ELL}]
    fourier_runs = run_replicates(
        runs.run_against_fourier_fits, fourier, targets, "Section VII"
    )

    curve_fits = fits.tabulate_learning_curves(
        fixed, fits.MIN_LEARNING_SIZE, learning.cutoff
    )
    scaling = fits.tabulate_scaling(
        selected[selected.N >= fits.MIN_SCALING_SIZE], selection.cutoff
    )
    early = fits.tabulate_scaling(
        selected[selected.N.between(1e3, 1e4)], selection.cutoff
    )
    medians = fourier_runs.drop(columns=["eta_a", "ell_a", "run"]).groupby("N").median()
    medians = medians.reset_index()
    return Report(
        "paper",
        tables={
            "learning_curves": curve_fits,
            "learning_curves_fitted_from_100": fits.tabulate_learning_curves(
                fixed, 100, learning.cutoff
            ),
            "monotonic_learning": fits.tabulate_monotonicity(fixed),
            "scale_selection": scaling,
            "scale_selection_from_1000_to_10000": early,
            "fraction_of_runs_with_infinite_ell": fits.tabulate_infinite_ell(selected),
            "median_loss_against_fourier_fits": medians,
        },
        figures={
            "fig1": figures.plot_one_run(args.seed, learning.cells, learning.cutoff),
            **{f"fig{n}": figures.plot_learning_curves(n, fixed) for n in fits.CURVES},
            "fig5": figures.plot_selected_scales(selected),
            "fig6": figures.plot_selection_gain(selected),
            "section7": figures.plot_fourier_comparison(medians),
        },
        criteria=build_criteria(curve_fits, scaling.set_index("eta_a"), medians),
        notes=[
            f"Learning curves are a N^b, fitted from N = {fits.MIN_LEARNING_SIZE}; "
            f"scale selection is fitted from N = {fits.MIN_SCALING_SIZE}.",
            "'linear' is the exponent expected of a nearly flat target over the same "
            "range of N, with the same cutoff.",
            f"The runs for the figures took {cpu_seconds:.0f} s of CPU in all, and "
            f"{wall_seconds:.0f} s of wall time since the study last started. "
            f"Section VII took {executor.cpu_seconds - cpu_seconds:.0f} s of CPU.",
        ],
        details={
            "fixed_runs": fixed,
            "selected_runs": selected,
            "fourier_runs": fourier_runs,
        },
    )


def build_criteria(
    curve_fits: pd.DataFrame, scaling: pd.DataFrame, medians: pd.DataFrame
) -> list[Criterion]:
    correct_prior = curve_fits[curve_fits.fig == 2]
    # Compared inside the fitted range, where the error of the exponent does not add.
    scaled = correct_prior.a * 1e4**correct_prior.b * np.sqrt(correct_prior.ell)
    figure_6 = scaling.loc[[0.8, 2]]
    return [
        Criterion(
            "largest distance of Fig. 2's exponents from -1/2",
            np.abs(correct_prior.b.to_numpy() + 0.5).max(),
            at_most=0.05,
        ),
        Criterion(
            "largest over smallest loss * sqrt(ell) in Fig. 2, at N = 10,000",
            scaled.max() / scaled.min(),
            at_most=1.3,
        ),
        Criterion(
            "last ell* over the target's, at eta_a = 1",
            scaling.last_ell[1] / runs.FIXED_ELL,
            at_least=0.8,
            at_most=1.25,
        ),
        Criterion(
            "largest error of the predicted exponent of ell*, at eta_a = 0.8 and 2",
            np.abs((figure_6.ell_exponent - figure_6.ell_predicted).to_numpy()).max(),
            at_most=0.1,
        ),
        Criterion(
            "smallest last loss at fixed ell over that at ell*, at eta_a = 0.8 and 2",
            figure_6.last_gain.to_numpy().min(),
            at_least=1,
        ),
        Criterion(
            "smallest loss of the full Fourier fit over the field's",
            (medians["all modes"] / medians.field).to_numpy().min(),
            at_least=1,
        ),
    ]
