"""The fit of one column, and the axis, margin and cells that follow from it."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from pmfield.bivariate.axes import Axis, create_axis
from pmfield.bivariate.dequantizer import (
    Dequantizer,
    compute_recorded_cells,
    create_dequantizer,
)
from pmfield.bivariate.margin import Margin
from pmfield.bivariate.table import Chunk
from pmfield.core.atoms import find_nearest
from pmfield.core.density import Density
from pmfield.data.effective_size import compute_table_kish_size
from pmfield.data.likelihood_rows import build_observations
from pmfield.data.observations import TieModel
from pmfield.data.table import ObservationTable
from pmfield.kernels.compile import Array
from pmfield.results.fit import Fit
from pmfield.univariate.assembly import build_contents
from pmfield.univariate.catalogue import Settings
from pmfield.univariate.posterior import FieldPosterior

_DRAW_COUNT = 200
# Lighter point masses are treated as narrow cells of the standardised column.
_MIN_ATOM_FRACTION = 0.01
# A value this many times as far out as the next is a gross outlier. Even in a Cauchy
# sample, only one column in this many has one.
_OUTLIER_RATIO = 50
_MAX_STANDARDIZED_VALUE = 1e6  # Beyond it, moments in the plane lose their digits.
_MIN_CELL_MASS = 0.02  # A lighter cell is too narrow to differ from a continuum.
_MIN_PEAK_MASS = 0.08  # In `pdf`, a lighter point mass is spread among its neighbours.
_MAX_PEAK_COUNT = 40  # Of those that get knots of their own.
_PEAK_KNOTS = np.r_[np.linspace(-1, 1, 9), -1.001, -0.999, 0.999, 1.001]  # In radii.


class Column(NamedTuple):
    fit: Fit
    axis: Axis
    margin: Margin
    dequantizer: Dequantizer
    log_occam: float  # The margin's log evidence less its log likelihood.


def fit_column(
    table: ObservationTable, index: int, subsample: Chunk, size: float, ties: str
) -> Column:
    """Fit one response of `table`, whose effective sample size is `size`."""
    response = table.responses[index]
    support = response.support
    observations, tie_model = build_observations(table.select_response(index), ties)
    design_effect = max(tie_model.design_effect, compute_table_kish_size(table) / size)
    tie_model = tie_model._replace(design_effect=design_effect)
    contents = build_contents(
        observations, tie_model, support, Settings(), None, response.time_encoding
    )
    fit = Fit(contents._replace(name=response.name))

    x = subsample.points[index]
    has_atoms = contents.tie_model.atom_probabilities.sum() >= _MIN_ATOM_FRACTION
    curve = _extract_curve(fit)
    # Distinct values give a scale that neither point masses nor fill values affect.
    values = np.unique(x)
    quartiles = values[np.arange(1, 4) * (values.size - 1) // 4]
    scale = float(np.ptp(quartiles) or np.ptp(values))
    is_rank_based = has_atoms or _has_outliers((values - quartiles[1]) / scale)
    density = _add_peaks(curve, contents.tie_model) if has_atoms else curve
    axis = create_axis(density, support, size, scale if is_rank_based else 0.0)
    has_ties = tie_model.values.size > 0
    if is_rank_based or fit.quantizer is not None or fit.atoms.values.size:
        axis = replace(axis, is_rank_based=bool(is_rank_based), column=fit)
        axis = replace(axis, cdf_offset=_find_cdf_offset(axis, fit))

    dequantizer = Dequantizer(axis, size)
    if has_ties:
        dequantizer = create_dequantizer(
            axis, x, subsample.counts, subsample.masses, size, ties
        )
    margin = Margin(
        axis.latent_density,
        partial(_draw_log_ratios, fit, axis),
        axis.is_rank_based,
        _find_heavy_cells(axis, values),
    )
    log_occam = 0.0 if is_rank_based else _compute_log_occam(fit, curve)
    return Column(fit, axis, margin, dequantizer, log_occam)


def _extract_curve(fit: Density) -> Density:
    """Return a fit's curve, with an area of 1 and without its atoms."""
    return Density(fit.knots, fit.logs, fit.tails, fit.periodic)


def _has_outliers(z: Array) -> bool:
    distances = np.abs(z)
    distances = np.r_[2.0, np.sort(distances[distances > 2])]
    has_gap = (distances[1:] > _OUTLIER_RATIO * distances[:-1]).any()
    return bool(has_gap or distances[-1] > _MAX_STANDARDIZED_VALUE)


def _find_cdf_offset(axis: Axis, fit: Fit) -> float:
    if not axis.support.periodic:
        return 0.0
    if not axis.density.periodic:
        return float(fit.cdf(axis.start))
    if axis.is_rank_based:
        return 0.0
    # The cell of a value at the wrap point lies on both sides of it.
    quantiles = (np.arange(1000) + 0.5) / 1000
    x = axis.unstandardize(axis.density.ppf(quantiles))
    return float(np.mean(fit.cdf(x) - quantiles))


def _find_heavy_cells(axis: Axis, values: Array) -> Array:
    """Return the quantile ranges (2, K) of the `values` that are recorded often."""
    if axis.column is None:
        return np.empty((2, 0))
    quantiles, masses = compute_recorded_cells(axis, values)
    is_heavy = masses >= _MIN_CELL_MASS
    quantiles, index = np.unique(axis.wrap(quantiles[is_heavy]), return_index=True)
    edges = quantiles[:, None] + masses[is_heavy][index, None] * [-0.5, 0.5]
    edges = np.maximum.accumulate(edges.ravel().clip(0, 1).round(10))
    return edges.reshape(-1, 2).T


