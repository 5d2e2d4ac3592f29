"""Measure each evidence method against exact answers, and decompose Eq. 5's error.

Order 1 is integrated by a transfer matrix, and orders 2 and 3 by annealed importance
sampling. Both references are themselves checked. The criteria:
  - the transfer matrix gives the bundled reference values to 1e-5 nats, and annealing
    gives the transfer matrix's within 4 standard errors, which are at most 0.01 nats
    (0.04 with --quick);
  - the "corrected" evidence is within 0.05 nats of the exact one in every case, after
    allowing 3 standard errors where that is a Monte Carlo estimate;
  - Q_est is within 0.002 of the bundled exact mean in total variation.
"""

import argparse
from itertools import product

import pandas as pd
from matplotlib.figure import Figure

from comparisons.datasets import load_reference_cases
from comparisons.exact.cases import (
    ERROR_TERMS,
    METHODS,
    decompose_wkb_error,
    evaluate_model_case,
    evaluate_reference_case,
)
from comparisons.executor import Executor
from comparisons.report import Criterion, Report, create_panels


def run(args: argparse.Namespace, executor: Executor) -> Report:
    stride = 5 if args.quick else 1
    bundled = [i for i, case in enumerate(load_reference_cases()) if "exact" in case]
    tasks = [{"index": index} for index in bundled[::stride]]
    reference = pd.DataFrame(
        executor.map(evaluate_reference_case, tasks, "reference cases")
    )

    samples = [
        *product(["prior", "bump"], [10, 100, 1000]),
        ("coal", 0),
        ("paulsen", 0),
    ]
    precision = 0.02 if args.quick else 0.005
    models = [
        {"order": order, "periodic": periodic, "ell": ell, "source": source, "size": n}
        | {"precision": precision}
        for order, periodic, ell, (source, n) in product(
            [1, 2, 3], [True, False], [0.2, 0.05], samples
        )
    ]
    cases = pd.DataFrame(
        executor.map(evaluate_model_case, models[::stride], "orders 1 to 3")
    )

    grids = [64, 512] if args.quick else [64, 128, 256, 512, 1024, 2048]
    settings = [(100, 0.2), (1000, 0.2), (1000, 0.02)][: 1 if args.quick else 3]
    wkb_tasks = [{"size": size, "ell": ell, "grids": grids} for size, ell in settings]
    wkb_errors = pd.concat(executor.map(decompose_wkb_error, wkb_tasks, "Eq. 5"))

    all_cases = pd.concat([reference, cases], ignore_index=True)
    beyond_noise = all_cases.corrected.abs() - 3 * all_cases.se
    order_1_cases = cases[cases.order == 1]
    return Report(
        "exact",
        tables={
            "evidence_error_in_nats": summarize_errors(all_cases),
            "total_variation_from_the_exact_mean": reference[["Q_cl", "Q_est"]]
            .agg(["median", "max"])
            .reset_index(names="over cases"),
            "exact_minus_wkb_in_nats": wkb_errors,
        },
        figures={"exact": plot_errors(all_cases, wkb_errors)},
        criteria=[
            Criterion(
                "largest error of the transfer matrix on the bundled cases",
                reference.transfer_error.abs().max(skipna=False),
                at_most=1e-5,
            ),
            Criterion(
                "largest error of annealing at order 1, in standard errors",
                order_1_cases.annealing_z.abs().max(skipna=False),
                at_most=4,
            ),
            Criterion(
                "largest standard error of annealing",
                cases.se.max(skipna=False),
                at_most=2 * precision,
            ),
            Criterion(
                "largest error of the corrected evidence beyond 3 standard errors",
                beyond_noise.max(skipna=False),
                at_most=0.05,
            ),
            Criterion(
                "largest total variation of Q_est",
                reference.Q_est.max(skipna=False),
                at_most=0.002,
            ),
        ],
        details={"cases": all_cases},
    )


def summarize_errors(cases: pd.DataFrame) -> pd.DataFrame:
    rows = []
    origins = cases.source.eq("reference").map({True: "bundled", False: "new"})
    for (origin, order), group in cases.groupby([origins, "order"]):
        for method in METHODS:
            error = group[method].dropna()
            if len(error):
                rows.append(
                    {
                        "origin": origin,
                        "order": order,
                        "method": method,
                        "cases": len(error),
                        "median_abs_error": error.abs().median(),
                        "worst": error[error.abs().idxmax()],
                        "se_of_worst": group.se[error.abs().idxmax()],
                        "within_0.01": (error.abs() <= 0.01).sum(),
                    }
                )
    return pd.DataFrame(rows)


def plot_errors(cases: pd.DataFrame, wkb_errors: pd.DataFrame) -> Figure:
    figure, axes = create_panels(2, 3, (3.8, 3.1), sharey="row")
    for panel, (order, group) in zip(axes[0], cases.groupby("order"), strict=True):
        for index, method in enumerate(METHODS):
            error = group[method].abs()
            panel.loglog(group.largest_variance, error, f".C{index}", label=method)
        panel.loglog(group.largest_variance, group.se, "_k", label="Monte Carlo error")
        panel.axhline(0.05, color="0.6", linewidth=0.8)
        panel.set(title=f"order {order}", xlabel="largest variance of the field")
    axes[0, 0].set(ylabel="error of the log evidence (nats)", ylim=(1e-6, 300))
    axes[0, 1].legend(fontsize=7, ncols=2, loc="upper left")
    samples = wkb_errors.groupby(["N", "ell"], sort=False)
    for panel, ((size, ell), group) in zip(axes[1], samples, strict=False):
        for index, term in enumerate(ERROR_TERMS, 3):
            label = term.replace("_", " ")
            panel.loglog(group.G, group[term].abs(), f".-C{index}", label=label)
        panel.set(title=f"Eq. 5 at N = {size}, ℓ = {ell}", xlabel="cells")
    for panel in axes[1, samples.ngroups :]:
        panel.set_axis_off()
    axes[1, 0].set(ylabel="size of each term (nats)")
    axes[1, 0].legend(fontsize=7)
    return figure
