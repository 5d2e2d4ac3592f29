"""The O(G³) solver for intervals, noise and truncation, whose Hessian is dense.

One step of EM imputes counts at the centres, and the chain solver whitens the field for
those. In the whitened coordinates the Hessian is well conditioned at any smoothness,
and differs from the identity only by the missing information.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pmfield.inference.convergence import ConvergenceError
from pmfield.inference.factorization import (
    DenseCholesky,
    clip_negative_eigenvalues,
    try_factorize,
)
from pmfield.inference.laplace import GaussianPrior, Status, fit_laplace
from pmfield.inference.sampling import Proposer
from pmfield.inference.solver import Model
from pmfield.kernels.compile import Array
from pmfield.kernels.density.likelihood import (
    Expansion,
    Likelihood,
    add_couplings,
    compute_log_likelihood,
    expand_likelihood,
    integrate_spans,
)
from pmfield.kernels.density.quadrature import normalise
from pmfield.kernels.field.chain import (
    Chain,
    allocate_factor,
    compute_roughness,
    draw_fields,
    factorise,
)
from pmfield.kernels.field.grid_scan import scan_grid
from pmfield.kernels.field.modes import find_mode
from pmfield.kernels.field.newton import compute_occam_term, solve_linearised_saddle
from pmfield.kernels.field.prior import build_chain
from pmfield.kernels.search.scans import ScanPlan

_TOLERANCE = 0.0025  # In nats.
# The Hessian barely changes in a step that gains less than this per row, and in all.
_REUSE_GAIN_PER_ROW, _MAX_REUSE_GAIN = 5e-5, 1.0
_PRUNING_MARGIN = 2.0  # In nats below the least log weight that matters.
# Counts imputed where the base is this many e-folds lower would distort the field.
_MAX_IMPUTED_TILT = 50.0


class _Whitening:
    """Fields z @ basis, for which K + diag(counts) is the identity in z.

    No likelihood sees the constant mode, so it keeps the precision that it has here.
    """

    def __init__(self, chain: Chain, counts: Array) -> None:
        self.counts, self.basis = counts, np.eye(counts.size)
        self.factor = allocate_factor(chain)
        factorise(chain, counts, self.factor)
        draw_fields(chain, self.factor, self.basis)

    def multiply_complete_information(self, z: Array) -> Array:
        """Return the information of complete data, times z."""
        field, counts = z @ self.basis, self.counts
        return self.basis @ (counts * (field - field @ counts / counts.sum()))

    def whiten_excess(self, information: Array | float) -> Array:
        """Return, in z, this information about the field less that of complete data."""
        counts = self.counts
        excess = np.outer(counts, counts / counts.sum()) + information
        excess.flat[:: counts.size + 1] -= counts
        return self.basis @ excess @ self.basis.T


class _WhitenedLikelihood:
    """The log posterior of z, less that of a standard normal. See `LogLikelihood`."""

    def __init__(
        self, likelihood: Likelihood, chain: Chain, log_base: Array, imputed: _Imputed
    ) -> None:
        self._likelihood = likelihood
        self.whitening = _Whitening(chain, imputed.expected_counts)
        # One more linear solve gives an origin whose kinetic term is known exactly.
        path = np.empty((2, log_base.size))
        solve_linearised_saddle(chain, allocate_factor(chain), *imputed, path)
        self._origin = log_base - path[0]
        self._kinetic = 0.5 * compute_roughness(chain, path, path)
        linearised = imputed.expected_counts * (imputed.field + 1 - path[0])
        self._kinetic_gradient = self.whitening.basis @ (linearised - imputed.counts)

    def evaluate(self, z: Array) -> float:
        self.log_density = self._origin - z @ self.whitening.basis
        self._complete = self.whitening.multiply_complete_information(z)
        penalty = self._kinetic + z @ (self._kinetic_gradient - self._complete / 2)
        return compute_log_likelihood(self._likelihood, self.log_density) - penalty

    def differentiate(self, z: Array) -> tuple[Array, Iterator[Array]]:
        expansion = expand_likelihood(self._likelihood, self.log_density)
        gradient = self.whitening.basis @ (expansion.expected - expansion.observed)
        informations = _list_informations(self._likelihood, expansion, self.log_density)
        return (
            gradient - self._kinetic_gradient + self._complete,
            map(self.whitening.whiten_excess, informations),
        )


class _Imputed(NamedTuple):
    """Imputed counts, and the chain solver's mode for them."""

    counts: Array
    field: Array
    expected_counts: Array


