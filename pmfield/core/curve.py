"""A continuous distribution whose log density is linear between knots."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from pmfield.kernels.compile import Array
from pmfield.kernels.density.curve import (
    build_quadrature_rule,
    compute_cdf,
    compute_log_density,
    compute_piece_masses,
    compute_quantiles,
)


class Curve:
    """The continuous part of a `Density`, normalised. Its arrays are not checked."""

    def __init__(self, knots: Array, logs: Array, tails: Array) -> None:
        self._masses, log_area = compute_piece_masses(knots, logs, tails)
        # Normalised logs are left unchanged, so that a copy equals its original.
        if abs(log_area) >= 1e-12:
            logs = logs - log_area
            self._masses = compute_piece_masses(knots, logs, tails)[0]
        self.knots, self.logs, self.tails = knots, logs, tails

    def logpdf(self, x: Array) -> Array:
        return _apply_kernel(compute_log_density, self.knots, self.logs, self.tails, x)

    def cdf(self, x: Array) -> Array:
        return _apply_kernel(compute_cdf, *self._ascending, x)

    def sf(self, x: Array) -> Array:
        return _apply_kernel(compute_cdf, *self._mirrored, -x)

    def ppf(self, q: Array) -> Array:
        return _apply_kernel(compute_quantiles, *self._ascending, q)

    def isf(self, q: Array) -> Array:
        return -_apply_kernel(compute_quantiles, *self._mirrored, q)

    def build_quadrature(self, mass: float) -> tuple[Array, Array]:
        """Return Gauss-Legendre nodes, with weights that sum to `mass`."""
        masses = self._masses * mass
        return build_quadrature_rule(self.knots, self.logs, self.tails, masses)

    def insert_knots(self, points: Array) -> Curve:
        """Return the same curve, with knots added at the `points` in its range."""
        points = points[(points > self.knots[0]) & (points < self.knots[-1])]
        knots = np.concatenate((self.knots, points))
        logs = np.concatenate((self.logs, self.logpdf(points)))
        order = knots.argsort(kind="stable")
        return Curve(knots[order], logs[order], self.tails)

    def rotate(self, start: float) -> Curve:
        """Return one period of a periodic curve, from `start` onwards."""
        period = self.knots[-1] - self.knots[0]
        knots = np.concatenate([self.knots + turn * period for turn in (-1, 0, 1)])
        logs, ends = np.tile(self.logs, 3), np.array([start, start + period])
        first_log, last_log = np.interp(ends, knots, logs)
        inside = (knots > ends[0]) & (knots < ends[1])
        return Curve(
            np.concatenate((ends[:1], knots[inside], ends[1:])),
            np.concatenate(([first_log], logs[inside], [last_log])),
            self.tails,
        )

    def find_superlevel_set(self, log_level: float) -> Array:
        """Return the (k, 2) intervals in which the log density reaches `log_level`."""
        # A slight tilt towards the median picks one interval where the curve is flat.
        knots, logs = self.knots, self.logs - 1e-6 * (self._ascending[3] - 0.5) ** 2
        changes = np.diff(np.r_[0, logs >= log_level, 0])
        inner = np.column_stack(
            [np.flatnonzero(changes > 0), np.flatnonzero(changes < 0) - 1]
        )
        outer = (inner + np.array([-1, 1])).clip(0, knots.size - 1)
        drops = np.maximum(logs[inner] - logs[outer], 1e-300)
        fractions = np.minimum((logs[inner] - log_level) / drops, 1)
        return knots[inner] + fractions * (knots[outer] - knots[inner])

    @cached_property
    def _ascending(self) -> tuple[Array, Array, Array, Array]:
        return self.knots, self.logs, self.tails, _accumulate_masses(self._masses)

    @cached_property
    def _mirrored(self) -> tuple[Array, Array, Array, Array]:
        """The curve of -x, whose cdf is `sf` with full precision in the upper tail."""
        logs, tails = self.logs[::-1].copy(), self.tails[::-1].copy()
        return -self.knots[::-1], logs, tails, _accumulate_masses(self._masses[::-1])


def _accumulate_masses(masses: Array) -> Array:
    totals = masses.cumsum()
    return totals[:-1] / totals[-1]


def _apply_kernel(kernel: Callable[..., Array], *arguments: Any) -> Array:
    """Call a kernel on its last argument, which may have any shape."""
    x = np.asarray(arguments[-1])
    flat = x.ravel()
    if not flat.flags.writeable:  # Numba would compile another signature for it.
        flat = flat.copy()
    return kernel(*arguments[:-1], flat).reshape(x.shape)[()]
