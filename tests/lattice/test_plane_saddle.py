from functools import partial

import numpy as np
import pytest

import pmfield as pmf
from pmfield.inference.convergence import ConvergenceError
from pmfield.lattice import plane as plane_module
from pmfield.lattice.plane import PlanePosterior, PlaneScan, as_plane

PLANE = as_plane((pmf.Grid(0, 1, 6), pmf.Grid(0, 2, 5, periodic=True)))


def create_posterior(counts, order):
    return PlanePosterior(PLANE, order, counts, np.zeros(30), PLANE.build_basis(29))


@pytest.mark.parametrize("order", [2, 3])
@pytest.mark.parametrize("size", [30, 1e4, 1e9])
def test_scan_converges_with_all_points_in_one_cell(size, order):
    scan = PlaneScan(create_posterior(size * np.eye(30)[7], order))
    assert scan.peak.masses[7] > 0.9
    assert scan.compute_mean_masses()[7] > 0.9


def test_newton_failure_raises(monkeypatch):
    one_step = partial(plane_module.fit_laplace, max_iterations=1)
    monkeypatch.setattr(plane_module, "fit_laplace", one_step)
    with pytest.raises(ConvergenceError, match=r"N = 435 on \(6, 5\) cells"):
        create_posterior(np.arange(30.0), 2).find_saddle(-3.0)


def test_variational_saddle_converges_when_the_gain_is_near_roundoff():
    plane = as_plane((pmf.Grid(0, 1, 10), pmf.Grid(0, 1, 10)))
    counts = 1e6 * np.eye(100)[0]
    posterior = PlanePosterior(plane, 3, counts, np.zeros(100), plane.build_basis(60))
    best = max(posterior.scan_saddles(1.0, 8.0), key=lambda s: s.log_evidence)
    assert posterior.find_variational_saddle(best).masses[0] > 0.999
