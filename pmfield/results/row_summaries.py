"""The posterior of each row's latent value, given draws of the population."""

from itertools import compress
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pmfield.core.draws import Draws
from pmfield.core.grid import Grid
from pmfield.data import likelihood_kinds as kinds
from pmfield.data.latent_rows import LatentRows
from pmfield.data.selection import apply_selection, average_selection
from pmfield.kernels.compile import Array
from pmfield.kernels.density.likelihood import TINY
from pmfield.kernels.density.row_posteriors import summarize_posteriors

if TYPE_CHECKING:
    import pandas as pd

_COLUMNS = "mean", "sd", "lower", "upper", "probability_above", "lfdr", "lfsr"
_MIN_CELL_COUNT = 100
# A row whose standard error is under this many cells gets further edges of its own, at
# these multiples of it. Its summaries are then right to 4% of a standard error.
_MIN_CELLS_PER_ERROR = 2.5
_ROW_EDGES = np.sinh(np.linspace(-2.3, 2.3, 41)) * 1.6
_CHUNK_SIZE = 250  # Of rows, whose arrays then stay in the CPU's cache.
# Many rows leave little uncertainty about the population, and so need fewer draws.
_MAX_ROWS_TIMES_DRAWS, _MIN_DRAW_COUNT = 3e6, 12
_MIN_MASS = 1e-100  # Of a cell, so that no row is impossible under a draw.


class Population(NamedTuple):
    """Draws of a population, on cells."""

    masses: Array  # (draws, cells + 1). The last column is the point mass, or 0.
    slopes: Array  # (cells,): of the log of the mean density.


def summarize_rows(
    draws: Draws,
    latent: LatentRows,
    prob: float,
    above: float | None = None,
    null_draws: Draws | None = None,
) -> pd.DataFrame:
    """Tabulate each row's posterior, averaged over `draws` of the population.

    `null_draws` all have the point mass, and give the local rates. A row that was left
    out for a missing value gets NaN.
    """
    import pandas as pd

    rows, edges = latent.likelihoods, subdivide(draws.grid)
    count = max(_MAX_ROWS_TIMES_DRAWS / len(rows), _MIN_DRAW_COUNT)
    stride = max(int(len(draws) / count), 1)
    population, null_population = tabulate_population(draws, edges, stride), None
    if null_draws and null_draws is not draws:
        null_population = tabulate_population(null_draws, edges, stride)
    null = edges[edges.size // 2] if latent.null is None else latent.null
    options = null, prob, null if above is None else above

    estimates, errors = rows.estimate_values()
    is_valid = np.isfinite(estimates) & (errors > 0)
    widths = np.diff(edges)[np.searchsorted(edges[1:-1], estimates)]
    is_narrow = errors < _MIN_CELLS_PER_ERROR * widths
    table = np.full((len(_COLUMNS), len(rows)), np.nan)
    for has_own_edges in (False, True):
        positions = np.flatnonzero(is_valid & (is_narrow == has_own_edges))
        for start in range(0, positions.size, _CHUNK_SIZE):
            chunk = positions[start : start + _CHUNK_SIZE]
            cells = _RowCells(latent, chunk, edges, has_own_edges)
            masses = cells.compute_posteriors(population)
            table[:, chunk] = summarize_posteriors(cells.edges, masses, *options)
            if null_population:
                masses = cells.compute_posteriors(null_population)
                summaries = summarize_posteriors(cells.edges, masses, *options)
                table[-2:, chunk] = summaries[-2:]
    is_shown = [True] * 4 + [above is not None] + [null_draws is not None] * 2
    columns = dict(compress(zip(_COLUMNS, table, strict=True), is_shown))
    columns |= {"estimate": estimates, "standard_error": errors}
    return pd.DataFrame(columns, index=rows.index)


def subdivide(grid: Grid) -> Array:
    """Return the edges of cells that divide the spans, out to any finite bounds."""
    knots = grid.build_curve(np.zeros(grid.cells))[0]
    parts = -(-_MIN_CELL_COUNT // (knots.size - 1))
    positions = np.arange(parts * (knots.size - 1) + 1) / parts
    return np.unique(np.interp(positions, np.arange(knots.size), knots))


def tabulate_population(draws: Draws, edges: Array, stride: int = 1) -> Population:
    """Return the masses of every `stride`-th draw."""
    grid, midpoints = draws.grid, (edges[1:] + edges[:-1]) / 2
    areas, log_widths = draws.areas[::stride], np.log(np.diff(edges))
    positions = grid.compute_fractional_index(midpoints)
    logs = grid.interpolate(draws.logs[::stride], positions) + log_widths
    masses = np.exp(logs - logs.max(axis=1, keepdims=True))
    masses = masses * (areas / masses.sum(axis=1))[:, None] + _MIN_MASS
    log_means = np.log(masses.mean(axis=0)) - log_widths
    slopes = np.gradient(log_means) / np.gradient(midpoints)
    return Population(np.column_stack([masses, 1 - areas]), slopes)


class _RowCells:
    """The likelihoods of some rows, on the common cells and on any finer ones."""

    def __init__(
        self,
        latent: LatentRows,
        positions: NDArray[np.intp],
        edges: Array,
        has_own_edges: bool,
    ) -> None:
        kind = latent.likelihoods.kind.select(positions)
        self.edges, self._parents = edges[None], None
        if has_own_edges:
            estimates, errors = kind.estimate_values()
            own = estimates[:, None] + errors[:, None] * _ROW_EDGES
            common = np.broadcast_to(edges, (positions.size, edges.size))
            self.edges = np.sort(np.hstack([common, own.clip(edges[0], edges[-1])]))
        widths = np.diff(self.edges)
        midpoints = self.edges[:, :-1] + widths / 2
        if isinstance(kind, kinds.Normal | kinds.Binomial | kinds.Poisson):
            averages = kind.evaluate(midpoints)
        else:
            averages = kind.integrate(self.edges) / np.maximum(widths, TINY)
        if has_own_edges:  # A fine cell is a fraction of a common one, its parent.
            parents = self._parents = np.searchsorted(edges[1:-1], midpoints)
            self._offsets = midpoints - ((edges[1:] + edges[:-1]) / 2)[parents]
            parts = averages * (widths / np.diff(edges)[parents])
            flat = parents + np.arange(positions.size)[:, None] * (edges.size - 1)
            sums = np.bincount(flat.ravel(), parts.ravel())
            self._fractions = parts / np.where(sums > 0, sums, 1.0)[flat]
            averages = sums.reshape(positions.size, -1)
        at_null = np.zeros(positions.size)
        if latent.null is not None:
            at_null = kinds.evaluate_at(kind, latent.null)
        self._weights = np.column_stack([averages, at_null])
        if latent.selection:
            detection = average_selection(latent.selection, edges, latent.null)
            self._weights = apply_selection(latent.selection, self._weights, detection)
        self._weights *= 1 / (self._weights.max(axis=1, keepdims=True) + TINY)

    def compute_posteriors(self, population: Population) -> Array:
        """Sum the posteriors of all the draws, as masses on `edges` and the null."""
        evidences = self._weights @ population.masses.T
        masses = (1 / (evidences + TINY)) @ population.masses
        masses *= self._weights
        if self._parents is None:
            return masses
        tilts = (population.slopes[self._parents] * self._offsets).clip(-3, 3)
        parts = np.take_along_axis(masses, self._parents, 1) * self._fractions
        return np.column_stack([parts * np.exp(tilts), masses[:, -1]])
