"""`Selection`: the probability that a member of the population is detected."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from pmfield.data.likelihood_kinds import (
    Kind,
    LocationScale,
    Normal,
    Samples,
    Table,
    evaluate_at,
)
from pmfield.data.likelihoods import read_finite_columns
from pmfield.kernels.compile import Array
from pmfield.validation import as_floats, as_scale, raise_if_any

_POINTS_PER_SPAN = 32  # At which a function is tabulated, so that a step stays sharp.
# If detection depends on the data, a row's likelihood over the probability of detection
# is a density of those data, so it is rarely far above its value at the row's peak.
# This caps that ratio, which otherwise has no limit where the probability is wrong.
_MAX_DENSITY_RATIO = 30.0
# By Markov's inequality, at most about this over r of the rows have a ratio above r.
_RATIO_TAIL_FACTOR = 3.0
_MIN_CONTRADICTING_ROWS = 3
# A row on a threshold has half the highest probability of detection, averaged over its
# likelihood. This fraction is lower, to allow for skewed likelihoods.
_MIN_THRESHOLD_PROBABILITY = 0.35
# Under a threshold on significance, only this most precise fraction of rows is faint.
_MAX_PRECISE_FRACTION = 0.6
# In each row's sds. If selection moves the rows less, its dependence does not matter.
_MAX_NEGLIGIBLE_SHIFT = 0.1
_INJECTION_MARGIN = 0.3  # In Poisson errors of the count of injections further out.
_MAX_BLOCK_COUNT, _MIN_BLOCK_SIZE = 40, 100  # Of injections, for their weights' trend.


@dataclass(frozen=True, eq=False)
class Selection:
    """The probability of detection, given the latent value.

    Parameters
    ----------
    probability : callable
        It maps an array of latent values to P(detected | value).
    depends_on : {"auto", "data", "value"}, default "auto"
        What decides detection. "data" is a cut on what was measured, such as a
        signal-to-noise ratio. With "value", members are first detected by their true
        values, and then measured with independent errors. "auto" is "data" if the
        rows look like the survivors of a threshold, and otherwise "value". It raises if
        they are posterior samples, for which the two differ and cannot be told apart.
    injections : optional
        Set by `from_injections`, in place of `probability`.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> x = rng.beta(2, 2, 4000)
    >>> x = x[rng.random(4000) < x]
    >>> rows = pmf.Likelihoods.from_binomial(rng.binomial(50, x), 50)
    >>> fit = pmf.fit(rows, selection=pmf.Selection(lambda x: x, depends_on="value"))
    >>> print(f"{fit.median():.1f}")
    0.5
    """

    probability: Callable[[Array], ArrayLike] | Table | None
    depends_on: str = "auto"
    injections: Samples | None = None

    def __post_init__(self) -> None:
        if self.depends_on not in ("auto", "data", "value"):
            raise ValueError(
                'depends_on must be "auto", "data" or "value", '
                f"not {self.depends_on!r}."
            )
        probability = self.probability
        if not (
            callable(probability) or isinstance(probability, Table) or self.injections
        ):
            raise ValueError(
                "selection must be a function of the latent value, or a Selection, "
                f"not {type(probability).__name__}."
            )

    @classmethod
    def from_injections(
        cls,
        values: ArrayLike,
        density: Any,
        generated_count: float,
        *,
        weights: ArrayLike = 1.0,
        depends_on: str = "auto",
    ) -> Selection:
        """Estimate the probability from simulated members of a known population.

        Parameters
        ----------
        values
            The true values of the injections that were detected.
        density : array_like, callable or object with `pdf`
            The density from which injections were drawn, at `values`.
        generated_count
            The number of injections that were drawn, detected or not.
        weights
            A factor on each injection, such as its own probability of detection.
        depends_on
            See `Selection`.

        Returns
        -------
        Selection

        Examples
        --------
        >>> rng = np.random.default_rng(0)
        >>> x = rng.uniform(0, 10, 50_000)
        >>> is_detected = x + rng.normal(size=x.size) > 4
        >>> selection = pmf.Selection.from_injections(x[is_detected], 0.1, x.size)
        """
        density = getattr(density, "pdf", density)
        if callable(density):
            density = density(as_floats(values, "injections"))
        (x, densities, factors), _ = read_finite_columns(
            {"injections": values, "densities": density, "weights": weights}
        )
        raise_if_any(densities <= 0, "densities", "are not positive")
        raise_if_any(factors < 0, "weights", "are negative")
        total = as_scale(generated_count, "generated_count")
        if not 2 <= np.count_nonzero(factors) <= total < np.inf:
            raise ValueError(
                f"{np.count_nonzero(factors)} injections were detected. That must be "
                f"from 2 to generated_count, which is {total:g}."
            )
        order = x.argsort()
        order = order[factors[order] > 0]
        sizes = np.array([order.size])
        samples = Samples(x[order], (factors / densities / total)[order], sizes)
        return cls(None, depends_on, samples)


def fit_weight_trend(injections: Samples) -> Callable[[Array], Array]:
    """Return a log-linear curve through the typical weights of blocks of injections."""
    values, weights, _ = injections
    # The blocks shrink towards both ends, where the values are far apart.
    fractions = (1 - np.cos(np.linspace(0, np.pi, _MAX_BLOCK_COUNT + 1)[:-1])) / 2
    starts = np.unique(fractions * values.size // _MIN_BLOCK_SIZE).astype(int)
    starts = (starts * _MIN_BLOCK_SIZE)[: max(starts.size - 1, 1)]
    sizes = np.diff(starts, append=values.size)
    centers, logs = (
        np.add.reduceat(x, starts) / sizes for x in (values, np.log(weights))
    )
    return lambda x: np.exp(np.interp(x, centers, logs))


def tabulate_selection(selection: Selection, knots: Array) -> Selection:
    """Replace a function by its values between the `knots`, which can be saved."""
    if not callable(selection.probability):
        return selection
    positions = np.linspace(0, knots.size - 1, _POINTS_PER_SPAN * (knots.size - 1) + 1)
    x = np.unique(np.interp(positions, np.arange(knots.size), knots))
    with np.errstate(all="ignore"):  # The knots reach far beyond the data.
        values = np.full(
            x.size, as_floats(selection.probability(x.copy()), "selection")
        )
    maximum = np.inf if selection.injections else 1 + 1e-9  # An estimate may pass 1.
    raise_if_any(
        ~((values >= 0) & (values <= maximum)),
        "values of selection",
        f"from {x[0]:g} to {x[-1]:g} are not probabilities",
        "Clip the function to [0, 1], or pass bounds.",
    )
    return replace(selection, probability=Table(x, values[None]))


def allow_for_injection_errors(selection: Selection) -> Selection:
    """Raise a tabulated probability where injections are few, and zero it beyond them.

    An overestimate there costs a few rows' worth of mass. An underestimate would let a
    huge, barely detectable population explain the marginal rows.
    """
    if selection.injections is None:
        return selection
    assert isinstance(selection.probability, Table)
    (x, values), detected = selection.probability, selection.injections.values
    ranks = np.searchsorted(detected, x)
    tail_counts = np.minimum(ranks, detected.size - ranks)
    errors = tail_counts.clip(1) ** -0.5 - (detected.size / 2) ** -0.5
    factors = np.exp(_INJECTION_MARGIN * errors) * (tail_counts > 0)
    return replace(selection, probability=Table(x, values * factors))


def find_positive_range(selection: Selection) -> Array:
    """Return the outermost points at which a tabulated probability is positive."""
    assert isinstance(selection.probability, Table)
    x, (values,) = selection.probability
    return x[values > 0][[0, -1]]


def average_selection(selection: Selection, edges: Array, null: float | None) -> Array:
    """Return the mean of a tabulated selection over each cell, and its value at `null`.

    That last entry is 0 if `null` is None.
    """
    assert isinstance(selection.probability, Table)
    averages = selection.probability.integrate(edges)[0] / np.diff(edges)
    at_null = [0.0] if null is None else evaluate_at(selection.probability, null)
    return np.append(averages, at_null)


def apply_selection(
    selection: Selection, likelihoods: Array, probabilities: Array
) -> Array:
    """Return the (rows, cells) likelihoods of being detected with each row's data."""
    if selection.depends_on == "value":
        return likelihoods * probabilities
    limits = _MAX_DENSITY_RATIO * _compute_typical_densities(likelihoods, probabilities)
    return np.minimum(likelihoods, limits[:, None] * probabilities)


