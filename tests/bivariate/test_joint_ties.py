"""Joint fits with point masses, discrete columns and outliers agree with the sample."""

import pickle

import numpy as np
import pytest
from scipy import integrate, special, stats

import pmfield as pmf
from comparisons.joint.pairs import compute_misfit

POSITIVE = (0, None)
FILL_VALUE = 9.97e36  # The default of netCDF.
RHO = 0.7
NORMAL_INFORMATION = -np.log(1 - RHO**2) / 2


def sample_normal(size, rho=RHO, seed=0):
    rng = np.random.default_rng(seed)
    return rng.multivariate_normal([0, 0], [[1, rho], [rho, 1]], size).T.copy()


@pytest.fixture(scope="module")
def zero_inflated():
    """30% of the rows are (0, 0), and the others are log-normal."""
    is_zero = np.random.default_rng(1).random(1000) < 0.3
    points = np.exp(sample_normal(1000) / 2) * ~is_zero
    return points, pmf.fit_joint(points.T, (POSITIVE, POSITIVE))


@pytest.mark.parametrize(
    "transform",
    [
        lambda x: np.r_[1000, x[1:]],
        lambda x: np.r_[[FILL_VALUE] * 20, x[20:]],
        lambda x: np.exp(2 * x) * (x > 0),
        lambda x: np.exp(3 * x).round(),
        lambda x: x > 1,
    ],
    ids=["outlier", "fill values", "zeros", "skewed counts", "binary"],
)
def test_an_awkward_margin_is_not_taken_for_dependence(transform):
    x, y = sample_normal(300, rho=0, seed=1)
    joint = pmf.fit_joint((transform(x), y))
    assert joint.log_dependence < 0
    assert joint.mutual_information().interval()[0] == 0
    assert joint.mutual_information().mean < 0.01


def test_log_dependence_is_invariant_to_monotone_maps():
    x, y = sample_normal(200, rho=0.3)
    expected = pmf.fit_joint((x, y)).log_dependence
    assert expected > 3
    assert pmf.fit_joint((np.exp(3 * x), y**3)).log_dependence == pytest.approx(
        expected, abs=0.05
    )


@pytest.mark.parametrize("count", [1, 30])
def test_fill_values_leave_the_other_rows_intact(count):
    x, y = sample_normal(500)
    x[:count] = FILL_VALUE
    joint = pmf.fit_joint((x, y))
    expected = np.mean((x <= 0) & (y <= 0))
    assert float(joint.probability(None, (0, 0))) == pytest.approx(expected, abs=0.02)
    assert joint.conditional("y", 1.0).median() == pytest.approx(RHO, abs=0.15)
    expected = stats.multivariate_normal([0, 0], [[1, RHO], [RHO, 1]]).pdf([0, 0])
    assert joint.pdf([0, 0]) == pytest.approx(expected, rel=0.25)


def test_a_point_mass_is_in_every_answer(zero_inflated):
    (x, y), joint = zero_inflated
    fraction = np.mean(x == 0)
    at_origin = joint.probability(None, (0, 0))
    assert at_origin.mean == pytest.approx(fraction, abs=0.01)
    assert at_origin.sd == pytest.approx(np.sqrt(0.3 * 0.7 / 1000), rel=0.5)
    assert float(joint.probability((0, 0))) == pytest.approx(1 - fraction, abs=0.01)
    assert np.mean(joint.rvs(10_000, 0) == 0) == pytest.approx(fraction, abs=0.02)
    assert joint.conditional("y", 0).pmf(0) > 0.97
    assert joint.conditional("y", 2).median() == pytest.approx(2**RHO, rel=0.1)
    expected = stats.bernoulli.entropy(fraction) + (1 - fraction) * NORMAL_INFORMATION
    assert joint.mutual_information().mean == pytest.approx(expected, abs=0.07)
    assert f"Point masses hold {fraction:.0%} of the values of 'x'." in joint.notes
    assert compute_misfit(joint, x, y) < 0.5


