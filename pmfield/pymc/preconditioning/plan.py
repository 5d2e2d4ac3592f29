"""Choose the coordinates of every field and smoothness scale of a model."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
from pytensor.graph.replace import clone_replace
from pytensor.graph.traversal import ancestors
from pytensor.tensor import TensorVariable
from scipy.special import softmax

from pmfield.inference.convergence import ConvergenceError
from pmfield.kernels.compile import Array
from pmfield.kernels.pymc.preconditioner import pack_preconditioners
from pmfield.pymc.arguments import evaluate, evaluate_if_known
from pmfield.pymc.plane.preconditioning import build_prior_table, precondition_plane
from pmfield.pymc.plane.variables import PlaneFieldRV
from pmfield.pymc.preconditioning.dense import FieldResult, precondition_jointly
from pmfield.pymc.preconditioning.evidence import (
    EvidenceCurve,
    build_warp_table,
)
from pmfield.pymc.preconditioning.failures import (
    warn_poorly_preconditioned,
)
from pmfield.pymc.preconditioning.graph import ModelGraph
from pmfield.pymc.preconditioning.latent_sites import FLAT_SITES, fit_latent_sites
from pmfield.pymc.preconditioning.likelihood import ModelLikelihood
from pmfield.pymc.preconditioning.sites import precondition_counts
from pmfield.pymc.variables import (
    FieldPriorRV,
    SmoothnessScaleRV,
    get_lattice,
    get_scale_cutoff,
    select_free_rvs,
)

# The joint approximation is dense, so its cost limits the cells in a field and in all.
_MAX_FIELD_CELLS = 512
_MAX_TOTAL_CELLS = 2560


class Conditions(NamedTuple):
    """The names of the variables whose values a transform conditions on."""

    later_fields: tuple[str, ...] = ()  # It reads their mean log ell.
    parameters: tuple[str, ...] = ()
    earlier_fields: tuple[str, ...] = ()


@dataclass(frozen=True)
class Plan:
    table: Array
    conditions: Conditions = Conditions()  # noqa: RUF009

    def __eq__(self, other: Any) -> bool:
        is_same_table = np.array_equal(self.table, other.table)
        return is_same_table and self.conditions == other.conditions


@np.errstate(all="ignore")
def plan_coordinates(model: pm.Model) -> dict[TensorVariable, Plan]:
    graph = ModelGraph(model)
    plans = dict.fromkeys(graph.latents, Plan(FLAT_SITES))
    sites = {}
    try:
        sites = fit_latent_sites(graph) if graph.latents else {}
    except ConvergenceError as error:
        _warn_of_default_coordinates(error, graph.latents)
    for rv, (table, parameters, *_) in sites.items():
        plans[rv] = Plan(table, Conditions(parameters=_get_names(parameters)))
    curves: dict[TensorVariable, list[EvidenceCurve]] = {}
    for rv in select_free_rvs(model, PlaneFieldRV):
        try:
            table, parameters, curves[rv] = precondition_plane(
                graph, rv, _evaluate_guide(rv, model)
            )
        except ConvergenceError as error:
            _warn_of_default_coordinates(error, [rv])
            table, parameters = build_prior_table(rv.owner.op.plane), []
        plans[rv] = Plan(table, Conditions(parameters=_get_names(parameters)))
    if select_free_rvs(model, FieldPriorRV):
        likelihood = ModelLikelihood(graph, sites)
        results = _precondition_fields(likelihood, model)
        for index, rv in enumerate(likelihood.fields):
            preconditioners, curves[rv] = results[rv]
            conditions = Conditions(
                _get_names(likelihood.get_later_fields(rv)),
                _get_names(likelihood.parameters),
                _get_names(likelihood.fields[:index]),
            )
            plans[rv] = Plan(pack_preconditioners(preconditioners), conditions)
    for ell in select_free_rvs(model, SmoothnessScaleRV):
        # The entries of a batch share one warp, so theirs is that of the prior.
        fields = [rv for rv in curves if rv.owner.inputs[-1] is ell and not ell.ndim]
        ell_curves = [curve for rv in fields for curve in curves[rv]]
        plans[ell] = Plan(build_warp_table(ell.owner.op.distribution, ell_curves))
    return plans


def _get_names(rvs: list[TensorVariable]) -> tuple[str, ...]:
    return tuple(str(rv.name) for rv in rvs)


def _precondition_fields(
    likelihood: ModelLikelihood, model: pm.Model
) -> dict[TensorVariable, FieldResult]:
    """Use the site form where the likelihood is that of counts, and else the dense."""
    grids = {rv: _get_log_variance_grid(rv) for rv in likelihood.fields}
    counts = {
        rv: np.nan_to_num(guide, posinf=0.0).clip(0)
        for rv in likelihood.fields
        if (guide := _evaluate_guide(rv, model)) is not None
    }
    unguided = [rv for rv in likelihood.fields if rv not in counts]
    results = {}
    try:
        indirect = []
        if unguided:
            estimates, is_exact = _estimate_counts(likelihood)
            counts = estimates | counts
            indirect = [rv for rv in unguided if not is_exact[rv]]
        if indirect and _is_small(likelihood):
            joint_results = precondition_jointly(likelihood, grids)
            results = {rv: joint_results[rv] for rv in indirect}
    except ConvergenceError as error:
        _warn_of_default_coordinates(error, unguided)

    for rv in likelihood.fields:
        if rv not in results:
            lattice = get_lattice(rv)
            cells = lattice.grid.cells
            rows = np.array(counts.get(rv, np.zeros(cells)), float).reshape(-1, cells)
            pairs = [
                precondition_counts(lattice, row, grids[rv], get_scale_cutoff(rv))
                for row in rows
            ]
            results[rv] = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
    return results


def _warn_of_default_coordinates(error: Exception, rvs: list[TensorVariable]) -> None:
    names = ", ".join(_get_names(rvs))
    warn_poorly_preconditioned(f"{error} Default coordinates are used for {names}.")


def _is_small(likelihood: ModelLikelihood) -> bool:
    max_cells = max(get_lattice(rv).grid.cells for rv in likelihood.fields)
    return max_cells <= _MAX_FIELD_CELLS and likelihood.start.size <= _MAX_TOTAL_CELLS


def _get_log_variance_grid(field: TensorVariable) -> Array:
    """Return the log variances to precondition for: one if ell is a known number."""
    lattice = get_lattice(field)
    ell = evaluate_if_known(field.owner.inputs[-1], "ell")
    if ell is None or np.ptp(ell) != 0:
        return lattice.log_variance_grid
    return np.array([lattice.compute_log_variance(ell.flat[0])])


def _evaluate_guide(field: TensorVariable, model: pm.Model) -> Array | None:
    """Return the `guide` counts. A copy of a model supplies its own `pm.Data`."""
    if (guide := field.owner.op.guide) is None:
        return None
    data = {x: model[x.name] for x in ancestors([guide]) if x.name in model.named_vars}
    return evaluate(clone_replace(guide, data, rebuild_strict=False))


def _estimate_counts(
    likelihood: ModelLikelihood,
) -> tuple[dict[TensorVariable, Array], dict[TensorVariable, bool]]:
    """Return the counts that best explain each field's gradient, and if they are exact.

    For counts n with the total N, the gradient is N masses - n. Its change between the
    initial point and a random one gives N, and tests that form.
    """
    start = likelihood.start
    perturbed = start + 0.1 * np.random.default_rng(0).normal(size=start.size)
    gradient = likelihood.evaluate(start)[1]
    changes = likelihood.evaluate(perturbed)[1] - gradient
    if np.isnan(gradient).any():
        raise ConvergenceError(
            "The log likelihood or its gradient is not finite at the initial point."
        )
    counts, is_exact = {}, {}
    for rv in likelihood.fields:
        fractions = get_lattice(rv).cell_fractions
        change = likelihood.get_rows(changes, rv)
        log_masses = np.log(fractions) - likelihood.get_rows(perturbed, rv)
        mass_change = softmax(log_masses, axis=1) - fractions
        totals = (change * mass_change).sum(axis=1) / (mass_change**2).sum(axis=1)
        flat_counts = totals[:, None] * fractions
        estimate = flat_counts - likelihood.get_rows(gradient, rv)
        # Both thresholds are far above the rounding error of the gradient.
        counts[rv] = np.where(estimate > 1e-6 * flat_counts, estimate, 0.0)
        residual = np.linalg.norm(change - totals[:, None] * mass_change)
        is_exact[rv] = residual <= 1e-4 * np.linalg.norm(change)
    return counts, is_exact
