"""Sampling efficiency of FieldPrior with FieldDensity, against hand-written models.

Every model is run by nutpie at its default settings, for G in 64 and 256 cells,
N in 30, 1e3 and 1e6 points, and orders 1 and 2. Times are CPU seconds, tuning included
and compilation excluded. The alternatives run two chains of 500 draws, and pmfield
four of 1000.

The criteria: in every cell, 30 effective draws of log ell per 1000 gradients after
tuning, under 0.1% of divergences and R-hat under 1.01; and 5 times each alternative's
effective draws per second, as a geometric mean over the cells.

--hard runs models with empty regions, groups, a covariate, censoring and noise, in two
chains each. Its criteria: at most 0.2% of divergences, R-hat under 1.02, over 200
effective draws, and under 64 steps a draw. It also times `pm.sample` on a new data
set, which may take at most 1.5 times as long as with HSGP.

--applied runs regressions and random effects beside their parametric twins, with the
same criteria for mixing. A model may wait at most twice as long as its twin to compile.
"""

import argparse
import time
from itertools import product
from typing import Any

import numpy as np
import nutpie
import pandas as pd
from arviz_stats.base import array_stats
from matplotlib.figure import Figure
from scipy.stats import gmean

import pmfield as pmf
from comparisons.executor import Executor
from comparisons.report import Criterion, Report, create_panels
from comparisons.sampling import hard
from comparisons.sampling.models import MODELS

