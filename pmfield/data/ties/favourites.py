"""Divide the count of each value between the smooth density and an atom.

A *point mass*, such as no rain or a top code, says nothing about the values around it,
so the smooth density is fitted without it. A *favourite value*, such as a round annual
wage divided by 52, stands for the values around it. So favourites enter that fit with
their whole counts, which keeps it centred. Its likelihood is divided by the dispersion
of the counts, as in a quasi-Poisson model, which keeps it smooth. Both kinds are atoms
of the distribution of recorded values.
"""

import math
from typing import NamedTuple

import numpy as np

from pmfield.data.tally import LARGEST_SORTED, Groups
from pmfield.kernels.compile import Array
from pmfield.kernels.data.dirichlet_process import Flags
from pmfield.kernels.data.tie_fitting import ProcessFit

# The most that the variance of a probability may exceed that of a sample fraction. A
# smaller dispersion needs no atoms. A larger one limits the mass of the curve.
_MAX_VARIANCE_RATIO = 1.3
MAX_POINT_MASSES = 12  # More spikes than this are favourite values.
_MAX_DOMINANT_VALUES = 3
# Favourites at random positions shift the distribution function by about 0.85 times
# sqrt(dispersion / N). Those that shift it by much less are an undetected lattice, and
# the curve is more precise without them.
_MIN_RELATIVE_SHIFT = 0.4
# The field answers more than this many effective copies of a value with a narrow peak.
_MAX_EFFECTIVE_COUNT = 5
# A large sample's runs of unequal values cannot be atoms, so they must be few.
_MAX_RUN_FRACTION = 0.005
_MIN_BACKGROUND_COUNT = 0.01  # Less leaves a point mass out of the curve's data.


class CountSplit(NamedTuple):
    """The first two arrays sum to the sample size together, but not value by value."""

    curve_counts: Array
    atom_counts: Array
    is_point_mass: Flags
    curve_design_effect: float  # The divisor of `curve_counts` in the likelihood.


def split_counts(groups: Groups, fit: ProcessFit) -> CountSplit:
    """Classify the spikes of a fitted Dirichlet process, and divide the counts."""
    counts, is_spike = groups.counts, fit.is_point_mass
    is_single_value = groups.least == groups.greatest
    # At a spike the base density is extrapolated, so other counts limit its share.
    background = np.minimum(fit.expected_counts, counts)
    background = background.clip(max=counts[~is_spike].max(initial=0))
    background *= background > _MIN_BACKGROUND_COUNT
    dispersion = 1 + fit.overdispersion
    is_overdispersed = dispersion > _MAX_VARIANCE_RATIO

    without_spikes = np.where(is_spike, background, counts)
    no_favourites = CountSplit(
        without_spikes, counts - without_spikes, is_spike, dispersion
    )
    has_runs = counts @ ~is_single_value > _MAX_RUN_FRACTION * counts.sum()
    # Favourites make an atom of most values, and each atom is a column of the draws.
    has_favourites = is_spike.sum() > MAX_POINT_MASSES and counts.size <= LARGEST_SORTED
    if has_runs or not (is_overdispersed or has_favourites):
        return no_favourites

    squared_errors = is_single_value * (counts - fit.expected_counts) ** 2
    is_point_mass = _select_point_masses(is_spike, squared_errors)
    smooth_counts = np.where(is_point_mass, background, counts)
    size = smooth_counts.sum()
    dispersion = max(dispersion, squared_errors @ ~is_point_mass / size)
    differences = smooth_counts / size - without_spikes / without_spikes.sum()
    shift = np.abs(differences.cumsum()).max() / math.sqrt(dispersion / size)
    if not is_overdispersed and shift < _MIN_RELATIVE_SHIFT:
        return no_favourites

    largest = math.sqrt((squared_errors * is_spike * ~is_point_mass).max())
    dispersion = max(dispersion, largest / _MAX_EFFECTIVE_COUNT)
    # With a fraction f in the curve, the variance ratio is 1 - f + f² dispersion.
    root = math.sqrt(1 + 4 * (_MAX_VARIANCE_RATIO - 1) * dispersion)
    # The Dirichlet process predicts a new value with probability alpha / (N + alpha).
    new_counts = without_spikes / (1 + fit.overdispersion * is_overdispersed)
    fraction = min(new_counts.sum() / size, (1 + root) / (2 * dispersion))
    continuous_counts = _allocate_continuous_mass(smooth_counts, new_counts, fraction)
    continuous_counts = np.where(is_single_value, continuous_counts, counts)
    fraction = continuous_counts.sum() / size
    return CountSplit(
        smooth_counts * fraction,
        counts - continuous_counts,
        is_point_mass,
        max(dispersion * fraction, 1.0),
    )


def _select_point_masses(is_spike: Flags, squared_errors: Array) -> Flags:
    """Select the spikes at either end, and those that outweigh all the other values."""
    selected = np.zeros(is_spike.size, bool)
    selected[[0, -1]] = is_spike[[0, -1]]
    for _ in range(_MAX_DOMINANT_VALUES):
        remaining = squared_errors * ~selected
        largest = remaining.argmax()
        if not is_spike[largest] or 2 * remaining[largest] < remaining.sum():
            break
        selected[largest] = True
    return selected


def _allocate_continuous_mass(
    counts: Array, new_counts: Array, fraction: float
) -> Array:
    """Return the part of each count that the curve stands for, in place of an atom.

    It is the same `fraction` of each quantile bin, so that atoms and curve together
    follow the sample. Within a bin, new draws are taken before repeated values.
    """
    size = counts.sum()
    bin_count = math.ceil(math.sqrt(size) / 8)  # Finer, as sampling error falls.
    index = (bin_count * (counts.cumsum() - counts / 2) / size).astype(np.intp)
    new_fractions = np.bincount(index, new_counts) / (
        np.bincount(index, counts) + 1e-300
    )
    from_new = fraction / np.maximum(new_fractions, fraction)
    shortfall = np.maximum(fraction - new_fractions, 0)
    from_repeats = shortfall / np.maximum(1 - new_fractions, 1e-300)
    return new_counts * from_new[index] + (counts - new_counts) * from_repeats[index]
