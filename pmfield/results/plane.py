"""The posterior of a field on a pair of grids, as `from_posterior` returns it."""

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from pmfield.core.draws import Draws
from pmfield.core.estimate import Estimate
from pmfield.kernels.compile import Array
from pmfield.lattice.plane import Plane
from pmfield.results.fit import Fit
from pmfield.validation import as_draw_count, as_floats, as_probability

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class PlaneFit:
    """Draws of a density on a pair of grids.

    Parameters
    ----------
    plane : Plane
        The grids.
    masses : ndarray
        The probability of each cell in each draw, with the shape (draws, Gx, Gy).
    interpolate : bool
        Whether the density is bilinear between the centres, or constant in each cell.
    """

    def __init__(self, plane: Plane, masses: Array, interpolate: bool) -> None:
        self.grids, self.masses = plane.grids, masses
        self._densities = masses / (plane.area_fractions * plane.length**2)
        self._interpolate = interpolate

    def __repr__(self) -> str:
        return "PlaneFit({} densities on {} × {} cells)".format(*self.masses.shape)

    def pdf(self, points: ArrayLike) -> Array:
        """Evaluate the mean of the draws.

        Parameters
        ----------
        points : array_like
            With x and y on the last axis.

        Returns
        -------
        ndarray
        """
        return self._evaluate(self._densities.mean(axis=0), points)

    def band(self, points: ArrayLike, prob: float = 0.9) -> tuple[Array, Array]:
        """Compute the pointwise credible band of the density.

        Parameters
        ----------
        points : array_like
            With x and y on the last axis.
        prob : float, default 0.9
            The probability between the two ends.

        Returns
        -------
        lower, upper : ndarray
        """
        tail = (1 - as_probability(prob)) / 2
        as_draw_count(len(self.masses), max(np.size(points) // 2, 1))
        draws = self._evaluate(self._densities, points)
        lower, upper = np.quantile(draws, [tail, 1 - tail], axis=0)
        return lower, upper

    def probability(self, mask: ArrayLike) -> Estimate:
        """Estimate the probability of a set of cells.

        Parameters
        ----------
        mask : array_like of bool
            True in those cells, with the shape (Gx, Gy).

        Returns
        -------
        Estimate
        """
        if np.shape(mask) != self.masses.shape[1:]:
            raise ValueError(
                f"mask must have the shape {self.masses.shape[1:]}, "
                f"not {np.shape(mask)}."
            )
        return Estimate(self.masses[:, np.asarray(mask, bool)].sum(axis=1))

    def marginal(self, axis: int) -> Fit:
        """Return the distribution of one coordinate.

        Parameters
        ----------
        axis : {0, 1}
            0 for x, or 1 for y.

        Returns
        -------
        Fit
        """
        if axis not in (0, 1):
            raise ValueError(f"axis must be 0 or 1, not {axis!r}.")
        grid = self.grids[axis]
        logs = np.log(self.masses.sum(axis=2 - axis).clip(1e-300) / grid.widths)
        ells = np.full(len(logs), np.nan)
        return Fit.from_draws(Draws(grid, logs, ells, self._interpolate))

    def plot(self, ax: Axes | None = None, **options: Any) -> Axes:
        """Draw the mean density in each cell.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            By default, the current axes.
        **options
            Passed to `pcolormesh`.

        Returns
        -------
        matplotlib.axes.Axes
        """
        import matplotlib.pyplot as plt

        ax = ax or plt.gca()
        edges = (grid.edges for grid in self.grids)
        mesh = ax.pcolormesh(*edges, self._densities.mean(axis=0).T, **options)
        ax.figure.colorbar(mesh, ax=ax, label="density")
        return ax

    def _evaluate(self, densities: Array, points: ArrayLike) -> Array:
        """Evaluate (..., Gx, Gy) `densities`, which are 0 outside the grids."""
        points = as_floats(points, "points")
        if points.shape[-1:] != (2,):
            raise ValueError(f"Points must have the shape (n, 2), not {points.shape}.")
        x_weights, y_weights = (
            self._weigh_cells(k, points[..., k].ravel()) for k in range(2)
        )
        values = sum(
            u * v * densities[..., i, j] for i, u in x_weights for j, v in y_weights
        )
        return np.reshape(values, densities.shape[:-2] + points.shape[:-1])

    def _weigh_cells(self, axis: int, x: Array) -> list[tuple[Any, Any]]:
        """Return the (cell, weight) pairs that interpolate along one axis."""
        grid = self.grids[axis]
        is_inside = np.isfinite(x) & (grid.periodic | (x == x.clip(*grid.support[:2])))
        weight = np.where(np.isnan(x), np.nan, is_inside)
        x = np.where(is_inside, x, grid.centers[0])
        if not self._interpolate:
            return [(grid.locate(x), weight)]
        cell, fraction = np.divmod(grid.compute_fractional_index(x), 1)
        first, second = ((cell.astype(int) + k) % grid.cells for k in range(2))
        return [(first, weight * (1 - fraction)), (second, weight * fraction)]
