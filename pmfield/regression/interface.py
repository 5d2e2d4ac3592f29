"""What the regression engine is asked for, and what it gives to the results."""

from typing import Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from pmfield.core.density import Density
from pmfield.core.draws import Draws
from pmfield.data.observations import TieModel
from pmfield.io.storage import Record
from pmfield.kernels.compile import Array

type Method = Literal["logpdf", "cdf", "sf", "ppf"]
# "atoms" is the probability of each point mass.
type Aspect = Literal["location", "scale", "shape", "atoms"]
ASPECTS: tuple[Aspect, ...] = ("location", "scale", "shape", "atoms")


class Effect(NamedTuple):
    """One covariate or a pair, by increasing index, and the aspect that it changes."""

    covariates: tuple[int, ...]
    aspect: Aspect


class Options(NamedTuple):
    ties: str = "auto"
    included: frozenset[Effect] = frozenset()
    excluded: frozenset[Effect] = frozenset()
    pooling: bool = True  # Whether the levels of a factor are shrunk together.
    autocorrelation_time: float = 1.0


class ConditionalDistribution(Protocol):
    """The posterior of p(y | x). Each `x` is (rows, covariates), encoded and finite."""

    def evaluate(
        self, method: Method, values: Array, x: Array, smooth: bool = False
    ) -> Array:
        """Apply a method of the estimate to (k, rows) `values`.

        "logpdf" is the curve before rounding and heaping. The others describe recorded
        values or, with `smooth`, values before rounding and heaping.
        """

    def draw(self, x: Array, weights: Array, draw_count: int) -> tuple[Density, Draws]:
        """Return the estimate and draws of the weighted average over the rows of `x`.

        Both have their atoms and their quantizer. Draw k of every call with the same
        `draw_count` comes from one draw of the whole model.
        """

    def find_null_draws(self, draw_count: int) -> NDArray[np.bool_]:
        """Flag the draws in which the distribution is the same at every x."""

    def to_record(self, include_rows: bool = True) -> Record:
        """Return the saved form. Only fits of one column in it can hold rows."""


class Inference(NamedTuple):
    distribution: ConditionalDistribution
    # The posterior probability of each effect that was considered, and of no effect.
    effects: dict[Effect, float]
    null_probability: float
    # With one factor: the probability that each level has an unrelated distribution.
    unrelated_probabilities: Array
    model_weights: dict[str, float]  # Given that there is an effect, heaviest first.
    log_evidence: float
    log_bayes_factor: float  # For any effect, against none.
    size: float  # The effective sample size.
    tie_model: TieModel  # Only `cells`, `finest_lattice`, `step` and their `values`.
    notes: tuple[str, ...]  # With numbers written by the response's time encoding.
    # With the rows, these determine the likelihood of the shared models.
    ties: str = "auto"
    autocorrelation_time: float = 1.0
    excluded_levels: NDArray[np.intp] = np.empty(0, np.intp)
