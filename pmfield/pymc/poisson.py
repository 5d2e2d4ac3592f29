"""Poisson counts whose expected total may be that of the observed values."""

from typing import Any

import pymc as pm
from pymc.pytensorf import normalize_rng_param
from pytensor.graph.traversal import ancestors
from pytensor.tensor import TensorVariable
from pytensor.tensor.random.basic import PoissonRV

from pmfield.kernels.density.likelihood import TINY


class CountsRV(PoissonRV):
    """With `total_axes`, the means sum to the observed counts over those axes."""

    __props__ = (*PoissonRV.__props__, "total_axes")  # type: ignore[assignment]
    _print_name = ("FieldCounts", "\\operatorname{FieldCounts}")

    def __init__(self, *args: Any, total_axes: tuple[int, ...] = (), **kwargs: Any):
        super().__init__(*args, **kwargs)
        self.total_axes = total_axes

    @classmethod
    def create(
        cls,
        mu: Any,
        total_axes: tuple[int, ...] = (),
        size: Any = None,
        rng: Any = None,
    ) -> Any:
        op, rng = cls(total_axes=total_axes), normalize_rng_param(rng)
        return op(mu, size=size, rng=rng, return_next_rng=True)[1]


class Counts(pm.Poisson):
    rv_op = CountsRV.create


def match_observed_total(rv: TensorVariable, counts: TensorVariable) -> None:
    """If `rv` has a default total, make it that of `counts`, in place."""
    if not (isinstance(op := rv.owner.op, CountsRV) and op.total_axes):
        return
    means, axes = rv.owner.inputs[-1], op.total_axes
    if counts not in ancestors([means]):  # A copy of a model may match already.
        ratios = counts.sum(axes, keepdims=True) / means.sum(axes, keepdims=True)
        rv.owner.inputs[-1] = means * ratios + TINY
