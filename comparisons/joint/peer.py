"""GetDist with its defaults, for independent samples and known bounds."""

import contextlib
import io
import logging
from typing import Any

import numpy as np
from getdist import MCSamples
from scipy.interpolate import RegularGridInterpolator

from comparisons.joint.plane import Array, Bounds, Pdf


def getdist_density(points: Array, bounds: Bounds) -> Any:
    ranges = dict(zip("xy", bounds, strict=True))
    logging.disable(logging.WARNING)  # It reports on its bins through the root logger.
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            samples = MCSamples(
                samples=points, names=["x", "y"], ranges=ranges, sampler="uncorrelated"
            )
            return samples.get2DDensity("x", "y")
    finally:
        logging.disable(logging.NOTSET)


def getdist_pdf(points: Array, bounds: Bounds) -> Pdf:
    """The density up to a constant factor."""
    found = getdist_density(points, bounds)
    heights = np.maximum(found.P.T, 0)
    return RegularGridInterpolator(
        (found.x, found.y), heights, bounds_error=False, fill_value=0.0
    )
