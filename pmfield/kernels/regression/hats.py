"""Integrate the hat functions of equally spaced knots on [0, 1]."""

import numpy as np

from pmfield.kernels.compile import Array, kernel

_MIN_WIDTH = 1e-7  # A narrower interval would lose digits, so it is a point.


@kernel
def integrate_hats(
    edges: Array, weights: Array, offsets: Array, cell_count: int
) -> Array:
    """Return the (rows, knots) integrals against each row's step function.

    That is `weights` between `edges`, plus its offset everywhere. Each row of the
    result is scaled to sum to 1.
    """
    result = np.empty((len(edges), cell_count + 1))
    for i in range(len(edges)):
        row, area, peak = result[i], 0.0, 0
        for k in range(row.size):
            row[k] = (offsets[i] + 1e-300) * (1.0 if 0 < k < cell_count else 0.5)
        for m in range(weights.shape[1]):
            area += weights[i, m] * (edges[i, m + 1] - edges[i, m])
            peak = m if weights[i, m] > weights[i, peak] else peak
        if area < _MIN_WIDTH * weights[i, peak]:
            position = edges[i, peak] * cell_count
            k = min(int(position), cell_count - 1)
            _add_mass(row, k, position - k, _MIN_WIDTH * cell_count)
        else:
            for m in range(weights.shape[1]):
                start, stop = edges[i, m] * cell_count, edges[i, m + 1] * cell_count
                for k in range(int(start), min(int(stop) + 1, cell_count)):
                    low, high = max(start - k, 0.0), min(stop - k, 1.0)
                    mass = weights[i, m] * max(high - low, 0.0)
                    _add_mass(row, k, (low + high) / 2, mass)
        inverse = 1 / row.sum()
        for k in range(row.size):
            row[k] *= inverse
    return result


@kernel
def _add_mass(row: Array, cell: int, fraction: float, mass: float) -> None:
    row[cell] += mass * (1 - fraction)
    row[cell + 1] += mass * fraction
