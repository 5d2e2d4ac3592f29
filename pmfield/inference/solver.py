"""What a solver of one-dimensional fields is given, and what it returns."""

import math
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from pmfield.inference.sampling import Proposer
from pmfield.kernels.compile import Array
from pmfield.kernels.density.likelihood import Likelihood
from pmfield.kernels.field.prior import Prior
from pmfield.kernels.search.scans import ScanPlan

# Scores are tapered to 0 where the log base is this far below its peak.
_TAPER_DEPTH, _MAX_SCORE = 30.0, 1e6


@dataclass(eq=False, slots=True)
class Model:
    """A base density tilted by a field: log density = log_base - field."""

    name: str  # For display only.
    prior: Prior
    log_base: Array  # (G,), with area 1.
    unit: float = math.nan  # The length in x of 1 on the field's axis, if it is linear.
    is_fixed_reference: bool = False  # The user's reference, with no field.
    # The (k, G) scores of a fitted base's parameters, and their (k, k) prior precision.
    scores: Array = field(default_factory=lambda: np.empty((0, 0)))
    precision: Array = field(default_factory=lambda: np.empty((0, 0)))

    @property
    def tapered_scores(self) -> Array:
        """The scores, without the far tails, where linearising the base would fail."""
        depth = self.log_base.max() - self.log_base
        scores = self.scores.reshape(-1, depth.size).clip(-_MAX_SCORE, _MAX_SCORE)
        return scores * np.exp(-((depth / _TAPER_DEPTH) ** 4))


class Solver(Protocol):
    """Finds the modes for one likelihood, and describes the posterior around them."""

    @property
    def likelihood(self) -> Likelihood: ...

    def scan(self, model: Model, plan: ScanPlan) -> tuple[range, Array]:
        """Return the grid indices that were solved, and a row for each.

        A row holds the penalized log likelihood, the Occam term, and then the log
        density at the mode. The range ends before any solve that did not converge.
        """

    def create_proposer(
        self,
        model: Model,
        log_prior_variance: float,
        mode: Array,
        rng: np.random.Generator,
    ) -> Proposer:
        """Return a sampler of the Gaussian approximation at the log density `mode`."""

    def compute_fluctuations(
        self, model: Model, log_prior_variance: float, mode: Array
    ) -> tuple[Array, Array] | None:
        """Return the one-loop shift and variance of the log density at each centre.

        Returns None if the posterior is too skewed for them.
        """
