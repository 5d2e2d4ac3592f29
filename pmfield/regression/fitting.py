"""The entry points `fit_conditional` and `fit_groups`."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from pmfield.data.likelihoods import Likelihoods
from pmfield.data.reading import Intervals
from pmfield.data.support import Bounds, Duration
from pmfield.data.table import describe_omitted_rows
from pmfield.fitting import Times
from pmfield.regression.autocorrelation import estimate_autocorrelation_time
from pmfield.regression.conditional_fit import ConditionalFit, CovariateValues, accept_t
from pmfield.regression.contents import Contents
from pmfield.regression.effects import (
    Terms,
    compute_dependence,
    compute_relations,
    name_term,
    parse_excluded,
    parse_included,
)
from pmfield.regression.group_fits import GroupFits
from pmfield.regression.interface import Inference, Options
from pmfield.regression.observations import find_identified_range
from pmfield.regression.partitions import read_partitioned_sample, split_request
from pmfield.regression.reading import Request, build_request, read_sample


@accept_t
def fit_conditional(
    y: ArrayLike | Times | Intervals | Likelihoods,
    covariates: CovariateValues,
    bounds: Bounds = None,
    *,
    period: float | Duration | Mapping[Any, float | Duration] | None = None,
    data: Any = None,
    counts: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    events: ArrayLike | None = None,
    truncation: tuple[Any, Any] | None = None,
    noise: Any = None,
    missing: str = "raise",
    ties: str = "auto",
    dependent: bool = False,
    include: Terms = None,
    exclude: Terms = None,
    pooling: bool = True,
) -> ConditionalFit:
    """Estimate p(y | covariates). The evidence says which covariate changes what.

    Parameters
    ----------
    y : array_like, Intervals, Likelihoods or str
        Numbers, dates or durations; `Intervals` for bins and censoring; or
        `Likelihoods` for latent values.
    covariates : table, 2-D array, list of columns or names, or one column
        At most 100 columns. Numbers, dates and durations have smooth effects. Text,
        booleans and categoricals are factors, with at most 20,000 levels. A single
        covariate may also be passed as `t`.
    bounds : (lower, upper), optional
        The support of `y`. None is an unbounded side.
    period : float, duration, or a mapping of those by column, optional
        The length of a covariate's cycle, such as 360 or "365.25D".
    data : table, optional
        A data frame of any library, or a dict. Every argument with one entry per row
        may then be the name of one of its columns. The rows of a Dask DataFrame stay on
        the active cluster.
    counts, weights, events, truncation, noise, missing, ties : optional
        As in `fit`.
    dependent : bool, default False
        Whether the rows are a series whose residuals are autocorrelated.
    include, exclude : term, list of terms, or mapping from terms to aspects, optional
        Effects to force in, or to leave out. A term is a covariate's name, a pair of
        names, or "interactions". The aspects are "location", "scale", "shape" and
        "atoms", and one alone stands for that aspect of every covariate. A term alone
        is included in the location, or excluded from every aspect and interaction.
    pooling : bool, default True
        Whether the levels of each factor are shrunk towards each other.

    Returns
    -------
    ConditionalFit
        The density of `y` at any values of the covariates, with its posterior.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> table = pd.DataFrame({"age": rng.uniform(0, 10, 400), "sex": ["F", "M"] * 200})
    >>> table["height"] = rng.normal(2 * table["age"] + 3 * (table["sex"] == "M"))
    >>> model = pmf.fit_conditional("height", ["age", "sex"], data=table)
    >>> model.ppf(0.5, {"age": [2, 8], "sex": "M"}).round()
    array([ 7., 19.])
    """
    options = {
        "bounds": bounds,
        "counts": counts,
        "weights": weights,
        "events": events,
        "truncation": truncation,
        "noise": noise,
        "missing": missing,
        "dependent": dependent,
    }
    request = build_request(y, covariates, data, options, period)
    return ConditionalFit(
        _fit_request(request, ties, include, exclude, pooling, compute_dependence)
    )


def fit_groups(
    y: ArrayLike | Times | Intervals | Likelihoods,
    labels: ArrayLike | Sequence[Hashable],
    bounds: Bounds = None,
    *,
    data: Any = None,
    counts: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    events: ArrayLike | None = None,
    truncation: tuple[Any, Any] | None = None,
    noise: Any = None,
    missing: str = "raise",
    ties: str = "auto",
    dependent: bool = False,
    include: str | Sequence[str] | None = None,
    exclude: str | Sequence[str] | None = None,
    pooling: bool = True,
) -> GroupFits:
    """Estimate the density of `y` in each group, sharing what the evidence allows.

    Parameters
    ----------
    y : array_like, Intervals, Likelihoods or str
        As in `fit_conditional`.
    labels : array_like, str or list of those
        The group of each row, or several such columns. A categorical keeps its order,
        and other labels keep the order in which they first appear.
    bounds : (lower, upper), optional
        The support of `y`. None is an unbounded side.
    data : table, optional
        As in `fit_conditional`.
    counts, weights, events, truncation, noise, missing, ties : optional
        As in `fit`.
    dependent : bool, default False
        Whether the rows of each group are an autocorrelated series. One autocorrelation
        time is estimated for all the groups.
    include, exclude : str or list of str, optional
        The aspects in which the groups must differ, or must not: "location", "scale",
        "shape" or "atoms".
    pooling : bool, default True
        Whether the groups are shrunk towards each other.

    Returns
    -------
    GroupFits
        A mapping from each label to its `Fit`, with comparisons between the groups.

    Examples
    --------
    >>> y = np.random.default_rng(0).normal([0, 3], size=(200, 2)).ravel()
    >>> groups = pmf.fit_groups(y, ["control", "treated"] * 200)
    >>> print(f"{groups['treated'].mean() - groups['control'].mean():.0f}")
    3
    """
    options = {
        "bounds": bounds,
        "counts": counts,
        "weights": weights,
        "events": events,
        "truncation": truncation,
        "noise": noise,
        "missing": missing,
        "dependent": dependent,
    }
    request = build_request(y, labels, data, options, is_grouped=True)
    return GroupFits(
        _fit_request(request, ties, include, exclude, pooling, compute_relations)
    )


def _fit_request(
    request: Request,
    ties: str,
    include: Terms,
    exclude: Terms,
    pooling: bool,
    compute_probabilities: Callable[[Inference], dict[str, float]],
) -> Contents:
    from pmfield.regression.engine.inference import infer_regression

    if not isinstance(pooling, bool | np.bool_):
        raise ValueError(f"pooling must be True or False, not {pooling!r}.")
    if partitioned := split_request(request):
        sample, autocorrelation_time = read_partitioned_sample(*partitioned), 1.0
    else:
        sample, table = read_sample(request)
        autocorrelation_time = estimate_autocorrelation_time(
            table, sample.rows.x, sample.covariates.columns
        )
    covariates = sample.covariates
    included = parse_included(include, covariates)
    excluded = parse_excluded(exclude, covariates)
    if conflicts := sorted(included & excluded):
        names = [
            (name_term(indices, covariates), aspect) for indices, aspect in conflicts
        ]
        raise ValueError(
            f"{len(names)} effects are both included and excluded: {names}."
        )
    options = Options(ties, included, excluded, bool(pooling), autocorrelation_time)
    inference = infer_regression(
        sample.source, covariates.columns, sample.support, sample.time_encoding, options
    )
    notes = (*inference.notes, *describe_omitted_rows(sample.omitted_count))
    totals, squares = sample.level_sums
    kish_sizes = totals * (totals / squares)
    return Contents(
        inference._replace(notes=notes),
        sample.support,
        covariates,
        sample.name,
        sample.time_encoding,
        compute_probabilities(inference),
        find_identified_range(sample.rows),
        group_sizes=kish_sizes * (inference.size / (kish_sizes.sum() or 1)),
        group_shares=totals / (totals.sum() or 1),
        rows=sample.rows,
        positions=sample.positions,
        input_row_count=sample.input_row_count,
    )
