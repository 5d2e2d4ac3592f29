"""Times of the backend, through NumPy and through PyMC."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import pymc as pm
from scipy.linalg import solveh_banded

import pmfield as pmf
from comparisons.speed.timing import Timing, measure_seconds
from comparisons.zoo import Array


def solve_banded_saddle(counts: Array, ell: float) -> Array:
    """Return Q_cl at order 1 on [0, 1], by Newton steps with a banded Cholesky."""
    cells = counts.size
    size = counts.sum()
    precision = ell * cells
    field = np.zeros(cells)
    bands = np.full((2, cells), -precision)
    diagonal = precision * np.r_[1.0, np.full(cells - 2, 2.0), 1.0]

    def compute_action(field: Array) -> tuple[float, Array]:
        weights, slopes = size / cells * np.exp(-field), np.diff(field)
        penalty = 0.5 * precision * slopes @ slopes
        return float(penalty + counts @ field + weights.sum()), weights

    value, weights = compute_action(field)
    while True:
        gradient = (
            counts - weights - precision * np.diff(np.diff(field), prepend=0, append=0)
        )
        bands[1] = diagonal + weights
        step = -solveh_banded(bands, gradient, check_finite=False)
        if np.abs(step).max() < 1e-5:
            return np.exp(-field - step)
        trial_value, weights = compute_action(field + step)
        while trial_value > value + 0.1 * gradient @ step + 1e-9:
            step /= 2
            trial_value, weights = compute_action(field + step)
        field, value = field + step, trial_value


def time_numpy_calls(rng: np.random.Generator, quick: bool) -> Iterator[Timing]:
    x = rng.beta(2, 3, 10_000)
    for cells in (1000,) if quick else (10**4, 10**5):
        grid = pmf.Grid(0, 1, cells)
        counts = grid.counts(x)
        pmfield_call = partial(pmf.saddle, counts, grid, 0.2)
        scipy_call = partial(solve_banded_saddle, counts, 0.2)
        np.testing.assert_allclose(pmfield_call().density, scipy_call(), rtol=1e-6)
        yield Timing(
            "saddle",
            f"order 1, G = {cells:.0e}",
            measure_seconds(pmfield_call),
            "banded Cholesky",
            measure_seconds(scipy_call),
        )
    grid = pmf.Grid(0, 1, 256)
    counts = grid.counts(x)
    for order in (1,) if quick else (1, 3):
        solve = partial(pmf.saddle, counts, grid, 0.2, order)
        calls: dict[str, Callable[[], object]] = {
            "laplace evidence": lambda: solve().log_evidence(),  # noqa: B023
            "corrected evidence": lambda: solve().log_evidence("corrected"),  # noqa: B023
            "1000 draws": lambda: solve().draws(1000, 0),  # noqa: B023
            "scan": partial(pmf.scan, counts, grid, order),
            "1000 prior draws": partial(pmf.prior_draws, grid, 0.2, order, 1000, 0),
        }
        for name, call in calls.items():
            yield Timing(
                "backend", f"{name}, order {order}, G = 256", measure_seconds(call)
            )


def time_pymc_calls(rng: np.random.Generator, quick: bool) -> Iterator[Timing]:
    """Time one log density and its gradient. The sampling study times whole runs."""
    for cells, n in () if quick else ((256, 1000), (256, 10**6), (4096, 10**6)):
        grid = pmf.Grid(0, 1, cells)
        x = rng.beta(2, 3, n)
        for name in ("FieldDensity", "MarginalField"):
            with pm.Model() as model:
                ell = pmf.SmoothnessScale("ell", grid=grid)
                if name == "MarginalField":
                    pmf.MarginalField("x", ell=ell, order=1, grid=grid, observed=x)
                else:
                    phi = pmf.FieldPrior("phi", ell=ell, order=1, grid=grid)
                    pmf.FieldDensity("x", phi=phi, grid=grid, observed=x)
            gradient = model.logp_dlogp_function(ravel_inputs=True)
            gradient.set_extra_values({})
            point = pm.blocking.DictToArrayBijection.map(model.initial_point()).data
            yield Timing(
                "PyMC gradient",
                f"{name}, G = {cells}, N = {n:.0e}",
                measure_seconds(partial(gradient, point)),
            )
