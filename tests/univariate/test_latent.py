"""Fits of populations whose values are seen only through likelihoods."""

import pickle

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy import special, stats

import pmfield as pmf
from pmfield.data.latent_rows import LatentRows
from pmfield.results.row_summaries import summarize_rows

LEVELS = [0.1, 0.5, 0.9]


def covers(estimate, truth, prob=0.99):
    lower, upper = estimate.interval(prob)
    return bool(np.all((lower < truth) & (truth < upper)))


@pytest.fixture(scope="module")
def sparse():
    rng = np.random.default_rng(0)
    values = rng.normal(0, 3, 1500) * (rng.random(1500) < 0.25)
    estimates = pd.Series(rng.normal(values), [f"gene {k}" for k in range(1500)])
    return values, estimates, pmf.fit(pmf.Likelihoods.from_normal(estimates, 1))


@pytest.fixture(scope="module")
def detections():
    """A normal population, of which the members that measure over 0 are detected."""
    rng = np.random.default_rng(1)
    measured = rng.normal(rng.normal(0.8, 1, 3000), 0.5)
    rows = pmf.Likelihoods.from_normal(measured[measured > 0], 0.5)
    return rows, pmf.fit(rows, selection=lambda x: special.ndtr(x / 0.5), null=None)


def test_every_form_of_one_likelihood_gives_one_population():
    rng = np.random.default_rng(2)
    trials = rng.integers(10, 60, 300)
    successes = rng.binomial(trials, rng.beta(6, 14, 300))
    expected = pmf.fit(pmf.Likelihoods.from_binomial(successes, trials))
    assert expected.support() == (0, 1)
    assert covers(expected.quantile(LEVELS), stats.beta.ppf(LEVELS, 6, 14))

    points = np.linspace(0, 1, 201)
    table = stats.binom.pmf(successes[:, None], trials[:, None], points)
    prior = stats.beta(2, 3)
    samples = rng.beta(successes + 2, trials - successes + 3, (1000, 300)).T
    for rows in (
        pmf.Likelihoods.from_table(points, table * 1e-200),
        pmf.Likelihoods.from_samples(samples, prior),
    ):
        fit = pmf.fit(rows, (0, 1))
        np.testing.assert_allclose(fit.ppf(LEVELS), expected.ppf(LEVELS), atol=0.006)
        difference = fit.summarize_rows() - expected.summarize_rows()
        assert difference[["mean", "sd", "lower", "upper"]].abs().mean().max() < 0.005


@pytest.mark.parametrize("error", [1e-6, 0.05, 1.0, 50.0])
@pytest.mark.parametrize("null_mass", [0.0, 0.4])
def test_row_posteriors_match_the_conjugate_formula(error, null_mass):
    grid = pmf.Grid.through(np.linspace(-8, 8, 161), (-np.inf, np.inf, False))
    logs = stats.norm.logpdf(grid.centers)[None]
    atoms = pmf.core.atoms.Atoms(np.zeros(1), np.array([[null_mass]]))
    draws = pmf.Draws(grid, logs, np.ones(1), atoms=atoms)
    y = np.array([-2.03, -1.5 * min(error, 1), 0.31, 3.0])
    latent = LatentRows(pmf.Likelihoods.from_normal(y, error), np.ones(4), null=0.0)
    table = summarize_rows(draws, latent, 0.8, above=0.3, null_draws=draws)

    variance = 1 + error**2
    slab = stats.norm(y / variance, error / variance**0.5)
    evidence = (1 - null_mass) * stats.norm.pdf(y, 0, variance**0.5)
    weight = evidence / (evidence + null_mass * stats.norm.pdf(y, 0, error))
    mean = weight * slab.mean()
    sd = np.sqrt(weight * (slab.var() + (1 - weight) * slab.mean() ** 2))
    tolerance = 0.04 * min(error, 1)
    np.testing.assert_allclose(table["mean"], mean, atol=tolerance)
    np.testing.assert_allclose(table["sd"], sd, atol=tolerance)
    np.testing.assert_allclose(table["lfdr"], 1 - weight, atol=0.01)
    wrong_sign = weight * np.minimum(slab.cdf(0), slab.sf(0))
    np.testing.assert_allclose(table["lfsr"], 1 - weight + wrong_sign, atol=0.01)
    above = weight * slab.sf(0.3)
    np.testing.assert_allclose(table["probability_above"], above, atol=0.01)
    for name, level in (("lower", 0.1), ("upper", 0.9)):
        excess = (level - weight * slab.cdf(0)).clip(0, 1 - weight)
        expected = slab.ppf((level - excess) / weight)
        np.testing.assert_allclose(table[name], expected, atol=tolerance)


