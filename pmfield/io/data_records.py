"""The saved form of the observations, which every kind of result shares."""

import numpy as np

from pmfield.data.observations import Observations, Rows, TieModel
from pmfield.data.time_encoding import TimeEncoding
from pmfield.io.schema import Schema
from pmfield.io.storage import Record

TIME_ENCODING = Schema(TimeEncoding, "kind", "zone", "origin", "cyclic", "utc_offset")
TIE_MODEL = Schema(
    TieModel,
    "values",
    "cells",
    "heaps",
    "step",
    "identified",
    "is_point_mass",
    "curve_design_effect",
    masses="weighted_counts",
    single="is_single_value",
    copies="atom_counts",
    chances="atom_probabilities",
    finest="finest_lattice",
    repeats="design_effect",
)
_OBSERVATIONS = Schema(
    Observations, "exact", "measured", "intervals", windows="truncations"
)


def encode_observations(observations: Observations) -> Record:
    """Return a (4, rows) table for each kind: lower end, upper end, count and noise."""
    return {
        key: np.array([rows.lower, rows.upper, rows.counts, rows.noise])
        for key, rows in _OBSERVATIONS.encode(observations).items()
    }


def decode_observations(record: Record) -> Observations:
    return _OBSERVATIONS.decode({key: Rows(*table) for key, table in record.items()})
