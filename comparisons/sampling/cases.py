"""PyMC models with empty regions, sums of fields, covariates, censoring and noise."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from arviz_stats.base import array_stats
from numpy.typing import NDArray

import pmfield as pmf

FieldFactory = Callable[..., Any]  # From a name, a grid, an order and a batch size.


def add_whitened_field(
    name: str, grid: pmf.Grid, order: int, size: int | None = None
) -> Any:
    ell = pmf.SmoothnessScale(f"ell_{name}", grid=grid)
    return pmf.FieldPrior(name, ell, order, grid=grid, size=size)


@dataclass
class Case:
    """Values `y` whose density is a field. The other attributes extend the model."""

    y: NDArray
    grid: pmf.Grid
    order: int = 2
    group: NDArray | None = None  # Each group adds a field of its own.
    covariate: NDArray | None = None  # Multiplies a second field, unless y is censored.
    limit: float | None = None  # Censors y. The covariate then scales a Weibull base.
    options: dict[str, Any] = field(default_factory=dict)

    def model(
        self, add_field: FieldFactory = add_whitened_field, **options: Any
    ) -> pm.Model:
        grid = self.grid
        options = self.options | options
        with pm.Model() as model:
            phi = add_field("phi", grid, self.order)
            if self.limit is not None:
                scale = 120 * pm.math.exp(pm.Normal("b") * self.covariate)
                lifetimes = pmf.FieldDensity.dist(
                    phi, grid, base=pm.Weibull.dist(1.4, scale)
                )
                pm.Censored("y", lifetimes, None, self.limit, observed=self.y)
                return model
            if self.group is not None:
                group_count = len(set(self.group))
                phi += add_field("own", grid, self.order, group_count)[self.group]
            if self.covariate is not None:
                phi += self.covariate[:, None] * add_field("slope", grid, self.order)
            pmf.FieldDensity("y", phi, grid, observed=self.y, **options)
        return model


def _create_generators(seed: int) -> list[np.random.Generator]:
    return [np.random.default_rng(3 * seed + k) for k in range(3)]


def make_bimodal_case(seed: int, order: int) -> Case:
    first, second, _ = _create_generators(seed)
    y = np.r_[first.normal(2, 0.25, 100), second.normal(4.3, 0.4, 170)]
    return Case(y, pmf.Grid(0, 10, 100), order)


def make_grouped_case(seed: int) -> Case:
    group = np.repeat([0, 1, 2], [150, 70, 120])
    y = _create_generators(seed)[0].normal(np.array([39, 49, 47.5])[group], 2.7)
    return Case(y.clip(30, 62), pmf.Grid(30, 62, 32), group=group)


def make_covariate_case(seed: int) -> Case:
    z, switch, error = (rng.normal(size=270) for rng in _create_generators(seed))
    y = np.where(z + 0.3 * switch > -0.3, 4.3, 2) + 0.3 * error
    return Case(y.clip(1, 6), pmf.Grid(1, 6, 40), covariate=z)


def make_censored_case(seed: int) -> Case:
    first, second, _ = _create_generators(seed)
    z = first.normal(size=400)
    y = np.minimum(120 * np.exp(0.3 * z) * second.weibull(1.4, 400), 52)
    return Case(y, pmf.Grid(0, 1, 32), covariate=z, limit=52)


def make_noisy_case(
    seed: int, peaks: tuple[float, ...] = (0, 14), size: int = 100, order: int = 2
) -> Case:
    first, second, third = _create_generators(seed)
    error = first.uniform(2, 6, size)
    y = second.normal(third.choice(peaks, size), np.hypot(2, error))
    return Case(y, pmf.Grid(-20, 35, 64), order, options={"noise": error})


def make_narrow_case(seed: int, order: int, distribution: str) -> Case:
    """Data in a small part of the grid, which is periodic at order 2."""
    rng = _create_generators(seed)[0]
    y = (
        rng.normal(0.5, 0.03, 200)
        if distribution == "normal"
        else rng.uniform(0.3, 0.6, 1000)
    )
    return Case(y, pmf.Grid(0, 1, 64, periodic=order == 2), order)


def make_one_cell_case(seed: int, order: int) -> Case:
    y = _create_generators(seed)[0].uniform(19, 20, 50) / 64
    return Case(y, pmf.Grid(0, 1, 64, periodic=order == 2), order)


FURTHER_CASES: dict[str, Callable[[int], Case]] = {
    f"narrow {distribution}, order {order}": partial(
        make_narrow_case, order=order, distribution=distribution
    )
    for distribution in ("normal", "uniform")
    for order in (2, 3)
}
FURTHER_CASES |= {
    "one cell, order 2": partial(make_one_cell_case, order=2),
    "one cell, order 3": partial(make_one_cell_case, order=3),
    "one noisy peak": partial(make_noisy_case, peaks=(-3,)),
    "noisy estimates, order 3": partial(make_noisy_case, size=200, order=3),
}
CASES: dict[str, Callable[[int], Case]] = {
    "two bumps, order 2": partial(make_bimodal_case, order=2),
    "two bumps, order 3": partial(make_bimodal_case, order=3),
    "three groups": make_grouped_case,
    "covariate": make_covariate_case,
    "censored regression": make_censored_case,
    "noisy estimates": make_noisy_case,
}


def summarize_mixing(trace: xr.DataTree, names: Any = None) -> dict[str, float]:
    """A run's diagnostics, each at its worst over the variables and their cells."""
    stats, posterior = trace["sample_stats"], trace["posterior"]
    values = [posterior[str(name)].to_numpy() for name in names or posterior.data_vars]
    series = np.concatenate([x.reshape(*x.shape[:2], -1) for x in values], axis=-1)
    series = np.moveaxis(series, -1, 0)
    return {
        "divergent": float(stats["diverging"].mean()),
        "steps": float(stats["n_steps"].mean()),
        "r_hat": float(array_stats.rhat(series).max()),
        "ess": float(array_stats.ess(series).min()),
    }
