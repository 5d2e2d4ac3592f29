"""Each part of the two-dimensional solver, against a slow version of it."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, optimize, special, stats

import pmfield as pmf
from pmfield.bivariate import dependence, solver
from pmfield.bivariate.axes import Axis
from pmfield.bivariate.bases.copula import fit_gaussian_copula
from pmfield.bivariate.bases.curve import fit_curves
from pmfield.bivariate.bases.mixture_fitting import MixtureSearch, fit_ellipses
from pmfield.bivariate.basis import PlaneBasis
from pmfield.bivariate.coreset import Coreset, MomentMesh, choose_mesh_scale
from pmfield.bivariate.dequantizer import Dequantizer
from pmfield.bivariate.integrals import integrate_adaptively
from pmfield.bivariate.likelihood import MISSING_INFORMATION_FRACTION, TiltLikelihood
from pmfield.bivariate.margin import Margin, get_rank_density
from pmfield.bivariate.reduction import _build_staggered_rule, _integrate_cells
from pmfield.data.support import Support
from pmfield.inference.convergence import ConvergenceWarning
from pmfield.kernels.bivariate.basis import correct_skewness
from pmfield.kernels.bivariate.mixture import (
    compute_responsibilities,
    integrate_moments,
)


def create_coreset(points, bounds=(None, None)):
    margins = tuple(map(Margin, map(pmf.fit, points, bounds, strict=True)))
    size = points.shape[1]
    return Coreset(np.ascontiguousarray(points), np.ones(size), size, margins, (0, 0))


@pytest.fixture(scope="module")
def coreset():
    """Two curved clusters, with a bound through one of them."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=600) * 0.6 + rng.choice([-1, 1], 600)
    y = 0.5 * x**2 + 0.4 * rng.standard_t(4, 600) - 0.7
    return create_coreset(np.array([x, y])[:, x > -1.2], ((-1.2, None), None))


