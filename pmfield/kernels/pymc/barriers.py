"""A smooth map of whitened coordinates that keeps them inside soft barriers.

Where there are no data the field is free to rise, but the likelihood's term exp(-phi)
is a steep barrier below it, and a leapfrog step into that diverges. No linear map can
help, so this map makes the field approach each barrier exponentially.

Barrier k limits one linear function of the coordinates, `rows[k] @ z`, from below and
perhaps from above. The rows are orthogonalised in order, so that barrier k acts on a
single score, within limits that depend on the earlier scores alone. The map is
therefore triangular, and its Jacobian is the product of its K slopes.

Where the data do not determine the shape of a peak, a barrier is relative to the log
mass of that peak's region (see `mode_regions.py`). Each row then gives one cell of the
field relative to the regions' central cells. The log mass is accumulated over the
region's earlier rows, so the map is still triangular.
"""

from typing import NamedTuple

import numpy as np

from pmfield.kernels.compile import Array, kernel, reduction
from pmfield.kernels.vector import add_scaled, assign, dot

# The scores approach a barrier as exp(_SHARPNESS * score).
_SHARPNESS = 1.5


class Barriers(NamedTuple):
    """K barriers in the space of M coordinates."""

    axes: Array  # (K, M): orthonormal directions, whose components are the scores.
    loadings: Array  # (K, K), lower triangular: rows = loadings @ axes.
    # (4, K): the lower and upper limits, their thickness, and the log of the mass of
    # the row's cell at z = 0, over that of its region's central cell.
    limits: Array
    # (K, J): the weight of each region's log mass in each barrier. It is 1 inside it.
    region_weights: Array


@reduction
def build_barriers(rows: Array, limits: Array, region_weights: Array) -> Barriers:
    """Orthogonalise `rows` in place, by the modified Gram-Schmidt method."""
    count, size = rows.shape
    loadings = np.zeros((count, count))
    axis = np.empty(size)
    for k in range(count):
        residual_norm2, projected_norm2 = (
            dot(rows[k], rows[k]),
            dot(loadings[k], loadings[k]),
        )
        # A row that depends linearly on the earlier ones gets a zero axis.
        scale = (
            1 / np.sqrt(residual_norm2)
            if residual_norm2 > 1e-18 * projected_norm2
            else 0.0
        )
        loadings[k, k] = residual_norm2 * scale
        for i in range(size):
            axis[i] = rows[k, i] = rows[k, i] * scale
        for j in range(k + 1, count):
            projection = 0.0
            for i in range(size):
                projection += rows[j, i] * axis[i]
            loadings[j, k] = projection
        for j in range(k + 1, count):
            projection = loadings[j, k]
            for i in range(size):
                rows[j, i] -= projection * axis[i]
    return Barriers(rows, loadings, limits, region_weights)


@kernel
def _compute_softplus(x: float) -> tuple[float, float]:
    """Return a smooth max(x, 0), and its slope."""
    if abs(x) > 30:  # This saves the exponentials where there is no upper limit.
        return max(x, 0.0), 1.0 if x > 0 else 0.0
    decay = np.exp(-_SHARPNESS * abs(x))
    slope = (1.0 if x > 0 else decay) / (1 + decay)
    return max(x, 0.0) + np.log1p(decay) / _SHARPNESS, slope


@kernel
def _constrain_score(
    barriers: Barriers, k: int, offset: float, score: float, out: Array
) -> None:
    """Map one score into its limits, after subtracting `offset` from them.

    Row 0 of `out` gets the new score and its derivatives in the old score and in the
    two limits. Row 1 gets the same for the log of its slope.
    """
    sd = barriers.loadings[k, k]
    out.fill(0.0)
    # The slope stays positive, so that the map is onto. Inside the barrier, one unit
    # of the score moves the field by the barrier's thickness.
    min_slope = 1 / np.sqrt(1 + (sd / barriers.limits[2, k]) ** 2)
    strength = 1 - min_slope
    if strength == 0:
        out[0, 0] = score
        out[0, 1] = 1.0
        return
    lower = (barriers.limits[0, k] - offset) / sd
    gap, gap_slope = _compute_softplus(
        (barriers.limits[1, k] - barriers.limits[0, k]) / sd
    )
    # Move the origin between the limits, however far off they lie.
    up, up_slope = _compute_softplus(lower)
    down, down_slope = _compute_softplus(-lower - gap)
    x = score + strength * (up - down)
    x_slope_lower, x_slope_gap = (
        strength * (up_slope + down_slope),
        strength * down_slope,
    )

    undershoot, under_slope = _compute_softplus(lower - x)
    overshoot, over_slope = _compute_softplus(x - lower - gap)
    slope = min_slope + strength * max(1 - under_slope - over_slope, 0.0)
    under_curvature = strength * _SHARPNESS * under_slope * (1 - under_slope) / slope
    over_curvature = strength * _SHARPNESS * over_slope * (1 - over_slope) / slope
    out[0, 0] = x + strength * (undershoot - overshoot)
    out[0, 1] = slope
    out[0, 2], out[0, 3] = strength * (under_slope + over_slope), strength * over_slope
    out[1, 0] = np.log(slope)
    out[1, 1] = under_curvature - over_curvature
    out[1, 2] = over_curvature - under_curvature
    out[1, 3] = over_curvature
    for row in range(2):
        upper_slope = (out[row, 3] + out[row, 1] * x_slope_gap) * gap_slope / sd
        out[row, 2] = (out[row, 2] + out[row, 1] * x_slope_lower) / sd - upper_slope
        out[row, 3] = upper_slope


