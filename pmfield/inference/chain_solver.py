"""The O(G) solver for counts at the centres, whose Hessian is a Markov chain."""

from typing import NamedTuple

import numpy as np

from pmfield.inference.sampling import Proposer, create_chain_proposer
from pmfield.inference.solver import Model
from pmfield.kernels.compile import Array
from pmfield.kernels.density.likelihood import Likelihood
from pmfield.kernels.density.quadrature import normalise
from pmfield.kernels.field.chain import (
    Chain,
    Factor,
    allocate_factor,
    compute_covariances,
    factorise,
    solve_fields,
)
from pmfield.kernels.field.prior import build_chain
from pmfield.kernels.search.scans import ScanPlan, scan_chain

# The loop series fails where the variance of the field is above about this.
_MAX_LOOP_VARIANCE = 3.0


class _GaussianApproximation(NamedTuple):
    """The precision K + diag(expected_counts), plus the freedom of a fitted base."""

    chain: Chain
    factor: Factor
    expected_counts: Array
    base_root: Array  # (k, G): the base adds base_rootᵀ base_root to the covariance.


class ChainSolver(NamedTuple):
    """See `Solver`."""

    likelihood: Likelihood

    def scan(self, model: Model, plan: ScanPlan) -> tuple[range, Array]:
        start, table = scan_chain(self.likelihood, model.prior, model.log_base, plan)
        return range(start, start + len(table)), table

    def create_proposer(
        self,
        model: Model,
        log_prior_variance: float,
        mode: Array,
        rng: np.random.Generator,
    ) -> Proposer:
        chain, factor, counts, root = self._approximate(model, log_prior_variance, mode)
        return create_chain_proposer(chain, factor, counts, rng, root)

    def compute_fluctuations(
        self, model: Model, log_prior_variance: float, mode: Array
    ) -> tuple[Array, Array]:
        chain, factor, counts, root = self._approximate(model, log_prior_variance, mode)
        variance = compute_covariances(chain, factor)[0] - 1 / counts.sum()
        variance = np.clip(variance + (root**2).sum(axis=0), 1e-14, 1e12)
        saturated = _MAX_LOOP_VARIANCE * np.tanh(variance / _MAX_LOOP_VARIANCE)
        gradient = -0.5 * saturated * counts
        shift = root @ gradient @ root + solve_fields(chain, factor, gradient[None])[0]
        return shift, variance

    def _approximate(
        self, model: Model, log_prior_variance: float, mode: Array
    ) -> _GaussianApproximation:
        chain, likelihood = (
            build_chain(model.prior, log_prior_variance),
            self.likelihood,
        )
        counts = normalise(likelihood.quadrature, mode.copy()) * likelihood.counts.sum()
        factorise(chain, counts, factor := allocate_factor(chain))
        root = np.empty((0, counts.size))
        if len(model.precision):
            # The Schur complement of the field, in the parameters of the base.
            scores = model.tapered_scores
            residuals = scores - solve_fields(chain, factor, scores * counts)
            complement = model.precision + (scores * counts) @ residuals.T
            root = np.linalg.solve(np.linalg.cholesky(complement), residuals)
        return _GaussianApproximation(chain, factor, counts, root)
