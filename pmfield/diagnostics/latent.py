"""`compare_with_nuts` for `Likelihoods`: the dense solver against the PyMC model."""

import math

import numpy as np
import pymc as pm

from pmfield.core.grid import Grid
from pmfield.core.latent_likelihood import build_latent_likelihoods
from pmfield.core.prior import (
    build_lognormal_grid,
    build_paper_prior,
    compute_log_hyperprior,
    get_cutoff,
)
from pmfield.data.latent_rows import LatentRows
from pmfield.data.likelihoods import Likelihoods
from pmfield.diagnostics.agreement import Agreement, NutsReference
from pmfield.inference.convergence import ConvergenceError
from pmfield.inference.dense_solver import DenseSolver
from pmfield.inference.solver import Model
from pmfield.kernels.compile import Array
from pmfield.kernels.search.scans import HyperparameterGrid, ScanPlan
from pmfield.pymc import FieldDensity, FieldPrior, SmoothnessScale
from pmfield.univariate.components import Component, stack_components
from pmfield.univariate.posterior import FieldPosterior

_MARGIN = 7.0  # In nats below the best weight, where the scan of ell stops.
_DRAW_COUNT = 2000


def compare_on_likelihoods(
    rows: Likelihoods,
    grid: Grid,
    order: int,
    draws: int,
    rng: np.random.Generator,
    *,
    progress_bar: bool,
) -> Agreement:
    """Judge the mean of the saddles, the drawn band and the posterior of ell."""
    if grid.tails.any():
        raise ValueError("With Likelihoods, grid must have two finite bounds.")
    with pm.Model() as model:
        phi = FieldPrior("phi", SmoothnessScale("ell", grid=grid), order, grid=grid)
        FieldDensity("x", phi, grid, observed=rows)
        pm.Deterministic("mass", pm.math.exp(-phi) * grid.widths / grid.length)
    chain = NutsReference(model).sample(draws, rng, progress_bar=progress_bar)
    posterior = _solve_paper_model(rows, grid, order)

    def compute_ell_quantiles(levels: Array) -> Array:
        weights = np.exp(posterior.log_joints - posterior.log_evidence)[::-1]
        log_ells = np.log([component.ell for component in posterior.components])[::-1]
        return np.exp(np.interp(levels, weights.cumsum() - weights / 2, log_ells))

    def normalise(densities: Array) -> Array:
        """`FieldPrior` has area 1 as a step function."""
        return densities * grid.widths / (densities @ grid.widths)[..., None]

    return chain.judge(
        normalise(np.exp(posterior.mean_log_density)),
        ell_quantile=compute_ell_quantiles,
        mass_draws=normalise(posterior.draw(_DRAW_COUNT, rng).density),
    )


def _solve_paper_model(rows: Likelihoods, grid: Grid, order: int) -> FieldPosterior:
    size, length = len(rows), grid.length
    latent = LatentRows(rows, np.ones(size))
    likelihood, _, log_constant = build_latent_likelihoods(latent, grid, length)
    flat, solver = np.zeros(grid.cells), DenseSolver(likelihood)
    model = Model("", build_paper_prior(grid, order, length), flat, length)
    log_variances = build_lognormal_grid(size, order).log_prior_variances
    log_priors = compute_log_hyperprior(
        -log_variances / (2 * order - 1), get_cutoff(grid)
    )
    variance_grid = HyperparameterGrid(log_variances, log_priors)
    start = int(log_variances.searchsorted(0.0))
    plan = ScanPlan(variance_grid, start, flat.copy(), -math.inf, _MARGIN, False)
    components = tuple(
        Component(model, log_variances[k], log_priors[k], row[0], row[1], row[2:])
        for k, row in zip(*solver.scan(model, plan), strict=True)
    )
    if not components:
        raise ConvergenceError("Newton's method did not converge at any ell.")
    return FieldPosterior(
        grid=grid,
        unit=length,
        extent=(grid.lower, grid.upper),
        tail_scales=(length, length),
        size=size,
        solver=solver,
        components=stack_components(components),
        log_constant=log_constant,
    )
