"""A continuous density through the lattice's values at the cell centres.

Its logarithm is linear on each half cell, so counts and mean positions are sufficient
statistics. The height at each edge gives the interval between two centres the area of a
trapezium, so the total is the lattice's own sum: exactly 1.

The 2 G + 1 knots are edge 0, centre 0, edge 1, ..., edge G, and their heights are logs
of the density times the grid's length. An open grid is flat in its outer half cells.
The fields need not be normalised.
"""

import numpy as np

from pmfield.kernels.compile import Array, kernel
from pmfield.kernels.pymc.lattice import (
    count_rows,
    get_cell_count,
    get_cell_fractions,
    normalise_field,
    require_shape,
)
from pmfield.kernels.vector import assign, dot, sum_values

# The Taylor series of `_solve_edge_height` in powers of d^2, highest first.
_EDGE_SERIES = (
    -3.1993724102527244e-05,
    8.438597629980874e-05,
    -0.0002246619281755213,
    0.0006053290066113292,
    -0.0016570933067091374,
    112441379 / 24249456000,
    -82043 / 6123600,
    2773 / 68040,
    -37 / 270,
    2 / 3,
)
_SERIES_LIMIT = 0.35  # Up to this |d|, the series is exact to rounding error.


@kernel
def compute_mean_exp(x: float) -> tuple[float, float]:
    """The mean of exp over [0, x], and its derivative."""
    if abs(x) < 1e-4:
        return 1 + x * (0.5 + x * (1 / 6 + x / 24)), 0.5 + x * (1 / 3 + x / 8)
    growth = np.expm1(x)
    return growth / x, (growth + 1 - growth / x) / x


@kernel
def _solve_edge_height(d: float) -> tuple[float, float]:
    """The log height of the edge between centres at d > 0 and -d, and its slope."""
    lower_density = np.exp(-2 * d)
    x = d * d / np.sqrt(2.25 + d * d) - d
    for _ in range(20):  # Newton's method. The area is convex in x = height - d.
        upper_area, upper_slope = compute_mean_exp(x)
        lower_area, lower_slope = compute_mean_exp(-x - 2 * d)
        edge = 1 + x * upper_area
        area_slope = upper_slope + edge * (lower_area - lower_slope)
        step = (upper_area + edge * lower_area - 1 - lower_density) / area_slope
        x -= step
        if not abs(step) > 1e-9:
            break
    return x + d, 1 + 2 * (edge * lower_slope - lower_density) / area_slope


@kernel
def _fill_heights(
    layout: Array, field: Array, edge_mask: Array, heights: Array
) -> Array:
    """Fill `heights`. That of an edge is exact only where `edge_mask` is not 0.

    Returns (2, G + 1): the cells' masses, and the derivative of each edge's height in
    that of the centre to its right.
    """
    cells = field.size
    periodic = layout[1] > 0
    padded, result = np.empty(cells + 2), np.empty((2, cells + 1))
    assign(padded[1:-1], field)
    assign(result[0, :cells], normalise_field(padded[1:-1], get_cell_fractions(layout)))
    padded[0] = padded[cells if periodic else 1]
    padded[-1] = padded[1 if periodic else cells]
    for i in range(cells + 1):
        d = 0.5 * (padded[i] - padded[i + 1])
        offset = 0.0
        slope = 0.0
        if edge_mask[2 * i] != 0 and abs(d) > _SERIES_LIMIT:
            offset, slope = _solve_edge_height(abs(d))
            slope *= np.sign(d)
        elif edge_mask[2 * i] != 0:
            for k in range(10):
                offset = offset * (d * d) + _EDGE_SERIES[k]
                slope = slope * (d * d) + 2 * (10 - k) * _EDGE_SERIES[k]
            offset, slope = offset * d * d, slope * d
        heights[2 * i] = offset - 0.5 * (padded[i] + padded[i + 1])
        result[1, i] = 0.5 + 0.5 * slope
    for i in range(cells):
        heights[2 * i + 1] = -padded[i + 1]
    return result


@kernel
def _pull_back_heights(
    layout: Array, slopes: Array, heights_grad: Array, field_grad: Array
) -> None:
    """Fill `field_grad` from `heights_grad`. `_fill_heights` returns `slopes`."""
    masses = slopes[0]
    right_weights = slopes[1]
    periodic = layout[1] > 0
    total_grad = sum_values(heights_grad)
    for i in range(field_grad.size):
        edges_grad = (
            right_weights[i] * heights_grad[2 * i]
            + (1 - right_weights[i + 1]) * heights_grad[2 * i + 2]
        )
        field_grad[i] = total_grad * masses[i] - heights_grad[2 * i + 1] - edges_grad
    field_grad[-1 if periodic else 0] -= (1 - right_weights[0]) * heights_grad[0]
    field_grad[0 if periodic else -1] -= right_weights[-1] * heights_grad[-1]


@kernel
def compute_knot_heights(layout: Array, fields: Array, heights: Array) -> None:
    cells = get_cell_count(layout)
    rows = count_rows(fields, cells)
    all_edges = np.ones(2 * cells + 1)
    require_shape(heights.size == rows * all_edges.size)
    for row in range(rows):
        row_heights = heights[row * all_edges.size :]
        _fill_heights(layout, fields[row * cells :][:cells], all_edges, row_heights)


@kernel
def pull_back_knot_heights(
    layout: Array, fields: Array, heights_grad: Array, fields_grad: Array
) -> None:
    cells = get_cell_count(layout)
    rows = count_rows(fields, cells)
    heights = np.empty(2 * cells + 1)
    require_shape(heights_grad.size == rows * heights.size)
    for row in range(rows):
        row_grad = heights_grad[row * heights.size :][: heights.size]
        slopes = _fill_heights(layout, fields[row * cells :][:cells], row_grad, heights)
        _pull_back_heights(layout, slopes, row_grad, fields_grad[row * cells :][:cells])


@kernel
def sum_weighted_heights(
    layout: Array,
    fields: Array,
    weights: Array,
    result: Array,
    fields_grad: Array,
    heights: Array,
) -> None:
    """The sum of the weights times the heights, and its gradients in both inputs.

    `weights` has a row for each of the first few fields. Edges of weight 0 are skipped,
    which matters when each observation has a field of its own.
    """
    cells = get_cell_count(layout)
    rows = count_rows(weights, 2 * cells + 1)
    knot_count = 2 * cells + 1
    require_shape(rows <= count_rows(fields, cells))
    for row in range(rows):
        row_weights, field = (
            weights[row * knot_count :][:knot_count],
            fields[row * cells :][:cells],
        )
        slopes = _fill_heights(layout, field, row_weights, heights[row * knot_count :])
        result[0] += dot(row_weights, heights[row * knot_count :])
        _pull_back_heights(
            layout, slopes, row_weights, fields_grad[row * cells :][:cells]
        )
