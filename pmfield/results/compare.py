"""Divergences between two fits."""

from collections.abc import Callable

import numpy as np

from pmfield.core.density import Density
from pmfield.core.estimate import Estimate
from pmfield.data.time_encoding import NUMERIC_ENCODING
from pmfield.kernels.compile import Array
from pmfield.results.dated import DatedFit
from pmfield.results.fit import Fit
from pmfield.univariate.posterior import FieldPosterior

type Divergence = Callable[[Density, Density], float]


def kl_divergence(first: Fit | DatedFit, second: Fit | DatedFit) -> Estimate:
    """Estimate the Kullback-Leibler divergence: the mean of log(p / q) under p.

    Parameters
    ----------
    first, second
        The fits of p and of q.

    Returns
    -------
    Estimate
        In nats. It is infinite if `first` has mass outside the bounds of `second`, or
        an atom at a value that `second` could not record.

    Examples
    --------
    >>> x, y = np.random.default_rng(0).normal(size=(2, 5000))
    >>> round(float(pmf.kl_divergence(pmf.fit(x), pmf.fit(y + 1))), 1)
    0.5
    """
    first, second = as_numeric_fits(first, second)
    (lower, upper), (other_lower, other_upper) = first.support(), second.support()
    is_contained = lower >= other_lower and upper <= other_upper
    if not (is_contained or first.periodic or second.periodic):
        return _summarize_pairs(first, second, lambda p, q: np.inf)
    divergence = _create_divergence(lambda log_ratio: log_ratio, first, second)
    return _summarize_pairs(first, second, divergence)


def js_divergence(first: Fit | DatedFit, second: Fit | DatedFit) -> Estimate:
    """Estimate the Jensen-Shannon divergence.

    Parameters
    ----------
    first, second
        Two fits, in either order.

    Returns
    -------
    Estimate
        From 0 to log 2 nats.

    Examples
    --------
    >>> x, y = np.random.default_rng(0).normal(size=(2, 1000))
    >>> round(float(pmf.js_divergence(pmf.fit(x), pmf.fit(y + 20))), 1)
    0.7
    """

    def compute_integrand(log_ratio: Array) -> Array:
        return (np.log(2) - np.logaddexp(0, -log_ratio)) / 2

    first, second = as_numeric_fits(first, second)
    forward = _create_divergence(compute_integrand, first, second)
    backward = _create_divergence(compute_integrand, second, first)
    return _summarize_pairs(first, second, lambda p, q: forward(p, q) + backward(q, p))


def _create_divergence(
    integrand: Callable[[Array], Array], first: Fit, second: Fit
) -> Divergence:
    """Return the function of draws p and q that averages integrand(log(p / q)) under p.

    At a value that has a probability, the ratio is that of the two probabilities.
    """
    values, lower, upper = _list_discrete_cells(first, second)
    posterior = second.contents.posterior

    def evaluate_on_curve(p: Density, q: Density, x: Array) -> Array:
        log_q = q.logpdf(x)
        if isinstance(posterior, FieldPosterior) and posterior.grid.tails.any():
            # A draw's tail can be far lighter than that of the estimate.
            log_q = np.logaddexp(log_q, posterior.compute_log_contamination(x))
        is_in_cell = x < np.r_[-np.inf, upper][np.searchsorted(lower, x)]
        return np.where(is_in_cell, 0.0, integrand(p.logpdf(x) - log_q))

    def compute_divergence(p: Density, q: Density) -> float:
        with np.errstate(divide="ignore", invalid="ignore"):
            at_atoms = np.zeros(p.atoms.values.size)
            total = p.expect_parts(lambda x: evaluate_on_curve(p, q, x), at_atoms)
            if not values.size:
                return total
            p_masses, q_masses = (
                np.where(lower < upper, d.mass_between(lower, upper), d.pmf(values))
                for d in (p, q)
            )
            terms = p_masses * integrand(np.log(p_masses) - np.log(q_masses))
            return total + float(terms[p_masses > 0].sum())

    return compute_divergence


def _list_discrete_cells(*fits: Fit) -> tuple[Array, Array, Array]:
    """Return the values to compare by probability, and the ends of their cells."""
    arrays = [fit.atoms.values for fit in fits]
    if all(fit.quantizer is not None for fit in fits):
        arrays += [fit.contents.tie_model.values for fit in fits]
    values = np.unique(np.concatenate(arrays))
    if values.size > 1:  # The fits may write one value with different roundoff.
        gaps = np.diff(values)
        tolerances = np.minimum(1e-7 * abs(values[1:]), 1e-4 * gaps.max())
        values = values[np.r_[True, gaps > tolerances]]
    cells = np.array([fit.contents.tie_model.find_cells(values) for fit in fits])
    lower, upper = cells[:, 0].min(axis=0), cells[:, 1].max(axis=0)
    midpoints = (values[1:] + values[:-1]) / 2  # Overlapping cells are divided here.
    lower[1:] = np.maximum(lower[1:], np.minimum(upper[:-1], midpoints))
    upper[:-1] = np.minimum(upper[:-1], lower[1:])
    return values, lower, upper


def as_numeric_fits(*fits: Fit | DatedFit) -> list[Fit]:
    for fit in fits:
        if not isinstance(fit, Fit | DatedFit):
            raise ValueError(
                f"Only fits of one column can be compared, not a {type(fit).__name__}. "
                "Pass what pmf.fit returns, one group, or a marginal."
            )
    encodings = [getattr(fit, "time_encoding", NUMERIC_ENCODING) for fit in fits]
    if len({encoding.kind for encoding in encodings}) > 1:
        raise ValueError("Both fits must be of numbers, of dates or of durations.")
    if len({encoding.offset for encoding in encodings}) > 1:
        raise ValueError(
            "The fits count days from different origins, because one resolves "
            "nanoseconds. Subtract one date from both samples, and fit the durations."
        )
    return [fit.days if isinstance(fit, DatedFit) else fit for fit in fits]


def _summarize_pairs(first: Fit, second: Fit, divergence: Divergence) -> Estimate:
    if first.periodic or second.periodic:
        is_same_period = np.isclose(np.ptp(first.knots), np.ptp(second.knots), atol=0)
        if not (first.periodic and second.periodic and is_same_period):
            raise ValueError(
                "A periodic fit can only be compared with one of the same period."
            )
    # The reversal keeps the pairs independent if both fits have the same seed.
    others = reversed(second._unrounded.summary_draws)
    return first._unrounded.summary(lambda p: max(divergence(p, next(others)), 0.0))
