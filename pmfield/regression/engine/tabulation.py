"""Tabulate laws on shared knots, as a `Density` and `Draws` need.

A table has a row for each law: its mass below the knots, its density at each, and its
mass above them. Two further knots on each side spread those masses in a plain tail.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import exprel

from pmfield.core.atoms import Atoms
from pmfield.core.density import Density
from pmfield.core.draws import Draws
from pmfield.core.grid import Grid
from pmfield.core.quantizer import Quantizer
from pmfield.data.support import Support
from pmfield.kernels.compile import Array
from pmfield.kernels.density.batches import integrate_curves
from pmfield.regression.engine.laws import ABOVE, BELOW, DENSITY, RowLaws
from pmfield.regression.engine.mixture import LawMixture, PooledLaws

_MAX_SCORE = 4.6  # The knots reach this normal score in each component.
_KNOT_COUNT = 200  # For one component, and half as many more for each further one.
_MIN_DENSITY = 1e-250  # Relative to the peak.
_MAX_LOG_STEP = 0.15  # Between knots, in the log of their distance from the centre.
_FAR_DISTANCE, _MIN_FAR_MASS = 10.0, 1e-5  # In widths of the body; beyond a knot.
_MAX_TAIL_DROP = 80.0  # In log density, on the way to a distant bound.


def assign_draws(weights: Array, count: int) -> np.ndarray:
    """Return each draw's source, in proportion to `weights` and in a fixed order."""
    levels = (np.random.default_rng(0).permutation(count) + 0.5) / count
    return np.searchsorted(weights.cumsum() / weights.sum(), levels)


@dataclass(frozen=True, eq=False)
class Mesh:
    knots: Array
    support: Support
    # Whether a density is the mean over a knot's cell, which no narrow law can miss.
    is_averaged: bool

    @property
    def size(self) -> int:
        return self.knots.size + 2

    @cached_property
    def grid(self) -> Grid:
        (lower, _), (upper, _) = self._tails
        return Grid.through(np.r_[lower[::-1], self.knots, upper], self.support)

    def tabulate(self, laws: RowLaws | LawMixture | PooledLaws) -> Array:
        knots = self.knots[None]
        if self.is_averaged:
            edges = np.r_[knots[0, 0], (knots[0, 1:] + knots[0, :-1]) / 2, knots[0, -1]]
            densities = np.diff(laws.evaluate(edges[None], BELOW)) / np.diff(edges)
        else:
            densities = laws.evaluate(knots, DENSITY)
        below, above = (
            laws.evaluate(knots[:, :1], BELOW),
            laws.evaluate(knots[:, -1:], ABOVE),
        )
        return np.hstack([below, np.maximum(densities, 0.0), above])

    def tabulate_draws(self, draws: Draws) -> Array:
        """Tabulate the curves of `draws`, whose grid lies within the knots."""
        grid = draws.grid
        first = Density(*grid.build_curve(draws.logs[0]), grid.tails)
        # Beyond the grid, the draws differ from the first by a factor alone.
        points = np.pad(self.knots, 1, "edge")
        logs = grid.interpolate(
            draws.logs - draws.logs[0], grid.compute_fractional_index(points)
        )
        with np.errstate(divide="ignore"):
            logs += np.log(replace(self, is_averaged=False).tabulate(PooledLaws(first)))
        return np.exp(logs)

    def compute_cdf(self, table: Array, y: Array) -> Array:
        """Return each law's cdf at the (1, k) `y`, by the trapezoid rule."""
        masses = (table[:, 1:-2] + table[:, 2:-1]) / 2 * np.diff(self.knots)
        totals = np.hstack([table[:, :1], masses]).cumsum(axis=1)
        positions = np.interp(y[0], self.knots, np.arange(self.knots.size))
        cells = np.minimum(positions.astype(np.intp), self.knots.size - 2)
        return totals[:, cells] + (positions - cells) * masses[:, cells]

    def normalize(self, table: Array) -> Array:
        """Return the log densities at the centres of `grid`, with an area of 1."""
        densities = table[:, 1:-1]
        logs = np.log(np.maximum(densities, _MIN_DENSITY / np.ptp(self.knots)))
        tails = np.maximum(table[:, [0, -1]], _MIN_DENSITY)
        areas = integrate_curves(logs, self.knots) + tails.sum(axis=1)
        (_, lower), (_, upper) = self._tails
        parts = np.log(tails[:, :1]) + lower[::-1], logs, np.log(tails[:, 1:]) + upper
        return np.hstack(parts) - np.log(areas)[:, None]

    def create_density(
        self, logs: Array, atoms: Atoms, quantizer: Quantizer | None
    ) -> Density:
        return Density(
            *self.grid.build_curve(logs), self.grid.tails, False, atoms, quantizer
        )

    def create_draws(
        self, logs: Array, atoms: Atoms, quantizer: Quantizer | None
    ) -> Draws:
        return Draws(
            self.grid, logs, np.full(len(logs), np.nan), True, atoms, quantizer
        )

    @cached_property
    def _tails(self) -> list[tuple[Array, Array]]:
        """Each side's inner and outer knot, and their log densities for a mass of 1."""
        tails = []
        for end, inner, bound in (
            (0, 4, self.support.lower),
            (-1, -5, self.support.upper),
        ):
            start = self.knots[end]
            scale, room = abs(start - self.knots[inner]), abs(bound - start)
            gap = max(1e-4 * min(scale, room), 2 * abs(np.spacing(start)))
            if np.isinf(room):  # The grid's own tail holds as much as one more length.
                length, drop, area = scale, 1.0, scale
            else:
                length = min(_MAX_TAIL_DROP * scale, 0.9 * (room - gap))
                drop = length / scale * max(1 - scale / room, 0.0)
                area = length * exprel(-drop) + (room - gap - length) * np.exp(-drop)
            knots = start + np.sign(bound - start) * np.array([gap, gap + length])
            tails.append((knots, -np.log(area) - np.array([0, drop])))
        return tails


