"""Distinguish resampled copies of a value or a row from repeats by chance."""

import numpy as np
from scipy import sparse

from pmfield.data.effective_size import compute_kish_size
from pmfield.kernels.compile import Array
from pmfield.kernels.data.dirichlet_process import Flags

# Repeats that involve less than this fraction of the data change no answer.
NEGLIGIBLE_FRACTION = 0.02
_MAX_CATEGORIES = 25  # So few distinct rows are categories, and not duplicates.
# A usable chain has this many distinct draws, and repeats each less often than this.
_MIN_CHAIN_STATES, _MAX_CHAIN_MEAN_COUNT = 150, 15
# Rows are duplicates only if they repeat this many times as often as chance predicts.
_MIN_EXCESS_RATIO = 10
# A bootstrap has a design effect of 2 or more. Real tables often have one near 1.4.
_MIN_DISPERSION = 1.6
_MIN_Z_SCORE = 3.0
_MAX_DISPERSION_RATIO = 2.2  # The dispersion of the values is on a grid of ratio 1.8.
# Values reveal a dispersion if they tie by chance at this rate, and are this many.
_MIN_ROUNDED_TIE_RATE, _MIN_DISPERSION_VALUES = 0.1, 100
_MAX_UNEVENNESS = 2.3  # Geometric counts have a design effect of twice their mean.


def has_resampling_counts(counts: Array, is_tied: Flags) -> bool:
    """Return whether there are many distinct rows, and they have similar counts.

    The design effect is at most 1.3 times the mean count in a bootstrap, and about
    twice that count in a Metropolis chain. Categories with frequencies of their own
    look like a chain, so that reading needs rows enough for a usable chain.
    """
    distinct_count = np.where(is_tied, 1.0, counts).sum()
    if distinct_count <= _MAX_CATEGORIES:
        return False
    mean_count = counts.sum() / distinct_count
    max_ratio = 1.1
    if mean_count < _MAX_CHAIN_MEAN_COUNT:
        max_ratio = 3.0 if distinct_count >= _MIN_CHAIN_STATES else 1.45
    return bool(compute_design_effect(counts, is_tied) < max_ratio * mean_count)


def compute_design_effect(counts: Array, is_tied: Flags) -> float:
    """Return the number of rows over Kish's size, if tied rows are duplicates."""
    copy_counts = np.where(is_tied, counts, 1.0).clip(min=1)
    return float(counts.sum()) / compute_kish_size(copy_counts, counts / copy_counts)


def count_row_copies(
    table: sparse.csr_array,
    is_point_mass: Flags,
    random_tie_rate: float,
    value_dispersion: float,
) -> Array:
    """Return the number of copies of each stored entry of `table`, which may be 1.

    `table` counts the rows by value, in increasing order, and by key. The other
    arguments come from the tie model of the values alone.
    """
    counts, value_sizes = table.data, np.diff(table.indptr)
    # Rows at a point mass repeat by chance, so the other rows decide if they can.
    is_evidence = ~is_point_mass.repeat(value_sizes)
    is_evidence |= np.count_nonzero(is_evidence) <= _MAX_CATEGORIES
    is_tied = counts[is_evidence] > 1

    # The chance of a repeat, if values and keys are independent.
    key_sizes = np.bincount(table.indices)
    same_value_count = value_sizes.repeat(value_sizes)[is_evidence].mean() - 1
    same_key_fraction = (key_sizes[table.indices].mean() - 1) / counts.size
    # If they are dependent, equal values share a key as often as adjacent values do.
    match_count = (table[1:] * table[:-1]).nnz
    match_rate = (match_count + 1) / (value_sizes[1:] @ value_sizes[:-1] + 1)
    chance = max(same_value_count * same_key_fraction, random_tie_rate * match_rate)

    # Rows also repeat if the value is nearly a function of the key. Then rounded values
    # are not overdispersed. A few values cannot show that, so the counts must agree.
    unevenness = compute_design_effect(counts[is_evidence], is_tied)
    unevenness /= counts[is_evidence].mean()
    is_functional = (
        random_tie_rate > _MIN_ROUNDED_TIE_RATE
        and value_dispersion == 1
        and (value_sizes.size > _MIN_DISPERSION_VALUES or unevenness > _MAX_UNEVENNESS)
    )
    if (
        is_tied.mean() > max(_MIN_EXCESS_RATIO * chance, NEGLIGIBLE_FRACTION)
        and has_resampling_counts(counts[is_evidence], is_tied)
        and not is_functional
    ):
        typical_maximum = np.quantile(counts[is_evidence], 1 - NEGLIGIBLE_FRACTION)
        return counts.clip(1, np.where(is_evidence, np.inf, typical_maximum))
    design_effect = _estimate_design_effect(table[~is_point_mass], value_dispersion)
    return np.full(counts.size, design_effect)


def _estimate_design_effect(table: sparse.csr_array, value_dispersion: float) -> float:
    """Return the design effect of resampling, where rows also repeat by chance.

    Resampling multiplies two variances alike: that of the count of each value, and that
    of its division among the keys. Favourite values raise only the first, and an effect
    of the key only the second, which is estimated from pairs of adjacent values.
    """
    if table.shape[0] <= _MAX_CATEGORIES or value_dispersion < _MIN_DISPERSION:
        return 1.0
    totals = table.sum(axis=1)
    match_rates = (table[1:] * table[:-1]).sum(axis=1) / (totals[1:] * totals[:-1])
    squared_distances = (table[1:] - table[:-1]).power(2).sum(axis=1)
    observed = squared_distances - match_rates * np.diff(totals) ** 2
    expected = (totals[1:] + totals[:-1]) * (1 - match_rates)
    if np.count_nonzero(expected) < _MAX_CATEGORIES:
        return 1.0  # The keys seldom divide a value, so they are no evidence.
    dispersion = float(observed.sum() / expected.sum())
    error = np.linalg.norm(observed - dispersion * expected) / expected.sum()
    is_resampled = (
        dispersion > max(_MIN_DISPERSION, 1 + _MIN_Z_SCORE * error)
        and 1 / _MAX_DISPERSION_RATIO
        < value_dispersion / dispersion
        < _MAX_DISPERSION_RATIO
    )
    return dispersion if is_resampled else 1.0
