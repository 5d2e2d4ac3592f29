"""Averages over the values of y, and over rows of covariates."""

import numpy as np
from scipy.special import ndtr, ndtri

from pmfield.kernels.compile import Array
from pmfield.regression.interface import ConditionalDistribution, Inference
from pmfield.regression.rows import BLOCK_SIZE, SUMMARY_SIZE, Indices

# The cost of an average is that of one distribution for each row and draw.
MAX_AVERAGED_ROWS = 200
AVERAGE_DRAW_COUNT = 400
_MEAN_QUANTILE_COUNT = 25
# A mean ignores this fraction of one observation's probability in each tail. So far
# out only the prior has any say, and on a log axis its tail may have no mean.
_IGNORED_TAIL_COUNT = 0.01
# Gauss-Legendre nodes, as fractions of the span between two quantiles.
_SPAN_FRACTIONS = 0.5 + np.array([-1, 1]) / 12**0.5


def compute_means(inference: Inference, x: Array) -> Array:
    """Return the mean of each row, by integrating its sf between quantiles.

    Atoms and small counts are among the quantiles, so their steps add little error.
    """
    evaluate, (x, indices) = inference.distribution.evaluate, find_distinct_rows(x)
    min_score = ndtri(_IGNORED_TAIL_COUNT / (inference.size + 10))
    levels = ndtr(np.linspace(min_score, -min_score, _MEAN_QUANTILE_COUNT))
    means = []
    for block in np.split(x, range(BLOCK_SIZE, len(x), BLOCK_SIZE)):
        quantiles = evaluate("ppf", levels[:, None].repeat(len(block), axis=1), block)
        widths = np.diff(quantiles, axis=0)
        nodes = quantiles[:-1] + widths * _SPAN_FRACTIONS[:, None, None]
        survival = evaluate("sf", nodes.reshape(-1, len(block)), block)
        areas = widths * survival.reshape(nodes.shape).mean(axis=0)
        means.append(quantiles[0] + areas.sum(axis=0))
    return np.concatenate(means)[indices]


def find_distinct_rows(x: Array) -> tuple[Array, Indices]:
    """Return the distinct rows in lexical order, and the index of each row of `x`."""
    order = np.lexsort(x.T)
    is_new = np.ones(len(x), bool)
    is_new[1:] = np.diff(x[order], axis=0).any(axis=1)
    indices = np.empty(len(x), np.intp)
    indices[order] = is_new.cumsum() - 1
    return x[order[is_new]], indices


def reduce_rows(
    distribution: ConditionalDistribution, x: Array, weights: Array
) -> tuple[Array, Array]:
    """Return at most MAX_AVERAGED_ROWS distinct rows, with weights that sum to 1.

    Many rows are sampled systematically in the order of their medians. The error then
    falls with the sample's size, not with its square root.
    """
    x, indices = find_distinct_rows(x)
    weights = np.bincount(indices, weights) / weights.sum()
    if len(x) <= MAX_AVERAGED_ROWS:
        return x, weights
    if len(x) > SUMMARY_SIZE:
        x, weights = _sample_systematically(x, weights, SUMMARY_SIZE)
    medians = distribution.evaluate("ppf", np.full((1, len(x)), 0.5), x, smooth=True)[0]
    # Rows with equal medians, as at a large atom, keep the order of their covariates.
    order = medians.argsort(kind="stable")
    return _sample_systematically(x[order], weights[order], MAX_AVERAGED_ROWS)


def _sample_systematically(x: Array, weights: Array, size: int) -> tuple[Array, Array]:
    levels = (np.arange(size) + 0.5) / size
    indices, counts = np.unique_counts(weights.cumsum().searchsorted(levels))
    return x[indices], counts / size
