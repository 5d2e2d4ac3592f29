"""Each kind of layer as a function of a parameter vector, which is 0 at a fitted layer.

Parameters with the same entry in `groups` share a prior variance.
"""

from collections.abc import Hashable, Iterator
from itertools import combinations_with_replacement
from typing import Protocol

import numpy as np

from pmfield.kernels.compile import Array
from pmfield.transport.flow import Flow, Layer
from pmfield.transport.margins import KNOTS, MarginLayer
from pmfield.transport.terms import (
    FEATURES_PER_COLUMN,
    create_features,
    find_columns,
    list_linear_features,
)
from pmfield.transport.triangular import (
    Term,
    TriangularLayer,
    assemble_triangular_layer,
)

DIFFERENCE_STEP = 1e-6
# The first columns of a chain, such as scales, act on the others in more complex ways.
_LEADING_COLUMN_COUNT = 2
# Smooth functions of the normal score, for a margin's log slope between two knots. They
# are constant beyond ±3, where too few draws would determine them.
_SIGMOIDS = np.tanh((KNOTS[1:].clip(-3, 3) - np.linspace(-3, 3, 7)[:, None]) / 1.5)

type TermGroups = dict[Term, Hashable]


class Parameterization(Protocol):
    groups: list[Hashable]

    def build_layer(self, parameters: Array) -> Layer: ...

    def differentiate(self, parameters: Array, x: Array, scores: Array) -> Array:
        """Return the derivatives of the flow's log density, as (parameters, rows).

        `x` is the layer's input. `scores` is the gradient, in the layer's output, of
        the log density of the later layers.
        """


class MarginParameterization:
    """Each column has an offset, and a basis for the log slope of its quantiles."""

    def __init__(self, layer: MarginLayer) -> None:
        self.layer, self.steps = layer, np.diff(layer.coefficients)
        # The fitted log slope is in the basis, so that its sampling noise can cancel.
        self.bases = np.array(
            [[np.ones(s.size), np.log(s / s.mean()), *_SIGMOIDS] for s in self.steps]
        )
        self.shape = self.bases.shape[1] + 1, len(self.steps)
        self.groups: list[Hashable] = [
            (min(index, 3), column) for index, column in np.ndindex(self.shape)
        ]

    def build_layer(self, parameters: Array) -> MarginLayer:
        offsets, *weights = parameters.reshape(self.shape)
        steps = self.steps * np.exp(np.einsum("bc,cbk->ck", weights, self.bases))
        changes = np.cumulative_sum(steps - self.steps, axis=1, include_initial=True)
        changes += (offsets - changes[:, KNOTS.size // 2])[:, None]
        return self.layer._replace(coefficients=self.layer.coefficients + changes)

    def differentiate(self, parameters: Array, x: Array, scores: Array) -> Array:
        # The columns are independent, so one difference serves all of them.
        steps = DIFFERENCE_STEP * np.eye(self.shape[0]).repeat(self.shape[1], axis=1)
        layers = [self.build_layer(parameters + step) for step in (0, *steps)]
        z, log_jacobians = np.stack([y.normalize_columns(x) for y in layers], axis=1)
        values = (scores * z + log_jacobians).mT
        return np.concatenate(values[1:] - values[0]) / DIFFERENCE_STEP


class TriangularParameterization:
    """The coefficients of a layer's terms, and of any that were too faint to select."""

    def __init__(self, layer: TriangularLayer, extra_terms: TermGroups) -> None:
        self.layer, coefficients = layer, layer.list_coefficients()
        groups = extra_terms | {
            (part, column, a, b): (part, column, a, find_columns(b))
            for part, column, a, b in coefficients
        }
        self.terms, self.groups = np.array(list(groups)), list(groups.values())
        self.start = np.array([coefficients.get(term, 0.0) for term in groups])

    def build_layer(self, parameters: Array) -> TriangularLayer:
        order, features = self.layer.order, self.layer.features
        return assemble_triangular_layer(
            order, features, self.terms, self.start + parameters
        )

    def differentiate(self, parameters: Array, x: Array, scores: Array) -> Array:
        layer = self.build_layer(parameters)
        z, log_scales = layer.standardize(x)
        factors = np.array([-scores * np.exp(-log_scales), -scores * z - 1]).mT
        features = layer.features.evaluate(x[:, layer.order]).T
        parts, columns, first, second = self.terms.T
        return factors[parts, columns] * features[first] * features[second]


def extend_flow(flow: Flow, x: Array) -> tuple[Flow, dict[int, TermGroups]]:
    """Return the flow with an identity layer appended, and extra terms by layer index.

    The new layer reverses the chain after its leading columns, so that a column's shape
    can depend on the others.
    """
    size = x.shape[1]
    if size == 1:
        return flow, {}
    first = [isinstance(layer, TriangularLayer) for layer in flow.layers].index(True)
    order, start = np.arange(size), min(_LEADING_COLUMN_COUNT, size // 4)
    order[start:] = order[start:][::-1]
    features = create_features(flow.normalize(x)[0][:, order])
    identity = assemble_triangular_layer(
        order, features, np.zeros((0, 4), int), x[:0, 0]
    )
    products = dict(_list_product_terms(size))
    return Flow((*flow.layers, identity)), {
        first: products | dict(_list_smooth_terms(size)),
        len(flow.layers): products,
    }


def _list_product_terms(column_count: int) -> Iterator[tuple[Term, Hashable]]:
    """Yield every polynomial term up to degree 2, with its group."""
    linear = list_linear_features(column_count).tolist()
    for part, column in np.ndindex(2, column_count):
        for a, b in combinations_with_replacement(range(column + 1), 2):
            group = min(a, _LEADING_COLUMN_COUNT + 1), min(b, _LEADING_COLUMN_COUNT + 1)
            yield (part, column, linear[a], linear[b]), ("product", part, group)


def _list_smooth_terms(column_count: int) -> Iterator[tuple[Term, Hashable]]:
    """Yield every feature of the leading columns, with its group."""
    for part, column in np.ndindex(2, column_count):
        for feature in range(min(column, _LEADING_COLUMN_COUNT) * FEATURES_PER_COLUMN):
            yield (
                (part, column, 0, feature + 1),
                ("smooth", part, find_columns(feature + 1)),
            )
