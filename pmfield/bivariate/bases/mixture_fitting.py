"""EM fits of the elliptical bases, and a greedy search for the number of normals."""

import math
from typing import NamedTuple

import numpy as np

from pmfield.bivariate.bases.base import Candidate
from pmfield.bivariate.bases.mixture import (
    Mixture,
    compute_log_areas,
    compute_relative_factors,
    whiten_points,
)
from pmfield.bivariate.coreset import Coreset
from pmfield.kernels.bivariate.mixture import (
    compute_insertion_gains,
    compute_responsibilities,
    fill_log_densities,
    integrate_moments,
    run_em,
    sum_observed_moments,
    update_normal,
)
from pmfield.kernels.compile import Array
from pmfield.kernels.vector import exponentiate, take_logs

_UNIT_ELLIPSE = np.array([1.0, 0, 0, 1, 0, 1])
_NEGLIGIBLE_PRIOR = np.array([1e-16, 0, 0, 1, 0, 1])  # See `update_normal`.
_DEGREES = np.array([1, 1.4, 2, 2.5, 3, 3.6, 4.5, 6, 8, 11, 16, 25, 50])
# Of the coefficients of a normal's scores: log mass, means, log variances and shear.
_PRIOR_VARIANCES = np.array([1.0, 1, 1, 2, 2, 1])
_LOG_ODDS_PER_NORMAL = -3.3  # The prior on the number of normals is geometric.
_MAX_NORMALS = 16
_PROPOSAL_COUNT = 32  # Of each size.
_PROPOSAL_SIZES = 0.04, 0.12, 0.35  # Relative to the reference ellipse.
_TRIAL_ITERATIONS = 5
_EM_ITERATIONS = 30


class MixtureFit(NamedTuple):
    ellipses: Array
    log_likelihood: float
    log_evidence: float


def fit_ellipses(coreset: Coreset) -> tuple[list[Candidate], Array]:
    """Return a normal, and a Student unless it is nearly normal; and its ellipse."""
    ellipse = _fit_normal(coreset)
    bases = [Mixture(coreset.margins, ellipse[None], math.inf, ellipse)]
    student = _fit_student(coreset)
    if student.degrees < _DEGREES[-1]:
        bases.append(student)
    return list(map(_create_candidate, bases)), student.reference


def _fit_normal(coreset: Coreset) -> Array:
    ones = np.ones(coreset.weights.size)
    # The second pass, in whitened coordinates, is precise for a thin ridge.
    return _match_moments(coreset, ones, _match_moments(coreset, ones, _UNIT_ELLIPSE))


def _match_moments(coreset: Coreset, factors: Array, start: Array) -> Array:
    """Return the ellipse of the points, with their weights multiplied by `factors`."""
    ellipse = start.copy()
    sums = sum_observed_moments(ellipse, coreset.points, coreset.weights, factors)
    update_normal(ellipse, sums, _NEGLIGIBLE_PRIOR)
    ellipse[0] = 1
    return ellipse


def _fit_student(coreset: Coreset) -> Mixture:
    """Run EM from the unit ellipse, which outliers have not stretched."""
    ellipse = _UNIT_ELLIPSE
    degrees = 4.0
    previous = -np.inf
    squares = (coreset.points**2).sum(axis=0)
    for iteration in range(2 * _EM_ITERATIONS):
        ellipse = _match_moments(coreset, (degrees + 2) / (degrees + squares), ellipse)
        (u,), (v,) = whiten_points(ellipse[None], coreset.points)
        squares = u * u + v * v
        if iteration % 3 < 2:
            continue
        # The degrees and the scale trade off, so each is tried at one median radius.
        medians = _DEGREES * (4 ** (1 / _DEGREES) - 1)
        scales = medians / (degrees * (4 ** (1 / degrees) - 1))
        logs = 1 + np.outer(scales / _DEGREES, squares)
        take_logs(logs.reshape(-1))
        logs = coreset.size * np.log(scales) - (_DEGREES / 2 + 1) * (
            logs @ coreset.weights
        )
        best = logs.argmax()
        degrees = float(_DEGREES[best])
        squares = squares * scales[best]
        log_likelihood = logs[best] - coreset.size * compute_log_areas(ellipse[None])[0]
        ellipse[[3, 5]] /= np.sqrt(scales[best])
        if log_likelihood - previous < 0.2 or degrees == _DEGREES[-1]:
            break
        previous = log_likelihood
    return Mixture(coreset.margins, ellipse[None], degrees, ellipse)