def test_the_marginal_of_a_column_with_a_point_mass_is_its_own_fit(zero_inflated):
    (x, _), joint = zero_inflated
    thresholds = np.array([0, 0.5, 1, 2])
    expected = pmf.fit(x, POSITIVE).cdf(thresholds)
    assert joint.marginal(0).cdf(thresholds) == pytest.approx(expected)
    actual = [float(joint.probability(None, (t, None))) for t in thresholds[:2]]
    assert actual == pytest.approx(expected[:2], abs=0.005)


def test_point_masses_survive_saving_and_pickling(zero_inflated, tmp_path):
    (x, y), joint = zero_inflated
    points = np.c_[x, y][:20]
    joint.save(tmp_path / "joint.nc")
    loaded = pmf.load(tmp_path / "joint.nc")
    assert np.allclose(loaded.band(points), joint.band(points))
    assert np.allclose(loaded.rvs(20, 0), joint.rvs(20, 0))
    draws = joint.draws(3, 0)
    assert np.allclose(pickle.loads(pickle.dumps(draws)).pdf(points), draws.pdf(points))


def test_a_point_mass_along_a_line():
    x, y = sample_normal(1000)
    joint = pmf.fit_joint((x.clip(min=0), y))
    assert joint.conditional("y", 0).mean() == pytest.approx(y[x < 0].mean(), abs=0.06)
    expected = stats.norm.cdf(-RHO / np.sqrt(1 - RHO**2))
    assert joint.conditional("x", 1).pmf(0) == pytest.approx(expected, abs=0.05)


def test_mutual_information_with_a_binary_column():
    rng = np.random.default_rng(1)
    labels = rng.integers(2, size=500)
    joint = pmf.fit_joint((labels, rng.normal(size=500) + 3 * labels))

    def integrand(y):
        return special.entr((stats.norm.pdf(y) + stats.norm.pdf(y, 3)) / 2)

    expected = integrate.quad(integrand, -10, 13)[0] - stats.norm.entropy()
    information = joint.mutual_information()
    assert information.mean == pytest.approx(expected, abs=0.07)
    assert information.draws.max() <= np.log(2)


def test_mutual_information_of_a_logarithmic_ridge():
    rng = np.random.default_rng(5)
    x = rng.exponential(size=1000)
    joint = pmf.fit_joint((x, np.log(x) + rng.normal(0, 0.05, 1000)), (POSITIVE, None))
    expected = stats.gumbel_l.entropy() - stats.norm(0, 0.05).entropy()
    assert joint.mutual_information().mean == pytest.approx(expected, abs=0.3)


def test_counts_take_only_possible_values():
    x, y = (1.3 * sample_normal(1000) + 3).round().clip(0)
    joint = pmf.fit_joint((x, y))
    points = joint.rvs(1000, 0)
    assert (points >= 0).all() and (points % 1 == 0).all()
    expected = np.mean((x <= 2) & (y <= 3))
    assert float(joint.probability(None, (2, 3))) == pytest.approx(expected, abs=0.02)
    expected = np.mean(y[x == 3] == 3)
    assert joint.conditional("y", 3).pmf(3) == pytest.approx(expected, abs=0.06)


def test_a_range_of_rounded_hours_wraps_round_the_day():
    rng = np.random.default_rng(0)
    hours = (rng.vonmises(0, 1, 1000) * 12 / np.pi).round() % 24
    y = np.cos(hours * np.pi / 12) + rng.normal(size=1000)
    joint = pmf.fit_joint((hours, y), ((0, 24), None), periodic=(True, False))
    expected = np.mean(np.isin(hours, [23, 0, 1]) & (y > 1))
    actual = joint.probability((22, 1), (1, None))
    assert float(actual) == pytest.approx(expected, abs=0.025)


def test_ties_states_what_repeated_rows_mean():
    points = (2 * sample_normal(300)).round().T
    assert pmf.fit_joint(points).size == 300
    counts = np.unique(points, axis=0, return_counts=True)[1]
    joint = pmf.fit_joint(points, ties="duplicates")
    assert joint.size == pytest.approx(300**2 / (counts @ counts))
    marginal = pmf.fit_joint(points, ties="discrete").marginal(0)
    assert marginal.atoms.masses.sum() == pytest.approx(1)
    with pytest.raises(ValueError, match="ties must be one of"):
        pmf.fit_joint(points, ties="ignore")
