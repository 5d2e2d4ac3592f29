"""Open a fit of format 1, which pmfield 0.1.0 wrote.

That release fitted a mass at each knot, and then interpolated a curve. A curve that
agrees with those masses is kept. Any other was wrong, so its data are fitted again.
The constants here are those of that release.
"""

import math
from functools import partial
from typing import Any

import numpy as np

from pmfield.core.density import Density
from pmfield.core.grid import Grid
from pmfield.core.likelihood import build_quadrature
from pmfield.data.observations import Observations, Rows, TieModel
from pmfield.data.support import Support
from pmfield.inference.solver import Model
from pmfield.io.posterior_record import get_format_3_score_factor
from pmfield.io.storage import Record
from pmfield.kernels.compile import Array
from pmfield.kernels.density.curve import compute_piece_masses
from pmfield.kernels.density.quadrature import normalise
from pmfield.kernels.field.prior import Prior
from pmfield.univariate.catalogue import Settings
from pmfield.univariate.components import Component, Components, stack_components
from pmfield.univariate.contents import Contents
from pmfield.univariate.inference import (
    create_solver,
    infer_posterior,
    rebuild_likelihood,
)
from pmfield.univariate.posterior import FieldPosterior


def migrate(record: Record) -> Contents:
    """Convert the flat record of format 1."""
    lower, upper = record["bounds"].tolist()
    support = Support(lower, upper, bool(record["periodic"]))
    grid = Grid.through(record["knots"][: record["counts"].size], support)
    observations, settings = _decode_observations(record), _decode_settings(record)
    models, log_masses = _decode_models(record, grid), _average_log_masses(record)
    unit, extent = record["scale"], tuple(record["extent"].tolist())
    counts = None if record["row_counts"].size else record["counts"]
    posterior = FieldPosterior(
        grid,
        unit,
        extent,
        (unit, unit),
        observations.size,
        create_solver(rebuild_likelihood(observations, grid, unit, counts)),
        _decode_components(record, grid, models),
        _compute_log_constant(record, grid, log_masses),
        band_score_factor=get_format_3_score_factor(settings, observations.size, False),
    )
    curve = _build_curve(grid, log_masses, extent, record["size"])
    if not all(
        _has_fitted_masses(candidate, grid, log_masses, observations)
        for candidate in (curve, posterior.curve)
    ):
        log_reference: Any = None
        if settings.has_reference:
            log_reference = partial(np.interp, xp=grid.centers, fp=models[0].log_base)
        posterior = infer_posterior(observations, support, settings, log_reference)
        curve = posterior.curve
    return Contents(
        curve,
        posterior,
        observations,
        settings,
        observations.size,
        record["step"],
        _decode_notes(record),
        _decode_tie_model(record["step"], observations.measured),
    )


def _decode_observations(record: Record) -> Observations:
    """Format 1 had one table of rows, and a nonzero constant if some were intervals."""
    rows, truncations = Rows(*record["observed"]), Rows(*record["windows"])
    widths = rows.upper - rows.lower
    are_runs = widths.size > 1000 and (rows.lower[1:] > rows.upper[:-1]).all()
    is_interval = np.isinf(widths) | ((widths > 0) & (record["constant"] != 0))
    is_exact = ((widths == 0) | are_runs) & (rows.noise == 0) & ~is_interval
    is_measured = ~is_exact & ~is_interval
    exact, measured, intervals = map(rows.take, (is_exact, is_measured, is_interval))
    return Observations(exact, measured, intervals, truncations)


def _decode_settings(record: Record) -> Settings:
    return Settings(
        order=int(record["orders"][0]) if record["orders"].size == 1 else None,
        ell=None if math.isnan(record["ell"]) else record["ell"],
        warp=None if record["warp"] == "none" else record["warp"],
        resolution=record["resolution"],
        has_reference=bool(record["has_reference"]),
    )


def _decode_notes(record: Record) -> tuple[str, ...]:
    notes = []
    if record["step"]:
        notes.append(f"The values are rounded to a step of {record['step']:.6g}.")
    if record["heaps"]:
        notes.append(f"{record['heaps']} heaps were read as coarser rounding.")
    if record["repeats"] > 1.2:
        notes.append(
            "Duplicates count in full, but distinct values set the smoothness."
        )
    return tuple(notes)


def _decode_tie_model(step: float, rows: Rows) -> TieModel:
    starts = rows.lower[np.isclose(rows.upper - rows.lower, step, atol=0)]
    if not starts.size:
        return TieModel()
    return TieModel(finest_lattice=np.array([step, starts[0] + step / 2]))


