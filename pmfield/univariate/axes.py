"""The transformed axes t(x) along which a field can be smooth."""

from enum import StrEnum
from functools import reduce
from typing import NamedTuple

import numpy as np

from pmfield.core.grid import Grid
from pmfield.core.meshing import DataGeometry
from pmfield.core.transforms import Transform
from pmfield.kernels.compile import Array

_MAX_BOUND_DISTANCE = 300.0  # In interquartile ranges. A farther bound shapes nothing.


class Warp(StrEnum):
    """A choice of axis. The logs are asinh transforms, which stay finite at a bound."""

    X = "x"
    ASINH = "asinh"  # Linear near the median, and logarithmic far from it.
    LOG = "log"  # Of the distance from a bound.
    LOGIT = "logit"  # Between two bounds.
    EDGE = "edge"  # The log of the distance from a bound that was not stated.


class Axis(NamedTuple):
    flat_field: Array  # (3, G): `log_base`, then `steps`, as the search takes them.
    coordinates: Array  # (3, G): log dt/dx, then t, as `fit_family` takes them.
    unit: float  # The length in x of 1 in t, or NaN if that varies.

    @property
    def log_base(self) -> Array:
        """Flat in t. It decays far beyond the data on an unbounded side."""
        return self.flat_field[0]

    @property
    def steps(self) -> Array:
        """In t, which has mean 0 and variance 1 over the data."""
        return self.flat_field[1]


class NearBound(NamedTuple):
    """A bound near the data. Distances are in interquartile ranges."""

    distances: Array  # Of the knots from the bound.
    log_derivative: Array  # Of the log transform at the knots, up to a constant.


def find_near_bounds(grid: Grid, geometry: DataGeometry) -> list[NearBound]:
    return [
        NearBound(
            np.abs(grid.knots - transform.origin) / geometry.scale,
            np.log(transform.compute_derivative(grid.knots) * geometry.scale),
        )
        for transform in _list_bound_transforms(grid, geometry)
    ]


def find_unstated_bound(grid: Grid, geometry: DataGeometry) -> float | None:
    """Return the end that skewed data pile up against, unless a bound is there."""
    median = grid.knots.item(geometry.middle)
    distances = [abs(end - median) for end in geometry.extent]
    side = int(distances[1] < distances[0])
    near, far, end = distances[side], distances[1 - side], geometry.extent[side]
    is_skewed = 3 * near < far and near < 2 * geometry.scale
    is_stated = abs(grid.support[side] - end) < near / 4
    return end if is_skewed and not is_stated else None


def compute_warp_derivative(warp: Warp, grid: Grid, geometry: DataGeometry) -> Array:
    """Return dt/dx at the knots, up to a factor."""
    if warp is Warp.X:
        return np.ones(grid.knots.size)
    if warp is Warp.ASINH:
        transforms = [
            Transform("asinh", grid.knots[geometry.middle], geometry.scale / 2)
        ]
    elif warp is Warp.EDGE and (end := find_unstated_bound(grid, geometry)) is not None:
        cell_width = float(np.interp(end, grid.knots, grid.widths))
        transforms = [Transform("asinh", end, 3 * cell_width)]
    else:
        bound_count = 2 if warp is Warp.LOGIT else 1
        transforms = _list_bound_transforms(grid, geometry)[:bound_count]
        if len(transforms) < bound_count:
            raise ValueError(
                f'warp="{warp}" needs a bound near the data, and "logit" two.'
            )
    derivatives = (transform.compute_derivative(grid.knots) for transform in transforms)
    return geometry.scale * reduce(np.add, derivatives)


def _list_bound_transforms(grid: Grid, geometry: DataGeometry) -> list[Transform]:
    median, limit = grid.knots[geometry.middle], _MAX_BOUND_DISTANCE * geometry.scale
    return [
        Transform("asinh", bound, clearance)
        for bound, clearance in zip(grid.support[:2], geometry.clearance, strict=True)
        if abs(median - bound) < limit and not grid.periodic
    ]
