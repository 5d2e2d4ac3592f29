"""Operations on all the `Draws` of a posterior at once, with no `Density` for each."""

from dataclasses import replace

import numpy as np

from pmfield.core.atoms import Atoms
from pmfield.core.density import Density
from pmfield.core.draws import Draws
from pmfield.core.grid import Grid
from pmfield.kernels.compile import Array
from pmfield.kernels.density.batches import (
    evaluate_cdfs,
    integrate_curves,
    integrate_linear_functions,
)
from pmfield.kernels.density.curve import TAIL_POWER, build_quadrature_rule
from pmfield.kernels.density.likelihood import TINY


def compute_cdfs(draws: Draws, x: Array) -> Array:
    """Return `Density.cdf` at the vector `x`, as (draws, values)."""
    quantizer, values = draws.quantizer, draws.atoms.values
    edges = quantizer.find_upper_edge(x) if quantizer else x
    is_included = values[:, None] <= x + (quantizer.tolerance if quantizer else 0.0)
    curve_masses = draws.areas[:, None] * _evaluate_curves(draws, edges, invert=False)
    return curve_masses + _get_atom_masses(draws) @ is_included


def compute_quantiles(draws: Draws, q: Array) -> Array:
    """Return `Density.ppf` at the vector `q`, as (draws, levels)."""
    values, masses = draws.atoms.values, _get_atom_masses(draws)
    is_atom, atom_values = np.zeros(1, bool), np.zeros(1)
    if values.size:
        jump_ends = compute_cdfs(draws, values)
        passed_counts = np.stack([(jump_ends < level).sum(axis=1) for level in q], 1)
        index = np.minimum(passed_counts, values.size - 1)
        is_atom = q >= np.take_along_axis(jump_ends - masses, index, axis=1)
        is_atom = is_atom & (passed_counts < values.size) | (
            draws.areas[:, None] < 1e-12
        )
        totals = np.pad(masses.cumsum(axis=1), ((0, 0), (1, 0)))
        q = q - np.take_along_axis(totals, passed_counts, axis=1)
        q, atom_values = (q / (draws.areas[:, None] + TINY)).clip(0, 1), values[index]
    x = _evaluate_curves(draws, q, invert=True)
    x = draws.quantizer.quantize(x) if draws.quantizer else x
    return np.where(is_atom, atom_values, x)


def compute_moments(draws: Draws, cap: float = np.inf) -> tuple[Array, Array]:
    """Return each draw's mean and sd of the recorded value, or of `cap` if less."""
    grid, quantizer, knots = draws.grid, draws.quantizer, _get_knots(draws)
    mode = grid.knots[(draws.logs[0] + np.log(grid.widths)).argmax()]
    edges = quantizer.list_edges(mode) if quantizer else np.empty(0)
    knots = np.union1d(knots, np.r_[edges, cap].clip(knots[0], knots[-1]))
    origin, unit = min(mode, cap), knots[-1] - knots[0]

    def standardize(x: Array) -> Array:
        return (np.minimum(x, cap) - origin) / unit

    starts, changes = standardize(knots[:-1]), np.diff(standardize(knots))
    nodes, weights = build_quadrature_rule(
        knots[[0, -1]], np.zeros(2), grid.tails, np.ones(3)
    )
    if quantizer:
        # Beyond `edges`, a span covers many cells, and their rounding averages out.
        centers = (knots[:-1] + knots[1:]) / 2
        is_rounded = quantizer.find_width(centers) > 0
        is_rounded &= (centers > edges[0]) & (centers < edges[-1])
        is_rounded |= (centers < quantizer.minimum) | (centers > quantizer.maximum)
        starts = np.where(is_rounded, standardize(quantizer.quantize(centers)), starts)
        changes, nodes = changes * ~is_rounded, quantizer.quantize(nodes)
    positions, powers = grid.compute_fractional_index(knots), np.arange(3)[:, None]
    logs = np.ascontiguousarray(draws.logs)
    sums = integrate_linear_functions(logs, positions, knots, starts, changes)
    # The rule has three pieces, of which the first and the last are the tails.
    tail_sums = (weights * standardize(nodes) ** powers).reshape(3, 3, -1).sum(axis=2)
    tail_masses = np.exp(logs[:, [0, -1]]) * grid.tails / (TAIL_POWER - 1)
    sums += tail_sums[:, [0, 2]] @ tail_masses.T
    sums *= draws.areas / sums[0]
    sums += standardize(draws.atoms.values) ** powers @ _get_atom_masses(draws).T
    return origin + unit * sums[1], unit * np.sqrt((sums[2] - sums[1] ** 2).clip(0))


