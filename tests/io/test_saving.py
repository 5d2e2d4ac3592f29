import gzip
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from scipy import stats

import pmfield as pmf
from pmfield.io import storage

X = np.random.default_rng(0).gamma(2, 1, 200)
FITS = {
    "plain": lambda: pmf.fit(X),
    "circle": lambda: pmf.fit(X.round(1), (0, 5), periodic=True),
    "survival": lambda: pmf.fit(
        pmf.Intervals(X, np.where(X > 3, np.inf, X)),
        (0, None),
        truncation=(X / 3, None),
    ),
    "reference": lambda: pmf.fit(X, (0, None), reference=lambda x: stats.expon.pdf(x)),
    "heaps": lambda: pmf.fit(np.r_[[0] * 50, X.round(), X[:90]], (0, None)),
    "counts": lambda: pmf.fit(X.round()),
    "constant": lambda: pmf.fit([2, 2, 2]),
    "paper": lambda: pmf.fit(X, (0, 12), order=2, ell=1.0),
}
ROOT = Path(__file__).parent
FORMAT_1_DIRECTORY = ROOT / "format_1"
FORMAT_1_ANSWERS = json.loads((FORMAT_1_DIRECTORY / "answers.json").read_text())
POINTS = np.linspace(0, 6, 13)


def compute_answers(fit):
    return np.r_[
        fit.pdf(POINTS),
        fit.cdf(POINTS),
        fit.pmf(POINTS),
        *fit.band(POINTS),
        fit.quantile([0.1, 0.5, 0.9]).draws.ravel(),
        fit.logpdf(POINTS),
    ]


@pytest.mark.parametrize("name", FITS)
def test_round_trips_give_identical_answers(name, tmp_path):
    fit = FITS[name]()
    fit.save(tmp_path / "fit.nc")
    copies = pmf.load(str(tmp_path / "fit.nc")), pickle.loads(pickle.dumps(fit))
    expected = compute_answers(fit)
    for copy in copies:
        assert np.array_equal(compute_answers(copy), expected)
        assert repr(copy) == repr(fit)
        assert name == "constant" or copy.evidence().identical(fit.evidence())


def test_format_1_still_opens():
    fit = pmf.load(FORMAT_1_DIRECTORY / "first.nc")
    assert fit.size == 200
    assert fit.log_evidence == pytest.approx(-303.5071581317, abs=1e-9)
    assert fit.pdf(1.0) == pytest.approx(0.4217839180, abs=1e-9)
    lower, upper = fit.quantile(0.5).interval(0.99)
    assert lower < fit.median() < upper


def open_fixture(name, tmp_path, directory=FORMAT_1_DIRECTORY):
    """Return a result from its file, from its pickle, and after saving it again."""
    path = tmp_path / "old.nc"
    path.write_bytes(gzip.decompress((directory / f"{name}.nc.gz").read_bytes()))
    pickled = gzip.decompress((directory / f"{name}.pickle.gz").read_bytes())
    loaded = pmf.load(path)
    loaded.save(tmp_path / "new.nc")
    return loaded, pickle.loads(pickled), pmf.load(tmp_path / "new.nc")


@pytest.mark.parametrize("name", sorted(set(FORMAT_1_ANSWERS) - {"wrong_masses"}))
def test_every_kind_of_format_1_keeps_its_answers(name, tmp_path):
    expected = FORMAT_1_ANSWERS[name]
    for fit in open_fixture(name, tmp_path):
        assert fit.pdf(expected["points"]) == pytest.approx(expected["pdf"], rel=1e-9)
        assert fit.log_evidence == pytest.approx(expected["log_evidence"], abs=1e-8)
        assert fit.weights == pytest.approx(expected["weights"])
        assert (fit.size, fit.step) == (expected["size"], expected["step"])
        assert list(fit.identified) == expected["identified"]
        assert fit.notes == expected["notes"]
    # Bands and estimates that come from draws have Monte Carlo error.
    is_sampled = name in ("noisy", "survival", "rounded")
    band = np.array([fit.band(expected["points"]), expected["band"]])[..., is_sampled:]
    assert band[0] == pytest.approx(band[1], rel=0.25 if is_sampled else 0.03)
    (mean, sd), median = expected["median"], fit.quantile(0.5)
    assert (median.mean, median.sd) == pytest.approx((mean, sd), abs=0.25 * sd)
    assert fit.evidence(next(iter(fit.weights))).sizes["component"] == 25
    if expected["log_departure"] is not None:
        assert fit.log_departure == pytest.approx(expected["log_departure"])


LATER_ANSWERS = {
    f"{path.parent.name}/{name}": answers
    for path in sorted(ROOT.glob("format_[2-9]/answers.json"))
    for name, answers in json.loads(path.read_text()).items()
}


