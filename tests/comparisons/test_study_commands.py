import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import pmfield as pmf
from comparisons.__main__ import STUDIES, main


def run_study(output_directory, *arguments):
    return main(
        [*arguments, "--quick", "--workers", "1", "--output", str(output_directory)]
    )


def test_help_lists_every_study(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--help"])
    assert set(STUDIES) <= set(capsys.readouterr().out.split())


@pytest.mark.parametrize("study", ["hmc", "exact", "calibration", "paper"])
def test_a_studys_help_states_its_criteria(study, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([study, "--help"])
    assert "The criteria" in capsys.readouterr().out


def test_paper_runs_without_pymc(tmp_path):
    script = (
        "import sys; from comparisons.__main__ import main\n"
        "status = main(['paper', '--quick', '--workers=1', '--output', sys.argv[1]])\n"
        "assert not {'pymc', 'pytensor'} & set(sys.modules); sys.exit(status)"
    )
    root = Path(__file__).parents[2]
    subprocess.run([sys.executable, "-c", script, tmp_path], cwd=root, check=True)
    figures = {path.stem for path in (tmp_path / "paper-quick").glob("*.png")}
    assert figures == {*(f"fig{n}" for n in range(1, 7)), "section7"}
    assert not list(tmp_path.rglob("*.pickle"))


@pytest.fixture
def share_exact_evidences(memoize):
    memoize("comparisons.exact.cases:estimate_log_evidence")
    memoize("comparisons.exact.cases:integrate_log_evidence")


@pytest.mark.usefixtures("share_exact_evidences")
def test_exact_passes_and_its_terms_explain_the_error_of_eq_5(tmp_path):
    assert run_study(tmp_path, "exact") == 0
    terms = pd.read_csv(tmp_path / "exact-quick" / "exact_minus_wkb_in_nats.csv")
    # This term is the remainder after the others.
    assert terms.gradients.abs().max() < 0.1 < 2 < terms.total.min()


@pytest.mark.usefixtures("share_exact_evidences")
def test_exact_fails_a_biased_evidence(tmp_path, monkeypatch, capsys):
    original = pmf.Saddle.log_evidence
    monkeypatch.setattr(pmf.Saddle, "log_evidence", lambda s, m: original(s, m) + 0.07)
    assert run_study(tmp_path, "exact") == 1
    assert "FAIL  largest error of the corrected evidence" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["hmc", "--cells", "3"], "--cells must be from 8"),
        (["hmc", "--order", "4"], "invalid choice"),
        (["hmc", "--sweep", "--order", "2"], "drop --order"),
        (["exact", "--seed", "-1"], "must not be negative"),
    ],
)
def test_bad_options_exit_with_a_message(tmp_path, capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        run_study(tmp_path, *arguments)
    assert message in capsys.readouterr().err
