"""The likelihood of a density, for every kind of observation.

With l the log density at the centres, and P_r the probability of row r under the
log-linear density that l defines,

    log likelihood = counts . l + sum over interval and noisy rows of c_r log P_r
                                - sum over truncation intervals of c_r log P_r.

Noisy rows may also come from a point mass, with the likelihoods a_r. Each P_r is then
(P_r + odds a_r) / (1 + odds), at the odds that maximise the sum. That profile
likelihood depends on l alone, so every solver and sampler takes it as it is.
"""

from typing import Any, NamedTuple

import numpy as np

from pmfield.kernels.compile import Array, inlined, kernel
from pmfield.kernels.density.quadrature import (
    Quadrature,
    compute_mean_height,
    integrate_half_hat,
    normalise,
)
from pmfield.kernels.vector import add_scaled, dot, exponentiate, sum_values, take_logs

TINY = 1e-300
_MIN_PROBABILITY = 1e-200  # Of a row. The gradient divides by it, and would overflow.
_MAX_LOG_ODDS = 40.0  # Of a point mass. Beyond this, its probability rounds to 0 or 1.


class Terms(NamedTuple):
    """R rows of the likelihood: first the intervals, and then the noisy rows."""

    start: Array  # Where each interval starts, as a fractional index of the centres.
    stop: Array  # Where it stops, which on a periodic grid may be in the next period.
    # (noisy rows, spans): P_r per unit of mass in each span. With a point mass, all
    # rows are noisy, and one more column holds the a_r.
    span_weights: Array
    counts: Array  # (R,)


class Likelihood(NamedTuple):
    quadrature: Quadrature
    counts: Array  # (G,): exact values, each split between its two centres.
    # Both are `Terms`, or both None, which avoids compiling the code for rows.
    rows: Any = None
    truncations: Any = None  # Where the rows had to lie in order to be observed.


@kernel
def _integrate_segment(
    spans: Array, logs: Array, start: float, stop: float
) -> tuple[int, float, float, float]:
    """Integrate over a segment of one span, across which t runs from 0 to 1.

    Returns the index of the span, and the integrals of the density times 1 - t, t and
    t (1 - t).
    """
    offset = int(start)
    span = offset % spans.size
    a, b = start - offset, stop - offset
    slope = logs[(span + 1) % logs.size] - logs[span]
    first, last = np.exp(logs[span] + a * slope), np.exp(logs[span] + b * slope)
    change, width = (b - a) * slope, (b - a) * spans[span]
    near = integrate_half_hat(first, last, change)
    far = integrate_half_hat(last, first, -change)
    mass, upper = width * (near + far), width * (a * near + b * far)
    mean = upper / (mass + TINY)
    # The variance of t, to a few percent. Only the Hessian needs it.
    square = change * change
    variance = (b - a) ** 2 / (12 + square * (square + 48) / (square + 80))
    return span, mass - upper, upper, mass * (mean * (1 - mean) - variance)


@kernel
def integrate_spans(quadrature: Quadrature, logs: Array) -> Array:
    """Return the integrals of `_integrate_segment` over each span: (3, spans)."""
    spans = quadrature.spans
    result = np.empty((3, spans.size))
    for k in range(spans.size):
        _, result[0, k], result[1, k], result[2, k] = _integrate_segment(
            spans, logs, k + 0.0, k + 1.0
        )
    return result


@kernel
def _split_interval(start: float, stop: float) -> tuple[int, int, float, float]:
    """Return the range of whole spans, and the inner ends of the partial spans."""
    first, last = np.ceil(start), np.floor(stop)
    return int(first), int(max(first, last)), min(first, stop), max(first, last)


