"""A heteroscedastic normal regression of one variable on the other."""

from dataclasses import dataclass

import numpy as np

from pmfield.bivariate.bases.base import (
    MAX_SCORE_RADIUS,
    RIDGE_BREAKPOINTS,
    Base,
    BaseTerms,
    Candidate,
)
from pmfield.bivariate.basis import evaluate_axis_basis, list_frequencies, map_to_angles
from pmfield.bivariate.coreset import Coreset
from pmfield.bivariate.quadrature import (
    Square,
    compute_normal_logpdf,
    map_to_line,
    stack_axes,
)
from pmfield.bivariate.smoothness import measure_coefficients
from pmfield.inference.laplace import (
    GaussianPrior,
    LaplaceResult,
    LogLikelihood,
    fit_laplace,
)
from pmfield.kernels.bivariate.basis import Indices
from pmfield.kernels.bivariate.smoothness import update_log_variance
from pmfield.kernels.compile import Array

_POLYNOMIAL_COUNT = 3  # Each curve is a quadratic plus cosines.
_MAX_LOG_SD = 14.0  # Of |log σ|, in units of the column's spread.
# The prior variances of the quadratic's coefficients, in μ and in log σ.
_POLYNOMIAL_VARIANCES = np.array([[1, 1, 1], [2, 0.25, 0.02]])
_INITIAL_VARIANCES = np.array([[300.0], [0.01]])  # Of the first cosine, in the same.
_INITIAL_SD = 0.37  # A small start keeps the noise from absorbing an oscillation.
_LOG_VARIANCE_TOLERANCE = 0.5
_MAX_ITERATIONS = 20
_BINS_PER_FUNCTION = 16  # Of the predictor, on which the regression is iterated.
_MAX_EVIDENCE_DEFICIT = 6.0  # In nats, of the direction that fits worse.
# If points stood for more rows than this, σ would collapse in the tails.
_MAX_MEAN_WEIGHT = 10


@dataclass(frozen=True, eq=False)
class Curve(Base):
    """f(x) × Normal(y | μ(x), σ(x)), where x is the `predictor_axis` and y the other.

    `coefficients` (2, k) give μ and log σ, which are constant outside `domain`. The
    field's coordinates are the normal score of x, and (y - μ) / σ.
    """

    predictor_axis: int
    domain: Array
    coefficients: Array

    @property
    def name(self) -> str:
        return "curve"

    @property
    def periodic(self) -> tuple[bool, bool]:
        return self.margins[self.predictor_axis].periodic, False

    @property
    def margin_factors(self) -> tuple[int, ...]:
        return (self.predictor_axis,)

    def evaluate(self, points: Array) -> BaseTerms:
        margin = self.margins[self.predictor_axis]
        x, y = points[self.predictor_axis], points[1 - self.predictor_axis]
        design, mean, log_sd = self._predict(x)
        sd = np.exp(log_sd)
        u = (y - mean) / sd
        logs = margin.density.logpdf(x) + compute_normal_logpdf(u) - log_sd
        capped = u.clip(-MAX_SCORE_RADIUS, MAX_SCORE_RADIUS)
        factors = np.array([capped / sd, capped * capped - 1])
        if not margin.periodic:  # No data constrain a tilt beyond their range.
            distance = np.minimum(x - self.domain[0], self.domain[1] - x)
            factors *= np.square(distance.clip(0, 1) ** 2)
        return BaseTerms(
            logs,
            (factors[:, None] * design).reshape(2 * len(design), -1),
            lambda: np.array([margin.to_angles(x), map_to_angles(u)]),
        )

    def find_breakpoints(self, axis: int, positions: Array) -> Array:
        if axis == self.predictor_axis:
            _, mean, log_sd = self._predict(positions)
            return mean[:, None] + np.exp(log_sd)[:, None] * RIDGE_BREAKPOINTS
        # A line of constant response may cross the curve several times.
        x = np.linspace(self.domain[0], self.domain[1], 1000)
        residuals = self._predict(x)[1] - positions[:, None]
        is_crossing = residuals[:, 1:] * residuals[:, :-1] < 0
        count = is_crossing.sum(axis=1).max() + 1
        starts = np.argsort(~is_crossing, axis=1, kind="stable")[:, :count]
        left = np.abs(np.take_along_axis(residuals, starts, 1))
        right = np.abs(np.take_along_axis(residuals, starts + 1, 1))
        return x[starts] + (x[1] - x[0]) * left / (left + right + 1e-300)

    def map_square(
        self, summands: Indices | int, square: Square
    ) -> tuple[Array, Array]:
        x, log_masses = self.margins[self.predictor_axis].map_interval(square[0])
        mean, log_sd = np.reshape(self._predict(x.ravel())[1:], (2, *x.shape))
        sd = np.exp(log_sd)
        lower, upper = self.margins[1 - self.predictor_axis].density.support()
        limits = (lower - mean) / sd, (upper - mean) / sd
        if lower == -np.inf and upper == np.inf:  # The same for every x.
            limits = lower, upper
        u, log_jacobian = map_to_line(square[1], *limits)
        y = np.clip(mean + sd * u, lower, upper)
        points = stack_axes(y, x) if self.predictor_axis else stack_axes(x, y)
        return points, log_masses + compute_normal_logpdf(u) + log_jacobian

    def _predict(self, x: Array) -> tuple[Array, Array, Array]:
        """Return the design matrix, μ and log σ."""
        count = self.coefficients.shape[1]
        design = _build_design(x, self.domain, count, self.periodic[0])
        mean, log_sd = self.coefficients @ design
        return design, mean, log_sd.clip(-_MAX_LOG_SD, _MAX_LOG_SD)


