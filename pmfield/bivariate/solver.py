"""The saddle of a field on a base, with its smoothness and its Laplace evidence."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pmfield.bivariate.bases.base import BaseTerms, Candidate
from pmfield.bivariate.basis import PlaneBasis, get_basis
from pmfield.bivariate.component import Component
from pmfield.bivariate.coreset import Coreset
from pmfield.bivariate.likelihood import TiltLikelihood
from pmfield.bivariate.smoothness import (
    Smoothness,
    maximize_log_bayes_factor,
    measure_coefficients,
)
from pmfield.inference.factorization import DenseCholesky, try_factorize
from pmfield.inference.laplace import (
    GaussianPrior,
    LaplaceResult,
    Status,
    fit_laplace,
)
from pmfield.kernels.compile import Array

MAX_ITERATIONS = 25
_TOLERANCE = 0.3  # In nats.
_MAX_NODE_DENSITY = 2.5  # Relative to the default.
_MAX_LOG_RATIO = 8.0  # More could lift the base where it is too low to have nodes.
# Beyond the data, a ridge can be far thinner than the uncertainty of its position. A
# linearised draw would put most of its mass there, unless its log ratio is capped.
_MAX_DEVIATION = 3.0
# Limits on the change in the log normaliser, from one set of nodes to a finer one.
_MAX_FIRST_CHANGE = 0.01
_MAX_SECOND_CHANGE = 7e-4
_NEGLIGIBLE_CHANGE = 3e-4


class Saddle(NamedTuple):
    component: Component
    log_joint: float  # The log of the model's prior probability times its evidence.
    parameter_count: float = 0.0  # The effective number, which the data determine.
    failure: str = ""  # Why Newton's method did not converge, if it did not.
    smoothness: Smoothness | None = None
    field_parameter_count: float = 0.0
    # The nats that the highest frequencies gain, which predicts the gain from more.
    predicted_gain: float = 0.0
    log_likelihood: float = -np.inf


class PlaneSolver:
    """Fits fields of any resolution on one base."""

    def __init__(
        self, candidate: Candidate, coreset: Coreset, log_prior: float = 0.0
    ) -> None:
        self.base = candidate.base
        self.coreset = coreset
        self._candidate = candidate
        self._base_prior = GaussianPrior(
            1 / candidate.prior_variance, candidate.prior_mean
        )
        self._data_terms = self.base.evaluate(coreset.points)
        self._log_prior = candidate.log_occam + log_prior
        self._rules: dict[tuple[int, int], tuple[Array, BaseTerms]] = {}
        self._likelihoods: dict[PlaneBasis | None, TiltLikelihood] = {}
        # The evidence has N times the normaliser's error, so large N needs more nodes.
        self._node_density = float(np.clip(np.log10(coreset.size) / 5 + 0.2, 1, 1.4))

    @property
    def is_mixture(self) -> bool:
        return self.base.summand_widths.size > 1

    def refine_nodes(self) -> bool:
        """Use far more nodes from now on. Return False if that is done or too slow."""
        if self._node_density >= _MAX_NODE_DENSITY or self.is_mixture:
            return False
        self._node_density = _MAX_NODE_DENSITY
        self._likelihoods = {}
        return True

    def fit_base(
        self, min_log_joint: float = -np.inf, max_iterations: int = MAX_ITERATIONS
    ) -> Saddle | None:
        """Fit the scores alone, which adjusts the base's parameters to the bounds."""
        likelihood = self._get_likelihood(None)
        candidate = self._candidate
        result = fit_laplace(
            likelihood,
            self._base_prior,
            np.zeros(candidate.prior_mean.size),
            tolerance=self._get_tolerance(candidate.prior_mean.size),
            max_iterations=max_iterations,
            min_log_evidence=min_log_joint - self._log_prior,
        )
        return self._create_saddle(result, likelihood, None, 0)

    def estimate_field_gain(self, start: Saddle, max_frequency: int) -> float:
        """Return the log Bayes factor of a field at its best variance: a score test.

        The likelihood is expanded to second order about `start`, which has no field.
        """
        basis = get_basis(max_frequency, self.base.periodic)
        likelihood = self._get_likelihood(basis)
        prior, count = self._base_prior, self._candidate.prior_mean.size
        coefficients = np.concatenate(
            (start.component.coefficients, np.zeros(basis.size))
        )
        likelihood.evaluate(coefficients)
        gradient, (information, *_) = likelihood.differentiate(coefficients)
        factorization = try_factorize(information[:count, :count], prior.precision)
        if factorization is None:
            return np.inf
        # The base's own parameters are integrated out.
        gradient[:count] += prior.compute_gradient(coefficients[:count])
        regression = factorization.solve(information[:count, count:]).T
        return maximize_log_bayes_factor(
            gradient[count:] - regression @ gradient[:count],
            information[count:, count:] - regression @ information[:count, count:],
            Smoothness(3, 0.0).compute_variances(basis),
        )

    def fit_field(
        self, start: Saddle, max_frequency: int, order: int, min_log_joint: float
    ) -> Saddle | None:
        """Fit a field and its smoothness, from an earlier saddle on this base.

        The further the evidence stays below `min_log_joint`, the sooner this stops.
        """
        basis = get_basis(max_frequency, self.base.periodic)
        previous = start.component
        count = self._candidate.prior_mean.size
        matrix = np.zeros((max_frequency + 1, max_frequency + 1))
        if previous.basis and start.smoothness:
            matrix[*previous.basis.pairs] = previous.coefficients[count:]
            smoothness = start.smoothness.change_order(
                order, start.field_parameter_count
            )
        else:
            # A base that is far behind needs a strong field, so it starts with one.
            deficit = max(min_log_joint - start.log_joint, 0) / self.coreset.size
            smoothness = Smoothness(order, 2 + np.log1p(1000 * deficit))
        prior_mean = np.concatenate((self._candidate.prior_mean, np.zeros(basis.size)))
        tolerance = self._get_tolerance(prior_mean.size)
        min_log_evidence = min_log_joint - self._log_prior
        log_occam = 0.0

        def create_prior(smoothness: Smoothness) -> GaussianPrior:
            variances = (
                self._candidate.prior_variance,
                smoothness.compute_variances(basis),
            )
            return GaussianPrior(1 / np.concatenate(variances), prior_mean)

        def update_prior(iterate: LaplaceResult) -> GaussianPrior | None:
            nonlocal smoothness, log_occam
            squares, determined = measure_coefficients(iterate)
            proposal, log_occam = smoothness.update(
                basis, squares[count:], determined[count:]
            )
            prior = create_prior(proposal)
            change = determined @ np.log(prior.precision / iterate.prior.precision) ** 2
            # The tolerance grows for a model that is far behind, and to end any cycle.
            deficit = min_log_evidence - iterate.log_evidence - iterate.predicted_gain
            allowance = min(max(deficit, 0) / 10, 15) + iterate.iteration_count / 20
            if change < tolerance + allowance:
                return None
            smoothness = proposal
            return prior

        likelihood = self._get_likelihood(basis)
        result = fit_laplace(
            likelihood,
            create_prior(smoothness),
            np.concatenate((previous.coefficients[:count], matrix[*basis.pairs])),
            tolerance=tolerance,
            max_iterations=MAX_ITERATIONS,
            update_prior=update_prior,
        )
        saddle = self._create_saddle(result, likelihood, basis, order)
        if saddle is None or result.factorization is None:
            return None
        variances = result.factorization.variances[count:]
        ratios = variances * result.prior.precision[count:]
        # Each coefficient's gain is the Savage-Dickey ratio of its densities at 0.
        gains = (result.mode[count:] ** 2 / variances + np.log(ratios)) / 2
        is_highest = np.hypot(*basis.frequencies) > 0.75 * max_frequency
        return saddle._replace(
            log_joint=saddle.log_joint + log_occam,
            smoothness=smoothness,
            field_parameter_count=float((1 - ratios).sum()),
            predicted_gain=gains[is_highest].sum(),
        )

    def verify(self, saddle: Saddle) -> Saddle | None:
        """Normalise on finer nodes, and correct the evidence. None if they disagree.

        A field can gain false evidence by putting mass between its own nodes. Far from
        the points it is unconstrained, so it is capped near its maximum at them.
        """
        fitted, log_base = saddle.component, self._data_terms.log_density
        tilt = fitted.compute_tilt(self._data_terms)
        max_tilt = min(tilt.max() + 1, fitted.log_normalizer + _MAX_LOG_RATIO)
        component = replace(fitted, max_tilt=max_tilt, max_deviation=_MAX_DEVIATION)
        side_count = max(64, 4 * fitted.max_frequency + 16) if fitted.basis else 48
        log_mass = self._compute_log_mass(component, side_count, 22)
        if not abs(log_mass) < _MAX_FIRST_CHANGE:
            return None
        if saddle.field_parameter_count > 8 or abs(log_mass) > _NEGLIGIBLE_CHANGE:
            previous = log_mass
            log_mass = self._compute_log_mass(component, round(1.43 * side_count), 31)
            if not abs(log_mass - previous) < _MAX_SECOND_CHANGE:
                return None
        component = replace(component, log_normalizer=fitted.log_normalizer + log_mass)

        # The likelihood that was fitted had no cap, and had the coarser coreset.
        logs = log_base + tilt - fitted.log_normalizer
        loss = self.coreset.compute_log_likelihood(logs)[0]
        if finer := self.coreset.finer:
            loss -= finer.compute_log_likelihood(component.logpdf(finer.points))[0]
            loss += max(loss, 0) / 2  # Extrapolate to still finer points.
        else:
            logs = log_base + np.minimum(tilt, max_tilt) - component.log_normalizer
            loss -= self.coreset.compute_log_likelihood(logs)[0]
        return saddle._replace(component=component, log_joint=saddle.log_joint - loss)

    def _create_saddle(
        self,
        result: LaplaceResult,
        likelihood: TiltLikelihood,
        basis: PlaneBasis | None,
        order: int,
    ) -> Saddle | None:
        """Return None if the model has no finite evidence, and so gets no weight."""
        log_joint = self._log_prior + result.log_evidence
        if not np.isfinite(log_joint):
            return None
        assert isinstance(result.factorization, DenseCholesky)
        component = Component(
            self.base,
            basis,
            order,
            result.mode,
            result.factorization.inverse_root,
            likelihood.compute_feature_means(),
            likelihood.log_normalizer,
        )
        ratios = result.factorization.variances * result.prior.precision
        failure = ""
        if result.status is Status.PRUNED:
            log_joint += result.predicted_gain
        elif not result.converged:
            failure = result.describe_failure(f"the model {component.name!r}")
        return Saddle(
            component,
            log_joint,
            float((1 - ratios).sum()),
            failure,
            log_likelihood=result.log_likelihood,
        )

    def _get_tolerance(self, coefficient_count: int) -> float:
        """In a huge sample, the error of the nodes limits the precision."""
        return _TOLERANCE + 1e-8 * self.coreset.size * coefficient_count

    def _get_likelihood(self, basis: PlaneBasis | None) -> TiltLikelihood:
        if basis not in self._likelihoods:  # Only the last is kept, as they are large.
            side_count = max(32, 2 * basis.max_frequency + 8) if basis else 32
            rule = self._get_rule(side_count, 14)
            likelihood = TiltLikelihood(self.coreset, self._data_terms, *rule, basis)
            self._likelihoods = {basis: likelihood}
        return self._likelihoods[basis]

    def _get_rule(
        self, side_count: int, min_side_count: int
    ) -> tuple[Array, BaseTerms]:
        """Return the log masses of the nodes, and the base there. Three are cached."""
        counts = (
            round(side_count * self._node_density),
            round(min_side_count * self._node_density),
        )
        if counts not in self._rules:
            nodes = self.base.build_nodes(*counts)
            self._rules = dict(list(self._rules.items())[-2:])
            self._rules[counts] = nodes.log_masses, self.base.evaluate(nodes.points)
        return self._rules[counts]

    def _compute_log_mass(
        self, component: Component, side_count: int, min_side_count: int
    ) -> float:
        log_masses, terms = self._get_rule(side_count, min_side_count)
        masses = np.exp(log_masses + component.compute_log_ratio(terms))
        return float(np.log(masses.sum() + 1e-300))
