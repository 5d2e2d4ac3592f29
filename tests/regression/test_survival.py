"""Summaries and plots of censored lifetimes."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from pytest import approx

import pmfield as pmf

FOLLOW_UP = 6.0
RATES = {"control": 0.2, "treated": 0.1}


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    arms = np.repeat(list(RATES), 600)
    lifetimes = rng.exponential(1 / pd.Series(arms).map(RATES))
    columns = {"years": lifetimes.clip(max=FOLLOW_UP), "died": lifetimes < FOLLOW_UP}
    return pd.DataFrame(columns | {"arm": arms})


@pytest.fixture(scope="module")
def groups(table):
    return pmf.fit_groups("years", "arm", (0, None), data=table, events="died")


def test_named_summaries_cover_the_truth(groups):
    rates = np.array(list(RATES.values()))
    expected = np.c_[
        -np.expm1(-5 * rates) / rates, np.exp(-5 * rates), rates / rates[0]
    ]
    names = ["restricted mean", "survival", "hazard ratio"]
    actual = groups.table(names, 0.99, horizon=5)
    assert pd.Series(expected.ravel()).between(actual["lower"], actual["upper"]).all()
    assert not actual["extrapolated"].any()
    assert groups.contrast("treated", "control", "hazard ratio").mean == approx(
        0.5, abs=0.08
    )


@pytest.mark.parametrize("summary", ["mean", "median", "restricted mean"])
def test_a_contrast_is_the_difference_in_the_table(groups, summary):
    table = groups.table(summary)
    contrast = groups.contrast("treated", "control", summary)
    assert float(contrast) == approx(table["estimate"].diff().iloc[1])
    assert table["estimate"].between(table["lower"], table["upper"]).all()


@pytest.mark.parametrize(
    ("summary", "expected"),
    [
        ("mean", True),
        ("restricted mean", False),
        (lambda density: density.sf(9), True),
        (lambda density: density.sf(5), False),
        (pmf.Density.std, True),
    ],
)
def test_answers_beyond_follow_up_are_extrapolated(groups, summary, expected):
    assert groups.contrast("treated", "control", summary).extrapolated == expected
    assert (groups.table(summary)["extrapolated"] == expected).all()


def test_given_conditions_on_survival(groups):
    actual = groups.table("survival", horizon=5, given=2)["estimate"][1]
    assert actual == approx(groups["treated"].survival(5, given=2).mean, rel=1e-6)
    ax = groups.plot(Figure().subplots(), kind="sf", given=2)
    assert ax.get_ylabel() == "survival, from 2"
    for line in ax.lines:
        assert line.get_ydata()[0] == approx(1, abs=0.01)
    with pytest.raises(ValueError, match="horizon must be finite, and exceed given"):
        groups.table("survival", horizon=1, given=2)


def test_delayed_entry_gives_curves_from_one_age():
    rng = np.random.default_rng(1)
    labels = np.arange(600) % 2
    entries = rng.uniform(60 + 5 * labels, 80)
    ages = entries + rng.exponential(10, 600)
    groups = pmf.fit_groups(ages, labels, truncation=(entries, None))
    assert groups.table("median")["extrapolated"].dtype == bool
    medians = groups.table("median", given=70)
    assert medians["estimate"].tolist() == approx([70 + 10 * np.log(2)] * 2, abs=1.2)
    assert (
        groups.plot(Figure().subplots(), kind="sf")
        .get_ylabel()
        .startswith("survival, from 65")
    )


def test_quantile_curves_are_cut_and_hatched_beyond_follow_up(table):
    x = np.random.default_rng(2).random(len(table)) + (table["arm"] == "treated")
    model = pmf.fit_conditional(table["years"], x, (0, None), events=table["died"])
    ax = model.plot(Figure().subplots())
    assert ax.get_ylim()[1] < 1.3 * FOLLOW_UP
    assert [patch.get_y() for patch in ax.patches if patch.get_hatch()] == [FOLLOW_UP]
    assert model.quantile(0.9, 1.5).extrapolated
    assert not model.quantile(0.1, 1.5).extrapolated
    ratios = model.summary("hazard ratio", [0.3, 1.7], horizon=5).mean
    assert ratios == approx([1, 0.5], abs=0.12)
