"""The approximate posterior of a smoothness scale, and a coordinate that whitens it."""

from typing import Any, NamedTuple

import numpy as np
from scipy.integrate import cumulative_trapezoid
from scipy.interpolate import PchipInterpolator
from scipy.special import ndtr

from pmfield.core.prior import LOG_MEDIAN, LOG_SD, compute_log_hyperprior
from pmfield.kernels.compile import Array
from pmfield.pymc.hyperprior import Hyperprior

_KNOT_SCORES = np.linspace(-3, 3, 49)  # The normal scores at which the warp has knots.
# Every warp has the same number of pieces, so that a variable's warps can be stacked.
IDENTITY_WARP = np.repeat([0.0, 0.0, 1.0, 0.0], _KNOT_SCORES.size + 1)
_PRIOR_SCORES = np.linspace(-5, 5, 2001)  # Of the log variance, under its hyperprior.
# A posterior of log ell with a smaller standard deviation is already close to normal.
_MIN_WARPED_SD = 0.15


class EvidenceCurve(NamedTuple):
    """A field's log evidence, up to a constant, at increasing log variances."""

    hyperprior: tuple[float, float]  # The mean and sd of the log variance.
    log_variances: Array
    log_evidences: Array
    cutoff: float = 0.0  # That of the hyperprior.

    def interpolate(self, scores: Array) -> Array:
        """Return the log evidence at these normal scores of the hyperprior."""
        mean, sd = self.hyperprior
        points = (mean + sd * scores).clip(*self.log_variances[[0, -1]])
        return PchipInterpolator(self.log_variances, self.log_evidences)(points)

    def compute_quantile(self, probability: float) -> float:
        """Return a posterior quantile of the log variance, unless that is fixed."""
        if self.log_variances.size == 1:
            return float(self.log_variances[0])
        mean, sd = self.hyperprior
        density = _compute_posterior([self], self.cutoff)
        return float(mean + sd * _compute_quantiles(density, probability))

    def find_quantile_index(self, probability: float) -> int:
        """Return the index of the log variance that is nearest to a quantile."""
        quantile = self.compute_quantile(probability)
        return int(np.abs(self.log_variances - quantile).argmin())


def build_warp_table(hyperprior: Hyperprior, curves: list[EvidenceCurve]) -> Array:
    """Return the spline of `kernels/pymc/warp.py` for the scale of these fields.

    With few data the posterior of log ell is often a peak beside a plateau, which NUTS
    crosses slowly. The spline maps a normal with the same mean and variance onto it.
    """
    density = _compute_posterior(curves, hyperprior.cutoff)
    log_median = np.log(hyperprior.length) + LOG_MEDIAN
    log_ells = log_median - LOG_SD * _PRIOR_SCORES
    mean = np.average(log_ells, weights=density)
    sd = np.sqrt(np.average((log_ells - mean) ** 2, weights=density))
    has_data = any(curve.log_evidences.any() for curve in curves)
    if not ((has_data or hyperprior.cutoff) and sd > _MIN_WARPED_SD):
        return IDENTITY_WARP
    quantiles = log_median - LOG_SD * _compute_quantiles(density, ndtr(-_KNOT_SCORES))
    knots = mean + sd * _KNOT_SCORES
    # A faint second mode would make the spline nearly discontinuous. So the log of the
    # slope may change by at most 1 for each standard deviation.
    max_ratios = np.exp(np.abs(_KNOT_SCORES[:, None] - _KNOT_SCORES))
    slopes = (np.gradient(quantiles, knots) * max_ratios).min(axis=1)
    values = cumulative_trapezoid(slopes, knots, initial=0)
    values += np.median(quantiles - values)
    curvatures = np.r_[np.diff(slopes) / np.diff(knots), 0.0]
    linear_lower_piece = [knots[0] - 1, values[0] - slopes[0], slopes[0], 0.0]
    pieces = np.array([knots, values, slopes, curvatures])
    return np.c_[linear_lower_piece, pieces].ravel()


def _compute_posterior(curves: list[EvidenceCurve], cutoff: float) -> Array:
    """Return the unnormalised posterior density at `_PRIOR_SCORES`."""
    log_prior = compute_log_hyperprior(LOG_MEDIAN - LOG_SD * _PRIOR_SCORES, cutoff)
    logs = sum((curve.interpolate(_PRIOR_SCORES) for curve in curves), log_prior)
    return np.exp(logs - logs.max())


def _compute_quantiles(density: Array, probabilities: Any) -> Any:
    cumulative = cumulative_trapezoid(density, initial=0)
    return np.interp(probabilities, cumulative / cumulative[-1], _PRIOR_SCORES)
