"""Features: functions of one covariate, of which every term is built.

Each is tabulated at nodes, and is linear between them. Feature 0 is the constant 1.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Literal, NamedTuple

import numpy as np
from scipy import linalg
from scipy.interpolate import BSpline

from pmfield.core.transforms import choose_asinh_transform
from pmfield.kernels.compile import Array
from pmfield.kernels.regression.features import interpolate_features
from pmfield.regression.rows import UNSEEN_LEVEL, Column, Indices

# A factor with more levels has no features. Its effects are eliminated level by level.
MAX_DENSE_LEVELS = 40
_NODE_COUNT = 1024
# All the curves together have about this many features, within these limits for each.
_FEATURE_BUDGET, _MIN_FEATURES, _MAX_FEATURES = 160, 12, 128
_ROWS_PER_FEATURE = 5
# Features are orthonormal over the data, with this weight on the gaps between them.
_GAP_WEIGHT = 0.05
# A curve cannot resolve so many of the distinct values in so little of their range.
_CROWD_FRACTION, _MIN_CROWD_WIDTH = 0.25, 2e-3

type Kind = Literal["curve", "cycle", "contrasts", "single"]


class FeatureTable(NamedTuple):
    """A curve or a cycle is in order of roughness. A single feature is its own term."""

    covariate: int
    kind: Kind
    nodes: Array
    values: Array  # (features, nodes)


@dataclass(frozen=True, eq=False)
class Features:
    columns: Sequence[Column]
    tables: tuple[FeatureTable, ...]

    @cached_property
    def starts(self) -> Indices:
        """The index of each table's first feature, and last the number of features."""
        return np.cumsum([1, *(len(table.values) for table in self.tables)])

    def evaluate(self, x: Array, selected: Indices | None = None) -> Array:
        """Return the increasing `selected` features, or all, as (features, rows)."""
        selected = np.arange(self.starts[-1]) if selected is None else selected
        result = np.empty((selected.size, len(x)))
        ends = selected.searchsorted(self.starts)
        result[: ends[0]] = 1.0
        for table, start, first, last in zip(
            self.tables, self.starts, ends, ends[1:], strict=False
        ):
            if first < last:
                nodes, values = table.nodes, x[:, table.covariate].astype(float)
                if period := self.columns[table.covariate].period:
                    values = nodes[0] + (values - nodes[0]) % period
                rows = selected[first:last] - start
                interpolate_features(
                    nodes, table.values, rows, values, result[first:last]
                )
        return result

    def select(self, selected: Indices) -> Features:
        """Return only the increasing `selected` features, which start with 0."""
        ends, tables = selected.searchsorted(self.starts), []
        for table, start, first, last in zip(
            self.tables, self.starts, ends, ends[1:], strict=False
        ):
            if first < last:
                values = table.values[selected[first:last] - start]
                tables.append(table._replace(values=values))
        return Features(self.columns, tuple(tables))


