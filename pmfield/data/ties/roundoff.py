"""Merge values that were equal before floating-point arithmetic separated them."""

import math

import numpy as np

from pmfield.data.tally import Groups, merge_close
from pmfield.kernels.data.tally import measure_gaps

_MAX_ROUNDOFF = 1e-5  # As a fraction of the range from the 10% to the 90% quantile.
_MIN_GAP_RATIO = 30  # Between the smallest real gap and the largest one of roundoff.


def remove_roundoff(groups: Groups) -> Groups:
    """Merge clusters of values that are far narrower than the gaps between them."""
    least, greatest = groups[:2]
    size = least.size
    if size and greatest[-1] - least[0] <= 64 * math.ulp(least[0]):
        value = least[[groups.counts.argmax()]]
        return merge_close(groups, np.inf)._replace(least=value, greatest=value)
    if size < 5:
        return groups

    if np.count_nonzero(is_run := least < greatest):
        # In a large sample, each cluster may already be a run.
        gaps = least[1:] - greatest[:-1]
        spacings = np.minimum(np.r_[np.inf, gaps], np.r_[gaps, np.inf])
        is_narrow = is_run & (greatest - least < 1e-4 * spacings)
        if is_narrow.mean() > 0.2:
            groups = groups._replace(greatest=np.where(is_narrow, least, greatest))

    threshold = _MAX_ROUNDOFF * (least[9 * size // 10] - least[size // 10])
    max_roundoff, min_gap = measure_gaps(least, greatest, threshold)
    if not 0 <= _MIN_GAP_RATIO * max_roundoff <= min_gap < math.inf:
        return groups
    merged = merge_close(groups, max_roundoff)
    # Fewer than ten clusters may be narrow modes, unless they are far narrower still.
    max_width = min_gap / (10 if merged.least.size >= 10 else 1e7)
    if (merged.greatest - merged.least >= max_width).any():
        return groups
    # Each cluster takes its commonest value.
    is_apart = least[1:] - greatest[:-1] >= threshold
    order = np.lexsort((groups.counts, np.r_[0, np.cumsum(is_apart)]))
    values = least[order[np.flatnonzero(np.r_[is_apart, True])]]
    return merged._replace(least=values, greatest=values)


def is_limited_by_float_precision(groups: Groups) -> bool:
    """Return whether most neighbouring values are only a few floats apart."""
    gaps = groups.least[1:] - groups.greatest[:-1]
    close_count = np.count_nonzero(gaps <= 4 * math.ulp(groups.least[0]))
    return bool(gaps.size > 1 and 2 * close_count > gaps.size)
