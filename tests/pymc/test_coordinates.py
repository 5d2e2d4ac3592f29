"""Coordinates keep their meaning, belong to one model, and change no posterior."""

import pickle

import cloudpickle
import numpy as np
import pymc as pm
import pytensor
import pytest
from dense_reference import (
    PYTHON_MODE,
    compile_flat,
    compile_function,
    compute_jacobian,
    evaluate,
)
from pymc.initial_point import make_initial_point_fn
from pymc.model.transform.conditioning import remove_value_transforms
from pymc.model.transform.optimization import freeze_dims_and_data
from scipy import linalg

import pmfield as pmf

GRID = pmf.Grid(0, 1, 12)
X = np.random.default_rng(0).beta(2, 8, 300)
Z = np.random.default_rng(1).normal(size=11)


def compute_mean(phi):
    return (np.exp(-phi) * GRID.centers).mean()


def build_model():
    with pm.Model() as model:
        phi = pmf.FieldPrior("phi", 0.1, 2, grid=GRID)
        pmf.FieldDensity("x", phi, GRID, observed=pm.Data("data", X))
    return model


def compile_field(model):
    return compile_function(
        model.value_vars, model.replace_rvs_by_values([model["phi"]])[0]
    )


def get_initial_field(model):
    point = model.initial_point()
    return compile_field(model)(**point)


def test_new_data_do_not_change_a_finished_variational_fit():
    with build_model() as model:
        options = {"compile_kwargs": {"mode": PYTHON_MODE}}
        approximation = pm.fit(20, random_seed=0, progressbar=False, **options)
        pm.set_data({"data": 1 - X})
        model.logp()  # A later inference must not disturb it either.
    for restored in (approximation, pickle.loads(cloudpickle.dumps(approximation))):
        with pytensor.config.change_flags(mode="FAST_COMPILE"):
            phi = restored.sample(50, random_seed=0).posterior["phi"].values
        assert compute_mean(phi) == pytest.approx(0.2, abs=0.03)


def test_new_data_get_new_coordinates_and_old_points_keep_their_meaning():
    model = build_model()
    compiled = compile_field(model)
    before = compiled(Z)
    pm.set_data({"data": 1 - X}, model)
    assert compute_mean(get_initial_field(model)) == pytest.approx(0.8, abs=0.02)
    assert compiled(**model.initial_point()) == pytest.approx(get_initial_field(model))
    for function in compiled, compile_field(model), compile_field(model.copy()):
        assert function(Z) == pytest.approx(before)


def test_a_point_keeps_its_meaning_when_a_likelihood_is_added():
    with pm.Model() as model:
        phi = pmf.FieldPrior("phi", 0.1, 2, grid=GRID)
        before = compile_field(model)(Z)
        slope = pm.Normal("slope", 0, 0.01)
        pmf.FieldDensity("x", phi + slope * GRID.centers, GRID, observed=X)
    assert compute_mean(get_initial_field(model)) == pytest.approx(0.2, abs=0.02)
    assert compile_field(model)(Z, 0.3) == pytest.approx(before)


@pytest.mark.parametrize("copy", [pm.Model.copy, freeze_dims_and_data])
def test_a_copy_reads_its_own_data(copy):
    model = build_model()
    other = copy(model)
    pm.set_data({"data": 1 - X}, model)
    assert compute_mean(get_initial_field(model)) == pytest.approx(0.8, abs=0.02)
    assert compute_mean(get_initial_field(other)) == pytest.approx(0.2, abs=0.02)


def test_observe_gives_the_same_model_as_observed():
    grid = pmf.Grid(0, 1, 12, periodic=True)
    x = X - 0.2

    def build(**options):
        with pm.Model() as model:
            phi = pmf.FieldPrior(
                "phi", pmf.SmoothnessScale("ell", grid=grid), grid=grid
            )
            pmf.FieldDensity("x", phi, grid, **options)
        return model

    models = build(observed=x), pm.observe(build(shape=300), {"x": x})
    first, second = (compile_function(m.value_vars, m.dlogp())(-2.0, Z) for m in models)
    assert first == pytest.approx(second)


def test_bad_initial_values_and_tables_raise():
    model = build_model()
    with pytest.raises(ValueError, match="12 values"):
        make_initial_point_fn(model=model, overrides={"phi": np.zeros(5)})
    with pytest.raises(TypeError, match="shape"):
        compile_function(model.value_vars, model.logp())(Z[:5])
    logp = compile_function(model.value_vars, model.logp())
    [table] = [x for x in logp.get_shared() if x.name == "phi_guide__"]
    table.set_value(table.get_value()[:, :20])
    with pytest.raises(ValueError, match="shape that its grid calls for"):
        logp(Z)


