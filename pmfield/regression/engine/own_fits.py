"""Find the groups that a fit of their own describes better than the shared models.

Their evidences are compared on the same cells: those between the recorded values of all
the groups. So a group's own rounding or heaps count only if they describe it better.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import chdtri, softmax, xlogy

from pmfield.core.atoms import Atoms
from pmfield.inference.averaging import compute_log_evidence
from pmfield.kernels.compile import Array
from pmfield.regression.engine.atoms import Cdf
from pmfield.regression.engine.distribution import SharedDistribution
from pmfield.regression.engine.groups import GroupDistribution, OwnFit
from pmfield.regression.engine.recording import fit_pooled
from pmfield.regression.engine.shared import SharedFit, SharedFitter
from pmfield.regression.interface import ConditionalDistribution
from pmfield.regression.rows import Indices, RowBlock, Sums
from pmfield.results.fit import Fit
from pmfield.univariate.posterior import FieldPosterior
from pmfield.univariate.row_removal import MIN_SHARING_ROWS

# Each group is unrelated with one of these probabilities, which have these priors.
_RATES = np.array([0.0, 0.05, 0.25, 1.0])
_RATE_PRIORS = np.array([0.6, 0.1, 0.05, 0.25])
# A smaller group is fitted alone only if its χ² per row shows that it lies far out.
_MIN_ROWS, _MIN_OUTLYING_STATISTIC = 8, 40.0
# An odd group's χ² is significant at this level among all the groups, and is this
# multiple of the median group's.
_ODD_LEVEL, _MIN_ODD_RATIO, _MAX_ODD_FRACTION = 0.3, 2.5, 1 / 3
_GAIN_POWER = 0.6  # It tempers the evidence, as for the shared models.
_BATCH_SIZE, _MAX_COMPARED = 6, 200
_MIN_WEIGHT, _CERTAIN_WEIGHT = 0.1, 0.95
_RANK_EDGES = np.array([0.02, 0.07, *np.arange(1, 6) / 6, 0.93, 0.98])


class Separation(NamedTuple):
    distribution: ConditionalDistribution
    probabilities: Array  # That each group is unrelated to the others.
    excluded_levels: Indices  # The groups that the shared models were fitted without.
    log_factor: float  # The change in the log evidence, from that of the shared models.


def separate_groups(fitter: SharedFitter, whole: SharedFit) -> Separation:
    """Give groups their own fits, if the only covariate is a factor."""
    columns, options = fitter.columns, fitter.options
    probabilities = np.zeros(columns[0].level_count if len(columns) == 1 else 0)
    rest, excluded = whole, np.empty(0, np.intp)
    if probabilities.size < 2 or not whole.distribution.models or options.excluded:
        return Separation(whole.distribution, probabilities, excluded, 0.0)

    groups = _Groups(fitter, whole)
    weights, log_factor = groups.weigh(whole, excluded)
    can_exclude = options.pooling and not options.included
    if can_exclude and (odd := _find_odd_groups(fitter.sample)).size:
        refit = fitter.exclude(odd).fit()
        other_weights, other_factor = groups.weigh(refit, odd)
        other_factor += groups.compute_exclusion_gain(refit, odd)
        if other_factor > log_factor:
            rest, excluded = refit, odd
            weights, log_factor = other_weights, other_factor

    levels = [level for level, weight in weights.items() if weight > _MIN_WEIGHT]
    own_fits = {}
    for level, fit in zip(levels, groups.fit_all_rows(levels), strict=True):
        weight = 1.0 if weights[level] > _CERTAIN_WEIGHT else weights[level]
        own_fits[level] = OwnFit(fit, weight, _get_point_masses(fit))
        probabilities[level] = weight
    shared = rest.distribution
    distribution = GroupDistribution(shared, own_fits) if own_fits else shared
    return Separation(distribution, probabilities, excluded, log_factor)


class _Groups:
    """The groups of a sample, each of which is fitted alone at most once."""

    def __init__(self, fitter: SharedFitter, whole: SharedFit) -> None:
        self._fitter, self._whole, self._sample = fitter, whole, fitter.sample
        self._edges = _find_cell_edges(self._sample)
        levels = self._sample.x[:, 0].astype(np.intp)
        order = levels.argsort(kind="stable")
        self._members = np.split(order, np.bincount(levels).cumsum()[:-1])
        self._fits: dict[int, Fit] = {}

    def weigh(
        self, rest: SharedFit, excluded: Indices
    ) -> tuple[dict[int, float], float]:
        """Fit groups alone, the oddest first, until a batch of them gains nothing.

        Return their weights on their own fits, and the log of the factor by which
        those change the evidence of `rest`, which was fitted without `excluded`.
        """
        shared, pooling = rest.distribution, self._fitter.options.pooling
        levels = [k for k in _rank_levels(self._sample, shared) if k not in excluded]
        # An own fit saves its group's part of the shared models' Occam term.
        occam = rest.occam / (self._fitter.columns[0].level_count - excluded.size)
        gains: list[float] = []
        for index, level in enumerate(levels):
            if pooling and index and not index % _BATCH_SIZE:
                recent = gains[-_BATCH_SIZE:]
                if index > _MAX_COMPARED or (max(recent) < 4 and sum(recent) < 0):
                    break
            gains.append(occam + self._compute_gain(level, shared))
        if not pooling:
            return dict.fromkeys(levels, 1.0), sum(gains)
        values, counts = np.array(gains), (excluded.size, len(levels) - len(gains))
        weights = _weigh_gains(_GAIN_POWER * values, *counts)[0]
        weights *= 1 - self._whole.null_probability
        by_level = dict.fromkeys(excluded.tolist(), 1.0)
        by_level.update(zip(levels, weights.tolist(), strict=False))
        return by_level, _weigh_gains(values, *counts)[1]

    def compute_exclusion_gain(self, rest: SharedFit, levels: Indices) -> float:
        """Return the log Bayes factor for `rest` and own fits of `levels`."""
        whole = self._whole
        gain = sum(self._compute_gain(k, whole.distribution) for k in levels.tolist())
        index = np.flatnonzero(~np.isin(self._sample.x[:, 0], levels))
        cdfs = (
            partial(fit.distribution.evaluate, "cdf", x=self._sample.x[index])
            for fit in (rest, whole)
        )
        gain += rest.size * self._compare_scores(index, *cdfs)
        return gain + whole.occam - rest.occam

    def fit_all_rows(self, levels: list[int]) -> list[Fit]:
        """Return the groups' own fits, with any rows that the sample lacks."""
        if not (levels and self._fitter.is_sampled):
            return [self._fit_sample(level) for level in levels]
        (blocks,) = self._fitter.source.sum_blocks(partial(_collect_rows, levels))
        rows = RowBlock(
            *map(np.concatenate, zip(*(block[:-1] for block in blocks), strict=True))
        )
        return [self._fit(rows.take(np.flatnonzero(rows.x[:, 0] == k))) for k in levels]

    def _fit(self, rows: RowBlock) -> Fit:
        return fit_pooled(
            rows, self._whole.distribution.support, self._fitter.options.ties
        )

    def _fit_sample(self, level: int) -> Fit:
        if level not in self._fits:
            self._fits[level] = self._fit(self._sample.take(self._members[level]))
        return self._fits[level]

    def _compute_gain(self, level: int, shared: SharedDistribution) -> float:
        """Return the log likelihood ratio for the own fit, less its Occam term."""
        index, fit = self._members[level], self._fit_sample(level)
        shared_cdf = partial(shared.evaluate, "cdf", x=self._sample.x[index])
        gain = fit.size * self._compare_scores(index, fit.cdf, shared_cdf)
        return gain - _compute_occam(fit)

    def _compare_scores(self, index: Indices, first: Cdf, second: Cdf) -> float:
        """Return the mean log ratio of the probabilities of these rows' cells."""
        rows, edges = self._sample.take(index), self._edges[:, index]
        ratios = _score_cells(rows, edges, first) - _score_cells(rows, edges, second)
        return float(np.average(ratios, weights=rows.counts * rows.weights))


