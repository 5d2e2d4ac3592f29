"""A scalar random variable that is defined by its logp, logcdf and icdf."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.dist_math import check_icdf_value
from pymc.distributions.distribution import SymbolicRandomVariable, _support_point
from pymc.distributions.shape_utils import maybe_resize, rv_size_is_none
from pymc.distributions.transforms import Interval, _default_transform
from pymc.logprob.abstract import _icdf, _logccdf, _logcdf, _logprob
from pymc.pytensorf import floatX, normalize_rng_param, resolve_shapes
from pytensor.tensor import TensorVariable
from pytensor.tensor.random.utils import normalize_size_param


class ScalarDistribution(ABC):
    """The functions of a distribution. Each takes its tensor parameters last."""

    @abstractmethod
    def build_transform(self, *params: Any) -> Any: ...

    @abstractmethod
    def logp(self, x: Any, *params: Any) -> TensorVariable: ...

    @abstractmethod
    def log_tail_mass(self, x: Any, upper: bool, *params: Any) -> TensorVariable: ...

    @abstractmethod
    def icdf(self, probability: Any, *params: Any) -> TensorVariable: ...

    def get_core_ndims(self, *params: Any) -> list[int]:
        return []

    def get_batch_shape(self, *params: Any) -> tuple[Any, ...]:
        return ()

    def median(self, *params: Any) -> TensorVariable:
        return self.icdf(pt.constant(0.5, dtype="float64"), *params)

    def draw(self, rng: Any, shape: Any, *params: Any) -> tuple[Any, TensorVariable]:
        """Return the next generator, and values of this `shape`."""
        rng, probability = draw_uniform(rng, shape)
        values = self.icdf(probability, *params)
        return rng, pt.specify_shape(values, probability.type.shape)


def draw_uniform(rng: Any, shape: Any) -> tuple[Any, TensorVariable]:
    """Return the next generator, and uniform values in double precision."""
    return pt.random.uniform(size=shape, rng=rng, dtype="float64", return_next_rng=True)


def build_interval_transform(lower: float, upper: float) -> Interval | None:
    """Return the transform for a support whose ends may be infinite."""
    ends = [floatX(x) if np.isfinite(x) else None for x in (lower, upper)]
    return None if ends == [None, None] else Interval(*ends)


class ScalarRV(SymbolicRandomVariable):
    """A variable with a `ScalarDistribution`, which it keeps when PyMC resizes it."""

    _ndim_supp = 0
    distribution: ScalarDistribution

    @classmethod
    def rv_op(
        cls,
        *params: Any,
        distribution: ScalarDistribution,
        size: Any = None,
        rng: Any = None,
    ) -> Any:
        rng = normalize_rng_param(rng)
        size = normalize_size_param(size)
        inner_params = [param.type() for param in params]
        shape = (
            resolve_shapes(distribution.get_batch_shape(*inner_params))
            if rv_size_is_none(size)
            else size
        )
        next_rng, draw = distribution.draw(rng, shape, *inner_params)
        core_signatures = "".join(
            f",({','.join(f'n{k}_{j}' for j in range(ndim))})"
            for k, ndim in enumerate(distribution.get_core_ndims(*params))
        )
        signature = f"[rng],[size]{core_signatures}->[rng],()"
        op = cls(
            [rng, size, *inner_params],
            [next_rng, floatX(draw)],
            extended_signature=signature,
        )
        op.distribution = distribution
        return op(rng, size, *params)

    def rebuild_rv(self, *args: Any, **kwargs: Any) -> Any:
        return self.rv_op(*args, distribution=self.distribution, **kwargs)


def broadcast_to_size(result: TensorVariable, size: Any) -> TensorVariable:
    """Broadcast only if that changes the shape, because it disables `use_total`."""
    if rv_size_is_none(size):
        return result
    extra_ndim = result.ndim - size.type.shape[0]
    if extra_ndim < 0 or any(result.type.broadcastable[extra_ndim:]):
        return result + pt.zeros(size)
    return result


@_logprob.register(ScalarRV)
def _get_logp(
    op: ScalarRV, values: Any, rng: Any, size: Any, *params: Any, **_: Any
) -> Any:
    [x] = values
    return broadcast_to_size(op.distribution.logp(x.astype("float64"), *params), size)


@_logcdf.register(ScalarRV)
def _get_logcdf(op: ScalarRV, x: Any, rng: Any, size: Any, *params: Any) -> Any:
    logcdf = op.distribution.log_tail_mass(x.astype("float64"), False, *params)
    return broadcast_to_size(logcdf, size)


@_logccdf.register(ScalarRV)
def _get_logccdf(op: ScalarRV, x: Any, rng: Any, size: Any, *params: Any) -> Any:
    logccdf = op.distribution.log_tail_mass(x.astype("float64"), True, *params)
    return broadcast_to_size(logccdf, size)


@_icdf.register(ScalarRV)
def _get_icdf(op: ScalarRV, probability: Any, rng: Any, size: Any, *params: Any) -> Any:
    x = op.distribution.icdf(probability.astype("float64"), *params)
    return broadcast_to_size(check_icdf_value(x, probability), size)


@_support_point.register(ScalarRV)
def _get_support_point(op: ScalarRV, rv: Any, rng: Any, size: Any, *params: Any) -> Any:
    return maybe_resize(op.distribution.median(*params), size)


@_default_transform.register(ScalarRV)
def _get_default_transform(op: ScalarRV, rv: Any) -> Any:
    return op.distribution.build_transform(*rv.owner.inputs[2:])
