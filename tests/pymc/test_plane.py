"""Fields on a pair of grids, against dense NumPy versions and against NUTS."""

import matplotlib.pyplot as plt
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from dense_reference import evaluate
from scipy import optimize, special, stats

import pmfield as pmf
from pmfield.lattice.plane import PlanePosterior, as_plane
from pmfield.pymc import guide_data

OPEN, PERIODIC = pmf.Grid(0, 2, 5), pmf.Grid(-1, 2, 4, periodic=True)
UNEVEN = pmf.Grid.for_data(np.linspace(0.05, 0.95, 9) ** 2, (0, 1), resolution=0.25)
GRIDS = OPEN, PERIODIC
COUNTS = np.random.default_rng(0).poisson(6, (5, 4))


def build_precision(ells, order):
    """The prior's precision on the flattened field, from the Laplacian's power."""

    def second_difference(grid):
        slopes = np.diff(np.eye(grid.cells), axis=0, append=np.eye(grid.cells)[:1])
        slopes = slopes if grid.periodic else slopes[:-1]
        return slopes.T @ slopes / grid.width**2

    laplacian = ells[0] ** 2 * np.kron(second_difference(OPEN), np.eye(4))
    laplacian += ells[1] ** 2 * np.kron(np.eye(5), second_difference(PERIODIC))
    return (
        np.linalg.matrix_power(laplacian, order)
        * OPEN.width
        * PERIODIC.width
        / np.prod(ells)
    )


def compute_dense_log_prior(phi, ells, order):
    matrix = build_precision(ells, order)
    logdet = np.log(np.linalg.eigvalsh(matrix)[1:] / (2 * np.pi)).sum()
    return (logdet - phi.ravel() @ matrix @ phi.ravel()) / 2


@pytest.mark.parametrize("order", [2, 3])
def test_the_prior_is_the_dense_gaussian(order):
    phi = np.random.default_rng(1).normal(size=(5, 4))
    # One scale is shared between the axes in proportion to their lengths.
    for ell, ells in (((0.3, 0.5), (0.3, 0.5)), (0.4, 0.4 * np.array([2, 3]) / 6**0.5)):
        logp = pm.logp(pmf.FieldPrior.dist(ell, order, grid=GRIDS), phi)
        assert evaluate(logp) == pytest.approx(
            compute_dense_log_prior(phi, ells, order)
        )


def test_prior_draws_are_normalised_and_have_that_covariance():
    field = pmf.FieldPrior.dist((0.3, 0.5), grid=GRIDS)
    draws = pm.draw(field, 3000, 0, mode="FAST_COMPILE").reshape(-1, 20)
    assert np.allclose(np.exp(-draws).mean(axis=1), 1)
    energies = np.einsum("si,ij,sj->s", draws, build_precision((0.3, 0.5), 2), draws)
    assert stats.kstest(energies, stats.chi2(19).cdf).pvalue > 0.001


