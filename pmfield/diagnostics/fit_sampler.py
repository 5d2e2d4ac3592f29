"""NUTS on the models of a fit, with the same priors and the same likelihood."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Self

import numpy as np
import pymc as pm
from nutpie.compiled_pyfunc import from_pyfunc
from scipy.interpolate import CubicSpline
from scipy.special import softmax

from pmfield.core.density import Density
from pmfield.core.prior import HyperparameterGrid
from pmfield.diagnostics.agreement import (
    ATTEMPTS,
    CHAIN_COUNT,
    MAX_RETRY_STEPS,
    Diagnostics,
    NutsDraws,
    NutsReference,
)
from pmfield.inference.solver import Model, ScanPlan, Solver
from pmfield.kernels.compile import Array
from pmfield.kernels.density.likelihood import Likelihood
from pmfield.kernels.field.prior import Prior
from pmfield.kernels.pymc.fitted_likelihood import (
    pack_likelihood,
)
from pmfield.kernels.pymc.model_posterior import (
    ModelPosterior,
    WhitenedBase,
    evaluate_posterior,
)
from pmfield.kernels.pymc.preconditioner import (
    pack_preconditioners,
    unpack_preconditioner,
)
from pmfield.pymc import FieldPrior, ops
from pmfield.pymc.lattice import Lattice
from pmfield.pymc.preconditioning.plan import plan_coordinates
from pmfield.univariate.components import Component
from pmfield.univariate.posterior import FieldPosterior

_MAX_RECORDED_CELLS = 512  # On a finer grid, evenly spaced cells represent the rest.
_MAX_LOG_ODDS = 12.0  # Components this far below a model's best are out of its range.
_REFINEMENT = 3  # Of the grid of log variances, for incomplete data.
_TUNING_DRAW_COUNT = 100  # The coordinates are already whitened.
# More copies of a rare draw would look like a chain that does not mix.
_MAX_COPIES = 3.0


@dataclass(frozen=True)
class VarianceScan:
    """One model's components at increasing log prior variances, made continuous."""

    components: list[Component]

    @classmethod
    def from_model(cls, posterior: FieldPosterior, model: Model) -> Self:
        components = [c for c in posterior.components if c.model is model]
        components.sort(key=lambda component: component.log_prior_variance)
        log_weights = np.array([component.log_weight for component in components])
        is_probable = log_weights > log_weights.max() - _MAX_LOG_ODDS
        first, last = np.flatnonzero(is_probable)[[0, -1]]
        scan = cls(components[max(first - 1, 0) : last + 2])
        is_incomplete = posterior.solver.likelihood.rows is not None
        return (
            scan._refine(posterior.solver) if scan.is_free and is_incomplete else scan
        )

    def _refine(self, solver: Solver) -> Self:
        """Solve between the nodes too, where a spline can miss a narrow posterior."""
        nodes, best = self.log_variances, self.best_component
        points = np.linspace(nodes[0], nodes[-1], _REFINEMENT * (nodes.size - 1) + 1)
        grid = HyperparameterGrid(points, np.interp(points, nodes, self.log_priors))
        start = int(np.abs(points - best.log_prior_variance).argmin())
        plan = ScanPlan(
            grid, start, best.log_density.copy(), -math.inf, _MAX_LOG_ODDS, False
        )
        components = [
            Component(
                self.model, points[k], grid.log_priors[k], row[0], row[1], row[2:]
            )
            for k, row in zip(*solver.scan(self.model, plan), strict=True)
        ]
        return type(self)(components) if len(components) > 1 else self

    @property
    def model(self) -> Model:
        return self.components[0].model

    @property
    def is_free(self) -> bool:
        return len(self.components) > 1

    @property
    def best_component(self) -> Component:
        return max(self.components, key=lambda component: component.log_weight)

    @cached_property
    def log_variances(self) -> Array:
        return np.array([component.log_prior_variance for component in self.components])

    @cached_property
    def log_priors(self) -> Array:
        return np.array([component.log_prior for component in self.components])

    @cached_property
    def posterior(self) -> Density:
        """That of the log variance, from a spline through the fit's evidences."""
        nodes = self.log_variances
        log_evidences = [c.penalized_log_likelihood - c.occam for c in self.components]
        points = np.linspace(nodes[0], nodes[-1], 20 * nodes.size)
        logs = np.interp(points, nodes, self.log_priors)
        logs += CubicSpline(nodes, log_evidences)(points)
        return Density(points, logs, np.zeros(2))

    def resample(self, chain: NutsDraws) -> NutsDraws:
        """Repeat or skip draws, in order, until their log variances are `posterior`."""
        log_variances = np.asarray(chain.ell)
        chain_count, draw_count = log_variances.shape
        nearest = self._find_nearest_nodes(log_variances)
        cdf = self.posterior.cdf(self._midpoints)
        expected_counts = log_variances.size * np.diff(cdf, prepend=0.0, append=1.0)
        copies = expected_counts[nearest] / np.bincount(nearest.ravel())[nearest]
        cumulative = copies.clip(max=_MAX_COPIES).cumsum(axis=1)
        quantiles = (np.arange(draw_count) + 0.5) / draw_count
        draws = [np.searchsorted(row / row[-1], quantiles) for row in cumulative]
        index = np.arange(chain_count)[:, None], np.array(draws)
        return replace(chain, mass=chain.mass[index], ell=log_variances[index])

    def reweight_components(self, chain: NutsDraws, total: float) -> list[Component]:
        """Weight the components by `chain`, so that only their shapes are judged."""
        nearest = self._find_nearest_nodes(np.asarray(chain.ell)).ravel()
        counts = np.bincount(nearest, minlength=len(self.components))
        log_weights = np.log((total * counts / nearest.size).clip(1e-300))
        return [
            component._replace(log_prior=x, penalized_log_likelihood=0.0, occam=0.0)
            for component, x in zip(self.components, log_weights, strict=True)
        ]

    @property
    def _midpoints(self) -> Array:
        return (self.log_variances[1:] + self.log_variances[:-1]) / 2

    def _find_nearest_nodes(self, log_variances: Array) -> np.ndarray:
        return np.searchsorted(self._midpoints, log_variances)


