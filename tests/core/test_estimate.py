"""The labels, tables and text of an Estimate."""

import pickle

import numpy as np
import pandas as pd
import pytest

import pmfield as pmf

DRAWS = np.arange(101.0)[:, None] + [0, 10]
INDEX = pd.MultiIndex.from_tuples([("north", 0.5), ("south", 0.9)], names=["site", "q"])


def test_frame_has_the_labels_and_the_requested_interval():
    frame = pmf.Estimate(DRAWS, index=INDEX).to_frame(0.5)
    columns = {"mean": [50.0, 60], "sd": DRAWS.std(axis=0)}
    columns |= {"lower": [25.0, 35], "upper": [75.0, 85]}
    pd.testing.assert_frame_equal(frame, pd.DataFrame(columns, INDEX))


def test_labels_are_printed_and_survive_arithmetic_and_pickling():
    estimate = pmf.Estimate(DRAWS, index=INDEX)
    result = 2 * estimate - estimate + pmf.Estimate(np.zeros(101))
    assert repr(pickle.loads(pickle.dumps(result))).splitlines() == [
        " site    q  mean  5%  95%",
        "north  0.5    50   5   95",
        "south  0.9    60  15  105",
    ]


def test_arithmetic_drops_labels_that_conflict_or_do_not_cover_the_result():
    estimate = pmf.Estimate(DRAWS, index=INDEX)
    assert (estimate - pmf.Estimate(DRAWS, index=INDEX[::-1])).index is None
    assert (estimate * np.ones((3, 1))).to_frame().index[-1] == (2, 1)


def test_index_of_the_wrong_length_is_rejected():
    with pytest.raises(ValueError, match="1 labels for 2 elements"):
        pmf.Estimate(DRAWS, index=INDEX[:1])


@pytest.mark.parametrize(
    ("center", "step", "expected"),
    [
        (31428.2, 10, "31428 (90%: 30978 to 31878)"),
        (-2e6, 1e4, "-2000000 (90%: -2450000 to -1550000)"),
        (1000.3, 0.002, "1000.3 (90%: 1000.2 to 1000.4)"),
        (99999.9, 0, "99999.9 (90%: 99999.9 to 99999.9)"),
        (6.022e23, 0, "6.022e+23 (90%: 6.022e+23 to 6.022e+23)"),
    ],
)
def test_default_format_shows_amounts_in_full(center, step, expected):
    assert str(pmf.Estimate(center + step * np.arange(-50.0, 51))) == expected


def test_fit_labels_each_answer_with_its_arguments():
    fit = pmf.fit(np.random.default_rng(0).normal(3e4, 5e3, 100))
    assert "e+" not in f"{fit} {fit.quantile([0.1, 0.9])}"
    assert fit.quantile(0.5).index is None
    assert fit.quantile([0.1, 0.9]).index.equals(pd.Index([0.1, 0.9]))
    assert list(fit.survival([2e4, 4e4], given=3e4).index) == [2e4, 4e4]
    assert list(fit.probability(0, [2e4, 4e4]).index) == [(0, 2e4), (0, 4e4)]


def test_dated_fit_labels_and_tabulates_in_dates():
    start = pd.Timestamp("2024-03-01", tz="Europe/Paris")
    fit = pmf.fit(
        start + pd.to_timedelta(np.random.default_rng(0).gamma(9, 1, 99), "D")
    )
    dates = start + pd.to_timedelta([5, 10], "D")
    assert list(fit.survival(dates).index) == list(dates)
    assert list(fit.probability(None, dates).to_frame().index.levels[1]) == list(dates)
    frame = fit.quantile([0.5, 0.9]).to_frame()
    assert (frame["lower"] < frame["mean"] - frame["sd"]).all()
    assert frame.loc[0.5, "mean"].date() == fit.median().date()