class MixtureSearch:
    """A greedy search that adds one normal at a time, while the evidence rises.

    Its evidence is approximate, as if no normals overlapped.
    """

    def __init__(self, coreset: Coreset, reference: Array) -> None:
        self._coreset = coreset
        self._reference = reference
        self._bounds = np.array([m.density.support() for m in coreset.margins])
        self._proposals = _propose_normals(coreset, reference)
        self._densities = np.empty((len(self._proposals), coreset.weights.size))
        fill_log_densities(self._proposals, coreset.points, self._densities)
        exponentiate(self._densities.reshape(-1))
        self._fits: list[MixtureFit] = []
        self._failure_count = 0
        self.last = self._run_em(_fit_normal(coreset)[None], _EM_ITERATIONS, 0.1)
        self.best_log_evidence = self.last.log_evidence
        self.gain = math.inf  # Of the last mixture over the best one before it.

    @property
    def is_finished(self) -> bool:
        size = self._coreset.size
        max_count = min(size / 8, 4 + 2 * math.log10(size), _MAX_NORMALS)
        return self._failure_count >= 2 or len(self.last.ellipses) >= max_count

    def add_normal(self) -> None:
        """Insert a normal or split one, whichever is best after a few steps of EM."""
        coreset, ellipses = self._coreset, self.last.ellipses
        points, weights, size = coreset.points, coreset.weights, coreset.size
        responsibilities = np.empty((len(ellipses), weights.size))
        logs = compute_responsibilities(ellipses, points, responsibilities)
        logs -= np.log(
            sum(e[0] * integrate_moments(e, self._bounds)[0] for e in ellipses)
        )
        inverse_density = np.exp(-np.maximum(logs, -200))
        masses, gains = compute_insertion_gains(
            self._densities, inverse_density, weights
        )
        inserted = np.vstack([ellipses, self._proposals[gains.argmax()]])
        inserted[-1, 0] = mass = masses[gains.argmax()]
        inserted[:-1, 0] *= 1 - mass
        splits = _propose_splits(
            ellipses, points, responsibilities * weights, self._reference
        )
        trials = [self._run_em(e, _TRIAL_ITERATIONS, 0.0) for e in [inserted, *splits]]
        fit = max(trials, key=lambda trial: trial.log_evidence)
        fit = self._run_em(fit.ellipses, _EM_ITERATIONS, 0.05 + 1e-5 * size)
        # A normal may have lost all its points.
        if not fit.ellipses[:, 0].min() * size > 0.1:
            self._failure_count = 2
            return
        self._fits.append(fit)
        self.last, self.gain = fit, fit.log_evidence - self.best_log_evidence
        if self.gain > 0:
            self.best_log_evidence, self._failure_count = fit.log_evidence, 0
        else:
            self._failure_count += 2 if self.gain < -6 else 1

    def create_candidates(self, min_log_evidence: float) -> list[Candidate]:
        """Return the best two mixtures, unless far below `min_log_evidence`."""
        threshold = max(self.best_log_evidence - 5, min_log_evidence - 12)
        margins, reference = self._coreset.margins, self._reference
        return [
            _create_candidate(Mixture(margins, fit.ellipses, math.inf, reference))
            for fit in sorted(self._fits, key=lambda fit: -fit.log_evidence)[:2]
            if fit.log_evidence > threshold
        ]

    def _run_em(
        self, ellipses: Array, max_iterations: int, tolerance: float
    ) -> MixtureFit:
        """Fit `ellipses` in place."""
        coreset, prior = self._coreset, self._reference.copy()
        prior[0] = 1
        data = coreset.points, coreset.weights, self._bounds, prior, coreset.min_sds
        log_likelihood = run_em(ellipses, *data, max_iterations, tolerance)
        # Each normal has 5 parameters.
        penalty = 2.5 * np.log1p(coreset.size * ellipses[:, 0]).sum()
        log_occam = _compute_log_prior(ellipses, self._reference) - penalty
        return MixtureFit(ellipses, log_likelihood, log_likelihood + log_occam)


