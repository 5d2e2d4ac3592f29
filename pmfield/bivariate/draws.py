"""Posterior draws of a joint density, in the user's units."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from pmfield.bivariate.ensemble import Ensemble
from pmfield.bivariate.inference import JointContents
from pmfield.data.points import read_points
from pmfield.kernels.compile import Array
from pmfield.validation import as_draw_count


class JointDraws:
    """Posterior draws of a density in the plane, from `JointFit.draws`.

    Examples
    --------
    >>> points = np.random.default_rng(0).normal(size=(200, 2))
    >>> draws = pmf.fit_joint(points).draws(10, random_state=0)
    >>> len(draws)
    10
    >>> draws.pdf([[0, 0], [1, 1], [2, 2]]).shape
    (10, 3)
    """

    def __init__(self, contents: JointContents, ensemble: Ensemble) -> None:
        self.contents = contents
        self.ensemble = ensemble

    def __len__(self) -> int:
        return self.ensemble.size

    def __repr__(self) -> str:
        return f"JointDraws({len(self)} densities)"

    def logpdf(self, points: ArrayLike) -> Array:
        """Evaluate the log of each draw.

        Parameters
        ----------
        points
            An array of shape (..., 2), or a table with the two columns.

        Returns
        -------
        ndarray
            Of shape (draws, ...).
        """
        as_draw_count(len(self), max(np.size(points) // 2, 1))
        return evaluate_at_points(self.contents, self.ensemble.logpdf, points)

    def pdf(self, points: ArrayLike) -> Array:
        """Evaluate each draw. The arguments and the shape are those of `logpdf`."""
        return np.exp(self.logpdf(points))


def evaluate_at_points(
    contents: JointContents, latent_logpdf: Callable[[Array], Array], points: ArrayLike
) -> Array:
    """Evaluate a log density of latent points (2, n) at the user's points (..., 2)."""
    x, y = contents.columns
    array = read_points(points, (x.name, y.name), (x.time_encoding, y.time_encoding))
    flat = array.reshape(-1, 2).T
    is_inside = contents.axes.contains(flat)
    inside = flat[:, is_inside]
    latent = contents.axes.to_latent(inside, contents.size)
    values = latent_logpdf(latent) + contents.axes.compute_log_jacobian(inside, latent)
    logs = np.full((*values.shape[:-1], is_inside.size), -np.inf)
    logs[..., is_inside] = values
    logs[..., np.isnan(flat).any(axis=0)] = np.nan
    return logs.reshape(values.shape[:-1] + array.shape[:-1])[()]
