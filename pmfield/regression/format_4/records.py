"""Read the record of a group or conditional fit of formats 2 to 4."""

import numpy as np
from scipy.interpolate import BSpline

from pmfield.core.transforms import Transform
from pmfield.data.support import Support
from pmfield.data.time_encoding import TimeEncoding
from pmfield.io.data_records import TIE_MODEL, TIME_ENCODING
from pmfield.io.fit_record import decode_contents, decode_quantizer
from pmfield.io.schema import Schema
from pmfield.io.storage import Record
from pmfield.regression.contents import Contents
from pmfield.regression.covariates import Covariate, Covariates
from pmfield.regression.format_4.components import Component, Gaussian
from pmfield.regression.format_4.distribution import Basis, Format4Distribution
from pmfield.regression.format_4.posterior import Posterior
from pmfield.regression.interface import Inference
from pmfield.regression.labels import parse_labels
from pmfield.regression.observations import find_identified_range
from pmfield.regression.rows import Column, RowBlock
from pmfield.results.fit import Fit

_GAUSSIAN = Schema(
    Gaussian,
    "columns",
    "root",
    table="mode",
    owners="rows",
    moving="varying",
    roots="group_roots",
    follow="group_slopes",
)
_AXIS = Schema(Transform, axis_name="name", axis_origin="origin", axis_unit="unit")
_COMPONENT = Schema(Component, "name", "base", waves="field_basis")
_POSTERIOR = Schema(
    Posterior,
    "size",
    "weights",
    "seed",
    frame="standardization",
    residuals="residual_knots",
    extent="residual_range",
    reach="data_range",
    chance_same="null_probability",
    states="state_probabilities",
    apart="separate_probabilities",
)


def decode_format_4(record: Record) -> Contents:
    summary, saved_rows = record["summary"], record["rows"]
    posterior = _decode_posterior(record["posterior"])
    tie_model = TIE_MODEL.decode(record["recording"])
    distribution = Format4Distribution(
        record,
        posterior,
        tie_model,
        _GAUSSIAN.decode(record["odds"]) if "odds" in record else None,
        decode_quantizer(record),
        _decode_basis(record, "basis"),
        _decode_basis(record, "odds_basis"),
    )
    keys, counts = saved_rows["keys"], saved_rows["counts"]
    rows = RowBlock(
        keys[:, None].astype(float),
        saved_rows["lower"],
        saved_rows["upper"],
        counts,
        *(np.full(keys.size, default) for default in (1.0, 0.0, -np.inf, np.inf)),
    )
    names = [component.name for component in posterior.components]
    weights = zip(names, posterior.weights.tolist(), strict=True)
    inference = Inference(
        distribution,
        effects={},
        null_probability=float(summary["chances"][0]),
        unrelated_probabilities=np.empty(0),
        model_weights=dict(sorted(weights, key=lambda item: -item[1])),
        log_evidence=summary["log_evidence"],
        log_bayes_factor=summary["log_bayes_factor"],
        size=float(counts.sum()),
        tie_model=tie_model,
        notes=tuple(summary["notes"].splitlines()),
    )
    relations = summary["relations"].splitlines(), summary["chances"].tolist()
    is_grouped = "shares" in record
    return Contents(
        inference,
        posterior.support,
        Covariates((_decode_covariate(record),)),
        name=summary["y"],
        time_encoding=TIME_ENCODING.decode(record.get("calendar", {})),
        relations=dict(zip(*relations, strict=True)),
        identified=find_identified_range(rows),
        group_sizes=np.bincount(keys, counts) if is_grouped else np.empty(0),
        group_shares=record.get("shares", np.empty(0)),
        rows=rows,
        positions=saved_rows["positions"][:-1],
        input_row_count=int(saved_rows["positions"][-1]),
    )


def _decode_covariate(record: Record) -> Covariate:
    name, keys = record["summary"]["key"], record["rows"]["keys"]
    column = Column(float(keys.min()), float(keys.max()))
    if "covariate" not in record:
        levels = parse_labels(record["labels"])
        return Covariate(name, column._replace(level_count=len(levels)), levels=levels)
    saved = record["covariate"]
    encoding = TimeEncoding(saved["kind"], saved["zone"], cyclic=bool(saved["period"]))
    encoding = encoding._replace(origin=saved["origin"] or encoding.origin)
    column = column._replace(period=saved["period"])
    return Covariate(name, column, encoding, typical=float(np.median(keys)))


def _decode_basis(record: Record, key: str) -> Basis | None:
    if key not in record:
        return None
    saved = record[key]
    extrapolate = "periodic" if record["covariate"]["period"] else True
    splines = BSpline.construct_fast(saved["knots"], saved["splines"], 3, extrapolate)
    return Basis(Transform(**saved["axis"]), splines)


def _decode_fit(record: Record) -> Fit | Posterior:
    if "fit" in record:
        return Fit(decode_contents(record["fit"]))
    return _decode_posterior(record)


def _decode_posterior(record: Record) -> Posterior:
    components = [
        _COMPONENT.decode(
            saved, axis=_AXIS.decode(saved), gaussian=_GAUSSIAN.decode(saved)
        )
        for saved in (record[f"part_{k}"] for k in range(len(record["weights"])))
    ]
    lower, upper = record["bounds"].tolist()
    return _POSTERIOR.decode(
        record,
        support=Support(lower, upper, False),
        axis=_AXIS.decode(record),
        components=components,
        pooled=_decode_fit(record["pooled"]) if "pooled" in record else None,
        separate_fits={
            int(key.removeprefix("own_")): _decode_fit(saved)
            for key, saved in record.items()
            if key.startswith("own_")
        },
    )
