import multiprocessing
import subprocess
import sys
import tracemalloc
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import dask.array as da
import numpy as np
import pytest
from distributed import Client, LocalCluster
from numpy.testing import assert_allclose
from scipy import stats

import pmfield as pmf
from pmfield.data import tally

N = 400_000
SAMPLERS = {
    "cauchy": lambda rng: rng.standard_cauchy(N),
    "outlier": lambda rng: np.r_[rng.normal(size=N), 1e12],
    "wide lognormal": lambda rng: rng.lognormal(0, 3, N),
    "far clusters": lambda rng: rng.normal(size=N) + rng.choice([0, 3e5, 1e6], N),
    "narrow peak": lambda rng: np.r_[
        rng.normal(size=N), rng.normal(1.3, 1e-7, N // 20)
    ],
}


@pytest.mark.parametrize("shape", SAMPLERS)
def test_histogram_summary_agrees_with_sorting(shape, monkeypatch):
    x = SAMPLERS[shape](np.random.default_rng(0))
    histogram_fit = pmf.fit(x)
    assert stats.kstest(x, histogram_fit.cdf).statistic < 1.2 / np.sqrt(N)
    points = np.quantile(x, np.linspace(0.01, 0.99, 99))
    assert_allclose(
        pmf.fit(-x[::-1]).pdf(-points), histogram_fit.pdf(points), rtol=1e-4
    )
    monkeypatch.setattr(tally, "LARGEST_SORTED", np.inf)
    assert (
        np.median(np.abs(histogram_fit.logpdf(points) - pmf.fit(x).logpdf(points)))
        < 0.003
    )


def test_a_point_mass_is_found_in_large_data():
    x = np.r_[np.random.default_rng(0).normal(size=N), np.full(1000, 0.7)]
    values, masses = pmf.fit(x).atoms
    assert values.tolist() == [0.7]
    assert masses == pytest.approx([1000 / 401_000], rel=0.01)


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.int32])
def test_large_data_are_not_copied(dtype):
    x = np.random.default_rng(0).normal(0, 1000, 2 * 10**7).astype(dtype)
    pmf.fit(x[:N])
    tracemalloc.start()
    fit = pmf.fit(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.1 * x.nbytes
    assert fit.std() == pytest.approx(1000, rel=0.002)


def test_dask_gives_the_in_memory_answer():
    x, points = np.random.default_rng(0).standard_t(3, N), np.linspace(-5, 5, 21)
    options = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "processes": False,
        "protocol": "tcp://",
    }
    with LocalCluster(n_workers=2, **options) as cluster, Client(cluster):
        for data in (x, x[:500]):
            lazy = da.from_array(data, chunks=data.size // 7)
            assert_allclose(
                pmf.fit(lazy).pdf(points), pmf.fit(data).pdf(points), rtol=1e-8
            )
        zero_inflated = np.maximum(x, 0)
        lazy_fit = pmf.fit(da.from_array(zero_inflated, chunks=N // 7))
        assert_allclose(lazy_fit.atoms, pmf.fit(zero_inflated).atoms, rtol=1e-9)
        assert pmf.fit(lazy[lazy > 0]).size == np.count_nonzero(data > 0)
        with pytest.raises(ValueError, match="2 of 500 values are NaN"):
            pmf.fit(da.where(da.arange(500) < 2, np.nan, lazy))


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("workers", ["threads", "fork", "spawn"])
def test_fits_in_workers(workers):
    samples = [np.random.default_rng(seed).gumbel(size=300) for seed in range(8)]
    expected = [pmf.fit(x).logs for x in samples]
    if workers == "threads":
        pool = ThreadPoolExecutor(4)
    else:
        pool = ProcessPoolExecutor(2, multiprocessing.get_context(workers))
    with pool:
        for fit, logs in zip(pool.map(pmf.fit, samples), expected, strict=True):
            assert np.array_equal(fit.logs, logs)


def test_fit_imports_neither_pymc_nor_matplotlib():
    code = (
        "import sys, pmfield; pmfield.fit([1.2, 2.9, 3.1, 4.7, 8.3]).entropy();"
        "slow_imports = {'pymc', 'pytensor', 'matplotlib', 'scipy.interpolate'};"
        "assert not slow_imports & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
