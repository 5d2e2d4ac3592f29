"""Alternatives to a fitted tail: a generalised Pareto tail, steps and contamination.

`outward` holds the centres of the grid, negated for a lower tail, so that it increases
towards the tail in question.
"""

import numpy as np
from numpy.typing import NDArray

from pmfield.kernels.compile import Array, inlined, kernel, short_kernel
from pmfield.kernels.density.averages import (
    MIN_RELATIVE_WEIGHT,
    compute_log_mean,
    select_weights,
)
from pmfield.kernels.density.curve import TAIL_POWER
from pmfield.kernels.density.likelihood import Likelihood, compute_log_likelihood
from pmfield.kernels.density.quadrature import Quadrature, normalise
from pmfield.kernels.vector import assign

# The Pareto tail starts where this multiple of √N observations is left.
_THRESHOLD_FACTOR = 1.3
# Its index exceeds the fitted one by this many standard errors, (1 + index) / √count.
_INDEX_SCORE, _MIN_INDEX = 2.0, 0.05
# It turns exponential at a return period of this many observations more than the
# sample has, so that the moments of a draw do not rest on values far beyond it.
_TAPER_RETURN_PERIOD = 300.0
# A step adds one of these to the log density beyond some point. The first is a cut-off.
_STEP_HEIGHTS = -5.0, -1.5, 1.5
_MAX_STEP_MASS = 0.05  # The mass beyond that point is uniform up to this.
_MIN_STEP_COUNT = 0.5  # A step that moves fewer observations would change nothing.
_MAX_STEP_POSITIONS = 22
# The contamination component holds this many observations, so that a new outlier is
# never impossible. A fraction of it has power-law tails, for gross errors.
_CONTAMINATION_COUNT, _GROSS_ERROR_FRACTION = 0.001, 1e-10


@short_kernel
def evaluate_contamination(
    x: Array, extent: tuple[float, float], tail_scales: tuple[float, float], size: float
) -> Array:
    """Return the log density of the contamination component, times its weight.

    It is flat across the `extent` of the data. Each tail is the predictive distribution
    of an exponential law of unknown scale, given the outer sqrt(N) points.
    """
    (low, high), (lower_scale, upper_scale), size = extent, tail_scales, max(size, 4.0)
    width, tail_count = high - low + lower_scale + upper_scale, np.sqrt(size)
    logs = np.full(x.size, np.log(_CONTAMINATION_COUNT / size) - np.log(width))
    for i in range(x.size):
        distance = max(low - x[i], x[i] - high)
        if distance <= 0:
            logs[i] += _GROSS_ERROR_FRACTION
            continue
        excess = distance / (lower_scale if x[i] < low else upper_scale)
        log_tail = -(tail_count + 1) * np.log1p(excess / tail_count)
        log_gross = -TAIL_POWER * np.log1p(distance / (high - low))
        logs[i] += np.logaddexp(log_tail, np.log(_GROSS_ERROR_FRACTION) + log_gross)
    return logs


@kernel
def _compute_masses_beyond(outward: Array, masses: Array) -> Array:
    beyond, cumulative = np.empty(masses.size), 1e-300
    for k in range(masses.size):
        i = masses.size - 1 - k if outward[-1] > outward[0] else k
        beyond[i] = cumulative + masses[i] / 2
        cumulative += masses[i]
    return beyond


@kernel
def _find_tail_quantile(outward: Array, beyond: Array, mass: float) -> float:
    """Return the point with `mass` beyond it, by log-linear interpolation."""
    for i in range(outward.size - 1):
        if (beyond[i] > mass) != (beyond[i + 1] > mass):
            fraction = np.log(mass / beyond[i]) / np.log(beyond[i + 1] / beyond[i])
            return outward[i] + fraction * (outward[i + 1] - outward[i])
    return np.nan


@kernel
def set_pareto_tail(
    quadrature: Quadrature,
    outward: Array,
    log_density: Array,
    size: float,
    index: float,
) -> float:
    """Replace a tail in place by a Pareto tail of the same mass and median excess.

    An `index` of 0 asks for one above that of `log_density`. Returns the index, or 0 if
    the grid does not resolve the tail, which is then left unchanged.
    """
    beyond = _compute_masses_beyond(outward, normalise(quadrature, log_density))
    mass = min(_THRESHOLD_FACTOR / np.sqrt(size), 0.5)
    threshold = _find_tail_quantile(outward, beyond, mass)
    if index == 0:  # Pickands's estimator.
        middle = _find_tail_quantile(outward, beyond, mass / 3)
        far = _find_tail_quantile(outward, beyond, mass / 9)
        index = np.log((far - middle) / (middle - threshold)) / np.log(3)
        index += _INDEX_SCORE * (1 + index) / np.sqrt(mass * size)
        index = _MIN_INDEX if index < _MIN_INDEX else index
    median_excess = _find_tail_quantile(outward, beyond, mass / 2) - threshold
    scale = index * median_excess / (2**index - 1)
    if not scale > 0:
        return 0.0
    taper = ((mass * (size + _TAPER_RETURN_PERIOD)) ** index - 1) / index
    decay_rate = 2 * (1 + index) / (1 + index * taper)
    for i in range(outward.size):
        excess = (outward[i] - threshold) / scale
        if excess > 0:
            power = (1 / index + 1) * np.log1p(index * min(excess, taper))
            log_density[i] = np.log(mass / scale) - power
            log_density[i] -= min(decay_rate * max(excess - taper, 0.0), 500.0)
    return index


