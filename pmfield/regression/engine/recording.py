"""How the response was recorded: what each row says about the value behind it.

One tie model, of all the rows together, gives each row its cell. So every model gives a
probability to the same events, and their evidences can be compared.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

from pmfield.core.atoms import find_nearest
from pmfield.data.likelihood_rows import LikelihoodRows, snap_to_cell_edges
from pmfield.data.observations import Rows, TieModel
from pmfield.data.reading import Intervals
from pmfield.data.support import Support
from pmfield.data.ties.assignment import TieAssignment, fit_tie_model
from pmfield.data.ties.favourites import MAX_POINT_MASSES
from pmfield.data.ties.lattices import Lattice
from pmfield.fitting import fit
from pmfield.kernels.compile import Array
from pmfield.regression.interface import Options
from pmfield.regression.rows import RowBlock
from pmfield.results.fit import Fit
from pmfield.univariate.row_removal import MIN_SHARING_ROWS

# Each point mass has predictors of its own, so of many, the small ones get none.
_MIN_POINT_MASS, _MAX_UNFILTERED_POINT_MASSES = 0.01, 2
# A few values that hold this much are the levels of a categorical response.
_MIN_CATEGORICAL_MASS = 0.9
_MAX_UNORDERED_LEVELS, _MIN_END_MASS, _MIN_END_COUNT = 2, 0.04, 5
# A normal error is integrated over cells with these edges, in units of its sd.
_NOISE_EDGES = np.linspace(-4.2, 4.2, 29)
_NOISE_STEP = 0.3
_LIKELIHOOD_CELL_COUNT = 160


class Cells(NamedTuple):
    """A step function of the value for each row. Equal edges mark an exact value."""

    edges: Array  # (rows, cells + 1)
    weights: Array  # (rows, cells)


class Observed(NamedTuple):
    """A row's likelihood is the integral of `cells`, over that of `window`."""

    weights: Array
    cells: Cells
    window: Cells
    is_smooth: np.ndarray  # Whether the row may come from the smooth density.
    # (rows, point masses): the values of the same two functions at each point mass.
    atom_likelihoods: Array
    atom_windows: Array
    # The ends of a typical cell, and the limits of censoring, in a replicate row.
    coarsening: Array
    # The sd of a part of the row's noise that is left to the model's scale, to smooth
    # the steps of `cells`.
    blur: Array
    # The log width of a rounded row's cell. Its likelihood is a mean density there.
    log_widths: Array | float = 0.0


