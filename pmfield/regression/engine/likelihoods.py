"""The likelihoods of a block of rows, as functions of each row's predictors."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy as np

from pmfield.data.support import Support
from pmfield.kernels.compile import Array
from pmfield.kernels.regression.components import COMPONENT_SIZE
from pmfield.kernels.regression.likelihood import (
    compute_information,
    score_cells,
)
from pmfield.regression.engine.axis import Axis
from pmfield.regression.engine.design import RowInformation
from pmfield.regression.engine.recording import Observed
from pmfield.regression.rows import Indices

MAX_LOG_SCALE = 50.0
MIN_SCALE = 3e-8  # On an axis. It keeps an exact function's scale above roundoff.
_MIN_INFORMATION_FRACTION = 0.02
# Rows share their information if these round alike: each component's predictors, and
# the limits and the log width of their cells, in scales.
_SHAPE_STEPS, _LIMIT_STEP = np.array([0.5, 0.4, 0.2, 0.15, 0.2]), 0.25
# In scales. Rounding this fine, or a limit this far out, costs under 2% of information.
_FINE_WIDTH, _FAR_LIMIT = 0.4, 3.5
_OUTWARDS = np.array([[-1], [1], [-1], [1]])


def _cache_last[T](method: Callable[[Any, Array], T]) -> Callable[[Any, Array], T]:
    """Reuse a method's result while its predictors stay the same."""

    @wraps(method)
    def cached(self: Any, predictors: Array) -> T:
        key = f"_last_{method.__name__}"
        last = getattr(self, key, None)
        if last is None or not np.array_equal(last[0], predictors):
            setattr(self, key, last := (predictors, method(self, predictors)))
        return last[1]

    return cached


class BaseLikelihood:
    """The base law on an axis, beside point masses whose probabilities are given."""

    def __init__(
        self,
        observed: Observed,
        axis: Axis,
        support: Support,
        contamination: float,
        atom_odds: Array,
    ) -> None:
        """`atom_odds` is each point mass's probability over the smooth part's."""
        self.contamination = contamination
        self.weights = observed.weights * observed.is_smooth

        def convert(y: Array) -> Array:
            return np.ascontiguousarray(axis.forward(y.clip(*support[:2])))

        edges, window = convert(observed.cells.edges), convert(observed.window.edges)
        first, last, start, stop = convert(observed.coarsening)
        with np.errstate(invalid="ignore"):
            widths = np.nan_to_num(last - first, posinf=1e6)
        anchors = np.nan_to_num(
            np.where(np.isinf(first), last, first), posinf=0, neginf=0
        )
        start, stop = np.clip([start, stop], window[:, 0], window[:, -1])
        self._limits = np.array([anchors, widths, start, stop, *window.T[[0, -1]]])
        bounds = convert(np.array(support[:2]))
        is_used = self.weights[:, None] > 0
        offsets = (observed.atom_likelihoods * atom_odds).sum(axis=1)
        self._cells = edges, observed.cells.weights * is_used, offsets, bounds
        offsets = (observed.atom_windows * atom_odds).sum(axis=1)
        self._windows = window, observed.window.weights * is_used, offsets, bounds
        self._is_cut = not (window[:, :2] == [-np.inf, np.inf]).all()
        is_exact = (edges[:, 0] == edges[:, -1]) & observed.is_smooth
        self._log_jacobians = np.zeros(len(edges)) - observed.log_widths
        self._log_jacobians[is_exact] = axis.compute_log_derivative(
            observed.cells.edges[is_exact, 0]
        )
        self.blur: Array | float = MIN_SCALE
        if observed.blur.any():
            fractions = observed.blur / np.maximum(
                np.ptp(observed.coarsening[:2], axis=0), 1e-300
            )
            self.blur = np.maximum(fractions * np.minimum(widths, 10), MIN_SCALE)

    @_cache_last
    def score(self, predictors: Array) -> tuple[Array, Array]:
        predictors, slopes = self._add_blur(predictors)
        logs, scores = score_cells(predictors, self.contamination, *self._cells)
        if self._is_cut:
            totals, gradients = score_cells(
                predictors, self.contamination, *self._windows
            )
            logs, scores = logs - totals, scores - gradients
        else:
            logs -= np.log1p(self._windows[2])
        scores[1] *= slopes
        return logs + self._log_jacobians, scores

    @_cache_last
    def inform(self, predictors: Array) -> RowInformation:
        predictors, slopes = self._add_blur(predictors)
        inverse_scales = np.exp(-predictors[1])
        limits = (self._limits - predictors[0]) * inverse_scales
        limits[1] = self._limits[1] * inverse_scales
        cases, index = _find_cases(predictors, limits)
        information = compute_information(
            cases[:-6], self.contamination, cases[-6:].T.copy()
        )
        factors = np.ones(predictors.shape)
        factors[0], factors[1] = inverse_scales, slopes
        return RowInformation(information, index, factors)

    def _add_blur(self, predictors: Array) -> tuple[Array, Array]:
        """Return new predictors, and their log scale's derivative in the old one."""
        predictors = predictors.copy()
        predictors[1] = predictors[1].clip(-MAX_LOG_SCALE, MAX_LOG_SCALE)
        variances = np.exp(2 * predictors[1])
        predictors[1] = np.log(variances + self.blur**2) / 2
        return predictors, variances / (variances + self.blur**2)


