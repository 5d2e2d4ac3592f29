"""The densities that fields define: alone, tilting a base, or convolved with noise."""

from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.logprob.abstract import _logccdf_helper, _logcdf_helper
from pymc.logprob.transform_value import TransformedValue
from pytensor.gradient import disconnected_grad
from pytensor.graph import Constant
from pytensor.tensor import TensorVariable

from pmfield.core.grid import Grid
from pmfield.kernels.compile import Array
from pmfield.kernels.density.likelihood import TINY
from pmfield.pymc.arguments import is_known
from pmfield.pymc.batches import enumerate_rows
from pmfield.pymc.convolution import ConvolvedDensity
from pmfield.pymc.piecewise import (
    PiecewiseDensity,
    apply_weights,
    compute_log_density,
    get_origin,
    sum_log_density,
)
from pmfield.pymc.special import use_numeric_shape_gradients
from pmfield.pymc.total import with_total

# A power tail is tabulated at these multiples of its scale. The mass beyond is 1e-66.
_TAIL_DISTANCES = np.array([0.1, 0.25, 0.5, 1, 3, 10, 1e2, 1e6])
# The tail of a base is tabulated at these fractions of its outermost piece's mass.
_TAIL_FRACTIONS = np.array([0.5, 0.2, 0.05, 1e-2, 1e-3, 1e-5, 1e-8])
# Beyond them it falls by one nat for each length of the last step.
_FAR_STEPS = 1e6


