"""`FieldDensity` and `FieldCounts` on a pair of grids."""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.distribution import Continuous, _support_point
from pymc.distributions.shape_utils import rv_size_is_none
from pymc.logprob.abstract import _logprob
from pytensor.graph import Variable
from pytensor.tensor import TensorVariable

from pmfield.core.grid import Grid
from pmfield.data.containers import get_table_columns
from pmfield.data.points import read_points
from pmfield.kernels.compile import Array
from pmfield.kernels.density.likelihood import TINY
from pmfield.lattice.plane import Plane, as_plane, as_points
from pmfield.pymc.arguments import (
    as_tensor,
    can_broadcast,
    evaluate_counts,
    evaluate_if_known,
    require_non_negative,
    require_observable,
    require_total,
)
from pmfield.pymc.plane.variables import PlaneCountsRV, PlaneDensityRV
from pmfield.validation import require_finite


class PlaneDensity(Continuous):
    """`FieldDensity` on a pair of grids."""

    rv_type = PlaneDensityRV
    rv_op = PlaneDensityRV.rv_op

    def __new__(
        cls, name: str, phi: Any, grid: Any, *, observed: Any = None, **kwargs: Any
    ) -> Any:
        if get_table_columns(observed) is not None:
            encodings = [axis.calendar for axis in as_plane(grid).grids]
            observed = read_points(observed, None, encodings)
        if np.ma.isMaskedArray(observed) and "dims" not in kwargs:
            observed = as_points(observed)
        if (
            observed is not None
            and (points := evaluate_if_known(observed, "points")) is not None
        ):
            as_plane(grid).require_inside(points)
            observed = observed if isinstance(observed, Variable) else np.array(points)
        return super().__new__(cls, name, phi, grid, observed=observed, **kwargs)

    @classmethod
    def dist(  # type: ignore[override]
        cls, phi: Any, grid: Any, *, interpolate: bool = True, **kwargs: Any
    ) -> Any:
        _reject_options(
            kwargs, "base", "loc", "scale", "noise", "truncation", "weights"
        )
        plane = as_plane(grid)
        field = as_plane_field(phi, plane)
        return super().dist(
            [field], plane=plane, interpolate=bool(interpolate), **kwargs
        )


@_logprob.register(PlaneDensityRV)
def _logp(
    op: PlaneDensityRV, values: Any, rng: Any, size: Any, phi: Any, **_: Any
) -> Any:
    plane = op.plane
    points = pt.as_tensor(values[0]).astype("float64")
    logs = (
        -phi - pt.logsumexp(np.log(plane.area_fractions) - phi)
    ).ravel() - 2 * np.log(plane.length)
    (x_cells, in_x), (y_cells, in_y) = (
        _find_neighbours(grid, points[..., k], op.interpolate)
        for k, grid in enumerate(plane.grids)
    )
    corners = [(i * plane.shape[1] + j, u * v) for i, u in x_cells for j, v in y_cells]
    if op.interpolate:
        heights = pt.exp(logs)
        logp = pt.log(sum(weight * heights[cell] for cell, weight in corners) + TINY)
    else:
        logp = logs[corners[0][0]]
    return pt.switch(in_x & in_y, logp, -np.inf)


@_support_point.register(PlaneDensityRV)
def _get_support_point(
    op: PlaneDensityRV, rv: Any, rng: Any, size: Any, phi: Any
) -> Any:
    centre = np.array([grid.lower + grid.length / 2 for grid in op.plane.grids])
    return (
        pt.as_tensor(centre) if rv_size_is_none(size) else pt.full((*size, 2), centre)
    )


def _find_neighbours(
    grid: Grid, x: Any, interpolate: bool
) -> tuple[list[tuple[Any, Any]], Any]:
    """Return the (cell, weight) pairs that interpolate x, and whether x is inside."""
    knots = grid.knots if interpolate else grid.edges
    if grid.periodic:
        x = knots[0] + (x - knots[0]) % grid.length
    is_inside = ~pt.isnan(x) if grid.periodic else (x >= grid.lower) & (x <= grid.upper)
    cell = pt.searchsorted(knots[1:-1], x.ravel(), side="right").reshape(
        x.shape, ndim=x.ndim
    )
    if not interpolate:
        return [(cell, 1.0)], is_inside
    fraction = (
        (x - pt.constant(knots)[cell]) / pt.constant(np.diff(knots))[cell]
    ).clip(0, 1)
    return [(cell, 1 - fraction), ((cell + 1) % grid.cells, fraction)], is_inside


class PlaneCounts(pm.Poisson):
    """`FieldCounts` on a pair of grids: a log-Gaussian Cox process."""

    rv_op = PlaneCountsRV.create

    def __new__(
        cls,
        name: str,
        phi: Any,
        grid: Any,
        *,
        total: Any = None,
        observed: Any = None,
        **kwargs: Any,
    ) -> Any:
        plane = as_plane(grid)
        exposure = kwargs.get("exposure")
        if observed is not None:
            values = as_cell_counts(observed, plane, "counts", allow_batch=True)
            masses = compute_plane_masses(phi, plane, exposure)
            require_observable(values, exposure, "cells")
            observed = observed if isinstance(observed, Variable) else np.array(values)
            if total is None:
                kwargs["total_axes"] = -2, -1
                total = as_tensor(observed, "counts").sum(axis=(-2, -1)) / (
                    masses.sum(axis=(-2, -1)) + TINY
                )
        return super().__new__(
            cls, name, phi, grid, total=total, observed=observed, **kwargs
        )

    @classmethod
    def dist(  # type: ignore[override]
        cls, phi: Any, grid: Any, *, total: Any, exposure: Any = None, **kwargs: Any
    ) -> Any:
        _reject_options(kwargs, "edges")
        total = require_total(total)
        masses = compute_plane_masses(phi, as_plane(grid), exposure)
        return super().dist(total[..., None, None] * masses + TINY, **kwargs)


def compute_plane_masses(phi: Any, plane: Plane, exposure: Any) -> TensorVariable:
    masses = pt.special.softmax(
        np.log(plane.area_fractions) - as_plane_field(phi, plane), axis=None
    )
    if exposure is None:
        return masses
    shape = require_non_negative(exposure, "exposures")
    if not can_broadcast(shape, plane.shape):
        raise ValueError(
            f"Exposures of the shape {shape} do not fit {plane.shape} cells."
        )
    return masses * as_tensor(exposure, "exposure")


def _reject_options(kwargs: dict[str, Any], *names: str) -> None:
    if unsupported := [name for name in names if kwargs.pop(name, None) is not None]:
        raise ValueError(
            f"{' and '.join(unsupported)} cannot be used with a pair of grids."
        )


def as_plane_field(phi: Any, plane: Plane) -> TensorVariable:
    field = as_tensor(phi, "phi")
    values = evaluate_if_known(phi, "phi")
    shape = field.type.shape if values is None else values.shape
    if len(shape) != 2 or any(
        a not in (None, b) for a, b in zip(shape, plane.shape, strict=True)
    ):
        raise ValueError(
            f"phi must have the shape {plane.shape}, one value per cell, not {shape}."
        )
    if values is not None:
        require_finite(values, "values of phi")
    return pt.specify_shape(field, plane.shape)


def as_cell_counts(counts: Any, plane: Plane, name: str, allow_batch: bool) -> Array:
    values = evaluate_counts(counts, name)
    if (values.shape[-2:] if allow_batch else values.shape) != plane.shape:
        raise ValueError(
            f"{name} must have the shape {plane.shape}, not {values.shape}. "
            "For raw points, use np.histogram2d with the grids' edges."
        )
    return values