@dataclass(frozen=True, kw_only=True)
class _ScanLattice(Lattice):
    """The prior of a fit's model, which may have a transformed axis and a base."""

    scan: VarianceScan

    @cached_property
    def prior(self) -> Prior:
        return self.scan.model.prior

    @cached_property
    def cell_fractions(self) -> Array:
        return softmax(self.scan.model.log_base + np.log(self.grid.widths)).clip(1e-200)

    @cached_property
    def hyperprior(self) -> tuple[float, float]:
        first, last = self.scan.log_variances[[0, -1]]
        return (first + last) / 2, max((last - first) / 4, 1.0)


class FitSampler:
    """Runs NUTS on the models of a fit."""

    def __init__(self, posterior: FieldPosterior, draw_count: int) -> None:
        self.posterior = posterior
        self.draw_count = draw_count  # In each chain, over all the models.
        stride = 1 + (posterior.grid.cells - 1) // _MAX_RECORDED_CELLS
        self.recorded_cells = slice(None, None, stride)

    def sample(
        self,
        scan: VarianceScan,
        weight: float,
        rng: np.random.Generator,
        *,
        fix_base: bool = False,
        attempts: int = len(ATTEMPTS),
    ) -> tuple[NutsDraws, bool]:
        """Draw a model's share of the draws, and say if the chain can be used.

        The `ell` of the chain is the log variance.
        """
        posterior, cells = self.posterior, self.recorded_cells
        target = build_model_posterior(posterior, scan, fix_base)
        dimension = len(target.base.root) + posterior.grid.cells
        widths = posterior.grid.widths[cells] / posterior.unit

        # A draw is a point of the last trajectory, so it needs no new evaluation.
        @lru_cache(maxsize=CHAIN_COUNT * MAX_RETRY_STEPS)
        def evaluate_point(buffer: bytes) -> tuple[float, Array, float, Array]:
            return evaluate_posterior(target, np.frombuffer(buffer).copy())

        def expand_draw(point: Array) -> dict[str, Array]:
            *_, log_variance, logs = evaluate_point(point.tobytes())
            if posterior.design_effects is not None:
                logs = logs.copy()
                posterior.normalise(logs[None])
            return {"ell": np.array(log_variance), "mass": np.exp(logs[cells]) * widths}

        # Compiling a PyMC model would take several times as long as sampling it.
        model = from_pyfunc(
            dimension,
            lambda: lambda point: evaluate_point(point.tobytes())[:2],
            lambda *seeds: expand_draw,
            [np.dtype(np.float64)] * 2,
            [(), widths.shape],
            ["ell", "mass"],
            make_initial_point_fn=lambda seed: np.random.default_rng(seed).uniform(
                -1, 1, dimension
            ),
        )
        for target_accept, factor in ATTEMPTS[:attempts]:
            chain = NutsReference(model).sample(
                math.ceil(self.draw_count * weight) * factor,
                rng,
                attempts=1,
                tune=_TUNING_DRAW_COUNT,
                target_accept=target_accept,
            )
            is_usable = not _scale_diagnostics(chain.diagnostics, weight).failures
            steps = chain.trace["sample_stats"]["n_steps"].mean()
            if is_usable or steps > MAX_RETRY_STEPS:
                break
        return chain, is_usable


