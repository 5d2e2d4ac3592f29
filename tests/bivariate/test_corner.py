"""Corner plots of awkward tables and of several samples, and regions as polygons."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from matplotlib.contour import ContourSet

import pmfield as pmf

FRAME = pd.DataFrame(
    np.random.default_rng(0).normal(size=(100, 2)), columns=["slope", "offset"]
)


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def find_region_centers(ax):
    outlines = [c for c in ax.collections if isinstance(c, ContourSet) and not c.filled]
    return [np.median(c.get_paths()[0].vertices, axis=0) for c in outlines]


def get_legend_labels(figure):
    (legend,) = figure.legends
    return [text.get_text() for text in legend.texts]


def test_unusable_columns_are_named_and_the_rest_are_drawn():
    table = FRAME.assign(scale=1.5, site="north", twice=2 * FRAME["slope"])
    with pytest.warns(UserWarning) as warnings:
        figure = pmf.corner(table)
    for phrase in ("'scale' is left out", "'site' is left out", "'slope' and 'twice'"):
        assert phrase in str(warnings[0].message)
    assert [ax.get_xlabel() for ax in figure.axes[3:]] == ["slope", "offset", "twice"]
    assert len(figure.axes[3].collections[0].get_offsets()) == 100


def test_errors_name_their_column():
    with pytest.raises(ValueError, match=r"column 'offset'.*outside the bounds"):
        pmf.corner(FRAME, bounds={"offset": (0, None)})
    with pytest.raises(ValueError, match=r"No column can be drawn.*'a'.*'b'"):
        pmf.corner({"a": np.ones(20), "b": np.zeros(20)})
    with pytest.raises(ValueError, match="by='slope' has 100 groups"):
        pmf.corner(FRAME, by="slope")


def test_second_call_shares_the_panels_in_any_order_of_columns():
    figure = pmf.corner(FRAME, label="old")
    pmf.corner(FRAME[["offset", "slope"]] + [0, 8], label="$new$", figure=figure)
    assert len(figure.axes) == 3
    old, new = find_region_centers(figure.axes[1])
    assert new - old == pytest.approx([8, 0], abs=0.5)
    lower, upper = figure.axes[1].get_xlim()
    assert lower < -2 and upper > 10
    assert get_legend_labels(figure) == ["old", r"\$new\$"]


def test_groups_and_chains_are_separate_samples():
    table = pd.concat([FRAME + 5, FRAME]).assign(site=["b"] * 100 + ["a"] * 100)
    draws = table[["slope", "offset"]].to_numpy().reshape(2, 100, 2)[::-1]
    posterior = xr.Dataset({"beta": (("chain", "draw", "term"), draws)})
    for data, by, truths, labels in [
        (table, "site", [20, None], ["site = a", "site = b"]),
        (posterior, "chain", {"beta": [20, 0]}, ["chain 0", "chain 1"]),
    ]:
        figure = pmf.corner(data, by=by, truths=truths, filled=False)
        panel = figure.axes[1]
        first, second = find_region_centers(panel)
        assert second - first == pytest.approx([5, 5], abs=0.3)
        assert get_legend_labels(figure) == labels
        assert panel.lines[0].get_xdata()[0] == 20 < panel.get_xlim()[1]


def test_second_joint_plot_shares_the_panels():
    figure = pmf.fit_joint(FRAME).plot(band=None, label="old")
    pmf.fit_joint(FRAME + 5).plot(figure, band=None, label="new")
    assert len(figure.axes) == 3
    assert len(figure.axes[1].get_legend().texts) == 2


def test_region_of_a_ring_has_a_hole_and_the_area_of_its_level_set():
    rng = np.random.default_rng(0)
    ring = rng.normal(3, 0.4, 400) * np.exp(2j * np.pi * rng.random(400))
    joint = pmf.fit_joint((1e6 + ring.real, 2 * ring.imag))
    region = joint.region(0.9)
    points = rng.uniform([1e6 - 5, -10], [1e6 + 5, 10], (20_000, 2))
    area = 200 * np.mean(joint.pdf(points) > region.level)
    assert region.area == pytest.approx(area, rel=0.04)
    assert len(region.polygons) == 2
    assert joint.pdf(np.vstack(region.polygons)) == pytest.approx(region.level, 0.02)


def test_probability_axis_of_a_dominant_point_mass_ends_near_one():
    areas = np.r_[np.zeros(2900), np.random.default_rng(0).integers(140, 800, 13)]
    ax = pmf.fit(areas).plot(plt.figure().gca())
    ax.figure.canvas.draw()
    (scale,) = (a for a in [ax, *ax.child_axes] if "probability" in a.get_ylabel())
    assert 0.99 < scale.get_ylim()[1] < 1.2
