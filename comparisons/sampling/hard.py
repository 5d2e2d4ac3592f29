"""Models with more structure, and the time to sample a new data set."""

import argparse
import time
from itertools import chain, product
from typing import Any

import numpy as np
import nutpie
import pandas as pd
import pymc as pm

import pmfield as pmf
from comparisons.executor import Executor
from comparisons.report import Criterion, Report
from comparisons.sampling.applied import APPLIED_MODELS, build_applied_model
from comparisons.sampling.cases import CASES, FURTHER_CASES, summarize_mixing
from comparisons.sampling.models import FIELDS, MODELS

# At the default settings, each hand-written model would take minutes.
BASELINE_SETTINGS: dict[str, Any] = {"maxdepth": 8, "draws": 500}
_TIMED_ROUND_COUNT = 2


def measure_sampling(
    rng: np.random.Generator, case: str, form: str, data_seed: int
) -> dict[str, Any]:
    """Sample one parameterisation. The time includes tuning, but not compilation."""
    model = (CASES | FURTHER_CASES)[case](data_seed).model(FIELDS[form])
    variable_names = {"phi", "own", "slope", "b"}
    names = [n for n in model.named_vars if n.removeprefix("ell_") in variable_names]
    compiled = nutpie.compile_pymc_model(model, var_names=names)
    seed = int(rng.integers(2**63))
    start = time.process_time()
    settings = {} if form == "pmfield" else BASELINE_SETTINGS
    trace = nutpie.sample(
        compiled, chains=2, cores=1, seed=seed, progress_bar=False, **settings
    )
    seconds = time.process_time() - start
    diagnostics = summarize_mixing(trace, names)
    return {
        "case": case,
        "form": form,
        **diagnostics,
        "ess_per_second": diagnostics["ess"] / seconds,
    }


def time_new_data(rng: np.random.Generator) -> dict[str, float]:
    """The median CPU seconds of `pm.sample` on new data, after a run on other data."""
    times: dict[str, list[float]] = {"pmfield": [], "HSGP": []}
    for size in (200, 300, 400, 500):
        x = rng.beta(2, 5, size)
        for name, seconds in times.items():
            start = time.process_time()
            model = MODELS[name](x, pmf.Grid(0, 1, 64), 2)
            pm.sample(chains=2, cores=1, model=model, random_seed=0, quiet=True)
            seconds.append(time.process_time() - start)
    return {name: float(np.median(seconds[1:])) for name, seconds in times.items()}


def measure_applied(
    rng: np.random.Generator, case: str, data_seed: int
) -> list[dict[str, Any]]:
    """Sample a model and its twin. The wait is for building, planning and compiling."""
    waits: dict[str, list[float]] = {"pmfield": [], "twin": []}
    compiled, names = {}, {}
    # The forms alternate, so both see the same load. The first round warms the caches.
    for _, form in product(range(1 + _TIMED_ROUND_COUNT), waits):
        start = time.process_time()
        model = build_applied_model(case, data_seed, form == "twin")
        compiled[form] = nutpie.compile_pymc_model(model)
        waits[form].append(time.process_time() - start)
        names[form] = [rv.name for rv in model.free_RVs + model.deterministics]
    runs = []
    for form, seconds in waits.items():
        start = time.process_time()
        trace = nutpie.sample(
            compiled[form], chains=2, cores=1, seed=1, progress_bar=False
        )
        sample_seconds = time.process_time() - start
        diagnostics = summarize_mixing(trace, names[form])
        runs.append(
            {"case": case, "form": form, **diagnostics}
            | {"ess_per_second": diagnostics["ess"] / sample_seconds}
            | {"wait_seconds": np.mean(seconds[1:])}
        )
    return runs


def run_applied(args: argparse.Namespace, executor: Executor) -> Report:
    cases = list(APPLIED_MODELS)[: 1 if args.quick else None]
    tasks = [{"case": case, "data_seed": args.seed} for case in cases]
    runs = pd.DataFrame(chain(*executor.map(measure_applied, tasks, "sampling")))
    waits = runs.pivot(index="case", columns="form", values="wait_seconds")
    ratio = (waits.pmfield / waits.twin).max()
    criteria = [
        *_build_mixing_criteria(runs[runs.form == "pmfield"]),
        Criterion("wait over that of the twin, worst model", ratio, at_most=2),
    ]
    return Report("sampling-applied", {"runs": runs}, {}, criteria)


def _build_mixing_criteria(runs: pd.DataFrame) -> list[Criterion]:
    return [
        Criterion(
            "divergent fraction, worst model", runs.divergent.max(), at_most=0.002
        ),
        Criterion("R-hat, worst model", runs.r_hat.max(), at_most=1.02),
        Criterion("effective draws, worst model", runs.ess.min(), at_least=200),
        Criterion("steps a draw, worst model", runs.steps.max(), at_most=64),
    ]


def run(args: argparse.Namespace, executor: Executor) -> Report:
    cases = list(CASES)[:1] if args.quick else list(CASES)
    pairs = [
        (case, form)
        for case in cases
        for form in (["pmfield"] if args.alone else FIELDS)
    ]
    pairs += [] if args.quick else [(case, "pmfield") for case in FURTHER_CASES]
    tasks = [
        {"case": case, "form": form, "data_seed": args.seed} for case, form in pairs
    ]
    runs = pd.DataFrame(executor.map(measure_sampling, tasks, "sampling"))
    [new_data_seconds] = executor.map(time_new_data, [{}], "new data")
    pmfield_runs = runs[(runs.form == "pmfield") & runs.case.isin(cases)]
    criteria = [
        *_build_mixing_criteria(pmfield_runs),
        Criterion(
            "time for new data over that of HSGP",
            new_data_seconds["pmfield"] / new_data_seconds["HSGP"],
            at_most=1.5,
        ),
    ]
    tables = {"runs": runs, "seconds_for_new_data": pd.DataFrame([new_data_seconds])}
    if not args.alone:
        speed = runs.pivot(index="case", columns="form", values="ess_per_second")
        speed = speed.loc[cases, list(FIELDS)]
        best = speed.drop(columns="pmfield").max(axis=1)
        tables["ess_per_second"] = speed.assign(
            over_best=speed.pmfield / best
        ).reset_index()
    return Report("sampling-hard", tables, {}, criteria)
