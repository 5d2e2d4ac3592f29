"""Parametric densities at the centres, fitted by Fisher scoring with damping.

`axes` is a (3, G) array: the log of a fixed factor of the density, such as dt/dx, and
two coordinates t and s.
"""

import numpy as np

from pmfield.kernels.compile import Array, inlined, kernel, nonallocating, reduction
from pmfield.kernels.density.base_distributions import (
    evaluate_log_gamma,
    evaluate_normal_mixture,
    evaluate_pearson,
    evaluate_student,
)
from pmfield.kernels.density.likelihood import (
    Expansion,
    Likelihood,
    Terms,
    expand_normalised,
    sum_log_likelihood,
)
from pmfield.kernels.density.quadrature import normalise
from pmfield.kernels.vector import add_scaled, assign, dot

MIXTURE = 0  # Normals in t: (log weight, mean, log sd) for each.
STUDENT = 1  # In t: (centre, log scale, log degrees of freedom).
LOG_GAMMA = 2  # In t: (mode, log scale, skew), which is normal at skew 0.
POWERS = 3  # exp(a t + b s): (log a, log b). Gamma and beta densities are such.
SHIFTED_GAMMA = 4  # In t: (mean, log sd, log(skewness / 2)). s is its edge width.

_TOLERANCE = 0.02  # Nats: too little to change a model's weight.
_MAX_STEPS = 40
# Levenberg-Marquardt damping: at first, at least after a rejected step, and its factor.
_INITIAL_DAMPING, _MIN_RETRY_DAMPING, _DAMPING_FACTOR = 0.01, 1e-3, 8.0


@inlined
def _evaluate_family(
    family: int | np.int64, theta: Array, axes: Array, logs: Array, scores: Array
) -> None:
    """Set the log density, up to a constant, and its derivatives in `theta`."""
    t = axes[1]
    if family == MIXTURE:
        evaluate_normal_mixture(theta, -np.inf, t, logs, scores)
    elif family == POWERS:
        a, b = np.exp(theta[0]), np.exp(theta[1])
        for i in range(t.size):
            scores[0, i], scores[1, i] = a * t[i], b * axes[2, i]
            logs[i] = scores[0, i] + scores[1, i]
    else:
        slopes, z = scores[0], scores[1]
        location, inverse_scale = theta[0], np.exp(-theta[1])
        for i in range(t.size):
            z[i] = (t[i] - location) * inverse_scale
        if family == STUDENT:
            evaluate_student(theta[2], z, logs, slopes, scores[2])
        elif family == LOG_GAMMA:
            evaluate_log_gamma(theta[2], z, logs, slopes, scores[2])
        else:
            skew = np.exp(theta[2])
            evaluate_pearson(skew, axes[2, 0], z, logs, slopes, scores[2])
            for i in range(t.size):
                scores[2, i] *= skew
        for i in range(t.size):  # In place: the scores of the log scale and location.
            z[i] *= -slopes[i]
            slopes[i] *= -inverse_scale
    add_scaled(logs, 1.0, axes[0])


@nonallocating
def _solve_cholesky(matrix: Array, damping: float, vector: Array, lower: Array) -> None:
    """Solve in place, with a damped diagonal. Only the lower triangle is read.

    `lower` gets the Cholesky factor. At these sizes, `np.linalg` in a kernel takes 3
    times as long to run and 15 times as long (5 s) to compile.
    """
    size = vector.size
    for b in range(size):  # By columns, whose entries do not wait for each other.
        row, square = lower[b], matrix[b, b] * (1 + damping)
        residual = vector[b]
        for k in range(b):
            square -= row[k] * row[k]
            residual -= row[k] * vector[k]
        row[b] = np.sqrt(square)
        inverse = 1 / row[b]
        vector[b] = residual * inverse
        for a in range(b + 1, size):
            value = matrix[a, b]
            for k in range(b):
                value -= lower[a, k] * row[k]
            lower[a, b] = value * inverse
    for a in range(size - 1, -1, -1):
        row = lower[a]
        vector[a] = value = vector[a] / row[a]
        for k in range(a):
            vector[k] -= row[k] * value


@kernel
def _sum_log_diagonal(matrix: Array) -> float:
    result = 0.0
    for a in range(len(matrix)):
        result += np.log(matrix[a, a])
    return result


@reduction
def _add_products(scores: Array, weights: Array, information: Array) -> None:
    """Add `(scores * weights) @ scores.T` to the 3 by 3 blocks of the lower triangle.

    The nine sums of a block share their loads. `scores` has 2 rows, or a multiple of 3.
    """
    size = len(scores)
    last = min(size - 1, 2)
    for a in range(0, size, 3):
        for b in range(0, a + 1, 3):
            s00 = s01 = s02 = s10 = s11 = s12 = s20 = s21 = s22 = 0.0
            for i in range(weights.size):
                w = weights[i]
                x0, x1, x2 = scores[a, i], scores[a + 1, i], scores[a + last, i]
                y0, y1 = w * scores[b, i], w * scores[b + 1, i]
                y2 = w * scores[b + last, i]
                s00, s01, s02 = s00 + x0 * y0, s01 + x0 * y1, s02 + x0 * y2
                s10, s11, s12 = s10 + x1 * y0, s11 + x1 * y1, s12 + x1 * y2
                s20, s21, s22 = s20 + x2 * y0, s21 + x2 * y1, s22 + x2 * y2
            sums = s00, s01, s02, s10, s11, s12, s20, s21, s22
            for j in range(last + 1):
                for k in range(last + 1):
                    information[a + j, b + k] += sums[3 * j + k]


