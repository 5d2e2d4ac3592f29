"""Times of pmf.fit and of the methods of its result."""

import os
import re
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from scipy import stats

import pmfield as pmf
from comparisons.joint import plane
from comparisons.joint.peer import getdist_density
from comparisons.peers import PEERS, fit_suftware
from comparisons.speed.timing import Timing, measure_peer_seconds, measure_seconds
from comparisons.zoo import Array, Bounds

Sampler = Callable[[np.random.Generator, int], Array]
SHAPES: dict[str, tuple[Sampler, Bounds]] = {
    "logistic": (lambda rng, n: rng.logistic(size=n), (None, None)),
    "bimodal": (
        lambda rng, n: rng.gumbel(size=n) + 6 * (rng.random(n) < 0.4),
        (None, None),
    ),
    "Wald": (lambda rng, n: rng.wald(1, 2, n), (0, None)),
    "triangle": (lambda rng, n: rng.triangular(0, 0.8, 1, n), (0, 1)),
    "comb": (
        lambda rng, n: rng.laplace(size=n) + 5 * rng.integers(6, size=n),
        (None, None),
    ),
    "heavy tails": (lambda rng, n: rng.standard_t(2, n), (None, None)),
}
FIRST_FIT_SCRIPT = "import numpy, pmfield; pmfield.fit(numpy.random.normal(size=1000))"
README = Path(__file__).parents[2] / "README.md"


def time_small_fits(rng: np.random.Generator, quick: bool) -> Iterator[Timing]:
    for shape, (draw_sample, bounds) in list(SHAPES.items())[: 1 if quick else None]:
        for n in (1000,) if quick else (100, 1000, 10_000):
            x = draw_sample(rng, n)
            case = f"{shape}, N = {n}"
            points = np.linspace(x.min(), x.max(), 100)
            seconds = measure_seconds(partial(pmf.fit, x, bounds))
            for peer, method in PEERS.items():
                job = "fit" if peer == "SUFTware" else f"fit beside {peer}"
                peer_seconds = measure_peer_seconds(lambda: method(x, bounds)(points))  # noqa: B023
                yield Timing(job, case, seconds, peer, peer_seconds)
            seconds = measure_seconds(lambda: pmf.fit(x, bounds).band(points))  # noqa: B023
            peer_seconds = measure_peer_seconds(partial(fit_suftware, x, bounds, 1000))
            yield Timing(
                "fit and band", case, seconds, "SUFTware, 1000 draws", peer_seconds
            )


def time_tied_fits(rng: np.random.Generator, quick: bool) -> Iterator[Timing]:
    for shape, (draw_sample, bounds) in list(SHAPES.items())[: 1 if quick else None]:
        for n in (1000,) if quick else (100, 1000, 10_000):
            x = draw_sample(rng, n)
            step = 10 ** np.floor(np.log10(stats.iqr(x) / 10))
            samples = {
                "rounded fit": np.round(x / step) * step,
                "fit with zeros": x * (rng.random(n) > 0.2),
            }
            for job, values in samples.items():
                seconds = measure_seconds(partial(pmf.fit, values, bounds))
                peer_seconds = measure_peer_seconds(
                    partial(PEERS["KDEpy"], values, bounds)
                )
                yield Timing(job, f"{shape}, N = {n}", seconds, "KDEpy", peer_seconds)


def time_large_fits(rng: np.random.Generator, quick: bool) -> Iterator[Timing]:
    n = 10**5 if quick else 10**7
    for shape, (draw_sample, bounds) in list(SHAPES.items())[: 1 if quick else None]:
        x = draw_sample(rng, n)
        case = f"{shape}, N = {n:.0e}"
        seconds = measure_seconds(partial(pmf.fit, x, bounds))
        times = {
            name: measure_peer_seconds(partial(PEERS[name], x, bounds))
            for name in ("KDEpy", "ArviZ")
        }
        fastest = min(times, key=lambda name: np.nan_to_num(times[name], nan=np.inf))
        yield Timing("large fit", case, seconds, fastest, times[fastest])
        yield Timing(
            "large fit, beside one pass",
            case,
            seconds,
            "x.sum()",
            measure_seconds(x.sum),
        )


def time_joint_fits(rng: np.random.Generator, quick: bool) -> Iterator[Timing]:
    for target in list(plane.TARGETS.values())[: 1 if quick else None]:
        for n in (1000,) if quick else plane.SIZES:
            arguments = target.sample(n, int(rng.integers(10**6))), target.bounds
            yield Timing(
                f"joint fit, N = {n}",
                target.name,
                measure_seconds(partial(pmf.fit_joint, *arguments), 0.15),
                "GetDist",
                measure_seconds(partial(getdist_density, *arguments), 0.15),
            )


