"""Results that once depended on the history of a model, or on how it was written."""

import logging

import arviz as az
import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytensor
import pytest
from dense_reference import PYTHON_MODE, compile_function, evaluate
from pymc.initial_point import make_initial_point_fn

import pmfield as pmf

GRID = pmf.Grid(0, 1, 16)
FIELD = np.linspace(-2, 2, 16)
X = np.random.default_rng(0).beta(2, 5, 200)
BINS = pmf.Intervals(np.floor(10 * X) / 10, np.floor(10 * X) / 10 + 0.1)


def create_field():
    return pmf.FieldPrior("phi", pmf.SmoothnessScale("ell", grid=GRID), 2, grid=GRID)


def create_model(likelihood, phi=FIELD, **options):
    with pm.Model() as model:
        likelihood("x", create_field() if phi is None else phi, GRID, **options)
    return model


def create_trace(**values):
    draws = {k: np.broadcast_to(v, (1, 10, *np.shape(v))) for k, v in values.items()}
    return az.from_dict({"posterior": draws})


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_map_point_keeps_its_field_after_set_data():
    with pytensor.config.change_flags(mode="FAST_COMPILE"), pm.Model() as model:
        phi = pmf.FieldPrior("phi", 0.2, 2, grid=GRID)
        pmf.FieldDensity("x", phi, GRID, observed=pm.Data("data", X))
        estimate = pm.find_MAP(progressbar=False)
        pm.set_data({"data": 1 - X})
    expected = evaluate(pm.logp(pmf.FieldDensity.dist(estimate["phi"], GRID), 1 - X))
    logp = compile_function(model.value_vars, model.logp(model["x"]))
    assert logp(estimate["phi_whitened__"]) == pytest.approx(expected.sum())


@pytest.mark.parametrize(
    ("likelihood", "old", "new"),
    [
        (pmf.FieldDensity, BINS, 1 - X),
        (pmf.FieldCounts, GRID.counts(X), 3 * GRID.counts(1 - X).astype(int)),
    ],
)
def test_observe_replaces_intervals_and_totals(likelihood, old, new):
    replaced = pm.observe(create_model(likelihood, observed=old), {"x": new})
    expected = evaluate(create_model(likelihood, observed=new).logp())
    assert evaluate(replaced.logp()) == pytest.approx(expected)


def test_predicted_counts_follow_the_total_of_new_observations():
    model = create_model(pmf.FieldCounts, observed=GRID.counts(X))
    replaced = pm.observe(model, {"x": np.full(16, 500)}).copy()
    totals = [
        pm.draw(m["x"], random_seed=0, mode="FAST_COMPILE").sum()
        for m in (model, replaced)
    ]
    assert totals == pytest.approx([200, 8000], rel=0.2)


def test_marginal_field_rejects_nan_from_set_data():
    with pm.Model() as model:
        pmf.MarginalField("x", 0.2, 2, grid=GRID, observed=pm.Data("data", X))
        pm.set_data({"data": np.append(X, np.nan)})
    assert evaluate(model.logp()) == -np.inf


def test_pymc_dims_variables_can_be_parameters():
    with pm.Model() as model:
        loc = pmd.Normal("loc")
        pmd.HalfNormal("unrelated")
        pmf.FieldDensity("x", create_field(), GRID, loc=loc, observed=5 * X)
    with pytensor.config.change_flags(mode="FAST_COMPILE"):
        assert np.isfinite(list(model.point_logps().values())).all()


def test_initvals_accept_a_point_in_the_coordinates():
    model = create_model(pmf.FieldDensity, None, observed=X)
    expected = {name: value + 0.3 for name, value in model.initial_point().items()}
    actual = make_initial_point_fn(model=model, overrides=expected)(0)
    for name, value in expected.items():
        assert actual[name] == pytest.approx(value)