def _collect_rows(levels: list[int], rows: RowBlock) -> Sums:
    return ([rows.take(np.flatnonzero(np.isin(rows.x[:, 0], levels)))],)


def _get_point_masses(fit: Fit) -> Atoms:
    tie_model, (values, masses) = fit.contents.tie_model, fit.atoms
    is_kept = np.isin(values, tie_model.values[tie_model.is_point_mass > 0]) | (
        values.size == 1
    )
    is_kept &= masses * fit.size >= MIN_SHARING_ROWS - 0.5
    return Atoms(values[is_kept], masses[is_kept])


def _find_cell_edges(rows: RowBlock) -> Array:
    """Return each row's interval or, for a value, the midpoints to its neighbours."""
    is_point = rows.lower == rows.upper
    values, index = np.unique_inverse(rows.lower[is_point])
    middles = np.r_[-np.inf, (values[1:] + values[:-1]) / 2, np.inf]
    edges = np.array([rows.lower, rows.upper])
    edges[:, is_point] = middles[index], middles[index + 1]
    return edges


def _rank_levels(rows: RowBlock, shared: SharedDistribution) -> list[int]:
    """Return the groups that can be fitted alone, least uniform ranks first."""
    if rows.noise.any() or rows.likelihoods is not None:
        return []
    levels = rows.x[:, 0].astype(np.intp)
    ends = shared.evaluate(
        "cdf", np.array([np.nextafter(rows.lower, -np.inf), rows.upper]), rows.x
    )
    statistics = _test_uniformity(ends, levels, rows.counts)
    sizes = np.bincount(levels, rows.counts * np.isfinite(rows.upper - rows.lower))
    is_outlying = (sizes > 1) & (statistics > _MIN_OUTLYING_STATISTIC * sizes)
    order = np.argsort(-statistics, kind="stable")
    return order[((sizes >= _MIN_ROWS) | is_outlying)[order]].tolist()