@pytest.mark.parametrize("case", LATER_ANSWERS)
def test_later_formats_keep_their_answers(case, tmp_path):
    (directory, name), expected = case.split("/"), LATER_ANSWERS[case]
    for result in open_fixture(name, tmp_path, ROOT / directory):
        if "text" in expected:
            assert repr(result) == expected["text"]
        if "cdf" in expected:
            fit = result
            if name == "joint":
                fit = result.marginal(0)
            elif name == "conditional":
                fit = result.at(np.datetime64("2020-03-10"))
            assert fit.cdf([0, 1, 2, 4]) == pytest.approx(expected["cdf"], rel=1e-9)
            assert np.allclose(fit.band([1, 2]), expected["band"], rtol=0.1)
            assert fit.notes == expected["notes"]


def test_a_dated_fit_of_format_2_keeps_its_answers(tmp_path):
    for fit in open_fixture("dated", tmp_path, ROOT / "format_2"):
        assert str(fit.median()).startswith("2020-03-02 14:55:33.53")
        assert fit.cdf("2020-03-03") == pytest.approx(0.6296680106, abs=1e-9)


def test_a_format_1_fit_with_wrong_masses_is_fitted_again(tmp_path):
    for fit in open_fixture("wrong_masses", tmp_path):
        assert fit.sf(5) == pytest.approx(500 / 986, abs=0.01)


def test_a_bayes_factor_does_not_depend_on_the_priors_of_a_saved_fit(tmp_path):
    saved, x = (
        open_fixture("plain", tmp_path)[0],
        np.random.default_rng(0).gamma(2, 1, 150),
    )
    refitted, other = pmf.fit(x), pmf.fit(X[-50:])
    assert abs(saved.log_evidence - refitted.log_evidence) > 0.05
    assert pmf.log_bayes_factor(saved, other) == pytest.approx(
        pmf.log_bayes_factor(refitted, other)
    )


def test_a_fit_made_from_draws(tmp_path):
    grid = pmf.Grid(0, 12, 30)
    draws = pmf.saddle(grid.counts(X), grid, 1.0).draws(200, 0)
    pmf.Fit.from_draws(draws).save(tmp_path / "fit.nc")
    fit = pmf.load(tmp_path / "fit.nc")
    assert fit.pdf(grid.centers) == pytest.approx(draws.density.mean(axis=0))
    ends = np.quantile(draws.density, [0.05, 0.95], axis=0)
    assert np.array(fit.band(grid.centers))[:, :9] == pytest.approx(
        ends[:, :9], rel=1e-3
    )


def test_saving_keeps_a_private_file_private(tmp_path):
    (path := tmp_path / "fit.nc").touch(0o600)
    pmf.fit(X).save(path)
    assert path.stat().st_mode & 0o777 == 0o600
    with pytest.raises(FileNotFoundError, match=r"missing/fit\.nc"):
        pmf.fit(X).save(tmp_path / "missing" / "fit.nc")


def test_damaged_foreign_and_newer_files(tmp_path):
    path, fit = tmp_path / "fit.nc", pmf.fit(X)
    fit.save(path)
    content, dataset = path.read_bytes(), xr.load_datatree(path)
    newer = dataset.copy()
    newer.attrs["pmfield_format"] = 99
    flipped = bytearray(content)
    flipped[content.index(fit.knots.tobytes()) + 20] ^= 1
    for damaged in (content[: len(content) // 2], b"", b"text", flipped):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="damaged"):
            pmf.load(path)
    for other, message in (
        (newer, "version 99, which is newer"),
        (dataset.dataset.drop_vars("float64"), "damaged"),
        (xr.Dataset({"a": 1}), "not a saved pmfield fit"),
    ):
        other.to_netcdf(path)
        with pytest.raises(ValueError, match=message):
            pmf.load(path)


@pytest.mark.parametrize(
    "value",
    [
        np.arange(24, dtype=np.float32).reshape(2, 3, 4).T,
        np.array([np.nan, -np.inf, -0.0, 5e-324]),
        np.array([2**63 - 1, -(2**63)]),
        np.array([[True, False]]),
        np.empty((0, 3), np.uint8),
        np.array([["", "a/b"], ["\n\u03c3", "NaN"]]),
        np.array([], str),
        *(np.nan, -np.inf, 0.1 + 0.2, 2**63 - 1, True, "", "\u03c3", {}),
    ],
)
def test_a_record_keeps_each_value_and_its_type(value, tmp_path):
    record = {"first": np.ones(2, np.float32), "a/b": {"value": value}}
    storage.write_record("fit", record, tmp_path / "record.nc")
    loaded = storage.read_record(tmp_path / "record.nc")[1]["a/b"]["value"]
    assert type(loaded) is type(value)
    np.testing.assert_array_equal(loaded, value, strict=True)


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    path, write = tmp_path / "fit.nc", Path.write_bytes
    pmf.fit(X).save(path)
    before = path.read_bytes()

    def fail_after_partial_write(self, content):
        write(self, bytes(content)[:100])
        raise OSError("No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fail_after_partial_write)
    with pytest.raises(OSError, match="No space"):
        pmf.fit(X + 1).save(path)
    assert path.read_bytes() == before
    assert list(tmp_path.iterdir()) == [path]
