"""Precision matrices with a dense corner and a small block for each factor level.

The blocks are eliminated first, so the cost is linear in the number of levels.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from pmfield.inference.factorization import DenseCholesky, try_factorize
from pmfield.kernels.compile import Array


class ArrowMatrix(NamedTuple):
    """Its coefficients are P dense ones, and then (Z, levels) for each factor.

    Only the first factor has entries in common with the dense coefficients.
    """

    dense: Array  # (P, P)
    cross: Array  # (levels, Z, P)
    blocks: tuple[Array, ...]  # (levels, Z, Z) for each factor.

    def diagonal(self) -> Array:
        parts = [np.einsum("lzz->zl", block).ravel() for block in self.blocks]
        return np.concatenate([self.dense.diagonal(), *parts])

    def blend(self, others: list[ArrowMatrix], weight: float) -> ArrowMatrix:
        """Return the average that gives `weight` to the mean of `others`."""
        arrays = zip(
            *((m.dense, m.cross, *m.blocks) for m in (self, *others)), strict=True
        )
        dense, cross, *blocks = (
            own + weight * (sum(rest) / len(rest) - own) for own, *rest in arrays
        )
        return ArrowMatrix(dense, cross, tuple(blocks))

    def split(self, vector: Array) -> tuple[Array, list[Array]]:
        """Return the dense part of `vector`, and a (levels, Z) part for each factor."""
        start, parts = len(self.dense), []
        for level_count, size, _ in (block.shape for block in self.blocks):
            stop = start + level_count * size
            parts.append(vector[start:stop].reshape(size, level_count).T)
            start = stop
        return vector[: len(self.dense)], parts

    def factorize(self, prior_precision: Array) -> ArrowFactorization | None:
        """Factorise self + diag(prior_precision), if that is positive definite."""
        dense_precision, precisions = self.split(prior_precision)
        inverses = [
            np.linalg.inv(block + precision[:, None] * np.eye(block.shape[1]))
            for block, precision in zip(self.blocks, precisions, strict=True)
        ]
        complement, coupling = self.dense, self.cross
        if inverses:
            coupling = inverses[0] @ self.cross
            complement = self.dense - np.tensordot(
                self.cross, coupling, ((0, 1), (0, 1))
            )
        dense = try_factorize(complement, dense_precision)
        if not isinstance(dense, DenseCholesky):
            return None
        return ArrowFactorization(self, dense, inverses, coupling)


class ArrowFactorization:
    """Given a change d in the dense coefficients, a level's mode moves by -coupling d.

    `inverses` are the covariances of each level's coefficients, given the dense ones.
    """

    def __init__(
        self,
        matrix: ArrowMatrix,
        dense: DenseCholesky,
        inverses: list[Array],
        coupling: Array,
    ) -> None:
        self._matrix = matrix
        self.dense, self.inverses, self.coupling = dense, inverses, coupling

    @cached_property
    def log_determinant(self) -> float:
        logs = (np.linalg.slogdet(inverse).logabsdet.sum() for inverse in self.inverses)
        return self.dense.log_determinant - float(sum(logs))

    @cached_property
    def variances(self) -> Array:
        parts = [np.einsum("lzz->lz", inverse) for inverse in self.inverses]
        if parts:
            spread = np.tensordot(self.coupling, self.dense.inverse_root, (2, 1))
            parts[0] = parts[0] + np.einsum("lzp,lzp->lz", spread, spread)
        return _join(self.dense.variances, parts)

    def solve(self, vector: Array) -> Array:
        dense, parts = self._matrix.split(vector)
        if parts:
            dense = dense - np.tensordot(parts[0], self.coupling)
        dense = self.dense.solve(dense)
        parts = list(map(np.matvec, self.inverses, parts, strict=True))
        if parts:
            parts[0] -= self.coupling @ dense
        return _join(dense, parts)


def _join(dense: Array, parts: list[Array]) -> Array:
    return np.concatenate([dense, *(part.T.ravel() for part in parts)])
