"""One model's smooth law of y in each of many rows, or in each of many draws."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from pmfield.data.support import Support
from pmfield.kernels.compile import Array
from pmfield.kernels.regression.components import (
    COMPONENT_SIZE,
    LOG_SCALE,
    SKEW,
    TAIL,
    compute_component_quantiles,
)
from pmfield.kernels.regression.evaluation import evaluate_standard_law
from pmfield.regression.engine.axis import Axis
from pmfield.regression.engine.field import RankDensities
from pmfield.regression.engine.likelihoods import MAX_LOG_SCALE, MIN_SCALE
from pmfield.regression.engine.predictors import Predictors
from pmfield.regression.rows import Column, Indices
from pmfield.univariate.row_removal import snap

DENSITY, BELOW, ABOVE = 0, -1, 1  # The `side` of an evaluation.
# In ranges of the data: the stretch that gives a trend, and how far the trend goes on.
_TREND_SPAN, _MAX_DISTANCE = 0.15, 20.0
# Over one range of the data, the log scale drifts with this sd, up to the second.
_SCALE_DRIFT, _MAX_SCALE_DRIFT = 0.5, 1.0
_TAIL_POWER, _MIN_RADIUS, _MIN_RADIUS_RATIO = 6, 6.0, 1e-30
# Uncertainty adds at most these variances: in squared scales, and in the log scale.
_MAX_LOCATION_VARIANCE, _MAX_LOG_SCALE_VARIANCE = 3.0, 0.3
_FAR_RADII = 2.0  # Beyond this many radii, under 2% of a tail is left.
_TREND_DRIFT = 0.4  # The sd of a change in the location's slope, as a fraction of it.


class RowLaws:
    """The base law of each column of `base`, cut to the support and bent by `field`.

    Beyond `radius` scales from the location, a tail's mass falls as a fixed power.
    No data lie there, and a skewed Student tail would have no mean.
    """

    def __init__(
        self,
        axis: Axis,
        support: Support,
        contamination: float,
        base: Array,
        field: Array | None = None,
        radius: Array | float = np.inf,
    ) -> None:
        self._radii = np.broadcast_to(radius, base.shape[1])
        self.axis, self._support, self._contamination = axis, support, contamination
        self._base = np.ascontiguousarray(base)
        self.locations = base[0]
        self.scales = np.exp(base[1].clip(max=MAX_LOG_SCALE)).clip(MIN_SCALE)
        self._field = None if field is None else RankDensities(field)
        self._outside = None  # The base's probabilities beyond the two bounds.
        bounds = axis.forward(np.array(support[:2]))
        if np.isfinite(bounds).any():
            rows = np.arange(base.shape[1])
            self._outside = {
                side: self._evaluate_base(bound, rows, side)
                for side in (BELOW, ABOVE)
                for bound in [bounds[None]]
            }

    def evaluate(self, y: Array, side: int, rows: Indices | None = None) -> Array:
        """Return the density, or the probability on one side, at (rows or 1, k) `y`."""
        rows = np.arange(self.scales.size) if rows is None else rows
        inner = y.clip(*self._support[:2])
        u = self.axis.forward(inner)
        result = self._evaluate_bounded(u, rows, side)
        if side != DENSITY:
            if self._field is None:
                return result
            return self._field.evaluate(result, rows[:, None], side)
        logs = self.axis.compute_log_derivative(inner)
        logs = np.where((y == inner) & np.isfinite(logs), logs, -np.inf)
        result *= np.exp(np.minimum(logs, 700)) / self.scales[rows, None]
        if self._field is not None:
            ranks = self._evaluate_bounded(u, rows, BELOW)
            result *= self._field.evaluate(ranks, rows[:, None], DENSITY)
        return result

    def find_component_quantiles(self, scores: Array) -> Array:
        """Return y at these normal scores, as (rows, components, scores)."""
        z, radii = (
            compute_component_quantiles(self._base, scores),
            self._radii[:, None, None],
        )
        z = z.clip(-_FAR_RADII * radii, _FAR_RADII * radii)
        u = self.locations[:, None, None] + self.scales[:, None, None] * z
        return self.axis.inverse(u).clip(*self._support[:2])

    def _evaluate_bounded(self, u: Array, rows: Indices, side: int) -> Array:
        result = self._evaluate_base(u, rows, side)
        if self._outside is None:
            return result
        below, above = self._outside[BELOW][rows], self._outside[ABOVE][rows]
        # Each difference is precise on one side of the base's median.
        is_high = below[:, :1] > 0.5
        inside = np.where(is_high, -np.diff(above), np.diff(below)).clip(1e-300)
        if side == DENSITY:
            return result / inside
        return (
            (result - (below[:, :1] if side == BELOW else above[:, 1:])) / inside
        ).clip(0, 1)

    def _evaluate_base(self, u: Array, rows: Indices, side: int) -> Array:
        z = (u - self.locations[rows, None]) / self.scales[rows, None]
        radii = self._radii[rows, None]
        inner = np.ascontiguousarray(z.clip(-radii, radii))
        base = self._base.take(rows, axis=1)
        result = evaluate_standard_law(base, self._contamination, inner, side)
        is_infinite = np.isinf(z)
        for end in (BELOW, ABOVE):
            far = np.nonzero((end * z > radii) & ~is_infinite)
            if far[0].size:
                edges = inner[far][:, None]
                tails = evaluate_standard_law(
                    np.ascontiguousarray(base[:, far[0]]),
                    self._contamination,
                    edges,
                    end,
                )[:, 0]
                tails *= (
                    np.maximum(inner[far] / z[far], _MIN_RADIUS_RATIO) ** _TAIL_POWER
                )
                if side == DENSITY:
                    tails *= _TAIL_POWER / np.abs(z[far])
                result[far] = 1 - tails if side == -end else tails
        result[is_infinite] = np.sign(z[is_infinite]) * side < 0
        return result


@dataclass(frozen=True, eq=False)
class SmoothModel:
    name: str
    axis: Axis
    support: Support
    contamination: float
    base: Predictors
    field: Predictors | None = None
    # The tails are thinned beyond this residual, or beyond this range on the axis.
    radius: float = np.inf
    extent: tuple[float, float] = (-np.inf, np.inf)
    # The estimate is widened by this fraction of its predictors' posterior variance.
    predictive_weight: float = 0.0

    def coarsen_extremes(self) -> SmoothModel:
        """Round the limits of the tails, which the extreme rows determine."""
        cuts = np.array(self.axis.cuts)
        distances = np.abs(cuts - self.axis.transform.origin).clip(max=1e300)
        lower, upper = snap(cuts, distances / 8).tolist()
        first, last = snap(self.extent, np.ptp(self.extent) / 16).tolist()
        return replace(
            self,
            axis=self.axis._replace(cuts=(lower, upper)),
            radius=float(snap(self.radius, self.radius / 8)),
            extent=(first, last),
        )

    def compute_laws(self, x: Array, scale_factors: Array | float = 1.0) -> RowLaws:
        """Return each row's estimate. Beyond the data, the location's trend goes on."""
        if self.predictive_weight:
            base, variances = self.base.compute_moments(x)
        else:
            base = self.base.compute(x)
        base[1] += np.log(scale_factors)
        rows, inward, distances = find_extrapolated_rows(x, self.base.features.columns)
        if rows.size:
            slopes = (base[0, rows] - self.base.compute(inward)[0]) / _TREND_SPAN
            base[0, rows] += slopes * distances
        field = None if self.field is None else self.field.compute(x)
        if self.predictive_weight:
            _add_uncertainty(base, *(self.predictive_weight * v for v in variances))
        return self._create_laws(base, field, (x < 0) @ self.base.level_variances)

    def draw_laws(self, x: Array, count: int, seed: tuple[int, ...]) -> list[RowLaws]:
        """Return `count` draws for each row."""
        columns = self.base.features.columns
        base = self.base.draw(x, count, (*seed, 0))
        shifts, stretches, means = np.random.default_rng(seed).standard_normal(
            (3, count)
        )
        rows, inward, distances = find_extrapolated_rows(x, columns)
        if rows.size:
            ends, distances = base[rows], distances[:, None]
            inner = self.base.draw(inward, count, (*seed, 0))
            slopes = (ends[:, 0] - inner[:, 0]) / _TREND_SPAN
            drifts = np.hypot(np.exp(ends[:, 1]), _TREND_DRIFT * slopes)
            base[rows, 0] += distances * (slopes + drifts * shifts)
            base[rows, 1] += (
                np.minimum(_SCALE_DRIFT * distances, _MAX_SCALE_DRIFT) * stretches
            )
        variances = (x < 0) @ self.base.level_variances
        # The population's mean is uncertain, even if those of the seen levels are not.
        level_counts = np.array([column.level_count or 1 for column in columns])
        mean_variances = (x < 0) @ (self.base.level_variances[:, 0] / level_counts)
        base[:, 0] += mean_variances[:, None] ** 0.5 * means
        fields = (
            [None] * len(x)
            if self.field is None
            else self.field.draw(x, count, (*seed, 1))
        )
        return list(
            map(self._create_laws, base, fields, variances[:, None], strict=True)
        )

    def _create_laws(
        self, base: Array, field: Array | None, variances: Array
    ) -> RowLaws:
        """Widen the laws by the (rows, predictors) `variances` of unseen levels."""
        create = partial(RowLaws, self.axis, self.support, self.contamination)
        distances = np.maximum(base[0] - self.extent[0], self.extent[1] - base[0])
        radii = (
            (distances * np.exp(-base[1].clip(-MAX_LOG_SCALE)))
            .clip(max=self.radius)
            .clip(_MIN_RADIUS)
        )
        if not variances.any():
            return create(base, field, radii)
        base[1] += variances[:, 1]
        added = variances[:, 0] * np.exp(-2 * base[1])
        _widen_components(base, added)
        field = None if field is None else field / (1 + added) ** 2
        return create(base, field, radii * (1 + added) ** 0.5)


def _add_uncertainty(base: Array, location: Array, log_scale: Array) -> None:
    """Widen the one component of `base` in place, by these predictors' variances."""
    location = location * np.exp(-2 * base[1].clip(-MAX_LOG_SCALE))
    _widen_components(base, np.minimum(location, _MAX_LOCATION_VARIANCE))
    # A log scale of variance v gives Student's t with 1 / 2v degrees of freedom.
    base[2 + TAIL] += 3 * np.minimum(log_scale, _MAX_LOG_SCALE_VARIANCE)


