"""The saved form of a regression's models. It holds functions of x, and no rows."""

from collections.abc import Iterable

import numpy as np

from pmfield.core.transforms import Transform
from pmfield.data.support import Support
from pmfield.io.schema import Schema
from pmfield.io.storage import Record
from pmfield.regression.engine.atoms import Favourites, PointMasses
from pmfield.regression.engine.axis import Axis
from pmfield.regression.engine.design import Design, FactorColumns
from pmfield.regression.engine.features import Features, FeatureTable
from pmfield.regression.engine.laws import SmoothModel
from pmfield.regression.engine.predictors import Predictors
from pmfield.regression.rows import Column

FAVOURITES = Schema(Favourites, "values", "windows", "multipliers", "counts")
_POINT_MASSES = Schema(PointMasses, "values", "basis")
_MODEL = Schema(SmoothModel, "name", "contamination", "radius", "extent")
_TRANSFORM = Schema(Transform, "name", "origin", "unit")
_COLUMN = Schema(Column, "lower", "upper", "period", "level_count")
_TABLE = Schema(FeatureTable, "covariate", "kind", "nodes", "values")
_FACTOR = Schema(FactorColumns, "covariate", "level_count", "columns")
_DESIGN = Schema(Design, "predictor_count", "columns")
_PREDICTORS = Schema(
    Predictors,
    "coefficients",
    "root",
    "coupling",
    "level_variances",
    "prior_means",
    "prior_variances",
)


def number_items(items: Iterable[Record]) -> Record:
    return {f"item_{index}": item for index, item in enumerate(items)}


def list_items(record: Record) -> list[Record]:
    return [record[f"item_{index}"] for index in range(len(record))]


def encode_model(model: SmoothModel) -> Record:
    record = _MODEL.encode(model) | {
        "axis": _TRANSFORM.encode(model.axis.transform) | {"cuts": model.axis.cuts},
        "base": _encode_predictors(model.base),
        "predictive_weight": model.predictive_weight,
    }
    return record | ({"field": _encode_predictors(model.field)} if model.field else {})


def decode_model(record: Record, support: Support) -> SmoothModel:
    lower, upper = record["axis"]["cuts"].tolist()
    return _MODEL.decode(
        record,
        axis=Axis(_TRANSFORM.decode(record["axis"]), (lower, upper)),
        support=support,
        base=_decode_predictors(record["base"]),
        field=_decode_predictors(record["field"]) if "field" in record else None,
        predictive_weight=float(record.get("predictive_weight", 0.0)),
    )


def encode_point_masses(point_masses: PointMasses) -> Record:
    return _POINT_MASSES.encode(point_masses) | {
        "log_odds": _encode_predictors(point_masses.predictors)
    }


def decode_point_masses(record: Record) -> PointMasses:
    return _POINT_MASSES.decode(
        record, predictors=_decode_predictors(record["log_odds"])
    )


def _encode_predictors(predictors: Predictors) -> Record:
    factors = zip(predictors.design.factors, predictors.level_roots, strict=True)
    return (
        _PREDICTORS.encode(predictors)
        | _DESIGN.encode(predictors.design)
        | {
            "covariates": _COLUMN.encode_table(list(predictors.features.columns)),
            "features": number_items(map(_TABLE.encode, predictors.features.tables)),
            "factors": number_items(
                _FACTOR.encode(f) | {"roots": roots} for f, roots in factors
            ),
        }
    )


def _decode_predictors(record: Record) -> Predictors:
    tables = tuple(map(_TABLE.decode, list_items(record["features"])))
    factors = list_items(record["factors"])
    return _PREDICTORS.decode(
        record,
        features=Features(_COLUMN.decode_table(record["covariates"]), tables),
        design=_DESIGN.decode(record, factors=tuple(map(_FACTOR.decode, factors))),
        level_roots=tuple(np.asarray(factor["roots"]) for factor in factors),
    )
