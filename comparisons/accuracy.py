"""The accuracy of pmf.fit and the coverage of its band, beside other estimators.

The zoo's peers are the stored scores of data/peers.csv, on the same samples when the
seed is 0: 8 in each cell. On the further targets, with 20 samples in each cell, and on
the real data, the peers from PyPI run here.

Criteria, on the zoo: no fit fails; the geometric mean of H^2 over each cell's best peer
is at most 0.60; the 90% band covers 0.86 to 0.95 at each N, and at least 0.72 on the
worst target at N = 300. --quick asks only for a ratio of 0.80.
"""

import argparse
import warnings
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy.stats import gmean

import pmfield as pmf
from comparisons import datasets
from comparisons.executor import Executor
from comparisons.peers import PEERS, interpolate_pdf
from comparisons.report import Criterion, Report, create_panels
from comparisons.targets import DEVELOPMENT, VALIDATION
from comparisons.zoo import (
    SIZES,
    TARGETS,
    Array,
    Bounds,
    Pdf,
    check_area,
    compute_distances,
)

GROUPS = {"zoo": TARGETS, "development": DEVELOPMENT, "validation": VALIDATION}
REAL_BOUNDS: dict[str, Bounds] = {
    "coal": (1851, 1963),
    "paulsen": (0, None),
    "channing": (None, None),
}
FOLD_COUNT = 10
# A peer that gives a point no density would score -inf. Every estimate is mixed with
# this fraction of a uniform density, which favours such peers.
UNIFORM_FRACTION = 1e-3


def fit_density(name: str, x: Array, bounds: Bounds) -> Pdf | None:
    """A method's density, or None if it fails."""
    try:
        with warnings.catch_warnings(action="ignore"):
            if name == "pmfield":  # The peers have no point masses to set beside ours.
                return pmf.fit(x, bounds).smooth.pdf
            return PEERS[name](x, bounds)
    except ValueError, RuntimeError:
        return None