def test_point_mass_is_found_and_controls_false_discoveries(sparse):
    values, estimates, fit = sparse
    assert fit.atoms.values.tolist() == [0]
    assert covers(fit.summary(lambda density: density.pmf(0)), 0.75)
    assert next(iter(fit.weights)).endswith("point mass")
    assert not fit.smooth.draws(5, 0).atoms.values.size
    table = fit.summarize_rows()
    assert table.index.equals(estimates.index)
    discoveries = values[table["lfdr"] < 0.1]
    assert discoveries.size > 80
    assert np.mean(discoveries == 0) < 0.1
    assert (table["lfsr"] >= table["lfdr"]).all()


def test_pure_noise_gives_no_discoveries():
    estimates = np.random.default_rng(3).normal(size=1000)
    assert pmf.fit(estimates, noise=1).summarize_rows()["lfdr"].min() > 0.1


def test_noise_is_the_normal_case(sparse):
    _, estimates, fit = sparse
    pd.testing.assert_frame_equal(
        pmf.fit(estimates, noise=1).summarize_rows(), fit.summarize_rows()
    )


def test_fit_without_a_point_mass_follows_an_affine_map():
    rng = np.random.default_rng(4)
    errors = rng.uniform(0.3, 0.8, 400)
    estimates = rng.normal(rng.gamma(4, size=400) - 3, errors)
    fit, mapped = (
        pmf.fit(pmf.Likelihoods.from_normal(a * estimates + b, abs(a) * errors))
        for a, b in ((1, 0), (-1e8, 3e10))
    )
    np.testing.assert_allclose(
        (mapped.isf(LEVELS) - 3e10) / -1e8, fit.ppf(LEVELS), 1e-4
    )


def test_skewed_noise_is_removed():
    rng = np.random.default_rng(5)
    noise = stats.expon(scale=rng.uniform(0.5, 1.5, 2000))
    fit = pmf.fit(rng.normal(size=2000) + noise.rvs(random_state=rng), noise=noise)
    assert covers(fit.quantile(LEVELS), stats.norm.ppf(LEVELS))


def test_counts_unfold_a_detector_response():
    rng = np.random.default_rng(6)
    points, edges = np.linspace(0, 10, 101), np.linspace(0, 10, 21)
    response = np.diff(stats.norm.cdf(edges[:, None], 0.8 * points, 0.7), axis=0)
    counts = np.histogram(rng.normal(0.8 * rng.gamma(9, 0.4, 20_000), 0.7), edges)[0]
    fit = pmf.fit(
        pmf.Likelihoods.from_table(points, response),
        counts=counts,
        selection=lambda x: np.interp(x, points, response.sum(axis=0)),
    )
    assert covers(fit.quantile(LEVELS), stats.gamma.ppf(LEVELS, 9, scale=0.4))


def test_selection_recovers_the_population_and_its_size(detections):
    _, fit = detections
    lower, upper = fit.identified
    assert -2 < lower < -0.7
    assert upper == np.inf
    assert fit.estimate_total().extrapolated
    assert fit.estimate_total().mean < 3 * 3000
    visible = fit.estimate_total(lower=0)
    assert covers(visible, 3000 * stats.norm.sf(0, 0.8))
    assert not visible.extrapolated
    assert np.ptp(visible.interval()) < 400


def test_injections_agree_with_the_function(detections):
    rows, expected = detections
    rng, source = np.random.default_rng(7), stats.norm(1, 2)
    values = source.rvs(200_000, rng)
    detected = values[rng.normal(values, 0.5) > 0]
    selection = pmf.Selection.from_injections(detected, source, values.size)
    fit = pmf.fit(rows, selection=selection, null=None)
    totals = [f.estimate_total(lower=0).draws.mean() for f in (fit, expected)]
    assert totals[0] == pytest.approx(totals[1], rel=0.03)
    assert fit.monte_carlo_error > expected.monte_carlo_error == 0


@pytest.mark.parametrize("depends_on", ["auto", "value"])
def test_sharp_cut_on_the_latent_value(depends_on):
    rng = np.random.default_rng(8)
    values = rng.normal(size=3000)
    rows = pmf.Likelihoods.from_normal(rng.normal(values[values > -0.5], 0.3), 0.3)
    fit = pmf.fit(rows, selection=pmf.Selection(lambda x: x > -0.5, depends_on))
    assert fit.identified[0] == pytest.approx(-0.5, abs=0.03)
    assert covers(fit.estimate_total(lower=0), 1500)
    assert fit.summarize_rows()["lower"].min() > -0.56