@pytest.mark.parametrize(
    ("grids", "interpolate"),
    [(GRIDS, True), ((UNEVEN, PERIODIC), True), (GRIDS, False)],
)
def test_the_density_has_area_one_and_its_draws_follow_it(grids, interpolate):
    phi = np.random.default_rng(2).normal(size=(grids[0].cells, 4))
    distribution = pmf.FieldDensity.dist(
        phi, grids, interpolate=interpolate, size=20_000
    )
    axes = [
        pmf.Grid(g.lower, g.upper, n) for g, n in zip(grids, (2000, 80), strict=True)
    ]
    mesh = np.stack(np.meshgrid(*(axis.centers for axis in axes), indexing="ij"), -1)
    masses = (
        np.exp(evaluate(pm.logp(distribution, mesh))) * axes[0].width * axes[1].width
    )
    assert masses.sum() == pytest.approx(1, abs=1e-3)
    edges = [axis.edges[:: axis.cells // 20] for axis in axes]
    observed = np.histogram2d(
        *pm.draw(distribution, random_seed=0, mode="FAST_COMPILE").T, edges
    )[0]
    expected = masses.reshape(20, 100, 20, 4).sum(axis=(1, 3)) / masses.sum() * 20_000
    assert stats.chisquare(observed.ravel(), expected.ravel()).pvalue > 0.001
    assert evaluate(pm.logp(distribution, [[-0.1, 0.0]])) == -np.inf


def test_counts_are_poisson_with_the_exposed_masses():
    phi, exposure = np.random.default_rng(3).random((2, 5, 4))
    distribution = pmf.FieldCounts.dist(phi, GRIDS, total=90, exposure=exposure)
    means = 90 * exposure * special.softmax(-phi)
    assert evaluate(pm.logp(distribution, COUNTS)) == pytest.approx(
        stats.poisson.logpmf(COUNTS, means)
    )


def test_the_saddle_and_its_evidence_are_those_of_the_dense_action():
    plane, ells = as_plane(GRIDS), 0.1 * np.array([2, 3])
    posterior = PlanePosterior(
        plane, 2, COUNTS.ravel(), np.zeros(20), plane.build_basis(19)
    )
    saddle, matrix = posterior.find_saddle(np.log(0.1)), build_precision(ells, 2)

    def compute_action(phi):
        return phi @ matrix @ phi / 2 - COUNTS.ravel() @ special.log_softmax(-phi)

    optimum = optimize.minimize(compute_action, np.zeros(20), tol=1e-8)
    masses = special.softmax(-optimum.x)
    hessian = matrix + COUNTS.sum() * (np.diag(masses) - np.outer(masses, masses))
    occam = (
        np.log(np.linalg.eigvalsh(hessian)[1:] / np.linalg.eigvalsh(matrix)[1:]).sum()
        / 2
    )
    assert saddle.masses == pytest.approx(masses, 1e-4)
    assert saddle.log_evidence == pytest.approx(-optimum.fun - occam, abs=1e-4)


def test_the_coordinates_are_an_exact_change_of_variables():
    with pm.Model() as model:
        ell = pmf.SmoothnessScale("ell", grid=GRIDS, shape=2)
        phi = pmf.FieldPrior("phi", ell, 3, grid=GRIDS)
        pmf.FieldCounts("y", phi, GRIDS, observed=COUNTS)
    transform, z = model.rvs_to_transforms[phi], pt.vector()
    inputs = *phi.owner.inputs[:-1], pt.constant([0.2, 0.9])
    field = transform.backward(z, *inputs)
    outputs = (
        field - field.mean(),
        transform.log_jac_det(z, *inputs),
        transform.forward(field, *inputs),
    )
    compiled = pytensor.function(
        [z], outputs, mode="FAST_COMPILE", on_unused_input="ignore"
    )
    point = np.random.default_rng(0).normal(size=19)
    jacobian = optimize.approx_fprime(point, lambda z: compiled(z)[0].ravel(), 1e-4)
    _, log_det, recovered = compiled(point)
    assert log_det == pytest.approx(np.log(np.linalg.svd(jacobian)[1]).sum(), abs=1e-4)
    assert recovered == pytest.approx(point)


def test_a_cox_process_samples_and_can_share_a_model_with_a_1d_field():
    rng, grids = np.random.default_rng(0), (pmf.Grid(0, 1, 10), pmf.Grid(0, 5, 8))
    covariate, exposure = rng.normal(size=(10, 8)), rng.uniform(0.2, 1, (10, 8))
    smooth = np.sin(5 * grids[0].centers)[:, None] + 0 * covariate
    counts = rng.poisson(3000 * exposure * special.softmax(0.5 * covariate - smooth))
    with pm.Model(coords={"i": range(10), "j": range(8)}) as model:
        ell = pmf.SmoothnessScale("ell", grid=grids)
        phi = pmf.FieldPrior("phi", ell=ell, grid=grids, dims=("i", "j"))
        field = phi - pm.Normal("slope") * covariate
        total = pm.LogNormal("total", 7, 2)
        pmf.FieldCounts(
            "y", field, grids, total=total, exposure=exposure, observed=counts
        )
        idata = pm.sample(
            400, tune=400, chains=2, cores=1, random_seed=0, progressbar=False
        )
        line = pmf.FieldPrior("line", 0.3, grid=grids[0])
        pmf.FieldDensity("x", line, grids[0], observed=rng.random(30))
    assert idata.sample_stats["diverging"].sum() == 0
    for name, expected in (("slope", 0.5), ("total", 3000)):
        assert (
            idata.posterior[name].quantile(0.001)
            < expected
            < idata.posterior[name].quantile(0.999)
        )
    assert (
        np.corrcoef(
            idata.posterior["phi"].mean(("chain", "draw")).values.ravel(),
            smooth.ravel(),
        )[0, 1]
        > 0.95
    )
    assert set(guide_data(model)) == {"ell_guide__", "phi_guide__", "line_guide__"}


def test_the_saddle_agrees_with_nuts_on_16_by_16_cells():
    points = np.random.default_rng(0).beta([2, 1], [3, 2], (1000, 2))
    report = pmf.compare_with_nuts(points, (pmf.Grid(0, 1, 16),) * 2, draws=1000)
    diagnostics = report.chain.diagnostics
    assert diagnostics.rhat < 1.02
    assert diagnostics.divergences <= 0.002 * diagnostics.draws
    assert report.verdict == "agrees"
    assert "Q_cl" in repr(report)
    plt.close(report.plot())


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: pmf.FieldPrior("f", 1, order=1, grid=GRIDS), "order must be 2 or 3"),
        (lambda: pmf.FieldPrior("f", [1, 2, 3], grid=GRIDS), "one for each axis"),
        (lambda: pmf.FieldPrior("f", -1, grid=GRIDS), "not positive"),
        (
            lambda: pmf.FieldPrior("f", 1, grid=GRIDS, shape=(3, 5, 4)),
            r"shape \(5, 4\)",
        ),
        (lambda: pmf.FieldPrior("f", 1, grid=GRIDS, size=3), "no batch"),
        (lambda: pmf.FieldPrior("f", 1, grid=(OPEN, OPEN, OPEN)), "a pair of them"),
        (
            lambda: pmf.FieldPrior(
                "f", 1, grid=(OPEN, pmf.Grid.for_data([1, 2, 4, 9]))
            ),
            "two bounds",
        ),
        (lambda: pmf.FieldDensity("x", COUNTS.T, GRIDS), r"shape \(5, 4\)"),
        (lambda: pmf.FieldDensity("x", COUNTS, GRIDS, noise=0.1), "noise cannot"),
        (
            lambda: pmf.FieldDensity("x", COUNTS, GRIDS, observed=[[1, 9], [3, 0]]),
            "1 of 2 points lie outside",
        ),
        (
            lambda: pmf.FieldDensity("x", COUNTS, GRIDS, observed=[[1, np.nan]]),
            "1 of 2 coordinates are NaN",
        ),
        (
            lambda: pmf.FieldCounts("y", COUNTS, GRIDS, observed=COUNTS + 0.5),
            "20 of 20 counts are not whole",
        ),
        (
            lambda: pmf.FieldCounts("y", COUNTS, GRIDS, exposure=0, observed=COUNTS),
            "no exposure",
        ),
        (
            lambda: pmf.compare_with_nuts([[0.5, 0.5]], (pmf.Grid(0, 1, 40),) * 2),
            "up to 1024 cells",
        ),
    ],
)
def test_bad_input(build, message):
    with pm.Model(), pytest.raises(ValueError, match=message):
        build()
