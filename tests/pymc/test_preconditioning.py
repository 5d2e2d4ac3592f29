"""The Gaussian approximations behind the coordinates, against dense calculations."""

from functools import partial

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from dense_reference import build_precision, compile_flat, compute_jacobian
from scipy import linalg, optimize, special, stats

import pmfield as pmf
from pmfield.inference.convergence import ConvergenceError, ConvergenceWarning
from pmfield.inference.laplace import fit_laplace
from pmfield.pymc import guide_data
from pmfield.pymc.preconditioning import laplace, sites
from pmfield.pymc.preconditioning.barriers import choose_barriers
from pmfield.pymc.preconditioning.graph import ModelGraph
from pmfield.pymc.preconditioning.likelihood import ModelLikelihood
from pmfield.pymc.variables import get_lattice

pytestmark = pytest.mark.filterwarnings(
    "error::pmfield.inference.convergence.ConvergenceWarning"
)

GRID = pmf.Grid(0, 1, 10)
# An orthonormal basis of the fields with mean 0.
CONTRASTS = linalg.null_space(np.ones((1, 10)))
RNG = np.random.default_rng(0)
DESIGN = RNG.normal(size=(40, 9)) @ CONTRASTS.T
RESPONSES = DESIGN @ np.sin(7 * GRID.centers) + RNG.normal(1.0, 0.5, 40)
# Each row is the distribution of the recorded cell, given the true one.
CONFUSION = special.softmax(-0.5 * np.subtract.outer(range(10), range(10)) ** 2, axis=1)
COUNTS = np.array([9, 30, 75, 120, 90, 45, 35, 50, 30, 16])


def build_linear_model(ell=None):
    """Its posterior at any ell is exactly Gaussian."""
    with pm.Model() as model:
        ell = pmf.SmoothnessScale("ell", grid=GRID) if ell is None else ell
        phi = pmf.FieldPrior("phi", ell, 2, grid=GRID)
        mean = pm.Normal("intercept", 0, 2) + DESIGN @ phi
        pm.Normal("y", mean, 0.5, observed=RESPONSES)
    return model


def build_unfolding_model():
    """Blurred counts over a flat background, whose log likelihood is not concave."""
    with pm.Model() as model:
        phi = pmf.FieldPrior("phi", 0.1, 2, grid=GRID)
        fraction = pm.math.sigmoid(pm.Normal("logit", -2, 1))
        masses = (1 - fraction) * (pm.math.softmax(-phi) @ CONFUSION) + fraction / 10
        pm.Potential("counts", (COUNTS * pm.math.log(masses)).sum())
    return model


def compute_contrast_precision(ell):
    return CONTRASTS.T @ build_precision(GRID, ell, 2) @ CONTRASTS


def compute_linear_evidence(ell):
    design = DESIGN @ CONTRASTS
    covariance = design @ linalg.solve(compute_contrast_precision(ell), design.T)
    covariance += 2**2 + 0.5**2 * np.eye(40)
    return stats.multivariate_normal(cov=covariance).logpdf(RESPONSES)


def fit_gaussian(model, ell=None):
    likelihood, lattice = (
        ModelLikelihood(ModelGraph(model), {}),
        get_lattice(model["phi"]),
    )
    grid = lattice.log_variance_grid if ell is None else np.array([-3 * np.log(ell)])
    return likelihood, laplace.fit_joint_gaussian(likelihood, {model["phi"]: grid})[0]


def test_the_mode_and_covariance_match_a_dense_optimiser():
    def compute_loss(vector):
        logit, contrasts = vector[0], vector[1:]
        fraction = special.expit(logit)
        masses = special.softmax(-CONTRASTS @ contrasts) @ CONFUSION
        log_likelihood = COUNTS @ np.log((1 - fraction) * masses + fraction / 10)
        penalty = contrasts @ compute_contrast_precision(0.1) @ contrasts
        return (penalty + (logit + 2) ** 2) / 2 - log_likelihood

    mode = optimize.minimize(compute_loss, np.zeros(10), tol=1e-8).x
    compute_gradient = partial(compute_jacobian, compute_loss, step=1e-3)
    sds = np.sqrt(linalg.inv(compute_jacobian(compute_gradient, mode, 1e-3)).diagonal())

    _, gaussian = fit_gaussian(build_unfolding_model(), ell=0.1)
    to_contrasts = linalg.block_diag(1.0, CONTRASTS.T) @ gaussian.basis
    assert np.abs((to_contrasts @ gaussian.mean - mode) / sds).max() < 0.05
    # Removing the negative curvature can only narrow the approximation.
    ratios = np.linalg.norm(to_contrasts @ gaussian.covariance_root, axis=1) / sds
    assert ((ratios > 0.85) & (ratios < 1.05)).all()


def test_the_evidence_and_its_maximum_match_the_linear_model():
    model = build_linear_model()
    likelihood, gaussian = fit_gaussian(model)
    grid = np.arange(2.0, 14.0, 2.0)  # The scan stops 20 nats below its maximum.
    log_evidences = laplace.scan_log_variance(likelihood, gaussian, grid)[1]
    expected = [compute_linear_evidence(ell) for ell in np.exp(-grid / 3)]
    assert np.diff(log_evidences) == pytest.approx(np.diff(expected), abs=0.01)

    def compute_loss(log_variance):
        log_prior = stats.norm.logpdf(-log_variance / 3, np.log(0.1), 2.5)
        return -compute_linear_evidence(np.exp(-log_variance / 3)) - log_prior

    optimum = optimize.minimize_scalar(compute_loss, bounds=(0, 20)).x
    assert gaussian.log_variances[model["phi"]] == pytest.approx(optimum, abs=0.5)


