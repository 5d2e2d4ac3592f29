"""The prior on the field, and its whitened coordinates."""

from typing import Any

import pytensor.tensor as pt
from pymc.distributions.dist_math import check_parameters
from pymc.distributions.distribution import Distribution, _support_point
from pymc.distributions.shape_utils import convert_shape, rv_size_is_none
from pymc.distributions.transforms import _default_transform
from pymc.logprob.abstract import _logprob
from pymc.logprob.transform_value import TransformedValue
from pymc.logprob.transforms import Transform
from pytensor.tensor import TensorLike, TensorVariable
from pytensor.tensor.elemwise import Elemwise

from pmfield.core.grid import Grid
from pmfield.kernels.pymc.preconditioner import pack_preconditioners
from pmfield.lattice.plane import is_grid_pair
from pmfield.pymc import ops
from pmfield.pymc.arguments import (
    as_count_rows,
    as_ell,
    as_field,
    as_tensor,
    evaluate_if_known,
    require_grid,
    with_last_axis,
)
from pmfield.pymc.coordinates import (
    PlannedTransform,
    build_default_start,
)
from pmfield.pymc.lattice import Lattice, broadcast_ell
from pmfield.pymc.plane.prior import PlaneField
from pmfield.pymc.variables import FieldPriorRV
from pmfield.validation import as_order, sort_by_bin


class FieldPrior(Distribution):
    r"""A smooth random field: minus the log of a density on a grid.

    .. math:: p(\phi) \propto \exp\left[-\frac{\ell^{2\eta - 1}}{2}
        \int (\partial^\eta \phi)^2 \, dx\right], \qquad Q = e^{-\phi} / L

    The value has one entry per cell, and the mean of ``exp(-phi)``, weighted by the
    cells' widths, is 1. The log density is the normalised Gaussian one of the G - 1
    modes that are not constant.

    Parameters
    ----------
    name : str
        The variable's name in the model.
    ell : tensor_like of float
        The smoothness scale, in the units of the grid. An array gives a batch.
    order : {1, 2, 3}, optional
        The derivative that is penalised, eta. By default 1, or 2 on a pair of grids.
    grid : Grid or pair of Grid
        On a pair the field has the shape (Gx, Gy) and no batch, and `ell` may be a
        pair. See `pmfield.lattice.plane` for that prior.
    guide : array_like or pm.Data, optional
        Counts per cell that resemble the data. They choose the sampler's coordinates
        and never change the posterior. By default those come from the likelihood.
    **kwargs
        As for any PyMC distribution, such as `dims` or `shape`.

    Returns
    -------
    TensorVariable
        The field, with the cells on its last axis.

    Examples
    --------
    >>> import pymc as pm
    >>> with pm.Model():
    ...     phi = pmf.FieldPrior("phi", 0.2, order=2, grid=pmf.Grid(0, 1, 16), size=3)
    >>> phi.type.shape
    (3, 16)
    """

    rv_type = FieldPriorRV
    rv_op = FieldPriorRV.rv_op

    def __new__(cls, name: str, *args: Any, **kwargs: Any) -> TensorVariable:  # type: ignore[misc]
        if is_grid_pair(kwargs.get("grid")):
            return PlaneField(name, *args, **kwargs)
        return super().__new__(cls, name, *args, **kwargs)

    @classmethod
    def dist(  # type: ignore[override]
        cls,
        ell: TensorLike,
        order: int | None = None,
        *,
        grid: Grid | tuple[Grid, Grid],
        guide: TensorLike | None = None,
        _lattice: Lattice | None = None,
        **kwargs: Any,
    ) -> TensorVariable:
        """Create a variable that belongs to no model.

        Parameters
        ----------
        ell, order, grid, guide
            As in the class.

        Returns
        -------
        TensorVariable
            An unnamed random variable.
        """
        if is_grid_pair(grid):
            return PlaneField.dist(ell, order, grid=grid, guide=guide, **kwargs)
        grid = require_grid(grid)
        order = 1 if order is None else order
        lattice = _lattice or Lattice(grid, as_order(order, grid.cells))
        if (shape := convert_shape(kwargs.get("shape"))) is not None:
            length = evaluate_if_known(shape[-1], "shape") if len(shape) else 0
            if length is not None and length != grid.cells:
                raise ValueError(
                    f"The last axis of a field has {grid.cells} entries, one per cell, "
                    f"but its shape or dims give {int(length)}."
                )
        if guide is not None:
            guide = as_tensor(sort_by_bin(guide), "guide counts")
        result: Any = super().dist(
            [as_ell(ell)], lattice=lattice, guide=guide, **kwargs
        )
        if guide is not None:
            guide_batch = as_count_rows(guide, grid.cells, "guide counts").shape[:-1]
            field = result[1] if kwargs.get("return_next_rng") else result
            batch = field.type.shape[:-1]
            lengths = zip(guide_batch[::-1], batch[::-1], strict=False)
            has_mismatch = any(expected not in (None, n) for n, expected in lengths)
            if has_mismatch or len(guide_batch) > len(batch):
                raise ValueError(
                    f"A guide with a batch of shape {guide_batch} does not fit fields "
                    f"with a batch of shape {batch}."
                )
        return result


