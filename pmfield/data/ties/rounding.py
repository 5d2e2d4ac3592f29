"""The candidate roundings of a sample's distinct values, with their priors."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import gammaln

from pmfield.data.support import Support
from pmfield.data.tally import Groups
from pmfield.data.ties.dirichlet_process import (
    BinnedValues,
    pad_by_reflection,
)
from pmfield.data.ties.lattices import (
    Lattice,
    compute_site_tolerance,
    find_common_lattice,
    find_converted_lattice,
    find_heap_lattices,
)
from pmfield.kernels.compile import Array
from pmfield.kernels.data.dirichlet_process import ValueCounts
from pmfield.kernels.data.tie_fitting import BasePriors, CellWidths

# The base density has about this range of bins. A value with the full count has a bin
# of its own, and rarer ones share.
_MIN_BINS, _MAX_BINS, _FULL_BIN_COUNT = 120, 2500, 20
_MAX_COARSE_BINS = 500  # With more, the prior of order 2 is enough.
_END_OFFSET = 0.1  # From the outer values to the poles of the logit, in gaps.
_MAX_POLE_RATIO = 3  # Of an outer count to the next. A pole x^(-2/3) gives about 2.3.
# An outer cell is half covered if its rate over its neighbour's is in this range.
_HALF_CELL_RATIOS = 0.35, 0.75
_EXACT_WIDTH = 1e-5  # The cell of an unrounded value, in local spacings.
_LATTICE_LOG_PRIOR = -2.0  # Of one more lattice, apart from its step and origin.
_MIN_VALUES_FOR_HEAPS = 6
_MIN_TIED_FRACTION = 0.7  # Uneven rounding is worth a fit only if most values are tied.


class Rounding(NamedTuple):
    """The finest rounding of the values, and any coarser ones that some of them had."""

    cells: Array | None  # (2, K): what rounds to each value, or None if it is exact.
    lattice: Lattice | None = None  # The lattice that those cells belong to, if any.
    coarser: tuple[Lattice, ...] = ()
    log_prior: float = 0.0
    is_on_lattice: bool = False  # Whether the values are the sites of `lattice` itself.


class DistinctValues:
    """Two or more distinct values in increasing order, with their counts."""

    def __init__(self, groups: Groups, support: Support) -> None:
        self.groups, self._support = groups, support
        least, greatest, counts, _ = groups
        is_single_value = least == greatest
        self._finest = find_common_lattice(
            least if is_single_value.all() else np.union1d(least, greatest)
        )

        # Cells that end halfway to each neighbour, but do not span an isolated gap.
        self._gaps = least[1:] - greatest[:-1]
        padded = pad_by_reflection(self._gaps)
        half_gaps = np.minimum(self._gaps, 2 * np.maximum(padded[2:], padded[:-2])) / 2
        self._uneven_cells = lower, upper = self.clip_cells(
            least - np.concatenate((half_gaps[:1], half_gaps)),
            greatest + np.concatenate((half_gaps, half_gaps[-1:])),
        )
        self.span = float(upper[-1] - lower[0])
        self._resolutions = _EXACT_WIDTH * (upper - lower)
        if self._finest:
            self._resolutions[:] = self._finest.step

        is_end = np.zeros(counts.size, bool)
        is_end[[0, -1]] = not support.periodic
        bin_index = _assign_bins(groups)
        self.binned = BinnedValues(
            ValueCounts(counts, groups.is_tied, is_end, bin_index, gammaln(counts + 1)),
            is_single_value,
            _build_priors(groups, bin_index, support),
        )

    def clip_cells(self, lower: Array, upper: Array) -> Array:
        """Return intervals as a (2, K) array, within the bounds."""
        cells = np.array([lower, upper])
        is_clipped = not self._support.periodic and self._support[:2] != (
            -np.inf,
            np.inf,
        )
        return cells.clip(*self._support[:2]) if is_clipped else cells

    def build_plain_rounding(self) -> Rounding:
        """Return one precision for all: a lattice if there is one, or uneven cells."""
        if (lattice := self._finest) is None:
            return Rounding(self._uneven_cells)
        least, greatest = self.groups[:2]
        cells = self.clip_cells(least - lattice.step / 2, greatest + lattice.step / 2)
        return Rounding(cells, lattice, is_on_lattice=True)

    def list_candidates(self) -> list[Rounding]:
        """Return the roundings that the gaps and the counts suggest."""
        x, _, counts, _ = self.groups
        finest, is_single = self._finest, self.binned.is_single_value
        base = self.build_plain_rounding() if finest else Rounding(None)
        candidates = [base]

        if is_single.sum() >= _MIN_VALUES_FOR_HEAPS and (
            coarser := find_heap_lattices(x[is_single], counts[is_single], finest)
        ):
            # Each lattice costs the information that states its step and its origin.
            log_prior = sum(
                _LATTICE_LOG_PRIOR
                + math.log(finest.step / lattice.step if finest else _EXACT_WIDTH**2)
                for lattice in coarser
            )
            candidates.append(base._replace(coarser=coarser, log_prior=log_prior))

        if finest and is_single.all() and (found := find_converted_lattice(x, finest)):
            lattice, log_prior = found
            sites = lattice.origin + lattice.find_index(x) * lattice.step
            cells = self.clip_cells(sites - lattice.step / 2, sites + lattice.step / 2)
            candidates.append(Rounding(cells, lattice, log_prior=log_prior))

        # Uneven steps come from significant digits, or from a transform after rounding.
        has_empty_sites = finest is None or self._gaps.max() > 1.5 * finest.step
        tied_fraction = counts @ self.groups.is_tied / counts.sum()
        if has_empty_sites and tied_fraction > _MIN_TIED_FRACTION:
            log_prior = self._compute_uneven_log_prior()
            candidates.append(Rounding(self._uneven_cells, log_prior=log_prior))
        return candidates

    def compute_widths(self, rounding: Rounding) -> CellWidths:
        """Return a rounding in the form that the Dirichlet process model takes."""
        x, greatest = self.groups[:2]
        if rounding.cells is None:
            finest_widths = self._resolutions + (greatest - x)
        else:
            finest_widths = rounding.cells[1] - rounding.cells[0]
        # Between neighbouring floats, both ends of a cell may round to the same one.
        if np.count_nonzero(is_empty := finest_widths <= 0):
            finest_widths[is_empty] = np.spacing(np.abs(x[is_empty]))
        widths = [finest_widths]

        # The interval that each value accounts for. It grows to cover the value's
        # coarser cells, so that the empty space in them counts against a heap.
        extents = self._uneven_cells.copy()
        for lattice in rounding.coarser:
            midpoints = np.concatenate(
                ([-np.inf], (greatest[:-1] + x[1:]) / 2, [np.inf])
            )
            on_site = lattice.contains(x, compute_site_tolerance(lattice, self._finest))
            half_widths = (on_site & self.binned.is_single_value) * lattice.step / 2
            lower, upper = self.clip_cells(x - half_widths, x + half_widths)
            widths.append(upper - lower)
            extents[0] = np.minimum(extents[0], np.maximum(lower, midpoints[:-1]))
            extents[1] = np.maximum(extents[1], np.minimum(upper, midpoints[1:]))
        if self._support.periodic:  # Beyond one end of the values lies the other.
            extents[0, 0] = self._uneven_cells[0, 0]
            extents[1, -1] = self._uneven_cells[1, -1]

        exposures = [np.maximum(extents[1] - extents[0], widths[0])]
        for lattice, own_widths in zip(rounding.coarser, widths[1:], strict=True):
            first, last = np.floor((extents - lattice.origin) / lattice.step + 1e-6)
            empty_site_counts = np.maximum(last - first - (own_widths > 0), 0)
            exposures.append(own_widths + empty_site_counts * lattice.step)
        bin_index = self.binned.values.bin_index
        coverages = self._estimate_coverages(exposures[0])
        bin_exposures = [np.bincount(bin_index, row * coverages) for row in exposures]
        return CellWidths(
            np.array(widths) * coverages / self.span,
            np.array(bin_exposures) / self.span,
            float(rounding.log_prior),
        )

    def _estimate_coverages(self, extents: Array) -> Array:
        """Return the fraction of each value's cell that lies within the support.

        An unstated bound, such as 0, is usually a recorded value and halves its cell.
        """
        counts, coverages = self.groups.counts, np.ones(extents.size)
        low, high = _HALF_CELL_RATIOS
        for end, inner in () if self._support.periodic else ((0, 1), (-1, -2)):
            ratio = counts[end] * extents[inner] / (counts[inner] * extents[end])
            if counts[end] >= _FULL_BIN_COUNT and low < ratio < high:
                coverages[end] = 0.5
        return coverages

    def _compute_uneven_log_prior(self) -> float:
        """Return the log probability of the positions, if each gap predicts the next.

        The log ratio of successive gaps is Laplace distributed, with the best of a few
        scales. One ratio in ten has a scale of 1, as at a power of ten.
        """
        gaps, resolutions = self._gaps, self._resolutions
        log_gaps = np.log(gaps)
        changes = np.abs(log_gaps[1:] - log_gaps[:-1])
        scales = np.array([1e-3, 0.01, 0.03, 0.1, 0.3, 1.0])[:, None]
        densities = 0.45 / scales * np.exp(-changes / scales) + 0.05 * np.exp(-changes)
        log_steps = resolutions[1:-1] / np.sqrt(gaps[1:]) / np.sqrt(gaps[:-1])
        # On a lattice, a gap is never certain to equal the previous one.
        log_probability = np.log(np.minimum(densities * log_steps, 0.7)).sum(axis=1)
        log_first_two = np.log(resolutions[[0, -1]] / gaps.sum() * gaps.size).sum()
        return float(log_probability.max() + log_first_two + _LATTICE_LOG_PRIOR)


def _assign_bins(groups: Groups) -> NDArray[np.intp]:
    """Return the bin of the base density for each value."""
    value_count = groups.counts.size
    widths = groups.counts * groups.is_tied / _FULL_BIN_COUNT
    widths = widths.clip(min(_MIN_BINS / value_count, 1), 1)
    widths *= min(_MAX_BINS / widths.sum(), 1)
    if widths.min() == 1:
        return np.arange(value_count)
    # Measured from the middle, so that a reflected sample gets reflected bins.
    positions = np.round((widths.cumsum() - widths / 2 - widths.sum() / 2) * 1.0001)
    return np.concatenate(([0], (positions[1:] > positions[:-1]).cumsum()))


def _build_priors(
    groups: Groups, bin_index: NDArray[np.intp], support: Support
) -> BasePriors:
    """Return a prior of order 2 on the integral of the root of the density (Eq. 8).

    With few or full bins there is also one of order 3 on x. Otherwise a normal's tails
    cost so much evidence that overdispersion explains its counts better. Full bins get
    one of order 2 on logit x too, for a power law at an end.
    """
    span = groups.least[-1] - groups.least[0]
    x = (groups.least - groups.least[0]) / span
    centres = np.bincount(bin_index, x) / np.bincount(bin_index)
    counts = np.bincount(bin_index, groups.counts)

    # A pole beside a spike would let the field absorb a point mass.
    is_spike = counts[[0, -1]] > _MAX_POLE_RATIO * counts[[1, -2]] + _FULL_BIN_COUNT

    # A running median of three keeps a point mass from stretching the axis.
    padded = pad_by_reflection(counts)
    if support.periodic:
        padded[0], padded[-1] = counts[-1], counts[0]
    left, right = padded[:-2], padded[2:]
    counts = counts.clip(np.minimum(left, right), np.maximum(left, right))
    if periodic := support.periodic and centres.size > 4:
        centres = np.append(centres, centres[0] + support.length / span)
        counts = np.append(counts, counts[0])

    gaps = centres[1:] - centres[:-1]
    axes = [(2, np.sqrt(gaps * (counts[1:] + counts[:-1])))]
    has_full_bins = counts.sum() > _FULL_BIN_COUNT * counts.size
    if 4 < gaps.size < (_MAX_COARSE_BINS if has_full_bins else _MIN_BINS / 2):
        axes.append((3, gaps))
    if gaps.size > 4 and has_full_bins and not periodic:
        below, above = np.where(is_spike, 1.0, _END_OFFSET * gaps[[0, -1]])
        from_lower = centres - centres[0] + below
        from_upper = centres[-1] - centres + above
        axes.append((2, np.diff(np.log(from_lower / from_upper))))
    orders, rows = zip(*axes, strict=True)
    lengths = np.array(rows)
    steps = 4 * lengths / lengths.sum(axis=1, keepdims=True) + 1e-9
    if not periodic:
        steps = np.concatenate((steps, steps[:, -1:]), axis=1)
    return BasePriors(np.array(orders), steps, periodic)
