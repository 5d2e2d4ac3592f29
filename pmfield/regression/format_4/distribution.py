"""A saved posterior with its atoms and its rounding, as a `ConditionalDistribution`."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.interpolate import BSpline
from scipy.special import softmax

from pmfield.core.atoms import Atoms
from pmfield.core.density import Density
from pmfield.core.draws import Draws
from pmfield.core.quantizer import Quantizer
from pmfield.core.transforms import Transform
from pmfield.data.observations import TieModel
from pmfield.io.storage import Record
from pmfield.kernels.compile import Array
from pmfield.regression.format_4.components import (
    Gaussian,
    Selector,
    select_parameters,
)
from pmfield.regression.format_4.posterior import Point, Posterior
from pmfield.regression.grids import compute_spread_points
from pmfield.regression.interface import Method
from pmfield.regression.rows import Indices
from pmfield.univariate.point_masses import estimate_atoms

REFIT_ADVICE = (
    "is not available for a result that pmfield 0.3 or earlier saved. Refit it."
)
_MAX_NODES = 1024  # A call interpolates between this many values of the covariate.
_MAX_DISTANCE = 20.0  # In ranges of the covariate. Beyond it, nothing changes.
_MAX_NONLINEAR_SHIFT = 8.0
_ODDS_SEED, _ODDS_DRIFT_SEED = (0, 7), (0, 8)


class Basis(NamedTuple):
    """Cubic splines of the transformed covariate."""

    axis: Transform
    splines: BSpline

    @property
    def ends(self) -> Array:
        return self.splines.t[[3, -4]]

    def locate(self, t: float) -> tuple[Array, float]:
        """Return the splines at the nearest point in range, and the signed distance."""
        position = nearest = float(self.axis.forward(np.asarray(t)))
        if self.splines.extrapolate != "periodic":
            nearest = float(np.clip(position, *self.ends))
        return self.splines(nearest), float((position - nearest) / np.ptp(self.ends))


@dataclass(frozen=True, eq=False)
class Format4Distribution:
    record: Record  # The whole saved result, which is saved again unchanged.
    posterior: Posterior
    tie_model: TieModel
    odds: Gaussian | None  # The log odds of each atom, and last of the curve.
    quantizer: Quantizer | None
    basis: Basis | None  # None for groups.
    odds_basis: Basis | None

    def evaluate(
        self, method: Method, values: Array, x: Array, smooth: bool = False
    ) -> Array:
        quantizer = None if smooth else self.quantizer
        if quantizer and method in ("cdf", "sf"):
            values = quantizer.find_upper_edge(values)
        source = self
        if smooth:
            tie_model = self.tie_model._replace(heaps=np.empty((3, 0)))
            source = replace(self, tie_model=tie_model)
        nodes, indices = np.unique_inverse(x[:, 0])
        if self.basis and nodes.size > _MAX_NODES:
            answers = source._interpolate(self.basis, method, values, x[:, 0])
        else:
            answers = source._evaluate_at_nodes(method, values, nodes, indices)
        return quantizer.quantize(answers) if quantizer and method == "ppf" else answers

    def draw(self, x: Array, weights: Array, draw_count: int) -> tuple[Density, Draws]:
        if len(x) > 1:
            raise ValueError(f"An average over several rows {REFIT_ADVICE}")
        t = x[0, 0]
        curve, draws = self.posterior.draw(self._locate(t), draw_count)
        if self._has_atoms:
            log_odds = np.zeros((draw_count, 1))
            if self.odds:
                selector, drift = self._locate_odds(t)
                log_odds = self.odds.draw(selector, draw_count, _ODDS_SEED)
                rng = np.random.default_rng(_ODDS_DRIFT_SEED)
                log_odds += drift * rng.standard_normal(log_odds.shape)
            draws = replace(draws, atoms=self._compute_atoms(draws, log_odds))
        estimate = self._add_atoms(curve, t, self.quantizer)
        return estimate, replace(draws, quantizer=self.quantizer)

    def find_null_draws(self, draw_count: int) -> NDArray[np.bool_]:
        return self.posterior.find_null_draws(draw_count) & (self.odds is None)

    def to_record(self, include_rows: bool = True) -> Record:
        return self.record

    @property
    def _has_atoms(self) -> bool:
        return self.odds is not None or self.tie_model.heaps.size > 0

    def _locate(self, t: float) -> Point:
        """Beyond the data, the trend is linear and the shape is constant."""
        if self.basis is None:
            return Point(int(t))
        selector, distance = self.basis.locate(t)
        if not distance:
            return Point(selector)
        distance = np.clip(distance, -_MAX_DISTANCE, _MAX_DISTANCE)
        slope = self._slopes[-int(distance > 0), 0]
        scale = np.exp(self.posterior.standardization[1] @ selector)
        variances = self._slopes.var(axis=0) + np.array(
            [scale**2 + 0.1 * slope**2, 0.25]
        )
        limit = np.inf if self.posterior.axis.name == "linear" else _MAX_NONLINEAR_SHIFT
        drift = np.minimum(abs(distance) * np.sqrt(variances), [limit / 4, 1.0])
        shift = float(np.clip(distance * slope, -limit, limit))
        return Point(selector, shift, tuple(drift))

    @cached_property
    def _slopes(self) -> Array:
        """The slopes of the centre and the log scale at the knots, per range."""
        assert self.basis is not None
        splines, length = self.basis.splines, np.ptp(self.basis.ends)
        return length * splines(splines.t, 1) @ self.posterior.standardization.T

    def _locate_odds(self, t: float) -> tuple[Selector, float]:
        """Return the selector of the log odds, and the sd of their drift."""
        if self.odds_basis is None:
            return int(t), 0.0
        selector, distance = self.odds_basis.locate(t)
        return selector, 2 * min(abs(distance), 1.0)

    def _add_atoms(
        self, curve: Density, t: float, quantizer: Quantizer | None = None
    ) -> Density:
        atoms, log_odds = curve.atoms, np.zeros(1)
        if self.odds:
            log_odds = select_parameters(self.odds.mode, self._locate_odds(t)[0])
        if self._has_atoms:
            values, (masses,) = self._compute_atoms([curve], log_odds[None])
            atoms = Atoms(values, masses)
        return Density(curve.knots, curve.logs, curve.tails, False, atoms, quantizer)

    def _compute_atoms(self, curves: Draws | list[Density], log_odds: Array) -> Atoms:
        is_atom = self.tie_model.atom_counts > 0
        values = self.tie_model.values[is_atom]
        masses = softmax(log_odds, axis=1)[:, : values.size]
        if not self.tie_model.heaps.size:
            return Atoms(values, masses)
        heap_model = self.tie_model._replace(atom_probabilities=np.zeros(is_atom.size))
        heaps = [estimate_atoms(curve, heap_model, None) for curve in curves]
        union = np.unique(np.concatenate([values, *(heap.values for heap in heaps)]))
        totals = np.zeros((len(log_odds), union.size))
        totals[:, union.searchsorted(values)] = masses
        for row, heap in zip(totals, heaps, strict=True):
            row[union.searchsorted(heap.values)] += max(1 - row.sum(), 0) * heap.masses
        return Atoms(union, totals)

    def _evaluate_at_nodes(
        self, method: Method, values: Array, nodes: Array, indices: Indices
    ) -> Array:
        answers, order = np.empty(values.shape), indices.argsort()
        for rows in np.split(order, np.flatnonzero(np.diff(indices[order])) + 1):
            t = nodes[indices[rows[0]]]
            curve = self.posterior.compute_estimate(self._locate(t))[0]
            answers[:, rows] = getattr(self._add_atoms(curve, t), method)(
                values[:, rows]
            )
        return answers

    def _interpolate(
        self, basis: Basis, method: Method, values: Array, t: Array
    ) -> Array:
        """Move each value to the nodes on either side, at an equal residual."""
        posterior, axis = self.posterior, self.posterior.axis
        if basis.splines.extrapolate == "periodic":
            t = basis.axis.inverse(basis.axis.forward(t) % 1)
        nodes = compute_spread_points(t, _MAX_NODES)
        first = nodes.searchsorted(t).clip(1, nodes.size - 1) - 1
        fractions = (t - nodes[first]) / (nodes[first + 1] - nodes[first])
        if self._has_atoms:  # Atoms cannot be moved.
            return self._evaluate_at_nodes(
                method, values, nodes, first + (fractions > 0.5)
            )

        # The centre and the log scale, at the nodes and at the rows.
        at_nodes = np.empty((nodes.size, 2))
        for row, point in zip(at_nodes, map(self._locate, nodes), strict=True):
            center, scale, inflation = posterior.compute_standardization(point)
            row[:] = center + point.shift, np.log(scale * inflation)
        positions, node_positions = basis.axis.forward(t), basis.axis.forward(nodes)
        nearest = positions.clip(*basis.ends)
        at_rows = basis.splines(nearest) @ posterior.standardization.T
        for k in range(2):
            extrapolated = np.interp(positions, node_positions, at_nodes[:, k])
            at_rows[:, k] = np.where(positions == nearest, at_rows[:, k], extrapolated)

        def move_values(y: Array, start: Array, end: Array) -> tuple[Array, Array]:
            """Return the moved values and log Jacobians. Those on a bound stay."""
            u, log_ratios = axis.forward(y), end[:, 1] - start[:, 1]
            is_interior = np.isfinite(u)
            u = np.where(is_interior, u, 0.0)
            moved = end[:, 0] + (u - start[:, 0]) * np.exp(log_ratios)
            log_jacobians = log_ratios + axis.log_slope(moved) - axis.log_slope(u)
            y = np.where(is_interior, axis.inverse(moved), y)
            return y, is_interior * log_jacobians

        total = np.zeros(values.shape)
        for indices, weights in ((first, 1 - fractions), (first + 1, fractions)):
            if method == "ppf":
                answers = self._evaluate_at_nodes(method, values, nodes, indices)
                answers = move_values(answers, at_nodes[indices], at_rows)[0]
            else:
                moved, log_jacobians = move_values(values, at_rows, at_nodes[indices])
                answers = self._evaluate_at_nodes(method, moved, nodes, indices)
                answers += log_jacobians * (method == "logpdf")
            total += weights * np.where(weights > 0, answers, 0)
        return total
