"""Timing of a call."""

import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Timing(NamedTuple):
    job: str
    case: str
    seconds: float
    peer: str = ""
    peer_seconds: float = np.nan


def measure_seconds(
    call: Callable[[], Any],
    budget_seconds: float = 0.3,
    *,
    clock: Callable[[], float] = time.process_time,
) -> float:
    """Return the minimum time of repeated calls, after one warm-up call."""
    times: list[float] = []
    with warnings.catch_warnings(action="ignore"):
        while len(times) < 2 or (sum(times[1:]) < budget_seconds and len(times) < 200):
            start = clock()
            call()
            times.append(clock() - start)
    return min(times[1:])


def measure_peer_seconds(call: Callable[[], Any]) -> float:
    """Return `measure_seconds(call)`, or NaN if the peer fails on these data."""
    try:
        return measure_seconds(call)
    except ValueError, RuntimeError:
        return np.nan
