"""Targets beyond the zoo, which guard against tuning the estimator to it."""

from scipy import stats

from comparisons.zoo import Target

_POSITIVE, _UNIT = (0.0, None), (0.0, 1.0)


def _index_by_name(*targets: Target) -> dict[str, Target]:
    return {target.name: target for target in targets}


# These were in view while the defaults were chosen. None is a normal mixture.
DEVELOPMENT = _index_by_name(
    Target("gamma_3", [stats.gamma(3)], bounds=_POSITIVE),
    Target("weibull_0.7", [stats.weibull_min(0.7)], bounds=_POSITIVE),
    Target("pareto_2", [stats.lomax(2)], bounds=_POSITIVE),
    Target("cauchy", [stats.cauchy()]),
    Target("gumbel", [stats.gumbel_r()]),
    Target("uniform", [stats.uniform()], bounds=_UNIT),
    Target("unstated_edges", [stats.uniform()]),
    Target("triangle", [stats.triang(0.3)], bounds=_UNIT),
    Target("arcsine", [stats.beta(0.5, 0.5)], bounds=_UNIT),
    Target("two_betas", [stats.beta(2, 8), stats.beta(12, 4)], (0.6, 0.4), _UNIT),
    Target(
        "two_gammas", [stats.gamma(2), stats.gamma(25, 0, 0.3)], (0.6, 0.4), _POSITIVE
    ),
    Target("two_students", [stats.t(4, -2), stats.t(4, 2, 0.5)], (0.5, 0.5)),
    Target("logistic", [stats.logistic()]),
    Target("skew_normal", [stats.skewnorm(6)]),
    Target("half_normal", [stats.halfnorm()], bounds=_POSITIVE),
    Target("inverse_gaussian", [stats.invgauss(1)], bounds=_POSITIVE),
    Target("semicircle", [stats.semicircular(0.5, 0.5)], bounds=_UNIT),
    Target("two_laplaces", [stats.laplace(-2), stats.laplace(2, 0.4)], (0.6, 0.4)),
    Target(
        "line_on_slope", [stats.expon(), stats.logistic(2, 0.04)], (0.9, 0.1), _POSITIVE
    ),
    Target(
        "ripple",
        [stats.uniform(), *(stats.beta(4, 4, k / 4, 0.25) for k in range(4))],
        (0.6, 0.1, 0.1, 0.1, 0.1),
        _UNIT,
    ),
)
# No number was tuned on these. They decided only which parts of the estimator stay.
VALIDATION = _index_by_name(
    Target("johnson_su", [stats.johnsonsu(1.5, 1.6)]),
    Target("hyperbolic_secant", [stats.hypsecant()]),
    Target("moyal", [stats.moyal()]),
    Target("flat_top", [stats.gennorm(5)]),
    Target("asymmetric_laplace", [stats.laplace_asymmetric(2)]),
    Target("normal_with_power_tail", [stats.crystalball(1, 6)]),
    Target("unstated_lognormal", [stats.lognorm(1.2)]),
    Target("unstated_exponential", [stats.expon()]),
    Target("outliers", [stats.norm(), stats.t(3, 2, 6)], (0.93, 0.07)),
    Target("shoulder", [stats.logistic(), stats.gumbel_r(3, 0.8)], (0.7, 0.3)),
    Target(
        "three_peaks", [stats.logistic(4 * k, 0.5) for k in range(3)], (0.5, 0.3, 0.2)
    ),
    Target("log_logistic", [stats.fisk(3)], bounds=_POSITIVE),
    Target("rayleigh", [stats.rayleigh()], bounds=_POSITIVE),
    Target("gompertz", [stats.gompertz(0.05)], bounds=_POSITIVE),
    Target("half_cauchy", [stats.halfcauchy()], bounds=_POSITIVE),
    Target("two_rates", [stats.expon(), stats.expon(0, 12)], (0.7, 0.3), _POSITIVE),
    Target(
        "bathtub",
        [stats.weibull_min(0.8), stats.weibull_min(7, 0, 9)],
        (0.3, 0.7),
        _POSITIVE,
    ),
    Target("logit_normal", [stats.johnsonsb(0.8, 0.9)], bounds=_UNIT),
    Target("trapezoid", [stats.trapezoid(0.15, 0.6)], bounds=_UNIT),
    Target("cut_normal", [stats.truncnorm(-0.8, 2.2, 4 / 15, 1 / 3)], bounds=_UNIT),
    Target("p_values", [stats.uniform(), stats.beta(0.4, 6)], (0.75, 0.25), _UNIT),
    Target("plateau", [stats.beta(2, 2), stats.uniform(0.55, 0.2)], (0.7, 0.3), _UNIT),
)