def _find_cases(predictors: Array, limits: Array) -> tuple[Array, Indices]:
    """Round the rows' shapes and limits, and return the distinct ones with an index.

    Information only scales the steps and the posterior, so a few percent do not matter.
    """
    component_count = len(predictors) // COMPONENT_SIZE
    steps = np.tile(_SHAPE_STEPS, component_count)[:, None]
    shapes = predictors[2:]
    is_constant = np.ptp(shapes, axis=1, keepdims=True) == 0
    shapes = np.where(is_constant, shapes, np.rint(shapes / steps) * steps)

    anchors, widths, ends = limits[0], limits[1], limits[2:]
    is_far = ends * _OUTWARDS > _FAR_LIMIT * component_count
    ends = np.where(
        is_far, _OUTWARDS * np.inf, np.rint(ends / _LIMIT_STEP) * _LIMIT_STEP
    )
    # A window that rounding has closed keeps one step.
    ends[3] = np.maximum(ends[3], ends[2] + _LIMIT_STEP)
    rounded = np.zeros((2, widths.size))
    if (is_coarse := widths > _FINE_WIDTH).any():
        anchors, widths = anchors[is_coarse], widths[is_coarse]
        edges = (anchors + widths / 2) % widths - widths / 2  # The nearest to z = 0.
        widths = np.exp(np.rint(np.log(widths) / _LIMIT_STEP) * _LIMIT_STEP)
        edges = np.rint(edges / _LIMIT_STEP) * _LIMIT_STEP * (widths > 1.5)
        rounded[:, is_coarse] = edges, widths
    cases = np.vstack([np.zeros((2, len(ends.T))), shapes, rounded, ends])
    keys = np.cos(np.arange(len(cases))) @ cases.clip(-1e3, 1e3)
    _, first, index = np.unique(keys.round(9), return_index=True, return_inverse=True)
    return np.ascontiguousarray(cases[:, first]), index


class CategoricalLikelihood:
    """Categories have probabilities in proportion to exp(basis @ predictors).

    A row's likelihood is their sum weighted by `likelihoods`, over that by `windows`.
    """

    def __init__(
        self, basis: Array, likelihoods: Array, windows: Array, weights: Array
    ) -> None:
        """`basis` is (categories, predictors), and the rest are (rows, categories)."""
        self.weights = weights
        self._basis, self._likelihoods = basis, likelihoods
        self._windows = windows[:1] if (windows == windows[0]).all() else windows

    def score(self, predictors: Array) -> tuple[Array, Array]:
        logs, posteriors, priors = self._compute_probabilities(predictors)
        return logs, ((posteriors - priors) @ self._basis).T

    @_cache_last
    def inform(self, predictors: Array) -> RowInformation:
        """Scale the information of a known category by the fraction that a row has."""
        _, posteriors, priors = self._compute_probabilities(predictors)
        basis, size = self._basis, len(predictors)
        means = basis.T @ priors.T
        products = (basis[:, None] * basis[:, :, None]).reshape(len(basis), -1)
        information = (products.T @ priors.T).reshape(size, size, -1)
        information -= means * means[:, None]
        missing = posteriors @ (basis**2).sum(axis=1) - ((posteriors @ basis) ** 2).sum(
            axis=1
        )
        fractions = 1 - missing / np.maximum(np.trace(information), 1e-300)
        factors = fractions.clip(_MIN_INFORMATION_FRACTION, 1) ** 0.5
        index = np.arange(factors.size) % information.shape[2]
        return RowInformation(information, index, np.tile(factors, (size, 1)))

    @_cache_last
    def _compute_probabilities(self, predictors: Array) -> tuple[Array, Array, Array]:
        if (predictors == predictors[:, :1]).all():
            predictors = predictors[:, :1]
        logs = predictors.T @ self._basis.T
        heights = np.exp(np.maximum(logs - logs.max(axis=1, keepdims=True), -300))
        posteriors, priors = self._likelihoods * heights, self._windows * heights
        totals = [p.sum(axis=1, keepdims=True) + 1e-300 for p in (posteriors, priors)]
        return (
            np.log(totals[0] / totals[1])[:, 0],
            posteriors / totals[0],
            priors / totals[1],
        )
