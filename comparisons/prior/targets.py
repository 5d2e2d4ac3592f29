"""Posteriors with a known density and exact draws, on the unconstrained scale."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import stats
from scipy.special import logsumexp

from pmfield.kernels.compile import Array

# Returns draws (n, d) and their log densities.
type Target = Callable[[np.random.Generator, int], tuple[Array, Array]]
# Returns the distribution of the next column, given the earlier ones.
type Conditional = Callable[..., Any]


def create_chain(*conditionals: Conditional) -> Target:
    def sample(rng: np.random.Generator, size: int) -> tuple[Array, Array]:
        columns: list[Array] = []
        logs = np.zeros(size)
        for conditional in conditionals:
            distribution = conditional(*columns)
            columns.append(distribution.rvs(size, random_state=rng))
            logs += distribution.logpdf(columns[-1])
        return np.column_stack(columns), logs

    return sample


def create_rotation(target: Target) -> Target:
    def sample(rng: np.random.Generator, size: int) -> tuple[Array, Array]:
        x, logs = target(rng, size)
        return x @ stats.ortho_group.rvs(x.shape[1], random_state=1), logs

    return sample


def create_copula(correlation: float, *margins: Any) -> Target:
    lags = np.arange(len(margins))
    normal = stats.multivariate_normal(cov=correlation ** abs(lags[:, None] - lags))

    def sample(rng: np.random.Generator, size: int) -> tuple[Array, Array]:
        z = normal.rvs(size, random_state=rng)
        pairs = list(zip(margins, stats.norm.cdf(z).T, strict=True))
        logs = normal.logpdf(z) - stats.norm.logpdf(z).sum(axis=1)
        logs += sum(margin.logpdf(margin.ppf(u)) for margin, u in pairs)
        return np.column_stack([margin.ppf(u) for margin, u in pairs]), logs

    return sample


def create_mixture(*components: Any) -> Target:
    def sample(rng: np.random.Generator, size: int) -> tuple[Array, Array]:
        draws = np.array([c.rvs(size, random_state=rng) for c in components])
        x = draws[rng.integers(len(components), size=size), np.arange(size)]
        logs = logsumexp([c.logpdf(x) for c in components], axis=0)
        return x, logs - np.log(len(components))

    return sample


def create_funnel(size: int) -> Target:
    return create_chain(
        lambda: stats.norm(0, 3),
        *[lambda v, *_: stats.norm(0, np.exp(v / 2))] * (size - 1),
    )


def create_effect(estimate: float, error: float) -> Conditional:
    """A group's effect in a centred hierarchical model, given mu and log tau."""

    def condition(mu: Array, log_tau: Array, *_: Array) -> Any:
        weight = 1 / (1 + error**2 * np.exp(-2 * log_tau))
        return stats.norm(mu + weight * (estimate - mu), error * np.sqrt(weight))

    return condition


BANANA = create_chain(stats.norm, lambda x: stats.norm(x**2, 0.5))
DEVELOPMENT = {
    "banana": BANANA,
    "oblique banana": create_rotation(BANANA),
    "funnel": create_funnel(10),
    "oblique funnel": create_rotation(create_funnel(3)),
    "funnel of 50": create_funnel(50),
    "skewed copula": create_copula(
        0.8, stats.loggamma(0.5), stats.gumbel_r(), stats.t(5), stats.loggamma(2)
    ),
    "hierarchy": create_chain(
        lambda: stats.norm(4, 3),
        lambda _: stats.loggamma(1, loc=1.2),
        *map(
            create_effect,
            [28, 8, -3, 7, -1, 1, 18, 12],
            [15, 10, 16, 11, 9, 11, 10, 18],
            strict=True,
        ),
    ),
    "two modes": create_mixture(
        stats.multivariate_normal([-2, 0, 1], [[1, 0.6, 0], [0.6, 1, 0], [0, 0, 1]]),
        stats.multivariate_normal([3, 2, 0], 0.4),
    ),
}
# No setting was tuned on these.
VALIDATION = {
    "Rosenbrock": create_chain(
        lambda: stats.norm(1, 0.5), *[lambda *x: stats.norm(x[-1] ** 2 / 2, 0.2)] * 3
    ),
    "sine ridge": create_chain(stats.norm, lambda x: stats.norm(np.sin(2 * x), 0.25)),
    "product": create_chain(
        stats.norm, lambda _: stats.norm(), lambda a, b: stats.norm(a * b, 0.3)
    ),
    "small regression": create_chain(
        lambda: stats.loggamma(2),
        *[lambda v, *x: stats.norm(0.5 * sum(x[-1:]), np.exp(-v / 2))] * 5,
    ),
    "Student": create_mixture(stats.multivariate_t(np.zeros(5), np.eye(5) + 1, df=4)),
    "saturation": create_chain(
        lambda: stats.gumbel_r(0, 0.7),
        lambda k: stats.norm(np.logaddexp(0, k), 0.1),
        lambda *_: stats.loggamma(4),
    ),
}
