"""A probability model of why values repeat.

A new value is drawn from a smooth base density q, and rounded to one of several
precisions. That gives the recorded value j the probability

    p_j = q(value j) * (sum over the precisions of their fraction * cell width at j).

Two things can make it more frequent than p_j.

- The sample is drawn from a Dirichlet process with base measure p and concentration
  alpha. That covers duplicates, favourite values and data that are simply discrete.
- A few values are point masses, whose sizes are independent of q.

EM estimates the fractions, alpha, the point masses and a binned field for q. The
evidence then chooses among the candidate roundings.
"""

import math
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from pmfield.kernels.compile import Array
from pmfield.kernels.data.dirichlet_process import Flags, ValueCounts
from pmfield.kernels.data.tie_fitting import BasePriors, CellWidths, ProcessFit, run_em

# In nats for each distinct value. By Wilks's theorem its mean is twice this.
_MIN_NOISE_GAIN = 0.25


class BinnedValues(NamedTuple):
    """K distinct values, and the priors of a base density on their bins."""

    values: ValueCounts
    is_single_value: Flags  # (K,): False for a run of unequal values.
    priors: BasePriors


def bound_log_evidence(values: ValueCounts) -> float:
    """Return the most that any rounding can be expected to reach, before its prior.

    That is the log likelihood of the sample's own frequencies, less what they gain by
    fitting noise.
    """
    size = values.counts.sum()
    log_coefficient = math.lgamma(size + 1) - values.log_factorials.sum()
    log_likelihood = log_coefficient + values.counts @ np.log(values.counts / size)
    return float(log_likelihood - _MIN_NOISE_GAIN * values.counts.size)


def fit_dirichlet_process(binned: BinnedValues, cells: CellWidths) -> ProcessFit:
    """Return the best of up to three runs of EM, which has local maxima."""
    data, counts = (binned.values, binned.priors, cells), binned.values.counts
    no_point_masses = np.zeros(counts.size, bool)
    fits = [run_em(*data, counts, no_point_masses)]
    if (is_spike := _find_spikes(binned, cells)).any():
        fits.append(run_em(*data, counts, is_spike))
    if any(fit.is_rough for fit in fits):
        # The field may be fitting overdispersion, so start with few new draws.
        damped_counts = np.where(binned.is_single_value, counts**0.3, counts)
        fits.append(run_em(*data, damped_counts, no_point_masses))
    return max(fits, key=attrgetter("log_evidence"))


def compute_random_tie_rate(fit: ProcessFit) -> float:
    """Return the typical number of new draws that land on an observed value."""
    counts = np.sort(fit.expected_counts[~fit.is_point_mass])
    median = (counts[(counts.size - 1) // 2] + counts[counts.size // 2]) / 2
    return float(median) / (1 + fit.overdispersion)


def _find_spikes(binned: BinnedValues, cells: CellWidths) -> Flags:
    """Flag the counts that are about 3 sd above 1.3 times what neighbours predict."""
    counts, widths = binned.values.counts, cells.widths.sum(axis=0)
    rates = pad_by_reflection(counts / widths)
    padded = np.concatenate(([0.0], counts, [0.0]))
    predicted = np.minimum(
        np.sqrt(rates[2:] * rates[:-2]) * widths, padded[2:] + padded[:-2]
    )
    is_high = counts > 1.3 * predicted + 3 * np.sqrt(predicted) - 1.5
    return binned.is_single_value & is_high & (counts >= 3)


def pad_by_reflection(values: Array) -> Array:
    """Return `np.pad(values, 1, "reflect")`, in a tenth of its time."""
    inner = min(1, values.size - 1)
    return np.concatenate(([values[inner]], values, [values[-1 - inner]]))
