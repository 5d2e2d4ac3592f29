"""Common models sample well at the default settings, with no guide."""

import numpy as np
import pymc as pm
import pytensor
import pytest
from arviz_stats.base import array_stats
from dense_reference import SAMPLE_OPTIONS, compute_mcse_errors
from scipy import special, stats

import pmfield as pmf
from comparisons.sampling.applied import build_applied_model
from comparisons.sampling.cases import CASES, summarize_mixing


def assert_samples_well(idata):
    diagnostics = summarize_mixing(idata)
    assert diagnostics["divergent"] <= 0.002 and diagnostics["r_hat"] < 1.02, (
        diagnostics
    )
    assert diagnostics["ess"] > 200 and diagnostics["steps"] < 64, diagnostics


@pytest.mark.parametrize("name", ["three groups", "covariate", "censored regression"])
def test_the_model_samples_well(name):
    assert_samples_well(pm.sample(model=CASES[name](0).model(), **SAMPLE_OPTIONS))


@pytest.mark.parametrize(
    "name", ["free base", "random intercepts", "noisy rates", "Cox process"]
)
def test_the_applied_model_samples_well(name):
    assert_samples_well(pm.sample(model=build_applied_model(name, 0), **SAMPLE_OPTIONS))


def test_a_noisy_spike_matches_importance_sampling():
    """Here the prior's own draws, weighted by the likelihood, give the exact answer."""
    rng, grid = np.random.default_rng(0), pmf.Grid(0, 1, 16)
    y = rng.normal(0.3, 0.12, 25)
    with pm.Model():
        phi = pmf.FieldPrior("phi", pmf.SmoothnessScale("ell", grid=grid), 2, grid=grid)
        pmf.FieldDensity("y", phi, grid, noise=0.12, interpolate=False, observed=y)
        idata = pm.sample(**SAMPLE_OPTIONS)
    cell_likelihoods = np.diff(stats.norm.cdf(grid.edges, y[:, None], 0.12))
    ells = stats.lognorm(2.5, scale=0.1).ppf((np.arange(500) + 0.5) / 500)
    masses = np.array([pmf.prior_draws(grid, ell, 2, 1000, rng) / 16 for ell in ells])
    log_weights = np.log(masses @ cell_likelihoods.T).sum(axis=-1)
    weights = special.softmax(log_weights - (grid.width / ells[:, None]) ** 2)
    max_mass = np.exp(-idata.posterior["phi"]).max("phi_dim_0") / 16
    assert compute_mcse_errors(max_mass, (weights * masses.max(axis=-1)).sum()) < 4
    log_ell = np.log(idata.posterior["ell"])
    assert compute_mcse_errors(log_ell, weights.sum(axis=1) @ np.log(ells)) < 4


def test_a_grid_with_empty_regions_samples_well_and_agrees_with_the_backend():
    case = CASES["two bumps, order 3"](0)
    idata = pm.sample(model=case.model(interpolate=False), **SAMPLE_OPTIONS)
    assert_samples_well(idata)
    scan = pmf.scan(case.grid.counts(case.y), case.grid, 3, "corrected")
    exact = -np.log(10) - scan.draws(4000, random_state=0).logs[None]
    # The field itself, so that the empty cells, where the barriers act, count too.
    chain, exact = (
        np.moveaxis(x, -1, 0) for x in (idata.posterior["phi"].values, exact)
    )
    errors = np.hypot(array_stats.mcse(chain), array_stats.mcse(exact))
    assert (abs(chain.mean((1, 2)) - exact.mean((1, 2))) < 5 * errors).all()


def build_basic_model(x, grid):
    with pm.Model() as model:
        phi = pmf.FieldPrior("phi", pmf.SmoothnessScale("ell", grid=grid), 2, grid=grid)
        pmf.FieldDensity("x", phi, grid, observed=x)
    return model


def test_a_grid_for_the_data_gives_a_fit_with_tails_in_single_precision():
    x = np.random.default_rng(0).standard_t(4, 500)
    with pytensor.config.change_flags(floatX="float32"):
        model = build_basic_model(x, pmf.Grid.for_data(x))
        assert_samples_well(idata := pm.sample(model=model, **SAMPLE_OPTIONS))
    fit = pmf.from_posterior(idata, "x", model)
    assert fit.support() == (-np.inf, np.inf) and fit.size == 500
    assert fit.cdf([-2, 0, 2]) == pytest.approx(
        [np.mean(x < k) for k in (-2, 0, 2)], abs=0.02
    )


def test_numpyro_runs_the_same_kernels():
    pytest.importorskip("numpyro")
    x, grid = np.random.default_rng(0).beta(2, 3, 300), pmf.Grid(0, 1, 8)
    with pm.Model():
        phi = pmf.FieldPrior("phi", pmf.SmoothnessScale("ell", grid=grid), 2, grid=grid)
        pmf.FieldDensity("x", phi, grid, interpolate=False, observed=x)
        idata = pm.sample(
            200, tune=150, nuts_sampler="numpyro", **SAMPLE_OPTIONS | {"chains": 1}
        )
    expected = pmf.scan(grid.counts(x), grid, 2, "corrected").mean_density()
    assert compute_mcse_errors(np.exp(-idata.posterior["phi"]), expected).max() < 5
