"""Turn rows with latent values into the likelihood of a density on a grid."""

import math

import numpy as np
from numpy.typing import NDArray

from pmfield.core.grid import Grid
from pmfield.core.likelihood import build_quadrature
from pmfield.data import likelihood_kinds as kinds
from pmfield.data.latent_rows import LatentRows
from pmfield.data.selection import (
    apply_selection,
    average_selection,
    find_positive_range,
)
from pmfield.kernels.compile import Array
from pmfield.kernels.density.likelihood import Likelihood, Terms
from pmfield.validation import raise_if_count

# The beta prior on the fraction of rows that are at the null value. It leans towards
# the null, because data cannot tell it from tiny effects, and lfdr should err high.
NULL_PRIOR = 2.0, 1.0
# Of a group of similar rows, in standard errors, at 2000 rows. The error of merging is
# of fourth order in it, and falls as the sampling error does.
_GROUP_WIDTH = 0.75
_MIN_MERGED_COUNT = 60  # Fewer rows cost no more than their groups would.
_MAX_ROWS_TIMES_CELLS = 3 * 10**7  # The solver then needs about 2 GB.
_NULL_RADIUS = 6.0  # In standard errors. Within it, the distance to the null matters.


def build_latent_likelihoods(
    latent: LatentRows, grid: Grid, unit: float
) -> tuple[Likelihood, Likelihood | None, float]:
    """Return the likelihoods without and with the point mass, and a log constant."""
    latent = latent.select_used()
    kind, counts, log_constant = merge_rows(latent, grid)
    if counts.size * grid.cells > _MAX_ROWS_TIMES_CELLS:
        raise ValueError(
            f"{counts.size:,} rows on {grid.cells} cells are past the limit of "
            f"{_MAX_ROWS_TIMES_CELLS:,} entries. Merge equal rows, and pass counts."
        )
    weights, detection = compute_row_weights(kind, latent, grid)
    span_count, size = grid.cells - 1, counts.sum()
    has_none = ~weights[:, :span_count].any(axis=1)
    fault = "have no likelihood within the grid, where selection is positive"
    raise_if_count(counts[has_none].sum(), size, "rows", fault)
    # With every weight at most 1, nothing overflows in any unit.
    maxima = weights.max(axis=1)
    weights /= maxima[:, None]
    log_constant += counts @ np.log(maxima) - size * np.log(detection.max())
    detection /= detection.max()

    def build(weights: Array, counts: Array) -> Likelihood:
        truncated = np.array([counts.sum()] if latent.selection else [])
        selected = detection[None, : weights.shape[1]][: truncated.size]
        rows, truncations = (
            Terms(np.empty(0), np.empty(0), np.ascontiguousarray(matrix), amounts)
            for matrix, amounts in ((weights, counts), (selected, truncated))
        )
        quadrature = build_quadrature(grid, unit)
        return Likelihood(quadrature, np.zeros(grid.cells), rows, truncations)

    plain = build(weights[:, :span_count], counts.copy())
    if latent.null is None or not detection[-1]:
        return plain, None, float(log_constant)
    # The prior is so many rows that are known to be null, and known not to be.
    is_null = np.arange(span_count + 1) == span_count
    weights = np.vstack([weights, detection * is_null, detection * ~is_null])
    return plain, build(weights, np.r_[counts, NULL_PRIOR]), float(log_constant)


def compute_row_weights(
    kind: kinds.Kind, latent: LatentRows, grid: Grid
) -> tuple[Array, Array]:
    """Return the likelihood of each row, and of detection, given each span.

    A last column is for the null value, and is 0 if there is none.
    """
    knots = grid.knots.copy()  # The outer spans also stand for the margins to a bound.
    knots[[0, -1]] = np.where(grid.tails, knots[[0, -1]], grid.support[:2])
    edges, spans = knots, np.diff(knots)
    if latent.selection and latent.selection.depends_on == "data":
        # Within a span too, a value that is never detected explains no row.
        edges = knots.clip(*find_positive_range(latent.selection))
    weights = _sharpen(kind.integrate(edges), spans)
    at_null = np.zeros(len(weights))
    if latent.null is not None:
        at_null = kinds.evaluate_at(kind, latent.null)
    weights = np.column_stack([weights, at_null])
    if latent.selection is None:
        return weights, np.ones(knots.size)
    detection = average_selection(latent.selection, knots, latent.null)
    detection[:-1] = _sharpen(detection[None, :-1] * spans, spans)[0]
    return apply_selection(latent.selection, weights, detection), detection


def _sharpen(integrals: Array, spans: Array) -> Array:
    """Return the spans' averages, with Sheppard's correction for the density's slope.

    Plain averages would add a variance of span² / 6 to each row. Moving likelihood
    uphill between neighbours undoes that, and keeps its total and its sign.
    """
    averages = integrals / spans
    flows = np.diff(averages) * (spans[1:] / (spans[1:] + spans[:-1]) * spans[:-1] / 6)
    flows = flows.clip(-integrals[:, 1:] / 3, integrals[:, :-1] / 3)
    averages[:, :-1] -= flows / spans[:-1]
    averages[:, 1:] += flows / spans[1:]
    return averages


