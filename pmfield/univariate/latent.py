"""Prepare rows with latent values for a fit, and describe what limits that fit."""

import math
from typing import Any

import numpy as np

from pmfield.core.density import Density
from pmfield.core.grid import Grid
from pmfield.core.latent_likelihood import merge_rows
from pmfield.core.meshing import choose_centers
from pmfield.data import likelihood_kinds as kinds
from pmfield.data.latent_rows import LatentRows
from pmfield.data.observations import Observations, Rows, concatenate_rows
from pmfield.data.selection import (
    Selection,
    allow_for_injection_errors,
    average_selection,
    resolve_dependence,
    tabulate_selection,
)
from pmfield.data.support import Support
from pmfield.kernels.compile import Array
from pmfield.validation import as_floats

# In standard errors. A row that is further from a value is evidence against it.
_COMPATIBLE_DISTANCE = 4.0
# Of a standard error, in spreads of the estimates. Vaguer rows do not stretch the grid.
_MAX_RELATIVE_ERROR = 3.0
# A value is identified if a population concentrated there would give this many rows.
_MIN_DETECTION_COUNT = 5.0
# With fewer rows, the evidence for a point mass reflects mostly the curves' priors.
_MIN_SIZE_FOR_DEFAULT_NULL = 20
_BOUND_ERROR_FACTOR = 1 / 300  # It adds about 15 cells at a bound.
_MIN_SAMPLES_PER_CELL = 4.0  # Of a typical object, at the peak of its posterior.
_MIN_FINENESS = 0.2  # Of a grid, relative to the default.
_MIN_EFFECTIVE_SAMPLES = 10.0  # With fewer, the log of an average is visibly too low.


def choose_null(
    null: Any, latent: LatentRows, support: Support, has_default: bool
) -> float | None:
    """Check `null`. With `has_default`, "auto" is 0 if some normal row allows it."""
    if isinstance(null, str) and null == "auto":
        if not (has_default and isinstance(latent.likelihoods.kind, kinds.Normal)):
            return None
        estimates, _, counts, errors = latent.approximate_rows()
        is_possible = (np.abs(estimates) < _COMPATIBLE_DISTANCE * errors).any()
        is_possible &= counts.sum() >= _MIN_SIZE_FOR_DEFAULT_NULL
        return 0.0 if is_possible and support.lower <= 0 <= support.upper else None
    if null is None:
        return None
    value = as_floats(null, "null")
    if value.ndim or not (
        np.isfinite(value) and support.lower <= value <= support.upper
    ):
        raise ValueError(
            f'null must be "auto", None or a number in [{support.lower:g}, '
            f"{support.upper:g}], not {null!r}."
        )
    return float(value)


def build_latent_observations(
    latent: LatentRows, support: Support
) -> tuple[Observations, LatentRows]:
    """Return the rows' normal approximations, and `latent` with a tabulated selection.

    The approximations choose the grid and centre the priors. They are truncated to the
    range that detection can see.
    """
    observations = Observations(measured=latent.approximate_rows())
    if latent.selection is None:
        return observations, latent
    knots, _ = choose_centers(limit_errors(observations, support), support)
    selection = tabulate_selection(latent.selection, knots)
    selection = _choose_dependence(latent._replace(selection=selection), knots, support)
    selection = allow_for_injection_errors(selection)
    lower, upper = _find_detectable_range(selection, observations.measured, knots)
    if math.isfinite(lower) or math.isfinite(upper):
        limits = Rows(*np.array([[lower], [upper], [observations.size], [0.0]]))
        observations = observations._replace(truncations=limits)
    return observations, latent._replace(selection=selection)


def limit_errors(observations: Observations, support: Support) -> Observations:
    """Move the estimates into the support, and nearly flat rows in among the others."""
    estimates, _, counts, errors = observations.measured
    estimates = estimates.clip(support.lower, support.upper)
    lower, center, upper = np.quantile(estimates, [0.16, 0.5, 0.84])
    limit = _MAX_RELATIVE_ERROR * max((upper - lower) / 2, np.median(errors))
    deviations = estimates - center
    is_vague = (errors > limit) & (np.abs(deviations) < _COMPATIBLE_DISTANCE * errors)
    estimates = np.where(is_vague, center + deviations * (limit / errors), estimates)
    rows = Rows(estimates, estimates, counts, np.where(is_vague, limit, errors))
    return observations._replace(measured=rows)


def refine_at_bounds(observations: Observations, support: Support) -> Observations:
    """Narrow the rows that lie on a bound, so that the grid can hold a pole there."""
    rows = observations.measured
    factors = np.where(np.isin(rows.lower, support[:2]), _BOUND_ERROR_FACTOR, 1.0)
    return observations._replace(measured=rows._replace(noise=rows.noise * factors))


def extend_to_detection_limits(observations: Observations) -> Observations:
    """Add a weightless row at each limit that rows reach, to refine the grid there.

    Likelihood and detection both fall steeply towards a limit, and their ratio matters.
    """
    estimates, _, counts, errors = rows = observations.measured
    limits = np.array(observations.truncation_interval)
    radii = _COMPATIBLE_DISTANCE * errors
    limits = limits[
        (limits > np.min(estimates - radii)) & (limits < np.max(estimates + radii))
    ]
    nearest = np.abs(estimates - limits[:, None]).argmin(axis=1)
    added = Rows(
        limits, limits, np.full(limits.size, 1e-6 * counts.min()), errors[nearest]
    )
    return observations._replace(measured=concatenate_rows(rows, added))


