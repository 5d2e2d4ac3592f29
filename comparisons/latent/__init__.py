"""The population behind normal, binomial and Poisson rows, beside other estimators.

The peers are stored scores, on the same 6 samples a cell if the seed is 0. The held-out
populations were barely used in tuning, and their peer is an NPMLE run here. Timing
ashr needs Rscript with ashr, and is left out without it.

Criteria: the geometric mean of the regret over each cell's best peer is at most 0.95;
90% intervals of the rows, of the population's quantiles and of the total under
selection cover 0.85 to 0.95; of the rows with a local false discovery rate under 0.1,
at most 10% are null, in each population; 2000 rows are fitted and summarised 3 times as
fast as by ashr; and a million rows take under 10 s and 2 GB. --quick runs one sample of
100 from each population, and checks only that the regret ratio is at most 2.
"""

import argparse
from typing import Any

import numpy as np
import pandas as pd
from scipy import special, stats

import pmfield as pmf
from comparisons import datasets
from comparisons.executor import Executor
from comparisons.latent import speed
from comparisons.latent.populations import (
    HELD_OUT,
    SEEDS,
    SIZES,
    TARGETS,
    Array,
    Sample,
    Target,
)
from comparisons.report import Criterion, Report, create_panels

QUANTILE_LEVELS = np.array([0.05, 0.25, 0.5, 0.75, 0.95])
SELECTION_RUN_COUNT = 30


def compute_npmle_means(target: Target, sample: Sample) -> Array:
    """Return the posterior means after 500 steps of EM on 150 points."""
    estimates = speed.build_rows(target, sample).estimate_values()[0]
    nodes, weights = np.linspace(estimates.min(), estimates.max(), 150), np.ones(150)
    likelihoods = target.compute_posteriors(sample, nodes, weights)
    for _ in range(500):
        weights *= (1 / (likelihoods @ weights)) @ likelihoods / estimates.size
    return likelihoods @ (weights * nodes) / (likelihoods @ weights)


def score_sample(rng: Any, name: str, n: int, seed: int) -> dict[str, Any]:
    target = (TARGETS | HELD_OUT)[name]
    sample = target.draw_sample(n, seed)
    fit = pmf.fit(speed.build_rows(target, sample))
    table = fit.summarize_rows()
    nodes, weights = target.get_nodes()
    truths = np.quantile(nodes, QUANTILE_LEVELS, weights=weights, method="inverted_cdf")
    lower, upper = fit.quantile(QUANTILE_LEVELS).interval()
    is_discovery = table["lfdr"] < 0.1 if "lfdr" in table else np.zeros(n, bool)
    record = {
        "target": name,
        "n": n,
        "regret": target.compute_regret(sample, table["mean"].to_numpy()),
        "rows": np.mean(
            (table["lower"] <= sample.latent) & (sample.latent <= table["upper"])
        ),
        # A quantile that lies on a point mass is always covered, so it is left out.
        "quantiles": ((lower <= truths) & (truths <= upper))[truths != 0].mean(),
        "discoveries": is_discovery.sum(),
        "false": (sample.latent[is_discovery] == 0).sum(),
    }
    if name in HELD_OUT:
        record["peer"] = target.compute_regret(
            sample, compute_npmle_means(target, sample)
        )
    return record


def score_selection(rng: Any, source: str, run: int) -> dict[str, Any]:
    """Detect the members of a gamma population whose measurement is above 2."""
    population, error, expected_size = stats.gamma(3), 0.5, 600
    measured = rng.normal(population.rvs(rng.poisson(expected_size), rng), error)
    samples = rng.normal(measured[measured > 2, None], error, (sum(measured > 2), 500))
    selection = pmf.Selection(lambda x: special.ndtr((x - 2) / error))
    if source == "injections":
        values = rng.uniform(0, 20, 200_000)
        detected = values[rng.normal(values, error) > 2]
        selection = pmf.Selection.from_injections(detected, 1 / 20, values.size)
    fit = pmf.fit(pmf.Likelihoods.from_samples(samples), (0, None), selection=selection)
    thresholds = np.array([1.5, 2, 3, 5])
    lower, upper = fit.estimate_total(thresholds).interval()
    truths = expected_size * population.sf(thresholds)
    return {"selection": source, "totals": np.mean((lower < truths) & (truths < upper))}


