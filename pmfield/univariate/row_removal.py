"""Reduce a fit to its estimate and its draws, so that it holds no row of the data.

Rows also appear as knots, rare atoms, rounding cells and the ends of ranges. The result
is built field by field, so that a new field of `Contents` is left out by default.
"""

import math
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from pmfield.core.atoms import Atoms, find_nearest
from pmfield.core.density import Density
from pmfield.core.draws import Draws
from pmfield.core.grid import Grid
from pmfield.core.quantizer import Quantizer
from pmfield.data.observations import Observations, TieModel
from pmfield.kernels.compile import Array
from pmfield.univariate.contents import Contents, Digest

MIN_SHARING_ROWS = 5  # A value is kept only if this many rows have it.
MIN_SIZE = 10  # The estimate of a smaller sample would determine its rows.
# Lattices are offset by this irrational fraction of a step, to avoid round values.
_LATTICE_OFFSET = 1 / math.pi
_ROWS_PER_BIN, _MAX_BIN_COUNT = 10, 50
_MIN_AREA = 1e-9  # Keeps the log finite if the atoms have all the probability.


def remove_rows(
    contents: Contents, draws: Draws, identified: tuple[float, float], digest: Digest
) -> Contents:
    """Return contents whose posterior is `draws`, which are not yet rounded."""
    curve, grid = contents.curve, draws.grid
    is_common = _count_rows(contents, curve.atoms.values) >= MIN_SHARING_ROWS
    atoms = Atoms(curve.atoms.values[is_common], curve.atoms.masses[is_common])
    rare_masses = curve.atoms.masses * ~is_common
    area = max(1 - curve.atoms.masses.sum(), _MIN_AREA)
    curve = move_knots(curve)
    (added,) = _spread_atoms(contents, rare_masses[None], curve.knots)
    if not grid.is_uniform:  # Equal cells depend on the bounds alone.
        grid = Grid.through(_snap_knots(grid.centers, grid.support[:2]), grid.support)
    positions = draws.grid.compute_fractional_index(grid.centers)
    logs = draws.grid.interpolate(draws.logs, positions)
    masses = draws.atoms.masses.reshape(len(draws), -1)
    # Rare atoms are spread along the estimate's curve in every draw. Scaling each
    # draw's own curve would give their mass the uncertainty of that curve.
    with np.errstate(divide="ignore"):
        logs = np.logaddexp(
            logs + np.log(draws.areas.clip(_MIN_AREA))[:, None],
            curve.logpdf(grid.centers)
            + np.log(_spread_atoms(contents, masses * ~is_common, grid.centers)),
        )
    curve_logs, masses = curve.logs + np.log(area + added), masses[:, is_common]
    curve = Density(curve.knots, curve_logs, curve.tails, curve.periodic, atoms)
    draws = Draws(grid, logs, draws.ell, draws.interpolate, Atoms(atoms.values, masses))

    step, origin = contents.tie_model.finest_lattice
    tie_model = TieModel(
        finest_lattice=np.array([step, origin % step if step else 0.0]),
        identified=_coarsen_range(contents, np.array(identified)),
    )
    return Contents(
        curve,
        _normalize(draws),
        Observations(),
        contents.settings,
        contents.size,
        contents.step,
        ("It was saved without its rows.",),  # Other notes may quote values.
        tie_model,
        contents.name,
        quantizer=contents.quantizer
        and remove_rare_cells(contents, contents.quantizer),
        has_full_sample=contents.has_full_sample,
        is_extrapolated=contents.is_extrapolated,
        digest=digest,
    )


def require_size(size: float) -> None:
    if size < MIN_SIZE:
        raise ValueError(
            f"include_rows=False needs a size of {MIN_SIZE} or more, not {size:.3g}: "
            "the estimate of a smaller sample reveals its rows."
        )


def snap(x: ArrayLike, max_step: ArrayLike) -> Array:
    """Round to a lattice whose step is the largest power of 2 within `max_step`."""
    step = np.exp2(np.floor(np.log2(max_step)))
    return step * (
        np.round(np.asarray(x, float) / step - _LATTICE_OFFSET) + _LATTICE_OFFSET
    )