@short_kernel
def fit_tail(
    likelihood: Likelihood,
    quadrature: Quadrature,
    has_exposure: bool,
    outward: Array,
    log_density: Array,
    size: float,
    step_odds: tuple[float, float, float],
    pareto_odds: tuple[float, float],
) -> tuple[Array, Array, Array, Array]:
    """Return the estimate's mean tilt, and then the three arrays of a `TailModels`.

    `pareto_odds` are the prior odds of the Pareto tail in each of those two. Unless
    it `has_exposure`, the likelihood has the same `quadrature`.
    """
    tilts, log_weights, index = _list_tail_models(
        likelihood, quadrature, has_exposure, outward, log_density, size, step_odds
    )
    log_weights[1] += np.log(pareto_odds[0])
    kept, weights = select_weights(log_weights, MIN_RELATIVE_WEIGHT)
    mean_tilt = compute_log_mean(_take_rows(tilts, kept), weights)
    log_weights[1] += np.log(pareto_odds[1] / pareto_odds[0])
    kept, weights = select_weights(log_weights, MIN_RELATIVE_WEIGHT)
    pareto_indices = np.empty(kept.size)
    for k in range(kept.size):
        pareto_indices[k] = index if kept[k] == 1 else 0.0
    return mean_tilt, _take_rows(tilts, kept), weights, pareto_indices


@kernel
def _take_rows(matrix: Array, indices: NDArray[np.intp]) -> Array:
    rows = np.empty((indices.size, matrix.shape[1]))
    for k in range(indices.size):
        assign(rows[k], matrix[indices[k]])
    return rows


@inlined
def _list_tail_models(
    likelihood: Likelihood,
    quadrature: Quadrature,
    has_exposure: bool,
    outward: Array,
    log_density: Array,
    size: float,
    step_odds: tuple[float, float, float],
) -> tuple[Array, Array, float]:
    """Return the (J, G) log factors of a tail's models, their weights, and the index.

    The models are the fitted tail, the Pareto tail, and then steps. A weight is a log
    likelihood, plus the log prior of a step, whose heights have the `step_odds`.
    """
    cell_count, trial = log_density.size, log_density.copy()
    masses = normalise(quadrature, trial)
    beyond = _compute_masses_beyond(outward, masses)
    tilts = np.empty((2 + len(_STEP_HEIGHTS) * _MAX_STEP_POSITIONS, cell_count))
    log_weights = np.empty(len(tilts))
    data = likelihood, quadrature, has_exposure, log_density
    log_weights[0] = _store_tilt(data, trial, tilts[0])
    index = set_pareto_tail(quadrature, outward, trial, size, 0.0)
    log_weights[1] = _store_tilt(data, trial, tilts[1])

    j = 2
    for k, height in enumerate(_STEP_HEIGHTS):
        cut, inwards = (cell_count - 1, -1) if outward[-1] > outward[0] else (0, 1)
        min_mass = _MIN_STEP_COUNT / size / max(np.expm1(height), 1.0)
        while beyond[cut] < min(min_mass, _MAX_STEP_MASS):
            cut += inwards
        for _ in range(_MAX_STEP_POSITIONS if step_odds[k] else 0):
            if beyond[cut] >= _MAX_STEP_MASS:
                break
            for i in range(cell_count):
                trial[i] = log_density[i] + height * (outward[i] > outward[cut])
            log_weights[j] = np.log(step_odds[k] * masses[cut] / _MAX_STEP_MASS)
            log_weights[j] += _store_tilt(data, trial, tilts[j])
            cut, j = cut + inwards, j + 1
            if log_weights[j - 1] < log_weights[0] - 30:
                break  # The data rule out any step further in.
    return tilts[:j], log_weights[:j], index


@kernel
def _store_tilt(
    data: tuple[Likelihood, Quadrature, bool, Array], trial: Array, tilt: Array
) -> float:
    """Normalise `trial`, write its `tilt`, and return its log likelihood."""
    likelihood, quadrature, has_exposure, log_density = data
    log_likelihood = compute_log_likelihood(likelihood, trial)
    if has_exposure:
        normalise(quadrature, trial)
    for i in range(trial.size):
        tilt[i] = trial[i] - log_density[i]
    return log_likelihood
