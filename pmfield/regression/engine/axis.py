"""The axis on which a regression's location and scale act."""

from typing import NamedTuple

import numpy as np

from pmfield.core.transforms import (
    Transform,
    choose_asinh_transform,
    choose_linear_transform,
    choose_unbounding_transform,
)
from pmfield.data.support import Support
from pmfield.kernels.compile import Array

_CUT_MARGIN = 1.0  # Beyond the data, on the axis.


class Axis(NamedTuple):
    """An increasing map u(y), which is `transform` between `cuts` and straight beyond.

    A heavy tail on a log axis would have no mean, and nothing in the data supports it.
    """

    transform: Transform
    cuts: tuple[float, float] = (-np.inf, np.inf)  # In y.

    def forward(self, y: Array) -> Array:
        inner = np.clip(y, *self.cuts)
        u = self.transform.forward(inner)
        for cut, is_beyond in zip(self.cuts, (y < inner, y > inner), strict=True):
            if is_beyond.any():
                slope = self.transform.compute_derivative(np.array(cut))
                u = np.where(is_beyond, u + (y - cut) * slope, u)
        return u

    def inverse(self, u: Array) -> Array:
        cuts = np.array(self.cuts)
        ends = np.where(np.isinf(cuts), cuts, self.transform.forward(cuts))
        inner = np.clip(u, *ends)
        with np.errstate(invalid="ignore"):
            excess = np.exp(self.transform.log_slope(inner)) * (u - inner)
        return self.transform.inverse(inner) + np.where(u == inner, 0.0, excess)

    def compute_log_derivative(self, y: Array) -> Array:
        """Return log(du / dy), which is infinite on a bound that the axis removes."""
        return -self.transform.log_slope(self.transform.forward(np.clip(y, *self.cuts)))


def list_axes(values: Array, support: Support) -> list[Axis]:
    """Return the axes that may suit `values`, which lie strictly within `support`."""
    # A median could be a row, which a result that is saved without rows must not hold.
    center = float(values.clip(*np.quantile(values, [0.3, 0.7])).mean())
    axes = [Axis(choose_linear_transform(values)._replace(origin=center))]
    transforms = [asinh := choose_asinh_transform(values)]
    if asinh and asinh.origin == np.median(values):
        transforms = [asinh._replace(origin=center)]
    if unbounding := choose_unbounding_transform(values, *support[:2]):
        if unbounding.name == "log":
            unbounding = unbounding._replace(unit=center - unbounding.origin)
        # Gamma, Poisson and beta laws are nearly normal on these milder axes.
        milder = "root" if unbounding.name == "log" else "folded root"
        transforms = [unbounding._replace(name=milder), unbounding]
    for transform in filter(None, transforms):
        u = transform.forward(values)
        cuts = transform.inverse(
            np.array([u.min() - _CUT_MARGIN, u.max() + _CUT_MARGIN])
        )
        lower, upper = np.where(np.isinf(support[:2]), cuts, [-np.inf, np.inf])
        axes.append(Axis(transform, (float(lower), float(upper))))
    return axes
