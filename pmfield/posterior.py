"""Turn the trace of a PyMC model into a `Fit`."""

from dataclasses import replace
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from pymc.distributions.censored import CensoredRV
from pymc.distributions.mixture import MixtureRV
from pymc.distributions.truncated import TruncatedRV
from pymc.variational.minibatch_rv import MinibatchRandomVariable
from pytensor.graph.traversal import ancestors
from pytensor.tensor import TensorVariable
from pytensor.tensor.special import Softmax
from scipy.special import expit

from pmfield.core.draws import Draws
from pmfield.core.grid import Grid
from pmfield.data.likelihood_rows import build_observations
from pmfield.data.observations import Observations
from pmfield.data.reading import Intervals
from pmfield.data.support import Support
from pmfield.data.table import read_table
from pmfield.kernels.compile import Array
from pmfield.lattice.plane import Plane
from pmfield.pymc.arguments import can_broadcast, evaluate, evaluate_if_known
from pmfield.pymc.curves import FieldCurve, TiltedCurve
from pmfield.pymc.field_distribution import FieldDistribution
from pmfield.pymc.marginal import MarginalField, MarginalFieldRV
from pmfield.pymc.observed_likelihoods import get_latent_rows
from pmfield.pymc.piecewise import build_knots, get_origin
from pmfield.pymc.plane.observations import compute_plane_masses
from pmfield.pymc.plane.variables import PlaneCountsRV, PlaneDensityRV, PlaneFieldRV
from pmfield.pymc.row_data import split_row_data
from pmfield.pymc.traces import Trace, evaluate_at_draws, read_draws, substitute_data
from pmfield.pymc.variables import (
    FieldDensityRV,
    FieldPriorRV,
    find_fields,
    get_lattice,
)
from pmfield.results.fit import Fit
from pmfield.results.plane import PlaneFit

# A tilted base is tabulated through the quantiles of the base at these probabilities.
_PROBABILITIES = expit(np.sinh(np.linspace(-3.3, 3.3, 401)))
# With loc and scale, the knots move from draw to draw. So the mesh is finer than they
# are, and it extends into each tail by these multiples of the tail's scale.
_POINTS_PER_KNOT = 5
_TAIL_DISTANCES = np.geomspace(0.05, 3, 8)


