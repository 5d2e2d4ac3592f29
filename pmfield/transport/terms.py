"""The functions of earlier columns that a location or a log scale may depend on.

A *feature* is 1, a column, or the log cosh or tanh of a column less a knot.
A *term* is the product of two features. No feature grows faster than its column.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr

from pmfield.kernels.compile import Array

type Indices = NDArray[np.intp]

_KNOT_QUANTILES = ndtr(np.linspace(-1.6, 1.6, 5))
_EXTRAPOLATION_SDS = 2.0  # How far beyond the draws a nonlinear term is trusted.
FEATURES_PER_COLUMN = 1 + 2 * _KNOT_QUANTILES.size


class Features(NamedTuple):
    """Feature 0 is 1. Then come each column, its log coshes and its tanhs."""

    knots: Array  # (columns, knots)
    widths: Array
    limits: Array  # (columns, 2). A feature is constant beyond them.

    def evaluate(self, x: Array) -> Array:
        """Map (rows, columns) to (rows, features), with each feature contiguous."""
        values = x.clip(*self.limits.T).T[:, None]
        offsets = (values - self.knots[..., None]) / self.widths[..., None]
        tanh = np.tanh(offsets)
        blocks = np.hstack([values, abs(offsets) - np.log1p(abs(tanh)), tanh])
        return np.asfortranarray(np.vstack([np.ones(len(x)), *blocks]).T)


def create_features(x: Array) -> Features:
    knots, sds = np.quantile(x, _KNOT_QUANTILES, axis=0), x.std(axis=0)
    # A stuck chain can make two quantiles equal.
    widths = np.maximum(np.gradient(knots, axis=0), 1e-3 * sds)
    margins = _EXTRAPOLATION_SDS * sds
    limits = np.c_[x.min(axis=0) - margins, x.max(axis=0) + margins]
    return Features(knots.T, widths.T, limits)


def list_linear_features(column_count: int) -> Indices:
    """Return the index of the feature 1, and then that of each column."""
    return np.r_[0, 1 + FEATURES_PER_COLUMN * np.arange(column_count)]


def find_columns[T: (int, Indices)](features: T) -> T:
    """Return the column of each feature, or -1 for the feature 1."""
    return (features - 1) // FEATURES_PER_COLUMN


def evaluate_terms(features: Array, terms: Indices) -> Array:
    """Map (rows, features) to (rows, terms). `terms` holds pairs of indices."""
    return features[:, terms[:, 0]] * features[:, terms[:, 1]]
