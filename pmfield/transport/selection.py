"""Select the terms of a regression, one at a time, by their evidence."""

from typing import NamedTuple

import numpy as np

from pmfield.inference.laplace import GaussianPrior, LaplaceResult, fit_laplace
from pmfield.kernels.compile import Array
from pmfield.transport.regression import (
    FLAT_PRECISION,
    MIN_VARIANCE,
    Regression,
    RegressionLikelihood,
)
from pmfield.transport.terms import (
    Indices,
    evaluate_terms,
    find_columns,
    list_linear_features,
)

_COEFFICIENT_OCCAM = 2.0  # In nats. The choice among the candidate terms costs more.
_SHORTLIST_SIZE = 40


def select_regression(
    y: Array, features: Array, row_weight: float, max_step_count: int
) -> Regression:
    """Start from a linear regression, and add or drop terms to raise the evidence.

    `features` are those of the earlier columns. `row_weight` is the effective sample
    size per row.
    """
    search = _TermSearch(y, features, row_weight)
    model = search.fit_linear_model()
    for _ in range(max_step_count if features.shape[1] > 1 else 0):
        if not (better := search.try_dropping(model) or search.try_adding(model)):
            break
        model = better
    return Regression(model.terms, model.result.mode, model.occams)


class _Model(NamedTuple):
    terms: Indices  # As in `Regression`.
    occams: Array  # Of each term. Those of the linear model are 0.
    likelihood: RegressionLikelihood
    result: LaplaceResult


class _TermSearch:
    """Steps between models. A candidate term is a feature, alone or times a column."""

    def __init__(self, y: Array, features: Array, row_weight: float) -> None:
        self.y, self.features, self.row_weight = y, features, row_weight
        self.columns = find_columns(np.arange(features.shape[1]))
        self.linear = list_linear_features(self.columns[-1] + 1)
        self.centered = features[:, 1:] - features[:, 1:].mean(axis=0)
        self.squares = self.centered**2

    def fit_linear_model(self) -> _Model:
        design = self.features[:, self.linear]
        slopes = np.linalg.lstsq(design, self.y)[0]
        log_scale = np.log(np.var(self.y - design @ slopes) + MIN_VARIANCE) / 2
        terms = np.array([*((0, 0, k) for k in self.linear), (1, 0, 0)])
        model = self._solve(terms, np.zeros(len(terms)), np.r_[slopes, log_scale])
        model.result.require_convergence("a linear regression of the draws")
        return model

    def try_dropping(self, model: _Model) -> _Model | None:
        """Drop the term that Wald's test finds least worth its Occam term."""
        factorization, mode = model.result.factorization, model.result.mode
        assert factorization is not None
        gains = model.occams - mode**2 / factorization.variances / 2
        if gains[worst := gains.argmax()] <= 0:
            return None
        # The other coefficients start from their conditional mean without that term.
        covariances = factorization.solve(np.eye(mode.size)[worst])
        start = mode - covariances * mode[worst] / covariances[worst]
        kept = np.arange(mode.size) != worst
        trial = self._solve(model.terms[kept], model.occams[kept], start[kept])
        return _keep_if_better(trial, model)

    def try_adding(self, model: _Model) -> _Model | None:
        """Add the term that the score test finds most worth its Occam term."""
        proposals = [self._propose(model, part) for part in range(2)]
        gain, occam, term = max(proposals, key=lambda p: p[0] - p[1])
        if gain < occam / 2:  # The score test may underestimate a gain.
            return None
        terms, start = np.vstack([model.terms, term]), np.r_[model.result.mode, 0]
        return _keep_if_better(
            self._solve(terms, np.r_[model.occams, occam], start), model
        )

    def _solve(self, terms: Indices, occams: Array, start: Array) -> _Model:
        design = evaluate_terms(self.features, terms[:, 1:])
        likelihood = RegressionLikelihood(self.y, design, terms[:, 0], self.row_weight)
        prior = GaussianPrior(np.full(start.size, FLAT_PRECISION))
        result = fit_laplace(likelihood, prior, start, tolerance=0.01)
        return _Model(terms, occams, likelihood, result)

    def _propose(self, model: _Model, part: int) -> tuple[float, float, Indices]:
        """Return the best new term of one part, after its gain and its Occam term."""
        scores, informations = model.likelihood.differentiate_rows()[:, part]
        terms = self._create_shortlist(model, scores, informations)
        occams = _COEFFICIENT_OCCAM + np.log(self._count_candidates(terms))
        roots = np.sqrt(informations)[:, None]
        design = model.likelihood.designs[part] * roots
        columns = evaluate_terms(self.features, terms) * roots
        projections = np.linalg.lstsq(design.T @ design, design.T @ columns)[0]
        residuals = columns - design @ projections
        # The added fraction gives no gain to a term that `design` already spans.
        norms = np.sum(residuals**2 + 1e-10 * columns**2, axis=0)
        gains = ((scores / roots[:, 0]) @ residuals) ** 2 / norms / 2
        best = np.argmax(gains - occams)
        return gains[best], occams[best], np.r_[part, terms[best]]

    def _create_shortlist(
        self, model: _Model, scores: Array, informations: Array
    ) -> Indices:
        """Screen the terms without allowing for their correlation with the design."""
        factors = self.features[:, self.linear].T
        totals = (factors * scores) @ self.centered
        gains = totals**2 / ((factors**2 * informations) @ self.squares)
        best = np.argsort(gains, axis=None)[-_SHORTLIST_SIZE:]
        first, second = np.unravel_index(best, gains.shape)
        # The screen misses refinements of a selected term, so those are all listed.
        refinements = [
            (factor, feature)
            for _, first_factor, second_factor in model.terms[model.occams > 0]
            for feature in np.flatnonzero(self.columns == self.columns[second_factor])
            for factor in (0, first_factor)
        ]
        screened = zip(self.linear[first], second + 1, strict=True)
        return np.unique([*screened, *refinements], axis=0)

    def _count_candidates(self, terms: Indices) -> Array:
        """Return the size of each term's class. The classes have equal priors."""
        column_count, feature_count = self.linear.size - 1, self.features.shape[1] - 1
        first_counts = np.where(terms[:, 0] > 0, column_count, 1)
        is_linear = np.isin(terms[:, 1], self.linear)
        return first_counts * np.where(is_linear, column_count, feature_count)


def _keep_if_better(trial: _Model, model: _Model) -> _Model | None:
    gain = trial.result.log_likelihood - model.result.log_likelihood
    is_better = gain > trial.occams.sum() - model.occams.sum()
    return trial if trial.result.converged and is_better else None
