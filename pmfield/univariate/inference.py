"""From observations to a posterior, by the cheapest solver that loses nothing."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from pmfield.core.grid import Grid
from pmfield.core.latent_likelihood import build_latent_likelihoods
from pmfield.core.likelihood import (
    bin_linearly,
    build_binned_likelihood,
    build_exact_likelihood,
    build_quadrature,
)
from pmfield.core.meshing import DataGeometry, choose_centers
from pmfield.data.latent_rows import LatentRows
from pmfield.data.observations import Observations, Rows
from pmfield.data.support import Support
from pmfield.inference.chain_solver import ChainSolver
from pmfield.inference.dense_solver import DenseSolver
from pmfield.inference.solver import Solver
from pmfield.kernels.compile import Array
from pmfield.kernels.density.likelihood import (
    Likelihood,
    compute_log_likelihood,
    expand_likelihood,
)
from pmfield.univariate.catalogue import Settings, choose_calibration, choose_families
from pmfield.univariate.families.reference import LogReference, refine_grid
from pmfield.univariate.latent import (
    compute_supported_fineness,
    extend_to_detection_limits,
    limit_errors,
    refine_at_bounds,
    undo_selection,
)
from pmfield.univariate.null_model import (
    NullPosterior,
    integrate_null_mass,
    select_smooth_families,
)
from pmfield.univariate.posterior import FieldPosterior
from pmfield.univariate.problem import Problem
from pmfield.univariate.search import search_components
from pmfield.univariate.weighting import (
    DesignEffects,
    add_inflations,
    apply_design_effects,
)

# Limits on the cells, which bound the time. The paper's model needs an even grid.
_PAPER_CELLS, _MAX_CELLS = 2048, 1500
_MAX_DENSE_CELLS, _MAX_DENSE_ROUNDED_CELLS = 260, 170
_MAX_LATENT_CELLS = 200
# In interquartile ranges. More noise hides fine structure, so the evidence is broad in
# ell, and even a very rough field has a small Occam term. The full discount of that
# term would then give such fields most of the band.
_MIN_RELATIVE_NOISE, _NOISY_DISCOUNT_FACTOR = 0.1, 0.5
# Quantiles then rest more on the models' shapes. Without this, some cover only 0.83.
_NOISY_INFLATION = 1.1
# Past this many censored, truncated or noisy rows, the dense solver gets fewer cells.
_MANY_INCOMPLETE_ROWS = 500
_MIN_IMPUTED_ROWS = 30  # With fewer rounded values, the dense solver is fast enough.
_MAX_BINNING_ERROR = 0.1  # A chi-square, over all the data.
# A reference is never exactly right, so a field must tilt it by about three degrees of
# freedom, which is this many nats of Occam term.
_MIN_REFERENCE_OCCAM = 1.5
_DESIGN_DRAW_COUNT = 200  # They give the sd of a cdf to about 5%.


def infer_posterior(
    observations: Observations,
    support: Support,
    settings: Settings,
    log_reference: LogReference | None = None,
    mesh_observations: Observations | None = None,
    design_effects: DesignEffects | None = None,
    latent: LatentRows | None = None,
) -> FieldPosterior:
    """Return the posterior over all the models that `settings` allow.

    Evidences that are to be compared should share a grid, by having the same
    `mesh_observations`. Weighted rows have `design_effects`. With `latent` rows, the
    observations only approximate them, to choose the grid and centre the priors.
    """
    if latent:
        observations = limit_errors(observations, support)
        mesh_observations = limit_errors(mesh_observations or observations, support)
        mesh_observations = refine_at_bounds(mesh_observations, support)
        if latent.selection:
            mesh_observations = extend_to_detection_limits(mesh_observations)
    inference = _Inference(
        observations,
        mesh_observations or observations,
        support,
        settings,
        log_reference,
    )
    problem, posterior = inference.solve_latent(latent) if latent else inference.solve()
    if design_effects is None or isinstance(posterior, NullPosterior):
        return posterior
    likelihood = apply_design_effects(
        design_effects,
        problem.solver.likelihood,
        problem.grid,
        posterior.mean_log_density,
    )
    reweighted = inference.search(
        replace(problem, solver=create_solver(likelihood)), 0.0
    )
    # The new likelihood is not that of the rows, so the first evidence is kept.
    log_constant = posterior.log_evidence - reweighted.log_evidence
    posterior = replace(
        reweighted, log_constant=log_constant, design_effects=design_effects
    )
    if settings.warp is None:  # The paper's model is not calibrated.
        return posterior
    # A survey's errors should not rest on the model, so they are at least the design's.
    draws = posterior.draw(_DESIGN_DRAW_COUNT, np.random.default_rng(0))
    design_effects = add_inflations(design_effects, draws, posterior.size)
    return replace(posterior, design_effects=design_effects)


def create_solver(likelihood: Likelihood) -> Solver:
    return (
        ChainSolver(likelihood) if likelihood.rows is None else DenseSolver(likelihood)
    )


def rebuild_likelihood(
    observations: Observations, grid: Grid, unit: float, counts: Array | None
) -> Likelihood:
    """Return the likelihood of a saved fit, from its rows or its `counts`."""
    if counts is None:
        return build_exact_likelihood(observations, grid, unit)[0]
    return Likelihood(build_quadrature(grid, unit), counts)


class _Mesh(NamedTuple):
    grid: Grid
    geometry: DataGeometry


type _Solution = tuple[Problem, FieldPosterior]


@dataclass(frozen=True)
class _Inference:
    observations: Observations
    mesh_observations: Observations
    support: Support
    settings: Settings
    log_reference: LogReference | None

    def solve(self) -> _Solution:
        """Use the chain solver for points and narrow rows, and else the dense one."""
        observations, settings = self.observations, self.settings
        min_cells = _PAPER_CELLS if settings.warp is None else 0
        truncated_count = observations.truncations.counts.size
        if observations.all_exact and not truncated_count:
            return self._solve_binned(self._build_mesh(min_cells))

        rows, max_cells = observations.rows, _MAX_DENSE_CELLS
        widths = rows.upper - rows.lower
        incomplete_count = truncated_count + np.count_nonzero(
            rows.noise + np.isinf(widths)
        )
        if not incomplete_count:
            mesh = self._build_mesh(min_cells)
            wide_count = rows.counts @ (widths > mesh.geometry.scale / 3)
            is_narrow = wide_count <= 0.002 * observations.size
            if is_narrow:
                problem, posterior = self._solve_binned(mesh)
                if _compute_binning_error(rows, posterior) < _MAX_BINNING_ERROR:
                    return problem, posterior
            if not observations.intervals.counts.size:  # Rounded values alone.
                if is_narrow and rows.counts.size > _MIN_IMPUTED_ROWS:
                    return self._solve_imputed(mesh)
                max_cells = _MAX_DENSE_ROUNDED_CELLS
        is_costly = settings.warp and incomplete_count > _MANY_INCOMPLETE_ROWS
        mesh = self._build_mesh(
            min_cells // 16,
            max_cells * min(settings.resolution, 2),
            0.75 if is_costly else 1.0,
        )
        return self._solve_on(
            mesh, *build_exact_likelihood(observations, mesh.grid, mesh.geometry.scale)
        )

    def solve_latent(self, latent: LatentRows) -> _Solution:
        """Search the models without a point mass, and then any with one."""
        settings = self.settings
        min_cells = _PAPER_CELLS // 16 if settings.warp is None else 0
        max_cells = (_MAX_LATENT_CELLS + min_cells) * min(settings.resolution, 2)
        is_costly = settings.warp and latent.counts.size > _MANY_INCOMPLETE_ROWS
        fineness = 0.75 if is_costly else 1.0
        mesh = self._build_mesh(min_cells, max_cells, fineness)
        if (factor := compute_supported_fineness(latent, mesh.grid.knots)) < 1:
            mesh = self._build_mesh(min_cells, max_cells, fineness * factor)
        likelihood, null_likelihood, log_constant = build_latent_likelihoods(
            latent, mesh.grid, mesh.geometry.scale
        )
        rows, geometry = self.observations.rows, mesh.geometry
        is_noisy = np.median(rows.noise) > _MIN_RELATIVE_NOISE * geometry.scale
        if latent.selection:
            rows = undo_selection(latent.selection, rows)
        problem = Problem(
            self.observations,
            *mesh,
            DenseSolver(likelihood),
            _bin_incomplete_rows(rows, mesh),
            hyperparameter_stride=2 if is_noisy and settings.uses_default_models else 1,
        )
        calibration = choose_calibration(settings, self.observations.size)
        if is_noisy and settings.uses_default_models:
            calibration = calibration._replace(
                occam_discount=_NOISY_DISCOUNT_FACTOR * calibration.occam_discount,
                sd_inflation=_NOISY_INFLATION * calibration.sd_inflation,
            )
        plain = replace(self.search(problem, log_constant), calibration=calibration)
        if null_likelihood is None or latent.null is None:
            return problem, plain
        null_problem = replace(problem, solver=DenseSolver(null_likelihood))
        conditional = self.search(null_problem, log_constant, smooth_only=True)
        conditional = integrate_null_mass(replace(conditional, calibration=calibration))
        return problem, NullPosterior.combine(plain, conditional, latent.null)

    def search(
        self, problem: Problem, log_constant: float, smooth_only: bool = False
    ) -> FieldPosterior:
        settings, size = self.settings, self.observations.size
        families = choose_families(problem, settings, self.log_reference)
        if smooth_only and settings.uses_default_models:
            families = select_smooth_families(families)
        is_tilted_reference = self.log_reference and settings.ell is None
        return FieldPosterior(
            grid=problem.grid,
            unit=problem.geometry.scale,
            extent=problem.geometry.extent,
            tail_scales=problem.geometry.tail_scales,
            size=size,
            solver=problem.solver,
            components=search_components(problem, families),
            log_constant=log_constant,
            min_occam=_MIN_REFERENCE_OCCAM if is_tilted_reference else -math.inf,
            uses_default_models=settings.uses_default_models,
            calibration=choose_calibration(settings, size),
        )

    def _build_mesh(
        self, min_cells: int, max_cells: float = math.inf, fineness: float = 1.0
    ) -> _Mesh:
        resolution = self.settings.resolution
        centers, geometry = choose_centers(
            self.mesh_observations,
            self.support,
            resolution * fineness,
            min_cells,
            max_cells=min(max_cells, (2 * min_cells + _MAX_CELLS) * resolution),
        )
        grid = Grid.through(centers, self.support)
        if self.log_reference:
            grid, geometry = refine_grid(
                self.log_reference, grid, geometry, self.observations
            )
        return _Mesh(grid, geometry)

    def _solve_on(
        self, mesh: _Mesh, likelihood: Likelihood, log_constant: float
    ) -> _Solution:
        counts = likelihood.counts
        if likelihood.rows is not None:
            counts = _bin_incomplete_rows(self.observations.rows, mesh)
        problem = Problem(self.observations, *mesh, create_solver(likelihood), counts)
        return problem, self.search(problem, log_constant)

    def _solve_binned(self, mesh: _Mesh) -> _Solution:
        """Treat each row as points that are spread evenly over it."""
        unit = mesh.geometry.scale
        return self._solve_on(
            mesh, *build_binned_likelihood(self.observations, mesh.grid, unit)
        )

    def _solve_imputed(self, mesh: _Mesh) -> _Solution:
        """Take two steps of EM, which spread each row as the last estimate does."""
        grid, unit = mesh.grid, mesh.geometry.scale
        likelihood, log_constant = build_exact_likelihood(self.observations, grid, unit)
        # A coarser grid cannot follow the staircase that even spreading leaves.
        problem, posterior = self._solve_binned(self._build_mesh(0, grid.cells / 2))
        for _ in range(2):
            logs = posterior.curve.logpdf(grid.centers)
            logs = np.maximum(logs, logs.max() - 300)  # Against underflow.
            counts = expand_likelihood(likelihood, logs).observed
            offset = compute_log_likelihood(likelihood, logs) - float(counts @ logs)
            imputed = Likelihood(likelihood.quadrature, counts)
            problem, posterior = self._solve_on(mesh, imputed, log_constant + offset)
        return problem, posterior


def _compute_binning_error(rows: Rows, posterior: FieldPosterior) -> float:
    """Return the chi-square that the curvature of the density within the rows causes.

    The curvature is measured over at least a cell, to miss the kinks at the centres.
    """
    grid, widths = posterior.grid, rows.upper - rows.lower
    midpoints = rows.lower + widths / 2
    period = grid.length if grid.periodic else None
    centers = grid.centers
    steps = np.maximum(
        widths, np.interp(midpoints, centers, grid.widths, period=period)
    )
    x = np.array([midpoints - steps, midpoints, midpoints + steps])
    logs = np.interp(x, centers, posterior.mean_log_density, period=period)
    left, center, right = np.exp(logs)
    curvatures = (left + right - 2 * center) / (left + right + center + 1e-300) / 4
    errors = curvatures * (widths / steps) ** 2
    if not grid.periodic:
        errors *= (x[0] >= grid.lower) & (x[2] <= grid.upper)
    return float(rows.counts @ errors**2)


def _bin_incomplete_rows(rows: Rows, mesh: _Mesh) -> Array:
    """Return a count at each centre, with open rows spread to the end of the data."""
    grid, extent = mesh.grid, mesh.geometry.extent
    lower, upper = rows.lower - rows.noise, rows.upper + rows.noise
    if grid.periodic:
        upper = np.minimum(upper, lower + grid.length)
    else:
        lower, upper = lower.clip(*extent), upper.clip(*extent)
    return bin_linearly(grid, lower, upper, rows.counts)
