"""Infer the coordinates in which a sampler recorded its log densities.

PyMC samples a bounded variable on a log or a logit scale, and its log density includes
the Jacobian. A trace names no transform, but a flow that was fitted to the draws shows
which Jacobian makes the log densities agree with them. That reveals the supports too.
"""

from typing import NamedTuple

import numpy as np

from pmfield.kernels.compile import Array
from pmfield.transport.constraints import SUPPORT_LOG_ODDS, Support

# The log prior odds of a quadratic, which stands for any other Jacobian, such as that
# of a Deterministic or of unusual bounds. It is only as exact as the draws' moments.
_QUADRATIC_LOG_ODDS = -10.0
# In nats². A larger squared error, as in the flow's tails, counts only by its log.
_OUTLIER_SQUARE = 2.0
_MIN_GAIN = 0.1  # In nats.


class Element(NamedTuple):
    """The draws of one element of a variable."""

    values: Array
    free: Array  # The unconstrained values.
    support: Support | None  # It is None in a simplex or an ordered vector.
    recorded_support: Support | None  # The sampler's, if `create_prior` declared it.
    effective_size: float


class _Hypothesis(NamedTuple):
    support: Support | None  # None if it is not known.
    log_jacobians: Array  # From the sampler's coordinate to `Element.free`.
    log_odds: float


def infer_sampler_coordinates(
    elements: list[Element], errors: Array
) -> tuple[list[Support | None], Array]:
    """Return each element's support in the sampler, and the total log Jacobians.

    `errors` is the sampler's log density less the flow's. The search changes one
    element's hypothesis at a time, while the posterior probability rises.
    """
    candidates = [_list_hypotheses(element) for element in elements]
    chosen = [hypotheses[0] for hypotheses in candidates]
    for _ in range(4 * len(elements)):
        residuals = errors + sum(h.log_jacobians for h in chosen)
        weights = 1 / (_OUTLIER_SQUARE + (residuals - np.median(residuals)) ** 2)
        moves = []
        for index, element in enumerate(elements):
            partial = residuals - chosen[index].log_jacobians
            trials = [*candidates[index], _fit_quadratic(element, partial, weights)]
            baseline, *scores = (
                _compute_log_posterior(h, element, partial)
                for h in (chosen[index], *trials)
            )
            moves.append((max(scores) - baseline, index, trials[np.argmax(scores)]))
        gain, index, hypothesis = max(moves, key=lambda move: move[0])
        if gain < _MIN_GAIN:
            break
        chosen[index] = hypothesis
    return [h.support for h in chosen], np.sum([h.log_jacobians for h in chosen], 0)


def _list_hypotheses(element: Element) -> list[_Hypothesis]:
    """Return the recorded support, or else the current and the common ones."""
    values, current = element.values, element.support
    if current is None:
        return [_Hypothesis(None, np.zeros(values.size), 0.0)]
    log_odds = {current: 0.0} | SUPPORT_LOG_ODDS
    if element.recorded_support:
        log_odds = {element.recorded_support: 0.0}
    log_slopes = _compute_log_slopes(values, current)
    return [
        _Hypothesis(support, log_slopes - _compute_log_slopes(values, support), odds)
        for support, odds in log_odds.items()
        if support[0] <= values.min() and values.max() <= support[1]
    ]


def _compute_log_slopes(values: Array, support: Support) -> Array:
    """Return the log derivative of the values in their unconstrained coordinate."""
    distances = abs(values[:, None] - [end for end in support if np.isfinite(end)])
    return np.log(np.maximum(distances, np.finfo(float).tiny)).sum(axis=1)


def _fit_quadratic(element: Element, residuals: Array, weights: Array) -> _Hypothesis:
    design = np.vander(element.free - element.free.mean(), 3)
    roots = np.sqrt(weights)
    coefficients = np.linalg.lstsq(design * roots[:, None], -residuals * roots)[0]
    return _Hypothesis(None, design @ coefficients, _QUADRATIC_LOG_ODDS)


def _compute_log_posterior(
    hypothesis: _Hypothesis, element: Element, residuals: Array
) -> float:
    """Half the variance of a log density ratio approximates the divergence."""
    errors = residuals + hypothesis.log_jacobians
    losses = _OUTLIER_SQUARE * np.log1p((errors - errors.mean()) ** 2 / _OUTLIER_SQUARE)
    return hypothesis.log_odds - element.effective_size * float(losses.mean()) / 2
