"""Integrals along lines of the latent plane: slices, marginals and rectangles.

A ridge may be far thinner than any fixed mesh, so the panels of each line adapt.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import expit, logsumexp

from pmfield.bivariate.average import Average
from pmfield.bivariate.component import Component
from pmfield.bivariate.ensemble import Batch, Ensemble
from pmfield.kernels.bivariate.basis import Indices
from pmfield.kernels.compile import Array

type Interval = tuple[float, float]

WHOLE_LINE = -np.inf, np.inf
_MAX_DEPTH = 40
_MAX_PANELS = 200_000
_LOG_ZERO = -1e30  # Unlike -inf, it allows differences.
_MIN_LOG_FRACTION = -14.0  # No draw can make a lighter panel matter.


class Panels(NamedTuple):
    """The subintervals of several integrals, in the order of their lines."""

    lines: Indices
    nodes: Array  # The heaviest node of each panel.
    log_masses: Array

    def compute_log_totals(self) -> Array:
        return np.logaddexp.reduceat(self.log_masses, self._find_starts())

    def compute_log_means(self, values: Array) -> Array:
        """Return the log of the mean of positive `values` (s, panels) on each line."""
        weighted = values * np.exp(self._compute_log_fractions())
        return np.log(np.add.reduceat(weighted, self._find_starts(), axis=1) + 1e-300)

    def drop_negligible(self) -> Panels:
        kept = self._compute_log_fractions() >= _MIN_LOG_FRACTION
        return Panels(self.lines[kept], self.nodes[kept], self.log_masses[kept])

    def _find_starts(self) -> Indices:
        return np.flatnonzero(np.diff(self.lines, prepend=-1))

    def _compute_log_fractions(self) -> Array:
        return self.log_masses - self.compute_log_totals()[self.lines]


def integrate_adaptively(
    log_integrand: Callable[[Indices, Array], Array],
    breakpoints: Array,
    tolerance: float,
) -> Panels:
    """Apply Simpson's rule to each row of `breakpoints`, and halve inaccurate panels.

    The error estimate uses the parabola through a panel's three logs, which shows a
    narrow peak from far away. `log_integrand(lines, t)` evaluates each line at t.
    """
    breakpoints = np.sort(breakpoints, axis=1)
    lines = np.broadcast_to(np.arange(len(breakpoints))[:, None], breakpoints.shape)
    logs = log_integrand(lines.ravel(), breakpoints.ravel()).reshape(breakpoints.shape)
    logs = np.maximum(logs, _LOG_ZERO)
    has_width = np.diff(breakpoints, axis=1) > 0
    lines = lines[:, 1:][has_width]
    a, b = breakpoints[:, :-1][has_width], breakpoints[:, 1:][has_width]
    left, right = logs[:, :-1][has_width], logs[:, 1:][has_width]
    log_lower_bounds = np.full(len(breakpoints), 10 * _LOG_ZERO)
    finished = []
    for depth in range(_MAX_DEPTH + 1):
        midpoints, log_widths = (a + b) / 2, np.log(b - a)
        center = np.maximum(log_integrand(lines, midpoints), _LOG_ZERO)
        lowest = np.minimum(center, np.minimum(left, right))
        np.maximum.at(log_lower_bounds, lines, lowest + log_widths)

        curvature, slope = center - (left + right) / 2, (right - left) / 2
        vertex = np.clip(slope / (2 * np.maximum(curvature, 1e-9)), -1, 1)
        peak = np.maximum(center + vertex * (slope - curvature * vertex), center)
        error = np.minimum(np.abs(curvature) + slope**2 / 4, 3) ** 2 / 15 + 1e-300
        split = peak + log_widths + np.log(error / tolerance) > log_lower_bounds[lines]
        split &= (a < midpoints) & (midpoints < b)
        split &= depth < _MAX_DEPTH and a.size < _MAX_PANELS

        terms = np.array([center + np.log(4), left, right])
        log_masses = np.logaddexp.reduce(terms) + log_widths - np.log(6)
        # At an edge the midpoint may be all but empty, and a draw's ratio there huge.
        nodes = np.choose(terms.argmax(axis=0), [midpoints, a, b])
        finished.append((lines[~split], nodes[~split], log_masses[~split]))
        if not split.any():
            break
        lines = np.tile(lines[split], 2)
        halves = (a, midpoints), (midpoints, b), (left, center), (center, right)
        a, b, left, right = (np.r_[low[split], high[split]] for low, high in halves)
    lines, nodes, log_masses = map(np.concatenate, zip(*finished, strict=True))
    order = np.lexsort((nodes, lines))
    return Panels(lines[order], nodes[order], log_masses[order])


def stack_points(axis: int, fixed: Array, free: Array) -> Array:
    """Return points (2, n) with `fixed` on `axis` and `free` on the other."""
    return np.array([free, fixed] if axis else [fixed, free])


def _integrate_slices(
    component: Component,
    axis: int,
    positions: Array,
    limits: Interval = WHOLE_LINE,
    tolerance: float = 1e-3,
) -> Panels:
    """Integrate within `limits` along the lines where `axis` has these `positions`."""
    other = component.base.margins[1 - axis]
    common = np.r_[other.breakpoints, [end for end in limits if np.isfinite(end)]]
    specific = component.base.find_breakpoints(axis, positions)
    breakpoints = np.hstack([np.tile(common, (positions.size, 1)), specific])
    return integrate_adaptively(
        lambda lines, t: component.logpdf(stack_points(axis, positions[lines], t)),
        breakpoints.clip(*other.density.support()).clip(*limits),
        tolerance,
    )


def choose_marginal_knots(average: Average, axis: int) -> Array:
    """Return knots that resolve both the margin and the average's own marginal."""
    points, masses = average.nodes
    margin = average.margins[axis]
    order = np.argsort(points[axis])
    cdf = masses[order].cumsum() - masses[order] / 2
    quantiles = np.interp(
        expit(np.sinh(np.linspace(-3, 3, 90))), cdf, points[axis, order]
    )
    knots = np.union1d(quantiles, margin.density.knots)
    offsets = (knots[-1] - knots[0]) * (1.5 ** np.arange(1, 16) - 1) / 20
    knots = np.r_[
        knots[0] - offsets, knots, knots[-1] + offsets, margin.discontinuities
    ]
    return np.unique(knots.clip(*margin.density.support()))


