"""Search families of models for the components that carry posterior weight."""

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import accumulate
from operator import attrgetter
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from pmfield.core.prior import build_cauchy_grid, round_size, thin_grid
from pmfield.inference.chain_solver import ChainSolver
from pmfield.inference.convergence import ConvergenceError, warn_not_converged
from pmfield.inference.solver import Model
from pmfield.kernels.compile import Array
from pmfield.kernels.density.families import MIXTURE
from pmfield.kernels.field.prior import Prior
from pmfield.kernels.search.candidates import Cells, build_prior
from pmfield.kernels.search.families import (
    BREAKS,
    Families,
    search_families,
    search_with_chain_solver,
)
from pmfield.kernels.search.packing import pack_scans
from pmfield.kernels.search.scans import (
    BestComponent,
    HyperparameterGrid,
    ScanPlan,
    compute_log_histogram,
    find_best_component,
    plan_scan,
)
from pmfield.univariate.components import Component, Components, stack_components
from pmfield.univariate.problem import Problem

# Of the first guess, beyond the data. It saves a third of the first model's steps.
_TAIL_CURVATURE = 0.5


class SearchState(NamedTuple):
    """The components so far."""

    best: BestComponent
    components: tuple[Component, ...] = ()


class FamilySpec(NamedTuple):
    """A standard family for one problem. Each kind reads only its own fields."""

    kind: int  # FLAT, BREAKS, or a distribution of `fit_family`.
    # (3, G): those of `fit_family` or, if FLAT, the log base and the steps of the axis.
    coordinates: Array
    hyperprior_center: float  # Of the Cauchy prior on the log prior variance.
    name: str
    unit: float = math.nan  # See `Model`.
    order: int = 1
    # The normal prior of a base's parameters: a row of means, and then the precision.
    parameter_prior: Array = np.zeros((4, 3))
    break_prior: tuple[float, float] = 0.0, 0.0  # See `BreakPrior`.
    min_sd: float = 0.0  # Of the normals of a mixture.


class StandardFamily:
    """A kind of model that the compiled search can propose."""

    @abstractmethod
    def is_applicable(self, problem: Problem) -> bool:
        """Return whether the family suits the support and the kind of data."""

    @abstractmethod
    def build_spec(self, problem: Problem) -> FamilySpec: ...


class CustomFamily(Protocol):
    """A kind of model that an option asks for, with its own priors."""

    def add_components(
        self, problem: Problem, state: SearchState, log_prior: float
    ) -> SearchState:
        """Return `state` with this family's components, which share `log_prior`."""


type Family = StandardFamily | CustomFamily


def search_components(problem: Problem, families: Mapping[Family, float]) -> Components:
    """Solve the custom and then the standard families, each in order.

    Their prior weights are scaled to sum to 1.
    """
    likelihood, cells = problem.solver.likelihood, problem.cells
    # The values behind censored or noisy rows may lie beyond their binned counts.
    curvature = _TAIL_CURVATURE if likelihood.rows is None else 0.0
    histogram = compute_log_histogram(
        likelihood.quadrature, cells.counts, cells.widths, curvature
    )
    state, total_weight = SearchState(BestComponent(histogram)), sum(families.values())
    specs, log_priors = [], []
    for family, weight in families.items():
        log_prior = math.log(weight / total_weight)
        if isinstance(family, StandardFamily):
            specs.append(family.build_spec(problem))
            log_priors.append(log_prior)
        else:
            state = family.add_components(problem, state, log_prior)
    best, components = state.best, None
    if specs:
        best, components = _search_standard_families(problem, best, specs, log_priors)
    if state.components:
        components = stack_components([*state.components, *(components or ())])
    if components is None or best.log_weight == -math.inf:
        raise ConvergenceError(
            "Newton's method did not converge for any model of these data. "
            "If you fixed order, ell or warp, leave them free."
        )
    if best.is_beside_failure:
        name = max(components, key=attrgetter("log_weight")).model.name
        warn_not_converged(
            f"Newton's method did not converge for {name!r} "
            "just beyond its best ell, so the estimate may be too smooth or too rough."
        )
    return components


