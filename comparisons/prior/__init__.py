"""pmf.create_prior: its distance from known posteriors, and updating in batches.

The criteria: on each posterior, the Kullback-Leibler divergence is at most half that of
a multivariate normal. Five updates end within 0.15 sd of each all-at-once mean and
within 15% of each sd, and at most 0.2% of their draws diverge.
"""

import argparse
import time
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from scipy import stats

import pmfield as pmf
from comparisons.executor import Executor
from comparisons.prior import models, targets
from comparisons.report import Criterion, Report
from pmfield.transport.fitting import SamplerRecord, fit_transport

CHAIN_COUNT, DRAW_COUNT, BATCH_COUNT = 4, 1000, 5
TARGETS = targets.DEVELOPMENT | targets.VALIDATION
CASES = models.DEVELOPMENT | models.VALIDATION


def measure_divergence(rng: np.random.Generator, target: str) -> dict[str, Any]:
    """Fit exact draws, with their columns shuffled, and score fresh ones."""
    draws, _ = TARGETS[target](rng, CHAIN_COUNT * DRAW_COUNT)
    points, logs = TARGETS[target](rng, 20_000)
    order = rng.permutation(draws.shape[1])
    draws, points = draws[:, order], points[:, order]
    start = time.process_time()
    chains = xr.DataArray(draws.reshape(CHAIN_COUNT, DRAW_COUNT, -1))
    transport = fit_transport(
        {"x": chains}, {"x": (None, None)}, SamplerRecord(None, {})
    )
    seconds = time.process_time() - start
    normal = stats.multivariate_normal(draws.mean(axis=0), np.cov(draws.T))
    divergence = np.mean(logs - transport.flow.logpdf(points))
    normal_divergence = np.mean(logs - normal.logpdf(points))
    return {
        "target": target,
        "held out": target in targets.VALIDATION,
        "dimensions": order.size,
        "KL": divergence,
        "KL of a normal": normal_divergence,
        "ratio": divergence / normal_divergence,
        "seconds": seconds,
    }


def measure_updating(rng: np.random.Generator, model: str) -> dict[str, Any]:
    case = CASES[model]
    columns = case.simulate(rng)

    def sample(rows: Any, previous: Any = None, draws: int = DRAW_COUNT) -> Any:
        with pm.Model():
            if previous is None:
                variables = {v.name: v for v in case.declare_priors()}
            else:
                variables = pmf.create_prior("prior", previous)
            case.observe(variables, *(column[rows] for column in columns))
            options = {"chains": CHAIN_COUNT, "cores": 1, "quiet": True}
            return pm.sample(
                draws, random_seed=rng, compute_convergence_checks=False, **options
            )

    rows = np.arange(len(columns[0]))
    reference = sample(rows, draws=5 * DRAW_COUNT)["posterior"].to_dataset()
    first, *batches = np.array_split(rows, BATCH_COUNT)
    trace, divergent = sample(first), []
    for batch in batches:
        trace = sample(batch, trace)
        divergent.append(float(trace["sample_stats"]["diverging"].mean()))
    posterior, dims = trace["posterior"].to_dataset(), ("chain", "draw")
    sds = reference.std(dims)
    mean_errors = (posterior.mean(dims) - reference.mean(dims)) / sds
    return {
        "model": model,
        "held out": model in models.VALIDATION,
        "dimensions": posterior["prior"].shape[-1],
        "error of mean": find_largest(mean_errors),
        "error of sd": find_largest(posterior.std(dims) / sds - 1),
        "divergent": np.mean(divergent),
    }


def find_largest(errors: xr.Dataset) -> float:
    return max(float(abs(error).max()) for error in errors.values())


def run(args: argparse.Namespace, executor: Executor) -> Report:
    count = 1 if args.quick else None
    tasks = [{"target": target} for target in TARGETS][:count]
    divergences = pd.DataFrame(executor.map(measure_divergence, tasks, "divergence"))
    tasks = [{"model": model} for model in CASES][:count]
    updates = pd.DataFrame(executor.map(measure_updating, tasks, "updating"))
    criteria = [
        Criterion(f"The largest {statement}", table[column].max(), at_most=limit)
        for statement, table, column, limit in [
            ("KL over that of a normal", divergences, "ratio", 0.5),
            ("error of a mean, in sds", updates, "error of mean", 0.15),
            ("relative error of an sd", updates, "error of sd", 0.15),
            ("fraction of divergent draws", updates, "divergent", 0.002),
        ]
    ]
    return Report(
        "prior", {"divergence": divergences, "updating": updates}, {}, criteria
    )
