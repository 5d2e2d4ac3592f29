"""The field in the plane, as a sum of basis functions.

A base maps the plane to two angles: in (0, π) for a line, or round a circle. There the
field is f = Σ c_ij b_i(θ₁) b_j(θ₂), with cosine or Fourier functions b. They are the
eigenfunctions of the Laplacian, so the paper's prior on the η-th derivative gives each
coefficient an independent normal prior. The field is bounded, so the base sets the
tails.
"""

from functools import cache

import numpy as np

from pmfield.kernels.bivariate.basis import Indices, fill_products, tabulate_basis
from pmfield.kernels.compile import Array

_ANGLE_SCALE = 3.0  # Half of the field's resolution lies within this many sds.


def map_to_angles(values: Array) -> Array:
    """Map standardised values onto (0, π)."""
    return np.pi / 2 + np.arctan(values / _ANGLE_SCALE)


def evaluate_axis_basis(angles: Array, count: int, periodic: bool) -> Array:
    """Return the first `count` basis functions of one axis, with shape (count, n)."""
    cosine = np.cos(angles)
    sine = np.sin(angles) if periodic else cosine
    return tabulate_basis(cosine, sine, count, periodic)


def list_frequencies(count: int, periodic: bool) -> Indices:
    """Return the number of half periods in each basis function of an axis."""
    index = np.arange(count)
    return index + index % 2 if periodic else index


class PlaneBasis:
    """The m products of two axes' functions up to `max_frequency`, less the constant.

    `max_frequency` is even. `pairs` (2, m) has the index of each factor on its axis.
    """

    def __init__(self, max_frequency: int, periodic: tuple[bool, bool]) -> None:
        self.max_frequency = max_frequency
        self._periodic = periodic
        self._count = max_frequency + 1
        first, second = (list_frequencies(self._count, flag) for flag in periodic)
        radius = np.hypot(first[:, None], second)
        self.pairs = np.array(np.nonzero((radius > 0) & (radius < max_frequency + 0.5)))
        self.frequencies = np.array([first[self.pairs[0]], second[self.pairs[1]]])
        self.size = self.pairs.shape[1]
        rules = [_build_product_rule(self._count, flag) for flag in periodic]
        self._product_indices = np.array([indices for indices, _ in rules])
        self._product_factors = np.array([factors for _, factors in rules])

    def tabulate(self, angles: Array, for_products: bool = False) -> list[Array]:
        """Return each axis's functions at `angles` (2, n), for the other methods."""
        count = 2 * self._count - 1 if for_products else self._count
        pairs = zip(angles, self._periodic, strict=True)
        return [evaluate_axis_basis(angle, count, flag) for angle, flag in pairs]

    def build_design(self, tables: list[Array]) -> Array:
        """Return every basis function at every point, with shape (m, n)."""
        return tables[0][self.pairs[0]] * tables[1][self.pairs[1]]

    def evaluate_field(self, tables: list[Array], coefficients: Array) -> Array:
        first, second = tables[0][: self._count], tables[1][: self._count]
        matrix = np.zeros((self._count, self._count))
        matrix[*self.pairs] = coefficients
        return np.einsum("jn,jn->n", matrix.T @ first, second)

    def sum_functions(self, tables: list[Array], weights: Array) -> Array:
        """Return the weighted sum of each basis function over the points."""
        first, second = tables[0][: self._count], tables[1][: self._count]
        return ((first * weights) @ second.T)[*self.pairs]

    def sum_products(self, tables: list[Array], weights: Array, out: Array) -> Array:
        """Write the weighted sums of b_p b_q into `out` (m, m). Return those of b_p."""
        moments = (tables[0] * weights) @ tables[1].T
        fill_products(
            out, moments, self.pairs, self._product_indices, self._product_factors
        )
        return moments[*self.pairs]


get_basis = cache(PlaneBasis)


def _build_product_rule(count: int, periodic: bool) -> tuple[Indices, Array]:
    """Write each product as two functions, at the sum and difference of frequencies."""
    index = np.arange(count)
    if not periodic:
        indices = np.stack([index[:, None] + index, abs(index[:, None] - index)], -1)
        return indices, np.full(indices.shape, 0.5)
    # Each function is cos(kθ - φ), where the phase φ is 0 or 1 quarter turn.
    k = (index + 1) // 2
    phase = ((index % 2 == 0) & (index > 0)).astype(int)
    k, phase = (np.stack([v[:, None] + v, v[:, None] - v], -1) for v in (k, phase))
    phase = np.where(k < 0, -phase, phase) % 4
    is_sine = phase % 2 == 1
    factors = np.where(phase < 2, 0.5, -0.5) * ~(is_sine & (k == 0))
    return np.maximum(2 * abs(k) - 1 + is_sine, 0) * (k != 0), factors