def mix_posteriors(
    parts: Sequence[tuple[Density, Any]],
    weights: Array,
    draw_weights: Array | None = None,
) -> tuple[Density, Any]:
    """Mix estimates by `weights` and, if given, their draws by (parts, draws) weights.

    The result is rounded as the heaviest part is.
    """
    estimates, all_draws = zip(*parts, strict=True)
    first, quantizer = estimates[0], estimates[weights.argmax()].quantizer
    if len(parts) == 1:
        return Density(
            first.knots, first.logs, first.tails, False, first.atoms, quantizer
        ), all_draws[0]
    curves = [PooledLaws(Density(e.knots, e.logs, e.tails)) for e in estimates]
    lower, upper = first.support()
    support = Support(lower, upper, False)
    knots = np.unique(np.concatenate([estimate.knots for estimate in estimates]))
    knots = knots[
        np.linspace(0, knots.size - 1, min(knots.size, 3 * _KNOT_COUNT)).astype(int)
    ]
    mesh = Mesh(_separate_knots(knots, support), support, False)
    values = np.unique(
        np.concatenate([estimate.atoms.values for estimate in estimates])
    )

    def mix(
        tables: list[Array], atoms: list[Atoms], weights: Array
    ) -> tuple[Array, Array]:
        masses = np.zeros((weights.shape[1], values.size))
        total = np.zeros((weights.shape[1], mesh.size))
        for table, part, weight in zip(tables, atoms, weights[..., None], strict=True):
            part_masses = part.masses.reshape(len(table), -1)
            masses[:, values.searchsorted(part.values)] += weight * part_masses
            total += (
                weight
                * np.maximum(1 - part_masses.sum(axis=1, keepdims=True), 1e-12)
                * table
            )
        return mesh.normalize(total), masses

    logs, masses = mix(
        list(map(mesh.tabulate, curves)), [e.atoms for e in estimates], weights[:, None]
    )
    estimate = mesh.create_density(logs[0], Atoms(values, masses[0]), quantizer)
    if draw_weights is None:
        return estimate, None
    logs, masses = mix(
        list(map(mesh.tabulate_draws, all_draws)),
        [d.atoms for d in all_draws],
        draw_weights,
    )
    return estimate, mesh.create_draws(logs, Atoms(values, masses), quantizer)


def choose_mesh(
    mixture: LawMixture, drawn: Sequence[RowLaws], is_average: bool
) -> Mesh:
    """Return knots that resolve the laws of the estimate, and cover those `drawn`."""
    scores = np.linspace(-_MAX_SCORE, _MAX_SCORE, 33)
    parts, weights, component_count = [], [], 1
    for law, weight in zip(mixture.laws, mixture.weights, strict=True):
        if isinstance(law, PooledLaws):
            points = law.density.knots[None]
            component_count = max(component_count, 2)
        else:
            quantiles = law.find_component_quantiles(scores)
            points = quantiles[:: len(quantiles) // 100 + 1].reshape(-1, scores.size)
            component_count = max(component_count, quantiles.shape[1])
        parts.append(points)
        weights.append(weight**0.5)
    for law in drawn:
        parts.append(
            law.find_component_quantiles(0.7 * scores[::4]).reshape(
                -1, scores[::4].size
            )
        )
        weights.append(0.3 / len(drawn))

    # Each row of points spreads its share of the knots evenly between them.
    points = np.unique(np.concatenate([part.ravel() for part in parts]))
    progress = np.zeros(points.size)
    for part, weight in zip(parts, weights, strict=True):
        levels = np.linspace(0, weight / len(part), part.shape[1])
        for row in part:
            progress += np.interp(points, row, levels)
    count = _KNOT_COUNT * (1 + component_count + is_average) // 2
    knots = np.interp(np.linspace(progress[0], progress[-1], count), progress, points)
    knots = _separate_knots(_trim_tails(_fill_gaps(knots), mixture), mixture.support)
    return Mesh(knots, mixture.support, is_average)


def _trim_tails(knots: Array, mixture: LawMixture) -> Array:
    """Drop far knots that only a light component reaches, and that would set the sd."""
    first, third = np.quantile(knots, [0.35, 0.65])
    is_far = np.maximum(first - knots, knots - third) > _FAR_DISTANCE * (third - first)
    if not is_far.any():
        return knots
    below = mixture.evaluate(knots[None, is_far], BELOW).mean(axis=0)
    is_far[is_far] = np.minimum(below, 1 - below) < _MIN_FAR_MASS
    return knots[~is_far]


def _fill_gaps(knots: Array) -> Array:
    """Add geometrically spaced knots in the tails, where neighbours are far apart.

    A log-linear span from the body to a distant knot would hold far too much mass.
    """
    first, center, third = np.quantile(knots, [0.35, 0.5, 0.65])
    scale = third - first or 1.0
    u = np.arcsinh((knots - center) / scale)
    candidates = np.arange(u[0], u[-1], _MAX_LOG_STEP)[1:]
    is_gap = np.diff(u)[u.searchsorted(candidates) - 1] > 2 * _MAX_LOG_STEP
    return np.union1d(knots, center + scale * np.sinh(candidates[is_gap]))


def _separate_knots(knots: Array, support: Support) -> Array:
    """Near a bound, or at a large offset, neighbours may be nearly the same float."""
    gaps = np.minimum(np.diff(knots, prepend=support.lower), support.upper - knots)
    return knots[gaps > np.maximum(64 * np.abs(np.spacing(knots)), 1e-200)]
