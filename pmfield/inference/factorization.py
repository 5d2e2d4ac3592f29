"""Factorisations of a posterior precision matrix, dense or sparse."""

import math
from collections.abc import Iterable
from functools import cached_property
from typing import Protocol, runtime_checkable

import numpy as np
from scipy import sparse
from scipy.linalg import lapack

from pmfield.kernels.compile import Array

type Matrix = Array | sparse.sparray | StructuredMatrix

# Relative increase of the diagonal, which absorbs roundoff in an information matrix.
_JITTER = 1e-11


class Factorization(Protocol):
    """A symmetric positive definite matrix H, ready for linear solves."""

    @property
    def log_determinant(self) -> float: ...

    @property
    def variances(self) -> Array:
        """The diagonal of the inverse of H."""

    def solve(self, vector: Array) -> Array:
        """Return the solution x of H x = vector."""


@runtime_checkable
class StructuredMatrix(Protocol):
    """An information matrix that has its own factorisation."""

    def factorize(self, prior_precision: Array) -> Factorization | None: ...


class DenseCholesky:
    """H = L Lᵀ, where L is `lower`."""

    def __init__(self, lower: Array) -> None:
        self.lower = lower
        self.log_determinant = 2 * float(np.log(lower.diagonal()).sum())

    @cached_property
    def inverse_root(self) -> Array:
        """The inverse R of L. For standard normal z, z @ R has the covariance H⁻¹."""
        return lapack.dtrtri(self.lower, lower=1)[0] if self.lower.size else self.lower

    @cached_property
    def variances(self) -> Array:
        return np.einsum("ij,ij->j", self.inverse_root, self.inverse_root)

    def solve(self, vector: Array) -> Array:
        return lapack.dpotrs(self.lower, vector, lower=1)[0] if vector.size else vector


class SparseFactorization:
    """Gaussian elimination on the diagonal, in an order that limits fill-in."""

    def __init__(self, matrix: sparse.sparray) -> None:
        from scipy.sparse.linalg import splu

        self._factors = splu(
            matrix.tocsc(),
            permc_spec="MMD_AT_PLUS_A",
            diag_pivot_thresh=0.0,
            options={"SymmetricMode": True},
        )
        self.pivots = self._factors.U.diagonal()

    @cached_property
    def log_determinant(self) -> float:
        return float(np.log(self.pivots).sum())

    @cached_property
    def variances(self) -> Array:
        size = self.pivots.size
        return np.array([self.solve(np.eye(1, size, k)[0])[k] for k in range(size)])

    def solve(self, vector: Array) -> Array:
        return self._factors.solve(vector)


def factorize_precision(
    informations: Iterable[Matrix], prior_precision: Array
) -> tuple[Factorization, Matrix] | None:
    """Factorise information + diag(prior_precision), and return the information used.

    The first of `informations` that makes the sum positive definite is used. If none
    does, the negative eigenvalues of the last dense one are set to 0. Returns None if
    that fails too.
    """
    information = None
    for information in informations:
        if factorization := try_factorize(information, prior_precision):
            return factorization, information
    if not isinstance(information, np.ndarray) or not np.isfinite(information).all():
        return None
    information = clip_negative_eigenvalues(information)
    factorization = try_factorize(information, prior_precision)
    return (factorization, information) if factorization else None


def clip_negative_eigenvalues(matrix: Array, scales: Array | None = None) -> Array:
    """Project a symmetric matrix onto the positive semidefinite ones.

    The projection is orthogonal after rows and columns are divided by `scales`. The
    default, the root of each absolute row sum, keeps the digits of small entries.
    """
    if scales is None:
        scales = np.sqrt(np.abs(matrix).sum(axis=1) + 1e-100)
    eigenvalues, eigenvectors = np.linalg.eigh(matrix / np.outer(scales, scales))
    root = scales[:, None] * eigenvectors * np.sqrt(np.maximum(eigenvalues, 0.0))
    return root @ root.T


def try_factorize(
    information: Matrix, prior_precision: Array | float = 0.0
) -> Factorization | None:
    """Factorise information + diag(prior_precision), if that is positive definite."""
    if isinstance(information, np.ndarray):
        return _factorize_dense(information, prior_precision)
    if isinstance(information, StructuredMatrix):
        return information.factorize(np.asarray(prior_precision))
    diagonal = prior_precision + _JITTER * np.abs(information.diagonal())
    factorization = SparseFactorization(information + sparse.diags_array(diagonal))
    return factorization if (factorization.pivots > 0).all() else None


def _factorize_dense(
    information: Array, prior_precision: Array | float
) -> DenseCholesky | None:
    diagonal = prior_precision + _JITTER * np.abs(information.diagonal())
    precision = information.copy()
    precision.reshape(-1)[:: diagonal.size + 1] += diagonal
    # The transpose is in Fortran order, so LAPACK factorises it without a copy.
    lower, error_code = lapack.dpotrf(precision.T, lower=1, overwrite_a=1)
    if error_code:
        return None
    factorization = DenseCholesky(lower)
    return factorization if math.isfinite(factorization.log_determinant) else None
