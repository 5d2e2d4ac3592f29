"""The peaks of a piecewise linear curve that hold a given fraction of its area."""

import numpy as np
from numpy.typing import NDArray

from pmfield.kernels.compile import Array, kernel

# A mode is the centroid of the part of its peak above this fraction of the way from its
# base to its top. That is far more stable than the argmax of a rough curve.
_CENTROID_HEIGHT = 0.7


@kernel
def find_prominent_peaks(
    x: Array, heights: Array, prominence: float
) -> tuple[NDArray[np.int64], Array]:
    """Return the indices and centroids of the peaks with this area above their base.

    `prominence` is a fraction of the whole area. A peak's base is its topographic key
    col, as in `scipy.signal.peak_prominences`. SciPy takes 2.5 times as long for the
    bases alone, and 0.6 s to import. The two ends must be the lowest points.
    """
    peaks, centres = np.empty(x.size // 2, np.int64), np.empty(x.size // 2)
    min_area = 0.0
    for i in range(x.size - 1):
        min_area += prominence * (x[i + 1] - x[i]) * (heights[i] + heights[i + 1]) / 2
    peak_count = 0
    plateau_start = 0  # Where the last increase ended, or 0 after a decrease.
    for i in range(1, x.size - 1):
        if heights[i] != heights[i - 1]:
            plateau_start = i if heights[i] > heights[i - 1] else 0
        if not (plateau_start and heights[i + 1] < heights[i]):
            continue
        peak = (plateau_start + i) // 2
        top, base = heights[i], 0.0
        for direction in (-1, 1):
            k, lowest = peak, top
            while 0 <= k < x.size and heights[k] <= top and lowest > base:
                lowest = min(lowest, heights[k])
                k += direction
            base = max(base, lowest)
        if _integrate_above(x, heights, peak, base)[0] >= min_area:
            threshold = base + _CENTROID_HEIGHT * (top - base)
            peaks[peak_count] = peak
            centres[peak_count] = _integrate_above(x, heights, peak, threshold)[1]
            peak_count += 1
    return peaks[:peak_count], centres[:peak_count]


@kernel
def _integrate_above(
    x: Array, heights: Array, peak: int, threshold: float
) -> tuple[float, float]:
    """Return the area and the centroid of the part of a peak above `threshold`."""
    area = moment = 0.0
    roundoff = 1e-12 * heights[peak]
    for direction in (-1, 1):
        k = peak
        # A trapezoid runs from (x0, y0) to (x1, y1), relative to (x[peak], threshold).
        x0, y0 = 0.0, heights[peak] - threshold
        while y0 > roundoff and 0 <= (k := k + direction) < x.size:
            x1, y1 = x[k] - x[peak], heights[k] - threshold
            if y1 <= roundoff:  # Stop where the curve crosses the threshold.
                x1, y1 = x0 + (x1 - x0) * y0 / (y0 - y1), 0.0
            area += abs(x1 - x0) * (y0 + y1) / 2
            moment += abs(x1 - x0) * (y0 * x0 + y1 * x1) / 2
            x0, y0 = x1, y1
    return area, x[peak] + (moment / area if area else 0.0)
