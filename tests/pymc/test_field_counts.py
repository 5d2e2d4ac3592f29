import numpy as np
import pymc as pm
import pytest
from dense_reference import evaluate, normalise
from scipy import stats

import pmfield as pmf

GRID = pmf.Grid(10, 14, 4)
FIELD = normalise(np.array([0.3, -1.0, 2.5, 0.4]))
MASSES = np.exp(-FIELD) / 4


def compute_log_likelihoods(phi, counts, **options):
    with pm.Model() as model:
        pmf.FieldCounts("n", phi=phi, grid=GRID, observed=counts, **options)
    return evaluate(model.logp(sum=False)[0])


def test_the_likelihood_is_the_multinomial_up_to_a_constant():
    counts = [3, 9, 0, 2]
    terms = compute_log_likelihoods(FIELD, counts)
    assert terms.shape == (4,)
    expected = stats.multinomial.logpmf(counts, 14, MASSES) + stats.poisson.logpmf(
        14, 14
    )
    assert terms.sum() == pytest.approx(expected)


def test_unequal_bins_in_a_batch():
    counts, edges = np.array([[1, 7, 2], [30, 50, 40]]), [10, 10.5, 12.25, 14]
    terms = compute_log_likelihoods(np.array([FIELD, np.zeros(4)]), counts, edges=edges)
    masses = np.diff(np.interp(edges, GRID.edges, np.r_[0, MASSES.cumsum()]))
    means = [10 * masses, 120 * np.diff(edges) / 4]
    assert terms == pytest.approx(stats.poisson.logpmf(counts, means))


def test_draws_have_the_expected_counts():
    counts = pmf.FieldCounts.dist(FIELD, GRID, total=100, shape=(4000, 4))
    assert pm.draw(counts, random_seed=0).mean(axis=0) == pytest.approx(
        100 * MASSES, abs=0.4
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"observed": [1, -2, -3, 0]}, "2 of 4 counts are negative"),
        ({"observed": [1, 2.5, 3, 0]}, "1 of 4 counts are not whole"),
        ({"observed": [1, np.nan, 3, 0]}, "1 of 4 counts are NaN"),
        ({"observed": [1, 2]}, "must have 4 values"),
        ({"observed": [1, 2], "edges": [10, 11, 13]}, "the grid's ends"),
        ({"observed": [1, 2], "edges": [10, 15, 14]}, "1 of 2 bins"),
        ({}, "needs a total"),
        ({"total": -1}, "1 of 1 totals are negative"),
    ],
)
def test_bad_input(arguments, message):
    with pm.Model(), pytest.raises(ValueError, match=message):
        pmf.FieldCounts("n", phi=FIELD, grid=GRID, **arguments)
