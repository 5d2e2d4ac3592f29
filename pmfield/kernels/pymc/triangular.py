"""Invert the triangular layer of `create_prior`, one column at a time.

The features are those of `transport/terms.py`. Each row of `terms` holds a column, a
part (0 is the location and 1 the log scale), two features and a coefficient. The rows
are sorted by column.
"""

import numpy as np

from pmfield.kernels.compile import Array, inlined, kernel
from pmfield.kernels.pymc.lattice import require_shape


@kernel
def invert_triangular_layer(
    order: Array,
    knots: Array,
    widths: Array,
    limits: Array,
    slopes: Array,
    terms: Array,
    log_scale_limits: Array,
    z: Array,
    x: Array,
    jacobian: Array,
) -> None:
    """Fill x and its Jacobian, in which the chain's column c has index `order[c]`."""
    size = z.size
    require_shape(order.size == size)
    knot_count = knots.size // size
    block_size = 1 + 2 * knot_count
    features = np.ones(1 + size * block_size)
    derivatives = np.zeros(features.size)
    row = 0
    for column in range(size):
        # The location and the log scale, and their derivatives in the earlier columns.
        sums, gradients = np.zeros(2), np.zeros((2, size))
        while row < terms.size and terms[row] == column:
            part, a, b = int(terms[row + 1]), int(terms[row + 2]), int(terms[row + 3])
            coefficient = terms[row + 4]
            sums[part] += coefficient * features[a] * features[b]
            for varied, held in ((a, b), (b, a)):
                change = coefficient * derivatives[varied] * features[held]
                gradients[part, max(varied - 1, 0) // block_size] += change
            row += 5
        log_scale, is_free = _clip(sums[1], log_scale_limits, column)
        scale = np.exp(log_scale)
        index = int(order[column])
        x[index] = sums[0] + scale * z[column]
        jacobian[index * size + column] = scale
        for parent in range(column):
            slope, parent_index = slopes[column * size + parent], int(order[parent])
            x[index] += slope * x[parent_index]
            slope += gradients[0, parent]
            slope += is_free * scale * z[column] * gradients[1, parent]
            for k in range(parent + 1):
                jacobian[index * size + k] += slope * jacobian[parent_index * size + k]

        value, is_free = _clip(x[index], limits, column)
        first = 1 + column * block_size
        features[first], derivatives[first] = value, is_free
        for k in range(knot_count):
            width = widths[column * knot_count + k]
            offset = (value - knots[column * knot_count + k]) / width
            tanh = np.tanh(offset)
            log_cosh_index, tanh_index = first + 1 + k, first + 1 + k + knot_count
            features[log_cosh_index] = abs(offset) - np.log1p(abs(tanh))
            features[tanh_index] = tanh
            derivatives[log_cosh_index] = is_free * tanh / width
            derivatives[tanh_index] = is_free * (1 - tanh**2) / width


@inlined
def _clip(value: float, limits: Array, column: int) -> tuple[float, float]:
    """Return the value within the column's pair of limits, and its derivative."""
    clipped = min(max(value, limits[2 * column]), limits[2 * column + 1])
    return clipped, 1.0 if clipped == value else 0.0
