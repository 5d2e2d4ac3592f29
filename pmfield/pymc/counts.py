"""Binned counts as observations of a field."""

from typing import Any

import numpy as np
import pytensor.tensor as pt
from numpy.typing import ArrayLike
from pytensor.tensor import TensorLike, TensorVariable

from pmfield.core.density import Density
from pmfield.core.grid import Grid
from pmfield.kernels.compile import Array
from pmfield.kernels.density.likelihood import TINY
from pmfield.lattice.plane import as_plane, is_grid_pair
from pmfield.pymc.arguments import (
    align_columns,
    as_count_rows,
    as_field,
    as_tensor,
    require_grid,
    require_non_negative,
    require_observable,
    require_total,
)
from pmfield.pymc.plane.observations import PlaneCounts, compute_plane_masses
from pmfield.pymc.poisson import Counts
from pmfield.validation import as_vector, raise_if_any, sort_by_bin


class FieldCounts:
    """A histogram: each bin's count is Poisson with mean `total` times the bin's mass.

    The field's posterior is that of the multinomial likelihood, whatever the total.
    Each bin has its own log-likelihood, so LOO works.

    Parameters
    ----------
    name : str
        The variable's name in the model.
    phi : tensor_like of float
        A field, or a batch of them. Its density is taken as constant in each cell.
    grid : Grid or pair of Grid
        On a pair the counts are (Gx, Gy), and this is a log-Gaussian Cox process.
    total : tensor_like of float, optional
        The expected sum of the counts of each field, at an exposure of 1. By default it
        is such that the means add up to the observed sum.
    exposure : tensor_like of float, optional
        Each bin's observation time or efficiency. It multiplies the bin's mean, so that
        `total` times the density is the rate of events per unit of exposure.
    edges : array_like, optional
        The edges of the bins, increasing from one end of the grid to the other. By
        default the bins are the cells.
    observed : array_like of int, optional
        The counts, with the bins on the last axis.
    **kwargs
        As for any PyMC distribution, such as `dims` or `shape`.

    Returns
    -------
    TensorVariable
        A Poisson variable with one entry for each bin.

    Examples
    --------
    >>> import pymc as pm
    >>> grid = pmf.Grid(0, 1, 4)
    >>> with pm.Model() as model:
    ...     phi = pmf.FieldPrior("phi", ell=0.2, grid=grid)
    ...     counts = pmf.FieldCounts("counts", phi, grid, observed=[3, 9, 4, 0])
    >>> model.observed_RVs
    [counts]
    """

    def __new__(  # type: ignore[misc]
        cls,
        name: str,
        phi: TensorLike,
        grid: Grid | tuple[Grid, Grid],
        *,
        total: TensorLike | None = None,
        exposure: TensorLike | None = None,
        edges: ArrayLike | None = None,
        observed: TensorLike | None = None,
        **kwargs: Any,
    ) -> TensorVariable:
        if is_grid_pair(grid):
            kwargs |= {"total": total, "exposure": exposure, "edges": edges}
            return PlaneCounts(name, phi, grid, observed=observed, **kwargs)
        grid = require_grid(grid)
        columns = {"counts": sort_by_bin(observed), "exposures": exposure}
        observed, exposure = align_columns(columns)
        masses = _compute_exposed_masses(phi, grid, exposure, edges)
        if observed is not None:
            bin_count = grid.cells if edges is None else np.size(edges) - 1
            values = as_count_rows(observed, bin_count, "counts")
            require_observable(values, exposure, "bins")
            observed = observed if isinstance(observed, TensorVariable) else values
            if total is None:
                kwargs["total_axes"] = (-1,)
                total = as_tensor(observed, "counts").sum(axis=-1)
                if exposure is not None:
                    total = total / (masses.sum(axis=-1) + TINY)
        means = require_total(total)[..., None] * masses + TINY
        return Counts(name, means, observed=observed, **kwargs)

    @classmethod
    def dist(
        cls,
        phi: TensorLike,
        grid: Grid | tuple[Grid, Grid],
        *,
        total: TensorLike,
        exposure: TensorLike | None = None,
        edges: ArrayLike | None = None,
        **kwargs: Any,
    ) -> TensorVariable:
        """Create a variable that belongs to no model.

        Parameters
        ----------
        phi, grid, total, exposure, edges
            As in the class.

        Returns
        -------
        TensorVariable
            An unnamed random variable.
        """
        if is_grid_pair(grid):
            kwargs |= {"total": total, "exposure": exposure, "edges": edges}
            return PlaneCounts.dist(phi, grid, **kwargs)
        masses = _compute_exposed_masses(phi, require_grid(grid), exposure, edges)
        return Counts.dist(require_total(total)[..., None] * masses + TINY, **kwargs)

    @staticmethod
    def compute_masses(
        phi: TensorLike, grid: Grid | tuple[Grid, Grid], edges: ArrayLike | None = None
    ) -> TensorVariable:
        """Compute the probability of each bin, for a likelihood of your own.

        Parameters
        ----------
        phi, grid, edges
            As in the class.

        Returns
        -------
        TensorVariable
            The masses of each field, which sum to 1, with the bins on the last axis.

        Examples
        --------
        >>> grid = pmf.Grid(0, 1, 4)
        >>> pmf.FieldCounts.compute_masses(np.zeros(4), grid, [0, 0.1, 1]).eval()
        array([0.1, 0.9])
        """
        if not is_grid_pair(grid):
            return _compute_exposed_masses(phi, require_grid(grid), None, edges)
        if edges is not None:
            raise ValueError("edges cannot be used with a pair of grids.")
        return compute_plane_masses(phi, as_plane(grid), None)