def _compute_log_occam(fit: Fit, curve: Density) -> float:
    posterior, observations = fit.contents.posterior, fit.contents.observations
    assert isinstance(posterior, FieldPosterior)
    exact, rounded = observations.exact, observations.measured
    log_likelihood = exact.counts @ curve.logpdf((exact.lower + exact.upper) / 2)
    masses = np.maximum(curve.mass_between(rounded.lower, rounded.upper), 1e-300)
    log_likelihood += rounded.counts @ np.log(masses) - rounded.sum_log_widths()
    return min(posterior.log_evidence - float(log_likelihood), 0.0)


def _draw_log_ratios(fit: Fit, axis: Axis) -> Array:
    """Return draws of the log of the latent margin over its estimate, at its knots."""
    knots = axis.latent_density.knots
    if axis.is_rank_based:
        x = axis.from_recorded_quantiles(axis.latent_density.cdf(knots))
    else:
        x = axis.unstandardize(knots)
    draws = fit.draws(_DRAW_COUNT, 0)
    curves = np.array([_extract_curve(draw).logpdf(x) for draw in draws])
    estimate = _extract_curve(fit).logpdf(x)  # -inf at a value beyond the curve.
    log_ratios = np.subtract(
        curves, estimate, out=np.zeros_like(curves), where=np.isfinite(estimate)
    )
    if axis.is_rank_based and fit.atoms.values.size:
        log_ratios += np.log((draws.areas + 1e-300) / (draws.areas.mean() + 1e-300))[
            :, None
        ]
        index, is_atom = find_nearest(fit.atoms.values, x)
        ratios = draws.atoms.masses[:, index] / fit.atoms.masses[index]
        log_ratios = np.where(is_atom, np.log(ratios + 1e-300), log_ratios)
    return log_ratios


def _add_peaks(curve: Density, tie_model: TieModel) -> Density:
    """Return a continuous law in which each point mass is a narrow peak."""
    atoms = np.flatnonzero(tie_model.atom_probabilities)
    values, masses = tie_model.values[atoms], tie_model.atom_probabilities[atoms]
    radii = _choose_peak_radii(tie_model)[atoms]
    lower, upper = curve.support()
    heaviest = np.argsort(masses)[-_MAX_PEAK_COUNT:]
    extra = values[heaviest] + _PEAK_KNOTS[:, None] * radii[heaviest]
    if curve.periodic:
        extra = lower + (extra - lower) % (upper - lower)
    extra = extra.clip(lower, upper).ravel()
    # A peak may lie far out in a power-law tail, which then needs knots of its own.
    for end, scale, sign in zip(
        curve.knots[[0, -1]], curve.tails, (-1, 1), strict=True
    ):
        if (distance := (sign * (extra - end)).max()) > scale > 0:
            count = 2 + int(4 * np.log(distance / scale))
            extra = np.r_[extra, end + sign * np.geomspace(scale, distance, count)]
    knots = np.union1d(curve.knots, extra)
    tolerance = 1e-6 * min(radii.min(), np.ptp(curve.ppf([0.25, 0.75])))
    knots = knots[np.diff(knots, append=np.inf) > tolerance]
    distances = np.abs(knots - values[:, None])
    if curve.periodic:
        distances = np.minimum(distances, upper - lower - distances)
    slopes = np.where(masses < _MIN_PEAK_MASS, 1, 1000)  # Triangles, and rectangles.
    peaks = (slopes[:, None] * (1 - distances / radii[:, None])).clip(0, 1)
    peaks /= np.trapezoid(peaks, knots)[:, None] + 1e-300
    smooth = curve.logpdf(knots) + np.log(max(1 - masses.sum(), 1e-3))
    logs = np.logaddexp(smooth, np.log(masses @ peaks + 1e-300))
    return Density(knots, logs, curve.tails, curve.periodic)


def _choose_peak_radii(tie_model: TieModel) -> Array:
    """Return half the width of a peak at each recorded value.

    A heavy point mass keeps to its rounding cell, or to a small part of the range.
    Light ones overlap, so that many of them do not make a comb.
    """
    values = tie_model.values
    masses = tie_model.weighted_counts / tie_model.weighted_counts.sum()
    midranks = masses.cumsum() - masses / 2
    gaps = np.diff(values)
    nearest = np.minimum(np.r_[gaps, np.inf], np.r_[np.inf, gaps])
    min_radius = np.ptp(np.quantile(values, [0.1, 0.9])) / 100
    radii = np.minimum(nearest / 2, 10 * min_radius)
    radii = radii.clip(min=max(tie_model.finest_lattice[0] / 2, min_radius))
    radii = radii.clip(min=1e-9 * np.abs(values))  # A fill value has coarse floats.
    left = values - np.interp(midranks - _MIN_PEAK_MASS, midranks, values)
    right = np.interp(midranks + _MIN_PEAK_MASS, midranks, values) - values
    is_light = masses < _MIN_PEAK_MASS
    spreads = np.minimum(left, right).clip(max=100 * min_radius)
    return np.where(is_light, np.maximum(spreads, radii), radii)