def _build_design(x: Array, domain: Array, count: int, periodic: bool) -> Array:
    """Return 1, x, x² and cosines, or on a circle a Fourier basis, as (count, n)."""
    if periodic:
        angles = 2 * np.pi * (x - domain[0]) / (domain[1] - domain[0])
        return evaluate_axis_basis(angles, count, True)
    x = x.clip(*domain)
    cosines = evaluate_axis_basis(
        map_to_angles(x), count - _POLYNOMIAL_COUNT + 1, False
    )
    return np.concatenate(([cosines[0], x, (x * x - 1) / 2], cosines[1:]))


class _RegressionLikelihood:
    """Of the coefficients of μ, followed by those of log σ.

    Each y is the mean of several values, which have `variances` about it.
    """

    def __init__(
        self, design: Array, y: Array, weights: Array, variances: Array
    ) -> None:
        self._design = design
        self._y = y
        self._weights = weights
        self._variances = variances

    def evaluate(self, coefficients: Array) -> float:
        mean, log_sd = coefficients.reshape(2, -1) @ self._design
        log_sd = log_sd.clip(-_MAX_LOG_SD, _MAX_LOG_SD)
        self._residuals = self._y - mean
        self._precisions = np.exp(-2 * log_sd)
        self._squares = (self._residuals**2 + self._variances) * self._precisions
        return -float(self._weights @ (self._squares / 2 + log_sd))

    def differentiate(self, coefficients: Array) -> tuple[Array, list[Array]]:
        design, weights, count = self._design, self._weights, len(self._design)
        precisions = weights * self._precisions
        factors = np.array(
            [precisions * self._residuals, weights * (self._squares - 1)]
        )
        gradient = (factors @ design.T).ravel()
        # With Fisher's information alone, an outlier would make log σ overshoot.
        curvatures = 2 * weights * np.maximum(self._squares / 10, 1)
        information = np.zeros((2 * count, 2 * count))
        information[:count, :count] = (design * precisions) @ design.T
        information[count:, count:] = (design * curvatures) @ design.T
        return gradient, [information]


class _LeastSquaresLikelihood:
    """Of a linear model with known variances, up to a constant."""

    def __init__(self, information: Array, sums: Array) -> None:
        self._information = information
        self._sums = sums

    def evaluate(self, coefficients: Array) -> float:
        return float(coefficients @ (self._sums - self._information @ coefficients / 2))

    def differentiate(self, coefficients: Array) -> tuple[Array, list[Array]]:
        return self._sums - self._information @ coefficients, [self._information]


def _fit_penalized(
    likelihood: LogLikelihood,
    start: Array,
    variances: Array,
    fixed_count: int,
    tolerance: float,
    max_iterations: int,
) -> tuple[LaplaceResult, float]:
    """Fit a curve for each row of prior `variances`, which are updated in place.

    The evidence sets the scale of each row, except for its first `fixed_count` entries.
    Also return the log Occam factor of those scales.
    """
    log_occams = np.zeros(len(variances))

    def update_prior(iterate: LaplaceResult) -> GaussianPrior | None:
        squares, determined = measure_coefficients(iterate)
        steps, count = [], variances.shape[1]
        for row in range(len(variances)):
            free = slice(row * count + fixed_count, (row + 1) * count)
            step, log_occams[row] = update_log_variance(squares[free], determined[free])
            steps.append([step])
        if max(abs(step) for (step,) in steps) < _LOG_VARIANCE_TOLERANCE:
            return None
        variances[:, fixed_count:] *= np.exp(steps)
        return GaussianPrior(1 / variances.ravel())

    result = fit_laplace(
        likelihood,
        GaussianPrior(1 / variances.ravel()),
        start,
        tolerance=tolerance,
        max_iterations=max_iterations,
        update_prior=update_prior,
    )
    return result, log_occams.sum()


