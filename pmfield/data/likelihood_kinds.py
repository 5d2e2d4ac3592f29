"""The kinds of likelihood that a `Likelihoods` can hold. They check nothing.

Each has one entry per row in its arrays, and these methods:

- `select(positions)` returns a subset of the rows.
- `estimate_values()` returns each row's raw estimate and its standard error.
- `integrate(edges)` returns the (rows, cells) integrals of the likelihoods. The edges
  increase along the last axis, are shared or have a row each, and may be infinite.

A kind with a formula also has `evaluate(points)`, which is several times as fast.
"""

from typing import NamedTuple

import numpy as np
import scipy  # It loads scipy.special on first use.
from numpy.typing import NDArray

from pmfield.kernels.compile import Array
from pmfield.kernels.vector import exponentiate

type Positions = NDArray[np.intp]


def _difference_tails(tails: Array, is_upper: NDArray[np.bool_]) -> Array:
    """Return cell probabilities from each edge's smaller tail, which keeps digits."""
    masses = np.diff(np.where(is_upper, -tails, tails)) + np.diff(is_upper)
    return np.maximum(masses, 0.0)


def _take_logs(x: Array) -> Array:
    """Return logs that stay finite at 0, so that 0 times log 0 is 0."""
    return np.log(np.maximum(x, 1e-300))


def _exponentiate(logs: Array) -> Array:
    """Overwrite contiguous `logs`. The floor avoids slow subnormal numbers."""
    exponentiate(np.maximum(logs, -300.0, out=logs).reshape(-1))
    return logs


class Normal(NamedTuple):
    estimates: Array
    standard_errors: Array

    def select(self, positions: Positions) -> Normal:
        return Normal(self.estimates[positions], self.standard_errors[positions])

    def estimate_values(self) -> tuple[Array, Array]:
        return self.estimates, self.standard_errors

    def integrate(self, edges: Array) -> Array:
        z = (edges - self.estimates[:, None]) / self.standard_errors[:, None]
        return _difference_tails(scipy.special.ndtr(-np.abs(z)), z > 0)

    def evaluate(self, points: Array) -> Array:
        errors = self.standard_errors[:, None]
        z = (points - self.estimates[:, None]) * (1 / errors)
        return _exponentiate(-0.5 * z * z) * ((2 * np.pi) ** -0.5 / errors)


class Binomial(NamedTuple):
    successes: Array
    trials: Array

    def select(self, positions: Positions) -> Binomial:
        return Binomial(self.successes[positions], self.trials[positions])

    def estimate_values(self) -> tuple[Array, Array]:
        """The error is the sd of the likelihood, which is positive at 0 successes."""
        successes, trials = self
        mean = (successes + 1) / (trials + 2)
        estimates = np.divide(successes, trials, out=mean.copy(), where=trials > 0)
        return estimates, np.sqrt(mean * (1 - mean) / (trials + 3))

    def integrate(self, edges: Array) -> Array:
        a = self.successes[:, None] + 1
        b = self.trials[:, None] + 2 - a
        x = edges.clip(0, 1)
        is_upper = x > a / (a + b)
        tails = scipy.special.betainc(
            np.where(is_upper, b, a),
            np.where(is_upper, a, b),
            np.where(is_upper, 1 - x, x),
        )
        return _difference_tails(tails, is_upper) / (a + b - 1)

    def evaluate(self, points: Array) -> Array:
        k, n = self.successes[:, None], self.trials[:, None]
        logs = k * _take_logs(points) + (n - k) * _take_logs(1 - points)
        logs -= scipy.special.betaln(k + 1, n - k + 1) + np.log(n + 1)
        return _exponentiate(logs)


class Poisson(NamedTuple):
    counts: Array
    exposures: Array

    def select(self, positions: Positions) -> Poisson:
        return Poisson(self.counts[positions], self.exposures[positions])

    def estimate_values(self) -> tuple[Array, Array]:
        """The error is the sd of the likelihood, which is positive at a count of 0."""
        return self.counts / self.exposures, np.sqrt(self.counts + 1) / self.exposures

    def integrate(self, edges: Array) -> Array:
        means = edges.clip(0) * self.exposures[:, None]
        shapes = np.broadcast_to(self.counts[:, None] + 1, means.shape)
        is_upper, tails = means > shapes, np.empty(means.shape)
        tails[is_upper] = scipy.special.gammaincc(shapes[is_upper], means[is_upper])
        tails[~is_upper] = scipy.special.gammainc(shapes[~is_upper], means[~is_upper])
        return _difference_tails(tails, is_upper) / self.exposures[:, None]

    def evaluate(self, points: Array) -> Array:
        k, exposures = self.counts[:, None], self.exposures[:, None]
        logs = k * _take_logs(points) - exposures * points
        logs += k * np.log(exposures) - scipy.special.gammaln(k + 1)
        return _exponentiate(logs)


