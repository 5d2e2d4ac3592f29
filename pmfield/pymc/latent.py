"""The coordinates of a `FieldDensity` that is not observed."""

from typing import Any

import numpy as np
import pytensor.tensor as pt

from pmfield.pymc import ops
from pmfield.pymc.coordinates import PlannedTransform
from pmfield.pymc.field_distribution import FieldDistribution
from pmfield.pymc.preconditioning.latent_sites import FLAT_SITES


class LatentTransform(PlannedTransform):
    """Each value's normal score in its posterior, given the field and the parameters.

    Whether the data say much or little about a value, that score is then nearly
    independent of everything else. See `kernels/pymc/latent.py`.
    """

    name = "score"
    ndim_supp = 0
    default_table = FLAT_SITES

    def __init__(self, distribution: FieldDistribution) -> None:
        self.distribution = distribution

    def whiten(self, table: Any, conditioning: Any, value: Any, inputs: Any) -> Any:
        prior = self.distribution.tabulate(value.shape, *inputs[2:])
        below, above = ops.latent_tails(table, conditioning, *prior, value)
        score = np.sqrt(2) * pt.erfcinv(2 * pt.minimum(below, above))
        return pt.switch(below < above, -score, score)

    def unwhiten(self, table: Any, conditioning: Any, z: Any, inputs: Any) -> Any:
        prior = self.distribution.tabulate(z.shape, *inputs[2:])
        return ops.latent_values(table, conditioning, *prior, z)[:2]
