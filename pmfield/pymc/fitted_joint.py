"""A random pair whose log density is bilinear between the knots of a table."""

from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.distribution import (
    Continuous,
    SymbolicRandomVariable,
    _support_point,
)
from pymc.distributions.shape_utils import rv_size_is_none
from pymc.distributions.transforms import Interval, _default_transform
from pymc.logprob.abstract import _logprob
from pymc.pytensorf import floatX, normalize_rng_param
from pytensor.tensor import TensorVariable
from pytensor.tensor.random.utils import normalize_size_param

from pmfield.core.plane_table import PlaneTable
from pmfield.kernels.compile import Array
from pmfield.pymc.piecewise import compute_tail_decay, count_edges_below, locate
from pmfield.pymc.scalar_distribution import broadcast_to_size, draw_uniform

_TAIL_SCALE = 0.02  # Of the power law beyond an open end, in ranges of the knots.


class FittedJointRV(SymbolicRandomVariable):
    name = "fitted_joint_density"
    extended_signature = "[rng],[size]->[rng],(n)"
    _print_name = ("FittedDensity", "\\operatorname{FittedDensity}")
    table: PlaneTable

    @classmethod
    def rv_op(cls, *, table: PlaneTable, size: Any = None, rng: Any = None) -> Any:
        """Draw a cell by its mass, and then a uniform point in it."""
        rng, size = normalize_rng_param(rng), normalize_size_param(size)
        shape = () if rv_size_is_none(size) else tuple(size)
        next_rng, uniforms = draw_uniform(rng, (3, *shape))
        masses = _compute_cell_masses(table)
        cell = count_edges_below(masses.cumsum()[:-1] / masses.sum(), uniforms[2])
        indices = cell // masses.shape[1], cell % masses.shape[1]
        columns = [
            pt.constant(knots)[index] + pt.constant(np.diff(knots))[index] * uniforms[k]
            for k, (knots, index) in enumerate(zip(table.knots, indices, strict=True))
        ]
        op = cls([rng, size], [next_rng, floatX(pt.stack(columns, axis=-1))])
        op.table = table
        return op(rng, size)

    def rebuild_rv(self, *args: Any, **kwargs: Any) -> Any:
        return self.rv_op(*args, table=self.table, **kwargs)


class FittedJoint(Continuous):
    """It tells PyMC that the last axis of a shape is the pair."""

    rv_type = FittedJointRV
    rv_op = FittedJointRV.rv_op


class _PairInterval(Interval):
    """Bounds on each element, with one log Jacobian for the pair."""

    def log_jac_det(self, value: Any, *inputs: Any) -> TensorVariable:
        return super().log_jac_det(value, *inputs).sum(axis=-1)


def _compute_cell_masses(table: PlaneTable) -> Array:
    logs, (x, y) = table.logs, table.knots
    centers = (logs[1:, 1:] + logs[1:, :-1] + logs[:-1, 1:] + logs[:-1, :-1]) / 4
    return np.exp(centers + np.log(np.diff(x))[:, None] + np.log(np.diff(y)))


@_logprob.register(FittedJointRV)
def _get_logp(op: FittedJointRV, values: Any, rng: Any, size: Any, **_: Any) -> Any:
    table, points = op.table, values[0].astype("float64")
    if points.ndim == 0 or points.type.shape[-1] not in (None, 2):
        raise ValueError(f"Points need the shape (..., 2), not {points.type.shape}.")
    locations, decay = [], 0.0
    for k, (knots, support) in enumerate(zip(table.knots, table.supports, strict=True)):
        tails = _TAIL_SCALE * np.ptp(knots) * np.isinf(support[:2])
        locations.append(locate(knots, points[..., k]))
        decay += compute_tail_decay(knots, tails, points[..., k])
    (row, x_fraction), (column, y_fraction) = locations
    logs, stride = pt.constant(table.logs.ravel()), table.logs.shape[1]

    def interpolate_row(row: TensorVariable) -> TensorVariable:
        left, right = logs[row * stride + column], logs[row * stride + column + 1]
        return left + y_fraction * (right - left)

    lower, upper = interpolate_row(row), interpolate_row(row + 1)
    return broadcast_to_size(lower + x_fraction * (upper - lower) + decay, size)


@_support_point.register(FittedJointRV)
def _get_support_point(op: FittedJointRV, rv: Any, rng: Any, size: Any) -> Any:
    """Return the centre of the heaviest cell, since the medians may lie in a hole."""
    masses = _compute_cell_masses(op.table)
    indices = np.unravel_index(masses.argmax(), masses.shape)
    pairs = zip(op.table.knots, indices, strict=True)
    point = floatX(np.array([knots[k : k + 2].mean() for knots, k in pairs]))
    return pt.as_tensor(point) if rv_size_is_none(size) else pt.full((*size, 2), point)


@_default_transform.register(FittedJointRV)
def _get_default_transform(op: FittedJointRV, rv: Any) -> Interval | None:
    bounds = floatX(np.transpose([support[:2] for support in op.table.supports]))
    if np.isinf(bounds).all():
        return None
    return _PairInterval(bounds_fn=lambda *_: tuple(map(pt.constant, bounds)))
