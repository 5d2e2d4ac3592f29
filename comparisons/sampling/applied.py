"""Regressions and random effects, each with a parametric twin.

Each function adds its variables to the enclosing model. The twin has a normal
distribution in place of the field.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import pymc as pm

import pmfield as pmf

GRID = pmf.Grid(0, 1, 32)
RATE_GRID = pmf.Grid(0, 0.5, 32)


def add_field(grid: Any) -> Any:
    return pmf.FieldPrior("phi", pmf.SmoothnessScale("ell", grid=grid), 2, grid=grid)


def add_linear_model(rng: np.random.Generator, errors: np.ndarray) -> tuple[Any, ...]:
    """Return the mean, the scale and the response of a regression."""
    predictors = rng.normal(size=(errors.size, 3))
    loc = pm.Normal("intercept", 2, 2) + predictors @ pm.Normal("beta", shape=3)
    return loc, pm.HalfNormal("scale"), 2 + predictors @ [0.3, -0.2, 0.1] + errors


def add_regression(rng: np.random.Generator, is_twin: bool) -> None:
    loc, scale, y = add_linear_model(rng, rng.gumbel(0, 0.35, 400))
    if is_twin:
        pm.Normal("y", loc, scale, observed=y)
    else:
        pmf.FieldDensity("y", add_field(GRID), GRID, loc=loc, scale=scale, observed=y)


def add_free_base(rng: np.random.Generator, is_twin: bool) -> None:
    loc, scale, y = add_linear_model(rng, rng.normal(0, 0.45, 400))
    if is_twin:
        pm.Normal("y", loc, scale, observed=y)
    else:
        base = pm.Logistic.dist(loc, scale)
        pmf.FieldDensity("y", add_field(GRID), GRID, base=base, observed=y)


def add_random_intercepts(rng: np.random.Generator, is_twin: bool) -> None:
    """85 groups, of 1 to about 100 rows."""
    sizes = rng.lognormal(1.7, 1.1, 85).astype(int).clip(1)
    group = np.repeat(np.arange(85), sizes)
    y = rng.normal(rng.gumbel(1.4, 0.3, 85)[group], 0.75)
    mean, sd = pm.Normal("mean", 0, 5), pm.HalfNormal("sd")
    if is_twin:
        effect = pm.Deterministic("effect", mean + sd * pm.Normal("z", shape=85))
    else:
        phi = add_field(GRID)
        effect = pmf.FieldDensity("effect", phi, GRID, loc=mean, scale=sd, shape=85)
    pm.Normal("y", effect[group], pm.HalfNormal("sigma"), observed=y)


def draw_trials(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return the successes and trials of 300 units, of which 12% have few of both."""
    is_low = rng.random(300) < 0.12
    rates = rng.normal(np.where(is_low, 0.14, 0.26), 0.022)
    trials = rng.integers(20, np.where(is_low, 80, 600))
    return rng.binomial(trials, rates), trials


def add_latent_rates(rng: np.random.Generator, is_twin: bool) -> None:
    successes, trials = draw_trials(rng)
    if is_twin:
        deviations = pm.HalfNormal("sd") * pm.Normal("z", shape=300)
        rate = pm.Deterministic(
            "rate", pm.math.invlogit(pm.Normal("mean") + deviations)
        )
    else:
        rate = pmf.FieldDensity("rate", add_field(RATE_GRID), RATE_GRID, shape=300)
    pm.Binomial("successes", trials, rate, observed=successes)


def add_noisy_rates(rng: np.random.Generator, is_twin: bool) -> None:
    successes, trials = draw_trials(rng)
    y, noise = (successes + 0.5) / (trials + 1), np.sqrt(0.24 * 0.76 / trials)
    if is_twin:
        sd = pm.math.sqrt(pm.HalfNormal("sd") ** 2 + noise**2)
        pm.Normal("y", pm.Normal("mean"), sd, observed=y)
    else:
        pmf.FieldDensity("y", add_field(RATE_GRID), RATE_GRID, noise=noise, observed=y)


def add_cox_process(rng: np.random.Generator, is_twin: bool) -> None:
    """One covariate is smooth, so the field could replace it."""
    grids = pmf.Grid(0, 1, 20), pmf.Grid(0, 1, 20)
    x, y = np.meshgrid(grids[0].centers, grids[1].centers, indexing="ij")
    rough = np.sin(7 * x + 3 * y) + 0.5 * rng.normal(size=x.shape)
    covariates = np.stack([rough, 3 * (x - 0.5) + 0.3 * np.cos(9 * y)], axis=-1)
    intensity = np.exp(covariates @ [0.6, -0.4] + np.sin(4 * x) * np.cos(5 * y))
    counts = rng.poisson(1500 * intensity / intensity.sum())
    effect, total = covariates @ pm.Normal("beta", shape=2), pm.Gamma("total", 2, 0.001)
    if is_twin:
        effect += pm.HalfNormal("sd") * pm.Normal("z", shape=x.shape)
        pm.Poisson(
            "counts", total * pm.math.softmax(effect, axis=None), observed=counts
        )
    else:
        phi = add_field(grids) - effect
        pmf.FieldCounts("counts", phi, grids, total=total, observed=counts)


APPLIED_MODELS: dict[str, Callable[[np.random.Generator, bool], None]] = {
    "regression": add_regression,
    "free base": add_free_base,
    "random intercepts": add_random_intercepts,
    "latent rates": add_latent_rates,
    "noisy rates": add_noisy_rates,
    "Cox process": add_cox_process,
}


def build_applied_model(name: str, seed: int, is_twin: bool = False) -> pm.Model:
    with pm.Model() as model:
        APPLIED_MODELS[name](np.random.default_rng(seed), is_twin)
    return model
