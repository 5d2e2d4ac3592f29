"""Fit a density regression: from the rows to a distribution and what it shows."""

from collections import defaultdict
from collections.abc import Sequence

from pmfield.data.observations import TieModel
from pmfield.data.support import Support
from pmfield.data.time_encoding import TimeEncoding
from pmfield.inference.averaging import sum_weights_by_name
from pmfield.progress import count_steps
from pmfield.regression.engine.own_fits import separate_groups
from pmfield.regression.engine.shared import SharedFit, SharedFitter
from pmfield.regression.engine.solver import Solution
from pmfield.regression.interface import (
    Effect,
    Inference,
    Options,
)
from pmfield.regression.rows import Column, RowSource
from pmfield.univariate.tie_notes import describe_ties


def infer_regression(
    source: RowSource,
    columns: Sequence[Column],
    support: Support,
    time_encoding: TimeEncoding,
    options: Options,
) -> Inference:
    fitter = SharedFitter(source, columns, support, options)
    with count_steps("regression"):
        shared = fitter.fit()
        separation = separate_groups(fitter, shared)
    tie_model, pooled = fitter.recording.tie_model, fitter.pooled
    described = pooled.contents.tie_model._replace(
        design_effect=fitter.stages.design_effect
    )
    return Inference(
        separation.distribution,
        _compute_effect_probabilities(shared),
        shared.null_probability,
        separation.probabilities,
        sum_weights_by_name(
            (m.name for m in shared.distribution.models), shared.weights
        ),
        shared.log_evidence + separation.log_factor,
        shared.log_bayes_factor,
        fitter.size,
        TieModel(
            tie_model.values,
            cells=tie_model.cells,
            finest_lattice=tie_model.finest_lattice,
            step=tie_model.step,
        ),
        describe_ties(described, pooled.atoms, time_encoding),
        options.ties,
        options.autocorrelation_time,
        separation.excluded_levels,
    )


def _compute_effect_probabilities(fit: SharedFit) -> dict[Effect, float]:
    """Return the probability that any term of each effect is present."""
    groups: list[tuple[float, Sequence[Solution]]] = list(
        zip(fit.weights, fit.solutions, strict=True)
    )
    groups += [(1.0, [fit.categories])] if fit.categories else []
    effects: dict[Effect, float] = defaultdict(float)
    scale = 1 - fit.null_probability
    for weight, solutions in groups:
        absences: dict[Effect, float] = defaultdict(lambda: 1.0)
        for solution in solutions:
            for effect, probability in solution.list_effects():
                absences[effect] *= 1 - probability
        for effect, absence in absences.items():
            effects[effect] += float(scale * weight * (1 - absence))
    return {effect: min(probability, 1.0) for effect, probability in effects.items()}
