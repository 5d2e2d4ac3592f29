"""One covariate, and groups: accuracy and coverage on known laws and real data."""

import argparse
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy.stats import gmean

import pmfield as pmf
from comparisons import datasets
from comparisons.conditional.further import FURTHER
from comparisons.conditional.zoo import (
    FOLD_COUNT,
    SEEDS,
    SIZES,
    TARGETS,
    Array,
    Target,
    check_area,
    compute_hellinger2,
    load_real_data,
)
from comparisons.executor import Executor
from comparisons.report import Criterion, Report, create_panels

QUANTILE_LEVELS = np.array([0.05, 0.25, 0.5, 0.75, 0.95])
MAX_COVERAGE_POINTS = 5  # Groups, or values of t, at which coverage is measured.
MAX_RATIOS = {"covariate": 0.61, "groups": 0.78}  # H^2 over each cell's best peer.


def compute_true_quantiles(target: Target, t: Any, levels: Array) -> Array:
    components = [component for _, component in target.mixture_at(t)]
    y = np.unique(
        [component.ppf(np.linspace(1e-4, 1 - 1e-4, 2000)) for component in components]
    )
    return np.interp(
        levels, sum(w * component.cdf(y) for w, component in target.mixture_at(t)), y
    )


def measure_coverage(
    target: Target, get_fit: Callable[[Any], pmf.Fit]
) -> dict[str, float]:
    """Return the fraction of points at which the 90% bands contain the truth."""
    indices = (
        (np.arange(MAX_COVERAGE_POINTS) + 0.5)
        / MAX_COVERAGE_POINTS
        * target.points.size
    )
    densities, quantiles = [], []
    for t in np.unique(target.points[indices.astype(int)]).tolist():
        fit = get_fit(t)
        y = compute_true_quantiles(target, t, np.linspace(0.025, 0.975, 20))
        lower, upper = fit.band(y)
        densities.append((lower <= target.pdf(y, t)) & (target.pdf(y, t) <= upper))
        lower, upper = fit.quantile(QUANTILE_LEVELS).interval()
        truth = compute_true_quantiles(target, t, QUANTILE_LEVELS)
        quantiles.append((lower <= truth) & (truth <= upper))
    return {
        "density": float(np.mean(densities)),
        "quantiles": float(np.mean(quantiles)),
    }


def score_sample(
    _: np.random.Generator, name: str, n: int, seed: int
) -> dict[str, Any]:
    target = (TARGETS | FURTHER)[name]
    y, t = target.sample(n, seed)
    separate = np.nan
    if target.is_grouped:
        groups = pmf.fit_groups(y, t, target.bounds)
        get_fit = groups.__getitem__
        probabilities = groups.relations
        fit_separately = cache(lambda group: pmf.fit(y[t == group], target.bounds))
        separate = compute_hellinger2(
            target, lambda x, group: fit_separately(group).pdf(x)
        )

        def pdf(x: Array, group: Any) -> Array:
            return groups[group].pdf(x)
    else:
        model = pmf.fit_conditional(y, t, target.bounds)
        get_fit = model.at
        probabilities = model.dependence
        pdf = model.pdf  # type: ignore[assignment]
    check_area(target, pdf, tol=1e-3)
    return {
        "set": "zoo" if name in TARGETS else "further",
        "target": name,
        "n": n,
        "seed": seed,
        "hellinger2": compute_hellinger2(target, pdf),
        "separate": separate,
        "relation": max(probabilities, key=probabilities.__getitem__),
    } | measure_coverage(target, get_fit)


def tabulate_cells(samples: pd.DataFrame) -> pd.DataFrame:
    means = {k: (k, "mean") for k in ("hellinger2", "separate", "density", "quantiles")}
    cells = samples.groupby(["set", "target", "n"], sort=False).agg(
        **means, relation=("relation", lambda relations: relations.mode()[0])
    )
    peers = datasets.load_table("conditional_peers").groupby(["target", "n"])[
        "hellinger2"
    ]
    cells = cells.reset_index().join(peers.min().rename("peer"), on=["target", "n"])
    cells["over best peer"] = cells["hellinger2"] / cells.pop("peer")
    cells["over separate"] = cells["hellinger2"] / cells.pop("separate")
    return cells


def score_real_data() -> pd.DataFrame:
    best = datasets.load_table("conditional_real").groupby("data")["log_density"].max()
    rows = []
    for name, (y, t, bounds, fold) in load_real_data().items():
        log_densities = np.empty(y.size)
        for is_held_out in (fold == k for k in range(FOLD_COUNT)):
            model = pmf.fit_conditional(y[~is_held_out], t[~is_held_out], bounds)
            log_densities[is_held_out] = model.logpdf(y[is_held_out], t[is_held_out])
        rows.append(
            (
                name,
                y.size,
                log_densities.mean(),
                best[name],
                log_densities.mean() - best[name],
            )
        )
    return pd.DataFrame(rows, columns=["data", "n", "log density", "best peer", "lead"])


def plot_cells(cells: pd.DataFrame) -> Figure:
    figure, axes = create_panels(1, 2, sharey=True)
    left, right = axes[0]
    for (n, rows), marker in zip(cells.groupby("n"), "os", strict=False):
        left.plot(rows["over best peer"], rows["target"], marker, label=f"N = {n}")
        right.plot(rows["density"], rows["target"], marker)
    left.axvline(1, color="0.5", linewidth=1)
    right.axvline(0.9, color="0.5", linewidth=1)
    left.set(xlabel="H² over the best peer's", xlim=(0, None))
    right.set(xlabel="coverage of the density's 90% band", xlim=(0.5, 1.02))
    left.invert_yaxis()
    left.legend()
    return figure


def run_targets(args: argparse.Namespace, executor: Executor, kind: str) -> Report:
    """Score the targets of one `kind`, which is "covariate" or "groups"."""
    names = [
        name
        for name, target in (TARGETS if args.quick else TARGETS | FURTHER).items()
        if target.is_grouped == (kind == "groups")
    ]
    tasks = [
        {"name": name, "n": n, "seed": args.seed * len(SEEDS) + seed}
        for name in (names[:2] if args.quick else names)
        for n in (SIZES[:1] if args.quick else SIZES)
        for seed in (SEEDS[:1] if args.quick else SEEDS)
    ]
    samples = pd.DataFrame(executor.map(score_sample, tasks, kind))
    cells = tabulate_cells(samples).dropna(axis="columns", how="all")
    zoo = cells[cells["set"] == "zoo"]
    ratio = gmean(zoo["over best peer"])
    limit = 1.25 if args.quick else MAX_RATIOS[kind]
    criteria = [
        Criterion(f"{kind}: H^2 over each cell's best peer", ratio, None, limit)
    ]
    if not args.quick:
        criteria += [
            Criterion(f"{kind}: coverage of the {band}", zoo[band].mean(), 0.85, 0.95)
            for band in ("density", "quantiles")
        ]
    if kind == "groups" and not args.quick:
        worst = cells["over separate"].max()
        criteria.append(Criterion("worst cell over separate fits", worst, at_most=1.25))
    return Report(
        kind,
        {f"{kind}_cells": cells},
        {kind: plot_cells(zoo)},
        criteria,
        details={f"{kind}_samples": samples},
    )


def run_real_data(args: argparse.Namespace, executor: Executor) -> Report:
    table = score_real_data()
    criteria = [
        Criterion("real data: smallest lead", table["lead"].min(), -0.02),
        Criterion("real data: sets led", (table["lead"] > 0).sum(), 4),
    ]
    return Report("real", {"real_data": table}, {}, criteria)
