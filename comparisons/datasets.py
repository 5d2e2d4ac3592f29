"""The bundled data. ``data/SOURCES.md`` gives their origin and licence."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

import pmfield as pmf

DATA_DIRECTORY = Path(__file__).parent / "data"


def load_table(name: str) -> pd.DataFrame:
    """Load a bundled CSV file, given its name without the suffix."""
    return pd.read_csv(DATA_DIRECTORY / f"{name}.csv")


def load_reference_cases() -> list[dict[str, Any]]:
    """Load lattice cases on the unit interval, with independently computed answers."""
    return json.loads((DATA_DIRECTORY / "reference.json").read_text("utf-8"))


@dataclass(frozen=True)
class Dataset:
    """One column of real data, and an interval that contains it."""

    table_name: str
    column: str
    label: str
    lower: float
    upper: float

    def values(self) -> NDArray[np.float64]:
        return load_table(self.table_name)[self.column].to_numpy(float)

    def counts(self, cells: int) -> NDArray[np.float64]:
        return pmf.Grid(self.lower, self.upper, cells).counts(self.values())


DATASETS = {
    "coal": Dataset("coal_disasters", "year", "date of explosion", 1851, 1963),
    "paulsen": Dataset("paulsen_epsc", "current_pA", "synaptic current (pA)", 0, 32),
    "channing": Dataset("channing", "entry_months", "age at entry (months)", 720, 1168),
}