def build_features(x: Array, weights: Array, columns: Sequence[Column]) -> Features:
    curve_count = sum(not column.level_count for column in columns)
    size = min(_FEATURE_BUDGET // max(curve_count, 1), len(x) // _ROWS_PER_FEATURE)
    size = int(np.clip(size, _MIN_FEATURES, _MAX_FEATURES))
    tables: list[FeatureTable] = []
    for index, column in enumerate(columns):
        values = x[:, index]
        if column.lower == column.upper or column.level_count > MAX_DENSE_LEVELS:
            continue
        if column.level_count:
            tables.append(_build_contrasts(index, values, weights, column.level_count))
        elif column.period:
            tables.append(_build_cycle(index, column, size))
        else:
            tables += _build_curve(index, values, weights, column, size)
    return Features(columns, tuple(tables))


def space_points(sample: Array, count: int) -> Array:
    """Return points halfway between equal steps and the quantiles of `sample`."""
    values, counts = np.unique_counts(sample)
    ranks = np.cumsum(counts) - counts / 2
    positions = (values - values[0]) / np.ptp(values)
    positions += (ranks - ranks[0]) / np.ptp(ranks)
    return np.interp(np.linspace(0, 2, count), positions, values)


def _build_contrasts(
    covariate: int, codes: Array, weights: Array, level_count: int
) -> FeatureTable:
    """Return an orthonormal basis of the effects that sum to 0.

    A spherical prior on it makes the levels exchangeable. It is rotated so that its
    features are also uncorrelated over the rows. An unseen level gets 0.
    """
    shares = np.bincount(codes.astype(np.intp), weights, level_count) / weights.sum()
    basis = linalg.helmert(level_count)
    # The perturbation fixes the rotation for equal levels, whatever the roundoff.
    shares *= 1 + 1e-5 * np.arange(level_count)
    covariance = basis @ (np.diag(shares) - np.outer(shares, shares)) @ basis.T
    contrasts = linalg.eigh(covariance)[1].T @ basis
    values = np.pad(contrasts, ((0, 0), (1, 0)))
    return FeatureTable(
        covariate, "contrasts", np.arange(UNSEEN_LEVEL, level_count), values
    )


def _build_cycle(covariate: int, column: Column, size: int) -> FeatureTable:
    turns, index = np.linspace(0, 1, _NODE_COUNT + 1), np.arange(size - size % 2)
    angles = 2 * np.pi * np.outer(index // 2 + 1, turns)
    values = 2**0.5 * np.where(index[:, None] % 2, np.sin(angles), np.cos(angles))
    return FeatureTable(
        covariate, "cycle", column.lower + column.period * turns, values
    )


def _build_curve(
    covariate: int, sample: Array, weights: Array, column: Column, size: int
) -> list[FeatureTable]:
    """Return a line, a parabola and the eigenfunctions of the third derivative.

    A covariate with a long tail is compressed first, and gets a line of its own too.
    One whose values still crowd together is replaced by their ranks.
    """
    ends = np.array([column.lower, column.upper])
    distinct = np.unique(np.append(sample, ends))
    transform = choose_asinh_transform(sample) if distinct.size > 4 else None
    warp = transform.forward if transform else lambda x: x - column.lower
    unwarp = transform.inverse if transform else lambda u: u + column.lower
    if _is_crowded(warp(distinct)):
        ranks = np.arange(distinct.size, dtype=float)
        warp = partial(np.interp, xp=distinct, fp=ranks)
        unwarp = partial(np.interp, xp=ranks, fp=distinct)
    nodes = distinct
    if distinct.size > _MAX_FEATURES:
        nodes = space_points(np.append(sample, ends), min(16 * size, _NODE_COUNT))
    if distinct.size > 3:  # Further nodes carry the curves across any gaps.
        filler = np.linspace(warp(ends[0]), warp(ends[1]), _NODE_COUNT // 8)[1:-1]
        filler = unwarp(filler)
        gaps = np.diff(warp(nodes))[nodes.searchsorted(filler).clip(1) - 1]
        nodes = np.union1d(nodes, filler[gaps > np.ptp(warp(ends)) / filler.size])
    positions = (warp(nodes) - warp(ends[0])) / np.ptp(warp(ends))
    nearest = np.rint(np.interp(sample, nodes, np.arange(nodes.size))).astype(np.intp)
    masses = np.bincount(nearest, weights, nodes.size) / weights.sum()
    masses = (1 - _GAP_WEIGHT) * masses + _GAP_WEIGHT * np.gradient(positions)
    masses /= masses.sum()

    size = min(size + 1, distinct.size)
    if size <= 4:
        powers = np.vander(positions, size, increasing=True)
        root = linalg.qr(np.sqrt(masses)[:, None] * powers, mode="r")[0][:size]
        values = linalg.solve_triangular(root, powers.T, trans="T")[1:]
    else:
        knots = space_points(positions[np.r_[0, nearest, -1]], size - 2)
        values = _compute_eigenfunctions(knots, positions, masses)
    tables = [FeatureTable(covariate, "curve", nodes, np.ascontiguousarray(values))]
    if transform:
        line = (ends - sample.mean()) / (sample.std() or np.ptp(ends))
        tables.append(FeatureTable(covariate, "single", ends, line[None]))
    return tables


def _is_crowded(positions: Array) -> bool:
    """Return whether a curve could not resolve many of the increasing `positions`."""
    step = int(_CROWD_FRACTION * positions.size)
    if step < _ROWS_PER_FEATURE:
        return False
    widths = positions[step:] - positions[:-step]
    return bool(widths.min() < _MIN_CROWD_WIDTH * np.ptp(positions))


def _compute_eigenfunctions(inner: Array, positions: Array, masses: Array) -> Array:
    """Return cubic splines on the knots `inner` that are orthonormal under `masses`."""
    knots, size = np.pad(inner, 3, "edge"), inner.size + 2
    splines = BSpline.construct_fast(knots, np.eye(size), 3)
    values, at_knots, widths = splines(positions), splines(inner), np.diff(inner)
    gram = values.T @ (masses[:, None] * values) + 1e-4 * at_knots.T @ at_knots / size
    root = linalg.cholesky(gram + 1e-9 * np.eye(size))
    # By Marsden's identity, these are the splines' coefficients for 1, t and t².
    a, b, c = knots[1:-3], knots[2:-2], knots[3:-1]
    powers = np.c_[np.ones(size), (a + b + c) / 3, (a * b + a * c + b * c) / 3]
    basis = linalg.solve_triangular(root, linalg.qr(root @ powers)[0])
    roughness = splines(inner[:-1] + widths / 2, 3) * np.sqrt(widths)[:, None]
    rotation = linalg.svd(roughness @ basis[:, 3:], full_matrices=False)[2][::-1].T
    coefficients = np.c_[basis[:, 1:3], basis[:, 3:] @ rotation]
    return (coefficients * np.sign(coefficients[-1])).T @ values.T