def test_a_batched_logp_has_the_shape_of_the_batch():
    batches = {
        pmf.FieldPrior.dist(0.2, grid=GRID, size=3): np.zeros(12),
        pmf.FieldDensity.dist(np.zeros(12), GRID, size=3): 0.5,
        pmf.MarginalField.dist(0.2, grid=GRID, shape=(3, 5)): X[:5],
    }
    assert [evaluate(pm.logp(*pair)).shape for pair in batches.items()] == [(3,)] * 3


def add_field(name, grid, order=2, **options):
    ell = pmf.SmoothnessScale(f"ell_{name}", grid=grid)
    return pmf.FieldPrior(name, ell, order, grid=grid, **options)


def build_groups(rng, grid):
    group = rng.integers(2, size=80)
    phi = add_field("own", grid, size=2)[group] + add_field("shared", grid)
    pmf.FieldDensity("x", phi, grid, observed=rng.normal(0.3 + 0.1 * group, 0.04))


def build_covariates(rng, grid):
    t = rng.normal(size=80)
    design = np.c_[np.ones(80), t + 1]
    y = rng.normal(0.35 + 0.1 * np.tanh(t), 0.03)
    pmf.FieldDensity("x", design @ add_field("both", grid, 3, size=2), grid, observed=y)


def build_tilted_base(rng, grid):
    base = pm.Normal.dist(pm.Normal("centre"), pm.HalfNormal("spread"))
    pmf.FieldDensity(
        "x", add_field("phi", grid), grid, base=base, observed=rng.random(60)
    )


def build_noisy(rng, grid):
    y = rng.normal(rng.choice([0.3, 0.7], 100), 0.08)
    pmf.FieldDensity("x", add_field("phi", grid), grid, noise=0.08, observed=y)


def build_noisy_periodic(rng, grid):
    grid = pmf.Grid(0, 1, 16, periodic=True)
    y = rng.normal(rng.choice([0.05, 0.55], 60), 0.08)
    pmf.FieldDensity("x", add_field("phi", grid), grid, noise=0.08, observed=y)


def build_censored(rng, grid):
    x = rng.random(100)
    ends = pmf.Intervals(np.minimum(x, 0.3), np.where(x > 0.3, np.inf, x))
    pmf.FieldDensity("x", add_field("phi", grid), grid, observed=ends)


def build_unequal_cells(rng, grid):
    x = rng.normal(size=40)
    grid = pmf.Grid.for_data(x, resolution=0.25)
    pmf.FieldDensity("x", add_field("phi", grid, 3), grid, observed=x)


@pytest.mark.parametrize(
    "build",
    [
        build_groups,
        build_covariates,
        build_tilted_base,
        build_noisy,
        build_noisy_periodic,
        build_censored,
        build_unequal_cells,
    ],
)
def test_the_coordinates_are_an_exact_change_of_variables(build):
    rng = np.random.default_rng(0)
    with pm.Model() as model:
        build(rng, pmf.Grid(0, 1, 10))
    point = np.concatenate(list(model.initial_point().values()), axis=None)
    point += 0.7 * rng.normal(size=point.size)

    logp = compile_flat(model, model.logp())
    compute_values = compile_flat(model, model.replace_rvs_by_values(model.free_RVs))
    assert compile_flat(model, model.dlogp())(point) == pytest.approx(
        compute_jacobian(logp, point), rel=1e-4, abs=1e-4
    )

    def compute_contrasts(v):
        parts = [
            x @ linalg.null_space([np.ones(x.shape[-1])]) if x.ndim else x
            for x in compute_values(v)
        ]
        return np.concatenate([x.ravel() for x in parts])

    untransformed = remove_value_transforms(model)
    values = {
        rv.name: x for rv, x in zip(model.free_RVs, compute_values(point), strict=True)
    }
    expected = compile_function(untransformed.value_vars, untransformed.logp())(
        **values
    )
    expected += np.linalg.slogdet(compute_jacobian(compute_contrasts, point))[1]
    assert logp(point) == pytest.approx(expected, abs=1e-3)

    recovered = make_initial_point_fn(model=model, overrides=values)(0)
    assert np.concatenate([x.ravel() for x in recovered.values()]) == pytest.approx(
        point, abs=1e-4
    )
