"""The cell, the weight and the atom that the tie model gives to each row."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pytest import approx

import pmfield as pmf
from pmfield.data.support import Support
from pmfield.data.ties.assignment import fit_tie_model

REAL_LINE = Support(-np.inf, np.inf, periodic=False)
POSITIVE = Support(0.0, np.inf, periodic=False)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_distinct_values_are_exact(rng):
    x = rng.normal(size=100)
    rows = fit_tie_model(x, REAL_LINE)
    assert_array_equal([rows.lower, rows.upper], [x, x])
    assert (rows.weights == 1).all()
    assert not rows.atom_fractions.any()


def test_rounded_values_get_their_cells(rng):
    x = rng.exponential(size=500).round(1)
    rows = fit_tie_model(x, POSITIVE)
    assert_allclose([rows.lower, rows.upper], [np.maximum(x - 0.05, 0), x + 0.05])


def test_heaped_values_get_the_coarser_cell(rng):
    x = rng.normal(50, 15, 3000)
    x = np.where(rng.random(3000) < 0.5, x.round(), x.round(-1))
    rows = fit_tie_model(x, REAL_LINE)
    assert_allclose(rows.upper - rows.lower, np.where(x % 10, 1, 10))


def test_atoms_are_those_of_fit(rng):
    x = rng.lognormal(size=500) * (rng.random(500) < 0.7)
    rows = fit_tie_model(x, POSITIVE)
    assert_array_equal(rows.atom_fractions, x == 0)
    assert_array_equal(rows.lower, rows.upper)
    assert pmf.fit(x, (0, None)).pmf(0) == approx(rows.atom_fractions.mean())


def test_weights_sum_to_the_effective_sample_size(rng):
    weights = np.repeat([0.0, 1.0, 3.0], 20)
    rows = fit_tie_model(rng.normal(size=60), REAL_LINE, weights=weights)
    assert_allclose(rows.weights, weights * 80 / 200)


@pytest.mark.parametrize("decimals", [12, 2])
def test_rows_are_duplicates_only_if_their_keys_are_equal(rng, decimals):
    x = np.tile(rng.normal(size=400).round(decimals), 3)
    key = rng.normal(size=1200)
    copied = fit_tie_model(x, REAL_LINE, keys=[np.tile(key[:400], 3)])
    assert copied.weights.sum() == approx(400)
    assert not copied.atom_fractions.any()
    assert fit_tie_model(x, REAL_LINE, keys=[key]).weights.sum() == approx(1200)


@pytest.mark.parametrize("noise", [0.0, 0.05, 1.0])
def test_rows_that_tie_by_rounding_are_not_duplicates(rng, noise):
    x = rng.normal(size=1000)
    key = (x + noise * rng.normal(size=1000)).round(1)
    rows = fit_tie_model(x.round(1), REAL_LINE, keys=[key])
    assert (rows.weights == 1).all()


@pytest.mark.parametrize("key_count", [2, 5, 30, 10**6])
@pytest.mark.parametrize("decimals", [2, 9])
def test_resampled_rows_are_discounted_for_any_key_count(rng, key_count, decimals):
    key = rng.integers(key_count, size=1000)
    x = (rng.normal(size=1000) + key / key_count).round(decimals)
    x[:200] = x.min()
    assert (fit_tie_model(x, REAL_LINE, keys=[key]).weights == 1).all()
    index = rng.integers(1000, size=2000)
    resampled = fit_tie_model(x[index], REAL_LINE, keys=[key[index]])
    assert resampled.weights.sum() == approx(2000 / 3, rel=0.25)


def test_repeats_of_a_discrete_value_are_not_duplicates(rng):
    frequencies = rng.dirichlet(np.full(14, 0.7))
    x = rng.choice(14, 4000, p=frequencies).astype(float)
    rows = fit_tie_model(x, REAL_LINE, keys=[rng.poisson(20 + x)])
    assert (rows.weights == 1).all()
