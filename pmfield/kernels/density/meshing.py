"""Choose knots for a sample, and divide its points among them."""

import numpy as np

from pmfield.kernels.compile import Array, short_kernel
from pmfield.kernels.vector import sum_values

_CELLS_PER_BLOCK = 3.0  # For a block of points that is denser than its neighbour.
# The z score at which two blocks differ, and its increase per unit of the log of the
# number of blocks, which allows for multiple comparisons.
_CRITICAL_Z, _CRITICAL_Z_SLOPE = 3.1, 0.17
_MAX_LAST_CELL = 1.4  # In cell widths. The last cell stretches, to avoid a sliver.


@short_kernel
def compute_even_quantiles(
    lower: Array, upper: Array, counts: Array, resolutions: Array, block_count: int
) -> tuple[Array, Array]:
    """Interpolate the midpoints and the resolutions of sorted rows, at even ranks."""
    quantiles, interpolated = np.empty(block_count + 1), np.empty(block_count + 1)
    block_size, last = sum_values(counts) / block_count, counts.size - 1
    i, midrank = 0, counts[0] / 2
    for k in range(block_count + 1):
        rank = k * block_size
        while i < last and midrank + (counts[i] + counts[i + 1]) / 2 <= rank:
            midrank += (counts[i] + counts[i + 1]) / 2
            i += 1
        j = i + 1 if i < last and rank > midrank else i
        fraction = 2 * (rank - midrank) / (counts[i] + counts[j]) if j > i else 0.0
        left = lower[i] + (upper[i] - lower[i]) / 2
        right = lower[j] + (upper[j] - lower[j]) / 2
        quantiles[k] = left + fraction * (right - left)
        interpolated[k] = resolutions[i] + fraction * (resolutions[j] - resolutions[i])
    return quantiles, interpolated


@short_kernel
def compute_cell_widths(
    quantiles: Array,
    resolutions: Array,
    sample_size: float,
    cell_count: float,
    fine_width: float,
    periodic: bool,
) -> Array:
    """Return the maximum cell width at each of 2**k + 1 evenly spaced quantiles.

    About `cell_count` cells have equal masses. Where two neighbouring blocks of points
    differ significantly in width, the narrower block gets a few cells of its own. No
    cell need be narrower than the `resolutions` of its points, once it is as narrow as
    `fine_width`.
    """
    last = quantiles.size - 1
    max_widths = np.full(last + 1, np.inf)
    half_block = 1
    while 2 * half_block <= last:
        block_mass = 2 * half_block / last
        critical_z = _CRITICAL_Z - _CRITICAL_Z_SLOPE * np.log(block_mass)
        critical_ratio = np.exp(critical_z * np.sqrt(2 / (block_mass * sample_size)))
        cells_in_block = block_mass * cell_count
        # Blocks of one size set the equal-mass widths.
        is_base_scale = cells_in_block > 2 and (cells_in_block <= 4 or half_block == 1)
        for i in range(half_block, last - half_block + 1, half_block):
            block_width = quantiles[i + half_block] - quantiles[i - half_block]
            if is_base_scale:
                min_width = min(resolutions[i], fine_width)
                width = max(block_width / cells_in_block, min_width)
                for j in (i - half_block, i, i + half_block):
                    max_widths[j] = min(max_widths[j], width)
            for side in (-half_block, half_block):
                neighbour_end = i + 3 * side
                if not 0 <= neighbour_end <= last:
                    continue
                neighbour_width = abs(quantiles[neighbour_end] - quantiles[i + side])
                if neighbour_width > critical_ratio * block_width:
                    width = max(block_width / _CELLS_PER_BLOCK, resolutions[i])
                    max_widths[i] = min(max_widths[i], width)
                    max_widths[i + side] = min(max_widths[i + side], width)
        half_block *= 2
    # The density may end as sharply as the outermost points are close.
    for end, inner in ((0, 2), (-1, -3)):
        spacing = abs(quantiles[inner] - quantiles[end]) / 2
        max_widths[end] = min(max_widths[end], max(spacing, resolutions[end]))
    if periodic:
        max_widths[0] = max_widths[-1] = min(max_widths[0], max_widths[-1])
    return max_widths


@short_kernel
def merge_limits(
    quantiles: Array, widths: Array, limits: Array, resolution: float, grading: float
) -> tuple[Array, Array]:
    """Merge sorted rows of (position, maximum width) with the `widths` at `quantiles`.

    The widths are divided by `resolution`, and then lowered until their slope in the
    position is at most `grading`.
    """
    size = quantiles.size + len(limits)
    positions, merged = np.empty(size), np.empty(size)
    k = 0
    for i in range(size):
        if k < len(limits) and (
            i - k == quantiles.size or limits[k, 0] < quantiles[i - k]
        ):
            positions[i], merged[i] = limits[k, 0], limits[k, 1] / resolution
            k += 1
        else:
            positions[i], merged[i] = quantiles[i - k], widths[i - k] / resolution
    for i in range(1, size):
        growth = grading * (positions[i] - positions[i - 1])
        merged[i] = min(merged[i], merged[i - 1] + growth)
    for i in range(size - 2, -1, -1):
        growth = grading * (positions[i + 1] - positions[i])
        merged[i] = min(merged[i], merged[i + 1] + growth)
    return positions, merged


@short_kernel
def generate_knots(
    positions: Array,
    limits: Array,
    grading: float,
    start: float,
    end: float,
    edge: float,
) -> Array:
    """Return knots from `start` to `end`, at most `limits` apart at `positions`.

    Cells grow by at most `grading` from one to the next, and faster beyond `edge`.
    """
    knots = np.empty(256)
    knot_count = i = 0
    x = start
    while True:
        if knot_count == knots.size:
            larger = np.empty(2 * knot_count)
            for k in range(knot_count):
                larger[k] = knots[k]
            knots = larger
        knots[knot_count] = x
        knot_count += 1
        if x >= end:
            return knots[:knot_count]
        width = 0.0
        for _ in range(2):  # The limit at x, and then halfway across the cell.
            middle = x + width / 2
            while i < limits.size - 2 and positions[i + 1] < middle:
                i += 1
            while i > 0 and positions[i] > middle:
                i -= 1
            width = min(
                limits[i] + grading * abs(middle - positions[i]),
                limits[i + 1] + grading * abs(positions[i + 1] - middle),
            )
        # The two lower limits keep x + width distinct from x.
        width = max(width + grading * max(x - edge, 0.0), 2e-15 * abs(x), 1e-305)
        x = x + width if x + _MAX_LAST_CELL * width < end else end


@short_kernel
def add_linear_bins(
    knots: Array, lower: Array, upper: Array, counts: Array, out: Array
) -> None:
    """Add each count to `out` by linear binning, spread evenly over its interval.

    What lies beyond the knots is left out.
    """
    cell_count = knots.size - 1
    i = 0
    for r in range(lower.size):
        a, b = lower[r], upper[r]
        while i > 0 and knots[i] > a:
            i -= 1
        while i < cell_count - 1 and knots[i + 1] <= a:
            i += 1
        for j in range(i, cell_count):
            left, right = max(a, knots[j]), min(b, knots[j + 1])
            if left <= right:
                count = counts[r] * ((right - left) / (b - a) if a < b else 1.0)
                fraction = left - knots[j] + (right - left) / 2
                fraction /= knots[j + 1] - knots[j]
                out[j] += count * (1 - fraction)
                out[j + 1] += count * fraction
            if b <= knots[j + 1]:
                break
