"""Progress bars."""

import numpy as np

import pmfield as pmf
import pmfield.progress
from pmfield.progress import track_progress


def test_a_quick_loop_prints_nothing(capsys):
    assert list(track_progress("abc", "letters")) == ["a", "b", "c"]
    assert capsys.readouterr() == ("", "")


def test_a_slow_loop_shows_a_bar_on_stderr_and_erases_it(capsys, monkeypatch):
    monkeypatch.setattr(pmfield.progress, "_DELAY_SECONDS", -1.0)
    assert list(track_progress("abc", "letters")) == ["a", "b", "c"]
    output, error = capsys.readouterr()
    assert output == ""
    assert "letters" in error and "1/3" in error and error.endswith(" \r")


def test_a_slow_regression_counts_its_steps(capsys, monkeypatch):
    monkeypatch.setattr(pmfield.progress, "_DELAY_SECONDS", -1.0)
    pmf.fit_conditional(*np.random.default_rng(0).normal(size=(2, 50)))
    assert "regression: 1it" in capsys.readouterr().err
