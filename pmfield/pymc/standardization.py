"""Remove from a field what the other parameters of its density already describe.

A field can shift and stretch a density. If a location and a scale can too, the data
determine only their combination, and the posterior is a long, curved ridge. So the
field is tilted until the scores of those parameters have a mean of 0 under it.
"""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.replace import clone_replace
from pytensor.graph.traversal import ancestors
from pytensor.tensor import TensorVariable
from scipy import linalg

from pmfield.core.grid import Grid
from pmfield.data.support import Support
from pmfield.kernels.compile import Array
from pmfield.kernels.density.likelihood import TINY
from pmfield.pymc import ops
from pmfield.pymc.field_distribution import build_base
from pmfield.pymc.interpreter import compile_quickly
from pmfield.pymc.lattice import Lattice
from pmfield.pymc.preconditioning.graph import compute_initial_values
from pmfield.pymc.traces import substitute_data

# The cells of an error law span this many standard deviations on each side.
_ERROR_RADIUS = 5.0
# They are evenly spaced in arcsinh(error / this), and so widen into the tails.
_CORE_RADIUS = 1.5
# A larger variable is taken for random effects, which cannot move together.
_MAX_VARIABLE_SIZE = 32
_MAX_ROW_COUNT = 2000  # A random subset of the rows represents the rest.
_STEP = 1e-4  # Relative, for finite differences.
_RANK_TOLERANCE = 1e-3  # Well above the error of those differences.


def standardize_errors(fields: Any, grid: Grid) -> tuple[TensorVariable, Grid]:
    """Return the fields and the grid of an error law that is normal if they are flat.

    Its mean is 0 and its variance 1, up to an error that `FieldCurve` removes.
    """
    if grid.periodic:
        raise ValueError("loc and scale cannot be used with a periodic grid.")
    positions = (2 * grid.widths.cumsum() - grid.widths) / grid.length - 1
    z = _CORE_RADIUS * np.sinh(positions * np.arcsinh(_ERROR_RADIUS / _CORE_RADIUS))
    error_grid = Grid.through(z, Support(-np.inf, np.inf, False))
    scores = np.array([z, z**2 - 1])
    return _tilt(fields + z**2 / 2, error_grid, scores), error_grid


def standardize_tilt(fields: Any, grid: Grid, base_op: Any, params: Any) -> Any:
    """Return a field without the changes that free variables make to all of its base.

    A batch is unchanged, since its fields may differ in just those ways.
    """
    model = pm.Model.get_context(error_if_none=False)
    if model is None or fields.ndim > 1 or any(base_op.ndims_params or ()):
        return fields
    rvs = _select_own_variables(model, params)
    if not rvs:
        return fields
    values, jacobians = _linearise(model, params, rvs)
    sensitivities = _compute_sensitivities(base_op, values, grid)
    # A common change adds a constant to a parameter, or moves its cdf by one amount.
    norms = np.linalg.norm(sensitivities, axis=-1) + 1e-100
    changes = [_find_common_changes(jacobians, x) for x in (1 / norms, norms**0)]
    if not (common_changes := np.dstack(changes)).size:
        return fields
    cdf_changes = np.einsum("krv,krg->vg", common_changes, sensitivities)
    mass_changes = np.diff(cdf_changes, prepend=0, append=0)
    mass_changes /= np.linalg.norm(mass_changes, axis=1, keepdims=True)
    roots = np.sqrt(grid.widths / grid.length)
    scores = linalg.orth((mass_changes / roots).T, _RANK_TOLERANCE).T / roots
    return _tilt(fields, grid, scores)


def _select_own_variables(model: pm.Model, params: Any) -> list[TensorVariable]:
    """Return the free variables of `params` that no other likelihood uses yet."""
    used = set(ancestors(params, model.basic_RVs))
    used -= set(ancestors([*model.observed_RVs, *model.potentials], model.free_RVs))
    return [
        rv
        for rv in model.free_RVs
        if rv in used
        and rv.dtype.startswith("float")
        and isinstance(rv, TensorVariable)
        and rv.owner.op.ndim_supp == 0
    ]


def _linearise(model: pm.Model, params: Any, rvs: list[Any]) -> tuple[Array, Array]:
    """Return (K, R) parameters at the initial point, and their (K, R, V) slopes."""
    starts = compute_initial_values(model, dict.fromkeys(model.free_RVs))
    outputs = [substitute_data(x, model) for x in params]
    inputs = {rv: rv.type() for rv in model.free_RVs}
    function = compile_quickly(list(inputs.values()), clone_replace(outputs, inputs))

    def evaluate_params(point: dict[Any, Array]) -> Array:
        rows = np.array(np.broadcast_arrays(*function(*point.values())), float)
        return rows.reshape(len(params), -1)

    values = evaluate_params(starts)
    rows = np.random.default_rng(0).permutation(values.shape[1])[:_MAX_ROW_COUNT]
    columns = [np.zeros((len(params), rows.size))]
    for rv in (rv for rv in rvs if starts[rv].size <= _MAX_VARIABLE_SIZE):
        for index in np.ndindex(starts[rv].shape):
            perturbed = np.array(starts[rv])
            perturbed[index] += _STEP * (abs(perturbed[index]) or 1)
            columns.append(
                (evaluate_params(starts | {rv: perturbed}) - values)[:, rows]
            )
    return values[:, rows], np.dstack(columns)


def _compute_sensitivities(base_op: Any, values: Array, grid: Grid) -> Array:
    """Return the slope of each row's cdf in each parameter, at the cells' edges."""
    x, *inputs = (pt.dmatrix() for _ in range(len(values) + 1))
    base = build_base(base_op, inputs)
    compute_icdf = compile_quickly([x, *inputs], pm.icdf(base, x))
    compute_cdf = compile_quickly([x, *inputs], pt.exp(pm.logcdf(base, x)))
    edges = grid.widths.cumsum()[:-1] / grid.length
    edges, *params = np.array(np.broadcast_arrays(edges, *values[..., None]))
    quantiles = compute_icdf(edges, *params)
    slopes = []
    for k, param in enumerate(params):
        step = _STEP * np.where(param, np.abs(param), 1)
        ahead, behind = (
            compute_cdf(quantiles, *params[:k], y, *params[k + 1 :])
            for y in (param + step, param - step)
        )
        slopes.append((ahead - behind) / (2 * step))
    return np.array(slopes)


def _find_common_changes(jacobians: Array, patterns: Array) -> Array:
    """Return the changes that the variables can make in proportion to `patterns`."""
    shape = jacobians.shape[:2]
    # Each parameter gets the same weight, whatever its units.
    units = np.linalg.norm(jacobians, axis=(1, 2), keepdims=True) + TINY
    matrix = (jacobians / units).reshape(-1, jacobians.shape[2])
    reachable = linalg.orth(
        matrix / (np.linalg.norm(matrix, axis=0) + TINY), _RANK_TOLERANCE
    )
    common = linalg.block_diag(
        *(patterns / np.linalg.norm(patterns, axis=1)[:, None])
    ).T
    rotation, cosines, _ = linalg.svd(reachable.T @ common, full_matrices=False)
    changes = reachable @ rotation[:, cosines > 1 - _RANK_TOLERANCE**2]
    return changes.reshape(*shape, changes.shape[1]) * units


def _tilt(fields: Any, grid: Grid, scores: Array) -> TensorVariable:
    return ops.tilt(Lattice(grid).layout, scores, fields)