def time_incomplete_fits(rng: np.random.Generator, quick: bool) -> Iterator[Timing]:
    for n in (1000,) if quick else (10**4, 10**5, 10**6):
        x, limit = rng.weibull(1.5, n), rng.exponential(2.2, n)
        censored = pmf.Intervals(np.minimum(x, limit), np.where(x > limit, np.inf, x))
        noise = rng.uniform(0.1, 0.3, n)
        calls = {
            "censored fit": partial(pmf.fit, censored, (0, None)),
            "noisy fit": partial(pmf.fit, x + noise * rng.normal(size=n), noise=noise),
        }
        for job, call in calls.items():
            yield Timing(job, f"N = {n:.0e}", measure_seconds(call, 0))


def time_methods(rng: np.random.Generator, quick: bool) -> Iterator[Timing]:
    n = 10**4 if quick else 10**6
    sample = rng.gumbel(size=1000)
    fit = pmf.fit(sample)
    x, u = rng.gumbel(size=n), rng.random(n)
    interp_seconds = measure_seconds(partial(np.interp, x, fit.knots, fit.logs))
    for name, argument in {
        "pdf": x,
        "logpdf": x,
        "cdf": x,
        "sf": x,
        "ppf": u,
        "rvs": n,
    }.items():
        seconds = measure_seconds(partial(getattr(fit, name), argument))
        yield Timing(
            "evaluation",
            f"{name}, {n:.0e} points",
            seconds,
            "np.interp",
            interp_seconds,
        )
    for name in ("draws", "entropy", "moments", "modes", "to_datatree"):
        yield Timing(
            "summary", f"{name}, N = 1000", measure_seconds(getattr(fit, name), 0)
        )
    for name in ("moments", "modes"):
        seconds = measure_seconds(lambda: getattr(pmf.fit(sample), name)(), 0)  # noqa: B023
        yield Timing("summary", f"fit, draws and {name}, N = 1000", seconds)


def time_threads(rng: np.random.Generator, quick: bool) -> Iterator[Timing]:
    """Wall times, which need two idle cores."""
    fit_counts = {1000: 20} if quick else {1000: 200, 10**4: 100, 10**7: 4}
    for n, fit_count in fit_counts.items():
        samples = [rng.gumbel(size=n) for _ in range(fit_count)]

        def fit_all(workers: int, samples: list[Array] = samples) -> None:
            with ThreadPoolExecutor(workers) as pool:
                list(pool.map(pmf.fit, samples))

        serial_seconds, parallel_seconds = (
            measure_seconds(partial(fit_all, workers), 1, clock=time.perf_counter)
            for workers in (1, 2)
        )
        yield Timing(
            f"{'large' if n > 10**4 else 'small'} fits on two threads",
            f"{fit_count} fits, N = {n:.0e}",
            parallel_seconds,
            "one thread",
            serial_seconds,
        )


def time_start_up(rng: np.random.Generator, quick: bool) -> Iterator[Timing]:
    """Wall times of whole processes."""

    def run_process(script: str, is_cache_empty: bool = False) -> None:
        with tempfile.TemporaryDirectory() as directory:
            environment = os.environ | {"MPLBACKEND": "agg"}
            if is_cache_empty:
                environment |= {"NUMBA_CACHE_DIR": directory, "PMFIELD_INTERPRET": "1"}
            command = [sys.executable, "-c", script]
            subprocess.run(command, check=True, env=environment, capture_output=True)

    def measure(script: str, is_cache_empty: bool = False) -> float:
        call = partial(run_process, script, is_cache_empty)
        return measure_seconds(call, 0 if quick else 2, clock=time.perf_counter)

    yield Timing("new process", "import and fit", measure(FIRST_FIT_SCRIPT))
    if not quick:
        yield Timing("first fit", "empty cache", measure(FIRST_FIT_SCRIPT, True))
        snippet = re.findall(r"```python\n(.*?)```", README.read_text("utf-8"), re.S)[0]
        cold, warm = measure(snippet, True), measure(snippet)
        yield Timing("first snippet", "empty cache", cold, "a warm run", warm)


def measure_extra_memory(rng: np.random.Generator, n: int) -> tuple[float, float]:
    """Return the peak bytes allocated in a fit of `n` values, and the input's bytes."""
    x = rng.gumbel(size=n)
    tracemalloc.start()
    pmf.fit(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak, x.nbytes
