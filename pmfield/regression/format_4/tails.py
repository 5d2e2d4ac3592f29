"""Convert log densities on a transformed axis to densities of y with light tails.

A heavy tail on a log axis has no mean. So beyond a cut, each density keeps its mass but
decays exponentially over two further knots, after which `Grid` adds its own tail.
"""

from typing import NamedTuple

import numpy as np

from pmfield.data.support import Support
from pmfield.kernels.compile import Array
from pmfield.regression.rows import Indices

MIN_LOG_DENSITY = -700.0
_MAX_TAIL_MASS = 0.005  # Of the estimate, beyond a cut.
_MAX_LOG_DECAY = 80.0  # Towards a distant bound.


class Mesh(NamedTuple):
    """The knots for one group or one value of the covariate."""

    offsets: Array  # From the centre, on the axis u.
    y: Array
    log_slopes: Array  # log(dy / du)
    inner_cuts: Indices  # The knots between which the data determine the shape.
    outer_cuts: Indices  # The knots beyond which no cut may lie.

    def normalize(self, logs: Array) -> Array:
        """Return each row of log densities of u with an area of 1."""
        logs = np.maximum(logs - logs.max(axis=1, keepdims=True), MIN_LOG_DENSITY)
        return logs - np.log(self.integrate(logs, slice(None)))[:, None]

    def integrate(self, logs: Array, span: slice) -> Array:
        return np.exp(logs[..., span]) @ _compute_trapezoid_weights(self.offsets[span])


def _compute_trapezoid_weights(points: Array) -> Array:
    halves = np.diff(points) / 2
    return np.append(halves, 0) + np.append(0, halves)


class _Tail(NamedTuple):
    span: slice  # The knots that it replaces, with the cut.
    knots: Array  # The inner one and the outer one.
    logs: Array  # At `knots`, for a mass of 1.


def _build_tail(
    mesh: Mesh, logs: Array, cut: int, direction: int, bound: float, median: float
) -> _Tail:
    span = slice(cut, None) if direction > 0 else slice(cut + 1)
    step = abs(mesh.y[cut] - mesh.y[cut - direction])
    distance = abs(bound - mesh.y[cut])
    gap = min(step, distance) / 4
    # This scale keeps the estimate nearly continuous across the cut.
    height = np.exp(max(logs[cut] - mesh.log_slopes[cut], MIN_LOG_DENSITY))
    scale = mesh.integrate(logs, span) / height
    scale = np.clip(scale, step, max(step, abs(mesh.y[cut] - median)))
    length, decay, area = scale, 1.0, scale
    if np.isfinite(distance):
        length = min(_MAX_LOG_DECAY * scale, 0.9 * (distance - gap))
        decay = length / scale * max(1 - scale / distance, 1e-6)
        area = length * -np.expm1(-decay) / decay
        area += (distance - gap - length) * np.exp(-decay)
    knots = mesh.y[cut] + direction * np.array([gap, gap + length])
    return _Tail(span, knots, -np.log(area) - np.array([0, decay]))


class TailedMesh:
    """A mesh with the cuts and the tails that suit the estimate `logs`."""

    def __init__(self, mesh: Mesh, logs: Array, support: Support) -> None:
        cdf = np.cumsum(np.exp(logs) * _compute_trapezoid_weights(mesh.offsets))
        low, high = np.searchsorted(cdf, [_MAX_TAIL_MASS, 1 - _MAX_TAIL_MASS]).tolist()
        first = max(min(mesh.inner_cuts[0], low - 1), mesh.outer_cuts[0] - 1, 1)
        last = min(max(mesh.inner_cuts[1], high + 1), mesh.outer_cuts[1], logs.size - 2)
        median = mesh.y[np.clip(np.searchsorted(cdf, 0.5), first + 1, last - 1)]
        lower = _build_tail(mesh, logs, first, -1, support.lower, median)
        upper = _build_tail(mesh, logs, last, 1, support.upper, median)
        self.mesh, self._tails, self._body = (
            mesh,
            (lower, upper),
            slice(first, last + 1),
        )
        self.knots = np.r_[lower.knots[::-1], mesh.y[self._body], upper.knots]

    def convert_logs(self, logs: Array) -> Array:
        """Convert rows of log densities of u on the mesh to those of y at `knots`."""
        masses = (self.mesh.integrate(logs, tail.span) for tail in self._tails)
        lower, upper = (
            np.log(mass + np.exp(MIN_LOG_DENSITY))[:, None] + tail.logs
            for mass, tail in zip(masses, self._tails, strict=True)
        )
        body = (logs - self.mesh.log_slopes)[:, self._body]
        return np.hstack([lower[:, ::-1], body, upper])
