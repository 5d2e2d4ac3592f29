"""More targets in the plane, and the mutual information of any target."""

from functools import cache
from typing import Any

import numpy as np
from scipy import stats

from comparisons.joint.plane import (
    Part,
    Target,
    chain,
    clayton,
    lattice,
    moved,
    normal,
    polar,
    student,
)


def independent(first: Any, second: Any) -> Part:
    return chain(first, lambda _: second)


def _create_arc(loc: tuple[float, float], turn: float) -> Part:
    arc = polar(stats.gamma(60, scale=1 / 60), stats.truncnorm(-3, 3, 0, 0.8))
    return moved(arc, loc, (1, 1), turn)


def _create_clusters(count: int, seed: int) -> list[Part]:
    uniform = np.random.default_rng(seed).uniform
    return [
        normal(uniform(-4, 4, 2), uniform(0.3, 0.7, 2), uniform(-0.6, 0.6))
        for _ in range(count)
    ]


_UNIT, _POSITIVE, _FREE = (0.0, 1.0), (0.0, None), (None, None)
_BANANA = chain(stats.norm(), lambda x: stats.norm(0.7 * x**2, 0.5))
_SINUSOID = chain(
    stats.uniform(0, 10), lambda x: stats.norm(np.sin(1.5 * x), 0.25 + x / 50)
)
_TRIANGLE = chain(stats.beta(1, 2), lambda x: stats.uniform(0, 1 - x + 1e-12))
_POWER = chain(stats.lognorm(0.8), lambda x: stats.lognorm(0.5, scale=x**0.8))
_SCALE = chain(stats.halfnorm(), lambda x: stats.norm(1, 0.15 + x))
_TWO_STUDENTS = [student(4, 0.5), moved(student(4, -0.3), (5, 2), (0.7, 1))]
_SOURCES = independent(stats.laplace(), stats.gumbel_r())

# The defaults were chosen with these and the zoo in view.
DEVELOPMENT = [
    Target("wave", [_SINUSOID], bounds=((0.0, 10.0), _FREE)),
    Target("turned_banana", [moved(_BANANA, (0, 0), (1, 1), 0.7)]),
    Target(
        "moons", [_create_arc((0, 0), 1.57), _create_arc((1, 0.4), -1.57)], (0.5, 0.5)
    ),
    Target("cross", [normal((0, 0), (1, 1), rho) for rho in (0.9, -0.9)], (0.5, 0.5)),
    Target("triangle", [_TRIANGLE], bounds=(_UNIT, _UNIT)),
    Target("power_law", [_POWER], bounds=(_POSITIVE, _POSITIVE)),
    Target("independent", [independent(stats.gamma(3), stats.laplace())]),
    Target("weak", [clayton(0.4, stats.norm(), stats.gumbel_r())]),
    Target("eight_clusters", _create_clusters(8, 5), (1 / 8,) * 8),
    Target("two_students", _TWO_STUDENTS, (0.6, 0.4)),
    Target("mixed_sources", [moved(_SOURCES, (0, 0), (1, 1), 0.6)]),
    Target("scale_parameter", [_SCALE], bounds=(_POSITIVE, _FREE)),
]

_LOGISTIC = chain(stats.logistic(), lambda x: stats.t(5, 2 * np.tanh(x), 0.4))
_WAITING = chain(stats.beta(2, 2), lambda x: stats.gamma(1 + 6 * x, scale=0.5))
_ARC = polar(stats.lognorm(0.25), stats.truncnorm(-2.5, 2.5, 0, 1.2))
_FLAT = independent(stats.uniform(), stats.uniform())
_FUNNEL = chain(
    stats.norm(), lambda x: stats.laplace(0, np.exp(np.clip(x, -30, 30) / 2))
)
_MODES = [normal((x, y), (0.6, 0.6), 0) for x in (-1.2, 1.2) for y in (-1.2, 1.2)]

# These were first run after the defaults were fixed.
UNSEEN = [
    Target("saturating", [_LOGISTIC]),
    Target("waiting", [_WAITING], bounds=(_UNIT, _POSITIVE)),
    Target("horseshoe", [moved(_ARC, (0, 0), (3, 1), 0.5)]),
    Target("turned_square", [moved(_FLAT, (0, 0), (1, 1), 0.5)]),
    Target("turned_funnel", [moved(_FUNNEL, (0, 0), (1, 1), 0.4)]),
    Target("four_humps", _MODES, (0.4, 0.1, 0.2, 0.3)),
    Target("cauchy", [student(1, -0.5)], nodes=2**17),
    Target(
        "ridge_and_cloud", [normal((0, 0), (1, 1), 0.99), student(6, 0)], (0.4, 0.6)
    ),
]


@cache
def mutual_information(target: Target) -> float:
    """H(x) + H(y) - H(x, y), to about 0.001 nats, from a lattice on each part.

    A margin's entropy comes from bins that are even in its normal score.
    """
    if target.name == "independent":
        return 0.0
    sizes = [round(150_000 * weight) for weight in target.weights]
    layers = zip(target.parts, sizes, strict=True)
    points = np.hstack([part.draw(*lattice(n)) for part, n in layers]).T
    density = target.pdf(points)
    points, total = points[density > 0], np.log(density[density > 0]).mean()
    quantiles = np.r_[0, stats.norm.cdf(np.linspace(-3.7, 3.7, 150)), 1]
    for column in points.T:
        widths, masses = np.diff(np.quantile(column, quantiles)), np.diff(quantiles)
        total += masses @ np.log(widths / masses)
    return float(total)
