"""Monotonic transforms of an axis, and rules that choose one for a sample."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pmfield.kernels.compile import Array

_MAX_EXPONENT = 200.0  # Far from overflow, even after squaring.
_NEWTON_STEPS = 5  # They reach double precision.


class Transform(NamedTuple):
    """An increasing map u(y), with w = (y - origin) / unit.

    "linear" is w, and "asinh" is asinh w. "log" is log w, mirrored if the unit is
    negative. "logit" is log(w / (1 - w)). "root" is the cube root of w, mirrored
    likewise. "folded root" is w^(1/5) - (1 - w)^(1/5), and "arcsine", which only saved
    results have, is asin √w.
    """

    name: str
    origin: float
    unit: float

    def forward(self, y: Array) -> Array:
        w = (y - self.origin) / self.unit
        if self.name == "linear":
            return w
        if self.name == "asinh":
            return np.arcsinh(w)
        if self.name == "root":
            return np.cbrt(w) * np.sign(self.unit)
        if self.name == "arcsine":
            return np.arcsin(np.sqrt(np.clip(w, 0, 1)))
        if self.name == "folded root":
            return np.clip(w, 0, 1) ** 0.2 - np.clip(1 - w, 0, 1) ** 0.2
        with np.errstate(divide="ignore"):
            logs = np.log(np.maximum(w, 0))
            if self.name == "log":
                return logs if self.unit > 0 else -logs
            return logs - np.log(np.maximum(1 - w, 0))

    def inverse(self, u: Array) -> Array:
        return self.origin + self.unit * self._invert_standardised(u)

    def compute_derivative(self, y: Array) -> Array:
        """Return du / dy."""
        if self.name == "asinh":  # The common case in `fit`, in fewer operations.
            return 1 / np.hypot(y - self.origin, self.unit)
        return np.exp(-self.log_slope(self.forward(y)))

    def log_slope(self, u: Array) -> Array:
        """Return log(dy / du)."""
        if self.name == "linear":
            logs = np.zeros_like(u)
        elif self.name == "asinh":
            logs = np.logaddexp(u, -u) - np.log(2)
        elif self.name == "log":
            logs = u if self.unit > 0 else -u
        elif self.name in ("root", "arcsine"):
            with np.errstate(divide="ignore"):
                logs = np.log(
                    3 * u**2 if self.name == "root" else np.abs(np.sin(2 * u))
                )
        elif self.name == "folded root":
            near = _invert_folded_root(u)
            with np.errstate(divide="ignore"):
                logs = np.log(5 / (near**-0.8 + (1 - near) ** -0.8))
        else:
            logs = -np.abs(u) - 2 * np.log1p(np.exp(-np.abs(u)))
        return logs + np.log(abs(self.unit))

    def convert(self, u: Array, other: Transform) -> tuple[Array, Array]:
        """Return the same points under another transform v, and log(dv / du) there."""
        if other == self:
            return u, np.zeros_like(u)
        # Going through y would lose digits to a large origin.
        shifted = other._replace(origin=other.origin - self.origin)
        v = shifted.forward(self.unit * self._invert_standardised(u))
        log_slopes = self.log_slope(u) - other.log_slope(v)
        return v, np.where(self.holds(u), log_slopes, -10 * _MAX_EXPONENT)

    def holds(self, u: Array) -> NDArray[np.bool_]:
        """Return whether each u can be inverted without overflow."""
        return (np.abs(u) < _MAX_EXPONENT) | (self.name == "linear")

    def _invert_standardised(self, u: Array) -> Array:
        if self.name == "linear":
            return u
        if self.name == "root":
            return np.maximum(u * np.sign(self.unit), 0) ** 3
        if self.name == "arcsine":
            return np.sin(np.clip(u, 0, np.pi / 2)) ** 2
        if self.name == "folded root":
            near = _invert_folded_root(u)
            return np.where(u < 0, near, 1 - near)
        u = np.clip(u, -_MAX_EXPONENT, _MAX_EXPONENT)
        if self.name == "asinh":
            return np.sinh(u)
        if self.name == "log":
            return np.exp(u if self.unit > 0 else -u)
        return 1 / (1 + np.exp(-u))


def _invert_folded_root(u: Array) -> Array:
    """Return min(w, 1 - w), by Newton's method on its fifth root."""
    distance = np.minimum(np.abs(u), 1)
    root = np.minimum(1 - distance, 0.5**0.2)
    for _ in range(_NEWTON_STEPS):
        other = (1 - root**5) ** 0.2
        root = root - (root - other + distance) / (1 + (root / other) ** 4)
    return root**5


def choose_linear_transform(values: Array) -> Transform:
    """Standardise by the median, and by the sd that a normal's quantiles would give."""
    low, median, high = np.quantile(values, [0.16, 0.5, 0.84])
    unit = (high - low) / 2 or np.abs(values - median).mean() or 1.0
    return Transform("linear", float(median), float(unit))


def choose_asinh_transform(values: Array) -> Transform | None:
    """Return a transform that compresses the long tails of `values`, if any."""
    low, first, median, third, high = np.quantile(values, [0, 0.25, 0.5, 0.75, 1])
    near, far = sorted((median - low, high - median))
    if near > 0 and far > 3 * near and near < 3 * (third - first):
        end = low if median - low == near else high
        distances = np.abs(values - end)
        # The origin lies beyond that end by the width of the nearest tenth of the data.
        gap = np.quantile(distances[distances > 0], 0.1)
        origin = end + np.sign(end - median) * gap
        return Transform("asinh", float(origin), float(gap / 2))
    if far > 8 * (third - first) > 0:
        return Transform("asinh", float(median), float(third - first))
    return None


def choose_unbounding_transform(
    values: Array, lower: float, upper: float
) -> Transform | None:
    """Return the transform that sends the bounds to infinity, if there are any."""
    if np.isfinite(upper - lower):
        return Transform("logit", lower, upper - lower)
    bound = lower if np.isfinite(lower) else upper
    if np.isinf(bound):
        return None
    return Transform("log", bound, float(np.median(values[values != bound] - bound)))
