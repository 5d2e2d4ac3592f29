"""The input of the regression engine: rows of numbers, in memory or in partitions."""

from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from pmfield.kernels.compile import Array

UNSEEN_LEVEL = -1.0
# The arrays that a pass builds for this many rows fit in the processor's cache.
BLOCK_SIZE = 4096
SUMMARY_SIZE = 100_000  # The rows that stand for a larger table in plots and medians.

type Indices = NDArray[np.intp]
type Sums = tuple[Any, ...]


class Column(NamedTuple):
    """One encoded covariate. A factor's values are 0 to `level_count` - 1."""

    lower: float  # The least and the greatest value in the data.
    upper: float
    period: float = 0.0  # 0 if the covariate is not periodic.
    level_count: int = 0  # 0 if it is numeric.


class RowBlock(NamedTuple):
    """Checked, used rows. Dates are in days, and every array is float64."""

    x: Array  # (rows, covariates)
    lower: Array  # Equal to `upper` for an exact value.
    upper: Array
    counts: Array
    weights: Array  # Relative, and on one scale in all the blocks.
    noise: Array  # The sd of a normal measurement error, or 0.
    lower_limits: Array  # Of truncation, or infinite.
    upper_limits: Array
    likelihoods: Any = None  # `Likelihoods`, whose raw estimates are `lower`.

    def take(self, index: Indices | slice) -> RowBlock:
        likelihoods = self.likelihoods and self.likelihoods.select(index)
        return RowBlock._make((*(array[index] for array in self[:-1]), likelihoods))


class RowSource(Protocol):
    """All the rows of a fit. The engine reads a sample of them, and sums over all."""

    @property
    def row_count(self) -> int: ...

    def take(self, index: Indices) -> RowBlock:
        """Return the rows with these increasing indices."""

    def sum_blocks(
        self, function: Callable[[RowBlock], Sums], size: int = BLOCK_SIZE
    ) -> Sums:
        """Add up a picklable `function` over blocks of at most `size` rows."""


class MemorySource(NamedTuple):
    """A `RowSource` of rows in memory."""

    rows: RowBlock

    @property
    def row_count(self) -> int:
        return self.rows.lower.size

    def take(self, index: Indices) -> RowBlock:
        return self.rows.take(index)

    def sum_blocks(
        self, function: Callable[[RowBlock], Sums], size: int = BLOCK_SIZE
    ) -> Sums:
        starts = range(0, self.row_count, size)
        blocks = (self.rows.take(slice(start, start + size)) for start in starts)
        return reduce(add_sums, map(function, blocks))


def add_sums(first: Sums, second: Sums) -> Sums:
    return tuple(a + b for a, b in zip(first, second, strict=True))


def choose_sample(row_count: int, size: int = SUMMARY_SIZE) -> Indices:
    """Return the increasing indices of at most `size` rows."""
    if row_count <= size:
        return np.arange(row_count)
    return np.sort(np.random.default_rng(0).choice(row_count, size, False))
