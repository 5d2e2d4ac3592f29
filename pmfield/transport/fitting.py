"""Fit the constraints and the flow to the draws, and then to their log densities."""

from collections.abc import Mapping, Sequence
from itertools import islice, zip_longest
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from scipy.linalg import qr

from pmfield.data.effective_size import compute_autocorrelation_time
from pmfield.data.support import as_pair
from pmfield.kernels.compile import Array
from pmfield.transport.constraints import Constraint, Support, infer_constraint
from pmfield.transport.flow import AffineLayer, Flow, fit_flow
from pmfield.transport.refinement import refine_flow
from pmfield.transport.sampler_coordinates import Element, infer_sampler_coordinates
from pmfield.transport.terms import Indices
from pmfield.validation import raise_if_any

# In sds. A smaller residual makes an element a linear function of the others.
_RANK_TOLERANCE = 1e-4
# Larger errors in the log density come from free variables that are not selected.
_MAX_INITIAL_ERROR_VARIANCE = 3.0

type Bounds = Mapping[str, tuple[Any, Any]]
type Supports = Mapping[str, Sequence[Support | None]]  # One for each element.


class Transport(NamedTuple):
    """The map from standard normal coordinates to the variables."""

    constraints: dict[str, Constraint]
    flow: Flow  # It gives the unconstrained elements of the variables, concatenated.
    coordinate_count: int


class SamplerRecord(NamedTuple):
    """What a trace holds beyond the draws."""

    log_densities: Array | None  # (chain, draw)
    constraints: dict[str, Constraint]  # Those that an earlier `create_prior` declared.


def fit_transport(
    variables: dict[str, xr.DataArray], bounds: Bounds, record: SamplerRecord
) -> Transport:
    """Fit variables of the shape (chain, draw, ...)."""
    if unknown := [key for key in bounds if key not in variables]:
        raise ValueError(f"bounds names {unknown}, which are not in {list(variables)}.")
    chain_count = len(next(iter(variables.values())))
    draws = {k: np.concatenate(v.to_numpy(), dtype=float) for k, v in variables.items()}
    constraints = {
        key: _read_bounds(key, bounds[key], values)
        if key in bounds
        else _update_constraint(record.constraints.get(key), values, chain_count)
        for key, values in draws.items()
    }
    initial = fitted = _DrawFit(draws, constraints, chain_count)
    if record.log_densities is None:
        return initial.build_transport(initial.flow)

    supports, targets = fitted.convert_log_densities(record)
    if np.var(targets - fitted.log_densities) > _MAX_INITIAL_ERROR_VARIANCE:
        return initial.build_transport(initial.flow)
    revised = {
        key: infer_constraint(draws[key], chain_count, supports[key])
        for key, constraint in constraints.items()
        if key not in {*bounds, *record.constraints}
        and supports[key] != constraint.list_supports()
    }
    if any(
        c.list_supports() != constraints[k].list_supports() for k, c in revised.items()
    ):
        fitted = _DrawFit(draws, constraints | revised, chain_count)
        targets = fitted.convert_log_densities(record)[1]
    refined = refine_flow(fitted.flow, fitted.x, targets)
    if refined and fitted.is_consistent_with(refined):
        return fitted.build_transport(refined)
    return initial.build_transport(initial.flow)


class _DrawFit:
    """A flow that is fitted to the positions of the draws, under given constraints."""

    def __init__(
        self,
        draws: dict[str, Array],
        constraints: dict[str, Constraint],
        chain_count: int,
    ) -> None:
        self.constraints = constraints
        blocks = [constraints[key].unconstrain(values) for key, values in draws.items()]
        free = _concatenate_elements(blocks)
        self.reduction, self.x, kept = _reduce_to_full_rank(free)
        sizes = [constraint.lower.size for constraint in constraints.values()]
        self.flow = fit_flow(self.x, chain_count, np.repeat(sizes, sizes)[kept])
        self.log_densities = self.flow.logpdf(self.x)
        self.values, self.free = _concatenate_elements(list(draws.values())).T, free.T
        chains = self.free.reshape(len(self.free), chain_count, -1)
        self.sizes = [y.size / compute_autocorrelation_time(y) for y in chains]

    def build_transport(self, flow: Flow) -> Transport:
        layers = self.reduction, *flow.layers
        return Transport(self.constraints, Flow(layers), self.x.shape[1])

    def convert_log_densities(self, record: SamplerRecord) -> tuple[Supports, Array]:
        """Return the sampler's supports, and its log densities as those of `x`."""
        assert record.log_densities is not None
        log_densities = record.log_densities.ravel()
        recorded = {key: c.list_supports() for key, c in record.constraints.items()}
        pairs = [
            pair
            for key, constraint in self.constraints.items()
            for pair in zip_longest(constraint.list_supports(), recorded.get(key, ()))
        ]
        elements = [
            Element(values, free, *pair, size)
            for values, free, pair, size in zip(
                self.values, self.free, pairs, self.sizes, strict=True
            )
        ]
        errors = log_densities - self.log_densities
        supports, log_jacobians = infer_sampler_coordinates(elements, errors)
        remaining = iter(supports)
        return {
            key: list(islice(remaining, constraint.lower.size))
            for key, constraint in self.constraints.items()
        }, log_densities + log_jacobians

    def is_consistent_with(self, flow: Flow) -> bool:
        """Return whether the draws' evidence favours `flow`, taken as given."""
        size = np.mean(self.sizes)
        column_count = self.x.shape[1]
        # Schwarz's approximation, for the mean and the covariance of a normal.
        normal_occam = column_count * (column_count + 3) / 4 * np.log(size)
        loss = size * np.mean(self.log_densities - flow.logpdf(self.x))
        return bool(loss < self.flow.occam + normal_occam)


def _update_constraint(
    recorded: Constraint | None, draws: Array, chain_count: int
) -> Constraint:
    """Keep a recorded constraint, unless the draws show an edge that it lacks."""
    if recorded and recorded.is_ordered:
        return recorded
    return infer_constraint(
        draws, chain_count, recorded.list_supports() if recorded else ()
    )


def _concatenate_elements(arrays: list[Array]) -> Array:
    return np.hstack([array.reshape(len(array), -1) for array in arrays])


def _read_bounds(name: str, pair: tuple[Any, Any], draws: Array) -> Constraint:
    lower, upper = (
        np.broadcast_to(default if end is None else end, draws.shape[1:]).astype(float)
        for end, default in zip(as_pair(pair, "bounds"), (-np.inf, np.inf), strict=True)
    )
    is_outside = ~((lower <= draws) & (draws <= upper))
    raise_if_any(is_outside, f"draws of {name!r}", f"lie outside the bounds {pair}")
    return Constraint(lower, upper)


def _reduce_to_full_rank(free: Array) -> tuple[AffineLayer, Array, Indices]:
    """Return the map from independent standardised columns, their values and indices.

    The other columns are constants or linear functions of them, as in a simplex.
    """
    offset = free.mean(axis=0)
    sds = np.where(np.ptp(free, axis=0) > 0, free.std(axis=0), np.inf)
    standardized = (free - offset) / sds
    triangle, pivots = qr(standardized / np.sqrt(len(free)), mode="r", pivoting=True)
    kept = np.sort(pivots[np.abs(triangle.diagonal()) > _RANK_TOLERANCE])
    x = standardized[:, kept]
    return AffineLayer(offset, np.linalg.lstsq(x, free - offset)[0]), x, kept
