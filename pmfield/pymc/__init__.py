"""The field prior and its likelihoods as PyMC distributions."""

from pmfield.pymc import graph_linking  # noqa: F401  It registers a rewrite.
from pmfield.pymc.coordinates import guide_data
from pmfield.pymc.counts import FieldCounts
from pmfield.pymc.density import FieldDensity
from pmfield.pymc.fitted import FittedDensity
from pmfield.pymc.marginal import MarginalField
from pmfield.pymc.prior import FieldPrior
from pmfield.pymc.scale import SmoothnessScale

__all__ = [
    "FieldCounts",
    "FieldDensity",
    "FieldPrior",
    "FittedDensity",
    "MarginalField",
    "SmoothnessScale",
    "guide_data",
]
