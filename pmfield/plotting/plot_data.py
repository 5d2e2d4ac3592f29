"""The numbers behind a plot of a fit: its range, its curve and band, and its stems."""

from typing import Any, NamedTuple

import numpy as np

from pmfield.core.density import Density
from pmfield.core.draws import Draws
from pmfield.core.meshing import compute_padding
from pmfield.data.ties.lattices import Lattice
from pmfield.kernels.compile import Array
from pmfield.kernels.density.likelihood import TINY
from pmfield.univariate.contents import Contents

_POINT_COUNT = 400  # Evenly spaced, besides the knots and the jumps.
_MAX_CORNER_COUNT = 2000
# Up to this many recordable values get a stem each, in place of a curve.
_MAX_LEVEL_COUNT = 30
_MAX_LEVEL_COUNT_OF_COUNTS = 70
_MAX_STEMS_BESIDE_CURVE = 20
_MAX_STEM_COUNT = 300
_MIN_STEM_FRACTION = 0.002  # A shorter stem would be invisible.
_MIN_CURVE_MASS = 0.01  # A curve of less area is omitted, and only the stems are drawn.
# A smaller group has borrowed its shape, which extends beyond its own rows.
_MIN_GROUP_SIZE = 30
_DEFAULT_SIZE = 100  # Sets how far a hazard is drawn, if the rows are not the sample.


class PlotData(NamedTuple):
    """On a `log` axis, a density is that of log x."""

    x: Array
    curves: Array  # (3, points): the estimate and the ends of its band.
    log: bool
    truncation_interval: tuple[float, float]  # The curves are conditional on this.
    typical_height: float  # The curve exceeds it only at a pole or a narrow spike.
    values: Array = np.empty(0)  # The positions of the stems.
    masses: Array = np.empty(0)  # Their probabilities.
    # (2, stems): their credible intervals, if every recordable value has a stem.
    stem_intervals: Array | None = None

    @property
    def is_discrete(self) -> bool:
        return self.stem_intervals is not None

    def scale_heights(self, factor: float) -> PlotData:
        intervals = self.stem_intervals
        return self._replace(
            curves=factor * self.curves,
            typical_height=factor * self.typical_height,
            masses=factor * self.masses,
            stem_intervals=None if intervals is None else factor * intervals,
        )


def compute_plot_data(
    fit: Any,
    kind: str,
    prob: float,
    log: bool,
    limits: tuple[float, float] | Array | None = None,
    levels: bool = True,
) -> PlotData:
    """Evaluate a `Fit` for the `kind` "pdf", "cdf", "sf" or "hazard".

    With `levels`, data that take few values get a stem for each in place of a curve.
    """
    curve, truncation = (
        fit.contents.curve,
        fit.contents.observations.truncation_interval,
    )
    lower, upper = _choose_range(fit.contents, log) if limits is None else limits
    space_points = np.geomspace if log else np.linspace
    x = _add_corners(fit, space_points(lower, upper, _POINT_COUNT), kind)
    stems: dict[str, Any] = {}
    if kind == "pdf":
        curves, stems = _evaluate_density(fit, x, prob, log, levels)
    elif kind == "hazard":
        size = fit.size if fit.contents.has_full_sample else _DEFAULT_SIZE
        x = x[curve.sf(x) > curve.sf(truncation[0]) / (size + 1)]
        curves = np.array([curve.pdf(x) / curve.sf(x), *fit.hazard(x).interval(prob)])
    else:
        curves = _evaluate_survival(fit, x, prob)
        curves = curves if kind == "sf" else 1 - curves[[0, 2, 1]]
    below, above = curve.cdf([lower, upper])
    quantiles = curve.ppf(np.linspace(below, above, 101)[1:-1])
    interior = space_points(lower, upper, 101)[[1, -2]]  # A pole lies at an end.
    heights = np.interp(quantiles.clip(*interior), x, curves[0])
    typical_height = float(np.quantile(heights, 0.97))
    return PlotData(x, curves, log, truncation, typical_height, **stems)


