"""A joint Gaussian approximation of a model's fields and its few other parameters.

Its coefficients are the parameters, and then each field's amplitudes in a basis that
makes the field's prior diagonal at every prior variance.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from pytensor.tensor import TensorVariable
from scipy import linalg, sparse

from pmfield.inference.convergence import ConvergenceError
from pmfield.inference.factorization import DenseCholesky, factorize_precision
from pmfield.kernels.compile import Array
from pmfield.kernels.field.chain import draw_path
from pmfield.kernels.pymc.lattice import apply_precision, compute_log_pseudo_determinant
from pmfield.pymc.lattice import Lattice
from pmfield.pymc.preconditioning.likelihood import ModelLikelihood
from pmfield.pymc.variables import get_lattice

_MIN_LOG_EVIDENCE = -1e100  # In place of -inf, whose differences would be NaN.


class PriorModes(NamedTuple):
    """G - 1 fields whose amplitudes are standard normal a priori at `log_variance`."""

    log_variance: float
    paths: Array  # (G - 1, 2, G)
    dual_basis: Array  # (G - 1, G): amplitudes = dual_basis @ field.
    log_volume: float
    # The fraction of each mode's precision that depends on the prior variance. It is 0
    # for the polynomials that the smoothness penalty leaves free.
    scaled_fractions: Array

    @classmethod
    def from_lattice(cls, lattice: Lattice, log_variance: float) -> Self:
        cells = lattice.grid.cells
        chain, factor = lattice.factorise(log_variance, np.eye(1, cells)[0])
        paths = np.empty((cells - 1, 2, cells))
        for noise, path in zip(np.eye(cells)[1:], paths, strict=True):
            draw_path(chain, factor, noise, path)
        innovations = paths[:, 1] * np.sqrt(chain.innovation_precision)
        rotation, singular_values, _ = linalg.svd(innovations)
        paths = np.tensordot(rotation.T, paths, 1)
        paths[:, 0] -= paths[:, 0].mean(axis=1, keepdims=True)
        rank = cells - (1 if chain.periodic else chain.order)
        paths[rank:, 1] = singular_values[rank:] = 0.0
        return cls(
            log_variance,
            paths,
            np.array([apply_precision(chain, path) for path in paths]),
            -0.5 * compute_log_pseudo_determinant(lattice.layout, chain, log_variance),
            singular_values.clip(0, 1) ** 2,
        )

    def compute_scaled_precisions(self, log_variance: float) -> Array:
        return self.scaled_fractions * np.exp(self.log_variance - log_variance)


class Block(NamedTuple):
    """One field of a batch, with its indices among the cells and the coefficients."""

    rv: TensorVariable
    cells: slice
    amplitudes: slice


@dataclass(frozen=True)
class JointGaussian:
    """The fields' priors at `log_variances`, times a quadratic log likelihood.

    That is linear_term @ c - c @ information @ c / 2 in the coefficients c. The vector
    of a `ModelLikelihood` is basis @ c.
    """

    blocks: list[Block]
    prior_modes: dict[TensorVariable, PriorModes]
    basis: sparse.csr_array
    log_variances: dict[TensorVariable, float]
    information: Array
    linear_term: Array

    @classmethod
    def from_priors(
        cls, likelihood: ModelLikelihood, log_variances: dict[TensorVariable, float]
    ) -> Self:
        """Return the blocks and the basis, with no information yet."""
        blocks: list[Block] = []
        modes = {}
        for rv in likelihood.fields:
            modes[rv] = PriorModes.from_lattice(get_lattice(rv), log_variances[rv])
            indices, cells = likelihood.slices[rv], get_lattice(rv).grid.cells
            for start in range(indices.start, indices.stop, cells):
                first_amplitude = start - len(blocks)  # A field has G - 1 amplitudes.
                amplitudes = slice(first_amplitude, first_amplitude + cells - 1)
                blocks.append(Block(rv, slice(start, start + cells), amplitudes))
        bases = [np.eye(likelihood.parameter_count)]
        bases += [modes[block.rv].paths[:, 0].T for block in blocks]
        basis = sparse.block_diag(list(map(sparse.coo_array, bases)), format="csr")
        return cls(blocks, modes, basis, log_variances, np.empty(0), np.empty(0))

    def with_log_variances(self, log_variances: dict[TensorVariable, float]) -> Self:
        return replace(self, log_variances=self.log_variances | log_variances)

    def with_mean(self, mean: Array) -> Self:
        linear_term = self.information @ mean + self.prior_precision * mean
        return replace(self, linear_term=linear_term)

    def get_blocks(self, rv: TensorVariable) -> list[Block]:
        return [block for block in self.blocks if block.rv is rv]

    @cached_property
    def prior_precision(self) -> Array:
        """It is 0 for the parameters, whose priors are part of the likelihood."""
        result = np.zeros(self.basis.shape[1])
        for rv, _, amplitudes in self.blocks:
            modes = self.prior_modes[rv]
            scaled = modes.compute_scaled_precisions(self.log_variances[rv])
            result[amplitudes] = 1 - modes.scaled_fractions + scaled
        return result

    @cached_property
    def covariance_root(self) -> Array:
        """The lower Cholesky factor of the covariance."""
        return self._reversed_precision.inverse_root.T[::-1, ::-1].copy()

    @cached_property
    def mean(self) -> Array:
        return self._reversed_precision.solve(self.linear_term[::-1])[::-1]

    @cached_property
    def mean_point(self) -> Array:
        """The mean, as parameters and cells."""
        return self.basis @ self.mean

    @property
    def sds(self) -> Array:
        return np.sqrt(self._reversed_precision.variances[::-1])

    def compute_log_evidence(
        self, evaluate_likelihood: Callable[[Array], tuple[float, Array]]
    ) -> float:
        """Return Laplace's approximation at the mean, up to a constant.

        It uses the exact likelihood there, which the quadratic can far overestimate.
        """
        prior = self.prior_precision
        penalty = prior @ self.mean**2 / 2
        log_prior_determinant = np.log(prior[prior > 0]).sum()
        occam = (self._reversed_precision.log_determinant - log_prior_determinant) / 2
        log_likelihood = evaluate_likelihood(self.mean_point)[0]
        return max(log_likelihood - penalty - occam, _MIN_LOG_EVIDENCE)

    def diagonalise(self, block: Block) -> tuple[Array, Array, Array]:
        """Find modes of one field that are independent given the earlier coefficients.

        Returns the rotation of the field's block of `covariance_root` that gives them,
        the fraction of each one's precision that depends on the prior variance, in
        decreasing order, and their means.
        """
        modes, amplitudes = self.prior_modes[block.rv], block.amplitudes
        root = self.covariance_root[amplitudes, amplitudes]
        precisions = modes.compute_scaled_precisions(self.log_variances[block.rv])
        _, singular_values, rotation = linalg.svd(np.sqrt(precisions)[:, None] * root)
        means = rotation @ solve_lower(root, self.mean[amplitudes])
        fractions = np.minimum(singular_values**2, 1 - 1e-10)
        fractions[np.count_nonzero(modes.scaled_fractions) :] = 0.0
        return rotation.T, fractions, means

    @cached_property
    def _reversed_precision(self) -> DenseCholesky:
        """The order is reversed so that the root of the covariance is lower too."""
        factorized = factorize_precision(
            [self.information[::-1, ::-1]], self.prior_precision[::-1]
        )
        if factorized is None:
            raise ConvergenceError("The posterior precision cannot be factorised.")
        assert isinstance(factorized[0], DenseCholesky)
        return factorized[0]


def solve_lower(matrix: Array, values: Array) -> Array:
    return linalg.solve_triangular(matrix, values, lower=True)