@kernel
def _compute_offset(
    barriers: Barriers, k: int, new_scores: Array, log_masses: Array
) -> float:
    """Return the contribution to row k of the earlier scores and the log masses."""
    offset = 0.0
    for j in range(k):
        offset += barriers.loadings[k, j] * new_scores[j]
    for j in range(log_masses.size):
        offset += barriers.region_weights[k, j] * log_masses[j]
    return offset


@kernel
def _add_to_region(
    barriers: Barriers, k: int, new_scores: Array, log_masses: Array
) -> float:
    """Add row k's cell to its region's log mass. Return its fraction of that mass."""
    for j in range(log_masses.size):
        if barriers.region_weights[k, j] == 1:
            log_cell_mass = barriers.limits[3, k] - dot(
                barriers.loadings[k, : k + 1], new_scores
            )
            log_masses[j] = max(log_masses[j], log_cell_mass) + np.log1p(
                np.exp(-abs(log_masses[j] - log_cell_mass))
            )
            return np.exp(log_cell_mass - log_masses[j])
    return 0.0


@kernel
def apply_barriers(barriers: Barriers, z: Array) -> tuple[float, Array]:
    """Map z in place. Return the log Jacobian, and derivatives for the pullback."""
    count = len(barriers.axes)
    log_jacobian = 0.0
    new_scores, derivatives = np.empty(count), np.empty((count, 2, 5))
    log_masses = np.zeros(barriers.region_weights.shape[1])
    for k in range(count):
        score = dot(barriers.axes[k], z)
        _constrain_score(
            barriers,
            k,
            _compute_offset(barriers, k, new_scores, log_masses),
            score,
            derivatives[k],
        )
        new_scores[k] = derivatives[k, 0, 0]
        derivatives[k, 0, 4] = _add_to_region(barriers, k, new_scores, log_masses)
        log_jacobian += derivatives[k, 1, 0]
        add_scaled(z, new_scores[k] - score, barriers.axes[k])
    return log_jacobian, derivatives


@kernel
def pull_back_barriers(
    barriers: Barriers, derivatives: Array, z_grad: Array, log_jacobian_grad: float
) -> Array:
    """Propagate `z_grad` back through `apply_barriers`, in place.

    Returns the gradient in the lower limits, upper limits and log masses, (3, K).
    """
    count = len(barriers.axes)
    limits_grad, later_grad = np.zeros((3, count)), np.zeros(count)
    log_masses_grad = np.zeros(barriers.region_weights.shape[1])
    for k in range(count - 1, -1, -1):
        for j in range(log_masses_grad.size):
            if barriers.region_weights[k, j] == 1:
                limits_grad[2, k] = log_masses_grad[j] * derivatives[k, 0, 4]
                log_masses_grad[j] -= limits_grad[2, k]
        direct_grad = dot(barriers.axes[k], z_grad)
        new_score_grad = (
            direct_grad + later_grad[k] - limits_grad[2, k] * barriers.loadings[k, k]
        )
        score_grad = (
            new_score_grad * derivatives[k, 0, 1]
            + log_jacobian_grad * derivatives[k, 1, 1]
        )
        add_scaled(z_grad, score_grad - direct_grad, barriers.axes[k])
        for side in range(2):
            limits_grad[side, k] = new_score_grad * derivatives[k, 0, 2 + side]
            limits_grad[side, k] += log_jacobian_grad * derivatives[k, 1, 2 + side]
        offset_grad = -limits_grad[0, k] - limits_grad[1, k]
        add_scaled(log_masses_grad, offset_grad, barriers.region_weights[k])
        add_scaled(
            later_grad[:k], offset_grad - limits_grad[2, k], barriers.loadings[k]
        )
    return limits_grad


@kernel
def invert_barriers(barriers: Barriers, z: Array) -> None:
    """Invert `apply_barriers` in place, by bisection on each score."""
    count = len(barriers.axes)
    new_scores = np.empty(count)
    start = np.empty(z.size)
    out = np.empty((2, 5))
    log_masses = np.zeros(barriers.region_weights.shape[1])
    assign(start, z)
    for k in range(count):
        new_scores[k], offset = (
            dot(barriers.axes[k], start),
            _compute_offset(barriers, k, new_scores, log_masses),
        )
        low, high = -40.0, 40.0  # On the scale of arcsinh, which spans all scores.
        for _ in range(64):
            middle = 0.5 * (low + high)
            _constrain_score(barriers, k, offset, np.sinh(middle), out)
            low, high = (middle, high) if out[0, 0] < new_scores[k] else (low, middle)
        _add_to_region(barriers, k, new_scores, log_masses)
        add_scaled(z, np.sinh(low) - new_scores[k], barriers.axes[k])
