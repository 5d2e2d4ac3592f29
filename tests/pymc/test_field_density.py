import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from dense_reference import (
    PYTHON_MODE,
    compile_function,
    compute_jacobian,
    compute_log_pdf,
    evaluate,
    normalise,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from pymc.pytensorf import rewrite_pregrad
from scipy import integrate, special, stats

import pmfield as pmf

periodicities = pytest.mark.parametrize("periodic", [False, True])
GRID = pmf.Grid(-2, 6, 8)
FIELD = normalise(np.array([0.3, 0.3, -1.0, -0.8, 2.5, 9.0, 0.4, 1.1]))
X = np.array([-2.0, -1.7, -0.2, 0.0, 1.31, 2.9, 4.4, 5.8, 6.0])


def pdf(x):
    return np.exp(compute_log_pdf(FIELD, GRID, x))


def cdf(x):
    knots = np.minimum(np.linspace(-2, 6, 17), np.reshape(x, (-1, 1)))
    nodes, weights = np.polynomial.legendre.leggauss(30)
    half = np.diff(knots)[..., None] / 2
    return (pdf(knots[:, :-1, None] + half * (1 + nodes)) * half * weights).sum((1, 2))


@periodicities
@pytest.mark.parametrize(("lower", "length"), [(0, 1), (1e9, 4096), (-3e-9, 1e-8)])
def test_logp_passes_through_the_lattice_in_any_unit(periodic, lower, length):
    grid = pmf.Grid(lower, lower + length, 8, periodic)
    density = pmf.FieldDensity.dist(phi=FIELD + 7, grid=grid)
    assert evaluate(pm.logp(density, grid.centers)) == pytest.approx(
        -FIELD - np.log(length)
    )
    x = lower + length * np.linspace(0, 1, 50)[:-1]
    assert evaluate(pm.logp(density, x)) == pytest.approx(
        compute_log_pdf(FIELD, grid, x)
    )
    outside = lower + length * np.array([-0.1, 1.1, np.inf])
    assert np.all(evaluate(pm.logp(density, outside)) == -np.inf)
    assert evaluate(pm.logcdf(density, outside)).tolist() == [-np.inf, 0, 0]


@pytest.fixture(scope="module", params=[False, True])
def knot_logp(request):
    field, grid = pt.vector(), pmf.Grid(0, 1, 6, request.param)
    knots = np.linspace(0, 1, 13)
    return compile_function([field], pm.logp(pmf.FieldDensity.dist(field, grid), knots))


@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.lists(st.floats(-1, 1), min_size=6, max_size=6), st.floats(-6, 6))
def test_the_area_is_exactly_one(knot_logp, shape, log_size):
    logs = knot_logp(np.array(shape) * 10**log_size)
    areas = np.exp(np.maximum(logs[1:], logs[:-1])) * special.exprel(
        -abs(np.diff(logs))
    )
    assert areas.mean() == pytest.approx(1, abs=1e-9)


def test_logcdf_logccdf_and_icdf():
    density, probabilities = pmf.FieldDensity.dist(FIELD, GRID), cdf(X)
    assert np.exp(evaluate(pm.logcdf(density, X))) == pytest.approx(probabilities)
    assert np.exp(evaluate(pm.logccdf(density, X))) == pytest.approx(1 - probabilities)
    assert evaluate(pm.icdf(density, probabilities.clip(0, 1))) == pytest.approx(
        X, abs=1e-8
    )
    assert np.isnan(evaluate(pm.icdf(density, [-0.1, 1.1]))).all()


def test_draws_follow_the_density():
    x = pm.draw(pmf.FieldDensity.dist(FIELD, GRID, size=20000), random_seed=0)
    counts = np.histogram(x, X)[0]
    assert stats.chisquare(counts, np.diff(cdf(X)) * x.size).pvalue > 0.01


def test_without_interpolation_it_is_the_lattice_model():
    density = pmf.FieldDensity.dist(FIELD, GRID, interpolate=False)
    assert evaluate(pm.logp(density, X)) == pytest.approx(
        -FIELD[GRID.locate(X)] - np.log(8)
    )
    probabilities = np.exp(evaluate(pm.logcdf(density, GRID.edges[1:])))
    assert probabilities == pytest.approx(np.exp(-FIELD).cumsum() / 8)


@periodicities
@pytest.mark.parametrize("method", [pm.logp, pm.logcdf, pm.logccdf, pm.icdf])
@pytest.mark.parametrize("field", [FIELD, np.zeros(8)])
def test_gradients_in_the_field_and_the_value(periodic, method, field):
    grid, v = pmf.Grid(0, 1, 8, periodic), pt.vector()
    total = method(pmf.FieldDensity.dist(v[:8], grid), v[8:]).sum()
    point = np.r_[field, 0.02, 0.23, 0.52, 0.77, 0.99]
    gradient = compile_function([v], pt.grad(total, v))(point)
    expected = compute_jacobian(compile_function([v], total), point, 1e-6)
    assert gradient == pytest.approx(expected, rel=1e-5, abs=1e-6)