def tabulate(pdf: Pdf, x: Array, points: Array) -> Pdf:
    """A peer's estimate on a fine grid with area 1, as in peers.csv."""
    margin = 0.5 * np.ptp(x)
    coarse = np.union1d(
        np.r_[points, np.sort(x)[:: max(1, x.size // 100)]],
        np.linspace(x.min() - margin, x.max() + margin, 200),
    )
    grid = np.interp(np.arange(0, coarse.size - 1, 0.1), np.arange(coarse.size), coarse)
    return interpolate_pdf(grid, np.asarray(pdf(grid)))


def score_cell(
    rng: np.random.Generator, group: str, name: str, n: int, seeds: list[int]
) -> list[dict[str, Any]]:
    target, rows = GROUPS[group][name], []
    points = target.ppf(np.linspace(0.01, 0.99, 99))
    truth = target.pdf(points)
    for seed in seeds:
        x = target.sample(n, seed)
        row = {"group": group, "target": name, "n": n, "seed": seed}
        try:
            fit = pmf.fit(x, target.bounds)
            check_area(target, fit.pdf, fit.knots)
            lower, upper = fit.band(points)
            row["pmfield"] = compute_distances(target, fit.pdf)["hellinger2"]
            row["coverage"] = np.mean((lower <= truth) & (truth <= upper))
        except ValueError, RuntimeError:
            row["pmfield"] = np.nan
        for peer in () if group == "zoo" else PEERS:
            try:
                with warnings.catch_warnings(action="ignore"):
                    pdf = tabulate(PEERS[peer](x, target.bounds), x, points)
                row[peer] = compute_distances(target, pdf)["hellinger2"]
            except (
                ValueError,
                RuntimeError,
            ):  # A peer's mean is over the fits that work.
                row[peer] = np.nan
        rows.append(row)
    return rows


def cross_validate(rng: np.random.Generator, data: str, folds: int) -> dict[str, Any]:
    """Each method's mean log density at held-out points."""
    x, bounds = rng.permutation(datasets.DATASETS[data].values()), REAL_BOUNDS[data]
    logs = {name: np.full(x.size, np.nan) for name in ("pmfield", *PEERS)}
    for fold in range(folds):
        is_held_out = np.arange(x.size) % folds == fold
        for name, values in logs.items():
            if pdf := fit_density(name, x[~is_held_out], bounds):
                density = np.asarray(pdf(x[is_held_out]))
                values[is_held_out] = np.log(
                    (1 - UNIFORM_FRACTION) * density + UNIFORM_FRACTION / np.ptp(x)
                )
    means = {name: values.mean() for name, values in logs.items()}
    lead = logs["pmfield"] - logs[str(pd.Series(means).drop("pmfield").idxmax())]
    return {
        "data": data,
        **means,
        "lead": lead.mean(),
        "standard error": lead.std() / np.sqrt(x.size),
    }


def run(args: argparse.Namespace, executor: Executor) -> Report:
    repeats = {
        group: 2 if args.quick else 8 if group == "zoo" else 20 for group in GROUPS
    }
    seeds = {
        group: [n * args.seed + k for k in range(n)] for group, n in repeats.items()
    }
    tasks = [
        {"group": group, "name": name, "n": n, "seeds": seeds[group]}
        for group, targets in GROUPS.items()
        for name in list(targets)[: 1 if args.quick and group != "zoo" else None]
        for n in (SIZES[1:2] if args.quick else SIZES)
    ]
    fits = pd.DataFrame(
        [row for rows in executor.map(score_cell, tasks, "cells") for row in rows]
    )
    real_tasks = [
        {"data": data, "folds": 2 if args.quick else FOLD_COUNT} for data in REAL_BOUNDS
    ]
    log_scores = pd.DataFrame(executor.map(cross_validate, real_tasks, "real data"))

    cells = (
        fits.drop(columns="seed")
        .groupby(["group", "target", "n"], sort=False)
        .mean()
        .reset_index()
    )
    peer_errors = (
        datasets.load_table("peers").groupby(["target", "n"])["hellinger2"].min()
    )
    cells = cells.join(peer_errors.rename("best peer"), on=["target", "n"])
    cells["best peer"] = cells["best peer"].fillna(cells[list(PEERS)].min(axis=1))
    cells["ratio"] = cells["pmfield"] / cells["best peer"]
    by_size = cells.groupby(["group", "n"], sort=False).agg(
        ratio=("ratio", gmean), coverage=("coverage", "mean"), worst=("coverage", "min")
    )
    overall = cells.groupby("group", sort=False)["ratio"].agg(gmean)

    criteria = [
        Criterion("failed fits", fits["pmfield"].isna().sum(), at_most=0),
        Criterion("zoo ratio", overall["zoo"], at_most=0.80 if args.quick else 0.60),
    ]
    if not args.quick:
        zoo = by_size.loc["zoo"]
        criteria += [
            Criterion(f"coverage at N = {n}", zoo["coverage"][n], 0.86, 0.95)
            for n in SIZES
        ]
        criteria.append(Criterion("worst coverage at N = 300", zoo["worst"][300], 0.72))
    tables = {
        "ratio_to_the_best_peer": overall.reset_index(),
        "by_sample_size": by_size.reset_index().rename(
            columns={"worst": "worst coverage"}
        ),
        "held_out_log_score_per_point": log_scores,
    }
    return Report(
        "accuracy",
        tables,
        {"accuracy": plot_cells(cells)},
        criteria,
        details={"cells": cells},
    )


def plot_cells(cells: pd.DataFrame) -> Figure:
    figure, ((left, right),) = create_panels(1, 2, (4.6, 11), sharey=True)
    for n, subset in cells.groupby("n"):
        left.semilogx(
            subset["ratio"].clip(lower=0.01), subset["target"], "o", label=f"N = {n}"
        )
        right.plot(subset["coverage"], subset["target"], "o")
    for ax, ideal in ((left, 1.0), (right, 0.9)):
        ax.axvline(ideal, color="k", linewidth=0.8)
        for boundary in (
            cells.groupby("group", sort=False)["target"].nunique().cumsum()[:-1]
        ):
            ax.axhline(boundary - 0.5, color="0.7", linewidth=0.8)
    left.set(
        xlabel="H² over the best peer's (cut at 0.01)",
        title="Zoo, development and validation targets",
    )
    right.set(xlabel="coverage of the 90% band")
    left.invert_yaxis()
    left.legend()
    return figure
