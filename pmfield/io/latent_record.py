"""The saved form of rows with latent values, and of a point mass among them."""

import numpy as np

from pmfield.data import likelihood_kinds as kinds
from pmfield.data.latent_rows import LatentRows
from pmfield.data.likelihoods import Likelihoods
from pmfield.data.selection import Selection
from pmfield.io.schema import Schema
from pmfield.io.storage import Record

_KINDS: dict[str, Schema] = {
    "Normal": Schema(kinds.Normal, "estimates", "standard_errors"),
    "Binomial": Schema(kinds.Binomial, "successes", "trials"),
    "Poisson": Schema(kinds.Poisson, "counts", "exposures"),
    "LocationScale": Schema(
        kinds.LocationScale, "estimates", "standard_errors", "quantiles", "logits"
    ),
    "Samples": Schema(kinds.Samples, "values", "weights", "sizes"),
    "Table": Schema(kinds.Table, "points", "values"),
}


def encode_latent_rows(latent: LatentRows) -> Record:
    likelihoods, counts, selection, null = latent
    record: Record = {"likelihoods": encode_likelihoods(likelihoods), "counts": counts}
    if selection:
        record["selection"] = _KINDS["Table"].encode(selection.probability)
        record["depends_on"] = selection.depends_on
    if selection and selection.injections:
        record["injections"] = _KINDS["Samples"].encode(selection.injections)
    return record if null is None else record | {"null": null}


def decode_latent_rows(record: Record) -> LatentRows:
    selection = None
    if "selection" in record:
        table, injections = _KINDS["Table"].decode(record["selection"]), None
        if "injections" in record:
            injections = _KINDS["Samples"].decode(record["injections"])
        selection = Selection(table, record["depends_on"], injections)
    likelihoods = decode_likelihoods(record["likelihoods"])
    return LatentRows(likelihoods, record["counts"], selection, record.get("null"))


def encode_likelihoods(likelihoods: Likelihoods) -> Record:
    """Labels other than numbers and dates are saved as text."""
    name, index = type(likelihoods.kind).__name__, likelihoods.index
    record: Record = _KINDS[name].encode(likelihoods.kind) | {"kind": name}
    if index is None:
        return record
    record["labels"] = {}
    for number in range(index.nlevels):
        level = index.get_level_values(number)
        labels = level.to_numpy()
        if labels.dtype.kind not in "biufmM":
            labels = np.array(
                labels.tolist()
                if level.inferred_type == "integer"
                else [*map(str, labels)]
            )
        record["labels"][f"level_{number}"] = {
            "name": "" if level.name is None else str(level.name),
            "dtype": labels.dtype.str,
            "values": labels.view(np.int64) if labels.dtype.kind in "mM" else labels,
        }
    return record


def decode_likelihoods(record: Record) -> Likelihoods:
    kind = _KINDS[record["kind"]].decode(record)
    if "labels" not in record:
        return Likelihoods(kind)
    import pandas as pd

    levels = [
        pd.Index(level["values"].astype(level["dtype"]), name=level["name"] or None)
        for _, level in sorted(record["labels"].items())
    ]
    index = levels[0] if len(levels) == 1 else pd.MultiIndex.from_arrays(levels)
    return Likelihoods(kind, index)
