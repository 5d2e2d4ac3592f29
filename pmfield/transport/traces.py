"""Read the draws of a trace, and what its sampler recorded about them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

from pmfield.kernels.compile import Array
from pmfield.transport.constraints import Constraint
from pmfield.transport.fitting import SamplerRecord
from pmfield.validation import raise_if_any

MAX_ELEMENT_COUNT = 100
_MIN_DISTINCT_COUNT = 50  # A variable with fewer distinct values is discrete or stuck.
_MIN_DRAWS_PER_ELEMENT = 5
_MAX_DRAW_COUNT = 20_000  # Longer chains are thinned.
_DRAW_DIMS = "chain", "draw"
# `create_prior` adds these to names in its model, and the next update looks for them.
COORDINATE_SUFFIX = "_normal_coordinate"  # The dim of the standard normal vector.
JACOBIAN_SUFFIX = "_log_jacobian"  # From that vector to the unconstrained variables.
BOUNDS_SUFFIXES = {False: "_prior_bounds", True: "_prior_increments"}  # By is_ordered.


def read_variables(
    trace: xr.DataTree | xr.Dataset, var_names: str | Sequence[str] | None
) -> dict[str, xr.DataArray]:
    """Return the checked draws of each variable, as (chain, draw, ...)."""
    posterior = _get_posterior(trace)
    if not set(_DRAW_DIMS) <= set(getattr(posterior, "dims", ())):
        raise ValueError(
            "trace must be a result of pm.sample, or a Dataset with the dims 'chain' "
            f"and 'draw', not this {type(trace).__name__}."
        )
    available = {str(key): value for key, value in posterior.data_vars.items()}
    if var_names is None:
        var_names = [
            key
            for key, value in available.items()
            if not key.endswith(("__", JACOBIAN_SUFFIX))
            and not _has_normal_coordinates(value)
        ]
    var_names = [var_names] if isinstance(var_names, str) else list(var_names)
    if missing := [key for key in var_names if key not in available]:
        raise ValueError(f"The posterior lacks {missing}. It has {list(available)}.")
    variables = {k: available[k].transpose(*_DRAW_DIMS, ...) for k in var_names}
    draw_count = posterior.sizes["chain"] * posterior.sizes["draw"]
    sizes = {key: int(np.prod(value.shape[2:])) for key, value in variables.items()}
    if not 0 < sum(sizes.values()) <= MAX_ELEMENT_COUNT:
        raise ValueError(
            f"var_names must select 1 to {MAX_ELEMENT_COUNT} elements, not {sizes}."
        )
    required = max(
        2 * _MIN_DISTINCT_COUNT, _MIN_DRAWS_PER_ELEMENT * sum(sizes.values())
    )
    if draw_count < required:
        raise ValueError(f"The trace has {draw_count} draws, and needs {required}.")
    for key, variable in variables.items():
        _check_continuous(key, variable.to_numpy().reshape(draw_count, -1))
    return {key: _thin(variable) for key, variable in variables.items()}


def read_sampler_record(
    trace: xr.DataTree | xr.Dataset, variables: dict[str, xr.DataArray]
) -> SamplerRecord:
    """Return the log densities and constraints in the trace's other groups."""
    posterior = _get_posterior(trace)
    groups = getattr(posterior, "siblings", {})
    constraints = {}
    for key, variable in variables.items():
        for is_ordered, suffix in BOUNDS_SUFFIXES.items():
            bounds = np.asarray(groups.get("constant_data", {}).get(key + suffix))
            # The variable may have been edited since it was sampled.
            if bounds.shape == (2, *variable.shape[2:]):
                constraint = Constraint(bounds[0], bounds[1], is_ordered=is_ordered)
                if constraint.contains(variable.to_numpy()):
                    constraints[key] = constraint
    return SamplerRecord(
        _read_log_densities(posterior, groups.get("sample_stats", {})), constraints
    )


def _read_log_densities(posterior: Any, stats: Any) -> Array | None:
    """Return the log densities, converted from any normal coordinates of a prior."""
    values = next((stats[key] for key in ("logp", "lp") if key in stats), None)
    if values is None or values.sizes != {d: posterior.sizes[d] for d in _DRAW_DIMS}:
        return None
    log_densities = values.transpose(*_DRAW_DIMS).to_numpy().astype(float)
    if posterior.attrs.get("inference_library") == "numpyro":  # It records the energy.
        log_densities = -log_densities
    for key in _list_jacobian_names(posterior):
        if key not in posterior:
            return None
        log_densities -= posterior[key].transpose(*_DRAW_DIMS).to_numpy()
    return _thin(log_densities) if np.isfinite(log_densities).all() else None


def _get_posterior(trace: xr.DataTree | xr.Dataset) -> Any:
    has_group = "posterior" in getattr(trace, "children", ())
    return trace["posterior"] if has_group else trace


def _has_normal_coordinates(variable: xr.DataArray) -> bool:
    return COORDINATE_SUFFIX in str(variable.dims[-1:])


def _list_jacobian_names(posterior: Any) -> list[str]:
    variables = posterior.data_vars.items()
    return [k + JACOBIAN_SUFFIX for k, v in variables if _has_normal_coordinates(v)]


def _thin[T: (Array, xr.DataArray)](draws: T) -> T:
    return draws[:, :: -(-draws.shape[0] * draws.shape[1] // _MAX_DRAW_COUNT)]


def _check_continuous(name: str, draws: Array) -> None:
    advice = "Leave it out of var_names."
    if draws.dtype.kind != "f":
        raise ValueError(f"{name!r} is discrete: its dtype is {draws.dtype}. {advice}")
    raise_if_any(~np.isfinite(draws), f"draws of {name!r}", "are not finite")
    counts = np.array([np.unique(column).size for column in draws.T])
    if counts.max(initial=1) == 1:
        raise ValueError(f"{name!r} is constant. {advice}")
    fewest = counts[counts > 1].min()
    if fewest < _MIN_DISTINCT_COUNT:
        raise ValueError(
            f"{name!r} is discrete, or its chains are stuck: it has {fewest} distinct "
            f"values in {len(draws)} draws. {advice}"
        )
