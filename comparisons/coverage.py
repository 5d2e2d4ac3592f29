"""Whether the 90% intervals of pmf.fit hold the truth.

Each case is a seeded experiment with a known truth. The study prints each measure with
its limits. The real populations need the `columns` extra. --quick runs each case on too
few samples to judge, and checks only that each gives a number.
"""

import argparse
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from numpy.random import Generator
from scipy import signal, stats

import pmfield as pmf
from comparisons import datasets
from comparisons.columns.benchmark import column
from comparisons.executor import Executor
from comparisons.report import Criterion, Report, create_panels
from comparisons.targets import DEVELOPMENT
from comparisons.zoo import TARGETS, Array

type Measures = dict[str, float]
ALL_TARGETS = TARGETS | DEVELOPMENT
BAND_QUANTILES = np.linspace(0.02, 0.98, 49)
SMOOTH_TARGETS = ["normal", "mw_skewed", "mw_bimodal", "lognormal", "student_t3"]
SMOOTH_TARGETS += ["beta_2_5", "gumbel", "two_gammas", "logistic", "skew_normal"]
TAIL_CELLS = list(product((-0.2, 0.0, 0.2, 0.5), (60, 250, 1000)))
# The probability of sampling a unit with the value x.
SURVEY_DESIGNS: dict[str, Callable[[Array, Generator], Array]] = {
    "high values undersampled": lambda x, rng: np.where(x > 30, 0.01, 0.05),
    "high values oversampled": lambda x, rng: np.where(x > 40, 0.2, 0.01),
    "proportional to size": lambda x, rng: x / 1000,
    "unrelated to the value": lambda x, rng: rng.lognormal(-4, 0.8, x.size),
}


def compute_coverage(estimate: pmf.Estimate, truth: Any) -> float:
    lower, upper = estimate.interval(0.9)
    return float(np.mean((lower <= truth) & (truth <= upper)))


def is_in_band(fit: pmf.Fit, distribution: Any, simultaneous: bool = False) -> Array:
    x = distribution.ppf(BAND_QUANTILES)
    lower, upper = fit.band(x, 0.9, simultaneous)
    return (lower <= distribution.pdf(x)) & (distribution.pdf(x) <= upper)


def censor(x: Array, limits: Any) -> pmf.Intervals:
    return pmf.Intervals(np.minimum(x, limits), np.where(x > limits, np.inf, x))


def measure_summaries(rng: Generator, index: int) -> Measures:
    """Samples of 300 from the zoo, complete and with a third censored."""
    target = list(TARGETS.values())[index % len(TARGETS)]
    x = target.sample(300, int(rng.integers(2**31)))
    median, upper_decile = target.ppf([0.5, 0.9])
    _, density, masses = target.quadrature_rule
    entropy = -masses @ np.log(density)
    is_censored = index // len(TARGETS) % 2
    # P(u > v) = 1/3 for uniform u, when v is the square root of another uniform.
    rows = censor(x, target.ppf(np.sqrt(rng.random(300)))) if is_censored else x
    fit = pmf.fit(rows, target.bounds)
    coverages = {
        "entropy": compute_coverage(estimate := fit.entropy(), entropy),
        "median": compute_coverage(fit.quantile(0.5), median),
        "mass above the 90% point": compute_coverage(
            fit.probability(upper_decile), 0.1
        ),
    }
    if is_censored:
        return {f"{name}, censored": value for name, value in coverages.items()}
    return coverages | {
        "our error": float(estimate.mean - entropy) ** 2,
        "SciPy's error": float(stats.differential_entropy(x) - entropy) ** 2,
    }


def measure_past_follow_up(rng: Generator, index: int) -> Measures:
    """400 lives, followed for 52 whole weeks, and the survival at week 200."""
    distribution = [
        stats.expon(0, 150),
        stats.weibull_min(1.5, 0, 150),
        stats.lognorm(1, 0, 90),
        stats.weibull_min(0.7, 0, 100),
    ][index % 4]
    fit = pmf.fit(censor(np.ceil(distribution.rvs(400, rng)), 52), (0, None))
    survival = fit.survival(200)
    return {
        "S(200)": compute_coverage(survival, distribution.sf(200)),
        "marked as extrapolated": float(survival.extrapolated),
    }


def measure_peak_on_bound(rng: Generator, index: int) -> Measures:
    distribution = (stats.halfnorm(), stats.expon(), stats.halflogistic())[index % 3]
    fit = pmf.fit(distribution.rvs(100, rng), (0, None))
    return {distribution.dist.name: float(fit.pdf(0) / distribution.pdf(0))}


def measure_wrong_reference(rng: Generator, index: int) -> Measures:
    """100 normal values, and a reference that is shifted or stretched by a fifth."""
    reference = (stats.norm(0.2), stats.norm(0, 1.2))[index % 2]
    fit = pmf.fit(rng.normal(size=100), reference=reference)
    return {"band": is_in_band(fit, stats.norm()).mean()}


