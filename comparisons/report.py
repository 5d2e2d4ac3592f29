"""The result of a study: tables, figures and pass criteria."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure


@dataclass(frozen=True)
class Criterion:
    """A measured value and the limits it must lie within. NaN always fails."""

    statement: str
    value: float
    at_least: float | None = None
    at_most: float | None = None

    @property
    def passed(self) -> bool:
        above = self.at_least is None or self.value >= self.at_least
        below = self.at_most is None or self.value <= self.at_most
        return bool(above and below)

    def __str__(self) -> str:
        limits = {"at least": self.at_least, "at most": self.at_most}
        expected = ", ".join(f"{k} {v:g}" for k, v in limits.items() if v is not None)
        outcome = "pass" if self.passed else "FAIL"
        return f"{outcome}  {self.statement}: {self.value:.4g} ({expected})"


@dataclass
class Report:
    """The result of a study, saved in a directory called ``name``.

    Keys are file names without a suffix. ``tables`` are printed and saved;
    ``details`` are too long to print and only saved. A table's index is not shown.
    """

    name: str
    tables: dict[str, pd.DataFrame]
    figures: dict[str, Figure]
    criteria: list[Criterion]
    notes: list[str] = field(default_factory=list)
    details: dict[str, pd.DataFrame] = field(default_factory=dict)

    @property
    def passed(self) -> bool:
        return all(criterion.passed for criterion in self.criteria)

    def __str__(self) -> str:
        tables = [
            f"{name[0].upper()}{name[1:].replace('_', ' ')}\n"
            + table.to_string(index=False, float_format="{:.4g}".format, na_rep="-")
            for name, table in self.tables.items()
        ]
        parts = [*tables, "\n".join(self.notes), "\n".join(map(str, self.criteria))]
        return "\n\n".join(filter(None, parts))

    def save(self, output_directory: Path) -> None:
        output_directory.mkdir(parents=True, exist_ok=True)
        (output_directory / "report.txt").write_text(f"{self}\n", "utf-8")
        for name, table in (self.tables | self.details).items():
            table.to_csv(output_directory / f"{name}.csv", index=False)
        for name, figure in self.figures.items():
            figure.savefig(output_directory / f"{name}.png", dpi=90)


def create_panels(
    rows: int = 1,
    columns: int = 1,
    size: tuple[float, float] = (4.4, 3.4),
    **subplot_options: Any,
) -> tuple[Figure, Any]:
    """Create a headless figure and its 2-D array of axes, each of ``size`` inches."""
    figure = Figure((size[0] * columns, size[1] * rows), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False, **subplot_options)
