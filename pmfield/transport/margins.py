"""A layer that maps each standard normal coordinate to its column's distribution."""

import math
from typing import NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable
from scipy.special import ndtr, ndtri

from pmfield.fitting import fit
from pmfield.kernels.compile import Array
from pmfield.results.fit import Fit

_KNOT_STEP = 1 / 16  # In normal scores. It resolves the gap between two modes.
KNOTS = np.arange(-64, 65) * _KNOT_STEP
# The map is linear beyond the quantile that has this many effective draws outside it.
_TAIL_DRAW_COUNT = 2.0
# In sds per unit of normal score, so that no tail acts as a bound.
_MIN_TAIL_SLOPE = 0.3


class MarginLayer(NamedTuple):
    """Increasing quadratic B-splines of normal scores, with linear extrapolation."""

    coefficients: Array  # (columns, knots)
    occam: float

    def normalize(self, x: Array) -> tuple[Array, Array]:
        """Return the normal scores of rows x, and each row's log Jacobian."""
        scores, log_jacobians = self.normalize_columns(x)
        return scores, log_jacobians.sum(axis=1)

    def normalize_columns(self, x: Array) -> tuple[Array, Array]:
        """Return the normal score and the log Jacobian of each element of x."""
        scores, slopes = np.empty_like(x), np.empty_like(x)
        for column, coefficients in enumerate(self.coefficients):
            steps = np.diff(coefficients)
            joins = coefficients[:-1] + steps / 2
            inner = x[:, column].clip(joins[0], joins[-1])
            piece = np.searchsorted(joins[1:-1], inner)
            start, rise = steps[piece], inner - joins[piece]
            slope = np.sqrt(start**2 + 2 * np.diff(steps)[piece] * rise)
            fraction = 2 * rise / (start + slope) + (x[:, column] - inner) / slope
            scores[:, column] = KNOTS[piece] + (0.5 + fraction) * _KNOT_STEP
            slopes[:, column] = slope / _KNOT_STEP
        return scores, -np.log(slopes)

    def denormalize(self, z: TensorVariable) -> tuple[TensorVariable, TensorVariable]:
        """Invert `normalize` for one row."""
        position = (z - KNOTS[0]) / _KNOT_STEP - 0.5
        piece = pt.clip(pt.floor(position).astype("int64"), 0, KNOTS.size - 3)
        index = piece + KNOTS.size * np.arange(len(self.coefficients))
        table = pt.constant(self.coefficients.ravel())
        left, middle, right = (table[index + offset] for offset in range(3))
        fraction = position - piece
        inner = pt.clip(fraction, 0, 1)
        curvature = left - 2 * middle + right
        linear = (left + middle) / 2 + (middle - left) * fraction
        slopes = (middle - left + curvature * inner) / _KNOT_STEP
        return linear + curvature * inner * (fraction - inner / 2), pt.log(slopes).sum()


def fit_draws(
    column: Array, chain_count: int, bounds: tuple[float, float] | None = None
) -> Fit:
    """Fit concatenated chains, in which a repeated value is a rejected proposal."""
    chains = column.reshape(chain_count, -1)
    return fit(chains, bounds, dependent=True, ties="duplicates")


def fit_margins(x: Array, chain_count: int) -> MarginLayer:
    """Give each column a normal distribution or its `fit`, by their evidence."""
    coefficients, occams = zip(
        *(_fit_margin(column, chain_count) for column in x.T), strict=True
    )
    return MarginLayer(np.array(coefficients), sum(occams))


def _fit_margin(column: Array, chain_count: int) -> tuple[Array, float]:
    """Return the quantiles at the knots, and the Occam term beyond a normal's."""
    margin = fit_draws(column, chain_count)
    size, sd = margin.size, column.std()
    normal_occam = np.log(size)  # Schwarz's approximation, for two parameters.
    normal_log_evidence = -size * np.log(2 * np.pi * math.e * sd**2) / 2 - normal_occam
    if margin.log_evidence < normal_log_evidence:
        return column.mean() + sd * KNOTS, 0.0
    limit = np.clip(-ndtri(min(_TAIL_DRAW_COUNT / size, 0.5)), 1.0, KNOTS[-2])
    inner = KNOTS.clip(-limit, limit)
    # Each tail continues the secant over the last unit of normal score.
    ends = margin.smooth.ppf(ndtr([[-limit, 1 - limit], [limit - 1, limit]]))
    slopes = np.maximum(np.diff(ends).ravel(), _MIN_TAIL_SLOPE * sd)
    quantiles = margin.smooth.ppf(ndtr(inner))
    quantiles += np.where(KNOTS < 0, *slopes) * (KNOTS - inner)
    occam = size * margin.smooth.logpdf(column).mean() - margin.log_evidence
    return quantiles, max(occam - normal_occam, 0.0)