def _find_odd_groups(rows: RowBlock) -> Indices:
    """Return the few groups, if any, whose standardised shape is unlike the others'.

    They would make the shared models too loose for the rest.
    """
    if (
        not np.array_equal(rows.lower, rows.upper)
        or rows.noise.any()
        or rows.likelihoods is not None
    ):
        return np.empty(0, np.intp)
    levels = rows.x[:, 0].astype(np.intp)
    by_level = pd.Series(rows.lower).groupby(levels)
    z = ((rows.lower - by_level.transform("mean")) / by_level.transform("std")).fillna(
        0
    )
    ends = np.array([z.rank(method="min") - 1, z.rank(method="max")]) / z.size
    statistics, sizes = (
        _test_uniformity(ends, levels, rows.counts),
        np.bincount(levels, rows.counts),
    )
    critical = chdtri(_RANK_EDGES.size, _ODD_LEVEL / statistics.size)
    threshold = max(critical, _MIN_ODD_RATIO * np.median(statistics))
    odd = np.flatnonzero((statistics > threshold) & (sizes >= _MIN_ROWS))
    return odd if odd.size <= _MAX_ODD_FRACTION * statistics.size else odd[:0]


def _test_uniformity(ranks: Array, levels: Indices, counts: Array) -> Array:
    """Return each level's Pearson statistic for the (2, rows) intervals of `ranks`."""
    below = (_RANK_EDGES[:, None] - ranks[0]) / np.maximum(ranks[1] - ranks[0], 1e-12)
    fractions = np.diff(below.clip(0, 1), axis=0, prepend=0, append=1) * counts
    observed = np.array([np.bincount(levels, row) for row in fractions])
    expected = np.diff(_RANK_EDGES, prepend=0, append=1)[:, None] * observed.sum(axis=0)
    return ((observed - expected) ** 2 / (expected + 1e-9)).sum(axis=0)


def _score_cells(rows: RowBlock, edges: Array, cdf: Cdf) -> Array:
    """Return the log probability of each row's cell, within its limits."""
    below = cdf(np.vstack([edges, rows.lower_limits, rows.upper_limits]))
    return np.log((below[1] - below[0]).clip(1e-16) / (below[3] - below[2]).clip(1e-16))


def _compute_occam(fit: Fit) -> float:
    atom_count = np.count_nonzero(fit.contents.tie_model.atom_counts)
    occam = np.log(fit.size + 1) / 2 * atom_count
    if isinstance(posterior := fit.contents.posterior, FieldPosterior):
        values = np.array([c.penalized_log_likelihood for c in posterior.components])
        occam += softmax(posterior.log_joints) @ values
        occam += posterior.log_constant - posterior.log_evidence
    return float(occam)


def _weigh_gains(
    gains: Array, excluded_count: int, skipped_count: int
) -> tuple[Array, float]:
    """Return each group's weight on its own fit, and the log of the mean gain.

    The excluded groups are certainly unrelated, and the skipped ones are not.
    """
    with np.errstate(divide="ignore"):
        own = np.log(_RATES[:, None]) + gains
        either = np.logaddexp(own, np.log1p(-_RATES[:, None]))
        priors = np.log(_RATE_PRIORS * [1, 1, 1, not skipped_count])
    log_joints = priors + xlogy(excluded_count, _RATES) + either.sum(axis=1)
    return softmax(log_joints) @ np.exp(own - either), compute_log_evidence(log_joints)
