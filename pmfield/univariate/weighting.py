"""The uncertainty of weighted data, in each part of the range.

Weights w are scaled to sum to Kish's effective size, which is right on average. Near a
value x, a weighted count has a variance of d(x) times its mean, where the local design
effect d is Σw² / Σw over the rows there. Dividing the counts by d makes them Poisson
again, and they are then a sample of the density times the exposure 1 / d. The
likelihood of that sample gives each region its own precision and its own smoothing.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pmfield.core.draws import Draws
from pmfield.core.grid import Grid
from pmfield.data.table import ObservationTable
from pmfield.inference.solver import Model
from pmfield.kernels.compile import Array
from pmfield.kernels.density.likelihood import (
    TINY,
    Likelihood,
    Terms,
    compute_row_probabilities,
)
from pmfield.kernels.density.quadrature import Quadrature, normalise

_MAX_POINTS = 2000  # At which the design effect is tabulated.
_MATCHED_QUANTILES = np.linspace(0.025, 0.975, 20)


class DesignEffects(NamedTuple):
    """The local design effect at rising values, with a weighted mean of about 1."""

    values: Array
    effects: Array
    # At `_MATCHED_QUANTILES`: the factor that raises the sd of the draws' cdf to the
    # design's standard error. Formats 1 to 4 had one factor, in their `Calibration`.
    inflations: Array | None = None

    def evaluate(self, x: Array) -> Array:
        return np.interp(x, self.values, self.effects)


def estimate_design_effects(table: ObservationTable) -> DesignEffects | None:
    """Estimate d at each value from the 2 √n rows that are nearest in rank.

    Returns None if all the rows have the same weight.
    """
    if table.weights is None or not np.ptp(weights := table.select_used(table.weights)):
        return None
    (response,) = table.responses
    counts = 1.0 if table.counts is None else table.select_used(table.counts)
    values = table.select_used(response.representative_values).astype(float)
    values, row_indices = np.unique(response.support.wrap(values), return_inverse=True)
    row_counts, sums, squares = (
        np.bincount(row_indices, counts * weights**power) for power in range(3)
    )
    edges = np.r_[0, row_counts.cumsum()]
    chosen = np.unique(
        np.searchsorted(edges[1:-1], np.linspace(0, edges[-1], _MAX_POINTS))
    )
    half_width = min(np.sqrt(edges[-1]), edges[-1] / 2)
    centers = (edges[1:] + edges[:-1])[chosen] / 2
    window = centers.clip(half_width, edges[-1] - half_width) + half_width * np.array(
        [[-1], [1]]
    )
    local_sums, local_squares = (
        np.diff(np.interp(window, edges, np.r_[0, terms.cumsum()]), axis=0)[0]
        for terms in (sums, squares)
    )
    effects = local_squares / (local_sums + TINY) * sums.sum() / squares.sum()
    return DesignEffects(values[chosen], effects.clip(1e-6))


def apply_design_effects(
    design_effects: DesignEffects,
    likelihood: Likelihood,
    grid: Grid,
    log_density: Array,
) -> Likelihood:
    """Return the likelihood of the same rows, as a sample with the exposure 1 / d.

    Each count is multiplied by its mean exposure under the initial `log_density`. That
    keeps the estimating equations unbiased for wide, censored and noisy rows.
    """
    plain, knots = likelihood.quadrature, grid.knots
    midpoints = grid.support.wrap((knots[1:] + knots[:-1]) / 2)
    exposed = Quadrature(
        plain.flat / design_effects.evaluate(grid.support.wrap(grid.centers)),
        plain.spans / design_effects.evaluate(midpoints),
    )
    logs = np.maximum(log_density, log_density.max() - 300)
    masses, exposed_logs = normalise(plain, logs), logs.copy()
    exposed_masses = normalise(exposed, exposed_logs) * np.exp(
        logs[0] - exposed_logs[0]
    )
    counts = likelihood.counts * exposed_masses / masses
    if likelihood.rows is None:
        return Likelihood(exposed, counts)

    def scale_counts(terms: Terms) -> Terms:
        before, after = (
            compute_row_probabilities(q, terms, logs) for q in (plain, exposed)
        )
        return terms._replace(counts=terms.counts * after / before)

    rows, truncations = (
        scale_counts(likelihood.rows),
        scale_counts(likelihood.truncations),
    )
    # The same fraction of the sample must stay truncated.
    original_size = likelihood.counts.sum() + likelihood.rows.counts.sum()
    growth = (counts.sum() + rows.counts.sum()) / original_size
    expected_total = growth * likelihood.truncations.counts.sum()
    truncations.counts[:] *= expected_total / (truncations.counts.sum() + TINY)
    return Likelihood(exposed, counts, rows, truncations)


def free_exposure(design_effects: DesignEffects, model: Model, grid: Grid) -> Model:
    """Return the model with a free power of the exposure in its base.

    Its draws then take the relative masses of differently sampled regions from the
    weights alone, and not from the smoothness of the field between them.
    """
    score = np.log(design_effects.evaluate(grid.support.wrap(grid.centers)))
    precision = np.eye(len(model.precision) + 1)
    precision[:-1, :-1] = model.precision
    scores = np.vstack([model.scores.reshape(-1, grid.cells), score])
    return replace(model, scores=scores, precision=precision)


def add_inflations(
    design_effects: DesignEffects, draws: Draws, size: float
) -> DesignEffects:
    """Add the ratios of the cdf's design-based standard error to its sd in `draws`.

    They exceed 1 where the model lends one region the precision of another.
    """
    grid = draws.grid
    masses = draws.density * grid.widths
    masses /= masses.sum(axis=1, keepdims=True)
    cdfs = masses.cumsum(axis=1)
    indices = np.searchsorted(cdfs.mean(axis=0), _MATCHED_QUANTILES).clip(
        max=grid.cells - 2
    )
    effects = design_effects.evaluate(grid.support.wrap(grid.centers))
    is_below = np.arange(grid.cells) <= indices[:, None]
    residuals = is_below - cdfs[:, indices].mean(axis=0)[:, None]
    design_variances = residuals**2 @ (masses.mean(axis=0) * effects) / size
    ratios = np.sqrt(design_variances / cdfs[:, indices].var(axis=0))
    return design_effects._replace(inflations=ratios.clip(min=1))


def inflate_cdfs(logs: Array, mode: Array, widths: Array, inflations: Array) -> Array:
    """Multiply the deviation of each row's cdf from the mode's, F, by a factor r(F).

    To first order, that turns a deviation δ of the log density into r δ + r' ΔF.
    r is 1 in the far tails, where δ is too large for that.
    """
    from scipy.interpolate import PchipInterpolator

    cdf, cdfs = (_compute_cdfs(each, widths) for each in (mode, logs))
    factor = PchipInterpolator(np.r_[0, _MATCHED_QUANTILES, 1], np.r_[1, inflations, 1])
    return mode + factor(cdf) * (logs - mode) + factor(cdf, 1) * (cdfs - cdf)


def _compute_cdfs(logs: Array, widths: Array) -> Array:
    masses = np.exp(logs - logs.max(axis=-1, keepdims=True)) * widths
    return (masses.cumsum(axis=-1) - masses / 2) / masses.sum(axis=-1, keepdims=True)