def _compute_exposed_masses(
    phi: Any, grid: Grid, exposure: Any, edges: Any
) -> TensorVariable:
    log_masses = np.log(grid.widths / grid.length) - as_field(phi, grid)
    masses = pt.special.softmax(log_masses, axis=-1)
    bin_count = grid.cells
    if edges is not None:
        positions = _locate_edges(edges, grid)
        masses = _rebin(masses, np.arange(grid.cells + 1.0), positions)
        bin_count = positions.size - 1
    if exposure is None:
        return masses
    shape = require_non_negative(exposure, "exposures")
    if shape and shape[-1] not in (1, bin_count):
        raise ValueError(f"There are {shape[-1]} exposures for {bin_count} bins.")
    return masses * as_tensor(exposure, "exposure")


def _locate_edges(edges: Any, grid: Grid) -> Array:
    """Return `edges` as fractional cell indices, linear in a flat field's mass."""
    edges = as_vector(edges, "edges")
    ends = grid.edges[[0, -1]]
    raise_if_any(~(np.diff(edges) > 0), "bins", "have edges that do not increase")
    if edges.size < 2 or not np.allclose(
        edges[[0, -1]], ends, 0, 1e-3 * grid.widths.min()
    ):
        raise ValueError(
            f"edges must run from {ends[0]} to {ends[1]}, the grid's ends."
        )
    flat = Density(*grid.build_curve(np.zeros(grid.cells)), grid.tails)
    cdf = (lambda x: x) if grid.periodic else flat.cdf
    positions = np.interp(
        cdf(edges[1:-1]), cdf(grid.edges), np.arange(grid.cells + 1.0)
    )
    return np.r_[0, positions, grid.cells]


def _rebin(
    masses: TensorVariable, old_edges: Array, new_edges: Array
) -> TensorVariable:
    """Divide masses that are uniform in the old bins among the new ones."""
    cuts = np.union1d(old_edges, new_edges)
    source = np.searchsorted(old_edges, cuts[:-1], side="right") - 1
    target = np.searchsorted(new_edges, cuts[:-1], side="right") - 1
    overlaps = masses[..., source] * (np.diff(cuts) / np.diff(old_edges)[source])
    result = pt.zeros((*tuple(masses.shape)[:-1], new_edges.size - 1), "float64")
    return result[..., target].inc(overlaps)
