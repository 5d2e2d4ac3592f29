"""Turn the rows of an `ObservationTable` into the terms of a univariate likelihood."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pmfield.data.effective_size import scale_to_kish_size
from pmfield.data.observations import (
    NO_ROWS,
    Observations,
    Rows,
    TieModel,
    concatenate_rows,
)
from pmfield.data.reading import NOISE_RADIUS
from pmfield.data.support import Support
from pmfield.data.table import ObservationTable
from pmfield.data.tally import group_equal, tally_values
from pmfield.data.ties.analysis import resolve_ties
from pmfield.data.ties.lattices import Lattice, find_common_lattice
from pmfield.kernels.compile import Array
from pmfield.kernels.data.lattices import SITE_TOLERANCE
from pmfield.validation import as_floats


class LikelihoodRows(NamedTuple):
    """The used rows of one response, in input order, wrapped or cut to their limits."""

    rows: Rows  # The counts include the weights, scaled to Kish's effective size.
    counts: Array  # How often each row was seen, without its weight.
    lower_limits: Array  # Of truncation.
    upper_limits: Array
    positions: NDArray[np.intp]  # The index of each row in the input.


def build_observations(
    table: ObservationTable, ties: str = "auto"
) -> tuple[Observations, TieModel]:
    """Return the data of the smooth density and the tie model, for one response."""
    (response,) = table.responses
    if not table.has_only_values:
        return build_observations_from_rows(
            select_likelihood_rows(table), response.support, ties
        )
    values = response.lower
    if table.is_used is not None:
        values = np.ma.array(values, mask=~table.is_used)
    groups = tally_values(values, response.support)
    _require_data(groups.counts)
    return resolve_ties(groups, response.support, ties)


def select_likelihood_rows(table: ObservationTable) -> LikelihoodRows:
    """Select the used rows of a table with one response, and fill in the defaults."""
    (response,) = table.responses
    support = response.support
    positions = table.select_used(np.arange(table.row_count))

    def select(column: Array | None, default: float) -> Array:
        return np.full(positions.size, default) if column is None else column[positions]

    counts = select(table.counts, 1.0)
    _require_data(counts)
    weighted_counts = scale_to_kish_size(select(table.weights, 1.0), counts)
    lower = as_floats(response.lower[positions], "values")
    upper = lower if response.upper is None else response.upper[positions]
    rows = Rows(lower, upper, weighted_counts, select(table.noise, 0.0))
    if support.periodic:
        start = support.wrap(lower)
        rows = rows._replace(lower=start, upper=start + (upper - lower))
    else:
        radius = NOISE_RADIUS * rows.noise
        rows = _clip_rows(rows, support.lower - radius, support.upper + radius)
    limits = table.truncation or (None, None)
    lower_limits = select(limits[0], -np.inf)
    upper_limits = select(limits[1], np.inf)
    rows = rows._replace(
        lower=np.maximum(rows.lower, lower_limits),
        upper=np.minimum(rows.upper, upper_limits),
    )
    return LikelihoodRows(rows, counts, lower_limits, upper_limits, positions)


def _require_data(counts: Array) -> None:
    if not np.count_nonzero(counts):
        raise ValueError(
            "There are no data: 0 values, or every row is left out or has no weight."
        )


def build_observations_from_rows(
    table: LikelihoodRows, support: Support, ties: str = "auto"
) -> tuple[Observations, TieModel]:
    """Sort the rows by their term in the likelihood, and explain their ties."""
    rows, counts, lower_limits, upper_limits, _ = table
    is_point = rows.lower == rows.upper
    is_exact = is_point & (rows.noise == 0)
    groups = group_equal(rows.lower[is_exact], counts[is_exact], rows.counts[is_exact])
    (exact, rounded, _, _), tie_model = resolve_ties(groups, support, ties)

    # Noise already smooths the likelihood, so ties among noisy values are rounding.
    is_noisy = is_point & ~is_exact
    noisy, step = rows.take(is_noisy), 0.0
    if (distinct := np.unique(noisy.lower)).size < counts[is_noisy].sum():
        step = lattice.step if (lattice := find_common_lattice(distinct)) else 0.0
    noisy = noisy._replace(lower=noisy.lower - step / 2, upper=noisy.upper + step / 2)

    intervals = rows.take(~is_point)
    is_truncated = np.isfinite(lower_limits) | np.isfinite(upper_limits)
    if tie_model.finest_lattice[0] and (is_truncated.any() or not is_exact.all()):
        limits = rows._replace(lower=lower_limits, upper=upper_limits)
        stated = Observations(rows.take(is_point), NO_ROWS, intervals, limits)
        tie_model = tie_model._replace(identified=np.array(stated.identified))
        intervals, lower_limits, upper_limits = snap_to_cell_edges(
            Lattice(*tie_model.finest_lattice), table, is_exact, ~is_point
        )
    truncations = rows._replace(lower=lower_limits, upper=upper_limits)
    measured = concatenate_rows(rounded, noisy)
    if is_truncated.any() and not rows.noise.any():
        measured = _clip_rows(measured, lower_limits.min(), upper_limits.max())
    observations = Observations(
        exact, measured, intervals, truncations.take(is_truncated)
    )
    return observations, tie_model._replace(step=tie_model.step or step)


def snap_to_cell_edges(
    lattice: Lattice,
    table: LikelihoodRows,
    is_exact: NDArray[np.bool_],
    is_interval: NDArray[np.bool_],
) -> tuple[Rows, Array, Array]:
    """Return the intervals and truncation limits, moved to the edges of the cells.

    When events are rounded to days, a row that is censored on day k has outlived that
    day's events, as in the Kaplan-Meier estimate. But if no event ever falls on a day
    of censoring, as under a cap of "90 or more", that day is part of the interval. In
    the same way a row enters after its day of entry, unless some event is on that day.
    """
    rows = table.rows.take(is_interval)
    event_indices = lattice.find_index(table.rows.lower[is_exact])

    def shift_ends(ends: Array, direction: int) -> Array:
        finite_ends = np.where(np.isfinite(ends), ends, lattice.origin)
        on_site = lattice.contains(finite_ends, SITE_TOLERANCE * lattice.step)
        return ends + on_site * direction * lattice.step / 2

    def snap_censoring(ends: Array, other_ends: Array, inwards: int) -> Array:
        is_censored = np.isinf(other_ends) & np.isfinite(ends)
        has_event = np.isin(lattice.find_index(ends[is_censored]), event_indices).any()
        shifted = shift_ends(ends, inwards if has_event else -inwards)
        return np.where(is_censored, shifted, ends)

    def snap_truncation(limits: Array, inwards: int) -> Array:
        has_event = (lattice.find_index(limits[is_exact]) == event_indices).any()
        return shift_ends(limits, -inwards if has_event else inwards)

    lower_limits = snap_truncation(table.lower_limits, 1)
    upper_limits = snap_truncation(table.upper_limits, -1)
    lower = snap_censoring(rows.lower, rows.upper, 1).clip(
        min=lower_limits[is_interval]
    )
    upper = snap_censoring(rows.upper, rows.lower, -1).clip(
        max=upper_limits[is_interval]
    )
    snapped = rows._replace(
        lower=np.where(lower < upper, lower, rows.lower),
        upper=np.where(lower < upper, upper, rows.upper),
    )
    return snapped, lower_limits, upper_limits


def _clip_rows(rows: Rows, low: ArrayLike, high: ArrayLike) -> Rows:
    """Keep finite ends within [low, high]. An open end stays open."""
    lower = np.where(np.isinf(rows.lower), rows.lower, np.maximum(rows.lower, low))
    upper = np.where(np.isinf(rows.upper), rows.upper, np.minimum(rows.upper, high))
    return rows._replace(lower=lower, upper=upper)