def _create_candidate(base: Mixture) -> Candidate:
    variances = _PRIOR_VARIANCES.repeat(len(base.ellipses))
    log_prior = _compute_log_prior(base.ellipses, base.reference)
    return Candidate(base, np.zeros(variances.size), variances, log_prior)


def _compute_log_prior(ellipses: Array, reference: Array) -> float:
    """Return the log prior of the number of normals, and of their means and shapes.

    The mean of a small normal is precise, so it has a small prior probability.
    """
    count = len(ellipses)
    if count == 1:
        return 0.0
    factors = compute_relative_factors(ellipses, reference)
    log_areas = np.log(factors[:, 0, 0] * factors[:, 1, 1])
    log_elongations = np.log((factors * factors).sum(axis=(1, 2)) / 2) - log_areas
    log_sizes = np.minimum(log_areas, 0) - 2 * np.log1p(log_areas**2 / 16)
    log_prior = (log_sizes - log_elongations).sum()
    log_orderings = math.lgamma(count + 1)
    return float(log_prior + log_orderings + (count - 1) * _LOG_ODDS_PER_NORMAL)


def _propose_normals(coreset: Coreset, reference: Array) -> Array:
    """Return small normals at evenly spaced quantiles of the points."""
    # The irregular slope and offset avoid ties among points on a lattice.
    order = np.argsort(coreset.points[0] + 0.618 * coreset.points[1])
    cdf = coreset.weights[order].cumsum() / coreset.size
    quantiles = (np.arange(_PROPOSAL_COUNT) + 0.4321) / _PROPOSAL_COUNT
    means = coreset.points[:, order[np.searchsorted(cdf, quantiles)]].T
    proposals = np.tile(reference, (_PROPOSAL_COUNT * len(_PROPOSAL_SIZES), 1))
    proposals[:, 1:3] = np.tile(means, (len(_PROPOSAL_SIZES), 1))
    proposals[:, [3, 5]] *= np.repeat(_PROPOSAL_SIZES, _PROPOSAL_COUNT)[:, None]
    return proposals


def _propose_splits(
    ellipses: Array, points: Array, weights: Array, reference: Array
) -> list[Array]:
    """Return ways to split the normal whose third and fourth moments fit worst."""
    u, v = whiten_points(ellipses, points)
    z = u + 1j * v
    z_squared = z * z
    squares = np.minimum(u * u + v * v, 25)
    terms = z * squares, z_squared * z, z_squared * squares, z_squared * z_squared
    moments = np.array([np.einsum("kn,kn->k", weights, term) for term in terms])
    kurtosis = np.einsum("kn,kn->k", weights, squares * squares - 8)
    # Each moment is divided by its variance under a normal.
    misfit = (
        np.abs(moments).T ** 2 @ [1 / 8, 1 / 24, 1 / 48, 1 / 192] + kurtosis**2 / 64
    )
    worst = int(np.argmax(misfit / (weights.sum(axis=1) + 10)))

    angles = [np.angle(moments[0, worst]), np.angle(-moments[2, worst]) / 2]
    if len(ellipses) > 1:
        relative_factor = compute_relative_factors(ellipses, reference)[worst]
        major_axis = np.linalg.svd(relative_factor)[2][0]
        angles.append(np.arctan2(major_axis[1], major_axis[0]))
    else:
        angles.append(np.angle(moments[1, 0]) / 3)
    mass, mean_x, mean_y, sd_x, slope, sd_y = ellipses[worst]
    factor = np.array([[sd_x, 0], [slope * sd_x, sd_y]])
    pairs = []
    for angle in angles:  # Each pair keeps the mean and the covariance.
        shift = 0.8 * factor @ [np.cos(angle), np.sin(angle)]
        xx, xy = (factor @ factor.T - np.outer(shift, shift))[0]
        half = [mass / 2, mean_x, mean_y, xx**0.5, xy / xx, 0.6 * sd_x * sd_y / xx**0.5]
        pairs.append(np.array([half, half]))
        pairs[-1][:, 1:3] += [shift, -shift]
    if kurtosis[worst] > 0:  # A narrow and a wide normal with the same mean.
        pairs.append(
            ellipses[worst] * [[0.7, 1, 1, 0.6, 1, 0.6], [0.3, 1, 1, 1.6, 1, 1.6]]
        )
    others = np.delete(ellipses, worst, axis=0)
    return [np.vstack([others, pair]) for pair in pairs]
