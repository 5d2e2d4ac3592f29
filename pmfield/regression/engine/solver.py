"""Fit a model's coefficients, while the evidence selects and shrinks its terms.

Each round screens all the candidates by their scores, and activates those that the
evidence gives any weight. On the quadratic approximation of the likelihood, each term
is then averaged over its hyperprior, given the others. That sets the prior variances
for a few steps of Fisher scoring.
"""

from collections.abc import Callable, Container, Iterable
from dataclasses import replace
from functools import partial

import numpy as np

from pmfield.inference.arrow import ArrowFactorization, ArrowMatrix
from pmfield.inference.convergence import ConvergenceError
from pmfield.inference.factorization import Matrix
from pmfield.inference.laplace import GaussianPrior, fit_laplace
from pmfield.kernels.compile import Array
from pmfield.kernels.regression.shrinkage import Shrinkage, average_terms
from pmfield.progress import report_step
from pmfield.regression.engine.candidates import Candidates
from pmfield.regression.engine.data import (
    BlockFunction,
    Data,
    FeatureBlock,
    RowLikelihood,
    SampleData,
)
from pmfield.regression.engine.design import Design
from pmfield.regression.engine.features import Features
from pmfield.regression.engine.leverage import Leverages
from pmfield.regression.interface import Effect
from pmfield.regression.rows import Indices, Sums

# A coefficient is activated above the first ratio of its variance in the draws to its
# sampling variance, and stays active above the second.
_ENTRY_RATIO, _EXIT_RATIO = 0.05, 0.025
_SHRINKAGE_STEPS, _SCORING_STEPS = 2, 2
_MIN_FACTOR_PRESENCE = 0.25
_DAMPING = 0.25  # Collinear terms would otherwise enter and leave together.
_SCORING_TOLERANCE = 0.5  # In nats, as is the next.
_ROUND_TOLERANCE = 0.15
# Further rounds gain at most about this multiple of the last one's gain. A mixture's
# gains pause before its components separate, and half of this would abandon it there.
_LOOKAHEAD = 6.0
_MIN_MEAN_LEVERAGE = 0.01  # Less changes the scale by under half a percent.
# In nats. A normal posterior's draws lose half a nat for each coefficient.
_MAX_DRAW_DEFICIT, _DEFICIT_PER_COEFFICIENT = 1.0, 0.55
_CONFINEMENT_WEIGHTS = 1 / 32, 1 / 8, 1 / 2, 1
_MIN_ROW_INFORMATION = 0.05
_MAX_LOG_SCALE_STEP = 3.0  # In one round.


