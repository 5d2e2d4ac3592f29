"""The Laplace approximation of a posterior with a Gaussian prior.

`fit_laplace` is the one Newton optimiser for dense and sparse problems. A model
supplies a `LogLikelihood`, and may adapt its prior variances between the steps. Fields
whose Hessian is a Markov chain use the O(G) solver of `chain_solver.py` instead.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property
from itertools import chain
from typing import NamedTuple, Protocol

import numpy as np

from pmfield.inference.convergence import ConvergenceError
from pmfield.inference.factorization import Factorization, Matrix, factorize_precision
from pmfield.kernels.compile import Array

_ARMIJO_FRACTION = 0.1  # Of the linear prediction, which a step must achieve.
_MAX_HALVINGS = 40
# A reused factorisation is renewed unless each step cuts the predicted gain this much.
_MIN_CONTRACTION = 8.0


class LogLikelihood(Protocol):
    """A log likelihood of a vector of coefficients."""

    def evaluate(self, coefficients: Array) -> float:
        """Return the log likelihood, or -inf outside its domain."""

    def differentiate(self, coefficients: Array) -> tuple[Array, Iterable[Matrix]]:
        """Return the gradient, and information matrices in order of preference.

        `coefficients` are those of the last call to `evaluate`, so its work can be
        reused. Put minus the Hessian first and, if that can be indefinite, a Fisher
        information after it. A generator saves building those that are not needed.
        """


class GaussianPrior(NamedTuple):
    """Independent normal coefficients. A precision of 0 is a flat prior."""

    precision: Array
    mean: Array | float = 0.0

    def compute_penalty(self, coefficients: Array) -> float:
        deviations = coefficients - self.mean
        return 0.5 * float(self.precision.dot(deviations * deviations))

    def compute_gradient(self, coefficients: Array) -> Array:
        """Return the gradient of the log prior density."""
        return self.precision * (self.mean - coefficients)


class Status(Enum):
    CONVERGED = "it converged"
    PRUNED = "its evidence cannot reach min_log_evidence"
    MAX_ITERATIONS = "it reached max_iterations"
    LINE_SEARCH_FAILED = "no step increased the posterior density"
    NOT_FINITE = "the likelihood or its derivatives are not finite"


@dataclass(frozen=True, eq=False)
class LaplaceResult:
    """The last iterate of `fit_laplace`, and the Gaussian approximation there."""

    mode: Array
    log_likelihood: float
    prior: GaussianPrior
    status: Status
    iteration_count: int = 0
    # Of the posterior precision, at most one step before `mode`. None if NOT_FINITE.
    factorization: Factorization | None = None
    newton_step: Array | None = None
    predicted_gain: float = math.inf  # In nats, from taking `newton_step`.

    @property
    def converged(self) -> bool:
        return self.status is Status.CONVERGED

    @cached_property
    def log_posterior(self) -> float:
        """The log likelihood less the prior's penalty."""
        return self.log_likelihood - self.prior.compute_penalty(self.mode)

    @cached_property
    def occam(self) -> float:
        """Half the log of the posterior precision's determinant over the prior's."""
        if self.factorization is None:
            return math.inf
        precision = self.prior.precision[self.prior.precision > 0]
        return (self.factorization.log_determinant - float(np.log(precision).sum())) / 2

    @property
    def log_evidence(self) -> float:
        return self.log_posterior - self.occam

    def describe_failure(self, subject: str) -> str:
        return (
            f"Newton's method did not converge for {subject}: {self.status.value}, "
            f"after {self.iteration_count} iterations."
        )

    def require_convergence(self, subject: str) -> None:
        """Raise ConvergenceError, naming `subject`, unless the optimiser converged."""
        if not self.converged:
            raise ConvergenceError(self.describe_failure(subject))