@dataclass(frozen=True)
class FieldCurve:
    """The density of each point's `row` of `fields`. If `wraps`, it is periodic.

    With `mean_and_sd`, it is shifted and stretched to have those moments.
    """

    grid: Grid
    interpolate: bool
    wraps: bool
    fields: TensorVariable
    row: TensorVariable
    mean_and_sd: tuple[Any, Any] | None = field(default=None, kw_only=True)

    @cached_property
    def pieces(self) -> PiecewiseDensity:
        return PiecewiseDensity.from_fields(self.fields, self.grid, self.interpolate)

    @cached_property
    def origin_and_length(self) -> tuple[Any, Any]:
        """x = origin + length u, where u is the axis of `pieces`."""
        if self.mean_and_sd is None:
            return np.float64(get_origin(self.grid)), np.float64(self.grid.length)
        mean, sd = self.mean_and_sd
        points, weights = self.pieces.build_moment_rule()
        moments = self._select_rows(pt.exp(self._evaluate_fields(points)) @ weights)
        unit_mean, mean_square = (moments[..., k] / moments[..., 0] for k in (1, 2))
        length = sd / pt.sqrt(mean_square - unit_mean**2)
        return mean - length * unit_mean, length

    def to_unit(self, x: Any) -> tuple[TensorVariable, Any]:
        """Return x on the axis of `pieces`, and the log of the slope of that map."""
        u = self._to_unit_axis(x)
        return u - pt.floor(u) if self.wraps else u, -np.log(self.origin_and_length[1])

    def from_unit(self, u: Any) -> TensorVariable:
        origin, length = self.origin_and_length
        return origin + length * u

    def logp(self, x: Any) -> TensorVariable:
        u, log_slope = self.to_unit(x)
        return self._compute_unit_logp(self.row, u) + log_slope

    def summable_logp(self, x: Any, weights: Any) -> TensorVariable:
        """`logp` times `weights`, with a cheaper formula for a sum over data."""
        is_latent = x.owner and isinstance(x.owner.op, TransformedValue)
        # Sufficient statistics save nothing if u changes with each draw.
        if is_latent or not is_known(self.to_unit(pt.zeros(()))[0]):
            return apply_weights(self.logp(x), weights)
        u, log_slope = self.to_unit(x)
        # PyTensor removes the zero gradient of these terms, but could not in a kernel.
        terms = apply_weights(self.pieces.log_density(self.row, u) + log_slope, weights)
        if terms.ndim == 0:
            return terms
        total = sum_log_density(
            self.fields, self.grid, self.interpolate, self.row, u, weights
        )
        log_slopes = pt.broadcast_arrays(apply_weights(log_slope, weights), u, self.row)
        return with_total(terms, total + log_slopes[0].sum())

    def log_tail_mass(self, x: Any, upper: bool) -> TensorVariable:
        u = self._to_unit_axis(x)
        if upper:
            return self.pieces.reflect().log_mass_below(self.row, -u)
        return self.pieces.log_mass_below(self.row, u)

    def log_interval_mass(self, lower: Any, upper: Any) -> TensorVariable:
        """The log probability of an interval, from the smaller tails for accuracy."""
        ends = [lower, upper]
        period_count = 0.0
        if self.wraps:
            first_period, last_period = (pt.floor(self._to_unit_axis(x)) for x in ends)
            ends = [self.wrap_values(x) for x in ends]
            period_count = last_period - first_period
        below, above = (
            [self._tail_mass(x, side) for x in ends] for side in (False, True)
        )
        mass = pt.switch(below[0] < 0.5, below[1] - below[0], above[0] - above[1])
        return pt.log(pt.maximum(mass + period_count, 0.0) + TINY)

    def icdf(self, probability: Any) -> TensorVariable:
        return pt.minimum(
            self.from_unit(self.pieces.quantile(self.row, probability)),
            np.float64(self.grid.upper),
        )

    def tabulate(self, shape: Any) -> tuple[Any, ...]:
        """Return K, and K knots and log densities that span the support.

        They have one row, or one for each entry of `shape`.
        """
        knots, heights = self._tabulate_rows()
        tables = (
            pt.broadcast_to(x, (*shape, x.shape[-1])) if x.ndim > 1 else x
            for x in (knots, heights)
        )
        return knots.shape[-1], *tables

    def _tabulate_rows(self) -> tuple[TensorVariable, TensorVariable]:
        knots = self.pieces.knots
        tails = np.outer(self.pieces.tails, _TAIL_DISTANCES)
        u = np.unique(np.r_[knots[0] - tails[0], knots, knots[-1] + tails[1]])
        logs = self._select_rows(self._evaluate_fields(u))
        origin, length = (pt.as_tensor(x)[..., None] for x in self.origin_and_length)
        return origin + length * u, logs - pt.log(length)

    def _compute_unit_logp(self, row: Any, u: Any) -> TensorVariable:
        return compute_log_density(self.fields, self.grid, self.interpolate, row, u)

    def _evaluate_fields(self, u: Array) -> TensorVariable:
        """Return each field's log density at the points u, on the last axis."""
        rows = enumerate_rows(self.fields)
        return self._compute_unit_logp(rows.reshape((-1, 1)) if rows.ndim else rows, u)

    def _select_rows(self, table: TensorVariable) -> TensorVariable:
        return table[self.row] if table.ndim > 1 else table

    def wrap_values(self, x: Any) -> TensorVariable:
        if not self.grid.periodic:
            return x
        return x - np.float64(self.grid.length) * pt.floor(self._to_unit_axis(x))

    def _tail_mass(self, x: Any, upper: bool) -> TensorVariable:
        """An infinite x is replaced first, because it would make the gradient NaN."""
        finite = pt.switch(pt.isinf(x), self._get_finite_point(), x)
        is_whole_mass = ((x < 0) if upper else (x > 0)).astype("float64")
        return pt.switch(
            pt.isinf(x), is_whole_mass, pt.exp(self.log_tail_mass(finite, upper))
        )

    def _get_finite_point(self) -> Any:
        return self.grid.centers[0]

    def _to_unit_axis(self, x: Any) -> TensorVariable:
        origin, length = self.origin_and_length
        if self.mean_and_sd is None:
            return (x - origin) / length
        # An infinite x would make the gradient in `length` NaN.
        finite = pt.switch(pt.isinf(x), 0.0, x)
        return pt.switch(pt.isinf(x), x, (finite - origin) / length)


