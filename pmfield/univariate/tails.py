"""Let the outermost points say how each open tail goes on.

A model's tail is set mostly by the bulk of the data, and real tails are often heavier
than that suggests, end abruptly or have a step. So the likelihood weighs those too.
"""

import math
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from pmfield.data.observations import Observations, TieModel
from pmfield.kernels.compile import Array
from pmfield.kernels.density.averages import compute_log_mean
from pmfield.kernels.density.tail_models import fit_tail, set_pareto_tail
from pmfield.univariate.posterior import FieldPosterior

# Prior odds against the fitted tail, set on real populations. A step's are per nat
# of the field's Occam term, as a base that needed a field extrapolates worse.
_PARETO_ODDS, _STEP_ODDS = 0.01, 0.15
# Each repeat of the extreme value adds this to a cut-off's odds, as it suggests a cap.
_CAP_ODDS = 0.5
_MAX_PARETO_HALF_WIDTH = 1.5  # Of its band, in e-folds.


class TailModels(NamedTuple):
    """The calibrated posterior of one tail."""

    tilts: Array  # (J, G): what each model adds to the log of the estimate.
    weights: Array  # (J,)
    pareto_indices: Array  # (J,): 0 for any model but the Pareto tail.
    direction: float  # 1 for the upper tail, and -1 for the lower.

    def compute_quantiles(self, tail_probability: float) -> Array:
        """Return the lower and upper quantile of the tilt at each centre, as (2, G)."""
        levels = [tail_probability, 1 - tail_probability]
        order = self.tilts.argsort(axis=0)
        cumulative = self.weights[order[:-1]].cumsum(axis=0)
        ranks = np.array([(cumulative < level).sum(axis=0) for level in levels])
        return np.take_along_axis(self.tilts, np.take_along_axis(order, ranks, 0), 0)


def fit_tail_models(
    posterior: FieldPosterior, observations: Observations, tie_model: TieModel
) -> tuple[Array | float, tuple[TailModels, ...]]:
    """Return the mean tilt of the estimate, and the models of each tail for the draws.

    Only open tails that the data show sharply have any.
    """
    grid, average = posterior.grid, posterior.average
    if not (posterior.uses_default_models and any(grid.tails.tolist())):
        return 0.0, ()
    if not observations.all_exact and observations.rows.noise.any():
        return 0.0, ()
    occam = max(
        float(average.weights @ posterior.components.occam_terms[average.indices]), 1e-9
    )
    # Tied values come from real records, whose limits and codes also leave small steps.
    small_step_odds = _STEP_ODDS * occam * _compute_tied_fraction(tie_model)
    mean_tilt: Array | float = 0.0
    tails = []
    for scale, limit in zip(grid.tails.tolist(), observations.identified, strict=True):
        if not (scale and math.isinf(limit)):
            continue
        direction = math.copysign(1, limit)
        repeat_count = _count_extreme_repeats(tie_model, -1 if direction > 0 else 0)
        cut_off_odds = _STEP_ODDS * occam + _CAP_ODDS * repeat_count
        tilt, tilts, weights, pareto_indices = fit_tail(
            posterior.solver.likelihood,
            posterior.quadrature,
            posterior.design_effects is not None,
            _orient_centers(posterior, direction),
            posterior.mean_log_density,
            posterior.size,
            (cut_off_odds, small_step_odds, small_step_odds),
            (_PARETO_ODDS, _PARETO_ODDS * posterior.calibration.heavy_tail_factor),
        )
        mean_tilt += tilt
        tails.append(TailModels(tilts, weights, pareto_indices, direction))
    return mean_tilt, tuple(tails)


def apply_tail_models(
    log_densities: Array,
    posterior: FieldPosterior,
    tails: tuple[TailModels, ...],
    rng: np.random.Generator,
) -> None:
    """Give each row of `log_densities` one random model of each tail, in place."""
    quadrature = posterior.quadrature
    for tail in tails:
        models = rng.choice(tail.weights.size, len(log_densities), p=tail.weights)
        indices = tail.pareto_indices[models]
        log_densities[indices == 0] += tail.tilts[models[indices == 0]]
        # A Pareto tail starts from each draw's own threshold, not from the estimate's.
        outward = _orient_centers(posterior, tail.direction)
        for row in np.flatnonzero(indices):
            set_pareto_tail(
                quadrature, outward, log_densities[row], posterior.size, indices[row]
            )
    posterior.normalise(log_densities)


def widen_band(
    log_band: Array,
    center: Array,
    tails: tuple[TailModels, ...],
    tail_probability: float,
) -> Array:
    """Add the tail models to a (2, G) band around the log density `center`."""
    signs = np.array([[-1], [1]])
    half_widths = np.maximum(signs * (log_band - center), 0.0)
    invert_cdf, pareto_bands = NormalDist().inv_cdf, []
    for tail in tails:
        is_pareto = tail.pareto_indices > 0
        weight = float(tail.weights @ is_pareto)
        if weight > tail_probability:
            # That tail replaces a draw's, so its spread is that near the threshold.
            score = invert_cdf(tail_probability / weight) / invert_cdf(tail_probability)
            spreads = score * np.minimum(half_widths, _MAX_PARETO_HALF_WIDTH)
            pareto_bands.append(center + tail.tilts[is_pareto][0] + signs * spreads)
        if is_pareto.all():
            continue
        tail = tail._replace(
            tilts=tail.tilts[~is_pareto],
            weights=tail.weights[~is_pareto] / (1 - weight),
        )
        mean = compute_log_mean(tail.tilts, tail.weights)
        wider = np.hypot(half_widths, tail.compute_quantiles(tail_probability) - mean)
        log_band = log_band + mean + signs * (wider - half_widths)
        half_widths = wider
    lower, upper = np.transpose([log_band, *pareto_bands], (1, 0, 2))
    return np.array([lower.min(axis=0), upper.max(axis=0)])


def _compute_tied_fraction(tie_model: TieModel) -> float:
    if not (counts := tie_model.weighted_counts).size:
        return 0.0
    is_tied = counts > 1.5
    return float(counts[is_tied] @ tie_model.is_single_value[is_tied] / counts.sum())


def _count_extreme_repeats(tie_model: TieModel, index: int) -> float:
    if not (tie_model.values.size and tie_model.is_single_value[index]):
        return 0.0
    return max(float(tie_model.weighted_counts[index]) - 1, 0.0)


def _orient_centers(posterior: FieldPosterior, direction: float) -> Array:
    return direction / posterior.unit * (posterior.grid.knots - posterior.extent[0])
