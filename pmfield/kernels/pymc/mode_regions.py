"""Make the log mass of each peak of a density a linear function of the coordinates.

Noisy data determine the mass of each peak, but hardly its shape. That mass is a
log-sum-exp of the field, so the posterior lies along a thin, curved ridge. Shifting the
field over each peak's region, by the excess of its log mass over a tangent, makes the
ridge straight. No such shift changes that excess, so the Jacobian is 1.

`regions` is (J, 4, G). Rows 0 and 1 of each are the path that shifts it: 1 on its own
cells, 0 on those of other regions, and smooth between. Row 2 has the weights of its
cells in its mass, and row 3 the tangent, which sums to 1 over the region.
"""

import numpy as np

from pmfield.kernels.compile import Array, kernel
from pmfield.kernels.field.chain import Chain, compute_roughness
from pmfield.kernels.vector import add_scaled, dot, exponentiate

_LOG_MASS_PRECISION = 25.0  # A typical precision of the log of a peak's mass.


@kernel
def linearise_region_masses(
    chain: Chain, regions: Array, path: Array, sign: float
) -> Array:
    """Shift the regions of `path` in place. A `sign` of -1 gives the inverse.

    Returns the gradient of each shift in the field, (J, G).
    """
    field = path[0]
    shift_gradients = np.empty((len(regions), path.shape[1]))
    for j in range(len(regions)):
        shift_path = regions[j, :2]
        mass_weights = regions[j, 2]
        tangent = regions[j, 3]
        minimum = np.inf
        for i in range(field.size):
            minimum = min(minimum, field[i]) if mass_weights[i] > 0 else minimum
        for i in range(field.size):
            shift_gradients[j, i] = min(minimum - field[i], 0.0)
        exponentiate(shift_gradients[j])
        mass = dot(shift_gradients[j], mass_weights)
        # A small prior variance penalises the shift, and allows no sharp peaks anyway.
        damping = sign / (
            1 + compute_roughness(chain, shift_path, shift_path) / _LOG_MASS_PRECISION
        )
        shift = damping * (dot(tangent, field) - minimum + np.log(mass))
        for i in range(field.size):
            shift_gradients[j, i] = damping * (
                tangent[i] - shift_gradients[j, i] * mass_weights[i] / mass
            )
        add_scaled(path[0], shift, shift_path[0])
        add_scaled(path[1], shift, shift_path[1])
    return shift_gradients
