"""Point masses."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pmfield.kernels.compile import Array
from pmfield.validation import as_floats, raise_if_any, require_finite


class Atoms(NamedTuple):
    """Increasing `values`, and the probability of each.

    In `Draws`, `masses` has one row for each draw.
    """

    values: Array
    masses: Array

    def mass_at(self, x: Array) -> Array:
        """Return the mass at each x, which may differ from a value by roundoff."""
        if not self.values.size:
            return np.where(np.isnan(x), np.nan, 0.0)
        index, is_equal = find_nearest(self.values, x)
        return np.where(np.isnan(x), np.nan, self.masses[index] * is_equal)


NO_ATOMS = Atoms(np.empty(0), np.empty(0))


def find_nearest(values: Array, x: Array) -> tuple[NDArray[np.intp], NDArray[np.bool_]]:
    """Return the index of the nearest of increasing `values`, and whether x equals it.

    Equality allows for float32 roundoff, within a small fraction of the nearest gap.
    """
    gaps = np.diff(values)
    index = np.searchsorted(values[:-1] + gaps / 2, x)
    tolerances = 1e-7 * np.abs(values)
    if gaps.size:
        nearest_gaps = np.minimum(np.append(gaps, np.inf), np.append(np.inf, gaps))
        tolerances = np.clip(tolerances, 1e-9 * nearest_gaps, 1e-3 * nearest_gaps)
    return index, np.abs(x - values[index]) <= tolerances[index]


def as_atoms(atoms: Atoms) -> Atoms:
    """Return a checked copy."""
    values, masses = (np.array(as_floats(array, "atoms")) for array in atoms)
    if values.ndim != 1 or masses.shape != values.shape:
        raise ValueError(
            f"Atoms need one mass for each value, not the shapes {values.shape} and "
            f"{masses.shape}."
        )
    require_finite(values, "atoms")
    raise_if_any(values[1:] <= values[:-1], "gaps between atoms", "do not rise")
    is_invalid = ~(masses >= 0) | (masses.cumsum() > 1 + 1e-9)
    raise_if_any(is_invalid, "masses", "are below 0 or add up past 1")
    return Atoms(values, masses)
