"""Extend selected terms to smooth functions, whose size the evidence sets.

A *group* is a part of the regression, a first feature and a column. Its terms are that
feature times each feature of the column, and they share a prior variance. They supply
structure that is too faint to be selected one term at a time.
"""

from collections import Counter

import numpy as np

from pmfield.inference.laplace import GaussianPrior, fit_laplace
from pmfield.kernels.compile import Array
from pmfield.transport.regression import (
    FLAT_PRECISION,
    Regression,
    RegressionLikelihood,
)
from pmfield.transport.terms import FEATURES_PER_COLUMN, evaluate_terms, find_columns

type Group = tuple[int, int, int]

_MAX_SHARED_GROUP_COUNT = 5
_VARIANCE_UPDATE_COUNT = 20
# Of a group's prior variance, in sampling variances of one of its coefficients.
_INITIAL_VARIANCE, _MIN_VARIANCE = 100.0, 1e-4


def choose_groups(regressions: list[Regression]) -> list[list[Group]]:
    """Give each column of a chain the groups of its terms, and the commonest groups.

    The elements of a vector tend to depend on the other columns in the same ways.
    """
    selected = [
        {(part, a, find_columns(b)) for part, a, b in r.terms[r.occams > 0].tolist()}
        for r in regressions
    ]
    counts = Counter(group for groups in selected for group in sorted(groups))
    shared = [g for g, n in counts.most_common(_MAX_SHARED_GROUP_COUNT) if n > 1]
    return [
        sorted(groups | {g for g in shared if max(find_columns(g[1]), g[2]) < column})
        for column, groups in enumerate(selected)
    ]


def add_groups(
    regression: Regression,
    groups: list[Group],
    y: Array,
    features: Array,
    row_weight: float,
) -> Regression:
    """Refit with every term of the groups. The last arguments are as in selection."""
    if not groups:
        return regression
    size, selected_count = FEATURES_PER_COLUMN, len(regression.terms)
    added = [(p, a, size * c + k + 1) for p, a, c in groups for k in range(size)]
    terms = np.vstack([regression.terms, added])
    design = evaluate_terms(features, terms[:, 1:])
    likelihood = RegressionLikelihood(y, design, terms[:, 0], row_weight)
    start = np.pad(regression.coefficients, (0, len(added)))

    def sum_by_group(values: Array) -> Array:
        return values[selected_count:].reshape(-1, size).sum(axis=1)

    # MacKay's updates of the variances, on the quadratic expansion at the start.
    likelihood.evaluate(start)
    gradient, (information,) = likelihood.differentiate(start)
    units = size / sum_by_group(information.diagonal())
    variances = _INITIAL_VARIANCE * units
    precisions = np.full(start.size, FLAT_PRECISION)
    for _ in range(_VARIANCE_UPDATE_COUNT):
        precisions[selected_count:] = np.repeat(1 / variances, size)
        covariance = np.linalg.inv(information + np.diag(precisions))
        determined = sum_by_group(1 - covariance.diagonal() * precisions).clip(min=1e-9)
        variances = sum_by_group((covariance @ gradient) ** 2) / determined
        variances = np.maximum(variances, _MIN_VARIANCE * units)
    result = fit_laplace(likelihood, GaussianPrior(precisions), start, tolerance=0.01)
    if not result.converged:
        return regression
    # As in Akaike's criterion, each coefficient that the data determine costs a nat.
    occams = np.r_[regression.occams, np.repeat(determined / size, size)]
    return Regression(terms, result.mode, occams)
