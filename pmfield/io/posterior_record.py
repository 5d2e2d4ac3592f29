"""The saved form of the models and components of a one-dimensional fit."""

import numpy as np

from pmfield.core.grid import Grid
from pmfield.core.likelihood import build_quadrature
from pmfield.data.observations import Observations
from pmfield.inference.calibration import UNCALIBRATED, Calibration
from pmfield.inference.solver import Model
from pmfield.io.schema import Schema
from pmfield.io.storage import Record
from pmfield.kernels.density.likelihood import Likelihood, Terms
from pmfield.kernels.density.quadrature import Quadrature
from pmfield.kernels.field.prior import Prior
from pmfield.univariate.catalogue import Settings
from pmfield.univariate.components import Component, stack_components
from pmfield.univariate.inference import create_solver, rebuild_likelihood
from pmfield.univariate.posterior import FieldPosterior
from pmfield.univariate.weighting import DesignEffects

CALIBRATION = Schema(
    Calibration,
    "evidence_power",
    "occam_discount",
    "max_discounted_occam",
    "sd_inflation",
    "heavy_tail_factor",
    "unresolved_information",
)
_POSTERIOR = Schema(
    FieldPosterior,
    "unit",
    "extent",
    "tail_scales",
    "size",
    "log_constant",
    "band_score_factor",
    least_occam="min_occam",
    automatic="uses_default_models",
)
_COMPONENT = Schema(
    Component,
    "log_prior",
    "occam",
    "log_density",
    level="log_prior_variance",
    log_fit="penalized_log_likelihood",
)
_MODEL = Schema(Model, "name", "log_base", "unit", rigid="is_fixed_reference")
_PRIOR = Schema(
    Prior,
    "order",
    "periodic",
    "steps",
    "anchor",
    "slope_variance",
    "curvature_variance",
    slack="extra_variance",
    loosening="anchor_variance_factor",
)
_DESIGN_EFFECTS = Schema(DesignEffects, "values", "effects", "inflations")
_QUADRATURE = Schema(Quadrature, "flat", "spans")
_TERMS = Schema(Terms, "start", "stop", "span_weights", "counts")
_FORMAT_2_TEMPERING = 0.85, 0.65, 6.0  # That format did not store it.


def get_format_3_score_factor(settings: Settings, size: float, default: bool) -> float:
    """Return the factor on the band's normal score in formats 1 to 3.

    `default` says whether the fit averaged the default models.
    """
    if settings.warp is None:
        return 1.0
    return 1 + (2.5 if default else 4.0) / max(size, 8)


def encode_posterior(posterior: FieldPosterior, save_terms: bool = False) -> Record:
    """`save_terms` is for a likelihood that the observations cannot rebuild."""
    components, likelihood = posterior.components, posterior.solver.likelihood
    models, model_indices = list(components.models), components.model_indices
    weighting = {}
    if posterior.design_effects is not None:
        weighting = _encode_weighting(posterior.design_effects, likelihood)
    terms = {}
    if save_terms:
        terms["rows"] = _TERMS.encode(likelihood.rows)
        terms["truncations"] = _TERMS.encode(likelihood.truncations)
    return {
        "terms": terms,
        "weighting": weighting,
        "average": _POSTERIOR.encode(posterior),
        "calibration": CALIBRATION.encode(posterior.calibration),
        "counts": {"at_centers": likelihood.counts} if likelihood.rows is None else {},
        "components": _COMPONENT.encode_table(list(components))
        | {"model": model_indices},
        "models": _MODEL.encode_table(models)
        | _PRIOR.encode_table([model.prior for model in models])
        | {
            "parameters": [len(model.precision) for model in models],
            "scores": np.concatenate([model.scores.ravel() for model in models]),
            "precision": np.concatenate([model.precision.ravel() for model in models]),
        },
    }


def decode_posterior(
    record: Record, grid: Grid, observations: Observations, settings: Settings
) -> FieldPosterior:
    average, models = record["average"], _decode_models(record["models"])
    owners = [models[index] for index in record["components"]["model"]]
    if "calibration" in record:
        calibration, score_factor = CALIBRATION.decode(record["calibration"]), 1.0
    else:
        is_default = average["automatic"]
        tempering = average.get("doubt", _FORMAT_2_TEMPERING)
        calibration = (
            Calibration(*map(float, tempering)) if is_default else UNCALIBRATED
        )
        score_factor = get_format_3_score_factor(settings, average["size"], is_default)
    counts = record["counts"].get("at_centers")
    if terms := record.get("terms"):
        likelihood = Likelihood(
            build_quadrature(grid, average["unit"]),
            np.zeros(grid.cells),
            _TERMS.decode(terms["rows"]),
            _TERMS.decode(terms["truncations"]),
        )
    else:
        likelihood = rebuild_likelihood(observations, grid, average["unit"], counts)
    design_effects = None
    if weighting := record.get("weighting"):
        design_effects = _DESIGN_EFFECTS.decode(weighting)
        likelihood = _decode_weighted_likelihood(weighting, likelihood)
    return _POSTERIOR.decode(
        average,
        grid=grid,
        solver=create_solver(likelihood),
        design_effects=design_effects,
        components=stack_components(
            _COMPONENT.decode_table(record["components"], model=owners)
        ),
        calibration=calibration,
        band_score_factor=score_factor,
    )


def _decode_models(table: Record) -> list[Model]:
    sizes, cell_count = table["parameters"], table["log_base"].shape[1]
    scores = np.split(table["scores"].reshape(-1, cell_count), sizes.cumsum()[:-1])
    precisions = np.split(table["precision"], (sizes**2).cumsum()[:-1])
    return _MODEL.decode_table(
        table,
        prior=_PRIOR.decode_table(table),
        scores=scores,
        precision=[
            flat.reshape(n, n) for flat, n in zip(precisions, sizes, strict=True)
        ],
    )


def _encode_weighting(design_effects: DesignEffects, likelihood: Likelihood) -> Record:
    """Save the parts of the likelihood that the exposure changes."""
    record = _DESIGN_EFFECTS.encode(design_effects) | _QUADRATURE.encode(
        likelihood.quadrature
    )
    record["counts"] = likelihood.counts
    if likelihood.rows is not None:
        record["row_counts"] = likelihood.rows.counts
        record["truncation_counts"] = likelihood.truncations.counts
    return record


def _decode_weighted_likelihood(record: Record, unweighted: Likelihood) -> Likelihood:
    likelihood = Likelihood(_QUADRATURE.decode(record), record["counts"])
    if unweighted.rows is None:
        return likelihood
    return likelihood._replace(
        rows=unweighted.rows._replace(counts=record["row_counts"]),
        truncations=unweighted.truncations._replace(counts=record["truncation_counts"]),
    )
