"""The functions of a `FieldDensity`: its density, tails, quantiles and draws."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.transforms import Interval, _default_transform
from pymc.logprob.transforms import IntervalTransform, LogOddsTransform, LogTransform
from pymc.pytensorf import normalize_rng_param
from pytensor.tensor import TensorVariable
from pytensor.tensor.random.op import RandomVariable

from pmfield.core.grid import Grid
from pmfield.pymc.curves import FieldCurve, NoisyCurve, TiltedCurve
from pmfield.pymc.observed_likelihoods import compute_latent_logp
from pmfield.pymc.piecewise import apply_weights
from pmfield.pymc.row_data import split_row_data
from pmfield.pymc.scalar_distribution import (
    ScalarDistribution,
    build_interval_transform,
    draw_uniform,
)


@dataclass(frozen=True)
class FieldDistribution(ScalarDistribution):
    """The distribution of a recorded value.

    The parameters are the fields, the row of each point, a tensor for each of
    `option_names`, and the parameters of the base. The options are "loc" and "scale",
    "noise", "weights", and the "lower_limit" and "upper_limit" of truncation. Observed
    values may have the "lower" and "upper" ends of intervals as their row data.
    """

    grid: Grid
    interpolate: bool
    wraps: bool  # Whether values outside a periodic grid are wrapped onto it.
    option_names: tuple[str, ...]
    base_op: Any

    @property
    def has_latent_coordinates(self) -> bool:
        """Whether the density is just its curve, which `LatentTransform` needs."""
        return set(self.option_names) <= {"loc", "scale"}

    def get_core_ndims(self, *params: Any) -> list[int]:
        base_ndims = self.base_op.ndims_params if self.get_base_params(params) else ()
        return [params[0].ndim, 0, *[0] * len(self.option_names), *base_ndims]

    def get_batch_shape(self, *params: Any) -> tuple[Any, ...]:
        return tuple(pt.broadcast_shape(*params[1 : 2 + len(self.option_names)]))

    def build_transform(self, *params: Any) -> Any:
        bounds = self._build_support_transform(params)
        if "lower_limit" not in self.option_names:
            return bounds

        def get_truncated_bounds(*inputs: Any) -> list[Any]:
            options = self.get_options(inputs[2:])
            ends = bounds.args_fn(*inputs) if bounds else (None, None)
            limits = (
                (pt.maximum, options["lower_limit"]),
                (pt.minimum, options["upper_limit"]),
            )
            return [
                limit if end is None else tighter(limit, end)
                for (tighter, limit), end in zip(limits, ends, strict=True)
            ]

        return Interval(bounds_fn=get_truncated_bounds)

    def logp(self, x: Any, *params: Any) -> TensorVariable:
        x, row_data = split_row_data(x)
        options = self.get_options(params) | row_data
        weights = options.get("weights", pt.constant(1.0, dtype="float64"))
        curve = self.build_curve(params)
        if options.keys() <= {"loc", "scale", "weights"}:
            return curve.summable_logp(x.astype("float64"), weights)
        return apply_weights(self._compute_row_logp(curve, x, options), weights)

    def _compute_row_logp(self, curve: FieldCurve, x: Any, options: Any) -> Any:
        if "likelihoods" in options:
            return compute_latent_logp(curve.pieces, curve.row, options)
        result = curve.logp(x)
        lower, upper = options.get("lower", x), options.get("upper", x)
        log_normaliser: Any = 0.0
        if "lower_limit" in options:
            lower_limit, upper_limit = options["lower_limit"], options["upper_limit"]
            result = pt.switch((x >= lower_limit) & (x <= upper_limit), result, -np.inf)
            lower = pt.maximum(lower, lower_limit)
            upper = pt.minimum(upper, upper_limit)
            log_normaliser = curve.log_interval_mass(lower_limit, upper_limit)
        if "lower" in options:
            is_interval = options["lower"] < options["upper"]
            result = pt.switch(
                is_interval, curve.log_interval_mass(lower, upper), result
            )
        return result - log_normaliser

    def log_tail_mass(self, x: Any, upper: bool, *params: Any) -> TensorVariable:
        options = self.get_options(params)
        curve = self.build_curve(params)
        if "lower_limit" not in options:
            return curve.log_tail_mass(x, upper)
        lower_limit, upper_limit = options["lower_limit"], options["upper_limit"]
        start = pt.maximum(x, lower_limit) if upper else lower_limit
        end = upper_limit if upper else pt.minimum(x, upper_limit)
        log_probability = curve.log_interval_mass(start, end)
        log_probability -= curve.log_interval_mass(lower_limit, upper_limit)
        return pt.switch(start < end, log_probability, -np.inf)

    def icdf(self, probability: Any, *params: Any) -> TensorVariable:
        if "noise" in self.option_names:
            raise NotImplementedError(
                "A FieldDensity with noise has no closed-form icdf."
            )
        return self._latent_icdf(probability, params)

    def median(self, *params: Any) -> TensorVariable:
        return self._latent_icdf(pt.constant(0.5, dtype="float64"), params)

    def draw(self, rng: Any, shape: Any, *params: Any) -> tuple[Any, TensorVariable]:
        options = self.get_options(params)
        curve = self.build_curve(params)
        if "noise" not in options:
            return super().draw(rng, shape, *params)
        if "lower_limit" in options:
            return curve.draw_truncated(
                rng, options["lower_limit"], options["upper_limit"], shape
            )
        rng, probability = draw_uniform(rng, shape)
        latent, noise = curve.icdf(probability), options["noise"]
        rng, x = pt.random.normal(
            latent, noise, size=shape, rng=rng, dtype="float64", return_next_rng=True
        )
        return rng, curve.wrap_values(x)

    def tabulate(self, shape: Any, *params: Any) -> tuple[Any, ...]:
        """Return `FieldCurve.tabulate` of a continuous version of the density."""
        return replace(self, interpolate=True).build_curve(params).tabulate(shape)

    def get_options(self, params: Any) -> dict[str, TensorVariable]:
        """Return the tensors of the options, by name."""
        return dict(zip(self.option_names, params[2:], strict=False))

    def _latent_icdf(self, probability: Any, params: Any) -> TensorVariable:
        options = self.get_options(params)
        curve = self.build_curve(params, noisy=False)
        if "lower_limit" not in options:
            return curve.icdf(probability)
        lower_limit, upper_limit = options["lower_limit"], options["upper_limit"]
        lower_cdf, upper_cdf = (
            pt.exp(curve.log_tail_mass(end, False))
            for end in (lower_limit, upper_limit)
        )
        x = curve.icdf(lower_cdf + probability * (upper_cdf - lower_cdf))
        return pt.clip(x, lower_limit, upper_limit)

    def _build_support_transform(self, params: Any) -> Any:
        if "noise" in self.option_names and not self.grid.periodic:
            return None
        if self.base_op is None:
            return build_interval_transform(self.grid.lower, self.grid.upper)
        base = build_base(self.base_op, self.get_base_params(params))
        transform = _default_transform(base.owner.op, base)
        if "lower_limit" in self.option_names and isinstance(
            transform, LogTransform | LogOddsTransform
        ):
            return build_interval_transform(
                0.0, np.inf if transform.name == "log" else 1.0
            )
        if not isinstance(transform, IntervalTransform):
            return transform
        bounds = transform.args_fn
        return Interval(
            bounds_fn=lambda *inputs: bounds(
                *inputs[:2], *self.get_base_params(inputs[2:])
            )
        )

    def build_curve(self, params: Any, noisy: bool = True) -> Any:
        """Return the density before any truncation."""
        arguments = self.grid, self.interpolate, self.wraps, params[0], params[1]
        if self.base_op is not None:
            return TiltedCurve(
                *arguments, build_base(self.base_op, self.get_base_params(params))
            )
        options, moments = self.get_options(params), None
        if (scale := options.get("scale")) is not None:
            moments = options["loc"], pt.switch(scale > 0, scale, np.nan)
        if noisy and "noise" in options:
            return NoisyCurve(*arguments, options["noise"], mean_and_sd=moments)
        return FieldCurve(*arguments, mean_and_sd=moments)

    def get_base_params(self, params: Any) -> Any:
        return params[2 + len(self.option_names) :]


def build_base(op: Any, params: Any) -> TensorVariable:
    """Return the variable of a base's Op with these parameters."""
    if isinstance(op, RandomVariable):
        return op(*params, rng=normalize_rng_param(None), return_next_rng=True)[1]
    return op.rebuild_rv(*params)