@kernel
def compute_row_probabilities(
    quadrature: Quadrature, terms: Terms, logs: Array
) -> Array:
    """Return P_r for each row, given normalised `logs`."""
    flat, spans = quadrature
    interval_count = terms.start.size
    is_periodic = spans.size == logs.size
    knot_count = 2 * spans.size + 1 if is_periodic else logs.size  # Two periods.
    widths = np.concatenate((spans, spans)) if is_periodic else spans
    # The log density y at the knots, then at the intervals' starts and at their stops.
    y = np.empty(knot_count + 2 * interval_count)
    for k in range(knot_count):
        y[k] = logs[k if k < logs.size else k % logs.size]
    for r in range(2 * interval_count):
        is_start = r < interval_count
        position = terms.start[r] if is_start else terms.stop[r - interval_count]
        k = min(int(position), knot_count - 2)
        y[knot_count + r] = y[k] + (position - k) * (y[k + 1] - y[k])
    heights = y.copy()
    exponentiate(heights)
    masses, cdf = np.empty(knot_count - 1), np.zeros(knot_count)
    for k in range(knot_count - 1):
        mean = compute_mean_height(heights[k], heights[k + 1], y[k + 1] - y[k])
        masses[k] = widths[k] * mean
    for k in range(knot_count - 1):
        cdf[k + 1] = cdf[k] + masses[k]
    lower_tail, upper_tail = flat[0] * heights[0], flat[-1] * heights[knot_count - 1]

    probabilities = np.empty(terms.counts.size)
    for r in range(interval_count):
        start, stop = terms.start[r], terms.stop[r]
        a, b = knot_count + r, knot_count + interval_count + r
        first, last, head_stop, tail_start = _split_interval(start, stop)
        probability = cdf[last] - cdf[first]
        if probability < 1e-6:  # The difference has lost its digits, so add the spans.
            probability = sum_values(masses[first:last])
        if start < head_stop:
            end = first if head_stop == first else b
            mean = compute_mean_height(heights[a], heights[end], y[end] - y[a])
            probability += (head_stop - start) * widths[first - 1] * mean
        if tail_start < stop:
            mean = compute_mean_height(heights[last], heights[b], y[b] - y[last])
            probability += (stop - tail_start) * widths[last] * mean
        if start == 0:
            probability += lower_tail
        if stop == knot_count - 1:
            probability += upper_tail
        probabilities[r] = probability
    masses[0] += lower_tail
    masses[-1] += upper_tail
    for r in range(len(terms.span_weights)):
        probabilities[interval_count + r] = dot(
            terms.span_weights[r, : spans.size], masses
        )
    return probabilities


@kernel
def _add_point_mass(terms: Terms, odds: float, probabilities: Array) -> None:
    for r in range(probabilities.size if odds else 0):
        probabilities[r] += odds * terms.span_weights[r, -1]


@kernel
def _sum_responsibilities(
    terms: Terms, probabilities: Array, odds: float
) -> tuple[float, float]:
    """Return the sums of c q and c q (1 - q), where q is P(point mass | row)."""
    total = variance = 0.0
    for r in range(probabilities.size):
        mass = odds * terms.span_weights[r, -1]
        q = mass / (probabilities[r] + mass + TINY)
        total += terms.counts[r] * q
        variance += terms.counts[r] * q * (1 - q)
    return total, variance


@kernel
def _maximise_odds(
    rows: Terms, truncations: Terms, row_masses: Array, truncation_masses: Array
) -> tuple[float, float]:
    """Return the best odds of the point mass, and the information about their log."""
    count = sum_values(rows.counts) - sum_values(truncations.counts)
    log_odds, low, high = 0.0, -_MAX_LOG_ODDS, _MAX_LOG_ODDS
    odds = information = 1.0
    for _ in range(100):  # Newton's method, with bisection where it leaves the bracket.
        odds = np.exp(log_odds)
        observed, missing = _sum_responsibilities(rows, row_masses, odds)
        expected, variance = _sum_responsibilities(truncations, truncation_masses, odds)
        gradient = observed - expected - count * odds / (1 + odds)
        information = variance + count * odds / (1 + odds) ** 2 - missing
        low, high = (log_odds, high) if gradient > 0 else (low, log_odds)
        step = min(max(gradient / max(information, TINY), -2.0), 2.0)
        if abs(step) < 1e-8 or high - low < 1e-8:
            break
        log_odds += step
        log_odds = log_odds if low < log_odds < high else (low + high) / 2
    return odds, max(information, 1e-6)


