"""The default hyperprior on the smoothness scale, and its coordinate."""

from typing import Any

import pymc as pm
from pymc.distributions.transforms import _default_transform
from pymc.logprob.transforms import Transform
from pytensor.tensor import TensorVariable

from pmfield.core.grid import Grid
from pmfield.core.prior import get_cutoff
from pmfield.lattice.plane import as_plane, is_grid_pair
from pmfield.pymc import ops
from pmfield.pymc.arguments import require_grid
from pmfield.pymc.coordinates import PlannedTransform
from pmfield.pymc.hyperprior import Hyperprior
from pmfield.pymc.preconditioning.evidence import IDENTITY_WARP
from pmfield.pymc.variables import SmoothnessScaleRV


class SmoothnessScale(pm.Continuous):
    """The default hyperprior: log(ell / L) ~ Normal(log 0.1, 2.5), with a cutoff.

    L is the length of the grid, so ell has its units. The density is multiplied by
    exp(-(h / ell)^2), where h is the width of the narrowest cell. That excludes fields
    which the cells cannot resolve. `scan` uses the same hyperprior.

    Parameters
    ----------
    name : str
        The variable's name in the model.
    grid : Grid or pair of Grid
        For a pair, L is the geometric mean of their lengths, and there is no cutoff.
    **kwargs
        As for any PyMC distribution, such as `dims` or `shape`.

    Returns
    -------
    TensorVariable
        A positive variable, for the `ell` of `FieldPrior` or `MarginalField`.

    Examples
    --------
    >>> import pymc as pm
    >>> grid = pmf.Grid(0, 1, 16)
    >>> with pm.Model() as model:
    ...     ell = pmf.SmoothnessScale("ell", grid=grid)
    ...     phi = pmf.FieldPrior("phi", ell, grid=grid)
    >>> model.free_RVs
    [ell, phi]
    """

    rv_type = SmoothnessScaleRV
    rv_op = SmoothnessScaleRV.rv_op

    @classmethod
    def dist(  # type: ignore[override]
        cls, grid: Grid | tuple[Grid, Grid], **kwargs: Any
    ) -> TensorVariable:
        """Create a variable that belongs to no model.

        Parameters
        ----------
        grid
            As in the class.

        Returns
        -------
        TensorVariable
            An unnamed random variable.
        """
        if is_grid_pair(grid):
            hyperprior = Hyperprior(as_plane(grid).length, 0.0)
        else:
            grid = require_grid(grid)
            hyperprior = Hyperprior(grid.length, get_cutoff(grid))
        return super().dist([], distribution=hyperprior, **kwargs)


class WarpedLogTransform(PlannedTransform):
    """log ell, warped so that its posterior is close to normal."""

    name = "nearlog"
    ndim_supp = 0
    default_table = IDENTITY_WARP

    def whiten(self, table: Any, conditioning: Any, value: Any, inputs: Any) -> Any:
        return ops.warp(table, value)

    def unwhiten(self, table: Any, conditioning: Any, z: Any, inputs: Any) -> Any:
        return ops.unwarp(table, z)


@_default_transform.register(SmoothnessScaleRV)
def _get_default_transform(op: SmoothnessScaleRV, rv: TensorVariable) -> Transform:
    return WarpedLogTransform()
