"""The smoothness prior of every field, on equal or unequal cells.

Along its axis t, the field's derivative of order `order` is white noise:

    p(phi) ~ exp(-integral of (d^order phi / dt^order)^2 dt / (2 variance)).

So the log prior variance is (2 order - 1) log(1 / ell), with ell in units of t, and a
larger variance gives a rougher field.
"""

from typing import NamedTuple

import numpy as np

from pmfield.kernels.compile import Array, kernel
from pmfield.kernels.field.chain import Chain


class Prior(NamedTuple):
    """All that defines the prior except its variance.

    Open ends leave the slope and the curvature free at orders 2 and 3. Each gets a
    normal prior at the `anchor`, whose variance is `slope_variance` or
    `curvature_variance` plus `anchor_variance_factor` times the prior variance.
    """

    order: int
    periodic: bool
    steps: Array  # (G,): the distance in t from each centre to the next.
    extra_variance: Array  # (G,): added to each innovation's, at a jump or a kink.
    anchor: float  # The index of a centre, or halfway between two.
    slope_variance: float
    curvature_variance: float
    anchor_variance_factor: float


@kernel
def build_chain(prior: Prior, log_prior_variance: float) -> Chain:
    """Return the prior at one variance, as the Markov chain that the solvers take."""
    order, h = prior.order, prior.steps
    cell_count = h.size
    variance = np.exp(log_prior_variance)
    steps = np.empty((2, cell_count if order > 1 else 0))
    precision = np.empty(cell_count)
    if order == 1:
        for i in range(cell_count):
            precision[i] = 1 / (h[i] * variance + prior.extra_variance[i])
    h0, h1, h2 = h[0], h[1], h[2 % cell_count]
    for i in range(steps.shape[1]):
        # An innovation spans `order` steps, and its variance follows their mean.
        steps[0, i], steps[1, i] = h0, (h0 + h1) / 2
        mean_step = (h0 + h1) / 2 if order == 2 else (h0 + h1 + h2) / 3
        precision[i] = 1 / (mean_step * variance + prior.extra_variance[i])
        h0, h1, h2 = h1, h2, h[i + 3 if i + 3 < cell_count else i + 3 - cell_count]
    anchors = np.zeros((2, 2))
    if order > 1 and not prior.periodic:
        # A difference that is not centred on the anchor splits its precision with its
        # neighbour, so that the prior is the same in both directions.
        extra = prior.anchor_variance_factor * variance
        for k in range(2):
            shift = prior.anchor % 1 * (2 * k - 1)
            anchors[k, 0] = (0.5 + shift) / (prior.slope_variance + extra)
            if order == 3:
                anchors[k, 1] = (1 - k + shift) / (prior.curvature_variance + extra)
    anchor_index = int(prior.anchor) - 1
    return Chain(order, prior.periodic, steps, precision, anchor_index, anchors)
