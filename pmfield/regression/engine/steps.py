"""Propose local features that a smooth curve follows badly: steps and steep ends."""

import math

import numpy as np

from pmfield.kernels.compile import Array
from pmfield.regression.engine.data import SampleData
from pmfield.regression.engine.features import FeatureTable
from pmfield.regression.engine.solver import Solution

# The score statistic understates a step that a rough curve has partly followed. So this
# low a log Bayes factor is worth a refit, in which the evidence decides.
_MIN_LOG_BAYES_FACTOR = 4.0
_MIN_ROWS_BESIDE_STEP = 5
_DECAY_QUANTILES = np.array([0.005, 0.015, 0.04, 0.1])  # Set the lengths of steep ends.
_DECAY_NODES = np.linspace(0, 3.5, 64) ** 2


def propose_steps(
    solution: Solution, data: SampleData
) -> tuple[list[FeatureTable], float]:
    """Return the most promising feature of each covariate, and their log prior odds.

    Each is scored as an addition to predictor 0, given that covariate's own columns.
    """
    block, likelihood = data.block, data.likelihood
    predictors = solution.predict(block)
    scores = likelihood.score(predictors)[1][0] * likelihood.weights
    weights = likelihood.inform(predictors).get_entries(0, 0) * likelihood.weights
    matrix, columns = block.get_columns(solution.design).dense, solution.design.columns
    precisions = 1 / solution.variances[solution.active[: len(matrix)]]
    owners = np.array([-1, *(t.covariate for t in block.features.tables)])
    owners = owners[block.features.starts.searchsorted(columns[1], "right")]
    variance = 4 * likelihood.weights.sum() / weights.sum()  # Of a step: two scales.

    tables, log_prior = [], 0.0
    for covariate, column in enumerate(block.features.columns):
        is_own = (
            (columns[0] == 0) & (columns[2] == 0) & np.isin(owners, (-1, covariate))
        )
        if column.level_count or column.period or is_own.sum() < 4:
            continue
        order = block.x[:, covariate].argsort()
        x, own = block.x[order, covariate], matrix[is_own][:, order]
        row_scores, row_weights = scores[order], weights[order]
        covariance = np.linalg.inv(
            (own * row_weights) @ own.T + np.diag(precisions[is_own])
        )

        splits = np.flatnonzero(np.diff(x) > 0)
        splits = splits[
            (splits >= _MIN_ROWS_BESIDE_STEP - 1)
            & (splits < x.size - _MIN_ROWS_BESIDE_STEP)
        ]
        ends = _list_steep_ends(covariate, x)
        decays = np.array([np.interp(x, t.nodes, t.values[0]) for t in ends]).reshape(
            -1, x.size
        )
        gradients = np.append(row_scores.cumsum()[splits], decays @ row_scores)
        totals = np.append(row_weights.cumsum()[splits], decays**2 @ row_weights)
        overlaps = np.hstack(
            [
                (own * row_weights).cumsum(axis=1)[:, splits],
                own @ (decays * row_weights).T,
            ]
        )
        if not gradients.size:
            continue
        totals -= np.einsum("ij,ij->j", overlaps, covariance @ overlaps)
        factors = 1 + variance * np.maximum(totals, 0)
        logs = (variance * gradients**2 / factors - np.log(factors)) / 2
        # A steep end is one of fewer candidates.
        log_counts = np.log([splits.size / 2 + 1, len(ends) + 1]).repeat(
            [splits.size, len(ends)]
        )
        best = int((logs - log_counts / 2).argmax())
        if (
            logs[best] - log_counts[best] / 2
            < _MIN_LOG_BAYES_FACTOR - math.log(100) / 2
        ):
            continue
        log_prior -= log_counts[best]
        if best >= splits.size:
            tables.append(ends[best - splits.size])
        else:
            nodes = x[splits[best]] + np.diff(x)[splits[best]] * np.array([0.1, 0.9])
            tables.append(_create_table(covariate, x, nodes, np.array([0.0, 1.0])))
    return tables, log_prior


def _list_steep_ends(covariate: int, x: Array) -> list[FeatureTable]:
    """Return exponentials that decay inwards from each end of the increasing `x`."""
    tables = []
    for end, levels in ((x[0], _DECAY_QUANTILES), (x[-1], 1 - _DECAY_QUANTILES)):
        lengths = np.unique(np.quantile(x, levels) - end)
        for length in lengths[np.abs(lengths) > 1e-9 * (abs(end) + np.ptp(x))]:
            order = slice(None, None, 1 if length > 0 else -1)
            nodes, values = end + length * _DECAY_NODES, np.exp(-_DECAY_NODES)
            tables.append(_create_table(covariate, x, nodes[order], values[order]))
    return tables


def _create_table(
    covariate: int, x: Array, nodes: Array, values: Array
) -> FeatureTable:
    centered = values - np.interp(x, nodes, values).mean()
    return FeatureTable(covariate, "single", nodes, centered[None])
