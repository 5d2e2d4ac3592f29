"""The coordinates of a `FieldDensity` that is not observed."""

import numpy as np
import pymc as pm
import pytest
from dense_reference import compile_flat, compute_jacobian, evaluate
from pymc.initial_point import make_initial_point_fn
from scipy import integrate, special, stats

import pmfield as pmf

GRID = pmf.Grid(0, 1, 12)
FIELD = 2 * np.sin(9 * GRID.centers)
TRIALS, HITS = np.array([0, 3, 10, 40, 5000]), np.array([0, 3, 1, 22, 1500])


@pytest.mark.parametrize("z", [-2.0, 0.0, 1.0])
def test_coordinate_is_the_normal_score_of_the_posterior(z):
    with pm.Model() as model:
        rate = pmf.FieldDensity("rate", FIELD, GRID, shape=5)
        pm.Binomial("hits", TRIALS, rate, observed=HITS)
    x = np.linspace(0, 1, 20_001)
    prior = np.exp(evaluate(pm.logp(pmf.FieldDensity.dist(FIELD, GRID), x)))
    likelihoods = stats.binom.pmf(HITS[:, None], TRIALS[:, None], x)
    cdfs = integrate.cumulative_trapezoid(prior * likelihoods, x, initial=0)
    [rates] = compile_flat(model, model.replace_rvs_by_values([rate]))(np.full(5, z))
    below = [np.interp(r, x, cdf / cdf[-1]) for r, cdf in zip(rates, cdfs, strict=True)]
    assert special.ndtri(below) == pytest.approx(z, abs=0.1)


@pytest.mark.parametrize("form", ["grid", "loc", "base"])
def test_coordinates_are_an_exact_change_of_variables(form):
    rng = np.random.default_rng(0)
    with pm.Model() as model:
        phi = FIELD * pm.Normal("amplitude", 1, 0.1)
        scale = pm.Gamma("scale", 20, 10)
        options = {
            "grid": {},
            "loc": {"loc": np.arange(4.0), "scale": scale},
            "base": {"base": pm.Gamma.dist(scale, 1)},
        }[form]
        effect = pmf.FieldDensity("effect", phi, GRID, shape=4, **options)
        mean = pm.Normal("intercept", 0, 0.1) + effect
        pm.Normal("y", mean, [0.01, 0.1, 1, 100], observed=[0.4, 0.7, 0.2, 0.5])
    initial = model.initial_point()
    point = np.concatenate(list(initial.values()), axis=None) + 0.1 * rng.normal(size=7)
    point[2:6] = [-1.5, 0.3, 2.5, -0.7]

    compute_values = compile_flat(model, model.replace_rvs_by_values(model.free_RVs))
    jacobian = compute_jacobian(lambda v: np.hstack(compute_values(v)), point, 1e-6)
    logp = compile_flat(model, model.logp(jacobian=False))
    log_jacobian = compile_flat(model, model.logp())(point) - logp(point)
    assert log_jacobian == pytest.approx(np.linalg.slogdet(jacobian)[1], abs=1e-5)
    assert compile_flat(model, model.dlogp(jacobian=False))(point) == pytest.approx(
        compute_jacobian(logp, point, 1e-6), rel=1e-4, abs=1e-4
    )
    values = dict(zip(model.free_RVs, compute_values(point), strict=True))
    recovered = make_initial_point_fn(model=model, overrides=values)(0)
    assert np.hstack(list(recovered.values())) == pytest.approx(point, abs=1e-6)
