"""Targets beyond the zoo: edges, steps, crossings, heavy tails, outlying groups."""

import numpy as np
from scipy import stats

from comparisons.conditional.zoo import (
    Target,
    get_group_effect,
    make_mixture,
    make_single,
)

_NORMAL = stats.norm
_POSITIVE = (0.0, None)
_UNRELATED = (
    make_single(stats.expon(-1, 1)),
    make_single(stats.t(3)),
    make_single(stats.uniform(-2, 3)),
    make_mixture(0.3, _NORMAL(-2, 0.3), _NORMAL(1, 1)),
    make_single(_NORMAL(3, 2)),
)

FURTHER: dict[str, Target] = {
    target.name: target
    for target in (
        Target(
            "laplace",
            lambda t: make_single(stats.laplace(np.cos(4 * t), 0.3 + 0.5 * t)),
        ),
        Target("skew_flips", lambda t: make_single(stats.pearson3(3 * t - 1.5, t, 1))),
        Target("box", lambda t: make_single(stats.uniform(t, 1 + t))),
        Target("fast", lambda t: make_single(_NORMAL(np.sin(30 * t), 0.3))),
        Target("step", lambda t: make_single(_NORMAL(2.0 * (t > 0.43), 0.5))),
        Target("tight", lambda t: make_single(_NORMAL(np.exp(2 * t), 0.003))),
        Target(
            "three",
            lambda t: [
                (0.3, _NORMAL(t - 3, 0.4)),
                (0.4, _NORMAL(np.sin(5 * t), 0.5)),
                (0.3, _NORMAL(3, 0.3 + 0.5 * t)),
            ],
        ),
        Target(
            "unstated_bound",
            lambda t: make_single(stats.lognorm(0.5 + 0.7 * t, 0, 1 + t)),
        ),
        Target("tails_thin", lambda t: make_single(stats.t(1.5 + 20 * t**3))),
        Target(
            "exponential",
            lambda t: make_single(stats.expon(scale=np.exp(np.sin(4 * t)))),
            bounds=_POSITIVE,
        ),
        Target(
            "crossing",
            lambda t: make_mixture(
                0.5, stats.gumbel_r(4 * t - 2, 0.4), stats.logistic(2 - 4 * t, 0.25)
            ),
        ),
        Target(
            "log_of_t",
            lambda t: make_single(_NORMAL(np.log(t), 0.3)),
            stats.lognorm(1.2),
        ),
        Target(
            "outliers",
            lambda t: make_mixture(0.93, _NORMAL(3 * t, 0.3), _NORMAL(1.5, 4)),
        ),
        Target(
            "groups_skewed",
            lambda g: make_single(
                stats.skewnorm(
                    2 + 1.5 * get_group_effect(g, 0), get_group_effect(g, 1) / 2
                )
            ),
            (1,) * 8,
        ),
        Target(
            "groups_gamma",
            lambda g: make_single(
                stats.gamma(
                    np.exp(1 + get_group_effect(g, 0) / 2),
                    0,
                    np.exp(get_group_effect(g, 1) / 3),
                )
            ),
            (1, 2, 3) * 4,
            _POSITIVE,
        ),
        Target("groups_two", lambda g: make_single(stats.t(4, 0.4 * g)), (1, 3)),
        Target(
            "groups_boxes",
            lambda g: make_single(stats.uniform(get_group_effect(g, 0), 2)),
            (1,) * 4,
        ),
        Target(
            "groups_odd_one",
            lambda g: (
                make_single(_NORMAL())
                if g
                else make_mixture(0.5, _NORMAL(-2, 0.4), _NORMAL(2, 0.4))
            ),
            (1,) * 6,
        ),
        Target("groups_unlike", lambda g: _UNRELATED[g], (1,) * 5),
        Target(
            "groups_far",
            lambda g: make_single(
                stats.logistic(
                    300 * get_group_effect(g, 0), np.exp(get_group_effect(g, 1))
                )
            ),
            (1,) * 7,
        ),
    )
}
