"""The components of a one-dimensional fit."""

from typing import NamedTuple

from pmfield.core.density import Density
from pmfield.core.draws import Draws
from pmfield.core.quantizer import Quantizer
from pmfield.data.latent_rows import LatentRows
from pmfield.data.observations import Observations, TieModel
from pmfield.univariate.catalogue import Settings
from pmfield.univariate.posterior import FieldPosterior
from pmfield.univariate.tails import TailModels


class Digest(NamedTuple):
    """The answers that a fit keeps when it is saved without its rows."""

    log_evidence: float  # NaN, with no weights, if the fit was made from draws.
    weights: dict[str, float]
    resolution: float  # The median gap between the sample's distinct values.


class Contents(NamedTuple):
    """`curve` and `posterior` describe the values before `quantizer` rounds them."""

    curve: Density  # The estimate, with any atoms.
    posterior: FieldPosterior | Draws  # Of the smooth part, or draws of the whole.
    observations: Observations  # As they enter the likelihood.
    settings: Settings
    size: float
    step: float = 0.0  # The rounding step, or 0.
    notes: tuple[str, ...] = ()
    tie_model: TieModel = TieModel()
    name: str = ""  # Of the column, for labels.
    tail_models: tuple[TailModels, ...] = ()  # One for each unbounded side.
    quantizer: Quantizer | None = None
    is_extrapolated: bool = False  # Whether its covariates lie outside the data.
    # False if the observations are only a few of the rows behind the estimate.
    has_full_sample: bool = True
    # If the values are latent. `observations` then holds only normal approximations.
    latent: LatentRows | None = None
    digest: Digest | None = None  # Only if the rows were removed.
