"""Moments of the points in each cell of a rectangular mesh."""

import numpy as np
from numpy.typing import NDArray

from pmfield.kernels.compile import Array, kernel

MOMENT_COUNT = 7  # The row count, then the weighted sums of 1, x, y, x², xy and y².
_BUCKET_COUNT = 8192


@kernel
def _find_bucket(value: float) -> int:
    """Map a standardised value to an index, by a function that never decreases."""
    return int((1 + value / (2 + abs(value))) * (_BUCKET_COUNT // 2 - 1))


@kernel
def build_cell_lookup(edges: Array) -> NDArray[np.int16]:
    """Return the lowest cell that overlaps each bucket, for each axis."""
    lookup = np.zeros((2, _BUCKET_COUNT), np.int16)
    for axis in range(2):
        last_cell = edges.shape[1] - 2
        for cell in range(1, last_cell + 1):
            stop = _find_bucket(edges[axis, cell + 1]) + 1
            stop = _BUCKET_COUNT if cell == last_cell else stop
            for bucket in range(_find_bucket(edges[axis, cell]) + 1, stop):
                lookup[axis, bucket] = cell
    return lookup


@kernel
def add_cell_moments(
    moments: Array,
    edges: Array,
    lookup: NDArray[np.int16],
    points: Array,
    weights: Array,
) -> None:
    """Add points (2, n) to `moments` (G, G, 7), on a mesh with `edges` (2, G + 1).

    `lookup` is from `build_cell_lookup`. Each point is measured from its cell's lower
    corner, so that narrow cells far from the origin keep their precision.
    """
    x_edges, y_edges = edges[0], edges[1]
    last_cell = edges.shape[1] - 2
    for n in range(weights.size):
        i = lookup[0, _find_bucket(points[0, n])]
        j = lookup[1, _find_bucket(points[1, n])]
        while i < last_cell and x_edges[i + 1] <= points[0, n]:
            i += 1
        while j < last_cell and y_edges[j + 1] <= points[1, n]:
            j += 1
        x, y = points[0, n] - x_edges[i], points[1, n] - y_edges[j]
        w = weights[n]
        moments[i, j, 0] += w > 0
        moments[i, j, 1] += w
        moments[i, j, 2] += w * x
        moments[i, j, 3] += w * y
        moments[i, j, 4] += w * x * x
        moments[i, j, 5] += w * x * y
        moments[i, j, 6] += w * y * y
