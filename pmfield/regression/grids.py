"""Choose values of the covariates that represent the data, for plots and exports."""

import numpy as np

from pmfield.kernels.compile import Array
from pmfield.regression.contents import Contents
from pmfield.regression.rows import choose_sample


def get_typical_row(contents: Contents) -> Array:
    return np.array([covariate.typical for covariate in contents.covariates.items])


def choose_default_covariate(contents: Contents, excluded: int | None = None) -> int:
    """Return the index of the first smooth covariate or, if there is none, a factor."""
    items = contents.covariates.items
    return min(range(len(items)), key=lambda k: (k == excluded, bool(items[k].levels)))


def sample_covariate(contents: Contents, index: int) -> Array:
    """Return a covariate's values in the data or, without rows, evenly spaced ones."""
    if contents.rows is not None:
        return contents.rows.x[choose_sample(len(contents.rows.x)), index]
    lower, upper, _, level_count = contents.covariates.items[index].column
    return np.linspace(lower, upper, level_count or 101)


def find_cycle(contents: Contents, index: int) -> Array:
    """Return the ends of the period of a covariate that is shown."""
    covariate = contents.covariates.items[index]
    lower, upper, period, _ = covariate.column
    start = lower if covariate.time_encoding.is_temporal else lower // period * period
    if upper > start + period and upper - lower <= period:
        start = lower  # The data are one cycle, such as from -180 to 180.
    return np.array([start, start + period])


def list_values(
    contents: Contents, index: int, count: int, margin: float = 0.02
) -> Array:
    """Return up to `count` values of a covariate: frequent levels, or quantiles."""
    covariate, values = (
        contents.covariates.items[index],
        sample_covariate(contents, index),
    )
    if covariate.levels:
        frequencies = np.bincount(values.astype(int), minlength=len(covariate.levels))
        return np.sort(np.argsort(-frequencies, kind="stable")[:count]).astype(float)
    if covariate.column.period:
        start, end = find_cycle(contents, index)
        return np.linspace(start, end, count, endpoint=False)
    levels = np.linspace(margin, 1 - margin, count)
    quantiles = np.unique(np.quantile(values, levels, method="nearest"))
    return quantiles if quantiles.size > 1 else np.array(covariate.column[:2])


def vary_covariate(row: Array, index: int, values: Array) -> Array:
    """Return a copy of `row` for each of the `values` of one covariate."""
    x = np.tile(row, (values.size, 1))
    x[:, index] = values
    return x


def list_default_rows(contents: Contents, count: int) -> Array:
    index = choose_default_covariate(contents)
    values = list_values(contents, index, count)
    return vary_covariate(get_typical_row(contents), index, values)


def compute_spread_points(sample: Array, count: int) -> Array:
    """Return points halfway between equal steps and quantiles of `sample`."""
    values, counts = np.unique_counts(sample)
    ranks = np.cumsum(counts) - counts / 2
    positions = (values - values[0]) / np.ptp(values) + (ranks - ranks[0]) / np.ptp(
        ranks
    )
    return np.interp(np.linspace(0, 2, count), positions, values)