def test_smooth_selection_by_the_latent_value_is_recognised():
    rng, probability = np.random.default_rng(8), stats.norm(1, 0.8).cdf
    values = rng.normal(1, 1, 2000)
    measured = rng.normal(values[rng.random(2000) < probability(values)], 0.5)
    rows = pmf.Likelihoods.from_normal(measured, 0.5)
    fit = pmf.fit(rows, selection=probability, null=None)
    assert fit.estimate_total(lower=0).mean == pytest.approx(1683, rel=0.1)
    samples = rng.normal(measured[:200, None], 0.5, (200, 50))
    with pytest.raises(ValueError, match="depends_on"):
        pmf.fit(pmf.Likelihoods.from_samples(samples), selection=probability)


def test_threshold_on_significance_depends_on_the_data():
    rng, errors = np.random.default_rng(8), np.linspace(0.2, 1, 400)
    measured = rng.normal(rng.normal(1, 1, 400), errors)
    rows = pmf.Likelihoods.from_normal(
        *np.array([measured, errors])[:, measured > 2 * errors]
    )
    fit = pmf.fit(
        rows, selection=lambda x: stats.norm.cdf(x[:, None] / errors - 2).mean(axis=1)
    )
    assert "depend on each row's measured data" in " ".join(fit.notes)


def test_few_samples_are_reported_and_resolve_nothing():
    rng = np.random.default_rng(9)
    measured = rng.normal(rng.normal(0, 0.3, 200))
    few, many = (
        pmf.fit(pmf.Likelihoods.from_samples(rng.normal(measured, 1, (count, 200)).T))
        for count in (8, 800)
    )
    assert few.monte_carlo_error > 3 * many.monte_carlo_error > 0
    assert "effective samples" in str(few)
    assert "Monte Carlo" in str(many)
    assert few.contents.posterior.grid.cells < many.contents.posterior.grid.cells
    assert few.std() > 0.2


def test_rows_that_are_left_out_keep_their_labels():
    table = pd.DataFrame({"y": np.linspace(1, 9, 30), "sd": 0.8}, range(100, 130))
    table.loc[104, "y"] = np.nan
    summary = pmf.fit("y", noise="sd", data=table, missing="omit").summarize_rows()
    assert summary.index[summary["mean"].isna()].tolist() == [104]


def test_saved_fits_keep_their_answers(sparse, detections, tmp_path):
    for fit in (sparse[-1], detections[-1]):
        fit.save(tmp_path / "fit.nc")
        for loaded in (pmf.load(tmp_path / "fit.nc"), pickle.loads(pickle.dumps(fit))):
            pd.testing.assert_frame_equal(loaded.summarize_rows(), fit.summarize_rows())
            assert (loaded.weights, str(loaded)) == (fit.weights, str(fit))


def test_bayes_factor_compares_populations():
    rng = np.random.default_rng(10)
    first, same, other = (
        pmf.fit(pmf.Likelihoods.from_poisson(rng.poisson(rng.gamma(3, scale, 300))))
        for scale in (1, 1, 1.5)
    )
    assert pmf.log_bayes_factor(first, same) > 0 > pmf.log_bayes_factor(first, other)


def test_plot_joins_raw_and_shrunken_values(sparse):
    ax = sparse[-1].plot_rows(Figure().subplots())
    raw, shrunken = (line.get_xdata() for line in ax.lines[-3:-1])
    assert raw.size == shrunken.size == 150
    assert np.abs(shrunken).mean() < 0.6 * np.abs(raw).mean()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"selection": lambda x: x}, "are not probabilities"),
        ({"selection": lambda x: x > 2.5}, "1 of 3 rows have no likelihood"),
        ({"selection": 0.5}, "must be a function"),
        ({"null": np.inf}, "null must be"),
        ({"truncation": (0, None)}, "pass selection"),
    ],
)
def test_invalid_options_are_refused(options, message):
    rows = pmf.Likelihoods.from_samples([[1, 2], [2, 3], [3, 4]])
    with pytest.raises(ValueError, match=message):
        pmf.fit(rows, **options)


def test_exact_values_have_no_latent_answers():
    with pytest.raises(ValueError, match="selection and null need"):
        pmf.fit([1.0, 2.5, 3.1], selection=lambda x: 0.5)
    with pytest.raises(ValueError, match="summarize_rows needs"):
        pmf.fit([1.0, 2.5, 3.1]).summarize_rows()
