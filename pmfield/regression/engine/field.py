"""The field that bends a base law: a log density of the base's ranks, from 0 to 1.

The density is linear between equally spaced knots, where its log is a sum of cosines.
"""

from collections.abc import Callable
from functools import cache

import numpy as np

from pmfield.kernels.compile import Array
from pmfield.kernels.regression.hats import integrate_hats
from pmfield.regression.engine.candidates import Candidates
from pmfield.regression.engine.features import Features
from pmfield.regression.engine.likelihoods import CategoricalLikelihood
from pmfield.regression.engine.recording import Cells, Observed
from pmfield.regression.engine.solver import Solution
from pmfield.regression.engine.terms import (
    FIELD_SHAPES,
    Role,
    create_constant,
    list_terms,
)
from pmfield.regression.interface import Options

_MAX_COSINES, _MAX_VARYING_COSINES = 20, 10
_CELL_COUNT = 48
_AREAS = np.r_[0.5, np.ones(_CELL_COUNT - 1), 0.5] / _CELL_COUNT  # Of each knot's hat.


@cache
def get_field_basis(size: int) -> Array:
    """Return (knots, size) cosines with a mean square of 1."""
    ranks = np.linspace(0, 1, _CELL_COUNT + 1)
    return 2**0.5 * np.cos(np.pi * np.outer(ranks, np.arange(1, size + 1)))


class RankDensities:
    """The density of the ranks in each row, from (size, rows) field coefficients."""

    def __init__(self, coefficients: Array) -> None:
        logs = coefficients.T @ get_field_basis(len(coefficients)).T
        heights = np.exp(np.maximum(logs - logs.max(axis=1, keepdims=True), -300))
        self._heights = heights / (heights @ _AREAS)[:, None]
        self._totals: dict[int, Array] = {}

    def evaluate(self, ranks: Array, rows: np.ndarray, side: int) -> Array:
        """Return the density (side 0), or the mass within `ranks` of an end.

        That end is 0 for side -1, and 1 for side 1.
        """
        heights = self._heights[:, ::-1] if side > 0 else self._heights
        cells, fractions = _locate(ranks)
        first, second = heights[rows, cells], heights[rows, cells + 1]
        if not side:
            return first + fractions * (second - first)
        if side not in self._totals:
            self._totals[side] = heights.cumsum(axis=1) - (heights + heights[:, :1]) / 2
        inner = fractions * (first + fractions * (second - first) / 2)
        return (self._totals[side][rows, cells] + inner) / _CELL_COUNT


def _locate(ranks: Array) -> tuple[np.ndarray, Array]:
    positions = np.nan_to_num(ranks).clip(0, 1) * _CELL_COUNT
    cells = np.minimum(positions.astype(np.intp), _CELL_COUNT - 1)
    return cells, positions - cells


def create_field_solution(
    features: Features, options: Options, size: float
) -> Solution:
    """Return a flat field, with more cosines for a larger sample `size`."""
    count = int(np.clip(size**0.36, 6, _MAX_COSINES))
    terms = [create_constant(range(count), (0.1, 1.0), 0.2, FIELD_SHAPES)]
    varying = tuple(range(min(count, _MAX_VARYING_COSINES)))
    role = Role(varying, "shape", (0.15, 1.0), 0.07, is_field=True)
    return Solution(Candidates(terms + list_terms(features, role, options), count))


def create_field_likelihood(
    observed: Observed, cdf: Callable[[Array], Array], atom_odds: Array, size: int
) -> CategoricalLikelihood:
    """Return the gain in likelihood from a field, over the base with this `cdf`."""

    def integrate(cells: Cells, atoms: Array) -> Array:
        edges = cells.edges
        is_exact = np.array_equal(edges[:, 0], edges[:, -1])
        ranks = np.empty(edges.shape)
        ranks[:] = np.nan_to_num(cdf(edges[:, :1] if is_exact else edges)).clip(0, 1)
        offsets = np.vecdot(atoms, atom_odds)
        return integrate_hats(ranks, cells.weights, offsets, _CELL_COUNT)

    windows = _AREAS[None]
    if np.isfinite(observed.window.edges).any():
        windows = integrate(observed.window, observed.atom_windows)
    return CategoricalLikelihood(
        get_field_basis(size),
        integrate(observed.cells, observed.atom_likelihoods),
        windows,
        observed.weights * observed.is_smooth,
    )