@inlined
def _add_likelihood(
    likelihood: Likelihood,
    expansion: Expansion,
    scores: Array,
    gradient: Array,
    information: Array,
) -> None:
    """Centre the scores, and add the likelihood's gradient and information in theta."""
    residuals = expansion.observed
    add_scaled(residuals, -1.0, expansion.expected)
    rows, truncations = expansion.rows.gradients, expansion.truncations.gradients
    counts = likelihood.counts if len(rows) + len(truncations) else expansion.expected
    # If all rows share one truncation, scores that are centred within it keep the
    # information positive away from the mode too.
    is_shared = len(truncations) == 1 and expansion.untruncated_count < 1e-6
    masses = truncations[0] if is_shared and not expansion.odds else expansion.masses
    for a in range(gradient.size):
        score = scores[a]
        mean = dot(score, masses)
        for i in range(score.size):
            score[i] -= mean
        gradient[a] += dot(score, residuals)
    _add_products(scores, counts, information)
    _add_row_information(likelihood.rows, rows, 1.0, scores, information)
    _add_row_information(likelihood.truncations, truncations, -1.0, scores, information)
    if expansion.odds:  # Profiling out a point mass leaves the Schur complement.
        overlaps, cross = expansion.rows.overlaps, np.empty(gradient.size)
        add_scaled(overlaps, -1.0, expansion.truncations.overlaps)
        add_scaled(overlaps, -expansion.odds / (1 + expansion.odds), residuals)
        for a in range(gradient.size):
            cross[a] = dot(scores[a], overlaps)
            weight = -cross[a] / expansion.odds_information
            add_scaled(information[a, : a + 1], weight, cross)


@kernel
def _add_row_information(
    terms: Terms | None,
    gradients: Array,
    sign: float,
    scores: Array,
    information: Array,
) -> None:
    """Add the outer product of each row's score to the lower triangle."""
    if terms is not None:
        row_score = np.empty(len(scores))
        for r in range(len(gradients)):
            for a in range(row_score.size):
                row_score[a] = dot(scores[a], gradients[r])
                weight = sign * terms.counts[r] * row_score[a]
                add_scaled(information[a, : a + 1], weight, row_score)


@kernel
def fit_family(
    family: int | np.int64,
    theta: Array,
    prior_mean: Array,
    prior_precision: Array,
    axes: Array,
    likelihood: Likelihood,
    target_log_likelihood: float,
) -> tuple[float, float, Array, Array, Array]:
    """Move `theta` to the mode under a Gaussian prior.

    The tolerance grows with the shortfall from `target_log_likelihood`, because a model
    that falls far short gets no weight.

    Returns the log likelihood, the Occam term, the log density, its centred scores and
    the Cholesky factor of the posterior precision. The Occam term is NaN on failure.
    """
    size, cell_count = theta.size, axes.shape[1]
    logs, trial_logs = np.empty(cell_count), np.empty(cell_count)
    scores, trial_scores = np.empty((size, cell_count)), np.empty((size, cell_count))
    information, lower = np.empty((size, size)), np.zeros((size, size))
    gradient, prior_gradient = np.empty(size), np.empty(size)
    trial, step = np.empty(size), np.zeros(size)
    assign(trial, theta)
    log_posterior = log_likelihood = -np.inf
    damping = _INITIAL_DAMPING
    for _ in range(_MAX_STEPS):
        _evaluate_family(family, trial, axes, trial_logs, trial_scores)
        masses = normalise(likelihood.quadrature, trial_logs)
        trial_log_likelihood = sum_log_likelihood(likelihood, trial_logs)
        assign(step, trial)
        add_scaled(step, -1.0, prior_mean)
        for a in range(size):
            prior_gradient[a] = -dot(prior_precision[a], step)
        trial_log_posterior = trial_log_likelihood + 0.5 * dot(prior_gradient, step)
        gain = trial_log_posterior - log_posterior
        if gain > 0:
            log_posterior, log_likelihood = trial_log_posterior, trial_log_likelihood
            damping /= _DAMPING_FACTOR
            logs, trial_logs = trial_logs, logs
            scores, trial_scores = trial_scores, scores
            assign(theta, trial)
            assign(gradient, prior_gradient)
            for a in range(size):
                assign(information[a], prior_precision[a])
            expansion = expand_normalised(likelihood, logs, masses)
            _add_likelihood(likelihood, expansion, scores, gradient, information)
        elif log_posterior == -np.inf:
            return log_posterior, np.nan, logs, scores, lower
        else:
            damping = max(_DAMPING_FACTOR * damping, _MIN_RETRY_DAMPING)
        shortfall = max(target_log_likelihood - log_likelihood, 0.0)
        if abs(gain) < _TOLERANCE * (1 + shortfall):
            break
        assign(step, gradient)
        _solve_cholesky(information, damping, step, lower)
        step_norm = 1.0  # No parameter moves by more than 1.
        for a in range(size):
            step_norm = max(step_norm, abs(step[a]))
        assign(trial, theta)
        add_scaled(trial, 1 / step_norm, step)
    _solve_cholesky(prior_precision, 0.0, step, lower)
    occam = log_likelihood - log_posterior - _sum_log_diagonal(lower)
    _solve_cholesky(information, 0.0, step, lower)
    occam += _sum_log_diagonal(lower)
    return log_likelihood, occam, logs, scores, lower
