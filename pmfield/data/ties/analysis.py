"""Decide what repeated values mean: rounding, heaps, atoms or duplicates.

Independent draws from a density never tie, and the evidence would reward a narrow peak
at every tie. So the ties are explained first, and the field then sees each value as
the interval that it stands for.
"""

from typing import NamedTuple

import numpy as np

from pmfield.data.observations import (
    NO_ROWS,
    Observations,
    Rows,
    TieModel,
    concatenate_rows,
)
from pmfield.data.support import Support
from pmfield.data.tally import Groups
from pmfield.data.ties.dirichlet_process import (
    bound_log_evidence,
    compute_random_tie_rate,
    fit_dirichlet_process,
)
from pmfield.data.ties.duplicates import (
    NEGLIGIBLE_FRACTION,
    compute_design_effect,
    has_resampling_counts,
)
from pmfield.data.ties.favourites import split_counts
from pmfield.data.ties.lattices import (
    MAX_HEAP_SITES,
    find_common_lattice,
    find_heap_range,
)
from pmfield.data.ties.rounding import DistinctValues, Rounding
from pmfield.data.ties.roundoff import is_limited_by_float_precision, remove_roundoff
from pmfield.kernels.compile import Array
from pmfield.kernels.data.dirichlet_process import Flags
from pmfield.kernels.data.tie_fitting import CellWidths, ProcessFit

TIE_OPTIONS = ("auto", "rounding", "duplicates", "atoms", "discrete")
# Equal values can be duplicates only if rounding would tie fewer than this fraction.
_MAX_RANDOM_TIE_RATE = 0.003
_EXACT = Rounding(None)


class TieAnalysis(NamedTuple):
    """A tie model, with the smooth density's part of each of the K distinct values."""

    groups: Groups
    tie_model: TieModel
    # K rows for each precision, finest first: the cell of each value, and the count
    # that was recorded with that precision, which may be 0.
    components: tuple[Rows, ...]
    is_exact: bool  # Whether the first component holds unrounded values.
    random_tie_rate: float = 0.0  # The typical number of new draws that equal a value.
    dispersion: float = 1.0  # The variance of a value's count over its mean.


def resolve_ties(
    groups: Groups, support: Support, ties: str = "auto"
) -> tuple[Observations, TieModel]:
    """Return the observations of the smooth density, and the tie model."""
    analysis = analyse_ties(groups, support, ties)
    components = [rows.drop_empty() for rows in analysis.components]
    exact = NO_ROWS
    if analysis.is_exact:
        exact = _move_off_bounds(components.pop(0), support)
    measured = concatenate_rows(*components) if components else NO_ROWS
    return Observations(exact, measured), analysis.tie_model


def analyse_ties(groups: Groups, support: Support, ties: str) -> TieAnalysis:
    """Explain the ties among grouped values. `ties` is one of TIE_OPTIONS."""
    groups = remove_roundoff(groups)
    if (analysis := _analyse_without_fitting(groups, ties)) is not None:
        return analysis

    values = DistinctValues(groups, support)
    if ties in ("rounding", "atoms") or groups.counts.size == 2:
        # Two values cannot show a lattice, so they are point masses.
        rounding = values.build_plain_rounding()
        atom_counts = groups.weighted_counts * (ties != "rounding")
        rows = _build_finest_rows(groups, rounding, groups.weighted_counts)
        tie_model = _build_tie_model(groups, rounding, atom_counts)
        return TieAnalysis(groups, tie_model, (rows,), False, np.inf)

    rounding, cells, fit = _select_rounding(values)
    is_smooth = ~fit.is_point_mass
    if (
        ties == "auto"
        and fit.overdispersion
        and not rounding.coarser
        and fit.is_point_mass.sum() <= 2
        and compute_random_tie_rate(fit) < _MAX_RANDOM_TIE_RATE
        and has_resampling_counts(groups.counts[is_smooth], groups.is_tied[is_smooth])
    ):
        return _analyse_exact(groups, fit.is_point_mass, has_duplicates=True)
    return _analyse_rounded(values, rounding, cells, fit, ties == "discrete")


def _select_rounding(values: DistinctValues) -> tuple[Rounding, CellWidths, ProcessFit]:
    """Return the rounding with the most evidence, its cells and its fit."""
    max_log_evidence = bound_log_evidence(values.binned.values)
    best = None
    for rounding in values.list_candidates():
        if best and max_log_evidence + rounding.log_prior <= best[2].log_evidence:
            continue
        cells = values.compute_widths(rounding)
        fit = fit_dirichlet_process(values.binned, cells)
        if not best or fit.log_evidence > best[2].log_evidence:
            best = rounding, cells, fit
    assert best  # The first candidate is always fitted.
    return best


def _analyse_without_fitting(groups: Groups, ties: str) -> TieAnalysis | None:
    """Handle the samples whose ties are negligible, declared or obvious."""
    x, counts = groups.least, groups.counts
    is_tied = groups.is_tied
    is_untied = not (np.count_nonzero(is_tied) or (ties == "discrete" and x.size))
    if is_untied or is_limited_by_float_precision(groups):
        return _analyse_untied(groups)
    is_spike = is_tied & (counts > 3)
    spike_count = np.count_nonzero(is_spike)
    has_only_spikes = (
        ties == "auto"
        and counts[is_tied & ~is_spike].sum() <= NEGLIGIBLE_FRACTION * counts.sum()
    )
    if has_only_spikes and not spike_count:
        return _analyse_untied(groups)
    if x.size == 1 or ties == "duplicates":
        return _analyse_exact(groups, np.zeros(x.size, bool), has_duplicates=True)
    if ties == "atoms" and np.count_nonzero(~is_tied) > 2:
        return _analyse_exact(groups, is_tied)
    # Three spikes are too few for heaps. Among unrounded values they are point masses.
    if (
        has_only_spikes
        and spike_count <= 3 < x.size / 10
        and (x == groups.greatest).all()
        and not find_common_lattice(x)
    ):
        return _analyse_exact(groups, is_spike)
    return None


