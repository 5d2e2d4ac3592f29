"""A layer in which each column has a location and a scale given the earlier columns."""

from typing import Any, NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from pmfield.data.effective_size import compute_autocorrelation_time
from pmfield.kernels.compile import Array
from pmfield.kernels.pymc.triangular import invert_triangular_layer
from pmfield.pymc.ops import Tensors, ValueAndGradientOp
from pmfield.transport.ordering import order_columns
from pmfield.transport.selection import select_regression
from pmfield.transport.smoothing import add_groups, choose_groups
from pmfield.transport.terms import (
    FEATURES_PER_COLUMN,
    Features,
    Indices,
    create_features,
    evaluate_terms,
    find_columns,
    list_linear_features,
)

# A scale stops shrinking at this quantile of its values at the draws, since a narrow
# distribution around an extrapolated location would exclude the truth.
_MIN_SCALE_QUANTILE = 0.005
_MAX_LOG_SCALE_EXCESS = 3.0  # Over its largest value at the draws.

type Term = tuple[int, int, int, int]  # A part, a column and two features.


class InvertTriangularLayer(ValueAndGradientOp):
    """Its outputs are x and the Jacobian. As a graph it would be slow to compile."""

    kernel = invert_triangular_layer
    differentiable_inputs = (7,)

    @staticmethod
    def shapes(*inputs: Any) -> Any:
        (size,) = inputs[-1]
        return (size,), (size, size)

    def gradients(self, inputs: Tensors, outputs: Tensors, cotangents: Tensors) -> Any:
        return [pt.dot(cotangents[0], outputs[1])]


class TriangularLayer(NamedTuple):
    """The map x = slopes @ x + location(x) + exp(log_scale(x)) * z.

    Its arrays are in the order of the chain, where each row uses earlier columns only.
    """

    order: Indices
    features: Features
    slopes: Array
    terms: Indices
    coefficients: Array  # (2, columns, terms), of the location and the log scale.
    log_scale_limits: Array  # (columns, 2)
    occam: float = 0.0

    def normalize(self, x: Array) -> tuple[Array, Array]:
        """Return the standardised residuals of rows x, and each row's log Jacobian."""
        z, log_scales = self.standardize(x)
        return z, -log_scales.sum(axis=1)

    def standardize(self, x: Array) -> tuple[Array, Array]:
        """Return the standardised residual and the log scale of each element of x."""
        x = x[:, self.order]
        terms = evaluate_terms(self.features.evaluate(x), self.terms)
        location, log_scale = terms @ self.coefficients.mT
        log_scale = log_scale.clip(*self.log_scale_limits.T)
        residuals = x - x @ self.slopes.T - location
        return residuals * np.exp(-log_scale), log_scale

    def list_coefficients(self) -> dict[Term, float]:
        """Return the nonzero coefficients, which include the slopes."""
        linear = list_linear_features(self.order.size)[1:]
        return {
            (part, column, *self.terms[index]): self.coefficients[part, column, index]
            for part, column, index in np.argwhere(self.coefficients)
        } | {
            (0, column, 0, linear[parent]): self.slopes[column, parent]
            for column, parent in np.argwhere(self.slopes)
        }

    def denormalize(self, z: TensorVariable) -> tuple[TensorVariable, TensorVariable]:
        """Invert `normalize` for one row."""
        columns, parts, indices = np.nonzero(self.coefficients.swapaxes(0, 1))
        coefficients = self.coefficients[parts, columns, indices]
        terms = np.c_[columns, parts, self.terms[indices], coefficients]
        tables = *self.features, self.slopes, terms, self.log_scale_limits
        # Numba would compile a copying loop for each array that is not flat.
        invert: Any = InvertTriangularLayer()
        x, jacobian = invert(self.order, *map(np.ravel, tables), z)
        return x, pt.log(jacobian[self.order, np.arange(self.order.size)]).sum()


def fit_triangular_layer(
    x: Array, chain_count: int, max_step_count: int, ranks: Indices | None = None
) -> TriangularLayer:
    """Regress each of the standardised columns x on those before it in the chain."""
    order = order_columns(x, ranks)
    features = create_features(x[:, order])
    values = features.evaluate(x[:, order])
    problems = [
        (
            y,
            values[:, : 1 + FEATURES_PER_COLUMN * column],
            1 / compute_autocorrelation_time(y.reshape(chain_count, -1)),
        )
        for column, y in enumerate(x.T[order])
    ]
    regressions = [select_regression(*p, max_step_count) for p in problems]
    triples = zip(regressions, choose_groups(regressions), problems, strict=True)
    regressions = [add_groups(r, groups, *problem) for r, groups, problem in triples]
    terms = np.vstack([np.insert(r.terms, 1, c, 1) for c, r in enumerate(regressions)])
    coefficients = np.concatenate([r.coefficients for r in regressions])
    layer = assemble_triangular_layer(order, features, terms, coefficients)
    occam = sum(regression.occams.sum() for regression in regressions)
    return limit_log_scales(
        layer._replace(occam=occam), x, _MIN_SCALE_QUANTILE, _MAX_LOG_SCALE_EXCESS
    )


def assemble_triangular_layer(
    order: Indices, features: Features, terms: Indices, coefficients: Array
) -> TriangularLayer:
    """Return a layer with unlimited scales. Each row of `terms` is a `Term`."""
    parts, columns, first, second = terms.T
    # The linear part is kept apart, because it continues beyond the features' limits.
    is_slope = (parts == 0) & (first == 0) & (second % FEATURES_PER_COLUMN == 1)
    pairs, indices = np.unique(terms[~is_slope, 2:], axis=0, return_inverse=True)
    slopes, table = np.zeros(2 * order.shape), np.zeros((2, order.size, len(pairs)))
    # A group repeats its first term, so the coefficients accumulate.
    cells = columns[is_slope], find_columns(second[is_slope])
    np.add.at(slopes, cells, coefficients[is_slope])
    np.add.at(
        table, (parts[~is_slope], columns[~is_slope], indices), coefficients[~is_slope]
    )
    limits = np.tile([-np.inf, np.inf], (order.size, 1))
    return TriangularLayer(order, features, slopes, pairs, table, limits)


def limit_log_scales(
    layer: TriangularLayer, x: Array, min_quantile: float = 0.0, max_excess: float = 0.0
) -> TriangularLayer:
    """Clip each log scale, by default to the range of its values at x."""
    limits = np.quantile(layer.standardize(x)[1], [min_quantile, 1], axis=0).T
    limits[:, 1] += max_excess
    return layer._replace(log_scale_limits=limits)
