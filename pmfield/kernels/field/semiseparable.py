"""A sum over the cubes of a chain's covariance, in O(G)."""

import numpy as np

from pmfield.kernels.compile import Array, kernel


@kernel
def compute_cubic_form(
    transitions: Array, right: Array, left: Array, weights: Array
) -> float:
    """Return the sum over i < j of weights[i] weights[j] C[j, i] ** 3.

    C is semiseparable: C[j, i] = left[j] . A[j - 1] ... A[i] right[i], where A[i]
    applies transitions[i] to the leading entries of a vector and keeps the rest. The
    sum over i is accumulated in one tensor with three indices.
    """
    cell_count, rank = right.shape
    order = transitions.shape[1]
    result = 0.0
    tensor, buffer = np.zeros((rank, rank, rank)), np.zeros((rank, rank, rank))
    for i in range(cell_count):
        p, q = left[i], right[i]
        for a, b, c in np.ndindex(tensor.shape):
            result += weights[i] * p[a] * p[b] * p[c] * tensor[a, b, c]
            tensor[a, b, c] += weights[i] * q[a] * q[b] * q[c]
        for _ in range(3):  # Transform the first index and move it to the back.
            for a, b, c in np.ndindex(tensor.shape):
                value = 0.0 if a < order else tensor[a, b, c]
                for k in range(order if a < order else 0):
                    value += transitions[i, a, k] * tensor[k, b, c]
                buffer[b, c, a] = value
            tensor, buffer = buffer, tensor
    return result
