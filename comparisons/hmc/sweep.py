"""Many models, fitted by the backend and by NUTS: where each approximation holds."""

from dataclasses import asdict
from itertools import chain, product
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch

import pmfield as pmf
from comparisons.datasets import DATASETS
from comparisons.executor import Executor
from comparisons.lattice_model import build_counts_model
from comparisons.report import Criterion, Report, create_panels

TRUE_ELL = 0.1  # The hyperprior's median, on the unit interval.
SAMPLES = ("10", "100", "1e3", "1e4", "1e5", "coal", "paulsen")
KEYS = ["order", "periodic", "cells", "sample"]
MODELS = list(product([1, 2, 3], [True, False], [16, 64, 256]))
QUICK_MODELS = [(2, True, 16)]
QUICK_SAMPLES = ("10", "1e5", "paulsen")
DRAWS_PER_CHAIN = 1000
# These bound the time spent on a posterior that NUTS cannot sample.
NUTS_OPTIONS = {"attempts": 2, "maxdepth": 6, "tune": 300, "cores": 1}
APPROXIMATIONS = tuple(pmf.NutsComparison.UNITS)
OUTCOMES = pmf.NutsComparison.OUTCOMES
REQUIRED = pmf.NutsComparison.REQUIRED
TIMING_COLUMNS = ("one loop seconds", "corrected seconds", "draws seconds")
COLORS = dict(zip(OUTCOMES, ["#2c7bb6", "#abd9e9", "#d7191c"], strict=True))
COLORS["chain not used"] = "0.8"

Row = dict[str, Any]
# A chain's diagnostics, and the distances from it if it passed them.
Case = tuple[Row, list[Row]]


def run(quick: bool, executor: Executor) -> Report:
    models, samples = (QUICK_MODELS, QUICK_SAMPLES) if quick else (MODELS, SAMPLES)
    tasks = [
        {"order": order, "periodic": periodic, "cells": cells, "samples": samples}
        for order, periodic, cells in models
    ]
    return build_report(
        list(chain.from_iterable(executor.map(fit_samples, tasks, "models")))
    )


def fit_samples(
    rng: np.random.Generator, order: int, periodic: bool, cells: int, samples: list[str]
) -> list[Case]:
    """Fit each sample by both methods on the unit interval, with one compiled model.

    A sample is the name of a data set, or the number of points from a prior draw.
    """
    grid = pmf.Grid(0, 1, cells, periodic)
    reference = pmf.NutsReference(build_counts_model(grid, order))
    cases = []
    for sample in samples:
        if sample in DATASETS:
            counts = DATASETS[sample].counts(cells)
        else:
            target = pmf.prior_draws(grid, TRUE_ELL, order, random_state=rng)
            size = int(float(sample))
            counts = rng.multinomial(size, target / target.sum()).astype(float)
        nuts = reference.sample(
            DRAWS_PER_CHAIN, rng, data={"counts": counts}, **NUTS_OPTIONS
        )
        comparison = pmf.NutsComparison.of(counts, grid, order, nuts, rng)
        key = dict(zip(KEYS, (order, periodic, cells, sample), strict=True))
        is_usable = not nuts.diagnostics.failures
        record = asdict(nuts.diagnostics) | {
            "used": is_usable,
            "ell_star": comparison.laplace.ell_star,
            "largest_variance": comparison.saddle.variance().max(),
            "backend_ess": comparison.draws.ess,
            "NUTS seconds": nuts.seconds,
            **dict(zip(TIMING_COLUMNS, comparison.seconds.values(), strict=False)),
        }
        distances = comparison.distances.to_dict("records")
        cases.append((key | record, [key | row for row in distances]))
    return cases


def build_report(cases: list[Case]) -> Report:
    chains = pd.DataFrame(record for record, _ in cases)
    distances = pd.DataFrame(
        [row for _, rows in cases for row in rows],
        columns=[*KEYS, "approximation", "distance", "mc_error", "outcome"],
    )
    failures = distances[distances.outcome == "off"].approximation
    seconds = chains.filter(like="seconds").agg(["median", "max"])
    return Report(
        "hmc-sweep",
        tables={
            "outcomes": tabulate_outcomes(distances),
            "median_distance_by_sample": tabulate_medians(distances, "sample"),
            "median_distance_by_order": tabulate_medians(distances, "order"),
            "median_distance_by_cells": tabulate_medians(distances, "cells"),
            "run_times": seconds.reset_index(names="over models"),
        },
        figures={"sweep": plot_outcomes(chains, distances)},
        criteria=[
            Criterion("fraction of chains that pass", chains.used.mean(), at_least=0.9),
            *(
                Criterion(
                    f'models where "{name}" is off', (failures == name).sum(), at_most=0
                )
                for name in REQUIRED
            ),
        ],
        notes=[
            "Distances are in posterior standard deviations, but in nats for ell* and "
            "in probability for the posterior of ell.",
            "A numbered sample is that many points from a prior draw. "
            f"{chains.used.sum()} of {len(chains)} chains passed.",
        ],
        details={"chains": chains, "distances": distances},
    )


def tabulate_outcomes(distances: pd.DataFrame) -> pd.DataFrame:
    return pd.DataFrame(
        {"approximation": name}
        | {outcome: (rows.outcome == outcome).sum() for outcome in OUTCOMES}
        | {"median": rows.distance.median(), "worst": rows.distance.max()}
        | {"median mc_error": rows.mc_error.median()}
        for name, rows in distances.groupby("approximation", sort=False)
    )


def tabulate_medians(distances: pd.DataFrame, key: str) -> pd.DataFrame:
    return distances.pivot_table(
        "distance", key, "approximation", "median", sort=False
    ).reset_index()


def plot_outcomes(chains: pd.DataFrame, distances: pd.DataFrame) -> Figure:
    layout = chains.pivot(index=KEYS[:3], columns="sample", values="used")
    layout = layout[[sample for sample in SAMPLES if sample in layout]]
    figure, [axes] = create_panels(1, len(APPROXIMATIONS), (1.75, 5.2), sharey=True)
    palette = ListedColormap(list(COLORS.values()))
    for panel, name in zip(axes, APPROXIMATIONS, strict=True):
        cases = chains.merge(distances[distances.approximation == name], "left", KEYS)
        cases["code"] = [
            list(COLORS).index(o) for o in cases.outcome.fillna("chain not used")
        ]
        codes = cases.pivot(index=KEYS[:3], columns="sample", values="code")
        panel.pcolormesh(
            codes[layout.columns], cmap=palette, vmin=-0.5, vmax=3.5, edgecolors="w"
        )
        ticks = np.arange(layout.shape[1]) + 0.5
        panel.set_xticks(ticks, layout.columns, rotation=90, fontsize=8)
        panel.set_title(name.replace("ell", "ℓ"), fontsize=10)
        panel.tick_params(length=0)
    labels = [
        f"order {order}, {'periodic' if periodic else 'open'}, G = {cells}"
        for order, periodic, cells in layout.index
    ]
    axes[0].set_yticks(np.arange(len(labels)) + 0.5, labels, fontsize=8)
    axes[0].invert_yaxis()
    figure.supxlabel("N from a prior draw, or the data set", fontsize=9)
    legend_handles = [
        Patch(color=color, label=label) for label, color in COLORS.items()
    ]
    figure.legend(
        handles=legend_handles, loc="outside upper center", ncols=4, frameon=False
    )
    return figure
