"""A joint density on a fine mesh, and its highest-density regions as polygons."""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

from pmfield.bivariate.axes import Axis
from pmfield.bivariate.draws import evaluate_at_points
from pmfield.bivariate.inference import JointContents
from pmfield.core.plane_table import PlaneTable
from pmfield.kernels.compile import Array

_KNOT_PROBABILITIES = ndtr(np.linspace(-5, 5, 281))
_EVEN_KNOT_COUNT = 120  # They resolve the gaps between modes.
_MAX_RIDGE_KNOT_COUNT = 400
_LOG_DEPTH = 600.0  # Logs are clipped this far below their maximum, to stay finite.


class Region(NamedTuple):
    """A highest-density region, from `JointFit.region`."""

    level: float  # The density on its edge.
    area: float
    # Closed outlines, each (vertices, 2). Only that of a hole runs clockwise.
    polygons: list[Array]


def tabulate_density(contents: JointContents) -> PlaneTable:
    """Evaluate a fit whose columns are plain numbers."""
    axes = contents.axes.pair[:: -1 if contents.axes.is_swapped else 1]
    knots = [_choose_knots(axis) for axis in axes]
    points = np.stack(np.meshgrid(*knots, indexing="ij"), axis=-1)
    logs = evaluate_at_points(contents, contents.average.logpdf, points)
    logs = np.maximum(logs, logs.max() - _LOG_DEPTH)
    return PlaneTable(knots, logs, [axis.support for axis in axes])


def trace_region(table: PlaneTable, level: float) -> Region:
    from contourpy import contour_generator

    x, y = table.knots
    generator = contour_generator(x, y, table.logs.T, fill_type="OuterOffset")
    shapes: tuple = generator.filled(np.log(level), np.inf)
    polygons = [
        outline
        for vertices, offsets in zip(*shapes, strict=True)
        for outline in np.split(vertices, offsets[1:-1])
    ]
    # The shoelace formula, around a vertex so that a large offset costs no digits.
    centered = ((polygon - polygon[0]).T for polygon in polygons)
    area = sum(u[:-1] @ v[1:] - u[1:] @ v[:-1] for u, v in centered) / 2
    return Region(level, float(area), polygons)


def _choose_knots(axis: Axis) -> Array:
    density = axis.density
    even = np.linspace(*density.interval(0.9998), _EVEN_KNOT_COUNT)
    knots = np.r_[density.ppf(_KNOT_PROBABILITIES), even]
    if axis.is_rank_based:  # The density has the column's own ridges.
        stride = density.knots.size // _MAX_RIDGE_KNOT_COUNT + 1
        knots = np.r_[knots, density.knots[::stride]]
    knots = np.unique(np.r_[axis.unstandardize(knots), axis.support[:2]])
    return knots[np.isfinite(knots)]
