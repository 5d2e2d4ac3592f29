"""The Bayes factor for any effect of the covariates, from the ranks of the response.

With no effect, a row's rank in the pooled fit is uniform, whatever the ties, edges or
outliers of y. The alternatives tilt the ranks by terms of the covariates. Each is
judged by its score at the null model, so a better marginal cannot look like an effect.
"""

import math
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from pmfield.core.density import Density
from pmfield.inference.averaging import compute_log_evidence
from pmfield.kernels.compile import Array
from pmfield.kernels.regression.shrinkage import Shrinkage, average_terms
from pmfield.regression.engine.candidates import Candidates
from pmfield.regression.engine.data import Data, FeatureBlock, SampleData
from pmfield.regression.engine.features import Features, build_features
from pmfield.regression.engine.recording import Cells, Observed
from pmfield.regression.engine.terms import Role, list_terms
from pmfield.regression.interface import Options
from pmfield.regression.rows import Column, Sums

_SHAPE_SIZE = 6
_JITTER = 1e-10
_MAX_VARIANCE_RATIO = 4.0  # A strong effect alone gives less.
_ROLES = (
    Role((0,), "location", (0.15, 1.0), 0.5, max_rank=1000, pair_rank=4),
    Role((1,), "scale", (0.15, 0.7), 0.35, max_rank=24),
    Role(tuple(range(2, 2 + _SHAPE_SIZE)), "shape", (0.1, 0.7), 0.2, 8, is_field=True),
)
# Normal effects cannot find one small group far from many alike ones. So one level may
# instead lie beyond the rest, with ranks like the greatest of this many.
_EXTREME_POWER, _EXTREME_PRIOR = 200, 0.1
_EDGES = np.linspace(0, 1, 513)


def _tabulate_tilts() -> Array:
    """Return the integrals from 0 of orthonormal tilts: location, scale and cosines."""
    ranks = (_EDGES[1:] + _EDGES[:-1]) / 2
    scores = ndtri(ranks).clip(-2.5, 2.5)
    cosines = np.cos(np.pi * np.outer(ranks, np.arange(3, 3 + _SHAPE_SIZE)))
    tilts = np.linalg.qr(np.c_[np.ones(ranks.size), scores, scores**2, cosines])[0][
        :, 1:
    ]
    return np.pad(tilts.cumsum(axis=0), ((1, 0), (0, 0))).T / ranks.size**0.5


_TILT_INTEGRALS = _tabulate_tilts()


class RankScores(NamedTuple):
    weights: Array
    scores: Array  # (tilts, rows)
    extremes: (
        Array  # (2, rows): the log likelihood ratio for a level below or above all.
    )


def score_ranks(observed: Observed, pooled: Density, recorded: Array) -> RankScores:
    """Return each row's mean tilts, less those of its window of truncation.

    `recorded` is each row's value, or NaN if it has only its cells.
    """
    cells = observed.cells._replace(edges=pooled.cdf(observed.cells.edges))
    is_recorded = ~np.isnan(recorded)
    cells.edges[is_recorded] = pooled.cdf(recorded[is_recorded])[:, None]
    cells.edges[is_recorded, 0] -= pooled.pmf(recorded[is_recorded])
    window = observed.window._replace(edges=pooled.cdf(observed.window.edges))
    return _create_scores(observed.weights, cells, window)


def compare_frequencies(counts: Array) -> float:
    """Return the log Bayes factor for a difference between (samples, values) counts."""
    samples, values = np.nonzero(counts)
    edges = np.append(0.0, counts.sum(axis=0).cumsum()) / counts.sum()
    ranks = Cells(np.c_[edges[values], edges[values + 1]], np.ones((values.size, 1)))
    rows = _create_scores(
        counts[samples, values], ranks, Cells(np.array([[0.0, 1]]), np.ones((1, 1)))
    )
    x, column = (
        samples[:, None].astype(float),
        Column(0, len(counts) - 1, 0, len(counts)),
    )
    features = build_features(x, rows.weights, [column])
    data = SampleData(FeatureBlock(features, x), rows)
    return compute_log_bayes_factor(data, features, Options())


