"""A linear map that gives NUTS shorter steps and longer trajectories.

A model cannot set the sampler's options. But NUTS fits its step to the narrowest
direction of the posterior, and its trajectory to the widest. So pairs of coordinates
that the prior dominates are narrowed along one diagonal and widened along the other,
which a diagonal mass matrix cannot undo. The Jacobian is 1.

With K `factors`, the coordinates k and K + k are a pair.
"""

import math

from pmfield.kernels.compile import Array, kernel

_ROOT_HALF = math.sqrt(0.5)


@kernel
def stretch_pairs(factors: Array, z: Array) -> None:
    """Map the sampler's coordinates to whitened ones, in place."""
    for k, factor in enumerate(factors):
        first, second = _ROOT_HALF * z[k], _ROOT_HALF * z[factors.size + k]
        z[k], z[factors.size + k] = (first + second) * factor, (first - second) / factor


@kernel
def unstretch_pairs(factors: Array, z: Array, power: int) -> None:
    """Apply the inverse of `stretch_pairs` if `power` is -1, or its transpose if 1."""
    for k, factor in enumerate(factors):
        scale = factor if power > 0 else 1 / factor
        first, second = z[k] * scale, z[factors.size + k] / scale
        z[k] = _ROOT_HALF * (first + second)
        z[factors.size + k] = _ROOT_HALF * (first - second)