def from_posterior(
    idata: Trace,
    name: str | TensorVariable,
    model: pm.Model | None = None,
    *,
    index: int | tuple[int, ...] | None = None,
) -> Fit | PlaneFit:
    """Return a `Fit` whose draws are a chain's, with all of its plots and summaries.

    Parameters
    ----------
    idata : xarray.DataTree or xarray.Dataset
        The result of `pm.sample`, `pm.sample_prior_predictive` or `az.extract`.
    name : str or TensorVariable
        A `FieldDensity`, a `FieldCounts`, a `MarginalField`, a field, or an expression
        in fields such as ``shared + own[2]``. The density is that of the true values,
        before any noise, truncation or censoring. Of a `pm.Mixture` it is that of the
        field's component.
    model : pymc.Model, optional
        By default, the model of the enclosing ``with`` block.
    index : int or tuple of int, optional
        If the entries of the variable have different densities, the one to take: an
        observation of a `FieldDensity`, or else one field of a batch.

    Returns
    -------
    Fit or PlaneFit
        Its estimate is the mean of the draws. A pair of grids gives a `PlaneFit`.

    Examples
    --------
    A trace of flat fields takes the place of `pm.sample()` here.

    >>> import pymc as pm
    >>> import xarray as xr
    >>> with pm.Model() as model:
    ...     phi = pmf.FieldPrior("phi", ell=0.5, grid=pmf.Grid(0, 2, 8))
    >>> draws = xr.Dataset({"phi": (("chain", "draw", "cell"), np.zeros((1, 4, 8)))})
    >>> idata = xr.DataTree.from_dict({"posterior": draws})
    >>> print(f"{pmf.from_posterior(idata, 'phi', model).pdf(1.0):.2f}")
    0.50
    """
    model, draws = pm.modelcontext(model), read_draws(idata)
    if isinstance(name, str) and name not in model.named_vars:
        raise ValueError(f"The model has no variable named {name!r}.")
    variable = model[name] if isinstance(name, str) else name
    if isinstance(getattr(variable.owner, "op", None), MarginalFieldRV):
        return _build_marginal_fit(variable, index, model, draws)
    if plane_fields := find_fields(variable, PlaneFieldRV):
        return _build_plane_fit(variable, plane_fields[0].owner.op.plane, model, draws)
    fields = find_fields(variable)
    observations = latent = None
    if field_density := _find_field_distribution(variable):
        distribution, params = field_density
        curve, shares_density = _select_curve(
            distribution, params, variable, index, model, draws
        )
        is_mixture = isinstance(_remove_minibatch(variable).owner.op, MixtureRV)
        if variable in model.observed_RVs and not is_mixture:
            if latent := get_latent_rows(model.rvs_to_values[variable]):
                rows = latent.likelihoods.select(
                    np.broadcast_to(shares_density, latent.counts.shape)
                )
                latent = latent._replace(likelihoods=rows, counts=np.ones(len(rows)))
                observations = Observations(measured=latent.approximate_rows())
            else:
                observations = _read_observations(
                    variable, model, distribution, params, shares_density
                )
    elif fields:
        curve = _build_field_curve(variable, get_lattice(fields[0]).grid, index, model)
    else:
        raise ValueError(f"{name!r} is not a density or a field of pmfield.")

    grid = _build_mesh(curve, model, draws)
    logs = evaluate_at_draws(
        curve.logp(pt.constant(grid.centers)), model, draws
    ).reshape(-1, grid.cells)
    ells = np.full(len(logs), np.nan)
    if len(fields) == 1 and (ell := fields[0].owner.inputs[-1]).ndim == 0:
        ells = evaluate_at_draws(ell, model, draws).ravel()
    # Outside the support of a draw's base, use a finite value at which exp underflows.
    logs = np.maximum(logs, logs.max(axis=1, keepdims=True) - 700)
    interpolate = curve.interpolate or isinstance(curve, TiltedCurve)
    fit = Fit.from_draws(Draws(grid, logs, ells, interpolate), observations)
    return Fit(fit.contents._replace(latent=latent))


def _build_marginal_fit(
    variable: TensorVariable, index: Any, model: pm.Model, draws: xr.Dataset
) -> Fit:
    grid, name = get_lattice(variable).grid, str(variable.name)
    fields: Any = MarginalField.draw_field(draws, name, model, random_state=0).values
    x = evaluate(model.rvs_to_values[variable])
    if x.ndim > 1 and index is None:
        raise ValueError(f"{name} is a batch of samples. Choose one by index.")
    position = _normalise_index(x.shape[:-1], index)
    ell = pt.broadcast_to(variable.owner.inputs[2], x.shape[:-1])[position]
    ells = evaluate_at_draws(ell, model, draws).ravel()
    logs = -fields[:, :, *position].reshape(-1, grid.cells) - np.log(grid.length)
    table = read_table([x[position]], grid.support[:2], periodic=grid.periodic)
    return Fit.from_draws(Draws(grid, logs, ells, False), build_observations(table)[0])


def _build_plane_fit(
    variable: TensorVariable, plane: Plane, model: pm.Model, draws: xr.Dataset
) -> PlaneFit:
    node = _remove_minibatch(variable).owner
    field, interpolate = variable, True
    if isinstance(node.op, PlaneDensityRV):
        field, interpolate = node.inputs[-1], node.op.interpolate
    elif isinstance(node.op, PlaneCountsRV):
        field, interpolate = _recover_field(variable, plane.area_fractions), False
    masses = evaluate_at_draws(compute_plane_masses(field, plane, None), model, draws)
    return PlaneFit(plane, masses.reshape(-1, *plane.shape), interpolate)


