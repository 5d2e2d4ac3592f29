"""The average of several models' smooth laws, in each of many rows."""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np
from scipy.optimize import elementwise
from scipy.special import ndtri

from pmfield.core.density import Density
from pmfield.data.support import Support
from pmfield.kernels.compile import Array
from pmfield.regression.engine.laws import ABOVE, BELOW, DENSITY, RowLaws
from pmfield.regression.rows import Indices

_QUANTILE_TOLERANCE = 1e-10  # In normal scores.


class PooledLaws(NamedTuple):
    """One continuous distribution, as the law of every row."""

    density: Density

    def evaluate(self, y: Array, side: int, rows: Indices | None = None) -> Array:
        methods = {
            DENSITY: self.density.pdf,
            BELOW: self.density.cdf,
            ABOVE: self.density.sf,
        }
        return methods[side](y)


class LawMixture(NamedTuple):
    laws: Sequence[RowLaws | PooledLaws]
    weights: Array
    support: Support

    def evaluate(self, y: Array, side: int, rows: Indices | None = None) -> Array:
        """Return the density, or the probability on one side, at (rows or 1, k) `y`."""
        parts = zip(self.laws, self.weights, strict=True)
        return reduce(np.add, (w * law.evaluate(y, side, rows) for law, w in parts))

    def compute_quantiles(self, levels: Array) -> Array:
        """Return the quantiles at (rows, k) `levels`."""
        first = self.laws[0]
        if isinstance(first, PooledLaws):
            return first.density.ppf(levels)
        result = np.where(levels == 0, self.support.lower, np.nan)
        result[levels == 1] = self.support.upper
        for side, tails in ((BELOW, levels), (ABOVE, 1 - levels)):
            is_chosen = (tails > 0) & (tails <= 0.5)
            if is_chosen.any():
                rows = np.nonzero(is_chosen)[0]
                result[is_chosen] = self._solve(
                    first, side, rows, ndtri(tails[is_chosen])
                )
        return result

    def _solve(self, first: RowLaws, side: int, rows: Indices, scores: Array) -> Array:
        """Solve for residuals of `first`, in which normal scores are near linear."""

        def convert(z: Array, rows: Indices) -> Array:
            return first.axis.inverse(first.locations[rows] + first.scales[rows] * z)

        def compute_error(z: Array, rows: Array, scores: Array) -> Array:
            index = rows.astype(np.intp)
            tails = self.evaluate(convert(z, index)[:, None], side, index)[:, 0]
            return ndtri(tails.clip(1e-320, 1 - 1e-16)) - scores

        starts, arguments = -side * scores, (rows, scores)
        search = elementwise.bracket_root(
            compute_error,
            starts - 0.5,
            starts + 0.5,
            factor=4,
            args=arguments,
            maxiter=200,
        )
        tolerances = {"fatol": _QUANTILE_TOLERANCE, "xatol": 1e-13}
        root = elementwise.find_root(
            compute_error, search.bracket, args=arguments, tolerances=tolerances
        )
        # Beside a pole, a quantile may be closer to the bound than the axis resolves.
        ends = np.where(side * search.f_bracket[0] < 0, -np.inf, np.inf)
        return convert(np.where(search.success, root.x, ends), rows).clip(
            *self.support[:2]
        )
