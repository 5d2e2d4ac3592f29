"""The regression engine's internals, against independent slow versions."""

from itertools import pairwise, product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import integrate, special, stats

from pmfield.inference.arrow import ArrowMatrix
from pmfield.kernels.regression.components import compute_component_quantiles
from pmfield.kernels.regression.evaluation import evaluate_standard_law
from pmfield.kernels.regression.hats import integrate_hats
from pmfield.kernels.regression.likelihood import compute_information, score_cells
from pmfield.kernels.regression.shrinkage import Shrinkage, average_terms
from pmfield.regression.engine.design import (
    Design,
    DesignBlock,
    FactorColumns,
    RowInformation,
)
from pmfield.regression.engine.recording import _convolve
from pmfield.regression.engine.terms import Term, build_hyperpriors
from pmfield.regression.interface import Effect

generators = st.integers(0, 2**32).map(np.random.default_rng)
CONTAMINATION = 0.01


def draw_predictors(rng, component_count):
    """Return one row's predictors. Some are 0, a special case in the kernels."""
    size = 2 + 5 * component_count
    return rng.uniform(-0.5, 0.5, size) * (rng.random(size) < 0.8)


def compute_normal_score(t, skew, tail):
    s = (np.arcsinh(np.sinh(3) + skew * t * np.cosh(3)) - 3) / skew if skew else t
    a = np.sqrt(abs(np.sinh(tail)))
    if tail > 0:
        b = 2 * a**2 / 3
        return np.sign(s) * np.sqrt(np.log1p(b * s**2) / b)
    return np.sinh(a * s) / a if tail else s


def compute_cdf(predictors, u, contamination=CONTAMINATION):
    z = (np.clip(u, -1e60, 1e60) - predictors[0]) / np.exp(predictors[1])
    components = predictors[2:].reshape(-1, 5)
    weights = (1 - contamination) * special.softmax(components[:, 0])
    total = contamination * special.stdtr(2, z)
    for weight, (_, offset, log_scale, *shape) in zip(weights, components, strict=True):
        with np.errstate(over="ignore"):
            w = compute_normal_score((z - offset) / np.exp(log_scale), *shape)
        total = total + weight * special.ndtr(w)
    return total


def compute_density(predictors, u, step=1e-3):
    """Differentiate `compute_cdf` by the five-point rule."""
    cdfs = [compute_cdf(predictors, u + k * step) for k in (-2, -1, 1, 2)]
    return np.tensordot([1, -8, 8, -1], cdfs, 1) / (12 * step)


def differentiate(function, point, step=1e-4):
    steps = step * np.eye(point.size)
    return np.array([function(point + s) - function(point - s) for s in steps]) / (
        2 * step
    )


def score_rows(predictors, cells, offset=0.0, bounds=(-np.inf, np.inf)):
    count = len(cells.edges)
    return score_cells(
        np.tile(predictors[:, None], count),
        CONTAMINATION,
        *map(np.ascontiguousarray, cells),
        np.full(count, offset),
        np.array(bounds),
    )


def create_cells(lower, upper, noise=0.0):
    return _convolve(*np.array(np.broadcast_arrays(lower, upper, noise)).reshape(3, -1))


@given(generators, st.integers(1, 3))
def test_law_matches_its_formula(rng, component_count):
    predictors, z = draw_predictors(rng, component_count), rng.uniform(-5, 5, 20)
    predictors[:2] = 0.0
    density, cdf, sf = (
        evaluate_standard_law(predictors[:, None], CONTAMINATION, z[None], side)[0]
        for side in (0, -1, 1)
    )
    assert_allclose(cdf, compute_cdf(predictors, z), rtol=1e-8)
    assert_allclose(sf, 1 - compute_cdf(predictors, z), rtol=1e-8)
    assert_allclose(density, compute_density(predictors, z), rtol=1e-5)


@given(generators, st.integers(1, 3))
def test_density_integrates_to_the_cdf(rng, component_count):
    predictors = draw_predictors(rng, component_count)[:, None]
    z = np.linspace(-6, rng.uniform(-2, 6), 4001)[None]
    density = evaluate_standard_law(predictors, CONTAMINATION, z, 0)[0]
    cdf = evaluate_standard_law(predictors, CONTAMINATION, z, -1)[0]
    assert integrate.simpson(density, z[0]) == pytest.approx(cdf[-1] - cdf[0])


