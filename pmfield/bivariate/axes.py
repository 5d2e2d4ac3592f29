"""The map between each column and the latent axis on which the models are fitted.

An axis is usually the standardised column. If the column has point masses or gross
outliers, the axis is its normal score instead, and a point mass is an interval of it.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pmfield.bivariate.margin import clip_quantiles, get_rank_density, move_off_bounds
from pmfield.core.density import Density
from pmfield.data.support import Support
from pmfield.kernels.compile import Array
from pmfield.results.fit import Fit


@dataclass(frozen=True, eq=False)
class Axis:
    support: Support
    start: float  # On a circle, x is first wrapped into the turn that begins here.
    center: float
    scale: float
    density: Density  # The continuous law of the standardised column.
    is_rank_based: bool = False
    # The column's own fit, if probabilities of its recorded values must follow that.
    column: Fit | None = None
    cdf_offset: float = 0.0  # On a circle, the column's cdf where the axis begins.

    @property
    def latent_density(self) -> Density:
        if not self.is_rank_based:
            return self.density
        return get_rank_density(self.density.periodic)

    def standardize(self, x: Array) -> Array:
        if self.support.periodic:
            x = self.start + (x - self.start) % self.support.length
        return (x - self.center) / self.scale

    def unstandardize(self, z: Array) -> Array:
        x = self.support.wrap(self.center + self.scale * z)
        return np.clip(x, self.support.lower, self.support.upper)

    def to_latent(self, x: Array, size: float) -> Array:
        """Map x by the continuous law. `size` sets how far a value leaves a bound."""
        z = move_off_bounds(self.standardize(x).clip(-1e100, 1e100), self.density, size)
        if not self.is_rank_based:
            return z
        return self.latent_density.ppf(clip_quantiles(self.density.cdf(z)))

    def from_latent(self, t: Array) -> Array:
        if self.is_rank_based:
            t = self.density.ppf(clip_quantiles(self.latent_density.cdf(t)))
        return self.unstandardize(t)

    def compute_log_jacobian(self, x: Array, t: Array) -> Array | float:
        """Return log dt/dx at values x, whose latent values are t."""
        if not self.is_rank_based:
            return -float(np.log(self.scale))
        logs = self.density.logpdf(self.standardize(x)) - np.log(self.scale)
        return logs - self.latent_density.logpdf(t)

    def to_recorded_quantiles(self, x: Array) -> Array:
        """Return the cdf of the recorded values. On a circle it gains 1 each turn."""
        assert self.column is not None
        if not self.support.periodic:
            return self.column.cdf(x)
        turns = np.floor((x - self.support.lower) / self.support.length)
        return turns + self.column.cdf(self.support.wrap(x)) - self.cdf_offset

    def from_recorded_quantiles(self, quantiles: Array) -> Array:
        assert self.column is not None
        return self.column.ppf(clip_quantiles(self.wrap(quantiles + self.cdf_offset)))

    def wrap(self, quantiles: Array) -> Array:
        """Return quantiles in [0, 1]."""
        return quantiles % 1 if self.support.periodic else quantiles.clip(0, 1)

    def split_range(
        self, lower: float, upper: float, marginal: Density
    ) -> list[tuple[float, float]]:
        """Return the latent intervals of the recorded values in (lower, upper].

        With a `column`, they have its probability under the latent `marginal`.
        """
        start, end = self.latent_density.support()
        limits = np.array([lower, upper])
        is_open = np.isinf(limits)
        if self.support.periodic:
            limits[is_open] = np.array(self.support[:2])[is_open]
            if limits[1] - limits[0] >= self.support.length:
                return [(start, end)]
        elif lower > upper:
            raise ValueError(f"A range has lower > upper: {lower:g} and {upper:g}.")
        if self.column is None:
            a, b = self.standardize(limits).clip(start, end)
        else:
            quantiles = self.to_recorded_quantiles(limits)
            if self.support.periodic:  # An open end includes a value on the bound.
                quantiles[is_open] = (np.arange(2) - self.cdf_offset)[is_open]
                if quantiles[1] - quantiles[0] > 1 - 1e-12:
                    return [(start, end)]
            a, b = marginal.ppf(self.wrap(quantiles).round(14))
        intervals = [(a, b)] if a <= b else [(a, end), (start, b)]
        return [(a, b) for a, b in intervals if a < b]


class Axes(NamedTuple):
    """Both axes, in the order of the latent plane."""

    pair: tuple[Axis, Axis]
    is_swapped: bool  # Whether that order is the reverse of the columns'.

    def reorder[T: (Array, list[Array])](self, rows: T) -> T:
        """Convert between the order of the columns and that of the latent plane."""
        return rows[::-1] if self.is_swapped else rows

    def contains(self, points: Array) -> NDArray[np.bool_]:
        """Flag the user's points (2, n) that are finite and within the bounds."""
        is_inside = np.isfinite(points).all(axis=0)
        for axis, x in zip(self.pair, self.reorder(points), strict=True):
            if not axis.support.periodic:
                is_inside &= (x >= axis.support.lower) & (x <= axis.support.upper)
        return is_inside

    def to_latent(self, points: Array, size: float) -> Array:
        pairs = zip(self.pair, self.reorder(points), strict=True)
        return np.array([axis.to_latent(x, size) for axis, x in pairs])

    def from_latent(self, latent: Array) -> Array:
        return self.reorder(
            np.array(list(map(Axis.from_latent, self.pair, latent, strict=True)))
        )

    def compute_log_jacobian(self, points: Array, latent: Array) -> Array | float:
        x, y = map(
            Axis.compute_log_jacobian,
            self.pair,
            self.reorder(points),
            latent,
            strict=True,
        )
        return x + y


def create_axis(
    density: Density, support: Support, size: float, scale: float = 0.0
) -> Axis:
    """Return the axis that standardises a continuous `density`.

    A `scale` replaces the density's own, and leaves the column uncentred.
    A circle that is empty somewhere is cut open there, so that every base can serve.
    """
    knots, logs, start = density.knots, density.logs, support.lower
    lowest = int(logs.argmin())
    if support.periodic and np.exp(logs[lowest]) * support.length * size < 1:
        start = float(knots[lowest])
        knots = np.r_[knots[lowest:], knots[1 : lowest + 1] + support.length]
        logs = np.r_[logs[lowest:], logs[1 : lowest + 1]]
        density = Density(knots, logs, density.tails)
    center = 0.0
    if not scale:
        low, lower, center, upper, high = density.ppf([0.02, 0.16, 0.5, 0.84, 0.98])
        # The wider range serves where most of the mass is one narrow peak.
        scale = max((upper - lower) / 2, (high - low) / 20)
    knots, tails = (knots - center) / scale, density.tails / scale
    standardized = Density(knots, logs, tails, density.periodic)
    return Axis(support, start, center, scale, standardized)


def should_swap(points: Array, weights: Array) -> bool:
    """Test latent points by a statistic that changes sign when the axes are swapped.

    The search is not exactly symmetric, so it always gets the axes in one order.
    """
    x, y = np.tanh(points + 0.3)
    return bool(weights @ (x * x * (2 + y) - y * y * (2 + x)) < 0)
