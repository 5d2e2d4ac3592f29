import pickle

import cloudpickle
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from dense_reference import (
    PYTHON_MODE,
    build_precision,
    compile_flat,
    compile_function,
    compute_jacobian,
    compute_prior_logp,
    evaluate,
    normalise,
)
from pymc.model.transform.optimization import freeze_dims_and_data
from scipy import integrate, linalg, stats

import pmfield as pmf
from pmfield.pymc.lattice import Lattice

orders = pytest.mark.parametrize("order", [1, 2, 3])
periodicities = pytest.mark.parametrize("periodic", [False, True])
GRID = pmf.Grid(0, 1, 8)


@orders
@periodicities
@pytest.mark.parametrize("cells", [4, 9, 12])
def test_logp_is_the_normalised_gaussian(order, periodic, cells):
    grid = pmf.Grid(1e6, 1e6 + 50, cells, periodic)
    field = normalise(np.random.default_rng(0).normal(size=cells))
    ells = np.array([2.0, 11.0, 60.0])
    logp = evaluate(pm.logp(pmf.FieldPrior.dist(ells, order, grid=grid), field))
    assert logp == pytest.approx(
        [compute_prior_logp(field, grid, e, order) for e in ells]
    )


def test_a_field_off_the_constraint_has_no_density():
    prior = pmf.FieldPrior.dist(0.2, grid=GRID)
    assert evaluate(pm.logp(prior, np.ones(8))) == -np.inf


@orders
@periodicities
def test_draws_are_normalised_with_the_prior_covariance(order, periodic):
    grid = pmf.Grid(-3, 5, 9, periodic)
    prior = pmf.FieldPrior.dist(1.5, order, grid=grid, size=4000)
    fields = pm.draw(prior, random_seed=0, mode=PYTHON_MODE)
    assert np.exp(-fields).mean(axis=1) == pytest.approx(1)
    modes, vectors = np.linalg.eigh(build_precision(grid, 1.5, order))
    whitened = fields @ vectors[:, 1:] * np.sqrt(modes[1:])
    assert whitened.T @ whitened / 4000 == pytest.approx(np.eye(8), abs=0.09)


@orders
@periodicities
@pytest.mark.parametrize("guide", [None, [0, 0, 3, 40, 9, 0, 1]])
def test_the_transform_is_a_bijection_with_the_right_jacobian(order, periodic, guide):
    grid = pmf.Grid(0, 7, 7, periodic)
    with pm.Model() as model:
        ell = pm.LogNormal("ell")
        phi = pmf.FieldPrior("phi", ell=ell, order=order, grid=grid, guide=guide)
    transform = model.rvs_to_transforms[phi]
    z = pt.vector(shape=(6,))
    inputs = (*phi.owner.inputs[:2], pt.constant(1.3, dtype="float64"))
    field = transform.backward(z, *inputs)
    point = np.random.default_rng(1).normal(size=6)
    recovered, log_jacobian = compile_function(
        [z], [transform.forward(field, *inputs), transform.log_jac_det(z, *inputs)]
    )(point)
    assert recovered == pytest.approx(point)
    jacobian = compute_jacobian(
        compile_function([z], field), point
    ) @ linalg.null_space([[1] * 7])
    assert log_jacobian == pytest.approx(np.linalg.slogdet(jacobian)[1], abs=1e-6)

    logp = compile_function(model.value_vars, model.logp(phi, jacobian=False))
    expected = compute_prior_logp(compile_function([z], field)(point), grid, 1.3, order)
    assert logp(np.log(1.3), point) == pytest.approx(expected)


def compile_logp_and_gradient(model):
    """Return both as functions of one vector, and the size of that vector."""
    size = sum(x.size for x in model.initial_point().values())
    return compile_flat(model, model.logp()), compile_flat(model, model.dlogp()), size


@orders
@periodicities
def test_the_gradient_of_the_basic_model(order, periodic):
    rng = np.random.default_rng(2)
    grid = pmf.Grid(0, 1, 10, periodic)
    with pm.Model() as model:
        ell = pmf.SmoothnessScale("ell", grid=grid)
        phi = pmf.FieldPrior("phi", ell=ell, order=order, grid=grid)
        pmf.FieldDensity("x", phi=phi, grid=grid, observed=rng.beta(3, 9, 40))
    logp, gradient, size = compile_logp_and_gradient(model)
    point = np.r_[-2.5, rng.normal(size=size - 1)]
    assert gradient(point) == pytest.approx(compute_jacobian(logp, point), abs=2e-6)


