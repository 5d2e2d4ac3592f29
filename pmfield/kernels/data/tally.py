"""Merge sorted values into groups, and count a large sample in bins of every scale."""

import numpy as np

from pmfield.kernels.compile import Array, kernel, reduction, short_kernel

ROUNDOFF = 8 * np.finfo(float).eps  # Relative to a value.
_OCTAVE_COUNT = 40  # Distances are resolved down to 2**-40 of the range.
_BITS = 9  # There are 2**_BITS bins in an octave.
_BLOCK_SIZE = 64  # Values at a time, so that a loop over them vectorises.
_MIN_DISTANCE = 2.0**-_OCTAVE_COUNT
_MIN_DISTANCE_BITS = (1023 - _OCTAVE_COUNT) << 52
_SHIFT = 52 - _BITS  # From the bits of a float to a bin.
_MIDDLE_BIN = 2 * (_OCTAVE_COUNT + 1) << _BITS
_MIDDLE_POSITION = (2 * _MIDDLE_BIN + 1) << _SHIFT - 1  # The centre of that bin.
BIN_COUNT = 2 * _MIDDLE_BIN + 1


@short_kernel
def merge_groups(
    groups: tuple[Array, Array, Array, Array],
    min_tolerance: float,
    max_tolerance: float,
) -> tuple[Array, Array, Array, Array]:
    """Merge the sorted `Groups` whose gap is roundoff, clipped to the tolerances."""
    least, greatest, counts, weighted_counts = groups
    is_first, size = np.ones(least.size, np.bool_), min(least.size, 1)
    for i in range(1, least.size):
        tolerance = max(min(ROUNDOFF * abs(least[i]), max_tolerance), min_tolerance)
        is_first[i] = least[i] - greatest[i - 1] > tolerance
        size += is_first[i]
    if size == least.size:
        return groups
    merged, k = np.zeros((4, size)), -1
    for i in range(least.size):
        if is_first[i]:
            k += 1
            merged[0, k] = merged[1, k] = least[i]
        if greatest[i] - merged[0, k] > min(
            ROUNDOFF * abs(merged[0, k]), max_tolerance
        ):
            merged[1, k] = greatest[i]
        merged[2, k] += counts[i]
        merged[3, k] += weighted_counts[i]
    return merged[0], merged[1], merged[2], merged[3]


@short_kernel
def measure_gaps(
    least: Array, greatest: Array, threshold: float
) -> tuple[float, float]:
    """Return the largest gap below `threshold` or -inf, and the next one or inf."""
    below, above = -np.inf, np.inf
    for i in range(1, least.size):
        gap = least[i] - greatest[i - 1]
        below = gap if below < gap < threshold else below
        above = gap if threshold <= gap < above else above
    return below, above


@kernel
def count_into(x: Array, low: float, centre: float, high: float, table: Array) -> None:
    """Add the values within [low, high] to `table`: rows of (count, least, greatest).

    A value's bin is about log(x - low) - log(high - x) +- log|x - centre|. The last row
    counts the values outside the range.
    """
    scale, bins = 1 / (high - low), np.empty(_BLOCK_SIZE, np.uint64)
    for start in range(0, x.size, _BLOCK_SIZE):
        block = x[start : start + _BLOCK_SIZE]
        for k in range(block.size):
            value = block[k]
            from_centre = _approximate_log(abs(value - centre) * scale)
            position = _approximate_log((value - low) * scale)
            position -= _approximate_log((high - value) * scale)
            position += from_centre if value > centre else -from_centre
            # An unsigned shift vectorises, and an unsigned index is not wrapped.
            index = np.uint64(position + _MIDDLE_POSITION) >> np.uint64(_SHIFT)
            is_inside = (value >= low) & (value <= high)
            bins[k] = index if is_inside else np.uint64(BIN_COUNT)
        for k in range(block.size):
            row, value = bins[k], block[k]
            count, least, greatest = table[row, 0], table[row, 1], table[row, 2]
            table[row, 0] = count + 1
            table[row, 1] = value if value < least else least
            table[row, 2] = value if value > greatest else greatest


@kernel
def _approximate_log(distance: float) -> int:
    """Return about 2**52 log2(1 + distance / _MIN_DISTANCE), from a float's bits."""
    return int(np.float64(distance + _MIN_DISTANCE).view(np.int64) - _MIN_DISTANCE_BITS)


@reduction
def compute_range_and_sum(x: Array) -> tuple[float, float, float]:
    """Return the extremes and the sum, in one pass. Only the sum shows a NaN."""
    low, high, total = np.inf, -np.inf, 0.0
    for start in range(0, x.size, _BLOCK_SIZE):
        block = x[start : start + _BLOCK_SIZE]
        record_count, block_total = 0, 0.0
        for k in range(block.size):  # A count vectorises, and a minimum does not.
            record_count += (block[k] < low) | (block[k] > high)
            block_total += block[k]
        total += block_total
        for k in range(block.size if record_count else 0):
            low = block[k] if block[k] < low else low
            high = block[k] if block[k] > high else high
    return low, high, total
