"""The saved form of a joint fit and of its draws.

A record holds the parameters of each base, and the mean and covariance of each tilt.
Their meaning is fixed by the formulas and constants in `bases`, `basis` and
`component`, so a change there needs a new kind of base.
"""

import copyreg
from functools import partial
from typing import Any

import numpy as np

from pmfield.bivariate.average import Average
from pmfield.bivariate.axes import Axes, Axis
from pmfield.bivariate.bases.copula import (
    GaussianCopula,
    LogLinearCopula,
)
from pmfield.bivariate.bases.curve import Curve
from pmfield.bivariate.bases.mixture import Mixture
from pmfield.bivariate.basis import get_basis
from pmfield.bivariate.component import Component
from pmfield.bivariate.draws import JointDraws
from pmfield.bivariate.ensemble import Batch, Ensemble
from pmfield.bivariate.inference import ColumnSummary, JointContents
from pmfield.bivariate.margin import Margin, Margins
from pmfield.core.density import Density
from pmfield.data.support import Support
from pmfield.io.data_records import (
    TIME_ENCODING,
    decode_observations,
    encode_observations,
)
from pmfield.io.fit_record import decode_contents, encode_contents
from pmfield.io.posterior_record import CALIBRATION
from pmfield.io.schema import Schema
from pmfield.io.storage import Record, normalize_record
from pmfield.results.fit import Fit

_CONTENTS = Schema(
    JointContents,
    "size",
    "log_evidence",
    shown="plotted_points",
    omitted="omitted_count",
)
_COLUMN = Schema(ColumnSummary, "name", "step")
_SUPPORT = Schema(Support, "lower", "upper", "periodic")
_AXIS = Schema(Axis, "start", "scale", "is_rank_based", "cdf_offset", centre="center")
_DENSITY = Schema(Density, "knots", "logs", "tails", "periodic")
_MARGIN = Schema(Margin, "is_rank_based", "cells")
_COMPONENT = Schema(
    Component,
    "order",
    "coefficients",
    "max_deviation",
    spread="covariance_root",
    centre="feature_means",
    log_area="log_normalizer",
    ceiling="max_tilt",
)
_BATCH = Schema(
    Batch,
    slots="draw_indices",
    shifts="deviations",
    wobbles="margin_draw_indices",
    log_areas="log_normalizers",
)
_BASES: dict[str, Schema[Any]] = {
    "copula": Schema(GaussianCopula, "rho"),
    "curve": Schema(Curve, "coefficients", lead="predictor_axis", span="domain"),
    "log-linear": Schema(LogLinearCopula),
    "mixture": Schema(Mixture, "ellipses", "degrees", frame="reference"),
}
_KINDS = {
    GaussianCopula: "copula",
    Curve: "curve",
    LogLinearCopula: "log-linear",
    Mixture: "mixture",
}


def encode_joint(contents: JointContents) -> Record:
    average = contents.average
    record = _CONTENTS.encode(contents) | {
        "log_dependence": contents.get_log_dependence(),
        "weights": average.weights,
        "swapped": contents.axes.is_swapped,
        "calibration": CALIBRATION.encode(average.calibration),
    }
    for k, column in enumerate(contents.columns):
        record[f"column_{k}"] = _COLUMN.encode(column) | {
            "calendar": TIME_ENCODING.encode(column.time_encoding),
            "observations": encode_observations(column.observations),
        }
        record[f"axis_{k}"] = _encode_axis(contents.axes.pair[k], average.margins[k])
    for k, component in enumerate(average.components):
        record[f"component_{k}"] = _encode_component(component)
    return record


def decode_joint(record: Record) -> JointContents:
    (x_axis, x_margin), (y_axis, y_margin) = (
        _decode_axis(record[f"axis_{k}"]) for k in range(2)
    )
    margins = x_margin, y_margin
    components = [
        _decode_component(record[f"component_{k}"], margins)
        for k in range(record["weights"].size)
    ]
    # Formats 2 and 3 have no calibration: they saved covariances that were inflated.
    calibration = CALIBRATION.decode(
        record.get("calibration", {"unresolved_information": 2.0})
    )
    columns = tuple(
        _COLUMN.decode(
            column,
            observations=decode_observations(column["observations"]),
            time_encoding=TIME_ENCODING.decode(column.get("calendar", {})),
        )
        for column in (record["column_0"], record["column_1"])
    )
    return _CONTENTS.decode(
        record,
        average=Average(components, record["weights"], margins, calibration),
        axes=Axes((x_axis, y_axis), record["swapped"]),
        columns=columns,
        get_log_dependence=partial(float, record["log_dependence"]),
    )


def _reduce_draws(draws: JointDraws) -> tuple[Any, ...]:
    components = draws.contents.average.components
    batches = [
        _BATCH.encode(batch) | {"component_index": components.index(batch.component)}
        for batch in draws.ensemble.batches
    ]
    record = normalize_record(encode_joint(draws.contents))
    return restore_draws, (record, len(draws), batches)


copyreg.pickle(JointDraws, _reduce_draws)


def restore_draws(record: Record, size: int, batches: list[Record]) -> JointDraws:
    """Rebuild pickled draws. Pickles name this function by its path."""
    contents = decode_joint(record)
    components = contents.average.components
    decoded = [
        _BATCH.decode(b, component=components[b["component_index"]]) for b in batches
    ]
    return JointDraws(contents, Ensemble(size, decoded))


def _encode_axis(axis: Axis, margin: Margin) -> Record:
    record = _MARGIN.encode(margin) | {
        "unit": _AXIS.encode(axis) | {"support": _SUPPORT.encode(axis.support)},
        "margin": _DENSITY.encode(axis.density),
        "wobble": margin.log_ratios,
    }
    if axis.column is not None:
        record["fit"] = encode_contents(axis.column.contents)
    return record


def _decode_axis(record: Record) -> tuple[Axis, Margin]:
    axis = _AXIS.decode(
        record["unit"],
        support=_SUPPORT.decode(record["unit"]["support"]),
        density=_DENSITY.decode(record["margin"]),
        column=Fit(decode_contents(record["fit"])) if "fit" in record else None,
    )
    draw_log_ratios = partial(np.asarray, record["wobble"])
    margin = _MARGIN.decode(
        record, density=axis.latent_density, draw_log_ratios=draw_log_ratios
    )
    return axis, margin


def _encode_component(component: Component) -> Record:
    kind = _KINDS[type(component.base)]
    return _COMPONENT.encode(component) | {
        "kind": kind,
        "base": _BASES[kind].encode(component.base),
        "highest": component.max_frequency,
    }


def _decode_component(record: Record, margins: Margins) -> Component:
    base = _BASES[record["kind"]].decode(record["base"], margins=margins)
    basis = get_basis(record["highest"], base.periodic) if record["highest"] else None
    return _COMPONENT.decode(record, base=base, basis=basis)
