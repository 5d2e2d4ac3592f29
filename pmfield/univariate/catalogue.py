"""The families that `fit` averages over, their prior weights, and its calibration."""

import math
from dataclasses import replace
from typing import NamedTuple

from pmfield.inference.calibration import UNCALIBRATED, Calibration
from pmfield.univariate.axes import Warp
from pmfield.univariate.families import reference
from pmfield.univariate.families.band_limited import BandLimited
from pmfield.univariate.families.breaks import Breaks
from pmfield.univariate.families.flat import Flat, WithinBins
from pmfield.univariate.families.paper import Paper
from pmfield.univariate.families.parametric import (
    GammaOrBeta,
    LogGamma,
    Mixtures,
    ShiftedGamma,
    Student,
)
from pmfield.univariate.problem import Problem
from pmfield.univariate.search import Family, StandardFamily
from pmfield.validation import ORDERS

# The prior weights, which are normalised over the families that apply. They were tuned
# for accuracy and coverage, and docs/estimator.md says what each family buys. The
# search runs in this order. Mixtures are last, as the others say when to stop.
_DEFAULT_WEIGHT = 0.01
PRIORS: dict[StandardFamily, float] = {
    Flat(Warp.LOGIT, 2): 0.2,
    Flat(Warp.LOG, 3): 0.07,
    Flat(Warp.EDGE, 3): 0.0005,
    Flat(Warp.EDGE, 2): 0.0025,
    Flat(Warp.X, 3): 0.006,
    Flat(Warp.X, 2, bounded=False): 0.013,
    Flat(Warp.X, 2, bounded=True): 0.07,
    Flat(Warp.X, 1, bounded=False): 0.07,
    Flat(Warp.X, 1, bounded=True): 0.25,
    **{Flat(Warp.X, order, periodic=True): _DEFAULT_WEIGHT for order in (3, 2, 1)},
    **{WithinBins(Warp.X, order): _DEFAULT_WEIGHT for order in (3, 2, 1)},
    Student(): 0.0025,
    Student(at_bound=True): 0.07,
    LogGamma(Warp.X): 0.0025,
    LogGamma(Warp.LOG): 0.017,
    ShiftedGamma(): 0.005,
    GammaOrBeta(bound_count=1): 0.05,
    GammaOrBeta(bound_count=2): 0.2,
    Breaks(1, "jump", variance=2.0, cost=0.4): 0.15,
    Breaks(2, "kink", variance=6.0, cost=1.1): _DEFAULT_WEIGHT,
    Mixtures(): 0.006,
}
# Set by coverage. Without the discount, a 90% band covers 0.81 at N = 300.
_OCCAM_DISCOUNT, _MAX_DISCOUNTED_OCCAM = 0.72, 8.0
# Centring the priors on the data hides a relative error of about this over N, as a
# normal interval does beside Student's. Below the least size, inflated draws would be
# spikes, so the weights are tempered instead.
_INFLATION_SIZE, _MIN_INFLATED_SIZE = 4.0, 8.0
# Without it, the interval of the 0.998 quantile of 60 values covers 0.62.
_HEAVY_TAIL_FACTOR = 100.0
# Fewer values get less of it: they cannot refute a heavy tail, which biases their sd.
_HEAVY_TAIL_SIZE = 60.0
_MIN_SIZE_TO_SCALE_PRIORS = 5  # Fewer points say less about the scale than two bounds.


class Settings(NamedTuple):
    """What the user fixed. See `fit`."""

    order: int | None = None
    ell: float | None = None
    warp: str | None = "auto"  # The value of a `Warp`, or None for the paper's model.
    resolution: float = 1.0
    has_reference: bool = False
    ties: str = "auto"
    finest: float | None = None

    @property
    def uses_default_models(self) -> bool:
        return not (self.warp is None or self.order or self.has_reference)


def choose_families(
    problem: Problem, settings: Settings, log_reference: reference.LogReference | None
) -> dict[Family, float]:
    """Return the families that the settings allow, with their prior weights."""
    orders, warp = (settings.order,) if settings.order else ORDERS, settings.warp
    if log_reference and settings.ell is None:
        unrelated: list[Family] = [Flat(Warp.ASINH, 2), Student()]
        if problem.grid.periodic:
            unrelated = [Flat(Warp.X, 2, periodic=True)]
        weight = reference.FIXED_WEIGHT + reference.TILTED_WEIGHT
        return {
            reference.Reference(log_reference, orders): weight,
            **dict.fromkeys(unrelated, reference.UNRELATED_WEIGHT / len(unrelated)),
        }
    if settings.finest:
        return {BandLimited(order, settings.finest): 1.0 for order in orders[-2:]}
    is_bounded = math.isfinite(problem.grid.support.length)
    is_tiny = is_bounded and problem.size < _MIN_SIZE_TO_SCALE_PRIORS
    if warp is None or (is_tiny and warp == "auto"):
        return {Paper(order, settings.ell, log_reference): 1.0 for order in orders}
    if warp != "auto":
        return {Flat(Warp(warp), order): 1.0 for order in orders}
    families: dict[Family, float] = {
        family: weight
        for family, weight in PRIORS.items()
        if family.is_applicable(problem)
    }
    if settings.order is None:
        return families
    flat = [family for family in families if type(family) is Flat]
    return {replace(family, order=settings.order, bounded=None): 1.0 for family in flat}


def choose_calibration(settings: Settings, size: float) -> Calibration:
    """Return the calibration of a fit. The paper's model gets none."""
    if settings.warp is None:
        return UNCALIBRATED
    return Calibration(
        evidence_power=min(max(size, 1.0) / _MIN_INFLATED_SIZE, 1.0) ** 2,
        occam_discount=_OCCAM_DISCOUNT if settings.uses_default_models else 0.0,
        max_discounted_occam=_MAX_DISCOUNTED_OCCAM,
        sd_inflation=1 + _INFLATION_SIZE / max(size, _MIN_INFLATED_SIZE),
        heavy_tail_factor=max(
            _HEAVY_TAIL_FACTOR * min(size / _HEAVY_TAIL_SIZE, 1.0) ** 2.5, 1.0
        ),
    )