def test_the_information_of_a_batch_matches_that_of_its_counts():
    counts = np.array([COUNTS, COUNTS[::-1] * 2])
    with pm.Model() as model:
        phi = pmf.FieldPrior("phi", 0.1, grid=GRID, size=2)
        pmf.FieldCounts("n", phi, GRID, observed=counts)
    likelihood, point = ModelLikelihood(ModelGraph(model), {}), np.sin(np.arange(20.0))
    gradient = likelihood.evaluate(point)[1]
    masses = special.softmax(-point.reshape(2, 10), axis=1)
    blocks = [np.diag(row) - np.outer(row, row) for row in masses]
    expected = linalg.block_diag(*(counts.sum(axis=1)[:, None, None] * blocks))
    information = likelihood.compute_information(point, gradient, np.empty(0))
    assert information == pytest.approx(expected, abs=0.01)


def test_a_gaussian_posterior_becomes_a_standard_normal_given_the_parameter():
    model = build_linear_model(ell=0.1)
    gradient = compile_flat(model, model.dlogp([model["phi"]]))
    intercept = fit_gaussian(model, ell=0.1)[1].mean[0]
    z = np.random.default_rng(1).normal(size=9)
    assert gradient(np.r_[z, intercept]) == pytest.approx(-z, abs=0.01)


def test_the_search_stops_at_a_kink_of_the_likelihood(monkeypatch):
    results = []

    def record_result(*arguments, **options):
        results.append(fit_laplace(*arguments, **options))
        return results[-1]

    monkeypatch.setattr(laplace, "fit_laplace", record_result)
    with pm.Model() as model:
        base = pm.Normal.dist(pm.Normal("centre"), pm.HalfNormal("scale"))
        ell = pmf.SmoothnessScale("ell", grid=GRID)
        phi = pmf.FieldPrior("phi", ell, 2, grid=GRID)
        x = np.random.default_rng(0).random(60)
        pmf.FieldDensity("x", phi, GRID, base=base, observed=x)
    fit_gaussian(model)
    [result] = results
    assert result.converged and result.iteration_count < 30


def test_barriers_are_near_steep_and_not_redundant():
    rows = np.array([[9, 0, 0], [8, 0.1, 0], [0, 9, 0], [0, 0, 9], [0, 0, 0.5]])
    clearances = np.array([2, 3, 5, 200, 0.1])
    assert choose_barriers(rows, clearances) == [0, 2]
    assert choose_barriers(rows, clearances, required=[3]) == [3, 0, 2]


def build_model_with_potential(build_potential, **options):
    with pm.Model() as model:
        phi = pmf.FieldPrior("phi", 0.1, 2, grid=GRID, **options)
        pm.Potential("potential", build_potential(phi))
    return model


def build_opaque_potential(phi):
    return pytensor.wrap_py([phi.type], [pt.dscalar])(lambda x: np.array(x[0]))(phi)


@pytest.mark.parametrize(
    ("build_potential", "cause"),
    [
        (build_opaque_potential, "has no gradient"),
        (lambda phi: pm.math.log(phi[0] - 1), "not finite at the initial point"),
    ],
)
def test_an_unusable_likelihood_warns_and_gets_the_default_coordinates(
    build_potential, cause
):
    with pytest.warns(ConvergenceWarning, match=f"{cause}.*Default coordinates.*phi"):
        tables = guide_data(build_model_with_potential(build_potential))
    expected = guide_data(build_model_with_potential(lambda phi: pt.zeros(())))
    np.testing.assert_equal(tables, expected)


def test_a_guide_needs_no_gradient():
    guided = build_model_with_potential(build_opaque_potential, guide=COUNTS)
    direct = build_model_with_potential(lambda phi: -COUNTS @ phi)
    actual, expected = guide_data(guided), guide_data(direct)
    assert actual["phi_guide__"] == pytest.approx(expected["phi_guide__"], abs=1e-6)


def test_an_unconverged_mode_warns(monkeypatch):
    monkeypatch.setattr(laplace, "fit_laplace", partial(fit_laplace, max_iterations=0))
    with pytest.warns(ConvergenceWarning, match="max_iterations.*may be slow"):
        guide_data(build_unfolding_model())


def test_unconverged_expectation_propagation_warns(monkeypatch):
    def raise_error(*arguments):
        raise ConvergenceError("Expectation propagation did not converge.")

    monkeypatch.setattr(sites, "propagate", raise_error)
    with pytest.warns(ConvergenceWarning, match="Laplace approximation is used"):
        guide_data(build_model_with_potential(lambda phi: -COUNTS @ phi))


def test_an_unexpected_error_is_not_caught(monkeypatch):
    def raise_error(*arguments, **options):
        raise np.linalg.LinAlgError("unexpected")

    monkeypatch.setattr(laplace, "fit_laplace", raise_error)
    with pytest.raises(np.linalg.LinAlgError, match="unexpected"):
        guide_data(build_unfolding_model())