class DenseSolver(NamedTuple):
    """See `Solver`."""

    likelihood: Likelihood

    def scan(self, model: Model, plan: ScanPlan) -> tuple[range, Array]:
        log_prior_variances, log_priors = plan.hyperparameter_grid

        def solve(table: Array, index: int, neighbor: int) -> tuple[float, float]:
            start = plan.initial_log_density if neighbor < 0 else table[neighbor, 2:]
            minimum = plan.min_log_weight - log_priors[index] - _PRUNING_MARGIN
            row = self._solve(model, log_prior_variances[index], start, minimum)
            if row is None:
                return -np.inf, 0.0
            table[index] = row
            return row[0] - row[1], 0.0

        table = np.empty((log_priors.size, 2 + model.log_base.size))
        start, stop = scan_grid(
            solve, table, log_priors, plan.start_index, plan.min_log_weight, plan.margin
        )
        return range(start, stop), table[start:stop].copy()

    def create_proposer(
        self,
        model: Model,
        log_prior_variance: float,
        mode: Array,
        rng: np.random.Generator,
    ) -> Proposer:
        root, information = self._approximate(model, log_prior_variance, mode)
        root -= (root @ normalise(self.likelihood.quadrature, mode.copy()))[:, None]

        def propose(size: int) -> tuple[Array, Array]:
            fields = rng.standard_normal((size, len(root))) @ root
            return fields, fields @ information

        return propose

    def compute_fluctuations(
        self, model: Model, log_prior_variance: float, mode: Array
    ) -> None:
        """Missing information makes the posterior too skewed for a Gaussian band."""

    def _solve(
        self,
        model: Model,
        log_prior_variance: float,
        start: Array,
        min_log_evidence: float,
    ) -> Array | None:
        """Return one row of `scan`, or None if the optimiser fails."""
        if (imputed := self._impute(model, log_prior_variance, start)) is None:
            return None
        chain, size = build_chain(model.prior, log_prior_variance), imputed.counts.sum()
        likelihood = _WhitenedLikelihood(
            self.likelihood, chain, model.log_base, imputed
        )
        complete_occam = compute_occam_term(chain, likelihood.whitening.factor, size)
        result = fit_laplace(
            likelihood,
            GaussianPrior(np.ones(start.size)),
            np.zeros(start.size),
            tolerance=_TOLERANCE,
            min_log_evidence=min_log_evidence + complete_occam,
            reuse_threshold=min(_REUSE_GAIN_PER_ROW * size, _MAX_REUSE_GAIN),
        )
        if result.status not in (Status.CONVERGED, Status.PRUNED):
            return None
        terms = result.log_posterior, complete_occam + result.occam
        return np.concatenate((terms, likelihood.log_density))

    def _impute(
        self, model: Model, log_prior_variance: float, start: Array
    ) -> _Imputed | None:
        """Take one step of EM from the log density `start`."""
        quadrature = self.likelihood.quadrature
        logs = np.minimum(start, model.log_base + _MAX_IMPUTED_TILT)
        logs = np.maximum(logs, logs.max() - 400)  # Against underflow.
        expansion = expand_likelihood(self.likelihood, logs)
        # Truncation thins the density, as a factor on the base would.
        exposure = expansion.expected / (expansion.masses + 1e-300)
        log_exposure = np.log(np.maximum(exposure, 1e-30))
        log_base, logs = model.log_base + log_exposure, logs + log_exposure
        normalise(quadrature, log_base)
        normalise(quadrature, logs)
        counts, state = expansion.observed, np.array([logs, logs])
        log_likelihood, _ = find_mode(
            model.prior, log_prior_variance, quadrature, counts, log_base, state
        )
        if log_likelihood == -np.inf:
            return None
        expected_counts = normalise(quadrature, state[0]) * counts.sum()
        return _Imputed(counts, log_base - state[0], expected_counts)

    def _approximate(
        self, model: Model, log_prior_variance: float, mode: Array
    ) -> tuple[Array, Array]:
        """Return R, with RᵀR the field's Laplace covariance, and the information."""
        from scipy.linalg import block_diag

        expansion = expand_likelihood(self.likelihood, logs := mode.copy())
        chain = build_chain(model.prior, log_prior_variance)
        whitening = _Whitening(chain, expansion.expected)
        basis = np.vstack([whitening.basis, model.tapered_scores])
        field_prior = np.eye(mode.size) + whitening.whiten_excess(0.0)
        prior = block_diag(field_prior, model.precision)
        for information in _list_informations(self.likelihood, expansion, logs):
            precision = prior + basis @ information @ basis.T
            if isinstance(cholesky := try_factorize(precision), DenseCholesky):
                return cholesky.inverse_root @ basis, information
        raise ConvergenceError(f"The posterior of {model.name} has no Gaussian form.")


def compute_information(
    likelihood: Likelihood, expansion: Expansion, log_density: Array
) -> Array:
    """Return minus the (G, G) Hessian of the log likelihood in the log density."""
    masses, untruncated_count = expansion.masses, expansion.untruncated_count
    matrix = np.outer(masses, -untruncated_count * masses)
    for imputed, terms, sign in (
        (expansion.rows, likelihood.rows, 1),
        (expansion.truncations, likelihood.truncations, -1),
    ):
        if terms.counts.size:
            scaled = imputed.gradients * np.sqrt(terms.counts)[:, None]
            matrix += sign * (scaled.T @ scaled)
    # Within a span, the basis functions of its two centres overlap.
    span_couplings = integrate_spans(likelihood.quadrature, log_density)[2]
    couplings = expansion.rows.couplings - expansion.truncations.couplings
    diagonal = expansion.expected - expansion.observed + likelihood.counts
    add_couplings(matrix, diagonal, couplings - untruncated_count * span_couplings)
    if expansion.odds:  # Profiling out a point mass leaves the Schur complement.
        overlaps = expansion.rows.overlaps - expansion.truncations.overlaps
        complete_information = expansion.odds_information + overlaps.sum()
        cross = overlaps - complete_information * masses
        matrix += np.outer(masses, complete_information * masses)
        matrix -= np.outer(cross, cross / expansion.odds_information)
    return matrix


def _list_informations(
    likelihood: Likelihood, expansion: Expansion, log_density: Array
) -> Iterator[Array]:
    """Yield the information, and then the same with its convex directions flat."""
    yield (information := compute_information(likelihood, expansion, log_density))
    yield clip_negative_eigenvalues(information)
