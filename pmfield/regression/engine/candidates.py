"""All the coefficients that a model could have. A design holds the active ones."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from pmfield.kernels.compile import Array
from pmfield.regression.engine.design import Design, FactorColumns
from pmfield.regression.engine.terms import Term, build_hyperpriors
from pmfield.regression.rows import Indices


class Candidates:
    """The coefficients of `terms`, in one vector. Those of large factors come last."""

    def __init__(self, terms: Sequence[Term], predictor_count: int) -> None:
        dense = [term for term in terms if term.factor < 0]
        self.terms = [*dense, *(term for term in terms if term.factor >= 0)]
        self.predictor_count = predictor_count
        covariates = {index for term in terms for index in term.effect.covariates}
        self.hyperpriors = build_hyperpriors(self.terms, len(covariates) or 1)
        self.starts = self.hyperpriors.starts
        self.owners = np.arange(len(terms)).repeat(np.diff(self.starts))
        self.columns = np.hstack(
            [np.empty((3, 0), np.intp), *(t.columns for t in dense)]
        )
        self._factor_terms = range(len(dense), len(terms))
        predictors = [self.terms[t].columns[0, 0] for t in self._factor_terms]
        repeated = np.repeat(predictors, np.diff(self.starts[len(dense) :]))
        self.predictors = np.append(self.columns[0], repeated).astype(np.intp)
        self.is_fixed = np.array([term.is_fixed for term in self.terms])

        # The products of two features are summed as one matrix for each predictor.
        self._pairs = []
        is_pair = self.columns[2] > 0
        for predictor in np.unique(self.columns[0, is_pair]):
            index = np.flatnonzero(is_pair & (self.columns[0] == predictor))
            features, positions = np.unique_inverse(self.columns[1:, index])
            self._pairs.append((predictor, index, features, tuple(positions)))

    def get_span(self, term_index: int) -> slice:
        return slice(*self.starts[term_index : term_index + 2])

    def list_keys(self) -> list[tuple[int, ...]]:
        """Return what identifies each term in other models of the same features."""
        return [(term.factor, *term.columns[:, -1].tolist()) for term in self.terms]

    def sum_products(self, values: Array, x: Array, rows: Array) -> Array:
        """Sum each column of the features `values`, times its predictor's `rows`."""
        units = np.abs(rows).max(axis=1) + 1e-300  # Single precision has a short range.
        rows = rows / units[:, None]
        rows = np.where(np.abs(rows) > 1e-20, rows, 0.0).astype(values.dtype)
        sums = (rows @ values.T)[self.columns[0], self.columns[1]]
        for predictor, index, features, positions in self._pairs:
            selected = values[features]
            sums[index] = ((selected * rows[predictor]) @ selected.T)[positions]
        parts = [sums]
        for term in self.terms[self._factor_terms.start :]:
            predictor, feature, _ = term.columns[:, 0]
            codes, products = (
                x[:, term.factor].astype(np.intp),
                values[feature] * rows[predictor],
            )
            parts.append(np.bincount(codes, products, len(term.spectra)))
        return np.concatenate(parts) * units[self.predictors]

    def select(self, is_active: NDArray[np.bool_]) -> tuple[Design, Indices]:
        """Return the design of the active coefficients, and their indices.

        A large factor's term is active as a whole if any of its coefficients is.
        """
        index = np.flatnonzero(is_active[: self.columns.shape[1]])
        index = index[self.columns[0, index].argsort(kind="stable")]
        by_factor: dict[tuple[int, int], list[int]] = {}
        for t in self._factor_terms:
            if is_active[self.get_span(t)].any():
                key = len(self.terms[t].spectra), self.terms[t].factor
                by_factor.setdefault(key, []).append(t)
        factors, indices = [], [index]
        for (level_count, factor), members in sorted(by_factor.items(), reverse=True):
            columns = np.hstack([self.terms[t].columns for t in members])
            factors.append(FactorColumns(factor, level_count, columns))
            indices += [self.starts[t] + np.arange(level_count) for t in members]
        design = Design(self.predictor_count, self.columns[:, index], tuple(factors))
        return design, np.concatenate(indices)