def _recover_field(counts: TensorVariable, cell_sizes: Array) -> TensorVariable:
    """Return the field whose masses a likelihood is computed from."""
    nodes = (x.owner for x in ancestors([counts]) if x.owner)
    logs = [node.inputs[0] for node in nodes if isinstance(node.op, Softmax)]
    if not logs:
        raise ValueError(f"{counts} is not a density or a field of pmfield.")
    return np.log(cell_sizes) - logs[0]


def _find_field_distribution(
    variable: TensorVariable,
) -> tuple[FieldDistribution, list[Any]] | None:
    """Return the `FieldDensity` that `variable` is, or censors, truncates or mixes."""
    node = _remove_minibatch(variable).owner
    op: Any = getattr(node, "op", None)
    if isinstance(op, FieldDensityRV):
        return op.distribution, node.inputs[2:]
    if isinstance(op, TruncatedRV) and isinstance(op.base_rv_op, FieldDensityRV):
        return op.base_rv_op.distribution, node.inputs[2:-2]
    if not isinstance(op, CensoredRV | MixtureRV):
        return None
    matches = [match for x in node.inputs if (match := _find_field_distribution(x))]
    if len(matches) > 1:
        raise ValueError(f"{variable} mixes {len(matches)} fields. Name one of them.")
    return matches[0] if matches else None


def _remove_minibatch(variable: TensorVariable) -> TensorVariable:
    node = variable.owner
    is_minibatch = node and isinstance(node.op, MinibatchRandomVariable)
    return node.inputs[0] if is_minibatch else variable


def _select_curve(
    distribution: FieldDistribution,
    params: list[Any],
    variable: TensorVariable,
    index: Any,
    model: pm.Model,
    draws: xr.Dataset,
) -> tuple[FieldCurve, np.ndarray]:
    """Return the density of one entry, and a mask of the entries that share it."""
    options = distribution.get_options(params)
    moments = {key: options[key] for key in ("loc", "scale") if key in options}
    density_params = [params[1], *moments.values()]
    density_params += distribution.get_base_params(params)
    first_draw = draws.isel(chain=[0], draw=[0])
    values = np.broadcast_arrays(
        *(evaluate_at_draws(x, model, first_draw)[0, 0] for x in density_params)
    )
    if index is None and any(np.ptp(x) for x in values):
        raise ValueError(
            f"The {values[0].size} entries of {variable} have different densities. "
            "Choose one by index."
        )
    position = _normalise_index(values[0].shape, index)
    shares_density = np.all([x == x[position] for x in values], axis=0)
    entry_params = [
        pt.broadcast_to(x, shares_density.shape)[position] if x.ndim else x
        for x in density_params
    ]
    latent_distribution = replace(distribution, option_names=tuple(moments))
    return latent_distribution.build_curve([params[0], *entry_params]), shares_density


def _build_field_curve(
    variable: TensorVariable, grid: Grid, index: Any, model: pm.Model
) -> FieldCurve:
    is_histogram = variable in model.basic_RVs and not isinstance(
        variable.owner.op, FieldPriorRV
    )
    if is_histogram:
        variable = _recover_field(variable, grid.widths)
    if variable.ndim > 1 and index is None:
        raise ValueError("That is a batch of fields. Choose one by index.")
    field = variable if index is None or variable.ndim == 1 else variable[index]
    if field.ndim != 1 or field.type.shape[0] not in (None, grid.cells):
        raise ValueError(
            f"A field has {grid.cells} values, not the shape {field.type.shape}."
        )
    return FieldCurve(grid, not is_histogram, grid.periodic, field, pt.constant(0))


def _normalise_index(shape: tuple[int, ...], index: Any) -> tuple[int, ...]:
    if index is None or not shape:
        return (0,) * len(shape)
    position = tuple(np.atleast_1d(index).tolist())[-len(shape) :]
    if len(position) != len(shape) or not all(
        -n <= k < n or n == 1 for k, n in zip(position, shape, strict=True)
    ):
        raise ValueError(f"index {index} does not fit the shape {shape}.")
    return tuple(k % n for k, n in zip(position, shape, strict=True))