@given(generators)
def test_component_quantiles_invert_the_cdf(rng):
    predictors, scores = draw_predictors(rng, 1), np.linspace(-3, 3, 7)
    predictors[:2] = 0.0
    z = compute_component_quantiles(predictors[:, None], scores)[0, 0]
    assert_allclose(compute_cdf(predictors, z, 0.0), special.ndtr(scores), rtol=1e-7)


@pytest.mark.parametrize(
    "ends",
    [(0.7, 0.7), (-0.4, 0.9), (0.5, 0.50001), (-np.inf, -1.0), (2.0, np.inf)],
    ids=["exact", "interval", "narrow", "left-censored", "right-censored"],
)
@given(rng=generators, component_count=st.integers(1, 2))
def test_row_likelihood_and_score_match_the_formula(ends, rng, component_count):
    def compute_log_likelihood(predictors):
        if ends[1] - ends[0] < 1e-3:
            return np.log(
                compute_density(predictors, np.mean(ends)) * (np.ptp(ends) or 1)
            )
        return np.log(np.diff(compute_cdf(predictors, np.array(ends)))[0])

    predictors = draw_predictors(rng, component_count)
    logs, scores = score_rows(predictors, create_cells(*ends))
    assert logs[0] == pytest.approx(compute_log_likelihood(predictors), abs=1e-5)
    expected = differentiate(compute_log_likelihood, predictors)
    assert_allclose(scores[:, 0], expected, rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize("noise", [0.0, 0.4])
@given(rng=generators)
def test_score_of_a_truncated_row_beside_an_atom_matches_differences(noise, rng):
    cells, window = create_cells(0.2, 0.6, noise), create_cells(-0.5, np.inf, noise)

    def score_row(predictors):
        numerator, denominator = (
            score_rows(predictors, part, 0.3, (-3.0, np.inf))
            for part in (cells, window)
        )
        return [
            a[..., 0] - b[..., 0] for a, b in zip(numerator, denominator, strict=True)
        ]

    predictors = draw_predictors(rng, 2)
    expected = differentiate(lambda point: score_row(point)[0], predictors)
    assert_allclose(score_row(predictors)[1], expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("ends", [(0.3, 0.3), (0.0, 0.1), (-0.5, 1.0), (0.5, np.inf)])
def test_noisy_row_matches_quadrature(ends):
    predictors, noise = draw_predictors(np.random.default_rng(0), 2), 0.4
    u = np.linspace(-60, 60, 12_001)
    errors = stats.norm(u, noise)
    kernel = errors.cdf(ends[1]) - errors.cdf(ends[0])
    kernel = kernel if np.ptp(ends) else errors.pdf(ends[0])
    expected = integrate.simpson(compute_density(predictors, u) * kernel, u)
    logs = score_rows(predictors, create_cells(*ends, noise))[0]
    assert logs[0] == pytest.approx(np.log(expected), abs=0.01)


@pytest.mark.parametrize(
    ("width", "censoring", "truncation"),
    [
        pytest.param(0, np.inf, -np.inf, id="exact"),
        pytest.param(0.5, np.inf, -np.inf, id="rounded"),
        pytest.param(0, 0.5, -np.inf, id="censored"),
        pytest.param(0, np.inf, -0.5, id="truncated"),
        pytest.param(
            2,
            np.inf,
            -np.inf,
            id="coarsely rounded",
        ),
    ],
)
def test_expected_information_matches_monte_carlo(width, censoring, truncation):
    predictors = np.array([0, 0, 0, 0, 0, 0.2, 0.15])
    scores = np.random.default_rng(0).standard_normal(100_000)
    z = compute_component_quantiles(predictors[:, None], scores)[0, 0]
    z = z[z > truncation]
    lower = np.minimum(width * np.floor(z / width) if width else z, censoring)
    cells = create_cells(lower, np.where(z > censoring, np.inf, lower + width))
    expected = np.cov(score_rows(predictors, cells)[1])
    limits = np.array([[0, width, truncation, censoring, truncation, np.inf]])
    information = compute_information(predictors[:, None], CONTAMINATION, limits)
    # The log odds of a single component have no information.
    sd = np.sqrt(expected.diagonal()) + 1e-6
    assert_allclose(
        information[..., 0] / np.outer(sd, sd), expected / np.outer(sd, sd), atol=0.15
    )


def draw_arrow_problem(rng, factor_count):
    """Return a design with random columns, and its (rows, predictors, size) matrix."""
    row_count, predictor_count = 30, 3

    def draw_columns(count):
        predictors = np.sort(rng.integers(predictor_count, size=count))
        return np.outer([1, 0, 0], predictors), rng.normal(size=(count, row_count))

    columns, dense = draw_columns(rng.integers(1, 6))
    factors, block = [], DesignBlock(dense, [], [])
    entries = list(zip(columns[0], dense, strict=True))
    for level_count in (5, 3)[:factor_count]:
        factor_columns, values = draw_columns(rng.integers(1, 4))
        codes = rng.integers(level_count, size=row_count)
        factors.append(FactorColumns(len(factors), level_count, factor_columns))
        block.factors.append(values)
        block.codes.append(codes)
        entries += [
            (predictor, row * (codes == level))
            for predictor, row in zip(factor_columns[0], values, strict=True)
            for level in range(level_count)
        ]
    matrix = np.zeros((row_count, predictor_count, len(entries)))
    for index, (predictor, values) in enumerate(entries):
        matrix[:, predictor, index] = values
    return Design(predictor_count, columns, tuple(factors)), block, matrix


def convert_to_dense(matrix: ArrowMatrix):
    size = matrix.diagonal().size
    dense, factors = matrix.split(np.arange(size))
    result = np.zeros((size, size))
    result[np.ix_(dense, dense)] = matrix.dense
    for indices, blocks in zip(factors, matrix.blocks, strict=True):
        for index, block in zip(indices, blocks, strict=True):
            result[np.ix_(index, index)] = block
    for index, cross in zip(factors[0] if factors else (), matrix.cross, strict=True):
        result[np.ix_(index, dense)], result[np.ix_(dense, index)] = cross, cross.T
    return result


def draw_information(rng, design, block):
    """Return the design's sum, and the (rows, predictors, predictors) terms of it."""
    count, row_count = design.predictor_count, block.dense.shape[1]
    roots = rng.normal(size=(4, count, count))
    cases, index = roots @ roots.mT, rng.integers(4, size=row_count)
    factors, weights = rng.random((count, row_count)), rng.random(row_count)
    information = RowInformation(np.moveaxis(cases, 0, -1).copy(), index, factors)
    rows = np.einsum("r,rkj,kr,jr->rkj", weights, cases[index], factors, factors)
    dense, cross, *blocks = design.sum_information(block, information, weights)
    return ArrowMatrix(dense, cross, tuple(blocks)), rows


@given(generators, st.integers(0, 2))
def test_design_sums_match_a_dense_matrix(rng, factor_count):
    design, block, matrix = draw_arrow_problem(rng, factor_count)
    coefficients, scores = rng.normal(size=matrix.shape[2]), rng.normal(size=(3, 30))
    assert_allclose(design.predict(block, coefficients), (matrix @ coefficients).T)
    expected = np.einsum("rkp,kr->p", matrix, scores)
    assert_allclose(design.sum_gradient(block, scores), expected, atol=1e-12)

    information, rows = draw_information(rng, design, block)
    expected = np.einsum("rkp,rkj,rjq->pq", matrix, rows, matrix)
    if factor_count == 2:  # An arrow matrix omits the second factor's cross terms.
        start = design.split(np.arange(len(expected)))[1][1].min()
        expected[start:, :start] = expected[:start, start:] = 0.0
    assert_allclose(convert_to_dense(information), expected, atol=1e-10)


@given(generators, st.integers(0, 2))
def test_arrow_factorization_matches_a_dense_solve(rng, factor_count):
    design, block, matrix = draw_arrow_problem(rng, factor_count)
    information = draw_information(rng, design, block)[0]
    precision, vector = rng.uniform(0.1, 2, (2, matrix.shape[2]))
    factorization = information.factorize(precision)
    dense = convert_to_dense(information) + np.diag(precision)
    assert_allclose(factorization.solve(vector), np.linalg.solve(dense, vector))
    assert_allclose(factorization.variances, np.linalg.inv(dense).diagonal())
    assert_allclose(factorization.log_determinant, np.linalg.slogdet(dense).logabsdet)


@given(generators, st.integers(1, 20), st.sampled_from([0.5, 1.5, 4.0]))
def test_average_terms_matches_a_direct_sum(rng, size, signal):
    spectra, presence = rng.uniform(0.05, 1, (size, 3)), rng.uniform(0.05, 0.95)
    term = Term(
        Effect((0,), "location"), np.zeros((3, size)), spectra, (0.1, 2), presence
    )
    hyperpriors = build_hyperpriors([term], 1)
    precisions = rng.uniform(1, 100, size)
    gradients = signal * precisions**0.5 * rng.normal(size=size)
    result = Shrinkage(*np.zeros((2, size)), *np.zeros((3, 1)))
    average_terms(hyperpriors, np.zeros(1, np.intp), precisions, gradients, result)

    low, high = np.log(term.sizes)
    log_sizes = np.linspace(low - 1, high + 1, hyperpriors.size_counts[0])
    priors = (1 + 2 * (log_sizes - log_sizes.clip(low, high)) ** 2) ** -2
    priors = np.r_[1 - presence, presence * np.tile(priors, 3) / (3 * priors.sum())]
    # The first candidate is the term's absence.
    variances = np.array(
        [np.zeros(size), *(s * np.exp(2 * z) for s, z in product(spectra.T, log_sizes))]
    )
    sd = np.sqrt(variances + 1 / precisions)
    logs = stats.norm.logpdf(gradients / precisions, 0, sd).sum(axis=1)
    weights = special.softmax(logs + np.log(priors))
    posterior_variances = variances / (1 + variances * precisions)
    means = posterior_variances * gradients
    mean = weights @ means
    log_factor = special.logsumexp(logs[1:] - logs[0], b=priors[1:] / presence)
    assert result.log_bayes_factors[0] == pytest.approx(log_factor)
    assert result.probabilities[0] == pytest.approx(weights[1:].sum())
    assert_allclose(gradients / (precisions + 1 / result.variances), mean, rtol=2e-3)
    expected = weights @ (posterior_variances + (means - mean) ** 2)
    assert_allclose(result.draw_variances, expected, rtol=0.01)


@given(generators, st.integers(1, 5))
def test_hat_integrals_match_quadrature(rng, cell_count):
    edges, weights = np.sort(rng.random(cell_count + 1)), rng.random(cell_count)
    edges[0] *= rng.random() < 0.7  # Sometimes an edge is on the end of the ranks.
    integrals = integrate_hats(edges[None], weights[None], np.full(1, 0.3), 48)[0]
    knots = np.linspace(0, 1, integrals.size)
    expected = 0.3 * np.trapezoid(np.eye(knots.size), knots)
    for weight, (lower, upper) in zip(weights, pairwise(edges), strict=True):
        ranks = np.unique(knots.clip(lower, upper))  # Each hat is linear between these.
        hats = [np.interp(ranks, knots, unit) for unit in np.eye(knots.size)]
        expected += weight * np.trapezoid(hats, ranks)
    assert_allclose(integrals, expected / expected.sum(), atol=1e-12)


@given(st.floats(0, 1))
def test_hat_integrals_of_an_exact_rank_interpolate_it(rank):
    edges = np.full((1, 2), rank)
    integrals = integrate_hats(edges, np.ones((1, 1)), np.zeros(1), 48)[0]
    knots = np.linspace(0, 1, integrals.size)
    assert np.average(knots, weights=integrals) == pytest.approx(rank, abs=1e-12)
    assert np.count_nonzero(integrals > 1e-200) <= 2