def _choose_dependence(latent: LatentRows, knots: Array, support: Support) -> Selection:
    assert latent.selection
    kind, counts, _ = merge_rows(latent.select_used(), Grid.through(knots, support))
    return resolve_dependence(latent.selection, kind, counts, knots)


def undo_selection(selection: Selection, rows: Rows) -> Rows:
    """Reweight the rows to resemble the population, on which priors are centred."""
    counts = rows.counts * _compute_inverse_probabilities(selection, rows)
    return rows._replace(counts=counts * (rows.counts.sum() / counts.sum()))


def _compute_inverse_probabilities(selection: Selection, rows: Rows) -> Array:
    """Return 1 / P(detected) at each raw estimate, with the largest 5% capped."""
    assert isinstance(selection.probability, kinds.Table)
    points, (values,) = selection.probability
    probabilities = np.interp(rows.lower, points, values)
    positive = probabilities[probabilities > 0]
    return 1 / probabilities.clip(np.quantile(positive, 0.05) if positive.size else 1.0)


def _find_detectable_range(
    selection: Selection, rows: Rows, knots: Array
) -> tuple[float, float]:
    positions = np.arange(8 * knots.size - 7) / 8
    edges = np.unique(np.interp(positions, np.arange(knots.size), knots))
    probabilities = average_selection(selection, edges, None)[:-1]
    if not probabilities.any():
        raise ValueError(f"selection is 0 from {edges[0]:g} to {edges[-1]:g}.")
    # The harmonic mean over the rows estimates the fraction that is detected.
    weights = _compute_inverse_probabilities(selection, rows)
    detected_fraction = 1 / np.average(weights, weights=rows.counts)
    ratio = min(_MIN_DETECTION_COUNT / rows.counts.sum(), 0.2)
    is_seen = probabilities > ratio * detected_fraction
    first, last = np.flatnonzero(is_seen)[[0, -1]]
    return (
        -math.inf if is_seen[0] else float(edges[first]),
        math.inf if is_seen[-1] else float(edges[last + 1]),
    )


def compute_supported_fineness(latent: LatentRows, knots: Array) -> float:
    """Return the factor on the number of `knots` that posterior samples can support."""
    kind = latent.select_used().likelihoods.kind
    if not isinstance(kind, kinds.Samples):
        return 1.0
    estimates, errors = kind.estimate_values()
    spans = np.diff(knots)[np.searchsorted(knots[1:-1], estimates)]
    sizes = kind.count_effective_samples(np.ones(1))
    counts = sizes * spans / (math.sqrt(2 * math.pi) * errors)
    return float(np.clip(np.median(counts) / _MIN_SAMPLES_PER_CELL, _MIN_FINENESS, 1))


def estimate_monte_carlo_error(latent: LatentRows, curve: Density) -> float:
    """Return the sd that finite samples and injections give the log likelihood."""
    likelihoods, counts, selection, _ = latent.select_used()
    variance = 0.0
    if isinstance(kind := likelihoods.kind, kinds.Samples):
        sizes = kind.count_effective_samples(curve.pdf(kind.values))
        variance += float(counts**2 @ (1 / sizes - 1 / kind.sizes))
    if selection and (injections := selection.injections):
        (size,) = injections.count_effective_samples(curve.pdf(injections.values))
        variance += counts.sum() ** 2 / size
    return math.sqrt(max(variance, 0.0))


def describe_latent_fit(latent: LatentRows, curve: Density) -> tuple[str, ...]:
    """Return notes on the point mass, and on the Monte Carlo error."""
    likelihoods, counts, selection, null = latent.select_used()
    notes = [f"A point mass at {null:g} holds {m:.0%}." for m in curve.atoms.masses]
    if selection:
        basis = "measured data" if selection.depends_on == "data" else "true value"
        notes.append(f"Detection is taken to depend on each row's {basis}.")
    if error := estimate_monte_carlo_error(latent, curve):
        notes.append(f"The Monte Carlo error of the log likelihood is {error:.2g}.")
    if isinstance(kind := likelihoods.kind, kinds.Samples):
        sizes = kind.count_effective_samples(curve.pdf(kind.values))
        if count := np.count_nonzero(sizes < _MIN_EFFECTIVE_SAMPLES):
            notes.append(
                f"{count} of {sizes.size} objects have fewer than "
                f"{_MIN_EFFECTIVE_SAMPLES:g} effective samples under this population. "
                "Too few make it look wider than it is."
            )
    if selection and (injections := selection.injections):
        (size,) = injections.count_effective_samples(curve.pdf(injections.values))
        if size < 4 * counts.sum():  # Farr's condition.
            notes.append(
                f"There are {size:.0f} effective injections, which is under 4 for "
                "each row. The intervals leave out their Monte Carlo error."
            )
    return tuple(notes)