def test_censored_logp():
    density = pm.Censored.dist(pmf.FieldDensity.dist(FIELD, GRID), -0.2, 4.4)
    expected = [cdf(-0.2)[0], pdf(1.31), 1 - cdf(4.4)[0]]
    assert np.exp(evaluate(pm.logp(density, [-0.2, 1.31, 4.4]))) == pytest.approx(
        expected
    )


@pytest.mark.parametrize(("lower", "upper"), [(-0.2, 4.4), (None, 4.4), (-0.2, None)])
def test_truncated_logp_and_draws(lower, upper):
    density = pm.Truncated.dist(pmf.FieldDensity.dist(FIELD, GRID), lower, upper)
    low, middle, high = cdf([lower or -2, 1.31, upper or 6])
    assert np.exp(evaluate(pm.logp(density, 1.31))) == pytest.approx(
        pdf(1.31) / (high - low)
    )
    x = pm.draw(density, 500, random_seed=0, mode="FAST_COMPILE")
    assert np.mean(x < 1.31) == pytest.approx((middle - low) / (high - low), abs=0.06)


def test_mixture_logp():
    parts = [pmf.FieldDensity.dist(FIELD, GRID), pm.Normal.dist(1, 2)]
    mixed = evaluate(pm.logp(pm.Mixture.dist([0.3, 0.7], parts), X))
    assert np.exp(mixed) == pytest.approx(0.3 * pdf(X) + 0.7 * stats.norm.pdf(X, 1, 2))
    batch = pmf.FieldDensity.dist([FIELD, np.zeros(8)], GRID)
    mixed = evaluate(pm.logp(pm.Mixture.dist([0.3, 0.7], batch), X))
    assert np.exp(mixed) == pytest.approx(0.3 * pdf(X) + 0.7 / 8)


def test_gradients_are_finite_where_a_mixture_leaves_the_grid():
    field = pt.vector(shape=(8,))
    parts = [pmf.FieldDensity.dist(field, GRID), pm.Normal.dist(1, 2)]
    censored = pm.Censored.dist(pmf.FieldDensity.dist(field, GRID), None, 4.4)
    logp = pm.logp(pm.Mixture.dist([0.3, 0.7], parts), [-9, 1.0, 9]).sum()
    logp += pm.logp(censored, [-2.0, 0.0, 4.4]).sum()
    gradient = compile_function([field], pt.grad(logp, field))(FIELD)
    assert gradient == pytest.approx(
        compute_jacobian(compile_function([field], logp), FIELD), abs=1e-6
    )


@pytest.mark.parametrize(
    ("base", "frozen"),
    [
        (lambda: pm.Normal.dist(1, 2), stats.norm(1, 2)),
        (lambda: pm.Exponential.dist(0.5), stats.expon(scale=2)),
        (lambda: pm.StudentT.dist(4, mu=1, sigma=2), stats.t(4, 1, 2)),
        (lambda: pm.Weibull.dist(2, 3), stats.weibull_min(2, scale=3)),
    ],
)
def test_a_tilted_base_matches_scipy(base, frozen):
    density = pmf.FieldDensity.dist(FIELD, GRID, base=base())
    x = frozen.ppf([1e-4, 0.2, 0.45, 0.8, 0.9999])
    on_grid = -2 + 8 * frozen.cdf(x)
    expected = frozen.pdf(x) * 8 * pdf(on_grid)
    assert np.exp(evaluate(pm.logp(density, x))) == pytest.approx(expected, rel=1e-5)
    assert np.exp(evaluate(pm.logcdf(density, x))) == pytest.approx(
        cdf(on_grid), rel=1e-5
    )
    assert evaluate(pm.icdf(density, cdf(on_grid))) == pytest.approx(x, rel=1e-5)
    with pm.Model() as model:
        pmf.FieldDensity("latent", FIELD, GRID, base=base())
    logp = compile_function(model.value_vars, model.logp())
    unconstrained = np.linspace(-5, 5, 41)
    area = integrate.simpson(np.exp([logp(v) for v in unconstrained]), x=unconstrained)
    assert area == pytest.approx(1, abs=3e-3)


def test_a_base_keeps_its_far_tails():
    density = pmf.FieldDensity.dist(FIELD, GRID, base=pm.Normal.dist())
    assert evaluate(pm.logp(density, 60.0)) == pytest.approx(
        stats.norm.logpdf(60) - FIELD[-1]
    )
    assert evaluate(pm.logccdf(density, 60.0)) == pytest.approx(
        stats.norm.logsf(60) - FIELD[-1]
    )
    assert evaluate(pm.logcdf(density, -60.0)) == pytest.approx(
        stats.norm.logsf(60) - FIELD[0]
    )


def test_a_base_with_a_mean_for_each_point():
    mean = np.array([0.0, 100.0, -50.0])
    density = pmf.FieldDensity.dist(FIELD, GRID, base=pm.Normal.dist(mean))
    centred = pmf.FieldDensity.dist(FIELD, GRID, base=pm.Normal.dist())
    assert evaluate(pm.logp(density, mean + 0.3)) == pytest.approx(
        evaluate(pm.logp(centred, [0.3] * 3))
    )
    assert pm.draw(density, random_seed=0, mode=PYTHON_MODE) == pytest.approx(
        mean, abs=6
    )