def _decode_models(record: Record, grid: Grid) -> list[Model]:
    models = []
    for k, name in enumerate(record["model_name"].tolist()):
        steps, extra_variance = record["model_cells"][k]
        anchor = float(record["site"]), *record["model_anchors"][k].tolist()
        order, parameter_count = int(record["model_order"][k]), record["model_moves"][k]
        used = slice(parameter_count)
        model = Model(
            name,
            Prior(order, grid.periodic, steps, extra_variance, *anchor),
            _convert_masses(record["model_log_base"][k], grid, record["scale"]),
            record["model_unit"][k],
            name == "the reference",
            record["model_scores"][k, used],
            record["model_precision"][k, used, used].copy(),
        )
        models.append(model)
    return models


def _decode_components(record: Record, grid: Grid, models: list[Model]) -> Components:
    log_priors = record["log_weight"] - record["log_likelihood"] + record["occam"]
    return stack_components(
        Component(
            models[model_index],
            float(record["level"][k]),
            float(log_priors[k]),
            float(record["log_likelihood"][k]),
            float(record["occam"][k]),
            _convert_masses(record["log_masses"][k], grid, record["scale"]),
        )
        for k, model_index in enumerate(record["component_model"])
    )


def _compute_widths(grid: Grid) -> Array:
    """Return the widths of the trapezoid rule, which omits the grid's margins."""
    widths = grid.widths.copy()
    widths[[0, -1]] -= grid.margins
    return widths


def _convert_masses(log_masses: Array, grid: Grid, unit: float) -> Array:
    """Return the normalised log density per `unit` at the knots."""
    log_density = log_masses - np.log(_compute_widths(grid) / unit)
    normalise(build_quadrature(grid, unit), log_density)
    return log_density


def _average_log_masses(record: Record) -> Array:
    weights = np.exp(record["log_weight"] - record["log_weight"].max())
    log_masses, weights = record["log_masses"][weights > 1e-3], weights[weights > 1e-3]
    peaks = log_masses.max(axis=0)
    ratios = np.exp(np.maximum(log_masses - peaks, -60))
    return peaks + np.log(weights @ ratios / weights.sum())


def _compute_log_constant(record: Record, grid: Grid, log_masses: Array) -> float:
    """That evidence omitted the models' prior factors, and corrected the quadrature."""
    knots, logs = grid.build_curve(log_masses - np.log(_compute_widths(grid)))
    log_area = compute_piece_masses(knots, logs, np.zeros(2))[1] - np.logaddexp.reduce(
        log_masses
    )
    log_weights = record["log_weight"]
    log_factors = record["model_log_tilt"][record["component_model"]]
    log_ratio = np.logaddexp.reduce(log_weights - log_factors) - np.logaddexp.reduce(
        log_weights
    )
    return log_ratio - record["counts"].sum() * log_area + record["log_scale"]


def _build_curve(
    grid: Grid, log_masses: Array, extent: tuple[float, float], size: float
) -> Density:
    """That curve decreases beyond the data, and stays above a power law there."""
    knots, logs = grid.build_curve(log_masses - np.log(_compute_widths(grid)))
    tails, data_range = np.zeros(2), extent[1] - extent[0]
    is_inside = (grid.centers >= extent[0]) & (grid.centers <= extent[1])
    log_height = np.logaddexp.reduce(log_masses[is_inside]) - np.log(
        100 * max(size, 1.0)
    )
    log_height -= np.log(data_range)
    for side in np.flatnonzero(grid.tails):
        direction = 2 * side - 1
        distances = direction * (knots[::direction] - extent[side])
        outward_logs = logs[::direction]  # A view, through which `logs` is changed.
        first = min(int(np.searchsorted(distances, 0.0)), distances.size - 2)
        floor = log_height - 12 * np.log1p(np.abs(distances[first:]) / data_range)
        ramp = 0.01 * np.arange(distances.size - first)
        raised = np.logaddexp(outward_logs[first:], floor)
        outward_logs[first:] = np.minimum.accumulate(raised + ramp) - ramp
        last_drop = max(outward_logs[-2] - outward_logs[-1], 1.0)
        tails[side] = 12 * (distances[-1] - distances[-2]) / last_drop
    return Density(knots, logs, tails, grid.periodic)


def _has_fitted_masses(
    curve: Density, grid: Grid, log_masses: Array, observations: Observations
) -> bool:
    """Whether the curve's cdf is that of the masses, to half its standard error."""
    x, heights = grid.build_curve(np.exp(log_masses) / _compute_widths(grid))
    expected = np.r_[0, np.cumsum(np.diff(x) * (heights[1:] + heights[:-1]))]
    expected /= expected[-1]
    size, (lower, upper) = observations.size, observations.identified
    tolerances = np.sqrt(expected * (1 - expected) / size) / 2 + 1 / size
    is_close = abs(curve.cdf(x) - expected) <= tolerances
    return bool(is_close[(x >= lower) & (x <= upper)].all())
