import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import xarray as xr
from dense_reference import (
    PYTHON_MODE,
    SAMPLE_OPTIONS,
    compile_function,
    compute_mcse_errors,
    evaluate,
)
from pytensor.gradient import NullTypeGradError

import pmfield as pmf

GRID = pmf.Grid(0, 1, 24)
X = np.random.default_rng(0).beta(2, 5, 200)


@pytest.mark.parametrize("order", [1, 2, 3])
@pytest.mark.parametrize("periodic", [False, True])
@pytest.mark.parametrize("cells", [24, 301])
def test_the_backend_evidence_and_its_slope(order, periodic, cells):
    grid, ell = pmf.Grid(1e6, 1e6 + 40, cells, periodic), pt.scalar()
    x = 1e6 + 40 * X
    logp = pm.logp(pmf.MarginalField.dist(ell=ell, order=order, grid=grid), x)
    compute_logp_and_slope = compile_function([ell], [logp, ell * pt.grad(logp, ell)])

    def compute_evidence(ell):
        return pmf.saddle(grid.counts(x), grid, ell, order).log_evidence()

    for point in 40 * np.array([1e-4, 3e-3, 0.1, 2, 1e3]):
        slope = (
            compute_evidence(point * np.exp(1e-4))
            - compute_evidence(point / np.exp(1e-4))
        ) / 2e-4
        assert compute_logp_and_slope(point)[0] == pytest.approx(
            compute_evidence(point), abs=1e-6
        )
        assert compute_logp_and_slope(point)[1] == pytest.approx(
            slope, rel=1e-4, abs=1e-4
        )


def test_a_second_derivative_raises():
    ell = pt.scalar()
    logp = pm.logp(pmf.MarginalField.dist(ell=ell, grid=GRID), X)
    with pytest.raises(NullTypeGradError):
        pt.grad(pt.grad(logp, ell), ell)


def test_a_point_off_the_grid_has_no_density():
    assert (
        evaluate(pm.logp(pmf.MarginalField.dist(0.2, grid=GRID), [0.5, 1.5])) == -np.inf
    )


def test_forward_draws_have_the_marginal_distribution():
    """Two points share a cell with probability E[sum of the squared masses]."""
    grid = pmf.Grid(5, 9, 4)
    pairs = pmf.MarginalField.dist(0.5, grid=grid, shape=(4000, 2))
    cells = np.floor(pm.draw(pairs, random_seed=0, mode=PYTHON_MODE))
    masses = pmf.prior_draws(grid, 0.5, size=20000, random_state=0)
    expected = (masses**2).sum(axis=1).mean()
    assert np.mean(cells[:, 0] == cells[:, 1]) == pytest.approx(expected, abs=0.03)


def test_sampled_ells_and_drawn_fields_match_the_scan():
    with pm.Model():
        ell = pmf.SmoothnessScale("ell", grid=GRID)
        pmf.MarginalField("x", ell=ell, order=2, grid=GRID, observed=X)
        idata = pm.sample(**SAMPLE_OPTIONS)
        phi = pmf.MarginalField.draw_field(idata, "x", random_state=0)
        pm.compute_log_likelihood(idata, progressbar=False)
    scan = pmf.scan(GRID.counts(X), GRID, order=2)
    log_ell = np.log(idata.posterior["ell"])
    assert compute_mcse_errors(log_ell, scan.weights @ np.log(scan.ells)) < 4
    assert phi.dims == ("chain", "draw", "cell")
    assert (
        np.abs(np.exp(-phi).mean(("chain", "draw")) - scan.mean_density()).mean() < 0.01
    )
    assert idata.log_likelihood["x"].shape == log_ell.shape


def test_each_field_of_a_batch_goes_with_its_own_draw():
    data = np.array([X, 1 - X])
    with pm.Model(coords={"side": ["left", "right"], "point": range(200)}) as model:
        ell = pt.exp(pm.Normal("log_ell"))
        pmf.MarginalField(
            "x", ell=ell, grid=GRID, observed=data, dims=("side", "point")
        )
    expected_logps = [
        pmf.saddle(GRID.counts(x), GRID, 1.0).log_evidence() for x in data
    ]
    assert compile_function(model.value_vars, model.logp(sum=False)[1])(
        0.0
    ) == pytest.approx(expected_logps)
    posterior = xr.Dataset({"log_ell": (("chain", "draw"), [[-4.0, 20.0, -4.0]])})
    idata = xr.DataTree.from_dict({"posterior": posterior})
    phi = pmf.MarginalField.draw_field(idata, "x", model, random_state=0)[0]
    assert abs(phi[1]).max() < 0.01
    assert phi[0].sel(side="left").idxmin() < 0.5 < phi[2].sel(side="right").idxmin()
    with pytest.raises(ValueError, match="no observed MarginalField named 'y'"):
        pmf.MarginalField.draw_field(idata, "y", model)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"observed": [0.1, np.nan]}, "1 of 2 observed values are NaN"),
        ({"observed": [0.1, 2, 3]}, "2 of 3 observed values lie outside"),
        ({"observed": []}, "must have a sample"),
        ({"observed": X[:, None]}, "must have a sample"),
        ({"ell": -1}, "not positive"),
        ({"order": 0}, "order must be"),
    ],
)
def test_bad_input(arguments, message):
    with pm.Model(), pytest.raises(ValueError, match=message):
        pmf.MarginalField("x", **{"ell": 0.2, "grid": GRID, "observed": X} | arguments)
