"""Describe rows as `Fit` keeps them, for its plots and its checks of extrapolation."""

import numpy as np

from pmfield.core.atoms import find_nearest
from pmfield.data.effective_size import scale_to_kish_size
from pmfield.data.latent_rows import LatentRows
from pmfield.data.likelihoods import Likelihoods
from pmfield.data.observations import Observations, Rows, TieModel, concatenate_rows
from pmfield.kernels.compile import Array
from pmfield.regression.rows import RowBlock


def compute_midpoints(rows: RowBlock) -> Array:
    """Return the middle of each row, or its only finite end, or NaN."""
    lower = np.where(np.isfinite(rows.lower), rows.lower, rows.upper)
    upper = np.where(np.isfinite(rows.upper), rows.upper, lower)
    return np.where(np.isfinite(lower), lower / 2 + upper / 2, np.nan)


def find_identified_range(rows: RowBlock) -> tuple[float, float]:
    """Return the range that truncation and censoring leave visible."""
    limits = np.array([rows.lower_limits.min(), rows.upper_limits.max()])
    intervals = Rows(rows.lower, rows.upper, rows.counts, rows.noise)
    lower, upper = np.clip(Observations(intervals=intervals).identified, *limits)
    return float(lower), float(upper)


def find_latent_rows(rows: RowBlock) -> LatentRows | None:
    """Return the rows' likelihoods, if they have those or all have plain noise."""
    likelihoods, limits = rows.likelihoods, [rows.lower_limits, rows.upper_limits]
    is_plain = np.array_equal(rows.lower, rows.upper) and np.isinf(limits).all()
    if not likelihoods and rows.noise.all() and is_plain:
        likelihoods = Likelihoods.from_normal(rows.lower, rows.noise)
    counts = scale_to_kish_size(rows.weights, rows.counts)
    return LatentRows(likelihoods, counts) if likelihoods and is_plain else None


def select_survivors(rows: RowBlock, given: float) -> RowBlock:
    """Return the rows that are known to exceed `given`, with that as their entry."""
    rows = rows.take(np.flatnonzero(rows.lower > given))
    return rows._replace(lower_limits=np.maximum(rows.lower_limits, given))


def build_observations(
    rows: RowBlock, size: float, tie_model: TieModel, point_masses: Array
) -> tuple[Observations, TieModel]:
    """Return the observations of the curve, and `tie_model` with the rows' values.

    The counts are scaled to a total of `size`, before the rows at the values
    `point_masses` are left out.
    """
    counts = rows.counts * rows.weights
    counts *= size / counts.sum()
    if rows.likelihoods:
        rows = rows._replace(noise=rows.likelihoods.estimate_values()[1])
    all_rows = Rows(rows.lower, rows.upper, counts, rows.noise)
    is_point = rows.lower == rows.upper
    is_exact = is_point & (rows.noise == 0)
    values, indices = np.unique_inverse(rows.lower[is_exact])
    totals = np.bincount(indices, counts[is_exact]).astype(float)
    lower, upper = tie_model.find_cells(values)
    cells = Rows(lower, upper, totals, np.zeros(values.size))
    if point_masses.size:
        cells = cells.take(~find_nearest(point_masses, values)[1])
    is_rounded = cells.lower < cells.upper
    limits = all_rows._replace(lower=rows.lower_limits, upper=rows.upper_limits)
    observations = Observations(
        cells.take(~is_rounded),
        concatenate_rows(cells.take(is_rounded), all_rows.take(is_point & ~is_exact)),
        all_rows.take(~is_point),
        limits.take(np.isfinite(limits.lower) | np.isfinite(limits.upper)),
    )
    if tie_model.cells.size:  # These have one entry for each value of the whole table.
        indices = find_nearest(tie_model.values, values)[0]
        values = tie_model.values
        totals = np.bincount(indices, totals, values.size).astype(float)
    elif not values.size:
        return observations, tie_model
    return observations, tie_model._replace(values=values, weighted_counts=totals)
