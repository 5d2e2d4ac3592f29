"""Summaries of all the draws at once, against those of each `Density`."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose

import pmfield as pmf
from pmfield.core.atoms import Atoms
from pmfield.core.quantizer import Quantizer
from pmfield.regression import draws as batch

LEVELS = np.array([0.0001, 0.1, 0.37, 0.5, 0.9, 0.99999])
POINTS = np.array([-50.0, 0, 0.4, 1, 2, 2.5, 7, 1e3])


def create_draws(lower, has_atoms, quantizer):
    rng = np.random.default_rng(0)
    grid = pmf.Grid.through(np.sort(rng.uniform(0.1, 9, 60)), (lower, np.inf, False))
    logs = rng.normal(0, 0.3, (8, 60)).cumsum(axis=1) - grid.centers / 2
    draws = pmf.Draws(grid, logs, np.full(8, np.nan))
    logs = logs + [[d.logpdf(grid.centers[9])] for d in draws] - logs[:, [9]]
    atoms = Atoms(np.array([0.0, 2.0]), rng.dirichlet([2, 2, 4], 8)[:, :2])
    draws = replace(draws, logs=logs, quantizer=quantizer)
    return replace(draws, atoms=atoms) if has_atoms else draws


@pytest.fixture(
    params=[
        (-np.inf, False, None),
        (0.0, True, None),
        (0.0, False, Quantizer(step=1.0, minimum=0.0)),
        (0.0, True, Quantizer(*np.array([[1, 3], [0.5, 2.5], [1.5, 4]]))),
    ],
    ids=["unbounded", "atoms", "counts", "uneven cells"],
)
def draws(request):
    return create_draws(*request.param)


def test_cdfs_and_quantiles_match_each_density(draws):
    assert_allclose(batch.compute_cdfs(draws, POINTS), [d.cdf(POINTS) for d in draws])
    expected = [d.ppf(LEVELS) for d in draws]
    assert_allclose(batch.compute_quantiles(draws, LEVELS), expected)


def test_moments_match_each_density(draws):
    expected = [[d.mean() for d in draws], [d.std() for d in draws]]
    assert_allclose(batch.compute_moments(draws), expected, rtol=1e-5)
    capped = [d.expect(ub=3.2) + 3.2 * d.sf(3.2) for d in draws]
    assert_allclose(batch.compute_moments(draws, 3.2)[0], capped, rtol=1e-5)


def test_conditioning_divides_by_the_survival(draws):
    estimate, conditioned = batch.condition_on_survival(draws[0], draws, 1.0)
    x = POINTS.clip(1.0)
    expected = [d.sf(x) / d.sf(1.0) for d in draws]
    assert_allclose([d.sf(x) for d in conditioned], expected, atol=1e-9)
    assert_allclose(estimate.sf(x), expected[0], atol=1e-9)
    areas = np.trapezoid(conditioned.density, conditioned.grid.centers)
    assert_allclose(areas, conditioned.areas, rtol=0.05)