class LocationScale(NamedTuple):
    """Likelihoods that are one tabulated density, shifted and scaled for each row."""

    estimates: Array  # The medians.
    standard_errors: Array  # Those of normals with the same interquartile ranges.
    quantiles: Array  # Of the standardised density, which all the rows share.
    logits: Array  # Of the cdf at `quantiles`.

    def select(self, positions: Positions) -> LocationScale:
        return self._replace(
            estimates=self.estimates[positions],
            standard_errors=self.standard_errors[positions],
        )

    def estimate_values(self) -> tuple[Array, Array]:
        return self.estimates, self.standard_errors

    def integrate(self, edges: Array) -> Array:
        z = (edges - self.estimates[:, None]) / self.standard_errors[:, None]
        logits = np.interp(z, self.quantiles, self.logits, -np.inf, np.inf)
        return _difference_tails(scipy.special.expit(-np.abs(logits)), logits > 0)


class Samples(NamedTuple):
    """Posterior samples of all the rows, concatenated, and sorted within each row."""

    values: Array
    weights: Array  # 1 / (the prior density × the row's sample count).
    sizes: Positions  # The sample count of each row.

    @property
    def row_indices(self) -> Positions:
        return np.repeat(np.arange(self.sizes.size), self.sizes)

    def sum_by_row(self, terms: Array) -> Array:
        return np.add.reduceat(terms, self.sizes.cumsum() - self.sizes)

    def select(self, positions: Positions) -> Samples:
        sizes = self.sizes[positions]
        shifts = self.sizes.cumsum()[positions] - sizes.cumsum()
        indices = np.arange(sizes.sum()) + np.repeat(shifts, sizes)
        return Samples(self.values[indices], self.weights[indices], sizes)

    def estimate_values(self) -> tuple[Array, Array]:
        weights = self.weights / self.sum_by_row(self.weights).repeat(self.sizes)
        means = self.sum_by_row(weights * self.values)
        deviations = self.values - means.repeat(self.sizes)
        return means, np.sqrt(self.sum_by_row(weights * deviations**2))

    def integrate(self, edges: Array) -> Array:
        totals = self.sum_by_row(self.weights)
        cumulative = np.r_[0, np.cumsum(self.weights / totals.repeat(self.sizes))]
        # Complex numbers sort by real and then imaginary part: by row and then value.
        queries = np.empty((totals.size, edges.shape[-1]), complex)
        queries.real, queries.imag = np.arange(totals.size)[:, None], edges
        # The last cell is closed, so that it holds the samples on an upper bound.
        queries.imag[:, -1] = np.nextafter(queries.imag[:, -1], np.inf)
        ranks = np.searchsorted(self.row_indices + 1j * self.values, queries)
        return np.diff(cumulative[ranks]) * totals[:, None]

    def count_effective_samples(self, densities: Array) -> Array:
        """Return each row's Kish size, given a population's density at `values`."""
        terms = self.weights * densities + 1e-300
        terms /= self.sum_by_row(terms).repeat(self.sizes)
        return 1 / self.sum_by_row(terms**2)


class Table(NamedTuple):
    """Likelihoods that are linear between the points, and 0 outside them."""

    points: Array
    values: Array  # (rows, points)

    def select(self, positions: Positions) -> Table:
        return Table(self.points, self.values[positions])

    def estimate_values(self) -> tuple[Array, Array]:
        """Return the mean and the sd of each normalised likelihood."""
        points, values = self
        gaps = np.diff(points, prepend=points[0], append=points[-1])
        below, above = gaps[:-1], gaps[1:]
        # The moments of each point's triangular basis function, about the centre.
        center = (points[0] + points[-1]) / 2
        means = points - center + (above - below) / 3
        squares = means**2 + (below**2 + below * above + above**2) / 18
        moments = (below + above) * np.array([np.ones(points.size), means, squares])
        area, first, second = moments @ values.T
        variances = np.maximum(second / area - (first / area) ** 2, 0.0)
        return center + first / area, np.sqrt(variances + gaps[1:-1].min() ** 2 * 1e-12)

    def integrate(self, edges: Array) -> Array:
        points, values = self
        gaps, x = np.diff(points), np.atleast_2d(edges.clip(points[0], points[-1]))
        index = np.searchsorted(points[1:-1], x, "right")
        areas = np.zeros(values.shape)
        np.cumsum((values[:, 1:] + values[:, :-1]) * (gaps / 2), 1, out=areas[:, 1:])
        left, right = (np.take_along_axis(values, index + k, 1) for k in (0, 1))
        offsets = x - points[index]
        partial = offsets * (left + (right - left) * (offsets / gaps[index] / 2))
        cumulative = np.take_along_axis(areas, index, 1) + partial
        return np.maximum(np.diff(cumulative), 0.0)


type Kind = Normal | Binomial | Poisson | LocationScale | Samples | Table


def evaluate_at(kind: Kind, value: float) -> Array:
    """Return each row's likelihood at one value, or without a formula, around it."""
    if isinstance(kind, Normal | Binomial | Poisson):
        return kind.evaluate(np.array([value]))[:, 0]
    errors = kind.estimate_values()[1]
    # For samples, that is the box kernel estimate with Silverman's bandwidth.
    half_widths = errors * (
        1.8 * kind.sizes**-0.2 if isinstance(kind, Samples) else 1e-4
    )
    edges = value + np.outer(half_widths, [-1, 1])
    if isinstance(kind, Table):
        edges = edges.clip(kind.points[0], kind.points[-1])
    return (kind.integrate(edges) / np.diff(edges))[:, 0]