def test_the_gradient_of_a_batch():
    rng = np.random.default_rng(3)
    with pm.Model(coords={"group": "abc", "cell": GRID.centers}) as model:
        ell = pmf.SmoothnessScale("ell", grid=GRID)
        phi = pmf.FieldPrior("phi", ell=ell, order=2, grid=GRID, dims=("group", "cell"))
        group = rng.integers(3, size=50)
        x = rng.random(50)
        pmf.FieldDensity("x", phi=phi[group], grid=GRID, observed=x)
    logp, gradient, size = compile_logp_and_gradient(model)
    point = np.r_[-2.0, rng.normal(size=size - 1)]
    assert gradient(point) == pytest.approx(compute_jacobian(logp, point), abs=2e-6)


@periodicities
def test_a_smooth_field_on_a_fine_grid_keeps_its_precision(periodic):
    """Its third differences are 1e-14, which differencing the field would lose."""
    grid = pmf.Grid(0, 1, 65536, periodic)
    with pm.Model() as model:
        pm.Deterministic("phi", pmf.FieldPrior("f", pm.LogNormal("ell"), 3, grid=grid))
    z = np.random.default_rng(4).normal(size=grid.cells - 1)
    logp, gradient = compile_function(model.value_vars, [model.logp(), model.dlogp()])(
        2.0, z
    )
    assert logp == pytest.approx(stats.norm.logpdf(np.r_[2, z]).sum(), abs=1e-3)
    assert gradient == pytest.approx(-np.r_[2, z], abs=1e-2)


@orders
@periodicities
def test_observed_data_make_the_posterior_a_standard_normal(order, periodic):
    rng = np.random.default_rng(5)
    grid = pmf.Grid(0, 1, 16, periodic)
    counts = rng.multinomial(10**6, np.exp(np.sin(6 * grid.centers)) / 21)
    with pm.Model() as model:
        phi = pmf.FieldPrior("phi", ell=0.05, order=order, grid=grid)
        pmf.FieldCounts("n", phi=phi, grid=grid, observed=counts)
    _, gradient, size = compile_logp_and_gradient(model)
    z = rng.normal(size=size)
    assert gradient(z) == pytest.approx(-z, abs=0.05)


def test_the_hyperprior_follows_the_units_of_the_grid():
    scale = pmf.SmoothnessScale.dist(grid=pmf.Grid(-1e-3, 4e-3, 8), size=2000)
    ells = np.geomspace(1e-5, 1e6, 20_001)
    pdf = stats.lognorm.pdf(ells, 2.5, scale=5e-4) * np.exp(-((5e-3 / 8 / ells) ** 2))
    cdf = integrate.cumulative_trapezoid(pdf, ells, initial=0)
    expected = np.interp(1e-3, ells, pdf) / cdf[-1]
    assert np.exp(evaluate(pm.logp(scale, 1e-3))) == pytest.approx(expected, rel=1e-4)
    below = np.exp(evaluate(pm.logcdf(scale, 1e-3)))
    assert below == pytest.approx(np.interp(1e-3, ells, cdf / cdf[-1]), rel=1e-3)
    draws = pm.draw(scale, random_seed=0, mode=PYTHON_MODE)
    assert stats.kstest(np.interp(draws, ells, cdf / cdf[-1]), "uniform").pvalue > 0.01


@orders
def test_the_hyperprior_reaches_flat_and_rough_densities(order):
    grid = pmf.Grid(0, 1, 64, periodic=True)
    ell = pmf.SmoothnessScale.dist(grid=grid, size=500)
    prior = pmf.FieldPrior.dist(ell, order, grid=grid)
    sds = pm.draw(prior, random_seed=0, mode=PYTHON_MODE).std(axis=1)
    assert np.mean(sds < 0.2) > 0.1
    assert np.mean(sds > (1 if order == 1 else 3)) > 0.05


