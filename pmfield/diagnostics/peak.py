"""The evidence over ℓ, as a chain's draws of ℓ imply it."""

from dataclasses import dataclass

import numpy as np
from scipy.interpolate import make_lsq_spline

from pmfield.kernels.compile import Array

BIN_COUNT = 40  # Of equal probability.
# The batches and the resamples of a block bootstrap.
BATCH_COUNT, RESAMPLE_COUNT = 20, 400
# The spline's interior knots. They favour small ell, where the evidence is steepest.
KNOT_QUANTILES = (0.12, 0.4, 0.7)


@dataclass(frozen=True)
class EvidenceCurves:
    """The log evidence up to a constant, over the central 98% of the draws.

    The first row of ``curves`` uses all the draws. The rest resample batches of them.
    """

    log_ells: Array
    curves: Array

    @property
    def peaks(self) -> Array:
        """Each curve's ℓ*. NaN where it lies beyond the draws."""
        best = self.curves.argmax(axis=1)
        is_interior = (best > 0) & (best < len(self.log_ells) - 1)
        return np.where(is_interior, np.exp(self.log_ells[best]), np.nan)

    def compute_loss(self, ell: float) -> tuple[float, Array]:
        """Return the nats lost by choosing ``ell``, and resampled losses of the peak.

        Unlike the distance between two peaks, this stays small if the evidence is flat.
        """
        losses = self.curves.max(axis=1, keepdims=True) - self.curves
        loss = np.interp(np.log(ell), self.log_ells, losses[0])
        return float(loss), losses[1:, losses[0].argmin()]


def implied_evidence(ell: Array, log_prior: Array) -> EvidenceCurves:
    """A spline through the log of the draws' histogram, weighted by 1 / prior.

    ``log_prior`` is the prior's log density of ℓ at each draw.
    """
    log_ell = np.log(ell).ravel()
    log_weights = -log_prior.ravel() - log_ell
    weights = np.exp(log_weights - np.median(log_weights))
    edges = np.quantile(log_ell, np.linspace(0.01, 0.99, BIN_COUNT + 1))
    batch = np.arange(log_ell.size) * BATCH_COUNT // log_ell.size
    bins = np.arange(BATCH_COUNT + 1), edges
    heights = np.histogram2d(batch, log_ell, bins, weights=weights)[0] / np.diff(edges)
    resampled_batches = np.random.default_rng(0).integers(
        BATCH_COUNT, size=(RESAMPLE_COUNT + 1, BATCH_COUNT)
    )
    resampled_batches[0] = np.arange(BATCH_COUNT)
    midpoints = (edges[1:] + edges[:-1]) / 2
    knots = np.r_[
        [midpoints[0]] * 4, np.quantile(midpoints, KNOT_QUANTILES), [midpoints[-1]] * 4
    ]
    spline = make_lsq_spline(
        midpoints, np.log(heights[resampled_batches].sum(axis=1)).T, knots
    )
    points = np.linspace(midpoints[0], midpoints[-1], 1001)
    return EvidenceCurves(points, spline(points).T)