class Solution:
    """The state of one model's fit. Its arrays cover all the candidates."""

    design: Design
    active: Indices
    factorization: ArrowFactorization

    def __init__(self, candidates: Candidates, has_scale: bool = False) -> None:
        """With `has_scale`, predictors 0 and 1 are a location and a log scale."""
        self.candidates, self.has_scale = candidates, has_scale
        size, term_count = candidates.owners.size, len(candidates.terms)
        self.coefficients, self.prior_means = np.zeros((2, size))
        self.shrinkage = Shrinkage(*np.zeros((2, size)), *np.zeros((3, term_count)))
        self.variances = np.zeros(size)  # Of the prior in use. 0 if inactive.
        for t in np.flatnonzero(candidates.is_fixed).tolist():
            term = candidates.terms[t]
            self.variances[candidates.get_span(t)] = term.sizes[1] ** 2
            self.shrinkage.probabilities[t] = 1.0
            self.shrinkage.sizes[t] = term.sizes[1]
        self.is_allowed = ~candidates.is_fixed  # The terms that may change.
        # The likelihood of each coefficient, with the others integrated out.
        self._precisions, self._gradients = np.zeros((2, size))
        self._dispersions = np.ones(size)
        self.leverages: Leverages | None = None
        self.log_evidence, self.is_converged = -np.inf, False
        self.occam = 0.0  # The log likelihood less the log evidence.
        self.recent_gain = np.inf  # Of the last round, in nats.
        self.activate()

    def activate(self) -> None:
        self.design, self.active = self.candidates.select(self.variances > 0)

    def inherit(self, other: Solution, predictors: Container[int]) -> None:
        """Start from the terms that `other` has for these predictors."""
        self.leverages = other.leverages if 0 in predictors else None
        indices = {key: t for t, key in enumerate(other.candidates.list_keys())}
        for t, key in enumerate(self.candidates.list_keys()):
            if key[1] in predictors and key in indices:
                span = self.candidates.get_span(t)
                source = other.candidates.get_span(indices[key])
                self.coefficients[span] = other.coefficients[source]
                self.prior_means[span] = other.prior_means[source]
                if not self.candidates.is_fixed[t]:
                    self.variances[span] = other.variances[source]
                self._precisions[span] = other._precisions[source]
                self._gradients[span] = other._gradients[source]
        self.activate()

    def predict(self, block: FeatureBlock) -> Array:
        columns = block.get_columns(self.design)
        return self.design.predict(columns, self.coefficients[self.active])

    def get_intercept(self, predictor: int) -> float:
        columns = self.candidates.columns
        is_intercept = (columns[0] == predictor) & ~columns[1:].any(axis=0)
        return float(self.coefficients[is_intercept.argmax()])

    def list_effects(self) -> list[tuple[Effect, float]]:
        """Return each term's effect, with the posterior probability of the term."""
        pairs = zip(self.candidates.terms, self.shrinkage.probabilities, strict=True)
        return [(t.effect, float(p)) for t, p in pairs if t.effect.covariates]

    def refine(
        self,
        data: Data,
        max_rounds: int,
        min_log_evidence: float = -np.inf,
        step_count: int = _SCORING_STEPS,
    ) -> None:
        """Run rounds until convergence, or until `min_log_evidence` is out of reach."""
        for _ in range(max_rounds):
            if min_log_evidence - _LOOKAHEAD * self.recent_gain > self.log_evidence:
                break
            previous = self.log_evidence
            step_gain = self._run_round(data, step_count)
            change = abs(self.log_evidence - previous)
            self.recent_gain = max(step_gain, change if previous > -np.inf else 10.0)
            tolerance = _ROUND_TOLERANCE * (1 + self.active.size / 30)
            self.is_converged = step_gain < tolerance or change < tolerance / 3
            if self.is_converged:
                break

    def confine(self, data: Data, draw_deviations: Callable[[], Array]) -> None:
        """Narrow the posterior until the likelihood of its draws is plausible.

        If a level has no events, the likelihood is flat at the mode and steep on one
        side of it. So the information at the draws is blended into that at the mode.
        If that fails, the evidence was overstated too, and loses what the draws do.
        """
        mode, at_mode, at_draws = (
            self.coefficients[self.active],
            self._information,
            None,
        )

        def evaluate(coefficients: Array) -> float:
            return self._sum_blocks(
                data, partial(_sum_likelihood, self.design, coefficients)
            )[0]

        floor = (
            evaluate(mode) - _MAX_DRAW_DEFICIT - _DEFICIT_PER_COEFFICIENT * mode.size
        )
        gradient = (mode - self.prior_means[self.active]) / self.variances[self.active]
        for weight in (*_CONFINEMENT_WEIGHTS, None):
            draws = mode + draw_deviations()
            excess = floor - np.mean([evaluate(draw) for draw in draws])
            if excess < 0 or weight is None:
                self.log_evidence -= max(float(excess), 0.0)
                return
            at_draws = at_draws or [
                self._sum_information(data, draw)[1] for draw in draws
            ]
            information = at_mode.blend(at_draws, weight)
            self._compute_cavities(information, gradient)
            probabilities = self.shrinkage.probabilities.copy()
            self._average_terms(np.flatnonzero(self.is_allowed))
            self.shrinkage.probabilities[:] = probabilities

    def _run_round(self, data: Data, step_count: int) -> float:
        """Return the gain in the log posterior, in nats."""
        self._screen(data)
        if not self.active.size:
            self.log_evidence = self._correct_for_hyperpriors()
            return 0.0
        start = self.coefficients[self.active]
        totals, information, gradient = self._sum_information(data, start)
        has_old_leverages = self.leverages is not None
        terms = np.unique(self.candidates.owners[self.active])
        for _ in range(_SHRINKAGE_STEPS):
            self._compute_cavities(information, gradient)
            self._shrink(terms[self.is_allowed[terms]])
        self._compute_cavities(information, gradient)
        self._information = information
        if self.has_scale:
            self._update_leverages(data.features, *totals[1:])

        prior = GaussianPrior(
            1 / self.variances[self.active], self.prior_means[self.active]
        )
        likelihood = _Likelihood(
            partial(self._sum_blocks, data),
            self.design,
            information,
            start if self.has_scale else None,
        )
        if not (has_old_leverages or self.leverages):
            likelihood.store(start, totals[0], gradient)
        result = fit_laplace(
            likelihood,
            prior,
            start,
            tolerance=_SCORING_TOLERANCE,
            max_iterations=step_count,
            reuse_threshold=np.inf,
            takes_last_step=isinstance(data, SampleData),  # Other passes are slow.
        )
        if result.factorization is None:
            raise ConvergenceError(result.describe_failure("a regression model"))
        self.coefficients[self.active] = result.mode
        gain = (
            result.log_posterior - likelihood.first_value + prior.compute_penalty(start)
        )
        if self.leverages:  # The evidence is that of the rows, not of the residuals.
            value = data.sum_blocks(partial(_sum_likelihood, self.design, result.mode))[
                0
            ]
            result = replace(result, log_likelihood=value)
        self.log_evidence = result.log_evidence + self._correct_for_hyperpriors()
        self.occam = result.log_likelihood - self.log_evidence
        return gain

    def _sum_blocks(self, data: Data, function: BlockFunction) -> Sums:
        report_step()
        if self.leverages:
            function = partial(self.leverages.apply, function)
        return data.sum_blocks(function)

    def _sum_information(
        self, data: Data, coefficients: Array
    ) -> tuple[Array, ArrowMatrix, Array]:
        function = partial(_sum_information, self.design, coefficients)
        totals, gradient, dense, cross, *blocks = self._sum_blocks(data, function)
        return totals, ArrowMatrix(dense, cross, tuple(blocks)), gradient

    def _screen(self, data: Data) -> None:
        """Update all the terms, and choose the active coefficients."""
        gradients, precisions, observed, expected = self._sum_blocks(
            data,
            partial(
                _sum_scores,
                self.candidates,
                self.design,
                self.coefficients[self.active],
            ),
        )
        # Scores that vary more than the model expects are not evidence for a term.
        dispersions = np.maximum(observed / np.maximum(expected, 1e-300), 1.0)
        self._dispersions = dispersions[self.candidates.predictors]
        is_inactive = self.variances == 0
        self._gradients[is_inactive] = gradients[is_inactive]
        self._precisions[is_inactive] = precisions[is_inactive]
        self._average_terms(np.flatnonzero(self.is_allowed))

        ratios = self.shrinkage.draw_variances * self._precisions
        is_free = self.is_allowed[self.candidates.owners]
        is_active = ratios > np.where(is_inactive, _ENTRY_RATIO, _EXIT_RATIO)
        # A large factor's term is judged as a whole, and is costly.
        owners = self.candidates.owners[self.candidates.columns.shape[1] :]
        hyperpriors = self.candidates.hyperpriors
        presence = np.maximum(
            self.shrinkage.probabilities, hyperpriors.min_draw_presence
        )
        is_active[is_active.size - owners.size :] = (
            presence[owners] > _MIN_FACTOR_PRESENCE
        )
        self.design, self.active = self.candidates.select(
            np.where(is_free, is_active, ~is_inactive)
        )
        new_variances = np.maximum(self.shrinkage.variances, 1e-60)
        variances = np.where(is_inactive, new_variances, self.variances)[self.active]
        coefficients = self.coefficients[self.active]
        self.variances[:] = self.coefficients[:] = 0.0
        self.variances[self.active], self.coefficients[self.active] = (
            variances,
            coefficients,
        )

    def _average_terms(self, terms: Indices) -> None:
        average_terms(
            self.candidates.hyperpriors,
            terms,
            self._precisions / self._dispersions,
            self._gradients / self._dispersions,
            self.shrinkage,
        )

    def _shrink(self, terms: Indices) -> None:
        self._average_terms(terms)
        index = self.active[self.is_allowed[self.candidates.owners[self.active]]]
        old = self.variances[index]
        new = self.shrinkage.variances[index] / self._dispersions[index]
        # Damp the fraction of each coefficient that its likelihood determines.
        old_weights = _DAMPING / (1 + old * self._precisions[index])
        new_weights = (1 - _DAMPING) / (1 + new * self._precisions[index])
        blend = (old_weights * old + new_weights * new) / (old_weights + new_weights)
        self.variances[index] = np.maximum(blend, 1e-60)

    def _compute_cavities(self, information: ArrowMatrix, gradient: Array) -> None:
        """Divide each coefficient's prior out of its posterior."""
        precision = 1 / self.variances[self.active]
        factorization = information.factorize(precision)
        if factorization is None:
            raise ConvergenceError(
                "The information of a regression model is not finite."
            )
        self.factorization = factorization
        deviations = (self.coefficients - self.prior_means)[self.active]
        means = deviations + factorization.solve(gradient - precision * deviations)
        variances = factorization.variances
        cavities = np.maximum(1 / variances - precision, 0.0)
        self._precisions[self.active] = np.minimum(cavities, information.diagonal())
        self._gradients[self.active] = means / variances

    def _update_leverages(self, features: Features, total: float, size: float) -> None:
        """Spread each location coefficient's degree of freedom over its rows.

        `total` / `size` is a row's mean information on the location, per squared scale.
        """
        freedom = 1 - self.factorization.variances / self.variances[self.active]
        freedom = np.maximum(freedom, 0.0) * (self.design.predictors == 0)
        self.leverages = None
        if freedom.sum() > _MIN_MEAN_LEVERAGE * size:
            shares = freedom * total / size / (self._information.diagonal() + 1e-100)
            self.leverages = Leverages(
                features, self.design, self.coefficients[self.active], shares
            )

    def _correct_for_hyperpriors(self) -> float:
        """Return the log of the terms' evidence, over that under the prior in use."""
        is_free = self.is_allowed[self.candidates.owners]
        factors = 1 + (self.variances * self._precisions)[is_free]
        gains = (self.variances * self._gradients**2)[is_free] / factors
        presence = self.candidates.hyperpriors.presence[self.is_allowed]
        saved = Shrinkage(*map(np.copy, self.shrinkage))
        terms = np.flatnonzero(self.is_allowed)
        is_used = np.isin(terms, self.candidates.owners[self.active])
        average_terms(
            self.candidates.hyperpriors,
            terms[is_used],
            self._precisions,
            self._gradients,
            saved,
        )
        with np.errstate(divide="ignore"):
            averages = np.logaddexp(
                np.log1p(-presence), np.log(presence) + saved.log_bayes_factors[terms]
            )
        return float(averages.sum() - (gains - np.log(factors)).sum() / 2)


