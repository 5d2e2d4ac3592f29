"""Choose the cells that get a barrier. `kernels/pymc/barriers.py` applies them."""

from collections.abc import Iterable

import numpy as np

from pmfield.kernels.compile import Array

# Barriers are chosen at this quantile of the prior variance, where they matter most.
BARRIER_QUANTILE = 0.998
NO_LIMIT = 1e40  # The distance to a limit that does not exist.
# The field can always fall this far, even in a cell that has data.
_MIN_CLEARANCE = 2.0
_NEIGHBOURHOOD_FRACTION = 1 / 32  # Of the grid: the cells that fall together.
# The risk falls as exp(-_RISK_DECAY score^2). That is slower than a normal density,
# because the scores have heavier tails once the barriers are applied.
_RISK_DECAY = 0.15
_MIN_RISK = 2e-4
# K barriers on G cells cost K^2 G operations for each gradient.
_MAX_OPERATIONS = 2**19
_BARRIER_COUNT_RANGE = 16, 64


def compute_clearances(log_masses: Array, sample_size: float) -> Array:
    """Return how far the field can fall in each cell before the likelihood drops.

    That is until the cell's neighbourhood expects one of the `sample_size` points.
    """
    neighbour_count = max(log_masses.size * _NEIGHBOURHOOD_FRACTION, 1.0)
    log_counts = np.log(max(sample_size, 1.0) * neighbour_count) + log_masses
    return np.logaddexp(_MIN_CLEARANCE, -log_counts)


def choose_barriers(
    rows: Array,
    clearances: Array,
    extra_variances: Array | float = 0.0,
    thicknesses: Array | float = 1.0,
    required: Iterable[int] = (),
) -> list[int]:
    """Return the `required` candidates, then those that a step is most likely to hit.

    Candidate c is `clearances[c]` away along `rows[c] @ z`, for standard normal z, and
    earlier variables move it with the variance `extra_variances[c]`. Its risk is the
    fraction of its sd that the chosen barriers leave free, discounted for its distance.
    """
    size = rows.shape[1]
    sds = np.sqrt((rows**2).sum(axis=1) + extra_variances) + 1e-100
    discounts = np.exp(-_RISK_DECAY * (clearances / sds) ** 2) / sds
    max_count = int(np.clip(np.sqrt(_MAX_OPERATIONS / size), *_BARRIER_COUNT_RANGE))
    # The cost of one barrier, relative to that of the rest of a gradient.
    relative_cost = max(size / 128, 1.0) / 16
    residuals = rows.copy()
    pending = list(required)
    chosen: list[int] = []
    while len(rows) and len(chosen) < max_count:
        free_sds = np.linalg.norm(residuals, axis=1)
        # A barrier that is thicker than a step causes no divergence.
        is_steep = free_sds > thicknesses * (1 + len(chosen) * relative_cost)
        risks = free_sds * discounts * is_steep
        if not (pending or risks.max() > _MIN_RISK):
            break
        best = int(pending.pop(0) if pending else risks.argmax())
        chosen.append(best)
        axis = residuals[best] / free_sds[best]
        residuals -= np.outer(residuals @ axis, axis)
    return chosen
