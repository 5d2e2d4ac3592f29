"""Fit the models that all rows share, in stages: point masses, base laws, fields."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit

from pmfield.core.density import Density
from pmfield.data.support import Support
from pmfield.inference.averaging import average_models, compute_log_evidence
from pmfield.inference.calibration import UNCALIBRATED, Calibration
from pmfield.inference.convergence import warn_not_converged
from pmfield.kernels.compile import Array
from pmfield.regression.engine.association import compute_log_bayes_factor
from pmfield.regression.engine.atoms import (
    PointMasses,
    build_category_basis,
    create_category_solution,
    fit_favourites,
)
from pmfield.regression.engine.data import Data, FeatureBlock, SampleData, StreamedData
from pmfield.regression.engine.distribution import SharedDistribution
from pmfield.regression.engine.features import build_features
from pmfield.regression.engine.field import create_field_solution
from pmfield.regression.engine.laws import BELOW, SmoothModel
from pmfield.regression.engine.predictors import extract_predictors
from pmfield.regression.engine.recording import fit_recording
from pmfield.regression.engine.search import MAX_ROUNDS, Base, Problem, search_bases
from pmfield.regression.engine.solver import Solution
from pmfield.regression.engine.stages import Stages
from pmfield.regression.engine.weighting import fit_weighting
from pmfield.regression.interface import Options
from pmfield.regression.rows import Column, Indices, RowBlock, RowSource, choose_sample
from pmfield.univariate.row_removal import remove_rare_cells

# The models are chosen on this many rows, and the best is then refitted to all of them.
SAMPLE_SIZE = 16_384
# A round over n rows is slow, so another follows only a gain of (n / this)² nats.
_ROWS_PER_TOLERANCE, _MAX_FINAL_ROUNDS, _FINAL_STEPS = 10_000, 15, 6
# An effect and none have even prior odds, but the draws discount the odds of none: by
# these factors for 1, 2, 3 and more slopes or differences. A single one cannot show
# that effects are absent. Undiscounted, its 90% interval covers as little as 0.55.
_NULL_DRAW_FACTORS = 1 / 24, 1 / 9, 1 / 5, 1 / 3
_MIN_SMOOTH_ROWS = 4
_MIN_WEIGHT = 0.02  # Of the heaviest model. Each model slows every prediction.
_CALIBRATION = Calibration(evidence_power=0.4, sd_inflation=1.06)
# The density of least expected Hellinger distance adds half the posterior variance.
_PREDICTIVE_WEIGHT = 0.5
_CONFINEMENT_PAIRS = 10
_DECISIVE_LOG_BAYES_FACTOR = 20.0  # If a sample reaches it, no more rows are read.
_TAIL_MARGIN = 1.2  # Tails are thinned beyond this multiple of the data's reach.
_MAX_INFLATION = 0.25
_CONTAMINATION = 0.5  # In rows.
_FAVOURITE_ROWS = 2000  # Enough to average a favourite value's mass over.
_ALTERNATIONS = (
    2  # Between the point masses and the base, if rows may belong to either.
)
_MISFIT_LOG_BAYES_FACTOR = 1.0  # Of a field, above which a mixture is tried.
# With fewer rows in a level, its effect can absorb a mode and hide that misfit.
_MIN_LEVEL_SIZE = 50
# With fewer in a sample, a mixture would stand for the effects of the levels.
_MIN_SAMPLED_LEVEL_SIZE = 5


class SharedFit(NamedTuple):
    distribution: SharedDistribution
    weights: Array  # Of its models, given that there is an effect.
    solutions: list[tuple[Solution, Solution]]  # Each model's base and field.
    categories: Solution | None
    log_evidence: float
    size: float  # The effective number of rows in the sample.
    log_bayes_factor: float  # For any effect.
    null_probability: float

    @property
    def occam(self) -> float:
        """The log likelihood less the log evidence, averaged over the models."""
        terms = [base.occam + field.occam for base, field in self.solutions]
        return float(self.weights @ terms) + (
            self.categories.occam if self.categories else 0.0
        )


def _choose_null_draw_factor(columns: Sequence[Column]) -> float:
    count = sum(max(column.level_count - 1, 1) for column in columns)
    return _NULL_DRAW_FACTORS[min(count, len(_NULL_DRAW_FACTORS)) - 1]


class SharedFitter:
    """The steps of one fit, and the state that they share."""

    def __init__(
        self,
        source: RowSource,
        columns: Sequence[Column],
        support: Support,
        options: Options,
        excluded_levels: Sequence[int] | np.ndarray = (),
    ) -> None:
        """`excluded_levels` are those of a single factor whose rows are left out."""
        self.source, self.columns, self.options = source, columns, options
        self._support = support
        self.is_sampled = source.row_count > SAMPLE_SIZE
        sample = source.take(choose_sample(source.row_count, SAMPLE_SIZE))
        if len(excluded_levels):
            sample = sample.take(
                np.flatnonzero(~np.isin(sample.x[:, 0], excluded_levels))
            )
        self.sample = sample
        self._block = FeatureBlock(
            build_features(sample.x, sample.counts, columns), sample.x
        )

        weighting = fit_weighting(source, sample, self._block, excluded_levels)
        relative = sample._replace(weights=weighting.compute_relative(sample))
        self.recording, self.pooled = fit_recording(relative, support, options)
        # Duplicates are one cause of autocorrelation.
        design_effect = max(
            self.recording.tie_model.design_effect, options.autocorrelation_time
        )
        self.stages = Stages(self.recording, weighting, design_effect)
        self.size = weighting.size / design_effect
        self._observed = self.stages.observe(sample)
        self._categories: Solution | None = None
        # The Laplace approximation is too narrow if the levels have few rows each.
        self._level_count = sum(column.level_count for column in columns)
        inflation = _CALIBRATION.sd_inflation + min(
            self._level_count / self.size, _MAX_INFLATION
        )
        self._calibration = _CALIBRATION._replace(sd_inflation=inflation)

    def exclude(self, levels: Indices) -> SharedFitter:
        return SharedFitter(
            self.source, self.columns, self._support, self.options, levels
        )

    def _test_association(self) -> float:
        """Return the log Bayes factor for any effect."""
        fit = self.pooled
        density = Density(
            fit.knots, fit.logs, fit.tails, False, fit.atoms, fit.quantizer
        )
        for is_whole in (False, True):
            prepare = partial(self.stages.prepare_ranks, density)
            data = self._create_data(prepare, self._block, is_whole)
            result = compute_log_bayes_factor(data, self._block.features, self.options)
            if result > _DECISIVE_LOG_BAYES_FACTOR or not self.is_sampled:
                break
        return result

    def fit(self) -> SharedFit:
        log_bayes_factor, null_probability = self._test_association(), 0.0
        if self.options.pooling and not self.options.included:
            null_probability = float(expit(-log_bayes_factor))
        fits = self._fit_stages()
        # Only a coarse or truncated row has a likelihood that can be flat on one side.
        is_coarse = np.ptp(self._observed.cells.edges, axis=1).any()
        is_coarse |= np.isfinite(self._observed.window.edges).any()
        for base, _ in fits if is_coarse else ():
            self._confine(
                base.solution, self._prepare_base(base, False), base.problem.block
            )
        weights, log_evidence = np.empty(0), 0.0
        if fits:
            log_joints = np.array(
                [base.log_joint + field.log_evidence for base, field in fits]
            )
            indices, weights = average_models(
                log_joints, _CALIBRATION, min_relative_weight=_MIN_WEIGHT
            )
            fits, log_evidence = (
                [fits[k] for k in indices],
                compute_log_evidence(log_joints),
            )
        # The pooled fit of a sample would be less precise than a model of all the rows.
        is_pooled = null_probability > _MIN_WEIGHT and not self.is_sampled
        pooled_weight = null_probability * is_pooled if fits else 1.0
        distribution = SharedDistribution(
            self._support,
            tuple(self._build_predictive_model(*fit) for fit in fits),
            self.pooled.smooth if pooled_weight else None,
            np.append(weights * (1 - pooled_weight), pooled_weight),
            self.stages.point_masses,
            None,
            self.pooled.quantizer,
            self.pooled.quantizer
            and remove_rare_cells(self.pooled.contents, self.pooled.quantizer),
            null_draw_factor=_choose_null_draw_factor(self.columns),
        )
        rows = slice(None, None, len(self.sample.x) // _FAVOURITE_ROWS + 1)
        x = self.sample.x[rows]
        favourites = fit_favourites(
            self.pooled,
            self.recording,
            lambda y: distribution.compute_laws(x).evaluate(y, BELOW),
            self._observed.weights[rows]
            / (1 + self.stages.compute_atom_odds(x).sum(axis=1)),
        )
        return SharedFit(
            replace(distribution, favourites=favourites),
            weights,
            [(base.solution, field) for base, field in fits],
            self._categories,
            log_evidence + self._compute_atom_log_evidence(bool(fits)),
            float(self._observed.weights.sum()),
            log_bayes_factor,
            null_probability,
        )

    def _fit_stages(self) -> list[tuple[Base, Solution]]:
        """Fit the point masses, and return the plausible bases with their fields."""
        observed, pooled = self._observed, self.pooled
        smooth: SmoothModel | Density = Density(pooled.knots, pooled.logs, pooled.tails)
        self._fit_point_masses(smooth, False)
        fits = self._search_models()
        # A censored, truncated or rounded row may or may not belong to a point mass.
        is_ambiguous = observed.atom_likelihoods.any(axis=1) & observed.is_smooth
        is_coupled = bool(
            fits and (is_ambiguous.any() or not observed.atom_windows.all())
        )
        for _ in range(_ALTERNATIONS * is_coupled):
            smooth = self._build_model(*fits[0])
            self._fit_point_masses(smooth, False)
            fits[0][0].solution.refine(
                self._prepare_base(fits[0][0], False), MAX_ROUNDS
            )
        self._fit_point_masses(smooth, True)
        for base, field in fits:
            if self.is_sampled or is_coupled or not base.solution.is_converged:
                self._finish(
                    base.solution, self._prepare_base(base, True), f"a {base.name}"
                )
                self._finish(field, self._prepare_field(base, field, True), "the field")
        return fits

    def _search_models(self) -> list[tuple[Base, Solution]]:
        observed, values = self._observed, self._choose_typical_values()
        size = observed.weights @ observed.is_smooth
        if round(size, 6) < _MIN_SMOOTH_ROWS or not np.ptp(values[observed.is_smooth]):
            return []
        odds = self.stages.compute_atom_odds(self.sample.x)
        contamination = _CONTAMINATION / (self.size + 10)
        problem = Problem(
            observed,
            self._block,
            self._support,
            self.options,
            values,
            odds,
            contamination,
        )

        @cache
        def fit_field(base: Base) -> Solution:
            field = create_field_solution(
                base.problem.block.features, self.options, self.size
            )
            field.refine(self._prepare_field(base, field, False), MAX_ROUNDS)
            return field

        has_small_levels = size < _MIN_LEVEL_SIZE * self._level_count

        def is_misfit(base: Base) -> bool:
            if self.is_sampled and size < _MIN_SAMPLED_LEVEL_SIZE * self._level_count:
                return False
            return (
                (has_small_levels and base.component_count == 1 and not self.is_sampled)
                or base.is_strained
                or fit_field(base).log_evidence > _MISFIT_LOG_BAYES_FACTOR
            )

        bases = search_bases(problem, is_misfit)[: 1 if self.is_sampled else None]
        floor = bases[0].log_joint + math.log(_MIN_WEIGHT) / _CALIBRATION.evidence_power
        return [(base, fit_field(base)) for base in bases if base.log_joint > floor]

    def _fit_point_masses(self, smooth: SmoothModel | Density, is_final: bool) -> None:
        values, features = self.recording.point_masses, self._block.features
        if not values.size:
            return
        basis = build_category_basis(values, bool(self._observed.is_smooth.any()))
        if self._categories is None:
            self._categories = create_category_solution(
                basis, values.size, features, self.options
            )
        prepare = partial(self.stages.prepare_categories, basis, smooth)
        data = self._create_data(prepare, self._block, is_final)
        if is_final:
            self._finish(self._categories, data, "the point masses")
            self._confine(self._categories, data, self._block)
        else:
            self._categories.refine(data, MAX_ROUNDS)
        predictors = extract_predictors(self._categories, features, self._calibration)
        self.stages = replace(
            self.stages, point_masses=PointMasses(values, basis, predictors)
        )

    def _compute_atom_log_evidence(self, has_base: bool) -> float:
        """Return what the point masses add to the evidence of a base.

        The base's likelihood has the whole of every row that may be smooth.
        """
        if self._categories is None or not has_base:
            return self._categories.log_evidence if self._categories else 0.0
        sums = (
            self.source.sum_blocks(self.stages.score_atoms)
            if self.is_sampled
            else self.stages.score_atoms(self.sample)
        )
        return sums[0] - self._categories.occam

    def _finish(self, solution: Solution, data: Data, subject: str) -> None:
        """Refit to all the rows, and warn if that ends far from the mode."""
        solution.log_evidence = -math.inf  # That of other rows cannot be compared.
        tolerance = (
            1
            + solution.active.size / 20
            + (self.source.row_count / _ROWS_PER_TOLERANCE) ** 2
        )
        for _ in range(_MAX_FINAL_ROUNDS):
            solution.refine(data, 1, step_count=_FINAL_STEPS)
            if solution.is_converged or solution.recent_gain < tolerance:
                break
        else:
            warn_not_converged(
                f"Fisher scoring did not converge for {subject}: its last round "
                f"gained {solution.recent_gain:.1f} nats."
            )

    def _confine(self, solution: Solution, data: Data, block: FeatureBlock) -> None:
        def draw_deviations() -> Array:
            predictors = extract_predictors(solution, block.features, UNCALIBRATED)
            return predictors.draw_deviations(_CONFINEMENT_PAIRS)

        if not self.is_sampled:
            solution.confine(data, draw_deviations)

    def _create_data(
        self, prepare: Callable[[RowBlock], Any], block: FeatureBlock, is_whole: bool
    ) -> Data:
        if is_whole and self.is_sampled:
            return StreamedData(self.source, block.features, prepare)
        return SampleData(block, prepare(self.sample))

    def _prepare_base(self, base: Base, is_whole: bool) -> Data:
        prepare = partial(
            self.stages.prepare_base, base.axis, base.problem.contamination
        )
        return self._create_data(prepare, base.problem.block, is_whole)

    def _prepare_field(self, base: Base, field: Solution, is_whole: bool) -> Data:
        size = field.design.predictor_count
        prepare = partial(
            self.stages.prepare_field,
            self._build_model(base),
            size,
            leverages=base.solution.leverages,
        )
        return self._create_data(prepare, base.problem.block, is_whole)

    def _build_model(self, base: Base, field: Solution | None = None) -> SmoothModel:
        extract = partial(
            extract_predictors,
            features=base.problem.block.features,
            calibration=self._calibration,
        )
        residuals = base.compute_residuals()[base.problem.weights > 0]
        # A larger table has larger residuals than its sample.
        margin = _TAIL_MARGIN * (self.source.row_count / len(self.sample.x)) ** 0.5
        u = base.axis.forward(base.problem.values)
        return SmoothModel(
            base.name,
            base.axis,
            self._support,
            base.problem.contamination,
            extract(base.solution),
            extract(field) if field and field.active.size else None,
            margin * float(np.abs(residuals).max()),
            (u.min() - (margin - 1) * np.ptp(u), u.max() + (margin - 1) * np.ptp(u)),
        )

    def _build_predictive_model(self, base: Base, field: Solution) -> SmoothModel:
        # A mixture's location and scale are not identified apart from its components'.
        # Between groups alone, widening would overstate the spread of the small ones.
        has_curve = not all(c.level_count for c in self._block.features.columns)
        weight = _PREDICTIVE_WEIGHT * (base.component_count == 1 and has_curve)
        return replace(self._build_model(base, field), predictive_weight=weight)

    def _choose_typical_values(self) -> Array:
        ends = np.clip([self.sample.lower, self.sample.upper], *self._support[:2])
        lower, upper = np.where(np.isinf(ends), ends[::-1], ends)
        middles = np.nan_to_num(lower / 2 + upper / 2, posinf=0.0, neginf=0.0)
        return middles.clip(*self.recording.interior)
