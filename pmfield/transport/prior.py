"""`create_prior`: the posterior of one model as the prior of the next."""

from collections.abc import Sequence

import numpy as np
import pymc as pm
import xarray as xr
from pytensor.tensor import TensorVariable

from pmfield.progress import count_steps
from pmfield.transport.fitting import Bounds, fit_transport
from pmfield.transport.traces import (
    BOUNDS_SUFFIXES,
    COORDINATE_SUFFIX,
    JACOBIAN_SUFFIX,
    read_sampler_record,
    read_variables,
)


def create_prior(
    name: str,
    trace: xr.DataTree | xr.Dataset,
    var_names: str | Sequence[str] | None = None,
    *,
    bounds: Bounds | None = None,
) -> dict[str, TensorVariable]:
    """Declare variables in the current model, with their joint posterior as the prior.

    The prior keeps the bounds, skewness, dims and dependence of the draws, also where
    that is curved. It is a smooth map of one standard normal vector, which is the only
    free variable. Beyond the draws the map is extrapolated, so new data can move there.

    Parameters
    ----------
    name
        The name of the standard normal vector. For the next update, the model also gets
        the Deterministic `{name}_log_jacobian` and each variable's bounds as Data.
    trace
        The result of `pm.sample`, or a Dataset of draws. The prior is more accurate
        if the trace has its `sample_stats`, and `var_names` omits no free variable.
    var_names
        The variables to declare. By default, all that the posterior holds. They must
        be continuous, with at most 100 elements together.
    bounds
        The (lower, upper) of some variables by name, where None is no bound. A trace
        does not record supports, so the others are inferred: a bound, a simplex or an
        order is kept if the draws or their log densities show it.

    Returns
    -------
    dict of str to TensorVariable
        A `pm.Deterministic` for each variable, under its name in the trace.

    Examples
    --------
    >>> import pymc as pm
    >>> import xarray as xr
    >>> draws = np.random.default_rng(0).gamma(3, size=(4, 500))
    >>> posterior = xr.Dataset({"rate": (("chain", "draw"), draws)})
    >>> with pm.Model() as model:
    ...     rate = pmf.create_prior("prior", posterior)["rate"]
    ...     counts = pm.Poisson("counts", rate, observed=[4, 2, 5])
    >>> model.free_RVs, model.deterministics
    ([prior], [rate, prior_log_jacobian])
    """
    model = pm.modelcontext(None)
    variables = read_variables(trace, var_names)
    names = [name, name + JACOBIAN_SUFFIX, *variables]
    names += [key + s for key in variables for s in BOUNDS_SUFFIXES.values()]
    taken = [
        n for n in names if names.count(n) > 1 or model.name_for(n) in model.named_vars
    ]
    if taken:
        raise ValueError(f"The names {sorted(set(taken))} are already in use.")
    record = read_sampler_record(trace, variables)
    with count_steps("prior"):
        transport = fit_transport(variables, bounds or {}, record)
    for variable in variables.values():
        for dim in variable.dims[2:]:
            _add_dim(model, variable, str(dim))
    coordinate_dim = name + COORDINATE_SUFFIX
    model.add_coord(coordinate_dim, range(transport.coordinate_count))
    shape = (transport.coordinate_count,)
    z = pm.Normal(name, shape=shape, dims=coordinate_dim)
    free, log_jacobian = transport.flow.denormalize(z)
    tensors, start = {}, 0
    for key, constraint in transport.constraints.items():
        block = free[start : start + constraint.lower.size]
        value = constraint.constrain(block.reshape(constraint.lower.shape))
        tensors[key] = pm.Deterministic(
            key, value, dims=variables[key].dims[2:] or None
        )
        start += constraint.lower.size
        if not constraint.is_simplex:  # Any draws show a simplex.
            suffix = BOUNDS_SUFFIXES[constraint.is_ordered]
            pm.Data(key + suffix, np.array([constraint.lower, constraint.upper]))
    pm.Deterministic(name + JACOBIAN_SUFFIX, log_jacobian)
    return tensors


def _add_dim(model: pm.Model, variable: xr.DataArray, dim: str) -> None:
    """Add a dim to the model, unless it has that dim with the same labels."""
    labels = variable.get_index(dim)
    if dim not in model.dim_lengths:
        model.add_coord(dim, labels)
        return
    existing = model.coords[dim]
    length = int(model.dim_lengths[dim].eval()) if existing is None else len(existing)
    has_other_labels = (
        existing is not None
        and dim in variable.coords
        and list(existing) != list(labels)
    )
    if length != len(labels) or has_other_labels:
        raise ValueError(
            f"The dim {dim!r} of {variable.name!r} has other labels in the model than "
            f"the {len(labels)} in the trace. Select them from the trace with `sel`."
        )
