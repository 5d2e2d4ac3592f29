"""Plots of groups and of several covariates."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

import pmfield as pmf


@pytest.fixture(scope="module")
def model():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {"age": rng.uniform(0, 10, 500), "$a$": ["_f", "m"] * 250, "x": rng.random(500)}
    )
    y = rng.normal(table["age"] + 3 * (table["$a$"] == "m") + 4 * table["x"])
    y[0] = 1000
    return pmf.fit_conditional(y, table)


@pytest.fixture
def ax():
    return Figure().subplots()


def list_texts(texts):
    return [text.get_text() for text in texts]


def test_curves_follow_along_by_and_at(model, ax):
    model.plot(ax, along="x", by="$a$", at={"age": 2}, quantiles=0.9, data=False)
    for line, level in zip(ax.lines, ["_f", "m"], strict=True):
        x, y = line.get_data()
        assert_allclose(y, model.ppf(0.9, {"age": 2, "$a$": level, "x": x}))
    assert list_texts(ax.get_legend().texts) == ["_f", "m"]
    assert ax.get_legend().get_title().get_text() == r"\$a\$"
    assert ax.get_title() == "at age = 2"


def test_centiles_have_labels_and_distinct_styles(model, ax):
    model.plot(ax, quantiles=[0.03, 0.1, 0.25, 0.5], data=False)
    assert len({line.get_linestyle() for line in ax.lines}) == 4
    assert list_texts(ax.texts) == ["50%", "25%", "10%", "3%"]


def test_an_outlier_does_not_set_the_range(model, ax):
    model.plot(ax, at={"$a$": "_f"})
    assert ax.get_ylim()[1] < 25
    assert "1 value out of view" in list_texts(ax.texts)


def test_overlays_are_named_and_extrapolation_is_hatched(model, ax):
    for label, x in (("low", 0.2), ("high", 0.8)):
        model.plot(ax, at={"x": x}, label=label, tlim=(1, 12), data=False)
    assert list_texts(ax.get_legend().texts) == ["low", "high"]
    assert ax.patches[0].get_hatch()
    assert ax.patches[0].get_x() == model.contents.rows.x[:, 0].max()


def test_effects_and_calibration_have_a_panel_for_each_covariate(model):
    effects, calibration = (
        model.plot_effects(Figure()),
        model.plot_calibration(Figure()),
    )
    names = ["age", r"\$a\$", "x"]
    assert [ax.get_xlabel() for ax in effects.axes] == names
    assert all(ax.get_title().startswith("location 100%") for ax in effects.axes)
    assert [ax.get_xlabel() for ax in calibration.axes[1:]] == names
    assert_allclose(calibration.axes[2].lines[3].get_ydata(), 0.5, atol=0.07)
    for figure in (effects, calibration):
        figure.draw_without_rendering()


def test_heaped_ridges_are_smooth_and_sorted(ax):
    rng, labels = np.random.default_rng(1), np.arange(3000) % 3
    values = rng.normal(np.array([50, 70, 30])[labels], 12)
    values = np.where(rng.random(3000) < 0.8, 5 * (values / 5).round(), values.round())
    pmf.fit_groups(values, labels).plot(ax, kind="ridge", sort="median")
    assert list_texts(ax.get_yticklabels()) == ["2", "0", "1"]
    x, y = ax.lines[0].get_data()
    density = -y / np.trapezoid(-y, x)
    assert_allclose(density, np.exp(-((x - 30) ** 2) / 288) / 30.08, atol=0.004)


def test_long_levels_wrap_and_a_short_log_axis_has_plain_labels(ax):
    labels = np.repeat(["fixed wing, two engines", "fixed wing, one engine", "x"], 30)
    groups = pmf.fit_groups(np.tile(np.geomspace(2, 40, 30), 3), labels, (0, None))
    groups.plot(ax, kind="violin", log=True).set_ylim(1.5, 60)
    assert list_texts(ax.get_xticklabels())[0] == "fixed wing, two\nengines"
    assert {"2", "5", "10", "20"} <= set(list_texts(ax.get_yticklabels(which="both")))
