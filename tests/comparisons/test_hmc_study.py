import numpy as np
import pandas as pd
import pytest
from scipy import stats

import pmfield as pmf
from comparisons.__main__ import main
from comparisons.hmc import sweep
from comparisons.hmc.sweep import APPROXIMATIONS
from pmfield.diagnostics.peak import implied_evidence


@pytest.fixture(scope="module")
def cached_chains():
    return []


@pytest.fixture
def reuse_chain(cached_chains, monkeypatch):
    """The study fits the same data every time, so NUTS runs for it only once."""

    class CachedReference:
        def __init__(self, model):
            self.model = model

        def sample(self, *args, **options):
            if not cached_chains:
                cached_chains.append(
                    pmf.NutsReference(self.model).sample(*args, **options)
                )
            return cached_chains[0]

    monkeypatch.setattr("pmfield.diagnostics.comparison.NutsReference", CachedReference)


def run_study(output_directory, *arguments):
    common = ["--quick", "--workers", "1", "--output", str(output_directory)]
    return main(["hmc", *arguments, *common])


@pytest.mark.usefixtures("reuse_chain")
def test_the_study_reports_both_fits(tmp_path, capsys):
    assert run_study(tmp_path) == 0
    printed = capsys.readouterr().out
    for word in "Total variation", "ell*", "R-hat", "ESS", "divergences", "Run times":
        assert word in printed
    table = pd.read_csv(tmp_path / "hmc-quick" / "distance_from_NUTS.csv", index_col=0)
    assert table.distance["Q_est"] < table.distance["Q_cl"]
    assert (tmp_path / "hmc-quick" / "hmc.png").stat().st_size


@pytest.mark.usefixtures("reuse_chain")
def test_the_study_fails_if_backend_and_nuts_fit_different_models(
    tmp_path, monkeypatch, capsys
):
    original_scan = pmf.scan
    monkeypatch.setattr(
        "pmfield.diagnostics.comparison.scan",
        lambda n, g, _, **k: original_scan(n, g, 2, **k),
    )
    assert run_study(tmp_path) == 1
    assert "FAIL  answers beyond tolerance" in capsys.readouterr().out


@pytest.mark.usefixtures("reuse_chain")
def test_the_study_does_not_use_a_failed_chain(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("pmfield.diagnostics.agreement.MIN_ESS", 1e9)
    assert run_study(tmp_path) == 1
    printed = capsys.readouterr().out
    assert "The chain is not used" in printed
    assert "Distance" not in printed


def test_the_sweep_evaluates_every_approximation(tmp_path):
    assert run_study(tmp_path, "--sweep") == 0
    table = pd.read_csv(tmp_path / "hmc-sweep-quick" / "distances.csv")
    assert list(table.approximation) == list(APPROXIMATIONS) * len(sweep.QUICK_SAMPLES)


@pytest.mark.parametrize("usable_count", [0, 1])
def test_the_sweep_fails_on_failed_chains_and_on_a_wrong_mean(usable_count):
    cases = []
    for index, sample in enumerate(["10", "coal"]):
        key = dict(zip(sweep.KEYS, (1, True, 16, sample), strict=True))
        wrong = key | {"distance": 1.0, "mc_error": 0.0, "outcome": "off"}
        rows = [
            wrong | {"approximation": name}
            for name in APPROXIMATIONS
            if index < usable_count
        ]
        cases.append((key | {"used": index < usable_count, "seconds": 1.0}, rows))
    usable_fraction, mean, *_ = sweep.build_report(cases).criteria
    assert (usable_fraction.passed, mean.value) == (False, usable_count)


def test_the_evidence_peak_is_recovered_from_posterior_draws():
    # A standard normal prior on log ell, and evidence that peaks at 2 with sd 0.5.
    ell = np.exp(np.random.default_rng(0).normal(1.6, 0.2**0.5, (4, 5000)))
    evidence = implied_evidence(ell, stats.lognorm(1).logpdf(ell))
    peaks = np.log(evidence.peaks)
    assert abs(peaks[0] - 2) < 3 * peaks[1:].std() < 0.1
    shortfall, noise = evidence.compute_loss(np.exp(1.6))
    assert shortfall == pytest.approx(0.4**2 / (2 * 0.5**2), abs=0.06)
    assert noise.max() < 0.05
