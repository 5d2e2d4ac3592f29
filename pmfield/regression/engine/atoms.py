"""A regression's atoms: point masses with terms of their own, and favourite values.

A favourite value, such as a round wage, takes a fixed multiple of the smooth law's
probability nearby. So each row has heaps where its own values lie.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import softmax

from pmfield.core.density import Density
from pmfield.kernels.compile import Array
from pmfield.regression.engine.candidates import Candidates
from pmfield.regression.engine.features import Features
from pmfield.regression.engine.likelihoods import CategoricalLikelihood
from pmfield.regression.engine.predictors import Predictors
from pmfield.regression.engine.recording import Cells, Observed, Recording
from pmfield.regression.engine.solver import Solution
from pmfield.regression.engine.terms import Role, create_constant, list_terms
from pmfield.regression.interface import Options
from pmfield.results.fit import Fit
from pmfield.univariate.row_removal import MIN_SHARING_ROWS, snap

_MAX_SEPARATE_CATEGORIES = 4  # More categories than this share their terms' priors.
_MAX_FAVOURITES = 250
# In units of 1 / sqrt(sample size). Smaller favourites are within the cdf's error.
_MIN_FAVOURITE_MASS = 0.25
_MAX_CDF_ERROR = 0.9  # In the same units. Beyond it, every value is a favourite.
_MIN_WINDOW_MASS = 0.02
_SCALING_STEPS = 30

type Cdf = Callable[[Array], Array]


@dataclass(frozen=True, eq=False)
class PointMasses:
    """The categories are `values` and, if `basis` has one more row, the smooth part."""

    values: Array
    basis: Array  # (categories, predictors): their log odds.
    predictors: Predictors

    @property
    def is_exhaustive(self) -> bool:
        return len(self.basis) == self.values.size

    def compute_masses(self, predictors: Array) -> Array:
        """Return (rows, values) probabilities, from (predictors, rows)."""
        return softmax(predictors.T @ self.basis.T, axis=1)[:, : self.values.size]


@dataclass(frozen=True, eq=False)
class Favourites:
    values: Array
    windows: Array  # (2, values): each one's neighbourhood.
    # Each one's mass per unit of the smooth probability of its window, and last the
    # mass of the curve, before they are normalised.
    multipliers: Array
    counts: Array  # Of the rows behind each of the multipliers.

    def compute_masses(self, cdf: Cdf, multipliers: Array | None = None) -> Array:
        """Return each one's fraction of the smooth part, as (rows, values)."""
        multipliers = self.multipliers if multipliers is None else multipliers
        edges, index = self._edges
        below = cdf(edges[None])
        masses = np.maximum(below[:, index[1]] - below[:, index[0]], 1e-300)
        masses *= multipliers[..., :-1]
        return masses / (masses.sum(axis=1, keepdims=True) + multipliers[..., -1:])

    def remove_rare_values(self) -> Favourites | None:
        """Give the mass of the values that few rows share to the curve."""
        is_kept = np.append(self.counts[:-1] >= MIN_SHARING_ROWS, True)
        if not is_kept[:-1].any():
            return None
        multipliers, counts = self.multipliers[is_kept], self.counts[is_kept]
        counts[-1] += self.counts[~is_kept].sum()
        multipliers[-1] *= counts[-1] / self.counts[-1]
        values, windows = self.values[is_kept[:-1]], self.windows[:, is_kept[:-1]]
        # A window may end halfway to a rare value.
        windows = snap(windows, np.abs(windows - values).clip(1e-290, 1e300) / 4)
        return Favourites(values, windows, multipliers, counts)

    @cached_property
    def _edges(self) -> tuple[Array, np.ndarray]:
        return np.unique_inverse(self.windows)


def build_category_basis(values: Array, has_smooth_part: bool) -> Array:
    """Return an indicator for each category, and trends across three or more atoms."""
    count = values.size + has_smooth_part
    basis = np.eye(count)[:, : 1 if count == 2 else count]
    if values.size < 3:
        return basis
    trends = np.polynomial.legendre.legvander(np.linspace(-1, 1, values.size), 2)[:, 1:]
    return np.hstack([basis, np.pad(trends, ((0, count - values.size), (0, 0)))])


