"""The saved model average, as densities of y for one group or one covariate value."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pmfield.core.density import Density
from pmfield.core.draws import Draws
from pmfield.core.grid import Grid
from pmfield.core.transforms import Transform
from pmfield.data.support import Support
from pmfield.kernels.compile import Array
from pmfield.kernels.density.quadrature import Quadrature, normalise
from pmfield.regression.format_4.components import (
    Component,
    Selector,
    select_parameters,
)
from pmfield.regression.format_4.tails import MIN_LOG_DENSITY, Mesh, TailedMesh
from pmfield.regression.rows import Indices
from pmfield.results.fit import SUMMARY_DRAWS, Fit

_CONTAMINATION_COUNT = 0.5  # The weight of a heavy-tailed component, in observations.
_LOG_AXIS_PADDING = 1.5  # How far beyond its data a density keeps its shape there.
_MIN_SCALE_IN_ULPS = 1e4
# The random streams, by what they draw.
_DRIFT, _COMPONENT, _STATE, _SEPARATE, _POOLED, _FIT, _PARAMETERS = range(7)


class Point(NamedTuple):
    """A group, or a value of the covariate.

    Beyond the covariate's range, the density at the nearer end moves by `shift` on the
    axis u. Its location and log scale then vary with the two sds in `drift`.
    """

    selector: Selector
    shift: float = 0.0
    drift: tuple[float, float] = (0.0, 0.0)


@dataclass(frozen=True, eq=False)
class Posterior:
    """`components` share the weight that the pooled and the separate fits leave."""

    support: Support
    axis: Transform
    standardization: Array  # The coefficients of the centre and of the log scale of u.
    residual_knots: Array
    residual_range: Array  # Of the data.
    data_range: Array  # On `axis`. It may be infinite.
    size: float
    components: list[Component]
    weights: Array
    pooled: Fit | Posterior | None
    null_probability: float
    separate_fits: dict[int, Fit | Posterior]
    # A state is one prior probability that a group is fitted separately.
    state_probabilities: Array
    separate_probabilities: Array  # (states, groups)
    seed: int  # 0, unless this is a pooled or a separate fit.

    @cached_property
    def curve(self) -> Density:
        """The estimate, if there is only one group."""
        return self.compute_estimate(Point(0))[0]

    def compute_estimate(self, point: Point) -> tuple[Density, Grid, TailedMesh]:
        """Return the weighted mean of the components' modes, with its knots."""
        center, scale, inflation = self.compute_standardization(point)
        mesh, axis = self._build_mesh(point), self.axis
        u = center + mesh.offsets[None] / inflation
        logs = [
            c.compute_logs(
                select_parameters(c.gaussian.mode, point.selector)[None], u, axis
            )
            for c in self.components
        ]
        curves = self._list_other_curves(point)
        logs += [c.logpdf(axis.inverse(u)) + axis.log_slope(u) for c, _ in curves]
        weights = [weight for _, weight in curves]
        weights = [*(max(1 - sum(weights), 0.0) * self.weights), *weights]
        if self.seed == 0:
            logs.append(-2 * np.log1p(((u - center) / scale) ** 2 / 6))
            weights.append(_CONTAMINATION_COUNT / (self.size + 10))
        density = np.array(weights) @ np.exp(mesh.normalize(np.concatenate(logs)))
        mean_logs = np.log(density + np.exp(MIN_LOG_DENSITY))
        tailed = TailedMesh(mesh, mean_logs, self.support)
        grid = Grid.through(tailed.knots, self.support)
        curve = grid.build_curve(tailed.convert_logs(mean_logs[None])[0])
        return Density(*curve, grid.tails), grid, tailed

    def draw(self, point: Point, count: int) -> tuple[Density, Draws]:
        """Return the estimate, and draws that are joint with those at other points."""
        estimate, grid, tailed = self.compute_estimate(point)
        offsets = tailed.mesh.offsets[None]
        if any(point.drift):
            noise = self._create_rng(_DRIFT).standard_normal((2, count, 1))
            shifts, log_scales = np.reshape(point.drift, (2, 1, 1)) * noise
            offsets = (offsets - shifts) / np.exp(log_scales)
        center = self.compute_standardization(point)[0]
        u = np.broadcast_to(center + offsets, (count, offsets.shape[1]))

        logs = np.empty(u.shape)
        indices = self._choose_indices(self.weights, count, _COMPONENT)
        for k in np.unique(indices).tolist():
            component, rows = self.components[k], np.flatnonzero(indices == k)
            seed = self.seed, _PARAMETERS, k
            parameters = component.gaussian.draw(point.selector, rows.size, seed)
            logs[rows] = component.compute_logs(parameters, u[rows], self.axis)
        is_null = self.find_null_draws(count)
        if self.pooled and is_null.any():
            draws = self._pooled_draws
            logs[is_null] = self._interpolate_draws(
                self.pooled, draws.grid, draws.logs[:count][is_null], u[is_null]
            )
        is_separate = self._find_separate_draws(point, count) & ~is_null
        if is_separate.any():
            fit = self.separate_fits[int(point.selector)]
            draws = _draw_from(fit, int(is_separate.sum()), self.seed)
            logs[is_separate] = self._interpolate_draws(
                fit, draws.grid, draws.logs, u[is_separate]
            )

        logs = tailed.convert_logs(tailed.mesh.normalize(logs))
        unit = float(np.exp(-logs[0].max()))
        quadrature = Quadrature(np.zeros(grid.cells), grid.steps[:-1] / unit)
        quadrature.flat[[0, -1]] = grid.margins / unit
        for row in logs:
            normalise(quadrature, row)
        return estimate, Draws(grid, logs - np.log(unit), np.full(count, np.nan))

    def find_null_draws(self, count: int) -> NDArray[np.bool_]:
        weights = np.array([self._pooled_weight, 1 - self._pooled_weight])
        return self._choose_indices(weights, count, _POOLED) == 0

    def compute_standardization(self, point: Point) -> tuple[float, float, float]:
        """Return the centre and the scale of u, and the drift's factor on the scale."""
        center, log_scale = select_parameters(self.standardization, point.selector)
        axis = self.axis
        # If y is an exact function of the covariate, the scale is that of roundoff.
        y_ulp = np.spacing(abs(axis.origin) + abs(axis.inverse(center)))
        u_ulp = np.spacing(abs(center) + 1) + y_ulp * np.exp(-axis.log_slope(center))
        scale = float(max(np.exp(log_scale), _MIN_SCALE_IN_ULPS * u_ulp))
        return center, scale, float(np.hypot(1, point.drift[0] / scale))

    @property
    def _pooled_weight(self) -> float:
        return self.null_probability if self.pooled else 0.0

    @cached_property
    def _pooled_draws(self) -> Draws:
        assert self.pooled is not None
        return _draw_from(self.pooled, SUMMARY_DRAWS, self.seed)

    def _create_rng(self, *stream: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, *stream])

    def _choose_indices(self, weights: Array, count: int, stream: int) -> Indices:
        levels = (self._create_rng(stream).permutation(count) + 0.5) / count
        return np.searchsorted(weights.cumsum() / weights.sum(), levels)

    def _list_other_curves(self, point: Point) -> list[tuple[Density, float]]:
        """Return the pooled estimate and the group's separate one, with weights."""
        group, weight = point.selector, self._pooled_weight
        curves = [(_get_curve(self.pooled), weight)] if self.pooled else []
        if isinstance(group, int) and group in self.separate_fits:
            fraction = self.state_probabilities @ self.separate_probabilities[:, group]
            curve = _get_curve(self.separate_fits[group])
            curves.append((curve, (1 - weight) * float(fraction)))
        return curves

    def _find_separate_draws(self, point: Point, count: int) -> NDArray[np.bool_]:
        group = point.selector
        if not (isinstance(group, int) and group in self.separate_fits):
            return np.zeros(count, bool)
        states = self._choose_indices(self.state_probabilities, count, _STATE)
        levels = self._create_rng(_SEPARATE, group).random(count)
        return levels < self.separate_probabilities[states, group]

    def _build_mesh(self, point: Point) -> Mesh:
        center, scale, inflation = self.compute_standardization(point)
        axis, offsets = self.axis, scale * self.residual_knots
        if axis.name != "linear" and scale > 3:  # The knots would be far apart in y.
            positions = np.arange(0, offsets.size - 1, max(3 / scale, 0.125))
            offsets = np.interp(positions, np.arange(offsets.size), offsets)
        for curve, weight in self._list_other_curves(point):
            if weight > 0.05:  # Its sharp features need its own knots.
                knots = axis.forward(curve.knots) - center
                offsets = np.union1d(offsets, knots[np.isfinite(knots)])
        offsets = offsets * inflation
        y = axis.inverse(u := center + point.shift + offsets)
        # Near a bound, or at a large offset, neighbours may be nearly the same float.
        gaps = np.minimum(
            np.diff(y, prepend=self.support.lower), self.support.upper - y
        )
        is_kept = axis.holds(u) & (gaps > 32 * np.spacing(np.abs(y)))
        offsets, y, u = offsets[is_kept], y[is_kept], u[is_kept]
        padding, signs = 0.3 * np.abs(self.residual_range) + 4, np.array([-1, 1])
        outer = signs * np.inf
        if axis.name != "linear":
            max_padding = _LOG_AXIS_PADDING * max(1 / (scale * inflation), 1)
            padding = np.minimum(padding, max_padding)
            outer = self.data_range - center + signs * inflation
            outer = signs * np.maximum(signs * outer, min(scale, _LOG_AXIS_PADDING))
        inner = (self.residual_range + signs * padding) * scale * inflation
        cuts = np.searchsorted(offsets, [inner, outer])
        return Mesh(offsets, y, axis.log_slope(u), cuts[0], cuts[1])

    def _interpolate_draws(
        self, fit: Fit | Posterior, grid: Grid, logs: Array, u: Array
    ) -> Array:
        """Convert the `logs` of another fit's draws to log densities of `u`."""
        y, knots, curve = self.axis.inverse(u), grid.knots, _get_curve(fit)
        tails = curve.logpdf(y) - curve.logpdf(y.clip(knots[0], knots[-1]))
        body = [np.interp(x, knots, row) for x, row in zip(y, logs, strict=True)]
        return np.array(body) + tails + self.axis.log_slope(u)


def _get_curve(fit: Fit | Posterior) -> Density:
    return fit.curve if isinstance(fit, Posterior) else fit


def _draw_from(fit: Fit | Posterior, count: int, seed: int) -> Draws:
    if isinstance(fit, Posterior):
        return fit.draw(Point(0), count)[1]
    return fit.draws(count, np.random.default_rng([seed, _FIT]))
