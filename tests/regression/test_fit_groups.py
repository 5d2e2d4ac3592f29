"""`fit_groups`, as a user sees it."""

import datetime
import pickle

import arviz as az
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.figure import Figure
from scipy import stats

import pmfield as pmf

LABELS = np.arange(600) % 3
SHIFTS = np.array([0.0, 1.0, 3.0])


@pytest.fixture(scope="module")
def y():
    return np.random.default_rng(0).gumbel(SHIFTS[LABELS])


@pytest.fixture(scope="module")
def groups(y):
    return pmf.fit_groups(y, LABELS)


def draw_unrelated_groups(rng, size):
    peaks = rng.normal(rng.choice([-2, 2], size), 0.4)
    return np.r_[rng.uniform(-1, 2, size), peaks, rng.exponential(1, size)]


@pytest.mark.parametrize(
    ("relation", "draw_sample"),
    [
        ("identical", lambda rng, k: rng.gamma(3, size=k.size)),
        ("shifted and scaled", lambda rng, k: rng.logistic(k, 1 + k)),
        (
            "related",
            lambda rng, k: rng.normal(3 * (rng.random(k.size) < 0.2 + k / 4), 0.5),
        ),
        ("unrelated", lambda rng, k: draw_unrelated_groups(rng, k.size // 3)),
    ],
)
def test_the_relation_is_identified(relation, draw_sample):
    labels = np.repeat(np.arange(3), 500)
    result = pmf.fit_groups(draw_sample(np.random.default_rng(1), labels), labels)
    assert result.relations[relation] > 0.5
    assert sum(result.relations.values()) == pytest.approx(1)
    assert (result.log_bayes_factor > 0) == (relation != "identical")


def test_sharing_beats_separate_fits(y, groups):
    shared_error = separate_error = 0.0
    for k, fit in groups.items():
        truth = stats.gumbel_r(SHIFTS[k])
        x = truth.ppf(np.linspace(0.01, 0.99, 99))
        shared_error += np.abs(fit.pdf(x) - truth.pdf(x)).mean()
        separate_error += np.abs(pmf.fit(y[k == LABELS]).pdf(x) - truth.pdf(x)).mean()
    assert shared_error < separate_error


def test_a_contrast_has_the_expected_standard_error(groups):
    difference = groups.contrast(2, 0, "median")
    assert abs(difference.mean - 3) < 3 * difference.sd
    # With the shape shared, it is known better than from two sample medians (0.144).
    assert 0.08 < difference.sd < 0.14


def test_the_table_is_tidy(y, groups):
    table = groups.table({"mean": "mean", "q": lambda d: d.ppf([0.1, 0.9])})
    assert table["summary"].tolist() == ["mean", "q[0]", "q[1]"] * 3
    means = table[table["summary"] == "mean"].set_index("group")
    assert (
        pd.Series(y)
        .groupby(LABELS)
        .mean()
        .between(means["lower"], means["upper"])
        .all()
    )
    assert (means["size"] == 200).all()


def test_an_outlying_group_does_not_widen_the_other_bands():
    rng = np.random.default_rng(2)
    labels = np.arange(1200) % 6
    y = np.where(
        labels, rng.normal(size=1200), rng.normal(rng.choice([-2, 2], 1200), 0.4)
    )
    result = pmf.fit_groups(y, labels)
    x = np.linspace(-2, 2, 9)
    assert result[0].pdf(0) < 0.01
    assert (
        np.ptp(result[1].band(x), axis=0).mean()
        < 0.8 * np.ptp(pmf.fit(y[labels == 1]).band(x), axis=0).mean()
    )


def test_one_row_borrows_its_spread_and_a_repeated_value_is_an_atom(y):
    result = pmf.fit_groups(np.r_[y, 1.5, [2.5] * 40], [*LABELS, "one", *["same"] * 40])
    assert 0.7 < result["one"].std() / result[0].std() < 1.4
    assert result["same"].pmf(2.5) > 0.9
    assert result[0].pmf(2.5) < 0.01


def test_a_group_that_lies_on_the_bound_is_a_point_mass(y):
    result = pmf.fit_groups(np.where(LABELS, np.exp(y), 0), LABELS, (0, None))
    assert result[0].pmf(0) > 0.97
    assert result[1].pmf(0) < 0.03


def test_a_thousand_small_groups_give_the_right_spread():
    rng = np.random.default_rng(3)
    labels = np.arange(3000) % 1000
    means = rng.normal(0, 2, 1000)
    result = pmf.fit_groups(rng.normal(means[labels]), labels)
    assert result[0].std() == pytest.approx(1, abs=0.06)
    errors = [result[k].mean() - means[k] for k in range(60)]
    assert np.std(errors) < 0.7  # At best it is 0.55.


def test_atoms_rounding_and_censoring_keep_their_masses():
    rng = np.random.default_rng(4)
    labels = np.arange(2000) % 2
    rain = np.round(rng.gamma(2, 3, 2000), 1) * (rng.random(2000) < 0.2 + 0.5 * labels)
    for k, fit in pmf.fit_groups(rain, labels, (0, None)).items():
        assert fit.pmf(0) == pytest.approx(np.mean(rain[labels == k] == 0), abs=0.01)
    counts = rng.poisson(1 + 7 * labels)
    fit = pmf.fit_groups(counts, labels, (0, None))[0]
    np.testing.assert_allclose(
        fit.pmf(range(5)), stats.poisson(1).pmf(range(5)), atol=0.04
    )
    lifetimes = np.where(
        rng.random(2000) < 0.3 + 0.4 * labels, np.inf, rng.weibull(2, 2000)
    )
    intervals = pmf.Intervals(
        np.minimum(lifetimes, 3), np.where(lifetimes < 3, lifetimes, np.inf)
    )
    for k, fit in pmf.fit_groups(intervals, labels, (0, None)).items():
        expected = np.mean(lifetimes[labels == k] > 3)
        assert fit.sf(3) == pytest.approx(expected, abs=0.02)
        assert 0.01 < fit.survival(3).sd < 0.02


def test_a_binary_response_gives_proportions():
    labels = np.arange(400) % 2
    y = np.random.default_rng(5).random(400) < 0.3 + 0.3 * labels
    result = pmf.fit_groups(y, labels)
    assert result[1].mean() == pytest.approx(y[1::2].mean(), abs=0.02)
    assert result.contrast(1, 0).sd == pytest.approx(0.047, rel=0.15)


def test_counts_and_weights(y, groups):
    table = pd.DataFrame({"y": y.round(), "g": LABELS})
    tallied = table.value_counts(sort=False).reset_index()
    from_rows = pmf.fit_groups("y", "g", data=table)
    from_counts = pmf.fit_groups("y", "g", data=tallied, counts="count")
    assert from_counts[1].cdf(2) == pytest.approx(from_rows[1].cdf(2), abs=0.005)
    # A weight that is constant within each group changes only the shares.
    weighted = pmf.fit_groups(y, LABELS, weights=1 + LABELS)
    assert weighted[1].cdf(2) == pytest.approx(groups[1].cdf(2), abs=0.005)
    assert weighted.shares == pytest.approx({0: 1 / 6, 1: 2 / 6, 2: 3 / 6})


@settings(max_examples=5, deadline=None)
@given(st.floats(-8, 8), st.floats(-1e4, 1e4))
def test_the_fit_is_equivariant_to_units(y, groups, log_unit, offset):
    unit = 10**log_unit
    transformed = pmf.fit_groups((y + offset) * unit, LABELS)[1]
    x = np.linspace(0, 4, 5)
    np.testing.assert_allclose(
        transformed.pdf((x + offset) * unit) * unit, groups[1].pdf(x), 1e-4
    )


def test_all_containers_give_the_same_fit(y, groups):
    series = pd.Series(LABELS).sample(frac=1, random_state=0)
    original = y.copy()
    masked = np.ma.masked_invalid(np.r_[np.nan, y]), [None, *LABELS]
    for values, labels in ((list(y), list(LABELS)), (pd.Series(y), series), masked):
        assert pmf.fit_groups(values, labels)[2].pdf(3) == groups[2].pdf(3)
    np.testing.assert_array_equal(y, original)


@pytest.mark.parametrize(
    "names",
    [
        ["z", "$a$", "m"],
        [("b", 1), ("a", 2), ("a", 1)],
        [
            datetime.date(2020, 1, 3),
            datetime.date(2020, 1, 1),
            datetime.date(2020, 1, 2),
        ],
        list(pd.date_range("2020", periods=3, tz="Europe/Paris")),
        list(pd.interval_range(0, 3)),
    ],
)
def test_labels_keep_their_order_and_survive_saving(y, names, tmp_path):
    result = pmf.fit_groups(y[:90], [names[k] for k in LABELS[:90]])
    result.save(tmp_path / "groups.nc")
    for copy in (pmf.load(tmp_path / "groups.nc"), pickle.loads(pickle.dumps(result))):
        assert list(copy) == names
        assert copy[names[1]].band(1.0) == result[names[1]].band(1.0)


def test_categories_and_several_columns(y):
    table = pd.DataFrame(
        {"y": y, "a": pd.Categorical(LABELS, [2, 9, 0, 1]), "b": y > 1}
    )
    assert list(pmf.fit_groups("y", "a", data=table)) == [2, 0, 1]
    table["b"] = np.arange(600) < 300
    assert list(pmf.fit_groups("y", ["b", "a"], data=table))[:2] == [
        (True, 2),
        (True, 0),
    ]


@pytest.mark.parametrize(
    ("y", "labels", "message"),
    [
        ([1.0, 2, 3, 4, 5], ["a", None, "b", np.nan, "a"], "2 of 5 labels are missing"),
        ([1.0, 2, 3, 4, 5], ["a", "b"], "2 values of 'labels' for 5 rows"),
        ([1.0, 2, np.nan, 4, 5], [0] * 5, "1 of 5 values are NaN"),
        ([1.0, 2], [0, 1], "At least 4"),
        ([3.0] * 6, [0, 1] * 3, "All 6 values of y are equal"),
        (np.arange(9.0), range(9), "Each of the 9 rows has a label of its own"),
        ("y", "g", "no data="),
        (np.arange(30_000.0), np.arange(30_000), "30,000 groups are past the limit"),
    ],
)
def test_bad_input_raises(y, labels, message):
    with pytest.raises(ValueError, match=message):
        pmf.fit_groups(y, labels)


@pytest.mark.parametrize("kind", ["overlay", "ridge", "violin"])
def test_plots_show_labels_as_literal_text(y, kind):
    result = pmf.fit_groups(y[:90], [("$\\x$", "_b", "c")[k] for k in LABELS[:90]])
    ax = result.plot(Figure().subplots(), kind=kind)
    ax.figure.draw_without_rendering()
    ticks = ax.get_xticklabels() if kind == "violin" else ax.get_yticklabels()
    texts = ax.get_legend().texts if kind == "overlay" else ticks
    assert [text.get_text() for text in texts] == [r"\$\x\$", "_b", "c"]


def test_plotted_areas_can_equal_the_group_shares(y):
    result = pmf.fit_groups(y, LABELS == 0)
    lines = result.plot(Figure().subplots(), scale="share").lines
    areas = [np.trapezoid(line.get_ydata(), line.get_xdata()) for line in lines]
    np.testing.assert_allclose(areas, [1 / 3, 2 / 3], atol=0.01)


def test_arviz_reads_the_export(groups):
    summary = az.summary(groups.to_datatree(), var_names="median", round_to="none")
    np.testing.assert_allclose(
        summary["mean"], [f.median() for f in groups.values()], atol=0.03
    )


def test_heaps_that_are_favourite_values_agree_with_each_group():
    """Commuting times in minutes: most are multiples of 5, with uneven frequencies."""
    heaps = {5: 125, 10: 186, 15: 268, 20: 260, 25: 141, 30: 291, 35: 74, 40: 95}
    heaps |= {45: 160, 50: 42, 55: 7, 60: 98, 70: 4, 75: 5, 90: 26, 120: 5, 180: 1}
    others = {1: 16, 2: 18, 3: 23, 4: 11, 6: 9, 7: 29, 8: 12, 9: 5, 11: 3, 12: 32}
    others |= {13: 4, 14: 2, 17: 10, 18: 6, 22: 2, 23: 2, 27: 3, 32: 1, 47: 1, 52: 1}
    counts = heaps | others
    minutes = np.repeat(list(counts), list(counts.values()))
    labels = np.arange(minutes.size) % 2
    thresholds = np.arange(61)
    expected = (minutes[labels == 0, None] <= thresholds).mean(axis=0)
    group = pmf.fit_groups(minutes, labels)[0]
    assert group.cdf(thresholds) == pytest.approx(expected, abs=0.05)


def test_latent_rows_are_shrunk_towards_their_own_group(tmp_path):
    rng, labels = np.random.default_rng(7), LABELS % 2
    rates = rng.beta(4 + 8 * labels, 12 - 8 * labels)
    successes = rng.binomial(8, rates)
    groups = pmf.fit_groups(pmf.Likelihoods.from_binomial(successes, 8), labels)
    groups.save(tmp_path / "groups.nc")
    rows = pd.concat(
        fit.summarize_rows() for fit in pmf.load(tmp_path / "groups.nc").values()
    ).sort_index()
    assert np.std(rows["mean"] - rates) < 0.7 * np.std(successes / 8 - rates)
    assert pd.Series(rates).between(rows["lower"], rows["upper"]).mean() > 0.75
    assert stats.kstest(groups.residuals(), "uniform").pvalue > 0.01


def test_groups_saved_without_rows_keep_their_table(tmp_path):
    y = np.random.default_rng(8).gamma(3, size=LABELS.size)
    groups = pmf.fit_groups(y, LABELS)  # The pooled fit has most of the weight.
    groups.save(tmp_path / "groups.nc", include_rows=False)
    copy = pmf.load(tmp_path / "groups.nc")
    pd.testing.assert_frame_equal(copy.table(), groups.table(), rtol=0.02)
    assert copy.contents.rows is None
    assert copy.plot(Figure().subplots(), kind="ridge").lines