def add_model(
    problem: Problem,
    state: SearchState,
    model: Model,
    grid: HyperparameterGrid,
    log_prior: float,
    start: float = -math.inf,
    continue_while_misfit: bool = False,
) -> SearchState:
    """Return `state` with the model solved wherever on `grid` it carries weight.

    The scan begins at the log prior variance `start`.
    """
    plan = plan_scan(grid, log_prior, start, continue_while_misfit, state.best)
    indices, table = problem.solver.scan(model, plan)
    if not indices:
        return state
    scan_best = find_best_component(grid, log_prior, indices.start, table)
    variances, log_priors = grid.log_prior_variances, log_prior + grid.log_priors
    added = [
        Component(model, variances[k], log_priors[k], row[0], row[1], row[2:])
        for k, row in zip(indices, table, strict=True)
    ]
    best = max(state.best, scan_best, key=attrgetter("log_weight"))
    return SearchState(best, (*state.components, *added))


def _search_standard_families(
    problem: Problem,
    best: BestComponent,
    specs: list[FamilySpec],
    log_priors: list[float],
) -> tuple[BestComponent, Components]:
    solver, families = problem.solver, _stack_families(problem, specs, log_priors)
    arguments = solver.likelihood, problem.cells, families, best

    def scan(_: Any, prior: Prior, base: Array, plan: ScanPlan) -> tuple[int, Array]:
        indices, table = solver.scan(Model("", prior, base), plan)
        return indices.start, table

    if isinstance(solver, ChainSolver):
        packed, best = search_with_chain_solver(*arguments)
    else:
        scans, best = search_families(scan, *arguments)
        packed = pack_scans(scans, families.grids, problem.grid.cells)
    models = _PackedModels(packed.labels.tolist(), packed.arrays, specs, problem.cells)
    orders = [specs[label[0]].order for label in models.labels]
    return best, Components(models, orders, *packed[2:])


def _stack_families(
    problem: Problem, specs: list[FamilySpec], log_priors: list[float]
) -> Families:
    columns: Any = FamilySpec(*zip(*specs, strict=True))  # type: ignore[arg-type]
    constants = _convert_columns(
        columns.kind,
        columns.order,
        tuple(map(math.isfinite, columns.unit)),
        columns.break_prior,
        tuple(log_priors),
    )
    size, stride = round_size(problem.size), problem.hyperparameter_stride
    return Families._make(
        [
            *map(
                np.array, (columns.coordinates, columns.parameter_prior, columns.min_sd)
            ),
            *constants,
            *_stack_grids(size, columns.order, columns.hyperprior_center, stride),
        ]
    )


@cache
def _convert_columns(*columns: tuple[Any, ...]) -> list[NDArray[Any]]:
    """Convert columns that many fits share to arrays."""
    return list(map(np.array, columns))


@cache
def _stack_grids(
    size: float, orders: tuple[int, ...], centers: tuple[float, ...], stride: int
) -> tuple[HyperparameterGrid, NDArray[np.int64]]:
    """Return the families' grids, one after another, and where each one starts."""
    grids = [
        thin_grid(build_cauchy_grid(size, order, center), stride)
        for order, center in zip(orders, centers, strict=True)
    ]
    return (
        HyperparameterGrid(*map(np.concatenate, zip(*grids, strict=True))),
        np.array([0, *accumulate(grid.log_priors.size for grid in grids)]),
    )


@dataclass(eq=False)
class _PackedModels(Sequence[Model]):
    """The models of `PackedScans`. Each is created on first use, and most never are."""

    labels: list[list[int]]
    arrays: Array
    specs: list[FamilySpec]
    cells: Cells
    _created: dict[int, Model] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: Any) -> Any:
        if index in self._created:
            return self._created[index]
        return self._created.setdefault(index, self._create_model(*self.labels[index]))

    def _create_model(
        self,
        family_index: int,
        base_family_index: int,
        count: int,
        has_equal_sds: int,
        size: int,
        start: int,
    ) -> Model:
        spec, base = self.specs[family_index], self.specs[base_family_index]
        name = spec.name
        if spec.kind == BREAKS:
            name = f"{base.name}, {count} {name}{'s' * (count > 1)}"
        elif spec.kind == MIXTURE:
            name = f"{count} {'equal ' * has_equal_sds}{name}"
        stop = start + (3 + size) * self.cells.counts.size
        rows = self.arrays[start:stop].reshape(3 + size, -1)
        precision = self.arrays[stop : stop + size * size].reshape(size, size)
        prior = build_prior(self.cells, rows[1], spec.order)
        prior = prior._replace(extra_variance=rows[2])
        return Model(name, prior, rows[0], base.unit, False, rows[3:], precision)
