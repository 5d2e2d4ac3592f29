"""`Likelihoods`: its integrals against SciPy's densities, and its input checks."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from pmfield.data.likelihoods import Likelihoods
from pmfield.data.table import read_table

POINTS = np.linspace(0, 1, 2001)
EDGES = np.array([0, 0.05, 0.3, 0.31, 0.7, 1])
SUCCESSES, TRIALS = np.array([0, 3, 40, 7]), np.array([5, 10, 90, 7])
VALUES, SCALES = np.array([-0.2, 0.1, 0.5, 0.9]), np.array([0.3, 0.05, 0.2, 1.0])


def evaluate_binomial(x):
    return stats.binom.pmf(SUCCESSES[:, None], TRIALS[:, None], x)


def build_sampled_rows():
    levels = (np.arange(20000) + 0.5) / 20000
    # Under the prior 2x, the posterior is a beta distribution.
    a, b = SUCCESSES[:, None] + 2, (TRIALS - SUCCESSES)[:, None] + 1
    return Likelihoods.from_samples(stats.beta.ppf(levels, a, b), lambda x: 2 * x)


CASES = {
    "binomial": (Likelihoods.from_binomial(SUCCESSES, TRIALS), evaluate_binomial),
    "poisson": (
        Likelihoods.from_poisson(SUCCESSES, TRIALS),
        lambda x: stats.poisson.pmf(SUCCESSES[:, None], TRIALS[:, None] * x),
    ),
    "normal": (
        Likelihoods.from_normal(VALUES, SCALES),
        lambda x: stats.norm.pdf(VALUES[:, None], x, SCALES[:, None]),
    ),
    "table": (
        Likelihoods.from_table(POINTS[::-1], evaluate_binomial(POINTS[::-1])),
        evaluate_binomial,
    ),
    "skewed noise": (
        read_table([VALUES], noise=stats.gumbel_r(0.1, SCALES)).likelihoods,
        lambda x: stats.gumbel_r.pdf(VALUES[:, None] - x, 0.1, SCALES[:, None]),
    ),
}


def average_numerically(evaluate):
    fractions = (np.arange(2000) + 0.5) / 2000
    cells = EDGES[:-1, None] + np.diff(EDGES)[:, None] * fractions
    return np.transpose([evaluate(cell).mean(axis=1) for cell in cells])


@pytest.mark.parametrize("name", CASES)
def test_cell_averages_match_numerical_integrals(name):
    rows, evaluate = CASES[name]
    averages = rows.compute_cell_averages(EDGES)
    expected = average_numerically(evaluate)
    np.testing.assert_allclose(averages, expected, rtol=2e-3, atol=1e-12)
    subset = rows.select([3, 1])
    assert len(subset) == 2
    np.testing.assert_allclose(subset.compute_cell_averages(EDGES), averages[[3, 1]])


def test_samples_are_divided_by_their_prior():
    averages = build_sampled_rows().select([2, 1]).compute_cell_averages(EDGES)
    expected = average_numerically(evaluate_binomial)[[2, 1]]
    np.testing.assert_allclose(
        averages / averages.max(axis=1, keepdims=True),
        expected / expected.max(axis=1, keepdims=True),
        atol=0.01,
    )


def test_ragged_masked_and_labelled_samples_agree():
    ragged = [[0.2, 0.1, 0.6], [0.5, 0.9]]
    masked = np.ma.masked_invalid([ragged[0], [*ragged[1], np.nan]])
    expected = Likelihoods.from_samples(ragged).compute_cell_averages(EDGES)
    for samples in (masked, dict(zip("ab", ragged, strict=True)), pd.Series(ragged)):
        averages = Likelihoods.from_samples(samples).compute_cell_averages(EDGES)
        np.testing.assert_allclose(averages, expected)


def test_columns_are_matched_by_label():
    successes = pd.Series([1, 2, 3], list("abc"))
    rows = Likelihoods.from_binomial(successes, pd.Series([30, 20, 10], list("cba")))
    table = read_table([rows], counts=pd.Series([7, 5, 6], list("cab")))
    np.testing.assert_allclose(table.responses[0].lower, 0.1)
    assert table.counts.tolist() == [5, 6, 7]
    assert table.responses[0].support[:2] == (0, 1)


def test_arguments_are_copied():
    estimates = np.array([1.0, 2.0])
    rows = Likelihoods.from_normal(estimates, 1)
    estimates[0] = 9
    assert rows.estimate_values()[0].tolist() == [1, 2]


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("binomial", ([3, 9, 8], 5), "2 of 3 rows have more successes"),
        ("binomial", ([1, np.nan], 5), "1 of 2 successes are NaN"),
        ("binomial", ([1, 2], [5, 5, 5]), "3 trials for 2 rows"),
        ("poisson", ([1, -1], 1), "1 of 2 counts are negative"),
        ("poisson", ([1, 1], [0, 1]), "1 of 2 exposures are not positive"),
        ("normal", ([1, 1], [1, -1]), "1 of 2 standard errors"),
        ("table", ([0, 1], [[1, -1], [1, 1]]), "1 of 4 likelihoods are negative"),
        ("table", ([0, 1], [[1, np.inf], [1, 1]]), "1 of 4 likelihoods are NaN"),
        ("table", ([0, 1], [[0, 0], [1, 1]]), "1 of 2 rows have a likelihood of 0"),
        ("table", ([0, 1, 2], [[1, 1]]), "3 points"),
        ("samples", ([[1, 2], []],), "1 of 2 objects have fewer"),
        ("samples", ([1, 2],), "two-dimensional"),
        ("samples", ([[1, 2]], lambda x: x - 1), "1 of 2 prior densities"),
    ],
)
def test_invalid_rows_are_counted(method, arguments, message):
    with pytest.raises(ValueError, match=message):
        getattr(Likelihoods, f"from_{method}")(*arguments)


def test_row_outside_the_bounds_is_refused():
    rows = Likelihoods.from_samples([[-2, -1], [-1, 1], [1, 2]])
    with pytest.raises(ValueError, match="1 of 3 rows have no likelihood inside"):
        read_table([rows], (0, None))
