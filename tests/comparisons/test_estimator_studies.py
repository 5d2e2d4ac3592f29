"""The quick forms of the estimator's studies."""

import pandas as pd
import pytest

import pmfield as pmf
from comparisons.__main__ import main
from comparisons.speed.timing import measure_seconds


def run_study(study, output_directory):
    arguments = ["--quick", "--workers", "1", "--output", str(output_directory)]
    return main([study, *arguments])


@pytest.mark.parametrize(
    ("study", "table_name", "column", "lower", "upper"),
    [
        ("accuracy", "cells", "coverage", 0.85, 1.0),
        ("columns", "columns", "misfit", 0.01, 0.5),
        ("joint", "cells", "band", 0.8, 1.0),
        ("coverage", "measures", "value", 0.8, 1.0),
        ("speed", "times", "speed-up", 0.3, 30),
    ],
)
def test_study_passes_and_its_median_measurement_is_in_range(
    study, table_name, column, lower, upper, tmp_path, monkeypatch
):
    monkeypatch.setattr(measure_seconds, "__defaults__", (0.01,))  # Its time budget.
    assert run_study(study, tmp_path) == 0
    directory = tmp_path / f"{study}-quick"
    measurements = pd.read_csv(directory / f"{table_name}.csv")[column]
    assert lower <= measurements.median() <= upper
    assert (directory / f"{study}.png").stat().st_size > 5000


@pytest.mark.parametrize(
    ("study", "criterion"), [("accuracy", "ratio"), ("columns", "misfit")]
)
def test_study_fails_a_biased_estimator(
    study, criterion, tmp_path, monkeypatch, capsys
):
    original_fit = pmf.fit

    def fit_without_the_largest_values(x, *arguments, **options):
        return original_fit(sorted(x)[: 3 * len(x) // 4], *arguments, **options)

    monkeypatch.setattr(pmf, "fit", fit_without_the_largest_values)
    assert run_study(study, tmp_path) == 1
    lines = capsys.readouterr().out.splitlines()
    assert any(line.startswith("FAIL") and criterion in line for line in lines)
