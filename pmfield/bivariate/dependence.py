"""The Bayes factor for dependence, from a contingency table of the ranks.

Each column is cut into bins of consecutive ranks, and equal values share a bin. Every
model is log-linear in the same table:

    log p_ij = log(row fraction × column fraction) + main effects + interactions.

Independence is the model whose interactions are 0. So the factor does not depend on the
margins' shapes, on ties or on outliers.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from pmfield.bivariate.basis import evaluate_axis_basis, list_frequencies
from pmfield.inference.averaging import compute_log_evidence
from pmfield.inference.convergence import warn_not_converged
from pmfield.inference.laplace import GaussianPrior, fit_laplace
from pmfield.kernels.bivariate.basis import Indices
from pmfield.kernels.compile import Array

_BIN_COUNT = 32
_FUNCTION_COUNT = 11  # On each axis, with the constant.
_MAX_FREQUENCY_PRODUCT = 16  # Of an interaction's two factors.
_MAIN_EFFECT_VARIANCE = 4.0  # Wide enough to keep the margins under any interaction.
# Half of the prior is on the lowest interaction alone, which is a Gaussian copula.
_LINEAR_VARIANCE = 0.1
# The rest is divided among these variances of the lowest interaction. The variance of
# each other one is smaller by its frequencies' product, squared.
_FIELD_VARIANCES = 0.03, 0.5, 8.0
_TOLERANCE = 0.05  # In nats.


class _Bins(NamedTuple):
    """The bins of one column."""

    indices: Indices  # Of each point.
    fractions: Array
    functions: Array  # (k, bins): the constant, then functions with a mean of 0.
    frequencies: Array  # (k,)


class _TableLikelihood:
    """The multinomial likelihood of a table, over that of the product of its margins.

    The coefficients belong to the products of functions that `pairs` (2, m) index.
    """

    def __init__(
        self, table: Array, rows: _Bins, columns: _Bins, pairs: Indices
    ) -> None:
        self._size = table.sum()
        self._independent = np.outer(rows.fractions, columns.fractions)
        self._left, self._right = rows.functions[pairs[0]], columns.functions[pairs[1]]
        self._sums = ((self._left @ table) * self._right).sum(axis=1)
        # The features factorise, so the products on each axis give their covariance.
        self._left_products, left = _list_products(rows.functions, pairs[0])
        self._right_products, right = _list_products(columns.functions, pairs[1])
        self._product_indices = left * len(self._right_products) + right

    def evaluate(self, coefficients: Array) -> float:
        tilt = (self._left.T * coefficients) @ self._right
        peak = tilt.max()
        masses = self._independent * np.exp(tilt - peak)
        total = masses.sum()
        self._masses = masses / total
        return float(self._sums @ coefficients - self._size * (peak + np.log(total)))

    def differentiate(self, coefficients: Array) -> tuple[Array, list[Array]]:
        means = ((self._left @ self._masses) * self._right).sum(axis=1)
        moments = self._left_products @ self._masses @ self._right_products.T
        information = moments.take(self._product_indices)
        information -= means[:, None] * means
        information *= self._size
        return self._sums - self._size * means, [information]


def _list_products(functions: Array, indices: Indices) -> tuple[Array, Indices]:
    """Return the distinct products of two functions, and their (m, m) indices."""
    count = indices.max() + 1
    first, second = np.tri(count, dtype=bool).nonzero()
    positions = np.empty((count, count), np.int64)
    positions[first, second] = positions[second, first] = np.arange(first.size)
    return functions[first] * functions[second], positions[indices][:, indices]


def compute_log_dependence(
    points: Array, weights: Array, periodic: tuple[bool, bool]
) -> float:
    """Return the log Bayes factor for dependence. `weights` sum to the sample size."""
    rows, columns = (
        _bin_ranks(x, weights, p) for x, p in zip(points, periodic, strict=True)
    )
    shape = rows.fractions.size, columns.fractions.size
    cell_indices = np.ravel_multi_index((rows.indices, columns.indices), shape)
    table = np.bincount(cell_indices, weights, shape[0] * shape[1]).reshape(shape)
    products = np.outer(rows.frequencies, columns.frequencies)
    mode = np.zeros(products.shape)  # Each model starts from that of the one before.

    def compute_evidences(
        max_product: int, variances: tuple[float, ...]
    ) -> list[float]:
        """Return the log evidence at each variance, until it falls."""
        pairs = np.array(np.nonzero(products <= max_product))[:, 1:]
        likelihood = _TableLikelihood(table, rows, columns, pairs)
        squares = products[*pairs] ** 2
        log_evidences: list[float] = []
        for variance in variances:
            precision = np.where(squares, squares / variance, 1 / _MAIN_EFFECT_VARIANCE)
            tolerance = _TOLERANCE + 1e-6 * table.sum() * (max_product > 1)
            result = fit_laplace(
                likelihood, GaussianPrior(precision), mode[*pairs], tolerance=tolerance
            )
            if not result.converged:
                warn_not_converged(result.describe_failure("log_dependence"))
            mode[*pairs] = result.mode
            log_evidences.append(result.log_evidence)
            if result.log_evidence < log_evidences[0] - 3:
                break
        return log_evidences

    (independent,) = compute_evidences(0, (1.0,))
    (linear,) = compute_evidences(1, (_LINEAR_VARIANCE,))
    fields = compute_evidences(_MAX_FREQUENCY_PRODUCT, _FIELD_VARIANCES)
    log_joints = np.r_[linear, fields - np.log(len(_FIELD_VARIANCES))] - np.log(2)
    return compute_log_evidence(log_joints) - independent


def _bin_ranks(values: Array, weights: Array, periodic: bool) -> _Bins:
    value_indices = np.unique_inverse(values).inverse_indices
    masses = np.bincount(value_indices, weights) / weights.sum()
    midranks = masses.cumsum() - masses / 2
    # On a line, the bins are narrower in the tails, where the normal score is steep.
    positions = midranks if periodic else _stretch_tails(midranks)
    # The offset keeps evenly spaced ranks off the edges, where roundoff would decide.
    bins = np.minimum(positions * _BIN_COUNT + 1e-6, _BIN_COUNT - 1).astype(int)
    bins = np.unique_inverse(bins).inverse_indices
    fractions = np.bincount(bins, masses)
    midranks = np.clip(fractions.cumsum() - fractions / 2, 1e-12, 1 - 1e-12)
    angles = np.pi * (2 * midranks if periodic else _stretch_tails(midranks))
    functions = np.sqrt(2) * evaluate_axis_basis(angles, _FUNCTION_COUNT, periodic)
    frequencies = list_frequencies(_FUNCTION_COUNT, periodic) / (2 if periodic else 1)
    if not periodic:
        functions[1] = ndtri(midranks)
    functions -= (functions @ fractions)[:, None]
    functions[0] = 1
    return _Bins(bins[value_indices], fractions, functions, frequencies)


def _stretch_tails(ranks: Array) -> Array:
    """Map (0, 1) onto itself by the arcsine transform."""
    return np.arcsin(np.sqrt(ranks.clip(0, 1))) * 2 / np.pi
