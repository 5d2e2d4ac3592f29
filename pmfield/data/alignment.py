"""Match the rows of pandas and xarray columns by label."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pmfield.validation import is_frequency_table, raise_if_any


def align_columns(columns: Mapping[str, Any]) -> dict[str, Any]:
    """Reorder each labelled column to match the first labelled one.

    The keys are the plural nouns by which error messages refer to the columns.
    """
    reference = next((c for c in columns.values() if _get_indexes(c)), None)
    return {
        noun: _align_column(column, reference, noun) for noun, column in columns.items()
    }


def align_pair(first: tuple[str, Any], second: tuple[str, Any]) -> tuple[Any, Any]:
    """Match two (noun, values) arguments by label, where they describe the same rows.

    Two DataArrays broadcast by dimension name. Other arguments broadcast as in NumPy.
    """
    (_, reference), (noun, values) = first, second
    if not (_get_indexes(reference) and _get_indexes(values)):
        return reference, values
    if hasattr(reference, "coords") and hasattr(values, "coords"):
        import xarray as xr

        return xr.broadcast(reference, _align_shared_dims(values, reference, noun))
    if len(reference) == len(values) > 1:
        return reference, _align_column(values, reference, noun)
    return reference, values


def match_frequencies(frequencies: Any, values: Any) -> Any:
    """Reorder the result of `value_counts` to match unlabelled values or bins.

    `value_counts` sorts by frequency. Its kth smallest label belongs to the row with
    the kth smallest of `values`. Any other `frequencies` are returned unchanged.
    """
    if not is_frequency_table(frequencies) or np.shape(values) != frequencies.shape:
        return frequencies
    by_label = frequencies.sort_index()
    values = np.asarray(values)
    order = np.argsort(values, kind="stable")
    has_bins = by_label.index.dtype.name.startswith(("category", "interval"))
    # Numeric labels are the values themselves, or the numbers of bins given in order.
    is_sorted = bool((np.diff(order) > 0).all())
    if has_bins or is_sorted or np.array_equal(by_label.index, values[order]):
        return by_label.array[np.argsort(order)]
    return frequencies


def has_labels(column: Any) -> bool:
    return any(index is not None for index in _get_indexes(column).values())


def _get_indexes(column: Any) -> dict[Any, Any]:
    """Return the index of each dimension. The key of a pandas index is None."""
    if hasattr(column, "coords"):
        return {dim: column.indexes.get(dim) for dim in column.dims}
    return {None: column.index} if hasattr(column, "iloc") else {}


def _align_column(column: Any, reference: Any, noun: str) -> Any:
    indexes, target_indexes = _get_indexes(column), _get_indexes(reference)
    if column is reference or not indexes:
        return column
    if len(indexes) == len(target_indexes) == 1:
        (index,), (target,) = indexes.values(), target_indexes.values()
        positions = _find_positions(index, target, noun)
        return column.iloc[positions] if None in indexes else column[positions]
    if None not in indexes and indexes.keys() <= target_indexes.keys():
        column = _align_shared_dims(column, reference, noun)
        return column.broadcast_like(reference).transpose(*target_indexes)
    return column


def _align_shared_dims(array: Any, reference: Any, noun: str) -> Any:
    targets = _get_indexes(reference)
    return array.isel(
        {
            dim: _find_positions(index, targets[dim], noun)
            for dim, index in _get_indexes(array).items()
            if dim in targets
        }
    )


def _find_positions(index: Any, target: Any, noun: str) -> Any:
    """Return the position in `index` of each label of `target`."""
    if index is None or target is None or index.equals(target):
        return slice(None)
    advice = "Give both the same index, or pass arrays to match them by position."
    raise_if_any(index.duplicated(), noun, "have a label that is repeated", advice)
    raise_if_any(~target.isin(index), "rows", f"have no label among the {noun}", advice)
    raise_if_any(~index.isin(target), noun, "have a label that no row has", advice)
    return index.get_indexer(target)