def choose_slice_knots(average: Average, axis: int, position: float) -> Array:
    """Return knots along one line, between which the log density is nearly linear."""
    slices = [
        _integrate_slices(component, axis, np.array([position]), tolerance=1e-8)
        for component in average.components
    ]
    logs = np.log(average.weights) + [s.compute_log_totals()[0] for s in slices]
    nodes = [slices[k].nodes for k in np.flatnonzero(logs > logs.max() - 12)]
    return np.unique(np.concatenate([average.margins[1 - axis].breakpoints, *nodes]))


def integrate_marginal(
    average: Average,
    ensemble: Ensemble,
    axis: int,
    knots: Array,
    limits: Interval = WHOLE_LINE,
) -> Array:
    """Integrate the other axis within `limits`, at each of the `knots` on `axis`.

    Return the logs for the estimate in the first row, and then those of each draw.
    """
    panels = {c: _integrate_slices(c, axis, knots, limits) for c in average.components}
    totals = {c: slices.compute_log_totals() for c, slices in panels.items()}
    logs = np.empty((1 + ensemble.size, knots.size))
    logs[0] = logsumexp(list(totals.values()), 0, average.weights[:, None])
    for batch in ensemble.batches:
        slices = panels[batch.component].drop_negligible()
        points = stack_points(axis, knots[slices.lines], slices.nodes)
        log_ratios = slices.compute_log_means(batch.compute_ratios(points))
        logs[1 + batch.draw_indices] = totals[batch.component] + log_ratios
    return logs


def integrate_rectangle(batch: Batch, x_range: Interval, y_range: Interval) -> Array:
    """Return each draw's mass in a rectangle that has an area and is within bounds."""
    component = batch.component
    margin = component.base.margins[0]
    (x, y), _ = batch.build_nodes()
    # Where a ridge enters and leaves the rectangle, the outer integrand has steps.
    inside = x[(y > y_range[0]) & (y < y_range[1])]
    breakpoints = np.r_[
        margin.breakpoints,
        margin.discontinuities,
        np.quantile(inside, np.linspace(0, 1, 9)) if inside.size else inside,
        [end for end in x_range if np.isfinite(end)],
    ]

    def integrate_slices(positions: Array) -> Panels:
        return _integrate_slices(component, 0, positions, y_range, 1e-4)

    outer = integrate_adaptively(
        lambda _, positions: integrate_slices(positions).compute_log_totals(),
        np.unique(breakpoints.clip(*x_range))[None],
        1e-5,
    ).drop_negligible()
    inner = integrate_slices(outer.nodes).drop_negligible()
    ratios = batch.compute_ratios(
        stack_points(0, outer.nodes[inner.lines], inner.nodes)
    )
    return np.exp(inner.compute_log_means(ratios) + outer.log_masses).sum(axis=1)
