"""A regression's heaviest model in PyMC, and its check by NUTS."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytest
from scipy import stats

import pmfield as pmf
from pmfield.regression.engine import check, pymc_model

SIZE = 150
RNG = np.random.default_rng(0)
X, LEVELS = RNG.random(SIZE), np.arange(SIZE) % 50
Y = RNG.gumbel(2 * X)
TIMES, IS_ZERO = np.exp(Y / 2), RNG.random(SIZE) < 0.2 + 0.4 * X
TABLE = pd.DataFrame({"x": X, "site": LEVELS.astype(str)})
CASES = {
    "bimodal": lambda: pmf.fit_conditional(Y / 3 + 5 * IS_ZERO, X),
    "rounded and weighted": lambda: pmf.fit_conditional(
        Y.round(), X, weights=1 + LEVELS % 3
    ),
    "duplicates": lambda: pmf.fit_conditional(Y.round(1), X, ties="duplicates"),
    "censored and truncated": lambda: pmf.fit_conditional(
        TIMES.clip(max=4),
        X,
        (0, None),
        events=TIMES < 4,
        truncation=(TIMES.clip(max=4) * LEVELS / 100, None),
    ),
    "two bounds": lambda: pmf.fit_conditional(stats.gumbel_r.cdf(Y), X, (0, 1)),
    "noisy": lambda: pmf.fit_conditional(Y, X, noise=0.3 * (LEVELS % 2)),
    "point mass": lambda: pmf.fit_conditional(TIMES * ~IS_ZERO, X, (0, None)),
    "large factor": lambda: pmf.fit_conditional(Y + 3 * np.sin(LEVELS), TABLE),
    "groups": lambda: pmf.fit_groups(Y, X > 0.5),
}


@pytest.fixture
def skip_compilation():
    with pytensor.config.change_flags(mode="FAST_COMPILE"):
        yield


def compute_engine_log_likelihoods(contents):
    """Add up the stages: the base law, the field's gain, and the point masses."""
    heaviest = pymc_model.get_heaviest_model(contents)
    rows, stages = pymc_model.restore_stages(contents, heaviest)
    smooth, observed = heaviest.smooth, stages.observe(rows)
    base = stages.prepare_base(smooth.axis, smooth.contamination, rows)
    logs = base.score(smooth.base.compute(rows.x))[0] + observed.log_widths
    if smooth.field:
        predictors = smooth.field.compute(rows.x)
        field = stages.prepare_field(replace(smooth, field=None), len(predictors), rows)
        logs = logs + field.score(predictors)[0]
    if atoms := heaviest.point_masses:
        categories = stages.prepare_categories(atoms.basis, smooth, rows)
        atom_logs = categories.score(atoms.predictors.compute(rows.x))[0]
        logs = np.where(observed.is_smooth, logs, atom_logs)
    return observed.weights * logs


@pytest.mark.parametrize("case", CASES)
def test_log_likelihood_of_a_loaded_result_is_the_engines(
    case, tmp_path, skip_compilation
):
    result = CASES[case]()
    result.save(tmp_path / "result.nc")
    model = pmf.load(tmp_path / "result.nc").to_pymc()
    # The whitened coefficients are 0 at the fit's estimate.
    point = model.initial_point()
    np.testing.assert_allclose(np.concatenate(list(point.values())), 0, atol=1e-6)
    (logs,) = model.compile_logp(model["y"], sum=False)(point)
    # The engine's field stage omits the blur, which is 2% of the noise's variance.
    tolerance = 1e-2 if case == "noisy" else 1e-4
    expected = compute_engine_log_likelihoods(result.contents)
    np.testing.assert_allclose(logs, expected, atol=tolerance)


def test_whitening_is_invertible_and_has_its_jacobian(skip_compilation):
    model = CASES["large factor"]().to_pymc()
    transform = model.rvs_to_transforms[model["base_coefficients"]]
    identity = np.eye(transform.mode.size)
    assert len(transform.root) < len(identity)
    values = transform.backward(identity).eval()
    np.testing.assert_allclose(transform.forward(values).eval(), identity, atol=1e-8)
    expected = np.linalg.slogdet(values - transform.mode).logabsdet
    assert transform.log_jac_det(identity[0]).sum().eval() == pytest.approx(expected)


def test_predictive_draws_follow_the_fit(skip_compilation):
    result = CASES["point mass"]()
    parts = pymc_model.get_heaviest_model(result.contents).parts
    values = {f"{name}_coefficients": part.coefficients for name, part in parts.items()}
    draws = pm.draw(pm.do(result.to_pymc(), values)["y"], 20, random_seed=0)
    for y in (0.0, 1.0, 3.0):
        assert np.mean(draws <= y) == pytest.approx(result.cdf(y, X).mean(), abs=0.03)


def test_other_values_of_y_are_rejected(skip_compilation):
    model = CASES["groups"]().to_pymc()
    with pytest.raises(AssertionError, match="only at the fitted rows"):
        pm.observe(model, {"y": Y + 1}).point_logps()


@pytest.mark.parametrize("y", [1.0 * IS_ZERO, np.digitize(Y, [0.5, 1.5, 2.5])])
def test_a_categorical_response_has_the_probabilities_of_the_fit(y, skip_compilation):
    result = pmf.fit_conditional(y, X)
    model = result.to_pymc()
    (logs,) = model.compile_logp(model["y"], sum=False)(model.initial_point())
    expected = result.cdf(y, X) - result.cdf(y - 0.5, X)
    np.testing.assert_allclose(np.exp(logs), expected, rtol=1e-8)


def test_too_few_smooth_values_are_rejected():
    with pytest.raises(ValueError, match="too few distinct values"):
        pmf.fit_conditional(np.r_[np.zeros(SIZE - 3), RNG.random(3)], X).to_pymc()


def test_too_many_rows_are_rejected(monkeypatch):
    monkeypatch.setattr(pymc_model, "SAMPLE_SIZE", 100)
    with pytest.raises(ValueError, match=r"at most 100 rows.*holds 150"):
        CASES["groups"]().check()


def test_check_accepts_a_plain_fit_and_rejects_a_narrow_band(monkeypatch):
    judge_model, calls = check.judge_model, []
    monkeypatch.setattr(
        check, "judge_model", lambda *args: calls.append(args) or judge_model(*args)
    )
    y = np.random.default_rng(1).normal(3 * X)
    agreement = pmf.fit_conditional(y, X, exclude=["scale", "shape"]).check()
    assert agreement.verdict == "agrees", agreement

    heaviest, *arguments = calls[0]
    base = replace(heaviest.smooth.base, root=heaviest.smooth.base.root / 2)
    narrow = heaviest._replace(smooth=replace(heaviest.smooth, base=base))
    agreement = judge_model(narrow, *arguments)
    assert agreement.verdict == "differs"
    assert not agreement.differences["band"].acceptable