def _build_mesh(curve: FieldCurve, model: pm.Model, draws: xr.Dataset) -> Grid:
    """A grid between whose centres the log density is linear, or very nearly."""
    grid = curve.grid
    if isinstance(curve, TiltedCurve):
        u = np.r_[0.0, _PROBABILITIES, 1.0]
        quantiles = evaluate_at_draws(curve.from_unit(u), model, draws)
        support = Support(quantiles[..., 0].min(), quantiles[..., -1].max(), False)
        return _pool_meshes(quantiles[..., 1:-1], support)
    if curve.mean_and_sd is not None:
        knots = curve.pieces.knots
        tails = curve.pieces.tails[:, None] * _TAIL_DISTANCES
        u = np.r_[knots[0] - tails[0], knots, knots[-1] + tails[1]]
        points = evaluate_at_draws(curve.from_unit(u), model, draws)
        return _pool_meshes(points, grid.support, _POINTS_PER_KNOT)
    if not curve.interpolate:
        return grid
    knots = get_origin(grid) + grid.length * build_knots(grid)
    if grid.periodic:
        return Grid.through(np.sort(grid.support.wrap(knots[1:])), grid.support)
    # The scale of a tail is set by the last step, so that step is kept whole.
    inner_knots = np.delete(
        knots, [k for k, tail in zip((2, -3), grid.tails, strict=True) if tail]
    )
    return Grid.through(
        np.unique(inner_knots.clip(grid.lower, grid.upper)), grid.support
    )


def _pool_meshes(points: Array, support: Support, refinement: int = 1) -> Grid:
    """Return a mesh with the same distribution as the (chain, draw, K) `points`."""
    count = refinement * points.shape[-1]
    centers = np.quantile(points, (np.arange(count) + 0.5) / count)
    return Grid.through(np.unique(centers), support)


def _read_observations(
    variable: TensorVariable,
    model: pm.Model,
    distribution: FieldDistribution,
    params: list[Any],
    shares_density: np.ndarray,
) -> Observations | None:
    """The data that come from the chosen density, for the plot. None if too few do."""
    observed, options = split_row_data(model.rvs_to_values[variable])
    x = evaluate(substitute_data(observed, model))
    options |= distribution.get_options(params)
    has_own_support = bool(distribution.base_op or "scale" in options)
    options = {k: v for k, v in options.items() if k not in ("loc", "scale")}
    variable = _remove_minibatch(variable)
    op = variable.owner.op
    if isinstance(op, TruncatedRV | CensoredRV):
        names = (
            ("lower_limit", "upper_limit")
            if isinstance(op, TruncatedRV)
            else ("lower_censor", "upper_censor")
        )
        options |= zip(names, variable.owner.inputs[-2:], strict=True)
    values: dict[str, Any] = {
        key: evaluate_if_known(substitute_data(tensor, model), key)
        for key, tensor in options.items()
    }
    shapes = map(np.shape, (shares_density, *values.values()))
    if not all(can_broadcast(shape, x.shape) for shape in shapes):
        return None  # `pm.set_data` has replaced the rows.
    shares_density = np.broadcast_to(shares_density, x.shape)
    if any(v is None for v in values.values()) or np.unique(x[shares_density]).size < 2:
        return None
    rows = {
        key: np.broadcast_to(v, x.shape)[shares_density]
        for key, v in (values | {"x": x}).items()
    }
    x = rows["x"]
    is_left_censored = x <= rows.get("lower_censor", -np.inf)
    is_right_censored = x >= rows.get("upper_censor", np.inf)
    lower = np.where(is_left_censored, -np.inf, rows.get("lower", x))
    upper = np.where(is_right_censored, np.inf, rows.get("upper", x))
    grid = distribution.grid
    table = read_table(
        [Intervals(lower, upper)],
        (-np.inf, np.inf) if has_own_support else (grid.lower, grid.upper),
        periodic=grid.periodic and not has_own_support,
        noise=rows.get("noise"),
        weights=rows.get("weights"),
        truncation=(rows.get("lower_limit"), rows.get("upper_limit")),
    )
    return build_observations(table)[0]
