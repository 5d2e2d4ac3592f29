"""The horizontal axis of a plot along one covariate."""

from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes

from pmfield.kernels.compile import Array
from pmfield.plotting.axes import label_value_axis
from pmfield.plotting.plot_data import spans_decades
from pmfield.regression import grids
from pmfield.regression.contents import Contents
from pmfield.regression.covariates import Covariate
from pmfield.regression.plots.layout import label_levels

_MAX_LEVELS = 30  # Of more levels, the most frequent are shown.
# An outlier lies beyond the central values by more than this fraction of their range.
_OUTER_FRACTION, _MAX_EXTENSION = 0.01, 0.6


class CovariateAxis(NamedTuple):
    """A factor's levels are at 0, 1, ..., and any other value is its own position."""

    covariate: Covariate
    covariate_index: int
    ends: Array
    log: bool
    values: Array  # The levels that are shown, or a sample of the values in view.

    def list_values(self, count: int) -> Array:
        """Return the levels, or points that are denser where the data are."""
        if self.covariate.levels:
            return self.values
        values = np.r_[self.ends, self.values]
        points = grids.compute_spread_points(
            np.log(values) if self.log else values, count
        )
        return np.exp(points).clip(*self.ends) if self.log else points

    def locate(self, values: Array) -> Array:
        """Return the positions of encoded values. A level that is not shown has NaN."""
        if self.covariate.levels:
            positions = np.full(len(self.covariate.levels), np.nan)
            positions[self.values.astype(int)] = np.arange(self.values.size)
            return positions[values.astype(int)]
        start, period = self.ends[0], self.covariate.column.period
        return start + (values - start) % period if period else values

    def dodge(self, positions: Array, index: int, count: int) -> Array:
        """Move positions within a level's span into one of its `count` equal parts."""
        if not self.covariate.levels:
            return positions
        centers = positions.round()
        return (
            centers + (positions - centers + 0.85 * (index - (count - 1) / 2)) / count
        )

    def label(self, ax: Axes) -> None:
        covariate = self.covariate
        if not covariate.levels:
            label_value_axis(ax.xaxis, covariate.name, covariate.time_encoding)
            return
        title, level_count = covariate.name, len(covariate.levels)
        if self.values.size < level_count:
            title += f" ({self.values.size} of {level_count:,})"
        label_levels(ax.xaxis, [covariate.levels[int(k)] for k in self.values], title)


def create_covariate_axis(
    contents: Contents, index: int, limits: Any = None, log: bool | None = None
) -> CovariateAxis:
    covariate = contents.covariates.items[index]
    if covariate.levels:
        levels = grids.list_values(contents, index, _MAX_LEVELS)
        ends = np.array([-0.5, levels.size - 0.5])
        return CovariateAxis(covariate, index, ends, False, levels)
    values = grids.sample_covariate(contents, index)
    ends = np.array(covariate.column[:2])
    if limits is not None:
        ends = np.sort(covariate.encode(list(limits)))
        if ends.shape != (2,) or not 0 < np.ptp(ends) < np.inf:
            raise ValueError(
                f"tlim must be two different finite values, not {limits!r}."
            )
    elif covariate.column.period:
        ends = grids.find_cycle(contents, index)
    if log is None:
        is_plain = (
            covariate.time_encoding.kind != "date" and not covariate.column.period
        )
        log = is_plain and ends[0] > 0 and spans_decades(values)
    if log and ends[0] <= 0:
        raise ValueError(
            f"A log axis needs positive values of {covariate.name!r}, not {ends[0]:g}. "
            "Pass tlim, or log=(False, True)."
        )
    if limits is None and not (log or covariate.column.period):
        inliers = find_inlier_range(values)
        ends = inliers if np.ptp(inliers) else ends
    axis = CovariateAxis(covariate, index, ends, bool(log), values)
    values = axis.locate(values)
    return axis._replace(values=values[(values >= ends[0]) & (values <= ends[1])])


def find_inlier_range(values: Array, required: Array | None = None) -> Array:
    """Return the range of the `values` that are not outliers, and of `required`."""
    points = np.empty(0) if required is None else required
    if values.size:
        low = np.quantile(values, _OUTER_FRACTION, method="higher")
        high = np.quantile(values, 1 - _OUTER_FRACTION, method="lower")
        margin = _MAX_EXTENSION * abs(high - low)
        is_inlier = (values >= min(low, high) - margin) & (
            values <= max(low, high) + margin
        )
        points = np.r_[points, values[is_inlier]]
    return np.array([points.min(), points.max()])
