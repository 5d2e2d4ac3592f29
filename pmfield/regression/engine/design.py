"""The design matrix of a set of columns, and the sums over rows that a fit needs."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from pmfield.kernels.compile import Array
from pmfield.kernels.regression.features import multiply_features
from pmfield.regression.rows import Indices


class FactorColumns(NamedTuple):
    """Columns that have a coefficient for each level of a large factor."""

    covariate: int
    level_count: int
    columns: Indices


class DesignBlock(NamedTuple):
    """The columns' values on some rows, each as (columns, rows)."""

    dense: Array
    factors: list[Array]
    codes: list[Indices]


class RowInformation(NamedTuple):
    """Each row's information on its predictors, as one of some shared matrices."""

    matrices: Array  # (predictors, predictors, cases)
    cases: Indices  # The index of each row's matrix.
    factors: Array  # (predictors, rows). They multiply the matrix on both sides.

    def get_entries(self, first: int, second: int) -> Array:
        factors = self.factors[first] * self.factors[second]
        return self.matrices[first, second].take(self.cases) * factors

    def get_diagonal(self) -> Array:
        diagonal = np.einsum("kkc->kc", self.matrices)
        return diagonal.take(self.cases, axis=1) * self.factors**2


@dataclass(frozen=True, eq=False)
class Design:
    """Each set of columns is (3, count): the predictor and two features of each.

    Coefficients are in the order of an `ArrowMatrix`. The dense columns are sorted by
    predictor, and the factor with the most levels is first.
    """

    predictor_count: int
    columns: Indices
    factors: tuple[FactorColumns, ...] = ()

    @cached_property
    def features(self) -> Indices:
        """The increasing indices of the features that are used, and 0."""
        used = [columns[1:].ravel() for columns in self._all_columns]
        return np.unique(np.concatenate([[0], *used]))

    @cached_property
    def predictors(self) -> Indices:
        """The predictor of each coefficient."""
        parts = [f.columns[0].repeat(f.level_count) for f in self.factors]
        return np.concatenate([self.columns[0], *parts])

    def build_block(self, values: Array, available: Indices, x: Array) -> DesignBlock:
        """`values` has a row for each of the increasing features `available`."""
        matrices = [
            multiply_features(values, available.searchsorted(columns[1:]))
            for columns in self._all_columns
        ]
        codes = [x[:, factor.covariate].astype(np.intp) for factor in self.factors]
        return DesignBlock(matrices[0], matrices[1:], codes)

    def split(self, coefficients: Array) -> tuple[Array, list[Array]]:
        """Return the dense coefficients, and each factor's as (columns, levels)."""
        start, parts = self.columns.shape[1], []
        for _, level_count, columns in self.factors:
            stop = start + level_count * columns.shape[1]
            parts.append(coefficients[start:stop].reshape(-1, level_count))
            start = stop
        return coefficients[: self.columns.shape[1]], parts

    def predict(self, block: DesignBlock, coefficients: Array) -> Array:
        """Return the (predictors, rows) values. An unseen level adds nothing."""
        dense, parts = self.split(coefficients)
        result = np.zeros((self.predictor_count, block.dense.shape[1]))
        for predictor, span in self.spans:
            result[predictor] = dense[span] @ block.dense[span]
        for factor, part, matrix, codes in zip(
            self.factors, parts, *block[1:], strict=True
        ):
            effects = part[:, codes] * matrix * (codes >= 0)
            for predictor, effect in zip(factor.columns[0], effects, strict=True):
                result[predictor] += effect
        return result

    def sum_gradient(self, block: DesignBlock, scores: Array) -> Array:
        """Return the coefficients' gradient, given the (predictors, rows) gradient."""
        parts = [block.dense[span] @ scores[k] for k, span in self.spans]
        for factor, matrix, codes in zip(self.factors, *block[1:], strict=True):
            parts += [
                np.bincount(codes, row, factor.level_count)
                for row in matrix * scores[factor.columns[0]]
            ]
        return np.concatenate(parts)

    def sum_information(
        self, block: DesignBlock, information: RowInformation, weights: Array
    ) -> tuple[Array, ...]:
        """Return the arrays of an `ArrowMatrix`."""
        matrix, size = block.dense, len(block.dense)
        dense, weighted = np.zeros((size, size)), np.empty(matrix.shape)

        def weigh(predictor: int, factor: Array, first: int) -> Array:
            for other, span in self.spans[first:]:
                row = information.get_entries(predictor, other) * factor
                np.multiply(matrix[span], row, out=weighted[span])
            return weighted

        for index, (predictor, span) in enumerate(self.spans):
            later = weigh(predictor, weights, index + 1)[span.stop :]
            dense[span, span.stop :] = matrix[span] @ later.T
            dense[span.stop :, span] = dense[span, span.stop :].T
            # BLAS takes half as long over the product of a matrix and its transpose.
            row = information.get_entries(predictor, predictor) * weights
            root = np.multiply(matrix[span], np.sqrt(row.clip(0)), out=weighted[span])
            dense[span, span] = root @ root.T

        cross, blocks = np.empty((0, 0, size)), []
        for factor, values, codes in zip(self.factors, *block[1:], strict=True):
            predictors, rows = factor.columns[0], np.arange(codes.size)
            shape = factor.level_count, codes.size
            levels = sparse.csr_array((weights, (codes, rows)), shape)
            entries = [
                [information.get_entries(k, j) for j in predictors] for k in predictors
            ]
            products = np.array(entries) * values * values[:, None]
            sums = levels @ products.reshape(-1, codes.size).T
            blocks.append(sums.reshape(-1, predictors.size, predictors.size))
            if factor is self.factors[0]:
                pairs = zip(predictors, values, strict=True)
                cross = np.stack([levels @ weigh(k, v, 0).T for k, v in pairs], axis=1)
        return dense, cross, *blocks

    @cached_property
    def spans(self) -> list[tuple[int, slice]]:
        """Each predictor that has dense columns, with their range."""
        ends = (
            self.columns[0].searchsorted(np.arange(self.predictor_count + 1)).tolist()
        )
        return [
            (k, slice(ends[k], ends[k + 1]))
            for k in range(self.predictor_count)
            if ends[k] < ends[k + 1]
        ]

    @property
    def _all_columns(self) -> list[Indices]:
        return [self.columns, *(factor.columns for factor in self.factors)]
