"""The result of `fit_conditional`."""

import datetime
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial, wraps
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.special import ndtri

from pmfield.core.estimate import Estimate, create_index, format_number
from pmfield.data.alignment import align_pair
from pmfield.data.support import Bound
from pmfield.data.table import key_by_column
from pmfield.io import storage
from pmfield.kernels.compile import Array
from pmfield.progress import track_progress
from pmfield.regression.averaging import (
    AVERAGE_DRAW_COUNT,
    compute_means,
    find_distinct_rows,
    reduce_rows,
)
from pmfield.regression.fits import build_fit
from pmfield.regression.grids import list_default_rows
from pmfield.regression.interface import Method
from pmfield.regression.residuals import evaluate_cell_tails
from pmfield.regression.result import RegressionResult, decode_record
from pmfield.regression.rows import choose_sample
from pmfield.regression.summaries import Summary, estimate_quantiles, estimate_summaries
from pmfield.results.fit import Fit
from pmfield.validation import (
    MAX_DRAWN_VALUES,
    RandomState,
    as_floats,
    as_quantiles,
    as_vector,
    as_whole_number,
    require_non_negative,
)

if TYPE_CHECKING:
    import xarray as xr
    from matplotlib.axes import Axes
    from matplotlib.figure import FigureBase
    from matplotlib.typing import ColorType

type CovariateValues = (
    ArrayLike
    | pd.DataFrame
    | Mapping[Any, Any]
    | datetime.date
    | datetime.timedelta
    | Sequence[Any]
)

MAX_DRAWN_ROWS = 2000  # The distinct rows at which one call makes draws.
_MAX_LISTED_TERMS = 8


