"""Name the columns of multivariate points: arrays, tables, pairs and posteriors."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pmfield.data.containers import get_column_name, get_table_columns
from pmfield.data.reading import load_columns, resolve_column
from pmfield.data.time_encoding import TimeEncoding
from pmfield.kernels.compile import Array
from pmfield.validation import as_floats, materialize


def get_named_columns(
    points: Any,
    names: Sequence[str] | None = None,
    data: Mapping[Any, Any] | None = None,
) -> dict[str, Any]:
    """Return the columns of `points` by name: all of them, or those in `names`.

    The columns of a posterior have the dimensions (chain, draw). A variable with
    further dimensions gives one column per element, such as "beta[0]". A list or tuple
    of strings names columns of `data`.
    """
    variables = {
        name: _split_elements(name, values)
        for name, values in _list_variables(points, data)
    }
    columns = {k: c for elements in variables.values() for k, c in elements.items()}
    if names is None:
        return columns
    selected: dict[str, Any] = {}
    for name in map(str, [names] if isinstance(names, str) else names):
        if name not in variables and name not in columns:
            raise ValueError(f"There is no column {name!r} among {list(columns)[:20]}.")
        selected |= variables[name] if name in variables else {name: columns[name]}
    return selected


def read_points(
    points: Any, names: Sequence[str] | None, time_encodings: Sequence[TimeEncoding]
) -> Array:
    """Convert the points at which to evaluate a fit to floats of the shape (..., 2).

    The columns of a table are taken by name if it has both `names`, else by position.
    """
    columns = []
    if (table := get_table_columns(points)) is not None:
        table = {str(name): column for name, column in table.items()}
        keys = names if names and set(names) <= set(table) else table
        loaded = load_columns({f"values of {key!r}": table[key] for key in keys})
        columns = list(loaded.values())
    elif any(encoding.is_temporal for encoding in time_encodings):
        array = points if isinstance(points, np.ndarray) else np.array(points, object)
        columns = list(np.moveaxis(array, -1, 0))
    shape = (*np.shape(columns[0]), len(columns)) if columns else np.shape(points)
    if shape[-1:] != (2,):
        raise ValueError(f"points must have the shape (..., 2), not {shape}.")
    if not columns:
        return as_floats(points, "points")
    encoded = [
        encoding.encode(column, "points")
        for encoding, column in zip(time_encodings, columns, strict=True)
    ]
    return np.stack([as_floats(column, "points") for column in encoded], axis=-1)


def _list_variables(
    points: Any, data: Mapping[Any, Any] | None
) -> list[tuple[str, Any]]:
    if hasattr(points, "children"):  # An xarray.DataTree.
        points = points["posterior"] if "posterior" in points.children else points
        points = points.to_dataset()
    if hasattr(points, "coords") and not hasattr(points, "data_vars"):
        return [(str(points.name or "x"), points)]
    if (table := get_table_columns(points)) is not None:
        return [(str(name), column) for name, column in table.items()]
    if _is_list_of_columns(points):
        names = list(map(get_column_name, points))
        if not all(names) or len(set(names)) < len(names):
            names = _make_default_names(len(points))
        return list(zip(names, (resolve_column(c, data) for c in points), strict=True))
    array = np.asanyarray(materialize(points))
    if array.ndim != 2 or array.shape[1] > max(array.shape[0], 2):
        raise ValueError(
            "points must have a row for each point and two columns, not the shape "
            f"{array.shape}."
        )
    array = array if np.ma.isMaskedArray(array) else np.asarray(array)
    return list(zip(_make_default_names(array.shape[1]), array.T, strict=True))


def _make_default_names(count: int) -> list[str]:
    return ["x", "y"] if count == 2 else [f"x{k}" for k in range(count)]


def _is_list_of_columns(points: Any) -> bool:
    """Distinguish (x, y) or a list of names from the rows of a nested list."""
    if not isinstance(points, tuple | list) or not points:
        return False
    if all(isinstance(item, str) for item in points):
        return True
    if len(points) != 2:
        return False
    if isinstance(points, tuple):
        return all(get_column_name(item) or np.ndim(item) for item in points)
    return all(isinstance(item, str) or hasattr(item, "name") for item in points)


def _split_elements(name: str, values: Any) -> dict[str, Any]:
    """Split a DataArray into one column per element of its non-row dimensions."""
    if not hasattr(values, "coords") or not values.dims:
        return {name: values}
    if {"chain", "draw"} <= set(values.dims):
        row_dims = ("chain", "draw")
    elif "draw" in values.coords and values["draw"].ndim == 1:
        row_dims = values["draw"].dims  # `az.extract` stacks the draws last.
    else:
        row_dims = values.dims[:1]
    values = values.transpose(*row_dims, ...)
    element_dims = values.dims[len(row_dims) :]
    if not element_dims:
        return {name: values}
    columns = {}
    for index in np.ndindex(values.shape[len(row_dims) :]):
        coordinates = zip(element_dims, index, strict=True)
        label = ", ".join(str(values[dim].values[k]) for dim, k in coordinates)
        columns[f"{name}[{label}]"] = values[..., *index]
    return columns
