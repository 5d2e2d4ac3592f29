import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special

from comparisons.paper import theory
from comparisons.paper.fits import fit_power_law
from comparisons.paper.fourier_fit import fit_fourier_series
from comparisons.paper.runs import run_with_fixed_ell


def test_fourier_fit_matches_a_general_optimiser():
    rng = np.random.default_rng(0)
    counts = np.bincount(rng.binomial(99, rng.random(200)), minlength=100).astype(float)
    angles = np.outer(np.arange(100) * 2 * np.pi / 100, [1, 2, 3, 4])
    basis = np.hstack([np.cos(angles), np.sin(angles)])

    def compute_log_density(amplitudes):
        return special.log_softmax(basis @ amplitudes) + np.log(100)

    best = optimize.minimize(lambda a: -counts @ compute_log_density(a), np.zeros(8)).x
    assert dict(fit_fourier_series(counts, [1, 4]))[4] == pytest.approx(
        compute_log_density(best), abs=1e-4
    )


def test_fourier_fits_stop_where_there_is_no_maximum():
    counts = np.bincount([5, 30, 60], minlength=100).astype(float)
    assert list(dict(fit_fourier_series(counts, [1, 2, 3, 4]))) == [1, 2]


def test_power_law_recovers_an_exponent_and_its_error():
    slopes = np.random.default_rng(0).normal(-0.5, 0.02, 400)
    rows = pd.DataFrame(
        {"run": run, "N": size, "loss": 3 * size**slope}
        for run, slope in enumerate(slopes)
        for size in (1, 10, 100)
    )
    fit = fit_power_law(rows, "loss")
    assert fit.prefactor == pytest.approx(3, rel=0.01)
    assert fit.exponent == pytest.approx(-0.5, abs=0.004)
    assert fit.exponent_error == pytest.approx(0.02 / np.sqrt(400), rel=0.2)


@pytest.mark.parametrize(("eta_a", "slope"), [(0.8, -0.25), (1, 0), (3, 1 / 3)])
def test_linear_theory_has_the_papers_limits(eta_a, slope):
    target = theory.compute_mode_variances(eta_a, 0.1)
    sizes = np.array([1e5, 1e6])
    actual = theory.fit_exponent(theory.compute_expected_ell, sizes, target)
    assert actual == pytest.approx(slope, abs=0.01)


def test_simulated_loss_matches_linear_theory_for_a_nearly_flat_target():
    rng = np.random.default_rng(0)
    prior = {"cells": 2000, "cutoff": 200, "eta_a": 1, "ell_a": 5}
    losses = [
        run_with_fixed_ell(rng, 0, [10**5], [5], **prior)[0]["loss"] for _ in range(100)
    ]
    expected = theory.compute_expected_loss(
        1e5, theory.compute_mode_variances(1, 5, 200), 5
    )
    assert np.mean(losses) == pytest.approx(expected, rel=0.04)
