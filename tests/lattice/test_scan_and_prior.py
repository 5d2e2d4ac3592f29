import dense_lattice
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import pmfield as pmf

GRID = pmf.Grid(10, 14, 48)
COUNTS = GRID.counts(10 + 4 * np.random.default_rng(0).beta(2, 4, 300))


@pytest.mark.parametrize("order", [1, 2, 3])
def test_scan_matches_a_fine_grid_of_ells(order):
    ells = 4 * np.exp(np.linspace(-8, 10, 1500))
    log_evidences = np.array(
        [pmf.saddle(COUNTS, GRID, ell, order).log_evidence() for ell in ells]
    )
    hyperprior = stats.norm.pdf(np.log(ells / 0.4), 0, 2.5)
    hyperprior *= np.exp(-((GRID.width / ells) ** 2))
    posterior = np.exp(log_evidences - log_evidences.max()) * hyperprior
    cdf = (posterior.cumsum() - posterior / 2) / posterior.sum()
    scan = pmf.scan(COUNTS, GRID, order)
    assert scan.ell_star == pytest.approx(ells[log_evidences.argmax()], rel=0.01)
    probabilities = [0.05, 0.5, 0.9]
    actual = np.interp(scan.quantile(probabilities), ells, cdf)
    assert_allclose(actual, probabilities, atol=0.005)


@pytest.mark.parametrize("order", [1, 2, 3])
@pytest.mark.parametrize("periodic", [False, True])
def test_flat_data_have_no_best_ell(order, periodic):
    grid = pmf.Grid(0, 1, 32, periodic)
    assert pmf.scan(np.full(32, 10), grid, order).ell_star == np.inf


def test_draws_over_ell_match_the_mean_density():
    scan = pmf.scan(COUNTS, GRID, method="corrected")
    draws = scan.draws(4000, 0)
    errors = np.abs(draws.density.mean(axis=0) - scan.mean_density())
    assert errors.sum() * GRID.width < 0.01
    assert np.median(draws.ell) == pytest.approx(scan.quantile(0.5), rel=0.25)


def test_expectation_propagation_converges_for_a_spike_at_the_anchor():
    counts, grid = 30 * np.eye(32)[16], pmf.Grid(0, 1, 32)
    log_evidences = [
        pmf.saddle(counts, grid, ell, 3).log_evidence("corrected")
        for ell in (1e-6, 1e-3)
    ]
    assert np.ptp(log_evidences) < 0.01
    assert np.isfinite(pmf.scan(counts, grid, 3, "corrected").log_evidence).all()


@pytest.mark.parametrize("cell", [0, 8])
def test_all_points_in_one_cell(cell):
    scan = pmf.scan(30 * np.eye(32)[cell], pmf.Grid(0, 1, 32), 3, "corrected")
    assert scan.mean_density().argmax() == cell


@pytest.mark.parametrize("order", [1, 2, 3])
@pytest.mark.parametrize("periodic", [False, True])
def test_prior_draws_have_the_prior_covariance(order, periodic):
    densities = pmf.prior_draws(pmf.Grid(0, 2, 9, periodic), 0.4, order, 20_000, 0)
    assert_allclose(densities.mean(axis=1), 0.5)
    fields = np.log(densities) - np.log(densities).mean(axis=1, keepdims=True)
    matrix = dense_lattice.build_precision(9, periodic, order, 0.2)
    chi_square = np.einsum("ki,ij,kj->k", fields, matrix, fields)
    assert stats.kstest(chi_square, stats.chi2(8).cdf).pvalue > 0.001


@pytest.mark.parametrize("eta", [0, 0.8, 2])
def test_fourier_draws_follow_equation_9(eta):
    densities = pmf.fourier_draws(pmf.Grid(0, 3, 32, True), 0.6, eta, 5, 4000, 0)
    amplitudes = np.abs(np.fft.rfft(np.log(densities))) / 16
    sd = np.sqrt(2) / 0.2 ** (eta - 0.5) / (2 * np.pi * np.arange(1, 6)) ** eta
    assert_allclose(np.sqrt((amplitudes[:, 1:6] ** 2).mean(axis=0) / 2), sd, rtol=0.04)
    assert amplitudes[:, 6:].max() < 1e-12
