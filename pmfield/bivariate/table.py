"""Read the two responses of an `ObservationTable` as points, a chunk at a time."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pmfield.data.table import ObservationTable
from pmfield.kernels.compile import Array

CHUNK_SIZE = 2**16


class Chunk(NamedTuple):
    """Points (2, n), with the frequency and the relative weight of each."""

    points: Array
    counts: Array
    weights: Array

    @property
    def masses(self) -> Array:
        return self.counts * self.weights

    def merge_equal_rows(self) -> Chunk:
        """Return the distinct rows in order, with the same masses and Kish size."""
        points, counts, weights = (a[..., np.lexsort(self.points)] for a in self)
        is_new = np.r_[True, (points[:, 1:] != points[:, :-1]).any(axis=0)]
        starts = np.flatnonzero(is_new)
        masses = np.add.reduceat(counts * weights, starts)
        squares = np.maximum(np.add.reduceat(counts * weights**2, starts), 1e-300)
        return Chunk(points[:, starts], masses**2 / squares, squares / masses)


def take_rows(table: ObservationTable, rows: slice | NDArray[np.intp]) -> Chunk:
    """Return those of `rows` that are used, wrapped onto any circle."""
    used: Any = slice(None) if table.is_used is None else table.is_used[rows]
    points = np.array([r.lower[rows][used] for r in table.responses], dtype=float)
    for values, response in zip(points, table.responses, strict=True):
        if response.support.periodic:
            values[:] = response.support.wrap(values)
    counts, weights = (
        np.ones(points.shape[1]) if column is None else column[rows][used]
        for column in (table.counts, table.weights)
    )
    return Chunk(points, counts, weights)


def iterate_chunks(table: ObservationTable) -> Iterator[Chunk]:
    for start in range(0, table.row_count, CHUNK_SIZE):
        if (chunk := take_rows(table, slice(start, start + CHUNK_SIZE))).counts.size:
            yield chunk


def take_subsample(table: ObservationTable) -> Chunk:
    """Return all the rows if they fit in a chunk, and else a seeded random sample."""
    if table.row_count <= CHUNK_SIZE:
        return take_rows(table, slice(None))
    rng = np.random.default_rng(0)
    if table.is_used is not None:
        rows = np.flatnonzero(table.is_used)
        size = min(CHUNK_SIZE, rows.size)
        return take_rows(table, rng.choice(rows, size, replace=False))
    edges = np.linspace(0, table.row_count, CHUNK_SIZE + 1).astype(np.intp)
    return take_rows(table, rng.integers(edges[:-1], edges[1:]))


def select_by_mass(masses: Array, count: int) -> NDArray[np.intp]:
    """Return up to `count` distinct indices, by stratified sampling of `masses`."""
    if masses.size <= count and np.ptp(masses) == 0:
        return np.arange(masses.size)
    cdf = masses.cumsum() / masses.sum()
    quantiles = (np.arange(count) + np.random.default_rng(0).random(count)) / count
    indices = np.searchsorted(cdf[:-1], quantiles)
    return indices[np.diff(indices, prepend=-1) > 0]


def require_area(table: ObservationTable) -> None:
    """Raise if the points are too few, or collinear, to have a density in the plane."""
    point_count = table.used_count
    if point_count < 3:
        raise ValueError(f"A joint density needs at least 3 points, not {point_count}.")
    dtypes = [response.lower.dtype for response in table.responses]
    epsilons = np.array([np.finfo(d if d.kind == "f" else float).eps for d in dtypes])
    if _are_collinear(take_subsample(table).points, epsilons):
        raise ValueError(
            f"All {point_count} points lie on a straight line, to within round-off "
            "error, so they have no density in the plane. Fit one column with pmf.fit."
        )


def _are_collinear(points: Array, epsilons: Array) -> bool:
    # Each point has its own tolerance, so that an outlier cannot flatten the others.
    origin = points[:, [np.abs(points).max(axis=0).argmin()]]
    offsets = points - origin
    errors = 4 * epsilons[:, None] * (np.abs(points) + np.abs(origin))
    if (np.abs(offsets) <= errors).all(axis=1).any():
        return True
    scales = np.abs(offsets).max(axis=1, keepdims=True)
    (x, y), errors = offsets / scales, errors / scales
    farthest = np.abs(x).argmax()
    tolerances = errors.sum(axis=0) + np.abs(x) * (1e-9 + errors[:, farthest].sum())
    return bool((np.abs(y - x * y[farthest] / x[farthest]) <= tolerances).all())
