"""Recognise rows that are successive draws of Markov chains or of a time series."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pmfield.kernels.compile import Array
from pmfield.validation import as_floats, is_dask_collection

MIN_DRAWS = 4  # ArviZ computes no effective sample size from fewer.
_SCREENED_VALUES = 2000  # Enough to detect autocorrelation, at a negligible cost.


class ChainLayout(NamedTuple):
    chain_count: int = 0  # The chains are of equal length. 0 means independent rows.
    # The permutation of the rows that concatenates the chains, if one is needed.
    order: NDArray[np.intp] | None = None


def detect_chains(column: Any, dependent: bool) -> ChainLayout:
    """Find the chains in `column`.

    Dimensions or index levels named "chain" and "draw" imply `dependent`.
    """
    if (layout := _detect_stacked_chains(column)) is not None:
        return layout
    dims = tuple(getattr(column, "dims", ()))
    if not (dependent or {"chain", "draw"} <= set(dims)):
        return ChainLayout()
    shape = np.shape(column)
    if "draw" in dims:
        sizes = column.sizes
        if extra := [d for d in dims if d not in ("chain", "draw") and sizes[d] > 1]:
            raise ValueError(
                f"The draws have the further dims {extra}. Select one entry."
            )
        shape = sizes.get("chain", 1), sizes["draw"]
    if len(shape) not in (1, 2) or shape[-1] < MIN_DRAWS:
        raise ValueError(
            "Dependent values need the shape (draws,) or (chains, draws), with "
            f"{MIN_DRAWS} or more draws, not {shape}."
        )
    return ChainLayout(shape[0] if len(shape) == 2 else 1)


def _detect_stacked_chains(column: Any) -> ChainLayout | None:
    """Find chains in one dimension, as `az.extract` and `to_dataframe` return them."""
    if hasattr(column, "coords"):
        levels = column.coords
    elif hasattr(column, "iloc"):
        index = column.index
        names = {"chain", "draw"}.intersection(index.names)
        levels = {name: index.get_level_values(name) for name in names}
    else:
        return None
    is_stacked = column.ndim == 1 and all(
        name in levels and levels[name].ndim == 1 for name in ("chain", "draw")
    )
    if not is_stacked or len(column) < MIN_DRAWS:
        return None
    chain, draw = np.asarray(levels["chain"]), np.asarray(levels["draw"])
    lengths = np.unique_counts(chain).counts
    # A subset of the draws has chains of unequal lengths, which are read as one.
    is_regular = lengths.min() == lengths.max() >= MIN_DRAWS
    return ChainLayout(lengths.size if is_regular else 1, np.lexsort((draw, chain)))


def concatenate_chains(column: Any) -> Any:
    """Flatten an array of the shape (chains, draws), one chain after another."""
    if np.ndim(column) < 2:
        return column
    if "draw" in getattr(column, "dims", ()):
        column = column.transpose(..., "draw").to_numpy()
    return np.asanyarray(column).ravel()


def has_only_consecutive_repeats(chains: Array) -> bool:
    """Test whether values repeat only in runs, as after rejected proposals."""
    run_count = np.count_nonzero(np.diff(chains)) + len(chains)
    return bool(run_count < 1.01 * np.unique(chains).size + len(chains))


def is_autocorrelated(column: Any, is_used: NDArray[np.bool_] | None) -> bool:
    """Test whether adjacent values are clearly more alike than distant ones.

    Values that are only sorted, or grouped in blocks, are alike at both lags.
    """
    if is_dask_collection(column):
        return False
    values = as_floats(column[:_SCREENED_VALUES], "values")
    if is_used is not None:
        values = values[is_used[:_SCREENED_VALUES]]
    if values.size < 100:
        return False
    middle = (values.size - 1) // 2
    is_high = values > np.partition(values, middle)[middle]
    # The fraction of pairs that lie on opposite sides of the median, at each lag.
    near, far = (
        np.count_nonzero(is_high[lag:] != is_high[:-lag]) / (values.size - lag)
        for lag in (1, values.size // 20)
    )
    is_significant = (far - near) * values.size**0.5 > 3.5
    return bool(is_significant and near < 0.7 * far and far > 0.25)
