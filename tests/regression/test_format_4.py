"""Results saved in formats 2 to 4. `tests/io` checks more of their answers."""

import gzip
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure

import pmfield as pmf


@pytest.fixture
def load_fixture(tmp_path):
    def load(kind):
        compressed = (Path(__file__).parent / f"{kind}_2.nc.gz").read_bytes()
        (tmp_path / "saved.nc").write_bytes(gzip.decompress(compressed))
        return pmf.load(tmp_path / "saved.nc")

    return load


def test_results_of_format_2_give_their_old_answers(load_fixture):
    groups, model = load_fixture("groups"), load_fixture("conditional")
    assert list(groups) == ["box", "peaks"]
    # The expected values are those that release 0.2.0 gives for these files.
    actual = groups["peaks"].pdf(2), groups.contrast("box", "peaks").sd
    assert actual == pytest.approx((0.547687831, 0.226341624), rel=1e-7)
    actual = model.cdf(0, 90), model.pdf(2, 90), model.quantile(0.9, 90).sd
    assert actual == pytest.approx((0.404905538, 0.162449966, 0.634004093), rel=1e-7)


def test_interpolation_between_many_values_is_accurate(load_fixture):
    model, t = load_fixture("conditional"), np.linspace(0, 360, 1100)
    assert model.cdf(2, t)[::100] == pytest.approx(model.cdf(2, t[::100]), abs=2e-3)


def test_old_results_are_plotted(load_fixture):
    assert load_fixture("groups").plot(Figure().subplots(), kind="ridge").lines
    assert load_fixture("conditional").plot(Figure().subplots()).lines


@pytest.mark.parametrize("method", ["to_pymc", "check", "effects", "average"])
def test_methods_that_need_the_current_model_ask_for_a_refit(load_fixture, method):
    with pytest.raises(ValueError, match="Refit"):
        getattr(load_fixture("conditional"), method)()
