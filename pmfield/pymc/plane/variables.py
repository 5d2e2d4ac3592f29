"""The random variables of a field in the plane, and of what is observed from it."""

from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.distribution import SymbolicRandomVariable
from pymc.distributions.shape_utils import rv_size_is_none
from pymc.pytensorf import normalize_rng_param
from pytensor.tensor import TensorVariable
from pytensor.tensor.random.utils import normalize_size_param

from pmfield.core.grid import Grid
from pmfield.lattice.plane import Plane
from pmfield.pymc.poisson import CountsRV
from pmfield.pymc.scalar_distribution import draw_uniform


def synthesise_field(plane: Plane, coefficients: Any) -> TensorVariable:
    """The normalised field (Gx, Gy) with these G - 1 coefficients."""
    table = pt.concatenate([pt.zeros(1, "float64"), coefficients])
    table = table[np.argsort(np.r_[0, plane.mode_indices])].reshape(plane.shape)
    field = pt.specify_shape(
        plane.eigenvectors[0] @ table @ plane.eigenvectors[1].T, plane.shape
    )
    return field + pt.logsumexp(np.log(plane.area_fractions) - field)


def project_field(plane: Plane, field: Any) -> TensorVariable:
    weighted_field = field * (plane.cells * plane.area_fractions)
    return (plane.eigenvectors[0].T @ weighted_field @ plane.eigenvectors[1]).ravel()[
        plane.mode_indices
    ]


def compute_log_scales(plane: Plane, ell: Any) -> tuple[Any, Any]:
    """Return the mean log(ell / length) of the axes, and half their difference."""
    if np.ndim(ell) == 0:
        return np.log(ell / plane.length), 0.0
    log_ell_x, log_ell_y = (np.log(ell[k] / plane.grids[k].length) for k in range(2))
    return (log_ell_x + log_ell_y) / 2, (log_ell_x - log_ell_y) / 2


class PlaneFieldRV(SymbolicRandomVariable):
    """`guide` holds the user's counts, if any. See `FieldPrior`."""

    name = "plane_field"
    _print_name = ("FieldPrior", "\\operatorname{FieldPrior}")
    plane: Plane
    order: int
    guide: TensorVariable | None

    @classmethod
    def rv_op(
        cls,
        ell: Any,
        *,
        plane: Plane,
        order: int,
        guide: Any,
        size: Any = None,
        rng: Any = None,
    ) -> Any:
        rng = normalize_rng_param(rng)
        size = normalize_size_param(size)
        scales = ell.type()
        if not rv_size_is_none(size) and size.type.shape != (0,):
            raise ValueError(
                f"A field on this pair of grids has the shape {plane.shape}, and no "
                "batch. Give each field a FieldPrior of its own."
            )
        sds = pt.exp(
            -plane.compute_log_precisions(order, *compute_log_scales(plane, scales)) / 2
        )
        next_rng, modes = pt.random.normal(
            0.0, sds, dtype="float64", rng=rng, return_next_rng=True
        )
        signature = f"[rng],[size],({'k' * ell.ndim})->[rng],(x,y)"
        outputs = [next_rng, synthesise_field(plane, modes)]
        op = cls([rng, size, scales], outputs, extended_signature=signature)
        op.plane = plane
        op.order = order
        op.guide = guide
        return op(rng, size, ell)

    def rebuild_rv(self, *args: Any, **kwargs: Any) -> Any:
        return self.rv_op(
            *args, plane=self.plane, order=self.order, guide=self.guide, **kwargs
        )


class PlaneDensityRV(SymbolicRandomVariable):
    name = "plane_density"
    extended_signature = "[rng],[size],(x,y)->[rng],(2)"
    _print_name = ("FieldDensity", "\\operatorname{FieldDensity}")
    plane: Plane
    interpolate: bool

    @classmethod
    def rv_op(
        cls,
        phi: Any,
        *,
        plane: Plane,
        interpolate: bool,
        size: Any = None,
        rng: Any = None,
    ) -> Any:
        rng = normalize_rng_param(rng)
        size = normalize_size_param(size)
        field = phi.type()
        shape = () if rv_size_is_none(size) else tuple(size)
        next_rng, u = draw_uniform(rng, (3, *shape))
        cumulative = pt.special.softmax(
            (np.log(plane.area_fractions) - field).ravel()
        ).cumsum()
        cell = pt.searchsorted(cumulative[:-1], u[0].ravel()).reshape(
            u[0].shape, ndim=len(shape)
        )
        indices = cell // plane.shape[1], cell % plane.shape[1]
        point = [
            _compute_cell_quantile(plane.grids[k], indices[k], u[k + 1], interpolate)
            for k in range(2)
        ]
        op = cls([rng, size, field], [next_rng, pt.stack(point, axis=-1)])
        op.plane, op.interpolate = plane, interpolate
        return op(rng, size, phi)

    def rebuild_rv(self, *args: Any, **kwargs: Any) -> Any:
        return self.rv_op(
            *args, plane=self.plane, interpolate=self.interpolate, **kwargs
        )


class PlaneCountsRV(CountsRV):
    """Counts that `precondition_plane` can recognise."""


def _compute_cell_quantile(
    grid: Grid, cell: Any, u: Any, interpolate: bool
) -> TensorVariable:
    """Return the quantile u of a cell's mass, which is triangular if interpolated.

    The triangle falls to 0 at the next centre, and is flat from an outer centre to its
    bound.
    """
    sides = np.array([grid.centers - grid.edges[:-1], grid.edges[1:] - grid.centers])
    is_sloped = np.full(sides.shape, interpolate)
    is_sloped[[0, 1], [0, -1]] &= grid.periodic
    left, right = (pt.constant(side)[cell] for side in sides)
    mass = u * (left + right) - left
    upper = (mass > 0).astype("int64")
    side = pt.switch(upper, right, left) + 1e-300
    fraction = pt.minimum(abs(mass) / side, 1)
    fraction = pt.switch(
        pt.constant(is_sloped)[upper, cell], 2 - 2 * pt.sqrt(1 - fraction), fraction
    )
    x = pt.constant(grid.centers)[cell] + pt.sign(mass) * side * fraction
    return (
        grid.lower + (x - grid.lower) % grid.length
        if grid.periodic
        else x.clip(grid.lower, grid.upper)
    )
