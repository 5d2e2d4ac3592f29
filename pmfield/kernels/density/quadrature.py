"""Exact integrals of a density that is given by its log at the centres of a grid.

Across the span from one centre to the next the log density is linear. A centre's "mass"
is the integral of the density times its hat function, which is 1 there and falls
linearly to 0 at its neighbours. The masses add up to the area, and each is the area's
derivative in that centre's log density.
"""

from typing import NamedTuple

import numpy as np

from pmfield.kernels.compile import Array, kernel, nonallocating
from pmfield.kernels.vector import exponentiate, sum_values


class Quadrature(NamedTuple):
    """The paper's lattice is the case with no spans, where `flat` is a cell's width."""

    flat: Array  # (G,): the width over which each centre's density holds, as in a tail.
    spans: Array  # (G - 1,), (G,) if periodic, or empty: from each centre to the next.


@kernel
def compute_mean_height(first: float, last: float, slope: float) -> float:
    """Return the mean of an exponential from `first` to last = first exp(slope)."""
    series = first * (1 + slope * (0.5 + slope * (1 / 6 + slope / 24)))
    return series if abs(slope) < 1e-3 else (last - first) / slope


@kernel
def integrate_half_hat(near: float, far: float, slope: float) -> float:
    """Integrate (1 - t) near exp(slope t) over (0, 1), given far = near exp(slope)."""
    series = 1 / 24 + slope * (1 / 120 + slope * (1 / 720 + slope * (1 / 5040)))
    series = near * (0.5 + slope * (1 / 6 + slope * series))
    exact = (far - near - slope * near) / (slope * slope)
    return series if abs(slope) < 0.03 else (exact if exact > 0 else 0.0)


@kernel
def integrate(quadrature: Quadrature, logs: Array, masses: Array) -> None:
    """Set `masses` from the log densities `logs`. Both have shape (G,)."""
    integrate_with_buffer(quadrature, logs, masses, np.empty(logs.size))


@nonallocating
def integrate_with_buffer(
    quadrature: Quadrature, logs: Array, masses: Array, heights: Array
) -> None:
    """Do `integrate`, and set `heights` to the densities."""
    flat, spans = quadrature
    last = logs.size - 1
    for i in range(logs.size):
        heights[i] = logs[i]
    exponentiate(heights)
    for i in range(logs.size):
        masses[i] = flat[i] * heights[i]
    inner_span_count = min(spans.size, last)
    for i in range(inner_span_count):
        slope = logs[i + 1] - logs[i]
        masses[i] += spans[i] * integrate_half_hat(heights[i], heights[i + 1], slope)
    for i in range(inner_span_count):
        slope = logs[i] - logs[i + 1]
        masses[i + 1] += spans[i] * integrate_half_hat(
            heights[i + 1], heights[i], slope
        )
    if spans.size > last:  # The span that wraps around a periodic grid.
        slope = logs[0] - logs[last]
        masses[last] += spans[last] * integrate_half_hat(
            heights[last], heights[0], slope
        )
        masses[0] += spans[last] * integrate_half_hat(heights[0], heights[last], -slope)


@kernel
def normalise(quadrature: Quadrature, logs: Array) -> Array:
    """Shift `logs` in place so that the area is 1, and return the masses."""
    masses = np.empty(logs.size)
    max_log = -np.inf
    for i in range(logs.size):
        max_log = logs[i] if logs[i] > max_log else max_log
    for i in range(logs.size):
        logs[i] -= max_log
    integrate(quadrature, logs, masses)
    area = sum_values(masses)
    log_area = np.log(area)
    for i in range(logs.size):
        masses[i] *= 1 / area
        logs[i] -= log_area
    return masses
