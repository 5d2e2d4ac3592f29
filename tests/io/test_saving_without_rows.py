"""A result saved with include_rows=False: it holds no row, and keeps its answers."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import pmfield as pmf
from pmfield.io.storage import read_record

RNG = np.random.default_rng(0)
# An odd size makes the median a row, and the last value is an outlier.
X = np.r_[RNG.gamma(4, size=200), 61.23456789]
Y = np.r_[X[:-1] ** 2 / 8 + RNG.normal(size=200), -40.987654321]
ENTRIES, FAVOURITES = X * RNG.random(201) / 2, RNG.gamma(4, size=40)
WITH_ATOMS = np.r_[np.zeros(80), np.repeat(X[:3], [2, 3, 4]), X[3:115]]
LEVELS = RNG.choice(FAVOURITES, 300, p=RNG.dirichlet(np.ones(40)))
# The values of each case, its other arguments, and any further values of its rows.
CASES = {
    "plain": (X, {}, []),
    "bounded": (X / 70, {"bounds": (0, 1)}, []),
    "periodic": (X % 7, {"bounds": (0, 7), "periodic": True}, []),
    "weighted": (X, {"weights": 1 + ENTRIES}, []),
    "censored": (X, {"events": X < 7, "truncation": (ENTRIES, None)}, ENTRIES),
    "noisy": (X, {"noise": ENTRIES / 5}, ENTRIES / 5),
    "atoms": (WITH_ATOMS, {"bounds": (0, None)}, []),
    "levels": (LEVELS, {}, []),
    "uneven rounding": (
        np.pi * np.exp(np.round(np.log(X), 1)),
        {"ties": "rounding"},
        [],
    ),
    "lattice": (1000.1234 + 0.7 * np.round(X), {}, []),
}
JOINT_CASES = {"curved": (X, Y), "atoms": (WITH_ATOMS, Y), "reversed": (Y[:-1], X[:-1])}


@pytest.fixture(scope="module")
def save_case(tmp_path_factory):
    @cache
    def save(name, is_joint=False):
        if is_joint:
            fit = pmf.fit_joint(JOINT_CASES[name])
        else:
            fit = pmf.fit(CASES[name][0], **CASES[name][1])
        path = tmp_path_factory.mktemp("saved") / "fit.nc"
        fit.save(path, include_rows=False)
        return fit, path

    return save


def list_numbers(record):
    for value in record.values():
        if isinstance(value, dict):
            yield from list_numbers(value)
        elif np.asarray(value).dtype.kind == "f":
            yield np.ravel(value)


def find_leaks(rows, arrays):
    """Return the values of fewer than five rows that the arrays hold, to roundoff."""
    values, counts = np.unique_counts(rows)
    numbers = np.sort(np.concatenate(list(arrays)))
    values, margins = values[counts < 5], 1e-11 * abs(values[counts < 5])
    first, last = numbers.searchsorted([values - margins, values + margins])
    return values[first < last].tolist()


@pytest.mark.parametrize("name", CASES)
def test_file_holds_no_row(save_case, name):
    fit, path = save_case(name)
    values, _, others = CASES[name]
    rows, record = np.r_[values, others], read_record(path)[1]
    assert find_leaks(rows, list_numbers(fit._to_record()))
    arrays = list(list_numbers(record))
    if (cells := record.get("quantizer")) and not cells["step"]:
        # An edge may be halfway to another value.
        arrays += [2 * cells[edge] - cells["values"] for edge in ("lower", "upper")]
    assert find_leaks(rows, arrays) == []
    assert not any(character.isdigit() for character in record["summary"]["notes"])


@pytest.mark.parametrize("name", CASES)
def test_answers_are_kept(save_case, name):
    fit, path = save_case(name)
    loaded, x = pmf.load(path), fit.ppf([0.1, 0.3, 0.5, 0.7, 0.9])
    assert (loaded.size, loaded.weights) == (fit.size, fit.weights)
    assert loaded.log_evidence == fit.log_evidence
    has_rare_values = name in ("atoms", "levels", "uneven rounding")
    tolerance = 0.05 if has_rare_values else 0.002
    np.testing.assert_allclose(loaded.cdf(x), fit.cdf(x), atol=tolerance)
    np.testing.assert_allclose(loaded.survival(x).sd, fit.survival(x).sd, rtol=0.1)
    if not has_rare_values:
        np.testing.assert_allclose(loaded.pdf(x), fit.pdf(x), rtol=0.01)
        np.testing.assert_allclose(loaded.band(x), fit.band(x), rtol=0.1, atol=1e-3)


def test_methods_that_need_rows_say_so(save_case):
    fit, path = save_case("censored")
    loaded = pmf.load(path)
    for call in (
        loaded.evidence,
        loaded.check,
        lambda: pmf.log_bayes_factor(fit, loaded),
    ):
        with pytest.raises(ValueError, match="include_rows=False"):
            call()
    assert loaded.identified == pytest.approx(fit.identified, abs=0.3)
    assert loaded.quantile(0.9999).extrapolated
    assert not loaded.survival(4).extrapolated
    assert loaded.plot(Figure().gca()).lines


def test_dated_fit_keeps_its_dates(tmp_path):
    fit = pmf.fit(pd.Timestamp("2024-03-01") + pd.to_timedelta(X, "D"))
    fit.save(tmp_path / "fit.nc", include_rows=False)
    numbers = list_numbers(read_record(tmp_path / "fit.nc")[1])
    days = fit.days.contents.observations.exact.lower
    assert find_leaks(days, numbers) == []
    error = pmf.load(tmp_path / "fit.nc").median() - fit.median()
    assert abs(error) < np.timedelta64(20, "m")


def test_tiny_sample_is_refused(tmp_path):
    with pytest.raises(ValueError, match="size of 10 or more, not 4"):
        pmf.fit(X[:4]).save(tmp_path / "fit.nc", include_rows=False)


@pytest.mark.parametrize("name", JOINT_CASES)
def test_joint_file_holds_no_row_and_keeps_its_answers(save_case, name):
    joint, path = save_case(name, is_joint=True)
    loaded, arrays = pmf.load(path), list(list_numbers(read_record(path)[1]))
    rows = loaded.contents.axes.reorder(np.array(JOINT_CASES[name]))
    for axis, values in zip(loaded.contents.axes.pair, rows, strict=True):
        # A curve's domain extends by 1 beyond the standardised rows.
        scores = axis.standardize(values)
        for encoded in (values, scores, scores - 1, scores + 1):
            assert find_leaks(encoded, arrays) == []
    points = np.transpose(JOINT_CASES[name])[100:140]
    assert np.median(abs(loaded.logpdf(points) - joint.logpdf(points))) < 0.02
    np.testing.assert_allclose(
        loaded.band(points[:3]), joint.band(points[:3]), rtol=0.1, atol=1e-3
    )
    assert loaded.marginal(0).median() == pytest.approx(
        joint.marginal(0).median(), 0.02
    )


@pytest.mark.parametrize("null", [None, 0])
def test_file_of_likelihoods_holds_no_row_or_label(null, tmp_path):
    estimates = pd.Series(Y, [f"patient {index}" for index in range(Y.size)])
    errors = 0.3 + ENTRIES / 9
    fit = pmf.fit(pmf.Likelihoods.from_normal(estimates, errors), null=null)
    fit.save(tmp_path / "fit.nc", include_rows=False)
    record = read_record(tmp_path / "fit.nc")[1]
    assert find_leaks(np.r_[Y, errors], list_numbers(record)) == []
    assert "patient" not in str(record)
    loaded = pmf.load(tmp_path / "fit.nc")
    np.testing.assert_allclose(loaded.cdf([1, 3]), fit.cdf([1, 3]), atol=0.002)


def test_small_group_with_its_own_fit_is_saved_with_the_shared_estimate(tmp_path):
    y, labels = np.r_[X[:200], 30 + X[:9] / 10], ["a", "b"] * 100 + ["small"] * 9
    groups = pmf.fit_groups(y, labels, pooling=False)
    with pytest.warns(UserWarning, match=r"groups \['small'\]"):
        groups.save(tmp_path / "groups.nc", include_rows=False)
    numbers = list_numbers(read_record(tmp_path / "groups.nc")[1])
    assert find_leaks(y[200:], numbers) == []
    loaded = pmf.load(tmp_path / "groups.nc")
    assert "'small'" in loaded.notes[-1]
    for label in groups:
        assert loaded[label].median() == pytest.approx(groups[label].median(), abs=0.1)


def test_small_group_that_the_shared_models_exclude_is_named(tmp_path):
    y, labels = np.r_[X[:200], np.full(9, 30.0)], [*"abcd" * 50, *["small"] * 9]
    with pytest.raises(ValueError, match=r"groups \['small'\].*Merge or drop"):
        pmf.fit_groups(y, labels).save(tmp_path / "groups.nc", include_rows=False)


@pytest.mark.parametrize(
    ("values", "bounds"), [(X, None), (WITH_ATOMS, (0, None)), (LEVELS, None)]
)
def test_regression_record_holds_no_response(values, bounds):
    values = values[: Y.size]
    model = pmf.fit_conditional(values, Y[: values.size], bounds)
    assert find_leaks(values, list_numbers(model._to_record()))
    assert not find_leaks(values, list_numbers(model._to_record(False)))