class _Likelihood:
    """The log likelihood of the active coefficients, with a fixed information."""

    def __init__(
        self,
        sum_blocks: Callable[[BlockFunction], Sums],
        design: Design,
        information: ArrowMatrix,
        start: Array | None,
    ) -> None:
        """With a `start`, each row's log scale must stay near its value there."""
        self._sum_blocks, self._design = sum_blocks, design
        self._information, self._start = information, start
        self.first_value = np.nan
        self._coefficients: Array | None = None

    def store(self, coefficients: Array, value: float, gradient: Array) -> None:
        self._coefficients, self._value, self._gradient = coefficients, value, gradient
        self.first_value = value if np.isnan(self.first_value) else self.first_value

    def evaluate(self, coefficients: Array) -> float:
        if coefficients is not self._coefficients:
            function = partial(_sum_near_start, self._design, self._start, coefficients)
            self.store(coefficients, *self._sum_blocks(function))
        return self._value if np.isfinite(self._value) else -np.inf

    def differentiate(self, coefficients: Array) -> tuple[Array, Iterable[Matrix]]:
        return self._gradient, [self._information]


def _sum_likelihood(
    design: Design, coefficients: Array, block: FeatureBlock, likelihood: RowLikelihood
) -> Sums:
    columns, weights = block.get_columns(design), likelihood.weights
    logs, scores = likelihood.score(design.predict(columns, coefficients))
    return float(weights @ logs), design.sum_gradient(columns, scores * weights)


