"""Coverage of 90% intervals for quantiles, and for contrasts of medians."""

import argparse
from itertools import batched
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

import pmfield as pmf
from comparisons.conditional.regression_zoo import TARGETS, Target, get_effects
from comparisons.conditional.several import list_samples
from comparisons.executor import Executor
from comparisons.report import Criterion, Report

LEVELS = np.array([0.1, 0.5, 0.9])
ROW_COUNT = 6  # The distinct rows of each sample at which coverage is measured.
SMALL_SIZE = 200
SMALL_SAMPLE_COUNT = 20  # For each target with a small effect or with small groups.


def create_small_effects(z_score: int) -> list[Target]:
    """Return a slope and a difference of two groups, of `z_score` standard errors."""
    slope = z_score * np.sqrt(12 / SMALL_SIZE)
    difference = z_score * np.sqrt(4 / SMALL_SIZE)
    return [
        Target(f"slope_z{z_score}", lambda t: [(1, stats.norm(slope * t.x0))], 1),
        Target(
            f"difference_z{z_score}",
            lambda t: [(1, stats.norm(difference * t.g0.cat.codes))],
            0,
            (2,),
        ),
    ]


def create_small_groups(effect_sd: float) -> Target:
    """Return 40 skewed groups of 5 rows, which differ in location and in scale."""

    def build_law(t: pd.DataFrame) -> list[tuple[int, Any]]:
        scale = np.exp(get_effects(t.g0, effect_sd / 4, seed=1))
        return [(1, stats.gumbel_r(get_effects(t.g0, effect_sd), scale))]

    return Target(f"groups_sd{effect_sd}", build_law, 0, (SMALL_SIZE // 5,))


SMALL_TARGETS = {
    "small effects": [
        t for z_score in (1, 2, 3) for t in create_small_effects(z_score)
    ],
    "small groups": [create_small_groups(effect_sd) for effect_sd in (0.25, 0.5, 1.5)],
}
_ALL_TARGETS = TARGETS | {t.name: t for ts in SMALL_TARGETS.values() for t in ts}


def measure_coverage(
    _: np.random.Generator, family: str, target: str, n: int, seed: int
) -> dict[str, float]:
    law = _ALL_TARGETS[target]
    y, covariates = law.draw_sample(n, seed)
    rows = covariates.drop_duplicates().head(ROW_COUNT)
    settings: list[Any]
    model: Any
    if law.numeric_count:
        model = pmf.fit_conditional(y, covariates, law.bounds)
        settings, get_fit = rows.to_dict("records"), model.at
    else:
        model = pmf.fit_groups(y, covariates["g0"], law.bounds)
        settings, get_fit = rows["g0"].tolist(), model.__getitem__
    quantiles = [get_fit(setting).quantile(LEVELS) for setting in settings]
    contrasts = [
        model.contrast(*pair, "median") for pair in batched(settings, 2, strict=True)
    ]
    expected = law.compute_quantiles(LEVELS[:, None], rows).T
    return {
        "quantiles": _compute_coverage(quantiles, expected),
        "contrasts": _compute_coverage(contrasts, expected[::2, 1] - expected[1::2, 1]),
    }


def _compute_coverage(estimates: list[pmf.Estimate], expected: Any) -> float:
    lower, upper = np.stack([estimate.interval() for estimate in estimates], axis=1)
    return float(np.mean((lower <= expected) & (expected <= upper)))


def run_coverage(args: argparse.Namespace, executor: Executor) -> Report:
    tasks = [{"family": "known laws"} | t for t in list_samples(TARGETS, args.seed)]
    tasks += [
        {"family": family, "target": target.name, "n": SMALL_SIZE, "seed": seed}
        for family, targets in SMALL_TARGETS.items()
        for target in targets
        for seed in range(
            args.seed * SMALL_SAMPLE_COUNT, (args.seed + 1) * SMALL_SAMPLE_COUNT
        )
    ]
    results = pd.DataFrame(executor.map(measure_coverage, tasks, "coverage"))
    samples = pd.DataFrame(tasks).join(results)
    cells = samples.groupby(["family", "target"], sort=False)[list(results)].mean()
    means = cells.groupby("family", sort=False).mean().stack()
    criteria = [
        Criterion(f"{family}: coverage of {name}", value, 0.85)
        for (family, name), value in means.items()
    ]
    tables = {"coverage": cells.reset_index()}
    return Report("coverage", tables, {}, criteria, [], {"coverage_samples": samples})
