"""Joint draws of a density."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import overload

import numpy as np
from numpy.typing import ArrayLike

from pmfield.core.atoms import NO_ATOMS, Atoms
from pmfield.core.density import Density, create_densities
from pmfield.core.estimate import Estimate
from pmfield.core.grid import Grid
from pmfield.core.quantizer import Quantizer
from pmfield.kernels.compile import Array
from pmfield.progress import track_progress
from pmfield.validation import as_draw_count, as_floats

_ESS_POINT_COUNT = 32


@dataclass(frozen=True, eq=False, repr=False)
class Draws(Sequence[Density]):
    """Distributions from a posterior, as a sequence of `Density`.

    Parameters
    ----------
    grid
        The cells that all the draws share.
    logs
        The log of each curve at the cells' centres, with the shape (draws, cells). Each
        curve has area 1.
    ell
        The smoothness scale of each draw, or NaN where that has no unit.
    interpolate
        Whether the log is linear between centres. If not, it is constant in each cell.
    atoms
        Point masses, whose `masses` have the shape (draws, atoms).
    quantizer
        The rounding that all the draws share.

    Examples
    --------
    >>> fit = pmf.fit(np.random.default_rng(0).normal(size=200))
    >>> draws = fit.draws(50, random_state=0)
    >>> len(draws), round(draws[0].median())
    (50, 0)
    """

    grid: Grid
    logs: Array
    ell: Array
    interpolate: bool = True
    atoms: Atoms = NO_ATOMS
    quantizer: Quantizer | None = None

    def __len__(self) -> int:
        return len(self.logs)

    @overload
    def __getitem__(self, index: int) -> Density: ...
    @overload
    def __getitem__(self, index: slice) -> list[Density]: ...
    def __getitem__(self, index: int | slice) -> Density | list[Density]:
        return self._densities[index]

    def __repr__(self) -> str:
        return f"Draws({len(self)} densities on {self.grid.cells} cells)"

    @cached_property
    def density(self) -> Array:
        """Each `pdf` at the cells' centres, with the shape (draws, cells)."""
        return np.exp(self.logs) * self.areas[:, None]

    @cached_property
    def areas(self) -> Array:
        """The probability that each draw leaves outside its atoms."""
        return np.maximum(1 - self._atom_masses.sum(axis=1), 0.0)

    @cached_property
    def ess(self) -> float:
        """ArviZ's bulk effective sample size, at its lowest along the curve.

        The draws come from Markov chains. Below 100, ask for more draws or use NUTS.
        """
        from arviz_stats.base import array_stats

        cells = np.linspace(0, self.grid.cells - 1, _ESS_POINT_COUNT).astype(int)
        return float(np.fmin.reduce(array_stats.ess(np.exp(self.logs.T[cells, None]))))

    def draws(self, size: int, rng: np.random.Generator) -> Draws:
        """Choose some of these draws at random.

        Parameters
        ----------
        size
            How many to choose. Draws repeat only if it exceeds their number.
        rng
            A NumPy generator.

        Returns
        -------
        Draws

        Examples
        --------
        >>> rng = np.random.default_rng(0)
        >>> len(pmf.fit(rng.normal(size=200)).draws(50).draws(5, rng))
        5
        """
        chosen = rng.choice(len(self), size, replace=size > len(self))
        atoms = self.atoms._replace(masses=self._atom_masses[chosen])
        return replace(self, logs=self.logs[chosen], ell=self.ell[chosen], atoms=atoms)

    def pdf(self, x: ArrayLike) -> Array:
        """Evaluate the density of every draw.

        Parameters
        ----------
        x
            Points, in any shape.

        Returns
        -------
        ndarray of shape (draws, *x.shape)

        Examples
        --------
        >>> fit = pmf.fit(np.random.default_rng(0).normal(size=200))
        >>> fit.draws(50).pdf([0, 1, 2]).shape
        (50, 3)
        """
        x = as_floats(x, "x")
        return self.summary(lambda density: density.pdf(x)).draws

    def summary(self, func: Callable[[Density], ArrayLike]) -> Estimate:
        """Apply a function to every draw.

        Parameters
        ----------
        func
            A function from a `Density` to a number or an array.

        Returns
        -------
        Estimate

        Examples
        --------
        >>> fit = pmf.fit(np.random.default_rng(0).normal(size=200))
        >>> print(f"{fit.draws(50, 0).summary(pmf.Density.std):.0f}")
        1 (90%: 1 to 1)
        """
        first = as_floats(func(self[0]), "the function's values")
        as_draw_count(len(self), max(first.size, 1))
        others = map(func, track_progress(self[1:], "summarising draws"))
        return Estimate(np.array([first, *others], dtype=float))

    @cached_property
    def _densities(self) -> list[Density]:
        grid, atoms = self.grid, self.atoms._replace(masses=self._atom_masses)
        knots, logs = grid.build_curve(self.logs, self.interpolate)
        return create_densities(
            knots, logs, grid.tails, grid.periodic, atoms, self.quantizer
        )

    @property
    def _atom_masses(self) -> Array:
        return self.atoms.masses.reshape(len(self), self.atoms.values.size)
