"""Which answers of a fit rest on a range that its data do not show."""

import numpy as np
from numpy.typing import ArrayLike

from pmfield.core.density import Density
from pmfield.kernels.compile import Array
from pmfield.univariate.contents import Contents

# An answer about the whole distribution tolerates this much unidentified probability.
_MAX_UNIDENTIFIED_MASS = 0.002


def find_identified_range(contents: Contents) -> tuple[float, float]:
    """Return the range that truncation and censoring leave visible."""
    stated = contents.tie_model.identified
    ends = stated if stated.size else contents.observations.identified
    lower, upper = np.clip(ends, *contents.curve.support())
    return float(lower), float(upper)


def has_unidentified_mass(contents: Contents, include_upper: bool = True) -> bool:
    curve, (lower, upper) = contents.curve, find_identified_range(contents)
    below = curve.cdf(lower) if lower > curve.support()[0] else 0.0
    above = curve.sf(upper) if include_upper else 0.0
    return contents.is_extrapolated or bool(below + above > _MAX_UNIDENTIFIED_MASS)


def has_unidentified_end(
    contents: Contents, lower: ArrayLike | None, upper: ArrayLike | None
) -> bool:
    """Whether a range, with None for an open end, leaves the identified range."""
    ends = (-np.inf if lower is None else lower), (np.inf if upper is None else upper)
    start, stop = (np.clip(end, *contents.curve.support()) for end in ends)
    first, last = find_identified_range(contents)
    return bool(np.any(start < first) or np.any(stop > last))


def has_unidentified_points(contents: Contents, *arrays: Array | float) -> bool:
    x = np.concatenate([np.ravel(array) for array in arrays])
    lower_bound, upper_bound = contents.curve.support()
    x = x[(x > lower_bound) & (x < upper_bound)]
    lower, upper = find_identified_range(contents)
    return contents.is_extrapolated or bool(((x < lower) | (x > upper)).any())


def has_quantile_beyond_sample(contents: Contents, density: Density, q: Array) -> bool:
    """Whether any q lies beyond the sample's extreme on an unbounded side."""
    if not _has_sample(contents):
        return False
    extreme_level = 1 / (contents.size + 1)
    lower_bound, upper_bound = _get_recordable_range(density)
    is_beyond = (q < extreme_level) & np.isinf(lower_bound)
    is_beyond |= (q > 1 - extreme_level) & np.isinf(upper_bound)
    return bool((density.atoms.mass_at(density.ppf(q[is_beyond])) == 0).any())


def has_range_beyond_sample(
    contents: Contents, density: Density, lower: Array, upper: Array | float
) -> bool:
    """Whether any range (lower, upper] is possible, but lies wholly beyond the data."""
    if not _has_sample(contents):
        return False
    least, greatest = _find_sample_range(contents)
    lower_bound, upper_bound = _get_recordable_range(density)
    is_above = (lower >= greatest) & (lower < upper_bound)
    is_below = (upper < least) & (upper >= lower_bound) & (upper > density.support()[0])
    return bool((is_above | is_below).any())


def _has_sample(contents: Contents) -> bool:
    has_rows = contents.has_full_sample and bool(
        contents.observations.size or contents.digest
    )
    return has_rows and not contents.curve.periodic


def _get_recordable_range(density: Density) -> tuple[float, float]:
    if density.quantizer is None:
        return density.support()
    return density.quantizer.minimum, density.quantizer.maximum


def _find_sample_range(contents: Contents) -> tuple[float, float]:
    if contents.digest:  # The expected range stands in for the rows.
        lower, upper = contents.curve.interval(1 - 2 / (contents.size + 1))
        return float(lower), float(upper)
    exact, measured, intervals, _ = contents.observations
    centers = (measured.lower + measured.upper) / 2
    if contents.tie_model.weighted_counts.size:
        centers = contents.tie_model.values
    # An interval's value may lie anywhere in it, so its upper end is within the range.
    upper_ends = np.nextafter(intervals.upper, -np.inf)
    values = np.r_[exact.lower, exact.upper, centers, intervals.lower, upper_ends]
    values = np.r_[values, contents.curve.atoms.values]
    return float(values.min()), float(values.max())