@dataclass(frozen=True)
class TiltedCurve(FieldCurve):
    """The density of x, if the base's cdf at x has the field's density."""

    base: TensorVariable

    def to_unit(self, x: Any) -> tuple[TensorVariable, Any]:
        u = pt.clip(pt.exp(self._apply(_logcdf_helper, x)), 0, 1)
        return u, pm.logp(self.base, x, warn_rvs=False)

    def log_tail_mass(self, x: Any, upper: bool) -> TensorVariable:
        log_u = self._apply(_logccdf_helper if upper else _logcdf_helper, x)
        pieces = self.pieces.reflect(about=1.0) if upper else self.pieces
        return pieces.log_mass_below(self.row, pt.exp(log_u), log_u)

    def from_unit(self, u: Any) -> TensorVariable:
        return self._apply(partial(pm.icdf, warn_rvs=False), u)

    def icdf(self, probability: Any) -> TensorVariable:
        return self.from_unit(self.pieces.quantile(self.row, probability))

    def _tabulate_rows(self) -> tuple[TensorVariable, TensorVariable]:
        # The outer pieces are subdivided, since they hold the tails of the base.
        knots = self.pieces.knots
        below, above = knots[1] * _TAIL_FRACTIONS, (1 - knots[-2]) * _TAIL_FRACTIONS
        u = np.r_[below[::-1], knots[1:-1], 1 - above]
        pieces = np.searchsorted(knots, u, side="right") - 1
        column = (slice(None),) + (None,) * self.row.ndim
        x = self.from_unit(pt.constant(u)[column])
        logs = pt.moveaxis(pm.logp(self.base, x, warn_rvs=False), 0, -1)
        logs += self.pieces.left[:, pieces][self.row]
        x = pt.moveaxis(x, 0, -1)
        # One more piece on each side reaches the bound, or falls for practically ever.
        ends, end_logs = [], []
        for outer, inner, probability in (0, 1, 0.0), (-1, -2, 1.0):
            bound = disconnected_grad(self.from_unit(np.float64(probability)))
            far = x[..., outer] + _FAR_STEPS * (x[..., outer] - x[..., inner])
            ends.append(pt.switch(pt.isinf(bound), far, bound)[..., None])
            end_logs.append(
                (logs[..., outer] - _FAR_STEPS * pt.isinf(bound))[..., None]
            )
        return (
            pt.concatenate([ends[0], x, ends[1]], axis=-1),
            pt.concatenate([end_logs[0], logs, end_logs[1]], axis=-1),
        )

    def _apply(self, function: Any, x: Any) -> TensorVariable:
        inputs = [pt.as_tensor(x), *self.base.owner.inputs]
        return use_numeric_shape_gradients(function(self.base, inputs[0]), inputs)

    def _get_finite_point(self) -> Any:
        return disconnected_grad(pm.icdf(self.base, 0.5, warn_rvs=False))


@dataclass(frozen=True)
class NoisyCurve(FieldCurve):
    """A value of the field's density plus a Gaussian error with the sd `noise`."""

    noise: TensorVariable

    @cached_property
    def convolved(self) -> ConvolvedDensity:
        return ConvolvedDensity.from_pieces(self.pieces, self.grid.periodic)

    @cached_property
    def unit_noise(self) -> TensorVariable:
        """The noise on the unit axis. 0 is replaced by a negligible positive value."""
        min_noise = 1e-6 * np.diff(self.pieces.knots).min()
        return pt.switch(
            self.noise >= 0,
            pt.maximum(self.noise / self.origin_and_length[1], min_noise),
            np.nan,
        )

    def logp(self, x: Any) -> TensorVariable:
        u, log_slope = self.to_unit(x)
        noisy = (
            pt.log(self.convolved.density(self.row, u, self.unit_noise) + TINY)
            + log_slope
        )
        if isinstance(self.noise, Constant) and self.noise.data.all():
            return noisy
        return pt.switch(pt.eq(self.noise, 0), super().logp(x), noisy)

    def log_tail_mass(self, x: Any, upper: bool) -> TensorVariable:
        support = self.grid.support if self.grid.periodic else (-np.inf, np.inf)
        if upper:
            return self.log_interval_mass(x, np.float64(support[1]))
        return self.log_interval_mass(np.float64(support[0]), x)

    def log_interval_mass(self, lower: Any, upper: Any) -> TensorVariable:
        start, end = (self._to_unit_axis(pt.as_tensor(x)) for x in (lower, upper))
        if self.grid.periodic:
            start, end = start - pt.floor(start), end - pt.floor(start)
        return pt.log(
            self.convolved.interval_mass(self.row, start, end, self.unit_noise) + TINY
        )

    def draw_truncated(self, rng: Any, lower: Any, upper: Any, shape: Any) -> Any:
        """Return the next generator, and values truncated to [lower, upper]."""
        start, end = (self._to_unit_axis(x) for x in (lower, upper))
        rng, u = self.convolved.draw_truncated(
            rng, self.row, start, end, self.unit_noise, shape
        )
        return rng, pt.clip(self.from_unit(u), lower, upper)
