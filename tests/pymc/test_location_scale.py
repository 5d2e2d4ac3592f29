"""A standardised error law with a mean and a standard deviation, and weighted rows."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from dense_reference import PYTHON_MODE, compile_function, compute_jacobian, evaluate
from scipy import integrate, stats

import pmfield as pmf

GRID = pmf.Grid(0, 1, 24)
FIELD = 1.5 * np.sin(14 * GRID.centers) + 8 * GRID.centers**3
X = np.linspace(-60, 60, 120_001)
Y = np.array([-1.0, 0.5, 2.2, 4.0, 7.5])


def compute_pdf(x, field=FIELD, grid=GRID, **options):
    return np.exp(evaluate(pm.logp(pmf.FieldDensity.dist(field, grid, **options), x)))


def compute_observed_logp(field=FIELD, **options):
    with pm.Model() as model:
        pmf.FieldDensity("y", field, GRID, **options)
    return model.logp(sum=False)[0]


@pytest.mark.parametrize("interpolate", [True, False])
@pytest.mark.parametrize("amplitude", [1, -1, 10])
def test_loc_and_scale_are_the_mean_and_sd(amplitude, interpolate):
    pdf = compute_pdf(X, amplitude * FIELD, loc=2, scale=3, interpolate=interpolate)
    moments = [integrate.trapezoid(pdf * (X - 2) ** k, X) for k in range(3)]
    assert moments == pytest.approx([1, 0, 9], abs=3e-3)


def test_flat_field_gives_a_normal_density_on_any_grid():
    for grid in pmf.Grid(0, 1, 48), pmf.Grid(-5, 5, 48):
        pdf = compute_pdf(Y, np.zeros(48), grid, loc=2, scale=3)
        assert pdf == pytest.approx(stats.norm.pdf(Y, 2, 3), rel=0.01)


def test_each_row_has_its_own_field_loc_and_scale():
    fields, group = np.array([FIELD, -FIELD]), np.array([0, 1, 1, 0, 1])
    loc, scale = np.arange(5.0), np.arange(1.0, 6)
    expected = [
        compute_pdf((y - m) / s, fields[g], loc=0) / s
        for y, m, s, g in zip(Y, loc, scale, group, strict=True)
    ]
    actual = compute_pdf(Y, pt.as_tensor(fields)[group], loc=loc, scale=scale)
    assert actual == pytest.approx(expected)


def test_cdf_quantiles_and_draws_match_the_density():
    density = pmf.FieldDensity.dist(FIELD, GRID, loc=2, scale=3)
    cdf = integrate.cumulative_trapezoid(compute_pdf(X, loc=2, scale=3), X, initial=0)
    below = np.exp(evaluate(pm.logcdf(density, Y)))
    assert below == pytest.approx(np.interp(Y, X, cdf), abs=1e-5)
    assert evaluate(pm.icdf(density, below)) == pytest.approx(Y)
    batch = pmf.FieldDensity.dist(FIELD, GRID, loc=np.full(2000, 2), scale=3)
    draws = pm.draw(batch, random_seed=0, mode=PYTHON_MODE)
    assert stats.kstest(draws, lambda x: np.interp(x, X, cdf)).pvalue > 0.01


@pytest.mark.parametrize("noise", [None, 1.5])
def test_noise_censoring_and_truncation_match_quadrature(noise):
    pdf = compute_pdf(X, loc=2, scale=3)

    def compute_sf(y):
        weights = stats.norm.sf(y, X, noise or 1e-4)
        return integrate.trapezoid(pdf * weights, X)

    densities = [(compute_sf(y - 0.01) - compute_sf(y + 0.01)) / 0.02 for y in Y[:-1]]
    expected = np.r_[densities, compute_sf(Y[-1])] / compute_sf(-2)
    options = {"noise": noise, "truncation": (-2, None)}
    options["observed"] = pmf.Intervals(Y, np.r_[Y[:-1], np.inf])
    actual = evaluate(compute_observed_logp(loc=2, scale=3, **options))
    assert np.exp(actual) == pytest.approx(expected, rel=0.01)

    v = pt.vector(shape=(26,))
    logp = compute_observed_logp(v[2:], loc=v[0], scale=v[1], **options).sum()
    point = np.r_[2, 3, FIELD]
    assert compile_function([v], pt.grad(logp, v))(point) == pytest.approx(
        compute_jacobian(compile_function([v], logp), point), abs=1e-5
    )


@pytest.mark.parametrize("options", [{"loc": 2, "scale": 3}, {"noise": 5.0}])
def test_weights_count_rows_several_times(options):
    weights = np.array([2, 0, 1, 3, 1])
    weighted = compute_observed_logp(weights=weights, observed=Y, **options)
    repeated = compute_observed_logp(observed=Y.repeat(weights), **options)
    expected = evaluate(repeated).sum()
    assert evaluate(weighted).sum() == pytest.approx(expected)
    total = pm.pytensorf.rewrite_pregrad(weighted.sum())
    assert evaluate(total) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scale": [1, 0, -1, 1, 1]}, "2 .*values of scale are not positive"),
        ({"loc": np.nan}, "values of loc"),
        ({"loc": [1, 2]}, "2 values of loc for 5"),
        ({"loc": 0, "weights": -np.ones(5)}, "weights are negative"),
        ({"loc": 0, "base": pm.Normal.dist()}, "either a base"),
    ],
)
def test_bad_options_raise(options, message):
    with pytest.raises(ValueError, match=message):
        compute_observed_logp(observed=Y, **options)


GROUP = np.arange(6) % 2
T = np.array([-1.2, 0.3, 0.8, 2.0, -0.4, 1.1])


@pytest.mark.parametrize(
    ("create_base", "keeps_mean", "keeps_variance"),
    [
        (lambda a, b: pm.Normal.dist(a * T), False, False),
        (lambda a, b: pm.Normal.dist(a + b * T), True, False),
        (lambda a, b: pm.Normal.dist(0, pm.math.exp(a * GROUP)), False, False),
        (lambda a, b: pm.Normal.dist(a + b * T, pm.LogNormal("sd")), True, True),
    ],
)
def test_field_leaves_to_free_variables_what_they_change_in_every_row(
    create_base, keeps_mean, keeps_variance
):
    with pm.Model() as model:
        base = create_base(pm.Normal("a"), pm.Normal("b"))
        density = pmf.FieldDensity.dist(FIELD, GRID, base=base)
    x = X[::20]
    logp = compile_function(model.free_RVs, pm.logp(density, x[:, None], False)[:, 0])
    pdf = np.exp(logp(*[0.0, 0.0, 1.0][: len(model.free_RVs)]))
    mean, square = (integrate.trapezoid(pdf * x**k, x) for k in (1, 2))
    assert (abs(mean) < 0.03, abs(square - 1) < 0.06) == (keeps_mean, keeps_variance)


def test_gradient_in_the_shape_of_a_base():
    v = pt.vector(shape=(2,))
    bases = pm.Gamma.dist(v[0], v[1]), pm.StudentT.dist(v[0], sigma=v[1])
    logp = sum(compute_observed_logp(base=x, observed=Y[1:]).sum() for x in bases)
    point = np.array([3.0, 1.2])
    assert compile_function([v], pt.grad(logp, v))(point) == pytest.approx(
        compute_jacobian(compile_function([v], logp), point), rel=1e-5
    )
