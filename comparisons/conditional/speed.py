"""The time of a fit against mgcv's gaulss, and its growth with rows and groups."""

import argparse
import multiprocessing
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import logit
from scipy.stats import gmean

import pmfield as pmf
from comparisons.conditional.regression_zoo import TARGETS, Array, Bounds
from comparisons.conditional.validation import VALIDATION_TARGETS
from comparisons.executor import Executor
from comparisons.report import Criterion, Report

PREDICTED_ROW_COUNT = 200  # As in gaulss.R.


def measure_cpu_seconds(call: Callable[[], Any], repeat_count: int = 1) -> float:
    """Return the minimum CPU time, which is stable on a busy machine."""
    times = []
    for _ in range(repeat_count):
        start = time.process_time()
        call()
        times.append(time.process_time() - start)
    return min(times)


def fit_and_predict(y: Array, covariates: pd.DataFrame, bounds: Bounds) -> None:
    model = pmf.fit_conditional(y, covariates, bounds)
    model.logpdf(y[:PREDICTED_ROW_COUNT], covariates[:PREDICTED_ROW_COUNT])


def time_gaulss(y: Array, covariates: pd.DataFrame, bounds: Bounds) -> float:
    """Return the CPU seconds of gaulss, which gets the log or logit of a bounded y."""
    lower, upper = bounds
    if lower is not None:
        y = np.log(y - lower) if upper is None else logit((y - lower) / (upper - lower))
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "rows.csv"
        covariates.assign(y=y).to_csv(path, index=False)
        command = ["Rscript", str(Path(__file__).with_name("gaulss.R")), str(path)]
        return float(subprocess.check_output(command, text=True))


def run_speed(args: argparse.Namespace, executor: Executor) -> Report:
    rows = []
    for name, target in TARGETS.items():
        sample = (*target.draw_sample(3000, args.seed), target.bounds)
        seconds = measure_cpu_seconds(partial(fit_and_predict, *sample), 2)
        rows.append((name, seconds, time_gaulss(*sample)))
    table = pd.DataFrame(rows, columns=["target", "seconds", "gaulss seconds"])
    table["speedup"] = table["gaulss seconds"] / table["seconds"]
    criterion = Criterion("times as fast as gaulss", gmean(table["speedup"]), 3)
    return Report("speed", {"speed": table}, {}, [criterion])


def measure_scaling(seed: int) -> pd.DataFrame:
    """Time a tenfold increase in the rows, and in the number of groups of 20 rows."""
    import resource  # Windows does not have it.

    target, rng = VALIDATION_TARGETS["ten_covariates"], np.random.default_rng(seed)
    pmf.fit_conditional(*target.draw_sample(300, seed))  # Loads the compiled kernels.
    rows = []
    for case, count in [
        ("groups", 100),
        ("groups", 1000),
        ("rows", 10**5),
        ("rows", 10**6),
    ]:
        call: Callable[[], Any]
        if case == "rows":
            call = partial(pmf.fit_conditional, *target.draw_sample(count, seed))
        else:
            labels = np.arange(20 * count) % count
            y = rng.gumbel(rng.normal(size=count)[labels])
            call = partial(pmf.fit_groups, y, labels)
        seconds = measure_cpu_seconds(call)
        peak_rss = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        bytes_per_unit = 1 if sys.platform == "darwin" else 1024
        rows.append((case, count, seconds, peak_rss * bytes_per_unit / 1e9))
    table = pd.DataFrame(rows, columns=["case", "count", "seconds", "peak GB"])
    return table.assign(growth=table.groupby("case")["seconds"].pct_change() + 1)


def run_scaling(args: argparse.Namespace, executor: Executor) -> Report:
    # A new process, so that the peak memory excludes the other parts of the study.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        table = pool.submit(measure_scaling, args.seed).result()
    largest = table.iloc[-1]
    criteria = [
        Criterion("seconds for a million rows", largest["seconds"], at_most=30),
        Criterion("GB for a million rows", largest["peak GB"], at_most=2),
        Criterion("cost of ten times as much", table["growth"].max(), at_most=12),
    ]
    return Report("scaling", {"scaling": table}, {}, criteria)
