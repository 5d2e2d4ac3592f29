"""The distribution of groups, some of which have a fit of their own."""

from dataclasses import dataclass, field, replace
from functools import reduce
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pmfield.core.atoms import Atoms
from pmfield.core.density import Density
from pmfield.core.draws import Draws
from pmfield.io.storage import Record
from pmfield.kernels.compile import Array
from pmfield.regression.engine.distribution import SharedDistribution
from pmfield.regression.engine.tabulation import mix_posteriors
from pmfield.regression.interface import Method
from pmfield.results.fit import Fit


class OwnFit(NamedTuple):
    fit: Fit
    weight: float
    point_masses: Atoms  # Those of its atoms that are not heaps or favourite values.


@dataclass(frozen=True, eq=False)
class GroupDistribution:
    """A `ConditionalDistribution` of one factor, some of whose levels have own fits."""

    shared: SharedDistribution
    own_fits: dict[int, OwnFit]
    _estimates: dict[tuple[int, bool], Density] = field(
        default_factory=dict, init=False
    )

    def evaluate(
        self, method: Method, values: Array, x: Array, smooth: bool = False
    ) -> Array:
        result, is_own = np.empty(values.shape), np.isin(x[:, 0], list(self.own_fits))
        result[:, ~is_own] = self.shared.evaluate(
            method, values[:, ~is_own], x[~is_own], smooth
        )
        for level in np.unique(x[is_own, 0]).astype(int).tolist():
            density, rows = (
                self._get_estimate(level, smooth or method == "logpdf"),
                x[:, 0] == level,
            )
            result[:, rows] = getattr(density, method)(values[:, rows])
        return result

    def draw(self, x: Array, weights: Array, draw_count: int) -> tuple[Density, Draws]:
        levels, index = np.unique_inverse(x[:, 0].astype(int))
        weights = np.bincount(index, weights) / weights.sum()
        is_own = np.isin(levels, list(self.own_fits))
        parts, shares, draw_shares = [], [], []

        def add(
            part: tuple[Density, Draws],
            share: float,
            is_drawn: NDArray[np.bool_],
            total: float,
        ) -> None:
            parts.append(part)
            shares.append(total * share)
            draw_shares.append(total * is_drawn)

        if not is_own.all():
            part = self.shared.draw(
                levels[~is_own, None].astype(float), weights[~is_own], draw_count
            )
            add(part, 1.0, np.ones(draw_count, bool), weights[~is_own].sum())
        for level, total in zip(levels[is_own].tolist(), weights[is_own], strict=True):
            fit, weight, _ = self.own_fits[level]
            is_drawn = self._find_own_draws(level, draw_count)
            add((fit, _draw_where(fit, is_drawn, level)), weight, is_drawn, total)
            if weight < 1:
                part = self.shared.draw(
                    np.array([[float(level)]]), np.ones(1), draw_count
                )
                add(part, 1 - weight, ~is_drawn, total)
        return mix_posteriors(parts, np.array(shares), np.array(draw_shares))

    def find_null_draws(self, draw_count: int) -> NDArray[np.bool_]:
        is_shared = (
            ~self._find_own_draws(level, draw_count) for level in self.own_fits
        )
        return reduce(
            np.logical_and, is_shared, self.shared.find_null_draws(draw_count)
        )

    def to_record(self, include_rows: bool = True) -> Record:
        own = {
            f"level_{level}": {
                "fit": fit._to_record(include_rows),
                "weight": weight,
                "point_masses": np.array(point_masses),
            }
            for level, (fit, weight, point_masses) in self.own_fits.items()
        }
        return self.shared.to_record(include_rows) | {"own_fits": own}

    def _find_own_draws(self, level: int, count: int) -> NDArray[np.bool_]:
        return (
            np.random.default_rng(1).permutation(count) + 0.5
            < self.own_fits[level].weight * count
        )

    def _get_estimate(self, level: int, is_smooth: bool) -> Density:
        if (level, is_smooth) not in self._estimates:
            fit, weight, point_masses = self.own_fits[level]
            own: Density = fit
            if is_smooth:
                own = Density(fit.knots, fit.logs, fit.tails, atoms=point_masses)
            if weight < 1:
                shared = self.shared.remove_heaps() if is_smooth else self.shared
                estimate, _ = shared.draw(np.array([[float(level)]]), np.ones(1), 2)
                parts = [(own, None), (estimate, None)]
                own = mix_posteriors(parts, np.array([weight, 1 - weight]))[0]
            self._estimates[level, is_smooth] = own
        return self._estimates[level, is_smooth]


def _draw_where(fit: Fit, is_drawn: NDArray[np.bool_], seed: int) -> Draws:
    """Return a new draw wherever `is_drawn`. The others repeat these, to save time."""
    draws, index = fit.draws(max(int(is_drawn.sum()), 2), seed), is_drawn.cumsum() - 1
    masses = draws.atoms.masses.reshape(len(draws), -1)[index]
    atoms = draws.atoms._replace(masses=masses)
    return replace(draws, logs=draws.logs[index], ell=draws.ell[index], atoms=atoms)
