"""The answers of joint fits, against distributions whose answers are known."""

import pickle
import tracemalloc
from itertools import product
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import signal, stats

import pmfield as pmf
from comparisons.joint.plane import TARGETS, area, score
from pmfield.bivariate import search

RHO = 0.7
NORMAL = stats.multivariate_normal([0, 0], [[1, RHO], [RHO, 1]])
HELD_OUT = NORMAL.rvs(2000, 99)
CIRCLE = (0, 2 * np.pi)


def compute_distance(joint, distribution=NORMAL, points=HELD_OUT):
    """Estimate twice the squared Hellinger distance from a known distribution."""
    return np.mean(
        (np.exp((joint.logpdf(points) - distribution.logpdf(points)) / 2) - 1) ** 2
    )


def interval_contains(estimate, expected, prob=0.999):
    lower, upper = estimate.interval(prob)
    return lower < expected < upper


@pytest.fixture(scope="module")
def normal():
    return pmf.fit_joint(NORMAL.rvs(2000, 1))


@pytest.fixture(
    scope="module", params=["banana", "ring", "student_t3", "skewed", "box"]
)
def fitted_target(request):
    target = TARGETS[request.param]
    return target, pmf.fit_joint(target.sample(1000, 7), target.bounds)


def test_summaries_of_a_normal(normal):
    assert compute_distance(normal) < 0.003
    assert interval_contains(normal.mutual_information(), -np.log(1 - RHO**2) / 2)
    assert interval_contains(
        normal.probability(None, (0, 0)), 0.25 + np.arcsin(RHO) / (2 * np.pi)
    )
    # Each part has its own adaptive nodes, so their sum tests the integration.
    corners = [(None, (0.3, None)), ((0.3, None), (None, -1)), ((0.3, -1), None)]
    total = sum(normal.probability(*pair).draws for pair in corners)
    assert total == pytest.approx(1, abs=1e-3)
    assert normal.levels([0.5, 0.9]) == pytest.approx(
        NORMAL.pdf([0, 0]) * np.array([0.5, 0.1]), 0.05
    )
    assert normal.log_evidence == pytest.approx(
        NORMAL.logpdf(NORMAL.rvs(2000, 1)).sum() - 22, abs=8
    )
    conditional = normal.conditional("y", 1.0)
    assert conditional.mean() == pytest.approx(RHO, abs=0.07)
    assert interval_contains(conditional.moments()["sd"], np.sqrt(1 - RHO**2))
    assert normal.marginal(0).moments()["mean"].sd == pytest.approx(2000**-0.5, 0.25)


def test_estimate_is_accurate_and_integrates_to_one(fitted_target):
    target, joint = fitted_target
    assert area(target, joint.pdf) == pytest.approx(1, abs=1e-3)
    assert score(target, joint.pdf) < 0.006
    lower, upper = joint.band(target.sample(300, 8))
    assert np.median(upper / lower) < 1.7


def test_band_has_about_its_nominal_coverage():
    """The errors within one fit are correlated, so this pools 20 fits."""
    coverages = []
    for target, seed in product(TARGETS.values(), range(2)):
        joint = pmf.fit_joint(target.sample(300, seed), target.bounds)
        held_out = target.sample(100, 8)
        lower, upper = joint.band(held_out, 0.9)
        coverages.append(
            (lower < target.pdf(held_out)) & (target.pdf(held_out) < upper)
        )
    assert 0.85 < np.mean(coverages) < 0.97


def test_random_points_agree_with_every_other_answer(fitted_target):
    _, joint = fitted_target
    points = joint.rvs(40_000, 0)
    for axis in range(2):
        assert stats.kstest(points[:, axis], joint.marginal(axis).cdf).statistic < 0.01
    inside = (joint.pdf(points) > joint.levels([0.3, 0.9])[:, None]).mean(axis=1)
    assert inside == pytest.approx([0.3, 0.9], abs=0.01)
    lower, upper = np.quantile(points, [[0.2, 0.4], [0.9, 0.7]], axis=0)[
        :, [0, 1], [0, 1]
    ]
    fraction = ((points > lower) & (points < upper)).all(axis=1).mean()
    assert joint.probability(lower, upper).mean == pytest.approx(fraction, abs=0.012)
    x, y = points[0]
    factorized = joint.marginal(0).pdf(x) * joint.conditional(1, x).pdf(y)
    assert factorized == pytest.approx(joint.pdf([x, y]), 0.01)


