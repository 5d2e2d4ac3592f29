"""Known laws of several covariates. They must never be used for tuning."""

import numpy as np
import pandas as pd
from scipy import stats

from comparisons.conditional.regression_zoo import Mixture, Target, get_effects


def _build_lifetimes(t: pd.DataFrame) -> Mixture:
    arm = t.g0.cat.codes
    log_scale = 1 - 1.2 * t.x0**2 + 0.6 * arm * t.x1 + get_effects(t.g1, 0.25, seed=1)
    return [(1, stats.weibull_min(1.2 + 0.8 * arm, scale=np.exp(log_scale)))]


def _build_threshold(t: pd.DataFrame) -> Mixture:
    median = 1.5 * (t.x0 > 0.6) + 4 * np.maximum(t.x1 - 0.4, 0) + np.sqrt(t.x2)
    return [(1, stats.laplace(median, 0.3 + 0.4 * t.x1))]


def _build_contamination(t: pd.DataFrame) -> Mixture:
    mean, share = np.sin(9 * t.x0) * (0.5 + t.x1), 0.02 + 0.2 * t.x2**2
    return [(1 - share, stats.norm(mean, 0.4)), (share, stats.norm(mean + 1, 2))]


def _build_ten_covariates(t: pd.DataFrame) -> Mixture:
    location = 2 * t.x0 + np.sin(6 * t.x1) + 3 * t.x2 * t.x3 + get_effects(t.g1, 0.4, 2)
    return [(1, stats.gumbel_r(location, np.exp(0.8 * t.x4 - 0.3 * t.g0.cat.codes)))]


VALIDATION_TARGETS = {
    target.name: target
    for target in (
        Target("lifetimes", _build_lifetimes, 3, (2, 12), (0, None)),
        Target("threshold", _build_threshold, 4, correlation=0.4),
        Target("contamination", _build_contamination, 3, (3,)),
        Target("ten_covariates", _build_ten_covariates, 8, (3, 20)),
    )
}
