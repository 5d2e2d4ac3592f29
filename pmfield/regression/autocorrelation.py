"""The autocorrelation time of a response, less its dependence on the covariates."""

import numpy as np
from scipy.stats import rankdata

from pmfield.data.effective_size import (
    compute_residual_autocorrelation_time,
    compute_within_group_autocorrelation_time,
)
from pmfield.data.table import ObservationTable
from pmfield.kernels.compile import Array
from pmfield.regression.rows import Column

_CURVE_DEGREE = 6
_BACKFITTING_SWEEPS = 5


def estimate_autocorrelation_time(
    table: ObservationTable, x: Array, columns: list[Column]
) -> float:
    """`x` has the covariates of the used rows of `table`."""
    if not table.chain_count:
        return 1.0
    phases = [
        v % c.period if c.period else v for v, c in zip(x.T, columns, strict=True)
    ]
    if len(columns) > 1:
        y = table.select_used(table.responses[0].representative_values)
        trend = _fit_additive_trend(rankdata(y), phases, columns)
        return compute_residual_autocorrelation_time(table, trend)
    if columns[0].level_count:
        return compute_within_group_autocorrelation_time(table, x[:, 0].astype(int))
    return compute_residual_autocorrelation_time(table, phases[0])


def _fit_additive_trend(
    y: Array, covariates: list[Array], columns: list[Column]
) -> Array:
    """Fit a polynomial in the ranks of each smooth covariate, and a mean per level."""
    keys = [
        values.astype(int) if column.level_count else rankdata(values)
        for values, column in zip(covariates, columns, strict=True)
    ]
    residuals = y - y.mean()
    for _ in range(_BACKFITTING_SWEEPS):
        for key, column in zip(keys, columns, strict=True):
            if column.level_count:
                residuals -= (np.bincount(key, residuals) / np.bincount(key))[key]
            else:
                basis = np.polynomial.legendre.legvander(
                    2 * key / y.size - 1, _CURVE_DEGREE
                )
                residuals -= basis @ np.linalg.lstsq(basis, residuals)[0]
    return y - residuals
