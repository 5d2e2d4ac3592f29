"""Remove the corners of an order-1 mode.

Such a mode has a corner at every data point. The corners are far finer than the field's
resolution, 1 / sqrt(n × prior variance) for n points per unit length. They do not
change the error of the estimate, but a plot would show them as structure.
"""

import numpy as np

from pmfield.kernels.compile import Array, inlined, short_kernel
from pmfield.kernels.density.quadrature import Quadrature, normalise
from pmfield.kernels.field.modes import find_mode
from pmfield.kernels.field.prior import Prior
from pmfield.kernels.vector import add_scaled, assign, sum_values

_BANDWIDTH = 0.75  # As a fraction of the order-1 field's resolution.
_find_mode = inlined(find_mode)


@short_kernel
def compute_smoothing_offset(
    prior: Prior,
    log_prior_variance: float,
    quadrature: Quadrature,
    counts: Array,
    log_base: Array,
    mode: Array,
) -> Array:
    """Return an order-2 field's mode for the counts that `mode` expects, less `mode`.

    If that solve fails, the offset is 0.
    """
    state, variances = np.empty((2, mode.size)), np.zeros(mode.size)
    expected_counts = np.zeros(mode.size)
    add_scaled(expected_counts, sum_values(counts), normalise(quadrature, mode.copy()))
    # An order-2 innovation lies at the next centre. These variances keep its resolution
    # proportional to that of the order-1 field everywhere.
    scale = np.exp(2 * log_prior_variance) / _BANDWIDTH**4
    for i in range(mode.size):
        variances[i] = scale * max(expected_counts[(i + 1) % mode.size], 1e-4)
    smoother = Prior(
        2,
        prior.periodic,
        prior.steps,
        variances,
        prior.anchor,
        1e6,
        prior.curvature_variance,
        prior.anchor_variance_factor,
    )
    assign(state[0], mode)
    _find_mode(smoother, -60.0, quadrature, expected_counts, log_base, state)
    add_scaled(state[0], -1.0, mode)
    return state[0]