def tabulate_cells(scores: pd.DataFrame) -> pd.DataFrame:
    peers = datasets.load_table("latent_peers").groupby(["target", "n"])["regret"].min()
    cells = scores.groupby(["target", "n"], sort=False).mean()
    cells["peer"] = cells["peer"].fillna(peers)
    cells["ratio"] = cells["regret"] / cells["peer"]
    return cells[["regret", "peer", "ratio", "rows", "quantiles"]].reset_index()


def tabulate_discoveries(scores: pd.DataFrame) -> pd.DataFrame:
    sums = scores.groupby(["target", "n"], sort=False)[["discoveries", "false"]].sum()
    sums = sums[sums["false"] > 0]
    return sums.assign(fraction=sums["false"] / sums["discoveries"]).reset_index()


def plot_samples(seed: int) -> Any:
    figure, axes = create_panels(2, 2)
    names = "sparse_effects", "two_groups", "hospitals", "claims"
    for ax, name in zip(axes.flat, names, strict=True):
        rows = speed.build_rows(TARGETS[name], TARGETS[name].draw_sample(300, seed))
        pmf.fit(rows).plot_rows(ax).set_title(name)
    return figure


def run(args: argparse.Namespace, executor: Executor) -> Report:
    sizes, seeds = (SIZES[:1], SEEDS[:1]) if args.quick else (SIZES, SEEDS)
    tasks = [
        {"name": name, "n": n, "seed": seed + len(SEEDS) * args.seed}
        for name in TARGETS | HELD_OUT
        for n in sizes
        for seed in seeds
    ]
    scores = pd.DataFrame(executor.map(score_sample, tasks, "populations"))
    cells = tabulate_cells(scores)
    is_held_out = cells["target"].isin(HELD_OUT)
    ratio, held_out_ratio = cells.groupby(is_held_out)["ratio"].agg(stats.gmean)
    tables = {"regret_and_coverage": cells, "discoveries": tabulate_discoveries(scores)}
    statement, limit = "regret over the best peer", 2 if args.quick else 0.95
    criteria = [Criterion(statement, ratio, at_most=limit)]
    notes = [f"Held-out populations: regret over the NPMLE's is {held_out_ratio:.2f}."]
    if not args.quick:
        tasks = [
            {"source": source, "run": run}
            for source in ("function", "injections")
            for run in range(SELECTION_RUN_COUNT)
        ]
        totals = pd.DataFrame(executor.map(score_selection, tasks, "selection"))
        tables["selection"] = totals.groupby("selection", as_index=False).mean()
        tables["seconds"] = speed.compare_with_ashr()
        tables["a_million_rows"] = speed.measure_million_rows()
        criteria += list_full_criteria(tables, is_held_out)
    return Report("latent", tables, {"rows": plot_samples(args.seed)}, criteria, notes)


def list_full_criteria(
    tables: dict[str, pd.DataFrame], is_held_out: pd.Series
) -> list[Criterion]:
    cells, seconds = tables["regret_and_coverage"], tables["seconds"]
    criteria = [
        Criterion(f"coverage of {kind}{suffix}", cells[flags][kind].mean(), 0.85, 0.95)
        for kind in ("rows", "quantiles")
        for suffix, flags in (("", ~is_held_out), (", held out", is_held_out))
    ]
    million, worst = tables["a_million_rows"], tables["discoveries"]["fraction"].max()
    criteria += [
        Criterion(
            "coverage of totals", tables["selection"]["totals"].mean(), 0.85, 0.95
        ),
        Criterion("largest fraction of false discoveries", worst, at_most=0.1),
        Criterion("seconds at a million rows", million["with table"].max(), at_most=10),
        Criterion("GB at a million rows", million["GB"].max(), at_most=2),
    ]
    if seconds["ashr"].notna().all():
        speedup = stats.gmean(seconds["ashr"] / seconds["with table"])
        criteria.append(Criterion("times as fast as ashr", speedup, at_least=3))
    return criteria
