"""The constraints on a variable, which a trace does not record, from its draws."""

from collections.abc import Iterator, Sequence
from itertools import product, zip_longest
from typing import NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable
from scipy.stats import skew

from pmfield.kernels.compile import Array
from pmfield.transport.margins import fit_draws

type Support = tuple[float, float]

# The log prior odds of common supports against the real line. A false bound is worse
# than a missed one, which lies so far from the draws that they do not show it.
SUPPORT_LOG_ODDS = {
    (-np.inf, np.inf): 0.0,
    (0.0, np.inf): -0.5,
    (0.0, 1.0): -3.0,
    (-1.0, 1.0): -5.0,
    (-np.inf, 0.0): -6.0,
}
_OTHER_BOUND_LOG_ODDS = -8.0
# Of the real line, if a log removes most of the skewness. The evidence barely tells a
# bound at 0 from a steep tail, but a flow fits such draws far better on a log scale.
_SKEWED_REAL_LINE_LOG_ODDS = -5.0
# For the support that the sampler's log densities show. A sharp edge can outweigh it.
_SAMPLER_SUPPORT_LOG_ODDS = 15.0
# A sharp edge is nearer to the last draw than that is to the 10th.
_EDGE_DRAW_COUNT = 10
# Draws that are all in order suggest a constraint if neighbours are within these sds.
_MAX_ORDERED_SEPARATION = 4.0
_SIMPLEX_TOLERANCE = 1e-5  # It allows for single precision.


class Constraint(NamedTuple):
    """The support of one variable. A simplex or an order is along the last axis."""

    lower: Array  # Of each element or, if `is_ordered`, of each increment.
    upper: Array
    is_simplex: bool = False
    is_ordered: bool = False

    def list_supports(self) -> list[Support | None]:
        """Return the bounds of each element, or None if others constrain it."""
        pairs = zip(
            self.lower.ravel().tolist(), self.upper.ravel().tolist(), strict=True
        )
        return [None if self.is_simplex or self.is_ordered else pair for pair in pairs]

    def contains(self, draws: Array) -> bool:
        values = np.diff(draws, prepend=0) if self.is_ordered else draws
        return bool(np.all((self.lower <= values) & (values <= self.upper)))

    def unconstrain(self, draws: Array) -> Array:
        """Map (draws, *shape) onto the real line."""
        if self.is_ordered:
            draws = np.diff(draws, prepend=0)
        is_bounded = np.isfinite([self.lower, self.upper])
        distances = np.array([draws - self.lower, self.upper - draws])
        # A draw that was rounded onto a bound takes the distance of the next one.
        smallest = distances.min(1, keepdims=True, where=distances > 0, initial=np.inf)
        logs = np.log(np.where(is_bounded[:, None], np.maximum(distances, smallest), 1))
        free = np.where(is_bounded.any(axis=0), logs[0] - logs[1], draws)
        return free - free.mean(axis=-1, keepdims=True) if self.is_simplex else free

    def constrain(self, free: TensorVariable) -> TensorVariable:
        """Invert `unconstrain` for one draw."""
        if self.is_simplex:
            return pt.special.softmax(free, axis=-1)
        has_lower, has_upper = np.isfinite([self.lower, self.upper])
        lower, upper = np.nan_to_num([self.lower, self.upper], posinf=0, neginf=0)
        value = free
        for is_used, transform in (
            (has_lower & ~has_upper, lambda x: lower + pt.exp(x)),
            (has_upper & ~has_lower, lambda x: upper - pt.exp(-x)),
            (has_lower & has_upper, lambda x: lower + (upper - lower) * pt.sigmoid(x)),
        ):
            if is_used.any():  # The mask keeps exp from overflowing in other elements.
                value = pt.switch(is_used, transform(free * is_used), value)
        return pt.cumsum(value, axis=-1) if self.is_ordered else value


def infer_constraint(
    draws: Array, chain_count: int, sampler_supports: Sequence[Support | None] = ()
) -> Constraint:
    """Infer the support of concatenated chains, of the shape (draws, *shape).

    `sampler_supports` is empty, or has an entry for each element.
    """
    shape = draws.shape[1:]
    is_vector = bool(shape) and shape[-1] > 1
    sums_to_one = is_vector and np.abs(draws.sum(-1) - 1).max() < _SIMPLEX_TOLERANCE
    if sums_to_one and draws.min() >= 0 and draws.max(axis=0).all():
        return Constraint(np.zeros(shape), np.full(shape, np.inf), is_simplex=True)
    is_ordered = is_vector and _is_ordered(draws)
    bounds = np.tile([0.0, np.inf], (*shape, 1))
    for index, support in zip_longest(np.ndindex(shape), sampler_supports):
        if not (is_ordered and index[-1]):
            bounds[index] = _infer_bounds(draws[:, *index], chain_count, support)
    return Constraint(bounds[..., 0], bounds[..., 1], is_ordered=is_ordered)


def _is_ordered(draws: Array) -> bool:
    gaps = np.diff(draws)
    is_close = gaps.mean(axis=0) < _MAX_ORDERED_SEPARATION * gaps.std(axis=0)
    # Probabilities keep their bounds instead, which increments would lose.
    is_probability = draws.min() >= 0 and draws.max() <= 1
    return bool(gaps.min() > 0 and is_close.any() and not is_probability)


def _infer_bounds(
    column: Array, chain_count: int, sampler_support: Support | None
) -> Support:
    """Return the support with the highest posterior probability."""
    values = np.unique(column)
    if values.size == 1:
        return -np.inf, np.inf
    lowers = [-np.inf, *_list_round_bounds(values)]
    uppers = [np.inf, *(-bound for bound in _list_round_bounds(-values[::-1]))]
    log_odds = {
        (lower, upper): _OTHER_BOUND_LOG_ODDS * np.isfinite([lower, upper]).sum()
        for lower, upper in product(lowers, uppers)
    }
    log_odds |= {(0.0, upper): _OTHER_BOUND_LOG_ODDS for upper in uppers}
    log_odds |= SUPPORT_LOG_ODDS
    if values[0] >= 0:  # Positive draws that are bounded by 1 are probabilities.
        log_odds.pop((-np.inf, 1.0), None)
    if values[0] > 0 and abs(skew(np.log(column))) < skew(column) / 2:
        log_odds[-np.inf, np.inf] = _SKEWED_REAL_LINE_LOG_ODDS
    if sampler_support:
        log_odds[sampler_support] = _SAMPLER_SUPPORT_LOG_ODDS
    return max(
        (b for b in log_odds if b[0] <= values[0] and values[-1] <= b[1]),
        key=lambda b: log_odds[b] + fit_draws(column, chain_count, b).log_evidence,
    )


def _list_round_bounds(values: Array) -> Iterator[float]:
    """Yield the roundest number just below sorted values, if they end abruptly."""
    gap = values[_EDGE_DRAW_COUNT] - values[0]
    digits = -int(np.ceil(np.log10(abs(values[0]) + gap)))
    while (
        bound := round(np.floor(values[0] * 10.0**digits) / 10.0**digits, digits)
    ) < values[0] - gap:
        digits += 1
    yield float(bound)