def _sum_near_start(
    design: Design,
    start: Array | None,
    coefficients: Array,
    block: FeatureBlock,
    likelihood: RowLikelihood,
) -> Sums:
    """A scale below a row's rounding has no information, so a step could be huge."""
    if start is not None:
        span = dict(design.spans)[1]
        changes = (coefficients - start)[span] @ block.get_columns(design).dense[span]
        if np.abs(changes).max(initial=0) > _MAX_LOG_SCALE_STEP:
            return -np.inf, np.zeros(coefficients.size)
    return _sum_likelihood(design, coefficients, block, likelihood)


def _sum_scores(
    candidates: Candidates,
    design: Design,
    coefficients: Array,
    block: FeatureBlock,
    likelihood: RowLikelihood,
) -> Sums:
    values, weights = block.coarse_values, likelihood.weights
    predictors = design.predict(block.get_columns(design), coefficients)
    scores = likelihood.score(predictors)[1]
    diagonal = likelihood.inform(predictors).get_diagonal()
    # Each row is standardised, so that those with a small scale do not dominate.
    scales = 1 / (diagonal + _MIN_ROW_INFORMATION)
    return (
        candidates.sum_products(values, block.x, scores * weights),
        candidates.sum_products(block.coarse_squares, block.x, diagonal * weights),
        (scores**2 * scales) @ weights,
        (diagonal * scales) @ weights,
    )


def _sum_information(
    design: Design, coefficients: Array, block: FeatureBlock, likelihood: RowLikelihood
) -> Sums:
    columns, weights = block.get_columns(design), likelihood.weights
    predictors = design.predict(columns, coefficients)
    logs, scores = likelihood.score(predictors)
    information = likelihood.inform(predictors)
    standardized = information.matrices[0, 0].take(information.cases)
    totals = np.array([logs @ weights, standardized @ weights, weights.sum()])
    sums = design.sum_information(columns, information, weights)
    return totals, design.sum_gradient(columns, scores * weights), *sums
