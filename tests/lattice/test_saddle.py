import dense_lattice
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import pmfield as pmf
from comparisons.datasets import load_reference_cases
from pmfield.inference import expectation_propagation
from pmfield.inference.convergence import ConvergenceError
from pmfield.lattice import saddle as saddle_module

CASES = load_reference_cases()
EXACT_CASES = [case for case in CASES if case.get("exact") is not None]


def solve_case(case, offset=0.0, unit=1.0):
    grid = pmf.Grid(offset, offset + unit, len(case["counts"]), case["periodic"])
    return pmf.saddle(case["counts"], grid, case["ell"] * unit, case["eta"])


@pytest.mark.parametrize(("offset", "unit"), [(0, 1), (0, 1e-12), (1.7e9, 4096)])
def test_reference_values_in_any_unit(offset, unit):
    for case in CASES:
        solution = solve_case(case, offset, unit)
        log_jacobian = sum(case["counts"]) * np.log(unit)
        assert_allclose(solution.density * unit, case["q_cl"], rtol=1e-6)
        for method in ("laplace", "wkb"):
            if case.get(method) is not None:
                expected = case[method] - log_jacobian
                assert solution.log_evidence(method) == pytest.approx(
                    expected, abs=1e-6
                )


def test_corrected_evidence_and_mean_against_exact_values():
    assert len(EXACT_CASES) == 18
    for case in EXACT_CASES:
        solution = solve_case(case)
        assert solution.log_evidence("corrected") == pytest.approx(
            case["exact"], abs=0.025
        )
        assert np.abs(solution.mean_density() - case["q_est"]).mean() / 2 < 0.002


@given(
    counts=st.lists(st.floats(0, 50), min_size=5, max_size=20).filter(
        lambda c: sum(c) > 1
    ),
    log_ell=st.floats(-3, 0),
)
@pytest.mark.parametrize("order", [1, 2, 3])
@pytest.mark.parametrize("periodic", [False, True])
def test_against_dense_matrices(counts, periodic, order, log_ell):
    counts, ell = np.array(counts), np.exp(log_ell)
    solution = pmf.saddle(counts, pmf.Grid(0, 1, counts.size, periodic), ell, order)
    density, evidence, covariance = dense_lattice.solve(counts, periodic, order, ell)
    assert_allclose(solution.density, density, rtol=1e-5, atol=1e-9)
    assert solution.log_evidence() == pytest.approx(evidence, abs=1e-5)
    assert_allclose(
        solution.variance(),
        np.diag(covariance) - 1 / counts.sum(),
        rtol=1e-4,
        atol=1e-8,
    )


@pytest.mark.parametrize("order", [1, 2, 3])
@pytest.mark.parametrize("periodic", [False, True])
@pytest.mark.parametrize("cells", [4, 64, 3000])
def test_converges_on_extreme_inputs(cells, periodic, order):
    grid = pmf.Grid(0, 1, cells, periodic)
    for points in ([0.0], [0.52], [0.1, 0.11, 0.5, 0.93]):
        for size in (1, 1e3, 1e9):
            for ell in (1e-6, 1e-3, 1, 1e6):
                counts = grid.counts(points) * size / len(points)
                solution = pmf.saddle(counts, grid, ell, order)
                # Only at the saddle does the Poisson term normalise the field.
                assert np.exp(-solution.field).mean() == pytest.approx(1, abs=1e-6)
                assert np.isfinite(solution.log_evidence())


@pytest.mark.parametrize("periodic", [False, True])
def test_order_3_is_stable_on_fine_grids(periodic):
    x = np.random.default_rng(0).beta(2, 3, 500)
    grids = [pmf.Grid(0, 1, cells, periodic) for cells in (2**14, 2**16, 2**17)]
    evidences = [pmf.saddle(g.counts(x), g, 0.1, 3).log_evidence() for g in grids]
    assert np.ptp(evidences) < 0.005


def test_terms_sum_to_minus_log_evidence():
    solution = solve_case(CASES[4])
    assert solution.data_term == pytest.approx(
        -np.log(solution.density) @ CASES[4]["counts"]
    )
    assert solution.kinetic + solution.data_term + solution.occam() == pytest.approx(
        -CASES[4]["laplace"]
    )


@pytest.mark.parametrize("order", [1, 2, 3])
def test_wide_empty_tails_get_little_mass(order):
    grid = pmf.Grid(-20, 20, 200)
    counts = grid.counts(np.random.default_rng(0).normal(size=200))
    solution = pmf.saddle(counts, grid, 1.0, order)
    is_far = np.abs(grid.centers) > 8
    assert abs(solution.log_evidence("corrected") - solution.log_evidence()) < 3
    assert solution.mean_density()[is_far].sum() * grid.width < 0.01
    assert (
        solution.draws(300, 0).density[:, is_far].sum(axis=1).max() * grid.width < 0.05
    )


def test_draws_have_the_exact_mean():
    case = max(
        EXACT_CASES, key=lambda c: np.abs(np.subtract(c["q_cl"], c["q_est"])).mean()
    )
    draws = solve_case(case).draws(20_000, 0)
    error = np.abs(draws.density.mean(axis=0) - case["q_est"]).mean()
    assert error < 0.15 * np.abs(np.subtract(case["q_cl"], case["q_est"])).mean()
    assert 2000 < draws.ess < 25_000


GRID = pmf.Grid(0, 1, 4)


def test_newton_failure_raises(monkeypatch):
    find_saddle = saddle_module.find_saddle
    monkeypatch.setattr(
        saddle_module, "find_saddle", lambda *args: (-1, *find_saddle(*args)[1:])
    )
    with pytest.raises(ConvergenceError, match="N = 10, 4 cells"):
        pmf.saddle([1, 2, 3, 4], GRID, 1)


def test_expectation_propagation_failure_raises(monkeypatch):
    monkeypatch.setattr(expectation_propagation, "_MAX_SWEEPS", 1)
    with pytest.raises(ConvergenceError, match="Expectation propagation"):
        pmf.saddle([1, 2, 3, 4], GRID, 0.1).mean_density()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: GRID.counts([0.1, np.nan, np.nan]), "2 of 3 points are NaN"),
        (lambda: GRID.counts([0.1, 1.5]), "1 of 2 points lie outside"),
        (lambda: GRID.counts(np.zeros((3, 2))), r"\(3, 2\)"),
        (lambda: pmf.saddle([1, -1, -2, 3], GRID, 1), "2 of 4 counts are negative"),
        (lambda: pmf.saddle([1, 2, 3], GRID, 1), r"shape \(4,\)"),
        (lambda: pmf.saddle([0, 0, 0, 0], GRID, 1), "All 4 counts are zero"),
        (lambda: pmf.saddle([1, 2, 3, 4], GRID, 0), "ell must be positive"),
        (lambda: pmf.saddle([1, 2, 3, 4], GRID, 1, 4), "order must be 1, 2 or 3"),
        (lambda: pmf.saddle([1, 2, 3, 4], GRID, 1, 2).log_evidence("wkb"), "order 1"),
        (lambda: pmf.saddle([1, 2, 3, 4], GRID, 1).draws(10**9), "size"),
        (lambda: pmf.Grid(1, 0, 4), "lower < upper"),
        (lambda: pmf.Grid(0, 1, 10**10), "cells must be from"),
    ],
)
def test_bad_input_raises_value_error_naming_the_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()
