import numpy as np
import pytest
from numpy.testing import assert_allclose

import pmfield as pmf

X = np.random.default_rng(0).beta(2, 4, 2000)


@pytest.mark.parametrize("order", [1, 2, 3])
@pytest.mark.parametrize("periodic", [False, True])
def test_equal_cells_are_one_case_of_unequal_ones(order, periodic):
    uniform = pmf.Grid(0, 1, 40, periodic)
    from_centers = pmf.Grid.through(uniform.centers, uniform.support)
    expected, actual = (
        pmf.saddle(g.counts(X), g, 0.1, order) for g in (uniform, from_centers)
    )
    assert_allclose(actual.density, expected.density, rtol=1e-7)
    assert actual.log_evidence() == pytest.approx(expected.log_evidence(), abs=1e-7)


@pytest.mark.parametrize("periodic", [False, True])
def test_unequal_cells_give_the_same_model(periodic):
    fine = pmf.Grid(0, 1, 2000, periodic)
    uneven = pmf.Grid.for_data(X, (0, 1), periodic=periodic, resolution=4)
    expected, actual = (pmf.saddle(g.counts(X), g, 0.1, 2) for g in (fine, uneven))
    x = np.linspace(0.1, 0.7, 7)
    assert_allclose(
        np.interp(x, uneven.centers, actual.density),
        np.interp(x, fine.centers, expected.density),
        rtol=0.01,
    )


@pytest.mark.parametrize("options", [{}, {"bounds": (0, 1), "periodic": True}])
def test_draws_on_a_lattice_carry_the_masses_of_its_cells(options):
    grid = pmf.Grid.for_data(X, **options)
    draws = pmf.saddle(grid.counts(X), grid, 0.1).draws(5, 0)
    edges = grid.support.wrap(grid.edges)
    for density, row in zip(draws, draws.density, strict=True):
        assert_allclose(np.diff(density.cdf(edges)) % 1, row * grid.widths, atol=1e-10)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([0, 1, 2], [0, 0], [0, 0]), r"shapes \(3,\), \(2,\)"),
        (([0, 2, 1], [0, 0, 0], [0, 0]), "1 of 2 gaps between knots do not rise"),
        (([0, 1], [0, np.nan], [0, 0]), "1 of 2 logs are NaN"),
        (([0, 1], [0, 0], [-1, 0]), "1 of 2 tails"),
    ],
)
def test_a_density_checks_its_arrays(arguments, message):
    with pytest.raises(ValueError, match=message):
        pmf.Density(*arguments)
