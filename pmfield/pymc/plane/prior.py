"""`FieldPrior` on a pair of grids, and its whitened coordinates."""

from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.dist_math import check_parameters
from pymc.distributions.distribution import Distribution, _support_point
from pymc.distributions.shape_utils import convert_shape
from pymc.distributions.transforms import _default_transform
from pymc.logprob.abstract import _logprob
from pymc.logprob.transforms import Transform
from pytensor.tensor import TensorVariable

from pmfield.lattice.plane import Plane, as_plane, as_plane_order
from pmfield.pymc.arguments import as_ell, as_tensor, evaluate_if_known
from pmfield.pymc.coordinates import (
    PlannedTransform,
    build_default_start,
)
from pmfield.pymc.plane.observations import as_cell_counts, as_plane_field
from pmfield.pymc.plane.preconditioning import (
    PlanePreconditioner,
    build_prior_table,
    count_rotated_modes,
)
from pmfield.pymc.plane.variables import (
    PlaneFieldRV,
    compute_log_scales,
    project_field,
    synthesise_field,
)


class PlaneField(Distribution):
    """`FieldPrior` on a pair of grids."""

    rv_type = PlaneFieldRV
    rv_op = PlaneFieldRV.rv_op

    @classmethod
    def dist(  # type: ignore[override]
        cls,
        ell: Any,
        order: int | None = None,
        *,
        grid: Any,
        guide: Any = None,
        **kwargs: Any,
    ) -> Any:
        plane = as_plane(grid)
        order = as_plane_order(order)
        scales = (
            pt.stack([as_ell(scale) for scale in ell])
            if isinstance(ell, tuple | list)
            else as_ell(ell)
        )
        if scales.type.shape not in ((), (2,), (None,)):
            raise ValueError(
                "On a pair of grids ell is one number, or one for each axis, not the "
                f"shape {scales.type.shape}."
            )
        scales = pt.specify_shape(scales, 2) if scales.ndim else scales
        if (shape := convert_shape(kwargs.get("shape"))) is not None:
            lengths = [evaluate_if_known(length, "shape") for length in shape]
            if None not in lengths and tuple(map(int, lengths)) != plane.shape:  # type: ignore[arg-type]
                raise ValueError(
                    f"A field on this pair of grids has the shape {plane.shape}, but "
                    f"its shape or dims give {np.array(lengths, int).tolist()}."
                )
        if guide is not None:
            as_cell_counts(guide, plane, "guide counts", allow_batch=False)
            guide = as_tensor(guide, "guide counts")
        return super().dist([scales], plane=plane, order=order, guide=guide, **kwargs)


class PlaneWhiteningTransform(PlannedTransform):
    """G - 1 free coordinates, in which the posterior is close to a standard normal."""

    name = "whitened"
    ndim_supp = 2

    def __init__(self, plane: Plane, order: int) -> None:
        self.plane = plane
        self.order = order
        self.default_table = build_prior_table(plane)

    def whiten(self, table: Any, conditioning: Any, value: Any, inputs: Any) -> Any:
        rotation, mean, precision, log_sds = self._unpack(
            table, conditioning, inputs[-1]
        )
        field = as_plane_field(value, self.plane)
        modes = project_field(self.plane, field) / pt.exp(log_sds)
        return (self._rotate(rotation.T, modes) - mean) * pt.sqrt(precision)

    def unwhiten(self, table: Any, conditioning: Any, z: Any, inputs: Any) -> Any:
        rotation, mean, precision, log_sds = self._unpack(
            table, conditioning, inputs[-1]
        )
        z = pt.specify_shape(z, self.plane.cells - 1)
        modes = self._rotate(rotation, mean + z / pt.sqrt(precision)) * pt.exp(log_sds)
        log_jacobian = (log_sds - pt.log(precision) / 2).sum()
        return synthesise_field(self.plane, modes), log_jacobian

    def _unpack(self, table: Any, conditioning: Any, scales: Any) -> tuple[Any, ...]:
        """Return the rotation, the rotated means and precisions, and the log scales."""
        plane, order = self.plane, self.order
        log_ell, log_anisotropy = compute_log_scales(plane, scales)
        preconditioner = PlanePreconditioner.unpack(pt.as_tensor(table), plane)
        linear_term = preconditioner.compute_linear_term(pt.as_tensor(conditioning))
        precision = pt.exp((2 * order - 2) * log_ell) + preconditioner.information
        planned_log_precisions = plane.compute_log_precisions(
            order, 0.0, preconditioner.log_anisotropy
        )
        # Unequal scales rescale each mode, in so far as the prior sets its precision.
        correction = preconditioner.prior_fractions * (
            plane.compute_log_precisions(order, 0.0, log_anisotropy)
            - planned_log_precisions
        )
        return (
            preconditioner.rotation,
            linear_term / precision,
            precision,
            -(planned_log_precisions + correction) / 2,
        )

    def _rotate(self, rotation: Any, modes: Any) -> TensorVariable:
        count = count_rotated_modes(self.plane)
        rotated_modes = pt.concatenate([rotation @ modes[:count], modes[count:]])
        return pt.specify_shape(rotated_modes, self.plane.cells - 1)


@_default_transform.register(PlaneFieldRV)
def _get_default_transform(op: PlaneFieldRV, rv: TensorVariable) -> Transform:
    return PlaneWhiteningTransform(op.plane, op.order)


@_support_point.register(PlaneFieldRV)
def _get_support_point(
    op: PlaneFieldRV, rv: Any, rng: Any, size: Any, scales: Any
) -> Any:
    return build_default_start(
        pt.zeros(op.plane.shape, rv.dtype), (op.plane.cells - 1,)
    )


@_logprob.register(PlaneFieldRV)
def _logp(
    op: PlaneFieldRV, values: Any, rng: Any, size: Any, scales: Any, **_: Any
) -> Any:
    plane = op.plane
    modes = project_field(plane, as_plane_field(values[0], plane))
    log_precisions = plane.compute_log_precisions(
        op.order, *compute_log_scales(plane, scales)
    )
    terms = log_precisions - pt.exp(log_precisions) * modes**2 - np.log(2 * np.pi)
    return check_parameters(terms.sum() / 2, scales > 0, msg="ell > 0")