@pytest.mark.parametrize(
    "select",
    [
        lambda f: f[np.array([2, 0, 0, 1, 2])],
        lambda f: f[np.array([2, 0, 0, 1, 2]), :],
        lambda f: f[0] + 0.5 * f[np.array([2, 0, 0, 1, 2])],
        lambda f: f[np.array([2, 0, 0, 1, 2])] + f[np.array([1, 1, 0, 0, 2])],
        lambda f: f[:, None, :],
        lambda f: f[1:, None, ::-1],
        lambda f: f[1],
    ],
)
def test_batches_match_their_fields_one_by_one(select):
    fields, x = np.random.default_rng(0).normal(size=(3, 8)), X[2:7]
    logp = pm.logp(pmf.FieldDensity.dist(select(pt.constant(fields)), GRID), x)
    compute_logp = np.vectorize(
        lambda f, x: compute_log_pdf(f, GRID, x), signature="(n),()->()"
    )
    expected = compute_logp(select(fields), x)
    assert evaluate(logp) == pytest.approx(expected)
    assert evaluate(rewrite_pregrad(logp.sum())) == pytest.approx(expected.sum())


@pytest.mark.parametrize("kind", ["plain", "periodic", "base", "groups"])
def test_no_array_in_a_gradient_grows_with_the_data(kind):
    rng, grid = np.random.default_rng(0), pmf.Grid(0, 1, 8, kind == "periodic")
    with pm.Model(coords={"group": "abc", "cell": grid.centers}) as model:
        phi = pmf.FieldPrior(
            "phi", ell=pmf.SmoothnessScale("ell", grid=grid), grid=grid
        )
        if kind == "groups":
            own = pmf.FieldPrior("own", ell=1.0, grid=grid, dims=("group", "cell"))
            phi = phi + own[rng.integers(3, size=5000)]
        base = pm.Normal.dist() if kind == "base" else None
        pmf.FieldDensity("x", phi=phi, grid=grid, base=base, observed=rng.random(5000))
    outputs = [model.logp(), model.dlogp(), *pt.grad(model.logp(), model.value_vars)]
    mode = pytensor.compile.Mode("py", "fast_run")
    graph = pytensor.function(model.value_vars, outputs, mode=mode).maker.fgraph
    # The tables of the coordinates have sizes that the grid sets.
    arrays = [v for v in graph.variables if not (v.name or "").endswith("_guide__")]
    assert max(np.size(getattr(v, "data", 0)) for v in arrays) < 200


@pytest.mark.parametrize(
    "observed",
    [
        [1, 2, 5],
        np.array([1, 2, 5], "int8"),
        np.array([1, 2, 5], "float32"),
        pd.Series([1, 2, 5], dtype="Int64"),
        np.ma.masked_invalid([1, np.nan, 2, 5]),
    ],
)
def test_kinds_of_observed_data(observed):
    with pm.Model() as model:
        pmf.FieldDensity("x", FIELD, GRID, observed=observed)
    assert evaluate(model.logp()) == pytest.approx(np.log(pdf([1, 2, 5])).sum())


def test_observed_angles_are_wrapped():
    grid = pmf.Grid(0, 360, 8, periodic=True)
    with pm.Model() as model:
        pmf.FieldDensity("x", FIELD, grid, observed=[-10, 360, 725])
    assert evaluate(model.logp()) == pytest.approx(
        compute_log_pdf(FIELD, grid, [350, 0, 5]).sum()
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"observed": [0, np.nan, np.nan]}, "2 of 3 observed values are NaN"),
        ({"observed": [0, np.inf]}, "1 of 2 observed values are infinite"),
        ({"observed": [0, 7, -3]}, "2 of 3 observed values lie outside"),
        ({"observed": ["a"]}, "real numbers"),
        ({"phi": np.zeros(5)}, "must have 8 values"),
        ({"phi": 1.0}, "must have 8 values"),
        ({"phi": FIELD * np.nan}, "8 of 8 values of phi are NaN"),
        ({"grid": (0, 1)}, "must be a pmfield.Grid"),
        ({"base": stats.norm(), "observed": [0.0]}, "plain PyMC distribution"),
        ({"base": pm.Poisson.dist(1)}, "continuous scalar"),
        ({"base": pm.VonMises.dist(0, 1)}, "needs logcdf and icdf"),
    ],
)
def test_bad_input(arguments, message):
    with pm.Model(), pytest.raises(ValueError, match=message):
        pmf.FieldDensity("x", **{"phi": FIELD, "grid": GRID} | arguments)


def test_bad_values_in_pm_data():
    with (
        pm.Model(),
        pytest.raises(ValueError, match="1 of 2 observed values lie outside"),
    ):
        pmf.FieldDensity("x", FIELD, GRID, observed=pm.Data("data", [0.0, 9.0]))
