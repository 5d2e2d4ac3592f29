"""Fit the evenly spaced values that rounding produces. See `data/ties/lattices.py`."""

import math

import numpy as np

from pmfield.kernels.compile import Array, inlined, short_kernel
from pmfield.kernels.vector import sum_values

# How far a value may be from its site, in steps, after float32 or decimal output. Like
# several tolerances here it is not a round number, which data could meet exactly.
SITE_TOLERANCE = 0.031
# The ratios of a heap's step to a finer step that are tried: decimal, clock, calendar.
_MULTIPLES = (2, 3, 4, 5, 6, 7, 10, 12, 15, 20, 25, 30, 50, 60, 100, 500, 1000)
_COMMON_MULTIPLE = float(math.lcm(*_MULTIPLES))
_MAX_STEPS_PER_GAP = 10_000  # A longer gap magnifies the error of the step too much.


@short_kernel
def fit_lattice(
    values: Array, sorted_gaps: Array, bad_gap_fraction: float
) -> tuple[float, float]:
    """Return the step and the origin of the lattice of `values`, or a step of 0."""
    step = _refine_step(
        sorted_gaps, _find_divisor(sorted_gaps, bad_gap_fraction), bad_gap_fraction
    )
    members, match_count, short_count, max_error = np.empty(values.size), 0, 0, 0.0
    for i in range(1, values.size):
        gap = values[i] - values[i - 1]
        if gap < _MAX_STEPS_PER_GAP * step:
            short_count += 1
            error = abs(gap / step - np.rint(gap / step))
            if error <= 2 * SITE_TOLERANCE:
                members[match_count], max_error = values[i], max(max_error, error)
                match_count += 1
    min_count = max((1 - bad_gap_fraction) * short_count, 2.0, sorted_gaps.size / 4)
    # The log odds against so close a fit by chance, given that one gap sets the step.
    log_odds = (match_count - 1) * -np.log(2 * max_error + 1e-9)
    if match_count < min_count or log_odds < 8 + 3 * (short_count - match_count):
        return 0.0, 0.0
    return step, members[match_count // 2]


@inlined
def _find_divisor(gaps: Array, bad_gap_fraction: float) -> float:
    """Return the approximate greatest common divisor of most of the shortest gaps."""
    step, remainders = (
        gaps[int(bad_gap_fraction * (gaps.size - 1))],
        np.empty(gaps.size),
    )
    for _ in range(5):  # Euclid's algorithm, on gaps of up to 12 steps.
        short_count = count = 0
        max_gap, smallest = max(12.3 * step, 1.001 * gaps[1]), np.inf
        while short_count < gaps.size and gaps[short_count] <= max_gap:
            gap, short_count = gaps[short_count], short_count + 1
            remainder = abs(gap - np.rint(gap / step) * step)
            if remainder > 2 * SITE_TOLERANCE * step:
                remainders[count], smallest = remainder, min(smallest, remainder)
                count += 1
        if count <= bad_gap_fraction * short_count:
            break
        step = np.median(remainders[:count]) if bad_gap_fraction else smallest
    return step


@inlined
def _refine_step(gaps: Array, step: float, bad_gap_fraction: float) -> float:
    """Count the steps in ever longer gaps, as the estimate gets more precise."""
    tolerance = 2 * SITE_TOLERANCE if bad_gap_fraction else 0.213
    for max_multiple in (12, 100, 1000, _MAX_STEPS_PER_GAP):
        length, step_count, used_count = 0.0, 0.0, 0
        for i in range(gaps.size):
            multiple = np.rint(gaps[i] / step)
            if multiple > max_multiple:
                break
            if multiple > 0 and abs(gaps[i] / step - multiple) < tolerance:
                length, step_count = length + gaps[i], step_count + multiple
                used_count += 1
        if step_count:
            step = length / step_count
        if used_count == gaps.size:
            break
    return step


@short_kernel
def find_sublattice(
    site_indices: Array, counts: Array, max_multiple: float
) -> tuple[int, int]:
    """Return k and the phase for which every k-th site holds most clearly too much.

    k is 0 if the counts support no such sites.
    """
    total, indices = sum_values(counts), np.empty(counts.size, np.int64)
    for i in range(counts.size):
        indices[i] = int(np.fmod(site_indices[i], _COMMON_MULTIPLE))
    best, best_log_odds = (0, 0), 0.0
    for k in _MULTIPLES:
        if k > max_multiple:
            break
        sums = np.zeros(k)
        for i in range(counts.size):
            sums[indices[i] % k] += counts[i]
        # Between equal sums the first value decides, so that roundoff does not.
        phase = indices[0] % k
        max_sum = sums[phase] + 1e-6
        for j in range(k):
            if sums[j] > max_sum:
                phase, max_sum = j, sums[j]
        fraction = sums[phase] / total
        if fraction * k <= 1 + np.sqrt(k / total):  # Within 1 sd of uniform.
            continue
        divergence = fraction * np.log(fraction * k)
        if fraction < 1:
            divergence += (1 - fraction) * np.log((1 - fraction) * k / (k - 1))
        # The prior is spread over k phases, and over about e^4 multiples and fractions.
        log_odds = total * divergence - np.log(k) - 4
        if log_odds > best_log_odds:
            best, best_log_odds = (k, phase), log_odds
    return best
