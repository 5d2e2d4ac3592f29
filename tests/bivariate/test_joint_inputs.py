"""Any container, unit or order of the axes gives the same fit. Bad input is refused."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pmfield as pmf
from comparisons.joint.plane import TARGETS

POINTS = TARGETS["banana"].sample(150, 0)
TEST_POINTS = POINTS[:20] + 0.05
FRAME = pd.DataFrame(POINTS, columns=["a", "b"])
WEIGHTS = np.random.default_rng(0).random(150)


@pytest.fixture(scope="module")
def joint():
    return pmf.fit_joint(POINTS)


@settings(max_examples=12)
@given(
    st.sampled_from(list(TARGETS)),
    st.sampled_from([60, 400, 3000]),
    st.tuples(st.floats(-12, 12), st.floats(-12, 12)),
    st.tuples(st.floats(-1e4, 1e4), st.floats(-1e4, 1e4)),
    st.sampled_from([1, -1]),
)
def test_units_offsets_and_the_order_of_the_axes_change_nothing(
    name, n, powers, offsets, axis_step
):
    target, scales = TARGETS[name], 10 ** np.array(powers)
    points = target.sample(n, 0)

    def transform(values):
        return ((values + offsets) * scales)[:, ::axis_step]

    ends = transform(np.array(target.bounds, float).T).T
    bounds = [[None if np.isnan(end) else end for end in side] for side in ends]
    original, other = (
        pmf.fit_joint(points, target.bounds),
        pmf.fit_joint(transform(points), bounds),
    )
    test_points, log_area = points[:20], np.log(scales).sum()
    assert other.logpdf(transform(test_points)) + log_area == pytest.approx(
        original.logpdf(test_points), abs=1e-4
    )
    assert other.log_evidence + n * log_area == pytest.approx(
        original.log_evidence, abs=1e-2
    )
    assert other.log_dependence == pytest.approx(original.log_dependence, abs=1e-2)


def test_swapping_the_axes_swaps_every_answer(joint):
    other = pmf.fit_joint(POINTS[:, ::-1])
    assert np.allclose(other.band(TEST_POINTS[:, ::-1]), joint.band(TEST_POINTS))
    assert np.allclose(
        other.marginal(1).pdf(TEST_POINTS[:, 0]),
        joint.marginal(0).pdf(TEST_POINTS[:, 0]),
    )
    assert other.conditional(0, 1).mean() == pytest.approx(
        joint.conditional(1, 1).mean()
    )
    assert other.probability((1, 0)).mean == pytest.approx(
        joint.probability((0, 1)).mean
    )


@pytest.mark.parametrize(
    ("points", "options"),
    [
        (POINTS.tolist(), {}),
        (np.asfortranarray(POINTS), {}),
        (POINTS[::-1], {}),
        (FRAME, {}),
        (FRAME.astype("Float64"), {}),
        (FRAME.assign(c="text"), {"columns": ["a", "b"]}),
        (FRAME.to_xarray(), {}),
        ((POINTS[:, 0], POINTS[:, 1]), {}),
        ((FRAME["a"], FRAME["b"][::-1]), {}),
        (np.ma.masked_invalid(np.r_[POINTS, [[np.nan, 1], [2, np.inf]]]), {}),
        (np.r_[POINTS, [[np.nan, 99]]], {"weights": np.r_[np.full(150, 7), 0]}),
        (POINTS, {"counts": np.ones(150, int)}),
    ],
)
def test_containers(joint, points, options):
    assert pmf.fit_joint(points, **options).pdf(TEST_POINTS) == pytest.approx(
        joint.pdf(TEST_POINTS), 1e-5
    )


def test_integers_labels_and_the_callers_arrays():
    integers, weights = (POINTS * 10).astype(np.int16), WEIGHTS.copy()
    integers.flags.writeable = weights.flags.writeable = False
    expected = pmf.fit_joint(integers.astype(float), weights=weights).pdf(
        10 * TEST_POINTS
    )
    assert pmf.fit_joint(integers, weights=weights).pdf(
        10 * TEST_POINTS
    ) == pytest.approx(expected)
    frame = pd.DataFrame(integers, columns=["a", "b"])
    joint = pmf.fit_joint(frame, weights=pd.Series(weights)[::-1])
    test_points = pd.DataFrame(10 * TEST_POINTS, columns=["a", "b"])
    assert joint.pdf(test_points[["b", "a"]]) == pytest.approx(expected)


def test_shapes_and_edges():
    target = TARGETS["box"]
    joint = pmf.fit_joint(np.r_[target.sample(200, 0), [[0, 0], [1, 1]]], target.bounds)
    assert joint.pdf([0.5, 0.5]).shape == ()
    assert (
        joint.pdf(np.empty((0, 2))).shape
        == joint.band(np.empty((0, 2)))[0].shape
        == (0,)
    )
    assert joint.band(np.full((3, 4, 2), 0.5))[1].shape == (3, 4)
    assert joint.draws(5, 0).pdf(np.full((3, 2), 0.5)).shape == (5, 3)
    assert joint.rvs().shape == (2,)
    assert joint.rvs((2, 3), 0).shape == (2, 3, 2)
    assert joint.pdf([[-0.1, 0.5], [0.5, np.inf]]).tolist() == [0, 0]
    assert np.isnan(joint.pdf([np.nan, 0.5]))
    assert 0.3 < joint.pdf([0, 0.3]) < 6
    assert joint.probability((2, 0), (3, 1)).mean == 0


@pytest.mark.parametrize(
    ("points", "options", "message"),
    [
        (np.r_[POINTS, [[np.nan, 0]] * 3], {}, "3 of 153 values of 'x' are NaN"),
        (np.r_[POINTS, [[0, np.inf]]], {}, "1 of 151 values of 'y' are infinite"),
        (
            FRAME,
            {"bounds": {"a": (0, None)}},
            f"{(POINTS[:, 0] < 0).sum()} of 150 values of 'a' lie outside",
        ),
        (np.c_[POINTS, POINTS], {}, "two columns, not 4"),
        (POINTS[:, 0], {}, r"not the shape \(150,\)"),
        (POINTS.T, {}, r"not the shape \(2, 150\)"),
        (POINTS[:2], {}, "at least 3 points, not 2"),
        (np.empty((0, 2)), {}, "at least 3 points, not 0"),
        (
            np.c_[POINTS[:, 0], 1e6 - 0.3 * POINTS[:, 0]],
            {},
            "All 150 points lie on a straight line",
        ),
        (np.c_[POINTS[:, 0], 3 * POINTS[:, 0]].astype("f4"), {}, "straight line"),
        (np.c_[POINTS[:, 0], np.ones(150)], {}, "straight line"),
        (FRAME.assign(b="text"), {}, "real numbers"),
        (FRAME, {"columns": ["a", "z"]}, "no column 'z'"),
        (FRAME, {"bounds": {"z": (0, 1)}}, r"names \['z'\]"),
        (POINTS, {"bounds": (-9, 9)}, "for each axis"),
        (POINTS, {"periodic": True}, "two finite bounds"),
        (POINTS, {"periodic": "x"}, "True or False"),
        (POINTS, {"weights": WEIGHTS[1:]}, "149 weights for 150 rows"),
        (POINTS, {"weights": np.r_[-1, WEIGHTS[1:]]}, "1 of 150 weights are negative"),
        (
            FRAME,
            {"weights": pd.Series(WEIGHTS, range(1, 151))},
            "1 of 150 rows have no label",
        ),
        ((POINTS[:, 0], POINTS[1:, 1]), {}, "149 values of 'y' for 150 rows"),
    ],
)
def test_bad_data_are_refused(points, options, message):
    with pytest.raises(ValueError, match=message):
        pmf.fit_joint(points, **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda j: j.pdf([1, 2, 3]), r"shape \(..., 2\)"),
        (lambda j: j.marginal(2), "axis must be"),
        (lambda j: j.conditional(0, np.nan), "given must be"),
        (lambda j: j.probability((1, 0), (0, 1)), "lower > upper"),
        (lambda j: j.probability(0.5), "must be a corner"),
        (lambda j: j.levels([0.5, 95]), "1 of 2 probabilities"),
        (lambda j: j.rvs(10**12), "size must be"),
        (lambda j: j.draws(10**9), "size"),
        (lambda j: pmf.corner(np.ones((50, 13))), "2 to 12 columns, not 13"),
    ],
)
def test_bad_arguments_of_methods(joint, call, message):
    with pytest.raises(ValueError, match=message):
        call(joint)