def create_category_solution(
    basis: Array, atom_count: int, features: Features, options: Options
) -> Solution:
    size = basis.shape[1] - 2 * (atom_count >= 3)
    groups = (
        [(k,) for k in range(size)]
        if size <= _MAX_SEPARATE_CATEGORIES
        else [tuple(range(size))]
    )
    roles = [
        Role(group, "atoms", (0.2, 3.0), 0.5 / len(groups), 24, 3, is_primary=True)
        for group in groups
    ]
    roles += [
        Role((k,), "atoms", (0.2, 4.0), 0.25, 24, 3)
        for k in range(size, basis.shape[1])
    ]
    terms = [create_constant(range(size), 4.0)]
    terms += [term for role in roles for term in list_terms(features, role, options)]
    return Solution(Candidates(terms, basis.shape[1]))


def create_category_likelihood(
    observed: Observed, basis: Array, cdf: Cdf
) -> CategoricalLikelihood:
    """`cdf` is that of the smooth part. An exact smooth value has the likelihood 1."""

    def integrate(cells: Cells) -> Array:
        masses = (cells.weights * np.diff(cdf(cells.edges))).sum(axis=1)
        return np.maximum(masses, 1e-100)

    is_ambiguous = observed.atom_likelihoods.any(axis=1)
    smooth = np.where(is_ambiguous, integrate(observed.cells), 1.0) * observed.is_smooth
    likelihoods = np.c_[observed.atom_likelihoods, smooth][:, : len(basis)]
    windows = np.c_[observed.atom_windows, integrate(observed.window)][:, : len(basis)]
    return CategoricalLikelihood(basis, likelihoods, windows, observed.weights)


def fit_favourites(
    pooled: Fit, recording: Recording, cdf: Cdf, weights: Array
) -> Favourites | None:
    """Give the pooled fit's other atoms their masses, on average over the rows."""
    values, masses = pooled.atoms
    is_point_mass = np.isin(values, recording.point_masses)
    smooth_mass = 1 - pooled.pmf(recording.point_masses).sum()
    if smooth_mass < 1e-6:
        return None
    values, masses = values[~is_point_mass], masses[~is_point_mass]
    error = 1 / pooled.size**0.5
    if masses.max(initial=0) < _MIN_FAVOURITE_MASS * error:
        values = np.setdiff1d(recording.tie_model.values, recording.point_masses)
        if not (pooled.quantizer and 1 < values.size <= _MAX_FAVOURITES):
            return None
        # The pooled curve may follow irregular frequencies that no shared model can.
        masses, ends = pooled.pmf(values), pooled.quantizer.find_upper_edge(values)
        expected = (weights[:, None] * cdf(ends[None])).sum(axis=0) / weights.sum()
        is_listed = masses.sum() > 0.99 * smooth_mass
        if (
            not is_listed
            or np.abs(smooth_mass * expected - masses.cumsum()).max()
            < _MAX_CDF_ERROR * error
        ):
            return None
    kept = np.sort(np.argsort(-masses, kind="stable")[:_MAX_FAVOURITES])
    values, masses = values[kept], masses[kept] / smooth_mass

    # A window reaches halfway to the next favourite, unless that is far away.
    curve = Density(pooled.knots, pooled.logs, pooled.tails)
    radii = np.maximum(masses, _MIN_WINDOW_MASS) * [[-1], [1]]
    windows = curve.ppf((curve.cdf(values) + radii).clip(0, 1))
    middles = np.r_[-np.inf, (values[1:] + values[:-1]) / 2, np.inf]
    windows = windows.clip(middles[:-1], middles[1:])
    cells = np.array(recording.tie_model.find_cells(values))
    windows = np.array(
        [np.minimum(windows[0], cells[0]), np.maximum(windows[1], cells[1])]
    )

    targets = np.append(masses, max(1 - masses.sum(), 1e-9))
    below = cdf(windows.reshape(1, -1)).reshape(-1, 2, values.size)
    shares = np.pad(
        np.diff(below, axis=1)[:, 0].clip(1e-300), ((0, 0), (0, 1)), constant_values=1
    )
    weights = weights[: len(shares)] / weights[: len(shares)].sum()
    multipliers = np.ones(targets.size)
    for _ in range(_SCALING_STEPS):  # Iterative proportional fitting.
        multipliers = targets / np.maximum(
            (weights / (shares @ multipliers)) @ shares, 1e-12
        )
    return Favourites(values, windows, multipliers, targets * smooth_mass * pooled.size)
