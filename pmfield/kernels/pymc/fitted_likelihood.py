"""The likelihood of `fit`, on flat arrays, so that an Op can call it."""

import numpy as np

from pmfield.kernels.compile import Array, kernel
from pmfield.kernels.density.likelihood import (
    Likelihood,
    Terms,
    compute_log_likelihood,
    expand_likelihood,
)
from pmfield.kernels.density.quadrature import Quadrature
from pmfield.kernels.pymc.lattice import require_shape
from pmfield.kernels.vector import assign

_ARRAY_COUNT = (
    11  # Two of the quadrature, the counts, and four for each of two `Terms`.
)


def pack_likelihood(likelihood: Likelihood) -> Array:
    """Return one array: the offsets of the likelihood's arrays, then those arrays."""
    quadrature, counts, *terms = likelihood
    arrays = [*quadrature, counts, *(x for t in terms for x in t or np.empty((4, 0)))]
    ends = _ARRAY_COUNT + 1 + np.cumsum([0, *(array.size for array in arrays)])
    return np.concatenate([ends, *(array.ravel() for array in arrays)])


@kernel
def _get_array(packed: Array, index: int) -> Array:
    return packed[int(packed[index]) : int(packed[index + 1])]


@kernel
def _unpack_terms(packed: Array, index: int) -> Terms:
    start = _get_array(packed, index)
    noise_matrix = _get_array(packed, index + 2)
    counts = _get_array(packed, index + 3)
    row_count = counts.size - start.size
    shape = row_count, noise_matrix.size // max(row_count, 1)
    return Terms(
        start, _get_array(packed, index + 1), noise_matrix.reshape(shape), counts
    )


@kernel
def compute_fitted_likelihood(
    packed: Array, logs: Array, value: Array, logs_grad: Array, normalised: Array
) -> None:
    """The log likelihood of a log density, its gradient, and that density at area 1."""
    quadrature = Quadrature(_get_array(packed, 0), _get_array(packed, 1))
    counts = _get_array(packed, 2)
    require_shape(logs.size == counts.size)
    likelihood = Likelihood(
        quadrature, counts, _unpack_terms(packed, 3), _unpack_terms(packed, 7)
    )
    assign(normalised, logs)
    value[0] = compute_log_likelihood(likelihood, normalised)
    expansion = expand_likelihood(likelihood, normalised)
    for i in range(logs.size):
        logs_grad[i] = expansion.observed[i] - expansion.expected[i]
