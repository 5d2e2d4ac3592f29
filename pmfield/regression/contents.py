"""What a regression result consists of, and its saved form."""

from typing import NamedTuple

import numpy as np

from pmfield.data.support import Support
from pmfield.data.time_encoding import TimeEncoding
from pmfield.io.data_records import TIE_MODEL, TIME_ENCODING
from pmfield.io.latent_record import decode_likelihoods, encode_likelihoods
from pmfield.io.schema import Schema
from pmfield.io.storage import Record
from pmfield.kernels.compile import Array
from pmfield.regression.covariates import Covariate, Covariates
from pmfield.regression.interface import ASPECTS, Effect, Inference
from pmfield.regression.labels import parse_labels
from pmfield.regression.rows import Column, Indices, RowBlock


class Contents(NamedTuple):
    inference: Inference
    support: Support
    covariates: Covariates
    name: str  # Of the response.
    time_encoding: TimeEncoding
    relations: dict[str, float]  # `GroupFits.relations` or `ConditionalFit.dependence`.
    identified: tuple[float, float]  # The range that truncation and censoring leave.
    # If the only covariate is a factor: each level's effective size, and its fraction.
    group_sizes: Array
    group_shares: Array
    # The used rows, a sample of them if they were on a cluster, or None if not saved.
    rows: RowBlock | None = None
    positions: Indices = np.empty(0, np.intp)  # Of `rows` in the input.
    input_row_count: int = 0


_COLUMN = Schema(Column, "lower", "upper", "period", "level_count")
_ROWS = Schema(
    RowBlock,
    "x",
    "lower",
    "upper",
    "counts",
    "weights",
    "noise",
    "lower_limits",
    "upper_limits",
)
_CONTENTS = Schema(Contents, "name", "group_sizes", "group_shares", "input_row_count")
_INFERENCE = Schema(
    Inference,
    "null_probability",
    "unrelated_probabilities",
    "log_evidence",
    "log_bayes_factor",
    "size",
    "ties",
    "autocorrelation_time",
    "excluded_levels",
)


def encode_contents(contents: Contents) -> Record:
    """Return the record of everything but the levels' labels."""
    inference, covariates = contents.inference, contents.covariates
    effects = [
        (effect.covariates[0], effect.covariates[-1], ASPECTS.index(effect.aspect))
        for effect in inference.effects
    ]
    record = {
        "distribution": inference.distribution.to_record(contents.rows is not None),
        "summary": _CONTENTS.encode(contents)
        | _INFERENCE.encode(inference)
        | {
            "bounds": contents.support[:2],
            "identified": contents.identified,
            "notes": "\n".join(inference.notes),
            "effects": np.array(effects, int).reshape(-1, 3),
            "effect_probabilities": list(inference.effects.values()),
            "has_names": covariates.has_names,
            "is_table": covariates.is_table,
        },
        "relations": _encode_probabilities(contents.relations),
        "models": _encode_probabilities(inference.model_weights),
        "tie_model": TIE_MODEL.encode(inference.tie_model),
        "time_encoding": TIME_ENCODING.encode(contents.time_encoding),
        "covariates": {
            f"column_{k}": _COLUMN.encode(covariate.column)
            | TIME_ENCODING.encode(covariate.time_encoding)
            | {"name": covariate.name, "typical": covariate.typical}
            for k, covariate in enumerate(covariates.items)
        },
    }
    if contents.rows is not None:
        record["rows"] = _ROWS.encode(contents.rows) | {"positions": contents.positions}
        if contents.rows.likelihoods:
            record["likelihoods"] = encode_likelihoods(contents.rows.likelihoods)
    return record


def decode_contents(record: Record) -> Contents:
    from pmfield.regression.engine.records import decode_distribution

    summary = record["summary"]
    effects = [
        Effect(tuple(sorted({first, second})), ASPECTS[aspect])
        for first, second, aspect in summary["effects"].tolist()
    ]
    probabilities = summary["effect_probabilities"].tolist()
    inference = _INFERENCE.decode(
        summary,
        distribution=decode_distribution(record["distribution"]),
        effects=dict(zip(effects, probabilities, strict=True)),
        model_weights=_decode_probabilities(record["models"]),
        tie_model=TIE_MODEL.decode(record["tie_model"]),
        notes=tuple(summary["notes"].splitlines()),
    )
    keys = [f"column_{k}" for k in range(len(record["covariates"]))]
    items = tuple(
        Covariate(
            saved["name"],
            _COLUMN.decode(saved),
            TIME_ENCODING.decode(saved),
            parse_labels(record["levels"][key]),
            saved["typical"],
        )
        for key, saved in zip(keys, map(record["covariates"].get, keys), strict=True)
    )
    lower, upper = summary["bounds"].tolist()
    contents = _CONTENTS.decode(
        summary,
        inference=inference,
        support=Support(lower, upper, False),
        covariates=Covariates(items, summary["has_names"], summary["is_table"]),
        time_encoding=TIME_ENCODING.decode(record["time_encoding"]),
        relations=_decode_probabilities(record["relations"]),
        identified=tuple(summary["identified"].tolist()),
    )
    if (rows := record.get("rows")) is None:
        return contents
    saved = record.get("likelihoods")
    block = _ROWS.decode(rows, likelihoods=saved and decode_likelihoods(saved))
    return contents._replace(rows=block, positions=rows["positions"])


def _encode_probabilities(probabilities: dict[str, float]) -> Record:
    return {"names": "\n".join(probabilities), "values": list(probabilities.values())}


def _decode_probabilities(record: Record) -> dict[str, float]:
    names = record["names"].splitlines()
    return dict(zip(names, record["values"].tolist(), strict=True))
