"""Other density estimators that install from PyPI, each with its own defaults.

Each takes the values and their bounds, and returns a density function.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import suftware
from arviz_stats.base import array_stats
from KDEpy import FFTKDE
from scipy import stats

from comparisons.zoo import Array, Bounds, Pdf


def _compute_limits(x: Array, bounds: Bounds, padding: float) -> list[float]:
    low, high = x.min(), x.max()
    padded = low - padding * (high - low), high + padding * (high - low)
    return [
        float(end if bound is None else bound)
        for bound, end in zip(bounds, padded, strict=True)
    ]


def interpolate_pdf(grid: Array, density: Array) -> Pdf:
    """Return the linear interpolant of `density`, normalised to area 1."""
    density = np.maximum(density, 0)
    if not 0 < np.trapezoid(density, grid) < np.inf:
        raise RuntimeError("The estimate has no finite area.")
    return partial(
        np.interp, xp=grid, fp=density / np.trapezoid(density, grid), left=0, right=0
    )


def fit_suftware(x: Array, bounds: Bounds, draws: int = 0) -> suftware.DensityEstimator:
    try:
        return suftware.DensityEstimator(
            x,
            bounding_box=_compute_limits(x, bounds, 0.2),
            num_posterior_samples=draws,
            seed=0,
        )
    except SystemExit:
        raise RuntimeError("SUFTware exited.") from None


def estimate_with_suftware(x: Array, bounds: Bounds) -> Pdf:
    low, high = _compute_limits(x, bounds, 0.2)
    grid = np.linspace(low, high, 1000)
    return interpolate_pdf(
        grid, np.nan_to_num(fit_suftware(x, bounds).evaluate(grid), posinf=0)
    )


def estimate_with_kdepy(x: Array, bounds: Bounds) -> Pdf:
    return interpolate_pdf(*FFTKDE(bw="ISJ").fit(x).evaluate())


def estimate_with_arviz(x: Array, bounds: Bounds) -> Pdf:
    limits = None if bounds == (None, None) else _compute_limits(x, bounds, 0.0)
    return interpolate_pdf(*array_stats.kde(x, custom_lims=limits)[:2])


def estimate_with_scipy(x: Array, bounds: Bounds) -> Pdf:
    return stats.gaussian_kde(x)


PEERS: dict[str, Callable[[Array, Bounds], Pdf]] = {
    "SUFTware": estimate_with_suftware,
    "KDEpy": estimate_with_kdepy,
    "ArviZ": estimate_with_arviz,
    "SciPy": estimate_with_scipy,
}
