"""pmf.fit on real columns as users hold them: rounded, heaped, zero-inflated, discrete.

It needs the `columns` extra. Each column is fitted whole, and compared with its own
sample. The largest also serve as populations: a sample of 100 or 1000 is fitted, and
scored against the rest. The peers' stored scores are on the same samples at seed 0.

Criteria: no column fails; at most 1% have a misfit above 1; at most 0.5% have a wrong
cdf at a recorded value or a wrong mean; at most 1.4% have a comb as their `smooth`; the
geometric mean of H^2 over each cell's best peer is at most 0.99; a column takes at most
0.2 s of CPU time at the 99th percentile, and 1 s at worst. --quick checks only the
first three, on a few columns. The held-out third of the columns is also shown apart.
"""

import argparse
import math
import time
from functools import cache
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy.stats import gmean

import pmfield as pmf
from comparisons import datasets
from comparisons.columns.benchmark import (
    MAX_PEAK_COUNT,
    column,
    compute_cdf_error,
    compute_mean_error,
    count_peaks,
    is_held_out,
    misfit,
    score,
    sizes,
    split,
)
from comparisons.executor import Executor
from comparisons.report import Criterion, Report, create_panels

SAMPLE_COUNT = 3  # From each population, at each size.
PANELS_PER_ROW = 4


@cache
def warm_up() -> None:
    """Load every kernel, so that no column's time includes that."""
    x = np.random.default_rng(0).normal(size=40_000)
    for values in (x, x.round(), np.maximum(x[:500], 0), np.exp(2 * x).round()):
        pmf.fit(values)


def fit_column(rng: np.random.Generator, name: str) -> dict[str, Any]:
    x = column(name)
    warm_up()
    row = {"name": name, "rows": x.size, "held out": is_held_out(name)}
    start = time.process_time()
    try:
        fit = pmf.fit(x)
    except (ValueError, RuntimeError) as error:
        return row | {"error": str(error)}
    row["seconds"] = time.process_time() - start
    return row | {
        "misfit": misfit(x, fit.cdf),
        "cdf error": compute_cdf_error(x, fit.cdf),
        "mean error": compute_mean_error(x, fit.mean()),
        "peaks": count_peaks(x, fit.smooth.pdf),
        "in atoms": fit.atoms.masses.sum(),
    }


def score_population(
    rng: np.random.Generator, name: str, n: int, seed: int
) -> dict[str, Any]:
    x = column(name)
    samples = [split(x, n, SAMPLE_COUNT * seed + k) for k in range(SAMPLE_COUNT)]
    scores = [score(x, rest, pmf.fit(sample).cdf) for sample, rest in samples]
    return {"name": name, "n": n, "pmfield": np.mean(scores)}


def run(args: argparse.Namespace, executor: Executor) -> Report:
    listed = datasets.load_table("columns")[:: 60 if args.quick else 1]
    tasks = [{"name": name} for name in listed["name"]]
    columns = pd.DataFrame(executor.map(fit_column, tasks, "columns"))
    tasks = [
        {"name": name, "n": n, "seed": args.seed}
        for name, rows in listed[listed["population"] == 1][["name", "rows"]].to_numpy()
        for n in sizes(rows)
    ]
    cells = pd.DataFrame(executor.map(score_population, tasks, "populations"))
    peers = datasets.load_table("columns_peers").set_index(["name", "n"])
    cells = cells.set_index(["name", "n"]).join(peers)
    cell_ratios = cells.div(cells[list(peers)].min(axis=1), axis=0)
    ratios = cell_ratios.agg(gmean)
    held_out_cells = [is_held_out(name) for name, _ in cells.index]

    # A missing measurement counts as a fault.
    faults = ~pd.DataFrame(
        {
            "misfit": columns["misfit"] <= 1,
            "cdf or mean": (columns[["cdf error", "mean error"]] <= 1).all(axis=1),
            "comb": columns["peaks"] <= MAX_PEAK_COUNT,
        }
    )
    rates = faults.mean()
    agreement = pd.DataFrame(
        {"all": rates, "held out": faults[columns["held out"]].mean()}
    )
    agreement.loc["populations' ratio"] = (
        ratios["pmfield"],
        np.exp(np.log(cell_ratios["pmfield"][held_out_cells]).mean()),
    )

    seconds = columns["seconds"].quantile([0.5, 0.99, 1])
    criteria = [
        Criterion("columns that failed", columns["misfit"].isna().sum(), at_most=0),
        Criterion("fraction with a misfit above 1", rates["misfit"], at_most=0.01),
        Criterion(
            "fraction with a wrong cdf or mean", rates["cdf or mean"], at_most=0.005
        ),
        Criterion("fraction with a comb", rates["comb"], at_most=0.014),
        Criterion("populations' ratio", ratios["pmfield"], at_most=0.99),
        Criterion("seconds at the 99th percentile", seconds[0.99], at_most=0.2),
        Criterion("seconds at worst", seconds[1], at_most=1),
    ]
    tables = {
        "ratio_to_the_best_peer": ratios.rename("ratio")
        .rename_axis("method")
        .reset_index(),
        "agreement": agreement.rename_axis("measure").reset_index(),
        "seconds": seconds.rename_axis("quantile").reset_index(),
        "faults": columns[faults.any(axis=1)],
    }
    names = np.random.default_rng(args.seed).permutation(listed["name"])
    sheets = np.split(names[:60], 3) if not args.quick else [names[:4]]
    figures = {
        f"columns{k or ''}": plot_columns(sheet) for k, sheet in enumerate(sheets)
    }
    details = {"columns": columns, "populations": cells.reset_index()}
    return Report(
        "columns",
        tables,
        figures,
        criteria[: 3 if args.quick else None],
        details=details,
    )


def plot_columns(names: np.ndarray) -> Figure:
    """Plot the default fit of each column."""
    figure, axes = create_panels(
        math.ceil(names.size / PANELS_PER_ROW), PANELS_PER_ROW, (4.0, 2.6)
    )
    for name, ax in zip(names, axes.flat, strict=False):
        pmf.fit(column(name)).plot(ax).set_title(name, fontsize=9)
    return figure