def _widen_components(base: Array, variances: Array) -> None:
    """Add normal `variances`, in squared scales, to the components in place."""
    log_scales, skews, tails = (
        base[2 + index :: COMPONENT_SIZE] for index in (LOG_SCALE, SKEW, TAIL)
    )
    fractions = 1 / (1 + variances * np.exp(-2 * log_scales))
    log_scales -= np.log(fractions) / 2
    # That dilutes the standardised third and fourth cumulants.
    skews *= fractions**1.5
    tails *= fractions**2


def find_extrapolated_rows(
    x: Array, columns: Sequence[Column]
) -> tuple[Indices, Array, Array]:
    """Return the rows beyond the data, a point inside for each, and their distances.

    Distances are in ranges of the data. Each point is `_TREND_SPAN` inside the edge.
    """
    lower, upper, periods, level_counts = np.array(columns).T
    is_open = (periods == 0) & (level_counts == 0) & (lower < upper)
    edges = np.where(is_open, x.clip(lower, upper), x)
    rows = np.flatnonzero((edges != x).any(axis=1))
    ranges = np.where(is_open, upper - lower, 1.0)
    excesses = ((x - edges)[rows] / ranges).clip(-_MAX_DISTANCE, _MAX_DISTANCE)
    distances = np.abs(excesses).max(axis=1, initial=1e-300)
    inward = edges[rows] - _TREND_SPAN * ranges * excesses / distances[:, None]
    return rows, inward, distances
