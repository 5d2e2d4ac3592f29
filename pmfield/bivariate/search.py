"""Which bases and fields are fitted, and the weight that each gets."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pmfield.bivariate.average import Average
from pmfield.bivariate.bases.base import Base, Candidate
from pmfield.bivariate.bases.copula import (
    GaussianCopula,
    create_log_linear_copula,
    fit_gaussian_copula,
)
from pmfield.bivariate.bases.curve import fit_curves
from pmfield.bivariate.bases.mixture_fitting import (
    MixtureFit,
    MixtureSearch,
    fit_ellipses,
)
from pmfield.bivariate.component import Component
from pmfield.bivariate.coreset import Coreset
from pmfield.bivariate.solver import PlaneSolver, Saddle
from pmfield.inference.averaging import average_models, compute_log_evidence
from pmfield.inference.calibration import Calibration
from pmfield.inference.convergence import warn_not_converged

# The prior probability of each base in a family, with or without a field.
BASE_PRIORS = {
    "copula": 0.12,
    "log-linear": 0.12,
    "curve": 0.35,
    "ellipse": 0.2,
    "mixture": 0.02,
}
# Its shares, by the order of the field. No field also stands for any that is too weak.
_ORDER_PRIORS = {0: 0.7, 2: 0.12, 3: 0.18}
_INDEPENDENT_PRIOR = 0.12
# The priors of a base's location and scale are centred on the data, and are narrower
# than those of `fit`. This is the log probability of such a prior, on one axis.
_LOG_PRIOR_PER_AXIS = -2.5

MAX_FREQUENCIES = 8, 12, 16, 22, 30  # The resolutions of a field, in half periods.
_MAX_DEFICIT = 9.0  # A model this many nats behind the best gets no weight.
_MAX_COPULA_DEFICIT = 0.1  # In nats per row.
_CLOSE_DEFICIT = 6.0  # A model this near to the best has a weight of a few percent.
# A base is adequate if a score test gives a field on it a lower log Bayes factor.
_MAX_ADEQUATE_GAIN = 2.0
_MIN_TESTED_SIZE = 500  # With fewer rows, that test misses curves and clusters.
_MAX_SIMPLE_COUNT = 3  # A mixture of more normals is as flexible as a field.
# In nats per row. A field on another base may well make up a smaller lead.
_MIN_CLEAR_LEAD = 0.15
_MIN_FREQUENCY_GAIN = 1.0  # In nats. A field that predicts less is not refined.
# A model can gain this many nats per row over independence by its margins alone.
_MAX_MARGIN_GAIN = 0.01
# No base is exactly true and the Laplace evidence is approximate, so it is tempered.
_EVIDENCE_POWER = 0.5
_MIN_RELATIVE_WEIGHT = 0.01  # Lighter models only cost time.
# The bias of a flexible model is of the order of its sd, which its posterior omits.
_FLEXIBLE_INFLATION = 0.15
# Without it, the mutual information's 90% interval covers as little as 0.76.
_UNRESOLVED_INFORMATION = 2.0
# The margins have power-law tails. With the weight of this many rows, their product is
# a contamination component, which keeps every far point possible.
_CONTAMINATION_COUNT = 0.01


class SearchResult(NamedTuple):
    average: Average
    log_evidence: float


def search_models(
    coreset: Coreset, get_log_dependence: Callable[[], float], with_fields: bool = True
) -> SearchResult:
    """Fit models from the cheapest up, while they can gain weight, and average them."""
    search, thinned = _Search(coreset), coreset.thin_for_bases()
    search.add_bases("copula", [fit_gaussian_copula(thinned)])
    if search.has_point_masses:
        search.add_bases("log-linear", [create_log_linear_copula(thinned)])
    if not any(margin.periodic for margin in coreset.margins):
        ellipses, reference = fit_ellipses(thinned)
        search.add_bases("ellipse", ellipses)
        search.mixtures = MixtureSearch(thinned, reference)
        search.mixture_log_prior = _compute_log_prior("mixture", ellipses[0].base)
        search.extend_mixtures(max_count=_MAX_SIMPLE_COUNT + 1)
    if search.needs_curves():
        search.add_bases("curve", fit_curves(thinned))
    # Large mixtures are slow. Unless they are about to lead, the fields come first.
    search.extend_mixtures(step_count=2)
    families = ["log-linear", "copula", "ellipse"]
    # A field on a curve is the slowest, so it comes last unless it is likely to win.
    families.insert(0 if search.is_far_ahead("curve") else 3, "curve")
    for family in families if with_fields else []:
        search.add_fields(family)
    search.extend_mixtures(step_count=5)
    search.finish_mixtures()
    if with_fields:
        search.add_fields("mixture")
    search.verify_bases()
    return _average_saddles(search.saddles, coreset, get_log_dependence)


@dataclass(eq=False)
class _BaseFit:
    """A base without a field."""

    family: str
    solver: PlaneSolver
    saddle: Saddle
    is_verified: bool = False

    @cached_property
    def field_gain(self) -> float:
        return self.solver.estimate_field_gain(self.saddle, MAX_FREQUENCIES[0])


class _Search:
    """The models so far. A base is verified late, because most never get weight."""

    def __init__(self, coreset: Coreset) -> None:
        self.coreset = coreset
        self.has_point_masses = any(m.discontinuities.size for m in coreset.margins)
        self.saddles = [_fit_independent(coreset)]  # Those that are verified.
        self.fits: list[_BaseFit] = []  # From the best down.
        self.mixtures: MixtureSearch | None = None  # While it is in progress.
        self.mixture_log_prior = 0.0

    def add_bases(self, family: str, candidates: list[Candidate]) -> None:
        coreset = self.coreset
        data = coreset.fix_cell_weights() if family == "log-linear" else coreset
        min_log_joint = _get_threshold(_get_best(self.saddles), coreset)
        for candidate in candidates:
            log_prior = _compute_log_prior(family, candidate.base)
            solver = PlaneSolver(candidate, data, log_prior)
            if saddle := solver.fit_base(min_log_joint):
                self.fits.append(_BaseFit(family, solver, saddle))
        self.fits.sort(key=lambda fit: -fit.saddle.log_joint)
        # On cells or a coarse mesh, an unverified evidence can be far too high.
        if coreset.cells or coreset.finer:
            self.verify_bases()

    def verify_bases(self) -> None:
        """Verify the bases from the best down, while they have weight."""
        for fit in self.fits:
            threshold = _get_threshold(_get_best(self.saddles), self.coreset)
            if fit.is_verified or fit.saddle.log_joint <= threshold:
                continue
            fit.is_verified = True
            # A base with no scores, as on a circle, repeats the independent model.
            has_scores = fit.saddle.component.coefficients.size > 0
            if has_scores and (verified := _verify_base(fit.solver, fit.saddle)):
                self.saddles.append(verified)
                fit.saddle = fit.saddle._replace(log_joint=verified.log_joint)
        self.fits.sort(key=lambda fit: -fit.saddle.log_joint)

    def needs_curves(self) -> bool:
        """Return False if an ellipse or a few clusters already explain the points."""
        if self.mixtures or not self.fits or self.coreset.size < _MIN_TESTED_SIZE:
            return True
        is_simple = self.fits[0].family == "ellipse" or self.is_far_ahead("mixture")
        return not (is_simple and self._has_adequate_base())

    def extend_mixtures(
        self, step_count: float = np.inf, max_count: float = np.inf
    ) -> None:
        """Add normals, while `step_count` times the last gain would take the lead."""
        while mixtures := self.mixtures:
            count = len(mixtures.last.ellipses)
            deficit = self._get_mixture_target() - mixtures.best_log_evidence
            is_far = count > _MAX_SIMPLE_COUNT and deficit > step_count * max(
                mixtures.gain, 2
            )
            if mixtures.is_finished or (
                deficit > 0 and self._is_too_complex(mixtures.last)
            ):
                self.finish_mixtures()
            elif is_far or count >= max_count:
                break
            else:
                mixtures.add_normal()

    def finish_mixtures(self) -> None:
        if self.mixtures:
            candidates = self.mixtures.create_candidates(self._get_mixture_target())
            self.add_bases("mixture", candidates)
            self.mixtures = None

    def add_fields(self, family: str) -> None:
        """Fit fields on the best base of `family`, if they might get weight."""
        fit = next((fit for fit in self.fits if fit.family == family), None)
        # The log-linear base is only a start for its field.
        if fit and (family == "log-linear" or self._needs_field(fit)):
            self.verify_bases()
            self.saddles += _fit_fields(fit.solver, fit.saddle, _get_best(self.saddles))

    def _needs_field(self, fit: _BaseFit) -> bool:
        families = list(dict.fromkeys(other.family for other in self.fits))
        if self.coreset.cells is not None and fit.family not in families[:2]:
            return False  # Every field is slow on cells.
        is_adequate = self._has_adequate_base()
        deficit = self._get_leader().log_joint - fit.saddle.log_joint
        if not is_adequate:
            return fit.family != "mixture" or deficit < 3 * _MAX_DEFICIT
        # The copula has one more margin than a curve, so its field can make up more.
        is_copula = fit.family == "copula" and self.fits[0].family == "curve"
        if (
            deficit
            < _CLOSE_DEFICIT + is_copula * _MAX_COPULA_DEFICIT * self.coreset.size
        ):
            # The score test is approximate, and a gain under 1 gets little weight.
            return fit.field_gain > max(0.9 * deficit - _CLOSE_DEFICIT / 2, 1)
        # If no field improves on the best base, none will rescue a far worse one.
        is_large = self.coreset.size >= _MIN_TESTED_SIZE
        is_approximation = self.fits[0].family == "mixture" != fit.family
        return is_approximation and not (is_large and self.is_far_ahead("mixture"))

    def _has_adequate_base(self) -> bool:
        """Return whether a simple base is about the best model, and needs no field."""
        if self.has_point_masses or not self.fits:
            return False
        fit = self.fits[0]
        is_simple = fit.solver.base.summand_widths.size <= _MAX_SIMPLE_COUNT
        if not (is_simple and fit.field_gain < _MAX_ADEQUATE_GAIN):
            return False
        self.verify_bases()
        return abs(_get_best(self.saddles) - fit.saddle.log_joint) < _MAX_DEFICIT

    def is_far_ahead(self, family: str) -> bool:
        """Return whether `family` is far ahead of all other bases, except mixtures."""
        lead = _MIN_CLEAR_LEAD * self.coreset.size
        fits = [f for f in self.fits if f.family == family or f.family != "mixture"]
        return all(
            f.family == family or f.saddle.log_joint < fits[0].saddle.log_joint - lead
            for f in fits
        )

    def _is_too_complex(self, last: MixtureFit) -> bool:
        """Return whether a further normal would cost more evidence than it can gain.

        No model has a much higher likelihood than one that explains the points.
        """
        leader, count = self._get_leader(), len(last.ellipses)
        # Five times the predicted gain allows for the detail that a field has missed.
        limit = leader.log_likelihood + 5 * max(leader.predicted_gain, 0)
        log_occam = (last.log_evidence - last.log_likelihood) * (count + 1) / count
        max_log_evidence = max(limit, last.log_likelihood) + log_occam
        if count == 1 or max_log_evidence > self._get_mixture_target() - _CLOSE_DEFICIT:
            return False
        if leader.component.basis:
            return self.coreset.cells is None
        return self.coreset.size >= _MIN_TESTED_SIZE and self._has_adequate_base()

    def _get_leader(self) -> Saddle:
        unverified = [fit.saddle for fit in self.fits if not fit.is_verified]
        return max(self.saddles + unverified, key=lambda saddle: saddle.log_joint)

    def _get_mixture_target(self) -> float:
        """Return the log evidence with which a mixture would take the lead."""
        return self._get_leader().log_joint - self.mixture_log_prior


def _get_best(saddles: list[Saddle]) -> float:
    return max(saddle.log_joint for saddle in saddles)


def _get_threshold(best: float, coreset: Coreset) -> float:
    """Return the log joint below which verification cannot give a model any weight."""
    return best - _MAX_DEFICIT - 2e-5 * coreset.size


def _compute_log_prior(family: str, base: Base) -> float:
    parametric_count = 2 - len(base.list_fitted_margins())
    log_prior = np.log(BASE_PRIORS[family] / len(_ORDER_PRIORS))
    return float(log_prior + parametric_count * _LOG_PRIOR_PER_AXIS)


def _fit_independent(coreset: Coreset) -> Saddle:
    base, empty = GaussianCopula(coreset.margins, 0.0), np.empty(0)
    component = Component(base, None, 0, empty, np.empty((0, 0)), empty, 0.0)
    finest = coreset.finer or coreset
    log_likelihood, _ = finest.compute_log_likelihood(component.logpdf(finest.points))
    log_evidence = log_likelihood + sum(coreset.log_occams)
    return Saddle(
        component,
        log_evidence + np.log(_INDEPENDENT_PRIOR),
        log_likelihood=log_likelihood,
    )


def _verify_base(solver: PlaneSolver, saddle: Saddle) -> Saddle | None:
    """Verify a tilt of the scores. If that fails, verify the base without it."""
    if verified := solver.verify(saddle):
        return verified
    untilted = solver.fit_base(max_iterations=0)
    return solver.verify(untilted._replace(failure="")) if untilted else None


def _fit_fields(solver: PlaneSolver, start: Saddle, best: float) -> list[Saddle]:
    """Fit fields of both orders, and raise the resolution while the evidence rises."""
    size = solver.coreset.size
    threshold = _get_threshold(best, solver.coreset)
    # A base that is far behind needs more than the coarsest field.
    first = 1 if best - start.log_joint > 0.1 * size else 0
    saddle = start
    accepted = None
    for frequency in MAX_FREQUENCIES[first : 2 if solver.is_mixture else None]:
        if not (finer := solver.fit_field(saddle, frequency, 3, threshold)):
            break
        saddle = finer
        # Order 2 may beat order 3, by a fraction of the number of parameters.
        if saddle.log_joint + 0.1 * saddle.field_parameter_count > threshold:
            verified = solver.verify(saddle)
            # A leading field with strong tail dependence may only need more nodes.
            is_plausible = 0 < saddle.log_joint - best < size
            if not (verified or accepted) and is_plausible and solver.refine_nodes():
                return _fit_fields(solver, start, best)
            if not verified or (accepted and verified.log_joint < accepted.log_joint):
                break
            accepted = verified
        # The time grows as the sixth power of the frequency, and so must the gain.
        min_gain = max((frequency / 12) ** 6 * (4 + 1e-5 * size), _MIN_FREQUENCY_GAIN)
        can_compete = saddle.log_joint + 3 * saddle.predicted_gain >= threshold
        is_resolvable = frequency < 5 * size**0.2 and not saddle.failure
        if not (saddle.predicted_gain > min_gain and can_compete and is_resolvable):
            break
    if accepted is None:
        return []
    # So weak a field is the same at either order.
    if accepted.field_parameter_count < 3 or accepted.log_joint < start.log_joint - 1:
        return [accepted._replace(log_joint=accepted.log_joint + np.log(2))]
    frequency = accepted.component.max_frequency
    rougher = solver.fit_field(
        accepted, frequency, 2, max(best, accepted.log_joint) - 3
    )
    return [accepted, *filter(None, [rougher and solver.verify(rougher)])]


def _average_saddles(
    saddles: list[Saddle], coreset: Coreset, get_log_dependence: Callable[[], float]
) -> SearchResult:
    """Weigh and calibrate the models. The first is that of independent margins."""
    log_joints = np.array([saddle.log_joint for saddle in saddles])
    shares = np.array([_ORDER_PRIORS[saddle.component.order] for saddle in saddles[1:]])
    log_joints[1:] += np.log(shares * len(_ORDER_PRIORS))  # The search had equal ones.
    log_evidence = compute_log_evidence(log_joints)
    lead = log_joints.max() - log_joints[0] + sum(coreset.log_occams)
    is_clear = lead > 2 * _MAX_DEFICIT + _MAX_MARGIN_GAIN * coreset.size
    if len(saddles) > 1 and not (is_clear and coreset.cells is None):
        # A dependent model can also gain evidence by its margins alone. So independence
        # gets at least the posterior odds that the ranks give it.
        log_odds = (
            np.log(_INDEPENDENT_PRIOR / (1 - _INDEPENDENT_PRIOR)) - get_log_dependence()
        )
        implied = compute_log_evidence(log_joints[1:]) + log_odds
        log_joints[0] = max(log_joints[0], implied)

    calibration = Calibration(evidence_power=_EVIDENCE_POWER)
    # The bases are tempered, and the forms of each base keep their posterior odds.
    bases = np.array([saddle.component.base for saddle in saddles])
    base_log_joints = np.array(
        [compute_log_evidence(log_joints[bases == b]) for b in bases]
    )
    models = average_models(
        calibration.temper(base_log_joints) + log_joints - base_log_joints,
        min_relative_weight=_MIN_RELATIVE_WEIGHT,
    )
    weights = np.bincount(models.indices, models.weights, len(saddles))
    weights[0] += _CONTAMINATION_COUNT / coreset.size
    saddles = [saddle for saddle, w in zip(saddles, weights, strict=True) if w]
    weights = weights[weights > 0] / weights.sum()
    for saddle in saddles:
        if saddle.failure:
            warn_not_converged(saddle.failure)

    # The priors are centred on the same points. That hides a variance of order 1 / N
    # for each parameter, as a normal interval does beside Student's.
    parameter_count = weights @ [saddle.parameter_count for saddle in saddles]
    inflation = 1 + (4 + parameter_count / 2) / max(coreset.size, 20)
    components = [
        saddle.component.condition_on_margins(coreset.size) for saddle in saddles
    ]
    is_flexible = [
        c.order > 0 or c.base.summand_widths.size > _MAX_SIMPLE_COUNT
        for c in components
    ]
    inflation += _FLEXIBLE_INFLATION * weights @ is_flexible
    calibration = calibration._replace(
        sd_inflation=float(inflation), unresolved_information=_UNRESOLVED_INFORMATION
    )
    average = Average(components, weights, coreset.margins, calibration)
    return SearchResult(average, log_evidence)
