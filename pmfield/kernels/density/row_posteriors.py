"""Summaries of posteriors that are uniform within cells, beside one point mass."""

import numpy as np

from pmfield.kernels.compile import Array, kernel
from pmfield.kernels.vector import sum_values


@kernel
def _sum_below(edges: Array, masses: Array, x: float) -> float:
    cell = np.searchsorted(edges, x) - 1
    if not 0 <= cell < masses.size:
        return 0.0 if cell < 0 else sum_values(masses)
    fraction = (x - edges[cell]) / (edges[cell + 1] - edges[cell])
    return sum_values(masses[:cell]) + fraction * masses[cell]


@kernel
def _invert_cdf(edges: Array, masses: Array, target: float) -> float:
    for k in range(masses.size):
        if target < masses[k]:
            return edges[k] + target / masses[k] * (edges[k + 1] - edges[k])
        target -= masses[k]
    return edges[-1]


@kernel
def summarize_posteriors(
    edges: Array, masses: Array, null: float, prob: float, threshold: float
) -> Array:
    """Return the mean, sd, interval, P(above threshold), lfdr and lfsr, as (7, rows).

    `edges` has one row for all, or one each. `masses` need not be normalised, and its
    last column is the mass at `null`.
    """
    result = np.empty((7, len(masses)))
    for r in range(len(masses)):
        x, cells, atom = edges[r % len(edges)], masses[r, :-1], masses[r, -1]
        total, unit = sum_values(masses[r]), x[-1] - x[0]
        mean = atom / total * null
        for k in range(cells.size):
            mean += cells[k] * (0.5 / total) * (x[k] + x[k + 1])
        variance = atom * ((null - mean) / unit) ** 2
        for k in range(cells.size):
            variance += cells[k] * ((0.5 * (x[k] + x[k + 1]) - mean) * (1 / unit)) ** 2
        result[0, r], result[1, r] = mean, unit * np.sqrt(variance / total)
        below = _sum_below(x, cells, null)
        for side in range(2):
            target = total * (0.5 + (side - 0.5) * prob)
            if below < target <= below + atom:
                result[2 + side, r] = null
            else:
                target -= atom if target > below else 0.0
                result[2 + side, r] = _invert_cdf(x, cells, target)
        at_most = _sum_below(x, cells, threshold) + (atom if null <= threshold else 0.0)
        result[4, r] = max(1 - at_most / total, 0.0)
        result[5, r] = atom / total
        result[6, r] = (atom + max(min(below, total - atom - below), 0.0)) / total
    return result