def test_the_warped_scale_keeps_the_hyperprior():
    x = np.random.default_rng(1).beta(2, 5, 30)
    with pm.Model() as model:
        ell = pmf.SmoothnessScale("ell", grid=GRID)
        phi = pmf.FieldPrior("phi", ell=ell, order=2, grid=GRID)
        pmf.FieldDensity("x", phi=phi, grid=GRID, observed=x)
    transform = model.rvs_to_transforms[ell]
    v = np.linspace(-12, 9, 43)
    log_ell = np.log(evaluate(transform.backward(pt.constant(v))))
    assert np.ptp(np.diff(log_ell)) > 0.05
    assert evaluate(transform.forward(np.exp(log_ell))) == pytest.approx(v)
    above, below = (
        evaluate(transform.backward(pt.constant(v + e))) for e in (1e-6, -1e-6)
    )
    log_slope = np.log((above - below) / 2e-6)
    assert evaluate(transform.log_jac_det(pt.constant(v))) == pytest.approx(
        log_slope, abs=1e-5
    )


def test_shapes_dims_and_support_points():
    with pm.Model(coords={"group": "abc", "cell": GRID.centers}) as model:
        ell = pmf.SmoothnessScale("ell", grid=GRID, dims="group")
        pmf.FieldPrior("implied", ell=ell, grid=GRID)
        pmf.FieldPrior("named", ell=ell, grid=GRID, dims=("group", "cell"))
        pmf.FieldPrior("shaped", ell=0.2, grid=GRID, shape=(2, 3, 8))
        pmf.FieldPrior("guided", ell, grid=GRID, size=3, guide=np.eye(3, 8))
        pmf.FieldPrior("single", ell=0.2, grid=GRID, dims="cell")
    assert "FieldPrior" in model.str_repr()
    for copy in (
        model,
        freeze_dims_and_data(model),
        pickle.loads(cloudpickle.dumps(model)),
    ):
        start = copy.initial_point()
        shapes = {name.split("_")[0]: x.shape for name, x in start.items()}
        assert shapes == {
            "ell": (3,),
            "shaped": (2, 3, 7),
            "single": (7,),
        } | dict.fromkeys(("implied", "named", "guided"), (3, 7))
        assert np.isfinite(compile_function(copy.value_vars, copy.logp())(**start))
    [start_ell] = compile_function(
        copy.value_vars, copy.replace_rvs_by_values([copy["ell"]])
    )(**start)
    assert np.exp(evaluate(pm.logcdf(ell, start_ell))) == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"ell": 0}, "1 of 1 values of ell are not positive"),
        ({"ell": [1, -1, -2]}, "2 of 3 values of ell are not positive"),
        ({"ell": np.nan}, "NaN"),
        ({"order": 4}, "order must be"),
        ({"order": 1.5}, "order must be"),
        ({"grid": np.arange(8)}, "must be a pmfield.Grid"),
        ({"shape": 5}, "8 entries.* give 5"),
        ({"dims": "short"}, "8 entries.* give 5"),
        ({"guide": np.ones(5)}, "must have 8 values"),
        ({"guide": -np.eye(8)[0]}, "1 of 8 guide counts are negative"),
        ({"guide": [np.nan] * 8}, "8 of 8 guide counts are NaN"),
        ({"guide": np.ones((2, 8))}, "does not fit"),
    ],
)
def test_bad_input(arguments, message):
    with pm.Model(coords={"short": range(5)}), pytest.raises(ValueError, match=message):
        pmf.FieldPrior("phi", **{"ell": 0.2, "grid": GRID} | arguments)


def test_the_variance_at_a_kink_does_not_depend_on_ell():
    class Kinked(Lattice):
        @property
        def prior(self):
            return Lattice(self.grid, 2).prior._replace(
                extra_variance=50 * np.eye(8)[1]
            )

    grid = pmf.Grid(0, 1, 8)
    flat = np.zeros(8)
    logps = [
        evaluate(
            pm.logp(pmf.FieldPrior.dist(ell, grid=grid, _lattice=Kinked(grid, 2)), flat)
        )
        for ell in (np.e, np.e**2)
    ]
    # Five of the six innovations narrow, each by 3 / 2 in the log of its sd.
    assert logps[1] - logps[0] == pytest.approx(5 * 1.5, abs=1e-3)