def _scale_diagnostics(diagnostics: Diagnostics, weight: float) -> Diagnostics:
    """Return those expected of all the draws, from those of the fraction `weight`."""
    return replace(
        diagnostics,
        rhat=1 + (diagnostics.rhat - 1) * weight,
        ess_bulk=diagnostics.ess_bulk / weight,
        ess_tail=diagnostics.ess_tail / weight,
    )


def build_model_posterior(
    posterior: FieldPosterior, scan: VarianceScan, fix_base: bool
) -> ModelPosterior:
    lattice = _ScanLattice(posterior.grid, scan.model.prior.order, scan=scan)
    base = _whiten_base(posterior, scan, fix_base)
    return ModelPosterior(
        pack_likelihood(posterior.solver.likelihood),
        base,
        lattice.layout,
        _plan_table(posterior.solver.likelihood, lattice, base),
        scan.log_variances,
        scan.log_priors,
        float(posterior.grid.length),
        2.0 * lattice.order - 1,
    )


def _plan_table(
    likelihood: Likelihood, lattice: _ScanLattice, base: WhitenedBase
) -> Array:
    """Return the preconditioner that `FieldPrior` would use. It affects only speed."""
    scan = lattice.scan
    is_direct = not len(base.root) and likelihood.rows is None
    with pm.Model(model=None) as model:
        fixed_ell = lattice.compute_ell(scan.log_variances[0])
        field = FieldPrior(
            "phi",
            pm.HalfFlat("ell") if scan.is_free else fixed_ell,
            lattice.order,
            grid=lattice.grid,
            guide=likelihood.counts if is_direct else None,
            _lattice=lattice,
        )
        logs = base.log_base - field
        if len(base.root):
            noise = pm.Flat("noise", shape=len(base.root))
            parameters = base.regression @ field + base.root @ noise
            pm.Potential("base", -((parameters - base.prior_mean) ** 2).sum() / 2)
            logs += parameters @ base.scores
        log_likelihood, *_ = ops.fitted_likelihood(pack_likelihood(likelihood), logs)
        pm.Potential("likelihood", log_likelihood)
    # The check sets its own target acceptance rate, so it needs no stretch.
    planned = unpack_preconditioner(
        plan_coordinates(model)[field].table, 0, lattice.grid.cells
    )
    return pack_preconditioners([planned._replace(stretch_factors=np.empty(0))])


def _whiten_base(
    posterior: FieldPosterior, scan: VarianceScan, fix_base: bool
) -> WhitenedBase:
    model = scan.model
    scores = np.empty((0, posterior.grid.cells))
    if len(model.precision) and not fix_base:
        root = np.linalg.cholesky(model.precision)
        scores = np.linalg.solve(root, model.tapered_scores)
    # As in the fit's draws, the prior is centred so that the mode does not move.
    weights = softmax([component.log_weight for component in scan.components])
    gradients = [posterior.build_target(c).prior_gradient for c in scan.components]
    prior_mean = scores @ (weights @ gradients)
    log_density = scan.best_component.log_density
    masses = softmax(log_density + np.log(posterior.grid.widths))
    centred_scores = scores - (scores @ masses)[:, None]
    cross_information = posterior.size * masses * centred_scores
    information = cross_information @ centred_scores.T
    covariance = np.linalg.inv(np.eye(len(scores)) + information)
    regression = covariance @ cross_information
    root = np.linalg.cholesky(covariance)
    arrays = model.log_base, scores, prior_mean, regression, root
    return WhitenedBase(*map(np.ascontiguousarray, arrays))