@dataclass(frozen=True, eq=False)
class Recording:
    support: Support
    tie_model: TieModel
    point_masses: Array  # Their values.
    tied_values: Array
    tied_cells: Array  # (2, values): the cell of each one's main rounding.
    interior: Array  # A value on a bound stands for those between it and these.
    # The times of right censoring, and the cumulative hazard of being censored there.
    censoring: Array
    typical_width: float  # Of the rows that have two finite ends. 0 if they are exact.
    likelihood_edges: Array

    def observe(self, rows: RowBlock, weights: Array) -> Observed:
        lower, upper, start, stop = self._find_cells(rows)
        is_point = (rows.lower == rows.upper) & (rows.noise == 0)
        at_atom = np.zeros(lower.size, bool)
        atoms = self.point_masses
        atom_likelihoods = _cover(atoms, rows.lower, rows.upper)
        if atoms.size:
            index, at_atom = find_nearest(atoms, rows.lower)
            at_atom &= is_point
            atom_likelihoods[is_point] = 0.0
            atom_likelihoods[at_atom, index[at_atom]] = 1.0

        is_rounded = is_point & ~at_atom & (lower < upper) & (rows.likelihoods is None)
        log_widths = np.log(np.where(is_rounded, upper - lower, 1.0))
        blur = rows.noise * _NOISE_STEP / 2
        if rows.likelihoods is not None:
            cells, blur = self._tabulate_likelihoods(rows)
            center, radius = rows.lower, 3**0.5 * rows.likelihoods.estimate_values()[1]
            lower, upper = np.clip([center - radius, center + radius], *self.interior)
        else:
            cells = _convolve(lower, upper, rows.noise)
        window = _convolve(
            start, stop, rows.noise * np.isfinite([start, stop]).any(axis=0)
        )
        # Noise costs about as much information as rounding with the same variance.
        radius = 3**0.5 * rows.noise
        return Observed(
            weights,
            cells,
            window,
            ~at_atom | ((lower < upper) & (atoms.size < self.tie_model.values.size)),
            atom_likelihoods,
            _cover(atoms, rows.lower_limits, rows.upper_limits),
            self._describe_replicates(lower - radius, upper + radius),
            blur,
            log_widths,
        )

    def _find_cells(self, rows: RowBlock) -> tuple[Array, Array, Array, Array]:
        """Return the ends of each row's interval, and of its limits of truncation."""
        lower, upper = rows.lower, rows.upper
        start, stop = rows.lower_limits, rows.upper_limits
        is_exact = (lower == upper) & (rows.noise == 0) & (rows.likelihoods is None)
        if self.tie_model.values.size:
            cells = np.array(self.tie_model.find_cells(np.where(is_exact, lower, 0.0)))
            if self.tied_values.size:
                index, is_tied = find_nearest(self.tied_values, lower)
                cells = np.where(is_tied, self.tied_cells[:, index], cells)
            lower, upper = np.where(is_exact, cells, [lower, upper])
        if self.tie_model.finest_lattice[0]:
            stated = Rows(rows.lower, rows.upper, rows.counts, rows.noise)
            is_interval = rows.lower < rows.upper
            intervals, start, stop = snap_to_cell_edges(
                Lattice(*self.tie_model.finest_lattice),
                LikelihoodRows(stated, rows.counts, start, stop, np.empty(0, int)),
                is_exact,
                is_interval,
            )
            lower[is_interval], upper[is_interval] = intervals[:2]
        is_loose = is_exact & ~np.isin(rows.lower, self.point_masses)
        upper = np.where(
            is_loose & (upper <= self.support.lower), self.interior[0], upper
        )
        lower = np.where(
            is_loose & (lower >= self.support.upper), self.interior[1], lower
        )
        return np.clip(lower, start, stop), np.clip(upper, start, stop), start, stop

    def _describe_replicates(self, lower: Array, upper: Array) -> Array:
        is_below = (lower <= self.support.lower) & (lower < upper)
        is_above = (upper >= self.support.upper) & (lower < upper)
        times, hazards = self.censoring
        # An event would have been censored at the median of the later censoring times.
        past = np.append(0.0, hazards)[times.searchsorted(upper)]
        stop = np.append(times, np.inf)[hazards.searchsorted(past + np.log(2))]
        stop = np.where(is_above, lower, np.maximum(stop, upper))
        first = np.where(
            is_below, upper, np.where(is_above, lower - self.typical_width, lower)
        )
        last = np.where(
            is_above, lower, np.where(is_below, upper + self.typical_width, upper)
        )
        return np.array([first, last, np.where(is_below, upper, -np.inf), stop])

    def _tabulate_likelihoods(self, rows: RowBlock) -> tuple[Cells, Array]:
        edges = self.likelihood_edges
        weights = rows.likelihoods.compute_cell_averages(edges)
        weights[weights < 1e-7 * weights.max(axis=1, keepdims=True)] = 0.0
        blur = np.interp(rows.lower, edges[1:], np.diff(edges)) / 2
        return Cells(np.tile(edges, (len(weights), 1)), weights), blur


def observe_intervals(lower: Array, upper: Array) -> Observed:
    """Return rows that are known only to lie within finite intervals."""
    ones, none = np.ones(lower.size), np.empty((lower.size, 0))
    start, stop = -np.inf * ones, np.inf * ones
    cells, window = _convolve(lower, upper, 0 * ones), _convolve(start, stop, 0 * ones)
    coarsening = np.array([lower, upper, start, stop])
    return Observed(ones, cells, window, ones > 0, none, none, coarsening, 0 * ones)