def test_each_draw_integrates_to_one(fitted_target):
    target, joint = fitted_target
    draws = joint.draws(3, 0)
    for k in range(len(draws)):
        assert area(target, lambda p, k=k: draws.pdf(p)[k]) == pytest.approx(
            1, abs=3e-3
        )


@pytest.mark.parametrize(
    "distribution", [stats.norm, stats.uniform, stats.t(3), stats.poisson(5)]
)
def test_independent_columns_show_no_dependence(distribution):
    joint = pmf.fit_joint(distribution.rvs(size=(500, 2), random_state=3))
    assert joint.log_dependence < -1
    assert joint.mutual_information().interval()[0] == 0


def test_mutual_information_allows_for_edges_that_the_fit_rounds_off():
    """y is uniform within 0.7 of a uniform x, which gives 0.35 - log 0.7 nats."""
    for seed in range(4):
        points = np.random.default_rng(seed).random((1000, 2)) @ [[1, 1], [0, 0.7]]
        lower, upper = pmf.fit_joint(points).mutual_information().interval(0.99)
        assert lower < 0.35 - np.log(0.7) < upper


def test_an_unstated_edge_puts_no_spike_in_a_marginal_draw():
    points = np.random.default_rng(0).exponential(size=(10_000, 2)).cumsum(axis=1)
    medians = pmf.fit_joint(points).marginal(1).quantile(0.5)
    assert medians.draws == pytest.approx(stats.gamma.median(2), abs=0.1)


def test_dependence_without_correlation_is_found():
    points = TARGETS["funnel"].sample(200, 0)
    assert pmf.fit_joint(points).log_dependence > 20


@pytest.mark.parametrize(
    ("n", "steps"), [(3000, (1, 1)), (3000, (1, 1e-12)), (100_000, (1, 1))]
)
def test_pdf_is_the_density_before_rounding(n, steps):
    joint = pmf.fit_joint((NORMAL.rvs(n, 2) / steps).round() * steps)
    assert compute_distance(joint) < 6 / n
    assert "rounded to a step of 1." in repr(joint)


def test_pdf_is_the_density_before_heaping_and_uneven_rounding():
    heaped = NORMAL.rvs(3000, 2)
    heaped[:1500] = (2 * heaped[:1500]).round() / 2
    uneven = np.log((12 * np.exp(0.4 * NORMAL.rvs(2000, 3))).round() / 12) / 0.4
    assert compute_distance(pmf.fit_joint(heaped)) < 0.003
    assert compute_distance(pmf.fit_joint(uneven)) < 0.003


@pytest.mark.parametrize(
    ("digits", "size"),
    [((9, 9), 3000), ((9, 1), 3000), ((3, 3), 3000), ((9, 9), 10**5)],
)
def test_duplicate_rows_are_discounted(digits, size):
    points = NORMAL.rvs(300, 4)[np.random.default_rng(0).integers(300, size=size)]
    points = np.column_stack(list(map(np.round, points.T, digits, strict=True)))
    joint = pmf.fit_joint(points)
    assert 200 < joint.size < 320
    assert compute_distance(joint) < 0.02


def test_weights_and_counts():
    wide = stats.multivariate_normal([0, 0], 2.5)
    points = wide.rvs(3000, 0)
    weights = NORMAL.pdf(points) / wide.pdf(points)
    joint = pmf.fit_joint(points, weights=1e-9 * weights)
    assert joint.size == pytest.approx(weights.sum() ** 2 / (weights @ weights))
    assert compute_distance(joint) < 0.005
    rounded = (2 * NORMAL.rvs(2000, 5)).round()
    rows, counts = np.unique(rounded, axis=0, return_counts=True)
    expected = pmf.fit_joint(rounded).pdf(HELD_OUT)
    assert pmf.fit_joint(rows, counts=counts).pdf(HELD_OUT) == pytest.approx(
        expected, 0.01
    )


