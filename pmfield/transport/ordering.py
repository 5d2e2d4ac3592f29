"""The order of the columns in a chain of location-scale regressions.

In a banana or a funnel, one column is a simple function of the other plus noise. The
reverse regression has two modes, so it captures less of their mutual information.
"""

import numpy as np
from scipy.linalg import orth
from scipy.stats import differential_entropy

from pmfield.kernels.compile import Array
from pmfield.transport.terms import Indices, create_features

_MAX_VALUE_COUNT = 50_000  # A larger sample is thinned.
_REWEIGHTING_COUNT = 2
_MIN_RESIDUAL = 1e-6  # In sds. It keeps the log of an exact fit finite.


def order_columns(x: Array, ranks: Indices | None = None) -> Indices:
    """Put first the column that best explains the others, relative to the reverse.

    Columns with a lower rank precede all those with a higher one.
    """
    x = x[:: x.size // _MAX_VALUE_COUNT + 1]
    informations = np.array([_estimate_informations(x, k) for k in range(x.shape[1])])
    np.fill_diagonal(informations, 0)
    advantages = informations - informations.T
    correlations = np.corrcoef(x.T) - np.eye(x.shape[1])
    nonlinear = informations + np.log1p(-(correlations**2).clip(max=1 - 1e-9)) / 2
    order, remaining = [], list(range(x.shape[1]))
    while remaining:
        block = np.ix_(remaining, remaining)
        # A column that explains more than the two neighbours in a chain is a hub, such
        # as a group's scale, even if no single pair shows a direction.
        hub_scores = np.sort(nonlinear[block].clip(min=0))[:, :-2].sum(axis=1)
        totals = advantages[block].sum(axis=1) + hub_scores
        if ranks is not None:
            totals[ranks[remaining] > ranks[remaining].min()] = -np.inf
        order.append(remaining.pop(totals.argmax()))
    return np.array(order)


def _estimate_informations(x: Array, column: int) -> Array:
    """Return the entropy of each column that its regression on `column` removes."""
    predictor = x[:, [column]]
    basis = orth(create_features(predictor).evaluate(predictor))
    products = (basis[:, :, None] * basis[:, None]).reshape(len(x), -1)
    residuals = x - np.median(x, axis=0)
    for _ in range(_REWEIGHTING_COUNT):
        weights = np.exp(-2 * _fit_log_scales(residuals, basis))
        grams = (weights.T @ products).reshape(x.shape[1], basis.shape[1], -1)
        totals = ((weights * x).T @ basis)[..., None]
        residuals = (
            x - basis @ (np.linalg.pinv(grams, hermitian=True) @ totals)[..., 0].T
        )
    log_scales = _fit_log_scales(residuals, basis)
    with np.errstate(divide="ignore"):
        entropies = differential_entropy([x, residuals * np.exp(-log_scales)], axis=1)
    return np.nan_to_num(
        entropies[0] - entropies[1] - log_scales.mean(axis=0), neginf=0, posinf=0
    )


def _fit_log_scales(residuals: Array, basis: Array) -> Array:
    return basis @ (basis.T @ np.log(np.abs(residuals) + _MIN_RESIDUAL))
