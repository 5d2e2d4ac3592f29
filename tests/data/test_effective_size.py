"""`size` is the effective sample size, in every entry point."""

import arviz as az
import numpy as np
import pytest
import xarray as xr
from scipy.signal import lfilter

import pmfield as pmf
from pmfield.data.effective_size import compute_autocorrelation_time, split_chains
from pmfield.data.points import get_named_columns
from pmfield.data.table import read_table

ROW_COUNT = 2000
CORRELATION = 0.8
EFFECTIVE_SIZE = ROW_COUNT * (1 - CORRELATION) / (1 + CORRELATION)
NOISE = np.random.default_rng(0).normal(size=(2, ROW_COUNT))
SERIES = lfilter([1], [1, -CORRELATION], NOISE)
TIMES = np.linspace(0, 1, ROW_COUNT)

# Each fits two columns. Trends and group means must not count as autocorrelation.
ENTRY_POINTS = {
    "fit": lambda x, **options: pmf.fit(x[0], **options),
    "joint": lambda x, **options: pmf.fit_joint(x.T, **options),
    "interleaved groups": lambda x, **options: pmf.fit_groups(
        x[:, : ROW_COUNT // 2].T.ravel(), ["a", "b"] * 1000, **options
    ),
    "consecutive groups": lambda x, **options: pmf.fit_groups(
        x[0] + 9 * (TIMES > 0.5), TIMES > 0.5, **options
    ),
    "conditional": lambda x, **options: pmf.fit_conditional(
        9 * TIMES + x[0] * (0.5 + TIMES), TIMES, **options
    ),
}


@pytest.mark.parametrize("fit", ENTRY_POINTS.values(), ids=ENTRY_POINTS)
def test_size_matches_that_of_autoregressive_series(fit):
    assert fit(SERIES, dependent=True).size == pytest.approx(EFFECTIVE_SIZE, rel=0.35)
    assert fit(NOISE, dependent=True).size > 0.8 * ROW_COUNT


def test_independent_series_show_no_dependence():
    x, y = lfilter([1], [1, -0.98], NOISE)
    assert pmf.fit_joint((x, y), dependent=True).log_dependence < 3
    assert pmf.fit_conditional(y, x, dependent=True).log_bayes_factor < 3
    assert pmf.fit_groups(y, TIMES > 0.5, dependent=True).log_bayes_factor < 3


def test_duplicates_do_not_add_to_size():
    assert pmf.fit(np.tile(NOISE[0, :200], 3)).size == pytest.approx(200)


@pytest.fixture
def trace():
    draws = SERIES.T.reshape(4, -1, 2)
    posterior = xr.Dataset(
        {"beta": (("chain", "draw", "k"), draws)},
        {"chain": range(4), "draw": range(draws.shape[1])},
    )
    return xr.DataTree.from_dict({"posterior": posterior})


@pytest.mark.parametrize(
    "stack",
    [
        lambda trace: az.extract(trace),
        lambda trace: az.extract(trace, keep_dataset=True),
        lambda trace: az.extract(trace, num_samples=ROW_COUNT, random_seed=0),
        lambda trace: trace["posterior"]["beta"].stack(sample=["draw", "chain"]),
        lambda trace: trace["posterior"]["beta"].to_series().unstack("k"),
    ],
)
def test_stacked_draws_are_read_as_chains(trace, stack):
    times = []
    for points in (trace, stack(trace)):
        table = read_table(get_named_columns(points))
        chains = split_chains(table, table.responses[1].lower)
        times.append(compute_autocorrelation_time(chains))
    assert times[1] == times[0] > 5


def test_entry_points_detect_stacked_draws(trace):
    draws = az.extract(trace)
    assert pmf.fit_joint(draws).size == pmf.fit_joint(trace).size < ROW_COUNT / 5
    assert pmf.fit(draws[0]).size < ROW_COUNT / 5
    assert pmf.fit_conditional(draws[0], draws[1]).size < ROW_COUNT / 5
