"""create_prior: what it keeps of a posterior, and what it refuses."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
import xarray as xr
from pytensor.graph.replace import clone_replace
from scipy import stats

import pmfield as pmf
from comparisons.prior.targets import BANANA, DEVELOPMENT, VALIDATION, create_chain
from pmfield.transport.constraints import infer_constraint
from pmfield.transport.flow import fit_flow
from pmfield.transport.ordering import order_columns

SHAPE = 2, 500


def create_posterior(**variables):
    """Each array has the shape (chains, draws) or (chains, draws, elements)."""
    return xr.Dataset(
        {
            name: (("chain", "draw", f"{name}_dim")[: draws.ndim], draws)
            for name, draws in variables.items()
        }
    )


def compile_prior(posterior, **options):
    """Return the model, and the variables as a function of its normal coordinates."""
    with pm.Model() as model:
        variables = pmf.create_prior("prior", posterior, **options)
    z = model["prior"].type()
    outputs = clone_replace(list(variables.values()), {model["prior"]: z})
    function = pytensor.function([z], outputs, mode="FAST_COMPILE")
    return model, lambda z: dict(zip(variables, function(z), strict=True))


@pytest.mark.parametrize(
    "target", [BANANA, DEVELOPMENT["skewed copula"], VALIDATION["product"]]
)
def test_divergence_is_a_fraction_of_that_of_a_normal(target):
    rng = np.random.default_rng(0)
    (x, _), (points, logs) = target(rng, 1000), target(rng, 2000)
    x, points, sds = x[:, ::-1], points[:, ::-1], x.std(axis=0)[::-1]
    flow_logs = fit_flow(x / sds, 2).logpdf(points / sds) - np.log(sds).sum()
    normal_logs = stats.multivariate_normal(x.mean(0), np.cov(x.T)).logpdf(points)
    assert -0.01 < np.mean(logs - flow_logs) < 0.2 * np.mean(logs - normal_logs)


def test_graph_inverts_the_flow_and_matches_its_jacobian():
    links = [lambda *x: stats.gumbel_r(np.sin(2 * x[-1]), 0.3 * np.exp(x[0] / 2))] * 3
    x, _ = create_chain(stats.norm, *links)(np.random.default_rng(0), 600)
    flow, z, cotangent = fit_flow(x[:, ::-1], 2), pt.vector(), np.arange(1.0, 5)
    value, log_jacobian = flow.denormalize(z)
    denormalize, compute_log_jacobian, pull_back = (
        pytensor.function([z], output, mode="FAST_COMPILE")
        for output in (value, log_jacobian, pt.grad(value @ cotangent, z))
    )
    steps = 1e-6 * np.eye(x.shape[1])
    for scale in (0.5, 7):
        normal = scale * np.cos(np.arange(x.shape[1]))
        point = denormalize(normal)
        recovered, log_jacobians = flow.normalize(point[None])
        jacobian = [(denormalize(normal + step) - point) / 1e-6 for step in steps]
        np.testing.assert_allclose(recovered[0], normal, atol=1e-7)
        log_volume = np.linalg.slogdet(jacobian).logabsdet
        assert log_jacobians[0] == pytest.approx(-log_volume, abs=1e-3)
        assert compute_log_jacobian(normal) == pytest.approx(-log_jacobians[0])
        assert pull_back(normal) == pytest.approx(jacobian @ cotangent, rel=1e-3)


def test_constraints_hold_far_beyond_the_draws():
    rng = np.random.default_rng(0)
    effects = rng.normal(size=(*SHAPE, 3))
    posterior = create_posterior(
        scale=abs(rng.normal(size=SHAPE)),
        rate=rng.beta(8, 1.5, SHAPE),
        angle=rng.uniform(2, 5, SHAPE),
        stated=rng.normal(10, 1, SHAPE),
        weights=rng.dirichlet([1, 2, 3], SHAPE),
        cuts=np.sort(rng.normal(size=(*SHAPE, 2))),
        effects=effects - effects.mean(axis=-1, keepdims=True),
    ).assign_coords(weights_dim=["a", "b", "c"])
    model, transform = compile_prior(posterior, bounds={"stated": (None, 15)})
    assert model.coords["weights_dim"] == ("a", "b", "c")
    assert model.named_vars_to_dims["weights"] == ("weights_dim",)
    for z in 5 * rng.normal(size=(30, 10)):
        values = transform(z)
        assert values["scale"] > 0 and 0 <= values["rate"] <= 1
        assert 2 <= values["angle"] <= 5 and values["stated"] < 15
        assert values["weights"].min() > 0
        assert values["weights"].sum() == pytest.approx(1)
        assert np.diff(values["cuts"]) >= 0
        assert values["effects"].sum() == pytest.approx(0, abs=1e-9)


def test_normal_posterior_is_extrapolated_as_a_normal_past_zero():
    draws = np.random.default_rng(0).normal(5, 1, SHAPE)
    _, transform = compile_prior(create_posterior(mu=draws))
    assert transform([-20.0])["mu"] == pytest.approx(draws.mean() - 20 * draws.std())


def test_skewed_positive_draws_keep_their_bound_far_from_it():
    draws = 1 + np.random.default_rng(0).lognormal(1, 0.6, 1000)
    assert infer_constraint(draws, 2).lower == 0


def test_columns_of_lower_rank_come_first_in_a_chain():
    x, _ = BANANA(np.random.default_rng(0), 500)
    assert order_columns(x).tolist() == [0, 1]
    assert order_columns(x, np.array([2, 1])).tolist() == [1, 0]


def test_repeated_draws_add_no_structure():
    x = np.random.default_rng(0).normal(size=(100, 3)).repeat(20, axis=0)
    points = np.random.default_rng(1).normal(size=(2000, 3))
    logs = stats.norm.logpdf(points).sum(axis=1)
    assert np.mean(logs - fit_flow(x, 2).logpdf(points)) < 0.1


def test_next_update_skips_the_normal_coordinates():
    rng = np.random.default_rng(0)
    model, _ = compile_prior(create_posterior(mu=rng.normal(size=SHAPE)))
    options = {"compile_kwargs": {"mode": "FAST_COMPILE"}, "random_seed": 0}
    trace = pm.sample_prior_predictive(200, model, **options)["prior"]
    model, _ = compile_prior(xr.DataTree(children={"posterior": trace}))
    assert list(model.named_vars) == [
        "prior",
        "mu",
        "mu_prior_bounds",
        "prior_log_jacobian",
    ]


@pytest.mark.parametrize(
    ("var_names", "options", "message"),
    [
        (None, {}, "'count' is discrete"),
        (["level"], {}, "'level' is discrete.*3 distinct values"),
        (["mu", "fixed"], {}, "'fixed' is constant"),
        (["broken"], {}, "1000 of 1000 draws of 'broken' are not finite"),
        (["sigma"], {}, r"lacks \['sigma'\]"),
        (["wide"], {}, "1 to 100 elements"),
        (["prior"], {}, "already in use"),
        ("mu", {"bounds": {"mu": (0, None)}}, "draws of 'mu' lie outside the bounds"),
        ("mu", {"bounds": {"nu": (0, None)}}, r"bounds names \['nu'\]"),
    ],
)
def test_bad_input_is_named_and_leaves_the_model_empty(var_names, options, message):
    rng = np.random.default_rng(0)
    posterior = create_posterior(
        mu=rng.normal(size=SHAPE),
        prior=rng.normal(size=SHAPE),
        count=rng.poisson(3, SHAPE),
        level=rng.integers(3, size=SHAPE) / 2,
        fixed=np.ones(SHAPE),
        broken=np.full(SHAPE, np.nan),
        wide=np.zeros((*SHAPE, 101)),
    )
    var_names = var_names or ["mu", "count"]
    with pm.Model() as model, pytest.raises(ValueError, match=message):
        pmf.create_prior("prior", posterior, var_names, **options)
    assert not model.named_vars


def test_dim_with_other_labels_in_the_model_is_rejected():
    posterior = create_posterior(mu=np.random.default_rng(0).normal(size=(*SHAPE, 2)))
    with (
        pm.Model(coords={"mu_dim": ["b", "a"]}),
        pytest.raises(ValueError, match="labels"),
    ):
        pmf.create_prior("prior", posterior.assign_coords(mu_dim=["a", "b"]))
