"""Effective sample sizes, for unequal weights and for autocorrelated rows."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pmfield.data.dependence import MIN_DRAWS
from pmfield.data.table import ObservationTable
from pmfield.kernels.compile import Array

# High enough to follow a trend or a season, and low enough to leave slow noise.
_TREND_DEGREE = 6


def compute_kish_size(weights: Array, counts: Array | None = None) -> float:
    """Return (Σ w)² / Σ w², where each weight occurs `counts` times."""
    masses = weights if counts is None else counts * weights
    return float(masses.sum() ** 2 / (masses @ weights))


def scale_to_kish_size(
    weights: Array, counts: Array, groups: NDArray[np.integer] | None = None
) -> Array:
    """Return counts * weights, scaled so that each group sums to its Kish size."""
    masses = counts * weights
    if groups is None:
        return masses * ((counts @ weights) / (counts @ weights**2))
    sums = np.bincount(groups, masses)[groups]
    return masses * sums / np.bincount(groups, masses * weights)[groups]


def compute_table_kish_size(table: ObservationTable) -> float:
    """Return the Kish size of the used rows. It ignores autocorrelation."""
    if table.weights is not None:
        return compute_kish_size(table.weights, table.counts)
    return float(table.used_count if table.counts is None else table.counts.sum())


def split_chains(table: ObservationTable, values: Array) -> Array:
    """Arrange one value per row as (chains, draws), without the unused rows.

    The chains are cut to one length. Those under half as long as the longest are
    dropped, so that they do not shorten the others.
    """
    if table.is_used is not None:
        values = np.where(table.is_used, values, np.nan)
    if table.chain_order is not None:
        values = values[table.chain_order]
    chains = [c[np.isfinite(c)] for c in np.split(values, table.chain_count)]
    longest = max(map(len, chains))
    chains = [chain for chain in chains if 2 * chain.size >= longest]
    shortest = min(map(len, chains))
    return np.array([chain[:shortest] for chain in chains], dtype=float)


def compute_autocorrelation_time(chains: Array) -> float:
    """Return the number of draws per effective sample, which is at least 1.

    It is the larger of ArviZ's estimates for the ranks of the values and for the ranks
    of their distances from the median.
    """
    from arviz_stats.base import array_stats

    if chains.shape[-1] < MIN_DRAWS:
        return 1.0
    folded = abs(chains - np.median(chains))
    with np.errstate(invalid="ignore", divide="ignore"):
        sizes = array_stats.ess(np.array([chains, folded]))
    size = np.fmin.reduce([*sizes, chains.size])
    return float(chains.size / max(size, MIN_DRAWS))


def compute_mean_autocorrelation_time(columns: Sequence[Array]) -> float:
    """Average the autocorrelation time of two (chains, draws) arrays over directions.

    A joint density depends on every projection, so both diagonals are included.
    """
    x, y = ((c - np.median(c)) / (c.std() or 1) for c in columns)
    times = [compute_autocorrelation_time(c) for c in (x, y, x + y, x - y)]
    return float(np.mean(times))


def compute_within_group_autocorrelation_time(
    table: ObservationTable, groups: NDArray[np.integer]
) -> float:
    """Return the autocorrelation time of the response within groups, taken together.

    `groups` has one index per used row. The rows of different groups may interleave.
    """
    if not table.chain_count:
        return 1.0
    import pandas as pd

    values, groups = _get_series(table, groups)
    by_group = pd.Series(values).groupby(groups)
    quantiles = ((by_group.rank() - 0.5) / by_group.transform("size")).to_numpy()
    return compute_autocorrelation_time(quantiles[None, groups.argsort(kind="stable")])


def compute_residual_autocorrelation_time(
    table: ObservationTable, covariate: Array
) -> float:
    """Return the autocorrelation time of the response, less its trend in a covariate.

    `covariate` has one value per used row. Trends in location and in spread are both
    removed, because they alone make rows that are sorted by the covariate look alike.
    """
    if not table.chain_count:
        return 1.0
    from scipy.stats import rankdata

    y, t = (rankdata(c) / c.size for c in _get_series(table, covariate))
    basis = np.polynomial.legendre.legvander(2 * t - 1, _TREND_DEGREE)
    residuals = y - basis @ np.linalg.lstsq(basis, y)[0]
    spreads = basis @ np.linalg.lstsq(basis, abs(residuals))[0]
    # A polynomial may dip to 0, where it would magnify the residuals without limit.
    spreads = np.maximum(spreads, 0.1 * spreads.mean() or 1.0)
    return compute_autocorrelation_time((residuals / spreads)[None])


def _get_series(
    table: ObservationTable, keys: NDArray[Any]
) -> tuple[Array, NDArray[Any]]:
    """Return the response and `keys`, of the used rows, in the order of the chains."""
    values = table.select_used(table.responses[0].representative_values).astype(float)
    if table.chain_order is None:
        return values, keys
    order = table.select_used(table.chain_order.argsort()).argsort()
    return values[order], keys[order]