PMFIELD, *BASELINES = MODELS
CELL_KEYS = ["order", "cells", "size"]
# Weights and beta parameters on the unit interval.
TARGETS = {
    "two-bumps": [(0.6, 2, 8), (0.4, 12, 4)],
    "empty-tails": [(1.0, 12, 12)],
    "ripple": [(0.7, 1, 1), (0.15, 20, 60), (0.15, 40, 20)],
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--target", choices=TARGETS, default="two-bumps", help="default: two-bumps")
    add("--alone", action="store_true", help="run pmfield without the alternatives")
    add("--hard", action="store_true", help="run models with more structure")
    add("--applied", action="store_true", help="run regressions and random effects")


def measure_sampling(
    rng: np.random.Generator,
    model: str,
    order: int,
    cells: int,
    size: int,
    target: str,
    data_seed: int,
    draws: int,
) -> dict[str, Any]:
    """One model's run on one cell. Every model and grid sees the same points."""
    data_rng = np.random.default_rng([data_seed, size])
    weights, a, b = np.transpose(TARGETS[target])
    component = data_rng.choice(weights.size, size, p=weights)
    x = data_rng.beta(a[component], b[component])

    start = time.process_time()
    built = MODELS[model](x, pmf.Grid(0, 1, cells), order)
    compiled = nutpie.compile_pymc_model(built, var_names=["ell_phi", "phi"])
    compiled_at = time.process_time()
    trace = nutpie.sample(
        compiled,
        draws=draws,
        chains=4 if model == PMFIELD else 2,
        cores=1,
        seed=int(rng.integers(2**63)),
        progress_bar=False,
        save_warmup=False,
    )
    seconds = time.process_time() - compiled_at

    statistics = trace["sample_stats"]
    log_ell = np.log(trace["posterior"]["ell_phi"].values)
    phi = np.moveaxis(trace["posterior"]["phi"].values, -1, 0)
    ess = float(array_stats.ess(log_ell))
    gradients = int(statistics["n_steps"].sum())
    return {
        "model": model,
        "order": order,
        "cells": cells,
        "size": size,
        "ess_per_1000_gradients": 1000 * ess / gradients,
        "ess_per_second": ess / seconds,
        "worst_phi_ess_per_second": float(array_stats.ess(phi).min()) / seconds,
        "rhat_ell": float(array_stats.rhat(log_ell)),
        "worst_rhat_phi": float(array_stats.rhat(phi).max()),
        "divergent_percent": 100 * float(statistics["diverging"].mean()),
        "compile_seconds": compiled_at - start,
        "sample_seconds": seconds,
    }


def run(args: argparse.Namespace, executor: Executor) -> Report:
    if args.applied:
        return hard.run_applied(args, executor)
    if args.hard:
        return hard.run(args, executor)
    cells = list(product((1, 2), (64, 256), (30, 1000, 10**6)))
    if args.quick:
        cells = [(2, 64, 1000)]
    baselines = [] if args.alone else BASELINES
    # HSGP has no order, so one run serves both.
    orders = sorted({order for order, _, _ in cells})
    tasks = [
        {"model": model, "target": args.target, "data_seed": args.seed}
        | {"draws": 1000 if model == PMFIELD else 100 if args.quick else 500}
        | dict(zip(CELL_KEYS, cell, strict=True))
        for model, cell in product([PMFIELD, *baselines], cells)
        if model != "HSGP" or cell[0] == orders[0]
    ]
    runs = pd.DataFrame(executor.map(measure_sampling, tasks, "sampling"))
    copies = [runs[runs.model == "HSGP"].assign(order=order) for order in orders[1:]]
    runs = pd.concat([runs, *copies], ignore_index=True)

    pmfield_runs = runs[runs.model == PMFIELD].drop(columns="model")
    criteria = [
        Criterion(
            "ESS of log ell per 1000 gradients, worst cell",
            pmfield_runs.ess_per_1000_gradients.min(),
            at_least=30,
        ),
        Criterion(
            "divergent %, worst cell",
            pmfield_runs.divergent_percent.max(),
            at_most=0.0999,
        ),
        Criterion(
            "R-hat, worst over ell and every cell's phi",
            pmfield_runs[["rhat_ell", "worst_rhat_phi"]].to_numpy().max(),
            at_most=1.01,
        ),
    ]
    tables = {"pmfield": pmfield_runs}
    if baselines:
        speed = runs.pivot(index=CELL_KEYS, columns="model", values="ess_per_second")
        tables["ess_per_second"] = speed[[PMFIELD, *baselines]].reset_index()
        tables["advantage"] = pd.DataFrame(
            [_compare_efficiency(runs, name) for name in baselines]
        )
        criteria += [
            Criterion(f"ESS per second against {row.against}", row.ell, at_least=5)
            for row in tables["advantage"].itertuples()
        ]
    figures = {"sampling": _plot_efficiency(runs)}
    return Report("sampling", tables, figures, criteria, details={"runs": runs})


def _compare_efficiency(runs: pd.DataFrame, baseline: str) -> dict[str, Any]:
    """Ratios of effective draws per second, over the cells."""
    pmfield_runs, baseline_runs = (
        runs[runs.model == name].set_index(CELL_KEYS) for name in (PMFIELD, baseline)
    )
    ell = pmfield_runs.ess_per_second / baseline_runs.ess_per_second
    phi = pmfield_runs.worst_phi_ess_per_second / baseline_runs.worst_phi_ess_per_second
    rhat = baseline_runs[["rhat_ell", "worst_rhat_phi"]].max(axis=1)
    return {
        "against": baseline,
        "ell": gmean(ell),
        "ell_in_worst_cell": ell.min(),
        "phi": gmean(phi),
        "baseline_cells_with_rhat_over_1.05": int((~(rhat < 1.05)).sum()),
        "baseline_median_compile_seconds": baseline_runs.compile_seconds.median(),
    }


def _plot_efficiency(runs: pd.DataFrame) -> Figure:
    figure, axes = create_panels(
        runs.order.nunique(), runs.cells.nunique(), (3.4, 2.7), sharex=True, sharey=True
    )
    groups = runs.groupby(["order", "cells"])
    for ax, ((order, cells), group) in zip(axes.flat, groups, strict=True):
        for model, line in group.groupby("model", sort=False):
            ax.loglog(line["size"], line.ess_per_second, "o-", label=model)
        ax.set_title(f"order {order}, G = {cells}")
    figure.supxlabel("N")
    figure.supylabel("effective draws of log ℓ per second")
    axes[0, 0].legend()
    return figure
