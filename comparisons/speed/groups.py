"""Times of pmf.fit_groups, and of tabulating and saving its result."""

import tempfile
import tracemalloc
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import pmfield as pmf
from comparisons.speed.timing import Timing, measure_seconds


def fit_shifted_groups(
    rng: np.random.Generator, group_count: int, group_size: int
) -> Any:
    labels = np.arange(group_count).repeat(group_size)
    return pmf.fit_groups(rng.gumbel(rng.normal(size=group_count)[labels]), labels)


def time_groups(rng: np.random.Generator, quick: bool) -> Iterator[Timing]:
    labels = np.arange(4).repeat(30 if quick else 250)
    y = np.round(rng.gamma(3, 3, labels.size) + labels)
    yield Timing(
        "tied groups",
        f"fit and table, {labels.size} rows in 4 groups",
        measure_seconds(lambda: pmf.fit_groups(y, labels).table(), 0),
        "4 fits with moments",
        measure_seconds(lambda: [pmf.fit(x).moments() for x in np.split(y, 4)], 0),
    )

    # Each call gets a new result, which has cached nothing.
    count = 5 if quick else 100
    results = [fit_shifted_groups(rng, count, 50) for _ in range(2)]
    seconds = measure_seconds(lambda: results.pop().table(), 0)
    yield Timing("table", f"{count} groups of 50 rows", seconds)

    with tempfile.TemporaryDirectory() as directory:
        path, groups = Path(directory) / "groups.nc", fit_shifted_groups(rng, 3, 100)
        for job, call in {"save": groups.save, "load": pmf.load}.items():
            seconds = measure_seconds(partial(call, path))
            yield Timing(job, "3 groups of 100 rows", seconds)


def measure_table_memory(rng: np.random.Generator, group_count: int) -> float:
    """Return the peak bytes allocated by `table`, for groups of 50 rows."""
    groups = fit_shifted_groups(rng, group_count, 50)
    tracemalloc.start()
    groups.table()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak
