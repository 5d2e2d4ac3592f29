"""The paper's prior on a grid, and the hyperpriors on its variance.

The default hyperprior, shared by `scan` and `SmoothnessScale`, makes log(ell / L)
normal. Its central 95% runs from 0.0007 to 13 box lengths. At order 1, where ell
matters least, that takes the longest mode's standard deviation from 8 (nearly all the
mass in one peak) to 0.06 (nearly uniform); higher orders span more in both directions.
It is wide enough for the evidence to choose, and its light tails suit NUTS. On a single
grid it is multiplied by exp(-(cell width / ell)^2), which excludes fields that are too
rough for the cells to resolve.
"""

import math
from functools import cache
from statistics import NormalDist
from typing import Any

import numpy as np

from pmfield.core.grid import Grid
from pmfield.kernels.compile import Array
from pmfield.kernels.field.prior import Prior
from pmfield.kernels.search.scans import HyperparameterGrid

LOG_MEDIAN, LOG_SD = math.log(0.1), 2.5
# The prior standard deviations of the slope and curvature, in the middle of a unit box.
SLOPE_SD, CURVATURE_SD = 10.0, 100.0
# Beyond this, in either direction, the field is rigid or unconstrained to roundoff.
_MAX_ABS_LOG_VARIANCE = 150.0
_MAX_GRID_LOG_VARIANCE = 120.0  # Where a hyperparameter grid ends. Scans stop earlier.
_CAUCHY_SCALE = 5.0  # Of the log prior variance.


def build_paper_prior(
    grid: Grid, order: int, length: float, anchor: float | None = None
) -> Prior:
    """Return Eq. 3 of Nemenman and Bialek, on an axis whose unit is `length`.

    The `anchor` is by default halfway through the cells.
    """
    anchor = (grid.cells - 1) / 2 if anchor is None else float(anchor)
    return Prior(
        order,
        grid.periodic,
        steps=grid.steps / length,
        extra_variance=np.zeros(grid.cells),
        anchor=anchor,
        slope_variance=SLOPE_SD**2,
        curvature_variance=CURVATURE_SD**2,
        anchor_variance_factor=0.0,
    )


def get_cutoff(grid: Grid) -> float:
    """Return the ell / L below which the default hyperprior vanishes quickly."""
    return float(grid.steps.min() / grid.length)


def compute_log_hyperprior(log_scale: Any, cutoff: float = 0.0) -> Any:
    """Return the default log prior of log(ell / L), up to a constant."""
    log_normal = -0.5 * ((log_scale - LOG_MEDIAN) / LOG_SD) ** 2
    return log_normal - cutoff**2 * np.exp(-2 * log_scale)


def compute_log_prior_variance(scale: float, order: int) -> float:
    """Return the log prior variance at which ell is `scale` units of the axis."""
    log_variance = -(2 * order - 1) * math.log(max(scale, 1e-300))
    return min(max(log_variance, -_MAX_ABS_LOG_VARIANCE), _MAX_ABS_LOG_VARIANCE)


def thin_grid(grid: HyperparameterGrid, stride: int) -> HyperparameterGrid:
    """Keep every `stride`-th point, with the prior mass that is nearest to it."""
    if stride == 1:
        return grid
    masses, positions = np.exp(grid.log_priors), np.arange(grid.log_priors.size)
    cells, remainders = np.divmod(positions, stride)
    shifted = masses * remainders / stride
    kept = np.bincount(cells, masses - shifted)
    kept[1:] += np.bincount(cells, shifted)[:-1]
    return HyperparameterGrid(grid.log_prior_variances[::stride].copy(), np.log(kept))


def build_single_point_grid(log_prior_variance: float) -> HyperparameterGrid:
    return HyperparameterGrid(np.array([log_prior_variance]), np.zeros(1))


def build_lognormal_grid(size: float, order: int) -> HyperparameterGrid:
    """Discretise the default hyperprior without its cutoff, for `size` points."""
    power = 2 * order - 1
    step = 0.5 * order
    hyperprior = NormalDist(-power * LOG_MEDIAN, power * LOG_SD)
    log_variances = _list_log_variances(size, step)
    cdf = np.array([hyperprior.cdf(u + step / 2) for u in log_variances])
    return _build_grid(log_variances, cdf)


def build_cauchy_grid(size: float, order: int, centre: float) -> HyperparameterGrid:
    """Discretise a Cauchy hyperprior, whose heavy tail allows a rigid field."""
    return _build_cauchy_grid(round_size(size), 0.75 + 0.5 * order, centre)


def round_size(size: float) -> float:
    """Round a sample size to a power of 2, which keeps the caches of grids small."""
    return 2.0 ** round(math.log2(size))


@cache
def _build_cauchy_grid(size: float, step: float, centre: float) -> HyperparameterGrid:
    log_variances = _list_log_variances(size, step)
    angles = np.arctan((log_variances + step / 2 - centre) / _CAUCHY_SCALE)
    return _build_grid(log_variances, 0.5 + angles / np.pi)


def _list_log_variances(size: float, step: float) -> Array:
    """Start from a variance so small that `size` points cannot move the field."""
    first = math.floor((-math.log(max(size, 1.0)) - 1) / step) * step
    return np.arange(first, _MAX_GRID_LOG_VARIANCE, step)


def _build_grid(log_variances: Array, cdf: Array) -> HyperparameterGrid:
    """Give each point the prior mass around it. The first also takes all below it."""
    masses = np.maximum(np.diff(cdf, prepend=0.0), 1e-17)
    return HyperparameterGrid(log_variances, np.log(masses))
