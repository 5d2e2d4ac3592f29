"""The location-scale regression of one column on terms of the earlier columns."""

from typing import NamedTuple

import numpy as np

from pmfield.kernels.compile import Array
from pmfield.transport.terms import Indices

# The residuals are fitted as Student's t, so that a heavy tail selects no term. A later
# layer learns their distribution.
_DEGREES = 10.0
_LOG_SCALE_INFORMATION = 2 * _DEGREES / (_DEGREES + 3)
MIN_VARIANCE = 1e-10  # It keeps the scale above 0 for an exact function.
FLAT_PRECISION = 1e-4  # Of the prior on a coefficient that is not shrunk.


class Regression(NamedTuple):
    # Each row is a part (0 is the location and 1 the log scale), then two features.
    terms: Indices
    coefficients: Array
    occams: Array  # Of each term. It is 0 for a linear location and a constant scale.


class RegressionLikelihood:
    """Student's t, where each column of `design` belongs to one of the two `parts`."""

    def __init__(
        self, y: Array, design: Array, parts: Indices, row_weight: float
    ) -> None:
        self.y, self.row_weight = y, row_weight
        self.masks = [parts == 0, parts == 1]
        self.designs = [design[:, mask] for mask in self.masks]

    def evaluate(self, coefficients: Array) -> float:
        pairs = zip(self.designs, self.masks, strict=True)
        location, log_scale = (design @ coefficients[mask] for design, mask in pairs)
        with np.errstate(over="ignore", invalid="ignore"):
            self.precisions = np.exp(-2 * log_scale)
            self.residuals = self.y - location
            self.squares = (self.residuals**2 + MIN_VARIANCE) * self.precisions
            costs = log_scale + (_DEGREES + 1) / 2 * np.log1p(self.squares / _DEGREES)
        return -self.row_weight * float(costs.sum())

    def differentiate_rows(self) -> Array:
        """Return the scores and then the information, each as (parts, rows)."""
        weights = (_DEGREES + 1) / (_DEGREES + self.squares)
        scores = weights * self.residuals * self.precisions, weights * self.squares - 1
        informations = (
            weights * self.precisions,  # As in reweighted least squares.
            np.full_like(weights, _LOG_SCALE_INFORMATION),
        )
        return self.row_weight * np.array([scores, informations])

    def differentiate(self, coefficients: Array) -> tuple[Array, list[Array]]:
        gradient, matrix = np.zeros(coefficients.size), np.zeros(2 * coefficients.shape)
        for design, mask, scores, informations in zip(
            self.designs, self.masks, *self.differentiate_rows(), strict=True
        ):
            gradient[mask] = scores @ design
            weighted = design * np.sqrt(informations)[:, None]
            matrix[np.ix_(mask, mask)] = weighted.T @ weighted
        return gradient, [matrix]
