"""Beyond one loop: expectation propagation, with its leading cumulant correction.

In x = phi - phi_cl the posterior is exp(-x' K x / 2) times one factor per cell,
exp(-w (exp(-x) - 1 + x)). Expectation propagation replaces each by the Gaussian factor
that preserves its cell's mean and variance. Unlike the loop series it captures the
sharp cutoff of a factor in an empty tail, however wide the Gaussian is. Its leading
error comes from the skewnesses of correlated cells (Opper, Paquet and Winther, 2013).
"""

from math import lgamma
from typing import NamedTuple

import numpy as np

from pmfield.inference.convergence import ConvergenceError
from pmfield.kernels.compile import Array
from pmfield.kernels.field.chain import (
    Chain,
    Factor,
    allocate_factor,
    compute_covariances,
    compute_log_determinant,
    factorise,
    solve_path,
)
from pmfield.kernels.field.semiseparable import compute_cubic_form
from pmfield.kernels.field.tilted_moments import compute_tilted_moments

_TOLERANCE = 1e-4  # On an undamped change of any mean, in sd, or of any log sd.
_MAX_SWEEPS = 1000
# A sweep that undoes this fraction of the last one is an oscillation. It halves the
# damping factor, which then regrows towards a limit that each oscillation lowers.
_OSCILLATION_FRACTION, _DAMPING_GROWTH, _DAMPING_LIMIT_DECAY = 0.3, 1.25, 0.9


class Propagation(NamedTuple):
    """The result of expectation propagation."""

    log_evidence_gain: float  # Over the one-loop value.
    mean_weights: Array  # E[w exp(-x)]
    shift: Array  # The Gaussian's mean, in x.
    prior_gradient: Array  # K shift
    precision: Array  # Its precision is K + diag(precision).


class _Tilted(NamedTuple):
    """Moments of each cell's true factor times its cavity distribution."""

    log_area: Array
    mean: Array
    variance: Array
    skewness: Array
    mean_weight: Array


class _Gaussian(NamedTuple):
    """The prior times one Gaussian site per cell, and its marginals."""

    precision: Array
    linear_term: Array
    factor: Factor
    mean: Array
    variance: Array


def _build_gaussian(chain: Chain, precision: Array, linear_term: Array) -> _Gaussian:
    factor, path = allocate_factor(chain), np.empty((2, precision.size))
    factorise(chain, precision, factor)
    solve_path(chain, factor, linear_term, path)
    variance = compute_covariances(chain, factor)[0]
    return _Gaussian(precision, linear_term, factor, path[0], variance)


def propagate(chain: Chain, size: float, log_weight: Array) -> Propagation:
    """Improve on the Gaussian at a saddle, given log w there, for `size` points.

    Raises ConvergenceError if the updates do not converge.
    """
    laplace = _build_gaussian(chain, np.exp(log_weight), np.zeros_like(log_weight))
    gaussian, tilted = _find_fixed_point(chain, laplace, log_weight)
    mean, variance = gaussian.mean, gaussian.variance
    log_normalisers = 0.5 * (np.log(2 * np.pi * variance) + mean**2 / variance)
    gain = np.sum(tilted.log_area - log_normalisers) + 0.5 * gaussian.linear_term @ mean
    gain += 0.5 * compute_log_determinant(laplace.factor)
    gain -= 0.5 * compute_log_determinant(gaussian.factor)
    gain += _sum_skewness_products(chain, gaussian, tilted.skewness) / 6
    return Propagation(
        log_evidence_gain=float(gain - _compute_stirling_error(size)),
        mean_weights=tilted.mean_weight,
        shift=mean,
        prior_gradient=gaussian.linear_term - gaussian.precision * mean,
        precision=gaussian.precision,
    )


def _find_fixed_point(
    chain: Chain, gaussian: _Gaussian, log_weight: Array
) -> tuple[_Gaussian, _Tilted]:
    """Update all sites in parallel, with adaptive damping, until they converge."""
    damping = max_damping = 1.0
    previous_change = np.zeros(2 * log_weight.size)
    for _ in range(_MAX_SWEEPS):
        tilted, precision, linear_term = _match_moments(gaussian, log_weight)
        while True:
            trial = _build_gaussian(
                chain,
                gaussian.precision + damping * (precision - gaussian.precision),
                gaussian.linear_term + damping * (linear_term - gaussian.linear_term),
            )
            change = np.r_[
                (trial.mean - gaussian.mean) / np.sqrt(gaussian.variance),
                np.log(trial.variance / gaussian.variance) / 2,
            ]
            # Correlated cells make the same correction, and together overshoot.
            if not np.abs(change).max() > 1:
                break
            damping /= 2
        if np.abs(change).max() < _TOLERANCE * damping:
            return gaussian, tilted
        reversal = -change @ previous_change
        if reversal > _OSCILLATION_FRACTION * (previous_change @ previous_change):
            damping /= 2
            max_damping *= _DAMPING_LIMIT_DECAY
        else:
            damping = min(max_damping, damping * _DAMPING_GROWTH)
        gaussian, previous_change = trial, change
    raise ConvergenceError(
        f"Expectation propagation did not converge in {_MAX_SWEEPS} sweeps, for "
        f"{log_weight.size} cells and order {chain.order}."
    )


def _match_moments(
    gaussian: _Gaussian, log_weight: Array
) -> tuple[_Tilted, Array, Array]:
    """Return the tilted moments, and the new site precisions and linear terms."""
    variance = gaussian.variance
    cavity_precision = np.maximum(1 / variance - gaussian.precision, 1e-14 / variance)
    cavity_linear_term = gaussian.mean / variance - gaussian.linear_term
    tilted = _Tilted(
        *compute_tilted_moments(cavity_precision, cavity_linear_term, log_weight)
    )
    # Where the Poisson term is negligible, the update would be only roundoff.
    is_active = tilted.mean_weight > 1e-30 / variance
    precision = np.maximum(1 / tilted.variance - cavity_precision, 0.0) * is_active
    linear_term = tilted.mean * (cavity_precision + precision) - cavity_linear_term
    return tilted, precision, linear_term * is_active


def _sum_skewness_products(chain: Chain, gaussian: _Gaussian, skewness: Array) -> float:
    """Return the sum over pairs of cells of both skewnesses times correlation ** 3."""
    order, factor = chain.order, gaussian.factor
    cell_count = skewness.size
    transitions = np.ones((cell_count, 1, 1))
    if order > 1:
        transitions = factor.transition[:order, :order].transpose(2, 0, 1).copy()
    transitions[:, -1] *= factor.retention[:, None]
    basis = factor.basis[:, 0].T
    sd = np.sqrt(gaussian.variance)[:, None]
    state_covariances = compute_covariances(chain, factor)[2 : 2 + order].T
    field_selector = np.tile(np.eye(1, order), (cell_count, 1))
    right = np.divide(np.c_[state_covariances, basis], sd, order="C")
    left = np.divide(np.c_[field_selector, basis], sd, order="C")
    return compute_cubic_form(transitions, right, left, skewness)


def _compute_stirling_error(size: float) -> float:
    """Return the part of the gain that is due to the total mass, which is not free."""
    if size > 1e3:
        return 1 / (12 * size)
    return lgamma(size) - (size - 0.5) * np.log(size) + size - np.log(2 * np.pi) / 2
