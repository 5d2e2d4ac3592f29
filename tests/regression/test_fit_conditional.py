"""`fit_conditional`, as a user sees it."""

import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.figure import Figure
from scipy import integrate, stats

import pmfield as pmf
from comparisons.__main__ import main

T = np.random.default_rng(0).random(1500)
T_VALUES = np.array([0.1, 0.5, 0.9])
LEVELS = np.array([0.05, 0.5, 0.95])


def get_true_distribution(t):
    return stats.norm(2 * np.sin(5 * t), 0.3 + t)


@pytest.fixture(scope="module")
def y():
    return get_true_distribution(T).rvs(random_state=1)


@pytest.fixture(scope="module")
def model(y):
    return pmf.fit_conditional(y, T)


@pytest.mark.parametrize(
    ("dependence", "draw_sample"),
    [
        ("none", lambda rng: rng.gamma(3, size=T.size)),
        ("location", lambda rng: rng.logistic(3 * T)),
        ("spread", lambda rng: rng.normal(0, 1 + 2 * T)),
        ("location and spread", lambda rng: rng.normal(T**2, 1 + 2 * T)),
        ("shape", lambda rng: rng.normal(3 * (rng.random(T.size) < T), 0.5)),
    ],
)
def test_the_kind_of_dependence_is_identified(dependence, draw_sample):
    result = pmf.fit_conditional(draw_sample(np.random.default_rng(2)), T)
    assert result.dependence[dependence] > 0.5
    assert sum(result.dependence.values()) == pytest.approx(1)


def test_quantile_intervals_cover_the_truth(model):
    curves = model.quantile(LEVELS, T_VALUES)
    errors = (
        curves.mean - get_true_distribution(T_VALUES[:, None]).ppf(LEVELS)
    ) / curves.sd
    assert np.abs(errors).max() < 3
    assert curves.sd.max() < 0.2
    assert (np.diff(curves.draws, axis=-1) > 0).all()


def test_draws_are_joint_along_t(model):
    draws = model.summary("mean", [0.5, 0.505]).draws
    assert np.corrcoef(draws.T)[0, 1] > 0.99


def test_all_methods_describe_one_density(y, model):
    fit = model.at(0.3)
    x = np.linspace(-1, 5, 7)
    assert isinstance(fit, pmf.Fit)
    np.testing.assert_allclose(model.pdf(x, 0.3), fit.pdf(x), atol=1e-3)
    np.testing.assert_allclose(model.cdf(model.ppf(LEVELS, 0.3), 0.3), LEVELS)
    fine = np.linspace(-6, 10, 4001)
    assert integrate.trapezoid(model.pdf(fine, 0.3), fine) == pytest.approx(1, abs=1e-4)
    assert model.sf(x[:, None], [0.1, 0.2]).shape == (7, 2)
    assert model.ppf(q=0.5, t=0.3) == model.ppf(0.5, {"t": 0.3})
    assert model.mean(0.3) == pytest.approx(fit.mean(), abs=1e-3)
    assert np.isnan(model.cdf([0, np.nan, 0], [np.nan, 0.5, 0.5])).tolist() == [1, 1, 0]


def test_residuals_are_uniform_and_aligned_with_their_rows(y):
    values = np.ma.masked_array(y.round(), np.arange(y.size) == 3)
    residuals = pmf.fit_conditional(values, T).residuals()
    assert np.flatnonzero(np.isnan(residuals)).tolist() == [3]
    assert stats.kstest(residuals[4:], "uniform").pvalue > 0.05
    assert np.corrcoef(residuals[4:], get_true_distribution(T).cdf(y)[4:])[0, 1] > 0.8


@pytest.mark.parametrize("slope", [0, 5])
def test_the_band_widens_outside_the_range_of_t(slope):
    result = pmf.fit_conditional(np.random.default_rng(3).normal(slope * T), T)
    medians = result.quantile(0.5, [0.5, 1.2, 2.0, -1.0])
    assert medians.sd[1] > 3 * medians.sd[0]
    assert medians.sd[2:].min() > 3 * medians.sd[1]
    assert (
        np.abs(medians.mean - slope * np.array([0.5, 1.2, 2, -1])) < 3 * medians.sd
    ).all()
    assert np.isfinite(result.logpdf(0, [1e9, -1e300])).all()