def test_chains_have_their_effective_size():
    noise = NORMAL.rvs((4, 2000), 0)
    draws = signal.lfilter([np.sqrt(1 - 0.95**2)], [1, -0.95], noise, axis=1)
    posterior = xr.Dataset(
        {
            "beta": (("chain", "draw", "k"), draws),
            "other": (("chain", "draw"), noise[..., 0]),
        }
    )
    joint = pmf.fit_joint(
        xr.DataTree.from_dict({"posterior": posterior}), columns=["beta"]
    )
    assert joint.names == ("beta[0]", "beta[1]")
    assert 150 < joint.size < 600
    assert interval_contains(joint.marginal("beta[1]").moments()["mean"], 0)


def test_density_on_a_torus_is_continuous_at_the_bounds():
    rng = np.random.default_rng(0)
    x = rng.vonmises(0, 1, 1500)
    joint = pmf.fit_joint(
        np.c_[x, x + rng.vonmises(0, 3, 1500)], (CIRCLE, CIRCLE), periodic=True
    )
    centers = (np.arange(200) + 0.5) * 2 * np.pi / 200
    mesh = np.stack(np.meshgrid(centers, centers, indexing="ij"), axis=-1)
    expected = stats.vonmises.pdf(mesh[..., 0], 1) * stats.vonmises.pdf(
        np.diff(mesh)[..., 0], 3
    )
    assert joint.pdf(mesh).mean() * 4 * np.pi**2 == pytest.approx(1, abs=1e-3)
    assert np.abs(joint.pdf(mesh) - expected).sum() / expected.sum() < 0.17
    assert joint.pdf([-1e-9, 1]) == pytest.approx(joint.pdf([1e-9, 1 + 2 * np.pi]))
    probability = joint.probability((-1, None), (1, None))
    assert interval_contains(probability, 2 * stats.vonmises.cdf(1, 1) - 1)
    assert joint.marginal(0).periodic


def test_a_cluster_across_periodic_bounds_is_one_cluster():
    joint = pmf.fit_joint(
        0.3 * NORMAL.rvs(1000, 0), (CIRCLE, None), periodic=(True, False)
    )
    assert (
        compute_distance(
            joint, stats.multivariate_normal([0, 0], 0.09 * NORMAL.cov), 0.3 * HELD_OUT
        )
        < 0.006
    )
    assert (
        0 <= joint.rvs(1000, 0)[:, 0].min() < joint.rvs(1000, 0)[:, 0].max() < 2 * np.pi
    )


def test_a_ridge_thinner_than_any_mesh():
    distribution = stats.multivariate_normal([0, 0], [[1, 1 - 1e-8], [1 - 1e-8, 1]])
    joint = pmf.fit_joint(distribution.rvs(1000, 0))
    assert compute_distance(joint, distribution, distribution.rvs(500, 1)) < 0.006
    assert interval_contains(joint.mutual_information(), -np.log(2e-8) / 2)
    assert interval_contains(
        joint.probability((0, None), (None, 1)), stats.norm.cdf(1) - 0.5
    )


def test_an_outlier_leaves_the_bulk_intact_and_far_points_possible():
    joint = pmf.fit_joint(np.r_[NORMAL.rvs(500, 0), [[1e6, -1e5]]])
    assert compute_distance(joint) < 0.01
    assert (joint.logpdf([[1e6, -1e5], [-50, 50], [0, 1e9]]) > -300).all()


