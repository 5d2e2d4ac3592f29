"""NUTS on whole models, against exact posteriors."""

import numpy as np
import nutpie
import pymc as pm
import pytest
from arviz_stats.base import array_stats
from dense_reference import (
    SAMPLE_OPTIONS,
    build_precision,
    compile_function,
    compute_log_pdf,
    compute_mcse_errors,
)
from scipy import stats

import pmfield as pmf
from comparisons.datasets import load_reference_cases
from pmfield.pymc import guide_data


def assert_exact(densities, expected):
    errors = compute_mcse_errors(densities, expected)
    assert errors.max() < 5
    assert np.sqrt(np.mean(errors**2)) < 2


def count_gradients_per_effective_draw(idata):
    steps = idata.sample_stats["n_steps"].sum().item()
    return (
        steps / array_stats.ess(np.moveaxis(idata.posterior["phi"].values, -1, 0)).min()
    )


@pytest.mark.parametrize("periodic", [False, True])
def test_nuts_reproduces_the_exact_q_est(periodic):
    grid = pmf.Grid(0, 1, 64, periodic)
    with pm.Model() as model:
        phi = pmf.FieldPrior("phi", ell=pm.Data("ell", 1.0), order=1, grid=grid)
        pmf.FieldCounts("n", phi, grid, observed=pm.Data("counts", np.ones(64)))
    compiled = nutpie.compile_pymc_model(model)
    cases = [
        c
        for c in load_reference_cases()
        if c["periodic"] == periodic and c.get("q_est")
    ]
    assert len(cases) == 9
    for case in cases:
        data = {"ell": case["ell"], "counts": np.array(case["counts"], float)}
        pm.set_data(data, model)
        updated = compiled.with_data(**data, **guide_data(model))
        idata = nutpie.sample(updated, chains=2, cores=1, seed=0, progress_bar=False)
        phi, counts = idata.posterior["phi"], data["counts"]
        # The posterior's mean gradient is 0, so that of the prior gives Q_est too.
        prior_gradients = phi.copy(
            data=phi.values @ build_precision(grid, case["ell"], 1)
        )
        assert_exact(64 * (counts + prior_gradients) / counts.sum(), case["q_est"])
        # If rare draws dominate a cell's mean, its Monte Carlo error is underestimated.
        if min(case["q_est"]) >= 0.01 or case["ell"] >= 0.01:
            assert_exact(np.exp(-phi), case["q_est"])


@pytest.mark.parametrize("sampler", ["nutpie", "pymc"])
def test_the_basic_model_uses_the_latest_data(sampler):
    rng, grid = np.random.default_rng(0), pmf.Grid(1e6, 1e6 + 8, 16)
    first, second = 1e6 + 8 * rng.beta(5, 2, 3000), 1e6 + 8 * rng.beta(2, 4, 100)
    with pm.Model() as model:
        x = pm.Data("points", first)
        ell = pmf.SmoothnessScale("ell", grid=grid)
        phi = pmf.FieldPrior("phi", ell=ell, order=2, grid=grid)
        pmf.FieldDensity("x", phi=phi, grid=grid, interpolate=False, observed=x)
        model.logp()  # Coordinates for the first data must not outlive their use.
        pm.set_data({"points": second})
        idata = pm.sample(nuts_sampler=sampler, **SAMPLE_OPTIONS)
    scan = pmf.scan(grid.counts(second), grid, 2, "corrected")
    assert_exact(np.exp(-idata.posterior["phi"]), scan.mean_density() * 8)
    log_ell = np.log(idata.posterior["ell"])
    assert compute_mcse_errors(log_ell, scan.weights @ np.log(scan.ells)) < 4
    assert count_gradients_per_effective_draw(idata) < 30
    assert idata.sample_stats["diverging"].mean() < 0.001


def test_a_wrong_guide_changes_only_the_speed():
    rng, grid = np.random.default_rng(0), pmf.Grid(0, 1, 16)
    counts = grid.counts(rng.beta(2, 3, 1000))
    with pm.Model() as model:
        ell = pmf.SmoothnessScale("ell", grid=grid)
        phi = pmf.FieldPrior("phi", ell=ell, grid=grid, guide=pm.Data("guide", counts))
        pm.Multinomial("n", 1000, pm.math.softmax(-phi), observed=counts)
    compiled, costs = nutpie.compile_pymc_model(model), []
    expected = pmf.scan(counts, grid, 1, "corrected").mean_density()
    for guide in (counts, counts[::-1], counts / 100, counts * 0):
        pm.set_data({"guide": guide}, model)
        updated = compiled.with_data(**guide_data(model))
        idata = nutpie.sample(updated, chains=2, cores=1, seed=0, progress_bar=False)
        assert_exact(np.exp(-idata.posterior["phi"]), expected)
        costs.append(count_gradients_per_effective_draw(idata))
    assert 2 * costs[0] < min(costs[1:])


def test_predictions_and_pointwise_log_likelihoods():
    rng, grid = np.random.default_rng(0), pmf.Grid(0, 360, 12, periodic=True)
    x = np.degrees(rng.vonmises(1, 2, 300)) % 360
    with pm.Model():
        ell = pmf.SmoothnessScale("ell", grid=grid)
        phi = pmf.FieldPrior("phi", ell=ell, order=3, grid=grid)
        pmf.FieldDensity("x", phi=phi, grid=grid, observed=x)
        idata = pm.sample(100, **SAMPLE_OPTIONS)
        pm.compute_log_likelihood(idata, progressbar=False)
        predictive = pm.sample_posterior_predictive(
            idata, progressbar=False, random_seed=0
        )
        prior = pm.sample_prior_predictive(200, random_seed=0)
    field = idata.posterior["phi"].values[1, 7]
    assert idata.log_likelihood["x"].values[1, 7] == pytest.approx(
        compute_log_pdf(field, grid, x)
    )
    assert (
        stats.ks_2samp(predictive.posterior_predictive["x"].values.ravel(), x).pvalue
        > 0.2
    )
    assert np.mean(prior.prior_predictive["x"] < 180) == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize("binned", [False, True])
def test_each_field_of_a_batch_is_whitened_by_its_own_data(binned):
    rng, grid = np.random.default_rng(0), pmf.Grid(0, 1, 6)
    x = np.array([rng.beta(1, 1.5, 50000), rng.beta(1.5, 1, 50000)])
    with pm.Model(coords={"group": "ab", "cell": grid.centers}) as model:
        phi = pmf.FieldPrior("phi", ell=0.1, grid=grid, dims=("group", "cell"))
        if binned:
            pmf.FieldCounts("n", phi, grid, observed=[grid.counts(row) for row in x])
        else:
            group = np.repeat([0, 1], 50000)
            pmf.FieldDensity(
                "x", phi[group], grid, interpolate=False, observed=x.ravel()
            )
    z = rng.normal(size=(2, 5))
    assert compile_function(model.value_vars, model.dlogp())(z) == pytest.approx(
        -z.ravel(), abs=0.05
    )
