"""Elliptical slice sampling (Murray, Adams and MacKay, 2010) of a normalised field.

The ellipses come from a Gaussian approximation of the posterior, N(m, (K + P)^-1), and
the slice from the ratio of the posterior to that. So the draws are exact whatever P is,
and nearly independent when the approximation is good.
"""

from typing import NamedTuple

import numpy as np

from pmfield.kernels.compile import Array, kernel
from pmfield.kernels.density.likelihood import Likelihood, compute_log_likelihood
from pmfield.kernels.vector import assign, dot

_MIN_BRACKET = 1e-14  # Radians. A narrower bracket holds only the current state.


class Target(NamedTuple):
    """The posterior, as a function of the field's deviation x from the mean m."""

    likelihood: Likelihood
    log_density: Array  # At m, up to a constant.
    prior_gradient: Array  # K m


@kernel
def _evaluate_target(target: Target, x: Array, logs: Array) -> float:
    """Return the log posterior at m + x, without -x' K x / 2. Sets the log density."""
    for i in range(x.size):
        logs[i] = target.log_density[i] - x[i]
    log_likelihood = compute_log_likelihood(target.likelihood, logs)
    return log_likelihood - dot(target.prior_gradient, x)


@kernel
def run_slice_steps(
    target: Target,
    state: Array,
    proposals: Array,
    weighted_proposals: Array,
    rng: np.random.Generator,
    draws: Array,
) -> float:
    """Take one step per proposal, and fill `draws` with evenly thinned log densities.

    `state` holds x and P x, and `weighted_proposals` is P times each proposal v.
    Returns the mean of sin(angle) ** 2, the fraction of x's variance that a step
    replaces.
    """
    x, weighted_x = state[0], state[1]
    trial, logs = np.empty(x.size), np.empty(x.size)
    thinning = len(proposals) // len(draws)
    squared_sine_sum = 0.0
    log_target = _evaluate_target(target, x, logs)
    for step in range(len(proposals)):
        v, weighted_v = proposals[step], weighted_proposals[step]
        xx, xv, vv = dot(x, weighted_x), dot(x, weighted_v), dot(v, weighted_v)
        threshold = log_target + 0.5 * xx + np.log(rng.random())
        angle = 2 * np.pi * rng.random()
        low, high = angle - 2 * np.pi, angle
        while True:
            cos, sin = np.cos(angle), np.sin(angle)
            for i in range(x.size):
                trial[i] = cos * x[i] + sin * v[i]
            log_target = _evaluate_target(target, trial, logs)
            quadratic = 0.5 * (cos * cos * xx + sin * sin * vv) + cos * sin * xv
            if log_target + quadratic >= threshold or high - low < _MIN_BRACKET:
                break
            low, high = (angle, high) if angle < 0 else (low, angle)
            angle = low + (high - low) * rng.random()
        assign(x, trial)
        for i in range(x.size):
            weighted_x[i] = cos * weighted_x[i] + sin * weighted_v[i]
        squared_sine_sum += sin * sin
        if (step + 1) % thinning == 0:
            assign(draws[step // thinning], logs)
    return squared_sine_sum / len(proposals)
