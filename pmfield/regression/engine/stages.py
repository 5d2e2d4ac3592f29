"""Build each stage's likelihood for a block of rows, given the earlier stages."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from pmfield.core.density import Density
from pmfield.kernels.compile import Array
from pmfield.regression.engine.association import RankScores, score_ranks
from pmfield.regression.engine.atoms import PointMasses, create_category_likelihood
from pmfield.regression.engine.axis import Axis
from pmfield.regression.engine.data import FeatureBlock
from pmfield.regression.engine.field import create_field_likelihood
from pmfield.regression.engine.laws import BELOW, SmoothModel
from pmfield.regression.engine.leverage import Leverages
from pmfield.regression.engine.likelihoods import BaseLikelihood, CategoricalLikelihood
from pmfield.regression.engine.recording import Observed, Recording
from pmfield.regression.engine.weighting import Weighting
from pmfield.regression.rows import RowBlock, Sums

_MIN_SMOOTH_MASS = 1e-9


@dataclass(frozen=True, eq=False)
class Stages:
    """It holds no rows, so it is cheap to send to the workers that do."""

    recording: Recording
    weighting: Weighting
    design_effect: float
    point_masses: PointMasses | None = None

    def observe(self, rows: RowBlock) -> Observed:
        weights = rows.counts * self.weighting.compute_relative(rows)
        return self.recording.observe(rows, weights / self.design_effect)

    def compute_atom_odds(self, x: Array) -> Array:
        """Return each point mass's probability over the smooth part's."""
        if self.point_masses is None:
            return np.empty((len(x), 0))
        masses = self.point_masses.compute_masses(
            self.point_masses.predictors.compute(x)
        )
        return masses / np.maximum(
            1 - masses.sum(axis=1, keepdims=True), _MIN_SMOOTH_MASS
        )

    def score_atoms(self, rows: RowBlock) -> Sums:
        """Return the log likelihood of the rows that are certainly on a point mass."""
        observed, odds = self.observe(rows), self.compute_atom_odds(rows.x)
        masses = (observed.atom_likelihoods * odds).sum(axis=1) / (1 + odds.sum(axis=1))
        is_atom = ~observed.is_smooth
        return (float(observed.weights[is_atom] @ np.log(masses[is_atom] + 1e-300)),)

    def prepare_ranks(self, pooled: Density, rows: RowBlock) -> RankScores:
        is_point = (
            (rows.lower == rows.upper) & (rows.noise == 0) & (rows.likelihoods is None)
        )
        return score_ranks(
            self.observe(rows), pooled, np.where(is_point, rows.lower, np.nan)
        )

    def prepare_categories(
        self, basis: Array, smooth: SmoothModel | Density | None, rows: RowBlock
    ) -> CategoricalLikelihood:
        if smooth is None:
            return create_category_likelihood(self.observe(rows), basis, np.zeros_like)
        if isinstance(smooth, Density):
            return create_category_likelihood(self.observe(rows), basis, smooth.cdf)
        cdf = partial(smooth.compute_laws(rows.x).evaluate, side=BELOW)
        return create_category_likelihood(self.observe(rows), basis, cdf)

    def prepare_base(
        self, axis: Axis, contamination: float, rows: RowBlock
    ) -> BaseLikelihood:
        odds, support = self.compute_atom_odds(rows.x), self.recording.support
        return BaseLikelihood(self.observe(rows), axis, support, contamination, odds)

    def prepare_field(
        self,
        base: SmoothModel,
        size: int,
        rows: RowBlock,
        leverages: Leverages | None = None,
    ) -> CategoricalLikelihood:
        remainders: Array | float = 1.0
        if leverages:
            remainders = leverages.compute_remainders(
                FeatureBlock(leverages.features, rows.x)
            )
        cdf = partial(base.compute_laws(rows.x, remainders**0.5).evaluate, side=BELOW)
        observed = self.observe(rows)
        observed = observed._replace(weights=observed.weights * remainders)
        return create_field_likelihood(
            observed, cdf, self.compute_atom_odds(rows.x), size
        )