def accept_t[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Let `covariates` be passed as `t`, which is the name of a single covariate."""

    @wraps(function)
    def call(*arguments: P.args, **options: P.kwargs) -> R:
        if "t" in options and "covariates" not in options:
            options["covariates"] = options.pop("t")
        return function(*arguments, **options)

    return call


class ConditionalFit(RegressionResult):
    """p(y | covariates), with its posterior, as `fit_conditional` and `load` return it.

    New rows are a table or a mapping, with columns matched by name, or a 2-D array.
    For a single covariate they may be its values, in any shape that broadcasts with y.

    The SciPy-like methods describe the estimate, and give NaN where a covariate is
    missing. Those that return an `Estimate` use 1000 draws, joint over the rows.

    Examples
    --------
    >>> t = np.linspace(0, 10, 300)
    >>> model = pmf.fit_conditional(np.random.default_rng(0).normal(t), t)
    >>> max(model.dependence, key=model.dependence.get)
    'location'
    """

    _record_kind = "conditional"

    def __repr__(self) -> str:
        names = self.contents.covariates.names
        title = (
            f"Fit of {self.contents.name} given {_join_briefly(names, ', ')}, "
            f"from {format_number(self.size, 6)} values"
        )
        if len(names) == 1:
            return self._describe(title, "What changes")
        terms = [
            f"{term} ({', '.join(row.index[row > 0.5])})"
            for term, row in self.effects().iterrows()
            if row.max() > 0.5
        ]
        effects = f"Probable effects: {_join_briefly(terms, '; ') or 'none'}."
        return "\n  ".join([title, effects, *self.notes])

    @property
    def dependence(self) -> dict[str, float]:
        """The probability of each way in which y may change. They add up to 1.

        "none", "location", "spread" and "location and spread" keep one shape. "shape"
        is any change that no shift and scale describe. `effects` has the details.
        """
        return dict(self.contents.relations)

    @accept_t
    def logpdf(self, y: ArrayLike, covariates: CovariateValues) -> Array:
        """Evaluate log p(y | covariates).

        Parameters
        ----------
        y : array_like
            Values of the response. The last axis runs over the rows.
        covariates : table, mapping or array_like
            The covariates of each row.

        Returns
        -------
        numpy.ndarray
            The log density, before any rounding.

        Examples
        --------
        >>> t = np.linspace(0, 10, 300)
        >>> model = pmf.fit_conditional(np.random.default_rng(0).normal(t), t)
        >>> model.logpdf([5, 7], 5).round()
        array([-1., -3.])
        """
        return self._evaluate("logpdf", y, covariates)

    @accept_t
    def pdf(self, y: ArrayLike, covariates: CovariateValues) -> Array:
        """Evaluate p(y | covariates).

        Parameters
        ----------
        y : array_like
            Values of the response. The last axis runs over the rows.
        covariates : table, mapping or array_like
            The covariates of each row.

        Returns
        -------
        numpy.ndarray
            The density, before any rounding.

        Examples
        --------
        >>> t = np.linspace(0, 10, 300)
        >>> model = pmf.fit_conditional(np.random.default_rng(0).normal(t), t)
        >>> model.pdf(5, [5, 9]).round(1)
        array([0.4, 0. ])
        """
        return np.exp(self.logpdf(y, covariates))

    @accept_t
    def cdf(self, y: ArrayLike, covariates: CovariateValues) -> Array:
        """Evaluate P(Y <= y | covariates).

        Parameters
        ----------
        y : array_like
            Values of the response. The last axis runs over the rows.
        covariates : table, mapping or array_like
            The covariates of each row.

        Returns
        -------
        numpy.ndarray
            The probability of a recorded value of `y` or less.

        Examples
        --------
        >>> t = np.linspace(0, 10, 300)
        >>> model = pmf.fit_conditional(np.random.default_rng(0).normal(t), t)
        >>> model.cdf(5, [1, 5, 9]).round(1)
        array([1. , 0.5, 0. ])
        """
        return self._evaluate("cdf", y, covariates)

    @accept_t
    def sf(self, y: ArrayLike, covariates: CovariateValues) -> Array:
        """Evaluate P(Y > y | covariates).

        Parameters
        ----------
        y : array_like
            Values of the response. The last axis runs over the rows.
        covariates : table, mapping or array_like
            The covariates of each row.

        Returns
        -------
        numpy.ndarray
            The probability of a recorded value above `y`.

        Examples
        --------
        >>> t = np.linspace(0, 10, 300)
        >>> model = pmf.fit_conditional(np.random.default_rng(0).normal(t), t)
        >>> model.sf(5, [1, 5, 9]).round(1)
        array([0. , 0.5, 1. ])
        """
        return self._evaluate("sf", y, covariates)

    @accept_t
    def zscore(self, y: ArrayLike, covariates: CovariateValues) -> Array:
        """Return the standard normal score with the same cdf as each value.

        A value that is rounded or on an atom gets the middle of its jump in the cdf.

        Parameters
        ----------
        y : array_like
            Values of the response. The last axis runs over the rows.
        covariates : table, mapping or array_like
            The covariates of each row.

        Returns
        -------
        numpy.ndarray
            The z-scores.

        Examples
        --------
        >>> t = np.linspace(0, 10, 300)
        >>> model = pmf.fit_conditional(np.random.default_rng(0).normal(t), t)
        >>> model.zscore([3, 7], 5).round()
        array([-2.,  2.])
        """

        def compute_scores(values: Array, x: Array) -> Array:
            below, above = (
                np.mean(
                    evaluate_cell_tails(self.contents, values, values, x, m), axis=0
                )
                for m in ("cdf", "sf")
            )
            scores = np.where(below < above, ndtri(below), -ndtri(above))
            return np.where(np.isinf(values), values, scores)

        return self._broadcast(compute_scores, y, covariates)

    @accept_t
    def ppf(self, q: ArrayLike, covariates: CovariateValues) -> Array:
        """Evaluate quantiles. They never cross, since each row has one distribution.

        Parameters
        ----------
        q : array_like
            Probabilities from 0 to 1. The last axis runs over the rows.
        covariates : table, mapping or array_like
            The covariates of each row.

        Returns
        -------
        numpy.ndarray
            The quantiles, as dates or durations if y held those.

        Examples
        --------
        >>> t = np.linspace(0, 10, 300)
        >>> model = pmf.fit_conditional(np.random.default_rng(0).normal(t), t)
        >>> model.ppf(0.5, [2, 8]).round()
        array([2., 8.])
        """
        return self._decode(self._evaluate("ppf", q, covariates))

    @accept_t
    def mean(self, covariates: CovariateValues) -> Array:
        """Evaluate each row's mean, for any number of rows.

        Parameters
        ----------
        covariates : table, mapping or array_like
            The covariates of each row.

        Returns
        -------
        numpy.ndarray
            The means of the estimate, as dates or durations if y held those.

        Examples
        --------
        >>> t = np.linspace(0, 10, 300)
        >>> model = pmf.fit_conditional(np.random.default_rng(0).normal(t), t)
        >>> model.mean([2, 8]).round()
        array([2., 8.])
        """
        inference = self.contents.inference
        means = self._broadcast(
            lambda _, x: compute_means(inference, x)[None], 0.0, covariates, False
        )
        return self._decode(means)

    @accept_t
    def rvs(
        self, covariates: CovariateValues, random_state: RandomState = None
    ) -> Array:
        """Draw one new y for each row.

        Parameters
        ----------
        covariates : table, mapping or array_like
            The covariates of each row.
        random_state : int or numpy.random.Generator, optional
            The source of random numbers.

        Returns
        -------
        numpy.ndarray
            Draws from the estimate.

        Examples
        --------
        >>> t = np.linspace(0, 10, 300)
        >>> model = pmf.fit_conditional(np.random.default_rng(0).normal(t), t)
        >>> model.rvs([2, 5, 8], random_state=0).shape
        (3,)
        """
        encoder, distribution = (
            self.contents.covariates,
            self.contents.inference.distribution,
        )
        x = encoder.encode(encoder.select_columns(covariates))
        levels = np.random.default_rng(random_state).random(x.shape[:-1])
        return self._decode(
            _apply_by_row(partial(distribution.evaluate, "ppf"), levels, x)
        )

    @accept_t
    def at(self, covariates: CovariateValues) -> Fit:
        """Return the distribution at one value of each covariate.

        Parameters
        ----------
        covariates : mapping, one row of a table, or the value of a single covariate
            The value of every covariate.

        Returns
        -------
        Fit
            An ordinary fit, whose observations are the rows with exactly those values.

        Examples
        --------
        >>> rng = np.random.default_rng(0)
        >>> x = pd.DataFrame({"age": rng.uniform(0, 9, 400), "arm": ["a", "b"] * 200})
        >>> model = pmf.fit_conditional(rng.normal(x["age"] + 3 * (x["arm"] == "b")), x)
        >>> print(f"{model.at({'age': 4, 'arm': 'b'}).mean():.0f}")
        7
        """
        x = self._encode_finite(self.contents.covariates.select_columns(covariates))
        if x.size != x.shape[-1]:
            raise ValueError(
                f"at takes one value of each covariate, not an array of shape "
                f"{x.shape[:-1]}. For several rows, use summary or average."
            )
        return self._decode(self._build_fit_at(x.ravel()))

    def average(
        self,
        rows: CovariateValues | None = None,
        set: Mapping[Any, Any] | None = None,
        *,
        weights: ArrayLike | None = None,
    ) -> Fit:
        """Return the distribution of y over a population of rows.

        With `set`, it is the counterfactual distribution of that population. Of more
        than 200 distinct rows, a deterministic stratified sample is averaged.

        Parameters
        ----------
        rows : table, mapping or array_like, optional
            The population's covariates. The default is the fitted rows, with their
            counts and weights.
        set : mapping, optional
            Values that replace some of the covariates in every row.
        weights : array_like, optional
            The relative weight of each of `rows`.

        Returns
        -------
        Fit
            An ordinary fit. Its 400 draws are joint with those of other averages.

        Examples
        --------
        >>> rng = np.random.default_rng(0)
        >>> x = pd.DataFrame({"age": rng.uniform(0, 9, 400), "arm": ["a", "b"] * 200})
        >>> model = pmf.fit_conditional(rng.normal(x["age"] + 3 * (x["arm"] == "b")), x)
        >>> treated = model.average(set={"arm": "b"})
        >>> print(f"{treated.mean() - model.average(set={'arm': 'a'}).mean():.0f}")
        3
        """
        return self._decode(self._build_average(rows, set or {}, weights))

    def contrast(
        self,
        first: CovariateValues,
        second: CovariateValues,
        summary: Summary = "mean",
        *,
        rows: CovariateValues | None = None,
        weights: ArrayLike | None = None,
        horizon: Bound = None,
        given: Bound = None,
    ) -> Estimate:
        """Compare two settings of some covariates, adjusted for all the others.

        Parameters
        ----------
        first, second : mapping, or the value of a single covariate
            Each is the `set` of an `average`.
        summary : str or callable, default "mean"
            As in `summary`.
        rows, weights : optional
            The population, as in `average`.
        horizon, given : float, date or duration, optional
            As in `summary`.

        Returns
        -------
        Estimate
            The summary under `first` minus that under `second`. For "hazard ratio", it
            is the cumulative hazard under `first` over that under `second`.

        Examples
        --------
        >>> rng = np.random.default_rng(0)
        >>> x = pd.DataFrame({"age": rng.uniform(0, 9, 400), "arm": ["a", "b"] * 200})
        >>> model = pmf.fit_conditional(rng.normal(x["age"] + 3 * (x["arm"] == "b")), x)
        >>> print(f"{model.contrast({'arm': 'b'}, {'arm': 'a'}):.0f}")
        3 (90%: 3 to 3)
        """
        names, start = (
            self.contents.covariates.names,
            self._encode_value(given, "given"),
        )
        query, fits = self._build_query(summary, horizon, start), []
        for setting in (first, second):
            if not isinstance(setting, Mapping):
                if len(names) > 1:
                    raise ValueError(
                        f"first and second must map some of {names} to values, "
                        f"not be {setting!r}."
                    )
                setting = {names[0]: setting}
            fits.append(self._build_average(rows, setting, weights, start))
        return self._compare(fits[0], fits[1], query)

    @accept_t
    def summary(
        self,
        summary: Summary,
        covariates: CovariateValues,
        *,
        horizon: Bound = None,
        given: Bound = None,
    ) -> Estimate:
        """Return the posterior of a summary of each row's distribution.

        Parameters
        ----------
        summary : str or callable
            "mean", "sd", "median", "restricted mean", "survival", "hazard ratio" or a
            function of a `Density`. A hazard ratio is against the first row.
        covariates : table, mapping or array_like
            The rows, of which at most 2000 may be distinct.
        horizon : float, date or duration, optional
            The time at which "restricted mean" caps y, at which "survival" is taken,
            and up to which "hazard ratio" compares the cumulative hazards. The default
            is the 90th percentile of the recorded times.
        given : float, date or duration, optional
            Summarise only the values above this, such as the lives that reach an age.

        Returns
        -------
        Estimate
            Its draws have the shape (draws, rows, *value.shape).

        Examples
        --------
        >>> t = np.linspace(0, 10, 300)
        >>> model = pmf.fit_conditional(np.random.default_rng(0).normal(t), t)
        >>> model.summary("sd", [2, 8]).mean.round()
        array([1., 1.])
        """
        start = self._encode_value(given, "given")
        query = self._build_query(summary, horizon, start)
        estimate = self._estimate_rows(
            lambda fit: estimate_summaries(fit, [query])[0], covariates, start
        )
        if query.is_ratio:
            ratios = (
                estimate.draws.T / estimate.draws.reshape(len(estimate.draws), -1)[:, 0]
            )
            estimate = replace(estimate, draws=ratios.T)
        return self._decode(estimate, query.answer_name)

    @accept_t
    def quantile(
        self, q: ArrayLike, covariates: CovariateValues, *, given: Bound = None
    ) -> Estimate:
        """Return the posterior of each row's quantiles.

        Parameters
        ----------
        q : array_like
            Probabilities from 0 to 1.
        covariates : table, mapping or array_like
            The rows, of which at most 2000 may be distinct.
        given : float, date or duration, optional
            As in `summary`.

        Returns
        -------
        Estimate
            Its draws have the shape (draws, rows, *q.shape).

        Examples
        --------
        >>> t = np.linspace(0, 10, 300)
        >>> model = pmf.fit_conditional(np.random.default_rng(0).normal(t), t)
        >>> model.quantile(0.5, [2, 8]).mean.round()
        array([2., 8.])
        """
        q, start = as_quantiles(q), self._encode_value(given, "given")
        estimate = partial(estimate_quantiles, q=q)
        return self._decode(self._estimate_rows(estimate, covariates, start, q))

    def plot(
        self,
        ax: Axes | None = None,
        *,
        along: str | None = None,
        by: str | None = None,
        at: Mapping[Any, Any] | None = None,
        quantiles: ArrayLike | None = None,
        prob: float = 0.9,
        data: bool = True,
        tlim: tuple[CovariateValues, CovariateValues] | None = None,
        log: bool | tuple[bool, bool] | None = None,
        color: ColorType | None = None,
        label: str | None = None,
    ) -> Axes:
        """Draw quantile curves along one covariate with their bands, over the data.

        Hatching marks where the curves are extrapolated.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            The axes to draw on.
        along : str, optional
            The covariate on the horizontal axis. The default is the first smooth one.
        by : str, optional
            A second covariate. Each of its levels, or each of three of its values, gets
            a set of curves in its own colour.
        at : mapping, optional
            Values of the other covariates. The default is each one's median, or its
            most frequent level.
        quantiles : array_like, optional
            The probabilities of the curves. The default is (0.05, 0.25, 0.5, 0.75,
            0.95), or fewer with `by`.
        prob : float, default 0.9
            The posterior probability of each band.
        data : bool, default True
            Whether to draw the observations of the levels that are shown.
        tlim : (lower, upper), optional
            The range of `along`. The default is that of the data, or one period.
        log : bool or (bool, bool), optional
            Whether each axis is logarithmic. By default each is if it spans decades.
        color : color, optional
            The colour of the curves and bands, without `by`.
        label : str, optional
            The name of this model in the legend, for overlays.

        Returns
        -------
        matplotlib.axes.Axes
            The axes that were drawn on.

        Examples
        --------
        >>> rng = np.random.default_rng(0)
        >>> x = pd.DataFrame({"age": rng.uniform(0, 9, 400), "arm": ["a", "b"] * 200})
        >>> model = pmf.fit_conditional(rng.normal(x["age"] + 3 * (x["arm"] == "b")), x)
        >>> ax = model.plot(along="age", by="arm", quantiles=[0.1, 0.9])
        """
        from pmfield.regression.plots.curves import CurveOptions, plot_curves

        options = CurveOptions(quantiles, prob, data, tlim, log, color, label)
        return plot_curves(self.contents, ax, along, by, at or {}, options)

    def plot_effects(
        self,
        figure: FigureBase | None = None,
        *,
        covariates: Iterable[str] | None = None,
        at: Mapping[Any, Any] | None = None,
        quantiles: ArrayLike = (0.1, 0.5, 0.9),
        prob: float = 0.9,
        log: bool | None = None,
    ) -> FigureBase:
        """Draw the effect of each covariate and of each probable pair, with bands.

        Parameters
        ----------
        figure : matplotlib.figure.Figure or SubFigure, optional
            The figure to add the panels to. The default is a new one.
        covariates : iterable of str, optional
            The covariates that get a panel. The default is up to 11 of them, with the
            most probable effects.
        at, quantiles, prob : optional
            As in `plot`.
        log : bool, optional
            Whether y is on a log axis. By default it is if the data span decades.

        Returns
        -------
        matplotlib.figure.Figure or SubFigure

        Examples
        --------
        >>> rng = np.random.default_rng(0)
        >>> x = pd.DataFrame({"age": rng.uniform(0, 9, 400), "arm": ["a", "b"] * 200})
        >>> model = pmf.fit_conditional(rng.normal(x["age"] + 3 * (x["arm"] == "b")), x)
        >>> figure = model.plot_effects()
        """
        from pmfield.regression.plots.curves import CurveOptions
        from pmfield.regression.plots.effects import plot_effects

        options = CurveOptions(quantiles, prob, log=log)
        return plot_effects(self.contents, figure, covariates, at or {}, options)

    @accept_t
    def plot_slices(
        self,
        covariates: CovariateValues | None = None,
        ax: Axes | None = None,
        *,
        kind: str = "ridge",
        prob: float = 0.9,
        log: bool | None = None,
        given: Bound = None,
    ) -> Axes:
        """Draw the density at a few rows, as `GroupFits.plot` draws groups.

        Parameters
        ----------
        covariates : table, mapping or array_like, optional
            The rows. The default is six values of the first smooth covariate, with the
            others at their typical values.
        ax : matplotlib.axes.Axes, optional
            The axes to draw on.
        kind, prob, log, given : optional
            As in `GroupFits.plot`.

        Returns
        -------
        matplotlib.axes.Axes
            The axes that were drawn on.

        Examples
        --------
        >>> t = np.linspace(0, 10, 300)
        >>> model = pmf.fit_conditional(np.random.default_rng(0).normal(t), t)
        >>> ax = model.plot_slices([2, 5, 8])
        """
        from pmfield.regression.plots.groups import Group, label_rows, plot_groups

        x = np.unique(self._choose_rows(covariates, 6), axis=0)
        title, labels = label_rows(self.contents, x)
        start = self._encode_value(given, "given")
        groups = (
            Group(label, row, self._build_fit_at(row, start))
            for label, row in zip(labels, x, strict=True)
        )
        return plot_groups(self.contents, groups, title, ax, kind, "auto", prob, log)

    @accept_t
    def to_datatree(self, covariates: CovariateValues | None = None) -> xr.DataTree:
        """Export joint draws at some rows, for ArviZ.

        Parameters
        ----------
        covariates : table, mapping or array_like, optional
            The rows. The default is 21 values of the first smooth covariate, with the
            others at their typical values.

        Returns
        -------
        xarray.DataTree
            Draws of the density, mean, sd and median at each row, and the data.
            The dimension is "t" for one covariate. For several it is "point", with the
            coordinates ``x_`` and each covariate's name.

        Examples
        --------
        >>> t = np.linspace(0, 10, 300)
        >>> model = pmf.fit_conditional(np.random.default_rng(0).normal(t), t)
        >>> model.to_datatree([2, 8]).posterior["mean"].dims
        ('chain', 'draw', 't')
        """
        from pmfield.regression.export import build_datatree

        x, rows = self._choose_rows(covariates, 21), self.contents.rows
        items = self.contents.covariates.items
        dim = "t" if len(items) == 1 else "point"

        def list_coordinates(x: Array) -> dict[str, Any]:
            return {
                "t" if dim == "t" else f"x_{item.name}": item.to_coordinate(values)
                for item, values in zip(items, x.T, strict=True)
            }

        row_coords = {} if rows is None else list_coordinates(rows.x)
        fits = map(self._build_fit_at, x)
        return build_datatree(fits, dim, list_coordinates(x), rows, row_coords)

    def _choose_rows(self, covariates: Any, default_count: int) -> Array:
        if covariates is None:
            return list_default_rows(self.contents, default_count)
        x = self._encode_finite(self.contents.covariates.select_columns(covariates))
        x = x.reshape(-1, x.shape[-1])
        as_whole_number(len(x), "the number of rows", 1, MAX_DRAWN_ROWS)
        return x

    def _encode_finite(self, columns: list[Any]) -> Array:
        x = self.contents.covariates.encode(columns)
        self.contents.covariates.require_finite(x)
        return x

    def _build_fit_at(self, x: Array, given: float = -np.inf) -> Fit:
        if (rows := self.contents.rows) is None:
            return build_fit(self.contents, x[None], given=given)
        index = np.flatnonzero(rows.x[:, 0] == x[0])
        matches = rows.take(index[(rows.x[index] == x).all(axis=1)])
        fraction = (matches.counts @ matches.weights) / (rows.counts @ rows.weights)
        size = float(self.size * fraction)
        return build_fit(self.contents, x[None], rows=matches, size=size, given=given)

    def _build_average(
        self,
        rows: Any,
        setting: Mapping[Any, Any],
        weights: Any,
        given: float = -np.inf,
    ) -> Fit:
        encoder = self.contents.covariates
        setting = key_by_column(setting, encoder.names, "set")
        if rows is None and weights is not None:
            raise ValueError("weights go with rows. The fitted rows keep their own.")
        if rows is None and len(setting) < len(encoder.names):
            fitted = self._get_rows("An average with no rows=")
            fitted = fitted.take(choose_sample(len(fitted.x)))
            x = encoder.override(fitted.x, setting, "set")
            masses = fitted.counts * fitted.weights
        else:
            columns = encoder.select_columns({} if rows is None else rows, setting)
            for column in columns:
                weights = align_pair(("rows", column), ("weights", weights))[1]
            x = self._encode_finite(columns).reshape(-1, len(columns))
            masses = (
                np.ones(len(x)) if weights is None else as_vector(weights, "weights")
            )
            require_non_negative(masses, "weights")
            if len(x) == 1 and masses.size:  # `setting` may replace every column.
                masses = masses.sum(keepdims=True)
            if masses.size != len(x) or not masses.any():
                raise ValueError(
                    f"An average needs a weight for each row, and a positive total. "
                    f"There are {len(x)} rows, and {masses.size} weights that sum to "
                    f"{masses.sum():g}."
                )
            x, masses = x[masses > 0], masses[masses > 0]
        is_extrapolated = bool(encoder.find_extrapolated(x).any())
        x, masses = reduce_rows(self.contents.inference.distribution, x, masses)
        return build_fit(
            self.contents,
            x,
            masses,
            draw_count=AVERAGE_DRAW_COUNT,
            given=given,
            is_extrapolated=is_extrapolated,
        )

    def _evaluate(self, method: Method, values: ArrayLike, covariates: Any) -> Array:
        evaluate = partial(self.contents.inference.distribution.evaluate, method)
        return self._broadcast(evaluate, values, covariates, is_y=method != "ppf")

    def _broadcast(
        self,
        function: Callable[[Array, Array], Array],
        values: Any,
        covariates: Any,
        is_y: bool = True,
    ) -> Array:
        encoder = self.contents.covariates
        columns = encoder.select_columns(covariates)
        for k, name in enumerate(encoder.names):
            values, columns[k] = align_pair(
                ("y", values), (f"values of {name!r}", columns[k])
            )
        if is_y:
            values = self.contents.time_encoding.encode(values, "y")
        values = as_floats(values, "y" if is_y else "q")
        return _apply_by_row(function, values, encoder.encode(columns))

    def _estimate_rows(
        self,
        estimate: Callable[[Fit], Estimate],
        covariates: Any,
        given: float,
        q: Array | None = None,
    ) -> Estimate:
        """Stack an estimate for each row, and label it by the covariates and by `q`."""
        encoder = self.contents.covariates
        columns = encoder.select_columns(covariates)
        x = self._encode_finite(columns)
        distinct, indices = find_distinct_rows(x.reshape(-1, x.shape[-1]))
        as_whole_number(len(distinct), "the number of distinct rows", 1, MAX_DRAWN_ROWS)
        estimates = [
            estimate(build_fit(self.contents, row[None], given=given))
            for row in track_progress(distinct, "rows")
        ]
        draws = np.stack([e.draws for e in estimates], axis=1)
        as_whole_number(
            draws[:, 0].size * indices.size, "the number of draws", 0, MAX_DRAWN_VALUES
        )
        value_shape = draws.shape[2:]
        labels = {
            item.name: item.to_labels(column)[(..., *[None] * len(value_shape))]
            for item, column in zip(encoder.items, columns, strict=True)
        }
        if value_shape:
            positions = np.arange(np.prod(value_shape)).reshape(value_shape)
            name = "element" if q is None else "q"
            labels[name + "_" * (name in labels)] = positions if q is None else q
        return Estimate(
            draws[:, indices.reshape(x.shape[:-1])],
            extrapolated=any(e.extrapolated for e in estimates),
            index=create_index(**labels),
        )


def _apply_by_row(
    function: Callable[[Array, Array], Array], values: Array, x: Array
) -> Array:
    """Broadcast `values` with the rows of `x`, and pass them as (k, rows)."""
    try:
        shape = np.broadcast_shapes(values.shape, x.shape[:-1])
    except ValueError:
        raise ValueError(
            f"Values of the shape {values.shape} do not broadcast with covariates of "
            f"the shape {x.shape[:-1]}. Their last axis must run over the rows."
        ) from None
    as_whole_number(int(np.prod(shape)), "the number of pairs", 0, MAX_DRAWN_VALUES)
    result = np.full(shape, np.nan)
    if not result.size:
        return result
    # The axes along which `x` varies go last.
    row_shape = (1,) * (len(shape) - x.ndim + 1) + x.shape[:-1]
    axes = np.argsort(np.greater(row_shape, 1), kind="stable")
    x = x.reshape(-1, x.shape[-1])
    values = np.broadcast_to(values, shape).transpose(axes).reshape(-1, len(x))
    answers, is_finite = np.full(values.shape, np.nan), np.isfinite(x).all(axis=1)
    if is_finite.any():
        values = np.ascontiguousarray(values[:, is_finite])
        answers[:, is_finite] = function(values, x[is_finite])
    result.transpose(axes)[...] = answers.reshape(np.take(shape, axes).astype(int))
    return result[()]


def _join_briefly(texts: list[str], separator: str) -> str:
    omitted_count = len(texts) - _MAX_LISTED_TERMS
    suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
    return separator.join(texts[:_MAX_LISTED_TERMS]) + suffix


def restore_conditional(record: storage.Record, version: int) -> ConditionalFit:
    return ConditionalFit(decode_record(record))
