"""Unequal cells, tails, noise, truncation and intervals, against quadrature."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from dense_reference import PYTHON_MODE, compile_function, compute_jacobian, evaluate
from scipy import integrate, stats

import pmfield as pmf
from pmfield.data.support import Support

CENTERS = np.array([0.2, 0.5, 1.4, 1.9, 2.2, 3.1, 3.4, 4.6])
FIELD = np.array([1.0, 0.3, -0.5, -0.8, 0.1, 0.9, 0.4, 1.3])
GRIDS = {
    "equal": pmf.Grid(0, 5, 8),
    "bounded": pmf.Grid.through(CENTERS, Support(0.2, 5, False)),
    "tails": pmf.Grid.through(CENTERS, Support(-np.inf, np.inf, False)),
    "periodic": pmf.Grid.through(CENTERS, Support(0, 5, True)),
}
grids = pytest.mark.parametrize("grid", GRIDS.values(), ids=GRIDS)
X = np.array([0.21, 0.9, 2.0, 3.3, 4.95])


def tabulate_density(grid, **options):
    """Points over the support, the density there, and its running integral."""
    x = np.linspace(max(grid.lower, -40), min(grid.upper, 60), 100_001)
    pdf = np.exp(evaluate(pm.logp(pmf.FieldDensity.dist(FIELD, grid, **options), x)))
    return x, pdf, integrate.cumulative_trapezoid(pdf, x, initial=0)


def compute_observed_logp(grid, **options):
    with pm.Model() as model:
        pmf.FieldDensity("y", FIELD, grid, **options)
    return evaluate(model.logp(sum=False)[0])


@grids
@pytest.mark.parametrize("interpolate", [True, False])
def test_the_density_on_any_grid(grid, interpolate):
    density = pmf.FieldDensity.dist(FIELD, grid, interpolate=interpolate)
    heights = np.exp(-FIELD) / (np.exp(-FIELD) @ grid.widths)
    assert np.exp(evaluate(pm.logp(density, grid.centers))) == pytest.approx(heights)
    x, _, cdf = tabulate_density(grid, interpolate=interpolate)
    assert cdf[-1] == pytest.approx(1, abs=2e-4)
    below = np.exp(evaluate(pm.logcdf(density, X)))
    assert below == pytest.approx(np.interp(X, x, cdf), abs=2e-4)
    assert np.exp(evaluate(pm.logccdf(density, X))) == pytest.approx(1 - below)
    assert evaluate(pm.icdf(density, below)) == pytest.approx(X)
    total = pm.pytensorf.rewrite_pregrad(pm.logp(density, X).sum())
    assert evaluate(total) == pytest.approx(evaluate(pm.logp(density, X)).sum())


@grids
def test_noise_is_integrated_out(grid):
    x, pdf, _ = tabulate_density(grid)
    noise = np.array([0.3, 1.5, 0.0, 0.5, 0.8])
    period_offsets = (
        5 * np.arange(-3, 4)[:, None, None] if grid.periodic else np.zeros((1, 1, 1))
    )
    kernel = stats.norm.pdf(
        X[:, None], x + period_offsets, np.maximum(noise, 2e-3)[:, None]
    )
    expected = np.trapezoid(kernel.sum(axis=0) * pdf, x)
    actual = compute_observed_logp(grid, noise=noise, observed=X)
    assert np.exp(actual) == pytest.approx(expected, rel=5e-3)


@pytest.mark.parametrize("noise", [None, 0.4])
@pytest.mark.parametrize("name", ["equal", "tails"])
def test_intervals_under_truncation(name, noise):
    x, pdf, cdf = tabulate_density(grid := GRIDS[name])

    def compute_cdf(y):
        if noise is None:
            return np.interp(y, x, cdf)
        return np.trapezoid(stats.norm.cdf(np.reshape(y, (-1, 1)), x, noise) * pdf, x)

    lower, upper = np.array([-np.inf, 1, 2, 3.0]), np.array([1.5, 2.5, 2, np.inf])
    lower_limits = np.array([-np.inf, 1.2, 0.7, 2])
    probabilities = compute_cdf(upper) - compute_cdf(np.maximum(lower, lower_limits))
    probabilities[2] = (compute_cdf([2.001]) - compute_cdf([1.999]))[0] / 0.002
    options = {"noise": noise, "truncation": (lower_limits, None)}
    actual = compute_observed_logp(
        grid, observed=pmf.Intervals(lower, upper), **options
    )
    assert np.exp(actual) == pytest.approx(
        probabilities / (1 - compute_cdf(lower_limits)), rel=5e-3
    )


def test_an_interval_may_wrap_around_a_periodic_grid():
    x, _, cdf = tabulate_density(grid := GRIDS["periodic"])
    actual = compute_observed_logp(
        grid, observed=pmf.Intervals([4.0, -1.0], [6.0, 1.0])
    )
    assert np.exp(actual) == pytest.approx(
        1 + np.diff(np.interp([4, 1], x, cdf))[0], rel=1e-4
    )


@pytest.mark.parametrize("noise", [None, 0.6])
@pytest.mark.parametrize("truncation", [None, (1.0, 3.5)])
def test_draws_follow_the_recorded_values(noise, truncation):
    options = {"noise": noise, "truncation": truncation}
    density = pmf.FieldDensity.dist(FIELD, GRIDS["tails"], size=1000, **options)
    draws = pm.draw(density, random_seed=0, mode=PYTHON_MODE)
    single = pmf.FieldDensity.dist(FIELD, GRIDS["tails"], **options)
    assert (
        stats.kstest(draws, lambda y: np.exp(evaluate(pm.logcdf(single, y)))).pvalue
        > 0.01
    )


@pytest.mark.parametrize("kind", ["noise", "base"])
def test_gradients_are_correct_with_infinite_interval_ends(kind):
    v, rows = pt.vector(shape=(9,)), pmf.Intervals([-np.inf, 1, 2.0], [1.5, 1, np.inf])
    option = {"noise": v[8]} if kind == "noise" else {"base": pm.Normal.dist(v[8], 2)}
    with pm.Model() as model:
        pmf.FieldDensity(
            "y",
            v[:8],
            GRIDS["equal"],
            truncation=([-np.inf, 0.5, 1], None),
            observed=rows,
            **option,
        )
    logp, point = model.logp(), np.r_[FIELD, 0.7]
    expected = compute_jacobian(compile_function([v], logp), point)
    assert compile_function([v], pt.grad(logp, v))(point) == pytest.approx(
        expected, abs=1e-5
    )


def test_counts_with_an_exposure():
    grid, counts = GRIDS["tails"], np.array([3, 0, 9, 7, 2, 0, 1, 4])
    exposure = np.array([1, 0, 2, 2, 1, 0.5, 1, 3])
    rates = np.exp(-FIELD) * grid.widths / (np.exp(-FIELD) @ grid.widths) * exposure
    for total, means in (20, 20 * rates), (None, 26 * rates / rates.sum()):
        with pm.Model() as model:
            pmf.FieldCounts(
                "n", FIELD, grid, total=total, exposure=exposure, observed=counts
            )
        assert evaluate(model.logp()) == pytest.approx(
            stats.poisson.logpmf(counts, means).sum()
        )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"noise": [1, -1, 0]}, "1 of 3 noise values are negative"),
        ({"noise": [1, np.nan, 0]}, "1 of 3 noise values are NaN"),
        ({"noise": [1, 1]}, "2 noise values for 3"),
        ({"noise": 0.1, "observed": [1, 9.0]}, "1 of 2 observed values lie outside"),
        ({"noise": 0.1, "base": pm.Normal.dist()}, "cannot be combined"),
        ({"truncation": (2.5, None)}, "2 of 3 observed values lie outside their"),
        ({"truncation": (2, 1)}, "lower < upper"),
        ({"truncation": 1}, "must be a pair"),
        ({"truncation": (0, 4), "grid": GRIDS["periodic"]}, "cannot be truncated"),
        ({"base": pm.Normal.dist(), "grid": GRIDS["tails"]}, "two bounds"),
        ({"observed": pmf.Intervals([1, 3], [2, 2])}, "1 of 2 intervals have lower >"),
        ({"observed": pmf.Intervals([1, np.nan], 2)}, "1 of 2 intervals have a NaN"),
        ({"observed": pmf.Intervals([1, 6], [2, 7])}, "1 of 2 observed values lie out"),
    ],
)
def test_bad_input(arguments, message):
    defaults = {"phi": FIELD, "grid": GRIDS["equal"], "observed": [1, 2, 3.0]}
    with pm.Model(), pytest.raises(ValueError, match=message):
        pmf.FieldDensity("y", **defaults | arguments)
