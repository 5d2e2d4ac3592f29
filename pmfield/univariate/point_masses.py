"""Estimate the atoms that go with a sample's smooth density."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from scipy.special import gammaln

from pmfield.core.atoms import NO_ATOMS, Atoms, find_nearest
from pmfield.core.density import Density
from pmfield.data.observations import Observations, Rows, TieModel
from pmfield.data.ties.lattices import Lattice, find_heap_range
from pmfield.kernels.compile import Array
from pmfield.kernels.data.lattices import SITE_TOLERANCE
from pmfield.univariate.posterior import FieldPosterior

# With censoring, the field is refitted this many times, each after so many steps of EM.
_REFIT_COUNT, _EM_STEPS = 2, 200
_MIN_TESTED_COUNT = 10  # From here on, a count is nearly normal.
_MAX_CORRECTIONS = 30


def infer_with_atoms(
    observations: Observations,
    tie_model: TieModel,
    infer: Callable[[Observations], FieldPosterior],
) -> tuple[FieldPosterior, Observations, TieModel]:
    """Return the smooth density, its data, and the tie model with atom probabilities.

    A censored or truncated row may stand for an atom or for a smooth value. EM divides
    it between them, as in Turnbull's estimator.
    """
    atom_counts, weight = tie_model.atom_counts, 1 / tie_model.curve_design_effect
    total_atom_count = tie_model.total_atom_count
    probabilities = atom_counts / (observations.size + total_atom_count)
    truncations = observations.truncations
    if not observations.is_complete and atom_counts.any():
        smooth_data = observations._replace(
            truncations=truncations.scale_counts(1 - probabilities.sum())
        )
        for _ in range(_REFIT_COUNT):
            curve = infer(smooth_data.scale_counts(weight)).curve
            probabilities, smooth_data = _divide_incomplete_rows(
                observations, tie_model, curve, probabilities
            )
        observations = smooth_data
    observations = observations.scale_counts(weight)
    tie_model = tie_model._replace(atom_probabilities=probabilities)
    posterior = infer(observations)
    if (
        not total_atom_count
        and np.count_nonzero(atom_counts)
        and observations.is_complete
    ):
        # No row came from the curve, so its part must drop out of `Fit.log_evidence`.
        counts = atom_counts[atom_counts > 0]
        excess = posterior.log_evidence - compute_atom_log_evidence(counts, 0.0)
        excess += compute_atom_log_evidence(counts, observations.size)
        posterior = replace(posterior, log_constant=posterior.log_constant - excess)
    return posterior, observations, tie_model


def _divide_incomplete_rows(
    observations: Observations,
    tie_model: TieModel,
    curve: Density,
    probabilities: Array,
) -> tuple[Array, Observations]:
    """Return the atoms' probabilities and the curve's data, for a fixed `curve`."""
    exact, measured, intervals, truncations = observations
    atom_counts = tie_model.atom_counts
    size = observations.size + tie_model.total_atom_count
    complete_smooth_count = size - atom_counts.sum() - intervals.counts.sum()
    untruncated_count = size - truncations.counts.sum()
    interval_masses = _RowMasses(intervals, tie_model.values, curve)
    truncation_masses = _RowMasses(truncations, tie_model.values, curve)
    for _ in range(_EM_STEPS):
        gains, intervals = interval_masses.divide_rows(probabilities)
        exposures, truncations = truncation_masses.divide_rows(probabilities)
        # Each probability is an expected count over the exposure that could show it.
        exposures = np.maximum(exposures + untruncated_count, atom_counts + 1e-300)
        probabilities = (atom_counts + probabilities * gains) / exposures
        smooth_exposure = truncations.counts.sum() / max(1 - probabilities.sum(), 1e-3)
        smooth_probability = (complete_smooth_count + intervals.counts.sum()) / (
            untruncated_count + smooth_exposure
        )
        probabilities /= probabilities.sum() + smooth_probability

    # No more rows can be truncated than were observed.
    smooth_data = Observations(exact, measured, intervals)
    factor = min(1, smooth_data.size / max(truncations.counts.sum(), 1e-300))
    return probabilities, smooth_data._replace(
        truncations=truncations.scale_counts(factor)
    )


class _RowMasses:
    """The atoms, and the mass of a smooth curve, that each of some intervals holds."""

    def __init__(self, rows: Rows, values: Array, curve: Density) -> None:
        # Complex numbers sort by pair, several times faster than rows of an array.
        pairs = np.column_stack(rows[:2]).view(complex).ravel()
        ends, self._index = np.unique(pairs, return_inverse=True)
        self._rows = rows
        self._counts = np.bincount(self._index, rows.counts, ends.size)
        self._masses = np.maximum(curve.sf(ends.real) - curve.sf(ends.imag), 1e-300)
        self._first = np.searchsorted(values, ends.real)
        self._stop = np.searchsorted(values, ends.imag, "right")

    def divide_rows(self, probabilities: Array) -> tuple[Array, Rows]:
        """Return, for each value, the sum of count / mass over the rows that hold it.

        Also return the rows, with the part of each count that belongs to the curve.
        """
        cumulative = np.r_[0, probabilities.cumsum()]
        curve_masses = max(1 - cumulative[-1], 1e-12) * self._masses
        atom_masses = np.maximum(cumulative[self._stop] - cumulative[self._first], 0)
        masses = curve_masses + atom_masses
        ratios = self._counts / np.maximum(masses, 1e-12)
        changes = np.bincount(self._first, ratios, cumulative.size)
        changes -= np.bincount(self._stop, ratios, cumulative.size)
        curve_counts = self._rows.counts * (curve_masses / masses)[self._index]
        sums = np.maximum(changes.cumsum()[:-1], 0.0)
        return sums, self._rows._replace(counts=curve_counts)


def estimate_atoms(curve: Density, tie_model: TieModel, size: float | None) -> Atoms:
    """Return the atoms of the tie model, with the heaps that rounding `curve` makes.

    `size` is that of a complete sample, against whose counts the masses are checked.
    """
    values, probabilities = tie_model.values, tie_model.atom_probabilities
    if not (np.count_nonzero(probabilities) or tie_model.heaps.size):
        return NO_ATOMS
    counts = tie_model.weighted_counts * tie_model.is_single_value
    (listed,) = ((counts >= _MIN_TESTED_COUNT) | (probabilities > 0)).nonzero()
    atom_values, masses = values[listed], probabilities[listed]
    index = np.arange(listed.size)  # Of the listed values, among the atoms.
    if tie_model.heaps.size:
        atom_values, masses, index = _add_heaps(atom_values, masses, tie_model, curve)
    is_rounded = tie_model.finest_lattice[0] or tie_model.cells.size
    # An unrounded value that is wholly an atom already has its frequency as its mass.
    is_partial = tie_model.atom_counts[listed] != counts[listed]
    if size and (is_rounded or tie_model.heaps.size or np.count_nonzero(is_partial)):
        lower, upper = tie_model.find_cells(values[listed])
        cell_masses = np.zeros(listed.size)
        if (lower < upper).any():
            cell_masses = curve.mass_between(lower, upper)
        is_tested = counts[listed] >= _MIN_TESTED_COUNT
        is_tested &= (masses[index] > 0) | (cell_masses > 0)
        frequencies = counts[listed][is_tested] / size
        masses = _correct_masses(
            masses, index[is_tested], frequencies, cell_masses[is_tested], size
        )
    return Atoms(atom_values[masses > 0], masses[masses > 0])


def _add_heaps(
    values: Array, masses: Array, tie_model: TieModel, curve: Density
) -> tuple[Array, Array, NDArray[np.intp]]:
    """Return the values and masses with the heaps, and the new index of `values`."""
    positions, components = [values], [masses]
    continuous_mass = max(1 - masses.sum(), 0.0)
    for step, origin, fraction in tie_model.heaps.T:
        sites = _list_heap_sites(Lattice(step, origin), tie_model, curve)
        cell_masses = curve.mass_between(sites - step / 2, sites + step / 2)
        positions.append(sites)
        components.append(continuous_mass * fraction * cell_masses / cell_masses.sum())
    merged, index = np.unique(np.concatenate(positions), return_inverse=True)
    return merged, np.bincount(index, np.concatenate(components)), index[: values.size]


def _correct_masses(
    masses: Array,
    index: NDArray[np.intp],
    frequencies: Array,
    cell_masses: Array,
    size: float,
) -> Array:
    """Move the masses at `index` towards frequencies that contradict the tie model.

    It is positive-part shrinkage at the universal threshold, 2 log(number of tests),
    with a margin.
    """
    masses = masses.copy()
    squared_threshold = 5 + 2 * math.log(index.size + 1)
    for _ in range(_MAX_CORRECTIONS):
        expected = masses[index] + max(1 - masses.sum(), 0.0) * cell_masses
        errors = frequencies - expected
        mean = (frequencies + expected) / 2
        variances = mean * (1 - np.minimum(frequencies, expected)) / size
        gains = np.maximum(1 - squared_threshold * variances / (errors**2 + 1e-300), 0)
        if not gains.any():
            break
        masses[index] = np.maximum(masses[index] + np.sqrt(gains) * errors, 0.0)
        # The untested values keep at least half their frequency.
        masses /= np.maximum(masses.sum() + (1 - frequencies.sum()) / 2, 1.0)
    return masses


def _list_heap_sites(lattice: Lattice, tie_model: TieModel, curve: Density) -> Array:
    """Return the sites across the data. Those that were observed keep their digits."""
    values, counts = tie_model.values, tie_model.weighted_counts
    sites = lattice.list_sites(*find_heap_range(values, counts, lattice.step))
    tolerance = SITE_TOLERANCE * lattice.step
    nearest = values[find_nearest(values, sites)[0]]
    sites = np.where(np.abs(nearest - sites) < tolerance, nearest, sites)
    lower, upper = curve.support()
    if curve.periodic:  # The upper bound is the lower one again.
        upper -= tolerance
    return sites[(sites >= lower) & (sites <= upper)]


def compute_atom_log_evidence(atom_counts: Array, smooth_size: float) -> float:
    """Return the log probability of the rows' categories, under Jeffreys's prior."""
    counts = np.append(atom_counts, smooth_size)
    concentration = counts.size / 2
    log_numerator = (gammaln(counts + 0.5) - math.lgamma(0.5)).sum()
    return float(
        log_numerator + gammaln(concentration) - gammaln(counts.sum() + concentration)
    )