@pytest.mark.parametrize("seed", [0, 2])
def test_a_strong_field_puts_no_mass_between_its_nodes(seed):
    """Hard edges on a thin curve need a field that is large away from the data."""
    rng = np.random.default_rng(seed)
    x = rng.standard_t(2 + seed, 12_000)
    clipped = x.clip(-6, 6)
    points = np.c_[
        x, 0.4 * clipped**2 + 0.2 * np.exp(0.3 * clipped) * rng.random(x.size)
    ]
    joint = pmf.fit_joint(points)
    sample = joint.rvs(4000, 0)
    for axis in range(2):
        assert stats.ks_2samp(sample[:, axis], points[:, axis]).statistic < 0.04
    assert joint.conditional(1, 1.0).pdf(0.5) * stats.t.pdf(
        1, 2 + seed
    ) == pytest.approx(joint.pdf([1, 0.5]), 0.1)


@pytest.mark.parametrize("name", ["correlated", "banana", "clusters"])
def test_early_stopping_matches_a_search_of_every_family(name, monkeypatch):
    points = TARGETS[name].sample(1000, 7)
    joint = pmf.fit_joint(points)
    monkeypatch.setattr(search, "_MAX_ADEQUATE_GAIN", -np.inf)
    expected = pmf.fit_joint(points)
    assert joint.log_evidence == pytest.approx(expected.log_evidence, abs=0.2)
    assert joint.logpdf(points) == pytest.approx(expected.logpdf(points), abs=0.1)


def test_a_large_sample_needs_no_more_memory():
    peaks = []
    for n in (1_000_000, 4_000_000):
        points = NORMAL.rvs(n, 0)
        tracemalloc.start()
        joint = pmf.fit_joint(points)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]
    assert compute_distance(joint) < 1e-5


def collect_answers(joint):
    points = [[1.0, 0.5], [0.2, -1.0], [2.5, 3.0]]
    arrays = joint.logpdf(points), *joint.band(points), joint.marginal(1).cdf([0, 1])
    return np.r_[*arrays, joint.mutual_information().mean, joint.log_dependence]


def test_saving_and_pickling_change_nothing(fitted_target, tmp_path):
    joint = fitted_target[1]
    joint.save(tmp_path / "joint.nc")
    expected = collect_answers(joint)
    for copy in (pmf.load(tmp_path / "joint.nc"), pickle.loads(pickle.dumps(joint))):
        assert repr(copy) == repr(joint)
        assert np.allclose(collect_answers(copy), expected, rtol=1e-9)


def test_a_file_of_format_2_keeps_its_answers():
    """The file has every kind of base, with and without a field."""
    directory = Path(__file__).parent
    joint, expected = (
        pmf.load(directory / "format_2.nc"),
        pd.read_csv(directory / "format_2.csv"),
    )
    kinds = {(type(c.base), c.order > 0) for c in joint.contents.average.components}
    assert len(kinds) == 6
    points = expected[["x", "y"]].to_numpy()
    assert joint.logpdf(points) == pytest.approx(expected["logpdf"], abs=1e-9)
    assert np.log(joint.band(points)[1]) == pytest.approx(
        expected["log_upper"], abs=0.2
    )


def test_the_contours_are_the_levels_and_names_stay_text():
    frame = pd.DataFrame(NORMAL.rvs(300, 0), columns=["$ in", r"$\out$"])
    joint = pmf.fit_joint(frame)
    figure = joint.plot(prob=[0.5], numbers=False, label="a $ b $")
    main = figure.axes[1]
    figure.canvas.draw()
    [lines] = [c for c in main.collections if getattr(c, "filled", True) is False]
    assert joint.pdf(lines.get_paths()[0].vertices) == pytest.approx(
        joint.levels(0.5), 0.01
    )
    assert main.get_ylabel() == r"\$\out\$"
    plt.close(figure)


def test_a_corner_plot_has_every_pair():
    frame = pd.DataFrame(
        np.c_[NORMAL.rvs(200, 0), np.arange(200.0) ** 0.5], columns=list("abc")
    )
    figure = pmf.corner(frame, bounds={"c": (0, None)})
    assert len(figure.axes) == 6
    assert [ax.get_xlabel() for ax in figure.axes[3:]] == ["a", "b", "c"]
    assert [ax.get_ylabel() for ax in figure.axes if ax.get_ylabel()] == ["b", "c"]
    assert figure.axes[-1].get_xlim()[0] == 0
    plt.close(figure)