def measure_null_bayes_factor(rng: Generator, index: int) -> Measures:
    distribution = (stats.laplace, stats.gumbel_r, stats.uniform, stats.t(3))[index % 4]
    sizes = np.exp(rng.uniform(np.log(30), np.log(3e5)) + rng.normal(0, 0.3, 2))
    fits = [pmf.fit(distribution.rvs(size=int(n), random_state=rng)) for n in sizes]
    is_false_discovery = pmf.log_bayes_factor(*fits) < -3
    return {"fraction of log Bayes factors below -3": float(is_false_discovery)}


def measure_chains(rng: Generator, index: int) -> Measures:
    """Four chains of 1000 draws with an autocorrelation of 0.9."""
    distribution = (stats.norm(), stats.gamma(3))[index % 2]
    z = signal.lfilter([0.19**0.5], [1, -0.9], rng.normal(size=(4, 1100)))[:, 100:]
    draws = xr.DataArray(distribution.ppf(stats.norm.cdf(z)), dims=("chain", "draw"))
    return {"band": is_in_band(pmf.fit(draws), distribution).mean()}


def measure_real_quantile(query: str, rng: Generator, index: int) -> Measures:
    """The 99% point of a real population, from 20 samples of 200."""
    names = datasets.load_table("columns").query(query)["name"]
    x = column(names.iloc[index % names.size])
    truth = np.quantile(x, 0.99)
    samples = [rng.choice(x, 200, replace=False) for _ in range(20)]
    fits = [pmf.fit(sample) for sample in samples]

    def compute_pinball_loss(estimates: Any) -> float:
        errors = x[:, None] - estimates
        return float(np.maximum(0.99 * errors, -0.01 * errors).mean())

    least = compute_pinball_loss(truth)
    ours = compute_pinball_loss([fit.ppf(0.99) for fit in fits])
    numpy_loss = compute_pinball_loss(np.quantile(samples, 0.99, axis=1))
    coverages = [compute_coverage(fit.quantile(0.99), truth) for fit in fits[:3]]
    measures = {"interval": float(np.mean(coverages))}
    # On tied values an answer can be exact, and its excess loss is then roundoff.
    if min(ours, numpy_loss) > least * (1 + 1e-9):
        measures["log loss ratio"] = np.log((ours - least) / (numpy_loss - least))
    return measures


