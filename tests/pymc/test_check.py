"""The parts of `Fit.check` that need no sampling.

Importing the sampler compiles kernels, so the tests do that, and not their collection.
"""

from dataclasses import replace

import numpy as np
import pytest

import pmfield as pmf
from pmfield.diagnostics.agreement import Agreement, Diagnostics
from pmfield.diagnostics.calibration import CalibrationEffect
from pmfield.inference.averaging import ModelAverage
from pmfield.inference.calibration import UNCALIBRATED, Calibration

SAMPLE = np.random.default_rng(0).gamma(3, size=300)


@pytest.fixture(scope="module")
def fit():
    return pmf.fit(SAMPLE)


def test_the_effect_of_a_calibration_on_known_weights_and_bands():
    effect = CalibrationEffect.from_posteriors(
        ModelAverage(np.array([1, 4]), np.array([0.75, 0.25])),
        ModelAverage(np.array([0, 1, 4]), np.array([0.2, 0.4, 0.4])),
        band=np.array([[0, 0, 0, 0], [1, 2, 1, 0]]),
        calibrated_band=np.array([[0, -1, 0, 0], [9, 2, 7, 5]]),
        masses=np.array([0.1, 0.6, 0.2, 0.1]),
    )
    assert (effect.total_variation, effect.width_ratio) == pytest.approx((0.35, 1.5))


@pytest.mark.parametrize("noise", [None, 0.3])
@pytest.mark.parametrize("sd_inflation", [1.0, 1.5])
def test_inflation_widens_the_band_and_leaves_the_weights(noise, sd_inflation):
    from pmfield.diagnostics import check

    posterior = pmf.fit(SAMPLE, noise=noise, order=2, ell=2.0).contents.posterior
    posterior = replace(posterior, calibration=Calibration(sd_inflation=sd_inflation))
    effect = check.measure_calibration(posterior, np.random.default_rng(0))
    assert effect.total_variation == 0
    assert effect.width_ratio == pytest.approx(sd_inflation, rel=0.05)


def test_check_reports_the_calibration_beside_the_verdict(fit, monkeypatch):
    from pmfield.diagnostics import check

    agreement = Agreement(Diagnostics(1.0, 900, 900, 0, 4000), {})
    monkeypatch.setattr(check, "_judge_approximation", lambda *arguments: agreement)
    result, posterior = fit.check(), fit.contents.posterior

    weights = np.zeros((2, len(posterior.components)))
    weights[0, posterior.average.indices] = posterior.average.weights
    calibrated = posterior.calibrated_average
    weights[1, calibrated.indices] = calibrated.weights
    total_variation = 1 - weights.min(axis=0).sum()
    assert result.calibration.total_variation == pytest.approx(total_variation)
    assert total_variation > 0.01

    # Exact draws, at the data, are an independent measurement of the two widths.
    cells, rng = posterior.grid.locate(SAMPLE), np.random.default_rng(0)
    widths = [
        np.ptp(
            np.quantile(source.draw(1000, rng).density, [0.05, 0.95], axis=0), axis=0
        )
        for source in (posterior, replace(posterior, calibration=UNCALIBRATED))
    ]
    width_ratio = np.median(widths[0][cells] / widths[1][cells])
    assert result.calibration.width_ratio == pytest.approx(width_ratio, rel=0.08)
    assert f"{result.calibration.width_ratio:.2f} times as wide" in repr(result)
    assert f"{total_variation:.2f} in total variation" in repr(result)


def test_the_scan_of_noisy_data_is_finer_than_that_of_the_fit():
    from pmfield.diagnostics.fit_sampler import VarianceScan

    posterior = pmf.fit(SAMPLE, noise=0.3, order=2).contents.posterior
    best = max(posterior.components, key=lambda component: component.log_weight)
    scan = VarianceScan.from_model(posterior, best.model)
    nodes = [
        c.log_prior_variance for c in posterior.components if c.model is best.model
    ]
    assert np.diff(scan.log_variances).max() < np.diff(np.sort(nodes)).min() / 2
    nearest = np.abs(scan.log_variances - best.log_prior_variance).argmin()
    assert scan.components[nearest].log_weight == pytest.approx(
        best.log_weight, abs=0.1
    )


@pytest.mark.parametrize("noise", [None, 0.3])
@pytest.mark.parametrize("fix_base", [False, True])
def test_the_samplers_gradient_matches_finite_differences(noise, fix_base):
    from pmfield.diagnostics import fit_sampler
    from pmfield.kernels.pymc.model_posterior import evaluate_posterior

    posterior = pmf.fit(SAMPLE, noise=noise).contents.posterior
    with_base = [c for c in posterior.components if len(c.model.precision)]
    model = max(with_base, key=lambda component: component.log_weight).model
    scan = fit_sampler.VarianceScan.from_model(posterior, model)
    assert scan.is_free
    target = fit_sampler.build_model_posterior(posterior, scan, fix_base)
    size = len(target.base.root) + posterior.grid.cells
    point = np.random.default_rng(0).normal(size=size)
    differences = [
        evaluate_posterior(target, point + step)[0]
        - evaluate_posterior(target, point - step)[0]
        for step in 1e-5 * np.eye(size)
    ]
    gradient = evaluate_posterior(target, point)[1]
    np.testing.assert_allclose(gradient, np.divide(differences, 2e-5), atol=1e-4)
