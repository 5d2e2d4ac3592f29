"""Fit a `JointGaussian` at the posterior mode, and scan it over the prior variance."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from pytensor.tensor import TensorVariable

from pmfield.inference.convergence import ConvergenceError
from pmfield.inference.factorization import (
    clip_negative_eigenvalues,
    factorize_precision,
)
from pmfield.inference.laplace import GaussianPrior, LaplaceResult, Status, fit_laplace
from pmfield.kernels.compile import Array
from pmfield.pymc.preconditioning.failures import (
    warn_poorly_preconditioned,
)
from pmfield.pymc.preconditioning.gaussian import JointGaussian
from pmfield.pymc.preconditioning.likelihood import ModelLikelihood
from pmfield.pymc.variables import get_lattice

# A scan stops this many nats below its highest evidence.
MAX_EVIDENCE_DROP = 20.0
# It also stops this far above the fitted log variance, as the information is not valid.
_MAX_EXTRAPOLATION = 20.0
_STEPS_PER_NODE = 2  # Newton steps at each node of a scan, from the previous mode.

# Gains predicted by a Newton step, in nats. Below the first, the iterate is within two
# standard deviations of the mode, which is near enough to compare evidences.
_NEAR_MODE_GAIN = 1.5
_TOLERANCE = 0.05
# Empty cells hardly change the gain, so the standard deviations must converge too.
_SD_TOLERANCE = 0.05
# At a kink of the likelihood, a step achieves less than this of its predicted gain.
_STALL_FRACTION = 0.05
_LOG_VARIANCE_STEPS = (-2.0, -0.5, 0.5, 2.0)
_MIN_EVIDENCE_GAIN = 0.02  # A smaller gain is not worth another Hessian.
# The precision stays positive definite down to this fraction of the prior's, which is
# below exp(-step) for each of `_LOG_VARIANCE_STEPS`.
_MIN_PRIOR_FRACTION = 0.1
_INITIAL_PARAMETER_STEP = 1e-2  # For finite differences, until the sd is known.


def fit_joint_gaussian(
    likelihood: ModelLikelihood,
    grids: dict[TensorVariable, Array],
) -> tuple[JointGaussian, Array]:
    """Return the Laplace approximation, and each field's effective sample size.

    `grids` has the increasing log variances of each field, and only one if its ell is
    fixed. The others are optimised.
    """
    log_variances = {
        rv: float(np.clip(get_lattice(rv).hyperprior[0], grid[0], grid[-1]))
        for rv, grid in grids.items()
    }
    gaussian = JointGaussian.from_priors(likelihood, log_variances)
    start = likelihood.start[: gaussian.basis.shape[1]]  # The fields are 0.
    search = _ModeSearch(likelihood, gaussian, [u for u in grids if grids[u].size > 1])
    result = fit_laplace(
        search,
        GaussianPrior(gaussian.prior_precision),
        start,
        tolerance=_NEAR_MODE_GAIN,  # `update_prior` applies the stricter criteria.
        update_prior=search.update_prior,
    )
    if result.status is Status.NOT_FINITE:
        raise ConvergenceError(result.describe_failure("the model's fields"))
    if not result.converged and result.predicted_gain > _NEAR_MODE_GAIN:
        warn_poorly_preconditioned(result.describe_failure("the model's fields"))
    # A mixture has negative curvature even at its mode, which a weak prior exposes.
    gaussian = replace(search.gaussian, information=search.clip_information())
    # For counts, the trace of the information is close to their total.
    diagonal = search.cell_information.diagonal()
    sample_sizes = np.array([diagonal[block.cells].sum() for block in gaussian.blocks])
    return gaussian.with_mean(result.mode), sample_sizes


def scan_log_variance(
    likelihood: ModelLikelihood, fitted: JointGaussian, grid: Array
) -> tuple[list[JointGaussian], Array]:
    """Return a single field's Gaussian and log evidence at each node of `grid`.

    Above the fitted variance, the mean of the quadratic diverges where the data are
    weak. So each node there optimises the exact posterior, from the previous mean.
    """
    [rv] = likelihood.fields
    fitted_log_variance = fitted.log_variances[rv]
    objective = _Objective(likelihood, fitted)
    mean = fitted.mean
    gaussians: list[JointGaussian] = []
    log_evidences: list[float] = []
    for log_variance in grid:
        gaussian = fitted.with_log_variances({rv: log_variance})
        if gaussians and log_variance > fitted_log_variance:
            if (
                log_evidences[-1] < max(log_evidences) - MAX_EVIDENCE_DROP
                or log_variance > fitted_log_variance + _MAX_EXTRAPOLATION
            ):
                break
            # The last iterate is valid whatever the status, as no step loses density.
            mean = fit_laplace(
                objective,
                GaussianPrior(gaussian.prior_precision),
                mean,
                tolerance=_TOLERANCE,
                max_iterations=_STEPS_PER_NODE,
            ).mode
            gaussian = gaussian.with_mean(mean)
        gaussians.append(gaussian)
        log_evidences.append(gaussian.compute_log_evidence(likelihood.evaluate))
    return extend_scan(gaussians, log_evidences, grid)


def extend_scan(
    gaussians: list[JointGaussian], log_evidences: list[float], grid: Array
) -> tuple[list[JointGaussian], Array]:
    """Repeat the last Gaussian to the end of `grid`, with a decreasing evidence."""
    distances = grid[len(gaussians) :] - grid[len(gaussians) - 1]
    return (
        gaussians + gaussians[-1:] * distances.size,
        np.r_[log_evidences, log_evidences[-1] - distances],
    )


class _Objective:
    """A `LogLikelihood` of the coefficients of `gaussian`, with its information."""

    def __init__(self, likelihood: ModelLikelihood, gaussian: JointGaussian) -> None:
        self.likelihood = likelihood
        self.gaussian = gaussian

    def evaluate(self, coefficients: Array) -> float:
        self.point = self.gaussian.basis @ coefficients
        value, self.gradient = self.likelihood.evaluate(self.point)
        return value

    def differentiate(self, coefficients: Array) -> tuple[Array, list[Array]]:
        return self.gaussian.basis.T @ self.gradient, [self.gaussian.information]


class _ModeSearch(_Objective):
    """It refits `gaussian` at each iterate, and optimises the `free` log variances."""

    def __init__(
        self,
        likelihood: ModelLikelihood,
        gaussian: JointGaussian,
        free: list[TensorVariable],
    ) -> None:
        super().__init__(likelihood, gaussian)
        self.free = free
        self.stall_threshold = -np.inf  # For the log posterior of the next iterate.
        self.sds = np.zeros(gaussian.basis.shape[1])
        self.steps = np.full(likelihood.parameter_count, _INITIAL_PARAMETER_STEP)

    def differentiate(self, coefficients: Array) -> tuple[Array, list[Array]]:
        transposed_basis = self.gaussian.basis.T
        gradient = transposed_basis @ self.gradient
        self.cell_information = self.likelihood.compute_information(
            self.point, self.gradient, self.steps
        )
        if not np.isfinite(self.cell_information).all():
            return gradient, []
        information = transposed_basis @ (transposed_basis @ self.cell_information).T
        self.gaussian = replace(self.gaussian, information=information)
        min_prior = _MIN_PRIOR_FRACTION * self.gaussian.prior_precision
        factorized = factorize_precision(self._iterate_informations(), min_prior)
        if factorized is None:
            return gradient, []
        information = np.asarray(factorized[1])
        linear_term = gradient + information @ coefficients
        self.gaussian = replace(
            self.gaussian, information=information, linear_term=linear_term
        )
        return gradient, [information]

    def update_prior(self, iterate: LaplaceResult) -> GaussianPrior | None:
        """Return the prior for the next step, or None if no step is worthwhile."""
        if iterate.factorization is None:
            return None
        sds = np.sqrt(iterate.factorization.variances)
        has_stable_sds = np.abs(self.sds / sds - 1).max() < _SD_TOLERANCE
        self.sds = sds
        # Differences over half a standard deviation average over any kinks.
        self.steps = np.minimum(sds[: self.steps.size] / 2, 10 * self.steps)
        previous = self.gaussian
        if iterate.predicted_gain < _NEAR_MODE_GAIN:
            for rv in self.free:
                self._improve_log_variance(rv)
        if self.gaussian is not previous:
            self.stall_threshold = -np.inf
        else:
            is_converged = has_stable_sds and iterate.predicted_gain < _TOLERANCE
            if is_converged or iterate.log_posterior < self.stall_threshold:
                return None
            min_gain = _STALL_FRACTION * iterate.predicted_gain
            self.stall_threshold = iterate.log_posterior + min_gain
        return GaussianPrior(self.gaussian.prior_precision)

    def clip_information(self) -> Array:
        """Return the information without its negative part, in units of the prior."""
        information, prior = self.gaussian.information, self.gaussian.prior_precision
        is_parameter = prior == 0
        # The two small constants keep the variance of an unidentified parameter finite.
        scales = np.where(is_parameter, np.abs(information.diagonal()) + 1e-2, prior)
        ridge = np.diag(1e-4 * scales * is_parameter)
        return clip_negative_eigenvalues(information, np.sqrt(scales)) + ridge

    def _iterate_informations(self) -> Iterator[Array]:
        yield self.gaussian.information
        yield self.clip_information()

    def _improve_log_variance(self, rv: TensorVariable) -> None:
        """Take the step that most increases the evidence times the hyperprior."""
        mean, sd = get_lattice(rv).hyperprior
        log_variances = self.gaussian.log_variances[rv] + np.r_[0, _LOG_VARIANCE_STEPS]
        trials = [self.gaussian.with_log_variances({rv: x}) for x in log_variances]
        scores = [
            trial.compute_log_evidence(self.likelihood.evaluate) for trial in trials
        ]
        log_posteriors = scores - ((log_variances - mean) / sd) ** 2 / 2
        if log_posteriors.max() > log_posteriors[0] + _MIN_EVIDENCE_GAIN:
            self.gaussian = trials[log_posteriors.argmax()]