def measure_extreme_quantiles(rng: Generator, index: int) -> Measures:
    """Block maxima with and without a stated bound, and excesses over a threshold."""
    tail_index, size = TAIL_CELLS[index % len(TAIL_CELLS)]
    distribution, bounds = [
        (stats.genextreme(-tail_index, 100, 30), (0, None)),
        (stats.genextreme(-tail_index), None),
        (stats.genpareto(tail_index), (0, None)),
    ][index // len(TAIL_CELLS) % 3]
    x = distribution.rvs(size, rng)
    fit = pmf.fit(x if bounds is None else np.abs(x), bounds)
    levels = 0.99, 0.998
    lower, upper = fit.quantile(levels).interval(0.9)
    is_covered = (lower <= distribution.ppf(levels)) & (
        distribution.ppf(levels) <= upper
    )
    return {
        f"{level} at N = {size}, index {tail_index}": float(value)
        for level, value in zip(levels, is_covered, strict=True)
    }


def measure_survey(rng: Generator, index: int) -> Measures:
    """Tail probabilities from an unequal-probability sample of a population."""
    name, design = list(SURVEY_DESIGNS.items())[index % len(SURVEY_DESIGNS)]
    distribution = (stats.lognorm(0.6, 0, 20), stats.gamma(3, 0, 8))[index // 4 % 2]
    population = distribution.rvs(20_000, rng)
    inclusion = design(population, rng).clip(max=1)
    is_sampled = rng.random(population.size) < inclusion
    x, weights = population[is_sampled], 1 / inclusion[is_sampled]
    levels = np.array([0.1, 0.5, 0.8, 0.94])
    thresholds = distribution.ppf(levels)
    estimate = pmf.fit(x, (0, None), weights=weights).survival(thresholds)
    is_above = x[:, None] > thresholds
    residuals = is_above - np.average(is_above, axis=0, weights=weights)
    standard_errors = (
        np.linalg.norm(weights[:, None] * residuals, axis=0) / weights.sum()
    )
    ratios = zip(levels, estimate.sd / standard_errors, strict=True)
    return {f"{name}, at the {level} quantile": ratio for level, ratio in ratios} | {
        "interval": compute_coverage(estimate, 1 - levels)
    }


def measure_pointwise_band(rng: Generator, index: int) -> Measures:
    """The band at N = 300, on the zoo and the development targets."""
    target = list(ALL_TARGETS.values())[index % len(ALL_TARGETS)]
    samples = (target.sample(300, int(seed)) for seed in rng.integers(2**31, size=10))
    is_covered = [is_in_band(pmf.fit(x, target.bounds), target) for x in samples]
    return {target.name: float(np.mean(is_covered))}


def measure_simultaneous_band(rng: Generator, index: int) -> Measures:
    target = ALL_TARGETS[SMOOTH_TARGETS[index % len(SMOOTH_TARGETS)]]
    size = (100, 1000)[index // len(SMOOTH_TARGETS) % 2]
    fit = pmf.fit(target.sample(size, int(rng.integers(2**31))), target.bounds)
    return {"simultaneous band": float(is_in_band(fit, target, True).all())}


def judge_means(
    at_least: float | None, at_most: float | None, table: pd.DataFrame
) -> list[Criterion]:
    return [
        Criterion(str(name), value, at_least, at_most)
        for name, value in table.mean().items()
    ]


def judge_summaries(table: pd.DataFrame) -> list[Criterion]:
    errors = table[["our error", "SciPy's error"]].mean()
    ratio = np.sqrt(errors.iloc[0] / errors.iloc[1])
    coverages = judge_means(0.82, None, table.drop(columns=errors.index))
    return [*coverages, Criterion("entropy's error over SciPy's", ratio, at_most=1)]


def judge_peak_heights(table: pd.DataFrame) -> list[Criterion]:
    medians = table.median().items()
    return [Criterion(f"median height, {name}", x, 0.88, 1.12) for name, x in medians]


def judge_real_quantile(table: pd.DataFrame) -> list[Criterion]:
    ratio = np.exp(table["log loss ratio"].mean())
    return [
        Criterion("interval", table["interval"].mean(), at_least=0.85),
        Criterion("excess pinball loss over np.quantile's", ratio, at_most=0.8),
    ]


def judge_extreme_quantiles(table: pd.DataFrame) -> list[Criterion]:
    means = table.mean()
    return [
        Criterion(f"the worst cell, {means.idxmin()}", means.min(), at_least=0.8),
        Criterion("on average", means.mean(), at_least=0.85),
    ]


def judge_survey(table: pd.DataFrame) -> list[Criterion]:
    ratios = table.drop(columns="interval").mean()
    return [
        *(
            Criterion(f"sd over the design's, {name}", ratios[name], 0.8, 1.25)
            for name in (ratios.idxmin(), ratios.idxmax())
        ),
        Criterion("interval", table["interval"].mean(), at_least=0.85),
    ]


def judge_pointwise_band(table: pd.DataFrame) -> list[Criterion]:
    means = table.mean()
    return [
        Criterion(f"band on the worst target, {means.idxmin()}", means.min(), 0.75),
        Criterion("band on average", means.mean(), at_most=0.95),
    ]


class Case(NamedTuple):
    measure: Callable[[Generator, int], Measures]
    repeat_count: int
    judge: Callable[[pd.DataFrame], list[Criterion]]


CASES = {
    "summaries": Case(measure_summaries, 480, judge_summaries),
    "past follow-up": Case(
        measure_past_follow_up, 40, partial(judge_means, 0.85, None)
    ),
    "peak on a bound": Case(measure_peak_on_bound, 300, judge_peak_heights),
    "wrong reference": Case(
        measure_wrong_reference, 100, partial(judge_means, 0.8, None)
    ),
    "two samples of one law": Case(
        measure_null_bayes_factor, 300, partial(judge_means, None, 0.01)
    ),
    "chains": Case(measure_chains, 100, partial(judge_means, 0.85, None)),
    "99% point, tuning populations": Case(
        partial(measure_real_quantile, "population == 1"), 117, judge_real_quantile
    ),
    "99% point, other populations": Case(
        partial(measure_real_quantile, "population == 0 and 800 <= rows < 1500"),
        117,
        judge_real_quantile,
    ),
    "extreme quantiles": Case(
        measure_extreme_quantiles, 90 * len(TAIL_CELLS), judge_extreme_quantiles
    ),
    "surveys": Case(measure_survey, 320, judge_survey),
    "faint structure": Case(measure_pointwise_band, 128, judge_pointwise_band),
    "whole curve": Case(
        measure_simultaneous_band, 200, partial(judge_means, 0.85, None)
    ),
}


def measure_case(rng: Generator, case: str, index: int) -> Measures:
    return CASES[case].measure(rng, index)


def run(args: argparse.Namespace, executor: Executor) -> Report:
    criteria = []
    for name, case in CASES.items():
        repeat_count = 2 if args.quick else case.repeat_count
        tasks = [{"case": name, "index": index} for index in range(repeat_count)]
        for item in case.judge(pd.DataFrame(executor.map(measure_case, tasks, name))):
            limits = (0, None) if args.quick else (item.at_least, item.at_most)
            criteria.append(Criterion(f"{name}: {item.statement}", item.value, *limits))
    table = pd.DataFrame(map(vars, criteria))
    figure, ((ax,),) = create_panels(size=(11, 7))
    for key, style in (("value", "C0o"), ("at_least", "k>"), ("at_most", "k<")):
        label = key.replace("_", " ")
        ax.plot(table[key].astype(float), table["statement"], style, label=label)
    ax.invert_yaxis()
    ax.legend()
    return Report(
        "coverage", {}, {"coverage": figure}, criteria, details={"measures": table}
    )
