"""Several covariates: known laws, real tables and irrelevant columns."""

import argparse
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import gmean

import pmfield as pmf
from comparisons import datasets
from comparisons.conditional.regression_zoo import SEEDS, SIZES, TABLES, TARGETS
from comparisons.conditional.validation import VALIDATION_TARGETS
from comparisons.executor import Executor
from comparisons.report import Criterion, Report

LAWS = TARGETS | VALIDATION_TARGETS
IRRELEVANT_COLUMNS = ("irrelevant_number", "irrelevant_factor")


def list_samples(
    names: Iterable[str], study_seed: int, sizes: Iterable[int] = SIZES
) -> list[dict[str, Any]]:
    return [
        {"target": name, "n": n, "seed": study_seed * len(SEEDS) + seed}
        for name in names
        for n in sizes
        for seed in SEEDS
    ]


def score_law(_: np.random.Generator, target: str, n: int, seed: int) -> float:
    law = LAWS[target]
    model = pmf.fit_conditional(*law.draw_sample(n, seed), law.bounds)
    return law.compute_hellinger(model.cdf)


def tabulate_laws(tasks: list[dict[str, Any]], executor: Executor) -> pd.DataFrame:
    """Return the mean H^2 of each target and size."""
    scores = executor.map(score_law, tasks, "laws")
    cells = pd.DataFrame(tasks).assign(hellinger2=scores).drop(columns="seed")
    return cells.groupby(["target", "n"], sort=False, as_index=False).mean()


def run_laws(args: argparse.Namespace, executor: Executor) -> Report:
    tasks = list_samples(TARGETS, args.seed)
    if args.quick:
        tasks = list_samples(list(TARGETS)[:2], args.seed, SIZES[:1])[:: len(SEEDS)]
    peers = datasets.load_table("regression_peers").groupby(["target", "n"])["score"]
    cells = tabulate_laws(tasks, executor)
    cells = cells.join(peers.min().rename("best peer"), on=["target", "n"])
    cells["ratio"] = cells["hellinger2"] / cells["best peer"]
    criterion = Criterion(
        "known laws: H^2 over each cell's best peer",
        gmean(cells["ratio"]),
        at_most=1.25 if args.quick else 0.48,
    )
    return Report("laws", {"known_laws": cells}, {}, [criterion])


def run_validation_laws(args: argparse.Namespace, executor: Executor) -> Report:
    cells = tabulate_laws(list_samples(VALIDATION_TARGETS, args.seed), executor)
    return Report("validation", {"laws_never_tuned_on": cells}, {}, [])


def score_table(_: np.random.Generator, name: str) -> float:
    table = TABLES[name]
    model = pmf.fit_conditional(*table.get_split(), table.bounds)
    return table.compute_log_score(model.cdf)


def run_tables(args: argparse.Namespace, executor: Executor) -> Report:
    scores = executor.map(score_table, [{"name": name} for name in TABLES], "tables")
    peers = datasets.load_table("regression_peers").groupby("target")["score"]
    table = pd.DataFrame({"table": list(TABLES), "log score": scores})
    table = table.join(peers.max().rename("best peer"), on="table")
    table["lead"] = table["log score"] - table["best peer"]
    criteria = [
        Criterion("real tables: mean lead", table["lead"].mean(), 0.04),
        Criterion("real tables: smallest lead", table["lead"].min(), -0.02),
    ]
    return Report("tables", {"real_tables": table}, {}, criteria)


def score_irrelevant_covariates(
    rng: np.random.Generator, target: str, n: int, seed: int
) -> dict[str, float]:
    """Return each added column's largest probability, over aspects and pairs."""
    if target in TABLES:
        (y, covariates), bounds = TABLES[target].get_split(), TABLES[target].bounds
    else:
        (y, covariates), bounds = LAWS[target].draw_sample(n, seed), LAWS[target].bounds
    covariates = covariates.assign(
        irrelevant_number=rng.random(y.size),
        irrelevant_factor=rng.choice(list("abcde"), y.size),
    )
    effects = pmf.fit_conditional(y, covariates, bounds).effects()
    return {
        name: float(effects.filter(like=name, axis="index").max(axis=None))
        for name in IRRELEVANT_COLUMNS
    }


def run_irrelevant_covariates(args: argparse.Namespace, executor: Executor) -> Report:
    # A table has a fixed size, so its n is a placeholder.
    tasks = list_samples(TARGETS, args.seed) + list_samples(TABLES, args.seed, [0])
    results = pd.DataFrame(
        executor.map(score_irrelevant_covariates, tasks, "irrelevant")
    )
    summary = pd.DataFrame(
        {
            "cases": results.count(),
            "above 0.5": (results > 0.5).sum(),
            "above 0.95": (results > 0.95).sum(),
            "largest": results.max(),
        }
    )
    criterion = Criterion(
        "irrelevant covariates: fraction with a probability above 0.95",
        (results > 0.95).mean(axis=None),
        at_most=0.01,
    )
    return Report(
        "irrelevant",
        {"irrelevant_covariates": summary.reset_index(names="column")},
        {},
        [criterion],
        details={"irrelevant_samples": pd.DataFrame(tasks).join(results)},
    )