def _create_scores(weights: Array, cells: Cells, window: Cells) -> RankScores:
    scores = _average_tilts(cells) - _average_tilts(window)
    first, last = (
        cells.edges[:, 0].clip(1e-9, 1 - 2e-9),
        cells.edges[:, -1].clip(0, 1 - 1e-9),
    )
    last = np.maximum(last, first + 1e-9)
    ratios = [
        np.diff(ends**_EXTREME_POWER, axis=0)[0] / (last - first)
        for ends in (1 - np.array([last, first]), np.array([first, last]))
    ]
    is_truncated = np.ptp(window.edges, axis=1) < 1 - 1e-6
    return RankScores(
        weights, scores, np.log(np.array(ratios) + 1e-300) * ~is_truncated
    )


def _average_tilts(ranks: Cells) -> Array:
    edges = ranks.edges.clip(1e-7, 1 - 1e-7)
    edges[:, 0] -= 1e-7  # A point gets a width.
    edges[:, 1:] += 1e-7
    weights = ranks.weights.copy()
    weights[:, 0] += 1e-12 * weights.max(axis=1)
    sums = [
        (weights * np.diff(np.interp(edges, _EDGES, row))).sum(axis=1)
        for row in _TILT_INTEGRALS
    ]
    return np.array(sums) / np.maximum((weights * np.diff(edges)).sum(axis=1), 1e-300)


def compute_log_bayes_factor(data: Data, features: Features, options: Options) -> float:
    """Return the log Bayes factor for at least one effect. `data` has `RankScores`."""
    options = options._replace(included=frozenset(), pooling=True)
    terms = [term for role in _ROLES for term in list_terms(features, role, options)]
    if not terms:
        return -math.inf
    candidates = Candidates(terms, len(_TILT_INTEGRALS))
    moments, extremes = data.sum_blocks(_sum_moments)
    # With few distinct values the tilts are collinear, and would repeat one evidence.
    size, root = (
        moments[0, 0],
        np.linalg.cholesky(moments / moments[0, 0] + _JITTER * np.eye(len(moments))),
    )
    decorrelation = np.linalg.inv(root / root.diagonal())[1:]
    function = partial(_sum_scores, candidates, decorrelation)
    gradients, totals, norms, weighted_norms = data.sum_blocks(function)
    variances = root.diagonal()[1:][candidates.predictors] ** 2
    precisions = variances * (norms - totals**2 / size)
    # A rare value in a few rows is far from normal, and the observed variance shows it.
    ratios = weighted_norms / np.maximum(norms * variances, 1e-300)
    inflations = np.maximum(ratios / _MAX_VARIANCE_RATIO, 1.0)
    result = Shrinkage(*np.zeros((2, gradients.size)), *np.zeros((3, len(terms))))
    average_terms(
        candidates.hyperpriors,
        np.arange(len(terms)),
        np.maximum(precisions, 0.0) / inflations,
        gradients / inflations,
        result,
    )
    presence = candidates.hyperpriors.presence
    log_odds = np.log(presence / (1 - presence))
    log_factor = _log_any(log_odds + result.log_bayes_factors) - _log_any(log_odds)
    if not extremes.size:
        return log_factor
    logs = np.append(
        extremes + math.log(_EXTREME_PRIOR / extremes.size),
        log_factor + math.log1p(-_EXTREME_PRIOR),
    )
    return compute_log_evidence(logs)


def _log_any(log_odds: Array) -> float:
    """Return the log odds that at least one of some independent events happens."""
    total = float(np.logaddexp(0, log_odds).sum())
    return total + math.log(-math.expm1(-max(total, 1e-300)))


def _sum_moments(block: FeatureBlock, rows: RankScores) -> Sums:
    scores = np.pad(rows.scores, ((1, 0), (0, 0)), constant_values=1)
    extremes = [
        np.bincount(codes.astype(np.intp), side * rows.weights, column.level_count)
        for codes, column in zip(block.x.T, block.features.columns, strict=True)
        for side in (rows.extremes if column.level_count > 1 else ())
    ]
    return (scores * rows.weights) @ scores.T, np.concatenate([[], *extremes])


def _sum_scores(
    candidates: Candidates, decorrelation: Array, block: FeatureBlock, rows: RankScores
) -> Sums:
    scores = decorrelation[:, :1] + decorrelation[:, 1:] @ rows.scores
    weights = np.broadcast_to(rows.weights, scores.shape)
    return (
        candidates.sum_products(block.coarse_values, block.x, scores * weights),
        candidates.sum_products(block.coarse_values, block.x, weights),
        candidates.sum_products(block.coarse_squares, block.x, weights),
        candidates.sum_products(block.coarse_squares, block.x, scores**2 * weights),
    )