@kernel
def fit_point_mass(
    quadrature: Quadrature, rows: Terms | None, truncations: Any, logs: Array
) -> tuple[float, float]:
    """Return the result of `_maximise_odds`, with odds of 0 for no point mass."""
    if rows is not None:  # noqa: SIM102 (Numba prunes only a plain test for None.)
        if rows.span_weights.shape[1] > quadrature.spans.size:
            return _maximise_odds(
                rows,
                truncations,
                compute_row_probabilities(quadrature, rows, logs),
                compute_row_probabilities(quadrature, truncations, logs),
            )
    return 0.0, 1.0


@kernel
def compute_row_gradients(
    quadrature: Quadrature, terms: Terms, logs: Array, odds: float = 0.0
) -> tuple[Array, Array]:
    """Return the gradients of log P_r, (R, G), and the couplings, (spans,).

    A gradient is how the row's mass divides among the centres. A span's coupling, which
    enters the Hessian, is the sum over the rows of c_r times their mean of t (1 - t).
    """
    flat, spans = quadrature
    cell_count = logs.size
    gradients = np.zeros((terms.counts.size, cell_count))
    couplings = np.zeros(spans.size)
    if len(gradients) == 0:
        return gradients, couplings
    probabilities = compute_row_probabilities(quadrature, terms, logs)
    _add_point_mass(terms, odds, probabilities)
    last_span = spans.size - 1
    integrals = integrate_spans(quadrature, logs)
    lower, upper, products = integrals[0], integrals[1], integrals[2]
    lower_tail, upper_tail = flat[0] * np.exp(logs[0]), flat[-1] * np.exp(logs[-1])
    indicator = np.zeros(spans.size)
    for r in range(len(gradients)):
        gradient = gradients[r]
        scale = 1 / (probabilities[r] + TINY)
        if r < terms.start.size:
            low, high, head_stop, tail_start = _split_interval(
                terms.start[r], terms.stop[r]
            )
            partial_spans = (terms.start[r], head_stop), (tail_start, terms.stop[r])
            for start, stop in partial_spans:
                if start < stop:
                    k, to_lower, to_upper, product = _integrate_segment(
                        spans, logs, start, stop
                    )
                    gradient[k] += scale * to_lower
                    gradient[(k + 1) % cell_count] += scale * to_upper
                    couplings[k] += terms.counts[r] * (scale * product)
            for k in range(spans.size):
                indicator[k] = (low <= k < high) | (low <= k + spans.size < high)
            weights = indicator
            lower_weight = 1.0 if terms.start[r] == 0 else 0.0
            upper_weight = 1.0 if terms.stop[r] == spans.size else 0.0
        else:
            weights = terms.span_weights[r - terms.start.size]
            lower_weight, upper_weight = weights[0], weights[last_span]
        gradient[0] += scale * lower_weight * lower_tail
        gradient[-1] += scale * upper_weight * upper_tail
        scaled_count = terms.counts[r] * scale
        for k in range(spans.size):
            couplings[k] += scaled_count * (weights[k] * products[k])
        gradient[0] += scale * (weights[0] * lower[0])
        for k in range(1, spans.size):
            gradient[k] += scale * (
                weights[k] * lower[k] + weights[k - 1] * upper[k - 1]
            )
        gradient[spans.size % cell_count] += scale * (weights[last_span] * upper[-1])
        for k in range(cell_count):  # Products that underflow would slow BLAS down.
            gradient[k] = gradient[k] if gradient[k] > 1e-60 else 0.0
    return gradients, couplings


@kernel
def add_couplings(matrix: Array, diagonal: Array, couplings: Array) -> None:
    """Add a `diagonal`, and the Hessian of sum couplings[i] (x[i+1] - x[i])^2 / 2."""
    for i in range(diagonal.size):
        matrix[i, i] += diagonal[i]
    for i in range(couplings.size):
        j = (i + 1) % diagonal.size
        matrix[i, i] += couplings[i]
        matrix[j, j] += couplings[i]
        matrix[i, j] -= couplings[i]
        matrix[j, i] -= couplings[i]


@kernel
def _sum_log_probabilities(terms: Terms, probabilities: Array, odds: float) -> float:
    """Return the sum of c_r log P_r, or NaN if some P_r is too small to divide by."""
    _add_point_mass(terms, odds, probabilities)
    for r in range(probabilities.size):
        if not _MIN_PROBABILITY < probabilities[r] < np.inf:
            return np.nan
    take_logs(probabilities)
    return dot(terms.counts, probabilities) - sum_values(terms.counts) * np.log1p(odds)


