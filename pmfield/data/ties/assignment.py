"""Apply the tie model to each row of a table: its cell, its weight and its atom."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from pmfield.data.effective_size import scale_to_kish_size
from pmfield.data.observations import TieModel
from pmfield.data.support import Support
from pmfield.data.tally import Groups, group_equal
from pmfield.data.ties.analysis import TieAnalysis, analyse_ties
from pmfield.data.ties.duplicates import count_row_copies
from pmfield.kernels.compile import Array

type Indices = NDArray[np.intp]


@dataclass(frozen=True, eq=False)
class TieAssignment:
    """The tie model's account of each row, in the order of the input."""

    # The cell that the recorded value stands for. Equal ends mark an exact value, or a
    # row that is wholly an atom. A heaped value gets the cell of its main rounding.
    lower: Array
    upper: Array
    weights: Array  # In a likelihood. They sum to the effective sample size.
    # The part of the row that is an atom at its value. `tie_model.is_point_mass` says
    # which atoms are point masses, and which are favourite values.
    atom_fractions: Array
    tie_model: TieModel
    # How often resampling repeated the whole row, according to `keys`. It is an average
    # if rows also repeat by chance, and 1 if there are no duplicates or no keys.
    copy_counts: Array


def fit_tie_model(
    values: Array,
    support: Support,
    counts: Array | None = None,
    weights: Array | None = None,
    ties: str = "auto",
    keys: Sequence[NDArray[Any]] | None = None,
) -> TieAssignment:
    """Fit the tie model of `fit` to finite `values`, and apply it to each row.

    `counts` are frequencies and `weights` are relative. Rows where either is 0 are
    ignored, and get a weight of 0. `keys` are other columns, one array for each: two
    rows can be duplicates only if their keys are equal too.
    """
    values = support.wrap(values)
    counts = np.ones(values.size) if counts is None else counts
    weighted_counts = counts
    if weights is not None:
        weighted_counts = scale_to_kish_size(weights / weights.max(), counts)

    used = weighted_counts > 0
    columns = values[used], counts[used], weighted_counts[used]
    analysis = analyse_ties(group_equal(*columns), support, ties)
    copy_counts = np.ones(values.size)
    if keys and analysis.tie_model.values.size and ties in ("auto", "duplicates"):
        key_codes = _encode_rows([np.asarray(key)[used] for key in keys])
        if key_codes.any():  # With one key, the analysis of the values stands.
            copy_counts[used] = _count_copies(analysis, *columns[:2], key_codes, ties)
            analysis = _discount_copies(
                analysis, *columns, copy_counts[used], support, ties
            )

    tie_model = analysis.tie_model
    index = _find_groups(analysis.groups, values)
    lower, upper = _select_cells(analysis, support)
    atom_fractions = np.zeros(lower.size)
    if tie_model.values.size:
        atom_fractions = tie_model.atom_counts / tie_model.weighted_counts
    has_cell = used & ((lower < upper) & (atom_fractions < 1))[index]
    return TieAssignment(
        lower=np.where(has_cell, lower[index], values),
        upper=np.where(has_cell, upper[index], values),
        weights=weighted_counts / tie_model.design_effect,
        atom_fractions=atom_fractions[index] * used,
        tie_model=tie_model,
        copy_counts=copy_counts,
    )


def _find_groups(groups: Groups, values: Array) -> Indices:
    """Return the index of the group that holds each value."""
    gaps = groups.least[1:] - groups.greatest[:-1]
    boundaries = np.maximum(
        groups.greatest[:-1] + gaps / 2, np.nextafter(groups.greatest[:-1], np.inf)
    )
    return np.searchsorted(boundaries, values, "right")


def _select_cells(analysis: TieAnalysis, support: Support) -> Array:
    """Return the (2, K) cells of the rounding that gave most of each distinct value."""
    likeliest = np.argmax([rows.counts for rows in analysis.components], axis=0)
    cells = np.array([rows[:2] for rows in analysis.components])
    lower, upper = cells = cells[likeliest, :, np.arange(likeliest.size)].T
    values = analysis.groups.least
    if values.size > 1 and not support.periodic:
        # A value on a bound was rounded to get there, and is no evidence for a pole.
        if upper[0] == support.lower:
            upper[0] = (values[0] + values[1]) / 2
        if lower[-1] == support.upper:
            lower[-1] = (values[-2] + values[-1]) / 2
    return cells


def _encode_rows(columns: Sequence[NDArray[Any]]) -> Indices:
    """Number the distinct rows of `columns` from 0, in lexicographic order."""
    codes = np.zeros(len(columns[0]), np.intp)
    for column in columns:
        levels, level_codes = np.unique_inverse(column)
        codes = np.unique_inverse(codes * levels.size + level_codes).inverse_indices
    return codes


def _count_copies(
    analysis: TieAnalysis, values: Array, counts: Array, key_codes: Indices, ties: str
) -> Array:
    """Return the number of copies of each row, where both value and key are equal."""
    key_count = key_codes.max() + 1
    rows, row_index = np.unique_inverse(
        _find_groups(analysis.groups, values) * key_count + key_codes
    )
    row_counts = np.bincount(row_index, counts)
    if ties == "duplicates":
        return row_counts.clip(min=1)[row_index]
    table = sparse.csr_array((row_counts, np.divmod(rows, key_count)))
    is_point_mass = analysis.tie_model.is_point_mass > 0
    return count_row_copies(
        table, is_point_mass, analysis.random_tie_rate, analysis.dispersion
    )[row_index]


def _discount_copies(
    analysis: TieAnalysis,
    values: Array,
    counts: Array,
    weighted_counts: Array,
    copy_counts: Array,
    support: Support,
    ties: str,
) -> TieAnalysis:
    """Replace the design effect of the values by that of the whole rows."""
    design_effect = float(np.average(copy_counts, weights=counts))
    if design_effect > 1 and analysis.tie_model.design_effect == 1:
        # Duplicates imitate heaps, so the rounding is inferred again without them.
        groups = group_equal(values, counts / copy_counts, weighted_counts)
        groups = groups._replace(counts=np.maximum(groups.counts.round(), 1))
        analysis = analyse_ties(groups, support, ties)
    tie_model = analysis.tie_model._replace(design_effect=design_effect)
    return analysis._replace(tie_model=tie_model)
