"""The search among base laws: their axis, steps and number of components."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from pmfield.data.support import Support
from pmfield.kernels.compile import Array
from pmfield.kernels.regression.components import (
    COMPONENT_SIZE,
    LOG_ODDS,
    LOG_SCALE,
    OFFSET,
    SKEW,
    TAIL,
)
from pmfield.regression.engine.axis import Axis, list_axes
from pmfield.regression.engine.candidates import Candidates
from pmfield.regression.engine.data import FeatureBlock, SampleData
from pmfield.regression.engine.features import Features
from pmfield.regression.engine.likelihoods import BaseLikelihood
from pmfield.regression.engine.recording import Observed
from pmfield.regression.engine.solver import Solution
from pmfield.regression.engine.steps import propose_steps
from pmfield.regression.engine.terms import Role, Term, create_constant, list_terms
from pmfield.regression.interface import Options

MAX_ROUNDS = 20
_MAX_INITIAL_ROUNDS = 12
_LEAST_SQUARES_ROUNDS = 2  # Until then, far rows pull on the fit, as a far group must.
_MAX_COMPONENTS, _ROWS_PER_COMPONENT = 4, 25
# Low, since Laplace's method overstates the evidence of components that overlap.
_LOG_PRIOR_PER_COMPONENT = -2.0
_MAX_CUT_FRACTION = 0.25
_MAX_STEP_ROUNDS = 4
# In nats. A model this far behind gets no weight, and is not developed further.
_MAX_DEFICIT = 8.0
_MAX_DEFICIT_WITHOUT_STEPS = 20.0
_MIN_LOCATION_SIZE = 0.1  # In units of the scale.
# A fit within these needs no mixture: its tail predictor, and any change of shape.
_PLAIN_TAILS, _MIN_SHAPE_PROBABILITY = (-0.1, 1.2), 0.3
_EM_STEPS, _EM_BINS = 40, 64


@dataclass(frozen=True, eq=False)
class Problem:
    """What all the base laws of one sample share."""

    observed: Observed
    block: FeatureBlock
    support: Support
    options: Options
    values: Array  # One typical value of each row, strictly within the support.
    atom_odds: Array
    contamination: float

    @property
    def weights(self) -> Array:
        return self.observed.weights * self.observed.is_smooth


@dataclass(eq=False)
class Base:
    """One base law and its fit."""

    problem: Problem
    axis: Axis
    solution: Solution
    log_prior: float = 0.0

    def __post_init__(self) -> None:
        self.data = self.create_data(self.problem.contamination)

    @property
    def component_count(self) -> int:
        return self.solution.design.predictor_count // COMPONENT_SIZE

    @property
    def log_joint(self) -> float:
        return self.log_prior + self.solution.log_evidence

    @property
    def name(self) -> str:
        count = self.component_count
        law = f"mixture of {count}" if count > 1 else "one component"
        return f"{law}, {self.axis.transform.name} axis"

    @property
    def is_strained(self) -> bool:
        """Whether it has a tail or a changing shape that a missing component causes."""
        is_censored = np.isinf(self.problem.observed.cells.edges).any()
        if is_censored and self.component_count > 1:
            return False  # A further one would go where the data show nothing.
        solution = self.solution
        changes = [p for e, p in solution.list_effects() if e.aspect == "shape"]
        tail = solution.get_intercept(2 + TAIL)
        return bool(
            max(changes, default=0) > _MIN_SHAPE_PROBABILITY
            or not _PLAIN_TAILS[0] < tail < _PLAIN_TAILS[1]
        )

    @property
    def is_mostly_cut(self) -> bool:
        """Whether the location is often beyond a bound, and so is not identified."""
        locations = self.solution.predict(self.problem.block)[0]
        lower, upper = self.axis.forward(np.array(self.problem.support[:2]))
        return bool(
            np.mean((locations < lower) | (locations > upper)) > _MAX_CUT_FRACTION
        )

    def create_data(self, contamination: float) -> SampleData:
        problem = self.problem
        likelihood = BaseLikelihood(
            problem.observed,
            self.axis,
            problem.support,
            contamination,
            problem.atom_odds,
        )
        return SampleData(problem.block, likelihood)

    def refine(
        self, min_log_joint: float = -math.inf, max_rounds: int = MAX_ROUNDS
    ) -> Base:
        self.solution.refine(self.data, max_rounds, min_log_joint - self.log_prior)
        return self

    def compute_residuals(self) -> Array:
        location, log_scale, *_ = self.solution.predict(self.problem.block)
        return (self.axis.forward(self.problem.values) - location) * np.exp(-log_scale)


def search_bases(
    problem: Problem, is_misfit: Callable[[Base], bool], is_linear: bool = False
) -> list[Base]:
    """Return the bases that were fitted, best first.

    A mixture is tried if its simpler parent `is_misfit`.
    """
    axes = list_axes(problem.values[problem.weights > 0], problem.support)
    axes = axes[:1] if is_linear else axes
    bases = _rank([_initialize(problem, axis).refine(max_rounds=1) for axis in axes])
    for base in bases:
        rivals = [other.log_joint for other in bases if not other.is_mostly_cut]
        base.refine(max(rivals, default=-math.inf) - _MAX_DEFICIT)
    bases = [base for base in bases if not base.is_mostly_cut] or bases
    floor = _rank(bases)[0].log_joint - _MAX_DEFICIT_WITHOUT_STEPS
    bases = _rank(
        [b for base in bases if base.log_joint > floor for b in _add_steps(base)]
    )

    parents = [bases[0]] if is_misfit(bases[0]) else []
    parents += [b for b in bases[1:2] if parents and b.axis != bases[0].axis]
    size = problem.weights.sum()
    for count in range(2, min(int(size // _ROWS_PER_COMPONENT), _MAX_COMPONENTS) + 1):
        children: list[Base] = []
        for parent in parents:
            starts: list[Base] = []
            for start in _split_components(parent, count):
                floor = _rank(bases + children + starts)[0].log_joint - _MAX_DEFICIT
                starts.append(start.refine(floor))
            # A component that keeps gaining is collapsing onto a curve of tied values.
            starts = [
                s
                for s in starts
                if s.solution.is_converged or s.solution.recent_gain < _MAX_DEFICIT
            ]
            children += _rank(starts)[:1]  # The others may be the same mode.
        best = bases[0]
        bases = _rank(bases + children)
        parents = [bases[0]] if bases[0] is not best and is_misfit(bases[0]) else []
    return bases


def _rank(bases: list[Base]) -> list[Base]:
    return sorted(bases, key=lambda base: -base.log_joint)


def _list_terms(
    features: Features, options: Options, spread: float, scale: float, count: int
) -> list[Term]:
    sizes = _MIN_LOCATION_SIZE * scale, max(spread, scale)
    # A mixture's components most often move. A changing scale would mimic that badly.
    scale_presence = 0.4 / count**3
    roles = [
        Role((0,), "location", sizes, 0.5, max_rank=1000, pair_rank=8, is_primary=True),
        Role(
            (1,),
            "scale",
            (0.1, 0.7),
            scale_presence,
            max_rank=24,
            pair_rank=3,
            is_primary=True,
        ),
    ]
    terms = [create_constant([0], 3 * spread), create_constant([1], 4.0)]
    for component in range(count):
        first = 2 + COMPONENT_SIZE * component
        presence = 0.5 / count
        terms.append(create_constant([first + SKEW], (0.1, 0.6), presence / count))
        terms.append(create_constant([first + TAIL], (0.35, 1.0), presence / count))
        roles.append(
            Role((first + SKEW,), "shape", (0.07, 0.4), presence / 4 / count**2, 6)
        )
        if count == 1:
            roles.append(Role((first + TAIL,), "shape", (0.1, 0.6), presence / 8, 4))
            continue
        roles.append(Role((first + OFFSET,), "shape", (0.4, 3.0), 1.5 * presence))
        roles.append(Role((first + LOG_SCALE,), "shape", (0.1, 0.7), presence / 4, 6))
        if component:
            terms.append(create_constant([first + LOG_ODDS], 1.5))
            terms.append(create_constant([first + OFFSET], 4.0))
            terms.append(create_constant([first + LOG_SCALE], 0.7))
            roles.append(
                Role((first + LOG_ODDS,), "shape", (0.3, 2.5), 0.4, pair_rank=2)
            )
    return terms + [
        term for role in roles for term in list_terms(features, role, options)
    ]


def _create_solution(
    problem: Problem, axis: Axis, scale: float | None, count: int
) -> Solution:
    """Return a model with no effects. A `scale` of None is the spread of the values."""
    u, weights = axis.forward(problem.values), problem.weights
    center = np.average(u, weights=weights)
    spread = float(np.average((u - center) ** 2, weights=weights) ** 0.5)
    terms = _list_terms(
        problem.block.features, problem.options, spread, scale or spread, count
    )
    solution = Solution(Candidates(terms, 2 + COMPONENT_SIZE * count), has_scale=True)
    solution.coefficients[:2] = solution.prior_means[:2] = center, math.log(spread)
    return solution


def _initialize(problem: Problem, axis: Axis) -> Base:
    """Fit the location alone, with a scale that follows the residuals down."""
    base = Base(problem, axis, solution := _create_solution(problem, axis, None, 1))
    terms = solution.candidates.terms
    is_location = (
        np.array([t.effect.aspect == "location" for t in terms]) & solution.is_allowed
    )
    is_allowed, solution.is_allowed = solution.is_allowed, is_location
    least_squares, weights = base.create_data(0.0), problem.weights
    is_exact = not np.ptp(problem.observed.cells.edges, axis=1).any()
    for index in range(_MAX_INITIAL_ROUNDS):
        previous = solution.coefficients[1]
        is_robust = index >= _LEAST_SQUARES_ROUNDS
        solution.refine(base.data if is_robust else least_squares, 1)
        residuals = np.abs(base.compute_residuals())
        typical = np.quantile(residuals, 0.9, weights=weights, method="inverted_cdf")
        if typical < 0.8 and is_exact:
            solution.coefficients[1] += math.log(max(typical / 1.2, 0.01))
        scale = math.exp(solution.coefficients[1])
        solution.candidates.hyperpriors.size_ranges[is_location, 0] = (
            _MIN_LOCATION_SIZE * scale
        )
        if abs(solution.coefficients[1] - previous) < 0.15:
            break
    solution.is_allowed = is_allowed
    return base


def _get_scale(base: Base) -> float:
    return math.exp(base.solution.coefficients[1])


def _add_steps(best: Base) -> list[Base]:
    """Add steps and steep ends to the features, while they raise the evidence."""
    bases = [best]
    for _ in range(_MAX_STEP_ROUNDS):
        tables, log_prior = propose_steps(best.solution, best.data)
        if not tables:
            break
        features = best.problem.block.features
        features = replace(features, tables=(*features.tables, *tables))
        problem = replace(
            best.problem, block=FeatureBlock(features, best.problem.block.x)
        )
        trial = _transfer(best, problem, best.log_prior + log_prior).refine(
            best.log_joint - _MAX_DEFICIT
        )
        if trial.log_joint < best.log_joint:
            bases = [*bases, trial]
            break
        bases = [best := trial, *bases]
    return _rank(bases)


def _transfer(base: Base, problem: Problem, log_prior: float) -> Base:
    solution = _create_solution(
        problem, base.axis, _get_scale(base), base.component_count
    )
    solution.inherit(base.solution, range(solution.design.predictor_count))
    return Base(problem, base.axis, solution, log_prior)


def _split_components(parent: Base, count: int) -> Iterator[Base]:
    """Yield starting points for `count` components, from the parent's residuals.

    A single component mimics changes in a mixture by its location and scale. So the
    further starts leave out its scale, and its location too.
    """
    yield _start_mixture(parent, count, (0, 1))
    effects = {e.aspect for e, p in parent.solution.list_effects() if p > 0.5}
    if count == 2 and "scale" in effects:
        yield _start_mixture(parent, count, (0,))
    if (
        count == 2
        and "location" in effects
        and len(parent.problem.block.features.columns) == 1
    ):
        yield _start_mixture(parent, count, ())


def _start_mixture(parent: Base, count: int, inherited: tuple[int, ...]) -> Base:
    problem, predictors = parent.problem, parent.solution.predict(parent.problem.block)
    center, log_scale = constants = np.average(
        predictors[:2], axis=1, weights=problem.weights
    )
    kept = [predictors[k] if k in inherited else constants[k] for k in (0, 1)]
    residuals = (parent.axis.forward(problem.values) - kept[0]) * np.exp(-kept[1])
    # Rows that are censored at one value would otherwise start a narrow component.
    is_beyond = problem.observed.cells.edges[:, [0, -1]] * [-1, 1] == np.inf
    excesses = np.random.default_rng(0).gamma(2, 0.5, residuals.size)
    residuals = residuals + is_beyond @ [-1, 1] * excesses
    weights, offsets, scales = _fit_normal_mixture(residuals, problem.weights, count)
    scale = math.exp(log_scale)
    solution = _create_solution(problem, parent.axis, scale * scales[0], count)
    solution.coefficients[:2] = center, log_scale
    solution.inherit(parent.solution, inherited)
    solution.coefficients[:2] += offsets[0] * scale, math.log(scales[0])
    starts = {
        LOG_ODDS: np.log(weights / weights[0]),
        OFFSET: (offsets - offsets[0]) / scales[0],
        LOG_SCALE: np.log(scales / scales[0]),
    }
    for t, term in enumerate(solution.candidates.terms[2:], 2):
        if term.is_fixed and not term.effect.covariates:
            component, role = divmod(int(term.columns[0, 0]) - 2, COMPONENT_SIZE)
            solution.coefficients[solution.candidates.get_span(t)] = starts[role][
                component
            ]
    # The components can be numbered in count! ways, of which Laplace's method sees one.
    log_prior = _LOG_PRIOR_PER_COMPONENT + math.log(count) + parent.log_prior
    return Base(problem, parent.axis, solution, log_prior)


def _fit_normal_mixture(z: Array, weights: Array, count: int) -> Array:
    """Return the weights, means and sds by EM on a histogram, heaviest first."""
    ends = np.quantile(z[weights > 0], [0.002, 0.998]) + np.array([-1e-3, 1e-3])
    masses, edges = np.histogram(z, _EM_BINS, tuple(ends), weights=weights)
    points, masses = (edges[1:] + edges[:-1]) / 2, masses / masses.sum()
    means = np.interp((np.arange(count) + 0.5) / count, masses.cumsum(), points)[
        :, None
    ]
    spread = masses @ (points - masses @ points) ** 2 + 1e-6
    variances, shares = np.full((count, 1), spread / count**2), np.ones((count, 1))
    for _ in range(_EM_STEPS):
        parts = (
            shares * np.exp(-((points - means) ** 2) / (2 * variances)) / variances**0.5
            + 1e-300
        )
        parts *= masses / parts.sum(axis=0)
        shares = parts.sum(axis=1, keepdims=True) + 1e-9
        means = parts @ points[:, None] / shares
        variances = (parts * (points - means) ** 2).sum(axis=1, keepdims=True) / shares
        variances += 0.01 * spread
    result = np.hstack([shares, means, variances**0.5])
    return result[np.argsort(-shares[:, 0])].T