def merge_rows(latent: LatentRows, grid: Grid) -> tuple[kinds.Kind, Array, float]:
    """Replace each group of similar rows by two, with its mean and its variance.

    Returns the new rows, their counts, and the change of the log likelihood to undo.
    Samples and tables have no parameters to average, and stay as they are.
    """
    kind, counts = latent.likelihoods.kind, latent.counts
    if counts.size < _MIN_MERGED_COUNT or isinstance(kind, kinds.Samples | kinds.Table):
        return kind, counts, 0.0
    x, errors = kind.estimate_values()
    # The log likelihood is linear in the precision, and in its product with x. Along
    # `axis`, the standard error is one over the root of the precision.
    origin, unit = grid.knots[[0, -1]].mean(), np.ptp(grid.knots)
    match kind:
        case kinds.Binomial():
            precisions, axis = kind.trials + 1e-100, np.arcsin(2 * x - 1)
        case kinds.Poisson():
            precisions, axis = kind.exposures, 2 * np.sqrt(x)
        case _:
            precisions, axis = (unit / errors) ** 2, (x - origin) / unit
    groups = _group_rows(latent, grid, precisions, axis)
    weights = counts * precisions
    totals, weight_sums = np.bincount(groups, counts), np.bincount(groups, weights)
    means = np.bincount(groups, weights * x) / weight_sums
    deviations = (x - means[groups]) / unit
    sds = unit * np.sqrt(np.bincount(groups, weights * deviations**2) / weight_sums)
    is_split = sds > 1e-9 * unit
    index = np.r_[np.arange(totals.size), np.flatnonzero(is_split)]
    if index.size >= counts.size:
        return kind, counts, 0.0
    x = np.r_[means - sds, (means + sds)[is_split]]
    precisions = (weight_sums / totals)[index]
    merged: kinds.Kind
    match kind:
        case kinds.Binomial():
            merged = kinds.Binomial(x.clip(0, 1) * precisions, precisions)
        case kinds.Poisson():
            merged = kinds.Poisson(x.clip(0) * precisions, precisions)
        case _:
            errors = unit / np.sqrt(precisions)
            merged = kind._replace(estimates=x, standard_errors=errors)
    merged_counts = (totals / (1 + is_split))[index]
    return merged, merged_counts, _estimate_merging_loss(latent, merged, merged_counts)


def _group_rows(
    latent: LatentRows, grid: Grid, precisions: Array, axis: Array
) -> NDArray[np.intp]:
    """Return each row's group, by its precision and its position along `axis`."""
    x, errors = latent.likelihoods.estimate_values()
    width = _GROUP_WIDTH * (2000 / max(latent.counts.sum(), 2000)) ** 0.125
    if isinstance(latent.likelihoods.kind, kinds.LocationScale):
        width /= 2  # Its shape may have corners.
    class_width, typical = 0.7 * width, np.median(precisions)
    classes = np.round(np.log(precisions / typical) / class_width)
    positions = np.round(
        axis * np.sqrt(typical * np.exp(classes * class_width)) / width
    )
    # Of a row that is much narrower than its span, the grid sees only that span.
    spans = np.searchsorted(grid.knots[1:-1], x)
    relative_errors = errors / np.diff(grid.knots)[spans]
    is_narrow = relative_errors < width / 2
    if latent.null is not None:
        is_narrow &= np.abs(x - latent.null) > _NULL_RADIUS * errors
    narrow_classes = 0.5 + np.round(np.log2(relative_errors.clip(1 / 64)))
    # Complex numbers sort by pair, several times faster than rows of an array.
    keys = np.where(is_narrow, narrow_classes + 1j * spans, classes + 1j * positions)
    return np.unique_inverse(keys).inverse_indices


def _estimate_merging_loss(
    latent: LatentRows, merged: kinds.Kind, merged_counts: Array
) -> float:
    """Return the log likelihood that merging lost, for a nearly normal population."""
    estimates, errors = latent.likelihoods.estimate_values()
    lower, center, upper = np.quantile(estimates, [0.16, 0.5, 0.84])
    unit = float(np.median(errors))
    sd = math.sqrt(max(((upper - lower) / 2 / unit) ** 2 - 1, 0.0)) * unit

    def sum_logs(kind: kinds.Kind, counts: Array) -> float:
        estimates, errors = kind.estimate_values()
        areas = kind.integrate(np.array([-np.inf, np.inf]))[:, 0]
        scales = np.hypot(errors, sd)
        # Student's tails keep outliers from dominating the sum.
        log_shapes = -15.5 * np.log1p(((estimates - center) / scales) ** 2 / 30)
        return float(counts @ (np.log(areas / scales) + log_shapes))

    kind = latent.likelihoods.kind
    return sum_logs(kind, latent.counts) - sum_logs(merged, merged_counts)