def move_knots(density: Density) -> Density:
    """Return nearly the same curve, on knots that are not computed from single rows."""
    unique, inverse, counts = np.unique(
        density.knots, return_inverse=True, return_counts=True
    )
    knots = _snap_knots(unique, density.support())[inverse]
    # A repeated knot is a jump, whose two heights are kept.
    logs = np.where(
        counts[inverse] > 1, density.logs, np.interp(knots, density.knots, density.logs)
    )
    tails = [scale and float(snap(scale, scale / 8)) for scale in density.tails]
    return Density(knots, logs, tails, density.periodic)


def _snap_knots(knots: Array, bounds: ArrayLike) -> Array:
    """Move each increasing knot by up to an eighth of its nearer gap. Bounds stay."""
    distances = np.abs(knots[:, None] - np.asarray(bounds)).min(axis=1)
    gaps = np.diff(knots, prepend=-np.inf, append=np.inf)
    nearest = np.min([gaps[:-1], gaps[1:], distances], axis=0)
    return np.where(
        nearest > 0, snap(knots, np.where(nearest > 0, nearest, 1) / 4), knots
    )


def _normalize(draws: Draws) -> Draws:
    _, logs = draws.grid.build_curve(draws.logs, draws.interpolate)
    normalized = np.array([density.logs for density in draws])
    return replace(draws, logs=draws.logs + (normalized - logs).max(axis=1)[:, None])


def _count_rows(contents: Contents, values: Array) -> Array:
    """Return how many rows record each value, or else the expected number."""
    ties = contents.tie_model
    if not ties.values.size:
        return contents.size * contents.curve.atoms.mass_at(values)
    index, is_recorded = find_nearest(ties.values, values)
    return (ties.weighted_counts * (ties.is_single_value > 0))[index] * is_recorded


def _spread_atoms(contents: Contents, masses: Array, x: Array) -> Array:
    """Return the atoms' binned density at `x`, relative to the curve's density.

    `masses` has the shape (distributions, atoms), and the result (distributions, x).
    """
    curve = contents.curve
    smooth = Density(curve.knots, curve.logs, curve.tails, curve.periodic)
    count = int(np.clip(contents.size / _ROWS_PER_BIN, 1, _MAX_BIN_COUNT))
    bins = (smooth.cdf(curve.atoms.values) * count).astype(int).clip(max=count - 1)
    centers = smooth.ppf((np.arange(count) + 0.5) / count)
    x = contents.posterior.grid.support.wrap(x)
    kernels = np.array([np.interp(x, centers, row) for row in np.eye(count)])
    return count * masses @ kernels[bins]


def remove_rare_cells(contents: Contents, quantizer: Quantizer) -> Quantizer:
    """Return `quantizer` without the values that few rows of `contents` share."""
    is_common = _count_rows(contents, quantizer.values) >= MIN_SHARING_ROWS
    values, step = quantizer.values[is_common], quantizer.step
    lower, upper = quantizer.lower[is_common], quantizer.upper[is_common]
    # An edge may lie halfway to a rare value, unless it is shared with a common one.
    is_shared = np.zeros(values.size + 1, bool)
    is_shared[1:-1] = np.isclose(upper[:-1], lower[1:], rtol=1e-12, atol=0)
    with np.errstate(divide="ignore"):
        radii = np.exp2(np.floor(np.log2([values - lower, upper - values])))
    radii = np.full_like(radii, step / 2) if step else radii
    quantizer = replace(
        quantizer,
        values=values,
        lower=np.where(is_shared[:-1], lower, values - radii[0]),
        upper=np.where(is_shared[1:], upper, values + radii[1]),
        origin=quantizer.origin % step if step else 0.0,
    )
    if step or not contents.curve.periodic:
        return quantizer
    first_edge = quantizer.find_lower_edge(np.array(quantizer.minimum))
    last_edge = quantizer.upper.max(initial=-np.inf) - np.ptp(contents.curve.support())
    return replace(quantizer, wrap_point=float(max(first_edge, last_edge)))


def _coarsen_range(contents: Contents, ends: Array) -> Array:
    """Round each end, unless it is a bound or a limit that several rows share."""
    observations, curve = contents.observations, contents.curve
    counts = sum(
        rows.counts @ ((rows.lower[:, None] == ends) | (rows.upper[:, None] == ends))
        for rows in (observations.intervals, observations.truncations)
    )
    is_kept = (counts >= MIN_SHARING_ROWS) | (ends == curve.support())
    smooth = Density(curve.knots, curve.logs, curve.tails, curve.periodic)
    return np.where(is_kept, ends, snap(ends, np.ptp(smooth.interval(0.5)) / 10))