def _add_corners(fit: Any, x: Array, kind: str) -> Array:
    """Add the knots, and a point on each side of every jump of the cdf."""
    jumps, margin = fit.atoms.values, 0.0
    if fit.quantizer is not None and kind in ("cdf", "sf"):
        jumps = np.union1d(jumps, fit.quantizer.quantize(x))
        margin = 2 * fit.quantizer.tolerance + 1e-9 * np.ptp(x)
    corners = np.r_[fit.knots, jumps, np.nextafter(jumps - margin, -np.inf)]
    corners = corners[(corners > x[0]) & (corners < x[-1])]
    return np.union1d(x, corners[:: 1 + corners.size // _MAX_CORNER_COUNT])


def _compute_visible_mass(density: Density, truncation: tuple[float, float]) -> Array:
    return (
        density.mass_between(np.nextafter(truncation[0], -np.inf), truncation[1]) + TINY
    )


def _evaluate_survival(fit: Any, x: Array, prob: float) -> Array:
    start, end = truncation = fit.contents.observations.truncation_interval
    x = x.clip(np.nextafter(start, -np.inf), end)

    def compute_survival(density: Density) -> Array:
        return density.mass_between(x, end) / _compute_visible_mass(density, truncation)

    band = fit.summary(compute_survival).interval(prob)
    return np.array([compute_survival(fit), *band])


def _evaluate_density(
    fit: Any, x: Array, prob: float, log: bool, allow_levels: bool
) -> tuple[Array, dict[str, Any]]:
    """Return the curves, and the fields of `PlotData` that describe the stems."""
    truncation = fit.contents.observations.truncation_interval
    is_truncated = bool(np.isfinite(truncation).any())
    lower, upper = 0.0 if log else x[0], x[-1]
    is_discrete = allow_levels and not (is_truncated or log)
    is_discrete = is_discrete and _has_few_levels(fit.contents, lower, upper)
    (values, masses), curve_fit, factor = fit.atoms, fit, 1.0
    step, origin = fit.contents.tie_model.finest_lattice
    curve_mass = 1 - masses.sum()
    min_mass = _MIN_STEM_FRACTION * curve_mass
    visible_count = np.count_nonzero(
        masses > _MIN_STEM_FRACTION * masses.max(initial=0)
    )
    if is_discrete:
        values = Lattice(step, origin).list_sites(lower, upper)
        values = values[values < upper - step / 9] if fit.periodic else values
        # A site may differ by roundoff from the atom in its cell, so pmf would miss it.
        masses = fit.mass_between(values - step / 2, values + step / 2)
        min_mass = 1e-3 * masses.max(initial=0)
    elif curve_mass < _MIN_CURVE_MASS and ((values >= lower) & (values <= upper)).any():
        factor = 0.0
    elif visible_count > _MAX_STEMS_BESIDE_CURVE:
        # So many heaps would hide the curve, so all but the tallest are merged into it.
        is_tall = masses > max(0.02, 4 * np.sort(masses)[-_MAX_STEMS_BESIDE_CURVE])
        values, masses = values[is_tall], masses[is_tall]
        curve_fit, factor = fit.smooth, 1 - masses.sum()
    shown = np.flatnonzero((values >= lower) & (values <= upper) & (masses > min_mass))
    shown = shown[np.argsort(-masses[shown])[:_MAX_STEM_COUNT]]
    stems = {"values": values[shown], "masses": masses[shown]}
    if is_discrete:
        cells = values[shown] - step / 2, values[shown] + step / 2
        cell_masses = fit.summary(lambda density: density.mass_between(*cells))
        stems["stem_intervals"] = np.array(cell_masses.interval(prob))

    def compute_truncated_pdf(density: Density) -> Array:
        return density.pdf(x) / _compute_visible_mass(density, truncation)

    if is_truncated:
        stems["masses"] /= _compute_visible_mass(fit, truncation)
        band = curve_fit.summary(compute_truncated_pdf).interval(prob)
        curves = np.array([compute_truncated_pdf(curve_fit), *band])
    else:
        curves = np.array([curve_fit.pdf(x), *curve_fit.band(x, prob)])
    return factor * curves * (x if log else 1.0), stems


def _has_few_levels(contents: Contents, lower: float, upper: float) -> bool:
    """Whether the values are levels, not measurements, and few enough for stems."""
    step = contents.tie_model.finest_lattice[0]
    if not (contents.curve.atoms.values.size or np.isclose(step, round(step), atol=0)):
        return False
    is_count = np.isclose(step, 1) and -0.6 < _find_extent(contents)[0] < 1.6
    max_count = _MAX_LEVEL_COUNT_OF_COUNTS if is_count else _MAX_LEVEL_COUNT
    return bool(0 < upper - lower < max_count * step)


def spans_decades(values: Array, counts: Array | None = None) -> bool:
    """Whether a linear axis would crowd most of these values against its left end."""
    if not values.size or values.min() <= 0:
        return False
    lower, median, upper = np.quantile(
        values, [0.02, 0.5, 0.98], weights=counts, method="inverted_cdf"
    )
    return bool(upper > 12 * lower and upper - median > 10 * (median - lower) > 0)


def needs_log_axis(contents: Contents) -> bool:
    """Whether the values span decades, apart from any point mass at 0."""
    (lower, upper, counts, _), curve = contents.observations.rows, contents.curve
    if curve.periodic:
        return False
    if not counts.size:
        return spans_decades(curve.ppf(np.linspace(0.005, 0.995, 100)))
    finite_ends = np.where(np.isfinite([lower, upper]), [lower, upper], [upper, lower])
    values, tie_model = finite_ends.mean(axis=0), contents.tie_model
    if tie_model.weighted_counts.size:
        is_censored = np.isinf(upper - lower)
        values = np.r_[tie_model.values, values[is_censored]]
        counts = np.r_[tie_model.weighted_counts, counts[is_censored]]
    is_used = np.isfinite(values)
    if curve.atoms.mass_at(np.array(0.0)) > 0:
        is_used &= values != 0
    return spans_decades(values[is_used], counts[is_used])


def _find_extent(contents: Contents) -> tuple[float, float]:
    """Return the range of the data or, if there are none, that of the curve."""
    curve, rows = contents.curve, contents.observations.rows
    ends = np.r_[rows.lower, rows.upper, curve.atoms.values]
    is_small = isinstance(contents.posterior, Draws) and contents.size < _MIN_GROUP_SIZE
    if is_small or not (contents.has_full_sample and rows.counts.size):
        ends = np.r_[ends, curve.ppf([0.002, 0.998])]
    ends = ends[np.isfinite(ends)]
    if not ends.size:
        ends = curve.ppf([0.001, 0.999])
    elif not np.ptp(ends):
        ends = curve.ppf([0.001, 0.999]) + np.array([-1, 1])
    return float(ends.min()), float(ends.max())


def _choose_range(contents: Contents, log: bool) -> tuple[float, float]:
    """Cover nearly all of the mass, without far tails or what truncation hides."""
    density, extent = contents.curve, _find_extent(contents)
    if density.periodic:
        return density.support()
    atom_values, atom_masses = density.atoms
    if 0 < atom_masses.sum() < 0.999:  # A large atom must not hide the curve.
        density = Density(density.knots, density.logs, density.tails)
    truncation = contents.observations.truncation_interval
    below, above = density.cdf(truncation)
    levels = below + (above - below) * np.array([0.0005, 0.1, 0.9, 0.9995])
    lower, first_decile, last_decile, upper = density.ppf(levels)
    if log:
        ends = np.r_[contents.observations.rows.upper, atom_values]
        least = ends[ends > 0].min(initial=upper) if contents.observations.size else 0.0
        lower = max(lower, least / 3 or upper / 1e6)
        return float(lower), float(min(upper, 3 * extent[1]))
    padding = compute_padding(contents.size) * (extent[1] - extent[0])
    max_tail_length = 3 * (last_decile - first_decile) or np.inf
    lower = max(lower, first_decile - max_tail_length, extent[0] - padding)
    upper = min(upper, last_decile + max_tail_length, extent[1] + padding)
    required = np.r_[first_decile, atom_values[atom_masses > 0.005]]
    lower, upper = min(lower, required.min()), max(upper, required.max())
    # Extend to the ends of the data, and then to the bounds, where those are near.
    for start, end in (extent, np.clip(density.support(), *truncation)):
        max_extension = 0.25 * (upper - lower) or np.inf
        lower = start if 0 < lower - start < max_extension else lower
        upper = end if 0 < end - upper < max_extension else upper
    return float(lower), float(upper)
