"""Interpolate tabulated functions of a covariate, and multiply pairs of them."""

import numpy as np
from numpy.typing import NDArray

from pmfield.kernels.compile import Array, kernel
from pmfield.kernels.density.curve import locate_cells


@kernel
def interpolate_features(
    nodes: Array, table: Array, features: NDArray[np.intp], x: Array, result: Array
) -> None:
    """Fill row k of `result` from row `features[k]` of `table`, flat at its ends."""
    cells, fractions = locate_cells(nodes, x), np.empty(x.size)
    for i in range(x.size):
        start, stop = nodes[cells[i]], nodes[cells[i] + 1]
        fractions[i] = min(max(x[i] - start, 0.0) / (stop - start + 1e-300), 1.0)
    for k in range(features.size):
        values, row = table[features[k]], result[k]
        for i in range(x.size):
            first = values[cells[i]]
            row[i] = first + fractions[i] * (values[cells[i] + np.uint32(1)] - first)


@kernel
def multiply_features(values: Array, pairs: NDArray[np.intp]) -> Array:
    """Return the product of the two rows of `values` in each column of `pairs`."""
    result = np.empty((pairs.shape[1], values.shape[1]))
    for k in range(len(result)):
        first, second, row = values[pairs[0, k]], values[pairs[1, k]], result[k]
        for i in range(row.size):
            row[i] = first[i] * second[i]
    return result
