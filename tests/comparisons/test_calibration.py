from functools import partial

import numpy as np
import pytest

import pmfield as pmf
from comparisons.__main__ import main
from comparisons.calibration.ranks import (
    QUANTITIES,
    compute_ranks,
    compute_uniformity_p_value,
    sample_with_backend,
)
from comparisons.lattice_model import build_points_model

GRID = pmf.Grid(0, 1, 16)


def compute_p_values(fit):
    model = build_points_model(np.resize(GRID.centers, 30), GRID, 1)
    ranks = compute_ranks(np.random.default_rng(0), model, GRID, fit, 80)
    return {name: compute_uniformity_p_value(ranks[name]) for name in QUANTITIES}


def test_the_quick_study_passes(tmp_path):
    arguments = ["--quick", "--workers", "1", "--output", str(tmp_path)]
    assert main(["calibration", *arguments]) == 0
    assert (tmp_path / "calibration-quick" / "ranks.png").stat().st_size


def test_a_prior_of_the_wrong_order_is_rejected():
    fit = partial(sample_with_backend, np.random.default_rng(1), GRID, 2, 1)
    assert min(compute_p_values(fit).values()) < 1e-4


def test_only_the_likelihood_rejects_a_fit_that_ignores_the_data():
    rng = np.random.default_rng(1)
    ells = np.exp(rng.normal(np.log(0.1), 2.5, 1300))
    ells = ells[rng.random(ells.size) < np.exp(-((GRID.width / ells) ** 2))]
    masses = [pmf.prior_draws(GRID, ell, random_state=rng) * GRID.width for ell in ells]
    p_values = compute_p_values(lambda counts: (ells, np.array(masses)))
    assert p_values.pop("log likelihood") < 1e-6
    assert min(p_values.values()) > 1e-3


@pytest.mark.parametrize("shape", [(1, 1.5), (1.8, 1.8), (0.6, 0.6)])
def test_shifted_wide_and_narrow_fits_are_all_rejected(shape):
    assert compute_uniformity_p_value(np.random.default_rng(0).beta(*shape, 300)) < 1e-3


def test_false_rejection_rate_is_at_most_the_significance_level():
    samples = np.random.default_rng(0).random((300, 50))
    assert (
        0
        < np.mean([compute_uniformity_p_value(ranks) < 0.1 for ranks in samples])
        < 0.14
    )
