"""Allow for the part of each residual that the fitted location has absorbed.

A row of leverage h has a residual with 1 - h times its variance, and 1 - h degrees of
freedom. Fitting it so gives the scale of restricted maximum likelihood, and keeps the
shape from mistaking narrow residuals for a narrow law.
"""

from dataclasses import dataclass

import numpy as np

from pmfield.kernels.compile import Array
from pmfield.regression.engine.data import BlockFunction, FeatureBlock, RowLikelihood
from pmfield.regression.engine.design import Design, DesignBlock, RowInformation
from pmfield.regression.engine.features import Features
from pmfield.regression.rows import Sums

_MAX_LEVERAGE = 0.95


@dataclass(frozen=True, eq=False)
class Leverages:
    """A row's leverage is Σ shares[k] column[k]² over its squared scale."""

    features: Features
    design: Design
    coefficients: Array
    shares: Array

    def compute_remainders(self, block: FeatureBlock) -> Array:
        """Return 1 - h for each row."""
        if self not in block.cache:
            dense, factors, codes = columns = block.get_columns(self.design)
            log_scales = self.design.predict(columns, self.coefficients)[1]
            squares = DesignBlock(dense**2, [matrix**2 for matrix in factors], codes)
            variances = self.design.predict(squares, self.shares)[0]
            leverages = variances * np.exp(-2 * log_scales.clip(-100))
            block.cache[self] = 1 - np.minimum(leverages, _MAX_LEVERAGE)
        return block.cache[self]

    def apply(
        self, function: BlockFunction, block: FeatureBlock, likelihood: RowLikelihood
    ) -> Sums:
        """Call `function` with the likelihood of the residuals."""
        return function(block, _Residuals(likelihood, self.compute_remainders(block)))


class _Residuals:
    def __init__(self, likelihood: RowLikelihood, remainders: Array) -> None:
        self._likelihood, self._offsets = likelihood, np.log(remainders) / 2
        self.weights = likelihood.weights * remainders

    def score(self, predictors: Array) -> tuple[Array, Array]:
        return self._likelihood.score(self._shrink_scales(predictors))

    def inform(self, predictors: Array) -> RowInformation:
        return self._likelihood.inform(self._shrink_scales(predictors))

    def _shrink_scales(self, predictors: Array) -> Array:
        predictors = predictors.copy()
        predictors[1] += self._offsets
        return predictors
