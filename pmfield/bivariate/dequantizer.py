"""The latent interval that each tied value stands for.

Left as points, ties would reward a spike on every recorded value.
"""

from typing import NamedTuple

import numpy as np

from pmfield.bivariate.axes import Axis
from pmfield.bivariate.margin import clip_quantiles
from pmfield.core.atoms import find_nearest
from pmfield.data.ties.assignment import fit_tie_model
from pmfield.kernels.compile import Array

_MAX_IGNORED_COUNT = 3  # Fewer copies of a value cannot support a spike.
_MIN_RESOLVED_MASS = 1e-12  # A difference of cdf values has no digits below this.


class Dequantizer(NamedTuple):
    """The cell of each distinct value of a column, in quantiles of the margin."""

    axis: Axis
    size: float
    values: Array = np.empty(0)  # Rising. Empty if the column is exact.
    quantiles: Array = np.empty(0)  # Of the middle of each cell.
    masses: Array = np.empty(0)

    def locate(self, x: Array) -> Array:
        """Return the latent value in the middle of each recorded value's cell."""
        axis = self.axis
        if axis.is_rank_based:
            latent = self._to_latent(axis.to_recorded_quantiles(x))
        else:
            latent = axis.to_latent(x, self.size)
        if self.values.size:
            index = np.searchsorted(self.values[:-1], x)
            has_cell = (self.values[index] == x) & (self.masses[index] > 0)
            latent[has_cell] = self._to_latent(self.quantiles[index[has_cell]])
        return latent

    def find_masses(self, latent: Array) -> Array:
        """Return the mass of the cell around each latent value."""
        if not self.values.size:
            return np.zeros(latent.shape)
        density = self.axis.latent_density
        quantiles = density.cdf(latent)
        # Points of a coreset can lie between the values.
        masses = np.interp(quantiles, self.quantiles, self.masses, period=1)
        if density.periodic:
            return masses
        return np.minimum(masses, 2 * np.minimum(quantiles, 1 - quantiles))

    def move_within_cells(self, latent: Array, fractions: Array) -> Array:
        """Return the points at `fractions` (s,) or (n, s) of each cell's mass."""
        masses = self.find_masses(latent)[:, None]
        centers = self.axis.latent_density.cdf(latent)[:, None]
        moved = self._to_latent(centers + masses * (fractions - 0.5))
        return np.where(masses > _MIN_RESOLVED_MASS, moved, latent[:, None])

    def _to_latent(self, quantiles: Array) -> Array:
        return self.axis.latent_density.ppf(clip_quantiles(self.axis.wrap(quantiles)))


def create_dequantizer(
    axis: Axis, x: Array, counts: Array, masses: Array, size: float, ties: str
) -> Dequantizer:
    """Find the cells of a column's values `x`, with these frequencies and masses."""
    values, index = np.unique_inverse(x)
    counts = np.bincount(index, counts)
    if axis.is_rank_based:
        quantiles, cell_masses = compute_recorded_cells(axis, values)
    else:
        assignment = fit_tie_model(values, axis.support, counts, ties=ties)
        lower = _compute_cdf(axis, values, assignment.lower)
        upper = _compute_cdf(axis, values, assignment.upper)
        quantiles, cell_masses = (lower + upper) / 2, upper - lower
    cell_masses[cell_masses < _MIN_RESOLVED_MASS] = 0
    # A tie with no rounding cell, as in panel data, stands for its range of ranks.
    is_unexplained = (cell_masses == 0) & (counts > _MAX_IGNORED_COUNT)
    cell_masses[is_unexplained] = (
        np.bincount(index, masses)[is_unexplained] / masses.sum()
    )
    if not cell_masses.any():
        return Dequantizer(axis, size)
    quantiles = axis.wrap(quantiles)
    if not axis.latent_density.periodic:
        quantiles = quantiles.clip(cell_masses / 2, 1 - cell_masses / 2)
    return Dequantizer(axis, size, values, quantiles, cell_masses)


def compute_recorded_cells(axis: Axis, values: Array) -> tuple[Array, Array]:
    """Return the mid-distribution function and the probability of recorded values."""
    assert axis.column is not None
    atoms = axis.column.atoms.values
    if atoms.size:  # Roundoff may have moved a value slightly off its atom.
        index, is_atom = find_nearest(atoms, values)
        values = np.where(is_atom, atoms[index], values)
    distinct, index = np.unique_inverse(values)
    gaps = np.diff(distinct)
    offsets = np.minimum(np.r_[gaps, np.inf], np.r_[np.inf, gaps])[index] / 4
    offsets[np.isinf(offsets)] = 1e-9 * axis.scale
    below = axis.to_recorded_quantiles(values - offsets)
    above = axis.to_recorded_quantiles(values + offsets)
    return (below + above) / 2, np.array(axis.column.pmf(values))


def _compute_cdf(axis: Axis, values: Array, ends: Array) -> Array:
    """Return the cdf at the `ends` of the cells of `values`, unwrapped on a circle."""
    z = axis.standardize(values) + (ends - values) / axis.scale
    if not axis.density.periodic:
        return axis.density.cdf(z)
    lower, upper = axis.density.support()
    turns, remainders = np.divmod(z - lower, upper - lower)
    return turns + axis.density.cdf(lower + remainders)
