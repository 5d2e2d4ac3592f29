"""Passes over the rows. A sample is prepared once, and other rows in each pass."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, Protocol
from weakref import WeakKeyDictionary

import numpy as np

from pmfield.kernels.compile import Array
from pmfield.regression.engine.design import Design, DesignBlock, RowInformation
from pmfield.regression.engine.features import Features
from pmfield.regression.rows import BLOCK_SIZE, RowBlock, RowSource, Sums


class FeatureBlock:
    """The features of some rows. Models that are fitted to the same rows share it."""

    def __init__(self, features: Features, x: Array) -> None:
        self.features, self.x = features, x
        self._design: Design | None = None
        self.cache: WeakKeyDictionary[Any, Array] = WeakKeyDictionary()

    @cached_property
    def values(self) -> Array:
        return self.features.evaluate(self.x)

    @cached_property
    def coarse_values(self) -> Array:
        """In single precision, which is enough to screen terms and twice as fast."""
        return self.values.astype(np.float32)  # type: ignore[return-value]

    @cached_property
    def coarse_squares(self) -> Array:
        return self.coarse_values**2

    def get_columns(self, design: Design) -> DesignBlock:
        """Return the values of the columns of `design`. The last are cached."""
        if design is not self._design:
            if "values" in vars(self):
                values, available = self.values, np.arange(len(self.values))
            else:
                available = design.features
                values = self.features.evaluate(self.x, available)
            self._design = design
            self._columns = design.build_block(values, available, self.x)
        return self._columns


class RowLikelihood(Protocol):
    """The likelihood of a block of rows, as a function of (predictors, rows) values."""

    weights: Array

    def score(self, predictors: Array) -> tuple[Array, Array]:
        """Return each row's log likelihood, and its gradient, without `weights`."""

    def inform(self, predictors: Array) -> RowInformation: ...


type BlockFunction = Callable[
    [FeatureBlock, Any], Sums
]  # Of a block and its likelihood.


class Data(Protocol):
    features: Features

    def sum_blocks(self, function: BlockFunction) -> Sums: ...


class SampleData:
    def __init__(self, block: FeatureBlock, likelihood: Any) -> None:
        self.block, self.likelihood, self.features = block, likelihood, block.features

    def sum_blocks(self, function: BlockFunction) -> Sums:
        return function(self.block, self.likelihood)


class StreamedData:
    """`prepare` builds a block's likelihood. It is sent to wherever the rows are."""

    def __init__(
        self, source: RowSource, features: Features, prepare: Callable[[RowBlock], Any]
    ) -> None:
        self._source, self.features, self._prepare = source, features, prepare

    def sum_blocks(self, function: BlockFunction) -> Sums:
        # A block's sums have entries for every level, so it needs as many rows.
        size = max(BLOCK_SIZE, *(c.level_count for c in self.features.columns))
        return self._source.sum_blocks(
            partial(_apply, function, self.features, self._prepare), size
        )


def _apply(
    function: BlockFunction,
    features: Features,
    prepare: Callable[[RowBlock], RowLikelihood],
    rows: RowBlock,
) -> Sums:
    return function(FeatureBlock(features, rows.x), prepare(rows))