@kernel
def _sum_row_terms(
    quadrature: Quadrature, rows: Terms | None, truncations: Any, logs: Array
) -> float:
    result = odds = 0.0
    if rows is not None:
        row_masses = compute_row_probabilities(quadrature, rows, logs)
        truncation_masses = row_masses[:0]
        if truncations.counts.size:
            truncation_masses = compute_row_probabilities(quadrature, truncations, logs)
        if rows.span_weights.shape[1] > quadrature.spans.size:
            odds, _ = _maximise_odds(rows, truncations, row_masses, truncation_masses)
        result = _sum_log_probabilities(rows, row_masses, odds)
        result -= _sum_log_probabilities(truncations, truncation_masses, odds)
    return result


@inlined
def compute_log_likelihood(likelihood: Likelihood, logs: Array) -> float:
    """Normalise `logs` in place, and return their log likelihood or -inf."""
    normalise(likelihood.quadrature, logs)
    return sum_log_likelihood(likelihood, logs)


@inlined
def sum_log_likelihood(likelihood: Likelihood, logs: Array) -> float:
    """Return the log likelihood of normalised `logs`, or -inf."""
    quadrature, counts, rows, truncations = likelihood
    result = dot(counts, logs) + _sum_row_terms(quadrature, rows, truncations, logs)
    return -np.inf if np.isnan(result) else result


class Imputed(NamedTuple):
    """Rows, divided among the centres by one density. See `compute_row_gradients`."""

    counts: Array  # (G,)
    gradients: Array  # (R, G)
    couplings: Array  # (spans,)
    # (G,): like `counts`, with each row times its probability of being the point mass.
    overlaps: Array


@kernel
def _impute_rows(
    quadrature: Quadrature, terms: Terms | None, logs: Array, odds: float
) -> Imputed:
    counts = np.zeros(logs.size)
    if terms is None:
        return Imputed(counts, np.empty((0, 0)), counts[:0], counts[:0])
    gradients, couplings = compute_row_gradients(quadrature, terms, logs, odds)
    overlaps = np.zeros(logs.size)
    for r in range(len(gradients)):
        add_scaled(counts, terms.counts[r], gradients[r])
        if odds:
            weight = terms.counts[r] * (1 - sum_values(gradients[r]))
            add_scaled(overlaps, weight, gradients[r])
    return Imputed(counts, gradients, couplings, overlaps)


class Expansion(NamedTuple):
    """The log likelihood about one density. Its gradient is observed - expected."""

    masses: Array  # (G,)
    observed: Array  # (G,): the counts at the centres, imputed where need be.
    expected: Array  # (G,): the counts that the density predicts there.
    rows: Imputed
    truncations: Imputed
    untruncated_count: float  # The number of rows with no truncation interval.
    odds: float  # Of the point mass, or 0. The counts above leave out its rows.
    odds_information: float  # About the log of the odds.


@inlined
def expand_likelihood(likelihood: Likelihood, logs: Array) -> Expansion:
    """Normalise `logs` in place, and expand the log likelihood about them."""
    return expand_normalised(likelihood, logs, normalise(likelihood.quadrature, logs))


@inlined
def expand_normalised(likelihood: Likelihood, logs: Array, masses: Array) -> Expansion:
    """Expand the log likelihood about normalised `logs`, given their `masses`."""
    quadrature = likelihood.quadrature
    odds, odds_information = fit_point_mass(
        quadrature, likelihood.rows, likelihood.truncations, logs
    )
    rows = _impute_rows(quadrature, likelihood.rows, logs, odds)
    truncations = _impute_rows(quadrature, likelihood.truncations, logs, odds)
    observed, expected = np.empty(logs.size), np.empty(logs.size)
    for i in range(logs.size):
        observed[i] = likelihood.counts[i] + rows.counts[i]
    untruncated_count = max(sum_values(observed) - sum_values(truncations.counts), 0.0)
    for i in range(logs.size):
        expected[i] = untruncated_count * masses[i] + truncations.counts[i]
    return Expansion(
        masses,
        observed,
        expected,
        rows,
        truncations,
        untruncated_count,
        odds,
        odds_information,
    )
