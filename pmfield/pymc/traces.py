"""Evaluate a model's expressions at every draw of a trace."""

from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from pymc.data import MinibatchOp
from pytensor.graph.replace import clone_replace
from pytensor.graph.traversal import ancestors, toposort

from pmfield.kernels.compile import Array
from pmfield.pymc.interpreter import compile_quickly

Trace = xr.DataTree | xr.Dataset | xr.DataArray


def read_draws(idata: Trace) -> xr.Dataset:
    """Return the posterior, or else the prior, with the dimensions chain and draw."""
    draws: Any = idata
    if isinstance(idata, xr.DataTree):
        groups = [idata[name] for name in ("posterior", "prior") if name in idata]
        draws = (groups[0] if groups else idata).to_dataset()
    elif isinstance(idata, xr.DataArray) and idata.name is not None:
        draws = idata.to_dataset()
    if isinstance(draws, xr.Dataset) and "sample" in draws.dims:  # From `az.extract`.
        draws = draws.drop_vars(["sample", "chain", "draw"], errors="ignore")
        draws = draws.rename_dims(sample="draw")
    if not (isinstance(draws, xr.Dataset) and draws.sizes.get("draw")):
        raise ValueError(
            "idata must be a DataTree with a posterior or a prior, as from pm.sample, "
            "or a Dataset of draws, as from az.extract."
        )
    return draws if "chain" in draws.dims else draws.expand_dims("chain")


def substitute_data(expression: Any, model: pm.Model) -> Any:
    """Replace observed variables by their data, and minibatches by all their rows.

    The free variables of the result are still those of `model`.
    """
    free_rvs = {rv: rv for rv in model.free_RVs}
    observed = {rv: model.rvs_to_values[rv] for rv in model.observed_RVs}
    expression = _replace_inputs(expression, free_rvs | observed)
    full_data = {
        x: x.owner.inputs[x.index]
        for x in ancestors([expression], free_rvs)
        if x.owner and isinstance(x.owner.op, MinibatchOp)
    }
    return _replace_inputs(expression, free_rvs | full_data)


def evaluate_at_draws(expression: Any, model: pm.Model, draws: xr.Dataset) -> Array:
    """Evaluate an expression in the model's variables, as (chain, draw, ...)."""
    expression = substitute_data(expression, model)
    required = set(ancestors([expression], model.free_RVs))
    inputs = {rv: rv.type() for rv in model.free_RVs if rv in required}
    if missing := [rv.name for rv in inputs if rv.name not in draws]:
        raise ValueError(
            f"idata lacks {len(missing)} variables that are needed: {missing}."
        )
    function = compile_quickly(list(inputs.values()), clone_replace(expression, inputs))
    arrays = [
        draws[rv.name].transpose("chain", "draw", ...).to_numpy().astype(rv.dtype)
        for rv in inputs
    ]
    shape = draws.sizes["chain"], draws.sizes["draw"]
    with np.errstate(all="ignore"):
        values = np.array(
            [function(*(x[index] for x in arrays)) for index in np.ndindex(shape)]
        )
    return values.reshape(*shape, *values.shape[1:])


def _replace_inputs(expression: Any, replacements: dict[Any, Any]) -> Any:
    """Rebuild a graph on `replacements`, whose static shapes may differ."""
    rebuilt = dict(replacements)
    for node in toposort([expression], blockers=replacements):
        if any(rebuilt.get(x, x) is not x for x in node.inputs):
            inputs = [rebuilt.get(x, x) for x in node.inputs]
            outputs = node.clone_with_new_inputs(inputs, strict=False).outputs
            rebuilt |= zip(node.outputs, outputs, strict=True)
    return rebuilt.get(expression, expression)
