"""The saddle and ell* on 16 × 16 cells, against NUTS."""

from typing import Any

import numpy as np

import pmfield as pmf
from comparisons.joint.plane import TARGETS, Array

GRIDS = pmf.Grid(0, 1, 16), pmf.Grid(0, 1, 16)
CASES = [("box", 100), ("box", 3000), ("two bumps", 100), ("two bumps", 3000)]


def sample(rng: np.random.Generator, shape: str, n: int) -> Array:
    """Points that fill the box, or two bumps that leave most of it empty."""
    if shape == "box":
        return TARGETS["box"].sample(n, int(rng.integers(2**31)))
    first, second = rng.normal(0.3, 0.06, (n, 2)), rng.normal((0.7, 0.6), 0.08, (n, 2))
    return np.where(rng.random((n, 1)) < 0.5, first, second).clip(0, 1)


def compare(rng: np.random.Generator, shape: str, n: int, order: int) -> dict[str, Any]:
    report = pmf.compare_with_nuts(
        sample(rng, shape, n), GRIDS, order, random_state=rng
    )
    diagnostics = report.chain.diagnostics
    distances = report.distances.set_index("approximation")["distance"]
    return {
        "shape": shape,
        "n": n,
        "order": order,
        "R-hat": diagnostics.rhat,
        "divergent": diagnostics.divergences / diagnostics.draws,
        "draws": diagnostics.draws,
        **distances,
        "verdict": report.verdict,
    }