def _analyse_untied(groups: Groups) -> TieAnalysis:
    rows = _build_finest_rows(groups, _EXACT, groups.weighted_counts)
    return TieAnalysis(groups, TieModel(), (rows,), True)


def _analyse_exact(
    groups: Groups, is_point_mass: Flags, has_duplicates: bool = False
) -> TieAnalysis:
    """Treat the values as unrounded, and each as wholly an atom or wholly smooth."""
    tie_model = _build_tie_model(groups, _EXACT, groups.weighted_counts * is_point_mass)
    if has_duplicates:
        counts = groups.counts * ~is_point_mass
        design_effect = compute_design_effect(counts, groups.is_tied)
        tie_model = tie_model._replace(design_effect=design_effect)
    rows = _build_finest_rows(groups, _EXACT, groups.weighted_counts * ~is_point_mass)
    return TieAnalysis(groups, tie_model, (rows,), True)


def _analyse_rounded(
    values: DistinctValues,
    rounding: Rounding,
    cells: CellWidths,
    fit: ProcessFit,
    is_discrete: bool,
) -> TieAnalysis:
    """Divide each value's count among its atom and the precisions of rounding."""
    groups = values.groups
    x, _, counts, weighted_counts = groups
    widths = fit.fractions[:, None] * cells.widths
    split = split_counts(groups, fit)
    weights = weighted_counts / counts
    # (W, K): the count of each value at each precision.
    shared_counts = widths / widths.sum(axis=0) * split.curve_counts * weights
    components = [_build_finest_rows(groups, rounding, shared_counts[0])]
    for lattice, row in zip(rounding.coarser, shared_counts[1:], strict=True):
        lower, upper = values.clip_cells(x - lattice.step / 2, x + lattice.step / 2)
        components.append(Rows(lower, upper, row, np.zeros(x.size)))

    # The fractions of EM overstate a lattice that has few sites among the data.
    fractions = shared_counts.sum(axis=1) / shared_counts.sum()
    main_lattice = [rounding.lattice, *rounding.coarser][fractions.argmax()]
    tie_model = _build_tie_model(groups, rounding, split.atom_counts * weights)
    tie_model = tie_model._replace(
        step=main_lattice.step if main_lattice else 0.0,
        is_point_mass=split.is_point_mass.astype(float),
        curve_design_effect=split.curve_design_effect,
    )

    # If most values had a coarser rounding whose heaps are within sampling error, that
    # is the sample's precision, and the finer values are exceptions.
    largest_heap = shared_counts[1:].sum(axis=0).max()
    is_plain = fractions[0] < 0.25 and largest_heap < 0.6 * weighted_counts.sum() ** 0.5
    lattices = [rounding.lattice if rounding.is_on_lattice else None, *rounding.coarser]
    heaps = []  # The indices of the lattices whose sites are atoms.
    if is_discrete:
        if lattices[0] and values.span < MAX_HEAP_SITES * lattices[0].step:
            heaps = list(range(len(lattices)))
        else:  # Every value is wholly an atom, so the curve is fitted to all of them.
            tie_model = tie_model._replace(atom_counts=weighted_counts)
            components = [_build_finest_rows(groups, rounding, weighted_counts)]
    elif is_plain:
        tie_model = tie_model._replace(finest_lattice=np.array(main_lattice or (0, 0)))
    else:
        for k, (step, _) in enumerate(rounding.coarser, 1):
            low, high = find_heap_range(x, weighted_counts, step)
            # A heap needs at least two values on one site.
            if shared_counts[k].max() >= 2 and high - low < MAX_HEAP_SITES * step:
                heaps.append(k)
    table = np.column_stack([[each or (0, 0) for each in lattices], fractions])
    return TieAnalysis(
        groups,
        tie_model._replace(heaps=table[heaps].T),
        tuple(components),
        rounding.cells is None,
        compute_random_tie_rate(fit),
        1 + fit.overdispersion,
    )


def _build_tie_model(
    groups: Groups, rounding: Rounding, atom_counts: Array
) -> TieModel:
    tie_model = TieModel(
        values=groups.least,
        weighted_counts=groups.weighted_counts,
        is_single_value=(groups.least == groups.greatest).astype(float),
        atom_counts=atom_counts,
        is_point_mass=(atom_counts > 0).astype(float),
        step=rounding.lattice.step if rounding.lattice else 0.0,
    )
    if rounding.is_on_lattice:
        return tie_model._replace(finest_lattice=np.array(rounding.lattice))
    if rounding.cells is not None:
        return tie_model._replace(cells=rounding.cells)
    return tie_model


def _build_finest_rows(groups: Groups, rounding: Rounding, counts: Array) -> Rows:
    lower, upper = groups[:2] if rounding.cells is None else rounding.cells
    return Rows(lower, upper, counts, np.zeros(counts.size))


def _move_off_bounds(rows: Rows, support: Support) -> Rows:
    """Move an exact value on a bound a quarter of the way to the next value.

    It was rounded to get there, and would otherwise be evidence for a pole.
    """
    if rows.counts.size < 2 or support.periodic:
        return rows
    for end, inner, bound in ((0, 1, support.lower), (-1, -2, support.upper)):
        if rows.lower[end] == rows.upper[end] == bound:
            lower, upper = rows.lower.copy(), rows.upper.copy()
            nearest = (lower if end == 0 else upper)[inner]
            lower[end] = upper[end] = bound + (nearest - bound) / 4
            rows = rows._replace(lower=lower, upper=upper)
    return rows
