"""The time of each public call, against other libraries in the same run.

Each time is the shortest of repeated warm calls. It is CPU time, except for threads and
new processes, which need an idle machine. The defaults were not tuned on these shapes
of data, except for those of the joint fits.

Criteria, as geometric means over the cases: a small fit is 1.5 times as fast as KDEpy,
and as fast on rounded values or with zeros; at each N, a joint fit is twice as fast as
GetDist.

Criteria, each in its worst case: a fit is 5 times as fast as SUFTware, and 10 times
with a band; at N = 1e7 it is 7 times as fast as KDEpy and ArviZ; small fits are 1.6
times as fast on two threads; evaluation takes at most 3 times np.interp; the saddle is
twice as fast as a banded Cholesky; a new process fits in 2 s, and in 8 s with an empty
cache; the README's first snippet then takes at most 4 times a warm run; 1e5 censored or
noisy rows fit in 5 s; four tied groups with their table take at most 3 times as long as
four fits with their moments; the table of 100 groups takes 0.75 s and 80 MB; three
groups are saved or loaded in 0.15 s; and 1e8 values need under 10% more memory. --quick
checks only that last one.
"""

import argparse

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy.stats import gmean
from tqdm import tqdm

from comparisons.executor import Executor
from comparisons.joint.plane import SIZES
from comparisons.report import Criterion, Report, create_panels
from comparisons.speed import backend, estimator, groups
from comparisons.speed.timing import Timing

PARTS = {
    "small": estimator.time_small_fits,
    "tied": estimator.time_tied_fits,
    "large": estimator.time_large_fits,
    "joint": estimator.time_joint_fits,
    "incomplete": estimator.time_incomplete_fits,
    "groups": groups.time_groups,
    "methods": estimator.time_methods,
    "threads": estimator.time_threads,
    "start-up": estimator.time_start_up,
    "backend": backend.time_numpy_calls,
    "pymc": backend.time_pymc_calls,
}
# By job. Only those of the chosen parts are judged.
MIN_MEAN_SPEED_UP = {
    "fit beside KDEpy": 1.5,
    "rounded fit": 1,
    "fit with zeros": 1,
    **{f"joint fit, N = {n}": 2 for n in SIZES},
}
MIN_SPEED_UP = {
    "fit": 5,
    "fit and band": 10,
    "large fit": 7,
    "small fits on two threads": 1.6,
    "first snippet": 1 / 4,
    "tied groups": 1 / 3,
    "evaluation": 1 / 3,
    "saddle": 2,
}
MAX_SECONDS = {
    "new process": 2,
    "first fit": 8,
    "censored fit": 5,
    "noisy fit": 5,
    "table": 0.75,
    "save": 0.15,
    "load": 0.15,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    choices = [*PARTS, "memory"]
    parser.add_argument(
        "--parts", nargs="+", choices=choices, default=choices, help="default: all"
    )


def run(args: argparse.Namespace, executor: Executor) -> Report:
    """The executor is not used: concurrent runs would distort the times."""
    rows = [
        row
        for name in tqdm([name for name in PARTS if name in args.parts], "parts")
        for row in PARTS[name](np.random.default_rng(args.seed), args.quick)
    ]
    times = pd.DataFrame(rows, columns=Timing._fields)
    times["speed-up"] = times["peer_seconds"] / times["seconds"]
    speed_ups = (
        times.dropna(subset="speed-up")
        .groupby("job", sort=False)["speed-up"]
        .agg(least="min", mean=gmean, most="max")
    )
    criteria, notes = [] if args.quick else list_criteria(times, speed_ups), []
    if "memory" in args.parts:
        size = 10**7 if args.quick else 10**8
        extra, held = estimator.measure_extra_memory(np.random.default_rng(0), size)
        criteria.append(
            Criterion("extra memory over the input's", extra / held, at_most=0.1)
        )
        notes.append(f"Fitting {size:.0e} values took {extra / 1e6:.1f} MB more.")
    if "groups" in args.parts and not args.quick:
        peak = groups.measure_table_memory(np.random.default_rng(0), 100)
        criteria.append(Criterion("MB for table", peak / 1e6, at_most=80))
    tables = {"times": times, "speed_ups": speed_ups.reset_index()}
    return Report("speed", tables, {"speed": plot_speed_ups(times)}, criteria, notes)


def list_criteria(times: pd.DataFrame, speed_ups: pd.DataFrame) -> list[Criterion]:
    criteria = [
        Criterion(f"{statistic} speed-up of {job}", speed_ups[statistic][job], minimum)
        for statistic, minima in (("mean", MIN_MEAN_SPEED_UP), ("least", MIN_SPEED_UP))
        for job, minimum in minima.items()
        if job in speed_ups.index
    ]
    longest = times[times["case"] != "N = 1e+06"].groupby("job")["seconds"].max()
    return criteria + [
        Criterion(f"seconds for {job}", longest[job], at_most=maximum)
        for job, maximum in MAX_SECONDS.items()
        if job in longest.index
    ]


def plot_speed_ups(times: pd.DataFrame) -> Figure:
    figure, ((ax,),) = create_panels(size=(8, 5))
    compared = times.dropna(subset="speed-up")
    ax.semilogx(compared["speed-up"], compared["job"], "o", alpha=0.6)
    ax.axvline(1, color="k", linewidth=0.8)
    ax.set(xlabel="the peer's time over pmfield's, one point per case")
    ax.invert_yaxis()
    return figure
