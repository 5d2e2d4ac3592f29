"""Number the levels of a factor, and serialise them as JSON."""

import datetime
import decimal
import json
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pmfield.regression.rows import Indices


def factorize_labels(columns: Sequence[pd.Series]) -> tuple[list[Hashable], Indices]:
    """Return the distinct labels, and the index of each row's label among them.

    A categorical keeps its own order, and other labels that of their first appearance.
    Several columns give tuples. A row with a missing entry has the index -1.
    """
    try:
        factorized = [c.factorize(sort=c.dtype == "category") for c in columns]
    except TypeError as error:
        raise ValueError(f"labels must be hashable: {error}") from None
    codes, levels = zip(*factorized, strict=True)
    if len(columns) == 1:
        return levels[0].tolist(), codes[0]
    table = pd.DataFrame(np.transpose(codes))
    groups = table.where(table >= 0).groupby(list(table))
    combinations = groups.size().index.to_frame().to_numpy(int).T
    fields = [level[k].tolist() for level, k in zip(levels, combinations, strict=True)]
    return list(zip(*fields, strict=True)), groups.ngroup().fillna(-1).to_numpy(int)


class _Codec(NamedTuple):
    """How to store a type that JSON lacks, as a list of simpler fields."""

    label_type: type
    get_fields: Callable[[Any], tuple[Any, ...]]
    construct: Callable[..., Hashable]


def _parse_timestamp(text: str, zone: str) -> pd.Timestamp:
    timestamp = pd.Timestamp(text)
    return timestamp.tz_convert(zone) if zone else timestamp


# The first match is used, so datetime precedes date, which is its base class.
_CODECS = {
    "tuple": _Codec(tuple, tuple, lambda *fields: fields),
    "timestamp": _Codec(
        datetime.datetime,
        lambda label: (label.isoformat(), getattr(label.tzinfo, "key", "")),
        _parse_timestamp,
    ),
    "date": _Codec(
        datetime.date, lambda label: (label.isoformat(),), datetime.date.fromisoformat
    ),
    "time": _Codec(
        datetime.time, lambda label: (label.isoformat(),), datetime.time.fromisoformat
    ),
    "duration": _Codec(
        datetime.timedelta, lambda label: (str(pd.Timedelta(label)),), pd.Timedelta
    ),
    "interval": _Codec(
        pd.Interval, lambda label: (label.left, label.right, label.closed), pd.Interval
    ),
    "period": _Codec(pd.Period, lambda label: (str(label), label.freqstr), pd.Period),
    "bytes": _Codec(bytes, lambda label: (label.hex(),), bytes.fromhex),
    "decimal": _Codec(decimal.Decimal, lambda label: (str(label),), decimal.Decimal),
}


def _encode_label(label: Any) -> Any:
    label = label.item() if isinstance(label, np.generic) else label
    if isinstance(label, str | int | float):
        return label
    for name, codec in _CODECS.items():
        if isinstance(label, codec.label_type):
            return [name, *map(_encode_label, codec.get_fields(label))]
    raise ValueError(
        f"A label of type {type(label).__name__} cannot be saved. "
        "Use numbers, strings, dates, intervals or tuples of those."
    )


def _decode_label(value: Any) -> Hashable:
    if not isinstance(value, list):
        return value
    name, *fields = value
    return _CODECS[name].construct(*map(_decode_label, fields))


def serialize_labels(labels: Sequence[Hashable]) -> str:
    return json.dumps([_encode_label(label) for label in labels])


def parse_labels(saved: str | Sequence[Hashable]) -> tuple[Hashable, ...]:
    """Invert `serialize_labels`. A pickle holds the labels themselves."""
    if isinstance(saved, str):
        return tuple(map(_decode_label, json.loads(saved)))
    return tuple(saved)