class WhiteningTransform(PlannedTransform):
    """G - 1 free coordinates, in which the posterior is close to a standard normal."""

    name = "whitened"
    ndim_supp = 1

    def __init__(self, lattice: Lattice) -> None:
        self.lattice = lattice
        self.default_table = pack_preconditioners([lattice.prior_preconditioner])

    def whiten(self, table: Any, conditioning: Any, value: Any, inputs: Any) -> Any:
        field = with_last_axis(value, self.lattice.grid.cells, "A field")
        ells = broadcast_ell(inputs[-1], field)
        return ops.whiten(self.lattice.layout, table, ells, conditioning, field)

    def unwhiten(self, table: Any, conditioning: Any, z: Any, inputs: Any) -> Any:
        z = with_last_axis(z, self.lattice.grid.cells - 1, "A whitened field")
        ells = broadcast_ell(inputs[-1], z)
        field, _, log_jacobian = ops.unwhiten(
            self.lattice.layout, table, ells, conditioning, z
        )
        return field, log_jacobian


@_default_transform.register(FieldPriorRV)
def _get_default_transform(op: FieldPriorRV, rv: TensorVariable) -> Transform:
    return WhiteningTransform(op.lattice)


@_support_point.register(FieldPriorRV)
def _get_support_point(op: FieldPriorRV, rv: Any, rng: Any, size: Any, ell: Any) -> Any:
    batch = tuple(ell.shape if rv_size_is_none(size) else size)
    cells = op.lattice.grid.cells
    return build_default_start(pt.zeros((*batch, cells), rv.dtype), (*batch, cells - 1))


@_logprob.register(FieldPriorRV)
def _logp(
    op: FieldPriorRV, values: Any, rng: Any, size: Any, ell: Any, **_: Any
) -> Any:
    [field] = values
    lattice = op.lattice
    if field.owner and isinstance(field.owner.op, TransformedValue):
        node = field.owner.inputs[0].owner
        if node and isinstance(node.op, Elemwise):  # The cast to single precision.
            node = node.inputs[0].owner
        if node and node.op == ops.unwhiten:
            return node.outputs[1]
    field = with_last_axis(as_field(field, lattice.grid), lattice.grid.cells, "A field")
    batch = ell if rv_size_is_none(size) else ell + pt.zeros(size)
    ells = pt.broadcast_arrays(batch, field[..., 0])[0]
    field = pt.broadcast_to(field, (*tuple(ells.shape), lattice.grid.cells))
    logp = ops.log_prior(lattice.layout, ells, field)
    return check_parameters(logp, ell > 0, msg="ell > 0")
