"""Reduce exact values to sorted groups, whose number does not grow with a large N."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import batched
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pmfield.data.support import Support
from pmfield.data.ties.lattices import find_common_lattice
from pmfield.kernels.compile import Array
from pmfield.kernels.data.tally import (
    BIN_COUNT,
    ROUNDOFF,
    compute_range_and_sum,
    count_into,
    merge_groups,
)
from pmfield.validation import (
    MISSING_ADVICE,
    as_column,
    as_floats,
    raise_if_count,
)

LARGEST_SORTED = 30_000  # A larger sample is binned, which is faster than sorting.
_MAX_DISTINCT = 250_000  # The most distinct values that are counted one by one.
_CHUNK_SIZE = 2**16  # Values converted at a time, which stay in the processor's cache.
# A bin with this fraction of the sample is subdivided. Each subdivision is a pass over
# the data, so their number at one depth, and the depth, are limited.
_CROWDED_FRACTION, _MAX_SUBDIVISIONS, _MAX_DEPTH = 1 / 200, 12, 4
_SPIKE_SCORE = 4
_MANY_SPIKES = 10  # So many suggest favourite values, with smaller ones inside runs.
_MAX_SPIKES = 1000

# Applies a function to the chunks of each partition of a column, in one pass.
type Reducer = Callable[[Callable[[Iterable[Array]], Array]], list[Array]]


class Groups(NamedTuple):
    """Runs of neighbouring values. A run of equal values has least == greatest."""

    least: Array
    greatest: Array
    counts: Array
    weighted_counts: Array

    @property
    def is_tied(self) -> NDArray[np.bool_]:
        """Which groups are one value, seen more than once."""
        return (self.least == self.greatest) & (self.counts > 1)


def group_equal(
    x: Array, counts: Array | None = None, weighted_counts: Array | None = None
) -> Groups:
    """Sort, and merge values that differ by floating-point error alone."""
    if counts is None or weighted_counts is None:
        x, ones = np.sort(x), np.ones(x.size)
        return _merge_equal(Groups(x, x, ones, ones))
    order = np.argsort(x)
    x = x[order]
    return _merge_equal(Groups(x, x, counts[order], weighted_counts[order]))


def merge_close(groups: Groups, tolerance: float) -> Groups:
    """Merge the groups that have no more than `tolerance` between them."""
    return Groups(*merge_groups(groups[:], tolerance, tolerance))


def _merge_equal(groups: Groups) -> Groups:
    size = groups.least.size
    if size < 2:
        return groups
    # Far from 0, values a few floats apart may be all the resolution that there is.
    max_tolerance = 1e-10 * (groups.least[3 * size // 4] - groups.least[size // 4])
    return Groups(*merge_groups(groups[:], 0.0, max_tolerance))


def tally_values(values: Any, support: Support) -> Groups:
    """Check and group any array of values. A Dask array is read by partition."""
    column = as_column(values, "values")
    is_lazy = hasattr(column, "to_delayed")
    reduce = partial(_reduce_lazily if is_lazy else _reduce, column, support)
    *sums, lows, highs = zip(*reduce(partial(_summarise, support=support)), strict=True)
    size, total, missing_count, infinite_count, outside_count = map(sum, sums)
    outside = f"lie outside the bounds [{support.lower:g}, {support.upper:g}]"
    raise_if_count(missing_count, size, "values", "are NaN or missing", MISSING_ADVICE)
    raise_if_count(
        infinite_count, size, "values", "are infinite", "Remove or mask them."
    )
    raise_if_count(outside_count, size, "values", outside)
    if size <= LARGEST_SORTED:
        partitions = reduce(lambda chunks: np.concatenate([np.empty(0), *chunks]))
        return group_equal(np.concatenate(partitions))

    table = _bin_adaptively(reduce, size, min(lows), total / size, max(highs))
    counts, least, greatest = _resolve_tied_runs(reduce, table).T.copy()
    if counts.sum() != size:
        raise ValueError(
            f"The values changed while they were read: there were {size:.0f}, and then "
            f"{counts.sum():.0f}. Persist or seed a Dask array that is random."
        )
    return _merge_equal(Groups(least, greatest, counts, counts.copy()))


def _iterate_chunks(column: Any, support: Support) -> Iterator[Array]:
    for start in range(0, len(column), _CHUNK_SIZE):
        chunk = column[start : start + _CHUNK_SIZE]
        chunk = chunk.compressed() if np.ma.isMaskedArray(chunk) else chunk
        if chunk.size:
            chunk = support.wrap(as_floats(chunk, "values"))
            # Numba would compile again for a strided or a read-only array.
            yield chunk if chunk.flags.carray else chunk.copy()


def _reduce(
    column: Any, support: Support, function: Callable[..., Array]
) -> list[Array]:
    return [function(_iterate_chunks(column, support))]


def _reduce_lazily(
    column: Any, support: Support, function: Callable[..., Array]
) -> list[Array]:
    import dask

    partitions = column.to_delayed()
    tasks = [dask.delayed(_reduce)(each, support, function) for each in partitions]
    return [result for (result,) in dask.compute(*tasks)]


def _summarise(chunks: Iterable[Array], support: Support) -> Array:
    """Return the size, the sum, the counts of three faults, and the extremes."""
    size, total, fault_counts = 0, 0.0, np.zeros(3)
    low, high = np.inf, -np.inf
    for x in chunks:
        size += x.size
        least, greatest, chunk_total = compute_range_and_sum(x)
        low, high = min(low, least), max(high, greatest)
        is_finite = math.isfinite(chunk_total)
        if is_finite and support.lower <= least and greatest <= support.upper:
            total += chunk_total
        else:
            is_outside = (x < support.lower) | (x > support.upper)
            fault_counts += np.isnan(x).sum(), np.isinf(x).sum(), is_outside.sum()
    return np.array([size, total, *fault_counts, low, high])


def _bin_adaptively(
    reduce: Reducer, size: float, low: float, centre: float, high: float, depth: int = 0
) -> Array:
    """Return rows of (count, least, greatest), with crowded bins subdivided."""
    if low == high:
        return np.array([[size, low, high]])
    rows = np.concatenate(reduce(partial(_bin, low=low, centre=centre, high=high)))
    rows = rows[np.argsort(rows[:, 0], kind="stable")]
    starts = np.flatnonzero(np.diff(rows[:, 0], prepend=-1))
    counts = np.add.reduceat(rows[:, 1], starts)
    least = np.minimum.reduceat(rows[:, 2], starts)
    greatest = np.maximum.reduceat(rows[:, 3], starts)
    table = np.column_stack([counts, least, greatest])

    neighbours = np.maximum(np.append(counts[1:], 0), np.append(0, counts[:-1]))
    is_crowded = (counts > _CROWDED_FRACTION * size) | (counts > 3 * neighbours + 30)
    is_crowded &= (greatest - least > ROUNDOFF * np.abs(least)) & (depth < _MAX_DEPTH)
    ranges = np.flatnonzero(np.diff(is_crowded, prepend=False, append=False))
    by_count = sorted(
        ranges.reshape(-1, 2).tolist(), key=lambda ends: -counts[slice(*ends)].sum()
    )
    for first, stop in sorted(by_count[:_MAX_SUBDIVISIONS], reverse=True):
        low, high = least[first], greatest[stop - 1]
        finer = _bin_adaptively(reduce, size, low, (low + high) / 2, high, depth + 1)
        table = np.concatenate([table[:first], finer, table[stop:]])
    return table


def _bin(chunks: Iterable[Array], low: float, centre: float, high: float) -> Array:
    """Return the occupied bins, as rows of (bin, count, least, greatest)."""
    table = np.tile([0.0, np.inf, -np.inf], (BIN_COUNT + 1, 1))
    for x in chunks:
        count_into(x, low, centre, high, table)
    occupied = np.flatnonzero(table[:-1, 0] > 0)
    return np.column_stack([occupied, table[occupied]])


def _resolve_tied_runs(reduce: Reducer, table: Array) -> Array:
    """Return a table in which no run hides ties that the tie model must see."""
    counts, least, greatest = table.T
    if not (is_run := least < greatest).any():
        return table
    scores = _score_spikes(table)
    tied = least[~is_run & (counts > 1)]
    limit = 0
    if tied.size > 20 and not find_common_lattice(tied):
        limit = _MAX_DISTINCT  # Rounding cannot explain these ties.
    elif np.count_nonzero(scores > _SPIKE_SCORE) >= _MANY_SPIKES:
        limit = LARGEST_SORTED
    if limit:
        rows = _merge_value_counts(reduce(partial(_count_values, limit=limit)))
        if len(rows) <= limit:
            return rows[:, [1, 0, 0]]
    dense = np.flatnonzero(is_run & (scores > _SPIKE_SCORE))
    dense = np.sort(dense[np.argsort(-scores[dense])[:_MAX_SPIKES]])
    return _isolate_spikes(reduce, table, dense) if dense.size else table


def _count_values(chunks: Iterable[Array], limit: int) -> Array:
    """Return rows of (value, count). It stops once there are more than `limit`."""
    rows = np.empty((0, 2))
    for batch in batched(chunks, 8, strict=False):
        new_rows: Array = np.column_stack(np.unique_counts(np.concatenate(batch)))
        if len(rows := _merge_value_counts([rows, new_rows])) > limit:
            break
    return rows


def _merge_value_counts(tables: list[Array]) -> Array:
    """Return rows of (value, count), with each value once and in increasing order."""
    rows = np.concatenate(tables)
    values, index = np.unique(rows[:, 0], return_inverse=True)
    return np.column_stack([values, np.bincount(index, rows[:, 1])])


def _score_spikes(table: Array) -> Array:
    """Return each z-score against 1.1 times the rate of its denser neighbour."""
    counts, least, greatest = table.T
    widths = np.diff(np.r_[least[0], (greatest[:-1] + least[1:]) / 2, greatest[-1]])
    if len(table) < 3 or not widths.all():
        return np.zeros(counts.size)
    rates = np.pad(counts / widths, 1, "reflect")
    expected = np.maximum(rates[2:], rates[:-2]) * widths
    return (counts - 1.1 * expected) / np.sqrt(counts + expected)


def _isolate_spikes(reduce: Reducer, table: Array, dense: NDArray[np.intp]) -> Array:
    """Give the commonest value in each of the `dense` runs a row of its own."""
    _, least, greatest = table[dense].T
    ranges = np.column_stack([least, np.nextafter(greatest, np.inf)])
    partitions = reduce(partial(_count_values_within, edges=ranges.ravel()))
    values, value_counts = _merge_value_counts(partitions).T

    new_rows = []
    for first, stop in np.searchsorted(values, ranges):
        mode = first + int(value_counts[first:stop].argmax())
        new_rows += [
            [value_counts[a:b].sum(), values[a], values[b - 1]]
            for a, b in ((first, mode), (mode, mode + 1), (mode + 1, stop))
            if a < b
        ]
    table = np.vstack([np.delete(table, dense, axis=0), new_rows])
    return table[table[:, 1].argsort()]


def _count_values_within(chunks: Iterable[Array], edges: Array) -> Array:
    """Return rows of (value, count), between alternate pairs of `edges`."""
    selections = (x[np.searchsorted(edges, x, "right") % 2 == 1] for x in chunks)
    tables = [np.column_stack(np.unique_counts(x)) for x in selections]
    return np.concatenate([np.empty((0, 2)), *tables])