def test_binned_intervals_are_rewritten_without_errors(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("pytensor"), "propagate", True)
    model = create_model(pmf.FieldDensity, None, observed=BINS)
    pm.pytensorf.rewrite_pregrad(model.logp())
    assert not caplog.messages


def test_periodic_density_rejects_a_field_with_ends():
    with pm.Model(), pytest.raises(ValueError, match="grid is periodic"):
        pmf.FieldDensity("x", create_field(), pmf.Grid(0, 1, 16, True), observed=X)


def test_errors_name_the_argument_with_the_wrong_batch():
    with pm.Model():
        slopes = pm.Normal("slopes", shape=3)
        for options in {"loc": slopes}, {"base": pm.Normal.dist(slopes)}:
            with pytest.raises(ValueError, match=f"{next(iter(options))} has a batch"):
                pmf.FieldDensity("x", FIELD, GRID, observed=X, **options)


def test_from_posterior_reads_observed_and_replaced_predictors():
    trace, t = create_trace(slope=2.0, phi=np.zeros(16)), np.linspace(100, 102, 50)
    with pm.Model():
        slope, phi = pm.Normal("slope"), create_field()
        predictor = pm.Data("predictor", t)
        for name, x in ("y", pm.Normal("t", observed=t)), ("z", predictor):
            base = pm.Normal.dist(slope * x)
            pmf.FieldDensity(name, phi, GRID, base=base, observed=2 * t, shape=x.shape)
        pm.set_data({"predictor": np.array([0.0, 5.0])})
        trace["posterior"]["ell"] = trace["posterior"]["slope"]
        medians = [pmf.from_posterior(trace, x, index=1).median() for x in "yz"]
    assert medians == pytest.approx([2 * t[1], 10], abs=0.01)


def test_from_posterior_reads_every_row_of_a_minibatch():
    with pm.Model():
        phi, batch = (
            pmf.FieldPrior("phi", 0.3, grid=GRID),
            pm.Minibatch(X, batch_size=9),
        )
        pmf.FieldDensity("x", phi, GRID, observed=batch, total_size=200)
        fit = pmf.from_posterior(create_trace(phi=np.zeros(16)), "x")
    assert (fit.median(), fit.size) == pytest.approx((0.5, 200))


def test_from_posterior_draws_the_field_of_a_marginal_field():
    with pm.Model():
        pmf.MarginalField("x", pm.LogNormal("ell"), 2, grid=GRID, observed=X)
        fit = pmf.from_posterior(create_trace(ell=0.2), "x")
    assert (fit.mean(), fit.size) == pytest.approx((X.mean(), 200), abs=0.015)


@pytest.mark.parametrize("name", ["phi", "x", "counts"])
def test_from_posterior_on_a_pair_of_grids(name):
    grids = pmf.Grid(0, 2, 4), pmf.Grid(0, 1, 5, periodic=True)
    rng = np.random.default_rng(0)
    field, points = rng.normal(size=(4, 5)), rng.uniform(-0.2, 2.2, (40, 2))
    with pm.Model():
        phi = pmf.FieldPrior("phi", 0.5, grid=grids)
        pmf.FieldDensity("x", phi, grids, observed=rng.random((9, 2)))
        pmf.FieldCounts(
            "counts", phi, grids, exposure=field**2, observed=np.ones((4, 5))
        )
        fit = pmf.from_posterior(create_trace(phi=field), name)
    density = pmf.FieldDensity.dist(field, grids, interpolate=name != "counts")
    expected = np.exp(evaluate(pm.logp(density, points)))
    assert fit.pdf(points) == pytest.approx(expected)
    assert fit.band(points)[1] == pytest.approx(expected)
    masses = pmf.FieldCounts.compute_masses(field, grids).eval(mode=PYTHON_MODE)
    heights = fit.marginal(0).pdf(grids[0].centers)
    assert heights / heights.sum() == pytest.approx(masses.sum(axis=1), rel=1e-3)
    assert fit.probability(field > 0).draws == pytest.approx(masses[field > 0].sum())
    fit.plot()
