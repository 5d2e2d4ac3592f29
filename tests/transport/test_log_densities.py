"""create_prior uses a sampler's log densities where they describe the draws."""

import numpy as np
import pymc as pm
import pytest
import xarray as xr
from scipy import stats
from scipy.special import logit

import pmfield as pmf
from pmfield.pymc.traces import evaluate_at_draws
from pmfield.transport.fitting import fit_transport
from pmfield.transport.traces import read_sampler_record, read_variables

SHAPE, DIMS = (2, 500), ("chain", "draw")
# No draw is near enough to 1 to show that bound.
PSI = stats.beta(40, 10)


@pytest.fixture(autouse=True)
def share_fits_to_draws(memoize):
    memoize("pmfield.transport.fitting:fit_flow")
    memoize("pmfield.transport.constraints:fit_draws")


def simulate_posterior(seed):
    """Return the draws, and their log densities in the coordinates (logit psi, mu)."""
    rng = np.random.default_rng(seed)
    psi = PSI.rvs(SHAPE, random_state=rng)
    conditional = stats.norm(logit(psi) ** 2 - 2, psi)
    mu = conditional.rvs(random_state=rng)
    logs = PSI.logpdf(psi) + np.log(psi * (1 - psi)) + conditional.logpdf(mu)
    return xr.Dataset({"psi": (DIMS, psi), "mu": (DIMS, mu)}), logs


def create_trace(posterior, logs, key="logp", **groups):
    sample_stats = xr.Dataset({key: (DIMS, logs)})
    return xr.DataTree.from_dict(
        {"posterior": posterior, "sample_stats": sample_stats} | groups
    )


def fit_trace(trace, var_names=None):
    variables = read_variables(trace, var_names)
    return fit_transport(variables, {}, read_sampler_record(trace, variables))


def assert_recovers_posterior(transport, tolerance):
    """The draws alone leave an error of about 0.1 in the log density."""
    assert transport.constraints["psi"].list_supports() == [(0, 1)]
    assert transport.constraints["mu"].list_supports() == [(-np.inf, np.inf)]
    points, logs = simulate_posterior(seed=1)
    free = np.c_[logit(points["psi"].values.ravel()), points["mu"].values.ravel()]
    assert np.std(transport.flow.logpdf(free) - logs.ravel()) < tolerance


@pytest.mark.parametrize(
    ("library", "key", "sign"), [("nutpie", "logp", 1), ("numpyro", "lp", -1)]
)
def test_log_densities_give_the_bounds_and_the_density(library, key, sign):
    posterior, logs = simulate_posterior(seed=0)
    posterior.attrs["inference_library"] = library
    trace = create_trace(posterior, sign * logs - 100, key)
    assert_recovers_posterior(fit_trace(trace), 0.03)


def test_unknown_jacobian_is_estimated_from_the_draws():
    posterior, logs = simulate_posterior(seed=0)
    # As if mu were a Deterministic, and the sampler's coordinate were exp(-mu / 2).
    trace = create_trace(posterior, logs + posterior["mu"].values / 2)
    assert_recovers_posterior(fit_trace(trace), 0.08)


@pytest.mark.parametrize("edit", ["omitted variable", "shuffled", "missing", "thinned"])
def test_log_densities_that_do_not_describe_the_draws_are_ignored(edit):
    (posterior, logs), rng = simulate_posterior(seed=0), np.random.default_rng(2)
    logs = {
        "omitted variable": logs + stats.norm.logpdf(rng.normal(size=SHAPE)),
        "shuffled": rng.permuted(logs, axis=1),
        "missing": np.where(logs < logs.max(), logs, np.nan),
        "thinned": logs[:, ::2],
    }[edit]
    points = rng.uniform(0.5, 1, (10, 2))
    np.testing.assert_array_equal(
        fit_trace(create_trace(posterior, logs)).flow.logpdf(points),
        fit_trace(posterior).flow.logpdf(points),
    )


def test_next_update_recovers_the_prior_from_its_own_trace():
    with pm.Model() as model:
        pmf.create_prior("prior", create_trace(*simulate_posterior(seed=0)))
    z = np.random.default_rng(3).normal(size=(*SHAPE, 2))
    posterior = xr.Dataset({"prior": ((*DIMS, *model.named_vars_to_dims["prior"]), z)})
    for variable in model.deterministics:
        posterior[variable.name] = DIMS, evaluate_at_draws(variable, model, posterior)
    constants = xr.Dataset({v.name: ("end", v.get_value()) for v in model.data_vars})
    logs = stats.norm.logpdf(z).sum(axis=-1)
    trace = create_trace(posterior, logs, constant_data=constants)
    record = read_sampler_record(trace, {"psi": posterior["psi"]})
    assert record.constraints["psi"].list_supports() == [(0, 1)]
    assert_recovers_posterior(fit_trace(trace), 0.04)
    trace = create_trace(posterior.drop_vars("prior_log_jacobian"), logs)
    assert read_sampler_record(trace, {}).log_densities is None


@pytest.mark.parametrize(("gap", "is_ordered"), [(10, True), (-10, False)])
def test_recorded_order_is_kept_unless_the_draws_violate_it(gap, is_ordered):
    draws = np.random.default_rng(0).normal([0, gap], size=(*SHAPE, 2))
    bounds = ("end", "cut"), [[-np.inf, 0], [np.inf, np.inf]]
    trace = xr.DataTree.from_dict(
        {
            "posterior": xr.Dataset({"cuts": ((*DIMS, "cut"), draws)}),
            "constant_data": xr.Dataset({"cuts_prior_increments": bounds}),
        }
    )
    assert fit_trace(trace).constraints["cuts"].is_ordered == is_ordered