def condition_on_survival(
    estimate: Density, draws: Draws, given: float
) -> tuple[Density, Draws]:
    """Return the distribution of the recorded values that exceed `given`."""
    grid, quantizer = draws.grid, draws.quantizer
    start = float(quantizer.find_upper_edge(np.array(given))) if quantizer else given
    if not start < min(grid.knots[-2], estimate.knots[-2]):
        raise ValueError(f"given={given:g} is beyond nearly all of the distribution.")
    start = max(start, grid.knots[0], estimate.knots[0])
    knots = np.r_[start, estimate.knots[estimate.knots > start]]
    is_kept = estimate.atoms.values > given
    masses = estimate.atoms.masses[is_kept] / (estimate.sf(given) + TINY)
    estimate = Density(
        knots,
        np.interp(knots, estimate.knots, estimate.logs),
        estimate.tails * [0, 1],
        atoms=Atoms(estimate.atoms.values[is_kept], masses / max(masses.sum(), 1)),
        quantizer=quantizer,
    )

    knots = np.r_[start, grid.knots[grid.knots > start]]
    logs = grid.interpolate(draws.logs, grid.compute_fractional_index(knots))
    logs -= logs.max(axis=1, keepdims=True)
    is_kept = draws.atoms.values > given
    masses = _get_atom_masses(draws)[:, is_kept]
    curve_masses = 1 - _evaluate_curves(draws, knots[:1], invert=False)
    totals = draws.areas[:, None] * curve_masses + masses.sum(axis=1, keepdims=True)
    atoms = Atoms(draws.atoms.values[is_kept], masses / (totals + TINY))
    grid = Grid.through(knots, (start, grid.upper, False))
    draws = replace(draws, grid=grid, logs=np.ascontiguousarray(logs), atoms=atoms)
    return estimate, _normalize(draws)


def scale_atoms(
    estimate: Density, draws: Draws, factors: Array
) -> tuple[Density, Draws]:
    """Scale the mass of each of the draws' atoms, and remove the rounding."""
    is_kept = factors > 0
    values, factors = draws.atoms.values[is_kept], factors[is_kept]
    atoms = Atoms(values, estimate.atoms.mass_at(values) * factors)
    estimate = Density(estimate.knots, estimate.logs, estimate.tails, atoms=atoms)
    atoms = Atoms(values, _get_atom_masses(draws)[:, is_kept] * factors)
    return estimate, replace(draws, atoms=atoms, quantizer=None)


def _normalize(draws: Draws) -> Draws:
    areas = integrate_curves(draws.logs, draws.grid.knots)
    areas += np.exp(draws.logs[:, [0, -1]]) @ draws.grid.margins
    return replace(draws, logs=draws.logs - np.log(areas)[:, None])


def _get_knots(draws: Draws) -> Array:
    return draws.grid.build_curve(draws.logs[0])[0]


def _get_atom_masses(draws: Draws) -> Array:
    return draws.atoms.masses.reshape(len(draws), draws.atoms.values.size)


def _evaluate_curves(draws: Draws, x: Array, invert: bool) -> Array:
    grid, knots = draws.grid, _get_knots(draws)
    x = np.broadcast_to(x, (len(draws), x.shape[-1])).copy()
    logs, positions = (
        np.ascontiguousarray(draws.logs),
        grid.compute_fractional_index(knots),
    )
    return evaluate_cdfs(logs, positions, knots, grid.tails, x, invert)
