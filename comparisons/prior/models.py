"""Models to update in batches. Each has priors, a simulator and a likelihood."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
from scipy.special import expit

type Variables = dict[str, Any]

LIFETIME_LIMIT = 2.0  # Longer lifetimes are censored.


class Case(NamedTuple):
    declare_priors: Callable[[], list[Any]]
    simulate: Callable[[np.random.Generator], tuple[Any, ...]]  # Columns of all rows.
    observe: Callable[..., Any]  # It takes the variables and some rows of the columns.


def simulate_logistic(rng: np.random.Generator) -> tuple[Any, ...]:
    x = rng.normal(size=(150, 5)) + rng.normal(size=(150, 1))
    return x, rng.binomial(1, expit(x @ [1.5, -1, 0.5, 0, -0.5]))


def simulate_decay(rng: np.random.Generator) -> tuple[Any, ...]:
    time = rng.uniform(0, 4, 50)
    return time, rng.normal(3 * np.exp(-0.8 * time), 0.5)


def simulate_groups(rng: np.random.Generator) -> tuple[Any, ...]:
    group = np.arange(80) % 8
    return group, rng.normal(rng.normal(1, 0.7, 8)[group])


def simulate_counts(rng: np.random.Generator) -> tuple[Any, ...]:
    x = rng.normal(size=150)
    return x, rng.poisson(np.exp(1 + x / 2) * rng.gamma(2, 1 / 2, 150)) * (
        rng.random(150) < 0.7
    )


def simulate_outliers(rng: np.random.Generator) -> tuple[Any, ...]:
    x = rng.normal(size=(150, 8)) + 0.7 * rng.normal(size=(150, 1))
    return x, x @ rng.normal(size=8) + rng.standard_t(3, 150)


def simulate_rates(rng: np.random.Generator) -> tuple[Any, ...]:
    group = np.arange(60) % 6
    return group, rng.poisson(rng.gamma(3, 1, 6)[group])


def simulate_lifetimes(rng: np.random.Generator) -> tuple[Any, ...]:
    return (np.minimum(2 * rng.weibull(1.5, 60), LIFETIME_LIMIT),)


def simulate_doses(rng: np.random.Generator) -> tuple[Any, ...]:
    log_dose = rng.uniform(-3, 3, 60)
    return log_dose, rng.binomial(5, 0.15 + 0.85 * 0.8 * expit(1.5 * (log_dose - 0.5)))


def simulate_ratings(rng: np.random.Generator) -> tuple[Any, ...]:
    x = rng.normal(size=(125, 3))
    return x, np.digitize(rng.logistic(x @ [1, -0.5, 0.3]), [-1.5, 0, 1])


def simulate_shares(rng: np.random.Generator) -> tuple[Any, ...]:
    return (rng.multinomial(12, rng.dirichlet([4, 2, 1, 0.5], 40)),)


def simulate_clinics(rng: np.random.Generator) -> tuple[Any, ...]:
    clinic, treated = np.arange(70) % 7, rng.integers(2, size=70)
    logits = rng.normal(-0.5, 0.8, 7)[clinic] + 0.6 * treated
    return clinic, treated, rng.binomial(4, expit(logits))


def observe_doses(v: Variables, log_dose: Any, y: Any) -> Any:
    response = v["efficacy"] * pm.math.sigmoid(v["slope"] * (log_dose - v["midpoint"]))
    return pm.Binomial(
        "y", 5, v["baseline"] + (1 - v["baseline"]) * response, observed=y
    )


def declare_ratings() -> list[Any]:
    ordered = pm.distributions.transforms.ordered
    cutpoints = pm.Normal("cutpoints", [-1, 0, 1], 2, transform=ordered)
    return [cutpoints, pm.Normal("beta", 0, 2, shape=3)]


def declare_rates() -> list[Any]:
    shape, mean = pm.Gamma("shape", 2, 0.5), pm.Exponential("mean", 0.3)
    return [shape, mean, pm.Gamma("rates", shape, shape / mean, shape=6)]


DEVELOPMENT = {
    "logistic": Case(
        lambda: [pm.Normal("beta", 0, 2, shape=5)],
        simulate_logistic,
        lambda v, x, y: pm.Bernoulli("y", logit_p=x @ v["beta"], observed=y),
    ),
    "hierarchy": Case(
        lambda: [
            pm.Normal("mu", 0, 3),
            pm.HalfNormal("tau", 1),
            pm.Normal("eta", shape=8),
        ],
        simulate_groups,
        lambda v, g, y: pm.Normal("y", v["mu"] + v["tau"] * v["eta"][g], observed=y),
    ),
    "inflated counts": Case(
        lambda: [
            pm.Beta("psi", 2, 2),
            pm.Normal("beta", shape=2),
            pm.Gamma("alpha", 2, 0.5),
        ],
        simulate_counts,
        lambda v, x, y: pm.ZeroInflatedNegativeBinomial(
            "y",
            psi=v["psi"],
            mu=np.exp(v["beta"][0] + v["beta"][1] * x),
            alpha=v["alpha"],
            observed=y,
        ),
    ),
    "dose response": Case(
        lambda: [
            pm.Beta("baseline", 1, 3),
            pm.Uniform("efficacy"),
            pm.Normal("midpoint", 0, 2),
            pm.Gamma("slope", 2, 1),
        ],
        simulate_doses,
        observe_doses,
    ),
    "centred rates": Case(
        declare_rates,
        simulate_rates,
        lambda v, g, y: pm.Poisson("y", v["rates"][g], observed=y),
    ),
    "robust regression": Case(
        lambda: [
            pm.Normal("beta", 0, 2, shape=8),
            pm.HalfNormal("sigma", 2),
            pm.Gamma("nu", 2, 0.1),
        ],
        simulate_outliers,
        lambda v, x, y: pm.StudentT(
            "y", v["nu"], mu=x @ v["beta"], sigma=v["sigma"], observed=y
        ),
    ),
}
# No setting was tuned on these.
VALIDATION = {
    "decay": Case(
        lambda: [pm.HalfNormal(name, 3) for name in ("height", "rate", "sigma")],
        simulate_decay,
        lambda v, time, y: pm.Normal(
            "y", v["height"] * np.exp(-v["rate"] * time), v["sigma"], observed=y
        ),
    ),
    "censored lifetimes": Case(
        lambda: [pm.LogNormal("shape"), pm.LogNormal("scale", 1)],
        simulate_lifetimes,
        lambda v, y: pm.Censored(
            "y", pm.Weibull.dist(v["shape"], v["scale"]), 0, LIFETIME_LIMIT, observed=y
        ),
    ),
    "overdispersed shares": Case(
        lambda: [pm.Dirichlet("shares", np.ones(4)), pm.LogNormal("concentration", 2)],
        simulate_shares,
        lambda v, y: pm.DirichletMultinomial(
            "y", 12, v["concentration"] * v["shares"], observed=y
        ),
    ),
    "ordinal regression": Case(
        declare_ratings,
        simulate_ratings,
        lambda v, x, y: pm.OrderedLogistic(
            "y", x @ v["beta"], v["cutpoints"], compute_p=False, observed=y
        ),
    ),
    "clinics": Case(
        lambda: [
            pm.Normal("mu", 0, 2),
            pm.Normal("effect"),
            pm.Exponential("tau", 1),
            pm.Normal("eta", shape=7),
        ],
        simulate_clinics,
        lambda v, g, treated, y: pm.Binomial(
            "y",
            4,
            logit_p=v["mu"] + v["tau"] * v["eta"][g] + v["effect"] * treated,
            observed=y,
        ),
    ),
}
