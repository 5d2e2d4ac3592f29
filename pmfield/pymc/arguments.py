"""Check what users pass to the distributions, whether numbers or tensors."""

from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.pytensorf import rvs_in_graph
from pytensor.graph import Constant, Variable
from pytensor.graph.traversal import explicit_graph_inputs
from pytensor.tensor import TensorVariable

from pmfield.core.grid import Grid
from pmfield.data.reading import load_columns
from pmfield.data.time_encoding import TimeEncoding, detect_time_encoding
from pmfield.kernels.compile import Array
from pmfield.pymc.interpreter import compile_quickly
from pmfield.validation import as_floats, as_samples, raise_if_any, require_finite


def evaluate(variable: Variable) -> Array:
    """The present value of an expression in the data."""
    if isinstance(variable, Constant):
        return np.asarray(variable.data)
    return compile_quickly([], variable)()


def is_known(variable: Variable) -> bool:
    """Whether `variable` depends on data alone."""
    return not (rvs_in_graph(variable) or list(explicit_graph_inputs([variable])))


def evaluate_if_known(value: Any, name: str) -> Array | None:
    """The present value of numbers or data. None if it is random or an input."""
    if not isinstance(value, Variable):
        return as_floats(value, name)
    return as_floats(evaluate(value), name) if is_known(value) else None


def as_tensor(value: Any, name: str) -> TensorVariable:
    if isinstance(value, Variable):
        return pt.as_tensor(value, allow_xtensor_conversion=True).astype("float64")
    return pt.constant(np.array(as_floats(value, name)))


def align_columns(columns: dict[str, Any]) -> list[Any]:
    """Return the values, with labelled columns in the order of the first of them.

    Tensors and NumPy arrays keep their shapes, since those broadcast.
    """
    labelled = {
        name: values
        for name, values in columns.items()
        if not (values is None or isinstance(values, Variable | np.ndarray))
    }
    return list((columns | load_columns(labelled)).values())


def encode_times(values: Any, time_encoding: TimeEncoding, name: str) -> Any:
    """Convert dates or durations to the units of a grid. Numbers are unchanged."""
    if not time_encoding.is_temporal or values is None or isinstance(values, Variable):
        return values
    if not detect_time_encoding(values).is_temporal:
        return values
    return time_encoding.encode(values, name)


def require_grid(grid: Any) -> Grid:
    if not isinstance(grid, Grid):
        raise ValueError(f"grid must be a pmfield.Grid, not {type(grid).__name__}.")
    return grid


def as_ell(ell: Any) -> TensorVariable:
    if (values := evaluate_if_known(ell, "ell")) is not None:
        raise_if_any(np.isnan(values), "values of ell", "are NaN")
        raise_if_any(values <= 0, "values of ell", "are not positive")
    if isinstance(ell, Variable):
        return pt.as_tensor(ell, allow_xtensor_conversion=True)
    return as_tensor(ell, "ell")


def as_field(phi: Any, grid: Grid) -> TensorVariable:
    require_grid(grid)
    field = as_tensor(phi, "phi")
    values = evaluate_if_known(field, "phi")
    shape = field.type.shape if values is None else values.shape
    if not shape or shape[-1] not in (None, grid.cells):
        raise ValueError(
            f"phi must have {grid.cells} values on its last axis, one per cell, "
            f"not the shape {shape}."
        )
    if values is not None:
        require_finite(values, "values of phi")
    return field


def with_last_axis(value: Any, length: int, name: str) -> TensorVariable:
    """Return a tensor whose last axis is asserted to have this `length`."""
    tensor = as_tensor(value, name)
    if tensor.type.shape[-1:] not in ((length,), (None,)):
        raise ValueError(
            f"{name} must have {length} values on its last axis, not the shape "
            f"{tensor.type.shape}."
        )
    return pt.specify_shape(tensor, (*tensor.type.shape[:-1], length))


def require_non_negative(value: Any, name: str) -> tuple[int, ...]:
    """Raise if a known value is negative or not finite. Return its shape, if known."""
    if (values := evaluate_if_known(value, name)) is None:
        return ()
    raise_if_any(~(values >= 0) | np.isinf(values), name, "are negative or not finite")
    return values.shape


def evaluate_counts(counts: Any, name: str) -> Array:
    """Return the present value of `counts`, which must be finite and non-negative."""
    if (values := evaluate_if_known(counts, name)) is None:
        raise ValueError(
            f"{name} must be data. They cannot depend on a random variable."
        )
    require_finite(values, name)
    raise_if_any(values < 0, name, "are negative")
    return values


def as_count_rows(counts: Any, bin_count: int, name: str) -> Array:
    """Return the present value of `counts`, with the bins on the last axis."""
    values = evaluate_counts(counts, name)
    if values.shape[-1:] != (bin_count,):
        raise ValueError(
            f"{name} must have {bin_count} values on their last axis, not the shape "
            f"{values.shape}. For raw samples, pass grid.counts(x)."
        )
    return values


def require_observable(counts: Array, exposure: Any, bin_name: str) -> None:
    """Raise unless a Poisson likelihood with this `exposure` can give `counts`."""
    raise_if_any(counts % 1, "counts", "are not whole numbers")
    values = None if exposure is None else evaluate_if_known(exposure, "exposure")
    if values is not None:
        is_unexposed = (counts > 0) & (values == 0)
        raise_if_any(is_unexposed, bin_name, "have counts but no exposure")


def require_total(total: Any) -> TensorVariable:
    if total is None:
        raise ValueError("FieldCounts needs a total when it has no observed counts.")
    require_non_negative(total, "totals")
    return as_tensor(total, "total")


def can_broadcast(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    """Whether each of the last axes of `shape` has the length in `target`, or 1."""
    lengths = zip(shape[::-1], target[::-1], strict=False)
    return all(length in (1, expected) for length, expected in lengths)


def as_observed(observed: Any, grid: Grid, may_drop: bool) -> Any:
    """Return finite observations. Masked points are left out if `may_drop`."""
    name = "observed values"
    observed = encode_times(align_columns({name: observed})[0], grid.calendar, name)
    if may_drop and np.ma.isMaskedArray(observed) and observed.ndim == 1:
        observed = as_samples(observed, name)
    if (values := evaluate_if_known(observed, name)) is None:
        return observed
    raise_if_any(np.isnan(values), name, "are NaN or missing", "Remove them.")
    raise_if_any(np.isinf(values), name, "are infinite", "Remove them.")
    return observed if isinstance(observed, Variable) else np.array(values)


def require_on_grid(lower: Array, upper: Array, grid: Grid) -> None:
    """Raise unless each interval [lower, upper] overlaps the grid."""
    if not grid.periodic:
        outside = (upper < grid.lower) | (lower > grid.upper)
        raise_if_any(
            outside,
            "observed values",
            f"lie outside the grid [{grid.lower}, {grid.upper}]",
        )
