"""The backend's lattice model and hyperprior, written in PyMC.

Each model records the probability of every cell as ``mass``.
"""

from typing import Any

import numpy as np
import pymc as pm
from numpy.typing import NDArray

import pmfield as pmf


def build_points_model(x: NDArray, grid: pmf.Grid, order: int) -> pm.Model:
    """Build the model of the points `x`, with a piecewise constant density."""
    with pm.Model() as model:
        phi = _add_field(grid, order)
        pmf.FieldDensity("x", phi=phi, grid=grid, interpolate=False, observed=x)
    return model


def build_counts_model(grid: pmf.Grid, order: int) -> pm.Model:
    """Build the same model of the ``pm.Data`` "counts". Its cost is free of N."""
    with pm.Model() as model:
        counts = pm.Data("counts", np.ones(grid.cells))
        pmf.FieldCounts("n", phi=_add_field(grid, order), grid=grid, observed=counts)
    return model


def _add_field(grid: pmf.Grid, order: int) -> Any:
    ell = pmf.SmoothnessScale("ell", grid=grid)
    phi = pmf.FieldPrior("phi", ell=ell, order=order, grid=grid)
    pm.Deterministic("mass", pm.math.softmax(-phi))
    return phi