def _cover(values: Array, lower: Array, upper: Array) -> Array:
    return ((lower[:, None] <= values) & (values <= upper[:, None])).astype(float)


def _convolve(lower: Array, upper: Array, noise: Array) -> Cells:
    """Return the probability, or density, that value + noise is in [lower, upper]."""
    if not noise.any():
        return Cells(np.c_[lower, upper], np.ones((lower.size, 1)))
    lower, upper, noise = lower[:, None], upper[:, None], noise[:, None]
    is_narrow = upper - lower < noise
    steps = noise * _NOISE_EDGES
    edges = np.sort(np.hstack([lower + steps[:, ::2], upper + steps[:, ::2]]))
    centered = (
        np.where(is_narrow, lower / 2 + np.where(is_narrow, upper, 0) / 2, 0) + steps
    )
    edges = np.where(is_narrow, np.pad(centered, ((0, 0), (0, 1)), "edge"), edges)
    # The cells and the blur add this fraction of the variance.
    sd = np.where(noise, noise, 1.0) * (1 - _NOISE_STEP**2 / 3) ** 0.5
    with np.errstate(invalid="ignore"):
        middles = (edges[:, 1:] + edges[:, :-1]) / 2
        masses = ndtr((upper - middles) / sd) - ndtr((lower - middles) / sd)
        densities = np.exp(-0.5 * ((lower - middles) / sd) ** 2) / (2.5066282746 * sd)
    weights = np.where(lower == upper, densities, np.nan_to_num(masses, nan=1.0))
    weights *= edges[:, 1:] > edges[:, :-1]
    is_clean = noise[:, 0] == 0
    edges[is_clean], weights[is_clean] = upper[is_clean], 0.0
    edges[is_clean, 0], weights[is_clean, 0] = lower[is_clean, 0], 1.0
    return Cells(edges, weights)


def fit_pooled(rows: RowBlock, support: Support, ties: str) -> Fit:
    """Fit one distribution to all the rows."""
    values: object = rows.likelihoods
    if values is None:
        is_exact = np.array_equal(rows.lower, rows.upper)
        values = rows.lower if is_exact else Intervals(rows.lower, rows.upper)
    is_truncated = np.isfinite([rows.lower_limits, rows.upper_limits]).any()
    return fit(  # type: ignore[call-overload]
        values,
        support[:2],
        counts=rows.counts if (rows.counts != 1).any() else None,
        weights=rows.weights if np.ptp(rows.weights) > 1e-9 * rows.weights[0] else None,
        noise=rows.noise if rows.noise.any() else None,
        truncation=(rows.lower_limits, rows.upper_limits) if is_truncated else None,
        ties=ties,
    )


def fit_recording(
    rows: RowBlock, support: Support, options: Options
) -> tuple[Recording, Fit]:
    """Return the recording, and the pooled fit of the rows."""
    ties = options.ties
    is_exact = (
        (rows.lower == rows.upper) & (rows.noise == 0) & (rows.likelihoods is None)
    )
    values, copies = rows.lower[is_exact], np.ones(rows.lower.size)
    tied_values, tied_cells, tie_model = np.empty(0), np.empty((2, 0)), TieModel()
    if values.size:
        counts, weights, keys = (
            rows.counts[is_exact],
            rows.weights[is_exact],
            rows.x[is_exact],
        )
        assignment = fit_tie_model(values, support, counts, weights, ties, list(keys.T))
        tie_model, copies[is_exact] = assignment.tie_model, assignment.copy_counts
        tied_values, tied_cells = _find_tied_cells(values, counts, assignment)
    # Copies count as one row, whose weight keeps the frequencies of the sample.
    merged = rows._replace(counts=rows.counts / copies, weights=rows.weights * copies)
    pooled = fit_pooled(merged, support, ties)

    ends = np.concatenate([rows.lower, rows.upper])
    inner = ends[(ends > support.lower) & (ends < support.upper)]
    inner = inner if inner.size else pooled.knots
    interior = np.array([inner.min(), inner.max()])
    bounds = np.array(support[:2])
    widths = (rows.upper - rows.lower)[np.isfinite(rows.upper - rows.lower)]
    recording = Recording(
        support,
        tie_model,
        _select_point_masses(tie_model),
        tied_values,
        tied_cells,
        np.where(np.isfinite(bounds), (interior + bounds) / 2, bounds),
        _estimate_censoring(rows, support),
        float(np.median(widths)) if widths.size else 10 * float(np.ptp(interior) or 1),
        _choose_likelihood_edges(rows, support),
    )
    return recording, pooled


