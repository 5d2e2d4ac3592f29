import numpy as np
import pytest

import pmfield as pmf
from comparisons.datasets import load_reference_cases
from comparisons.exact.annealing import build_precision_root, estimate_log_evidence
from comparisons.exact.transfer import integrate_log_evidence

CASES = load_reference_cases()


@pytest.mark.parametrize("index", [0, 7, 11, 15])
def test_transfer_matrix_is_independent_of_its_node_positions(index):
    case = CASES[index]
    counts = np.array(case["counts"], float)
    center = -np.log(case["q_cl"])
    field_sd = 1 / np.sqrt(counts + 0.1)
    for shift in 0, 0.1 * np.sin(np.arange(64)):
        exact = integrate_log_evidence(
            counts, case["ell"], case["periodic"], center + shift, field_sd
        )
        assert exact == pytest.approx(case["exact"], abs=1e-5)


@pytest.mark.parametrize("periodic", [True, False])
@pytest.mark.parametrize("order", [2, 3])
@pytest.mark.parametrize("cells", [8, 9])
def test_annealing_matches_an_average_over_the_prior(order, periodic, cells):
    rng = np.random.default_rng(0)
    counts = np.bincount([1, 4, 4, 5], minlength=cells).astype(float)
    root = build_precision_root(cells, 0.1, order, periodic)
    fields = rng.standard_normal((200_000, len(root))) @ np.linalg.pinv(root).T
    densities = np.exp(-fields) / np.exp(-fields).mean(axis=1, keepdims=True)
    likelihood = (densities**counts).prod(axis=1)
    prior_error = likelihood.std() / likelihood.mean() / np.sqrt(len(fields))

    center = pmf.saddle(counts, pmf.Grid(0, 1, cells, periodic), 0.1, order).field
    estimate, error = estimate_log_evidence(rng, counts, root, center + 0.1, 2000, 40)
    assert error < 0.04
    assert abs(estimate - np.log(likelihood.mean())) < 4 * np.hypot(error, prior_error)