def fit_laplace(
    likelihood: LogLikelihood,
    prior: GaussianPrior,
    start: Array,
    *,
    tolerance: float,
    max_iterations: int = 100,
    min_log_evidence: float = -math.inf,
    update_prior: Callable[[LaplaceResult], GaussianPrior | None] | None = None,
    reuse_threshold: float = 0.0,
    takes_last_step: bool = True,
) -> LaplaceResult:
    """Find the posterior mode by Newton's method with a backtracking line search.

    A failure is a `status` of the result, never an exception. The caller must discard
    that result, warn or raise.

    Parameters
    ----------
    likelihood, prior, start
        The model, and the coefficients to start from.
    tolerance
        Stop once a step predicts a gain below this, in nats.
    max_iterations
        The limit on the number of steps.
    min_log_evidence
        Stop with the status PRUNED if twice the predicted gain would not raise the log
        evidence to this. A search uses it to abandon models that will get no weight.
    update_prior
        Empirical Bayes. It gets each iterate, and returns a prior with a higher
        evidence, or None if the hyperparameters have converged.
    reuse_threshold
        Reuse the factorisation after a step that predicted a gain below this.
    takes_last_step
        Whether to take the step that is within `tolerance`, at one more evaluation.
    """
    coefficients, value = start, likelihood.evaluate(start)
    result = LaplaceResult(start, value, prior, Status.NOT_FINITE)
    factorized, previous_gain = None, math.inf
    for iteration in range(max_iterations + 1 if math.isfinite(value) else 0):
        gradient, informations = likelihood.differentiate(coefficients)
        informations = iter(informations)
        is_reused = previous_gain < reuse_threshold and update_prior is None
        if not is_reused:
            factorized = factorize_precision(informations, prior.precision)
        result = _plan_step(coefficients, value, gradient, prior, factorized, iteration)

        new_prior = None
        if factorized and update_prior and (new_prior := update_prior(result)):
            prior, informations = new_prior, chain(factorized[1:], informations)
            factorized = factorize_precision(informations, prior.precision)
            result = _plan_step(
                coefficients, value, gradient, prior, factorized, iteration
            )
        if result.status is Status.NOT_FINITE:
            break

        gain = result.predicted_gain
        is_converged = new_prior is None and gain < tolerance
        is_prunable = new_prior is None and min_log_evidence > -math.inf
        if is_prunable and result.log_evidence + 2 * gain < min_log_evidence:
            return replace(
                result, status=Status.CONVERGED if is_converged else Status.PRUNED
            )
        if is_converged and not takes_last_step:
            return replace(result, status=Status.CONVERGED)
        if iteration == max_iterations and not is_converged:
            break
        coefficients, value, has_moved = _search_line(likelihood, result)
        if is_converged:
            return replace(
                result, mode=coefficients, log_likelihood=value, status=Status.CONVERGED
            )
        if not (has_moved or is_reused or new_prior):
            return replace(result, status=Status.LINE_SEARCH_FAILED)
        is_stale = is_reused and (
            not has_moved or gain > previous_gain / _MIN_CONTRACTION
        )
        previous_gain = math.inf if is_stale else gain
    return result


def _plan_step(
    coefficients: Array,
    value: float,
    gradient: Array,
    prior: GaussianPrior,
    factorized: tuple[Factorization, Matrix] | None,
    iteration: int,
) -> LaplaceResult:
    """Return an iterate with its Newton step, and the status of stopping there."""
    if factorized is not None:
        gradient = gradient + prior.compute_gradient(coefficients)
        step = factorized[0].solve(gradient)
        if math.isfinite(gain := float(gradient @ step) / 2):
            state = coefficients, value, prior, Status.MAX_ITERATIONS, iteration
            return LaplaceResult(*state, factorized[0], step, gain)
    return LaplaceResult(coefficients, value, prior, Status.NOT_FINITE, iteration)


def _search_line(
    likelihood: LogLikelihood, iterate: LaplaceResult
) -> tuple[Array, float, bool]:
    """Halve the Newton step until it meets Armijo's condition.

    Returns the new coefficients, their log likelihood, and whether they moved.
    """
    assert iterate.newton_step is not None
    baseline = iterate.log_posterior
    for halving_count in range(_MAX_HALVINGS):
        step_size = 0.5**halving_count
        linear_gain = 2 * iterate.predicted_gain * step_size
        if linear_gain < 4 * math.ulp(baseline):
            break
        trial = iterate.mode + step_size * iterate.newton_step
        value = likelihood.evaluate(trial)
        gain = value - iterate.prior.compute_penalty(trial) - baseline
        if gain >= _ARMIJO_FRACTION * linear_gain:
            return trial, value, True
    return iterate.mode, likelihood.evaluate(iterate.mode), False