def test_low_noise_and_high_frequency_curves_are_recovered():
    rng = np.random.default_rng(4)
    for curve, sd in ((np.exp, 1e-4), (lambda t: np.sin(80 * t), 0.3)):
        fit = pmf.fit_conditional(rng.normal(curve(T), sd), T).at(0.41)
        assert abs(fit.median() - curve(0.41)) < 0.6 * sd
        assert fit.std() == pytest.approx(sd, rel=0.15)


def test_an_exact_function_is_returned():
    assert pmf.fit_conditional(2 * T + 1, T).ppf(LEVELS, 0.5) == pytest.approx(2)


def test_a_bound_gives_a_finite_density_and_correct_moments():
    rng = np.random.default_rng(5)
    fit = pmf.fit_conditional(rng.lognormal(T), T, (0, None)).at(0.5)
    assert fit.pdf(0) < 0.05
    assert fit.moments()["mean"].interval(0.99) == pytest.approx((np.e, np.e), rel=0.2)
    values = rng.gamma(0.03, size=T.size)
    steep = pmf.fit_conditional(values, T, (0, None)).at(0.5)
    assert steep.std() < 3 * values.std()
    far = pmf.fit_conditional(rng.normal(1e9 + T), T, (0, None)).at(0.5)
    assert far.mean() - 1e9 == pytest.approx(0.5, abs=0.1)
    assert far.std() == pytest.approx(1, rel=0.1)


def test_the_mass_at_zero_varies_with_a_periodic_covariate(tmp_path):
    rng = np.random.default_rng(6)
    days = pd.date_range("2015", "2020")
    wet_probability = 0.5 + 0.3 * np.cos(2 * np.pi * np.arange(days.size) / 365.25)
    rain = rng.gamma(1.5, 4, days.size).round(1) * (
        rng.random(days.size) < wet_probability
    )
    result = pmf.fit_conditional(rain, days, (0, None), period="365.25D")
    dry_probability = result.cdf(0, ["2040-01-01", "2040-07-01"])
    np.testing.assert_allclose(dry_probability, [0.2, 0.8], atol=0.05)
    assert 0.01 < result.at(days[0]).probability(None, 0).sd < 0.04
    assert result.dependence["shape"] > 0.99
    result.save(tmp_path / "rain.nc")
    for copy in (pmf.load(tmp_path / "rain.nc"), pickle.loads(pickle.dumps(result))):
        assert copy.at(days[9]).band(2.0) == result.at(days[9]).band(2.0)
    assert result.to_datatree(days[:2]).posterior["t"].dtype.kind == "M"


def test_censored_lifetimes_give_correct_medians():
    rng = np.random.default_rng(7)
    scale = np.exp(2 - 2 * T)
    lifetimes, censoring_times = (
        scale * rng.weibull(1.5, T.size),
        rng.uniform(0, 8, T.size),
    )
    intervals = pmf.Intervals(
        np.minimum(lifetimes, censoring_times),
        np.where(lifetimes < censoring_times, lifetimes, np.inf),
    )
    medians = pmf.fit_conditional(intervals, T, (0, None)).quantile(0.5, T_VALUES)
    expected = np.exp(2 - 2 * T_VALUES) * np.log(2) ** (1 / 1.5)
    assert (np.abs(medians.mean - expected) < 3 * medians.sd).all()
    assert (medians.sd < 0.07 * expected).all()


def test_only_whole_rows_are_duplicates(y):
    rows = np.random.default_rng(8).integers(300, size=900)
    assert 180 < pmf.fit_conditional(y[rows], T[rows]).size < 300
    assert pmf.fit_conditional(y[rows], T[:900]).size == 900