def fit_curves(coreset: Coreset) -> list[Candidate]:
    """Regress each axis on the other, unless it is a circle or fits far worse."""
    factor = min(_MAX_MEAN_WEIGHT * coreset.weights.size / coreset.size, 1)
    coreset = coreset._replace(
        weights=factor * coreset.weights, size=factor * coreset.size
    )
    axes = [axis for axis in range(2) if not coreset.margins[1 - axis].periodic]
    fits = [_fit_curve(coreset, axis) for axis in axes]
    best = max((log_evidence for _, log_evidence in fits), default=0.0)
    return [
        c for c, log_evidence in fits if log_evidence > best - _MAX_EVIDENCE_DEFICIT
    ]


def _fit_curve(coreset: Coreset, axis: int) -> tuple[Candidate, float]:
    """Fit μ and log σ, each with the smoothness that the evidence prefers.

    Also return an approximate log evidence, which ignores the bounds. The curves need
    not have converged: they define a base, whose scores `PlaneSolver` then fits.
    """
    margin = coreset.margins[axis]
    x, y = coreset.points[axis], coreset.points[1 - axis]
    count = 2 * int(np.clip(2 * coreset.size**0.2, 7, 20)) + 1
    if margin.periodic:
        domain = np.array(margin.density.support())
        spectrum = (list_frequencies(count, True)[1:] / 2) ** -6.0
    else:
        domain = np.array([x.min() - 1, x.max() + 1])
        spectrum = ((1 + np.arange(1, count - _POLYNOMIAL_COUNT + 1) ** 2) / 2) ** -3.0
    fixed_count = count - spectrum.size
    variances = np.hstack(
        [_POLYNOMIAL_VARIANCES[:, :fixed_count], _INITIAL_VARIANCES * spectrum]
    )
    design = _build_design(x, domain, count, margin.periodic)
    weights, min_sd = coreset.weights, coreset.min_sds[1 - axis]
    gram = (design * weights) @ design.T

    def regress(target: Array, precision: float, row_variances: Array) -> Array:
        sums = design @ (weights * target)
        likelihood = _LeastSquaresLikelihood(precision * gram, precision * sums)
        # With the wrong σ, more updates of the smoothness would fit the noise.
        result, _ = _fit_penalized(
            likelihood, np.zeros(count), row_variances, fixed_count, 0.0, 1
        )
        return (
            result.mode
            if result.newton_step is None
            else result.mode + result.newton_step
        )

    # The start regresses y, and then the log residuals, which outliers hardly affect.
    mean = regress(y, _INITIAL_SD**-2, variances[:1])
    residuals = y - mean @ design
    squares = residuals**2 + min_sd**2 + 1e-30
    squares += np.exp(weights @ np.log(squares) / weights.sum()) / 30
    # For normal residuals, the 0.55 makes this an unbiased estimate of log σ.
    start = np.r_[mean, regress(np.log(squares) / 2 + 0.55, 1.0, variances[1:])]

    # Binning the residuals, and not y, keeps a thin ridge as thin as it is.
    fractions = (
        (x - domain[0]) / np.ptp(domain)
        if margin.periodic
        else map_to_angles(x) / np.pi
    )
    bins = (_BINS_PER_FUNCTION * count * fractions).astype(int)
    moments = weights, weights * x, weights * residuals, weights * residuals**2
    sums = np.array([np.bincount(bins, moment) for moment in moments])
    sums = sums[:, sums[0] > 0]
    centers, offsets, mean_squares = sums[1:] / sums[0]
    bin_design = _build_design(centers, domain, count, margin.periodic)
    likelihood = _RegressionLikelihood(
        bin_design,
        mean @ bin_design + offsets,
        sums[0],
        np.maximum(mean_squares - offsets**2, 0) + min_sd**2,
    )
    tolerance = 1 + 1e-4 * coreset.size
    result, log_occam = _fit_penalized(
        likelihood, start, variances, fixed_count, tolerance, _MAX_ITERATIONS
    )
    log_occam += coreset.log_occams[axis]
    log_margin = float(weights @ margin.density.logpdf(x))
    base = Curve(coreset.margins, axis, domain, result.mode.reshape(2, -1))
    candidate = Candidate(base, -result.mode, variances.ravel(), log_occam)
    return candidate, result.log_evidence + log_occam + log_margin