def resolve_dependence(
    selection: Selection, kind: Kind, counts: Array, edges: Array
) -> Selection:
    """Replace "auto" by what the rows show, on the cells between `edges`."""
    if selection.depends_on != "auto":
        return selection
    probabilities = average_selection(selection, edges, None)[:-1]
    masses = kind.integrate(edges)
    if _is_too_sharp_for_data(masses / np.diff(edges), counts, probabilities):
        return replace(selection, depends_on="value")
    masses /= masses.sum(axis=1, keepdims=True).clip(1e-300)
    row_probabilities = masses @ probabilities
    is_faint = row_probabilities < _MIN_THRESHOLD_PROBABILITY * row_probabilities.max()
    has_threshold = counts[is_faint].sum() < _MIN_CONTRADICTING_ROWS
    # Injections and a detector's response describe how the data themselves arise.
    if has_threshold or selection.injections or isinstance(kind, Table):
        return replace(selection, depends_on="data")
    if not isinstance(kind, Samples):
        is_significance = _are_faint_rows_precise(kind, counts, is_faint)
        return replace(selection, depends_on="data" if is_significance else "value")
    errors = kind.estimate_values()[1]
    centers = edges[:-1] + np.diff(edges) / 2
    means = masses @ (probabilities * centers) / row_probabilities.clip(1e-300)
    shift = np.average(np.abs(means - masses @ centers) / errors, weights=counts)
    if shift > _MAX_NEGLIGIBLE_SHIFT:
        raise ValueError(
            "The fit depends on what decides detection, and these posterior samples do "
            'not show it. Pass pmf.Selection(function, depends_on="data") if it is the '
            'data behind the samples, as with a signal-to-noise ratio, or "value" if '
            "it is independent of their errors."
        )
    return replace(selection, depends_on="data")


