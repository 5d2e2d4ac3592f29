import arviz as az
import numpy as np
import pymc as pm
import pytest
from dense_reference import evaluate, normalise

import pmfield as pmf

GRID, RNG = pmf.Grid(0, 4, 8), np.random.default_rng(0)
PHI, OWN = (
    normalise(RNG.normal(size=(2, 5, 8))),
    normalise(RNG.normal(size=(2, 5, 3, 8))),
)
TRACE = az.from_dict({"posterior": {"phi": PHI, "own": OWN, "b": np.full((2, 5), 0.5)}})
X, GROUP = RNG.uniform(0, 4, 30), np.arange(30) % 3
POINTS = np.linspace(0.01, 3.99, 23)


@pytest.fixture(scope="module")
def model():
    with pm.Model() as model:
        phi = pmf.FieldPrior("phi", 1.0, grid=GRID)
        own = pmf.FieldPrior("own", 1.0, grid=GRID, size=3)
        plain = pmf.FieldDensity.dist(phi, GRID)
        pmf.FieldDensity(
            "noisy", phi, GRID, noise=0.2, truncation=(-1, None), observed=X
        )
        pm.Censored("censored", plain, None, 3, observed=np.minimum(X, 3))
        pm.Truncated("truncated", plain, None, 4.5, observed=X)
        pm.Mixture("mixed", [0.5, 0.5], [plain, pm.Normal.dist()], observed=X)
        pmf.FieldDensity("grouped", phi + own[GROUP], GRID, observed=X)
        pmf.FieldCounts("counted", phi, GRID, observed=GRID.counts(X))
        base = pm.Exponential.dist(pm.HalfNormal("b") * (1 + GROUP))
        pmf.FieldDensity("tilted", phi, GRID, base=base, standardize=False, observed=X)
        loc = model["b"] * GROUP
        pmf.FieldDensity("regressed", phi, GRID, loc=loc, scale=2, observed=X)
    return model


def compute_pdfs(fields, **options):
    density = pmf.FieldDensity.dist(fields.reshape(10, 1, 8), GRID, **options)
    return np.exp(evaluate(pm.logp(density, POINTS)))


@pytest.mark.parametrize("name", ["phi", "noisy", "censored", "truncated", "mixed"])
def test_the_draws_are_those_of_the_chain(model, name):
    fit = pmf.from_posterior(TRACE, name, model)
    assert fit.summary(lambda d: d.pdf(POINTS)).draws == pytest.approx(
        compute_pdfs(PHI)
    )
    assert fit.pdf(POINTS) == pytest.approx(compute_pdfs(PHI).mean(axis=0), rel=1e-3)
    assert fit.size == (0 if name in ("phi", "mixed") else 30)
    fit.plot()


def test_index_selects_one_density_of_a_batch(model):
    expected = compute_pdfs(PHI + OWN[:, :, 1])
    by_point = pmf.from_posterior(TRACE, "grouped", model, index=4)
    by_field = pmf.from_posterior(TRACE, model["phi"] + model["own"], model, index=1)
    for fit in by_point, by_field:
        assert fit.summary(lambda d: d.pdf(POINTS)).draws == pytest.approx(expected)
    assert by_point.size == 10


def test_counts_and_a_tilted_base(model):
    counted = pmf.from_posterior(TRACE, "counted", model)
    assert counted.summary(lambda d: d.pdf(POINTS)).draws == pytest.approx(
        compute_pdfs(PHI, interpolate=False)
    )
    tilted = pmf.from_posterior(TRACE, "tilted", model, index=1)
    expected = compute_pdfs(PHI, base=pm.Exponential.dist(1.0))
    assert tilted.support() == (0, np.inf)
    assert tilted.summary(lambda d: d.pdf(POINTS)).draws == pytest.approx(
        expected, rel=0.03
    )


def test_loc_and_scale_of_one_row(model):
    fit = pmf.from_posterior(TRACE, "regressed", model, index=2)
    assert (fit.mean(), fit.std(), fit.size) == pytest.approx((1, 2, 10), rel=3e-3)
    expected = compute_pdfs(PHI, loc=1, scale=2).mean(axis=0)
    assert fit.pdf(POINTS) == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize(
    "idata",
    [
        az.from_dict({"prior": {"phi": PHI}}),
        az.extract(TRACE),
        az.extract(TRACE, var_names="phi"),
        TRACE["posterior"],
    ],
)
def test_other_containers_of_draws(model, idata):
    fit = pmf.from_posterior(idata, "phi", model)
    assert fit.pdf(POINTS) == pytest.approx(compute_pdfs(PHI).mean(axis=0), rel=1e-3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"name": "absent"}, "no variable named"),
        ({"name": "b"}, "not a density or a field"),
        ({"name": "grouped"}, "30 entries of grouped have different densities"),
        ({"name": "grouped", "index": 30}, "does not fit"),
        ({"name": "own"}, "Choose one by index"),
        ({"idata": az.from_dict({"posterior": {"own": OWN}})}, "lacks 1 variables"),
        ({"idata": PHI}, "must be a DataTree"),
    ],
)
def test_bad_input(model, arguments, message):
    with pytest.raises(ValueError, match=message):
        pmf.from_posterior(
            **{"idata": TRACE, "name": "phi", "model": model} | arguments
        )
