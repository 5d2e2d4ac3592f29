"""The posterior of p(y | x): an average of smooth models, with atoms and rounding."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np
from numpy.typing import NDArray

from pmfield.core.atoms import Atoms
from pmfield.core.density import Density
from pmfield.core.draws import Draws
from pmfield.core.quantizer import Quantizer
from pmfield.data.support import Support
from pmfield.io.fit_record import encode_quantizer
from pmfield.io.storage import Record
from pmfield.kernels.compile import Array
from pmfield.regression.engine import schemas
from pmfield.regression.engine.atoms import Cdf, Favourites, PointMasses
from pmfield.regression.engine.laws import (
    ABOVE,
    BELOW,
    DENSITY,
    SmoothModel,
    find_extrapolated_rows,
)
from pmfield.regression.engine.mixture import LawMixture, PooledLaws
from pmfield.regression.engine.tabulation import Mesh, assign_draws, choose_mesh
from pmfield.regression.interface import Method
from pmfield.results.fit import Fit

_BLOCK_VALUES = 200_000  # Evaluated at once.
_DRAW_BLOCK_ROWS = 64
_ODDS_DRIFT = 2.0  # The sd of a change in log odds, over one range of the data.


@dataclass(frozen=True, eq=False)
class SharedDistribution:
    """`weights` has an entry for each of `models` and, last, one for `pooled`."""

    support: Support
    models: tuple[SmoothModel, ...]
    pooled: Fit | None  # The smooth part if nothing changes, without atoms or rounding.
    weights: Array
    point_masses: PointMasses | None
    favourites: Favourites | None
    quantizer: Quantizer | None
    common_quantizer: Quantizer | None  # Without the values that few rows share.
    # Whether the draws without an effect also spread beyond the range of the data.
    has_null_drift: bool = True
    null_draw_factor: float = 1.0  # On the odds of `pooled`, in the draws alone.
    _pooled_draws: dict[int, Draws] = field(default_factory=dict, init=False)

    def compute_laws(self, x: Array) -> LawMixture:
        laws = [model.compute_laws(x) for model in self.models]
        if self.pooled is None:
            return LawMixture(laws, self.weights[:-1], self.support)
        return LawMixture([*laws, PooledLaws(self.pooled)], self.weights, self.support)

    def remove_heaps(self) -> SharedDistribution:
        """Return the distribution before rounding and heaping."""
        return replace(self, favourites=None, quantizer=None)

    def evaluate(
        self, method: Method, values: Array, x: Array, smooth: bool = False
    ) -> Array:
        is_smooth = smooth or method == "logpdf"
        distribution = self.remove_heaps() if is_smooth else self
        result = np.empty(values.shape)
        size = _BLOCK_VALUES // (len(values) + distribution._atom_values.size + 20) + 1
        for start in range(0, len(x), size):
            rows = slice(start, start + size)
            result[:, rows] = distribution._evaluate_block(
                method, values[:, rows].T, x[rows]
            ).T
        return np.where(np.isnan(values), np.nan, result)

    def draw(self, x: Array, weights: Array, draw_count: int) -> tuple[Density, Draws]:
        weights = weights / weights.sum()
        laws = self.compute_laws(x)
        masses = self._estimate_masses(laws, x)
        areas = weights * np.maximum(1 - masses.sum(axis=1), 1e-300)
        sources = self._assign_draws(draw_count)
        typical = x[np.linspace(0, len(x) - 1, min(len(x), 8)).astype(int)]
        drawn = [
            law
            for model in self.models[:1]
            for law in model.draw_laws(typical, 40, (0,))
        ]
        mesh = choose_mesh(laws, drawn, len(x) > 1)
        table = np.broadcast_to(mesh.tabulate(laws), (len(x), mesh.size))
        atoms = Atoms(self._atom_values, weights @ masses)
        estimate = mesh.create_density(
            mesh.normalize(areas[None] @ table)[0], atoms, self.quantizer
        )

        tables = np.zeros((draw_count, mesh.size))
        masses = np.zeros((draw_count, self._atom_values.size))
        for weight, (table, row_masses) in zip(
            weights, self._draw_rows(x, sources, mesh), strict=True
        ):
            masses += weight * row_masses
            tables += (
                weight
                * np.maximum(1 - row_masses.sum(axis=1, keepdims=True), 1e-12)
                * table
            )
        atoms = Atoms(self._atom_values, masses)
        return estimate, mesh.create_draws(
            mesh.normalize(tables), atoms, self.quantizer
        )

    def find_null_draws(self, draw_count: int) -> NDArray[np.bool_]:
        is_pooled = self._assign_draws(draw_count) == len(self.models)
        return is_pooled & (self.point_masses is None)

    def to_record(self, include_rows: bool = True) -> Record:
        models, favourites, quantizer = self.models, self.favourites, self.quantizer
        if not include_rows:
            models = tuple(model.coarsen_extremes() for model in models)
            favourites = favourites and favourites.remove_rare_values()
            quantizer = self.common_quantizer
        record = encode_quantizer(quantizer) | {
            "common": encode_quantizer(self.common_quantizer),
            "bounds": self.support[:2],
            "weights": self.weights,
            "has_null_drift": self.has_null_drift,
            "null_draw_factor": self.null_draw_factor,
            "models": schemas.number_items(map(schemas.encode_model, models)),
        }
        if self.pooled is not None:
            record["pooled"] = self.pooled._to_record(include_rows)
        if self.point_masses:
            record["point_masses"] = schemas.encode_point_masses(self.point_masses)
        if favourites:
            record["favourites"] = schemas.FAVOURITES.encode(favourites)
        return record

    def _assign_draws(self, count: int) -> np.ndarray:
        weights = np.append(self.weights[:-1], self.null_draw_factor * self.weights[-1])
        return assign_draws(weights, count)

    def _evaluate_block(self, method: Method, values: Array, x: Array) -> Array:
        laws = self.compute_laws(x)
        masses = self._estimate_masses(laws, x)
        areas = np.maximum(1 - masses.sum(axis=1, keepdims=True), 0.0)
        if method == "logpdf":
            with np.errstate(divide="ignore"):
                return np.log(areas * laws.evaluate(values, DENSITY))
        totals = np.pad(masses.cumsum(axis=1), ((0, 0), (1, 0)))
        if method == "ppf":
            return self._invert(laws, values, totals, areas)
        tolerance = self.quantizer.tolerance if self.quantizer else 0.0
        counts = self._atom_values.searchsorted(values + tolerance, "right")
        passed = np.take_along_axis(totals, counts, axis=1)
        edges = self._find_upper_edge(values)
        if method == "cdf":
            return np.minimum(areas * laws.evaluate(edges, BELOW) + passed, 1.0)
        return np.minimum(
            areas * laws.evaluate(edges, ABOVE) + totals[:, -1:] - passed, 1.0
        )

    def _invert(
        self, laws: LawMixture, levels: Array, totals: Array, areas: Array
    ) -> Array:
        """`totals` are the cumulative masses of the atoms, from 0."""
        is_valid = (levels >= 0) & (levels <= 1)
        values, is_atom, counts = (
            self._atom_values,
            ~is_valid,
            np.zeros(levels.shape, int),
        )
        if values.size:
            smooth = areas * laws.evaluate(self._find_upper_edge(values)[None], BELOW)
            for jump_ends in (smooth + totals[:, 1:]).T:
                counts += jump_ends[:, None] < levels
            index = np.minimum(counts, values.size - 1)
            jump_starts = np.take_along_axis(smooth + totals[:, :-1], index, axis=1)
            is_atom = ((counts < values.size) & (levels >= jump_starts)) | (
                areas < 1e-12
            )
        levels = (levels - np.take_along_axis(totals, counts, axis=1)) / np.maximum(
            areas, 1e-300
        )
        result = laws.compute_quantiles(np.where(is_atom, 0.0, levels.clip(0, 1)))
        if self.quantizer is not None:
            result = self.quantizer.quantize(result)
        if values.size:
            result = np.where(is_atom, values[index], result)
        return np.where(is_valid, result, np.nan)

    def _find_upper_edge(self, values: Array) -> Array:
        return self.quantizer.find_upper_edge(values) if self.quantizer else values

    @cached_property
    def _atom_values(self) -> Array:
        parts = [part.values for part in (self.point_masses, self.favourites) if part]
        return np.sort(np.concatenate([[], *parts]))

    def _estimate_masses(self, laws: LawMixture, x: Array) -> Array:
        log_odds = (
            self.point_masses.predictors.compute(x) if self.point_masses else None
        )
        return self._compute_masses(
            len(x), log_odds, partial(laws.evaluate, side=BELOW)
        )

    def _compute_masses(
        self,
        count: int,
        log_odds: Array | None,
        cdf: Cdf,
        multipliers: Array | None = None,
    ) -> Array:
        """Return the (count, atoms) masses of rows or of draws."""
        masses = np.zeros((count, self._atom_values.size))
        if self.point_masses and log_odds is not None:
            index = self._atom_values.searchsorted(self.point_masses.values)
            masses[:, index] = self.point_masses.compute_masses(log_odds)
        if self.favourites:
            index = self._atom_values.searchsorted(self.favourites.values)
            remainders = np.maximum(1 - masses.sum(axis=1, keepdims=True), 0.0)
            masses[:, index] = remainders * self.favourites.compute_masses(
                cdf, multipliers
            )
        return masses

    def _draw_rows(
        self, x: Array, sources: np.ndarray, mesh: Mesh
    ) -> Iterator[tuple[Array, Array]]:
        """Yield each row's draws: the smooth law's table, and the atoms' masses."""
        count, rng = sources.size, np.random.default_rng(0)
        table, multipliers = np.empty((count, mesh.size)), None
        is_pooled = sources == len(self.models)
        if self.favourites:
            shapes = self.favourites.counts + 0.5
            multipliers = self.favourites.multipliers * rng.gamma(
                shapes, 1 / shapes, (count, shapes.size)
            )
        if (
            self.pooled is not None
            and self.point_masses
            and self.point_masses.is_exhaustive
        ):
            table[:] = mesh.tabulate(PooledLaws(self.pooled))  # It has no mass.
        elif is_pooled.any():
            table[is_pooled] = mesh.tabulate_draws(
                self._draw_pooled(int(is_pooled.sum()))
            )
        for start in range(0, len(x), _DRAW_BLOCK_ROWS):
            block = x[start : start + _DRAW_BLOCK_ROWS]
            laws = {
                k: model.draw_laws(block, int((sources == k).sum()), (k,))
                for k, model in enumerate(self.models)
                if k in sources
            }
            log_odds = self._draw_log_odds(block, count)
            drifting_rows = self._find_drifting_rows(block) if is_pooled.any() else ()
            for row in range(len(block)):
                for k, row_laws in laws.items():
                    table[sources == k] = mesh.tabulate(row_laws[row])
                row_table, point = table, block[row : row + 1]
                if row in drifting_rows:
                    # The absence of an effect within the data says nothing beyond them.
                    (law,) = self.models[0].draw_laws(
                        point, int(is_pooled.sum()), (len(self.models) + 1,)
                    )
                    row_table = table.copy()
                    row_table[is_pooled] = mesh.tabulate(law)
                cdf = partial(mesh.compute_cdf, row_table)
                yield (
                    row_table,
                    self._compute_masses(count, log_odds[row], cdf, multipliers),
                )

    def _find_drifting_rows(self, x: Array) -> list[int]:
        if not (self.has_null_drift and self.models):
            return []
        return find_extrapolated_rows(x, self.models[0].base.features.columns)[
            0
        ].tolist()

    def _draw_pooled(self, count: int) -> Draws:
        assert self.pooled is not None
        if count not in self._pooled_draws:
            self._pooled_draws[count] = self.pooled.draws(count, 0)
        return self._pooled_draws[count]

    def _draw_log_odds(self, x: Array, count: int) -> Array | list[None]:
        if self.point_masses is None:
            return [None] * len(x)
        predictors, seed = self.point_masses.predictors, (len(self.models),)
        log_odds = predictors.draw(x, count, seed)
        rows, _, distances = find_extrapolated_rows(x, predictors.features.columns)
        noise = np.random.default_rng(seed).standard_normal(log_odds.shape[1:])
        log_odds[rows] += _ODDS_DRIFT * np.minimum(distances, 1)[:, None, None] * noise
        return log_odds
