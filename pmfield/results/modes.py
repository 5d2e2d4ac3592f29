"""The modes of a density, and their posterior."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from pmfield.core.atoms import find_nearest
from pmfield.core.density import Density
from pmfield.core.estimate import Estimate
from pmfield.kernels.compile import Array
from pmfield.kernels.density.peaks import find_prominent_peaks


@dataclass(frozen=True, eq=False, repr=False)
class Modes:
    """The modes of each posterior draw, as `Fit.modes` returns them.

    Parameters
    ----------
    draws
        For each draw, the increasing positions of its modes.

    Examples
    --------
    >>> x = np.random.default_rng(0).normal([2, 12], size=(500, 2)).ravel()
    >>> modes = pmf.fit(x).modes(prominence=0.2)
    >>> modes.probabilities
    {2: 1.0}
    >>> modes.within(0, 5).positions().mean.round()
    array([2.])
    """

    draws: list[Array]

    def __repr__(self) -> str:
        entries = (f"{k}: {p:.2f}" for k, p in self.probabilities.items() if p > 0.005)
        return f"Modes({', '.join(entries)})"

    @property
    def probabilities(self) -> dict[int, float]:
        """The posterior probability of each number of modes."""
        mode_counts, frequencies = np.unique_counts([len(d) for d in self.draws])
        probabilities = frequencies / frequencies.sum()
        return dict(zip(mode_counts.tolist(), probabilities.tolist(), strict=True))

    def positions(self, count: int | None = None) -> Estimate:
        """Estimate the positions of the modes, given their number.

        Parameters
        ----------
        count
            The number of modes. By default, the most probable.

        Returns
        -------
        Estimate
            The positions, from left to right.
        """
        probabilities = self.probabilities
        if count is None:
            count = max(probabilities, key=probabilities.__getitem__)
        if count not in probabilities:
            raise ValueError(f"0 of {len(self.draws)} draws have {count} modes.")
        return Estimate(np.array([d for d in self.draws if len(d) == count]))

    def within(self, lower: float, upper: float) -> Modes:
        """Select the modes in a range.

        Parameters
        ----------
        lower, upper
            The ends of the range, which are included.

        Returns
        -------
        Modes
        """
        return Modes([d[(d >= lower) & (d <= upper)] for d in self.draws])


def find_modes(
    draws: Sequence[Density], prominence: float, wrap_point: float, step: float
) -> Modes:
    """Find the peaks that have `prominence` of the mass above their key saddle.

    Unlike a height, that mass does not depend on the unit, on a pole elsewhere, or on
    how finely a rough field is resolved. On a circle, positions start at `wrap_point`.
    The draws must share their knots and the values of their atoms.
    """
    first = draws[0]
    vertices, compute_heights = _build_polygon(first, step)
    period, is_atom = np.ptp(vertices), np.isin(vertices, first.atoms.values)
    if first.periodic:  # Two periods, so that one can start at any vertex.
        x = np.concatenate((vertices[:-1], vertices + period))
        is_exact = np.concatenate((is_atom[:-1], is_atom))
    else:  # The polygon drops to 0 at each end, so that a bound can be a peak.
        x = np.pad(vertices, 1, "edge")
        is_exact = np.pad(is_atom[1:-1], 2, constant_values=True)

    def find_positions(density: Density) -> Array:
        heights, window = compute_heights(density), slice(None)
        if first.periodic:
            lowest = heights[:-1].argmin()
            window = slice(lowest, lowest + vertices.size)
            heights = np.concatenate((heights[:-1], heights))[window]
        else:
            heights = np.concatenate(([0.0], heights, [0.0]))
        peaks, centers = find_prominent_peaks(x[window], heights, prominence)
        positions = np.where(is_exact[window][peaks], x[window][peaks], centers)
        if first.periodic:
            return np.sort(wrap_point + (positions - wrap_point) % period)
        return positions

    return Modes(list(map(find_positions, draws)))


def _build_polygon(
    template: Density, step: float
) -> tuple[Array, Callable[[Density], Array]]:
    """Return a polygon's vertices, and a function for a draw's relative heights there.

    The polygon follows the curve, and adds a triangle for each atom.
    """
    x, values = template.knots, template.atoms.values
    if not values.size:
        return x, lambda density: np.exp(density.logs - density.logs.max())
    extent = np.ptp(values) or np.ptp(template.ppf([0.001, 0.999])) or np.ptp(x)
    half_width = step or 1e-6 * extent
    # On a lattice, the triangles of neighbouring atoms join into a frequency polygon.
    bases = np.r_[values - half_width, values + half_width]
    nearest, _ = find_nearest(values, bases)
    bases = bases[np.abs(values[nearest] - bases) > half_width / 10]
    x = np.union1d(x, np.r_[values, bases].clip(*template.support()))

    # One entry for each pair of an atom and a vertex under its triangle.
    starts, stops = x.searchsorted([values - half_width, values + half_width])
    atom_index = np.repeat(np.arange(values.size), stops - starts)
    offsets = stops - (stops - starts).cumsum()
    vertex_index = np.arange(atom_index.size) + offsets[atom_index]
    triangles = 1 - np.abs(x[vertex_index] - values[atom_index]) / half_width
    triangles = np.where(triangles > 1e-6, triangles / half_width, 0.0)

    def compute_heights(density: Density) -> Array:
        atom_heights = density.atoms.masses[atom_index] * triangles
        heights = density.pdf(x) + np.bincount(vertex_index, atom_heights, x.size)
        return heights / heights.max()

    return x, compute_heights
