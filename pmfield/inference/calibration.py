"""The one step from a model's posterior to the distribution that users are given.

No model is exactly right, the evidence cannot see structure that is too faint for the
sample, and the priors are centred on the data. So the posterior is somewhat too narrow.
A `Calibration` widens it. The band, the draws and every `Estimate` of a result come
from the widened distribution. Only weighted rows get more: `univariate/weighting.py`.
"""

from typing import NamedTuple

import numpy as np

from pmfield.kernels.compile import Array


class Calibration(NamedTuple):
    """The default changes nothing. A result saves its own, and so keeps its answers."""

    # The models' posterior weights are raised to this power.
    evidence_power: float = 1.0
    # This fraction of a model's Occam term is returned to it, up to a term of
    # `max_discounted_occam` nats. That moves weight to fields with faint structure.
    occam_discount: float = 0.0
    max_discounted_occam: float = 0.0
    # Within each model, deviations from the mode are multiplied by this.
    sd_inflation: float = 1.0
    # The odds of a tail that is heavier than the fitted one are multiplied by this.
    heavy_tail_factor: float = 1.0
    # Smoothing hides some mutual information. Its prior is exponential, with a mean of
    # this multiple of the draws' divergence from the estimate.
    unresolved_information: float = 0.0

    def temper(self, log_joints: Array, occam_terms: Array | float = 0.0) -> Array:
        """Return calibrated log weights, given each model's log(prior × evidence)."""
        discounted = np.minimum(occam_terms, self.max_discounted_occam)
        return self.evidence_power * (log_joints + self.occam_discount * discounted)

    def inflate(self, deviations: Array) -> Array:
        """Return calibrated deviations from a mode, or their standard deviations."""
        return self.sd_inflation * deviations


UNCALIBRATED = Calibration()