@settings(max_examples=5, deadline=None)
@given(st.floats(-8, 8), st.floats(-1e4, 1e4), st.floats(-8, 8), st.floats(-1e4, 1e4))
def test_the_fit_is_equivariant_to_units(y, model, a, b, c, d):
    transformed = pmf.fit_conditional((y + b) * 10**a, (T + d) * 10**c)
    actual = transformed.ppf(LEVELS, (T_VALUES + d) * 10**c) / 10**a - b
    np.testing.assert_allclose(actual, model.ppf(LEVELS, T_VALUES), atol=1e-4)


def test_dates_and_durations_are_numbers_of_days(y, model):
    durations = pd.to_timedelta(T * 400, "D")
    start = pd.Timestamp("2021", tz="Asia/Tokyo")
    duration = pd.Timedelta(days=200)
    for t, t_value in (
        (durations, duration),
        (start + durations, (start + duration).tz_convert("UTC")),
    ):
        result = pmf.fit_conditional("y", "t", data=pd.DataFrame({"y": y, "t": t}))
        assert result.pdf(1, t_value) == pytest.approx(model.pdf(1, 0.5), rel=1e-5)
    with pytest.raises(ValueError, match="must be dates"):
        result.at(3.0)


@pytest.mark.parametrize(
    ("t", "options", "message"),
    [
        ([1, np.nan, 3, None, 5], {}, "2 of 5 covariate values are NaN or missing"),
        (
            pd.to_datetime(["2020", None, "2021", "2022", "2023"]),
            {},
            "1 of 5 covariate",
        ),
        ([1, 2, 3], {}, "3 values of 't' for 5 rows"),
        ([7] * 5, {}, "All 5 covariate values are equal"),
        ([1, 13, 25, 1, 1], {"period": 12}, "one point of the cycle"),
        (range(5), {"period": -1}, "period must be one positive length"),
        (range(5), {"period": "1D"}, "period must be a number"),
        (list("abcde"), {}, "Each of the 5 rows has a label of its own"),
        (range(5), {"bounds": (2, None)}, "1 of 5 values"),
    ],
)
def test_bad_input_raises(t, options, message):
    with pytest.raises(ValueError, match=message):
        pmf.fit_conditional([1.1, 2.3, 3.2, 4.7, 5.4], t, **options)


def test_plots_show_the_quantile_curves(model):
    ax = model.plot(Figure().subplots(), quantiles=[0.9], data=False, tlim=(0.2, 0.4))
    t, curve = ax.lines[0].get_data()
    np.testing.assert_allclose(curve, model.ppf(0.9, t))
    ax = model.plot_slices([0.25, 0.75], Figure().subplots())
    assert [text.get_text() for text in ax.get_yticklabels()] == ["0.25", "0.75"]


def test_the_study_runs(tmp_path):
    assert (
        main(["conditional", "--quick", "--workers", "1", "--output", str(tmp_path)])
        == 0
    )


def test_whole_days_of_a_covariate_stay_whole_across_daylight_saving():
    dates = pd.date_range("2021-03-01", periods=60, tz="Europe/Paris")
    model = pmf.fit_conditional(T[:60], dates)
    (covariate,) = model.contents.covariates.items
    np.testing.assert_allclose(np.diff(covariate.encode(dates)), 1)
    assert list(covariate.to_labels(dates)) == list(dates)


def test_quantiles_beside_a_pole_are_finite():
    values = np.random.default_rng(0).gamma(0.03, size=T.size)
    model = pmf.fit_conditional(values, T, (0, None))
    quantiles = model.ppf([1e-12, 1e-4, 0.5, 1 - 1e-9], 0.5)
    assert np.isfinite(quantiles).all()
    assert (np.diff(quantiles) >= 0).all()


def test_reaching_the_round_limit_warns(y, monkeypatch):
    monkeypatch.setattr("pmfield.regression.engine.shared.SAMPLE_SIZE", 100)
    monkeypatch.setattr("pmfield.regression.engine.shared._MAX_FINAL_ROUNDS", 1)
    with pytest.warns(RuntimeWarning, match="Fisher scoring did not converge"):
        pmf.fit_conditional(y, T)
