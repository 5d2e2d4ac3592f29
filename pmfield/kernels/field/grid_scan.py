"""Solve a model at every value of a hyperparameter that has posterior weight.

`scan_grid` is plain Python that Numba can also inline, so it serves both the compiled
and the NumPy solvers.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from pmfield.kernels.compile import Array

_LOOKAHEAD_STEPS = 12  # A rising log weight is extrapolated over this many grid points.


def scan_grid(
    solve: Callable[[Any, int, int], tuple[float, float]],
    state: Any,
    log_priors: Array,
    first_index: int,
    min_log_weight: float,
    margin: float,
) -> tuple[int, int]:
    """Scan a grid of increasing prior variances in both directions from `first_index`.

    `solve(state, index, neighbour)` solves one grid point, starting from the solution
    at the index `neighbour` (-1 at first), and stores its results in `state`. It
    returns the log evidence (-inf on failure), and a bound on the nats that a larger
    variance could still gain. The bound is needed because the evidence may fall for a
    while before fine structure is resolved.

    A direction ends once its log weight can no longer exceed `min_log_weight` and come
    within `margin` of the best. Returns the start and stop of the solved indices, which
    are (0, 0) if the solver failed.
    """
    low, high = log_priors.size, 0
    first_log_weight = -np.inf
    # The first point shares the loop, because Numba compiles each call of `solve` anew.
    for direction in (0, 1, -1):
        previous_log_weight = first_log_weight
        index = first_index + direction
        while 0 <= index < log_priors.size:
            neighbour = index - direction if direction else -1
            log_evidence, gain_bound = solve(state, index, neighbour)
            if log_evidence == -np.inf:
                if direction:
                    break
                if first_index == 0:
                    return 0, 0
                index = first_index = 0  # The smallest variance is the easiest.
                continue
            log_weight = log_priors[index] + log_evidence
            low, high = min(low, index), max(high, index)
            min_log_weight = max(min_log_weight, log_weight - margin)
            if direction == 0:
                first_log_weight = log_weight
                break
            if direction < 0:  # Index 0 holds the prior mass of all smaller variances.
                gain_bound = max(log_priors[0] - log_priors[index], 0.0)
            trend = _LOOKAHEAD_STEPS * max(log_weight - previous_log_weight, 0.0)
            if log_weight + gain_bound + trend < min_log_weight:
                break
            previous_log_weight = log_weight
            index += direction
    return low, high + 1
