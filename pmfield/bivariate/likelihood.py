"""The log likelihood of a tilt on a base.

With coefficients β on the features φ, the density is base × exp(β · φ) / Z. The
normaliser Z is a sum over nodes. For exact points the Hessian is -N Cov(φ).
"""

from functools import cached_property

import numpy as np

from pmfield.bivariate.bases.base import BaseTerms
from pmfield.bivariate.basis import PlaneBasis
from pmfield.bivariate.coreset import Coreset
from pmfield.kernels.compile import Array

# Subtracting all of the information that rounding loses could leave a singular matrix.
MISSING_INFORMATION_FRACTION = 0.95


class _Features:
    """The p scores and m basis functions φ at n points."""

    def __init__(
        self, terms: BaseTerms, basis: PlaneBasis | None, for_products: bool
    ) -> None:
        self._scores = terms.scores
        self._basis = basis
        self._tables = basis.tabulate(terms.angles, for_products) if basis else []

    @cached_property
    def _design(self) -> Array:
        if not self._basis:
            return self._scores[:0]
        return self._basis.build_design(self._tables)

    def compute_tilt(self, coefficients: Array) -> Array:
        count = len(self._scores)
        tilt = coefficients[:count] @ self._scores
        if self._basis:
            tilt += self._basis.evaluate_field(self._tables, coefficients[count:])
        return tilt

    def compute_sums(self, weights: Array) -> Array:
        """Return Σ w φ."""
        sums = self._scores @ weights
        if not self._basis:
            return sums
        return np.concatenate([sums, self._basis.sum_functions(self._tables, weights)])

    def compute_group_sums(self, weights: Array) -> Array:
        """Return Σ w φ over each row of `weights` (g, n / g), as (p + m, g)."""
        blocks = (b.reshape(-1, *weights.shape) for b in (self._scores, self._design))
        return np.vstack([np.einsum("igs,gs->ig", block, weights) for block in blocks])

    def compute_moments(self, weights: Array) -> tuple[Array, Array]:
        """Return Σ w φ and Σ w φ φᵀ. This needs `for_products`."""
        weighted = self._scores * weights
        count = len(self._scores)
        size = count + len(self._design)
        sums, products = np.empty(size), np.empty((size, size))
        sums[:count] = weighted.sum(axis=1)
        products[:count, :count] = weighted @ self._scores.T
        if self._basis:
            block = products[count:, count:]
            sums[count:] = self._basis.sum_products(self._tables, weights, block)
            products[count:, :count] = self._design @ weighted.T
            products[:count, count:] = products[count:, :count].T
        return sums, products


class TiltLikelihood:
    """A `LogLikelihood` of a coreset, given the base's terms there and at the nodes."""

    def __init__(
        self,
        coreset: Coreset,
        data_terms: BaseTerms,
        node_log_masses: Array,
        node_terms: BaseTerms,
        basis: PlaneBasis | None,
    ) -> None:
        self._coreset = coreset
        self._log_base = data_terms.log_density
        self._node_log_masses = node_log_masses
        self._data = _Features(data_terms, basis, coreset.cells is not None)
        self._nodes = _Features(node_terms, basis, True)
        self._data_sums = self._data.compute_sums(coreset.weights)
        self._base_log_likelihood = (
            coreset.weights @ self._log_base + coreset.log_offset
        )

    def evaluate(self, coefficients: Array) -> float:
        logs = self._node_log_masses + self._nodes.compute_tilt(coefficients)
        peak = logs.max(initial=-np.inf)
        masses = np.exp(np.maximum(logs - peak, -100))
        total_mass = masses.sum()
        self._node_masses = masses / total_mass
        self.log_normalizer = float(peak + np.log(total_mass))
        if self._coreset.cells is None:
            value = float(self._base_log_likelihood + self._data_sums @ coefficients)
        else:
            logs = self._log_base + self._data.compute_tilt(coefficients)
            value, self._data_weights = self._coreset.compute_log_likelihood(logs)
        return float(value - self._coreset.size * self.log_normalizer)

    def differentiate(self, coefficients: Array) -> tuple[Array, list[Array]]:
        size, cells = self._coreset.size, self._coreset.cells
        means, information = self._nodes.compute_moments(self._node_masses)
        information -= means[:, None] * means
        information *= size
        if cells is None:
            return self._data_sums - size * means, [information]
        # Louis's identity: rounding loses the covariance within each row's cell.
        sums, missing = self._data.compute_moments(self._data_weights)
        weights = self._data_weights.reshape(cells.log_weights.shape)
        cell_sums = self._data.compute_group_sums(weights)
        missing -= (cell_sums / cells.counts) @ cell_sums.T
        observed = information - MISSING_INFORMATION_FRACTION * missing
        return sums - size * means, [observed, information]

    def compute_feature_means(self) -> Array:
        """Return the mean of φ under the density that was evaluated last."""
        return self._nodes.compute_sums(self._node_masses)
