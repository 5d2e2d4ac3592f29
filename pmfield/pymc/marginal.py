"""A sample whose field has been integrated out by the backend."""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from pymc.distributions.dist_math import check_parameters
from pymc.distributions.distribution import (
    Continuous,
    SymbolicRandomVariable,
    _support_point,
)
from pymc.distributions.shape_utils import convert_shape, rv_size_is_none
from pymc.logprob.abstract import _logprob
from pymc.pytensorf import floatX, normalize_rng_param
from pytensor.tensor import TensorLike, TensorVariable
from pytensor.tensor.random.utils import normalize_size_param

from pmfield.core.grid import Grid
from pmfield.lattice.saddle import saddle
from pmfield.pymc import ops
from pmfield.pymc.arguments import (
    as_ell,
    as_observed,
    evaluate,
    evaluate_if_known,
    require_grid,
    require_on_grid,
)
from pmfield.pymc.batches import enumerate_rows
from pmfield.pymc.lattice import Lattice
from pmfield.pymc.piecewise import (
    PiecewiseDensity,
    build_knots,
    compute_tail_decay,
    get_origin,
    to_unit_axis,
)
from pmfield.pymc.scalar_distribution import broadcast_to_size, draw_uniform
from pmfield.pymc.traces import Trace, evaluate_at_draws, read_draws
from pmfield.validation import RandomState, as_draw_count, as_order

# Fields are drawn at log variances rounded to this step, with one solve for each.
_LOG_VARIANCE_ROUNDING = 0.05


class MarginalFieldRV(SymbolicRandomVariable):
    name = "marginal_field"
    extended_signature = "[rng],[size],(),()->[rng],(n)"
    _print_name = ("MarginalField", "\\operatorname{MarginalField}")
    lattice: Lattice

    @classmethod
    def rv_op(
        cls,
        ell: Any,
        point_count: Any,
        *,
        lattice: Lattice,
        size: Any = None,
        rng: Any = None,
    ) -> Any:
        rng = normalize_rng_param(rng)
        size = normalize_size_param(size)
        grid = lattice.grid
        inner_ell = ell.type()
        inner_count = point_count.type()
        batch = tuple(inner_ell.shape if rv_size_is_none(size) else size)
        field_rng, fields = lattice.draw_prior(inner_ell, batch, rng)
        next_rng, probability = draw_uniform(field_rng, (*batch, inner_count))
        pieces = PiecewiseDensity.from_fields(fields, grid, interpolate=False)
        u = pieces.quantile(enumerate_rows(fields)[..., None], probability)
        x = pt.minimum(get_origin(grid) + grid.length * u, grid.upper)
        op = cls([rng, size, inner_ell, inner_count], [next_rng, floatX(x)])
        op.lattice = lattice
        return op(rng, size, ell, point_count)

    def rebuild_rv(self, *args: Any, **kwargs: Any) -> Any:
        return self.rv_op(*args, lattice=self.lattice, **kwargs)


