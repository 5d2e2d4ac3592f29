"""Simulation-based calibration of NUTS and of the backend.

ell, a density and a sample are drawn from the PyMC model, and the sample is fitted. If
the fit is the true posterior, the rank of each true quantity among its draws is
uniform. A control counts every point twice, which makes it overconfident.

The criteria:
  - no set of ranks from NUTS, or from the backend, departs from uniform at the 1%
    level, corrected for the number of sets;
  - the control does;
  - under 5% of the chains fail ArviZ's diagnostics. Each gets one attempt. Whether it
    passes depends on the sample and not on the truth behind it, so leaving out those
    that fail keeps the ranks uniform.
"""

import argparse

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy import stats

from comparisons.calibration.ranks import (
    QUANTITIES,
    compute_uniformity_p_value,
    simulate_ranks,
)
from comparisons.executor import Executor
from comparisons.report import Criterion, Report, create_panels

MODELS = (
    {"order": 1, "periodic": False, "cells": 32, "size": 30},
    {"order": 2, "periodic": False, "cells": 32, "size": 100},
    {"order": 3, "periodic": False, "cells": 32, "size": 30},
    {"order": 2, "periodic": True, "cells": 32, "size": 100},
    {"order": 3, "periodic": True, "cells": 32, "size": 30},
)
QUICK_MODELS = ({"order": 1, "periodic": False, "cells": 16, "size": 30},)
# For each method, the number of blocks and the samples in each. A block compiles once.
BLOCKS = {"NUTS": (1, 100), "backend": (2, 100), "control": (1, 60)}
QUICK_BLOCKS = {"NUTS": (1, 8), "backend": (1, 80), "control": (1, 80)}
SIGNIFICANCE_LEVEL = 0.01


def run(args: argparse.Namespace, executor: Executor) -> Report:
    tasks = [
        model | {"method": method, "samples": samples, "block": block}
        for method, (blocks, samples) in (
            QUICK_BLOCKS if args.quick else BLOCKS
        ).items()
        for model in (QUICK_MODELS if args.quick else MODELS)
        for block in range(blocks)
    ]
    results = executor.map(simulate_ranks, tasks, "blocks of samples")
    return build_report(
        pd.concat(
            rows.assign(method=task["method"], model=describe_model(task))
            for task, rows in zip(tasks, results, strict=True)
        )
    )


def describe_model(model: dict) -> str:
    boundary = "periodic" if model["periodic"] else "open"
    return (
        f"order {model['order']}, {boundary}, G = {model['cells']}, N = {model['size']}"
    )


def build_report(ranks: pd.DataFrame) -> Report:
    table = pd.DataFrame(
        {
            "method": method,
            "model": model,
            "samples": len(rows),
            "used": rows.used.sum(),
        }
        | {
            name: compute_uniformity_p_value(rows[name][rows.used])
            for name in QUANTITIES
        }
        for (method, model), rows in ranks.groupby(["method", "model"], sort=False)
    )

    def compute_corrected_p_value(method: str) -> float:
        values = table.loc[table.method == method, list(QUANTITIES)].to_numpy()
        return np.minimum(values.min() * values.size, 1)

    criteria = [
        Criterion(
            f"corrected p-value of {name}",
            compute_corrected_p_value(name),
            at_least=SIGNIFICANCE_LEVEL,
        )
        for name in ("NUTS", "backend")
    ]
    criteria += [
        Criterion(
            "corrected p-value of control",
            compute_corrected_p_value("control"),
            at_most=SIGNIFICANCE_LEVEL,
        ),
        Criterion(
            "fraction of the chains that are dropped",
            1 - ranks.used[ranks.method == "NUTS"].mean(),
            at_most=0.0499,
        ),
    ]
    return Report(
        "calibration",
        tables={"p_values_of_uniform_ranks": table},
        figures={"ranks": plot_ranks(ranks[ranks.used])},
        criteria=criteria,
        details={"ranks": ranks},
    )


def plot_ranks(ranks: pd.DataFrame) -> Figure:
    """Plot each method's ECDF of ranks minus the uniform CDF, times √samples."""
    models = ranks.groupby("model", sort=False)
    figure, axes = create_panels(
        models.ngroups, len(QUANTITIES), (2.2, 2.2), sharex=True, sharey=True
    )
    u, limit = np.linspace(0, 1, 201), stats.kstwobign.isf(SIGNIFICANCE_LEVEL)
    colors = {"NUTS": "C0", "backend": "C3", "control": "0.6"}
    for row, (model, group) in zip(axes, models, strict=True):
        for panel, name in zip(row, QUANTITIES, strict=True):
            panel.axhspan(-limit, limit, color="0.93", label="99% limits")
            for method, rows in group.groupby("method", sort=False):
                deviation = stats.ecdf(rows[name]).cdf.evaluate(u) - u
                deviation *= np.sqrt(len(rows))
                panel.plot(
                    u, deviation, color=colors[method], linewidth=1, label=method
                )
        row[0].set_ylabel(model.replace(", G", "\nG"), fontsize=9)
    for panel, name in zip(axes[0], QUANTITIES, strict=True):
        panel.set_title("ℓ" if name == "ell" else name, fontsize=10)
    figure.supxlabel("rank of the truth among the draws", fontsize=10)
    figure.supylabel("(ECDF − uniform) √samples", fontsize=10)
    legend_entries = axes[0, 0].get_legend_handles_labels()
    figure.legend(*legend_entries, loc="outside upper center", ncols=4, frameon=False)
    return figure
