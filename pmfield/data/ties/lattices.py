"""Detect the evenly spaced values that rounding produces.

No decimal step is preferred, so the result is the same in any unit.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pmfield.kernels.compile import Array
from pmfield.kernels.data.lattices import SITE_TOLERANCE, find_sublattice, fit_lattice

_MAX_HEAP_LATTICES = 4
MAX_HEAP_SITES = 20_000  # Each is an atom of the result.
_MAX_FREQUENCY_PRODUCTS = 1e5  # Limits the time spent on a converted lattice.


class Lattice(NamedTuple):
    """The sites origin + k step. Each stands for the cell within half a step of it."""

    step: float
    origin: float

    def find_index(self, x: Array) -> Array:
        """Return the k of the nearest site."""
        return np.rint((x - self.origin) / self.step)

    def contains(self, x: Array, tolerance: float) -> NDArray[np.bool_]:
        return np.abs(x - self.origin - self.find_index(x) * self.step) <= tolerance

    def list_sites(self, low: float, high: float) -> Array:
        """Return the sites whose cells overlap [low, high]."""
        margin = 1e-6 * self.step
        first, last = self.find_index(np.array([low - margin, high + margin]))
        return self.origin + self.step * np.arange(first, last + 1)


def find_common_lattice(values: Array, outlier_fraction: float = 0.0) -> Lattice | None:
    """Return the coarsest lattice that holds increasing `values`, or None.

    Up to `outlier_fraction` of the values may be off its sites.
    """
    if values.size < 3:
        return None
    gaps = values[1:] - values[:-1]
    gaps.sort()
    # An outlier spoils the gap on each side.
    step, origin = fit_lattice(values, gaps, 2 * outlier_fraction)
    return Lattice(step, origin) if step else None


def find_heap_range(values: Array, counts: Array, step: float) -> tuple[float, float]:
    """Return the range of `values`, or its central 98% if it has too many sites."""
    if values[-1] - values[0] < MAX_HEAP_SITES * step:
        return values[0], values[-1]
    low, high = np.quantile(values, [0.01, 0.99], weights=counts, method="inverted_cdf")
    return low, high


def compute_site_tolerance(lattice: Lattice, finest: Lattice | None) -> float:
    """Return how far from a site a value may be, after rounding again to `finest`."""
    if finest is None:
        return 1e-4 * lattice.step
    return min(0.55 * finest.step, 1.5 * SITE_TOLERANCE * lattice.step)


def find_heap_lattices(
    values: Array, counts: Array, finest: Lattice | None
) -> tuple[Lattice, ...]:
    """Propose lattices whose sites hold more than their share of the counts."""
    # The two largest counts may be point masses, which are no evidence of a lattice.
    counts = np.minimum(counts, np.partition(counts, -3)[-3])
    # Fewer than three heaps across the data cannot be told from the density's shape.
    ranks = (counts.cumsum() - counts / 2) / counts.sum()
    low, high = np.interp([0.05, 0.95], ranks, values)
    max_step = (high - low) / 3.1

    lattice = _find_lattice_of_modes(values, counts, finest)
    lattices = [lattice] if lattice and lattice.step < max_step else []
    parents = [finest, *lattices] if finest else [*lattices]
    while parents and len(lattices) < _MAX_HEAP_LATTICES:
        parent = parents.pop(0)
        on_site = parent.contains(values, compute_site_tolerance(parent, finest))
        child = _find_sublattice(parent, values[on_site], counts[on_site], max_step)
        if child and all(abs(child.step / other.step - 1) > 1e-3 for other in lattices):
            lattices.append(child)
            parents.append(child)
    return tuple(each for each in lattices if finest or not _is_crowded(each, values))


def _is_crowded(lattice: Lattice, values: Array) -> bool:
    """Return whether most `values` on a site share it, as tiny ones do at 0."""
    is_on_site = lattice.contains(values, compute_site_tolerance(lattice, None))
    sites = lattice.find_index(values[is_on_site])
    return bool(np.count_nonzero(np.diff(sites) == 0) > sites.size / 2)


def _find_lattice_of_modes(
    values: Array, counts: Array, finest: Lattice | None
) -> Lattice | None:
    """Return a lattice, of any step, that holds the 30 or the 6 commonest values."""
    descending_counts = np.sort(counts)[::-1]
    for mode_count in (30, 6):
        modes = values[counts > max(1, 0.999 * descending_counts[:mode_count][-1])]
        lattice = find_common_lattice(modes, 0.1) if modes.size > 3 else None
        if lattice is None or (finest and lattice.step <= 1.5 * finest.step):
            continue
        if finest is None:
            return lattice
        multiple = lattice.step / finest.step
        is_sublattice = (
            abs(multiple - round(multiple)) < 1e-3
            and lattice.contains(modes, 1e-3 * lattice.step).mean() > 0.8
        )
        return lattice if is_sublattice else _refine_lattice(lattice, values, counts)
    return None


def _refine_lattice(lattice: Lattice, values: Array, counts: Array) -> Lattice:
    """Fit step and origin by least squares, to tied values ever further out."""
    for max_index in (5, 20, 80, np.inf):
        index = lattice.find_index(values)
        is_used = lattice.contains(values, 0.11 * lattice.step)
        is_used &= (abs(index) < max_index) & (counts > 1)
        if np.unique(index[is_used]).size > 2:
            offsets = values[is_used] - lattice.origin
            step, shift = np.polyfit(index[is_used], offsets, 1, w=counts[is_used])
            lattice = Lattice(float(step), lattice.origin + float(shift))
    return lattice


def _find_sublattice(
    parent: Lattice, values: Array, counts: Array, max_step: float
) -> Lattice | None:
    """Return every k-th site of `parent`, for the best-supported k and phase."""
    if values.size < 5:
        return None
    indices = parent.find_index(values)
    k, phase = find_sublattice(indices, counts, max_step / parent.step)
    return Lattice(k * parent.step, parent.origin + phase * parent.step) if k else None


def find_converted_lattice(
    values: Array, finest: Lattice
) -> tuple[Lattice, float] | None:
    """Return a lattice whose sites were rounded again to `finest`, and its log prior.

    An example is whole inches that were converted to whole centimetres. The step is
    the peak of the periodogram of the values.
    """
    x = (values - values[0]) / finest.step
    min_gap = (x[1:] - x[:-1]).min()
    if min_gap < 1.5 or x.size < 6:
        return None
    low, high = 1 / (min_gap + 1), 1 / max(min_gap - 1, min_gap / 1.5, 2)
    frequency_count = int(16 * x[-1] * (high - low)) + 2
    if frequency_count * x.size > _MAX_FREQUENCY_PRODUCTS:
        return None
    frequencies = np.linspace(low, high, frequency_count)
    spectrum = np.exp(2j * np.pi * np.outer(frequencies, x)).mean(axis=1)
    peak = np.abs(spectrum).argmax()
    index = np.round(x * frequencies[peak] - np.angle(spectrum[peak]) / (2 * np.pi))
    step, origin = np.polyfit(index, x, 1)
    # The second rounding moves each value by at most half a step of `finest`.
    if np.ptp(x - step * index) > 1.2 or not np.diff(index).all():
        return None
    lattice = Lattice(step * finest.step, values[0] + origin * finest.step)
    return lattice, -math.log(frequency_count) - 3
