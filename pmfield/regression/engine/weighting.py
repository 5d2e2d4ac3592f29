"""The weight of each row in the likelihood of a regression.

A factor that depends on the covariates alone says nothing about p(y | x), and would
only discard the other rows. So weights are taken relative to those of similar rows.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from pmfield.data.support import Support
from pmfield.inference.calibration import UNCALIBRATED
from pmfield.kernels.compile import Array
from pmfield.regression.engine.data import FeatureBlock
from pmfield.regression.engine.predictors import Predictors, extract_predictors
from pmfield.regression.engine.recording import observe_intervals
from pmfield.regression.engine.search import Problem, search_bases
from pmfield.regression.interface import Options
from pmfield.regression.rows import RowBlock, RowSource, Sums

_LOG_WEIGHT_RADIUS = 0.05  # Smaller differences in log weight need not be followed.


@dataclass(frozen=True, eq=False)
class Weighting:
    """`factors` has one entry or, for a single factor, one for each level."""

    factors: Array
    trend: Predictors | None = None  # Of the log weights.
    size: float = 0.0  # The sum of the weights and counts of all the rows.

    def compute_relative(self, rows: RowBlock) -> Array:
        weights = rows.weights
        if self.trend is not None:
            weights = weights * np.exp(-self.trend.compute(rows.x)[0])
        return weights * self.factors[_find_levels(rows, self.factors.size)]


def fit_weighting(
    source: RowSource,
    sample: RowBlock,
    block: FeatureBlock,
    excluded_levels: Sequence[int] | np.ndarray,
) -> Weighting:
    """Return weights whose sum with the counts is Kish's effective size."""
    columns = block.features.columns
    level_count = columns[0].level_count if len(columns) == 1 else 0
    weighting, logs = Weighting(np.ones(level_count or 1)), np.log(sample.weights)
    if not level_count and np.ptp(logs) > 4 * _LOG_WEIGHT_RADIUS:
        observed = observe_intervals(
            logs - _LOG_WEIGHT_RADIUS, logs + _LOG_WEIGHT_RADIUS
        )
        support = Support(-np.inf, np.inf, False)
        problem = Problem(observed, block, support, Options(), logs, np.empty(0), 0.0)
        base = search_bases(problem, lambda _: False, is_linear=True)[0]
        trend = extract_predictors(
            base.solution, base.problem.block.features, UNCALIBRATED
        )
        coefficients = trend.coefficients * base.axis.transform.unit
        weighting = replace(weighting, trend=replace(trend, coefficients=coefficients))
    sums, squares = source.sum_blocks(partial(_sum_weights, weighting))
    factors = sums / np.maximum(squares, 1e-300)
    factors[list(excluded_levels)] = 0.0
    return replace(weighting, factors=factors, size=float(factors @ sums))


def _find_levels(rows: RowBlock, level_count: int) -> np.ndarray:
    return (
        rows.x[:, 0].astype(np.intp) if level_count > 1 else np.zeros(len(rows.x), int)
    )


def _sum_weights(weighting: Weighting, rows: RowBlock) -> Sums:
    weights, size = weighting.compute_relative(rows), weighting.factors.size
    levels = _find_levels(rows, size)
    return tuple(np.bincount(levels, rows.counts * weights**k, size) for k in (1, 2))