def _find_tied_cells(
    values: Array, counts: Array, assignment: TieAssignment
) -> tuple[Array, Array]:
    """Return the values that have a cell, and their (2, values) cells.

    A favourite value gets the cell between its neighbours. As an exact value, it would
    give an unbounded likelihood to a narrow component.
    """
    distinct, first, index = np.unique(values, return_index=True, return_inverse=True)
    cells = np.array([assignment.lower[first], assignment.upper[first]])
    is_favourite = (cells[0] == cells[1]) & (
        np.bincount(index, counts / assignment.copy_counts) > 1.5
    )
    is_favourite &= ~np.isin(distinct, _select_point_masses(assignment.tie_model))
    if distinct.size > 1:
        gaps = np.pad(np.diff(distinct), 1, "edge")
        cells[:, is_favourite] = (distinct + np.array([-gaps[:-1], gaps[1:]]) / 2)[
            :, is_favourite
        ]
    has_cell = cells[0] < cells[1]
    return distinct[has_cell], cells[:, has_cell]


def _select_point_masses(tie_model: TieModel) -> Array:
    """Return the tie model's point masses, or the levels of a categorical response."""
    if not tie_model.values.size:
        return np.empty(0)
    probabilities = tie_model.atom_counts / tie_model.weighted_counts.sum()
    counts = tie_model.weighted_counts
    # A scale such as a rating has common values at both ends, where a curve has none.
    has_common_ends = counts[[0, -1]].min() > max(
        _MIN_END_MASS * counts.sum(), _MIN_END_COUNT
    )
    if counts.size <= (MAX_POINT_MASSES if has_common_ends else _MAX_UNORDERED_LEVELS):
        return tie_model.values
    is_atom = tie_model.atom_counts > counts / 2
    if (
        is_atom.sum() > MAX_POINT_MASSES
        or probabilities @ is_atom < _MIN_CATEGORICAL_MASS
    ):
        is_atom &= (tie_model.is_point_mass > 0) & (counts >= MIN_SHARING_ROWS)
        if is_atom.sum() > _MAX_UNFILTERED_POINT_MASSES:
            is_atom &= probabilities > _MIN_POINT_MASS
        is_atom[np.argsort(-probabilities * is_atom)[MAX_POINT_MASSES:]] = False
    return tie_model.values[is_atom]


def _estimate_censoring(rows: RowBlock, support: Support) -> Array:
    """Return the Nelson-Aalen estimate of the hazard of right censoring."""
    is_censored = (rows.upper >= support.upper) & (rows.lower < rows.upper)
    order = np.lexsort([is_censored, rows.lower])
    counts, is_censored = rows.counts[order], is_censored[order]
    at_risk = counts[::-1].cumsum()[::-1]
    hazards = -np.log1p(-np.minimum(counts / at_risk, 0.99))
    return np.array([rows.lower[order][is_censored], hazards[is_censored].cumsum()])


def _choose_likelihood_edges(rows: RowBlock, support: Support) -> Array:
    if rows.likelihoods is None:
        return np.empty(0)
    values, errors = rows.likelihoods.estimate_values()
    points = np.clip(
        values + np.array([[-6], [-1], [0], [1], [6]]) * errors, *support[:2]
    )
    levels = np.linspace(0, 1, _LIKELIHOOD_CELL_COUNT // 2)
    even = points.min() + np.ptp(points) * levels
    return np.unique(np.append(np.quantile(points[1:4], levels), even))