class MarginalField(Continuous):
    """A whole sample from a density whose field is integrated out.

    Its log density is ``saddle(grid.counts(x), grid, ell, order).log_evidence()``, with
    an analytic gradient in ell. The points are not independent, so there is one
    log-likelihood for them all, and a forward draw starts from a new field.
    `draw_field` recovers the field that goes with the data.

    Parameters
    ----------
    name : str
        The variable's name in the model.
    ell : tensor_like of float
        The smoothness scale. An array gives a batch of samples, each with a field.
    order : {1, 2, 3}, default 1
        The derivative of the field that is penalised.
    grid : Grid
        The cells of the field.
    **kwargs
        As for any PyMC distribution. `observed` has the sample on its last axis.

    Returns
    -------
    TensorVariable
        The sample.

    Examples
    --------
    >>> import pymc as pm
    >>> grid = pmf.Grid(0, 1, 16)
    >>> with pm.Model() as model:
    ...     ell = pmf.SmoothnessScale("ell", grid=grid)
    ...     x = pmf.MarginalField("x", ell, grid=grid, observed=[0.2, 0.3, 0.7])
    >>> model.free_RVs
    [ell]
    """

    rv_type = MarginalFieldRV
    rv_op = MarginalFieldRV.rv_op

    def __new__(  # type: ignore[misc]
        cls, name: str, *args: Any, grid: Grid, **kwargs: Any
    ) -> TensorVariable:
        require_grid(grid)
        if (observed := kwargs.get("observed")) is not None:
            may_drop_masked = kwargs.get("dims") is None and kwargs.get("shape") is None
            observed = kwargs["observed"] = as_observed(observed, grid, may_drop_masked)
            if (values := evaluate_if_known(observed, "observed values")) is not None:
                require_on_grid(values, values, grid)
            shape = observed.type.shape if hasattr(observed, "type") else observed.shape
            if not shape or shape[-1] == 0 or (len(shape) > 1 and shape[-1] == 1):
                raise ValueError(
                    "The observed values must have a sample on their last axis, "
                    f"not the shape {shape}."
                )
        return super().__new__(cls, name, *args, grid=grid, **kwargs)

    @classmethod
    def dist(  # type: ignore[override]
        cls, ell: TensorLike, order: int = 1, *, grid: Grid, **kwargs: Any
    ) -> TensorVariable:
        """Create a variable that belongs to no model.

        Parameters
        ----------
        ell, order, grid
            As in the class.

        Returns
        -------
        TensorVariable
            An unnamed random variable.
        """
        require_grid(grid)
        lattice = Lattice(grid, as_order(order, grid.cells))
        shape = convert_shape(kwargs.get("shape")) or (1,)
        point_count = pt.as_tensor(shape[-1]).astype("int64")
        return super().dist([as_ell(ell), point_count], lattice=lattice, **kwargs)

    @staticmethod
    def draw_field(
        idata: Trace,
        name: str,
        model: pm.Model | None = None,
        random_state: RandomState = None,
    ) -> xr.DataArray:
        """Draw one field for each posterior draw, given its ell and the data.

        Parameters
        ----------
        idata : xarray.DataTree
            The result of `pm.sample`.
        name : str
            The name of an observed `MarginalField`.
        model : pymc.Model, optional
            By default, the model of the enclosing ``with`` block.
        random_state : int or numpy.random.Generator, optional
            The seed of the draws.

        Returns
        -------
        xarray.DataArray
            Its dims are (chain, draw, ..., cell). Each field is normalised like the
            value of a `FieldPrior`.
        """
        model = pm.modelcontext(model)
        x = model.named_vars.get(name)
        if x not in model.observed_RVs or not isinstance(x.owner.op, MarginalFieldRV):
            raise ValueError(f"The model has no observed MarginalField named {name!r}.")
        lattice = x.owner.op.lattice
        posterior = read_draws(idata)
        grid = lattice.grid
        counts = evaluate(_count_points(model.rvs_to_values[x], grid))
        ell = evaluate_at_draws(
            pt.broadcast_to(x.owner.inputs[2], counts.shape[:-1]), model, posterior
        )
        as_draw_count(ell.size, grid.cells)

        rng = np.random.default_rng(random_state)
        fields = np.empty((*ell.shape, grid.cells))
        step = _LOG_VARIANCE_ROUNDING / (2 * lattice.order - 1)
        rounded_ells = grid.length * np.exp(
            np.round(np.log(ell / grid.length) / step) * step
        )
        for row in np.ndindex(counts.shape[:-1]):
            ells, out = rounded_ells[:, :, *row], fields[:, :, *row]
            for value, size in zip(*np.unique(ells, return_counts=True), strict=True):
                draws = saddle(counts[row], grid, value, lattice.order).draws(size, rng)
                out[ells == value] = -(draws.logs + np.log(grid.length))

        default_dims = [f"{name}_dim_{k}" for k in range(x.ndim)]
        batch = list(model.named_vars_to_dims.get(name, default_dims))[:-1]
        coords: dict[Any, Any] = {
            dim: list(model.coords[dim]) for dim in batch if model.coords.get(dim)
        }
        coords |= {
            "chain": posterior.chain,
            "draw": posterior.draw,
            "cell": grid.centers,
        }
        return xr.DataArray(fields, coords, ("chain", "draw", *batch, "cell"), "phi")


def _count_points(x: TensorVariable, grid: Grid) -> TensorVariable:
    """Return the counts in each cell, of the samples on the last axis."""
    row = enumerate_rows(x)
    edges = to_unit_axis(grid.edges, grid)
    u = to_unit_axis(x, grid)
    u = u - pt.floor(u - edges[0]) if grid.periodic else u
    rows, u = (y.ravel() for y in pt.broadcast_arrays(row[..., None], u))
    cell = pt.searchsorted(edges[1:-1], u, side="right")
    counts = pt.zeros((row.size, grid.cells), "float64")[rows, cell].inc(1.0)
    return counts.reshape((*row.shape, grid.cells))


@_logprob.register(MarginalFieldRV)
def _logp(
    op: Any, values: Any, rng: Any, size: Any, ell: Any, point_count: Any, **_: Any
) -> Any:
    x = values[0].astype("float64")
    grid = op.lattice.grid
    ells, counts = pt.broadcast_arrays(ell[..., None], _count_points(x, grid))
    logp = ops.evidence(op.lattice.layout, ells[..., 0], counts)[0]
    logp -= x.shape[-1] * np.log(grid.length)
    logp = pt.switch((pt.isnan(x) | pt.isinf(x)).any(axis=-1), -np.inf, logp)
    if not grid.periodic:
        tails = grid.tails / grid.length
        u = to_unit_axis(x, grid)
        logp += compute_tail_decay(build_knots(grid), tails, u).sum(axis=-1)
    return check_parameters(broadcast_to_size(logp, size), ell > 0, msg="ell > 0")


@_support_point.register(MarginalFieldRV)
def _get_support_point(
    op: Any, rv: Any, rng: Any, size: Any, ell: Any, point_count: Any
) -> Any:
    grid = op.lattice.grid
    x = (
        get_origin(grid)
        + np.ptp(build_knots(grid))
        * grid.length
        * (pt.arange(point_count) + 0.5)
        / point_count
    )
    return pt.broadcast_to(
        x, (*(ell.shape if rv_size_is_none(size) else size), point_count)
    )