def evaluate_basis_function(index, angles, periodic):
    if not periodic:
        return np.cos(index * angles)
    return (np.cos if index % 2 or index == 0 else np.sin)((index + 1) // 2 * angles)


def create_scipy_normal(ellipse):
    _, mean_x, mean_y, sd_x, slope, sd_y = ellipse
    factor = np.array([[sd_x, 0], [slope * sd_x, sd_y]])
    return stats.multivariate_normal([mean_x, mean_y], factor @ factor.T)


def differentiate_numerically(likelihood, coefficients):
    """Return the gradient and the Hessian by finite differences."""

    def compute_gradient(point):
        likelihood.evaluate(point)
        return likelihood.differentiate(point)[0]

    functions = likelihood.evaluate, compute_gradient
    return [optimize.approx_fprime(coefficients, f, 1e-7) for f in functions]


@given(
    st.sampled_from([2, 4, 8]),
    st.tuples(st.booleans(), st.booleans()),
    st.integers(0, 99),
)
def test_basis_matches_dense_design(max_frequency, periodic, seed):
    rng, basis = np.random.default_rng(seed), PlaneBasis(max_frequency, periodic)
    angles, weights = rng.uniform(0, 6, (2, 40)), rng.random(40)
    design = np.array(
        [
            evaluate_basis_function(i, angles[0], periodic[0])
            * evaluate_basis_function(j, angles[1], periodic[1])
            for i, j in basis.pairs.T
        ]
    )
    tables = basis.tabulate(angles, for_products=True)
    products = np.empty((basis.size, basis.size))
    coefficients = rng.normal(size=basis.size)
    assert np.allclose(basis.build_design(tables), design)
    assert np.allclose(
        basis.evaluate_field(tables, coefficients), coefficients @ design
    )
    assert np.allclose(basis.sum_products(tables, weights, products), design @ weights)
    assert np.allclose(products, (design * weights) @ design.T)


@given(st.integers(1, 18), st.integers(0, 99))
def test_mixture_kernel_matches_scipy(count, seed):
    rng = np.random.default_rng(seed)
    ellipses, points = rng.uniform(0.3, 2, (count, 6)), rng.normal(size=(2, 30)) * 3
    logs = [np.log(e[0]) + create_scipy_normal(e).logpdf(points.T) for e in ellipses]
    responsibilities = np.empty((count, 30))
    actual = compute_responsibilities(ellipses, points, responsibilities)
    assert np.allclose(actual, special.logsumexp(logs, 0), 0, 1e-9)
    assert np.allclose(responsibilities, special.softmax(logs, 0))


def test_truncated_normal_moments_match_simulation():
    ellipse = np.array([1, 0.3, 0.1, 1.2, 0.5, 0.7])
    bounds = np.array([[0, np.inf], [-1, 0.8]])
    x, y = create_scipy_normal(ellipse).rvs(10**6, 0).T
    u, v = (x - 0.3) / 1.2, (y - 0.1 - 0.5 * (x - 0.3)) / 0.7
    is_inside = (x > 0) & (y > -1) & (y < 0.8)
    expected = [np.mean(term * is_inside) for term in (1, u, v, u * u, u * v, v * v)]
    assert np.allclose(integrate_moments(ellipse, bounds), expected, atol=2e-3)


def test_skewness_correction_matches_its_formula():
    deviations = np.linspace(-30, 30, 61)
    expected = np.minimum(deviations, 0) + 3 * np.log1p(deviations.clip(0) / 3)
    correct_skewness(deviations)
    assert np.allclose(deviations, expected, atol=1e-6)


def test_nodes_of_every_base_match_simpsons_rule(coreset):
    ellipses, reference = fit_ellipses(coreset)
    candidates = [fit_gaussian_copula(coreset), *fit_curves(coreset), *ellipses]
    mixtures = MixtureSearch(coreset, reference)
    mixtures.add_normal()
    candidates += mixtures.create_candidates(-np.inf)
    assert len({candidate.base.name for candidate in candidates}) == 5
    x, y = -1.2 + np.sinh(np.linspace(0, 5, 401)), np.sinh(np.linspace(-5, 5, 801))
    x[0] += 1e-9
    mesh = np.array(np.meshgrid(x, y, indexing="ij")).reshape(2, -1)

    def integrand(points):
        return 1 + np.sin(points[0] + 2 * points[1])

    for base in (candidate.base for candidate in candidates):
        values = np.exp(base.evaluate(mesh).log_density) * integrand(mesh)
        expected = integrate.simpson(integrate.simpson(values.reshape(401, -1), y), x)
        nodes = base.build_nodes(64, 26)
        actual = np.exp(nodes.log_masses) @ integrand(nodes.points)
        assert actual == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("split_cells", [False, True])
def test_margin_quadrature_gives_each_cell_its_mass(split_cells):
    margin = Margin(get_rank_density(False), cells=np.array([[0, 0.6], [0.3, 0.7]]))
    nodes, masses = margin.build_quadrature(32, split_cells)
    cells = margin.find_cells(nodes)
    assert np.bincount(cells + 1, masses) == pytest.approx([0.6, 0.3, 0.1])
    is_above = nodes > stats.norm.ppf(0.7)
    expected = stats.norm.pdf(stats.norm.ppf(0.7))
    assert masses @ (nodes * is_above) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("is_rounded", [False, True])
def test_likelihood_derivatives_match_finite_differences(coreset, is_rounded):
    base, basis = fit_ellipses(coreset)[0][0].base, PlaneBasis(4, (False, False))
    if is_rounded:
        cell = np.zeros(1), np.full(1, 0.5), np.full(1, 0.2)
        axes = [
            Axis(Support(*m.density.support(), False), 0, 0, 1, m.density)
            for m in coreset.margins
        ]
        dequantizers = [Dequantizer(axis, coreset.size, *cell) for axis in axes]
        coreset = _integrate_cells(coreset, dequantizers, np.array([True, True]))
    nodes = base.build_nodes(32, 14)
    terms = base.evaluate(coreset.points), nodes.log_masses, base.evaluate(nodes.points)
    likelihood = TiltLikelihood(coreset, *terms, basis)
    coefficients = np.random.default_rng(0).normal(size=6 + basis.size) / 10
    expected_gradient, hessian = differentiate_numerically(likelihood, coefficients)
    likelihood.evaluate(coefficients)
    gradient, informations = likelihood.differentiate(coefficients)
    missing = (informations[-1] - informations[0]) / MISSING_INFORMATION_FRACTION
    assert np.allclose(gradient, expected_gradient, atol=1e-3)
    assert np.allclose(informations[-1] - missing, -hessian, atol=1e-3)


def test_staggered_nodes_cover_a_cell_uniformly():
    nodes, _ = _build_staggered_rule(1000, 3)
    counts = np.histogram2d(*nodes.reshape(2, -1), 3, [(0, 1), (0, 1)])[0]
    assert counts == pytest.approx(3000 / 9, rel=0.03)


def test_table_likelihood_derivatives_match_finite_differences():
    rng = np.random.default_rng(0)
    rows = dependence._bin_ranks(rng.poisson(2, 200), np.ones(200), False)
    columns = dependence._bin_ranks(rng.random(200), np.ones(200), True)
    table = stats.contingency.crosstab(rows.indices, columns.indices).count
    pairs = rng.integers(5, size=(2, 9))
    likelihood = dependence._TableLikelihood(table, rows, columns, pairs)
    coefficients = rng.normal(size=9) / 5
    expected_gradient, hessian = differentiate_numerically(likelihood, coefficients)
    likelihood.evaluate(coefficients)
    gradient, (information,) = likelihood.differentiate(coefficients)
    assert np.allclose(gradient, expected_gradient, atol=1e-3)
    assert np.allclose(information, -hessian, atol=1e-3)


def test_laplace_evidence_matches_importance_sampling(coreset):
    candidate, rng = fit_ellipses(coreset)[0][-1], np.random.default_rng(0)
    plane_solver = solver.PlaneSolver(candidate, coreset)
    saddle = plane_solver.verify(plane_solver.fit_base())
    base, root = candidate.base, saddle.component.covariance_root
    proposal = stats.multivariate_normal(saddle.component.coefficients, root.T @ root)
    draws, terms = proposal.rvs(2000, rng), base.evaluate(coreset.points)
    nodes = base.build_nodes(60, 26)
    node_logs = nodes.log_masses + draws @ base.evaluate(nodes.points).scores
    logs = terms.log_density.sum() + draws @ terms.scores.sum(axis=1)
    logs -= coreset.size * special.logsumexp(node_logs, 1)
    prior = stats.norm(candidate.prior_mean, candidate.prior_variance**0.5)
    logs += prior.logpdf(draws).sum(axis=1) - proposal.logpdf(draws)
    expected = special.logsumexp(logs) - np.log(2000) + candidate.log_occam
    assert saddle.log_joint == pytest.approx(expected, abs=0.3)


def test_evidence_finds_the_direction_in_which_a_field_is_smooth():
    rng = np.random.default_rng(0)
    points = rng.normal(size=(2, 6000))
    points = points[:, rng.random(6000) < np.exp(np.sin(4 * points[0]) - 1)]
    anisotropies = []
    for coreset in map(create_coreset, (points, points[::-1])):
        plane_solver = solver.PlaneSolver(fit_ellipses(coreset)[0][0], coreset)
        start = plane_solver.fit_base()
        saddle = plane_solver.fit_field(start, 16, 3, start.log_joint + 200)
        assert saddle.log_joint > start.log_joint + 100
        anisotropies.append(saddle.smoothness.anisotropy)
    assert anisotropies[0] < -0.7 and anisotropies[1] > 0.7


@pytest.mark.parametrize("amplitude", [0.0, 0.25])
def test_score_test_predicts_the_evidence_of_a_weak_field(amplitude):
    rng = np.random.default_rng(0)
    points = rng.normal(size=(2, 6000))
    tilt = amplitude * (np.sin(2 * points[0]) * np.sin(2 * points[1]) - 1)
    coreset = create_coreset(points[:, rng.random(6000) < np.exp(tilt)])
    plane_solver = solver.PlaneSolver(fit_ellipses(coreset)[0][0], coreset)
    start = plane_solver.fit_base()
    gain = plane_solver.estimate_field_gain(start, 8)
    field = plane_solver.fit_field(start, 8, 3, start.log_joint)
    assert (gain > 2) == (amplitude > 0)
    # The fitted field also has the Occam factor of its smoothness.
    assert field.log_joint - start.log_joint == pytest.approx(gain - 2.5, abs=1.5)


def test_a_fit_that_rests_on_a_failed_solve_warns(monkeypatch):
    monkeypatch.setattr(solver, "MAX_ITERATIONS", 1)
    points = np.random.default_rng(0).random((1000, 2)) @ [[1, 1], [0, 0.7]]
    monkeypatch.setattr(solver, "_TOLERANCE", 0.0)
    with pytest.warns(ConvergenceWarning, match="did not converge for the model"):
        pmf.fit_joint(points)


@given(st.integers(0, 99), st.integers(4, 60))
def test_moment_mesh_keeps_the_mean_and_covariance(coreset, seed, side_count):
    rng = np.random.default_rng(seed)
    points = rng.normal(size=(2, 2)) @ rng.standard_t(3, (2, 3000))
    weights = rng.random(3000)
    chunks = [(points[:, k::3], weights[k::3].copy()) for k in range(3)]
    margin = coreset.margins[1]
    mesh = MomentMesh(chunks, [choose_mesh_scale(margin, 3000)] * 2, side_count)
    reduced, masses = mesh.build_points((margin, margin))
    assert masses.size == mesh.count_points() <= 4 * side_count**2
    assert np.allclose(reduced @ masses, points @ weights)
    assert np.allclose((reduced * masses) @ reduced.T, (points * weights) @ points.T)


@given(st.floats(-9, 9), st.floats(-7, 1))
def test_adaptive_integration_finds_a_peak_of_any_width(location, log_width):
    normal = stats.norm(location, 10.0**log_width)
    breakpoints = np.array([[-100.0, 3, 100]])
    panels = integrate_adaptively(lambda _, t: normal.logpdf(t), breakpoints, 1e-5)
    assert panels.compute_log_totals()[0] == pytest.approx(0, abs=1e-3)