def _are_faint_rows_precise(kind: Kind, counts: Array, is_faint: np.ndarray) -> bool:
    """Whether the threshold is lower for precise rows, as one on significance is."""
    # The second array holds the standard errors, the trials or the exposures.
    precisions = kind[1] * (-1 if isinstance(kind, Normal | LocationScale) else 1)
    limit = precisions[is_faint].min()
    is_precise = (precisions > limit) | np.isclose(precisions, limit, atol=0)
    return counts[is_precise].sum() < _MAX_PRECISE_FRACTION * counts.sum()


def _is_too_sharp_for_data(
    likelihoods: Array, counts: Array, probabilities: Array
) -> bool:
    """Whether no cut on such noisy data could give these `probabilities`."""
    is_relevant = likelihoods > 1e-6 * likelihoods.max(axis=1, keepdims=True)
    densities = likelihoods * is_relevant / np.maximum(probabilities, 1e-100)
    typical = _compute_typical_densities(likelihoods, probabilities)
    ratios = densities.max(axis=1) / np.maximum(typical, 1e-200)
    order = np.argsort(-ratios)
    ranks = counts[order].cumsum()
    is_too_high = ratios[order] > _RATIO_TAIL_FACTOR * ranks[-1] / ranks
    return bool(is_too_high[ranks >= _MIN_CONTRADICTING_ROWS].any())


def _compute_typical_densities(likelihoods: Array, probabilities: Array) -> Array:
    """Return each row's peak likelihood, over its mean probability of detection."""
    peaks = likelihoods.max(axis=1)
    shapes = likelihoods / np.maximum(peaks, 1e-300)[:, None]
    return peaks * shapes.sum(axis=1) / np.maximum(shapes @ probabilities, 1e-100)
